//! Processes one engine's response, from its headers to its end.

use llmgw_config::ByteSize;

use super::{
    Deadlines, EngineHead, EngineWork, Usage,
    encoding::Decoder,
    engine_error::{self, MAX_BODY_BYTES},
    meter::Meter,
    plain::PlainResponse,
    stream::EventStream,
};
use crate::{
    Api, Error, ErrorReply, Time,
    dispatch::{Grant, HiddenOutputStart},
    error::StreamPosition,
    request::{Request, Withheld},
    tenancy::longest_output,
};

/// At most this many bytes of events are held back while waiting for the first token.
const MAX_HELD_BYTES: usize = 1 << 20;
/// The largest non-streaming response that is assembled from a stream.
const MAX_ASSEMBLED: ByteSize = ByteSize::mib(64);
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();
/// The prefixes with which an SSE stream can begin.
const FIELD_NAMES: [&[u8]; 5] = [b"data:", b"event:", b"id:", b"retry:", b":"];

/// What the request tells us about the response to expect.
#[derive(Debug, Clone, Copy)]
pub struct ExpectedResponse {
    pub api: Api,
    /// The client has asked for a stream.
    pub stream: bool,
    pub sequences: u32,
    pub prompts: u64,
    /// `prompt_tokens` and `cached_share` are estimates, which are used if the engine does not report them.
    pub prompt_tokens: u64,
    pub cached_share: f64,
    /// The cached tokens of the prefill engine, if another engine ran the prefill.
    pub cached_at_prefill: Option<u64>,
    pub max_output: u64,
    pub withheld: Withheld,
    pub counts_each_sequence: bool,
    pub is_provider: bool,
}

impl ExpectedResponse {
    /// The expectation before a replica has been chosen.
    pub fn of(request: &Request) -> Self {
        Self {
            api: request.api,
            stream: request.stream,
            sequences: request.sequences,
            prompts: request.prompts,
            prompt_tokens: request.prompt_tokens,
            cached_share: 0.0,
            cached_at_prefill: None,
            max_output: longest_output(request, None) * u64::from(request.sequences),
            withheld: Withheld::default(),
            counts_each_sequence: false,
            is_provider: false,
        }
    }

    /// The expectation once the dispatcher has chosen a replica.
    pub fn granted(request: &Request, grant: &Grant, output_cap: Option<u64>) -> Self {
        let longest = longest_output(request, grant.context_tokens).min(output_cap.unwrap_or(u64::MAX));
        Self {
            prompt_tokens: if request.api.takes_audio() { request.prompt_tokens } else { grant.prompt_tokens },
            cached_share: if request.api.generates() { grant.cached_share } else { 0.0 },
            cached_at_prefill: grant.handoff.as_ref().and_then(|handoff| handoff.cached_tokens),
            max_output: longest * u64::from(request.sequences),
            counts_each_sequence: grant.replicas.iter().all(|replica| replica.engine.traits().counts_each_sequence),
            is_provider: grant.replicas[0].provider.is_some(),
            ..Self::of(request)
        }
    }

    /// Returns the estimated work of an engine that has received the prompt but has sent no output yet.
    pub fn prefill(&self) -> EngineWork {
        EngineWork { usage: Meter::new(self).usage(self, false), ..EngineWork::default() }
    }
}

/// What to send to the client now.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Step {
    pub opening: Option<Opening>,
    pub body: Vec<u8>,
    pub ending: Option<Ending>,
}

impl Step {
    /// Returns the step that answers with `error`, for a client that has been sent nothing yet.
    pub fn refusal(error: Error) -> Self {
        Self {
            opening: Some(Opening::Error(error.reply().into())),
            body: Vec::new(),
            ending: Some(Ending::Failed(error)),
        }
    }
}

/// How the client's response begins.
#[derive(Debug, PartialEq, Eq)]
pub enum Opening {
    Plain,
    Events,
    /// This error is sent in place of the engine's response.
    Error(Box<ErrorReply>),
}

/// How the client's response ends.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Ending {
    Complete,
    /// The engine reported an error, with this status or inside its response.
    EngineError {
        status: u16,
        code: &'static str,
    },
    /// The client has been told of this error.
    Failed(Error),
    /// Part of a non-streaming body has been sent, so the error can be signalled only by resetting the connection.
    Aborted(Error),
}

/// The state machine for one engine's response. It takes headers, chunks and timer ticks, and returns a [`Step`] for
/// each.
#[derive(Debug)]
pub struct ResponseReader {
    expected: ExpectedResponse,
    deadlines: Deadlines,
    meter: Meter,
    decoder: Option<Box<Decoder>>,
    body: Body,
    retry_after: Option<u64>,
    /// When the response was first seen to be a stream, from its content type or its first bytes.
    stream_began: Option<Time>,
    last_event: Time,
    /// The engine's headers do not describe the body that the client gets.
    replaces_content_headers: bool,
    is_opened: bool,
    is_complete: bool,
}

