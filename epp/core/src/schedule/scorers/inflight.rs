//! Scores `1 - sequences in flight / the most on any candidate`. Unlike scraped metrics, this count does not lag.

use crate::schedule::ScoringContext;

pub(super) fn score(context: &ScoringContext<'_>, scores: &mut [f64]) {
    context.rate_against_worst(scores, |replica| f64::from(replica.known_load().sequences) / replica.capacity);
}
