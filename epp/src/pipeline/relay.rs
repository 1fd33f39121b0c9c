//! Relay delivery: the picker calls the engine, retries on another replica if that engine fails, and writes the
//! response itself.

use std::{borrow::Cow, net::SocketAddr, pin::pin, sync::Arc, time::Duration};

use futures_util::future::OptionFuture;
use http::{HeaderMap, HeaderName, header, response::Parts};
use llmgw_epp_core::{
    Error, Time,
    dispatch::{FailedAttempt, Grant, Outcome},
    request::{Head, Request},
    response::{Adjustments, Deadlines, Ending, EngineHead, EngineWork, Relay, Remedy, Retry, RetryPolicy, Step},
};

use super::{
    Admitted, Context, EarlyExit, Mode, admit,
    attempt::{Attempt, engine_headers},
    prefill::{self, PrefillCall},
};
use crate::{
    engine_call::{EngineCall, EngineEvent},
    relay_memory::MemoryReservation,
};

/// The time limit for an engine to count a prompt's tokens.
const COUNT_TIMEOUT: Duration = Duration::from_secs(10);

pub(super) fn is_chosen(cx: &Context, Admitted { request, head, grant, .. }: &Admitted) -> bool {
    // Once a keep-alive has begun the response, Envoy can no longer call an engine.
    if grant.replicas[0].needs_relay() || cx.writer.has_begun() {
        return true;
    }
    // Only Relay can resend a request with a different cap on output tokens, if the engine refuses the first cap.
    let is_wanted = grant.is_relayed
        || Adjustments::may_be_needed(request, grant)
        || cx.billing.cap_for(request, grant).is_some_and(|cap| cap.may_be_refused);
    is_wanted
        && cx.ext.mode() == Mode::OwnEnvoy
        && cx.hub.relay_memory.can_admit(&head.caller.tenant, request.bytes().len())
}

pub(super) async fn run(cx: &mut Context, admitted: Box<Admitted>) -> Result<(), EarlyExit> {
    let (mut relayed, mut current) = RelayedRequest::begin(cx, admitted);
    loop {
        let step = current.next_step(cx).await?;
        let (step, retry) = relayed.filter(cx, step, &current);
        if relayed.deliver(cx, step, &mut current) {
            return Ok(());
        }
        let Some(retry) = retry else { continue };
        // Boxed, so that the future of a stream that never retries stays small.
        let end = match Box::pin(relayed.retry(cx, *retry, &mut current)).await {
            Ok(()) => continue,
            Err(EarlyExit::Refused(error @ Error::TotalTimeout(_))) => {
                relayed.core.stop(error, &current.attempt.reader)
            }
            Err(EarlyExit::Refused(_)) => relayed.core.give_up(&current.attempt.reader),
            Err(other) => return Err(other),
        };
        cx.end_lease();
        relayed.deliver(cx, end, &mut current);
        return Ok(());
    }
}

/// The state of a relayed request that lasts across its attempts.
struct RelayedRequest {
    core: Relay,
    head: Head,
    /// The model that the request queued for.
    model: Arc<str>,
    reservation: MemoryReservation,
}

/// An attempt, with the picker's calls to engines for it. Dropping it cancels the calls.
struct RelayAttempt {
    attempt: Attempt,
    call: EngineCall,
    /// The concurrent prefill call. It runs alongside `call`, whose decode engine waits for the prefill.
    prefill: Option<PrefillCall>,
    /// The prefill replica, if its failure ended the attempt.
    failed_prefill: Option<SocketAddr>,
    /// Set if the attempt failed without crashing an engine, for example because the engine was unreachable.
    failed_without_crash: bool,
}

impl RelayedRequest {
    /// Unboxing `admitted` here keeps it out of the state of a long stream.
    fn begin(cx: &mut Context, admitted: Box<Admitted>) -> (Self, RelayAttempt) {
        let Admitted { request, mut head, model, grant } = *admitted;
        let now = cx.hub.clock.now();
        cx.log.released(&request, now);
        head.removed_headers = Vec::new();
        // The clone is kept for retries, because it has no spare capacity.
        let mut core = Relay::new(request.clone(), cx.hub.settings.clone());
        core.policy.count_prefill(&grant);
        let mut reservation = cx.hub.relay_memory.reservation(&head.caller.tenant);
        reservation.grow_to(core.size());

        let mut relayed = Self { core, head, model, reservation };
        let deadlines = Deadlines::new(&cx.hub.settings.timeouts, request.stream, now);
        let current = relayed.call(cx, request, grant, deadlines);
        (relayed, current)
    }

