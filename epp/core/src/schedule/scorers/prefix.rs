//! The share of the prompt that the replica has cached, or 0 below `cacheThreshold`.

use crate::schedule::Field;

pub(super) fn score(field: &Field<'_>, scores: &mut [f64]) {
    let threshold = field.settings.routing.prefix.approx_tree.cache_threshold;
    field.rate(scores, |candidate| if candidate.credited_match >= threshold { candidate.credited_match } else { 0.0 });
}
