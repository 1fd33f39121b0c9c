//! Buffers failed requests until they are sent to the controller.

use std::{
    collections::{HashMap, VecDeque},
    sync::Arc,
};

use llmgw_proto::v1::RequestError;
use llmgw_tenancy::Millis;
use parking_lot::Mutex;

use crate::pipeline::RequestLog;

/// The most errors that are kept for one key each second, so that a client that retries in a loop cannot crowd out the
/// errors of other clients.
const MAX_PER_KEY_AND_SECOND: u32 = 20;
const MAX_WAITING: usize = 20_000;
const MAX_PER_REPORT: usize = 1000;

#[derive(Default)]
pub(crate) struct Errors(Mutex<State>);

#[derive(Default)]
struct State {
    waiting: VecDeque<RequestError>,
    second: i64,
    /// The number of errors for each key during `second`. Requests without a known key share one count.
    counts: HashMap<Option<Arc<str>>, u32>,
}

impl Errors {
    pub(crate) fn add(&self, record: &RequestLog, now: Millis) {
        let mut state = self.0.lock();
        if state.second != now / 1000 {
            state.second = now / 1000;
            state.counts.clear();
        }
        let count = state.counts.entry(record.key.clone()).or_default();
        if *count == MAX_PER_KEY_AND_SECOND {
            return;
        }
        *count += 1;
        if state.waiting.len() == MAX_WAITING {
            state.waiting.pop_front();
        }
        state.waiting.push_back(record.for_error_log(now));
    }

    pub(super) fn take(&self) -> Vec<RequestError> {
        let waiting = &mut self.0.lock().waiting;
        waiting.drain(..waiting.len().min(MAX_PER_REPORT)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_that_retries_in_a_loop_leaves_room_for_others() {
        let errors = Errors::default();
        for (key, count, now) in [("noisy", 50_000, 1000), ("quiet", 1, 1500), ("noisy", 1, 2000)] {
            let mut record = RequestLog::default();
            record.key = Some(key.into());
            for _ in 0..count {
                errors.add(&record, now);
            }
        }
        let taken = errors.take();
        assert_eq!((taken.len(), &*taken[20].key), (22, "quiet"));
    }
}
