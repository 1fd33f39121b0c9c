//! A node of the tenant tree, with its limits and secrets.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{Amount, BudgetUse, Limits, Millis, Path, Period, TokenRule, TopUp, secret::Hash};

/// A scope's id is random, positive and never reused, so a scope that is deleted and recreated has no history.
pub type ScopeId = i64;

/// An org, a team, a project or a key.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Scope {
    pub id: ScopeId,
    pub parent: Option<ScopeId>,
    pub path: Path,
    pub limits: Limits,
    pub expires_at: Option<Millis>,
    /// A key's secrets, newest last. There are two while a rotation overlaps, and none until its link is claimed.
    pub secrets: Vec<Secret>,
    /// A key has either a token rule or secrets.
    pub token_rule: Option<Box<TokenRule>>,
    pub top_ups: Vec<TopUp>,
    /// The owner is `None` for a scope that was made by hand. Gateways keep it, so that a lost store gets it back.
    pub owner: Option<Owner>,
    /// If true, no key in or below this scope works. It is set on the project of an account without access, and on a
    /// team whose resource is missing.
    pub is_suspended: bool,
}

/// What has declared a scope.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Owner {
    /// `ctl apply` has made it. Others may change it too.
    Apply,
    /// The Team resource of this name, which alone may change it.
    Team(String),
}

impl fmt::Display for Owner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Apply => f.write_str("`llmgw ctl apply`"),
            Self::Team(name) => write!(f, "the Team resource `{name}`"),
        }
    }
}

impl Scope {
    pub fn new(id: ScopeId, parent: Option<ScopeId>, path: Path, limits: Limits) -> Self {
        Self {
            id,
            parent,
            path,
            limits,
            expires_at: None,
            secrets: Vec::new(),
            token_rule: None,
            top_ups: Vec::new(),
            owner: None,
            is_suspended: false,
        }
    }

    /// The budget that is enforced at this time, including top-ups.
    pub fn budget(&self, period: Period, at: Millis) -> Option<Amount> {
        let top_ups = self.top_ups.iter().filter(|top_up| top_up.period == period && at < top_up.until);
        let extra: i64 = top_ups.map(|top_up| top_up.amount.0).sum();
        self.limits.enforced().budget(period).map(|budget| Amount(budget.0 + extra).min(Amount::MAX))
    }

    /// The usage of each budget that the scope enforces or observes.
    pub fn budget_uses(&self, at: Millis, spent: impl Fn(Period) -> Amount) -> impl Iterator<Item = BudgetUse> {
        let budgets = Period::BOTH.into_iter().flat_map(move |period| {
            [(period, self.budget(period, at), true), (period, self.limits.observe.budget(period), false)]
        });
        budgets.filter_map(move |(period, budget, is_enforced)| {
            Some(BudgetUse { period, budget: budget?, spent: spent(period), is_enforced })
        })
    }
}

/// The stored form of a key's secret.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Secret {
    pub hash: Hash,
    /// Its first characters, by which people tell it from others.
    pub prefix: String,
    pub expires_at: Option<Millis>,
}
