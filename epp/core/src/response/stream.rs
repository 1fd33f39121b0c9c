//! Reads a response that is a stream of events.

use super::{
    ExpectedResponse,
    assembler::Assembler,
    engine_error,
    events::ParsedEvent,
    meter::Meter,
    output::Output,
    sse::{self, Piece, Splitter},
    usage_filter::UsageFilter,
};
use crate::{Api, ErrorReply, Time, error::StreamPosition};

/// An upper bound on the length of an engine's response id.
const MAX_ID_BYTES: usize = 256;

/// Splits a streaming response into events, meters them and filters them for the client.
#[derive(Debug)]
pub(super) struct EventStream {
    splitter: Splitter,
    processor: EventProcessor,
}

/// What is known about a stream from its events so far.
#[derive(Debug, Default)]
pub(super) struct StreamState {
    /// The number of events with data. SSE comments keep a connection alive, but do not count as progress.
    pub(super) events: u64,
    /// The engine has finished the prefill.
    pub(super) is_decoding: bool,
    /// Whether the stream's closing event has arrived.
    pub(super) is_closed: bool,
    /// The data of the first error event.
    pub(super) error: Option<Vec<u8>>,
    /// The error event has a form that the API's clients cannot parse, so it was not forwarded.
    pub(super) error_was_dropped: bool,
    /// The latest event could not be read, so it may have been the closing one.
    pub(super) last_event_unparsed: bool,
    pub(super) response_id: Option<Box<str>>,
}

#[derive(Debug)]
struct EventProcessor {
    api: Api,
    sequences: u32,
    state: StreamState,
    usage_filter: UsageFilter,
    /// Set if the client gets one plain response in place of the events.
    assembler: Option<Box<Assembler>>,
}

impl EventStream {
    pub(super) fn new(expected: &ExpectedResponse) -> Self {
        let processor = EventProcessor {
            api: expected.api,
            sequences: expected.sequences,
            state: StreamState::default(),
            usage_filter: UsageFilter::new(expected.withheld),
            assembler: expected.withheld.stream.then(Box::default),
        };
        Self { splitter: Splitter::default(), processor }
    }

    pub(super) fn state(&self) -> &StreamState {
        &self.processor.state
    }

    /// Processes a chunk, and returns the bytes to send to the client.
    pub(super) fn feed(&mut self, chunk: Vec<u8>, is_last: bool, meter: &mut Meter, now: Time) -> Vec<u8> {
        let mut out = Vec::with_capacity(chunk.len());
        self.splitter.feed(chunk, |piece| self.processor.take(piece, meter, &mut out, now));
        if is_last {
            // The last event may lack its blank line, and is still forwarded if its data is complete. A truncated event
            // is dropped, because it would corrupt the error event that follows.
            let rest = self.splitter.take_rest();
            let is_whole = sse::data_of(&rest).map_or_else(|| self.is_whole(meter), |data| sse::is_whole_data(&data));
            if is_whole {
                self.processor.take(Piece::Event(&rest), meter, &mut out, now);
            }
            self.processor.usage_filter.release(&mut out);
            if is_whole && !self.is_whole(meter) {
                out.extend_from_slice(b"\n\n");
            }
        }
        out
    }

    /// Whether the stream could end here without counting as truncated.
    pub(super) fn is_whole(&self, meter: &Meter) -> bool {
        let state = self.state();
        state.is_closed
            || state.error.is_some()
            || state.last_event_unparsed
            || meter.finished() >= self.processor.sequences
    }

    pub(super) fn is_inside_sent_event(&self) -> bool {
        self.splitter.is_inside_sent_event()
    }

    /// When the event that is being held back must be sent.
    pub(super) fn release_due(&self) -> Option<Time> {
        self.processor.usage_filter.due()
    }

    pub(super) fn release(&mut self) -> Vec<u8> {
        let mut out = Vec::new();
        self.processor.usage_filter.release(&mut out);
        out
    }

    pub(super) fn assembler(&self) -> Option<&Assembler> {
        self.processor.assembler.as_deref()
    }

    /// The event that ends the stream with `error`.
    pub(super) fn error_event(&self, error: &ErrorReply) -> Vec<u8> {
        let state = self.state();
        let position = StreamPosition { response_id: state.response_id.as_deref(), sequence_number: state.events };
        let unfinished_event: &[u8] = if self.is_inside_sent_event() { b"\n\n" } else { b"" };
        [unfinished_event, &error.event(self.processor.api, position)].concat()
    }
}

impl EventProcessor {
    fn take(&mut self, piece: Piece<'_>, meter: &mut Meter, out: &mut Vec<u8>, now: Time) {
        if self.state.error_was_dropped {
            return;
        }
        match piece {
            Piece::LineFeed => self.usage_filter.line_feed(out),
            Piece::Event(event) => self.read(event, meter, out, now),
            Piece::Oversized { bytes, is_end } => {
                if is_end {
                    self.state.events += 1;
                    self.state.last_event_unparsed = true;
                    meter.saw_output(0, Output::piece(1));
                }
                self.usage_filter.pass(bytes, out);
            }
        }
    }

    fn read(&mut self, event: &[u8], meter: &mut Meter, out: &mut Vec<u8>, now: Time) {
        let Some(data) = sse::data_of(event).filter(|data| !data.trim_ascii().is_empty()) else {
            return self.usage_filter.pass(event, out);
        };
        self.state.events += 1;
        self.state.last_event_unparsed = false;
        if data.trim_ascii() == b"[DONE]" {
            self.state.is_closed = true;
            return self.usage_filter.pass(event, out);
        }
        let text = sse::text_of(&data);
        let Ok(parsed) = ParsedEvent::read(&text, meter) else {
            // An event that cannot be parsed counts as output, so that the client does not have to wait for it.
            meter.saw_output(0, Output::piece(1));
            return self.usage_filter.pass(event, out);
        };
        self.note(&parsed, &data, meter);
        if self.state.error_was_dropped {
            self.usage_filter.discard();
        } else if let Some(assembler) = &mut self.assembler {
            assembler.add(&text);
        } else {
            self.usage_filter.filter(event, &text, &parsed, out, now);
        }
    }

    fn note(&mut self, parsed: &ParsedEvent<'_>, data: &[u8], meter: &Meter) {
        let state = &mut self.state;
        state.is_decoding |= parsed.follows_prefill() || meter.has_output();
        // llama.cpp answers a Responses request once for each of its sequences.
        let awaits_more = meter.counts_each_sequence() && meter.finished() < self.sequences;
        state.is_closed |=
            matches!(parsed.kind, "message_stop" | "transcript.text.done") || (parsed.ends_response() && !awaits_more);
        if let Some(id) = parsed.response_id.filter(|id| self.api == Api::Responses && id.len() <= MAX_ID_BYTES) {
            state.response_id.get_or_insert_with(|| id.into());
        }
        if parsed.is_error && state.error.is_none() {
            state.error = Some(data[..data.len().min(engine_error::MAX_BODY_BYTES)].to_vec());
            state.error_was_dropped = match self.api {
                Api::Responses => parsed.kind != "response.failed",
                Api::Messages => parsed.kind != "error",
                _ => false,
            };
        }
    }
}
