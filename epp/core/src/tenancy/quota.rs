//! What a request reserves before its real size is known.

use std::sync::Arc;

use llmgw_tenancy::{Amount, Level, Millis, Period, Price, Scope, ScopeId};

use super::{Identity, ModelSelection, longest_output};
use crate::{Error, dispatch::Forecast, request::Request, response::Usage};

/// An estimate of the output takes at most `1 / GUESSED_PARTS` of any limit.
const GUESSED_PARTS: u64 = 4;
/// A request without an output cap is rejected if its budget cannot pay for this many output tokens.
const SHORTEST_USEFUL_OUTPUT: u64 = 64;

/// The tokens and cost that a request asks to reserve against its rate limits and budgets.
#[derive(Debug, Clone)]
pub struct QuotaRequest {
    pub org: ScopeId,
    /// The key's scopes that have a rate limit or a budget, from the org down.
    pub scopes: Vec<Arc<Scope>>,
    pub at: Millis,
    /// For `tpm`: the input that is not expected to be cached, and the expected output.
    pub tokens: u64,
    /// The cost that every budget must cover: the prompt and the shortest useful response. A request that costs zero is
    /// exempt from budgets.
    pub cost: Amount,
    /// The additional cost of the longest possible response. The budgets grant as much of it as they can spare.
    pub extra_cost: Amount,
    /// If a budget does not cover the request, a free fallback model may serve it.
    pub may_waive: bool,
}

/// What a request turned out to use.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ActualUsage {
    pub tokens: u64,
    pub cost: Amount,
}

impl ActualUsage {
    /// Cached input has its own price, and does not count against `tpm`.
    pub fn of(usage: Usage, price: Price) -> Self {
        let cached = usage.cached.unwrap_or(0).min(usage.prompt);
        Self {
            tokens: usage.prompt - cached + usage.completion,
            cost: price.cost(usage.prompt + usage.cache_write_premium, cached, usage.completion),
        }
    }
}

impl QuotaRequest {
    /// `usual_output` is what one sequence is expected to generate.
    pub fn of(
        request: &Request,
        selection: &ModelSelection,
        identity: &Identity,
        forecast: Forecast,
        usual_output: u64,
        at: Millis,
    ) -> Result<Self, Error> {
        let prompt = request.prompt_tokens;
        let sequences = request.all_sequences();
        let uncached = prompt - (prompt as f64 * forecast.cached_share.clamp(0.0, 1.0)) as u64;

        let longest = longest_output(request, forecast.context_tokens) * sequences;
        let shortest = shortest_output(request, usual_output, selection.price, identity).min(longest);
        let cost = selection.price.cost(prompt, 0, shortest).max(Amount((!selection.price.is_free()).into()));
        let highest_cost = selection.highest_price.cost(prompt, 0, longest).max(cost);

        let quota = Self {
            org: identity.scope(Level::Org).id,
            scopes: identity.chain.iter().filter(|scope| scope.limits.is_metered()).cloned().collect(),
            at,
            tokens: uncached + expected_output(request, usual_output, uncached, identity),
            cost,
            extra_cost: Amount(if identity.has_budget() { highest_cost.0 - cost.0 } else { 0 }),
            may_waive: selection.free.is_some(),
        };
        match quota.scopes.iter().find_map(|scope| quota.exceeds_whole_budget(scope)) {
            Some(reason) => Err(Error::NeverFits(reason)),
            None => Ok(quota),
        }
    }

    /// Whether the model's context length bears on what the request reserves.
    pub fn depends_on_context(
        request: &Request,
        selection: &ModelSelection,
        identity: &Identity,
        usual_output: u64,
    ) -> bool {
        let may_be_long = request.output_cap.guaranteed().is_none_or(|cap| cap > usual_output);
        request.api.generates() && may_be_long && selection.price.output.0 > 0 && identity.has_budget()
    }

    /// Whether all its limits are only observed, so that none of them can reject the request.
    pub fn is_only_observed(&self) -> bool {
        self.scopes.iter().all(|scope| scope.limits.enforced().is_empty())
    }

    /// Returns the reason if the quota request costs more than one of the scope's whole budgets.
    fn exceeds_whole_budget(&self, scope: &Scope) -> Option<String> {
        if self.may_waive {
            return None;
        }
        Period::BOTH.into_iter().find_map(|period| {
            scope.budget(period, self.at).filter(|budget| budget.0 > 0 && self.cost > *budget)?;
            Some(format!("it may cost more than the {}'s whole {} budget", scope.path.level(), period.adjective()))
        })
    }
}

/// Estimates the output tokens to reserve against `tpm`. A large cap says little about a response's length, so the
/// usual output is assumed instead, and lowered so that this guess alone never makes the request exceed a `tpm` limit.
fn expected_output(request: &Request, usual_output: u64, uncached: u64, identity: &Identity) -> u64 {
    let sequences = u64::from(request.sequences);
    match request.output_cap.guaranteed() {
        _ if !request.api.generates() => 0,
        Some(cap) if cap <= usual_output => cap * sequences,
        _ => {
            let part_of = |tpm: u64| (tpm / GUESSED_PARTS).min(tpm.saturating_sub(uncached));
            identity.limits().filter_map(|limits| limits.tpm).map(part_of).fold(usual_output * sequences, u64::min)
        }
    }
}

/// Returns the output tokens that the budgets must cover for the request to be admitted. If the client has set a cap,
/// this is the lower of that cap and `usual_output`, for each sequence.
fn shortest_output(request: &Request, usual_output: u64, price: Price, identity: &Identity) -> u64 {
    let sequences = u64::from(request.sequences);
    if let Some(cap) = request.output_cap.guaranteed() {
        return cap.min(usual_output) * sequences;
    }
    let budgets = identity.limits().flat_map(|limits| [limits.daily_budget, limits.monthly_budget]).flatten();
    let parts = budgets.map(|budget| price.output_for(budget, 0) / GUESSED_PARTS);
    parts.fold(SHORTEST_USEFUL_OUTPUT * sequences, u64::min).max(sequences)
}
