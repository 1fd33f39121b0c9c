//! Joins the attempts of a relayed request, on one engine or several, into one response.

use std::sync::Arc;

use llmgw_config::Settings;

use super::{
    Adjustments, Ending, EngineWork, Opening, Remedy, ResponseReader, RetryPolicy, Step, Usage, retry::Failure,
    transcript::Transcript,
};
use crate::{
    Error, ErrorReply,
    dispatch::Outcome,
    request::{Continuation, Request},
    tenancy::Cap,
};

/// The state of one relayed request across its attempts. It decides whether to retry, resume or give up.
#[derive(Debug)]
pub struct Relay {
    pub policy: RetryPolicy,
    pub adjustments: Adjustments,
    request: Request,
    settings: Arc<Settings>,
    /// The gateway's output cap for the whole response, across all attempts.
    cap: Option<Cap>,
    mode: ResponseMode,
    transcript: Transcript,
    /// The size of the response in bytes, whether sent or buffered.
    size: usize,
    /// The usage of the output that earlier attempts have sent to the client. The prompt is counted once.
    delivered: Usage,
    /// The outcome of the current attempt once it has ended, whatever the client is told.
    outcome: Option<Outcome>,
    /// The current attempt has failed, but not because an engine crashed or hung.
    failed_without_crash: bool,
    /// How the latest attempt ended, and the error reply to use if the client has been sent nothing yet.
    failure: Option<(Ending, Option<Box<ErrorReply>>)>,
}

#[derive(Debug)]
enum ResponseMode {
    Unknown,
    /// The client has been sent its first events.
    Stream,
    /// A non-streaming response is buffered until it is complete, so that the request can be retried if it is cut off.
    Whole(Vec<u8>),
}

/// Asks the caller to send `request` again. If that is impossible, it must call [`Relay::give_up`].
#[derive(Debug)]
pub struct Retry {
    pub request: Request,
    /// Whether the failed attempt sent any output to the client.
    pub made_progress: bool,
    /// Set if no replica is at fault, and the same one will take the request once it is adjusted.
    pub remedy: Option<Remedy>,
}

/// What the relay does after an attempt has ended.
enum NextAction {
    Retry(Box<Retry>),
    /// The response is complete, except perhaps for its closing events.
    Complete,
    GiveUp,
}

impl Relay {
    pub fn new(request: Request, settings: Arc<Settings>) -> Self {
        Self {
            policy: RetryPolicy::new(&settings),
            adjustments: Adjustments::default(),
            request,
            settings,
            cap: None,
            mode: ResponseMode::Unknown,
            transcript: Transcript::default(),
            size: 0,
            delivered: Usage::default(),
            outcome: None,
            failed_without_crash: false,
            failure: None,
        }
    }

    /// The request as its client sent it.
    pub fn request(&self) -> &Request {
        &self.request
    }

    /// Starts a new attempt. `cap` limits the whole response, and the result is the part of it that remains for this
    /// attempt.
    pub fn begin_attempt(&mut self, cap: Option<Cap>) -> Option<u64> {
        if self.delivered.completion > self.transcript.history.carried_tokens {
            self.policy.note_resume();
        }
        self.transcript.begin_attempt(self.delivered.completion);
        self.outcome = None;
        self.failed_without_crash = false;
        self.cap = cap;
        if matches!(self.mode, ResponseMode::Whole(_)) {
            self.mode = ResponseMode::Unknown;
            self.size = 0;
        }
        cap.map(|cap| cap.tokens.saturating_sub(self.delivered.completion).max(1))
    }

    /// Notes that the current attempt failed without harming an engine: it could not connect, or its prefill was
    /// refused.
    pub fn note_harmless(&mut self) {
        self.failed_without_crash = true;
    }

