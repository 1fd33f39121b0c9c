//! When an open stream's usage so far is journalled, so that little is lost if the picker is killed.

use std::time::Duration;

use llmgw_epp_core::Time;

const INTERVAL: Duration = Duration::from_secs(3);
/// An unchanged record is repeated this often, because the controller treats a record without updates as final.
const REPEAT_AFTER: Duration = Duration::from_secs(9);

#[derive(Default)]
pub(super) struct ProgressSchedule {
    /// Set while the request is unsettled and its response has begun.
    due: Option<Time>,
    /// When the latest record was made, and the output that it had.
    latest: Option<(Time, u64)>,
}

impl ProgressSchedule {
    pub(super) fn due(&self) -> Option<Time> {
        self.due
    }

    /// Returns whether the bill should be looked at now.
    pub(super) fn is_due(&mut self, has_open_bill: bool, now: Time) -> bool {
        let is_due = has_open_bill && self.due.is_some_and(|due| due <= now);
        if is_due || !has_open_bill || self.due.is_none() {
            self.due = has_open_bill.then_some(now + INTERVAL);
        }
        is_due
    }

    /// Returns whether a record with this output is worth making.
    pub(super) fn should_record(&mut self, output_tokens: u64, now: Time) -> bool {
        let has_changed = self.latest.is_none_or(|(at, tokens)| tokens != output_tokens || now >= at + REPEAT_AFTER);
        if has_changed {
            self.latest = Some((now, output_tokens));
        }
        has_changed
    }
}
