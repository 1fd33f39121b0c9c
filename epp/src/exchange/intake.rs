//! From a request's first header to its release towards an engine.

use std::{sync::Arc, time::Duration};

use envoy_types::pb::envoy::service::ext_proc::v3::{ProcessingRequest, processing_request::Request as Message};
use llmgw_config::Settings;
use llmgw_epp_core::{
    Api, Error, Time,
    dispatch::{Demand, Grant},
    request::{Call, Head, Request, Rewrite},
    response::{Expectation, Reply},
    tenancy::Identity,
    trace_context::{PARENT_HEADER, STATE_HEADER},
};
use llmgw_proto::envoy::MAX_RETRIES_HEADER;
use llmgw_tenancy::Level;
use tokio::sync::oneshot;

use super::{
    Exchange, Phase, Received,
    answer::Answer,
    extension, local,
    tokenize::tokenize,
    wire::{self, HeaderEdits},
};
use crate::hub::Lease;

/// A larger body is read on another thread, so that it does not delay the streams on this one.
const INLINE_BYTES: usize = 1 << 20;
const DISCARD_PATIENCE: Duration = Duration::from_millis(250);
const DISCARD_LIMIT: Duration = Duration::from_secs(5);

/// Why a request goes no further.
pub(super) enum Halt {
    Refused(Error),
    /// Envoy closed the stream, or has begun an answer of its own.
    Overtaken(Option<Box<Message>>),
}

impl From<Error> for Halt {
    fn from(error: Error) -> Self {
        Self::Refused(error)
    }
}

#[derive(Default)]
struct Upload {
    deadline: Time,
    is_complete: bool,
    trailer_names: Option<Vec<String>>,
}

pub(super) fn rewrite_for<'a>(grant: &'a Grant, settings: &Settings) -> Rewrite<'a> {
    Rewrite {
        model: &grant.engine_model,
        inject_usage: settings.routing.inject_usage,
        priority: grant.engine_priority,
        salt: grant.salt,
        more: grant.handoff.as_ref().map_or("", |handoff| &handoff.fields),
    }
}

impl Exchange {
    pub(super) async fn take_in(&mut self) -> Phase {
        let mut upload =
            Upload { deadline: self.record.arrived + self.hub.settings.timeouts.upload, ..Upload::default() };
        match self.serve(&mut upload).await {
            Ok(phase) => phase,
            Err(Halt::Overtaken(message)) => self.echo(message.map(|message| *message)),
            Err(Halt::Refused(error)) => {
                self.held.release();
                self.account.reservation = None;
                self.record.fail(&error);
                if let Err(Halt::Overtaken(message)) = self.discard_rest(&mut upload).await {
                    return self.echo(message.map(|message| *message));
                }
                let mut reply = error.reply(self.dialect);
                if self.hub.destinations.is_some() {
                    reply.status = extension::status_of(&error);
                    self.record.status = reply.status;
                }
                self.answer_here(reply.status, &reply.headers, reply.body)
            }
        }
    }

    async fn serve(&mut self, upload: &mut Upload) -> Result<Phase, Halt> {
        let first = self.receive(upload.deadline).await?;
        let subset = self.hub.destinations.and_then(|_| extension::subset(&first));
        let headers = match first.request {
            Some(Message::RequestHeaders(headers)) => headers,
            other => return Err(Halt::Overtaken(other.map(Box::new))),
        };
        upload.is_complete = headers.end_of_stream;
        let mut head = Head::read(wire::into_pairs(headers), &self.hub.settings);
        (head.caller.subset, head.caller.max_attempts) = (subset, self.hub.destinations);
        (self.dialect, self.record.request_id) = (head.dialect, std::mem::take(&mut head.request_id));
        let identity = self.identify(&mut head);
        // Another gateway cannot call a provider.
        head.caller.may_leave &= self.hub.destinations.is_none();
        (self.record.band, self.record.tenant) = (self.hub.bands[head.caller.band].clone(), head.caller.tenant.clone());
        if let Some(api) = head.api {
            self.record.api = Some(api);
            self.record.counts_for_team = self.hub.gate.is_none() || self.record.key.is_some();
            self.record.context = self.hub.tracer.as_ref().map(|tracer| tracer.begin(&head.trace).into());
        }
        let (identity, call) = (identity?, head.call.clone()?);
        if let Call::Infer(api) = call {
            if self.hub.open_requests.len() > self.hub.settings.limits.max_concurrent_requests as usize {
                self.hub.dispatch(|dispatcher, now| dispatcher.displace_for(&head.caller, now))?;
            }
            return self.infer(api, head, upload).await;
        }
        let (content_type, body) =
            local::answer(call, &self.hub, self.hub.gate.as_deref().zip(identity.as_ref())).await?;
        self.record.succeed(200);
        Ok(self.answer_here(200, &[("content-type", content_type), ("cache-control", "no-store")], body))
    }

