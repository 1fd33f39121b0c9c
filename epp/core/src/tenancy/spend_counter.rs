//! A scope's spend as one picker knows it. It is a lower bound, because later updates correct a count that is too low,
//! but never one that is too high.

use llmgw_tenancy::{Amount, Millis, Period, Spend, SpendHistory};

/// A timestamp that is more than this far in the future shows that the clock has since stepped back.
const CLOCK_TOLERANCE: Millis = 1000;

#[derive(Debug, Default)]
pub(super) struct SpendCounter {
    pub(super) history: SpendHistory,
    /// When a figure from the store or Redis last raised the daily spend, and the monthly spend.
    raised_at: [Millis; 2],
    /// For the day and the month, what this picker has charged that no figure from the store or Redis has confirmed
    /// yet.
    unconfirmed: [Spend; 2],
}

impl SpendCounter {
    /// Adds a request's cost, except to a figure that was learned after the request `ended` and may already include it.
    pub(super) fn charge(&mut self, began: Millis, cost: Amount, ended: Millis) {
        for period in Period::BOTH.into_iter().filter(|period| self.raised_at[*period as usize] <= ended) {
            self.history.add(period, began, cost, ended);
            let amount = Amount(self.unconfirmed(period, began).0.saturating_add(cost.0));
            self.unconfirmed[period as usize] = Spend { start: period.start(began), amount };
        }
    }

    pub(super) fn learn(&mut self, figures: [Spend; 2], now: Millis) {
        for (period, figure) in Period::BOTH.into_iter().zip(figures) {
            if self.history.raise(period, figure, now) {
                self.raised_at[period as usize] = now;
            }
            let unconfirmed = &mut self.unconfirmed[period as usize];
            if unconfirmed.start == figure.start && figure.amount == self.history.during(period, figure.start) {
                unconfirmed.amount = Amount(0);
            }
        }
    }

    pub(super) fn unconfirmed(&self, period: Period, at: Millis) -> Amount {
        let unconfirmed = self.unconfirmed[period as usize];
        if unconfirmed.start == period.start(at) { unconfirmed.amount } else { Amount(0) }
    }

    /// Resets update times that lie in the future. Otherwise no charge would count until the clock reached them again.
    pub(super) fn allow_for_clock_step(&mut self, now: Millis) {
        for raised_at in self.raised_at.iter_mut().filter(|at| **at > now + CLOCK_TOLERANCE) {
            *raised_at = now;
        }
    }
}
