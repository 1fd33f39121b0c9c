//! The inputs to scorers, and helpers that normalise a measure into a score from 0 to 1.

use llmgw_config::Settings;

use crate::{rates::Rates, replica::Replica};

/// A scorer's input for one request.
pub(crate) struct ScoringContext<'a> {
    pub(crate) candidates: &'a [Candidate<'a>],
    pub(crate) session: Option<u64>,
    /// The name hash of the replica that served the conversation's last turn.
    pub(crate) last_replica: Option<u64>,
    /// Lower bands are yielding to this request's band, so only its time to first token is scored.
    pub(crate) lower_bands_yield: bool,
    pub(crate) rates: &'a Rates,
    pub(crate) settings: &'a Settings,
    pub(crate) pickers: u32,
}

/// A replica that has passed the filters for one request.
pub(crate) struct Candidate<'a> {
    pub(crate) replica: &'a Replica,
    /// The share of the prompt that the replica has cached.
    pub(crate) match_ratio: f64,
    /// Equal to `match_ratio`, but 0 while the replica is so much busier than the others that its cache must not count.
    pub(crate) credited_match: f64,
    /// The cost of prefilling the uncached part of the prompt. The unit is the time to prefill one token.
    pub(crate) prefill_cost: f64,
    pub(crate) sequences: u32,
    /// The wait before this prefill can start, for other prefills and for a slot, in the same unit as `prefill_cost`.
    pub(crate) wait: f64,
}

impl ScoringContext<'_> {
    pub(super) fn rate(&self, scores: &mut [f64], rate: impl Fn(&Candidate<'_>) -> f64) {
        for (score, candidate) in scores.iter_mut().zip(self.candidates) {
            *score = rate(candidate);
        }
    }

    /// Scores by scraped metrics. A replica with stale metrics scores no higher than the worst replica with fresh
    /// metrics, so that it neither attracts traffic nor is shut out.
    pub(super) fn rate_by_scrape(&self, scores: &mut [f64], rate: impl Fn(&Replica) -> f64) {
        self.rate(scores, |candidate| rate(candidate.replica));
        let fresh = scores.iter().zip(self.candidates).filter(|(_, candidate)| !candidate.replica.stale);
        let worst_fresh = fresh.map(|(score, _)| *score).fold(1.0, f64::min);
        for (score, _) in scores.iter_mut().zip(self.candidates).filter(|(_, candidate)| candidate.replica.stale) {
            *score = score.min(worst_fresh);
        }
    }

    /// Scores each candidate as `1 - its burden / the highest burden`.
    pub(super) fn rate_against_worst(&self, scores: &mut [f64], burden: impl Fn(&Replica) -> f64) {
        self.rate(scores, |candidate| burden(candidate.replica));
        let worst = scores.iter().copied().fold(f64::MIN_POSITIVE, f64::max);
        for score in scores {
            *score = 1.0 - *score / worst;
        }
    }

    /// Scores each candidate as `the lowest cost / its cost`, where cost is `tokens` divided by the replica's capacity.
    pub(super) fn rate_against_best(&self, scores: &mut [f64], tokens: impl Fn(&Candidate<'_>) -> f64) {
        self.rate(scores, |candidate| tokens(candidate).max(1.0) / candidate.replica.capacity);
        let best = scores.iter().copied().fold(f64::MAX, f64::min);
        for score in scores {
            *score = best / *score;
        }
    }
}
