//! Which replicas may begin a request's prefill now.
//!
//! A conversation's next turn goes at once to the replica that has it cached. Any other prompt waits until an engine
//! has nearly finished its pending prefills. A long prompt also waits for room in a KV cache, where conversations that
//! are between turns count as occupying space. If the prompt evicted them, each would be prefilled again on its return
//! and evict another.

use std::time::Duration;

use super::{
    Eligibility,
    filter::{FilterResult, FilteredReplica},
    placement::BlockReason,
};
use crate::{Time, rates::Cached, replica::SHORT_PREFILL};

/// A conversation's turn is warm on a replica that has at least this share of its prompt cached.
pub(super) const WARM_SHARE: f64 = 0.5;
/// A conversation is being evicted if its replica has less than this share of its last prompt cached.
const INTACT_SHARE: f64 = 0.9;
/// A prompt that has waited for `Admission::longest_hold` is forced into a full cache, provided that long prefills take
/// less than this share of the replica's time. At a much higher share, forced prompts would evict all other
/// conversations.
const FORCED_PREFILL_SHARE: f64 = 0.25;
/// A wait or a prefill counts as brief if it is below this share of `Admission::longest_hold`, which gives 10 s by
/// default. The time to first token is then still acceptable.
const BRIEF_SHARE_OF_HOLD: f64 = 1.0 / 24.0;

/// The inputs to prefill admission, other than the state of each replica.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct PrefillOptions {
    pub(super) band: usize,
    /// Another long prompt is ahead of this request.
    pub(super) follows_long_prompt: bool,
    /// Conversations dominate the model's load, and its engines do cache them.
    pub(super) protects_conversations: bool,
    /// The longest wait in the request's band, as a share of `Admission::longest_hold`.
    pub(super) urgency: f64,
}

