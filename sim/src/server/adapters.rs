//! LoRA adapters, loaded and unloaded as vLLM's are. An adapter is any path that exists, and its path changes what the model says.

use std::collections::BTreeMap;

use http::StatusCode;
use parking_lot::Mutex;
use serde::Deserialize;

use super::request::Rejection;

const MAX_ADAPTERS: usize = 4096;

/// The paths of the loaded adapters, by name.
#[derive(Default)]
pub(super) struct Adapters(Mutex<BTreeMap<String, String>>);

#[derive(Deserialize)]
pub(super) struct AdapterRequest {
    lora_name: String,
    #[serde(default)]
    lora_path: String,
}

impl Adapters {
    pub(super) fn path_of(&self, name: &str) -> Option<String> {
        self.0.lock().get(name).cloned()
    }

    pub(super) fn all(&self) -> BTreeMap<String, String> {
        self.0.lock().clone()
    }

    pub(super) async fn load(
        &self,
        AdapterRequest { lora_name, lora_path }: AdapterRequest,
    ) -> Result<String, Rejection> {
        if tokio::fs::metadata(&lora_path).await.is_err() {
            return Err(not_found(format!("No adapter is at {lora_path}.")));
        }
        let mut loaded = self.0.lock();
        if loaded.contains_key(&lora_name) || loaded.len() == MAX_ADAPTERS {
            return Err(Rejection::bad("lora_name", "The adapter is loaded already, or there are too many."));
        }
        loaded.insert(lora_name, lora_path);
        Ok("Success".into())
    }

    pub(super) fn unload(&self, AdapterRequest { lora_name, .. }: AdapterRequest) -> Result<String, Rejection> {
        if self.0.lock().remove(&lora_name).is_none() {
            return Err(not_found(format!("`{lora_name}` is not loaded.")));
        }
        Ok("Success".into())
    }
}

fn not_found(message: String) -> Rejection {
    Rejection { status: StatusCode::NOT_FOUND, param: None, message }
}
