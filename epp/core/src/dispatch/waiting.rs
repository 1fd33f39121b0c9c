//! Admission: requests wait here, not in an engine, until a replica has room for their band.

use std::{sync::Arc, time::Duration};

use super::{
    Demand, Dispatcher, Event, HealthStatus, ModelId, State, TenantId, Ticket,
    fair::{BandQueue, Lane, QueueRank},
    fleet::Fleet,
};
use crate::{Error, Time, request::PROFILE_HEADER};

/// The default `admission.queueTtl`. No keep-alive is sent during a wait of up to this length, so that a refusal can
/// still have its own HTTP status.
const ORDINARY_WAIT: Duration = Duration::from_secs(30);

/// A queued request.
#[derive(Debug)]
pub(super) struct Waiting<W> {
    pub(super) demand: Demand,
    pub(super) waker: W,
    pub(super) flow: FlowKey,
    pub(super) found_waiting: usize,
    pub(super) rank: QueueRank,
    deadline: Time,
    pub(super) asked_for: Arc<str>,
    bytes: usize,
}

/// The model, band and tenant under which a request is queued and charged.
#[derive(Debug, Clone, Copy)]
pub(super) struct FlowKey {
    pub(super) model: ModelId,
    pub(super) band: usize,
    pub(super) tenant: TenantId,
    pub(super) since: Time,
    sequences: u32,
}

impl FlowKey {
    /// `None` once the model is gone.
    pub(super) fn queue(self, fleet: &mut Fleet) -> Option<&mut BandQueue> {
        fleet.models.get_mut(self.model)?.queues.get_mut(self.band)
    }

    pub(super) fn close(self, fleet: &mut Fleet, now: Time) {
        if let Some(model) = fleet.models.get_mut(self.model) {
            model.load_meter.close(self.sequences, now);
        }
        if let Some(queue) = self.queue(fleet) {
            queue.close(self.tenant);
        }
    }
}

impl<W> Dispatcher<W> {
    /// Queues a request. An [`Event::Decided`] follows, at once if a replica has room. Call [`Self::finish`] with the
    /// ticket whether the request is granted or refused.
    ///
    /// On success, the body's `held_bytes` are released when it leaves the queue.
    pub fn submit(
        &mut self,
        model: Arc<str>,
        mut demand: Demand,
        held_bytes: usize,
        waker: W,
        now: Time,
    ) -> Result<Ticket, Error> {
        if self.draining && demand.caller.avoided.is_empty() {
            return Err(Error::ShuttingDown);
        }
        if let Some(profile) = demand.caller.profile.as_deref().filter(|name| !self.profiles.contains_key(*name)) {
            return Err(Error::UnknownChoice { header: PROFILE_HEADER, value: profile.to_owned() });
        }
        let (asked, requested_model) = self.fleet.find(&model)?;
        if let Some(adapter) = requested_model.adapters.get(&model) {
            let has_route = self.fleet.replicas_of(asked).any(|(_, replica)| replica.applies_adapters_on(demand.api));
            if !has_route && !requested_model.replicas.is_empty() {
                return Err(Error::AdapterRoute(model.to_string()));
            }
            demand.prefix = demand.prefix.salted(adapter.id);
            demand.adapter = Some(adapter.clone());
        }
        let prefill = requested_model.prefill.filter(|_| demand.can_be_split).map(|(prefill, _)| prefill);
        self.note_asked(asked);
        if let Some(prefill) = prefill {
            self.note_asked(prefill);
        }
        let target = self.fleet.target_model(&model, &demand, now)?;
        self.note_asked(target);
        let band = demand.caller.band.min(self.settings.admission.bands.len() - 1);
        if !self.settings.routing.prefix.approx_tree.enabled {
            demand.prefix = Default::default();
        }
        demand.caller.band = band;
        demand.turn = self.fleet.begin_turn(target, &demand, now);
        let arrival = self.next_arrival;
        let rank =
            QueueRank { lane: Lane::Main, due: demand.turn.since + self.uncached_penalty(target, &demand), arrival };
        self.next_arrival += 1;
        let flow = FlowKey {
            model: ModelId::default(),
            band,
            tenant: TenantId::default(),
            since: now,
            sequences: demand.sequences.max(1),
        };
        let deadline = now + self.settings.admission.queue_ttl;
        let waiting =
            Waiting { demand, waker, flow, found_waiting: 0, rank, deadline, asked_for: model, bytes: held_bytes };
        let ticket = self.requests.insert(State::Waiting(waiting));
        self.arrivals.insert(arrival, ticket);
        self.deadlines.insert((deadline, ticket));
        self.enqueue(ticket, target, now);
        self.dispatch_queued(target, now);
        // A response that is under way may move to another replica during a drain, but not wait for one.
        if self.draining && self.waiting(ticket).is_some() {
            self.refuse(ticket, Error::ShuttingDown, now);
        }

        // A full queue stays open to other tenants by displacing a request of the tenant that fills most of it.
        let queue = &self.fleet.models[target].queues[band];
        if queue.len() > self.settings.admission.queue_capacity_per_band
            && let Some(victim) = queue.greediest_by_count()
        {
            self.refuse(victim, if victim == ticket { Error::QueueFull } else { Error::Displaced }, now);
        }
        Ok(ticket)
    }

