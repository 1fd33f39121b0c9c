//! Temporary top-ups, and how much of a budget has been used.

use serde::{Deserialize, Serialize};

use crate::{Amount, Millis, Period, ScopeId};

/// Raises a budget for a time.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct TopUp {
    pub period: Period,
    pub amount: Amount,
    pub until: Millis,
}

/// One budget of one scope, in the current day or month.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct BudgetUse {
    pub period: Period,
    /// The budget, including top-ups.
    pub budget: Amount,
    pub spent: Amount,
    /// This is false for a budget that is only observed.
    pub is_enforced: bool,
}

/// Identifies a budget in one day or month. A top-up or a new amount changes the id, so warnings are sent again.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct BudgetId {
    pub scope: ScopeId,
    pub period: Period,
    pub start: Millis,
    pub amount: Amount,
}

impl BudgetUse {
    pub fn id(&self, scope: ScopeId, at: Millis) -> BudgetId {
        BudgetId { scope, period: self.period, start: self.period.start(at), amount: self.budget }
    }

    /// Whether this budget has run out for a request of this cost.
    ///
    /// A budget refuses requests before all of it is spent. If less than half is spent, the request is merely too large.
    pub fn has_run_out_for(&self, cost: Amount) -> bool {
        self.spent.0.saturating_add(cost.0) > self.budget.0 && self.spent.0.saturating_mul(2) >= self.budget.0
    }

    /// Those of `thresholds` that its spend has reached, and 100 if it has run out. A budget of 0 warns of nothing.
    pub fn reached(self, thresholds: &[u32], has_run_out: bool) -> impl Iterator<Item = u32> {
        let is_reached = move |percent: &u32| self.has_spent(*percent) || (has_run_out && *percent == 100);
        thresholds.iter().copied().filter(move |percent| self.budget.0 > 0 && is_reached(percent))
    }

    pub fn has_spent(&self, percent: u32) -> bool {
        i128::from(self.spent.0) * 100 >= i128::from(self.budget.0) * i128::from(percent)
    }
}
