//! Prefers the replica that adds the least delay, both to this request's first token and to the later tokens of all
//! requests there. The unit of delay is the time to prefill one token.

use crate::schedule::ScoringContext;

/// The weight of delays after the first token. It is a preference and not a measurement: users notice a wait for the
/// first token far more than a wait between later tokens.
const LATER_TOKENS_WEIGHT: f64 = 0.1;

pub(super) fn score(context: &ScoringContext<'_>, scores: &mut [f64]) {
    let context_cost = context.rates.context_cost();
    let weight = if context.lower_bands_yield { 0.0 } else { LATER_TOKENS_WEIGHT };
    context.rate_against_best(scores, |candidate| {
        let first_token = candidate.wait + candidate.prefill_cost;
        let others_stall = candidate.prefill_cost * f64::from(candidate.sequences);
        let slower_steps = context_cost * candidate.replica.context_tokens() as f64;
        first_token + weight * (others_stall + slower_steps)
    });
}
