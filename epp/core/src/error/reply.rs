//! Formats the gateway's and the engines' errors for a client, as a response or as the last event of a stream.

use serde_json::{Value, json};

use crate::{Api, Dialect};

pub(crate) const CONTEXT_OVERFLOW: &str = "context_length_exceeded";
const BUDGET_SPENT: &str = "budget_exceeded";
/// The upper bound on `Retry-After`. Claude Code gives up if it is told to wait longer.
const MAX_RETRY_AFTER_SECONDS: u64 = 60;

/// An error response that can be rendered in any API's dialect.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ErrorReply {
    pub status: u16,
    pub(crate) code: String,
    pub(crate) message: String,
    pub(crate) param: Option<String>,
    pub(super) allowed_method: Option<&'static str>,
    retry_after: Option<u64>,
}

/// The position of an error event in its stream.
#[derive(Debug, Clone, Copy, Default)]
pub struct StreamPosition<'a> {
    pub response_id: Option<&'a str>,
    /// The number of events that the stream has sent before the error event.
    pub sequence_number: u64,
}

impl ErrorReply {
    pub(crate) fn new(status: u16, code: &str, message: String) -> Self {
        let retry_after = matches!(status, 429 | 503).then_some(1);
        Self { status, code: code.into(), message, param: None, allowed_method: None, retry_after }
    }

    pub(crate) fn advise_retry_after(&mut self, seconds: Option<u64>) {
        self.retry_after = seconds.map(|seconds| seconds.min(MAX_RETRY_AFTER_SECONDS)).or(self.retry_after);
    }

    /// Returns the HTTP status to send on `api`. A spent budget becomes a 400 on the Responses API, because Codex,
    /// which uses that API, retries every other status and hides the message of a 429.
    pub fn status_on(&self, api: Option<Api>) -> u16 {
        if self.code == BUDGET_SPENT && api == Some(Api::Responses) { 400 } else { self.status }
    }

    pub fn headers(&self) -> impl Iterator<Item = (&'static str, String)> + use<> {
        let headers = [
            Some(("content-type", "application/json".into())),
            self.retry_after.map(|seconds| ("retry-after", seconds.to_string())),
            self.allowed_method.map(|method| ("allow", method.into())),
            (self.status == 401).then(|| ("www-authenticate", "Bearer".into())),
            (self.code == BUDGET_SPENT).then(|| ("x-should-retry", "false".into())),
        ];
        headers.into_iter().flatten()
    }

    pub fn body(&self, dialect: Dialect) -> Vec<u8> {
        self.json(dialect).to_string().into_bytes()
    }

    /// Formats the error as the last event of a stream whose HTTP status has already been sent. The event is shaped so
    /// that clients retry, compact their context or stop, as they would on the error's own status.
    pub fn event(&self, api: Api, position: StreamPosition<'_>) -> Vec<u8> {
        let mut json = self.json(api.dialect());
        let events = match api {
            Api::Responses => self.failed_response(json["error"].take(), position),
            Api::Messages => {
                // With any other error type, Claude Code repeats the request without streaming.
                if self.status >= 500 && position.sequence_number == 0 {
                    json["error"]["type"] = "overloaded_error".into();
                }
                format!("event: error\ndata: {json}\n\n")
            }
            _ => {
                // OpenCode reads only the message of an error event, and recognises a context overflow only in this
                // form.
                if self.code == CONTEXT_OVERFLOW {
                    let inner = json!({"type": "error", "error": {"code": self.code, "message": self.message}});
                    json["error"]["message"] = inner.to_string().into();
                }
                format!("data: {json}\n\n")
            }
        };
        events.into_bytes()
    }

    /// Formats the two events that end a failed Responses stream. Both are needed: OpenAI's SDKs raise only on an event
    /// with a nested `error`, and Codex reads only `response.failed`.
    fn failed_response(&self, error: Value, position: StreamPosition<'_>) -> String {
        let StreamPosition { response_id, sequence_number } = position;
        let (code, message) = match self.status {
            _ if self.code == CONTEXT_OVERFLOW => (CONTEXT_OVERFLOW, self.message.clone()),
            429 => {
                ("rate_limit_exceeded", format!("{} Try again in {}s.", self.message, self.retry_after.unwrap_or(1)))
            }
            // Codex retries on any code that it does not know.
            ..500 => ("invalid_prompt", self.message.clone()),
            _ => (self.code.as_str(), self.message.clone()),
        };
        let first = json!({
            "type": "error", "sequence_number": sequence_number,
            "code": self.code, "message": self.message, "param": self.param, "error": error,
        });
        let last = json!({
            "type": "response.failed", "sequence_number": sequence_number + 1,
            "response": {
                "id": response_id.unwrap_or("resp_failed"), "object": "response", "status": "failed", "output": [],
                "error": {"code": code, "message": message},
            },
        });
        format!("event: error\ndata: {first}\n\nevent: response.failed\ndata: {last}\n\n")
    }

    fn json(&self, dialect: Dialect) -> Value {
        let kind = match (dialect, self.status) {
            (Dialect::OpenAi, 402) => "insufficient_quota",
            (Dialect::Anthropic, 402) => "billing_error",
            (_, 429) => "rate_limit_error",
            (_, 401) => "authentication_error",
            (_, 403) => "permission_error",
            (Dialect::Anthropic, 404) => "not_found_error",
            (Dialect::Anthropic, 413) => "request_too_large",
            (Dialect::Anthropic, 503) => "overloaded_error",
            (Dialect::Anthropic, 504) => "timeout_error",
            (Dialect::Anthropic, 500..) => "api_error",
            (Dialect::OpenAi, 500..) => "server_error",
            _ => "invalid_request_error",
        };
        match dialect {
            Dialect::OpenAi => {
                json!({"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}})
            }
            Dialect::Anthropic => {
                // Claude Code recognises a context overflow by the start of the error message.
                let needs_prefix = self.code == CONTEXT_OVERFLOW && !self.message.starts_with("prompt is too long");
                let lead = if needs_prefix { "prompt is too long: " } else { "" };
                let message = format!("{lead}{}", self.message);
                json!({"type": "error", "error": {"type": kind, "message": message, "code": self.code}})
            }
        }
    }
}
