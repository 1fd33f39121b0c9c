//! Writes the client's response, for Direct and Relay delivery and for the picker's own responses.

use std::time::Duration;

use http::{HeaderMap, header};
use llmgw_epp_core::{
    Api, Dialect, Error, ErrorReply, Time,
    response::{Ending, KeepAlive, Opening, Step},
};

use super::{
    attempt::Attempt,
    ext_proc::{ExtProc, HeaderEdits},
};
use crate::exports::Capture;

/// The engine's response headers that are not relayed, because they describe its connection or the gateway sets them.
const WITHHELD: [&str; 8] =
    ["connection", "keep-alive", "transfer-encoding", "content-length", "upgrade", "trailer", "server", "x-request-id"];
/// These stop nginx from buffering a stream, and other proxies from caching or compressing it.
const STREAM_HEADERS: [(&str, &str); 2] = [("x-accel-buffering", "no"), ("cache-control", "no-cache, no-transform")];
const EVENT_STREAM: &str = "text/event-stream; charset=utf-8";

/// Sends the client's headers, body and keep-alives, and tracks what has been sent.
#[derive(Default)]
pub(super) struct ResponseWriter {
    dialect: Dialect,
    api: Option<Api>,
    /// Headers that are added to the response, whether it is a success or an error.
    headers: Vec<(&'static str, String)>,
    cap: Option<u64>,
    /// The duration of the request's first wait in a queue.
    queue_time: Option<Duration>,
    /// Set if the client has asked for a stream.
    keep_alive: Option<KeepAlive>,
    sent: Sent,
    /// Set if the response is exported.
    pub(super) capture: Option<Box<Capture>>,
}

/// What the client has been sent.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
enum Sent {
    #[default]
    Nothing,
    /// The status 200, and keep-alives.
    KeepAlives,
    Events,
    Plain,
}

impl ResponseWriter {
    pub(super) fn set_dialect(&mut self, dialect: Dialect, api: Option<Api>) {
        self.dialect = dialect;
        self.api = api;
    }

    pub(super) fn expect_stream(&mut self, api: Api, arrived: Time) {
        self.keep_alive = Some(KeepAlive::new(api, arrived));
    }

