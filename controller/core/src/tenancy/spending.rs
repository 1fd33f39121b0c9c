use std::collections::BTreeSet;

use llmgw_tenancy::{Amount, Millis, Period, ScopeId, Spend};
use rustc_hash::FxHashMap;

use super::Tree;

/// What the stored usage comes to, for this day and this month.
#[derive(Debug, Default)]
pub struct Spending {
    by_scope: FxHashMap<ScopeId, [Spend; 2]>,
    changed: BTreeSet<ScopeId>,
}

impl Spending {
    pub fn of_all(tree: &Tree, charges: Vec<(ScopeId, Millis, Amount)>) -> Self {
        let mut spending = Self::default();
        charges.into_iter().for_each(|(key, at, cost)| spending.add(tree, key, at, cost));
        spending
    }

    /// Counts for the key and for all above it, whether or not they have been deleted since.
    pub fn add(&mut self, tree: &Tree, key: ScopeId, at: Millis, cost: Amount) {
        let starts = Period::BOTH.map(|period| period.start(at));
        for id in tree.lineage(key).map(|entry| entry.scope.id).filter(|_| cost.0 > 0) {
            self.by_scope
                .entry(id)
                .or_default()
                .iter_mut()
                .zip(starts)
                .for_each(|(spend, start)| spend.add(start, cost));
            self.changed.insert(id);
        }
    }

    pub fn of(&self, scope: ScopeId) -> Option<[Spend; 2]> {
        self.by_scope.get(&scope).copied()
    }

    /// In the day or the month of `now`.
    pub fn during(&self, scope: ScopeId, period: Period, now: Millis) -> Amount {
        self.of(scope).unwrap_or_default()[period as usize].since(period.start(now))
    }

    pub fn take_changed(&mut self) -> BTreeSet<ScopeId> {
        std::mem::take(&mut self.changed)
    }
}
