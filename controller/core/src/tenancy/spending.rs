//! The spend of each org, team, project and key, by day and by month.

use std::collections::BTreeSet;

use llmgw_tenancy::{Amount, Millis, Period, ScopeId, Spend, SpendHistory};
use rustc_hash::FxHashMap;

use super::Tree;

/// A key, a time and a cost.
pub type Charge = (ScopeId, Millis, Amount);

/// The cost of the stored usage for each scope, by day and by month.
#[derive(Debug, Default)]
pub struct Spending {
    by_scope: FxHashMap<ScopeId, SpendHistory>,
    changed: BTreeSet<ScopeId>,
}

impl Spending {
    pub fn of_all(tree: &Tree, charges: impl IntoIterator<Item = Charge>, now: Millis) -> Self {
        let mut spending = Self::default();
        for (key, at, cost) in charges {
            spending.add(tree, key, at, cost, now);
        }
        spending
    }

    /// Adds a cost to the key and to all its ancestors, even those that have since been deleted.
    pub fn add(&mut self, tree: &Tree, key: ScopeId, at: Millis, cost: Amount, now: Millis) {
        if cost.0 == 0 {
            return;
        }
        for id in tree.lineage(key).map(|entry| entry.scope.id) {
            let history = self.by_scope.entry(id).or_default();
            for period in Period::BOTH {
                history.add(period, at, cost, now);
            }
            self.changed.insert(id);
        }
    }

    /// Returns a scope's daily and monthly spend, as it is sent to the pickers.
    pub fn of(&self, scope: ScopeId) -> impl Iterator<Item = (ScopeId, [Spend; 2])> + use<> {
        let history = self.by_scope.get(&scope).copied().unwrap_or_default();
        history.pairs().map(move |pair| (scope, pair))
    }

    /// Returns a scope's spend in the day or the month of `now`.
    pub fn during(&self, scope: ScopeId, period: Period, now: Millis) -> Amount {
        self.by_scope.get(&scope).map_or(Amount(0), |history| history.during(period, now))
    }

    /// The scopes that have spent anything recently.
    pub(super) fn scopes(&self) -> impl Iterator<Item = ScopeId> {
        self.by_scope.keys().copied()
    }

    pub fn take_changed(&mut self) -> BTreeSet<ScopeId> {
        std::mem::take(&mut self.changed)
    }
}
