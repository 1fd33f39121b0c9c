//! The APIs that the gateway serves, and the model list that it answers itself.

use std::sync::Arc;

use llmgw_config::settings::ProviderApi;
use serde_json::{Value, json};

/// The APIs that are forwarded to engines. No other path is ever forwarded.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Api {
    Chat,
    Completions,
    Embeddings,
    Responses,
    Messages,
    Rerank,
    CountTokens,
    Tokenize,
    Detokenize,
    Transcription,
    Translation,
}

/// The format of an error body: OpenAI's or Anthropic's.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Dialect {
    #[default]
    OpenAi,
    Anthropic,
}

impl Api {
    const ALL: [Self; 11] = [
        Self::Chat,
        Self::Completions,
        Self::Embeddings,
        Self::Responses,
        Self::Messages,
        Self::Rerank,
        Self::CountTokens,
        Self::Tokenize,
        Self::Detokenize,
        Self::Transcription,
        Self::Translation,
    ];

    /// Finds the API at `path`. It also accepts paths without `/v1`, and Cohere's `/v2/rerank`.
    pub(crate) fn at(path: &str) -> Option<Self> {
        let matches_path = |api: &Self| api.path() == path || api.path().strip_prefix("/v1") == Some(path);
        Self::ALL.into_iter().find(matches_path).or((path == "/v2/rerank").then_some(Self::Rerank))
    }

    /// The path at which engines serve this API.
    pub fn path(self) -> &'static str {
        match self {
            Self::Chat => "/v1/chat/completions",
            Self::Completions => "/v1/completions",
            Self::Embeddings => "/v1/embeddings",
            Self::Responses => "/v1/responses",
            Self::Messages => "/v1/messages",
            Self::Rerank => "/v1/rerank",
            Self::CountTokens => "/v1/messages/count_tokens",
            Self::Tokenize => "/tokenize",
            Self::Detokenize => "/detokenize",
            Self::Transcription => "/v1/audio/transcriptions",
            Self::Translation => "/v1/audio/translations",
        }
    }

    pub(crate) fn dialect(self) -> Dialect {
        if matches!(self, Self::Messages | Self::CountTokens) { Dialect::Anthropic } else { Dialect::OpenAi }
    }

    pub fn generates(self) -> bool {
        matches!(self, Self::Chat | Self::Completions | Self::Responses | Self::Messages)
    }

    /// Whether this is an audio API, whose requests are multipart forms and are charged by the audio's duration.
    pub fn takes_audio(self) -> bool {
        matches!(self, Self::Transcription | Self::Translation)
    }

    /// This API's name in a provider's `apis` setting.
    pub(crate) fn provider_api(self) -> Option<ProviderApi> {
        match self {
            Self::Chat => Some(ProviderApi::Chat),
            Self::Completions => Some(ProviderApi::Completions),
            Self::Embeddings => Some(ProviderApi::Embeddings),
            Self::Responses => Some(ProviderApi::Responses),
            Self::Messages | Self::CountTokens => Some(ProviderApi::Messages),
            Self::Rerank => Some(ProviderApi::Rerank),
            Self::Transcription | Self::Translation => Some(ProviderApi::Audio),
            Self::Tokenize | Self::Detokenize => None,
        }
    }

    /// False for the APIs that need only the tokenizer. Those use no KV cache, and cost nothing.
    pub fn runs_model(self) -> bool {
        !matches!(self, Self::CountTokens | Self::Tokenize | Self::Detokenize)
    }

    /// Whether the API deals in token ids. These differ between models, so no fallback model can serve it.
    pub fn has_token_ids(self) -> bool {
        matches!(self, Self::Tokenize | Self::Detokenize)
    }
}

/// One entry of the gateway's `/v1/models` list.
pub struct ModelCard {
    pub name: Arc<str>,
    /// `None` until an engine has reported it.
    pub context_tokens: Option<u64>,
}

impl ModelCard {
    fn json(&self, created: u64) -> Value {
        let mut card = json!({"id": &*self.name, "object": "model", "created": created, "owned_by": "llmgw"});
        if let Some(tokens) = self.context_tokens {
            // Clients written for vLLM, OpenRouter, Anthropic and llama.cpp each look for the context length under a
            // different field name.
            for name in ["max_model_len", "context_length", "max_input_tokens"] {
                card[name] = tokens.into();
            }
            card["meta"] = json!({"n_ctx": tokens});
        }
        card
    }
}

/// The body of `GET /v1/models/{id}`.
pub fn model_card(card: &ModelCard, created: u64) -> Vec<u8> {
    card.json(created).to_string().into_bytes()
}

/// The body of `GET /v1/models`.
pub fn model_list(cards: &[ModelCard], created: u64) -> Vec<u8> {
    let cards: Vec<Value> = cards.iter().map(|card| card.json(created)).collect();
    json!({"object": "list", "data": cards}).to_string().into_bytes()
}
