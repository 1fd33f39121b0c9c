//! In-flight requests: their load on replicas, the charges to their tenants, and the measurements taken from them.

use std::time::Duration;

use llmgw_config::Settings;

use super::{
    Demand, Dispatcher, Outcome, ReplicaId, State, Ticket,
    assignment::{Assignment, AssignmentInput, Phase},
    fleet::Fleet,
    waiting::FlowKey,
};
use crate::{Api, Time, rates::Prefill, response::Usage};

/// Only one inter-token gap in this many is sampled, so that the samples come from different decode steps.
const STEP_SAMPLE_INTERVAL: u64 = 32;
/// A shorter response says little about the decode rate.
const MIN_TIMED_TOKENS: u64 = 8;

/// A request that has been dispatched and has not yet finished.
#[derive(Debug)]
pub(super) struct InFlightRequest {
    pub(super) demand: Demand,
    prompt_tokens: u64,
    flow: FlowKey,
    /// The chosen replica, followed by its backups.
    order: Vec<ReplicaId>,
    served_by: Option<ReplicaId>,
    pub(super) assignment: Assignment,
    /// Set if another replica prefills the prompt. `remote_prefill` is the assignment there, until that replica
    /// answers.
    prefill_replica: Option<ReplicaId>,
    pub(super) remote_prefill: Option<Box<Assignment>>,
    /// The tokens charged to the tenant so far.
    charged: u64,
    pub(super) generated: u64,
    chunks: u64,
    pub(super) started: Time,
    pub(super) last_activity_at: Time,
    first_token_at: Option<Time>,
    /// The time to first token. It is kept only if no other prefill was pending on the engine.
    first_token: Option<Duration>,
}

impl InFlightRequest {
    pub(super) fn new(demand: Demand, prompt_tokens: u64, flow: FlowKey, order: Vec<ReplicaId>, now: Time) -> Self {
        Self {
            demand,
            prompt_tokens,
            flow,
            order,
            served_by: None,
            assignment: Assignment::default(),
            prefill_replica: None,
            remote_prefill: None,
            charged: 0,
            generated: 0,
            chunks: 0,
            started: now,
            last_activity_at: now,
            first_token_at: None,
            first_token: None,
        }
    }

    pub(super) fn begin(
        &mut self,
        prefill_replica: Option<ReplicaId>,
        fleet: &mut Fleet,
        settings: &Settings,
        now: Time,
    ) {
        let first = self.order.first().copied().unwrap_or_default();
        self.prefill_replica = prefill_replica;
        self.remote_prefill = prefill_replica
            .map(|id| Assignment::begin(self.assignment_input(Phase::Prefill), id, fleet, settings, now).into());
        self.assign_to(first, fleet, settings, now);
        for id in prefill_replica.into_iter().chain([first]) {
            fleet.replicas[id].health.dispatched(now);
        }
        if let Some(id) = prefill_replica {
            fleet.models[fleet.owners[id]].load_meter.open(1, now);
        }
        self.charged = self.remote_prefill.as_deref().unwrap_or(&self.assignment).uncached_tokens.max(1);
        if let Some(queue) = self.flow.queue(fleet) {
            queue.dispatched(self.flow.tenant, self.charged);
        }
    }

    /// The length of the prompt, if `replica` may still be prefilling it or waiting for its remote prefill.
    pub(super) fn prefill_at(&self, replica: ReplicaId) -> Option<u64> {
        let is_there = self.assignment.replica == replica || self.prefill_replica == Some(replica);
        (is_there && self.generated == 0).then_some(self.prompt_tokens)
    }

    pub(super) fn awaits_prefill_at(&self, replica: ReplicaId) -> bool {
        self.assignment.replica == replica && self.remote_prefill.is_some()
    }

    /// Whether the request may still use `replica`. Until the response begins, Envoy may send it to any backup, and a
    /// prefill replica holds its KV cache.
    pub(super) fn may_use(&self, replica: ReplicaId) -> bool {
        let may_respond = match self.served_by {
            Some(served) => served == replica,
            None => self.order.contains(&replica),
        };
        may_respond || (self.prefill_replica == Some(replica) && self.generated == 0)
    }