#[derive(Debug)]
enum Body {
    Awaited,
    /// The format is detected from the first bytes, because the headers may be wrong.
    Unknown(Vec<u8>),
    /// Events are buffered in `held` until the first token, so that an earlier failure can still be sent as an HTTP
    /// error status.
    Events {
        stream: EventStream,
        held: Vec<u8>,
    },
    Plain(PlainResponse),
    EngineError {
        status: u16,
        bytes: Vec<u8>,
    },
    Unreachable,
}

impl ResponseReader {
    pub fn new(expected: ExpectedResponse, deadlines: Deadlines) -> Self {
        Self {
            meter: Meter::new(&expected),
            expected,
            deadlines,
            decoder: None,
            body: Body::Awaited,
            retry_after: None,
            stream_began: None,
            last_event: Time::ZERO,
            replaces_content_headers: false,
            is_opened: false,
            is_complete: false,
        }
    }

    pub fn on_head(&mut self, head: EngineHead<'_>, is_last: bool, now: Time) -> Step {
        self.decoder = Decoder::of(head.content_encoding).map(Box::new);
        self.replaces_content_headers = self.decoder.is_some();
        self.retry_after = head.retry_after_seconds(now);
        self.body = match head.status {
            _ if !head.from_engine => Body::Unreachable,
            200..300 => {
                self.stream_began = head.is_event_stream().then_some(now);
                Body::Unknown(Vec::new())
            }
            status => Body::EngineError { status, bytes: Vec::new() },
        };
        self.on_body(Vec::new(), is_last, now)
    }

    pub fn on_body(&mut self, chunk: Vec<u8>, is_last: bool, now: Time) -> Step {
        let chunk = match self.decoder.as_mut().map(|decoder| decoder.decode(&chunk)) {
            None => chunk,
            Some(Ok(decoded)) => decoded,
            // The engine's status still says what went wrong, even if its error body cannot be decoded.
            Some(Err(_)) if matches!(self.body, Body::EngineError { .. }) => Vec::new(),
            Some(Err(_)) => return self.interrupt(Error::UnreadableAnswer),
        };
        self.read(chunk, is_last, now)
    }

    /// When [`Self::on_time`] must next be called.
    pub fn next_wakeup(&self) -> Time {
        let release = self.stream().and_then(EventStream::release_due);
        release.map_or(self.deadlines.next(), |at| at.min(self.deadlines.next()))
    }

    /// Handles expired timers. `alive_until` returns the time until which the replica counts as making progress.
    pub fn on_time(&mut self, now: Time, alive_until: impl FnOnce() -> Time) -> Step {
        if let Some(error) = self.deadlines.check(now, alive_until) {
            return self.interrupt(error);
        }
        match &mut self.body {
            Body::Events { stream, .. } if stream.release_due().is_some_and(|due| due <= now) => {
                Step { body: stream.release(), ..Step::default() }
            }
            _ => Step::default(),
        }
    }

    /// Ends the response now with `error`: as an HTTP error if nothing has been sent, as an error event in a stream, or
    /// else by aborting. A stream that has already ended keeps its own ending.
    pub fn interrupt(&mut self, error: Error) -> Step {
        if !self.is_opened {
            return Step::refusal(error);
        }
        let Body::Events { stream, .. } = &mut self.body else {
            return Step { ending: Some(Ending::Aborted(error)), ..Step::default() };
        };
        let mut body = stream.release();
        if let Some(ending) = self.ending_so_far() {
            return Step { opening: None, body, ending: Some(ending) };
        }
        body.extend(self.error_event(&error.reply()));
        Step { opening: None, body, ending: Some(Ending::Failed(error)) }
    }

    /// How the response ended, if its closing event has been sent. Clients often hang up right after that.
    pub fn ending_so_far(&self) -> Option<Ending> {
        let state = self.stream().filter(|_| self.is_opened)?.state();
        match &state.error {
            Some(data) => Some(Ending::EngineError {
                status: engine_error::embedded_error_status(data),
                code: "engine_stream_error",
            }),
            None => state.is_closed.then_some(Ending::Complete),
        }
    }

    /// The event that ends this response's stream with `error`.
    pub fn error_event(&self, error: &ErrorReply) -> Vec<u8> {
        match self.stream() {
            Some(stream) => stream.error_event(error),
            None => error.event(self.expected.api, StreamPosition::default()),
        }
    }

