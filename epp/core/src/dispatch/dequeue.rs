//! Takes requests out of a model's queues in their order, for as long as replicas have room.

use std::time::Duration;

use super::{
    Demand, Dispatcher, ModelId, ReplicaId, State, Ticket,
    fair::Lane,
    filter::PlacementScope,
    placement::{BlockReason, Blocked},
    waiting::{FlowKey, Waiting},
};
use crate::{Error, Time};

/// The most parked requests in one band. A pinned request is parked outside the queue while its replica is full, so
/// that it does not block others. Parked requests bypass fair share, hence the limit.
const MAX_PARKED: usize = 16;
/// This many requests with [`BlockReason::RequestSpecific`] may be skipped. One more blocks its band.
const MAX_SKIPPED: usize = 32;
/// The uncached tokens at which [`Dispatcher::uncached_penalty`] reaches its maximum, a third of `queueTtl`.
const FULL_PENALTY_TOKENS: f64 = 100_000.0;

impl<W> Dispatcher<W> {
    /// The delay that is added to a request's due time for its uncached tokens. The tenant's later, cheaper requests
    /// can then pass it.
    pub(super) fn uncached_penalty(&self, model: ModelId, demand: &Demand) -> Duration {
        if self.fleet.models[model].queued().next().is_none() && !demand.turn.is_tracked() {
            return Duration::ZERO;
        }
        let mut guess = 0;
        let replicas = self.fleet.replicas_of(model);
        let cached_shares = replicas.map(|(_, replica)| replica.cached(&demand.prefix, None, &mut guess).share);
        let uncached_tokens = demand.prompt_tokens as f64 * (1.0 - cached_shares.fold(0.0, f64::max));
        let longest = self.settings.admission.queue_ttl / 3;
        longest.mul_f64((uncached_tokens / FULL_PENALTY_TOKENS).clamp(0.0, 1.0))
    }

    /// Whether another long prompt is ahead of this request, in its own band or a higher one, here or at a peer.
    pub(super) fn follows_long_prompt(&self, waiting: &Waiting<W>) -> bool {
        let FlowKey { model, band, tenant, .. } = waiting.flow;
        let Some((band_queue, higher)) = self.fleet.models[model].queues[..=band].split_last() else { return false };
        let is_this_request = |ticket: &Ticket| self.waiting(*ticket).is_some_and(|other| other.rank == waiting.rank);
        if self.fleet.models[model].parked.iter().any(is_this_request) {
            return false;
        }
        let head = band_queue.head(Lane::Long, &[]).and_then(|ticket| self.waiting(ticket));
        head.is_some_and(|head| head.rank != waiting.rank)
            || band_queue.peer_has_earlier_long_prompt(tenant, waiting.rank.due)
            || higher.iter().any(|queue| queue.long_len() > 0 || !queue.peer_long_heads.is_empty())
    }

    /// Dispatches from the highest band down, for as long as there is room. A band that is blocked blocks those below.
    pub(super) fn dispatch_queued(&mut self, id: ModelId, now: Time) {
        self.retries.remove(&id);
        for band in 0..self.fleet.models.get(id).map_or(0, |model| model.queues.len()) {
            for ticket in self.parked_in(id, band).collect::<Vec<_>>() {
                if let Err(blocked) = self.place(ticket, PlacementScope::Anywhere, now) {
                    self.await_room(id, blocked, now);
                }
            }
            self.dispatch_long_lane(id, band, now);
            if let Err(blocked) = self.dispatch_main_lane(id, band, now) {
                self.overflow_to_providers(id, !blocked.is_deferred, now);
                return;
            }
        }
        self.overflow_to_providers(id, false, now);
    }

    fn dispatch_long_lane(&mut self, id: ModelId, band: usize, now: Time) {
        while let Some(ticket) = self.fleet.models[id].queues[band].head(Lane::Long, &[]) {
            let Err(blocked) = self.place(ticket, PlacementScope::Anywhere, now) else { continue };
            self.await_room(id, blocked, now);
            if blocked.block_reason != BlockReason::LongPrefill || blocked.only_excluded_have_room {
                self.change_lane(ticket, Lane::Main);
            }
            return;
        }
    }

