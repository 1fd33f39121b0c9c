//! A request that is at an engine: what it counts for there, what its tenant is charged, and what it teaches.

use std::time::Duration;

use llmgw_config::Settings;

use super::{Demand, Dispatcher, Outcome, ReplicaId, State, Ticket, fleet::Fleet, waiting::Seat};
use crate::{Time, replica::Load, response::Usage};

/// One gap between tokens in this many is measured, so that the samples span more than one step.
const STEP_SAMPLE_INTERVAL: u64 = 32;

#[derive(Debug)]
pub(super) struct Flight {
    demand: Demand,
    prompt_tokens: u64,
    seat: Seat,
    order: Vec<ReplicaId>,
    served_by: Option<ReplicaId>,
    stay: Stay,
    /// What its tenant has been charged.
    charged: u64,
    generated: u64,
    started: Time,
    last_heard: Time,
    first_heard: Option<Time>,
    /// Kept only if the prompt had the engine's prefill to itself.
    first_token: Option<Duration>,
}

/// A request's part of one replica.
#[derive(Debug, Default)]
struct Stay {
    replica: ReplicaId,
    load: Load,
    /// Blocks of the prompt that the replica had before.
    matched_blocks: usize,
    uncached_tokens: u64,
    was_alone: bool,
    /// The replica is being made to load its adapter.
    is_loading: bool,
}

impl Flight {
    pub(super) fn begin(
        demand: Demand,
        prompt_tokens: u64,
        seat: Seat,
        order: Vec<ReplicaId>,
        fleet: &mut Fleet,
        settings: &Settings,
        now: Time,
    ) -> Self {
        let first = order.first().copied().unwrap_or_default();
        let stay = Stay::default();
        let mut flight = Self {
            demand,
            prompt_tokens,
            seat,
            order,
            served_by: None,
            stay,
            charged: 0,
            generated: 0,
            started: now,
            last_heard: now,
            first_heard: None,
            first_token: None,
        };
        flight.arrive(first, fleet, settings, now);
        fleet.replicas.get_mut(first).into_iter().for_each(|replica| replica.health.dispatched(now));
        flight.charged = flight.stay.uncached_tokens.max(1);
        seat.queue(fleet).into_iter().for_each(|queue| queue.dispatched(seat.tenant, flight.charged));
        flight
    }

    /// The prompt that `replica` may still be reading for this request.
    pub(super) fn prefill_at(&self, replica: ReplicaId) -> Option<u64> {
        (self.stay.replica == replica && self.generated == 0).then_some(self.prompt_tokens)
    }

    /// Until its answer begins, Envoy may still send it to any of its backups.
    pub(super) fn may_use(&self, replica: ReplicaId) -> bool {
        self.served_by.map_or_else(|| self.order.contains(&replica), |served| served == replica)
    }

    fn arrive(&mut self, id: ReplicaId, fleet: &mut Fleet, settings: &Settings, now: Time) {
        self.stay = Stay::default();
        let (Some(replica), Some(model)) = (fleet.replicas.get_mut(id), fleet.models.get(self.seat.model)) else {
            return;
        };
        let Demand { prefix, stream, sequences, .. } = &self.demand;
        let matched_blocks = replica.index.matched(prefix, 0);
        let tokens = self.demand.tokens_for(&model.name);
        let cached_share = replica.cached_share(prefix, tokens, &mut matched_blocks.clone());
        let uncached_tokens = (self.prompt_tokens as f64 * (1.0 - cached_share)) as u64;
        replica.precise.as_mut().zip(tokens).into_iter().for_each(|(index, tokens)| index.sent(tokens));
        let ceiling = settings.admission.bands[self.seat.band].saturation_ceiling;
        let load = Load {
            requests: 1,
            sequences: replica.sequences_to_count(*sequences, ceiling, &settings.admission),
            silent_streams: (*stream).into(),
            live_streams: 0,
            context_tokens: self.prompt_tokens,
            unread_streamed: if *stream { uncached_tokens } else { 0 },
            unread_unstreamed: if *stream { 0 } else { uncached_tokens },
        };
        let prefill_seconds = model.rates.prefill_seconds();
        let has_free_slot = replica.known_slots().is_none_or(|slots| replica.sequences() < slots);
        let was_alone = has_free_slot && replica.pending_prefill(prefill_seconds, now) == 0.0;
        replica.queue_prefill(uncached_tokens, prefill_seconds, now);
        replica.shift(Load::default(), load);
        let missing = self.demand.adapter.as_ref().filter(|adapter| !replica.adapters.has(adapter));
        missing.into_iter().for_each(|adapter| replica.adapters.begin_loading(adapter));
        let (is_loading, was_alone) = (missing.is_some(), was_alone && missing.is_none());
        fleet.untold.iter_mut().for_each(|untold| untold.add(replica.name_hash, prefix, None));
        fleet.remember_prompt(id, prefix, settings);
        self.stay = Stay { replica: id, load, matched_blocks, uncached_tokens, was_alone, is_loading };
    }