    /// Takes a step from the current attempt's `reader`. Returns what to send to the client, and the retry if one is
    /// due.
    pub fn filter(&mut self, step: Step, reader: &ResponseReader) -> (Step, Option<Box<Retry>>) {
        self.size += step.body.len();
        let limit = self.settings.relay.max_response_bytes;
        if self.size > limit.0 {
            return (self.stop(Error::ResponseTooLarge(limit), reader), None);
        }
        let mut sent = Step::default();
        let mut refusal = None;
        match (step.opening, &self.mode) {
            (Some(Opening::Error(error)), _) => refusal = Some(error),
            (Some(Opening::Plain), ResponseMode::Stream) => return (self.stop(Error::Truncated, reader), None),
            (Some(Opening::Plain), _) => self.mode = ResponseMode::Whole(Vec::new()),
            (Some(Opening::Events), ResponseMode::Unknown) => {
                self.mode = ResponseMode::Stream;
                sent.opening = Some(Opening::Events);
            }
            _ => {}
        }
        match &mut self.mode {
            ResponseMode::Whole(held) if held.is_empty() => *held = step.body,
            ResponseMode::Whole(held) => held.extend(step.body),
            _ => sent.body = self.transcript.pass(step.body, step.ending.is_some()),
        }
        let ending =
            step.ending.or_else(|| self.transcript.history.error.as_ref().and_then(|_| reader.ending_so_far()));
        let Some(ending) = ending else { return (sent, None) };

        let end = match self.end_attempt(ending, refusal, reader) {
            NextAction::Retry(retry) => return (sent, Some(retry)),
            NextAction::Complete => self.complete(reader),
            NextAction::GiveUp => self.give_up(reader),
        };
        let body = if sent.body.is_empty() { end.body } else { [sent.body, end.body].concat() };
        (Step { opening: sent.opening.or(end.opening), body, ending: end.ending }, None)
    }

    fn end_attempt(&mut self, ending: Ending, refusal: Option<Box<ErrorReply>>, reader: &ResponseReader) -> NextAction {
        let made_progress = self.has_begun() && reader.has_responded();
        if made_progress {
            self.delivered = self.usage(reader.usage());
        }
        let is_whole = ending == Ending::Complete || self.transcript.history.finished_choices >= self.request.sequences;
        let fixable = refusal.as_deref().filter(|_| !self.has_begun());
        let remedy = fixable.and_then(|refusal| self.adjustments.remedy(refusal, &self.request));
        let failure = Failure {
            ending: &ending,
            has_begun: self.has_begun(),
            made_progress,
            failed_without_crash: self.failed_without_crash,
        };
        let may_retry = self.policy.allows_retry(failure);

        let outcome = if self.failed_without_crash { Outcome::TurnedAway } else { Outcome::of(&ending) };
        self.outcome = Some(outcome);
        // When an engine rejects a resume, the failure that interrupted the stream is the more useful one to report.
        let keeps_earlier_failure =
            self.has_begun() && !made_progress && self.failure.is_some() && outcome == Outcome::NoVerdict;
        if !keeps_earlier_failure {
            self.failure = Some((ending, refusal));
        }

        let retry = |request, remedy| NextAction::Retry(Retry { request, made_progress, remedy }.into());
        if is_whole {
            return NextAction::Complete;
        }
        if remedy.is_some() {
            return retry(self.request.clone(), remedy);
        }
        if !may_retry {
            return NextAction::GiveUp;
        }
        if !self.has_begun() {
            return retry(self.request.clone(), None);
        }
        match self.continuation() {
            None => NextAction::GiveUp,
            Some(Continuation::CapReached) => NextAction::Complete,
            Some(Continuation::Body(body)) => {
                match Request::read(self.request.api, body, &self.settings.limits.allowed_media_hosts) {
                    Ok(request) => retry(request, None),
                    Err(_) => NextAction::GiveUp,
                }
            }
        }
    }