    /// The id of a Responses stream.
    pub fn response_id(&self) -> Option<&str> {
        self.stream()?.state().response_id.as_deref()
    }

    pub fn deadlines(&self) -> Deadlines {
        self.deadlines
    }

    /// Whether the engine is asked for a stream. This can be true even if the client did not ask for one.
    pub fn asks_for_stream(&self) -> bool {
        self.expected.stream || self.expected.withheld.stream
    }

    /// When the engine's stream began. `None` unless the client also asked for a stream.
    pub fn stream_began(&self) -> Option<Time> {
        self.stream_began
            .filter(|_| self.expected.stream && matches!(self.body, Body::Unknown(_) | Body::Events { .. }))
    }

    /// Whether the engine's `Content-Type` and `Content-Encoding` are wrong for what the client gets.
    pub fn replaces_content_headers(&self) -> bool {
        self.replaces_content_headers
    }

    /// Returns the usage so far. It is zero if the engine rejected the request or never received it.
    pub fn usage(&self) -> Usage {
        match &self.body {
            Body::EngineError { .. } | Body::Unreachable => Usage::default(),
            _ => self.meter.usage(&self.expected, self.is_complete),
        }
    }

    pub fn work(&self) -> EngineWork {
        let hidden = match &self.body {
            _ if self.is_complete || !self.expected.api.generates() => None,
            Body::EngineError { .. } | Body::Unreachable => None,
            Body::Events { stream, .. } => (stream.state().is_decoding && !stream.is_whole(&self.meter))
                .then_some(HiddenOutputStart::Since(self.last_event)),
            _ => (!self.expected.stream).then_some(HiddenOutputStart::AfterPrefill),
        };
        EngineWork {
            usage: self.usage(),
            has_responded: self.has_responded(),
            hidden,
            max_output: self.expected.max_output,
        }
    }

    /// The number of output tokens that a stream has carried so far.
    pub fn streamed_tokens(&self) -> u64 {
        if self.stream().is_some() && self.meter.has_output() { self.meter.output_so_far() } else { 0 }
    }

    /// Whether a stream has passed on any output.
    pub fn has_responded(&self) -> bool {
        self.is_opened && self.stream().is_some() && self.meter.has_output()
    }

    fn stream(&self) -> Option<&EventStream> {
        if let Body::Events { stream, .. } = &self.body { Some(stream) } else { None }
    }

    fn read(&mut self, chunk: Vec<u8>, is_last: bool, now: Time) -> Step {
        match &mut self.body {
            Body::Awaited => Step::default(),
            Body::Unknown(start) => {
                let start = if start.is_empty() { chunk } else { [std::mem::take(start), chunk].concat() };
                self.detect_format(start, is_last, now)
            }
            Body::Events { .. } => self.read_events(chunk, is_last, now),
            Body::Plain(_) => self.read_plain(chunk, is_last, now),
            Body::EngineError { status, bytes } => {
                bytes.extend(chunk.into_iter().take(MAX_BODY_BYTES.saturating_sub(bytes.len())));
                if !is_last {
                    return Step::default();
                }
                let (mut error, code) = engine_error::normalise(*status, bytes);
                error.advise_retry_after(self.retry_after);
                let ending = Ending::EngineError { status: error.status, code };
                Step { opening: Some(Opening::Error(error.into())), body: Vec::new(), ending: Some(ending) }
            }
            Body::Unreachable if is_last => Step::refusal(Error::EngineUnreachable),
            Body::Unreachable => Step::default(),
        }
    }

    /// Detects whether the body is a stream, from its first bytes or else from its content type. What the request asked
    /// for is ignored.
    fn detect_format(&mut self, mut start: Vec<u8>, is_last: bool, now: Time) -> Step {
        let is_labelled_stream = self.stream_began.is_some();
        let has_mark = start.starts_with(BYTE_ORDER_MARK);
        let first = start[if has_mark { BYTE_ORDER_MARK.len() } else { 0 }..].trim_ascii_start();
        let may_grow = !is_last && start.len() <= MAX_BODY_BYTES;
        let is_too_short = |whole: &[u8]| whole.len() > first.len() && whole.starts_with(first);
        let is_stream = match first.first() {
            _ if may_grow && (FIELD_NAMES.into_iter().any(is_too_short) || is_too_short(BYTE_ORDER_MARK)) => {
                self.body = Body::Unknown(start);
                return Step::default();
            }
            Some(b'{' | b'[') => false,
            _ => is_labelled_stream || FIELD_NAMES.iter().any(|name| first.starts_with(name)),
        };
        if has_mark {
            start.drain(..BYTE_ORDER_MARK.len());
        }
        self.replaces_content_headers |=
            has_mark || is_stream != is_labelled_stream || (is_stream && self.expected.withheld.stream);
        self.body = if is_stream {
            self.stream_began.get_or_insert(now);
            Body::Events { stream: EventStream::new(&self.expected), held: Vec::new() }
        } else {
            Body::Plain(PlainResponse::default())
        };
        self.read(start, is_last, now)
    }

