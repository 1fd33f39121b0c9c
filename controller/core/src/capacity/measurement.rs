//! The results of `ctl bench`. They are evaluated against the current SLO, so changing the SLO needs no new run.

use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Slo;

/// The knee of a ramp is the first step that reaches this share of the best throughput. Larger batches only add
/// latency.
const KNEE: f64 = 0.95;
/// The search ends when the capacity is known to one part in this many.
const PRECISION: u32 = 16;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Measurement {
    /// The revision of the profile's workload.
    pub revision: String,
    pub engine_version: Option<String>,
    /// When the benchmark ran, in seconds since the Unix epoch.
    pub measured_at: u64,
    #[serde(flatten)]
    pub shape: Shape,
    /// Whether clients' requests reached the replica during the benchmark.
    pub had_traffic: bool,
    /// The first ramp has no shared prefix, and is the one that capacity is derived from.
    pub ramps: Vec<Ramp>,
}

/// The token counts of every request in a benchmark.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Shape {
    pub prompt_tokens: u32,
    pub output_tokens: u32,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Ramp {
    /// How much of each prompt all requests share.
    pub prefix_percent: u32,
    /// The ramp's steps, in order of concurrency.
    pub steps: Vec<Step>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Step {
    pub concurrency: u32,
    pub requests: u32,
    /// The error that ended the step early.
    pub failure: Option<String>,
    pub requests_per_second: f64,
    /// Output tokens a second.
    pub tokens_per_second: f64,
    pub ttft_p50_ms: f64,
    pub ttft_p95_ms: f64,
    pub ttft_p99_ms: f64,
    pub tpot_p50_ms: f64,
    pub tpot_p99_ms: f64,
    /// The percentage of prompt tokens that were cached, if the engine reports it.
    pub cached_percent: Option<f64>,
}

/// The timing of one response.
#[derive(Debug, Clone, Copy)]
pub struct Sample {
    pub ttft: Duration,
    pub total: Duration,
    pub output_tokens: u32,
    pub cached_share: Option<f64>,
}

/// What a replica serves within the SLO.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Capacity {
    /// The step with the highest concurrency before the first SLO miss.
    pub(crate) at_slo: Step,
    pub(crate) requests_per_second: f64,
    /// The number of sequences that the replica should run at once. `waiting` more may queue inside the engine.
    pub(crate) batch: u32,
    pub(crate) waiting: u32,
    /// The ramp ended within the SLO, with throughput still rising and slots to spare.
    pub(crate) is_cut_short: bool,
    /// Points of (concurrency, requests a second). Neither value ever decreases.
    pub(crate) curve: Vec<(f64, f64)>,
}

impl Step {
    /// `samples` come from `concurrency` clients, each of which sent its next request when the last had ended.
    pub fn of(concurrency: u32, samples: &[Sample], failure: Option<String>) -> Self {
        let rounded = |value: f64| (value * 1000.0).round() / 1000.0;
        let quantiles = |of: fn(&Sample) -> Duration| {
            let mut sorted = Vec::from_iter(samples.iter().map(of));
            sorted.sort_unstable();
            let at = |percent: usize| sorted.get((sorted.len() * percent).div_ceil(100).saturating_sub(1));
            [50, 95, 99].map(|percent| rounded(at(percent).map_or(0.0, Duration::as_secs_f64) * 1000.0))
        };
        let [ttft_p50_ms, ttft_p95_ms, ttft_p99_ms] = quantiles(|sample| sample.ttft);
        let [tpot_p50_ms, _, tpot_p99_ms] = quantiles(|sample| {
            sample.total.saturating_sub(sample.ttft) / sample.output_tokens.saturating_sub(1).max(1)
        });
        // Derive the throughput from the latencies (Little's law). A count of responses in a time window would depend
        // on where the window ends.
        let busy: f64 = samples.iter().map(|sample| sample.total.as_secs_f64()).sum();
        let per_second = |count: f64| if busy > 0.0 { rounded(count * f64::from(concurrency) / busy) } else { 0.0 };
        let cached: Option<f64> = samples.iter().map(|sample| sample.cached_share).sum();
        Self {
            concurrency,
            requests: samples.len() as u32,
            failure,
            requests_per_second: per_second(samples.len() as f64),
            tokens_per_second: per_second(samples.iter().map(|sample| f64::from(sample.output_tokens)).sum()),
            ttft_p50_ms,
            ttft_p95_ms,
            ttft_p99_ms,
            tpot_p50_ms,
            tpot_p99_ms,
            cached_percent: cached.filter(|_| busy > 0.0).map(|sum| (sum * 100.0 / samples.len() as f64).round()),
        }
    }