    fn call(&mut self, cx: &mut Context, request: Request, mut grant: Grant, deadlines: Deadlines) -> RelayAttempt {
        let api = request.api;
        let ticket = cx.lease.as_ref().map(|lease| lease.ticket).unwrap_or_default();
        let content_type = request.content_type();
        let planned = cx.billing.cap_for(self.core.request(), &grant);
        let cap = self.core.adjustments.prepare(&request, &mut grant, planned, cx.hub.settings.routing.inject_usage);
        let cap_left = self.core.begin_attempt(cap);
        cx.writer.set_cap(cap.map(|cap| cap.tokens));
        cx.log.relayed_to(&grant, self.core.policy.resumes());
        cx.hub.dispatch(|dispatcher, now| dispatcher.served_by(ticket, 1, now));

        let is_concurrent = grant.handoff.as_ref().is_some_and(|handoff| handoff.is_concurrent());
        let prefill = if is_concurrent { prefill::call(cx, &request, ticket, &grant, cap_left) } else { None };
        let (mut attempt, body) = Attempt::begin(cx, request, grant, cap_left, deadlines);
        attempt.engine_headers = Some(HeaderMap::new());
        self.observe(cx, attempt.reader.work());

        let mut headers = engine_headers(cx, &self.head.passed);
        let engine_headers = attempt.grant.engine_headers(api, attempt.reader.asks_for_stream());
        for (name, value) in engine_headers.chain([("content-type", content_type)]) {
            if let Ok(value) = value.try_into() {
                headers.insert(name, value);
            }
        }
        let call = cx.hub.upstreams.call(attempt.replica(), api, headers, body);
        RelayAttempt { attempt, call, prefill, failed_prefill: None, failed_without_crash: false }
    }

    /// Records this attempt's `work` on the lease, and the work of the whole response across attempts on the bill.
    fn observe(&self, cx: &mut Context, work: EngineWork) {
        cx.observe(work);
        cx.billing.observe(self.core.work(work));
    }

    /// Returns the part of an attempt's `step` that goes to the client, and the retry if one is due. Ends the response
    /// with an error if it no longer fits in the relay's memory.
    fn filter(&mut self, cx: &Context, step: Step, current: &RelayAttempt) -> (Step, Option<Box<Retry>>) {
        let attempt = &current.attempt;
        if current.failed_without_crash {
            self.core.note_harmless();
        }
        let (step, retry) = self.core.filter(step, &attempt.reader);
        if self.reservation.grow_to(self.core.size()) || step.ending.is_some() {
            return (step, retry);
        }
        if self.core.has_begun() {
            self.reservation.abandon_for(cx.hub.settings.timeouts.idle_wait());
        }
        let end = self.core.stop(Error::Overloaded, &attempt.reader);
        (Step { opening: step.opening.or(end.opening), body: [step.body, end.body].concat(), ending: end.ending }, None)
    }

    /// Accounts for `step` and sends it to the client. Returns whether the response is over.
    fn deliver(&mut self, cx: &mut Context, step: Step, current: &mut RelayAttempt) -> bool {
        let now = cx.hub.clock.now();
        let step = cx.writer.reject_plain_after_keep_alive(step);
        let work = current.attempt.meter(cx, now);
        self.observe(cx, work);
        let is_over = step.ending.is_some();
        let is_complete = || current.attempt.reader.ending_so_far().filter(|ending| *ending == Ending::Complete);
        if let Some(ending) = step.ending.clone().or_else(is_complete) {
            let outcome = self.outcome_of(current).unwrap_or(Outcome::of(&ending));
            cx.conclude(&ending, current.attempt.engine_status, outcome);
            if let Some(refused) = self.core.adjustments.rejected_additions().filter(|_| ending == Ending::Complete) {
                cx.hub.dispatch(|dispatcher, _| dispatcher.additions_refused(current.attempt.ticket, refused));
            }
        }
        cx.journal_progress(now);
        current.attempt.send(cx, step, now);
        if is_over {
            cx.end_lease();
        } else if cx.writer.has_begun() {
            // The headers have been sent, and keeping them would keep the connection's read buffer alive.
            current.attempt.engine_headers = Some(HeaderMap::new());
        }
        is_over
    }

    /// Returns the outcome of an ended attempt for its replica's health. A failure of the prefill replica does not
    /// count against the decode replica.
    fn outcome_of(&self, current: &RelayAttempt) -> Option<Outcome> {
        current.failed_prefill.map(|_| Outcome::NoVerdict).or(self.core.outcome())
    }

    /// Starts the next attempt. A retry with a remedy resends an adjusted request to the same replica. Any other retry
    /// queues again, so that the pick uses the fleet's current state. If this fails, the client gets the last attempt's
    /// error, unless the total timeout has passed.
    async fn retry(&mut self, cx: &mut Context, retry: Retry, current: &mut RelayAttempt) -> Result<(), EarlyExit> {
        current.call = EngineCall::Closed;
        current.prefill = None;
        let deadlines = current.attempt.reader.deadlines();
        if let Some(remedy) = retry.remedy {
            let grant = current.attempt.grant.clone();
            if let Remedy::CountPrompt(refused) = remedy {
                let count = self.count_prompt(cx, &grant).await?;
                if !self.core.adjustments.lower_cap(refused, count.as_deref(), &retry.request) {
                    return Err(Error::EngineUnreachable.into());
                }
            }
            *current = self.call(cx, retry.request, grant, deadlines.again(cx.hub.clock.now()));
            return Ok(());
        }
        if let Some((lease, outcome)) = cx.lease.as_mut().zip(self.outcome_of(current)) {
            lease.outcome = outcome;
        }
        cx.end_lease();

        let replica = current.attempt.replica();
        let failed = current.failed_prefill.unwrap_or(replica.address);
        self.core.policy.after_failure(failed, retry.made_progress, &mut self.head.caller);
        if self.core.has_begun() {
            let model =
                RetryPolicy::restrict_to_model(replica, &current.attempt.grant.served_model, &mut self.head.caller);
            self.model = model.ok_or(Error::Truncated)?;
        } else {
            self.core.adjustments = Adjustments::default();
        }
        let grant = admit::find_another(cx, &self.model, &retry.request, &self.head, deadlines.end()).await?;
        if !self.core.policy.allows(&grant) {
            return Err(Error::EngineUnreachable.into());
        }
        *current = self.call(cx, retry.request, grant, deadlines.again(cx.hub.clock.now()));
        Ok(())
    }

