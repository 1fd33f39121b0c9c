//! `the pool's priority / the highest`. It tells candidates apart only in a profile without `poolFirst`.

use crate::schedule::Field;

pub(super) fn score(field: &Field<'_>, scores: &mut [f64]) {
    let highest = field.candidates.iter().map(|candidate| candidate.replica.priority).max().unwrap_or(0).max(1);
    field.rate(scores, |candidate| f64::from(candidate.replica.priority) / f64::from(highest));
}
