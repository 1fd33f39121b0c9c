//! How many sequences an engine runs at once. Engines do not publish it, so unless it is declared it is learned.

use std::time::Duration;

use crate::{Time, scrape::EngineStats};

const FIRST_GUESS: u32 = 32;
const FIRST_RECHECK: Duration = Duration::from_secs(10);
const MAX_RECHECK: Duration = Duration::from_secs(600);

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
    /// A long prefill also makes a queue, so the finding is tested again from time to time.
    full_until: Option<Time>,
    recheck: Duration,
}

impl Slots {
    pub(crate) fn declared(declared: Option<u32>) -> Self {
        Self { declared, ..Self::default() }
    }

    pub(crate) fn known(&self) -> Option<u32> {
        self.declared.or(self.full_until.map(|_| self.most_running))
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
            (self.looked_full, self.full_until, self.recheck) = (false, None, Duration::ZERO);
        }
    }

    /// `ours` is what we had sent to the engine when it was read.
    pub(crate) fn observe(&mut self, stats: &EngineStats, ours: u32, now: Time) {
        self.saw_running(stats.running);
        self.queues_now = stats.waiting > 0;
        self.unqueued = if self.queues_now { 0 } else { ours };
        self.full_until.take_if(|until| now >= *until);
        let looks_full =
            self.queues_now && stats.running > 0 && stats.running + self.most_running / 16 >= self.most_running;
        if std::mem::replace(&mut self.looked_full, looks_full) && looks_full && self.full_until.is_none() {
            self.recheck = (self.recheck * 2).clamp(FIRST_RECHECK, MAX_RECHECK);
            (self.was_ever_full, self.full_until) = (true, Some(now + self.recheck));
        }
    }
}
