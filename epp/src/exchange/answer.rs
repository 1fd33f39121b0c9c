//! From a request's release to the end of its answer.

use std::time::Duration;

use envoy_types::pb::envoy::service::ext_proc::v3::{ProcessingRequest, processing_request::Request as Message};
use llmgw_epp_core::{
    Error, ErrorReply, Time,
    dispatch::Outcome,
    response::{Ending, EngineHead, Opening, Reply, Step, Usage},
};
use tonic::Status;

use super::{
    Exchange, Phase, Received, extension,
    relay::Relayed,
    wire::{self, HeaderEdits},
};
use crate::hub::Lease;

pub(super) struct Answer {
    /// These five are of the current attempt.
    pub(super) reply: Reply,
    pub(super) lease: Lease,
    pub(super) engine_status: u16,
    /// The engine's own advice.
    pub(super) retry_after: Option<u32>,
    pub(super) tokens_reported: u64,
    pub(super) relayed: Option<Box<Relayed>>,
    /// When the first token came, and the latest.
    token_times: Option<(Time, Time)>,
    sequences: u32,
}

/// The message with which Envoy ended the engine's response. Ours must end the same way.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Closer {
    Headers,
    Body,
    Trailers,
}

impl Answer {
    pub(super) fn new(reply: Reply, lease: Lease, sequences: u32) -> Self {
        Self {
            reply,
            lease,
            engine_status: 0,
            retry_after: None,
            tokens_reported: 0,
            relayed: None,
            token_times: None,
            sequences,
        }
    }

    fn usage(&self) -> Usage {
        self.relayed.as_ref().map_or(self.reply.usage(), |relayed| relayed.core.usage(self.reply.usage()))
    }

    /// `None` if the tokens came all at once. Sequences run side by side, so each has its share of them.
    fn time_per_token(&self, tokens: u64) -> Option<Duration> {
        let (first, last) = self.token_times.filter(|(first, last)| first < last)?;
        let gaps = (tokens / u64::from(self.sequences.max(1))).saturating_sub(1);
        (last - first).checked_div(gaps.try_into().ok()?)
    }
}

impl Exchange {
    /// Handles one message from Envoy, or the lack of one.
    pub(super) async fn hear_envoy(&mut self) {
        let Phase::Answering(answer) = &mut self.phase else { return };
        let is_buffered = self.inbox.messages.framing.as_ref().is_some_and(|framing| framing.buffers_response());
        let (deadline, lateness) = if is_buffered { answer.reply.final_deadline() } else { answer.reply.deadline() };
        let (step, closer) = match self.inbox.receive(&self.hub, deadline).await {
            Received::Message(message) => self.meter(*message),
            Received::Late => (answer.reply.interrupt(lateness), Closer::Body),
            Received::Interrupted => (answer.reply.interrupt(Error::ShuttingDown), Closer::Body),
            Received::Closed => return self.conclude(None),
        };
        self.deliver(step, closer);
    }

    fn meter(&mut self, message: ProcessingRequest) -> (Step, Closer) {
        let Phase::Answering(answer) = &mut self.phase else { return (Step::default(), Closer::Body) };
        let (now, ticket) = (self.hub.clock.now(), answer.lease.ticket);
        let result = match message.request {
            Some(Message::ResponseHeaders(headers)) => {
                let (attempt, from_engine) = wire::origin(&message.attributes);
                let served = extension::served(message.metadata_context.as_ref());
                let mut listed = self.record.grant.iter().flat_map(|grant| &grant.replicas);
                let attempt = match served.map(|served| listed.position(|replica| replica.address == served)) {
                    None => attempt,
                    Some(Some(index)) => index + 1,
                    // The gateway has fallen back on an engine of its own choice, which may run any model.
                    Some(None) => return (answer.reply.interrupt(Error::EngineUnreachable), Closer::Body),
                };
                self.record.attempts = attempt;
                if attempt > 1 {
                    self.hub.dispatch(|dispatcher, now| dispatcher.served_by(ticket, attempt, now));
                }
                answer.engine_status = wire::header(&headers, ":status").parse().unwrap_or(502);
                answer.retry_after = wire::header(&headers, "retry-after").parse().ok();
                let head = EngineHead {
                    status: answer.engine_status,
                    content_type: wire::header(&headers, "content-type"),
                    is_compressed: !matches!(wire::header(&headers, "content-encoding"), "" | "identity"),
                    from_engine,
                };
                let closer = if headers.end_of_stream { Closer::Headers } else { Closer::Body };
                (answer.reply.on_head(head, headers.end_of_stream, now), closer)
            }
            Some(Message::ResponseBody(chunk)) => {
                (answer.reply.on_body(chunk.body, chunk.end_of_stream, now), Closer::Body)
            }
            Some(Message::ResponseTrailers(_)) => (answer.reply.on_body(Vec::new(), true, now), Closer::Trailers),
            _ => (Step::default(), Closer::Body),
        };
        self.count_tokens(now);
        result
    }

