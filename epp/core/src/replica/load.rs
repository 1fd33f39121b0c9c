//! The load that requests put on a replica.

use serde::{Deserialize, Serialize};

/// The load of one request, or the sum of several. The field names are part of the wire format between pickers.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct InFlightLoad {
    pub(crate) requests: u32,
    pub(crate) sequences: u32,
    /// Streams whose first token is still to come.
    pub(crate) silent_streams: u32,
    /// Streams that have begun. The engine is certainly running these.
    pub(crate) live_streams: u32,
    pub(crate) context_tokens: u64,
    /// The part of `context_tokens` that belongs to requests that have produced no token.
    pub(crate) unstarted_tokens: u64,
    /// The part of `unstarted_tokens` that the replica did not have cached.
    pub(crate) uncached_tokens: u64,
    /// The output that is still expected.
    pub(crate) future_tokens: u64,
    /// The cost of the silent streams' prefills.
    #[serde(rename = "unread_streamed")]
    pub(crate) streamed_prefill: u64,
    /// The prefill cost of requests that are not streamed, which do not show when their prefill has ended.
    #[serde(rename = "unread_unstreamed")]
    pub(crate) unstreamed_prefill: u64,
    /// The part of both prefill costs that belongs to short prefills.
    pub(crate) short_prefill: u64,
}

impl InFlightLoad {
    fn combine(self, other: Self, count: impl Fn(u32, u32) -> u32, tokens: impl Fn(u64, u64) -> u64) -> Self {
        Self {
            requests: count(self.requests, other.requests),
            sequences: count(self.sequences, other.sequences),
            silent_streams: count(self.silent_streams, other.silent_streams),
            live_streams: count(self.live_streams, other.live_streams),
            context_tokens: tokens(self.context_tokens, other.context_tokens),
            unstarted_tokens: tokens(self.unstarted_tokens, other.unstarted_tokens),
            uncached_tokens: tokens(self.uncached_tokens, other.uncached_tokens),
            future_tokens: tokens(self.future_tokens, other.future_tokens),
            streamed_prefill: tokens(self.streamed_prefill, other.streamed_prefill),
            unstreamed_prefill: tokens(self.unstreamed_prefill, other.unstreamed_prefill),
            short_prefill: tokens(self.short_prefill, other.short_prefill),
        }
    }

    /// Adds two loads. The result is capped far above any real load, so that a peer's report cannot overflow later
    /// sums.
    pub(crate) fn plus(self, other: Self) -> Self {
        self.combine(other, |a, b| a.saturating_add(b).min(1 << 24), |a, b| a.saturating_add(b).min(1 << 48))
    }

    /// Replaces one request's part of a sum.
    pub(super) fn replace(&mut self, old: Self, new: Self) {
        *self = self.combine(new, |a, b| a + b, |a, b| a + b).combine(old, |a, b| a - b, |a, b| a - b);
    }

    /// A request's load when it has produced `tokens` more.
    pub(crate) fn after_output(self, tokens: u64) -> Self {
        Self {
            requests: self.requests,
            sequences: self.sequences,
            live_streams: self.live_streams + self.silent_streams,
            context_tokens: self.context_tokens + tokens,
            future_tokens: self.future_tokens.saturating_sub(tokens),
            ..Self::default()
        }
    }

    pub(super) fn prefill(self) -> u64 {
        self.streamed_prefill + self.unstreamed_prefill
    }

    /// The part of `amount` that belongs to `queued` requests, if it is divided evenly among the requests that have
    /// produced no token.
    pub(super) fn share_of_queued(self, amount: u64, queued: u32) -> u64 {
        let unstarted = self.requests.saturating_sub(self.live_streams).max(1);
        amount / u64::from(unstarted) * u64::from(queued.min(unstarted))
    }

    pub(super) fn tokens_of_queued(self, queued: u32) -> u64 {
        self.share_of_queued(self.unstarted_tokens, queued)
    }
}
