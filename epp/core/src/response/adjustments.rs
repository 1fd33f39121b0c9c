//! Adjusts a request that its engine has rejected, when the gateway can fix the cause and send it again.
//!
//! The cause is an output cap that does not fit the context, or a field that the gateway added and a provider does not
//! know.

use serde_json::Value;

use super::overflow::Overflow;
use crate::{
    ErrorReply,
    dispatch::Grant,
    request::{AddedFields, Request, Rewrite},
    tenancy::Cap,
};

/// If less output than this (or than an eighth of a small context) fits, the client should shorten its prompt.
const USEFUL_OUTPUT_TOKENS: u64 = 1024;
/// The limit on resends, which is enough to halve the largest output cap down to a useful size.
const MAX_RESENDS: u32 = 12;

/// The changes that earlier rejections have shown a request to need.
#[derive(Debug, Default)]
pub struct Adjustments {
    cap: CapChange,
    omitted: AddedFields,
    /// The omitted fields that the provider has rejected by name.
    named: AddedFields,
    resends: u32,
    sent: Sent,
}

#[derive(Debug, Clone, Copy, Default)]
enum CapChange {
    #[default]
    None,
    /// The gateway's cap is left out: the client set no cap, and the context length is the tighter limit anyway.
    Dropped,
    Lowered(u64),
}

/// What was sent in the latest attempt.
#[derive(Debug, Default)]
struct Sent {
    our_cap: Option<u64>,
    context_tokens: Option<u64>,
    additions: AddedFields,
}

/// What must happen before the request goes to the same replica again.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Remedy {
    Resend,
    /// The engine is asked for the length of the prompt, and [`Adjustments::lower_cap`] is given its response.
    CountPrompt(RefusedCap),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct RefusedCap {
    tokens: u64,
    context_tokens: Option<u64>,
}

impl Adjustments {
    /// Whether the model's context length is needed to tell if the request's cap fits.
    pub fn depends_on_context(request: &Request) -> bool {
        request.api.generates() && request.output_cap.guaranteed().is_some_and(|cap| cap > USEFUL_OUTPUT_TOKENS)
    }

    /// Whether the chosen engine may reject the client's output cap as too large for its context, although it would
    /// accept a lower cap.
    pub fn may_be_needed(request: &Request, grant: &Grant) -> bool {
        let Some((cap, context)) = request.output_cap.guaranteed().zip(grant.context_tokens) else { return false };
        request.api.generates()
            && !grant.replicas[0].engine.traits().accepts_any_output_cap
            && cap > useful_output(Some(context))
            && request.most_prompt_tokens().saturating_add(cap) > context
    }

    /// Applies the adjustments to the next attempt. Returns the output cap to use in place of `planned`.
    pub fn prepare(
        &mut self,
        request: &Request,
        grant: &mut Grant,
        planned: Option<Cap>,
        asks_for_usage: bool,
    ) -> Option<Cap> {
        let cap = match self.cap {
            CapChange::None => planned,
            CapChange::Dropped => None,
            CapChange::Lowered(tokens) => {
                let tokens = planned.map_or(tokens, |planned| planned.tokens.min(tokens));
                Some(Cap { tokens, may_be_refused: true })
            }
        };
        self.omitted = self.omitted.union(grant.refused_additions);
        grant.refused_additions = self.omitted;
        let our_cap = cap.map(|cap| cap.tokens);
        let additions = request.additions(Rewrite::of(grant, asks_for_usage, our_cap));
        self.sent = Sent { our_cap, context_tokens: grant.context_tokens, additions };
        cap
    }

    /// The fields that the provider has rejected by name, and would also reject in other requests.
    pub fn rejected_additions(&self) -> Option<AddedFields> {
        Some(self.named).filter(|named| !named.is_empty())
    }

    /// Returns how to fix the rejected request, or `None` if the rejection is final.
    pub(super) fn remedy(&mut self, refusal: &ErrorReply, request: &Request) -> Option<Remedy> {
        if !matches!(refusal.status, 400 | 422) || self.resends == MAX_RESENDS {
            return None;
        }
        self.resends += 1;
        match Overflow::read(&refusal.message) {
            Some(overflow) => self.remedy_overflow(overflow, request),
            None => self.omit_rejected_fields(&refusal.message),
        }
    }

    fn remedy_overflow(&mut self, overflow: Overflow, request: &Request) -> Option<Remedy> {
        if overflow.is_prompt_alone || !request.api.generates() {
            return None;
        }
        let Some(clients_cap) = request.output_cap.guaranteed() else {
            self.cap = CapChange::Dropped;
            return self.sent.our_cap.map(|_| Remedy::Resend);
        };
        let refused = RefusedCap {
            tokens: self.sent.our_cap.map_or(clients_cap, |ours| ours.min(clients_cap)),
            context_tokens: overflow.context_tokens.or(self.sent.context_tokens),
        };
        if let Some(limit) = overflow.output_limit.filter(|limit| (1..refused.tokens).contains(limit)) {
            self.cap = CapChange::Lowered(limit);
            return Some(Remedy::Resend);
        }
        match overflow.prompt_tokens {
            _ if refused.tokens <= useful_output(refused.context_tokens) => None,
            Some(prompt) => self.fit(refused, Some(prompt), request).then_some(Remedy::Resend),
            None => Some(Remedy::CountPrompt(refused)),
        }
    }

    /// Lowers the cap after [`Remedy::CountPrompt`]. `count` is the engine's response to [`Request::for_counting`], if
    /// there is one. Returns whether the new cap still allows a response of useful length.
    pub fn lower_cap(&mut self, refused: RefusedCap, count: Option<&[u8]>, request: &Request) -> bool {
        let count: Value = count.and_then(|response| serde_json::from_slice(response).ok()).unwrap_or_default();
        self.fit(refused, count["count"].as_u64().or(count["input_tokens"].as_u64()), request)
    }

    fn fit(&mut self, refused: RefusedCap, prompt_tokens: Option<u64>, request: &Request) -> bool {
        let useful = useful_output(refused.context_tokens);
        // SGLang requires the prompt plus the cap to be strictly less than the context length.
        let room = refused
            .context_tokens
            .zip(prompt_tokens)
            .map(|(context, prompt)| context.saturating_sub(prompt).saturating_sub(1));
        let tokens = match room.filter(|room| *room < refused.tokens) {
            Some(room) => room,
            None => refused.next_guess(request).max(useful),
        };
        self.cap = CapChange::Lowered(tokens);
        tokens >= useful
    }

    fn omit_rejected_fields(&mut self, message: &str) -> Option<Remedy> {
        let named = self.sent.additions.named_in(message);
        self.named = self.named.union(named);
        let suspects = if named.is_empty() { self.sent.additions.likeliest_cause() } else { named };
        self.omitted = self.omitted.union(suspects);
        (!suspects.is_empty()).then_some(Remedy::Resend)
    }
}

impl RefusedCap {
    /// Guesses the next lower cap to try when the prompt's length is unknown. Each guess at most halves the cap, so the
    /// one that the engine accepts is at least half of the free context.
    fn next_guess(self, request: &Request) -> u64 {
        let Some(context) = self.context_tokens else { return self.tokens / 2 };
        let likely_room = context.saturating_sub(2 * request.mean_prompt_tokens() + 128);
        let half = self.tokens.min(context) / 2;
        if likely_room < self.tokens { likely_room.max(half) } else { half }
    }
}

fn useful_output(context_tokens: Option<u64>) -> u64 {
    context_tokens.map_or(USEFUL_OUTPUT_TOKENS, |context| (context / 8).clamp(1, USEFUL_OUTPUT_TOKENS))
}