    pub(super) fn count_tokens(&mut self, now: Time) {
        let Phase::Answering(answer) = &mut self.phase else { return };
        let (tokens, ticket) = (answer.reply.tokens_seen() - answer.tokens_reported, answer.lease.ticket);
        if tokens > 0 {
            answer.tokens_reported += tokens;
            answer.token_times.get_or_insert((now, now)).1 = now;
            self.record.ttft.get_or_insert(now.saturating_sub(self.record.arrived));
            self.hub.dispatch(|dispatcher, now| dispatcher.progress(ticket, tokens, now));
        }
    }

    fn deliver(&mut self, step: Step, closer: Closer) {
        let Step { opening, mut body, ending } = step;
        if let Some(opening) = opening {
            self.record.has_begun = true;
            let mut edits = self.gateway_headers();
            match opening {
                Opening::Unchanged => {}
                Opening::Events => {
                    edits.remove("content-length");
                    self.hub.history.add(self.record.clone());
                }
                Opening::Restated(error) if closer != Closer::Headers => {
                    edits.set(":status", error.status.to_string());
                    edits.set("content-length", error.body.len().to_string());
                    self.add_error_headers(&error, &mut edits);
                    edits.remove("content-encoding");
                    body = error.body;
                }
                // This is also the only way to give a body to a response that has none.
                Opening::Restated(error) | Opening::Interrupted(error) => {
                    return self.replace_answer(error, edits, ending);
                }
            }
            self.send(wire::response_headers(edits));
        }
        match (&ending, closer) {
            (Some(Ending::Severed(error)), _) => self.outbox.push(Err(Status::aborted(error.code()))),
            (None, _) if body.is_empty() => {}
            (_, Closer::Headers) => {}
            (_, Closer::Body) => self.send_body(wire::response_body(body, ending.is_some())),
            (_, Closer::Trailers) => {
                self.send_body(wire::response_body(body, false));
                self.send(wire::response_trailers());
            }
        }
        self.after_sending(ending);
    }

    pub(super) fn after_sending(&mut self, ending: Option<Ending>) {
        if ending.is_some() {
            self.conclude(ending);
        } else if let Phase::Answering(answer) = &mut self.phase
            && answer.reply.ending_so_far() == Some(Ending::Complete)
        {
            // A client that has seen the closing event may send its next request before this one has ended.
            let usage = answer.usage();
            self.settle(usage);
        }
    }

    pub(super) fn replace_answer(&mut self, error: ErrorReply, mut edits: HeaderEdits, ending: Option<Ending>) {
        self.add_error_headers(&error, &mut edits);
        self.send(wire::immediate(error.status, edits, error.body));
        self.conclude(ending);
    }

    fn add_error_headers(&self, error: &ErrorReply, edits: &mut HeaderEdits) {
        edits.set_all(&error.headers);
        if let Phase::Answering(answer) = &self.phase
            && let Some(seconds) = answer.retry_after
        {
            edits.set("retry-after", seconds.to_string());
        }
    }

    pub(super) fn gateway_headers(&self) -> HeaderEdits {
        let mut edits = HeaderEdits::default();
        edits.set_all(&self.account.headers);
        if let (Some(grant), Some(replica)) = (&self.record.grant, self.record.replica()) {
            edits.set("x-llmgw-replica", &*replica.name);
            edits.set("x-llmgw-pool", &*replica.pool);
            edits.set("x-llmgw-served-model", &*grant.served_model);
            edits.set("x-llmgw-cache-decision", grant.cache.name());
        }
        self.record.prefill().into_iter().for_each(|replica| edits.set("x-llmgw-prefill-replica", &*replica.name));
        if let Some(trace) = &self.record.trace {
            edits.set("x-llmgw-queue-ms", trace.waited.as_millis().to_string());
        }
        edits
    }

    /// Records how the answer ended, and gives up its place on the replica. `None`: the stream just stopped.
    pub(super) fn conclude(&mut self, ending: Option<Ending>) {
        let Phase::Answering(mut answer) = std::mem::replace(&mut self.phase, Phase::Over) else { return };
        let ending = ending.or_else(|| answer.reply.ending_so_far());
        (self.record.usage, answer.lease.usage) = (answer.usage(), answer.reply.usage());
        self.settle(self.record.usage);
        let Some(ending) = ending else { return };
        answer.lease.outcome =
            answer.relayed.as_ref().and_then(|relayed| relayed.outcome()).unwrap_or(Outcome::of(&ending));
        match ending {
            Ending::Complete => {
                self.record.succeed(answer.engine_status);
                self.record.tpot = answer.time_per_token(self.record.usage.completion);
            }
            Ending::EngineError { status, code } => (self.record.status, self.record.code) = (status, Some(code)),
            Ending::Failed(error) | Ending::Severed(error) => self.record.fail(&error),
        }
    }
}
