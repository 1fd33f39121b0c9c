//! Estimates how fast a model's engines prefill and decode, from the requests that they serve.

use std::time::Duration;

use crate::Time;

/// The decay factor of the moving sums.
const DECAY: f64 = 0.995;
/// Samples of fewer tokens are ignored, because the chat template's own tokens would outweigh the prompt's.
const MIN_SAMPLE_TOKENS: u64 = 256;
pub(crate) const USUAL_PREFILL_SECONDS: f64 = 100e-6;
const USUAL_OUTPUT_TOKENS: u64 = 512;
/// A prompt token takes longer to prefill the more context precedes it. These are the candidates for the extra cost per
/// token of context, relative to a token without context. Real engines range from 1/14,000 to 1/37,000.
const ATTENTION_COSTS: [f64; 6] = [0.0, 1.0 / 128e3, 1.0 / 64e3, 1.0 / 32e3, 1.0 / 16e3, 1.0 / 8e3];
/// The cost of loading one token's KV cache from CPU memory, relative to prefilling the token. For an 8B model, that is
/// about 128 KB at 40 GB/s, against 14 µs of prefill.
const OFFLOAD_COST: f64 = 0.2;
/// Another of [`ATTENTION_COSTS`] replaces the current one only if its residual is below this share of the current
/// one's.
const CLEARLY_BETTER: f64 = 0.8;

/// A prompt's tokens, split into the prefix that the engine has cached and the rest, which it must compute.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Prefill {
    pub(crate) cached_tokens: f64,
    pub(crate) uncached_tokens: f64,
    /// The part of `cached_tokens` that must be loaded from CPU memory.
    pub(crate) offloaded_tokens: f64,
}

/// The share of a prompt that a replica has cached in any tier, and the share that it has only in CPU memory.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Cached {
    pub(crate) share: f64,
    pub(crate) offloaded_share: f64,
}

impl Prefill {
    pub(crate) fn of(prompt_tokens: u64, cached: Cached) -> Self {
        let tokens = prompt_tokens as f64;
        Self {
            cached_tokens: tokens * cached.share,
            uncached_tokens: tokens * (1.0 - cached.share),
            offloaded_tokens: tokens * cached.offloaded_share,
        }
    }

    fn cost(self, attention_cost: f64) -> f64 {
        let mean_context = self.cached_tokens + self.uncached_tokens / 2.0;
        self.uncached_tokens * (1.0 + attention_cost * mean_context) + self.offloaded_tokens * OFFLOAD_COST
    }
}

/// A straight line through recent samples, by least squares.
#[derive(Debug, Clone, Copy, Default)]
struct LinearFit {
    count: f64,
    x: f64,
    y: f64,
    xx: f64,
    xy: f64,
    yy: f64,
}

impl LinearFit {
    fn add(&mut self, x: f64, y: f64) {
        let sums = [&mut self.count, &mut self.x, &mut self.y, &mut self.xx, &mut self.xy, &mut self.yy];
        for (sum, term) in sums.into_iter().zip([1.0, x, y, x * x, x * y, y * y]) {
            *sum = *sum * DECAY + term;
        }
    }

    /// The sum of the squared distances from the line.
    fn residual(&self) -> Option<f64> {
        let covariance = self.xy - self.x * self.y / self.count;
        Some(self.yy - self.y * self.y / self.count - self.slope()? * covariance)
    }

    /// Whether the line explains more than half of the samples' variance.
    fn fits_well(&self) -> bool {
        let variation = self.yy - self.y * self.y / self.count;
        self.residual().is_some_and(|residual| residual < variation / 2.0)
    }

