//! A sliding window over the last minute's requests and tokens.

use std::collections::VecDeque;

/// The seconds for which each one-second bucket stays in the window. With 61, no 60-second span can exceed the limit.
pub(super) const SPAN: i64 = 61;
pub(super) const REQUESTS: usize = 0;
pub(super) const TOKENS: usize = 1;

#[derive(Debug, Default)]
pub(super) struct Window {
    /// The counts of each second, oldest first.
    seconds: VecDeque<(i64, [u64; 2])>,
    pub(super) totals: [u64; 2],
    debt: Debt,
}

/// The period for which a request larger than the whole `tpm` limit blocks other requests. It lasts as long as the
/// limit takes to allow that many tokens, which is a minute or more.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
struct Debt {
    since: i64,
    until: i64,
}

impl Debt {
    fn of(since: i64, tokens: u64, tpm: Option<u64>) -> Option<Self> {
        let tpm = tpm.filter(|tpm| (1..tokens).contains(tpm))?;
        Some(Self { since, until: since + (tokens.saturating_mul(60) / tpm) as i64 })
    }
}

impl Window {
    pub(super) fn slide(&mut self, now: i64) {
        // If the clock has stepped back, counts dated in the future would block requests until it caught up.
        if self.seconds.back().is_some_and(|(latest, _)| *latest > now + SPAN) {
            self.seconds.clear();
            self.totals = [0; 2];
        }
        if self.debt.since > now + SPAN {
            self.debt = Debt::default();
        }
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

    /// Notes the debt of a request that `began` with these tokens, if it has one.
    pub(super) fn add_debt(&mut self, began: i64, tokens: u64, tpm: Option<u64>) {
        if let Some(debt) = Debt::of(began, tokens, tpm).filter(|debt| debt.until > self.debt.until) {
            self.debt = debt;
        }
    }

    /// Undoes [`Self::add_debt`]. Returns whether the debt was that request's.
    pub(super) fn cancel_debt(&mut self, began: i64, tokens: u64, tpm: Option<u64>) -> bool {
        let is_its_own = Debt::of(began, tokens, tpm) == Some(self.debt);
        if is_its_own {
            self.debt = Debt::default();
        }
        is_its_own
    }

    pub(super) fn wait_for_debt(&self, now: i64) -> Option<i64> {
        (self.debt.until > now).then(|| self.debt.until - now)
    }

    /// Returns the seconds until the window's total of `kind` has fallen to `room`.
    pub(super) fn wait_for(&self, kind: usize, room: u64, now: i64) -> i64 {
        let mut total = self.totals[kind];
        let last_to_go = self.seconds.iter().find(|(_, counts)| {
            total -= counts[kind];
            total <= room
        });
        last_to_go.map_or(SPAN, |(second, _)| second + SPAN - now)
    }

    /// Returns the seconds until the window is empty.
    pub(super) fn reset(&self, now: i64) -> i64 {
        self.seconds.back().map_or(0, |(second, _)| second + SPAN - now)
    }

    fn find(&self, second: i64) -> Result<usize, usize> {
        self.seconds.binary_search_by_key(&second, |(second, _)| *second)
    }
}