    fn read_plain(&mut self, chunk: Vec<u8>, is_last: bool, now: Time) -> Step {
        let Body::Plain(response) = &mut self.body else { return Step::default() };
        let body = response.feed(chunk, is_last);
        if is_last && response.is_unfinished() {
            return self.interrupt(Error::Truncated);
        }
        let Some(body) = body else {
            if !is_last {
                return Step::default();
            }
            let bytes = response.take_held();
            return self.fail_with_embedded_error(bytes, now);
        };
        self.deadlines.record_event(now);
        let opening = (!self.is_opened).then_some(Opening::Plain);
        self.is_opened = true;
        let ending = if !is_last {
            None
        } else if response.is_failure() {
            // The error came only after the start of the body had been sent.
            Some(Ending::EngineError { status: 502, code: "engine_error" })
        } else {
            response.report_to(&mut self.meter, &self.expected);
            self.is_complete = true;
            Some(Ending::Complete)
        };
        Step { opening, body, ending }
    }

    /// Turns an error in the body of a 200 response into an error status. The client must not have been sent anything.
    fn fail_with_embedded_error(&mut self, bytes: Vec<u8>, now: Time) -> Step {
        self.body = Body::EngineError { status: engine_error::embedded_error_status(&bytes), bytes };
        self.read(Vec::new(), true, now)
    }

    fn read_events(&mut self, chunk: Vec<u8>, is_last: bool, now: Time) -> Step {
        let Body::Events { stream, held } = &mut self.body else { return Step::default() };
        let events_before = stream.state().events;
        let mut body = stream.feed(chunk, is_last, &mut self.meter, now);
        let has_new_events = stream.state().events > events_before || stream.is_inside_sent_event();
        let is_whole = stream.is_whole(&self.meter);
        let error = stream.state().error.as_ref();
        self.is_complete = error.is_none() && (stream.state().is_closed || (is_last && is_whole));
        if has_new_events {
            self.last_event = now;
        }

        let is_assembled = stream.assembler().is_some();
        if let Some(error) = error.filter(|_| !self.is_opened && (is_assembled || !self.meter.has_output())).cloned() {
            return self.fail_with_embedded_error(error, now);
        }
        if is_assembled {
            return self.assemble(is_last);
        }
        let mut opening = None;
        if !self.is_opened {
            held.append(&mut body);
            let has_begun =
                self.meter.has_output() || self.meter.finished() > 0 || is_whole || held.len() > MAX_HELD_BYTES;
            if !has_begun {
                return if is_last { Step::refusal(Error::Truncated) } else { Step::default() };
            }
            self.is_opened = true;
            opening = Some(Opening::Events);
            body = std::mem::take(held);
        }
        if has_new_events || opening.is_some() {
            self.deadlines.record_event(now);
        }
        let end = self.end_events(is_last, is_whole);
        body.extend(end.body);
        Step { opening, body, ending: end.ending }
    }

    /// Returns the closing bytes and the ending if the stream ends after the latest events, or else an empty step.
    fn end_events(&mut self, is_last: bool, is_whole: bool) -> Step {
        let dropped_error = self.stream().map(EventStream::state).filter(|state| state.error_was_dropped);
        if let Some(data) = dropped_error.and_then(|state| state.error.as_ref()) {
            let (error, _) = engine_error::normalise(engine_error::embedded_error_status(data), data);
            return Step { opening: None, body: self.error_event(&error), ending: self.ending_so_far() };
        }
        match (is_last, is_whole) {
            (false, _) => Step::default(),
            (true, true) => Step { ending: self.ending_so_far().or(Some(Ending::Complete)), ..Step::default() },
            (true, false) => self.interrupt(Error::Truncated),
        }
    }

    fn assemble(&self, is_last: bool) -> Step {
        let Some(assembler) = self.stream().and_then(EventStream::assembler) else { return Step::default() };
        if assembler.bytes > MAX_ASSEMBLED.0 {
            return Step::refusal(Error::ResponseTooLarge(MAX_ASSEMBLED));
        }
        if !is_last {
            return Step::default();
        }
        if !self.is_complete {
            return Step::refusal(Error::Truncated);
        }
        Step {
            opening: Some(Opening::Plain),
            body: assembler.response_body(self.usage()),
            ending: Some(Ending::Complete),
        }
    }
}
