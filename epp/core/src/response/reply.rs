use std::time::Duration;

use llmgw_config::settings::Timeouts;

use super::{
    Usage, engine_error,
    events::Tally,
    json_usage::UsageFinder,
    sse::{Event, Splitter},
};
use crate::{Api, Error, ErrorReply, Time};

/// Events before the first token are held up to this size.
const MAX_HELD_BYTES: usize = 1 << 20;

/// What the request tells us of its answer.
#[derive(Debug, Clone, Copy)]
pub struct Expectation {
    pub api: Api,
    pub stream: bool,
    pub sequences: u32,
    pub prompt_tokens: u64,
    /// The usage event is there because we asked, and the client must not see it.
    pub withhold_usage: bool,
    /// Set if another engine read the prompt: what that one had cached.
    pub cached_tokens: Option<u64>,
}

#[derive(Debug, Clone, Copy)]
pub struct EngineHead<'a> {
    pub status: u16,
    pub content_type: &'a str,
    pub is_compressed: bool,
    /// False when Envoy answers because no engine did.
    pub from_engine: bool,
}

/// What to send to the client now.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Step {
    pub opening: Option<Opening>,
    pub body: Vec<u8>,
    pub ending: Option<Ending>,
}

/// How the client's response begins.
#[derive(Debug, PartialEq, Eq)]
pub enum Opening {
    /// With the engine's headers, over an unchanged body.
    Unchanged,
    /// With the engine's headers, over a body whose length may change.
    Events,
    /// With an error, in place of an error that has arrived in full.
    Restated(ErrorReply),
    /// With an error, in place of an answer that is still to come and must be cancelled.
    Interrupted(ErrorReply),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Ending {
    Complete,
    /// The engine reported an error, with this status or inside a stream.
    EngineError {
        status: u16,
        code: &'static str,
    },
    /// The client has been told of this error.
    Failed(Error),
    /// The body has no place for this error, so the connection must be reset.
    Severed(Error),
}

/// One answer, from the moment that its request leaves the queue.
#[derive(Debug)]
pub struct Reply {
    expected: Expectation,
    limits: [Duration; 3],
    started: Time,
    /// When this engine was called, which is later than `started` if another has failed.
    called: Time,
    last_event: Time,
    body: Body,
    tally: Tally,
    opened: bool,
    complete: bool,
}

#[derive(Debug)]
enum Body {
    Awaited,
    /// `held` waits for the first token, so that a timeout can still be a plain 504.
    Events {
        splitter: Splitter,
        held: Vec<u8>,
    },
    Json(UsageFinder),
    Opaque,
    EngineError {
        status: u16,
        bytes: Vec<u8>,
    },
    Unreachable,
}

impl Reply {
    pub fn new(expected: Expectation, timeouts: &Timeouts, now: Time) -> Self {
        Self {
            expected,
            limits: [timeouts.first_token, timeouts.idle, timeouts.total],
            started: now,
            called: now,
            last_event: now,
            body: Body::Awaited,
            tally: Tally::default(),
            opened: false,
            complete: false,
        }
    }

    /// The answer of another engine, which has what is left of the total time.
    pub fn again(&self, expected: Expectation, timeouts: &Timeouts, now: Time) -> Self {
        Self { started: self.started, ..Self::new(expected, timeouts, now) }
    }

    /// The parser follows the answer's status and type, not what the request asked for.
    pub fn on_head(&mut self, head: EngineHead<'_>, is_last: bool, now: Time) -> Step {
        let is_type =
            |name: &str| head.content_type.get(..name.len()).is_some_and(|start| start.eq_ignore_ascii_case(name));
        self.body = match head.status {
            _ if !head.from_engine => Body::Unreachable,
            status if !(200..300).contains(&status) => Body::EngineError { status, bytes: Vec::new() },
            _ if head.is_compressed => Body::Opaque,
            _ if is_type("text/event-stream") => Body::Events { splitter: Splitter::default(), held: Vec::new() },
            _ => Body::Json(UsageFinder::default()),
        };
        self.on_body(Vec::new(), is_last, now)
    }

    pub fn on_body(&mut self, chunk: Vec<u8>, is_last: bool, now: Time) -> Step {
        match &mut self.body {
            Body::Events { .. } => self.on_events(chunk, is_last, now),
            Body::Json(finder) => {
                finder.feed(&chunk);
                if is_last {
                    self.tally.reported.update(finder.usage());
                }
                self.pass(chunk, is_last, now)
            }
            Body::Opaque | Body::Awaited => self.pass(chunk, is_last, now),
            Body::EngineError { status, bytes } => {
                bytes.extend(chunk.into_iter().take(engine_error::MAX_BODY_BYTES - bytes.len()));
                if !is_last {
                    return Step::default();
                }
                let (reply, code) = engine_error::normalise(*status, bytes, self.expected.api.dialect());
                let ending = Ending::EngineError { status: reply.status, code };
                Step { opening: Some(Opening::Restated(reply)), body: Vec::new(), ending: Some(ending) }
            }
            Body::Unreachable if is_last => self.restate(Error::EngineUnreachable),
            Body::Unreachable => Step::default(),
        }
    }

