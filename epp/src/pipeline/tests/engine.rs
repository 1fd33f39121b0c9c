//! Mock engines whose responses are scripted by the test.

use std::{io, sync::Arc};

use bytes::Bytes;
use futures_util::stream;
use http::{HeaderMap, Response};
use http_body_util::StreamBody;
use hyper::body::Frame;
use llmgw_epp_core::{Api, dispatch::ReplicaSpec};
use serde_json::{Value, json};
use tokio::sync::{mpsc, oneshot};

use crate::engine_call::{EngineCall, EngineCallError, Upstreams};

pub(super) struct Engines(pub(super) mpsc::UnboundedSender<Call>);

/// A request at an engine. Dropping it before the response headers simulates an unreachable engine, and dropping it
/// later ends the response.
pub(super) struct Call {
    pub(super) replica: Arc<str>,
    pub(super) body: Value,
    api: Api,
    head: Option<oneshot::Sender<(u16, &'static str)>>,
    chunks: mpsc::UnboundedSender<io::Result<Frame<Bytes>>>,
}

impl Upstreams for Engines {
    fn call(&self, replica: &ReplicaSpec, api: Api, _: HeaderMap, body: Vec<u8>) -> EngineCall {
        let (head, head_receiver) = oneshot::channel();
        let (chunks, mut sent) = mpsc::unbounded_channel();
        let body = serde_json::from_slice(&body).unwrap();
        let _ = self.0.send(Call { replica: replica.name.clone(), body, api, head: Some(head), chunks });
        EngineCall::new(async move {
            let (status, content_type) = head_receiver.await.map_err(|_| EngineCallError::NoAnswer)?;
            let body = StreamBody::new(stream::poll_fn(move |task| sent.poll_recv(task)));
            Ok(Response::builder().status(status).header("content-type", content_type).body(body).unwrap())
        })
    }
}

impl Call {
    pub(super) fn is_stream(&self) -> bool {
        self.body["stream"] == true
    }

    pub(super) fn is_cancelled(&self) -> bool {
        self.chunks.is_closed()
    }

    pub(super) fn begin(&mut self) {
        self.begin_with(200, if self.is_stream() { "text/event-stream" } else { "application/json" });
        // An SSE comment begins the body at once. After headers alone, the picker can write to the client only through
        // Envoy's takeover filters, which the mock Envoy lacks and the system tests cover.
        if self.is_stream() {
            self.send(":\n\n".into());
        }
        if self.is_stream() && self.api == Api::Responses {
            self.event(json!({"type": "response.created", "response": {"id": "resp_engine"}}));
        }
    }

    pub(super) fn refuse(mut self, status: u16, message: &str) {
        self.begin_with(status, "application/json");
        self.send(json!({"error": {"message": message}}).to_string());
    }

    pub(super) fn count(mut self, tokens: u64) {
        assert!(!self.api.runs_model());
        self.begin_with(200, "application/json");
        self.send(json!({if self.api == Api::Tokenize { "count" } else { "input_tokens" }: tokens}).to_string());
    }

    /// Sends one event for each token. For a response that is not a stream, sends only the start of the JSON body.
    pub(super) fn generate(&self, tokens: u64) {
        if !self.is_stream() {
            return self.send(r#"{"choices":[{"text":"a"}],"#.into());
        }
        for _ in 0..tokens {
            self.event(match self.api {
                Api::Messages => json!({"type": "content_block_delta", "delta": {"text": " a"}}),
                Api::Responses => json!({"type": "response.output_text.delta", "delta": " a"}),
                _ => json!({"choices": [{"index": 0, "delta": {"content": " a"}}]}),
            });
        }
    }

    /// Sends the final counts and the closing event, after [`Self::generate`].
    pub(super) fn close(&self, prompt: u64, cached: u64, output: u64) {
        let usage =
            json!({"input_tokens": prompt, "input_tokens_details": {"cached_tokens": cached}, "output_tokens": output});
        match self.api {
            _ if !self.is_stream() => self.send(format!(r#""usage":{usage}}}"#)),
            Api::Messages => {
                self.event(json!({"type": "message_delta", "usage": usage}));
                self.event(json!({"type": "message_stop"}));
            }
            Api::Responses => {
                self.event(json!({"type": "response.completed", "response": {"id": "resp_engine", "usage": usage}}))
            }
            _ => {
                self.event(json!({"choices": [], "usage": usage}));
                self.send("data: [DONE]\n\n".into());
            }
        }
    }

    pub(super) fn respond(mut self, prompt: u64, cached: u64, output: u64) {
        self.begin();
        self.generate(1);
        self.close(prompt, cached, output);
    }

    pub(super) fn die(self) {
        let _ = self.chunks.send(Err(io::Error::other("scripted death")));
    }

    fn begin_with(&mut self, status: u16, content_type: &'static str) {
        let _ = self.head.take().unwrap().send((status, content_type));
    }

    fn event(&self, data: Value) {
        self.send(format!("data: {data}\n\n"));
    }

    fn send(&self, text: String) {
        let _ = self.chunks.send(Ok(Frame::data(text.into())));
    }
}
