//! From a request's first header until it has a replica, or an answer of ours.

use envoy_types::pb::envoy::service::ext_proc::v3::processing_request::Request as Message;
use llmgw_epp_core::{
    Api, Error,
    request::{Call, Head, Request},
    tenancy::Identity,
};
use llmgw_tenancy::Level;

use super::{
    Exchange, Phase, extension, local,
    tokenize::tokenize,
    upload::Upload,
    wire::{self, HeaderEdits},
};

/// A larger body is read on another thread, so that it does not delay the streams on this one.
const INLINE_BYTES: usize = 1 << 20;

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
        let body = self.read_body(upload, &head).await?;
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

    fn answer_here(&mut self, status: u16, headers: &[(&str, impl AsRef<str>)], body: Vec<u8>) -> Phase {
        let mut edits = HeaderEdits::default();
        edits.set_all(&self.account.headers);
        edits.set_all(headers);
        self.send(wire::immediate(status, edits, body));
        Phase::Over
    }
}
