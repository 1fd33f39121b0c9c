//! Converts each API's messages to a role and a list of parts. For images, audio and files, only the type is recorded,
//! not the data.

use serde_json::{Value, json};

use crate::Api;

/// The longest role, type, id or tool name that is exported.
const MAX_NAME_BYTES: usize = 128;

pub(super) fn system_instructions(api: Api, request: &Value) -> Vec<Value> {
    match api {
        Api::Messages => parts_of(&request["system"]),
        Api::Responses => parts_of(&request["instructions"]),
        _ => Vec::new(),
    }
}

pub(super) fn input(api: Api, request: &Value) -> Vec<Value> {
    let prompt = match api {
        Api::Completions => &request["prompt"],
        Api::Responses => &request["input"],
        _ => &request["messages"],
    };
    match prompt {
        Value::Null => Vec::new(),
        Value::Array(items) if api != Api::Completions => items.iter().map(message).collect(),
        text => vec![json!({"role": "user", "parts": parts_of(text)})],
    }
}

pub(super) fn output(api: Api, response: &Value) -> Vec<Value> {
    let finished = |parts: Vec<Value>, reason: &Value| {
        let reason = match reason.as_str() {
            Some("stop" | "end_turn" | "stop_sequence" | "completed") => "stop",
            Some("length" | "max_tokens" | "incomplete") => "length",
            Some("tool_calls" | "tool_use") => "tool_call",
            Some("content_filter" | "refusal") => "content_filter",
            _ => "error",
        };
        (!parts.is_empty()).then(|| json!({"role": "assistant", "parts": parts, "finish_reason": reason}))
    };
    match api {
        Api::Messages => Vec::from_iter(finished(parts_of(&response["content"]), &response["stop_reason"])),
        Api::Responses => Vec::from_iter(finished(
            list(&response["output"]).flat_map(parts_of_message).collect(),
            &response["status"],
        )),
        _ => {
            let choice = |choice: &Value| {
                let parts = [parts_of(&choice["text"]), parts_of_message(&choice["message"])].concat();
                finished(parts, &choice["finish_reason"])
            };
            list(&response["choices"]).filter_map(choice).collect()
        }
    }
}

fn message(item: &Value) -> Value {
    let role = match item["type"].as_str() {
        _ if item["role"].is_string() => name(&item["role"]),
        Some("function_call_output" | "custom_tool_call_output") => "tool",
        _ => "assistant",
    };
    json!({"role": role, "parts": parts_of_message(item)})
}

/// Returns the parts of a chat message, an Anthropic message, or an item of the Responses API.
fn parts_of_message(item: &Value) -> Vec<Value> {
    match item["type"].as_str() {
        Some("function_call") => vec![tool_call(&item["call_id"], &item["name"], &item["arguments"])],
        Some("custom_tool_call") => vec![tool_call(&item["call_id"], &item["name"], &item["input"])],
        Some("function_call_output" | "custom_tool_call_output") => {
            vec![tool_result(&item["call_id"], &item["output"])]
        }
        Some("reasoning") => list(&item["summary"])
            .chain(list(&item["content"]))
            .filter_map(|part| text("reasoning", &part["text"]))
            .collect(),
        _ if item["role"] == "tool" => vec![tool_result(&item["tool_call_id"], &item["content"])],
        _ => {
            let reasoning =
                text("reasoning", &item["reasoning_content"]).or_else(|| text("reasoning", &item["reasoning"]));
            let calls = list(&item["tool_calls"])
                .map(|call| tool_call(&call["id"], &call["function"]["name"], &call["function"]["arguments"]));
            reasoning.into_iter().chain(parts_of(&item["content"])).chain(calls).collect()
        }
    }
}

/// Returns the parts of content that is a string, or a list of strings or typed blocks.
fn parts_of(content: &Value) -> Vec<Value> {
    let part = |block: &Value| match block["type"].as_str() {
        None => text("text", block),
        Some("text" | "input_text" | "output_text") => text("text", &block["text"]),
        Some("thinking") => text("reasoning", &block["thinking"]),
        Some("tool_use") => {
            let streamed = Some(&block["partial_json"]).filter(|json| json.is_string());
            Some(tool_call(&block["id"], &block["name"], streamed.unwrap_or(&block["input"])))
        }
        Some("tool_result") => Some(tool_result(&block["tool_use_id"], &block["content"])),
        Some(_) => Some(json!({"type": "omitted", "kind": name(&block["type"])})),
    };
    match content {
        Value::Array(blocks) => blocks.iter().filter_map(part).collect(),
        block => Vec::from_iter(part(block)),
    }
}

fn text(kind: &str, text: &Value) -> Option<Value> {
    text.as_str().filter(|text| !text.is_empty()).map(|text| json!({"type": kind, "content": text}))
}

/// Builds a `tool_call` part. Most APIs send the arguments as a string of JSON, which is parsed here.
fn tool_call(id: &Value, tool: &Value, arguments: &Value) -> Value {
    let parsed = arguments.as_str().and_then(|json| serde_json::from_str::<Value>(json).ok());
    json!({"type": "tool_call", "id": name(id), "name": name(tool), "arguments": parsed.as_ref().unwrap_or(arguments)})
}

fn tool_result(id: &Value, content: &Value) -> Value {
    let texts =
        Vec::from_iter(content.as_str().into_iter().chain(list(content).filter_map(|part| part["text"].as_str())));
    json!({"type": "tool_call_response", "id": name(id), "response": texts.join("\n")})
}

fn name(value: &Value) -> &str {
    let name = value.as_str().unwrap_or_default();
    &name[..name.floor_char_boundary(MAX_NAME_BYTES)]
}

fn list(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}
