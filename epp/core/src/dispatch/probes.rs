//! What scrapes, health checks and Envoy's reports say about replicas.

use std::{net::SocketAddr, time::Duration};

use llmgw_config::settings::Routing;

use super::{Canary, Dispatcher, Event, ReplicaId, Role, State};
use crate::{
    Time,
    adapter::ModelList,
    replica::{EngineIdentity, Replica},
    scrape::EngineStats,
};

/// A busy engine may be slow to answer a probe now and then.
const PROBE_TIMEOUTS_TO_EJECT: u32 = 3;

/// The result of one health check and metrics scrape.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Probe {
    Scraped(EngineStats),
    /// The engine's metrics cannot be read, but it answers its health check.
    NoMetrics,
    /// Neither the metrics nor the health check answered in time.
    TimedOut,
    /// The engine refuses connections, or reports that it is unhealthy.
    Down,
}

/// Why an attempt got no response that its client could use.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum FailedAttempt {
    /// No connection was made, so the request cannot be the cause.
    Unreachable,
    /// The engine answered 429 or 503.
    TurnedAway,
    /// The connection broke after the request was sent.
    ConnectionLost,
}

impl Probe {
    fn start_time(self) -> Option<u64> {
        if let Self::Scraped(stats) = self { stats.start_time } else { None }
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
        self.update_health(id, now, |replica, routing| {
            replica.probe_requested = false;
            replica.working_set.expire(now);
            replica.failed_probes = if probe == Probe::TimedOut { replica.failed_probes.saturating_add(1) } else { 0 };
            replica.stale = true;
            if let Probe::Scraped(stats) = probe {
                replica.observe(stats, bands_compete, now);
            }
            silence = replica.silence(now);
            match probe {
                Probe::Scraped(_) | Probe::NoMetrics => replica.health.probed(true),
                Probe::Down => {
                    replica.health.probed(false);
                    // Not every engine shows a restart in its metrics.
                    replica.forget_contents();
                }
                Probe::TimedOut
                    if replica.failed_probes >= PROBE_TIMEOUTS_TO_EJECT
                        && !replica.has_progressed_since(now.saturating_sub(routing.scrape_interval)) =>
                {
                    replica.health.probed(false);
                }
                Probe::TimedOut => {}
            }
            if replica.health.is_stalled() && replica.load.requests == 0 && !replica.reports_requests() {
                replica.health.open_breaker_after_stall(routing, now);
                replica.forget_silence();
                silence = Duration::ZERO;
            }
        });
        self.release_unread(id, now);
        if !silence.is_zero() && self.only_awaits_prefills(id) {
            self.fleet.replicas[id].forget_silence();
        } else if silence > self.settings.routing.stall_timeout
            && silence > self.settings.routing.stall_timeout + self.prefill_allowance(id)
        {
            self.update_health(id, now, |replica, _| replica.health.stall());
        }
        self.retarget_and_dispatch(model, now);
    }

    /// Whether the engine's model list should be fetched too: to learn its adapters or its context length, or because a
    /// different engine may now have the address.
    pub fn wants_listing(&self, id: ReplicaId, probe: Probe, now: Time) -> bool {
        let Some(Replica { spec, health, .. }) = self.fleet.replicas.get(id) else { return false };
        let is_known =
            probe.start_time().is_some_and(|start_time| health.identity == EngineIdentity::Own { start_time });
        let may_be_new = probe != Probe::TimedOut && !is_known;
        probe != Probe::Down && (spec.takes_adapters || may_be_new || self.lacks_context(id, now))
    }

    /// Call this instead of [`Self::probed`] if the engine's model list was fetched too.
    pub fn listed(&mut self, id: ReplicaId, probe: Probe, listing: &ModelList, now: Time) {
        let Some(&model) = self.fleet.owners.get(id) else { return };
        self.fleet.replicas[id].is_llamacpp = listing.is_of_llamacpp();
        let serves_other_model = self.serves_other_model(id, listing);
        let own_identity =
            probe.start_time().map_or(EngineIdentity::Unknown, |start_time| EngineIdentity::Own { start_time });
        // This comes before the probe is applied, which would dispatch the queue to any engine that is up.
        self.update_health(id, now, |replica, _| {
            replica.health.identity = if serves_other_model { EngineIdentity::OtherModel } else { own_identity }
        });
        if serves_other_model {
            self.retarget_queue(model, now);
        }
        // The probe is applied before the adapters are recorded, because a restart clears them.
        self.probed(id, probe, now);
        let declared = self.fleet.models[model].adapters.values();
        self.fleet.replicas[id].adapters.loaded =
            declared.filter(|adapter| listing.has(adapter)).map(|adapter| (adapter.name.clone(), adapter.id)).collect();
        self.dispatch_queued(model, now);
    }