    /// `None` where no key is needed.
    fn identify(&mut self, head: &mut Head) -> Result<Option<Identity>, Error> {
        let is_open = matches!(head.call, Ok(Call::ShowClaim | Call::Claim(_)) | Err(Error::UnknownPath(_)));
        let Some(gate) = self.hub.gate.as_ref().filter(|_| !is_open) else { return Ok(None) };
        let identity = gate.identify(&head.keys)?;
        self.record.key = Some(identity.scope(Level::Key).path.text().clone());
        identity.stamp(&mut head.caller, &self.hub.settings).map(|()| Some(identity))
    }

    async fn infer(&mut self, api: Api, mut head: Head, upload: &mut Upload) -> Result<Phase, Halt> {
        let mut body = Vec::new();
        while let Some(chunk) = self.next_chunk(upload, upload.deadline).await? {
            let limit = self.hub.settings.limits.max_request_bytes;
            if body.len() + chunk.len() > limit.0 {
                return Err(Error::TooLarge(limit).into());
            }
            self.held.add(&head.caller, chunk.len())?;
            if body.is_empty() { body = chunk } else { body.extend_from_slice(&chunk) }
        }
        let (settings, is_small) = (self.hub.settings.clone(), body.len() <= INLINE_BYTES);
        let read = move || Request::read(api, body, &settings.limits.allowed_media_hosts);
        let mut request = if is_small {
            read()
        } else {
            tokio::task::spawn_blocking(read).await.unwrap_or(Err(Error::ShuttingDown))
        }?;
        // The key is looked up again after each wait, since it may have been revoked meanwhile.
        let gate = self.hub.gate.clone();
        let model = match &gate {
            Some(gate) => self.reserve(gate, &gate.identify(&head.keys)?, &mut request, &mut head.caller).await?,
            None => {
                tokenize(&self.hub, &mut request, &head.caller).await;
                self.record.model.insert(self.hub.dispatch(|dispatcher, _| dispatcher.resolve(&request.model))?).clone()
            }
        };
        let (lease, grant) = self.find_replica(&model, &request, &head.caller, &head.keys).await?;
        Ok(self.release(request, model, head, upload.trailer_names.take(), lease, grant))
    }

    pub(super) async fn queue(&mut self, model: Arc<str>, demand: Demand) -> Result<(Lease, Grant), Halt> {
        let (waker, decision) = oneshot::channel();
        let ticket = self.hub.dispatch(|dispatcher, now| {
            self.record.queued = Some(now);
            dispatcher.submit(model, demand, self.held.count, waker, now)
        })?;
        self.held.count = 0;
        self.queued = Some(Lease::new(self.hub.clone(), ticket));
        tokio::select! {
            biased;
            decision = decision => {
                let (grant, trace) = decision.map_err(|_| Error::ShuttingDown)?;
                self.record.trace = Some(trace);
                Ok((self.queued.take().ok_or(Error::ShuttingDown)?, grant?))
            }
            message = self.inbox.messages.next() => {
                self.leave_queue();
                Err(Halt::Overtaken(message.and_then(|message| message.request).map(Box::new)))
            }
        }
    }

    /// Notes where the request stood when its client left.
    pub(super) fn leave_queue(&mut self) {
        if let Some(lease) = self.queued.take() {
            self.record.trace = self.hub.dispatch(|dispatcher, now| dispatcher.trace(lease.ticket, now));
        }
    }

