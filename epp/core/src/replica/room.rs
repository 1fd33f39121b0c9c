//! Whether a replica can take another request. Scraped metrics lag, so they are corrected by the picker's own counts.

use llmgw_config::settings::Admission;

use super::{Replica, ScrapeSnapshot};

/// What a request needs of a replica.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct CapacityNeed {
    pub(crate) tokens: u64,
    pub(crate) sequences: u32,
    /// The expected output tokens of all the request's sequences together.
    pub(crate) output_tokens: u64,
    /// The prompt tokens that the request probably shares with running requests.
    pub(crate) shared_tokens: u64,
    /// The request is about to time out, which would be worse than a wait or a preemption in the engine.
    pub(crate) is_overdue: bool,
    /// The band's saturation ceiling: the share of slots and KV cache that the request may fill.
    pub(crate) ceiling: f64,
    /// A request at another picker comes first by band or fair share.
    pub(crate) is_outranked: bool,
    /// Several tenants have recently used the request's model.
    pub(crate) shares_model: bool,
}

/// An outranked request leaves this fraction (1/N) of a replica's slots free for the peer's request. It does not leave
/// all of them, because the peer may never use them.
const SPARE_SLOTS_DIVISOR: u32 = 8;
/// An outranked request leaves an idle replica to a peer for only this many syncs, because the peer may never use it.
const MAX_YIELD_SYNCS: u32 = 5;
/// The check against the KV ceiling counts a request as at most this fraction (1/N) of the cache. An outranked request
/// leaves the same fraction free for the peer's request.
const MAX_KV_SHARE_DIVISOR: u64 = 4;

impl Replica {
    pub(crate) fn has_room(&self, need: CapacityNeed, admission: &Admission, pickers: u32) -> bool {
        // An idle replica accepts one request, whatever its gauges say and however large the request is, unless it is
        // being left for a peer.
        let yields_to_peer =
            need.is_outranked && self.peer_load.is_some_and(|peer_load| peer_load.idle_syncs < MAX_YIELD_SYNCS);
        if self.known_load().requests == 0 && !yields_to_peer {
            return true;
        }
        // A very large request is checked for only part of the slots and KV cache that it needs. If it waited for all
        // of them, replicas would sit idle while it blocked the queue.
        let mut limit = self.limit(need.ceiling, admission);
        let mut kv_limit = admission.kv_ceiling * need.ceiling;
        if need.is_outranked {
            limit -= (limit / SPARE_SLOTS_DIVISOR).max(1);
            kv_limit -= 1.0 / MAX_KV_SHARE_DIVISOR as f64;
        }
        let allowance = self.allowance(limit, pickers);
        let sequences = need.sequences.min(allowance / 2).max(1);
        // A request's sequences all end together, so slots seldom come free on a replica that is full of multi-sequence
        // requests. Such a request therefore leaves a few slots for other tenants.
        let left_free = if need.shares_model { (sequences - 1).min(allowance / SPARE_SLOTS_DIVISOR) } else { 0 };
        let tokens =
            self.cache_tokens().map_or(need.tokens, |capacity| need.tokens.min(capacity / MAX_KV_SHARE_DIVISOR));
        self.load.sequences + sequences + left_free <= allowance
            && self.kv_usage(tokens, pickers).is_none_or(|usage| usage <= kv_limit)
            && (need.is_overdue || self.can_finish(need, pickers))
    }

    /// Whether the replica's KV cache can hold the whole prompt, and the expected output of all its requests.
    fn can_finish(&self, need: CapacityNeed, pickers: u32) -> bool {
        let tokens = need.tokens.saturating_sub(need.shared_tokens)
            + self.output_to_reserve(need.output_tokens)
            + self.known_load().future_tokens * u64::from(pickers);
        // The engine will refuse a prompt that it could never hold.
        self.cache_tokens().is_none_or(|capacity| need.tokens > capacity)
            || self.kv_usage(tokens, pickers).is_none_or(|usage| usage <= need.ceiling.max(1.0))
    }

    pub(crate) fn is_large_for(&self, need: CapacityNeed) -> bool {
        self.cache_tokens().is_some_and(|capacity| need.tokens + need.output_tokens > capacity / MAX_KV_SHARE_DIVISOR)
    }

    /// Caps the KV cache reserved for a request's output, so that a request for many choices cannot block all others.
    pub(crate) fn output_to_reserve(&self, expected_tokens: u64) -> u64 {
        self.cache_tokens().map_or(expected_tokens, |capacity| expected_tokens.min(capacity / MAX_KV_SHARE_DIVISOR))
    }

    /// The KV cache tokens that requests hold, or will hold once the engine has scheduled them.
    pub(crate) fn running_tokens(&self, pickers: u32) -> u64 {
        let used = self.kv_usage(0, pickers).zip(self.cache_tokens());
        used.map_or(self.known_load().context_tokens, |(usage, capacity)| (usage * capacity as f64) as u64)
    }

    /// Caps the sequences counted for a request at its band's limit. Otherwise the request would shut out higher bands
    /// until all its sequences had run.
    pub(crate) fn sequences_to_count(&self, sequences: u32, ceiling: f64, admission: &Admission) -> u32 {
        if ceiling < 1.0 { sequences.min(self.limit(ceiling, admission)) } else { sequences }
    }

    /// Whether a new scrape could find room that this picker's own counts cannot.
    pub(crate) fn may_hide_room(&self, ceiling: f64, admission: &Admission, pickers: u32) -> bool {
        !self.stale
            && (self.slots.known().is_none()
                || self.known_load().sequences < self.limit(ceiling, admission)
                || pickers > 1)
    }