    /// When the answer will be late, and the error that it will then be.
    pub fn deadline(&self) -> (Time, Error) {
        let [first_token, idle, _] = self.limits;
        let gap = match (self.expected.stream, self.opened) {
            (true, false) => Some((self.called + first_token, Error::FirstTokenTimeout(first_token))),
            (true, true) => Some((self.last_event + idle, Error::IdleTimeout(idle))),
            (false, _) => None,
        };
        let last = self.final_deadline();
        gap.filter(|(at, _)| *at < last.0).unwrap_or(last)
    }

    /// That of the whole answer.
    pub fn final_deadline(&self) -> (Time, Error) {
        let [.., total] = self.limits;
        (self.started + total, Error::TotalTimeout(total))
    }

    /// Ends the answer now, in the cleanest way that is left.
    pub fn interrupt(&mut self, error: Error) -> Step {
        match &self.body {
            _ if !self.opened => {
                let opening = Opening::Interrupted(error.reply(self.expected.api.dialect()));
                Step { opening: Some(opening), body: Vec::new(), ending: Some(Ending::Failed(error)) }
            }
            Body::Events { .. } if self.tally.closed => Step { ending: Some(self.stream_ending()), ..Step::default() },
            Body::Events { .. } => {
                Step { opening: None, body: self.error_event(&error), ending: Some(Ending::Failed(error)) }
            }
            _ => Step { ending: Some(Ending::Severed(error)), ..Step::default() },
        }
    }

    /// How the answer ended if its closing event has been seen. Clients often hang up right after that.
    pub fn ending_so_far(&mut self) -> Option<Ending> {
        (self.tally.closed || self.tally.engine_error.is_some()).then(|| self.stream_ending())
    }

    /// Pieces of output so far: about one token each.
    pub fn tokens_seen(&self) -> u64 {
        self.tally.tokens
    }

    /// Nothing is charged for a request that an engine refused or never saw.
    pub fn usage(&self) -> Usage {
        match self.body {
            Body::EngineError { .. } | Body::Unreachable => Usage::default(),
            _ => {
                let usage = self.tally.reported.settle(self.complete, self.expected.prompt_tokens, self.tally.tokens);
                Usage { cached: self.expected.cached_tokens.map(|own| own.min(usage.prompt)).or(usage.cached), ..usage }
            }
        }
    }

    fn pass(&mut self, body: Vec<u8>, is_last: bool, now: Time) -> Step {
        (self.last_event, self.complete) = (now, is_last);
        let opening = (!std::mem::replace(&mut self.opened, true)).then_some(Opening::Unchanged);
        Step { opening, body, ending: is_last.then_some(Ending::Complete) }
    }

    fn restate(&self, error: Error) -> Step {
        let opening = Opening::Restated(error.reply(self.expected.api.dialect()));
        Step { opening: Some(opening), body: Vec::new(), ending: Some(Ending::Failed(error)) }
    }

    fn on_events(&mut self, chunk: Vec<u8>, is_last: bool, now: Time) -> Step {
        let Self { body: Body::Events { splitter, held }, tally, expected, .. } = self else { return Step::default() };
        let events_before = tally.events;
        let mut body = splitter.feed(chunk, |event| !(tally.count(event) && expected.withhold_usage));
        let rest = if is_last { splitter.take_rest() } else { Vec::new() };
        // A last event may lack its blank line. If it was cut short instead, it would spoil the error after it.
        let tokens_before_rest = tally.tokens;
        let drop_rest = rest.is_empty() || (tally.count(Event::Whole(&rest)) && expected.withhold_usage);
        let is_whole = tally.closed
            || tally.engine_error.is_some()
            || tally.lost_track
            || tally.finished_choices >= expected.sequences;
        if is_whole && !drop_rest {
            body.extend(rest);
        } else {
            tally.tokens = tokens_before_rest;
        }
        if tally.events != events_before || splitter.is_inside_sent_event() {
            self.last_event = now;
        }

        let mut step = Step::default();
        if let Some(bytes) = tally.engine_error.take_if(|_| !self.opened && tally.tokens == 0) {
            self.body = Body::EngineError { status: engine_error::status_of_event(&bytes), bytes };
            let mut step = self.on_body(Vec::new(), true, now);
            if let Some(Opening::Restated(reply)) = step.opening.take_if(|_| !is_last) {
                step.opening = Some(Opening::Interrupted(reply));
            }
            return step;
        }
        if !self.opened {
            held.append(&mut body);
            let has_begun = tally.tokens > 0 || tally.finished_choices > 0 || is_whole || held.len() > MAX_HELD_BYTES;
            if !has_begun {
                return if is_last { self.restate(Error::Truncated) } else { step };
            }
            (self.opened, step.opening, body) = (true, Some(Opening::Events), std::mem::take(held));
        }
        if is_last && is_whole {
            step.ending = Some(self.stream_ending());
        } else if is_last {
            body.extend(self.error_event(&Error::Truncated));
            step.ending = Some(Ending::Failed(Error::Truncated));
        }
        Step { body, ..step }
    }

    fn stream_ending(&mut self) -> Ending {
        self.complete = self.tally.engine_error.is_none();
        match &self.tally.engine_error {
            Some(data) => {
                Ending::EngineError { status: engine_error::status_of_event(data), code: "engine_stream_error" }
            }
            None => Ending::Complete,
        }
    }

    fn error_event(&self, error: &Error) -> Vec<u8> {
        let is_mid_event = matches!(&self.body, Body::Events { splitter, .. } if splitter.is_inside_sent_event());
        [if is_mid_event { &b"\n\n"[..] } else { b"" }, &error.event(self.expected.api)].concat()
    }
}
