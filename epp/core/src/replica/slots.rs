//! How many sequences an engine runs at once. Engines do not publish it, so unless it is declared it is learned.

use std::time::Duration;

use crate::{Time, scrape::EngineStats};

const FIRST_GUESS: u32 = 32;
/// Long prompts also make an engine queue, so a finding is tested again, by filling the engine beyond it.
const RECHECK: Duration = Duration::from_secs(30);
/// That takes the reserve for a moment, so it is rare while a higher band is there to need it.
const RECHECK_WHILE_CONTESTED: Duration = Duration::from_secs(900);

/// The guess doubles while the engine queues nothing, creeps once it has, and settles when it is seen full.
#[derive(Debug, Default)]
pub(crate) struct Slots {
    pub(crate) declared: Option<u32>,
    most_running: u32,
    /// What we had sent at the last reading that showed no queue.
    unqueued: u32,
    queues_now: bool,
    was_ever_full: bool,
    /// The last reading showed a queue behind a batch as large as any so far.
    looked_full: bool,
    found_full_at: Option<Time>,
    /// A request has ended since that reading.
    has_seen_end: bool,
}

/// What the picker knows beside a reading.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Circumstances {
    /// Sequences that we have sent to the engine.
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

    /// Also while the finding is being tested again.
    pub(crate) fn last_known(&self) -> Option<u32> {
        self.declared.or(self.was_ever_full.then_some(self.most_running))
    }

    /// How many to allow while the number is unknown.
    pub(crate) fn guess(&self, target_waiting: u32) -> u32 {
        let proven = self.most_running.max(self.unqueued);
        if self.queues_now || self.was_ever_full {
            proven + target_waiting.max(proven / 8).max(1)
        } else {
            (proven * 2).max(FIRST_GUESS).max(proven + target_waiting)
        }
    }

    pub(crate) fn saw_running(&mut self, running: u32) {
        if running > self.most_running {
            self.most_running = running;
            (self.looked_full, self.found_full_at) = (false, None);
        }
    }

    pub(crate) fn saw_end(&mut self) {
        self.has_seen_end = true;
    }

    pub(crate) fn observe(&mut self, stats: &EngineStats, around: Circumstances, now: Time) {
        self.saw_running(stats.running);
        self.queues_now = stats.waiting > 0;
        self.unqueued = if self.queues_now { 0 } else { around.ours };
        let trust = if around.bands_compete { RECHECK_WHILE_CONTESTED } else { RECHECK };
        self.found_full_at.take_if(|at| now >= *at + trust.mul_f64(0.5 + around.stagger));

        let looks_full =
            self.queues_now && stats.running > 0 && stats.running + self.most_running / 16 >= self.most_running;
        let is_second_time = std::mem::replace(&mut self.looked_full, looks_full) && looks_full;
        // A long prefill also holds a batch still. Only a full one is refilled to the same size after a request ends.
        if std::mem::take(&mut self.has_seen_end) && is_second_time && self.found_full_at.is_none() {
            (self.was_ever_full, self.found_full_at) = (true, Some(now));
        }
    }
}
