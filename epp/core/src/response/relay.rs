//! Makes one answer out of the attempts of several engines, and decides when another is tried.

use std::sync::Arc;

use llmgw_config::Settings;

use super::{Ending, Opening, Reply, Step, Usage, transcript::Transcript};
use crate::{
    Error, ErrorReply,
    dispatch::Outcome,
    request::{Continuation, Request},
};

#[derive(Debug)]
pub struct Relay {
    request: Request,
    settings: Arc<Settings>,
    shape: Shape,
    transcript: Transcript,
    /// Of the answer, whether sent or held.
    size: usize,
    /// Attempts since the last one that added to the answer.
    fruitless: usize,
    resumes: u32,
    /// Of the current attempt once it has ended, whatever the client is told.
    outcome: Option<Outcome>,
    /// How the latest attempt ended, and what a client that has been sent nothing would be told.
    failure: Option<(Ending, Option<ErrorReply>)>,
}

#[derive(Debug)]
enum Shape {
    Unknown,
    /// The client has been sent its headers.
    Stream,
    /// Held until it is complete, so that a cut can still be retried.
    Whole(Vec<u8>),
}

/// Another engine should be sent `request`. If none can be, [`Relay::give_up`].
#[derive(Debug)]
pub struct Retry {
    pub request: Request,
    /// The attempt that failed added to the answer.
    pub was_fruitful: bool,
}

/// What follows an attempt.
enum Sequel {
    Retry(Box<Request>),
    /// At most the closing events are missing.
    Complete,
    GiveUp,
}

impl Relay {
    pub fn new(request: Request, settings: Arc<Settings>) -> Self {
        Self {
            request,
            settings,
            shape: Shape::Unknown,
            transcript: Transcript::default(),
            size: 0,
            fruitless: 0,
            resumes: 0,
            outcome: None,
            failure: None,
        }
    }

    /// Takes what the current attempt's `reply` would send, and returns what the client gets of it.
    pub fn filter(&mut self, step: Step, reply: &mut Reply) -> (Step, Option<Retry>) {
        let (Step { opening, body, mut ending }, mut sent, mut refusal) = (step, Step::default(), None);
        self.size += body.len();
        let limit = self.settings.relay.max_response_bytes;
        if self.size > limit.0 {
            return (self.stop(Error::ResponseTooLarge(limit)), None);
        }
        match (opening, &self.shape) {
            (Some(Opening::Restated(error) | Opening::Interrupted(error)), _) => refusal = Some(error),
            (Some(Opening::Unchanged), Shape::Stream) => return (self.stop(Error::Truncated), None),
            (Some(Opening::Unchanged), _) => self.shape = Shape::Whole(Vec::new()),
            (Some(Opening::Events), Shape::Unknown) => {
                (self.shape, sent.opening) = (Shape::Stream, Some(Opening::Events))
            }
            _ => {}
        }
        match &mut self.shape {
            Shape::Whole(held) => held.extend(body),
            _ => sent.body = self.transcript.pass(body, ending.is_some()),
        }
        let told = &self.transcript.told;
        if ending.is_none() && told.error.is_some() {
            ending = reply.ending_so_far();
        }
        let Some(ending) = ending else { return (sent, None) };
        let is_whole = ending == Ending::Complete || told.finished_choices >= self.request.sequences;
        let sequel = if is_whole { Sequel::Complete } else { self.after_failure(&ending) };
        let was_fruitful = told.tokens > told.carried;
        let (outcome, last) = (Outcome::of(&ending), self.failure.replace((ending, refusal)));
        // The engine that would not go on says less than the one that broke off.
        if matches!(self.shape, Shape::Stream) && !was_fruitful && last.is_some() && outcome == Outcome::NoVerdict {
            self.failure = last;
        }
        self.outcome = Some(outcome);
        self.fruitless = if was_fruitful { 0 } else { self.fruitless + 1 };
        let end = match sequel {
            Sequel::Retry(request) if self.fruitless <= self.settings.routing.retries => {
                return (sent, Some(Retry { request: *request, was_fruitful }));
            }
            Sequel::Complete => self.complete(reply),
            Sequel::Retry(_) | Sequel::GiveUp => self.give_up(),
        };
        sent.body.extend(end.body);
        (Step { opening: sent.opening.or(end.opening), body: sent.body, ending: end.ending }, None)
    }