    /// `None` if there are too few samples, or their `x` values are too close together to give a slope.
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

/// A model's measured prefill and decode rates. Times are those of a replica of capacity 1.
#[derive(Debug, Default)]
pub(crate) struct Rates {
    /// Time to first token against prefill cost, sampled from prompts that the engine prefilled with no other prompt.
    /// There is a line for each of [`ATTENTION_COSTS`].
    prefill: [LinearFit; ATTENTION_COSTS.len()],
    /// The index of the line in `prefill` that fits best.
    best_fit: usize,
    /// Time between tokens against the tokens of context in the batch.
    decode: LinearFit,
    /// The engine's count of a prompt's tokens against our estimate.
    tokenizer: LinearFit,
    /// Output tokens against uncached prompt tokens. Only the two means are used.
    lengths: LinearFit,
    /// The engine's count of cached tokens against what the prefix index led us to expect.
    cache_hits: LinearFit,
    /// Like `cache_hits`, but only for requests for which the engine had no need to evict anything.
    cache_hits_without_eviction: LinearFit,
}

impl Rates {
    pub(crate) fn record_prefill(&mut self, prefill: Prefill, took: Duration, capacity: f64) {
        for (line, attention_cost) in self.prefill.iter_mut().zip(ATTENTION_COSTS) {
            line.add(prefill.cost(attention_cost), took.as_secs_f64() * capacity);
        }
        let residual = |index: usize| self.prefill[index].residual().unwrap_or(f64::INFINITY);
        let best = (0..ATTENTION_COSTS.len()).min_by(|a, b| residual(*a).total_cmp(&residual(*b))).unwrap_or(0);
        if residual(best) < CLEARLY_BETTER * residual(self.best_fit) {
            self.best_fit = best;
        }
    }

    /// The cost of a prefill, in units of a token at the start of a prompt, which is the cheapest.
    pub(crate) fn prefill_cost(&self, prefill: Prefill) -> f64 {
        prefill.cost(ATTENTION_COSTS[self.best_fit])
    }

    pub(crate) fn record_step(&mut self, context_tokens: u64, took: Duration, capacity: f64) {
        self.decode.add(context_tokens as f64, took.as_secs_f64() * capacity);
    }

    pub(crate) fn record_prompt(&mut self, estimated_tokens: u64, counted_tokens: u64) {
        if estimated_tokens >= MIN_SAMPLE_TOKENS {
            self.tokenizer.add(estimated_tokens as f64, counted_tokens as f64);
        }
    }

    pub(crate) fn record_cache_hit(&mut self, expected_tokens: f64, cached_tokens: u64, had_spare_cache: bool) {
        if expected_tokens < MIN_SAMPLE_TOKENS as f64 {
            return;
        }
        let found_tokens = expected_tokens.min(cached_tokens as f64);
        self.cache_hits.add(expected_tokens, found_tokens);
        if had_spare_cache {
            self.cache_hits_without_eviction.add(expected_tokens, found_tokens);
        }
    }

    /// False if the engines have prefix caching turned off, or their prompts differ from what we hash.
    pub(crate) fn engines_cache_prompts(&self) -> bool {
        self.cache_hits_without_eviction.ratio().is_none_or(|rate| rate >= 0.25)
    }

    /// The share of the expected cache hits that the engines really have.
    pub(crate) fn cache_hit_rate(&self) -> f64 {
        self.cache_hits.ratio().unwrap_or(1.0)
    }

    pub(crate) fn record_lengths(&mut self, uncached_tokens: u64, output_tokens: u64) {
        self.lengths.add(uncached_tokens as f64, output_tokens as f64);
    }

    /// Seconds for each token of [`Self::prefill_cost`].
    pub(crate) fn prefill_seconds(&self) -> Option<f64> {
        let line = &self.prefill[self.best_fit];
        let ratio = line.ratio().filter(|ratio| *ratio > 0.0)?;
        let Some(slope) = line.slope() else { return Some(ratio) };
        // If the wait for the engine's next step dominates the samples, the slope can come out as zero, which would
        // turn off prefill pacing. So unless the line fits well, the result is at least half of the plain ratio.
        let least = if slope > 0.0 && line.fits_well() { 0.0 } else { ratio / 2.0 };
        Some(slope.clamp(least, ratio))
    }

    /// Like [`Self::prefill_seconds`], but a typical GPU's figure until one has been measured.
    pub(crate) fn likely_prefill_seconds(&self) -> f64 {
        self.prefill_seconds().unwrap_or(USUAL_PREFILL_SECONDS)
    }

    /// Returns the expected output of one sequence: the model's mean output, limited to `cap`.
    pub(crate) fn likely_output_tokens(&self, cap: Option<u64>) -> u64 {
        let usual = self.lengths.mean_y().map_or(USUAL_OUTPUT_TOKENS, |mean| mean as u64);
        cap.map_or(usual, |cap| cap.min(usual))
    }

    pub(crate) fn step_seconds(&self) -> Option<f64> {
        self.decode.mean_y()
    }

