//! Pickers' reports: which routes they use, which replicas they have ejected, and their load.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use llmgw_fleet::{Load, Time};

use super::observations::Observations;

/// A picker whose stream broke reconnects within this time, if it is alive and can reach the controller.
pub(super) const RECONNECT_GRACE: Duration = Duration::from_secs(5);
const TIME_TO_IDLE: Duration = Duration::from_secs(300);

#[derive(Debug, Clone, Default, PartialEq)]
pub struct PickerReport {
    /// The picker's name, as `HOST/ADDRESS`. `None` once it has stopped serving and can have no more requests.
    pub serving_as: Option<String>,
    /// The generation of this controller's routes that the picker has applied, or 0 if it has applied none.
    pub generation: u64,
    /// The endpoints that are no longer in the picker's routes, but may still have its requests in flight.
    pub lingering: BTreeSet<String>,
    pub ejected: BTreeSet<String>,
    /// The load of each model that has had recent requests, by served name.
    pub loads: BTreeMap<String, Load>,
}

/// The latest report of each picker.
#[derive(Debug)]
pub(super) struct Pickers {
    pub(super) observations: Observations,
    reports: BTreeMap<u64, PickerReport>,
    /// Pickers whose stream broke, by name, with the time of the break. They may still be serving with their old
    /// routes.
    cut_off: BTreeMap<String, (PickerReport, Time)>,
    /// Until this time, there may be a running picker that has not connected yet.
    incomplete_until: Time,
    /// The time of the last request, by served name, for the models that are not idle.
    last_request_at: BTreeMap<String, Time>,
}

impl Pickers {
    pub(super) fn new(now: Time) -> Self {
        Self {
            observations: Observations::default(),
            reports: BTreeMap::new(),
            cut_off: BTreeMap::new(),
            incomplete_until: now + RECONNECT_GRACE,
            last_request_at: BTreeMap::new(),
        }
    }

    pub(super) fn record_report(&mut self, stream: u64, report: PickerReport) -> bool {
        let has_changed = self.reports.get(&stream).is_none_or(|old| {
            (old.generation, &old.lingering, &old.ejected) != (report.generation, &report.lingering, &report.ejected)
                || !old.loads.keys().eq(report.loads.keys())
        });
        if let Some(name) = &report.serving_as {
            self.cut_off.remove(name);
        }
        self.reports.insert(stream, report);
        has_changed
    }

    pub(super) fn record_disconnect(&mut self, stream: u64, now: Time) {
        self.incomplete_until = now + RECONNECT_GRACE;
        let Some(last) = self.reports.remove(&stream) else { return };
        let is_back = self.reports.values().any(|report| report.serving_as == last.serving_as);
        if let Some(name) = last.serving_as.clone().filter(|_| !is_back) {
            self.cut_off.insert(name, (last, now));
        }
    }

    /// Whether every picker has applied the routes of generation `withdrawn`, and has no request left on the replica.
    pub(super) fn have_left(&self, replica: &str, withdrawn: u64, now: Time) -> bool {
        let has_left = |report: &PickerReport| report.generation >= withdrawn && !report.lingering.contains(replica);
        let cut_off = self.cut_off.values().map(|(report, _)| report);
        now >= self.incomplete_until && self.reports.values().chain(cut_off).all(has_left)
    }

    pub(super) fn cut_off(&self) -> Vec<String> {
        self.cut_off.keys().cloned().collect()
    }

    pub(super) fn forget(&mut self, name: &str) {
        self.cut_off.remove(name);
    }

    /// Forgets the pickers that have been disconnected for `timeout`, which are assumed to be dead.
    pub(super) fn forget_cut_off(&mut self, timeout: Duration, now: Time) {
        self.cut_off.retain(|_, (_, since)| now < *since + timeout);
    }

    pub(super) fn load_of(&self, served_name: &str) -> Option<Load> {
        self.reports.values().filter_map(|report| report.loads.get(served_name).copied()).reduce(|a, b| a + b)
    }

    pub(super) fn note_requests(&mut self, now: Time) {
        for name in self.reports.values().flat_map(|report| report.loads.keys()) {
            match self.last_request_at.get_mut(name) {
                Some(at) => *at = now,
                None => {
                    self.last_request_at.insert(name.clone(), now);
                }
            }
        }
        self.last_request_at.retain(|_, at| now < *at + TIME_TO_IDLE);
    }

    pub(super) fn is_idle(&self, served_name: &str, now: Time) -> bool {
        self.are_complete(now) && !self.last_request_at.contains_key(served_name)
    }

    /// Whether the connected pickers are likely to be all the pickers that there are.
    pub(super) fn are_complete(&self, now: Time) -> bool {
        now >= self.incomplete_until && !self.reports.is_empty()
    }

    /// Whether any picker is reporting on the Models' health. Recent observations decide this if there have ever been
    /// any, because a frozen picker's stream stays open for a while.
    pub(super) fn are_watching(&self) -> bool {
        let observations = &self.observations;
        if observations.has_had_any { observations.pickers().next().is_some() } else { !self.reports.is_empty() }
    }

    /// Whether there have been pickers, or may be some that have not found this controller yet.
    pub(super) fn are_expected(&self, now: Time) -> bool {
        self.observations.has_had_any || now < self.incomplete_until
    }

    /// Why some picker has ejected a replica. The reason is empty until that picker's next observation.
    pub(super) fn ejection_of(&self, replica: &str) -> Option<&str> {
        let is_ejected = self.reports.values().any(|report| report.ejected.contains(replica));
        let reason = || self.observations.pickers().find_map(|picker| picker.ejected.get(replica));
        is_ejected.then(|| reason().map_or("", String::as_str))
    }

    /// Whether every connected picker has ejected the replica. An ejection by only some may be those pickers' own
    /// fault.
    pub(super) fn have_all_ejected(&self, replica: &str) -> bool {
        !self.reports.is_empty() && self.reports.values().all(|report| report.ejected.contains(replica))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const DRAIN_TIMEOUT: Duration = Duration::from_secs(300);
    const WITHDRAWN: u64 = 2;

    fn report(generation: u64, is_stopping: bool) -> PickerReport {
        PickerReport { serving_as: (!is_stopping).then(|| "a".into()), generation, ..PickerReport::default() }
    }

    fn may_stop(pickers: &mut Pickers, seconds: u64) -> bool {
        let now = Duration::from_secs(seconds);
        pickers.forget_cut_off(DRAIN_TIMEOUT, now);
        pickers.have_left("replica", WITHDRAWN, now)
    }

    fn after_losing(last: PickerReport) -> Pickers {
        let mut pickers = Pickers::new(Time::ZERO);
        pickers.record_report(1, last);
        pickers.record_disconnect(1, Time::ZERO);
        pickers
    }

    #[test]
    fn a_drain_waits_for_a_picker_that_is_cut_off_until_it_returns_or_is_given_up() {
        let mut returning = after_losing(report(1, false));
        assert!(!may_stop(&mut returning, 60));
        returning.record_report(2, report(WITHDRAWN, false));
        assert!(may_stop(&mut returning, 61));

        let mut dead = after_losing(report(1, false));
        assert!(!may_stop(&mut dead, 299) && may_stop(&mut dead, 300));
    }

    #[test]
    fn a_drain_does_not_wait_for_a_picker_that_has_stopped_or_had_left_the_replica() {
        assert!(may_stop(&mut after_losing(report(1, true)), 5));
        assert!(may_stop(&mut after_losing(report(WITHDRAWN, false)), 5));
    }
}