    /// Asks the granted engine to count the prompt's tokens, and returns its response if it gives one.
    async fn count_prompt(&self, cx: &mut Context, grant: &Grant) -> Result<Option<Vec<u8>>, EarlyExit> {
        let Some((api, body)) = self.core.request().for_counting(&grant.engine_model) else { return Ok(None) };
        let call = cx.hub.upstreams.call(&grant.replicas[0], api, engine_headers(cx, &self.head.passed), body);
        let response = cx.ext.wait_for(pin!(call.read_whole()), cx.hub.clock.now() + COUNT_TIMEOUT).await?;
        Ok(response.and_then(Result::ok))
    }
}

/// An event from one of an attempt's calls.
enum CallEvent {
    Engine(EngineEvent),
    Prefill(Result<Vec<u8>, Outcome>),
}

impl RelayAttempt {
    /// Waits for the next part of the engine's response, or for a timeout.
    async fn next_step(&mut self, cx: &mut Context) -> Result<Step, EarlyExit> {
        let wakeup = self.attempt.next_wakeup(cx);
        let next_event = {
            let next_event = pin!(async {
                tokio::select! {
                    biased;
                    event = self.call.next() => CallEvent::Engine(event),
                    Some(response) = OptionFuture::from(self.prefill.as_mut()) => CallEvent::Prefill(response),
                }
            });
            cx.ext.wait_for(next_event, wakeup).await
        };
        Ok(match next_event {
            Ok(Some(CallEvent::Engine(event))) => self.on_engine_event(cx, event, cx.hub.clock.now()),
            Ok(Some(CallEvent::Prefill(response))) => self.on_prefill(response.err()),
            Ok(None) => self.attempt.on_time(cx),
            Err(EarlyExit::Refused(error)) => self.attempt.reader.interrupt(error),
            Err(other) => return Err(other),
        })
    }

    fn on_engine_event(&mut self, cx: &Context, event: EngineEvent, now: Time) -> Step {
        match event {
            EngineEvent::Chunk { bytes, is_last } => self.attempt.reader.on_body(bytes, is_last, now),
            EngineEvent::Head(head) => self.on_head(*head, now),
            EngineEvent::NoResponse(error) => {
                self.failed_without_crash = error.is_unreachable();
                if self.failed_without_crash {
                    let engine = self.attempt.replica().address;
                    cx.hub
                        .dispatch(|dispatcher, now| dispatcher.attempt_failed(engine, FailedAttempt::Unreachable, now));
                }
                self.attempt.reader.on_head(EngineHead::UNREACHABLE, true, now)
            }
            EngineEvent::BodyError => self.attempt.reader.interrupt(Error::Truncated),
        }
    }

    fn on_head(&mut self, head: Parts, now: Time) -> Step {
        let [content_type, content_encoding, retry_after] =
            [header::CONTENT_TYPE, header::CONTENT_ENCODING, header::RETRY_AFTER]
                .map(|name| joined(&head.headers, name));
        let engine_head = EngineHead {
            content_encoding: &content_encoding,
            retry_after: &retry_after,
            ..EngineHead::new(head.status.as_u16(), &content_type)
        };
        let step = self.attempt.reader.on_head(engine_head, false, now);
        self.attempt.engine_status = head.status.as_u16();
        self.attempt.engine_headers = Some(head.headers);
        step
    }

    fn on_prefill(&mut self, failure: Option<Outcome>) -> Step {
        self.prefill = None;
        // An invalid request is also refused by the decode replica, which then reports the error.
        if failure.is_none_or(|outcome| outcome == Outcome::NoVerdict) || self.attempt.has_shown_tokens() {
            return Step::default();
        }
        self.failed_without_crash = !matches!(failure, Some(Outcome::Fault | Outcome::TimedOut));
        self.failed_prefill = self.attempt.grant.handoff.as_ref().map(|handoff| handoff.replica.address);
        self.attempt.reader.interrupt(Error::EngineUnreachable)
    }
}

fn joined(headers: &HeaderMap, name: HeaderName) -> Cow<'_, str> {
    super::ext_proc::join_values(headers.get_all(name).into_iter().map(|value| value.as_bytes()))
}
