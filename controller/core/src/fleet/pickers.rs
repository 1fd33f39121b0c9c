//! What pickers say: which routes they use, and how the replicas look from there.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use llmgw_fleet::{Load, Time};

use super::Fleet;

/// A picker whose stream broke still serves by its old routes, and is back within this time if it is alive.
const TIME_TO_RETURN: Duration = Duration::from_secs(5);
const TIME_TO_IDLE: Duration = Duration::from_secs(300);

#[derive(Debug, Clone, Default, PartialEq)]
pub struct PickerReport {
    /// Of this controller's routes. 0 if it has applied none.
    pub generation: u64,
    /// Endpoints that have left its routes, and that its requests may still be using.
    pub lingering: BTreeSet<String>,
    pub ejected: BTreeSet<String>,
    /// By the served name of each model that has been asked for lately.
    pub loads: BTreeMap<String, Load>,
}

#[derive(Debug)]
pub(super) struct Pickers {
    reports: BTreeMap<u64, PickerReport>,
    /// Until then there may be a picker that is not among them.
    incomplete_until: Time,
    /// By served name, for the models that are not idle.
    asked_at: BTreeMap<String, Time>,
}

impl Pickers {
    pub(super) fn new(now: Time) -> Self {
        Self { reports: BTreeMap::new(), incomplete_until: now + TIME_TO_RETURN, asked_at: BTreeMap::new() }
    }

    pub(super) fn have_left(&self, replica: &str, withdrawn: u64, now: Time) -> bool {
        let has_left = |report: &PickerReport| report.generation >= withdrawn && !report.lingering.contains(replica);
        now >= self.incomplete_until && self.reports.values().all(has_left)
    }

    pub(super) fn load_of(&self, served_name: &str) -> Option<Load> {
        self.reports.values().filter_map(|report| report.loads.get(served_name).copied()).reduce(|a, b| a + b)
    }

    pub(super) fn note_asked(&mut self, now: Time) {
        for name in self.reports.values().flat_map(|report| report.loads.keys()) {
            match self.asked_at.get_mut(name) {
                Some(at) => *at = now,
                None => drop(self.asked_at.insert(name.clone(), now)),
            }
        }
        self.asked_at.retain(|_, at| now < *at + TIME_TO_IDLE);
    }

    pub(super) fn is_idle(&self, served_name: &str, now: Time) -> bool {
        self.are_complete(now) && !self.asked_at.contains_key(served_name)
    }

    /// Whether their loads are likely to be all that there are.
    pub(super) fn are_complete(&self, now: Time) -> bool {
        now >= self.incomplete_until && !self.reports.is_empty()
    }

    /// One picker that cannot reach an engine may have a fault of its own.
    pub(super) fn have_all_ejected(&self, replica: &str) -> bool {
        !self.reports.is_empty() && self.reports.values().all(|report| report.ejected.contains(replica))
    }
}

impl Fleet {
    /// `picker` stands for one stream. Returns whether it changes more than the size of loads.
    pub fn picker_reported(&mut self, picker: u64, report: PickerReport) -> bool {
        let is_news = self.pickers.reports.get(&picker).is_none_or(|old| {
            (old.generation, &old.lingering, &old.ejected) != (report.generation, &report.lingering, &report.ejected)
                || !old.loads.keys().eq(report.loads.keys())
        });
        self.pickers.reports.insert(picker, report);
        is_news
    }

    pub fn picker_disconnected(&mut self, picker: u64, now: Time) {
        self.pickers.reports.remove(&picker);
        self.pickers.incomplete_until = now + TIME_TO_RETURN;
    }
}
