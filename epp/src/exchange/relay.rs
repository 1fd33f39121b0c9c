//! Relay delivery: the picker calls the engine, and another if that one fails, and writes the response itself.

use std::{net::SocketAddr, sync::Arc};

use futures_util::future::OptionFuture;
use http::{HeaderMap, HeaderName, HeaderValue, header, response::Parts};
use llmgw_epp_core::{
    Error,
    dispatch::{Grant, Outcome, Ticket},
    request::{Caller, Head, Request},
    response::{EngineHead, Expectation, Opening, Relay, Reply, Retry, Step},
    trace_context::{PARENT_HEADER, STATE_HEADER},
};
use llmgw_tenancy::secret::Hash;

use super::{
    Exchange, Phase, Received,
    answer::Answer,
    intake::Halt,
    prefill::{self, PrefillCall},
    wire,
};
use crate::{
    engine_call::{EngineCall, Heard},
    hub::{Hub, Lease},
    relay_room::Share,
};

/// An engine's headers that describe its connection, or that are ours to set.
const WITHHELD: [&str; 8] =
    ["connection", "keep-alive", "transfer-encoding", "content-length", "upgrade", "trailer", "server", "x-request-id"];

pub(super) struct Relayed {
    pub(super) core: Relay,
    call: EngineCall,
    /// Runs beside `call`, which waits for it.
    prefill: Option<PrefillCall>,
    /// Set if that is why the attempt has failed.
    failed_prefill: Option<SocketAddr>,
    /// It waits until what the failed attempt wrote has left.
    retry: Option<Box<Retry>>,
    /// The one that it queued for, which a spent budget may have chosen.
    model: Arc<str>,
    caller: Caller,
    keys: [Option<Hash>; 2],
    headers: HeaderMap,
    /// The engine's, until the response has begun.
    answer_headers: HeaderMap,
    /// Replicas that were tried and added nothing, since the last one that did.
    fruitless: Vec<SocketAddr>,
    share: Share,
}

impl Relayed {
    /// What the current attempt says of the replica that was to answer, once it has ended.
    pub(super) fn outcome(&self) -> Option<Outcome> {
        self.failed_prefill.map(|_| Outcome::NoVerdict).or(self.core.outcome())
    }
}

impl Exchange {
    pub(super) fn can_relay(&self, grant: &Grant, request: &Request) -> bool {
        let fits = || self.hub.relay_room.welcomes(request.bytes().len());
        grant.replicas[0].needs_relay() || (grant.is_relayed && self.hub.destinations.is_none() && fits())
    }

    pub(super) fn is_relaying(&self) -> bool {
        matches!(&self.phase, Phase::Answering(answer) if answer.relayed.is_some())
    }

    fn call_prefill_beside(&self, request: &Request, lease: &Lease, grant: &Grant) -> Option<PrefillCall> {
        grant.handoff.as_ref().filter(|handoff| handoff.is_concurrent())?;
        prefill::call(&self.hub, request, lease, grant, self.engine_headers(Vec::new()))
    }

    pub(super) fn begin_relay(
        &mut self,
        request: Request,
        model: Arc<str>,
        head: Head,
        lease: Lease,
        grant: Grant,
    ) -> Phase {
        let (settings, headers) = (self.hub.settings.clone(), self.engine_headers(head.passed));
        let prefill = self.call_prefill_beside(&request, &lease, &grant);
        // The copy is the one to keep, since it has no spare room.
        let core = Relay::new(request.clone(), settings.clone());
        let (body, expected) = self.for_engine(request, &grant);
        let mut share = self.hub.relay_room.share();
        share.grow_to(core.size());
        let call = call_replica(&self.hub, &grant, expected, &headers, body);
        self.note_attempt(lease.ticket, grant);
        let relayed = Relayed {
            core,
            call,
            prefill,
            failed_prefill: None,
            retry: None,
            model,
            caller: head.caller,
            keys: head.keys,
            headers,
            answer_headers: HeaderMap::new(),
            fruitless: Vec::new(),
            share,
        };
        let mut answer =
            Answer::new(Reply::new(expected, &settings.timeouts, self.hub.clock.now()), lease, expected.sequences);
        (answer.relayed, self.record.resumes) = (Some(relayed.into()), Some(0));
        Phase::Answering(answer.into())
    }

    pub(super) fn engine_headers(&self, mut passed: Vec<(String, String)>) -> HeaderMap {
        passed.push(("x-request-id".into(), self.record.request_id.clone()));
        if let Some(context) = &self.record.context {
            passed.retain(|(name, _)| name != PARENT_HEADER && (name != STATE_HEADER || context.client_span.is_some()));
            passed.push((PARENT_HEADER.into(), context.engine_header()));
        }
        let valid = passed
            .into_iter()
            .filter_map(|(name, value)| Some((HeaderName::try_from(name).ok()?, value.try_into().ok()?)));
        valid.chain([(header::CONTENT_TYPE, HeaderValue::from_static("application/json"))]).collect()
    }

