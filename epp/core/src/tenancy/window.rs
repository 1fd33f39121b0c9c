//! The last minute's requests and tokens.

use std::collections::VecDeque;

/// A second leaves the window this long after it began, so no span of a minute ever holds more than the limit.
pub(super) const SPAN: i64 = 61;
pub(super) const REQUESTS: usize = 0;
pub(super) const TOKENS: usize = 1;

#[derive(Debug, Default)]
pub(super) struct Window {
    /// Oldest first.
    seconds: VecDeque<(i64, [u64; 2])>,
    pub(super) totals: [u64; 2],
}

impl Window {
    pub(super) fn slide(&mut self, now: i64) {
        while let Some((_, counts)) = self.seconds.pop_front_if(|(second, _)| *second + SPAN <= now) {
            self.totals = [REQUESTS, TOKENS].map(|kind| self.totals[kind] - counts[kind]);
        }
    }

    pub(super) fn add(&mut self, second: i64, counts: [u64; 2]) {
        let index = self.find(second).unwrap_or_else(|index| {
            self.seconds.insert(index, (second, [0; 2]));
            index
        });
        for kind in [REQUESTS, TOKENS] {
            self.seconds[index].1[kind] += counts[kind];
            self.totals[kind] += counts[kind];
        }
    }

    pub(super) fn refund(&mut self, second: i64, counts: [u64; 2]) {
        let Ok(index) = self.find(second) else { return };
        for kind in [REQUESTS, TOKENS] {
            let count = counts[kind].min(self.seconds[index].1[kind]);
            self.seconds[index].1[kind] -= count;
            self.totals[kind] -= count;
        }
    }

    /// Seconds until the total is down to `room`.
    pub(super) fn wait_for(&self, kind: usize, room: u64, now: i64) -> i64 {
        let mut total = self.totals[kind];
        let last_to_go = self.seconds.iter().find(|(_, counts)| {
            total -= counts[kind];
            total <= room
        });
        last_to_go.map_or(SPAN, |(second, _)| second + SPAN - now)
    }

    /// Seconds until it is empty.
    pub(super) fn reset(&self, now: i64) -> i64 {
        self.seconds.back().map_or(0, |(second, _)| second + SPAN - now)
    }

    fn find(&self, second: i64) -> Result<usize, usize> {
        self.seconds.binary_search_by_key(&second, |(second, _)| *second)
    }
}
