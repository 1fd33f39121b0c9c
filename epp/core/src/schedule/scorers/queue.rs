//! `1 - min(1, waiting / targetWaitingPerReplica)`

use crate::schedule::Field;

pub(super) fn score(field: &Field<'_>, scores: &mut [f64]) {
    let target = f64::from(field.settings.admission.target_waiting_per_replica.max(1));
    field.rate_by_scrape(scores, |replica| 1.0 - (f64::from(replica.waiting()) / target).min(1.0));
}