    fn after_failure(&self, ending: &Ending) -> Sequel {
        let is_stream = matches!(self.shape, Shape::Stream);
        let may_pass = match ending {
            // llama.cpp answers 500 to a request that it does not understand, and so would its peers.
            Ending::EngineError { status, .. } => matches!(status, 429 | 502..) || (*status == 500 && is_stream),
            Ending::Failed(error) | Ending::Severed(error) => matches!(
                error,
                Error::EngineUnreachable | Error::Truncated | Error::FirstTokenTimeout(_) | Error::IdleTimeout(_)
            ),
            Ending::Complete => false,
        };
        let told = &self.transcript.told;
        let has_resumes_left = told.tokens == told.carried || self.resumes < self.settings.relay.max_resumes;
        match is_stream {
            _ if !may_pass => Sequel::GiveUp,
            false => Sequel::Retry(self.request.clone().into()),
            true if told.is_mixed || told.tokens == 0 || !has_resumes_left => Sequel::GiveUp,
            true => match self.request.continuation(&told.text.concat(), told.tokens) {
                None => Sequel::GiveUp,
                Some(Continuation::Spent) => Sequel::Complete,
                Some(Continuation::Body(body)) => {
                    Request::read(self.request.api, body, &self.settings.limits.allowed_media_hosts)
                        .map_or(Sequel::GiveUp, |request| Sequel::Retry(request.into()))
                }
            },
        }
    }

    /// The request of a [`Retry`] is being sent.
    pub fn begin_attempt(&mut self) {
        self.resumes += u32::from(self.transcript.told.tokens > self.transcript.told.carried);
        self.transcript.begin_with_another_engine();
        self.outcome = None;
        if matches!(self.shape, Shape::Whole(_)) {
            (self.shape, self.size) = (Shape::Unknown, 0);
        }
    }

    /// Tells the client how the last attempt failed.
    pub fn give_up(&mut self) -> Step {
        let (ending, refusal) = self.failure.take().unwrap_or((Ending::Failed(Error::Truncated), None));
        let error = match &ending {
            Ending::Failed(error) | Ending::Severed(error) => error.clone(),
            _ => Error::Truncated,
        };
        match (&self.shape, self.transcript.told.error.take(), refusal) {
            (Shape::Stream, Some(event), _) => Step { opening: None, body: event, ending: Some(ending) },
            (Shape::Unknown, _, Some(refusal)) => {
                Step { opening: Some(Opening::Interrupted(refusal)), body: Vec::new(), ending: Some(ending) }
            }
            _ => self.stop(error),
        }
    }

    /// Ends the answer now, with this error.
    pub fn stop(&self, error: Error) -> Step {
        let (opening, body) = match self.shape {
            Shape::Stream => (None, [self.transcript.end_of_event(), &error.event(self.request.api)].concat()),
            _ => (Some(Opening::Interrupted(error.reply(self.request.api.dialect()))), Vec::new()),
        };
        Step { opening, body, ending: Some(Ending::Failed(error)) }
    }

    fn complete(&mut self, reply: &Reply) -> Step {
        let (opening, body) = match &mut self.shape {
            Shape::Whole(held) => (Some(Opening::Unchanged), std::mem::take(held)),
            _ => (
                None,
                self.transcript
                    .closing(self.request.api, self.request.asks_for_usage().then(|| self.usage(reply.usage()))),
            ),
        };
        Step { opening, body, ending: Some(Ending::Complete) }
    }

    /// Of the whole answer, given that of the current attempt. A prompt is charged once, however often it was read.
    pub fn usage(&self, attempt: Usage) -> Usage {
        let (carried, told_prompt) = (self.transcript.told.carried, self.transcript.told.prompt);
        if carried == 0 {
            return attempt;
        }
        let estimated = attempt.estimated || attempt == Usage::default();
        let prompt = if estimated {
            told_prompt.unwrap_or(self.request.prompt_tokens)
        } else {
            attempt.prompt.saturating_sub(carried)
        };
        let cached = attempt.cached.map(|cached| cached.min(prompt));
        Usage { prompt, cached, completion: carried + attempt.completion, estimated }
    }

    /// Bytes that the picker holds for it, or that may be waiting in Envoy.
    pub fn size(&self) -> usize {
        self.request.bytes().len() + self.size
    }

    pub fn outcome(&self) -> Option<Outcome> {
        self.outcome
    }

    pub fn has_begun(&self) -> bool {
        matches!(self.shape, Shape::Stream)
    }

    pub fn resumes(&self) -> u32 {
        self.resumes
    }
}

#[cfg(test)]
mod tests;
