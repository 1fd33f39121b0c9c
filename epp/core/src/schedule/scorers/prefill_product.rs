//! Prefers the replica with the lowest `(wait + this request's prefill cost) × (sequences + 1)`.

use crate::schedule::ScoringContext;

pub(super) fn score(context: &ScoringContext<'_>, scores: &mut [f64]) {
    context.rate_against_best(scores, |candidate| {
        (candidate.wait + candidate.prefill_cost) * f64::from(candidate.sequences + 1)
    });
}
