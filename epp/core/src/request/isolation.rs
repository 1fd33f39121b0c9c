//! Body values that isolate each team's prompts and media in an engine's caches.

use serde_json::Value;
use xxhash_rust::xxh3::{xxh3_64, xxh3_128};

/// Whether a request may use the engine's prompt cache. llama.cpp takes no cache salt, so a request must bypass its
/// cache while that is `Shared` with other teams.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum PromptCache {
    /// The engine takes a salt, or holds the prompts of no other team.
    #[default]
    Usable,
    Shared,
}

/// Formats a salt as it is sent to engines.
pub fn salt_text(salt: u64) -> String {
    format!("{salt:016x}")
}

/// Returns the salted JSON value that replaces a media part's `uuid`. vLLM uses the `uuid` as the key of its media
/// cache, and does not mix `cache_salt` into it.
pub(super) fn salted_media_id(value: &[u8], salt: u64) -> String {
    format!(r#""{}-{:032x}""#, salt_text(salt), xxh3_128(value))
}

/// Returns the JSON value that replaces `system`: the same prompt, after a first line that is derived from the salt.
///
/// llama.cpp ignores `cache_prompt` on the Messages API. It matches prompts from their start, so this line prevents a
/// match with another team's prompt.
pub(super) fn salted_system(value: Option<&str>, salt: Option<u64>) -> String {
    let tag = xxh3_64(&salt.unwrap_or(0).to_le_bytes()) as u32;
    let line = format!(r"[cache {tag:08x}]\n");
    let value = value.unwrap_or_default();
    if let Some(text) = value.strip_prefix('"') {
        return format!(r#""{line}{text}"#);
    }
    match value.strip_prefix('[').filter(|blocks| !blocks.trim_start().starts_with(']')) {
        Some(blocks) => format!(r#"[{{"type":"text","text":"{line}"}},{blocks}"#),
        None => format!(r#""{line}""#),
    }
}

/// Removes text values from `chat_template_kwargs`, which could otherwise put text before the salted line of `system`.
/// Booleans and numbers stay.
pub(super) fn kwargs_without_text(value: &str) -> String {
    let mut kwargs: serde_json::Map<String, Value> = serde_json::from_str(value).unwrap_or_default();
    kwargs.retain(|_, value| value.is_boolean() || value.is_number());
    Value::from(kwargs).to_string()
}
