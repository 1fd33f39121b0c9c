//! How many tokens a replica has generated for each sequence, and when. It prices output that no client has seen.

use std::{collections::VecDeque, time::Duration};

use crate::{
    Time,
    scrape::{Decoded, EngineStats},
};

/// About two minutes of scrapes. What lies before them is taken to have run at their mean rate.
const SAMPLES_KEPT: usize = 64;
/// The decay factor of the moving sums over responses.
const DECAY: f64 = 0.9;

/// Time here is in busy seconds, which pass only while the replica has a request of ours.
#[derive(Debug, Default)]
pub(crate) struct DecodeRate {
    busy_seconds: f64,
    /// The sum over our sequences of the seconds for which each has been there.
    sequence_seconds: f64,
    advanced_at: Time,
    scrape: Option<Scrape>,
    /// Oldest first.
    samples: VecDeque<Sample>,
    /// The tokens of recent responses, for an engine without a live counter.
    response_tokens: f64,
    response_seconds: f64,
}

#[derive(Debug, Clone, Copy)]
struct Scrape {
    at: Time,
    decoded: Decoded,
    busy_seconds: f64,
    sequence_seconds: f64,
    /// Running sequences that were not ours.
    unknown_sequences: u32,
    /// The share of the engine's requests that were running and not waiting.
    running_share: f64,
}

#[derive(Debug, Clone, Copy)]
struct Sample {
    busy_seconds: f64,
    /// What one sequence would have got by then, had it always been there.
    tokens: f64,
}

impl DecodeRate {
    /// Call this before the number of our `sequences` changes. Returns the busy seconds so far.
    pub(crate) fn advance(&mut self, sequences: u32, now: Time) -> f64 {
        let seconds = now.saturating_sub(self.advanced_at).as_secs_f64();
        self.advanced_at = now;
        if sequences > 0 {
            self.busy_seconds += seconds;
            self.sequence_seconds += seconds * f64::from(sequences);
        }
        self.busy_seconds
    }

    pub(crate) fn observe(&mut self, stats: &EngineStats, sequences: u32, now: Time) {
        self.advance(sequences, now);
        let held = stats.running + stats.waiting;
        let latest = stats.decoded.map(|decoded| Scrape {
            at: now,
            decoded,
            busy_seconds: self.busy_seconds,
            sequence_seconds: self.sequence_seconds,
            unknown_sequences: stats.running.saturating_sub(sequences),
            running_share: if stats.waiting == 0 { 1.0 } else { f64::from(stats.running) / f64::from(held) },
        });
        let previous = std::mem::replace(&mut self.scrape, latest);
        let Some((previous, latest)) = previous.zip(latest).filter(|(a, b)| a.busy_seconds < b.busy_seconds) else {
            return;
        };
        if self.samples.is_empty() {
            self.samples.push_back(Sample { busy_seconds: previous.busy_seconds, tokens: 0.0 });
        }
        let before = self.samples.back().map_or(0.0, |sample| sample.tokens);
        self.samples
            .push_back(Sample { busy_seconds: latest.busy_seconds, tokens: before + latest.tokens_since(previous) });
        if self.samples.len() > SAMPLES_KEPT {
            self.samples.pop_front();
        }
    }

    /// One sequence got `tokens` in this time.
    pub(crate) fn record_response(&mut self, tokens: u64, took: Duration) {
        self.response_tokens = self.response_tokens * DECAY + tokens as f64;
        self.response_seconds = self.response_seconds * DECAY + took.as_secs_f64();
    }

    /// Whether another scrape would tell more of the time up to `busy_seconds`.
    pub(crate) fn awaits_scrape(&self, busy_seconds: f64) -> bool {
        self.scrape.is_some_and(|scrape| scrape.busy_seconds < busy_seconds)
    }

    /// What the engine's counter shows that one sequence got between two moments.
    pub(crate) fn counted_between(&self, start: f64, end: f64) -> Option<f64> {
        Some((self.tokens_at(end)? - self.tokens_at(start)?).max(0.0))
    }

    /// Tokens a second, as recent responses have shown.
    pub(crate) fn of_responses(&self) -> Option<f64> {
        (self.response_seconds > 0.0).then(|| self.response_tokens / self.response_seconds)
    }

    fn tokens_at(&self, moment: f64) -> Option<f64> {
        let next = self.samples.partition_point(|sample| sample.busy_seconds < moment);
        let around = next.checked_sub(1).and_then(|previous| self.samples.get(previous)).zip(self.samples.get(next));
        let (earlier, later) = around.or(self.samples.front().zip(self.samples.back()))?;
        let rate = (later.tokens - earlier.tokens) / (later.busy_seconds - earlier.busy_seconds);
        Some(earlier.tokens + rate * (moment - earlier.busy_seconds))
    }
}

impl Scrape {
    /// The tokens generated for each of this picker's sequences since the `previous` scrape.
    fn tokens_since(self, previous: Self) -> f64 {
        let busy_seconds = self.busy_seconds - previous.busy_seconds;
        let ours = (self.sequence_seconds - previous.sequence_seconds) / busy_seconds;
        let each = match (previous.decoded, self.decoded) {
            (Decoded::Tokens(old), Decoded::Tokens(new)) => {
                new.saturating_sub(old) as f64 / (ours + f64::from(previous.unknown_sequences))
            }
            (Decoded::Batches(old), Decoded::Batches(new)) => new.saturating_sub(old) as f64 * previous.running_share,
            _ => 0.0,
        };
        // Other senders' tokens from the time when this picker had no request on the engine are left out.
        let seconds = self.at.saturating_sub(previous.at).as_secs_f64();
        if previous.unknown_sequences > 0 { each * (busy_seconds / seconds).min(1.0) } else { each }
    }
}
