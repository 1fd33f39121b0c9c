//! Converts each engine's own error format to the format of the API that the client called.

use serde_json::Value;

use super::overflow::{BATCH_OVERFLOW, is_overflow};
use crate::{ErrorReply, error::CONTEXT_OVERFLOW};

/// At most this many bytes of an engine's error body are kept.
pub(super) const MAX_BODY_BYTES: usize = 64 << 10;
const MAX_MESSAGE_BYTES: usize = 4096;
pub(crate) const LACKS_MODEL: &str = "engine_lacks_model";
const REFUSED_KEY: &str = "engine_refused_key";

/// Returns the HTTP status for an error that arrived in the body of a 200 response.
pub(super) fn embedded_error_status(data: &[u8]) -> u16 {
    let json: Value = serde_json::from_slice(data).unwrap_or_default();
    let fields = fields_of(&json);
    let number = |value: &Value| value.as_u64().or_else(|| value.as_str()?.parse().ok());
    let stated = ["code", "status", "status_code"].into_iter().filter_map(|name| number(&fields[name]));
    let named = ["code", "type"].into_iter().filter_map(|name| status_named(fields[name].as_str()?));
    match stated.chain(named).find(|status| (400..600).contains(status)) {
        // These statuses concern the gateway's upstream account, but the client would take them to be about its own
        // key.
        Some(401..=403 | 407) | None => 502,
        Some(status) => status as u16,
    }
}

fn status_named(name: &str) -> Option<u64> {
    match name {
        "invalid_request_error" | "BadRequestError" | "invalid_prompt" | CONTEXT_OVERFLOW => Some(400),
        "rate_limit_error" | "rate_limit_exceeded" => Some(429),
        "overloaded_error" => Some(503),
        _ => None,
    }
}

/// Converts an engine's error to the reply for the client, and to a code from a fixed set for logs and metrics.
pub(super) fn normalise(status: u16, body: &[u8]) -> (ErrorReply, &'static str) {
    // The engine's message may quote the gateway's key, and the client would take the status to be about its own key.
    if matches!(status, 401 | 403 | 407) {
        let message =
            format!("The engine answered {status} to the gateway's own credential. Your key is not at fault.");
        return (ErrorReply::new(502, REFUSED_KEY, message), REFUSED_KEY);
    }
    let text = String::from_utf8_lossy(body);
    let text = text.trim_start_matches('\u{feff}');
    let json: Value = serde_json::from_str(text).unwrap_or_default();
    let fields = fields_of(&json);
    let stated = [&fields["message"], &json["error"], &json["detail"]].into_iter().find_map(Value::as_str);
    let message = stated.unwrap_or(text).trim();
    let message = match &message[..message.floor_char_boundary(MAX_MESSAGE_BYTES)] {
        "" => format!("The engine answered {status}."),
        message => message.to_owned(),
    };
    // The client named a model that the gateway has, so the fault is the replica's.
    if status == 404 && message.starts_with("The model ") && message.contains("does not exist") {
        let message = format!("The engine lacks the model that it was sent. It says: {message}");
        return (ErrorReply::new(502, LACKS_MODEL, message), LACKS_MODEL);
    }
    let is_too_long = fields["code"] == CONTEXT_OVERFLOW || is_overflow(&message);
    let (status, class) = match status {
        400 if is_too_long => (status, CONTEXT_OVERFLOW),
        500 if message.contains(BATCH_OVERFLOW) => (400, CONTEXT_OVERFLOW),
        429 | 503 => (status, "engine_busy"),
        400..500 | 501 => (status, "engine_rejected"),
        500..600 => (status, "engine_error"),
        _ => (502, "engine_error"),
    };
    let code = fields["code"].as_str().filter(|_| class != CONTEXT_OVERFLOW).unwrap_or(class);
    let mut reply = ErrorReply::new(status, code, message);
    reply.param = fields["param"].as_str().map(Into::into);
    (reply, class)
}

/// Finds the object with the error's fields. Most engines nest it under `error`, SGLang puts it at the top level, and
/// Google wraps it in a list.
fn fields_of(json: &Value) -> &Value {
    [&json["error"], &json["response"]["error"], &json[0]["error"]]
        .into_iter()
        .find(|fields| fields.is_object())
        .unwrap_or(json)
}
