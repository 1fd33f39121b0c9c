//! Traffic statistics over all pickers, for display: the last minute by model here, and the last week in [`history`].

pub mod history;

use std::{
    collections::{BTreeMap, VecDeque},
    time::Duration,
};

use llmgw_fleet::Time;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

const SLICE_SECONDS: u64 = 5;
const SLICES_KEPT: u64 = 60 / SLICE_SECONDS + 1;
const MAX_MODELS: usize = 1000;

pub(crate) const ENGINE_BUSY: &str = "engine_busy";
/// Pickers count `client_gone` as an error only for a client that has given up after a long wait in a queue.
pub const OVERLOAD_CODES: [&str; 6] =
    ["queue_full", "displaced", "gateway_overloaded", "queue_timeout", ENGINE_BUSY, "client_gone"];
pub const NO_REPLICA_CODES: [&str; 4] = ["no_replica", "model_starting", "not_ready", "shutting_down"];

/// Why a request failed, in classes that tell whether the service or the caller is at fault.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum ErrorClass {
    /// An engine or the gateway failed.
    Failed,
    /// The request found no room in a queue, or waited too long.
    Overloaded,
    NoReplica,
    /// A rate limit or a budget refused the request.
    Limited,
    /// The request or its key was at fault.
    Invalid,
}

impl ErrorClass {
    pub fn of(status: u32, code: &str) -> Self {
        match (status, code) {
            _ if OVERLOAD_CODES.contains(&code) => Self::Overloaded,
            _ if NO_REPLICA_CODES.contains(&code) => Self::NoReplica,
            // The account at a provider has no credit.
            (402, "engine_rejected") => Self::Failed,
            (402 | 429, _) => Self::Limited,
            // llama.cpp's answer to a route that its model does not have.
            (501, _) => Self::Invalid,
            (500.., _) => Self::Failed,
            _ => Self::Invalid,
        }
    }

    /// Whether the service is at fault, and not the caller.
    pub fn is_ours(self) -> bool {
        self < Self::Limited
    }
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Counts {
    pub requests: u64,
    /// Answered within the SLO.
    pub goodput: u64,
    pub failed: u64,
    pub prompt_tokens: u64,
    pub cached_tokens: u64,
    pub completion_tokens: u64,
    /// A histogram of the time to first token: the number of requests, by approximate milliseconds.
    pub ttft_ms: BTreeMap<u32, u64>,
}

/// Recent request rates. The fields that are undefined without requests are then `None`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Rates {
    pub requests_per_second: f64,
    #[serde(default)]
    pub goodput_per_second: f64,
    pub failures_per_second: f64,
    pub output_tokens_per_second: f64,
    /// The share of prompt tokens that came from an engine's cache.
    pub cache_hits: Option<f64>,
    pub ttft_p50_ms: Option<u32>,
    pub ttft_p95_ms: Option<u32>,
}

/// The request counts of the last minute, by model, in slices of a few seconds.
#[derive(Debug)]
pub struct Traffic {
    began: Time,
    /// Each slice's number since the Unix epoch and its counts by model, oldest first.
    slices: VecDeque<(u64, BTreeMap<String, Counts>)>,
}

impl Traffic {
    pub fn new(now: Time) -> Self {
        Self { began: now, slices: VecDeque::new() }
    }

    pub fn add(&mut self, model: String, counts: &Counts, now: Time) {
        let number = slice_at(now);
        if self.slices.back().is_none_or(|(last, _)| *last < number) {
            self.slices.retain(|(old, _)| old + SLICES_KEPT > number);
            self.slices.push_back((number, BTreeMap::new()));
        }
        if let Some((_, models)) = self.slices.back_mut()
            && (models.len() < MAX_MODELS || models.contains_key(&model))
        {
            models.entry(model).or_default().add(counts);
        }
    }

    /// Returns the rates over about the last `span`, for one model or for all.
    pub fn recent_rates(&self, model: Option<&str>, span: Duration, now: Time) -> Rates {
        let first = slice_at(now.saturating_sub(span));
        self.rates(model, first..slice_at(now) + 1, now).unwrap_or_default()
    }

    fn rates(&self, model: Option<&str>, slices: std::ops::Range<u64>, now: Time) -> Option<Rates> {
        let [start, end] = [slices.start, slices.end].map(|number| Duration::from_secs(number * SLICE_SECONDS));
        let counted = end.min(now).checked_sub(start.max(self.began)).filter(|time| !time.is_zero())?;
        let seconds = counted.as_secs_f64().max(1.0);
        let first = self.slices.partition_point(|(number, _)| *number < slices.start);
        let mut sum = Counts::default();
        for (_, models) in self.slices.range(first..).take_while(|(number, _)| *number < slices.end) {
            match model {
                Some(name) => {
                    if let Some(counts) = models.get(name) {
                        sum.add(counts);
                    }
                }
                None => {
                    for counts in models.values() {
                        sum.add(counts);
                    }
                }
            }
        }
        Some(Rates {
            requests_per_second: sum.requests as f64 / seconds,
            goodput_per_second: sum.goodput as f64 / seconds,
            failures_per_second: sum.failed as f64 / seconds,
            output_tokens_per_second: sum.completion_tokens as f64 / seconds,
            cache_hits: (sum.prompt_tokens > 0).then(|| (sum.cached_tokens as f64 / sum.prompt_tokens as f64).min(1.0)),
            ttft_p50_ms: sum.ttft_at(0.5),
            ttft_p95_ms: sum.ttft_at(0.95),
        })
    }
}

fn slice_at(time: Time) -> u64 {
    time.as_secs() / SLICE_SECONDS
}

impl Counts {
    fn add(&mut self, more: &Self) {
        let grow = |sum: &mut u64, more: u64| *sum = sum.saturating_add(more);
        grow(&mut self.requests, more.requests);
        grow(&mut self.goodput, more.goodput);
        grow(&mut self.failed, more.failed);
        grow(&mut self.prompt_tokens, more.prompt_tokens);
        grow(&mut self.cached_tokens, more.cached_tokens);
        grow(&mut self.completion_tokens, more.completion_tokens);
        for (millis, count) in &more.ttft_ms {
            grow(self.ttft_ms.entry(*millis).or_default(), *count);
        }
    }

    fn ttft_at(&self, quantile: f64) -> Option<u32> {
        let mut left = self.ttft_ms.values().map(|count| *count as f64).sum::<f64>() * quantile;
        for (millis, count) in &self.ttft_ms {
            left -= *count as f64;
            if left <= 0.0 {
                return Some(*millis);
            }
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rates_are_over_the_time_that_was_counted_and_a_minute_is_kept() {
        let at = Duration::from_secs;
        let mut traffic = Traffic::new(at(10_020));
        let counts = |requests, ttft_ms| Counts {
            requests,
            prompt_tokens: 100,
            cached_tokens: 25,
            ttft_ms: [(ttft_ms, requests)].into(),
            ..Counts::default()
        };
        for second in 10_020..10_080 {
            traffic.add("a".into(), &counts(9, 100), at(second));
            traffic.add("b".into(), &counts(1, 900), at(second));
        }
        let all = traffic.recent_rates(None, at(300), at(10_080));
        assert_eq!((all.requests_per_second, all.cache_hits), (10.0, Some(0.25)));
        assert_eq!((all.ttft_p50_ms, all.ttft_p95_ms), (Some(100), Some(900)));
        assert_eq!(traffic.recent_rates(Some("b"), at(30), at(10_080)).requests_per_second, 1.0);
        traffic.add("a".into(), &counts(1, 1), at(14_000));
        assert_eq!(traffic.slices.len(), 1);
    }
}