    /// The decode time that one more token of context adds to a typical response, in units of [`Self::prefill_cost`].
    pub(crate) fn context_cost(&self) -> f64 {
        let per_step =
            self.decode.slope().zip(self.decode.ratio()).map_or(0.0, |(slope, ratio)| slope.min(ratio).max(0.0));
        self.prefill_seconds().map_or(0.0, |prefill| per_step * self.lengths.mean_y().unwrap_or(0.0) / prefill)
    }

    /// The ratio of the engine's token counts to the gateway's estimates.
    pub(crate) fn token_scale(&self) -> f64 {
        self.tokenizer.ratio().map_or(1.0, |ratio| ratio.clamp(0.25, 4.0))
    }

    pub(crate) fn usual_uncached_tokens(&self) -> Option<f64> {
        self.lengths.mean_x()
    }
}

/// Measures how many requests a replica completes per second of busy time.
#[derive(Debug, Default)]
pub(crate) struct Throughput {
    gaps: LinearFit,
    last: Time,
}

impl Throughput {
    pub(crate) fn record_completion(&mut self, started: Time, now: Time) {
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

    fn prompt(tokens: u64, share: f64) -> Prefill {
        Prefill::of(tokens, Cached { share, offloaded_share: 0.0 })
    }

    fn is_near(value: f64, expected: f64) -> bool {
        (value / expected - 1.0).abs() < 0.05
    }

    #[test]
    fn the_fixed_part_of_a_prefill_is_not_taken_for_its_rate() {
        let mut rates = Rates::default();
        for seconds_per_token in [1e-3, 2e-5] {
            for tokens in (100..2000).step_by(100).cycle().take(2000) {
                rates.record_prefill(
                    prompt(tokens, 0.0),
                    Duration::from_secs_f64(0.05 + tokens as f64 * seconds_per_token),
                    1.0,
                );
            }
            assert!(is_near(rates.prefill_seconds().unwrap(), seconds_per_token));
        }
    }

    #[test]
    fn a_prefill_is_not_taken_for_free_when_short_prompts_have_waited_for_longer_steps() {
        let mut rates = Rates::default();
        for (tokens, step_ms) in [(1000, 30), (1000, 110), (2000, 20)].into_iter().cycle().take(600) {
            let took = Duration::from_millis(step_ms) + Duration::from_micros(55 * tokens);
            rates.record_prefill(prompt(tokens, 0.0), took, 1.0);
        }
        assert!((30e-6..110e-6).contains(&rates.prefill_seconds().unwrap()), "{:?}", rates.prefill_seconds());
    }

    #[test]
    fn the_cost_of_attention_is_learned() {
        let seconds = |prefill: Prefill| 0.02 + 15e-6 * prefill.cost(1.0 / 15e3);
        let mut rates = Rates::default();
        for (tokens, cached_share) in [(20_000, 0.0), (60_000, 0.95), (120_000, 0.99), (90_000, 0.0), (3000, 0.0)] {
            let prefill = prompt(tokens, cached_share);
            rates.record_prefill(prefill, Duration::from_secs_f64(seconds(prefill)), 1.0);
        }
        for prefill in [prompt(200_000, 0.0), prompt(150_000, 0.9)] {
            assert!(is_near(rates.prefill_cost(prefill) * rates.prefill_seconds().unwrap(), seconds(prefill)));
        }
    }

    #[test]
    fn prompts_of_one_size_still_give_a_rate() {
        let mut rates = Rates::default();
        assert_eq!((rates.prefill_seconds(), rates.context_cost(), rates.token_scale()), (None, 0.0, 1.0));
        for _ in 0..50 {
            rates.record_prefill(prompt(1000, 0.0), Duration::from_millis(100), 0.5);
        }
        assert!(is_near(rates.prefill_seconds().unwrap(), 5e-5));
    }

    #[test]
    fn context_is_priced_in_prompt_tokens() {
        let mut rates = Rates::default();
        rates.record_prefill(prompt(1000, 0.0), Duration::from_millis(100), 1.0);
        rates.record_lengths(1000, 500);
        for step in 1..100 {
            rates.record_step(step * 10_000, Duration::from_micros(20_000 + step * 1000), 1.0);
        }
        assert!(is_near(rates.context_cost(), 1e-7 * 500.0 / 1e-4));
    }
}
