//! LoRA adapters, and the requests that list, load and unload them on an engine.

use std::sync::Arc;

use llmgw_config::EngineKind;
use serde::Deserialize;
use serde_json::{Value, json};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

/// A LoRA adapter that a Model declares.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Adapter {
    pub name: Arc<str>,
    source: String,
    /// A hash of the name and the source, so it changes when the source does.
    pub(crate) id: u64,
}

/// What an engine's `/v1/models` says that it has loaded.
#[derive(Debug, Default, Deserialize)]
pub struct ModelList {
    data: Vec<ModelEntry>,
}

#[derive(Debug, Deserialize)]
struct ModelEntry {
    id: String,
    root: Option<String>,
    /// vLLM's and SGLang's context length.
    #[serde(default)]
    max_model_len: Value,
    #[serde(default)]
    owned_by: Value,
    /// llama.cpp reports its context length here, as `n_ctx`.
    #[serde(default)]
    meta: Value,
}

impl ModelEntry {
    fn context_tokens(&self) -> Option<u64> {
        let tokens = self.max_model_len.as_u64().or(self.meta["n_ctx"].as_u64())?;
        (1..=u32::MAX.into()).contains(&tokens).then_some(tokens)
    }
}

/// A path on the engine, and the body to post to it.
pub type AdminRequest = (&'static str, Vec<u8>);

impl ModelList {
    pub const ROUTE: &str = "/v1/models";

    pub fn read(response: &[u8]) -> Option<Self> {
        serde_json::from_slice(response).ok()
    }

    pub(crate) fn has_model(&self, name: &str) -> bool {
        self.data.iter().any(|card| card.id == name)
    }

    pub(crate) fn is_of_llamacpp(&self) -> bool {
        self.data.iter().any(|card| card.owned_by == "llamacpp")
    }

    pub(crate) fn first_model(&self) -> Option<&str> {
        self.data.first().map(|card| card.id.as_str())
    }

    /// Returns the context length of `model`. If that name is not listed, the first entry is used, because llama.cpp
    /// serves its one model under any name.
    pub(crate) fn context_of(&self, model: &str) -> Option<u64> {
        let named = self.data.iter().find(|card| card.id == model);
        named.or(self.data.first())?.context_tokens()
    }

    pub fn has(&self, adapter: &Adapter) -> bool {
        self.card_of(adapter).is_some_and(|card| card.root.as_ref() == Some(&adapter.source))
    }

    /// The requests that make an engine load the adapter, after unloading any other of the same name.
    pub fn load_requests(&self, adapter: &Adapter) -> impl Iterator<Item = AdminRequest> + use<> {
        let unload = self.card_of(adapter).map(|_| ("/v1/unload_lora_adapter", json!({"lora_name": adapter.name})));
        let load = ("/v1/load_lora_adapter", json!({"lora_name": adapter.name, "lora_path": adapter.source}));
        unload.into_iter().chain([load]).map(|(route, body)| (route, body.to_string().into_bytes()))
    }

    fn card_of(&self, adapter: &Adapter) -> Option<&ModelEntry> {
        self.data.iter().find(|card| *card.id == *adapter.name)
    }
}

impl Adapter {
    pub fn new(name: &str, source: &str) -> Self {
        Self {
            name: name.into(),
            source: source.into(),
            id: xxh3_64_with_seed(source.as_bytes(), xxh3_64(name.as_bytes())),
        }
    }

    /// Mixes the adapter's id into a cache salt. vLLM keys an adapter's cached blocks by its name alone, so new weights
    /// under the same name would otherwise reuse the blocks that the old weights computed.
    pub(crate) fn salted(&self, salt: Option<u64>) -> u64 {
        salt.unwrap_or(0) ^ self.id
    }

    /// The model name that selects this adapter in a request to an engine that serves `model`.
    pub(crate) fn name_at(&self, engine: EngineKind, model: &str) -> Arc<str> {
        if engine.traits().names_adapters_after_model {
            format!("{model}:{}", self.name).into()
        } else {
            self.name.clone()
        }
    }
}
