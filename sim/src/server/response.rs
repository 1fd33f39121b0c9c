//! Response bodies and stream events in vLLM's formats.

use std::fmt::Write;

use serde_json::{Value, json};

use super::request::{Api, InferenceRequest};
use crate::{engine::Token, text::token_of};

const FINGERPRINT: &str = "llmgw-sim";
const EMBEDDING_SIZE: u32 = 32;

/// Builds one request's response, either whole or as stream events.
pub(super) struct ResponseBuilder {
    pub(super) request: InferenceRequest,
    /// The words that each sequence will generate.
    words: Vec<Vec<&'static str>>,
    id: String,
    created: u64,
    model: String,
    cached_tokens: u32,
    pub(super) generated: usize,
    next_event: u64,
}

impl ResponseBuilder {
    pub(super) fn new(
        request: InferenceRequest,
        words: Vec<Vec<&'static str>>,
        number: u64,
        created: u64,
        model: &str,
    ) -> Self {
        let prefix = match request.api {
            Api::Chat | Api::Messages => "chatcmpl-",
            Api::Completions => "cmpl-",
            Api::Responses => "resp_",
            Api::Embeddings => "embd-",
            Api::Rerank => "rerank-",
        };
        let id = format!("{prefix}{number:016x}");
        Self { request, words, id, created, model: model.to_owned(), cached_tokens: 0, generated: 0, next_event: 0 }
    }

    pub(super) fn count(&mut self, sequence: usize, token: Token) {
        self.generated += 1;
        if token.index == 0 && sequence.is_multiple_of(self.request.choices) {
            self.cached_tokens += token.cached_tokens;
        }
    }

    pub(super) fn whole(&self) -> Value {
        let sequences = 0..self.words.len();
        let reason = self.finish_reason();
        let mut body = match self.request.api {
            Api::Chat => self.completion("chat.completion", sequences.map(|index| json!({
                "index": index, "message": {"role": "assistant", "content": self.text(index), "refusal": null},
                "logprobs": null, "finish_reason": reason, "stop_reason": null,
            }))),
            Api::Completions => self.completion("text_completion", sequences.map(|index| json!({
                "index": index, "text": self.text(index), "logprobs": null, "finish_reason": reason, "stop_reason": null,
            }))),
            Api::Messages => self.message(json!([{"type": "text", "text": self.text(0)}]), Some(reason)),
            Api::Responses => return self.response(true),
            Api::Embeddings => {
                let data = sequences.map(|index| json!({"index": index, "object": "embedding", "embedding": self.embedding(index)}));
                json!({"id": self.id, "object": "list", "created": self.created, "model": self.model, "data": Value::from_iter(data)})
            }
            Api::Rerank => {
                let mut scored: Vec<(usize, f32)> = sequences.map(|index| (index, self.embedding(index)[0].abs())).collect();
                scored.sort_by(|a, b| b.1.total_cmp(&a.1));
                let results = scored.into_iter().map(|(index, score)| json!({"index": index, "relevance_score": score}));
                json!({"id": self.id, "model": self.model, "results": Value::from_iter(results)})
            }
        };
        body["usage"] = self.usage();
        body
    }

    /// The events that are sent before prefill.
    pub(super) fn opening_events(&mut self) -> String {
        match self.request.api {
            Api::Responses => ["response.created", "response.in_progress"]
                .map(|kind| self.named_event(kind, json!({"response": self.response(false)})))
                .concat(),
            _ => String::new(),
        }
    }

