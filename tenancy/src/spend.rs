//! What a scope has spent, by day and by month.

use crate::{Amount, Millis, Period};

/// Several periods are kept, because a wall clock can step into another day and come back.
const PERIODS_KEPT: usize = 4;

/// What was spent in the period that began at `start`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Spend {
    pub start: Millis,
    pub amount: Amount,
}

/// The spend of a few days and months. Those that are nearest to the present are kept.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct SpendHistory([[Spend; PERIODS_KEPT]; 2]);

impl SpendHistory {
    /// What was spent in the day or the month that contains `at`.
    pub fn during(&self, period: Period, at: Millis) -> Amount {
        let start = period.start(at);
        let found = self.0[period as usize].iter().find(|spend| spend.start == start);
        found.map_or(Amount(0), |spend| spend.amount)
    }

    /// Adds a cost to the day or the month that contains `at`.
    pub fn add(&mut self, period: Period, at: Millis, cost: Amount, now: Millis) {
        let spend = self.entry(period, period.start(at), now);
        spend.amount = Amount(spend.amount.0.saturating_add(cost.0));
    }

    /// Takes a figure that was counted elsewhere, if it is higher. Returns whether it was.
    pub fn raise(&mut self, period: Period, figure: Spend, now: Millis) -> bool {
        let is_higher = figure.amount > self.during(period, figure.start);
        if is_higher {
            *self.entry(period, figure.start, now) = figure;
        }
        is_higher
    }

    /// All that it holds, as the pairs of a day and a month in which spend is sent and saved.
    pub fn pairs(self) -> impl Iterator<Item = [Spend; 2]> {
        let [days, months] = self.0;
        days.into_iter().zip(months).map(<[Spend; 2]>::from).filter(|pair| *pair != [Spend::default(); 2])
    }

    fn entry(&mut self, period: Period, start: Millis, now: Millis) -> &mut Spend {
        let kept = &mut self.0[period as usize];
        if let Some(index) = kept.iter().position(|spend| spend.start == start) {
            return &mut kept[index];
        }
        let present = period.start(now);
        let farthest = (0..PERIODS_KEPT).max_by_key(|index| kept[*index].start.abs_diff(present)).unwrap_or(0);
        kept[farthest] = Spend { start, amount: Amount(0) };
        &mut kept[farthest]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const DAY: Millis = 86_400_000;
    const TODAY: Millis = 20_000 * DAY;

    #[test]
    fn the_present_outlasts_any_number_of_charges_from_wrong_clocks() {
        let mut history = SpendHistory::default();
        for period in Period::BOTH {
            history.add(period, TODAY, Amount(60), TODAY);
            for days in [40, -40, 400, 80, -3000, 120, 160] {
                history.add(period, TODAY + days * DAY, Amount(1), TODAY);
            }
            history.add(period, TODAY + 5, Amount(30), TODAY);
            assert_eq!(history.during(period, TODAY), Amount(90));
        }
    }

    #[test]
    fn its_pairs_carry_all_of_it() {
        let mut history = SpendHistory::default();
        let mut copy = SpendHistory::default();
        let moments = [TODAY, TODAY + DAY, TODAY + 40 * DAY];
        for (at, period) in moments.into_iter().flat_map(|at| Period::BOTH.map(|period| (at, period))) {
            history.add(period, at, Amount(7), at);
        }
        for [day, month] in history.pairs() {
            copy.raise(Period::Day, day, TODAY);
            copy.raise(Period::Month, month, TODAY);
        }
        assert_eq!(moments.map(|at| copy.during(Period::Day, at).0), [7, 7, 7]);
        assert_eq!(moments.map(|at| copy.during(Period::Month, at).0), [14, 14, 7]);
    }
}
