//! Sends keep-alives on a silent stream, because load balancers close idle connections after 30 to 60 s.

use std::time::Duration;

use serde_json::{Value, json};

use super::sse::{self, Piece, Splitter};
use crate::{Api, ErrorReply, StreamPosition, Time};

const INTERVAL: Duration = Duration::from_secs(15);

/// Watches everything that a stream sends to the client, and produces keep-alives when it is silent.
#[derive(Debug)]
pub struct KeepAlive {
    api: Api,
    last_event: Time,
    has_sent_event: bool,
    /// Whether an oversized event has been sent only in part, so that no keep-alive can be inserted.
    is_inside_event: bool,
    early_created: Option<Box<EarlyCreatedEvent>>,
}

/// A `response.created` event that the gateway sent before any engine did. OpenAI's SDKs require that event first, and
/// the response must keep its id.
#[derive(Debug)]
struct EarlyCreatedEvent {
    id: String,
    splitter: Splitter,
}

impl KeepAlive {
    pub fn new(api: Api, arrived: Time) -> Self {
        Self { api, last_event: arrived, has_sent_event: false, is_inside_event: false, early_created: None }
    }

    pub fn due(&self) -> Time {
        self.last_event + INTERVAL
    }

    /// Returns the keep-alive to send now. `response_id` and `model` are used if a Responses stream has not begun.
    pub fn next(&mut self, response_id: &str, model: &str, now: Time) -> Vec<u8> {
        self.last_event = now;
        match self.api {
            _ if self.is_inside_event => Vec::new(),
            Api::Messages => b"event: ping\ndata: {\"type\":\"ping\"}\n\n".into(),
            // Only an event resets Codex's idle timer.
            Api::Responses if self.has_sent_event => b"event: keepalive\ndata: {\"type\":\"keepalive\"}\n\n".into(),
            Api::Responses => self.created_event(response_id, model, now),
            // These APIs get an SSE comment, because an event would reach the client's code as a chunk without choices.
            _ => b": keep-alive\n\n".into(),
        }
    }

    /// Notes that the engine has sent `events`, and returns the bytes to send to the client.
    pub fn pass(&mut self, events: Vec<u8>, is_last: bool, now: Time) -> Vec<u8> {
        if let Some(last) = events.last() {
            self.is_inside_event = !matches!(last, b'\n' | b'\r');
            // The engine's SSE comments do not count as activity, because they do not reset every client's idle timer.
            if !events.starts_with(b":") || memchr::memmem::find(&events, b"\ndata:").is_some() {
                self.last_event = now;
                self.has_sent_event = true;
            }
        }
        match &mut self.early_created {
            Some(early_created) => early_created.continue_with(events, is_last),
            None => events,
        }
    }

    /// The error event for a stream that has sent nothing but keep-alives.
    pub fn error_event(&self, error: &ErrorReply) -> Vec<u8> {
        let response_id = self.early_created.as_ref().map(|early_created| early_created.id.as_str());
        error.event(self.api, StreamPosition { response_id, sequence_number: response_id.is_some().into() })
    }

    fn created_event(&mut self, id: &str, model: &str, now: Time) -> Vec<u8> {
        self.has_sent_event = true;
        self.early_created = Some(EarlyCreatedEvent { id: id.into(), splitter: Splitter::default() }.into());
        let response = json!({"id": id, "object": "response", "created_at": now.as_secs(), "model": model, "status": "in_progress", "output": []});
        let event = json!({"type": "response.created", "sequence_number": 0, "response": response});
        format!("event: response.created\ndata: {event}\n\n").into_bytes()
    }
}

impl EarlyCreatedEvent {
    fn continue_with(&mut self, events: Vec<u8>, is_last: bool) -> Vec<u8> {
        let mut out = Vec::with_capacity(events.len());
        self.splitter.feed(events, |piece| match piece {
            Piece::Event(event) => rewrite_response_id(event, &self.id, &mut out),
            Piece::Oversized { bytes, .. } => out.extend_from_slice(bytes),
            Piece::LineFeed => out.push(b'\n'),
        });
        if is_last {
            rewrite_response_id(&self.splitter.take_rest(), &self.id, &mut out);
        }
        out
    }
}

/// Drops the engine's own `response.created` event, and puts the gateway's `id` into its later events.
fn rewrite_response_id(event: &[u8], id: &str, out: &mut Vec<u8>) {
    let data = sse::data_of(event).filter(|data| memchr::memmem::find(data, b"\"response\"").is_some());
    let mut json: Value = data.and_then(|data| serde_json::from_slice(&data).ok()).unwrap_or_default();
    if json["type"] == "response.created" {
        return;
    }
    match json.pointer_mut("/response/id").filter(|event_id| **event_id != id) {
        Some(event_id) => *event_id = id.into(),
        None => return out.extend_from_slice(event),
    }
    sse::write_with_data(out, event, &[&json.to_string()]);
}