    /// Returns an error if a request has found no room. Lower bands must then not be dispatched.
    fn dispatch_main_lane(&mut self, id: ModelId, band: usize, now: Time) -> Result<(), Blocked> {
        let mut skipped = Vec::new();
        while let Some(ticket) = self.fleet.models[id].queues[band].head(Lane::Main, &skipped) {
            let Err(blocked) = self.place(ticket, PlacementScope::Anywhere, now) else { continue };
            if skipped.is_empty() || blocked.block_reason != BlockReason::RequestSpecific || blocked.until.is_some() {
                self.await_room(id, blocked, now);
            }
            match blocked.block_reason {
                _ if blocked.only_excluded_have_room => self.park(ticket, now),
                BlockReason::LongPrefill => {
                    self.change_lane(ticket, Lane::Long);
                    // The request was filtered as if it were behind the lane's head, but it may now be the head itself.
                    let queue = &self.fleet.models[id].queues[band];
                    if queue.long_len() > 1
                        && queue.head(Lane::Long, &[]) == Some(ticket)
                        && let Err(blocked) = self.place(ticket, PlacementScope::Anywhere, now)
                    {
                        self.await_room(id, blocked, now);
                    }
                }
                BlockReason::RequestSpecific if skipped.len() < MAX_SKIPPED => skipped.push(ticket),
                BlockReason::RequestSpecific | BlockReason::NoRoom => return Err(blocked),
            }
        }
        Ok(())
    }

    fn change_lane(&mut self, ticket: Ticket, lane: Lane) {
        let Some(State::Waiting(Waiting { flow, rank, demand, .. })) = self.requests.get_mut(ticket) else { return };
        self.fleet.release_working_set_entry(flow.model, &mut demand.turn);
        if let Some(queue) = flow.queue(&mut self.fleet) {
            queue.change_lane(flow.tenant, rank, lane);
        }
    }

    /// Sends queued requests to external providers. A request that may not leave the organisation is skipped, so that
    /// it does not block those that may.
    fn overflow_to_providers(&mut self, id: ModelId, is_full: bool, now: Time) {
        if self.fleet.models.get(id).is_none_or(|model| model.providers.is_empty()) {
            return;
        }
        let wait_limit = if is_full { Duration::ZERO } else { self.settings.admission.overflow_after() };
        for band in 0..self.fleet.models[id].queues.len() {
            while let Some(ticket) =
                self.fleet.models[id].queues[band].next_where(|ticket| self.may_overflow(ticket, wait_limit, now))
            {
                if self.place(ticket, PlacementScope::Providers, now).is_err() {
                    return;
                }
            }
        }
    }

    fn may_overflow(&self, ticket: Ticket, wait_limit: Duration, now: Time) -> bool {
        let Some(Waiting { demand, flow, .. }) = self.waiting(ticket) else { return false };
        let is_taken = |id: &ReplicaId| self.fleet.is_usable(flow.model, &self.fleet.replicas[*id], demand, now);
        demand.caller.allows_external
            && demand.caller.pin.is_none()
            && demand.adapter.is_none()
            && now >= flow.since + wait_limit
            && self.fleet.models[flow.model].providers.iter().any(is_taken)
    }

    fn park(&mut self, ticket: Ticket, now: Time) {
        let Some(&Waiting { flow, rank, .. }) = self.waiting(ticket) else { return };
        if self.parked_in(flow.model, flow.band).count() >= MAX_PARKED {
            self.refuse(ticket, Error::QueueFull, now);
            return;
        }
        self.remove_from_queue(ticket, flow, rank);
        self.fleet.models[flow.model].parked.push(ticket);
    }

    /// Schedules a retry and requests probes, to notice capacity that is freed without a request finishing at this
    /// picker.
    fn await_room(&mut self, model: ModelId, blocked: Blocked, now: Time) {
        let admission = &self.settings.admission;
        let pickers = self.fleet.uncoordinated_pickers();
        let replicas = || self.fleet.replicas_and_providers(model, true);
        let changes = replicas().filter_map(|(_, replica)| replica.health.next_change(now));
        if let Some(at) = changes.chain(blocked.until).chain(self.retries.get(&model).copied()).min() {
            self.retries.insert(model, at);
        }
        let prefill_seconds = self.fleet.models.get(model).and_then(|model| model.rates.prefill_seconds());
        let unsure = replicas().filter(|(_, replica)| {
            let may_have_room = !replica.has_room(blocked.need, admission, pickers)
                && replica.may_hide_room(blocked.need.ceiling, admission, pickers);
            !replica.probe_requested
                && (may_have_room || replica.excess_prefill(false, 1.0, prefill_seconds, now) > 0.0)
        });
        for id in unsure.map(|(id, _)| id).collect::<Vec<_>>() {
            self.request_probe(id);
        }
    }
}
