//! Converts a prompt and its response to the message format of OpenTelemetry's generative AI conventions, for export.

mod assembly;
mod messages;
#[cfg(test)]
mod tests;

use serde_json::Value;

use crate::Api;

/// A request's exported content. Each value is a JSON list, in the form of the OpenTelemetry attribute of the same
/// name.
#[derive(Debug, Clone, PartialEq)]
pub struct Content {
    pub system_instructions: Value,
    pub input_messages: Value,
    pub output_messages: Value,
    /// Whether text was cut or dropped to stay within the size limit.
    pub is_truncated: bool,
}

impl Content {
    /// `request` is the client's body, and `response` what the client was sent, which may have been cut short.
    pub fn of(api: Api, request: &[u8], response: &[u8], max_text_bytes: usize) -> Self {
        let request: Value = serde_json::from_slice(request).unwrap_or_default();
        let mut system = messages::system_instructions(api, &request);
        let mut input = messages::input(api, &request);
        let mut output = messages::output(api, &assembly::whole(api, response));

        // A long prompt keeps its latest turns, because they are what is new since the conversation's previous request.
        let mut prompt_budget = TextBudget::new(max_text_bytes);
        prompt_budget.keep_last(&mut input);
        prompt_budget.keep_last(&mut system);
        let mut response_budget = TextBudget::new(max_text_bytes);
        response_budget.keep_last(&mut output);
        Self {
            system_instructions: system.into(),
            input_messages: input.into(),
            output_messages: output.into(),
            is_truncated: prompt_budget.has_cut || response_budget.has_cut,
        }
    }
}

/// Tracks how many more bytes of text may be exported.
struct TextBudget {
    left: usize,
    has_cut: bool,
}

impl TextBudget {
    /// The bytes that each message or part is charged in addition to its text.
    const OVERHEAD: usize = 32;

    fn new(bytes: usize) -> Self {
        Self { left: bytes, has_cut: false }
    }

    /// Keeps the last messages or parts that fit, and drops the earlier ones.
    fn keep_last(&mut self, items: &mut Vec<Value>) {
        let mut first_kept = items.len();
        while first_kept > 0 && self.left > Self::OVERHEAD {
            first_kept -= 1;
            self.left -= Self::OVERHEAD;
            self.shorten(&mut items[first_kept]);
        }
        self.has_cut |= first_kept > 0;
        items.drain(..first_kept);
    }

    fn shorten(&mut self, item: &mut Value) {
        for (name, value) in item.as_object_mut().into_iter().flatten() {
            match value {
                Value::Array(parts) if name == "parts" => self.keep_last(parts),
                _ if matches!(name.as_str(), "content" | "arguments" | "response") => self.take(value),
                _ => {}
            }
        }
    }

    fn take(&mut self, value: &mut Value) {
        let text = value.as_str().map_or_else(|| value.to_string(), Into::into);
        if text.len() > self.left {
            *value = text[..text.floor_char_boundary(self.left)].into();
            self.has_cut = true;
        }
        self.left = self.left.saturating_sub(text.len());
    }
}