    pub fn meets(&self, slo: &Slo) -> bool {
        let is_within = |ms: f64, limit: Option<Duration>| limit.is_none_or(|limit| ms <= limit.as_secs_f64() * 1000.0);
        self.failure.is_none()
            && self.requests_per_second > 0.0
            && is_within(self.ttft_p99_ms, slo.ttft_p99)
            && is_within(self.tpot_p99_ms, slo.tpot_p99)
    }
}

impl Ramp {
    /// The concurrency of the next step. It doubles until the SLO is missed, and then bisects. `None` when the ramp is
    /// complete.
    pub fn next_concurrency(&self, slo: &Slo, max_concurrency: u32) -> Option<u32> {
        let passed = self.within(slo);
        let good = passed.last().map_or(0, |step| step.concurrency);
        if let Some(bad) = self.steps.get(passed.len()).map(|step| step.concurrency) {
            return (bad - good > (good / PRECISION).max(1)).then_some(good.midpoint(bad));
        }
        // Without a TTFT limit, a longer queue in the engine never misses the SLO, so stop when throughput levels off.
        let is_flat =
            matches!(passed, [.., early, _, late] if late.requests_per_second * KNEE < early.requests_per_second);
        (good < max_concurrency && !(is_flat && slo.ttft_p99.is_none())).then(|| (good * 2).clamp(1, max_concurrency))
    }

    /// Estimates an upper bound on the number of steps that remain.
    pub fn steps_left(&self, slo: &Slo, max_concurrency: u32) -> u32 {
        let passed = self.within(slo);
        let good = passed.last().map_or(1, |step| step.concurrency);
        match self.steps.get(passed.len()) {
            Some(bad) => ((bad.concurrency - good) / (good / PRECISION).max(1)).max(2).ilog2(),
            None => (max_concurrency / good).max(1).ilog2() + PRECISION.ilog2(),
        }
    }

    pub fn add(&mut self, step: Step) {
        self.steps.insert(self.steps.partition_point(|other| other.concurrency < step.concurrency), step);
    }

    /// The steps before the first one that misses the SLO.
    fn within(&self, slo: &Slo) -> &[Step] {
        &self.steps[..self.steps.iter().take_while(|step| step.meets(slo)).count()]
    }

    /// Derives a replica's capacity from the ramp. `slots` is the engine's largest batch. `None` if even one request at
    /// a time misses the SLO.
    pub(crate) fn capacity(&self, slo: &Slo, slots: Option<u32>) -> Option<Capacity> {
        let steps = self.within(slo);
        let at_slo = steps.last()?.clone();
        let mut best = 0.0;
        let rising = |step: &Step| {
            best = step.requests_per_second.max(best);
            (f64::from(step.concurrency), best)
        };
        let curve = Vec::from_iter(steps.iter().map(rising));
        let knee = steps.iter().find(|step| step.requests_per_second >= best * KNEE)?.concurrency;
        let batch = slots.map_or(knee, |slots| slots.min(knee));
        let waiting = (at_slo.concurrency - batch).min(batch.div_ceil(4));
        let is_cut_short =
            steps.len() == self.steps.len() && knee == at_slo.concurrency && slots.is_none_or(|slots| knee < slots);
        Some(Capacity { is_cut_short, at_slo, requests_per_second: best, batch, waiting, curve })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// An engine with 12 slots, each of which takes a second for a request.
    fn ramp(slo: Slo) -> Ramp {
        let mut ramp = Ramp::default();
        while let Some(concurrency) = ramp.next_concurrency(&slo, 512) {
            let wait = Duration::from_secs_f64((f64::from(concurrency) / 12.0 - 1.0).max(0.0));
            let sample =
                Sample { ttft: wait, total: wait + Duration::from_secs(1), output_tokens: 101, cached_share: None };
            ramp.add(Step::of(concurrency, &[sample; 3], None));
        }
        ramp
    }

    #[test]
    fn the_ramp_ends_where_the_slo_does_and_admission_stops_at_the_knee() {
        let slo = Slo { ttft_p99: Some(Duration::from_secs(1)), tpot_p99: None };
        let capacity = ramp(slo).capacity(&slo, Some(12)).unwrap();
        assert_eq!((capacity.at_slo.concurrency, capacity.requests_per_second), (24, 12.0));
        assert_eq!((capacity.batch, capacity.waiting, capacity.at_slo.tpot_p99_ms), (12, 3, 10.0));
    }

    #[test]
    fn it_also_ends_if_the_slo_is_never_met_or_never_missed() {
        let slo = |ms| Slo { ttft_p99: None, tpot_p99: Some(Duration::from_millis(ms)) };
        assert_eq!((ramp(slo(9)).steps.len(), ramp(slo(9)).capacity(&slo(9), None)), (1, None));
        assert_eq!(ramp(slo(11)).steps.last().unwrap().concurrency, 64);
    }
}
