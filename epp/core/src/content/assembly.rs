//! Assembles a stream's events into the response that the request would have had without streaming.

use serde_json::{Value, json};

use crate::{
    Api,
    response::{Assembler, Usage, data_of_events},
};

pub(super) fn whole(api: Api, response: &[u8]) -> Value {
    if let Ok(plain) = serde_json::from_slice(response) {
        return plain;
    }
    let data = data_of_events(response.to_vec());
    let events = data.iter().filter_map(|data| serde_json::from_str(data).ok());
    match api {
        Api::Messages => message(events),
        Api::Responses => response_object(events),
        _ => {
            let mut assembler = Assembler::default();
            for event in &data {
                assembler.add(event);
            }
            serde_json::from_slice(&assembler.response_body(Usage::default())).unwrap_or_default()
        }
    }
}

fn message(events: impl Iterator<Item = Value>) -> Value {
    let mut blocks = Vec::new();
    let mut stop_reason = Value::Null;
    for event in events {
        let delta = &event["delta"];
        match (event["type"].as_str(), blocks.last_mut()) {
            (Some("content_block_start"), _) if event["content_block"].is_object() => {
                blocks.push(event["content_block"].clone());
            }
            (Some("content_block_delta"), Some(block)) => {
                for name in ["text", "thinking", "partial_json"] {
                    append(&mut block[name], &delta[name]);
                }
            }
            (Some("message_delta"), _) => stop_reason = delta["stop_reason"].clone(),
            _ => {}
        }
    }
    json!({"content": blocks, "stop_reason": stop_reason})
}

/// Assembles a Responses API stream. Its closing event holds the whole response. If the stream ends early, the result
/// is built from the finished items and the text that came after them.
fn response_object(events: impl Iterator<Item = Value>) -> Value {
    let mut items = Vec::new();
    let mut open_text = Value::Null;
    for event in events {
        match event["type"].as_str() {
            Some("response.completed" | "response.incomplete") => return event["response"].clone(),
            Some("response.output_text.delta") => append(&mut open_text, &event["delta"]),
            Some("response.output_item.done") => {
                items.push(event["item"].clone());
                open_text = Value::Null;
            }
            _ => {}
        }
    }
    items.push(json!({"type": "message", "content": open_text}));
    json!({"output": items})
}

fn append(whole: &mut Value, piece: &Value) {
    match (whole, piece) {
        (Value::String(text), Value::String(more)) => text.push_str(more),
        (whole, Value::String(_)) => *whole = piece.clone(),
        _ => {}
    }
}
