//! Assembles a chat or completions stream into a non-streaming response.

use std::collections::BTreeMap;

use serde_json::{Map, Value, json};

use super::Usage;

/// The members whose strings arrive in pieces. Any other member repeats or replaces its earlier value.
const PIECEWISE: [&str; 6] = ["text", "content", "reasoning_content", "reasoning", "refusal", "arguments"];

#[derive(Debug, Default)]
pub(crate) struct Assembler {
    envelope: Map<String, Value>,
    choices: BTreeMap<u64, Value>,
    /// The total size of the choices in all events so far, which is an upper bound on what is stored.
    pub(super) bytes: usize,
}

impl Assembler {
    pub(crate) fn add(&mut self, data: &str) {
        let Ok(Value::Object(mut event)) = serde_json::from_str(data) else { return };
        let Some(Value::Array(choices)) = event.shift_remove("choices") else { return };
        for mut choice in choices {
            let Some(members) = choice.as_object_mut() else { continue };
            if let Some(delta) = members.shift_remove("delta") {
                members.insert("message".into(), delta);
            }
            self.bytes += choice.to_string().len();
            let index = choice["index"].as_u64().unwrap_or(0);
            merge(self.choices.entry(index).or_default(), choice, "");
        }
        event.retain(|key, _| {
            matches!(key.as_str(), "id" | "object" | "created" | "model" | "system_fingerprint" | "timings")
        });
        self.envelope.extend(event);
    }

    pub(crate) fn response_body(&self, usage: Usage) -> Vec<u8> {
        let mut assembled = self.envelope.clone();
        if assembled.get("object").is_some_and(|object| object == "chat.completion.chunk") {
            assembled.insert("object".into(), "chat.completion".into());
        }
        assembled.insert("choices".into(), self.choices.values().cloned().map(finished).collect());
        let counts = json!({
            "prompt_tokens": usage.prompt,
            "completion_tokens": usage.completion,
            "total_tokens": usage.prompt + usage.completion,
            "prompt_tokens_details": {"cached_tokens": usage.cached.unwrap_or(0)},
        });
        assembled.insert("usage".into(), counts);
        Value::Object(assembled).to_string().into_bytes()
    }
}

/// Merges `piece` into `whole`. `name` is the key of the member that holds them.
fn merge(whole: &mut Value, piece: Value, name: &str) {
    match (whole, piece) {
        (_, Value::Null) => {}
        (Value::String(text), Value::String(more)) if PIECEWISE.contains(&name) => *text += &more,
        (Value::Object(members), Value::Object(more)) => {
            for (name, value) in more {
                merge(members.entry(&name).or_insert(Value::Null), value, &name);
            }
        }
        (Value::Array(calls), Value::Array(more)) if name == "tool_calls" => {
            for piece in more {
                match calls.iter_mut().find(|call| call["index"] == piece["index"]) {
                    Some(call) => merge(call, piece, ""),
                    None => calls.push(piece),
                }
            }
        }
        (Value::Array(items), Value::Array(more)) => items.extend(more),
        (whole, piece) => *whole = piece,
    }
}

/// Gives a merged choice its non-streaming shape: the message has a role, its tool calls have no `index`, and without
/// tool calls it has `content`.
fn finished(mut choice: Value) -> Value {
    let Some(message) = choice.get_mut("message").and_then(Value::as_object_mut) else { return choice };
    message.entry("role").or_insert("assistant".into());
    match message.get_mut("tool_calls").and_then(Value::as_array_mut) {
        Some(calls) => {
            for call in calls.iter_mut().filter_map(Value::as_object_mut) {
                call.shift_remove("index");
            }
        }
        None => merge(message.entry("content").or_insert(Value::Null), "".into(), "content"),
    }
    choice
}