impl FilterResult<'_> {
    /// Excludes the open replicas on which this prompt would evict other conversations, or miss its own cached prefix.
    pub(super) fn protect_caches(&mut self, options: PrefillOptions, now: Time) {
        if self.is_retry() {
            return;
        }
        // A band whose ceiling is above 1 must not be kept waiting, so this check does not apply to it.
        if options.protects_conversations && self.need.ceiling <= 1.0 {
            self.close(Eligibility::CacheFull, |filtered, entry| !filtered.cache_admits(entry, options, now));
        }
        if let Some(until) = self.worth_waiting_for_own_replica() {
            // After `until`, the request may move to another replica. Like any uncached prompt, it is then still
            // limited to a small share of a busy replica's time.
            self.close(Eligibility::LacksPrefix, |filtered, entry| {
                let is_busy = options.protects_conversations && !is_forced_in(entry, options, now);
                !filtered.is_warm(entry) && !filtered.is_short(entry) && (now < until || is_busy)
            });
        }
    }

    /// Returns whether any open replica could begin the prefill at once. If none could, all are marked `Prefilling`.
    /// Otherwise all stay open, and the scorers weigh each replica's backlog against what it has cached.
    pub(super) fn pace_prefills(&mut self, options: PrefillOptions, now: Time) -> bool {
        let can_begin =
            self.in_state(Eligibility::Available).any(|entry| self.is_retry() || self.can_begin(entry, options, now));
        if !can_begin {
            self.exclude(Eligibility::Prefilling, |_| true);
        }
        can_begin
    }

    /// Whether some replica has room for the request, but may not begin its prefill yet.
    pub(super) fn is_deferred(&self) -> bool {
        self.entries.iter().any(|entry| {
            matches!(entry.state, Eligibility::Prefilling | Eligibility::CacheFull | Eligibility::LacksPrefix)
        })
    }

    /// Whether the request has been admitted before, in which case its response may already have begun.
    fn is_retry(&self) -> bool {
        !self.demand.caller.avoided.is_empty()
    }

    /// Classifies why no replica is open to the request.
    pub(super) fn block_reason(&self) -> BlockReason {
        let is_long = |entry: &FilteredReplica<'_>| {
            entry.state == Eligibility::CacheFull || !(self.is_short(entry) || self.is_warm(entry))
        };
        let defers_long_prefill =
            self.in_state(Eligibility::Prefilling).chain(self.in_state(Eligibility::CacheFull)).any(is_long);
        let is_too_large = |entry: &FilteredReplica<'_>| entry.replica.is_large_for(self.need) && !self.need.is_overdue;
        let mut unavailable = self
            .in_state(Eligibility::Full)
            .chain(self.in_state(Eligibility::Quiet))
            .chain(self.in_state(Eligibility::Prefilling));
        if defers_long_prefill && unavailable.all(is_long) {
            BlockReason::LongPrefill
        } else if defers_long_prefill
            || self.in_state(Eligibility::LacksPrefix).next().is_some()
            || self.in_state(Eligibility::Full).any(is_too_large)
        {
            BlockReason::RequestSpecific
        } else {
            BlockReason::NoRoom
        }
    }

    fn close(&mut self, state: Eligibility, applies: impl Fn(&Self, &FilteredReplica<'_>) -> bool) {
        for index in 0..self.entries.len() {
            if self.entries[index].state == Eligibility::Available && applies(self, &self.entries[index]) {
                self.entries[index].state = state;
            }
        }
    }

    /// The time until which a turn waits for the full replica that has it cached. The wait is as long as the prefill
    /// that the cache hit saves.
    fn worth_waiting_for_own_replica(&self) -> Option<Time> {
        let caller = &self.demand.caller;
        let is_free_to_choose = caller.pin.is_none() && caller.subset.is_none();
        let warm_entry = self.in_state(Eligibility::Full).find(|entry| is_free_to_choose && self.is_warm(entry))?;
        let saved = self.prefill_cost(Cached::default()) - self.prefill_cost(warm_entry.cached);
        let saved = warm_entry.replica.time_to_prefill(saved, Some(self.rates.likely_prefill_seconds()))?;
        Some(self.demand.turn.since + saved.min(self.settings.admission.queue_ttl / 2))
    }

    /// The earliest time at which a replica that is busy with other prefills should be ready for this prompt.
    pub(super) fn next_prefill_opening(&self, now: Time) -> Option<Time> {
        let wait = |entry: &FilteredReplica<'_>| {
            let excess = self.excess_prefill(entry, now);
            entry.replica.time_to_prefill(excess, self.rates.prefill_seconds()).filter(|_| excess > 0.0)
        };
        let soonest = self.in_state(Eligibility::Prefilling).filter_map(wait).min()?;
        Some(now + soonest.max(Duration::from_millis(10)))
    }

    fn is_warm(&self, entry: &FilteredReplica<'_>) -> bool {
        self.demand.turn.earlier.is_some() && entry.cached.share >= WARM_SHARE
    }

    fn is_short(&self, entry: &FilteredReplica<'_>) -> bool {
        self.prefill_cost(entry.cached) <= SHORT_PREFILL
    }

    fn can_begin(&self, entry: &FilteredReplica<'_>, options: PrefillOptions, now: Time) -> bool {
        let prefills_elsewhere = entry.partner.is_some() || entry.replica.spec.provider.is_some();
        let has_turn = !options.follows_long_prompt || self.is_short(entry);
        prefills_elsewhere || self.is_warm(entry) || (has_turn && self.excess_prefill(entry, now) == 0.0)
    }

    fn excess_prefill(&self, entry: &FilteredReplica<'_>, now: Time) -> f64 {
        entry.replica.excess_prefill(self.is_short(entry), self.need.ceiling, self.rates.prefill_seconds(), now)
    }

    /// Whether the replica's KV cache has room for the prompt. Only conversations in the request's band and in higher
    /// bands are protected from it.
    fn cache_admits(&self, entry: &FilteredReplica<'_>, options: PrefillOptions, now: Time) -> bool {
        let replica = entry.replica;
        let working_set = &entry.replica.working_set;
        // An engine refuses a prompt that it could never hold, and evicts nothing for it.
        let can_hold = replica.cache_tokens().is_some_and(|tokens| self.need.tokens <= tokens);
        let Some(capacity) = replica.retained_tokens().filter(|_| can_hold) else { return true };
        let idle = working_set.idle_tokens(options.band).saturating_sub(self.demand.turn.own_idle_tokens(replica));
        let fill = (replica.running_tokens(self.pickers) + idle + self.need.tokens) as f64 / capacity as f64;
        if idle == 0 || fill <= self.settings.admission.kv_ceiling {
            return true;
        }
        let has_higher_band = options.band.checked_sub(1).is_some_and(|higher| working_set.idle_tokens(higher) > 0);
        let may_stay = if self.is_warm(entry) {
            // In a cache that overflows, one of the conversations must make way, or they would evict one another in turn.
            fill <= 1.0 || (!has_higher_band && (self.is_short(entry) || self.is_intact(entry)))
        } else {
            self.is_short(entry)
        };
        may_stay
            || is_forced_in(entry, options, now)
            || (!has_higher_band && self.is_cheaper_than_holding(entry, options, now))
    }

    /// Whether to prefill now instead of holding the request. When the load only just exceeds the KV caches, a few
    /// quick prefills cost less than holding those requests would.
    fn is_cheaper_than_holding(&self, entry: &FilteredReplica<'_>, options: PrefillOptions, now: Time) -> bool {
        let brief = self.settings.admission.longest_hold().mul_f64(BRIEF_SHARE_OF_HOLD);
        let cost = self.prefill_cost(entry.cached);
        let takes = entry.replica.time_to_prefill(cost, Some(self.rates.likely_prefill_seconds()));
        options.urgency < BRIEF_SHARE_OF_HOLD
            && takes.is_some_and(|takes| takes < brief)
            && entry.replica.working_set.prefill_share(now) < FORCED_PREFILL_SHARE
    }

    fn is_intact(&self, entry: &FilteredReplica<'_>) -> bool {
        let last_prompt = self.demand.turn.earlier.map_or(0, |earlier| earlier.tokens).min(self.need.tokens);
        entry.cached.share * self.need.tokens as f64 >= INTACT_SHARE * last_prompt as f64
    }
}

fn is_forced_in(entry: &FilteredReplica<'_>, options: PrefillOptions, now: Time) -> bool {
    entry.replica.working_set.prefill_share(now) < FORCED_PREFILL_SHARE * options.urgency.min(1.0)
}