    fn assignment_input(&self, phase: Phase) -> AssignmentInput<'_> {
        AssignmentInput { demand: &self.demand, prompt_tokens: self.prompt_tokens, flow: self.flow, phase }
    }

    fn assign_to(&mut self, id: ReplicaId, fleet: &mut Fleet, settings: &Settings, now: Time) {
        let phase = if self.prefill_replica.is_some() { Phase::Decode } else { Phase::Both };
        self.assignment = Assignment::begin(self.assignment_input(phase), id, fleet, settings, now);
    }

    /// Ends the remote prefill if one is in progress, and returns its replica.
    fn end_remote_prefill(&mut self, fleet: &mut Fleet, was_prefilled: bool, now: Time) -> Option<ReplicaId> {
        let mut remote_prefill = self.remote_prefill.take()?;
        remote_prefill.end(&self.demand, fleet, was_prefilled, now);
        if let Some(model) = fleet.models.get_mut(remote_prefill.model) {
            model.load_meter.close(1, now);
        }
        Some(remote_prefill.replica)
    }

    /// How long the request's own prefill is likely to take.
    pub(super) fn expected_prefill(&self, fleet: &Fleet) -> Option<Duration> {
        let assignment = self.remote_prefill.as_deref().unwrap_or(&self.assignment);
        let seconds_per_token = fleet.models.get(assignment.model)?.rates.prefill_seconds()?;
        let capacity = fleet.replicas.get(assignment.replica)?.capacity;
        Duration::try_from_secs_f64(assignment.prefill_cost as f64 * seconds_per_token / capacity).ok()
    }

    /// Refreshes the prompt in the prefix index and ends the conversation's turn. An engine evicts in the order in
    /// which requests end, and the conversation may return for its context.
    fn record_cached_context(&self, usage: Usage, fleet: &mut Fleet, settings: &Settings, now: Time) {
        let id = self.assignment.replica;
        let Some(replica) = fleet.replicas.get(id).filter(|_| self.demand.turn.is_tracked()) else { return };
        if let Some(unsent) = &mut fleet.unsent {
            unsent.add(replica.name_hash, &self.demand.prefix, None);
        }
        fleet.remember_prompt(id, &self.demand.prefix, settings);
        let prompt_tokens = if usage.estimated { self.prompt_tokens } else { usage.prompt };
        let cached_tokens = self.prompt_tokens.saturating_sub(self.assignment.uncached_tokens);
        fleet.end_turn(id, &self.demand, prompt_tokens + usage.completion, cached_tokens, now);
    }

    fn record_decode_rate(&self, outcome: Outcome, usage: Usage, fleet: &mut Fleet, now: Time) {
        let streamed_for = self.first_token_at.map(|first| self.last_activity_at.saturating_sub(first));
        let (tokens, took) = match streamed_for.filter(|time| !time.is_zero()) {
            Some(time) => (self.generated, time),
            None if outcome == Outcome::Completed => {
                let in_all = now.saturating_sub(self.started);
                let prefill = self.expected_prefill(fleet).unwrap_or_default();
                (usage.completion, in_all - prefill.min(in_all / 2))
            }
            None => return,
        };
        let each = tokens / u64::from(self.demand.sequences.max(1));
        if let Some(replica) = fleet.replicas.get_mut(self.assignment.replica).filter(|_| each >= MIN_TIMED_TOKENS) {
            replica.decode_rate.record_response(each, took);
        }
    }

    /// Corrects the tenant's fair-share charge with the usage that the engine reported, and updates the model's
    /// measured rates.
    fn apply_reported_usage(&self, usage: Usage, fleet: &mut Fleet, now: Time) {
        let Some(model) = fleet.models.get_mut(self.flow.model) else { return };
        let guessed_cached = self.prompt_tokens - self.assignment.uncached_tokens.min(self.prompt_tokens);
        let uncached = usage.prompt.saturating_sub(usage.cached.unwrap_or(guessed_cached));
        model.queues[self.flow.band]
            .charge(self.flow.tenant, (uncached + usage.completion) as f64 - self.charged as f64);
        // A provider's usage says nothing about the model's own engines, and audio usage nothing about text prompts.
        let is_provider =
            fleet.replicas.get(self.assignment.replica).is_some_and(|replica| replica.spec.provider.is_some());
        if is_provider || self.demand.api.is_some_and(Api::takes_audio) {
            return;
        }
        let first_token = self.first_token_at.filter(|_| self.demand.stream && self.demand.sequences == 1);
        if let Some(first) = first_token {
            model.load_meter.streamed(
                usage.completion.saturating_sub(1),
                self.chunks,
                self.last_activity_at.saturating_sub(first),
            );
        }
        if let Some(slo) = model.slo.filter(|_| self.demand.sequences == 1) {
            let since = self.demand.turn.since;
            let end = if first_token.is_some() { self.last_activity_at } else { now };
            let ttft = first_token.map(|at| at.saturating_sub(since));
            model.load_meter.count_response(slo.are_met(ttft, end.saturating_sub(since), usage.completion));
        }
        if self.demand.tokens.is_none() {
            model.rates.record_prompt(self.demand.prompt_tokens, usage.prompt);
        }
        if let Some(cached) = usage.cached.filter(|_| self.prefill_replica.is_none()) {
            let guessed_share = guessed_cached as f64 / self.prompt_tokens.max(1) as f64;
            model.rates.record_cache_hit(guessed_share * usage.prompt as f64, cached, self.assignment.had_spare_cache);
        }
        model.rates.record_lengths(uncached, usage.completion / u64::from(self.demand.sequences.max(1)));
        let Some(replica) = fleet.replicas.get_mut(self.assignment.replica) else { return };
        replica.completions.record_completion(self.started, now);
        let all_prefill =
            (self.assignment.was_alone && usage.completion <= 1).then(|| now.saturating_sub(self.started));
        if let Some(took) = self.first_token.or(all_prefill) {
            let cached_tokens = (usage.prompt - uncached) as f64;
            let offloaded_tokens = cached_tokens.min(self.assignment.offloaded_share * usage.prompt as f64);
            let prefill = Prefill { cached_tokens, uncached_tokens: uncached as f64, offloaded_tokens };
            model.rates.record_prefill(prefill, took, replica.capacity);
        }
    }
}