    fn end_loading(&mut self, fleet: &mut Fleet, is_loaded: bool) {
        let adapter = self.demand.adapter.as_ref().filter(|_| std::mem::take(&mut self.stay.is_loading));
        if let Some((replica, adapter)) = fleet.replicas.get_mut(self.stay.replica).zip(adapter) {
            replica.adapters.end_loading(adapter, is_loaded);
        }
    }

    fn leave(&mut self, fleet: &mut Fleet, was_read: bool) {
        self.end_loading(fleet, false);
        if let Some(replica) = fleet.replicas.get_mut(self.stay.replica) {
            replica.shift(self.stay.load, Load::default());
            let precise = replica.precise.as_mut().zip(self.demand.tokens.as_ref());
            precise.into_iter().for_each(|(index, tokens)| index.ended(tokens));
            if !was_read {
                let (prefix, kept) = (&self.demand.prefix, self.stay.matched_blocks);
                replica.index.retract(prefix, kept);
                fleet.untold.iter_mut().for_each(|untold| untold.add(replica.name_hash, prefix, Some(kept)));
            }
        }
    }

    /// Replaces estimates with the engine's counts, in its tenant's account and in what is known of the model.
    fn settle(&self, usage: Usage, fleet: &mut Fleet, now: Time) {
        let Some(model) = fleet.models.get_mut(self.seat.model) else { return };
        let guessed_cached = self.prompt_tokens - self.stay.uncached_tokens.min(self.prompt_tokens);
        let uncached = usage.prompt.saturating_sub(usage.cached.unwrap_or(guessed_cached));
        model.queues[self.seat.band]
            .charge(self.seat.tenant, (uncached + usage.completion) as f64 - self.charged as f64);
        if let Some(slo) = model.slo.filter(|_| self.demand.sequences == 1) {
            let ttft = self.first_heard.filter(|_| self.demand.stream).map(|at| at.saturating_sub(self.seat.since));
            let end = if ttft.is_some() { self.last_heard } else { now };
            model.gauge.answered(slo.are_met(ttft, end.saturating_sub(self.seat.since), usage.completion));
        }
        if self.demand.tokens.is_none() {
            model.rates.saw_prompt(self.demand.prompt_tokens, usage.prompt);
        }
        model.rates.saw_lengths(uncached, usage.completion);
        let Some(replica) = fleet.replicas.get_mut(self.stay.replica) else { return };
        replica.completions.saw_completion(self.started, now);
        let all_prefill = (self.stay.was_alone && usage.completion <= 1).then(|| now.saturating_sub(self.started));
        if let Some(took) = self.first_token.or(all_prefill) {
            model.rates.saw_prefill(uncached, took, replica.capacity);
        }
    }
}

