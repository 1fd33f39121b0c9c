//! `1 - KV use`, and 0 above the ceiling. An engine that publishes no KV use scores 1.

use crate::schedule::Field;

pub(super) fn score(field: &Field<'_>, scores: &mut [f64]) {
    field.rate_by_scrape(scores, |replica| match replica.kv_usage(0, field.pickers) {
        Some(usage) if usage > field.settings.admission.kv_ceiling => 0.0,
        usage => 1.0 - usage.unwrap_or(0.0),
    });
}
