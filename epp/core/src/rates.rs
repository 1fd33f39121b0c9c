//! How fast a model's engines are, learned from the requests that pass.

use std::time::Duration;

use crate::Time;

/// Each sample leaves the earlier ones this much of their weight.
const MEMORY: f64 = 0.995;
/// Below this, a chat template's own tokens outweigh the prompt's.
const LEAST_TELLING_TOKENS: u64 = 256;

/// A straight line through recent samples, by least squares.
#[derive(Debug, Clone, Copy, Default)]
struct Line {
    count: f64,
    x: f64,
    y: f64,
    xx: f64,
    xy: f64,
}

impl Line {
    fn add(&mut self, x: f64, y: f64) {
        for (sum, term) in
            [(&mut self.count, 1.0), (&mut self.x, x), (&mut self.y, y), (&mut self.xx, x * x), (&mut self.xy, x * y)]
        {
            *sum = *sum * MEMORY + term;
        }
    }

    /// `None` if the samples are too few or too alike to show one.
    fn slope(&self) -> Option<f64> {
        let spread = self.count * self.xx - self.x * self.x;
        (self.count >= 4.0 && spread > self.x * self.x / 100.0)
            .then(|| (self.count * self.xy - self.x * self.y) / spread)
    }

    /// The slope of the line through the origin.
    fn ratio(&self) -> Option<f64> {
        (self.x > 0.0).then(|| self.y / self.x)
    }

    fn mean_x(&self) -> Option<f64> {
        (self.count > 0.0).then(|| self.x / self.count)
    }

    fn mean_y(&self) -> Option<f64> {
        (self.count > 0.0).then(|| self.y / self.count)
    }
}

/// Times are those of a replica of capacity 1.
#[derive(Debug, Default)]
pub(crate) struct Rates {
    /// Time to the first token against uncached tokens, for prompts that had the engine's prefill to themselves.
    prefill: Line,
    /// Time between tokens against the tokens of context in the batch.
    decode: Line,
    /// The engine's count of a prompt's tokens against our estimate.
    tokenizer: Line,
    /// Output against uncached input, of which only the means are used.
    lengths: Line,
    /// The engine's count of cached tokens against what the prefix index led us to expect.
    cache_hits: Line,
}

impl Rates {
    pub(crate) fn saw_prefill(&mut self, uncached_tokens: u64, took: Duration, capacity: f64) {
        self.prefill.add(uncached_tokens as f64, took.as_secs_f64() * capacity);
    }

    pub(crate) fn saw_step(&mut self, context_tokens: u64, took: Duration, capacity: f64) {
        self.decode.add(context_tokens as f64, took.as_secs_f64() * capacity);
    }

    pub(crate) fn saw_prompt(&mut self, estimated_tokens: u64, counted_tokens: u64) {
        if estimated_tokens >= LEAST_TELLING_TOKENS {
            self.tokenizer.add(estimated_tokens as f64, counted_tokens as f64);
        }
    }

    pub(crate) fn saw_cache_hit(&mut self, expected_tokens: f64, cached_tokens: u64) {
        if expected_tokens >= LEAST_TELLING_TOKENS as f64 {
            self.cache_hits.add(expected_tokens, expected_tokens.min(cached_tokens as f64));
        }
    }

    /// The share of the expected cache hits that the engines really have.
    pub(crate) fn cache_hit_rate(&self) -> f64 {
        self.cache_hits.ratio().unwrap_or(1.0)
    }

    pub(crate) fn saw_lengths(&mut self, uncached_tokens: u64, output_tokens: u64) {
        self.lengths.add(uncached_tokens as f64, output_tokens as f64);
    }

    /// Seconds to read one prompt token.
    pub(crate) fn prefill_seconds(&self) -> Option<f64> {
        let ratio = self.prefill.ratio().filter(|ratio| *ratio > 0.0)?;
        Some(self.prefill.slope().filter(|slope| *slope > 0.0).map_or(ratio, |slope| slope.min(ratio)))
    }

    pub(crate) fn step_seconds(&self) -> Option<f64> {
        self.decode.mean_y()
    }

    /// The delay that one token of context adds to a whole answer, in prompt tokens' worth of time.
    pub(crate) fn context_cost(&self) -> f64 {
        let per_step =
            self.decode.slope().zip(self.decode.ratio()).map_or(0.0, |(slope, ratio)| slope.min(ratio).max(0.0));
        self.prefill_seconds().map_or(0.0, |prefill| per_step * self.lengths.mean_y().unwrap_or(0.0) / prefill)
    }

    /// The engine's tokens for each one that we estimate.
    pub(crate) fn token_scale(&self) -> f64 {
        self.tokenizer.ratio().map_or(1.0, |ratio| ratio.clamp(0.25, 4.0))
    }

    pub(crate) fn usual_uncached_tokens(&self) -> Option<f64> {
        self.lengths.mean_x()
    }
}

/// The requests that a replica completes in a second of being busy.
#[derive(Debug, Default)]
pub(crate) struct Throughput {
    gaps: Line,
    last: Time,
}

impl Throughput {
    pub(crate) fn saw_completion(&mut self, started: Time, now: Time) {
        self.gaps.add(now.saturating_sub(self.last.max(started)).as_secs_f64(), 1.0);
        self.last = now;
    }

    pub(crate) fn per_second(&self) -> Option<f64> {
        self.gaps.ratio()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_near(value: f64, expected: f64) -> bool {
        (value / expected - 1.0).abs() < 0.05
    }

    #[test]
    fn the_fixed_part_of_a_prefill_is_not_taken_for_its_rate() {
        let mut rates = Rates::default();
        for seconds_per_token in [1e-3, 2e-5] {
            for tokens in (100..2000).step_by(100).cycle().take(2000) {
                rates.saw_prefill(tokens, Duration::from_secs_f64(0.05 + tokens as f64 * seconds_per_token), 1.0);
            }
            assert!(is_near(rates.prefill_seconds().unwrap(), seconds_per_token));
        }
    }

    #[test]
    fn prompts_of_one_size_still_give_a_rate() {
        let mut rates = Rates::default();
        assert_eq!((rates.prefill_seconds(), rates.context_cost(), rates.token_scale()), (None, 0.0, 1.0));
        (0..50).for_each(|_| rates.saw_prefill(1000, Duration::from_millis(100), 0.5));
        assert!(is_near(rates.prefill_seconds().unwrap(), 5e-5));
    }

    #[test]
    fn context_is_priced_in_prompt_tokens() {
        let mut rates = Rates::default();
        rates.saw_prefill(1000, Duration::from_millis(100), 1.0);
        rates.saw_lengths(1000, 500);
        (1..100).for_each(|step| rates.saw_step(step * 10_000, Duration::from_micros(20_000 + step * 1000), 1.0));
        assert!(is_near(rates.context_cost(), 1e-7 * 500.0 / 1e-4));
    }
}
