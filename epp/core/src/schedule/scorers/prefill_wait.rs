//! Prefers the replica with the earliest expected first token: the lowest sum of wait and this request's prefill cost.

use crate::schedule::ScoringContext;

pub(super) fn score(context: &ScoringContext<'_>, scores: &mut [f64]) {
    context.rate_against_best(scores, |candidate| candidate.wait + candidate.prefill_cost);
}
