//! Warns a client about budgets that are nearly spent, and about observed (unenforced) limits that its request exceeds.

use llmgw_tenancy::{Amount, BudgetId, BudgetUse, Level, Period, Scope};

use super::{Ledger, LimitReading, QuotaRequest, Verdict};

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Warnings {
    /// The budgets that are nearly spent, each with the highest threshold that it has reached.
    budgets: Vec<(Level, Period, u32)>,
    /// The observed limits that the request is over, by their names in [`llmgw_tenancy::Quota`].
    pub observed: Vec<(Level, &'static str)>,
    /// The budgets that are exhausted for this request, each with its spend.
    pub exhausted: Vec<(BudgetId, Amount)>,
    /// The share of the team's daily and monthly budget that is spent.
    pub team_shares: [Option<f64>; 2],
}

impl Warnings {
    pub fn of(quota: &QuotaRequest, verdict: &Verdict, ledger: &Ledger, thresholds: &[u32]) -> Self {
        let mut warnings = Self::default();
        for (scope, reading) in quota.scopes.iter().zip(&verdict.readings) {
            warnings.observe_counts(scope, reading);
            let spend = |period| ledger.spend(scope.id).during(period, quota.at);
            for budget in scope.budget_uses(quota.at, spend) {
                warnings.add_budget(scope, budget, quota, thresholds);
            }
        }
        warnings
    }

    fn observe_counts(&mut self, scope: &Scope, reading: &LimitReading) {
        let observed = scope.limits.observe;
        for (name, limit, used) in [
            ("rpm", observed.rpm, reading.requests),
            ("tpm", observed.tpm, reading.tokens),
            ("concurrency", observed.concurrency, reading.open_requests),
        ] {
            if limit.is_some_and(|limit| used > limit) {
                self.observed.push((scope.path.level(), name));
            }
        }
    }

    fn add_budget(&mut self, scope: &Scope, budget: BudgetUse, quota: &QuotaRequest, thresholds: &[u32]) {
        let level = scope.path.level();
        let has_cost = quota.cost.0 > 0;
        if !budget.is_enforced {
            if has_cost && budget.spent.0.saturating_add(quota.cost.0) > budget.budget.0 {
                self.observed.push((level, if budget.period == Period::Day { "dailyBudget" } else { "monthlyBudget" }));
            }
            return;
        }
        let has_run_out = has_cost && budget.has_run_out_for(quota.cost);
        if has_run_out {
            self.exhausted.push((budget.id(scope.id, quota.at), budget.spent));
        }
        if let Some(percent) = budget.reached(thresholds, has_run_out).max() {
            self.budgets.push((level, budget.period, percent));
        }
        if level == Level::Team {
            self.team_shares[budget.period as usize] = Some(budget.spent.0 as f64 / budget.budget.0.max(1) as f64);
        }
    }

    pub fn headers(&self) -> impl Iterator<Item = (&'static str, String)> + use<> {
        let budget =
            |(level, period, percent): &(Level, Period, u32)| format!("{level} {} {percent}%", period.adjective());
        let budgets = Vec::from_iter(self.budgets.iter().map(budget));
        let observed = Vec::from_iter(self.observed.iter().map(|(level, name)| format!("{level} {name}")));
        let lists = [("x-llmgw-budget-warning", budgets), ("x-llmgw-over-observed-limit", observed)];
        lists.into_iter().filter(|(_, list)| !list.is_empty()).map(|(name, list)| (name, list.join(", ")))
    }
}