    pub(super) fn token_events(&mut self, sequence: usize, token: Token) -> String {
        let word = self.words[sequence][token.index as usize];
        let mut events = if token.index == 0 { self.first_token_preamble(sequence) } else { String::new() };
        let reason = if token.is_last { format!("\"{}\"", self.finish_reason()) } else { "null".to_owned() };
        let running = Some((sequence, token.index + 1));
        events += &match self.request.api {
            Api::Chat => self.chunk(&format!(r#"{{"index":{sequence},"delta":{{"content":" {word}"}},"logprobs":null,"finish_reason":{reason},"token_ids":null}}"#), running),
            Api::Messages => self.named_event("content_block_delta", json!({"delta": {"type": "text_delta", "text": format!(" {word}")}, "index": 0})),
            Api::Responses => self.part_event("response.output_text.delta", "delta", format!(" {word}").into()),
            _ => self.chunk(&format!(r#"{{"index":{sequence},"text":" {word}","logprobs":null,"finish_reason":{reason},"stop_reason":null}}"#), running),
        };
        events
    }

    pub(super) fn closing_events(&mut self) -> String {
        match self.request.api {
            Api::Messages => [
                self.named_event("content_block_stop", json!({"index": 0})),
                self.named_event("message_delta", json!({"delta": {"stop_reason": self.finish_reason(), "stop_sequence": null}, "usage": self.usage()})),
                self.named_event("message_stop", json!({})),
            ]
            .concat(),
            Api::Responses => [
                self.part_event("response.output_text.done", "text", self.text(0).into()),
                self.part_event("response.content_part.done", "part", output_text(&self.text(0))),
                self.named_event("response.output_item.done", json!({"item": self.output_item(true), "output_index": 0})),
                self.named_event("response.completed", json!({"response": self.response(true)})),
            ]
            .concat(),
            _ if self.request.include_usage => self.chunk("", None) + "data: [DONE]\n\n",
            _ => "data: [DONE]\n\n".to_owned(),
        }
    }

    fn first_token_preamble(&mut self, sequence: usize) -> String {
        match self.request.api {
            Api::Chat => self.chunk(&format!(r#"{{"index":{sequence},"delta":{{"role":"assistant","content":""}},"logprobs":null,"finish_reason":null}}"#), Some((sequence, 0))),
            Api::Messages => {
                let mut message = self.message(json!([]), None);
                message["usage"] = json!({"input_tokens": self.prompt_tokens(), "output_tokens": 0});
                self.named_event("message_start", json!({"message": message}))
                    + &self.named_event("content_block_start", json!({"content_block": {"type": "text", "text": ""}, "index": 0}))
            }
            Api::Responses => {
                self.named_event("response.output_item.added", json!({"item": self.output_item(false), "output_index": 0}))
                    + &self.part_event("response.content_part.added", "part", output_text(""))
            }
            _ => String::new(),
        }
    }

    /// Written by hand, because a load test wants hundreds of thousands of these a second.
    ///
    /// `running` is the choice's sequence and its tokens so far. Without it, this is the last chunk.
    fn chunk(&self, choice: &str, running: Option<(usize, u32)>) -> String {
        let object = if self.request.api == Api::Chat { "chat.completion.chunk" } else { "text_completion" };
        let id = &self.id;
        let created = self.created;
        let model = Value::from(self.model.as_str());
        let mut event = format!(
            r#"data: {{"id":"{id}","object":"{object}","created":{created},"model":{model},"choices":[{choice}]"#
        );
        let _ = match running {
            None => write!(event, r#","usage":{}"#, self.usage()),
            Some((sequence, output)) if self.request.continuous_usage => {
                let prompt = self.request.prompts[sequence / self.request.choices].len();
                let total = prompt + output as usize;
                write!(
                    event,
                    r#","usage":{{"prompt_tokens":{prompt},"total_tokens":{total},"completion_tokens":{output}}}"#
                )
            }
            Some(_) => Ok(()),
        };
        event + "}\n\n"
    }

    fn named_event(&mut self, kind: &str, mut data: Value) -> String {
        if self.request.api == Api::Responses {
            data["sequence_number"] = self.next_event.into();
            self.next_event += 1;
        }
        data["type"] = kind.into();
        format!("event: {kind}\ndata: {data}\n\n")
    }

    fn part_event(&mut self, kind: &str, field: &str, value: Value) -> String {
        self.named_event(
            kind,
            json!({"content_index": 0, field: value, "item_id": self.item_id(), "logprobs": [], "output_index": 0}),
        )
    }

    fn completion(&self, object: &str, choices: impl Iterator<Item = Value>) -> Value {
        json!({
            "id": self.id, "object": object, "created": self.created, "model": self.model,
            "choices": Value::from_iter(choices), "service_tier": null, "system_fingerprint": FINGERPRINT,
        })
    }

    fn message(&self, content: Value, stop_reason: Option<&str>) -> Value {
        json!({"id": self.id, "type": "message", "role": "assistant", "content": content, "model": self.model, "stop_reason": stop_reason})
    }

    fn response(&self, is_done: bool) -> Value {
        let is_cut = is_done && self.request.is_capped;
        json!({
            "id": self.id, "created_at": self.created, "model": self.model, "object": "response",
            "incomplete_details": is_cut.then(|| json!({"reason": "max_output_tokens"})),
            "output": Value::from_iter(is_done.then(|| self.output_item(true))),
            "parallel_tool_calls": true, "tool_choice": "none", "tools": [],
            "status": if is_cut { "incomplete" } else if is_done { "completed" } else { "in_progress" },
            "usage": is_done.then(|| self.usage()),
        })
    }

    fn output_item(&self, is_done: bool) -> Value {
        json!({
            "id": self.item_id(), "content": Value::from_iter(is_done.then(|| output_text(&self.text(0)))), "role": "assistant",
            "status": if is_done { "completed" } else { "in_progress" }, "type": "message",
        })
    }

    fn item_id(&self) -> String {
        self.id.replace("resp_", "msg_")
    }

    fn usage(&self) -> Value {
        let prompt = self.prompt_tokens();
        let cached = self.cached_tokens as usize;
        let output = self.generated;
        match self.request.api {
            Api::Chat | Api::Completions => json!({
                "prompt_tokens": prompt, "total_tokens": prompt + output, "completion_tokens": output,
                "prompt_tokens_details": {"cached_tokens": cached},
            }),
            Api::Responses => json!({
                "input_tokens": prompt, "input_tokens_details": {"cached_tokens": cached},
                "output_tokens": output, "output_tokens_details": {"reasoning_tokens": 0}, "total_tokens": prompt + output,
            }),
            Api::Messages => json!({
                "input_tokens": prompt - cached, "output_tokens": output,
                "cache_creation_input_tokens": 0, "cache_read_input_tokens": cached,
            }),
            Api::Embeddings => json!({"prompt_tokens": prompt, "total_tokens": prompt, "completion_tokens": 0}),
            Api::Rerank => json!({"prompt_tokens": prompt, "total_tokens": prompt}),
        }
    }

    fn prompt_tokens(&self) -> usize {
        self.request.prompts.iter().map(Vec::len).sum()
    }

    fn text(&self, sequence: usize) -> String {
        self.words[sequence].iter().flat_map(|word| [" ", word]).collect()
    }

    fn finish_reason(&self) -> &'static str {
        match (self.request.api, self.request.is_capped) {
            (Api::Messages, true) => "max_tokens",
            (Api::Messages, false) => "end_turn",
            (_, true) => "length",
            (_, false) => "stop",
        }
    }

    fn embedding(&self, sequence: usize) -> Vec<f32> {
        let seed =
            self.request.prompts[sequence].iter().fold(0u32, |sum, token| sum.wrapping_mul(31).wrapping_add(*token));
        (0..EMBEDDING_SIZE).map(|axis| token_of(&(seed ^ axis).to_le_bytes()) as f32 / (1 << 23) as f32 - 1.0).collect()
    }
}

fn output_text(text: &str) -> Value {
    json!({"annotations": [], "text": text, "type": "output_text", "logprobs": []})
}
