//! `1 - sequences sent / the most on any candidate`. Unlike a scrape, this count is never behind.

use crate::schedule::Field;

pub(super) fn score(field: &Field<'_>, scores: &mut [f64]) {
    field.rate_against_worst(scores, |replica| f64::from(replica.known_load().sequences) / replica.capacity);
}
