//! The client's cap on the length of each sequence, from `max_tokens` and similar fields.

use serde_json::{Value, json};

use super::body::count_of;
use crate::Api;

/// The smallest thinking budget that Anthropic accepts.
const MIN_THINKING_TOKENS: u64 = 1024;

#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct OutputCap {
    largest: u64,
    /// Whether the client has set a cap in a field of the request's own API, which every engine obeys.
    is_set_in_api_field: bool,
    /// Whether a cap field has a value that is not a valid cap, such as -1, which some engines treat as no limit.
    is_lifted: bool,
}

impl OutputCap {
    /// Returns the cap, if every engine is certain to obey it.
    pub(crate) fn guaranteed(self) -> Option<u64> {
        (self.is_set_in_api_field && !self.is_lifted).then_some(self.largest)
    }

    /// Whether the request has no cap, so that the engine's default applies.
    pub(crate) fn is_absent(self) -> bool {
        !self.is_set_in_api_field && !self.is_lifted
    }

    pub(super) fn read(&mut self, name: &str, api: Api, value: &str) {
        let Some(count) = cap_of(value, api) else {
            self.is_lifted |= value != "null";
            return;
        };
        self.largest = self.largest.max(count);
        self.is_set_in_api_field |= is_own_field(name, api);
    }
}

/// Parses a cap. On the chat and Responses APIs, 0 is not a cap, because engines reject it or treat it as no limit.
pub(super) fn cap_of(value: &str, api: Api) -> Option<u64> {
    count_of(value).filter(|count| *count > 0 || !matches!(api, Api::Chat | Api::Responses))
}

pub(super) fn is_own_field(name: &str, api: Api) -> bool {
    name == own_field(api) || (api == Api::Chat && name == "max_completion_tokens")
}

/// The name of the output cap field that every engine obeys on this API.
pub(super) fn own_field(api: Api) -> &'static str {
    if api == Api::Responses { "max_output_tokens" } else { "max_tokens" }
}

/// Returns a new `thinking` value for a Messages request, if its budget must be lowered to stay below `cap`.
pub(super) fn lower_thinking(value: &str, cap: u64) -> Option<String> {
    let mut thinking: Value = serde_json::from_str(value).ok()?;
    thinking.get("budget_tokens")?.as_u64().filter(|budget| *budget >= cap)?;
    if cap <= MIN_THINKING_TOKENS {
        return Some(json!({"type": "disabled"}).to_string());
    }
    thinking["budget_tokens"] = (cap - 1).into();
    Some(thinking.to_string())
}
