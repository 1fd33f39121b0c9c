//! What a request is charged for. A team pays for the work that an engine did for it.

use crate::dispatch::HiddenOutputStart;

/// The tokens that one request used.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Usage {
    /// The prompt's tokens, including cached tokens.
    pub prompt: u64,
    /// `None` when the engine does not say.
    pub cached: Option<u64>,
    pub completion: u64,
    /// The provider's surcharge for writing to its prompt cache, expressed as a number of extra input tokens.
    pub cache_write_premium: u64,
    /// The engine's final count never arrived, so these counts are partly estimates.
    pub estimated: bool,
}

/// What an engine has done for a request so far.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct EngineWork {
    pub usage: Usage,
    /// The client has been sent output that it can use.
    pub has_responded: bool,
    /// Set if the engine may have generated more than it has sent.
    pub hidden: Option<HiddenOutputStart>,
    /// The most output tokens that the request's caps and the context length allow, over all its sequences.
    pub max_output: u64,
}

/// How a request ended, as far as its bill is concerned.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum BillingOutcome {
    Completed,
    /// The client disconnected while the engine had generated output that it had not yet sent.
    Abandoned {
        hidden_tokens: u64,
    },
    /// The request failed through no fault of the client's, or the engine rejected it.
    Failed,
}

impl EngineWork {
    pub fn charge(self, billing_outcome: BillingOutcome) -> Usage {
        match billing_outcome {
            BillingOutcome::Failed if !self.has_responded => Usage::default(),
            BillingOutcome::Completed | BillingOutcome::Failed => self.usage,
            BillingOutcome::Abandoned { hidden_tokens } => {
                let room = self.max_output.saturating_sub(self.usage.completion);
                Usage { completion: self.usage.completion + hidden_tokens.min(room), ..self.usage }
            }
        }
    }
}