    fn release(
        &mut self,
        request: Request,
        model: Arc<str>,
        head: Head,
        trailer_names: Option<Vec<String>>,
        lease: Lease,
        grant: Grant,
    ) -> Phase {
        let settings = self.hub.settings.clone();
        (self.record.released, self.record.is_stream) = (Some(self.hub.clock.now()), request.stream);
        if self.can_relay(&grant, &request) {
            return self.begin_relay(request, model, head, lease, grant);
        }
        let (body, expected) = self.for_engine(request, &grant);

        let mut edits = HeaderEdits::removing(head.withheld);
        edits.set("content-type", "application/json");
        edits.set("content-length", body.len().to_string());
        if head.has_query {
            edits.set(":path", expected.api.path());
        }
        if let Some(context) = &self.record.context {
            edits.set(PARENT_HEADER, context.engine_header());
            // Without a valid parent, it describes no trace.
            if context.client_span.is_none() {
                edits.remove(STATE_HEADER);
            }
        }
        let addresses = grant.replicas.iter().map(|replica| replica.address);
        if self.hub.destinations.is_some() {
            self.send(extension::request_headers(edits, addresses));
        } else {
            edits.set(MAX_RETRIES_HEADER, (grant.replicas.len() - 1).to_string());
            self.send(wire::request_headers(edits, addresses));
        }
        wire::request_body(body, trailer_names.is_none(), |piece| self.send(piece));
        if let Some(names) = trailer_names {
            self.send(wire::request_trailers(names));
        }

        self.record.grant = Some(grant);
        let reply = Reply::new(expected, &settings.timeouts, self.hub.clock.now());
        Phase::Answering(Box::new(Answer::new(reply, lease, expected.sequences)))
    }

    pub(super) fn for_engine(&self, request: Request, grant: &Grant) -> (Vec<u8>, Expectation) {
        let Request { api, stream, sequences, prompt_tokens, .. } = request;
        let (body, withhold_usage) = request.into_engine_body(rewrite_for(grant, &self.hub.settings));
        let cached_tokens = grant.handoff.as_ref().and_then(|handoff| handoff.cached_tokens);
        (body, Expectation { api, stream, sequences, prompt_tokens, withhold_usage, cached_tokens })
    }

    fn answer_here(&mut self, status: u16, headers: &[(&str, impl AsRef<str>)], body: Vec<u8>) -> Phase {
        let mut edits = HeaderEdits::default();
        edits.set_all(&self.account.headers);
        edits.set_all(headers);
        self.send(wire::immediate(status, edits, body));
        Phase::Over
    }

    /// Envoy closes on a client that is still sending, and most clients then report a broken pipe instead of our error.
    async fn discard_rest(&mut self, upload: &mut Upload) -> Result<(), Halt> {
        let limit = self.hub.clock.now() + DISCARD_LIMIT;
        while self.hub.clock.now() < limit {
            if self.next_chunk(upload, self.hub.clock.now() + DISCARD_PATIENCE).await?.is_none() {
                break;
            }
        }
        Ok(())
    }

    async fn next_chunk(&mut self, upload: &mut Upload, deadline: Time) -> Result<Option<Vec<u8>>, Halt> {
        if upload.is_complete {
            return Ok(None);
        }
        match self.receive(deadline).await?.request.ok_or(Halt::Overtaken(None))? {
            Message::RequestBody(chunk) => {
                upload.is_complete = chunk.end_of_stream;
                Ok(Some(chunk.body))
            }
            Message::RequestTrailers(trailers) => {
                let names = trailers.trailers.into_iter().flat_map(|map| map.headers).map(|header| header.key);
                (upload.is_complete, upload.trailer_names) = (true, Some(names.collect()));
                Ok(None)
            }
            other => Err(Halt::Overtaken(Some(other.into()))),
        }
    }

    async fn receive(&mut self, deadline: Time) -> Result<Box<ProcessingRequest>, Halt> {
        match self.inbox.receive(&self.hub, deadline).await {
            Received::Message(message) => Ok(message),
            Received::Closed => Err(Halt::Overtaken(None)),
            Received::Late => Err(Error::UploadTimeout(self.hub.settings.timeouts.upload).into()),
            Received::Interrupted => Err(Error::ShuttingDown.into()),
        }
    }
}