    /// Whether a request may wait beyond [`ORDINARY_WAIT`], and either has already waited that long or is waiting for
    /// its model to start.
    pub fn is_waiting_long(&self, ticket: Ticket, now: Time) -> bool {
        let Some(waiting) = self.waiting(ticket) else { return false };
        let is_held = self.fleet.models.get(waiting.flow.model).is_some_and(|model| model.cold_start_hold().is_some());
        let ordinary_end = waiting.flow.since + ORDINARY_WAIT;
        waiting.deadline > ordinary_end && (is_held || now >= ordinary_end)
    }

    pub(super) fn parked_in(&self, model: ModelId, band: usize) -> impl Iterator<Item = Ticket> {
        let parked = self.fleet.models[model].parked.iter().copied();
        parked.filter(move |ticket| self.waiting(*ticket).is_some_and(|waiting| waiting.flow.band == band))
    }

    /// Like [`Self::dispatch_queued`], after a change in health that may have made a fallback the better target.
    pub(super) fn retarget_and_dispatch(&mut self, model: ModelId, now: Time) {
        let prefill = self.fleet.models.get(model).and_then(|model| model.prefill).map(|(prefill, _)| prefill);
        let lacks_healthy_replica = |id: ModelId| self.fleet.best_health(id, false, now) != Some(HealthStatus::Healthy);
        if prefill.is_some_and(lacks_healthy_replica) || lacks_healthy_replica(model) {
            self.retarget_queue(model, now);
        }
        self.dispatch_queued(model, now);
    }

    pub(super) fn retarget_queue(&mut self, model: ModelId, now: Time) {
        let queued: Vec<Ticket> = self.fleet.models.get(model).into_iter().flat_map(|model| model.queued()).collect();
        let mut targets: Vec<ModelId> = queued.into_iter().filter_map(|ticket| self.retarget(ticket, now)).collect();
        targets.sort_unstable();
        targets.dedup();
        for target in targets {
            self.dispatch_queued(target, now);
        }
    }

    /// Chooses a queued request's model again, and moves the request if the choice has changed. Returns the new model
    /// in that case. The request is refused if no model can serve it.
    pub(super) fn retarget(&mut self, ticket: Ticket, now: Time) -> Option<ModelId> {
        let State::Waiting(waiting) = self.requests.get_mut(ticket)? else { return None };
        // The adapter's source may have changed, and the old one must not be loaded over the new.
        let asked = self.fleet.find(&waiting.asked_for).ok();
        waiting.demand.adapter = asked.and_then(|(_, model)| model.adapters.get(&waiting.asked_for).cloned());
        match self.fleet.target_model(&waiting.asked_for, &waiting.demand, now) {
            Ok(target) if target == waiting.flow.model => {
                self.hold(ticket);
                None
            }
            Ok(target) => {
                let flow = waiting.flow;
                let rank = waiting.rank;
                self.remove_from_queue(ticket, flow, rank);
                flow.close(&mut self.fleet, now);
                self.enqueue(ticket, target, now);
                Some(target)
            }
            Err(error) => {
                self.refuse(ticket, error, now);
                None
            }
        }
    }

