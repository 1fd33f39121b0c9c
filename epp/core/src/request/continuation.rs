//! Builds the request with which another engine resumes an interrupted response.

use serde_json::Value;

use super::{Request, body::count_of};
use crate::{Api, json::Cursor};

/// The fields that make a resume unsafe. With any of them, an engine follows a grammar from its start, repeats the
/// prompt, or chooses among whole responses.
const UNSAFE_FIELDS: &[&str] = &[
    "response_format",
    "structured_outputs",
    "json_schema",
    "grammar",
    "regex",
    "ebnf",
    "tool_choice",
    "function_call",
    "echo",
    "suffix",
    "prompt_logprobs",
    "best_of",
    "use_beam_search",
    "continue_final_message",
];
const CAPS: [&str; 3] = ["max_tokens", "max_completion_tokens", "n_predict"];

#[derive(Debug)]
pub(crate) enum Continuation {
    Body(Vec<u8>),
    /// The response has reached its output cap, so there is nothing to resume.
    CapReached,
}

impl Request {
    /// Builds the request that continues a response after `text`, the output so far, which is still JSON-escaped and
    /// has `tokens` tokens. Returns `None` if it is not safe to resume.
    pub(crate) fn continuation(&self, text: &str, tokens: u64) -> Option<Continuation> {
        // Engines have different default lengths for a completion that has no output cap.
        let is_plain =
            self.api == Api::Chat || (self.api == Api::Completions && self.output_cap.guaranteed().is_some());
        if !is_plain || self.sequences != 1 {
            return None;
        }
        let whole = str::from_utf8(&self.bytes).ok()?;
        let mut members = Vec::new();
        let mut caps = Vec::new();
        for field in &self.fields {
            let head = &whole[field.span.start..field.value_start];
            let value = &whole[field.value_start..field.span.end];
            let name = Cursor::new(head).string().ok()?.decoded();
            let is_unsafe = UNSAFE_FIELDS.contains(&&*name) || name.starts_with("guided_");
            let value = match (&*name, self.api, count_of(value)) {
                _ if is_unsafe && !is_disabled(&name, value) => return None,
                ("add_generation_prompt", ..) if value == "false" => return None,
                ("continue_final_message" | "add_generation_prompt", ..) => continue,
                ("messages", Api::Chat, _) if ends_with_assistant_message(value) => return None,
                ("messages", Api::Chat, _) => {
                    format!(r#"{},{{"role":"assistant","content":"{text}"}}]"#, value.strip_suffix(']')?)
                }
                ("prompt", Api::Completions, _) => format!("{}{text}\"", value.strip_suffix('"')?),
                ("min_tokens", _, Some(count)) => count.saturating_sub(tokens).to_string(),
                (name, _, Some(count)) if CAPS.contains(&name) => {
                    caps.push(count);
                    count.saturating_sub(tokens).max(1).to_string()
                }
                _ => value.into(),
            };
            members.push(format!("{head}{value}"));
        }
        if self.api == Api::Chat {
            members.push(r#""continue_final_message":true,"add_generation_prompt":false"#.to_owned());
        }
        // If the output has already exceeded one of two caps, the engine must be obeying the other one.
        let is_spent = caps.contains(&tokens) || caps.iter().max().is_some_and(|largest| *largest < tokens);
        Some(if is_spent {
            Continuation::CapReached
        } else {
            Continuation::Body(format!("{{{}}}", members.join(",")).into())
        })
    }
}

/// Whether this value leaves the field's feature turned off.
fn is_disabled(name: &str, value: &str) -> bool {
    match (name, value) {
        (_, "null" | "false" | "\"\"") | ("best_of", "1") => true,
        ("tool_choice" | "function_call", _) => matches!(value, "\"auto\"" | "\"none\""),
        ("response_format", _) => serde_json::from_str(value).is_ok_and(|format: Value| format["type"] == "text"),
        _ => false,
    }
}

/// Whether the last message is the assistant's. Engines differ on whether they continue such a message or answer it.
fn ends_with_assistant_message(messages: &str) -> bool {
    let mut is_assistant = false;
    let read = Cursor::new(messages).array(|message| {
        message.object(|cursor, key, _| {
            let value = cursor.raw_value()?;
            if key.raw == "role" {
                is_assistant = value == "\"assistant\"";
            }
            Ok(())
        })
    });
    is_assistant || read.is_err()
}
