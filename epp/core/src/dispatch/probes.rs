//! What scrapes, health checks and Envoy's reports say about replicas.

use std::{net::SocketAddr, time::Duration};

use llmgw_config::settings::Routing;

use super::{Dispatcher, Event, ReplicaId, Role, State};
use crate::{
    Time,
    adapter::Listing,
    replica::{Occupant, Replica},
    scrape::EngineStats,
};

/// A busy engine may be slow to answer a probe now and then.
const SILENT_PROBES_TO_EJECT: u32 = 3;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Probe {
    Read(EngineStats),
    /// Its metrics cannot be read, but it answers its health check.
    Blind,
    /// Neither answered in time.
    Silent,
    /// It refuses connections, or says that it is not healthy.
    Down,
}

impl Probe {
    fn start_time(self) -> Option<u64> {
        if let Self::Read(stats) = self { stats.start_time } else { None }
    }
}

impl<W> Dispatcher<W> {
    pub fn probe_started(&mut self, id: ReplicaId) {
        if let Some(replica) = self.fleet.replicas.get_mut(id) {
            replica.scrape_started();
        }
    }

    pub fn probed(&mut self, id: ReplicaId, probe: Probe, now: Time) {
        let Some(&model) = self.fleet.owners.get(id) else { return };
        let bands_compete = self.fleet.models[model].activity.first_to_yield(&self.settings.admission, now).is_some();
        let mut silence = Duration::ZERO;
        self.judge(id, |replica, routing| {
            replica.probe_requested = false;
            replica.failed_probes = if probe == Probe::Silent { replica.failed_probes.saturating_add(1) } else { 0 };
            replica.stale = true;
            if let Probe::Read(stats) = probe {
                replica.observe(stats, bands_compete, now);
            }
            silence = replica.silence(now);
            match probe {
                Probe::Read(_) | Probe::Blind => replica.health.probed(true),
                Probe::Down => {
                    replica.health.probed(false);
                    // Not every engine shows a restart in its metrics.
                    replica.forget_contents();
                }
                Probe::Silent
                    if replica.failed_probes >= SILENT_PROBES_TO_EJECT
                        && !replica.has_progressed_since(now.saturating_sub(routing.scrape_interval)) =>
                {
                    replica.health.probed(false);
                }
                Probe::Silent => {}
            }
            if replica.health.is_stalled() && replica.load.requests == 0 && !replica.claims_work() {
                replica.health.stall_emptied(routing, now);
                replica.forget_silence();
                silence = Duration::ZERO;
            }
        });
        if !silence.is_zero() && self.only_awaits_prefills(id) {
            self.fleet.replicas[id].forget_silence();
        } else if silence > self.settings.routing.stall_timeout
            && silence > self.settings.routing.stall_timeout + self.prefill_allowance(id)
        {
            self.judge(id, |replica, _| replica.health.stall());
        }
        self.reconsider(model, now);
    }

    /// Whether the engine should also be asked for its models: for its adapters or its context length, or because it may be a new one.
    pub fn wants_listing(&self, id: ReplicaId, probe: Probe, now: Time) -> bool {
        let Some(Replica { spec, health, .. }) = self.fleet.replicas.get(id) else { return false };
        let is_known = probe.start_time().is_some_and(|start_time| health.occupant == Occupant::Own { start_time });
        let may_be_new = spec.listed_as.is_some() && probe != Probe::Silent && !is_known;
        probe != Probe::Down && (spec.takes_adapters || may_be_new || self.lacks_context(id, now))
    }

    /// In place of [`Self::probed`], if the engine has also listed its models.
    pub fn listed(&mut self, id: ReplicaId, probe: Probe, listing: &Listing, now: Time) {
        let Some(&model) = self.fleet.owners.get(id) else { return };
        let is_stranger = self.fleet.replicas[id].spec.listed_as.as_ref().is_some_and(|name| !listing.has_model(name));
        let own = probe.start_time().map_or(Occupant::Unknown, |start_time| Occupant::Own { start_time });
        // Before the probe, which would hand the queue to any engine that is up.
        self.judge(id, |replica, _| replica.health.occupant = if is_stranger { Occupant::Stranger } else { own });
        if is_stranger {
            self.rehome_queue(model, now);
        }
        // Before the adapters, which it forgets on a restart.
        self.probed(id, probe, now);
        let declared = self.fleet.models[model].adapters.values();
        self.fleet.replicas[id].adapters.loaded =
            declared.filter(|own| listing.has(own)).map(|own| (own.name.clone(), own.id)).collect();
        self.pump(model, now);
    }

    /// Envoy could not connect to `address`, or lost the connection.
    pub fn connection_failed(&mut self, address: SocketAddr, now: Time) {
        let there = self.fleet.replicas.iter().filter(|(_, replica)| replica.spec.address == address);
        for id in there.map(|(id, _)| id).collect::<Vec<_>>() {
            self.judge(id, |replica, routing| replica.health.faulted(routing, now));
            self.request_probe(id);
            self.reconsider(self.fleet.owners[id], now);
        }
    }

    pub(super) fn request_probe(&mut self, id: ReplicaId) {
        if self.fleet.replicas.get_mut(id).is_some_and(|replica| !std::mem::replace(&mut replica.probe_requested, true))
        {
            self.events.push(Event::ProbeWanted(id));
        }
    }

    /// Changes a replica, and reports it if that ejects it or brings it back.
    pub(super) fn judge(&mut self, id: ReplicaId, change: impl FnOnce(&mut Replica, &Routing)) {
        let Some(replica) = self.fleet.replicas.get_mut(id) else { return };
        let before = replica.health.complaint();
        change(replica, &self.settings.routing);
        let after = replica.health.complaint();
        if after != before {
            self.events.push(Event::HealthChanged(replica.spec.clone(), after));
        }
    }

    /// A decode replica has nothing to do for a request until another has read its prompt.
    fn only_awaits_prefills(&self, id: ReplicaId) -> bool {
        let replica = &self.fleet.replicas[id];
        let awaits = |state: &&State<W>| matches!(state, State::Flying(flight) if flight.awaits_prefill_at(id));
        replica.spec.role == Some(Role::Decode)
            && replica.load.requests > 0
            && self.requests.values().filter(awaits).count() == replica.load.requests as usize
    }

    /// How long the longest prompt there may take to read. A sum would grow for as long as a hang attracts requests.
    fn prefill_allowance(&self, id: ReplicaId) -> Duration {
        let prompts = self.requests.values().filter_map(|state| match state {
            State::Flying(flight) => flight.prefill_at(id),
            _ => None,
        });
        Duration::from_secs(prompts.max().unwrap_or(0)) / self.settings.routing.min_prefill_rate
    }
}
