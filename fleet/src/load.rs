//! The traffic statistics that pickers report for a model, which drive its autoscaling.

use std::time::Duration;

/// The latency targets of a request. A limit that is `None` is always met.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct LatencyLimits {
    pub ttft: Option<Duration>,
    /// The mean time for each token after the first.
    pub tpot: Option<Duration>,
}

/// A model's load, averaged since the last report.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Load {
    /// The requests that are queued or running at engines.
    pub sequences: f64,
    /// The completed responses per second, which are counted only if the model has latency limits.
    pub answers: f64,
    /// The responses per second that missed a latency limit.
    pub misses: f64,
    /// How many replicas' KV caches the model's requests and conversations would fill, including held conversations.
    pub kv_replicas: f64,
    /// The tokens per second of the streams that have ended, not counting the first token of each.
    pub streamed_tokens: f64,
    /// How long those tokens took, and how long they would have taken at the rate of the fastest stream.
    pub streaming_seconds: f64,
    pub unloaded_seconds: f64,
}

impl LatencyLimits {
    /// The limits that define goodput for a model without an SLO.
    pub const DEFAULT_SLO: Self = Self { ttft: Some(Duration::from_secs(10)), tpot: Some(Duration::from_millis(60)) };

    /// Whether a response met the limits. `ttft` is `None` if it was not streamed, and then only its total time counts.
    pub fn are_met(&self, ttft: Option<Duration>, total: Duration, tokens: u64) -> bool {
        let decoded_tokens = u32::try_from(tokens.saturating_sub(1)).unwrap_or(u32::MAX);
        let decode_limit = self.tpot.map(|tpot| tpot.saturating_mul(decoded_tokens));
        match ttft {
            Some(ttft) => {
                self.ttft.is_none_or(|most| ttft <= most)
                    && decode_limit.is_none_or(|most| total.saturating_sub(ttft) <= most)
            }
            None => self.ttft.zip(decode_limit).is_none_or(|(first, rest)| total <= first.saturating_add(rest)),
        }
    }
}

impl std::ops::Add for Load {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            sequences: self.sequences + other.sequences,
            answers: self.answers + other.answers,
            misses: self.misses + other.misses,
            kv_replicas: self.kv_replicas + other.kv_replicas,
            streamed_tokens: self.streamed_tokens + other.streamed_tokens,
            streaming_seconds: self.streaming_seconds + other.streaming_seconds,
            unloaded_seconds: self.unloaded_seconds + other.unloaded_seconds,
        }
    }
}
