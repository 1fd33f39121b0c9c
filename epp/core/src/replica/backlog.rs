//! The prompt tokens that a replica has still to read. An engine does not say how far it is, so they drain with time.

use super::{Load, Replica};
use crate::Time;

#[derive(Debug, Default)]
pub(super) struct Backlog {
    tokens: f64,
    at: Time,
}

impl Load {
    pub(super) fn unread(self) -> u64 {
        self.unread_streamed + self.unread_unstreamed
    }
}

impl Replica {
    /// `prefill_seconds` is the model's time for one token. While it is unknown, nothing drains.
    pub(crate) fn pending_prefill(&self, prefill_seconds: Option<f64>, now: Time) -> f64 {
        let load = self.known_load();
        let unread = load.unread() as f64;
        let Some(seconds) = prefill_seconds.filter(|_| unread > 0.0) else { return unread };
        let drained = now.saturating_sub(self.backlog.at).as_secs_f64() * self.capacity / seconds;
        // A stream that is still silent has not been read, however late it is.
        (self.backlog.tokens - drained).clamp(load.unread_streamed as f64 / 8.0, unread)
    }

    /// Whether no prompt that we know of was read there since `moment`.
    pub(crate) fn has_only_decoded_since(&self, moment: Time) -> bool {
        self.known_load().silent_streams == 0 && self.backlog.at < moment
    }

    /// Call this before the request is added to the load.
    pub(crate) fn queue_prefill(&mut self, tokens: u64, prefill_seconds: Option<f64>, now: Time) {
        self.backlog = Backlog { tokens: self.pending_prefill(prefill_seconds, now) + tokens as f64, at: now };
    }

    /// A first token shows where the engine really is. Call this after the load has changed.
    pub(crate) fn prefill_ended(&mut self, prefill_seconds: Option<f64>, now: Time) {
        let tokens = self.pending_prefill(prefill_seconds, now).max(self.known_load().unread_streamed as f64);
        self.backlog = Backlog { tokens, at: now };
    }

    /// The same two for what other pickers report, given the load and the pending tokens `before`.
    pub(super) fn prefill_changed(&mut self, before: Load, pending: f64, now: Time) {
        let after = self.known_load();
        if after.unread() > before.unread() {
            self.backlog = Backlog { tokens: pending + (after.unread() - before.unread()) as f64, at: now };
        } else if after.unread_streamed < before.unread_streamed {
            self.backlog = Backlog { tokens: after.unread_streamed as f64, at: now };
        }
    }
}