impl<W> Dispatcher<W> {
    /// Records that attempt number `attempt`, counted from 1, was the last. If it went to a backup, the request's load
    /// moves to that replica.
    pub fn served_by(&mut self, ticket: Ticket, attempt: usize, now: Time) {
        let Some(State::InFlight(in_flight)) = self.requests.get_mut(ticket) else { return };
        let Some((&served, skipped)) = in_flight.order.get(..attempt).and_then(<[_]>::split_last) else { return };
        in_flight.served_by = Some(served);
        if served == in_flight.assignment.replica {
            return;
        }
        let skipped = skipped.to_vec();
        let model = in_flight.flow.model;
        in_flight.assignment.end(&in_flight.demand, &mut self.fleet, false, now);
        in_flight.assign_to(served, &mut self.fleet, &self.settings, now);
        in_flight.assignment.was_alone = false;
        for id in skipped {
            self.request_probe(id);
        }
        self.retarget_and_dispatch(model, now);
    }

    /// Records that the request's replica has loaded the grant's missing adapter.
    pub fn adapter_loaded(&mut self, ticket: Ticket) {
        if let Some(State::InFlight(in_flight)) = self.requests.get_mut(ticket) {
            in_flight.assignment.end_loading(&in_flight.demand, &mut self.fleet, true);
        }
    }

    /// Records that the request's remote prefill has completed or failed.
    pub fn prefill_ended(&mut self, ticket: Ticket, outcome: Outcome, now: Time) {
        let Some(State::InFlight(in_flight)) = self.requests.get_mut(ticket) else { return };
        let was_prefilled = outcome == Outcome::Completed;
        let Some(prefill_replica) = in_flight.end_remote_prefill(&mut self.fleet, was_prefilled, now) else { return };
        let model = in_flight.flow.model;
        let started = in_flight.started;
        self.update_health(prefill_replica, now, |replica, routing| {
            outcome.apply_to_health(replica, false, started, routing, now)
        });
        if !was_prefilled {
            self.request_probe(prefill_replica);
        }
        self.dispatch_queued(model, now);
    }

