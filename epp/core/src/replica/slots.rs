//! How many sequences an engine runs at once. Engines do not publish it, so unless it is declared it is learned.

use std::time::Duration;

use crate::{Time, scrape::EngineStats};

const FIRST_GUESS: u32 = 32;
/// How long a learned slot count is trusted. Long prompts can also make an engine queue, so the count is retested by
/// sending the engine more sequences than that.
const RECHECK: Duration = Duration::from_secs(30);
/// A recheck briefly uses the reserved slots, so it is rare while a higher band is active.
const RECHECK_WHILE_CONTESTED: Duration = Duration::from_secs(900);

/// An engine's slot count. The estimate doubles while the engine queues nothing, grows slowly once it has queued, and
/// is fixed when the engine is seen full.
#[derive(Debug, Default)]
pub(crate) struct Slots {
    pub(crate) declared: Option<u32>,
    most_running: u32,
    /// The sequences that had been sent at the last scrape, if it showed no queue.
    unqueued: u32,
    queues_now: bool,
    was_ever_full: bool,
    /// The last scrape showed a queue behind a batch as large as any so far.
    looked_full: bool,
    found_full_at: Option<Time>,
    /// A request has ended since the last scrape.
    has_seen_end: bool,
}

/// What the picker knows at the time of a scrape.
#[derive(Debug, Clone, Copy)]
pub(crate) struct ScrapeContext {
    /// The sequences that this picker and its known peers have sent to the engine.
    pub(crate) ours: u32,
    pub(crate) bands_compete: bool,
    /// From 0 to 1, and different for each replica, so that they are not all tested at once.
    pub(crate) stagger: f64,
}

impl Slots {
    pub(crate) fn declared(declared: Option<u32>) -> Self {
        Self { declared, ..Self::default() }
    }

    pub(crate) fn known(&self) -> Option<u32> {
        self.declared.or(self.found_full_at.map(|_| self.most_running))
    }

    /// Like [`Self::known`], but also returns the count while it is being rechecked.
    pub(crate) fn last_known(&self) -> Option<u32> {
        self.declared.or(self.was_ever_full.then_some(self.most_running))
    }

    /// The number of sequences to allow while the slot count is unknown.
    pub(crate) fn guess(&self, target_waiting: u32) -> u32 {
        let proven = self.most_running.max(self.unqueued);
        if self.queues_now || self.was_ever_full {
            proven + target_waiting.max(proven / 8).max(1)
        } else {
            (proven * 2).max(FIRST_GUESS).max(proven + target_waiting)
        }
    }

    pub(crate) fn record_running(&mut self, running: u32) {
        if running > self.most_running {
            self.most_running = running;
            self.looked_full = false;
            self.found_full_at = None;
        }
    }

    pub(crate) fn record_end(&mut self) {
        self.has_seen_end = true;
    }

    pub(crate) fn observe(&mut self, stats: &EngineStats, context: ScrapeContext, now: Time) {
        self.record_running(stats.running);
        self.queues_now = stats.waiting > 0;
        self.unqueued = if self.queues_now { 0 } else { context.ours };
        let trust = if context.bands_compete { RECHECK_WHILE_CONTESTED } else { RECHECK };
        self.found_full_at.take_if(|at| now >= *at + trust.mul_f64(0.5 + context.stagger));

        let looks_full =
            self.queues_now && stats.running > 0 && stats.running + self.most_running / 16 >= self.most_running;
        let is_second_time = self.looked_full && looks_full;
        self.looked_full = looks_full;
        let has_seen_end = std::mem::take(&mut self.has_seen_end);
        // A long prefill also keeps the batch from growing while requests queue. Only a full batch returns to the same
        // size after a request ends.
        if has_seen_end && is_second_time && self.found_full_at.is_none() {
            self.was_ever_full = true;
            self.found_full_at = Some(now);
        }
    }
}
