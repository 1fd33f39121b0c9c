//! Each engine has its own error format. Clients get the one of the API that they called.

use serde_json::Value;

use crate::{Dialect, ErrorReply, error::Described};

/// No more of an error's body is kept.
pub(super) const MAX_BODY_BYTES: usize = 64 << 10;
const MAX_MESSAGE_BYTES: usize = 4096;
pub(crate) const LACKS_MODEL: &str = "engine_lacks_model";

/// The status that an error event would have had, had it come before the stream.
pub(super) fn status_of_event(data: &[u8]) -> u16 {
    let json: Value = serde_json::from_slice(data).unwrap_or_default();
    let fields = fields_of(&json);
    match (fields["code"].as_u64(), fields["type"].as_str()) {
        (Some(code @ 400..600), _) => code as u16,
        (_, Some("invalid_request_error" | "BadRequestError")) => 400,
        (_, Some("overloaded_error")) => 503,
        _ => 502,
    }
}

/// The reply, and a code from a fixed set for logs and metrics.
pub(super) fn normalise(status: u16, body: &[u8], dialect: Dialect) -> (ErrorReply, &'static str) {
    let json: Value = serde_json::from_slice(body).unwrap_or_default();
    let fields = fields_of(&json);
    let stated = [&fields["message"], &json["error"], &json["detail"]].into_iter().find_map(Value::as_str);
    let text = String::from_utf8_lossy(body);
    let message = stated.unwrap_or(&text).trim();
    let message = match &message[..message.floor_char_boundary(MAX_MESSAGE_BYTES)] {
        "" => format!("The engine answered {status}.").into(),
        message => std::borrow::Cow::Borrowed(message),
    };
    // The client named a model that the gateway has, so the fault is the replica's.
    if status == 404 && message.starts_with("The model ") && message.contains("does not exist") {
        let message = format!("The engine lacks the model that it was sent. It says: {message}").into();
        return (Described { status: 502, code: LACKS_MODEL, param: None, message }.reply(dialect), LACKS_MODEL);
    }
    let is_too_long = ["context length", "context size"].iter().any(|words| message.contains(words));
    let (status, class) = match status {
        400 if is_too_long => (status, "context_length_exceeded"),
        429 | 503 => (status, "engine_busy"),
        400..500 | 501 => (status, "engine_rejected"),
        500..600 => (status, "engine_error"),
        _ => (502, "engine_error"),
    };
    let code = fields["code"].as_str().unwrap_or(class);
    (Described { status, code, param: fields["param"].as_str(), message }.reply(dialect), class)
}

/// Most engines nest an error under `error`, and SGLang does not.
fn fields_of(json: &Value) -> &Value {
    if json["error"].is_object() { &json["error"] } else { json }
}