    pub(super) fn refuse(&mut self, ticket: Ticket, error: Error, now: Time) {
        let trace = self.trace(ticket, now).unwrap_or_default();
        if let Some(waiting) = self.dequeue(ticket) {
            waiting.flow.close(&mut self.fleet, now);
            self.fleet.postpone_turn(waiting.flow.model, &waiting.demand, now);
            self.events.push(Event::Decided(waiting.waker, Err(error), trace));
            // The refused request may have been blocking the requests behind it, so the queue is tried again.
            self.retries.insert(waiting.flow.model, now);
        }
    }

    pub(super) fn withdraw(&mut self, ticket: Ticket, now: Time) {
        if let Some(waiting) = self.dequeue(ticket) {
            waiting.flow.close(&mut self.fleet, now);
            self.fleet.postpone_turn(waiting.flow.model, &waiting.demand, now);
            self.dispatch_queued(waiting.flow.model, now);
        }
    }

    /// Takes a request out of its queue. The caller must still close its [`FlowKey`].
    pub(super) fn dequeue(&mut self, ticket: Ticket) -> Option<Waiting<W>> {
        let state = self.requests.get_mut(ticket).filter(|state| matches!(state, State::Waiting(_)))?;
        let State::Waiting(waiting) = std::mem::replace(state, State::Refused) else { return None };
        self.arrivals.remove(&waiting.rank.arrival);
        self.deadlines.remove(&(waiting.deadline, ticket));
        self.remove_from_queue(ticket, waiting.flow, waiting.rank);
        self.release_bytes(waiting.bytes);
        Some(waiting)
    }

    pub(super) fn waiting(&self, ticket: Ticket) -> Option<&Waiting<W>> {
        match self.requests.get(ticket)? {
            State::Waiting(waiting) => Some(waiting),
            _ => None,
        }
    }

    pub(super) fn expire(&mut self, ticket: Ticket, now: Time) {
        let Some(waiting) = self.waiting(ticket) else { return };
        let waited = waiting.deadline - waiting.flow.since;
        let target = self.fleet.models.get(waiting.flow.model);
        let error = match target.filter(|model| model.cold_start_hold().is_some()) {
            Some(model) => Error::StillStarting(model.name.to_string(), waited),
            None => Error::QueueTimeout(waited),
        };
        self.refuse(ticket, error, now);
    }

    /// While a request's model is starting its first replica, sets the deadline from the model's cold-start hold
    /// instead of `queueTtl`.
    fn hold(&mut self, ticket: Ticket) {
        let Some(State::Waiting(waiting)) = self.requests.get_mut(ticket) else { return };
        let Some(hold) = self.fleet.models[waiting.flow.model].cold_start_hold() else { return };
        self.deadlines.remove(&(waiting.deadline, ticket));
        // The wait is capped at `hold_timeout`, because Envoy's timeouts are derived from that setting.
        waiting.deadline = waiting.flow.since + hold.min(self.settings.admission.hold_timeout);
        self.deadlines.insert((waiting.deadline, ticket));
    }

    fn enqueue(&mut self, ticket: Ticket, target: ModelId, now: Time) {
        let Some(State::Waiting(waiting)) = self.requests.get_mut(ticket) else { return };
        let weight = self.settings.admission.weight_of(&waiting.demand.caller.tenant);
        let model = &mut self.fleet.models[target];
        let band = waiting.flow.band;
        waiting.found_waiting = model.queues[..=band].iter().map(BandQueue::len).sum();
        let tenant =
            model.queues[band].push(&waiting.demand.caller.tenant, weight, waiting.rank, ticket, waiting.bytes);
        waiting.flow = FlowKey { model: target, tenant, ..waiting.flow };
        model.load_meter.open(waiting.flow.sequences, now);
        model.recent_tenants.note_request(&waiting.demand.caller.tenant, now);
        model.contention.arrived();
        if model.activity.note(band, now) {
            self.events.push(Event::ReportDue);
        }
        self.hold(ticket);
    }

    pub(super) fn remove_from_queue(&mut self, ticket: Ticket, flow: FlowKey, rank: QueueRank) {
        if let Some(model) = self.fleet.models.get_mut(flow.model) {
            model.queues[flow.band].remove(flow.tenant, rank);
            model.parked.retain(|other| *other != ticket);
        }
    }
}
