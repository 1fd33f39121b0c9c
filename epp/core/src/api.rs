use serde_json::{Value, json};

/// The routes that are forwarded to engines. Nothing else ever is.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Api {
    Chat,
    Completions,
    Embeddings,
    Responses,
    Messages,
    Rerank,
}

/// Whose conventions an error follows.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Dialect {
    #[default]
    OpenAi,
    Anthropic,
}

impl Api {
    const ALL: [Self; 6] =
        [Self::Chat, Self::Completions, Self::Embeddings, Self::Responses, Self::Messages, Self::Rerank];

    pub(crate) fn at(path: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|api| api.path() == path)
    }

    pub fn path(self) -> &'static str {
        match self {
            Self::Chat => "/v1/chat/completions",
            Self::Completions => "/v1/completions",
            Self::Embeddings => "/v1/embeddings",
            Self::Responses => "/v1/responses",
            Self::Messages => "/v1/messages",
            Self::Rerank => "/v1/rerank",
        }
    }

    pub(crate) fn dialect(self) -> Dialect {
        if self == Self::Messages { Dialect::Anthropic } else { Dialect::OpenAi }
    }

    pub(crate) fn generates(self) -> bool {
        !matches!(self, Self::Embeddings | Self::Rerank)
    }
}

fn card(name: &str, created: u64) -> Value {
    json!({"id": name, "object": "model", "created": created, "owned_by": "llmgw"})
}

/// The body of `GET /v1/models/{id}`.
pub fn model_card(name: &str, created: u64) -> Vec<u8> {
    card(name, created).to_string().into_bytes()
}

/// The body of `GET /v1/models`.
pub fn model_list<'a>(names: impl Iterator<Item = &'a str>, created: u64) -> Vec<u8> {
    let cards: Vec<Value> = names.map(|name| card(name, created)).collect();
    json!({"object": "list", "data": cards}).to_string().into_bytes()
}