    /// The replica's saturation, which is 1 when its slots are full or its KV cache use is at the ceiling.
    pub(crate) fn saturation(&self, admission: &Admission, pickers: u32) -> f64 {
        let slots = self.slots.known().unwrap_or_else(|| self.limit(1.0, admission)).max(1);
        let kv = self.kv_usage(0, pickers).unwrap_or(0.0) / admission.kv_ceiling;
        kv.max(f64::from(self.sequences()) / f64::from(slots))
    }

    /// The known sequences, plus those that other senders had on the engine at the last scrape.
    pub(crate) fn sequences(&self) -> u32 {
        self.known_load().sequences + self.unknown_sequences()
    }

    /// How long a new sequence would wait for a slot, if the replica already has `sequences` sequences.
    pub(crate) fn slot_wait_seconds(&self, sequences: u32) -> f64 {
        let to_end = self.slots.last_known().map_or(0, |slots| (sequences + 1).saturating_sub(slots));
        if to_end == 0 { 0.0 } else { self.completions.per_second().map_or(0.0, |rate| f64::from(to_end) / rate) }
    }

    /// The context tokens in the replica's batch: those of known requests, plus the rest of its KV usage if it has
    /// other senders.
    pub(crate) fn context_tokens(&self) -> u64 {
        let others = self.fresh_snapshot().filter(|_| self.unknown_sequences() > 0).and_then(|snapshot| {
            let used = snapshot.stats.kv_usage? * self.cache_tokens()? as f64;
            Some((used as u64).saturating_sub(snapshot.our_tokens))
        });
        self.known_load().context_tokens.saturating_add(others.unwrap_or(0))
    }

    pub(crate) fn known_slots(&self) -> Option<u32> {
        self.slots.known()
    }

    /// Requests in the engine's own queue.
    pub(crate) fn waiting(&self) -> u32 {
        let scraped = self.fresh_snapshot().map_or(0, |snapshot| snapshot.stats.waiting);
        let ended_since = self
            .fresh_snapshot()
            .map_or(0, |snapshot| snapshot.our_sequences.saturating_sub(self.known_load().sequences));
        let beyond_slots = self.slots.known().map_or(0, |slots| self.sequences().saturating_sub(slots));
        scraped.saturating_sub(ended_since).max(beyond_slots)
    }

    /// The share of the KV cache that would be in use with `extra_tokens` more.
    pub(crate) fn kv_usage(&self, extra_tokens: u64, pickers: u32) -> Option<f64> {
        let snapshot = self.fresh_snapshot()?;
        let change = self.known_load().context_tokens as f64 - snapshot.our_tokens as f64;
        // Assume that each other picker has added as much as this one since the scrape.
        let change = if change > 0.0 { change * f64::from(pickers) } else { change } + extra_tokens as f64;
        let drift = self.cache_tokens().map_or(0.0, |capacity| change / capacity as f64);
        Some((snapshot.stats.kv_usage? + drift).max(0.0))
    }

    /// The most sequences that the engine should hold, from all senders together, for a band with this `ceiling`.
    fn limit(&self, ceiling: f64, admission: &Admission) -> u32 {
        let waiting = self.spec.target_waiting.unwrap_or(admission.target_waiting_per_replica);
        let (whole, share) = match self.slots.known() {
            Some(slots) if ceiling < 1.0 => (slots, ceiling),
            Some(slots) => (slots.saturating_add(waiting), ceiling),
            None if self.stale => (admission.stale_max_inflight, ceiling),
            // The slot count can be learned only by filling the engine, so no slots are reserved for higher bands yet.
            None => (self.slots.guess(waiting), ceiling.max(1.0)),
        };
        ((f64::from(whole) * share + 1e-9) as u32).max(1)
    }

    /// The sequences that this picker may have on the replica: those it had at the last scrape, and its share of the
    /// headroom.
    fn allowance(&self, limit: u32, pickers: u32) -> u32 {
        if let Some(peer_load) = self.peer_load {
            return peer_load.allowance(limit.saturating_sub(peer_load.load.sequences + self.unknown_sequences()));
        }
        // The share is rounded down, or the pickers together would use the slots reserved for higher bands.
        let share = (limit / pickers).max(1);
        let Some(snapshot) = self.fresh_snapshot() else { return share };
        if pickers == 1 {
            return limit.saturating_sub(self.unknown_sequences());
        }
        let total = snapshot.stats.running + snapshot.stats.waiting;
        let ours = snapshot.our_sequences.min(total);
        // A picker below its share grows gradually, and those above theirs shrink, so that none is starved.
        let claim = share.min(ours + 1 + share / 16);
        match limit.checked_sub(total) {
            Some(headroom) => (ours + headroom / pickers).max(claim),
            None => ours.saturating_sub(total - limit).max(claim),
        }
    }

    /// The sequences that the engine reported at the last scrape beyond those that the picker knew of.
    fn unknown_sequences(&self) -> u32 {
        self.fresh_snapshot().map_or(0, |snapshot| {
            (snapshot.stats.running + snapshot.stats.waiting).saturating_sub(snapshot.our_sequences)
        })
    }

    fn fresh_snapshot(&self) -> Option<&ScrapeSnapshot> {
        self.snapshot.as_ref().filter(|snapshot| !self.stale && !snapshot.frozen)
    }
}
