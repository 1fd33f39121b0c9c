//! Measures how much prefill the peers dispatch at the moments when requests arrive at this picker.
//!
//! Pickers that choose at the same time all choose the same idle replica. Where that is common, a request does better
//! to wait for its picker's next peer sync, because pickers sync one after another.

use std::time::Duration;

/// A sample spans two syncs, because peers report what they dispatch around a given moment in the next two.
const SYNCS_PER_SAMPLE: u8 = 2;
/// The decay factor of the moving average.
const DECAY: f64 = 0.9;

#[derive(Debug, Default)]
pub(super) struct PeerContention {
    usual_tokens: f64,
    syncs_left: u8,
    tokens: u64,
}

impl PeerContention {
    pub(super) fn arrived(&mut self) {
        if self.syncs_left == 0 {
            self.syncs_left = SYNCS_PER_SAMPLE;
            self.tokens = 0;
        }
    }

    /// Records that peers have dispatched `tokens` of uncached prompts since the last sync.
    pub(super) fn record_peer_prefill(&mut self, tokens: u64) {
        let Some(left) = self.syncs_left.checked_sub(1) else { return };
        self.syncs_left = left;
        self.tokens = self.tokens.saturating_add(tokens);
        if left == 0 {
            self.usual_tokens = self.usual_tokens * DECAY + self.tokens as f64 * (1.0 - DECAY);
        }
    }

    /// Whether the peers' simultaneous prompts usually take longer to prefill than one sync `interval`.
    pub(super) fn is_worth_a_wait(&self, prefill_seconds: Option<f64>, interval: Duration) -> bool {
        self.usual_tokens * prefill_seconds.unwrap_or(0.0) > interval.as_secs_f64()
    }
}