    /// The record's grant lists the replicas that were tried.
    fn note_attempt(&mut self, ticket: Ticket, mut grant: Grant) {
        self.hub.dispatch(|dispatcher, now| dispatcher.served_by(ticket, 1, now));
        grant.replicas.truncate(1);
        grant.replicas.splice(..0, self.record.grant.take().into_iter().flat_map(|earlier| earlier.replicas));
        (self.record.attempts, self.record.grant) = (grant.replicas.len(), Some(grant));
    }

    /// Handles one piece of the engine's answer, or the lack of one.
    pub(super) async fn hear_engine(&mut self) {
        let Phase::Answering(answer) = &mut self.phase else { return };
        let Answer { reply, relayed: Some(relayed), engine_status, retry_after, .. } = &mut **answer else { return };
        if let Some(retry) = relayed.retry.take() {
            // Boxed, so that a stream that never fails does not carry its state.
            return Box::pin(self.try_another(*retry)).await.unwrap_or_else(|halt| self.make_way(halt));
        }
        let (deadline, lateness) = reply.deadline();
        let heard = tokio::select! {
            biased;
            received = self.inbox.receive(&self.hub, deadline) => match received {
                Received::Late => Err(lateness),
                Received::Interrupted => Err(Error::ShuttingDown),
                Received::Closed => return self.conclude(None),
                Received::Message(message) => return self.make_way(Halt::Overtaken(message.request.map(Box::new))),
            },
            heard = relayed.call.next() => Ok(heard),
            Some(answer) = OptionFuture::from(relayed.prefill.as_mut()) => {
                relayed.prefill = None;
                // A request that is at fault is refused by the decode too.
                if matches!(answer, Ok(_) | Err(Outcome::NoVerdict)) || reply.tokens_seen() > 0 {
                    return;
                }
                relayed.failed_prefill = self.record.prefill().map(|replica| replica.address);
                Err(Error::EngineUnreachable)
            }
        };
        let now = self.hub.clock.now();
        let step = match heard {
            Ok(Heard::Chunk { bytes, is_last }) => reply.on_body(bytes, is_last, now),
            Ok(Heard::Head(head)) => {
                let step = reply.on_head(engine_head(&head), false, now);
                (*engine_status, *retry_after) = (head.status.as_u16(), text(&head, "retry-after").parse().ok());
                relayed.answer_headers = head.headers;
                step
            }
            Ok(Heard::Unreachable) => {
                let engine = self.record.replica().map(|replica| replica.address);
                engine
                    .into_iter()
                    .for_each(|engine| self.hub.dispatch(|dispatcher, now| dispatcher.connection_failed(engine, now)));
                reply.on_head(
                    EngineHead { status: 503, content_type: "", is_compressed: false, from_engine: false },
                    true,
                    now,
                )
            }
            Ok(Heard::BrokeOff) => reply.interrupt(Error::Truncated),
            Err(error) => reply.interrupt(error),
        };
        let (mut step, mut retry) = relayed.core.filter(step, reply);
        if !relayed.share.grow_to(relayed.core.size()) && step.ending.is_none() {
            if relayed.core.has_begun() {
                relayed.share.abandon_for(self.hub.settings.timeouts.idle);
            }
            let end = relayed.core.stop(Error::Overloaded);
            (step, retry) =
                (Step { opening: step.opening.or(end.opening), body: [step.body, end.body].concat(), ..end }, None);
        }
        relayed.retry = retry.map(Box::new);
        self.count_tokens(now);
        self.send_relayed(step);
    }

