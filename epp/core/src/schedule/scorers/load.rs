//! Scores `1 - time to drain / the longest time to drain`. A replica's time to drain is its sequences divided by its
//! observed completions per second.

use crate::schedule::ScoringContext;

pub(super) fn score(context: &ScoringContext<'_>, scores: &mut [f64]) {
    let known = context
        .candidates
        .iter()
        .filter_map(|candidate| Some(candidate.replica.completions.per_second()? / candidate.replica.capacity));
    // A replica that has completed nothing yet is taken to be as fast as the best, so that it gets its chance.
    let usual = known.reduce(f64::max).unwrap_or(1.0);
    context.rate_against_worst(scores, |replica| {
        f64::from(replica.sequences()) / replica.completions.per_second().unwrap_or(usual * replica.capacity)
    });
}
