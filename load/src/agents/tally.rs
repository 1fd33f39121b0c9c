//! Scores a replay.

use std::{ops::Range, time::Duration};

use serde::Serialize;

/// What a turn must meet to count as goodput.
#[derive(Debug, Clone, Copy)]
pub struct Slo {
    /// From the turn's first attempt, so queueing and retries count.
    pub ttft: Duration,
    /// The mean time for each token after the first.
    pub tpot: Duration,
}

impl Default for Slo {
    fn default() -> Self {
        Self { ttft: Duration::from_secs(10), tpot: Duration::from_millis(60) }
    }
}

/// A turn that has been answered. The times are from the start of the replay.
#[derive(Debug, Clone, Copy)]
pub struct Served {
    pub first_sent: Duration,
    pub first_token: Duration,
    pub ended: Duration,
    pub prompt_tokens: u32,
    pub cached_tokens: u32,
    pub output_tokens: u32,
}

/// Counts the turns that end within a span of the replay.
#[derive(Debug, Default)]
pub struct Tally {
    span: Range<Duration>,
    slo: Slo,
    ttfts: Vec<Duration>,
    good_turns: u32,
    longest_ttft: Duration,
    prompt_tokens: u64,
    cached_tokens: u64,
}

#[derive(Debug, Clone, Copy, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Score {
    /// Turns a minute.
    pub throughput: f64,
    /// Turns a minute that met the SLO.
    pub goodput: f64,
    pub cached_share: f64,
    pub median_ttft_seconds: f64,
    /// Turns that were still waiting at the end count with what they had waited by then.
    pub longest_ttft_seconds: f64,
}

impl Tally {
    pub fn new(span: Range<Duration>, slo: Slo) -> Self {
        Self { span, slo, ..Self::default() }
    }

    pub fn add(&mut self, turn: Served) {
        if !self.span.contains(&turn.ended) {
            return;
        }
        let ttft = turn.first_token - turn.first_sent;
        let meets_tpot = turn.ended - turn.first_token <= self.slo.tpot * turn.output_tokens.saturating_sub(1);
        self.good_turns += u32::from(ttft <= self.slo.ttft && meets_tpot);
        self.ttfts.push(ttft);
        self.longest_ttft = self.longest_ttft.max(ttft);
        self.prompt_tokens += u64::from(turn.prompt_tokens);
        self.cached_tokens += u64::from(turn.cached_tokens);
    }

    /// Records the wait of a turn that was still in flight at the end of the span.
    pub fn add_unfinished(&mut self, first_sent: Duration, first_token: Option<Duration>) {
        self.longest_ttft = self.longest_ttft.max(first_token.unwrap_or(self.span.end).saturating_sub(first_sent));
    }

    pub fn score(mut self) -> Score {
        let minutes = (self.span.end - self.span.start).as_secs_f64() / 60.0;
        self.ttfts.sort();
        Score {
            throughput: self.ttfts.len() as f64 / minutes,
            goodput: f64::from(self.good_turns) / minutes,
            cached_share: self.cached_tokens as f64 / self.prompt_tokens.max(1) as f64,
            median_ttft_seconds: self.ttfts.get(self.ttfts.len() / 2).map_or(0.0, Duration::as_secs_f64),
            longest_ttft_seconds: self.longest_ttft.as_secs_f64(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn goodput_counts_only_turns_that_meet_both_ttft_and_tpot() {
        let at = Duration::from_secs;
        let mut tally = Tally::new(at(60)..at(120), Slo::default());
        for (first_sent, first_token, ended) in [(60, 70, 76), (59, 70, 76), (69, 70, 77), (0, 50, 51)] {
            let [first_sent, first_token, ended] = [first_sent, first_token, ended].map(at);
            tally.add(Served {
                first_sent,
                first_token,
                ended,
                prompt_tokens: 4,
                cached_tokens: 3,
                output_tokens: 101,
            });
        }
        tally.add_unfinished(at(100), None);
        let score = tally.score();
        assert_eq!(
            [score.throughput, score.goodput, score.cached_share, score.longest_ttft_seconds],
            [3.0, 1.0, 0.75, 20.0]
        );
    }
}
