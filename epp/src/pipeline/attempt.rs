//! One attempt to get a response from an engine. Direct and Relay delivery both use it.

use std::time::Duration;

use http::{HeaderMap, HeaderName, HeaderValue, header};
use llmgw_epp_core::{
    Time,
    dispatch::{Grant, LONG_RESPONSE_BYTES, ReplicaSpec, Ticket},
    request::{Request, Rewrite},
    response::{Deadlines, EngineWork, ExpectedResponse, Opening, ResponseReader, Step},
    trace_context::{PARENT_HEADER, STATE_HEADER},
};

use super::Context;

/// How long the first keep-alive is held back after an engine begins a stream. The first event may be an error, which
/// can set the response's status only if nothing has been sent.
const FIRST_EVENT_GRACE: Duration = Duration::from_secs(1);

/// The grant for one attempt, and the state of the engine's response to it.
pub(super) struct Attempt {
    pub(super) ticket: Ticket,
    pub(super) grant: Grant,
    /// The index in the grant of the replica that responds.
    pub(super) served_by: usize,
    pub(super) reader: ResponseReader,
    pub(super) engine_status: u16,
    /// The engine's response headers, if the picker has called the engine itself.
    pub(super) engine_headers: Option<HeaderMap>,
    is_stream: bool,
    sequences: u32,
    /// The number of output tokens that have been reported to the dispatcher.
    tokens_reported: u64,
    bytes_sent: usize,
}

impl Attempt {
    /// Starts an attempt, and returns it with the request body for the engine.
    pub(super) fn begin(
        cx: &mut Context,
        mut request: Request,
        grant: Grant,
        cap: Option<u64>,
        deadlines: Deadlines,
    ) -> (Self, Vec<u8>) {
        request.limit_choices(&grant.parameters);
        let mut expected = ExpectedResponse::granted(&request, &grant, cap);
        let (body, withheld) = request.into_engine_body(Rewrite::of(&grant, cx.hub.settings.routing.inject_usage, cap));
        expected.withheld = withheld;
        cx.billing.begin_work(expected.api, &grant.served_model);
        let attempt = Self {
            ticket: cx.lease.as_ref().map(|lease| lease.ticket).unwrap_or_default(),
            grant,
            served_by: 0,
            reader: ResponseReader::new(expected, deadlines),
            engine_status: 0,
            engine_headers: None,
            is_stream: expected.stream,
            sequences: expected.sequences,
            tokens_reported: 0,
            bytes_sent: 0,
        };
        (attempt, body)
    }

    pub(super) fn replica(&self) -> &ReplicaSpec {
        self.grant.replicas.get(self.served_by).unwrap_or(&self.grant.replicas[0])
    }

    pub(super) fn has_shown_tokens(&self) -> bool {
        self.tokens_reported > 0
    }

    /// When [`Self::on_time`] must next be called.
    pub(super) fn next_wakeup(&self, cx: &Context) -> Time {
        let others = [self.keep_alive_due(cx), cx.progress.due()];
        others.into_iter().flatten().fold(self.reader.next_wakeup(), Time::min)
    }

    /// Ends a response that has timed out, or sends a keep-alive if one is due.
    pub(super) fn on_time(&mut self, cx: &mut Context) -> Step {
        let now = cx.hub.clock.now();
        let alive_until = || {
            // Envoy stops reading from the engine for a client that has stopped reading, which looks like silence.
            let has_client_backlog = cx.hub.access_log.has_client_backlog(&cx.request_id, now);
            if has_client_backlog {
                Time::ZERO
            } else {
                cx.hub.dispatch(|dispatcher, _| dispatcher.alive_until(self.ticket))
            }
        };
        let step = self.reader.on_time(now, alive_until);
        if step == Step::default() && self.keep_alive_due(cx).is_some_and(|due| due <= now) {
            cx.writer.keep_alive(&mut cx.ext, &cx.request_id, &self.grant.served_model, Some(self), now);
        }
        step
    }

    /// Reports new output tokens to the dispatcher, and returns the engine's total work for this attempt so far.
    pub(super) fn meter(&mut self, cx: &mut Context, now: Time) -> EngineWork {
        let work = self.reader.work();
        let new_tokens = self.reader.streamed_tokens().saturating_sub(self.tokens_reported);
        if new_tokens > 0 {
            self.tokens_reported += new_tokens;
            cx.hub.dispatch(|dispatcher, now| dispatcher.progress(self.ticket, new_tokens, now));
            if self.is_stream {
                cx.log.saw_tokens(self.sequences, now);
            }
        }
        work
    }

    pub(super) fn send(&mut self, cx: &mut Context, step: Step, now: Time) {
        let was_short = self.bytes_sent < LONG_RESPONSE_BYTES;
        self.bytes_sent += step.body.len();
        if was_short && self.bytes_sent >= LONG_RESPONSE_BYTES {
            cx.hub.dispatch(|dispatcher, _| dispatcher.mark_response_long(self.ticket, cx.open_request_id()));
        }
        if step.opening == Some(Opening::Events) {
            cx.log.publish_start(&cx.hub);
        }
        cx.writer.write(&mut cx.ext, step, Some(self), now);
    }

    fn keep_alive_due(&self, cx: &Context) -> Option<Time> {
        let due = cx.writer.keep_alive_due().filter(|_| cx.ext.can_write_body())?;
        if cx.writer.has_begun() { Some(due) } else { Some(due.max(self.reader.stream_began()? + FIRST_EVENT_GRACE)) }
    }
}

/// Builds the headers for a call that the picker makes itself. `passed` are the client's headers to forward.
pub(super) fn engine_headers(cx: &Context, passed: &[(String, String)]) -> HeaderMap {
    let is_replaced = |name: &str| {
        cx.trace_parent
            .as_ref()
            .is_some_and(|parent| name == PARENT_HEADER || (name == STATE_HEADER && !parent.keeps_state))
    };
    let passed =
        passed.iter().map(|(name, value)| (name.as_str(), value.as_str())).filter(|(name, _)| !is_replaced(name));
    let request_id_header = [("x-request-id", cx.request_id.as_str())];
    let parent = cx.trace_parent.as_ref().map(|parent| (PARENT_HEADER, parent.header.as_str()));

    let mut headers = HeaderMap::new();
    for (name, value) in passed.chain(request_id_header).chain(parent) {
        if let (Ok(name), Ok(value)) = (HeaderName::try_from(name), HeaderValue::try_from(value)) {
            headers.append(name, value);
        }
    }
    headers.insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
    headers.insert(header::ACCEPT_ENCODING, HeaderValue::from_static("identity"));
    headers
}
