//! How much other pickers place at the very moments at which requests reach this one.
//!
//! Pickers that choose at once all choose the same idle replica. Where that is usual, a request loses less by waiting
//! for its picker's next hearing, since hearings come one after another.

use std::time::Duration;

/// What is placed around a moment is told in the two hearings after it.
const HEARINGS: u8 = 2;
/// Each sample leaves the earlier ones this much of their weight.
const MEMORY: f64 = 0.9;

#[derive(Debug, Default)]
pub(super) struct Crowding {
    usual_tokens: f64,
    hearings_left: u8,
    tokens: u64,
}

impl Crowding {
    pub(super) fn arrived(&mut self) {
        if self.hearings_left == 0 {
            (self.hearings_left, self.tokens) = (HEARINGS, 0);
        }
    }

    /// The others have placed `tokens` of uncached prompts since the last hearing.
    pub(super) fn heard(&mut self, tokens: u64) {
        let Some(left) = self.hearings_left.checked_sub(1) else { return };
        (self.hearings_left, self.tokens) = (left, self.tokens.saturating_add(tokens));
        if left == 0 {
            self.usual_tokens = self.usual_tokens * MEMORY + self.tokens as f64 * (1.0 - MEMORY);
        }
    }

    /// Their prompts take longer to read than the wait can take.
    pub(super) fn is_worth_a_wait(&self, prefill_seconds: Option<f64>, interval: Duration) -> bool {
        self.usual_tokens * prefill_seconds.unwrap_or(0.0) > interval.as_secs_f64()
    }
}