impl<W> Dispatcher<W> {
    /// Envoy's attempt number `attempt`, counted from 1, was the last. The count moves to that replica.
    pub fn served_by(&mut self, ticket: Ticket, attempt: usize, now: Time) {
        let Some(State::Flying(flight)) = self.requests.get_mut(ticket) else { return };
        let Some((&served, skipped)) = flight.order.get(..attempt).and_then(<[_]>::split_last) else { return };
        flight.served_by = Some(served);
        if served == flight.stay.replica {
            return;
        }
        let (skipped, model) = (skipped.to_vec(), flight.seat.model);
        flight.leave(&mut self.fleet, false);
        flight.arrive(served, &mut self.fleet, &self.settings, now);
        flight.stay.was_alone = false;
        for id in skipped {
            self.judge(id, |replica, _| replica.health.turned_away(now));
            self.request_probe(id);
        }
        self.reconsider(model, now);
    }

    /// Its replica now has the grant's missing adapter.
    pub fn adapter_loaded(&mut self, ticket: Ticket) {
        if let Some(State::Flying(flight)) = self.requests.get_mut(ticket) {
            flight.end_loading(&mut self.fleet, true);
        }
    }

    /// The request has produced `tokens` more tokens.
    pub fn progress(&mut self, ticket: Ticket, tokens: u64, now: Time) {
        let Some(State::Flying(flight)) = self.requests.get_mut(ticket) else { return };
        let Some(model) = self.fleet.models.get_mut(flight.seat.model) else { return };
        model.queues[flight.seat.band].charge(flight.seat.tenant, tokens as f64);
        flight.first_heard.get_or_insert(now);
        let (is_first, gap) = (flight.generated == 0, now.saturating_sub(flight.last_heard));
        (flight.charged, flight.generated, flight.last_heard) =
            (flight.charged + tokens, flight.generated + tokens, now);

        let Some(replica) = self.fleet.replicas.get_mut(flight.stay.replica) else { return };
        let old = flight.stay.load;
        flight.stay.load = Load {
            silent_streams: 0,
            live_streams: old.live_streams + old.silent_streams,
            context_tokens: old.context_tokens + tokens,
            unread_streamed: 0,
            unread_unstreamed: 0,
            ..old
        };
        replica.shift(old, flight.stay.load);
        if is_first {
            flight.first_token = flight.stay.was_alone.then_some(gap);
            replica.prefill_ended(model.rates.prefill_seconds(), now);
        } else if flight.generated.is_multiple_of(STEP_SAMPLE_INTERVAL)
            && tokens == 1
            && flight.demand.sequences == 1
            && replica.has_only_decoded_since(now - gap)
        {
            model.rates.saw_step(replica.context_tokens(), gap, replica.capacity);
        }
        if !is_first && !replica.health.is_stalled() {
            return replica.progressed(now);
        }
        let (id, model) = (flight.stay.replica, flight.seat.model);
        self.judge(id, |replica, _| {
            replica.progressed(now);
            replica.health.answered();
        });
        self.pump(model, now);
    }

    /// Releases all that the request holds, whether it is queued, in flight or refused.
    pub fn finish(&mut self, ticket: Ticket, outcome: Outcome, usage: Usage, now: Time) {
        self.withdraw(ticket, now);
        let Some(State::Flying(mut flight)) = self.requests.remove(ticket) else { return };
        let (replica, has_begun) = (flight.stay.replica, flight.generated > 0);
        flight.leave(&mut self.fleet, has_begun || outcome == Outcome::Completed);
        if outcome == Outcome::Completed && !usage.estimated {
            flight.settle(usage, &mut self.fleet, now);
        } else if let Some(queue) = flight.seat.queue(&mut self.fleet).filter(|_| usage == Usage::default()) {
            // No engine took it.
            queue.charge(flight.seat.tenant, -(flight.charged as f64));
        }
        flight.seat.close(&mut self.fleet, now);
        self.judge(replica, |replica, routing| outcome.weigh(replica, has_begun, flight.last_heard, routing, now));
        if matches!(outcome, Outcome::Completed | Outcome::NoVerdict) {
            self.pump(flight.seat.model, now);
        } else {
            self.request_probe(replica);
            self.reconsider(flight.seat.model, now);
        }
    }
}
