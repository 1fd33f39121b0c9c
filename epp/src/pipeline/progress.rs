//! Decides when to journal the usage of a stream that is still open, so that little is lost if the picker is killed.

use std::time::Duration;

use llmgw_epp_core::Time;

const INTERVAL: Duration = Duration::from_secs(3);
/// An unchanged record is repeated this often, because the controller treats a record without updates as final.
const REPEAT_AFTER: Duration = Duration::from_secs(9);

#[derive(Default)]
pub(super) struct ProgressSchedule {
    /// Set while the request is unsettled and its response has begun.
    due: Option<Time>,
    /// When the latest record was made, and its number of output tokens.
    latest: Option<(Time, u64)>,
}

impl ProgressSchedule {
    pub(super) fn due(&self) -> Option<Time> {
        self.due
    }

    /// Returns whether it is time to check the usage so far, and schedules the next check.
    pub(super) fn is_due(&mut self, has_open_bill: bool, now: Time) -> bool {
        let is_due = has_open_bill && self.due.is_some_and(|due| due <= now);
        if is_due || !has_open_bill || self.due.is_none() {
            self.due = has_open_bill.then_some(now + INTERVAL);
        }
        is_due
    }

    /// Returns whether to journal a record: `output_tokens` has changed, or the latest record is due to be repeated.
    pub(super) fn should_record(&mut self, output_tokens: u64, now: Time) -> bool {
        let has_changed = self.latest.is_none_or(|(at, tokens)| tokens != output_tokens || now >= at + REPEAT_AFTER);
        if has_changed {
            self.latest = Some((now, output_tokens));
        }
        has_changed
    }
}