    fn continuation(&self) -> Option<Continuation> {
        let tokens = self.delivered.completion;
        let history = &self.transcript.history;
        if history.has_non_text || tokens == 0 {
            return None;
        }
        let continuation = self.request.continuation(&history.text.concat(), tokens)?;
        Some(if self.cap.is_some_and(|cap| tokens >= cap.tokens) { Continuation::CapReached } else { continuation })
    }

    /// Tells the client how the last attempt failed.
    pub fn give_up(&mut self, reader: &ResponseReader) -> Step {
        let (ending, refusal) = self.failure.take().unwrap_or((Ending::Failed(Error::Truncated), None));
        match (&self.mode, self.transcript.history.error.take(), refusal, ending) {
            (ResponseMode::Stream, Some(event), _, ending) => Step { opening: None, body: event, ending: Some(ending) },
            (ResponseMode::Unknown, _, Some(refusal), ending) => {
                Step { opening: Some(Opening::Error(refusal)), body: Vec::new(), ending: Some(ending) }
            }
            (.., Ending::Failed(error) | Ending::Aborted(error)) => self.stop(error, reader),
            _ => self.stop(Error::Truncated, reader),
        }
    }

    /// Ends the response now, with this error.
    pub fn stop(&self, error: Error, reader: &ResponseReader) -> Step {
        if !self.has_begun() {
            return Step::refusal(error);
        }
        let body = [self.transcript.end_of_event(), &reader.error_event(&error.reply())].concat();
        Step { opening: None, body, ending: Some(Ending::Failed(error)) }
    }

    fn complete(&mut self, reader: &ResponseReader) -> Step {
        let ending = Some(Ending::Complete);
        if let ResponseMode::Whole(held) = &mut self.mode {
            return Step { opening: Some(Opening::Plain), body: std::mem::take(held), ending };
        }
        let usage = self.request.asks_for_usage().then(|| self.usage(reader.usage()));
        Step { opening: None, body: self.transcript.closing(self.request.api, usage), ending }
    }

    /// Returns the usage of the whole response, given that of the current attempt. The prompt is charged once, however
    /// often it was prefilled.
    pub fn usage(&self, attempt: Usage) -> Usage {
        let carried_tokens = self.transcript.history.carried_tokens;
        if carried_tokens == 0 {
            return attempt;
        }
        let estimated = attempt.estimated || attempt == Usage::default();
        let prompt = if estimated {
            self.transcript.history.prompt.unwrap_or(self.delivered.prompt)
        } else {
            attempt.prompt.saturating_sub(carried_tokens)
        };
        // The earlier cached count is kept, because the client is not at fault if the next replica had to prefill
        // again.
        let cached = self.delivered.cached.map(|cached| cached.min(prompt));
        Usage { prompt, cached, completion: carried_tokens + attempt.completion, estimated, ..attempt }
    }

    /// Returns the work done for the whole response, given that of the current attempt.
    pub fn work(&self, attempt: EngineWork) -> EngineWork {
        let carried_tokens = self.transcript.history.carried_tokens;
        let has_responded = carried_tokens > 0 || (attempt.has_responded && self.has_begun());
        // An attempt that failed without any response costs nothing, even if the client then leaves.
        if !self.has_begun() && self.outcome.is_some_and(|outcome| outcome != Outcome::Completed) {
            return EngineWork::default();
        }
        let hidden = attempt.hidden.filter(|_| self.outcome.is_none());
        EngineWork {
            usage: self.usage(attempt.usage),
            has_responded,
            hidden,
            max_output: carried_tokens + attempt.max_output,
        }
    }

    /// The bytes that the picker holds for this request, or that may be buffered in Envoy.
    pub fn size(&self) -> usize {
        self.request.bytes().len() + self.size
    }

    pub fn outcome(&self) -> Option<Outcome> {
        self.outcome
    }

    pub fn has_begun(&self) -> bool {
        matches!(self.mode, ResponseMode::Stream)
    }
}

#[cfg(test)]
mod tests;
