//! What a request reserves before its real size is known.

use std::sync::Arc;

use llmgw_tenancy::{Amount, Level, Millis, Period, Scope, ScopeId};

use super::{Identity, Order};
use crate::{Error, request::Request};

/// A request that does not cap its output reserves at most one part in this many of any limit for it.
const UNCAPPED_PARTS: u64 = 4;
/// No limit is as high.
const MAX_TOKENS: u64 = 1 << 48;

#[derive(Debug, Clone)]
pub struct Claim {
    pub org: ScopeId,
    /// The levels that have something to count, from the org down.
    pub scopes: Vec<Arc<Scope>>,
    pub at: Millis,
    pub tokens: u64,
    /// Zero is exempt from budgets.
    pub cost: Amount,
    /// If a budget does not cover it, it goes on at no cost.
    pub may_waive: bool,
}

/// What a request turned out to use.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Used {
    pub tokens: u64,
    pub cost: Amount,
}

impl Claim {
    pub fn of(
        request: &Request,
        order: &Order,
        identity: &Identity,
        default_output: u64,
        at: Millis,
    ) -> Result<Self, Error> {
        let (prompt, sequences) = (request.prompt_tokens, u64::from(request.sequences));
        let named = request.output_cap.largest.saturating_mul(sequences).min(MAX_TOKENS);
        let output = match request.output_cap.binds() {
            _ if !request.api.generates() => 0,
            true => named,
            false => named.max(uncapped_output(default_output * sequences, prompt, order, identity)),
        };
        let cost = order.price.cost(prompt, 0, output).max(Amount((!order.price.is_free()).into()));
        let claim = Self {
            org: identity.scope(Level::Org).id,
            scopes: identity.chain.iter().filter(|scope| scope.limits.is_metered()).cloned().collect(),
            at,
            tokens: prompt + output,
            cost,
            may_waive: order.free.is_some(),
        };
        claim.scopes.iter().find_map(|scope| claim.outgrows(scope)).map_or(Ok(()), |why| Err(Error::NeverFits(why)))?;
        Ok(claim)
    }

    fn outgrows(&self, scope: &Scope) -> Option<String> {
        let owner = || format!("{} `{}`", scope.path.level(), scope.path);
        if let Some(tpm) = scope.limits.tpm.filter(|tpm| self.tokens > *tpm) {
            return Some(format!("it may use {} tokens, and the {} has {tpm} a minute", self.tokens, owner()));
        }
        Period::BOTH.into_iter().filter(|_| !self.may_waive).find_map(|period| {
            let budget = scope.limits.budget(period).filter(|budget| budget.0 > 0 && self.cost > *budget)?;
            Some(format!(
                "it may cost {}, and the {} has a {} budget of {budget}",
                self.cost,
                owner(),
                period.adjective()
            ))
        })
    }
}

/// Our guess must not be what keeps a request from fitting.
fn uncapped_output(usual: u64, prompt: u64, order: &Order, identity: &Identity) -> u64 {
    let part = |limit: u64, taken: u64| (limit / UNCAPPED_PARTS).min(limit.saturating_sub(taken));
    let by_rate = identity.limits().filter_map(|limits| limits.tpm).map(|tpm| part(tpm, prompt));
    let budgets = identity.limits().flat_map(|limits| [limits.daily_budget, limits.monthly_budget]).flatten();
    let by_budget = budgets.filter_map(|budget| {
        let micros = part(budget.0 as u64, order.price.cost(prompt, 0, 0).0 as u64);
        (u128::from(micros) * 1_000_000).checked_div(order.price.output.0 as u128)?.try_into().ok()
    });
    by_rate.chain(by_budget).fold(usual, u64::min)
}