    pub(super) fn add_headers(&mut self, headers: impl IntoIterator<Item = (&'static str, String)>) {
        self.headers.extend(headers);
    }

    /// Sets the cap on each sequence's output tokens that the header `x-llmgw-max-tokens` reports.
    pub(super) fn set_cap(&mut self, tokens: Option<u64>) {
        self.cap = tokens;
    }

    pub(super) fn note_queue_time(&mut self, waited: Duration) {
        self.queue_time.get_or_insert(waited);
    }

    pub(super) fn has_begun(&self) -> bool {
        self.sent != Sent::Nothing
    }

    pub(super) fn status_of(&self, error: &ErrorReply) -> u16 {
        error.status_on(self.api)
    }

    /// Sends a response that the picker has made itself.
    pub(super) fn respond(&mut self, ext: &mut ExtProc, status: u16, content_type: &str, body: Vec<u8>) {
        let mut edits = self.own_headers(None);
        edits.set("content-type", content_type);
        edits.set("cache-control", "no-store");
        ext.replace_response(status, edits, body);
        self.sent = Sent::Plain;
    }

    pub(super) fn keep_alive_due(&self) -> Option<Time> {
        self.keep_alive.as_ref().filter(|_| self.sent != Sent::Plain).map(KeepAlive::due)
    }

    /// Sends a keep-alive. If no headers have been sent yet, this sends them first, which commits to a successful
    /// status.
    pub(super) fn keep_alive(
        &mut self,
        ext: &mut ExtProc,
        request_id: &str,
        model: &str,
        attempt: Option<&Attempt>,
        now: Time,
    ) {
        if self.sent == Sent::Nothing {
            self.begin_events(ext, attempt);
            self.sent = Sent::KeepAlives;
        }
        let own_id = format!("resp_{}", request_id.replace('-', ""));
        let response_id = attempt.and_then(|attempt| attempt.reader.response_id()).unwrap_or(&own_id);
        if let Some(keep_alive) = &mut self.keep_alive {
            ext.write_body(keep_alive.next(response_id, model, now), false);
        }
    }

    /// Turns a non-streamed response into an error if a keep-alive has already promised the client a stream.
    pub(super) fn reject_plain_after_keep_alive(&self, step: Step) -> Step {
        if self.has_begun() && step.opening == Some(Opening::Plain) { Step::refusal(Error::Truncated) } else { step }
    }

    pub(super) fn write(&mut self, ext: &mut ExtProc, step: Step, attempt: Option<&Attempt>, now: Time) {
        let Step { opening, mut body, ending } = step;
        match (opening, self.sent) {
            (None, _) => {}
            (Some(Opening::Error(error)), Sent::Nothing) => return self.refuse(ext, &error, attempt),
            (Some(Opening::Error(error)), _) => return self.end_with_event(ext, &error),
            (Some(Opening::Plain), _) => self.begin_plain(ext, attempt, ending.is_some().then_some(body.len())),
            (Some(Opening::Events), sent) => {
                if sent == Sent::Nothing {
                    self.begin_events(ext, attempt);
                }
                self.sent = Sent::Events;
            }
        }
        if let Some(capture) = &mut self.capture {
            capture.append_response(&body);
        }
        if let Some(Ending::Aborted(error)) = &ending {
            return ext.abort(error.code());
        }
        if let Some(keep_alive) = self.keep_alive.as_mut().filter(|_| self.sent == Sent::Events) {
            body = keep_alive.pass(body, ending.is_some(), now);
        }
        ext.write_body(body, ending.is_some());
    }

    fn refuse(&mut self, ext: &mut ExtProc, error: &ErrorReply, attempt: Option<&Attempt>) {
        let mut edits = self.own_headers(attempt);
        for (name, value) in error.headers() {
            edits.set(name, value);
        }
        ext.replace_response(error.status, edits, error.body(self.dialect));
        self.sent = Sent::Plain;
    }

    fn end_with_event(&mut self, ext: &mut ExtProc, error: &ErrorReply) {
        let event = self.keep_alive.as_ref().map(|keep_alive| keep_alive.error_event(error));
        ext.write_body(event.unwrap_or_default(), true);
    }

    /// Sends the headers of a non-streamed response. `length` is set if the whole body is already available.
    fn begin_plain(&mut self, ext: &mut ExtProc, attempt: Option<&Attempt>, length: Option<usize>) {
        let replaces_content_headers = attempt.is_some_and(|attempt| attempt.reader.replaces_content_headers());
        let mut edits = self.response_header_edits(attempt, replaces_content_headers.then_some("application/json"));
        match length {
            Some(length) => edits.replace("content-length", length.to_string()),
            None if replaces_content_headers => edits.remove("content-length"),
            None => {}
        }
        ext.begin_response(attempt.map_or(200, |attempt| attempt.engine_status), edits);
        self.sent = Sent::Plain;
    }

    fn begin_events(&mut self, ext: &mut ExtProc, attempt: Option<&Attempt>) {
        let replaces_content_headers = attempt.is_none_or(|attempt| attempt.reader.replaces_content_headers());
        let mut edits = self.response_header_edits(attempt, replaces_content_headers.then_some(EVENT_STREAM));
        edits.remove("content-length");
        for (name, value) in STREAM_HEADERS {
            edits.replace(name, value);
        }
        ext.begin_response(attempt.map_or(200, |attempt| attempt.engine_status), edits);
    }

    /// Builds the response's header edits. The engine's headers are copied only for Relay, because Envoy already has
    /// them for Direct. `content_type` is set if the engine's content headers do not describe the body that is sent.
    fn response_header_edits(&mut self, attempt: Option<&Attempt>, content_type: Option<&str>) -> HeaderEdits {
        let mut edits = self.own_headers(attempt);
        match attempt {
            Some(Attempt { engine_headers: Some(headers), .. }) => copy_engine_headers(headers, &mut edits),
            Some(_) => {}
            None => edits.set("x-llmgw-delivery", "relay"),
        }
        if let Some(content_type) = content_type {
            edits.replace("content-type", content_type);
            edits.remove("content-encoding");
        }
        edits
    }

    fn own_headers(&mut self, attempt: Option<&Attempt>) -> HeaderEdits {
        let mut edits = HeaderEdits::default();
        for (name, value) in std::mem::take(&mut self.headers) {
            edits.set(name, value);
        }
        if let Some(tokens) = self.cap {
            edits.set("x-llmgw-max-tokens", tokens.to_string());
        }
        let Some(attempt) = attempt else { return edits };
        edits.set("x-llmgw-replica", &*attempt.replica().name);
        edits.set("x-llmgw-pool", &*attempt.replica().pool);
        edits.set("x-llmgw-served-model", &*attempt.grant.served_model);
        edits.set("x-llmgw-cache-decision", attempt.grant.cache.name());
        edits.set("x-llmgw-queue-ms", self.queue_time.unwrap_or_default().as_millis().to_string());
        if let Some(handoff) = &attempt.grant.handoff {
            edits.set("x-llmgw-prefill-replica", &*handoff.replica.name);
        }
        if attempt.engine_headers.is_some() {
            edits.set("x-llmgw-delivery", "relay");
        }
        edits
    }
}

fn copy_engine_headers(headers: &HeaderMap, edits: &mut HeaderEdits) {
    let connection = headers.get_all(header::CONNECTION).into_iter().filter_map(|value| value.to_str().ok());
    let hop_by_hop = Vec::from_iter(connection.flat_map(|names| names.split(',')).map(str::trim));
    let is_withheld = |name: &str| {
        WITHHELD.contains(&name)
            || name.starts_with("x-llmgw-")
            || name.starts_with("x-ratelimit-")
            || hop_by_hop.iter().any(|listed| listed.eq_ignore_ascii_case(name))
    };
    for (name, value) in headers.iter().filter(|(name, _)| !is_withheld(name.as_str())) {
        edits.set(name.as_str(), value.as_bytes());
    }
}