    /// The request has produced `tokens` more tokens.
    pub fn progress(&mut self, ticket: Ticket, tokens: u64, now: Time) {
        let Some(State::InFlight(in_flight)) = self.requests.get_mut(ticket) else { return };
        let Some(model) = self.fleet.models.get_mut(in_flight.flow.model) else { return };
        model.queues[in_flight.flow.band].charge(in_flight.flow.tenant, tokens as f64);
        in_flight.first_token_at.get_or_insert(now);
        in_flight.chunks += 1;
        let is_first = in_flight.generated == 0;
        let gap = now.saturating_sub(in_flight.last_activity_at);
        in_flight.charged += tokens;
        in_flight.generated += tokens;
        in_flight.last_activity_at = now;

        let Some(replica) = self.fleet.replicas.get_mut(in_flight.assignment.replica) else { return };
        let old = in_flight.assignment.load;
        // The engine has already finished, and these tokens were only waiting for the client.
        if old.requests == 0 {
            return;
        }
        in_flight.assignment.load = old.after_output(tokens);
        replica.replace_load(old, in_flight.assignment.load);
        if is_first {
            in_flight.first_token = in_flight.assignment.was_alone.then_some(gap);
            replica.prefill_ended(model.rates.prefill_seconds(), now);
        } else if in_flight.generated.is_multiple_of(STEP_SAMPLE_INTERVAL)
            && tokens == 1
            && replica.spec.provider.is_none()
            && in_flight.demand.sequences == 1
            && replica.has_only_decoded_since(now - gap)
        {
            model.rates.record_step(replica.context_tokens(), gap, replica.capacity);
        }
        if !is_first && !replica.health.is_stalled() {
            replica.progressed(now);
            return;
        }
        let id = in_flight.assignment.replica;
        let model = in_flight.flow.model;
        self.fleet.trim_index(id, &self.settings);
        self.update_health(id, now, |replica, _| {
            replica.progressed(now);
            replica.health.responded();
        });
        self.dispatch_queued(model, now);
    }

    /// Releases all that the request holds, whether it is queued, in flight or refused.
    pub fn finish(&mut self, ticket: Ticket, outcome: Outcome, usage: Usage, now: Time) {
        self.withdraw(ticket, now);
        let Some(State::InFlight(mut in_flight)) = self.requests.remove(ticket) else { return };
        let replica = in_flight.assignment.replica;
        let has_begun = in_flight.generated > 0;
        let was_prefilled = has_begun || outcome == Outcome::Completed;
        in_flight.assignment.end(&in_flight.demand, &mut self.fleet, was_prefilled, now);
        if was_prefilled {
            in_flight.record_cached_context(usage, &mut self.fleet, &self.settings, now);
        } else {
            self.fleet.postpone_turn(in_flight.flow.model, &in_flight.demand, now);
        }
        in_flight.record_decode_rate(outcome, usage, &mut self.fleet, now);
        in_flight.end_remote_prefill(&mut self.fleet, was_prefilled, now);
        if outcome == Outcome::Completed && !usage.estimated {
            in_flight.apply_reported_usage(usage, &mut self.fleet, now);
        } else if let Some(queue) = in_flight.flow.queue(&mut self.fleet).filter(|_| usage == Usage::default()) {
            // No engine accepted the request, so the tenant is refunded.
            queue.charge(in_flight.flow.tenant, -(in_flight.charged as f64));
        }
        in_flight.flow.close(&mut self.fleet, now);
        self.update_health(replica, now, |replica, routing| {
            replica.last_api = in_flight.demand.api;
            outcome.apply_to_health(replica, has_begun, in_flight.last_activity_at, routing, now);
        });
        if matches!(outcome, Outcome::Completed | Outcome::NoVerdict) {
            self.dispatch_queued(in_flight.flow.model, now);
        } else {
            self.request_probe(replica);
            self.retarget_and_dispatch(in_flight.flow.model, now);
        }
    }
}
