//! Parses, validates and tokenizes an inference request.

use http::StatusCode;
use serde_json::Value;

use super::{Options, adapters::Adapters, kv_events::CacheSpace};
use crate::text::{token_of, tokenize};

const MAX_SEQUENCES: usize = 4096;
const HANDSHAKE_FIELDS: [&str; 4] = ["kv_transfer_params", "bootstrap_host", "bootstrap_port", "bootstrap_room"];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Api {
    Chat,
    Completions,
    Responses,
    Messages,
    Embeddings,
    Rerank,
}

#[derive(Debug)]
pub(super) struct Rejection {
    pub(super) status: StatusCode,
    pub(super) param: Option<&'static str>,
    pub(super) message: String,
}

impl Rejection {
    pub(super) fn bad(param: &'static str, message: impl Into<String>) -> Self {
        Self { status: StatusCode::BAD_REQUEST, param: Some(param), message: message.into() }
    }
}

/// A validated inference request.
#[derive(Debug)]
pub(super) struct InferenceRequest {
    pub(super) api: Api,
    pub(super) prompts: Vec<Vec<u32>>,
    pub(super) choices: usize,
    pub(super) output_tokens: u32,
    /// Whether the client's token limit ends the output, rather than the model.
    pub(super) is_capped: bool,
    pub(super) stream: bool,
    pub(super) include_usage: bool,
    pub(super) continuous_usage: bool,
    /// Makes each LoRA adapter generate different text. It is 0 for the base model.
    pub(super) output_seed: u32,
    pub(super) priority: i64,
    pub(super) space: CacheSpace,
    /// The fields with which two engines find each other.
    pub(super) handshake: Value,
}

impl InferenceRequest {
    pub(super) fn parse(api: Api, body: &[u8], options: &Options, adapters: &Adapters) -> Result<Self, Rejection> {
        let body: Value =
            serde_json::from_slice(body).map_err(|error| Rejection::bad("body", format!("Invalid JSON: {error}")))?;
        let adapter = body["model"].as_str().filter(|model| !options.model.iter().any(|served| served == model));
        let weights = adapter.and_then(|name| adapters.path_of(name));
        if let (Some(model), None) = (adapter, &weights) {
            let message = format!("The model `{model}` does not exist.");
            return Err(Rejection { status: StatusCode::NOT_FOUND, param: Some("model"), message });
        }
        let generates = !matches!(api, Api::Embeddings | Api::Rerank);
        let stream = generates && body["stream"] == true;
        if generates && !stream && !body["stream_options"].is_null() {
            return Err(Rejection::bad("stream_options", "Stream options need `stream` to be true."));
        }

        let prompts = prompts_of(api, &body)?;
        let choices = body["n"].as_u64().filter(|_| matches!(api, Api::Chat | Api::Completions)).unwrap_or(1) as usize;
        if !(1..=MAX_SEQUENCES).contains(&choices.saturating_mul(prompts.len())) {
            return Err(Rejection::bad("n", format!("A request has from 1 to {MAX_SEQUENCES} sequences.")));
        }
        let cap =
            ["max_completion_tokens", "max_tokens", "max_output_tokens"].iter().find_map(|name| body[name].as_u64());
        let longest = prompts.iter().map(Vec::len).max().unwrap_or(0) as u64;
        let context = u64::from(options.context_length());
        if cap == Some(0) {
            return Err(Rejection::bad("max_tokens", "max_tokens must be at least 1."));
        }
        if longest.saturating_add(cap.unwrap_or(1)) > context {
            let message =
                format!("This model's maximum context length is {context} tokens, and the request needs more.");
            return Err(Rejection::bad("input_tokens", message));
        }
        let continued_message = body["messages"]
            .as_array()
            .and_then(|turns| turns.last())
            .filter(|_| body["continue_final_message"] == true);
        let already_generated = continued_message.map_or(0, |turn| tokens_of(turn).len() as u64);
        let remaining = u64::from(options.output_tokens).saturating_sub(already_generated);
        let uncapped_tokens = remaining.clamp(1, context - longest);
        let include_usage = body["stream_options"]["include_usage"] == true;
        Ok(Self {
            api,
            prompts,
            choices,
            output_tokens: if generates { cap.unwrap_or(uncapped_tokens) as u32 } else { 1 },
            is_capped: cap.is_some(),
            stream,
            include_usage,
            continuous_usage: include_usage && body["stream_options"]["continuous_usage_stats"] == true,
            output_seed: weights.map_or(0, |path| token_of(path.as_bytes())),
            handshake: HANDSHAKE_FIELDS.iter().filter_map(|name| Some((*name, body.get(name)?.clone()))).collect(),
            priority: body["priority"].as_i64().unwrap_or(0),
            space: CacheSpace { adapter: adapter.map(Into::into), salt: body["cache_salt"].as_str().map(Into::into) },
        })
    }
}

pub(super) fn prompts_of(api: Api, body: &Value) -> Result<Vec<Vec<u32>>, Rejection> {
    let required = |name: &'static str| match &body[name] {
        value @ (Value::String(_) | Value::Array(_)) => Ok(value),
        _ => Err(Rejection::bad(name, format!("`{name}` is required."))),
    };
    Ok(match api {
        Api::Chat | Api::Messages => vec![conversation(body, required("messages")?)],
        Api::Responses => vec![conversation(body, required("input")?)],
        Api::Completions => batch(required("prompt")?),
        Api::Embeddings => batch(required("input")?),
        Api::Rerank => {
            let query = tokens_of(required("query")?);
            batch(required("documents")?).into_iter().map(|document| [query.as_slice(), &document].concat()).collect()
        }
    })
}

fn batch(value: &Value) -> Vec<Vec<u32>> {
    match value {
        Value::Array(items) if !items.iter().any(Value::is_number) => items.iter().map(tokens_of).collect(),
        single => vec![tokens_of(single)],
    }
}

/// The chat template: tools and instructions first, then each turn between a role token and an end token.
fn conversation(body: &Value, turns: &Value) -> Vec<u32> {
    let mut tokens = Vec::new();
    for name in ["tools", "system", "instructions"] {
        collect(&body[name], &mut tokens);
    }
    for turn in turns.as_array().map_or(std::slice::from_ref(turns), Vec::as_slice) {
        tokens.push(token_of(turn["role"].as_str().unwrap_or("user").as_bytes()));
        collect(turn, &mut tokens);
        tokens.push(token_of(b"<end>"));
    }
    if body["continue_final_message"] == true {
        tokens.pop();
    } else {
        tokens.push(token_of(b"assistant"));
    }
    tokens
}

fn tokens_of(value: &Value) -> Vec<u32> {
    let mut tokens = Vec::new();
    collect(value, &mut tokens);
    tokens
}

fn collect(value: &Value, tokens: &mut Vec<u32>) {
    match value {
        Value::String(text) if text.starts_with("data:") => tokens.extend([token_of(text.as_bytes()); 256]),
        Value::String(text) => tokenize(text, tokens),
        Value::Number(id) => tokens.push(id.as_u64().unwrap_or(0) as u32),
        Value::Array(items) => {
            for item in items {
                collect(item, tokens);
            }
        }
        Value::Object(fields) => {
            for (name, field) in fields {
                if !matches!(name.as_str(), "role" | "type" | "cache_control") {
                    collect(field, tokens);
                }
            }
        }
        Value::Null | Value::Bool(_) => {}
    }
}
