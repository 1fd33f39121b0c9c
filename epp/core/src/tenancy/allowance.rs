//! Computes the output cap that keeps a response within its budget reservation and its Model's limits.

use llmgw_tenancy::{Amount, Price};

use crate::{Api, dispatch::Grant, request::Request};

/// Used when a model does not report its context length. No provider generates a longer response.
pub(crate) const ASSUMED_LONGEST_OUTPUT: u64 = 128 << 10;
/// An upper bound on the output tokens, which exceeds every model's context length.
const MAX_OUTPUT_TOKENS: u64 = 1 << 32;
/// The length at which all engines but llama.cpp stop a completion that has no cap.
const DEFAULT_COMPLETION_CAP: u64 = 16;

/// The most that a request may cost.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Allowance(pub Amount);

/// An output cap that the gateway puts on each sequence of a response.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Cap {
    pub tokens: u64,
    /// Whether the engine may find that the prompt, whose length is only estimated, and this cap together exceed its
    /// context. The context is then the tighter limit, and the request can be sent again without the cap.
    pub may_be_refused: bool,
}

impl Cap {
    /// Returns the cap for the chosen replica: the lower of what its Model allows and what `allowance` pays for.
    pub fn of(request: &Request, grant: &Grant, allowance: Option<(Allowance, Price)>) -> Option<Self> {
        let client_cap = request.output_cap.guaranteed();
        let default = grant.parameters.default_cap().filter(|_| request.output_cap.is_absent());
        let maximum =
            grant.parameters.maximum_cap().filter(|maximum| client_cap.is_none_or(|client_cap| client_cap > *maximum));
        let affordable = allowance.and_then(|(allowance, price)| allowance.cap(request, price, grant.context_tokens));
        let lowest = [default, maximum, affordable.map(|cap| cap.tokens)].into_iter().flatten().min();
        let mut tokens = lowest.filter(|_| request.api.generates())?;
        let stops_early = grant.replicas[0].engine.traits().has_default_completion_cap;
        if request.api == Api::Completions && request.output_cap.is_absent() && default.is_none() && stops_early {
            // The gateway's cap must not make a response longer than the engine's default would.
            tokens = tokens.min(DEFAULT_COMPLETION_CAP);
        }
        Some(Self::within(request, tokens, grant.context_tokens))
    }

    fn within(request: &Request, tokens: u64, context_tokens: Option<u64>) -> Self {
        let may_be_refused = context_tokens.is_none_or(|context| request.most_prompt_tokens() + tokens > context);
        Self { tokens, may_be_refused }
    }
}

impl Allowance {
    /// Returns the output cap that this allowance pays for, without the Model's own limits. `None` if it pays for the
    /// longest possible response.
    pub fn cap(self, request: &Request, price: Price, context_tokens: Option<u64>) -> Option<Cap> {
        let affordable = price.output_for(self.0, request.prompt_tokens) / request.all_sequences();
        let affordable = affordable.max(1);
        if affordable >= longest_output(request, context_tokens) {
            return None;
        }
        let likely_room = context_tokens.map(|context| context.saturating_sub(request.mean_prompt_tokens()));
        let tokens = likely_room.filter(|room| *room > 0).map_or(affordable, |room| room.min(affordable));
        Some(Cap::within(request, tokens, context_tokens))
    }
}

/// The most tokens that one sequence can generate.
pub(crate) fn longest_output(request: &Request, context_tokens: Option<u64>) -> u64 {
    let room = context_tokens.map(|context| context.saturating_sub(request.least_prompt_tokens()).max(1));
    let longest = match (request.output_cap.guaranteed(), room) {
        _ if !request.api.generates() => 0,
        (Some(cap), Some(room)) => cap.min(room),
        (Some(cap), None) => cap.min(ASSUMED_LONGEST_OUTPUT),
        (None, Some(room)) => room,
        (None, None) => ASSUMED_LONGEST_OUTPUT,
    };
    longest.min(MAX_OUTPUT_TOKENS)
}