    /// Goes through the queue again, so that the pick is made on the fleet as it is now.
    async fn try_another(&mut self, Retry { request, was_fruitful }: Retry) -> Result<(), Halt> {
        let (Phase::Answering(answer), Some(failed)) =
            (&mut self.phase, self.record.replica().map(|replica| replica.address))
        else {
            return Err(Error::Truncated.into());
        };
        let relayed = answer.relayed.as_mut().ok_or(Error::Truncated)?;
        (relayed.call, relayed.prefill, answer.lease.usage) = (EngineCall::Over, None, answer.reply.usage());
        answer.lease.outcome = relayed.outcome().unwrap_or(answer.lease.outcome);
        let failed = relayed.failed_prefill.unwrap_or(failed);
        answer.lease.end();
        if was_fruitful {
            relayed.fruitless.clear()
        } else {
            relayed.fruitless.push(failed)
        }
        if relayed.caller.pin.is_none() {
            relayed.caller.avoided.retain(|earlier| *earlier != failed);
            relayed.caller.avoided.push(failed);
        }
        let (mut caller, mut model, keys) = (relayed.caller.clone(), relayed.model.clone(), relayed.keys);
        let (fruitless, (deadline, lateness)) = (relayed.fruitless.clone(), answer.reply.final_deadline());
        // Another model cannot go on with this one's text, and a provider's may be another.
        if relayed.core.has_begun() {
            if self.record.replica().is_some_and(|replica| replica.provider.is_some()) {
                return Err(Error::Truncated.into());
            }
            caller.may_leave = false;
            (model, caller.fallbacks) = (self.record.served_model().into(), Some(Vec::new()));
        }

        let first_wait = (self.record.queued, self.record.trace.take());
        let granted = tokio::time::timeout_at(
            self.hub.clock.instant(deadline),
            self.find_replica(&model, &request, &caller, &keys),
        )
        .await;
        (self.record.queued, self.record.trace) = first_wait;
        let Ok(granted) = granted else {
            self.leave_queue();
            return Err(lateness.into());
        };
        let (lease, grant) = granted?;
        let prefill = self.call_prefill_beside(&request, &lease, &grant);
        let (body, expected) = self.for_engine(request, &grant);
        if fruitless.contains(&grant.replicas[0].address) {
            return Err(Error::EngineUnreachable.into());
        }
        let Phase::Answering(answer) = &mut self.phase else { return Ok(()) };
        let reply = answer.reply.again(expected, &self.hub.settings.timeouts, self.hub.clock.now());
        (answer.reply, answer.lease, answer.retry_after, answer.tokens_reported) = (reply, lease, None, 0);
        let relayed = answer.relayed.as_mut().ok_or(Error::Truncated)?;
        relayed.core.begin_attempt();
        (relayed.prefill, relayed.failed_prefill) = (prefill, None);
        relayed.call = call_replica(&self.hub, &grant, expected, &relayed.headers, body);
        self.record.resumes = Some(relayed.core.resumes());
        let ticket = answer.lease.ticket;
        self.note_attempt(ticket, grant);
        Ok(())
    }

    fn send_relayed(&mut self, Step { opening, body, ending }: Step) {
        if let Some(opening) = opening {
            self.record.has_begun = true;
            let mut edits = self.gateway_headers();
            edits.set("x-llmgw-delivery", "relay");
            match opening {
                Opening::Restated(error) | Opening::Interrupted(error) => {
                    return self.replace_answer(error, edits, ending);
                }
                Opening::Unchanged => edits.set("content-length", body.len().to_string()),
                Opening::Events => self.hub.history.add(self.record.clone()),
            }
            let Phase::Answering(answer) = &mut self.phase else { return };
            let engines =
                answer.relayed.as_mut().map(|relayed| std::mem::take(&mut relayed.answer_headers)).unwrap_or_default();
            let is_ours = |name: &str| {
                WITHHELD.contains(&name) || name.starts_with("x-llmgw-") || name.starts_with("x-ratelimit-")
            };
            for (name, value) in engines.iter().filter(|(name, _)| !is_ours(name.as_str())) {
                edits.set(name.as_str(), value.as_bytes());
            }
            edits.set(":status", answer.engine_status.to_string());
            self.send(wire::relayed_headers(edits));
        }
        if ending.is_some() || !body.is_empty() {
            self.send_body(wire::relayed_body(body, ending.is_some()));
        }
        self.after_sending(ending);
    }

    /// No other engine will be tried.
    fn make_way(&mut self, halt: Halt) {
        match (halt, &mut self.phase) {
            (Halt::Refused(error), Phase::Answering(answer)) => {
                let end = answer.relayed.as_mut().map(|relayed| match error {
                    Error::TotalTimeout(_) => relayed.core.stop(error),
                    _ => relayed.core.give_up(),
                });
                self.send_relayed(end.unwrap_or_default());
            }
            (Halt::Overtaken(message), _) => {
                self.conclude(None);
                self.phase = self.echo(message.map(|message| *message));
            }
            _ => {}
        }
    }
}

fn call_replica(hub: &Hub, grant: &Grant, expected: Expectation, headers: &HeaderMap, body: Vec<u8>) -> EngineCall {
    let (replica, api) = (&grant.replicas[0], expected.api);
    if let Some(provider) = &replica.provider {
        return EngineCall::AskingProvider(hub.providers.call(&provider.name, api, body));
    }
    let (mut headers, own) = (headers.clone(), grant.engine_headers(api, expected.stream));
    headers.extend(own.filter_map(|(name, value)| Some((HeaderName::from_static(name), value.try_into().ok()?))));
    EngineCall::start(replica.address, api.path(), headers, body, &hub.settings.timeouts)
}

fn engine_head(head: &Parts) -> EngineHead<'_> {
    let is_compressed = !matches!(text(head, "content-encoding"), "" | "identity");
    EngineHead {
        status: head.status.as_u16(),
        content_type: text(head, "content-type"),
        is_compressed,
        from_engine: true,
    }
}

fn text<'a>(head: &'a Parts, name: &str) -> &'a str {
    head.headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default()
}
