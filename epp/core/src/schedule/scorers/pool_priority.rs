//! Scores `the pool's priority / the highest priority`. Candidates differ in this only in a profile without
//! `poolFirst`.

use crate::schedule::ScoringContext;

pub(super) fn score(context: &ScoringContext<'_>, scores: &mut [f64]) {
    let highest = context.candidates.iter().map(|candidate| candidate.replica.priority).max().unwrap_or(0).max(1);
    context.rate(scores, |candidate| f64::from(candidate.replica.priority) / f64::from(highest));
}