    /// An attempt to call the engine at `address` has failed.
    pub fn attempt_failed(&mut self, address: SocketAddr, failure: FailedAttempt, now: Time) {
        let there = self.fleet.replicas.iter().filter(|(_, replica)| replica.spec.address == address);
        for id in there.map(|(id, _)| id).collect::<Vec<_>>() {
            self.update_health(id, now, |replica, routing| match failure {
                FailedAttempt::Unreachable => replica.health.unreachable(routing, now),
                FailedAttempt::TurnedAway => replica.health.turned_away(now),
                FailedAttempt::ConnectionLost => replica.health.suspect(routing),
            });
            self.request_probe(id);
            self.retarget_and_dispatch(self.fleet.owners[id], now);
        }
    }

    /// Whether the engine at a replica's address serves another model than the replica's.
    fn serves_other_model(&mut self, id: ReplicaId, listing: &ModelList) -> bool {
        let model = self.fleet.owners[id];
        let spec = self.fleet.replicas[id].spec.clone();
        if let Some(name) = &spec.listed_as {
            return !listing.has_model(name);
        }
        // An engine that llmgw does not run may call its model anything, so it is recognised by the first name that it
        // listed.
        let own_name = spec.name_for(&self.fleet.models[model].name);
        let listed = if listing.has_model(own_name) { Some(&**own_name) } else { listing.first_model() };
        let Some(listed) = listed else { return false };
        if listed == &**own_name {
            self.fleet.replicas[id].known_as = Some(own_name.clone());
            return false;
        }
        let is_at_address =
            |other| self.fleet.replicas_of(other).any(|(_, replica)| replica.spec.address == spec.address);
        let is_another_models = self.fleet.find(listed).is_ok_and(|(other, _)| !is_at_address(other));
        if spec.answers_any_name()
            && is_another_models
            && spec.access.proxy.is_none()
            && self.fleet.replicas[id].known_as.is_none()
        {
            return true;
        }
        !listing.has_model(self.fleet.replicas[id].known_as.get_or_insert_with(|| listed.into()))
    }

    pub(super) fn request_probe(&mut self, id: ReplicaId) {
        let Some(replica) = self.fleet.replicas.get_mut(id) else { return };
        if !replica.probe_requested {
            replica.probe_requested = true;
            self.events.push(Event::ProbeWanted(self.fleet.first_rank(id)));
        }
    }

    /// Applies `change` to a replica. Emits an event if that ejects it, restores it or calls for a canary.
    pub(super) fn update_health(&mut self, id: ReplicaId, now: Time, change: impl FnOnce(&mut Replica, &Routing)) {
        let Some(replica) = self.fleet.replicas.get_mut(id) else { return };
        let before = replica.health.ejection_reason();
        change(replica, &self.settings.routing);
        let after = replica.health.ejection_reason();
        if after != before {
            self.events.push(Event::HealthChanged(replica.spec.clone(), after));
        }
        if replica.health.begin_canary() {
            self.events.push(Event::CanaryWanted(Canary::new(&self.fleet, id, now)));
        }
    }

    /// Whether all of a decode replica's requests are waiting for remote prefills, so that it has nothing to do.
    fn only_awaits_prefills(&self, id: ReplicaId) -> bool {
        let replica = &self.fleet.replicas[id];
        let awaits = |state: &&State<W>| matches!(state, State::InFlight(in_flight) if in_flight.awaits_prefill_at(id));
        replica.spec.role == Some(Role::Decode)
            && replica.load.requests > 0
            && self.requests.values().filter(awaits).count() == replica.load.requests as usize
    }

    /// The extra time before a replica counts as stalled: how long its longest prompt may take to prefill. The sum of
    /// all prompts is not used, because it would keep growing while a hung engine attracts requests.
    fn prefill_allowance(&self, id: ReplicaId) -> Duration {
        let prompts = self.requests.values().filter_map(|state| match state {
            State::InFlight(in_flight) => in_flight.prefill_at(id),
            _ => None,
        });
        Duration::from_secs(prompts.max().unwrap_or(0)) / self.settings.routing.min_prefill_rate
    }
}
