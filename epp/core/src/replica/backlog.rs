//! A replica's pending prefill. Engines do not report prefill progress, so the estimate drains with time.
//!
//! All amounts are costs, as [`crate::rates::Rates::prefill_cost`] counts them.

use std::time::Duration;

use super::{InFlightLoad, Replica};
use crate::{Time, rates::USUAL_PREFILL_SECONDS};

/// A prefill of up to this cost is short. It may pass long prefills in the picker's queue, and may be sent to an engine
/// that is still running one.
pub(crate) const SHORT_PREFILL: f64 = 16_384.0;
/// An engine is sent more prompts while its pending prefill is at most this. It is vLLM's token budget for one step.
const LOOKAHEAD: f64 = 8192.0;
/// The lookahead in seconds, for an engine so fast that it would finish [`LOOKAHEAD`] before the next prompt arrives.
const LOOKAHEAD_SECONDS: f64 = 0.1;
/// A long prompt is sent only once the pending long prefills are down to the lookahead divided by this number.
const LONG_LOOKAHEAD_DIVISOR: f64 = 8.0;
/// A stream that is still silent is taken to have this share of its prefill left, however late it is.
const LATE_SHARE: f64 = 0.125;

#[derive(Debug, Default)]
pub(super) struct Backlog {
    tokens: f64,
    at: Time,
    since_scrape: u64,
}

impl Backlog {
    pub(super) fn scraped(&mut self) {
        self.since_scrape = 0;
    }

    fn set(&mut self, tokens: f64, now: Time) {
        self.tokens = tokens;
        self.at = now;
    }
}

impl Replica {
    /// The estimated prefill cost that the replica has yet to process. `prefill_seconds` is the model's time for one
    /// token. While that is unknown, the estimate does not drain with time.
    pub(crate) fn pending_prefill(&self, prefill_seconds: Option<f64>, now: Time) -> f64 {
        let load = self.known_load();
        match prefill_seconds.filter(|_| load.prefill() > 0) {
            Some(seconds) => {
                self.undrained(seconds, now).clamp(load.streamed_prefill as f64 * LATE_SHARE, load.prefill() as f64)
            }
            None => load.prefill() as f64,
        }
    }

    fn undrained(&self, prefill_seconds: f64, now: Time) -> f64 {
        self.backlog.tokens - now.saturating_sub(self.backlog.at).as_secs_f64() * self.capacity / prefill_seconds
    }

    /// The pending prefill that must drain before the replica takes another prompt. `ceiling` is the saturation ceiling
    /// of the request's band.
    ///
    /// Unlike [`Self::pending_prefill`], this goes by the engine's own queue, since a stream may be silent long after its
    /// prefill.
    pub(crate) fn excess_prefill(&self, is_short: bool, ceiling: f64, prefill_seconds: Option<f64>, now: Time) -> f64 {
        let load = self.known_load();
        let Some(stats) = self.stats().filter(|_| load.prefill() > 0) else { return 0.0 };
        let not_started = (load.share_of_queued(load.prefill(), stats.waiting) + self.backlog.since_scrape) as f64;
        let streamed = load.streamed_prefill as f64;
        let (ahead, lookahead) = match prefill_seconds {
            Some(seconds) => {
                let if_slower = not_started.min(streamed) * if stats.waiting > 0 { 1.0 } else { LATE_SHARE };
                (
                    self.undrained(seconds, now).max(if_slower),
                    LOOKAHEAD.max(LOOKAHEAD_SECONDS * self.capacity / seconds),
                )
            }
            None => (self.undrained(USUAL_PREFILL_SECONDS, now).min(streamed).max(not_started), 2.0 * LOOKAHEAD),
        };
        let lookahead = lookahead * ceiling.max(1.0);
        let of_short = ahead.min(load.short_prefill as f64);
        if is_short {
            return (of_short - lookahead).max(0.0);
        }
        // A later request would wait for both prefills, so a long prompt is sent only when the previous long one is
        // almost done.
        let of_long = ahead.min(load.prefill().saturating_sub(load.short_prefill) as f64);
        (of_short - lookahead).max(of_long - lookahead / LONG_LOOKAHEAD_DIVISOR).max(0.0)
    }

    /// `None` while the model's speed is unknown.
    pub(crate) fn time_to_prefill(&self, cost: f64, prefill_seconds: Option<f64>) -> Option<Duration> {
        Duration::try_from_secs_f64(cost * prefill_seconds? / self.capacity).ok()
    }

    /// Whether the replica has run no known prefill since `moment`.
    pub(crate) fn has_only_decoded_since(&self, moment: Time) -> bool {
        self.known_load().silent_streams == 0 && self.backlog.at < moment
    }

    /// Adds a prefill to the backlog. Call this before the request is added to the load.
    pub(crate) fn queue_prefill(&mut self, cost: u64, prefill_seconds: Option<f64>, now: Time) {
        self.backlog.set(self.pending_prefill(prefill_seconds, now) + cost as f64, now);
        self.backlog.since_scrape = self.backlog.since_scrape.saturating_add(cost);
    }

    /// Corrects the backlog when a first token shows that a prefill has ended. Call this after the load has changed.
    pub(crate) fn prefill_ended(&mut self, prefill_seconds: Option<f64>, now: Time) {
        let pending = self.pending_prefill(prefill_seconds, now).max(self.known_load().streamed_prefill as f64);
        self.backlog.set(pending, now);
    }

    /// Does the work of [`Self::queue_prefill`] and [`Self::prefill_ended`] for the load that peers report. `before`
    /// and `pending` are the load and the pending prefill before the report.
    pub(super) fn prefill_changed(&mut self, before: InFlightLoad, pending: f64, now: Time) {
        let after = self.known_load();
        if let Some(added @ 1..) = after.prefill().checked_sub(before.prefill()) {
            self.backlog.set(pending + added as f64, now);
            self.backlog.since_scrape = self.backlog.since_scrape.saturating_add(added);
        } else if after.streamed_prefill < before.streamed_prefill {
            self.backlog.set(after.streamed_prefill as f64, now);
        }
    }
}
