//! The ext_proc protocol. This module hides its messages, and most differences between gateways, from the pipeline.

mod extension;
mod framing;
mod inbox;
mod outbox;
mod response_head;
mod retry_guard;
mod takeover;
mod wire;

use std::{pin::Pin, sync::Arc, time::Duration};

use envoy_types::pb::envoy::service::ext_proc::v3::{ProcessingRequest, processing_request::Request as Message};
use futures_util::stream::BoxStream;
use llmgw_config::Settings;
use llmgw_epp_core::{Error, Time, dispatch::ReplicaSpec, request::Head};
use llmgw_proto::envoy::MAX_RETRIES_HEADER;
pub(super) use response_head::{ResponseHead, join_values};
pub(super) use retry_guard::guard_retry;
pub(crate) use takeover::Takeovers;
use tonic::Status;
pub(super) use wire::HeaderEdits;

use self::{
    inbox::{Inbox, Next},
    outbox::Outbox,
    takeover::Takeover,
};
use super::EarlyExit;
use crate::hub::{Clock, Hub};

const DISCARD_IDLE_TIMEOUT: Duration = Duration::from_millis(250);
const DISCARD_LIMIT: Duration = Duration::from_secs(5);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Mode {
    OwnEnvoy,
    /// The picker serves a third-party gateway, as a Gateway API Inference Extension endpoint picker.
    Extension {
        max_endpoints: usize,
    },
}

impl Mode {
    /// Returns the status for `error` if the gateway's protocol requires a different status from the picker's own.
    pub(super) fn status_of(self, error: &Error) -> Option<u16> {
        (self != Self::OwnEnvoy && extension::is_shed(error)).then_some(429)
    }
}

/// What can happen while the picker waits for an engine's response.
pub(super) enum Received {
    Head(Box<ResponseHead>),
    Chunk {
        bytes: Vec<u8>,
        is_last: bool,
    },
    /// The requested wakeup time has been reached.
    Wakeup,
    ShuttingDown,
    Closed,
}

/// One request's ext_proc stream. Writes are buffered in the outbox until the next wait or [`Self::flush`].
pub(super) struct ExtProc {
    mode: Mode,
    clock: Clock,
    inbox: Inbox,
    outbox: Outbox,
    arrived: Time,
    upload_timeout: Duration,
    request: RequestState,
    /// The kind of message with which Envoy ended the engine's response. The picker's reply must end with the same
    /// kind.
    response_end: Option<End>,
    has_response_body: bool,
    /// Set if Envoy has the filters that let the picker write a body before the engine has sent any. See [`takeover`].
    takeovers: Option<Takeovers>,
    takeover: Option<Box<Takeover>>,
}

#[derive(Debug, PartialEq, Eq)]
enum RequestState {
    Arriving,
    Arrived {
        trailer_names: Option<Vec<String>>,
    },
    /// Envoy calls an engine, and the picker responds by editing that engine's response.
    Forwarded,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum End {
    Headers,
    Body,
    Trailers,
}

impl ExtProc {
    /// Creates the stream's state, and also returns the receiving end of its outbox.
    pub(super) fn new(
        hub: &Hub,
        can_take_over: bool,
        messages: BoxStream<'static, ProcessingRequest>,
    ) -> (Self, Outbox) {
        let outbox = Outbox::new(hub.mode != Mode::OwnEnvoy);
        let arrived = hub.clock.now();
        let upload_timeout = hub.settings.timeouts.upload;
        let inbox = Inbox::new(
            messages,
            outbox.clone(),
            hub.interrupt.lock().clone(),
            hub.clock.instant(arrived + upload_timeout),
        );
        let ext = Self {
            mode: hub.mode,
            clock: hub.clock,
            inbox,
            outbox: outbox.clone(),
            arrived,
            upload_timeout,
            request: RequestState::Arriving,
            response_end: None,
            has_response_body: false,
            takeovers: can_take_over.then(|| hub.takeovers.clone()),
            takeover: None,
        };
        (ext, outbox)
    }

    pub(super) fn mode(&self) -> Mode {
        self.mode
    }

    pub(super) fn arrived(&self) -> Time {
        self.arrived
    }

    /// False if the gateway buffers responses, so that the picker sees a response only when it is complete.
    pub(super) fn can_stream(&self) -> bool {
        !self.outbox.buffers_response()
    }

    /// Whether the picker can write body bytes now. For a forwarded request, Envoy accepts them only after it has sent
    /// the picker a part of the engine's body, or through a takeover.
    pub(super) fn can_write_body(&self) -> bool {
        self.request != RequestState::Forwarded || self.has_response_body || self.takeovers.is_some()
    }

    pub(super) async fn read_head(&mut self, settings: &Settings) -> Result<Head, EarlyExit> {
        let first = self.next_of_request(self.arrived + self.upload_timeout).await?;
        let mut subset = None;
        let mut max_attempts = None;
        if let Mode::Extension { max_endpoints } = self.mode {
            subset = extension::subset(&first);
            max_attempts = Some(max_endpoints);
        }
        let Some(Message::RequestHeaders(headers)) = first.request else { return Err(EarlyExit::ClientLeft) };
        if headers.end_of_stream {
            self.request = RequestState::Arrived { trailer_names: None };
        }
        let mut head = Head::read(wire::into_pairs(headers), settings);
        head.caller.subset = subset;
        head.caller.max_attempts = max_attempts;
        Ok(head)
    }

    /// `None` at the end of the request's body.
    pub(super) async fn next_body_chunk(&mut self) -> Result<Option<Vec<u8>>, EarlyExit> {
        self.body_chunk_by(self.arrived + self.upload_timeout).await
    }

    pub(super) fn has_whole_request(&self) -> bool {
        self.request != RequestState::Arriving
    }

    /// Reads and discards the rest of the request's body before an error is sent. Envoy would otherwise close the
    /// connection during the upload, and most clients would report a broken pipe instead of the error.
    pub(super) async fn discard_body(&mut self) -> Result<(), EarlyExit> {
        let limit = self.clock.now() + DISCARD_LIMIT;
        while self.clock.now() < limit {
            match self.body_chunk_by(self.clock.now() + DISCARD_IDLE_TIMEOUT).await {
                Ok(Some(_)) => {}
                Ok(None) | Err(EarlyExit::Refused(_)) => break,
                Err(other) => return Err(other),
            }
        }
        Ok(())
    }

    /// Has Envoy send the request to `replicas`, each in turn until one answers.
    pub(super) fn forward(&mut self, mut edits: HeaderEdits, replicas: &[Arc<ReplicaSpec>], body: Vec<u8>) {
        let trailer_names = match std::mem::replace(&mut self.request, RequestState::Forwarded) {
            RequestState::Arrived { trailer_names } => trailer_names,
            _ => None,
        };
        let addresses = replicas.iter().map(|replica| replica.address);
        if self.mode == Mode::OwnEnvoy {
            edits.set(MAX_RETRIES_HEADER, (replicas.len() - 1).to_string());
            self.outbox.push(wire::request_headers(edits, addresses));
        } else {
            self.outbox.push(extension::request_headers(edits, addresses));
        }
        self.outbox.push_body(wire::request_body(body, trailer_names.is_none()));
        if let Some(names) = trailer_names {
            self.outbox.push(wire::request_trailers(names));
        }
    }

    /// Waits for the next part of the response to a forwarded request, or until `wakeup`.
    pub(super) async fn receive(&mut self, wakeup: Time) -> Received {
        loop {
            self.flush().await;
            let message = match self.inbox.next(self.clock.instant(wakeup)).await {
                Next::Message(message) => *message,
                Next::Wakeup => return Received::Wakeup,
                Next::ShuttingDown => return Received::ShuttingDown,
                Next::Closed => return Received::Closed,
            };
            match message.request {
                Some(Message::ResponseBody(chunk)) => {
                    self.has_response_body = true;
                    self.response_end = chunk.end_of_stream.then_some(End::Body);
                    return Received::Chunk { bytes: chunk.body, is_last: chunk.end_of_stream };
                }
                Some(Message::ResponseTrailers(_)) => {
                    self.response_end = Some(End::Trailers);
                    return Received::Chunk { bytes: Vec::new(), is_last: true };
                }
                _ => {
                    let Some(head) = ResponseHead::of(message) else { continue };
                    self.response_end = head.is_last().then_some(End::Headers);
                    return Received::Head(head);
                }
            }
        }
    }

    /// Waits for `work` while Envoy holds the request. `None` if `wakeup` comes first.
    pub(super) async fn wait_for<T>(
        &mut self,
        work: Pin<&mut impl Future<Output = T>>,
        wakeup: Time,
    ) -> Result<Option<T>, EarlyExit> {
        self.flush().await;
        tokio::select! {
            biased;
            next = self.inbox.next(self.clock.instant(wakeup)) => match next {
                Next::Wakeup => Ok(None),
                Next::ShuttingDown => Err(Error::ShuttingDown.into()),
                Next::Closed => Err(EarlyExit::ClientLeft),
                Next::Message(message) => Err(ResponseHead::of(*message).map_or(EarlyExit::ClientLeft, EarlyExit::LocalReply)),
            },
            done = work => Ok(Some(done)),
        }
    }

    /// Sends the response headers. For a forwarded request, `edits` modify the engine's headers and `status` is unused.
    /// Otherwise `edits` hold the complete set of headers.
    pub(super) fn begin_response(&mut self, status: u16, mut edits: HeaderEdits) {
        if self.request != RequestState::Forwarded {
            return self.outbox.push(wire::relayed_headers(status, edits));
        }
        let has_only_headers = !self.has_response_body && self.response_end.is_none();
        if let Some(takeovers) = self.takeovers.as_ref().filter(|_| has_only_headers) {
            self.takeover = Some(takeovers.begin(&mut edits).into());
        }
        self.outbox.push(wire::response_headers(edits));
    }

    pub(super) fn write_body(&mut self, mut bytes: Vec<u8>, is_last: bool) {
        if bytes.is_empty() && !is_last {
            return;
        }
        if let Some(takeover) = &mut self.takeover {
            takeover.write(std::mem::take(&mut bytes), is_last);
            // The main filter still needs its reply to the end of the engine's response.
            if self.response_end.is_none() {
                return;
            }
        }
        match self.response_end {
            _ if self.request != RequestState::Forwarded => self.outbox.push_body(wire::relayed_body(bytes, is_last)),
            Some(End::Headers) => {}
            Some(End::Trailers) => {
                self.outbox.push_body(wire::response_body(bytes, false));
                self.outbox.push(wire::response_trailers());
            }
            Some(End::Body) | None => self.outbox.push_body(wire::response_body(bytes, is_last)),
        }
    }

    /// Sends a whole response of our own, in place of any that an engine has begun.
    pub(super) fn replace_response(&mut self, status: u16, mut edits: HeaderEdits, body: Vec<u8>) {
        // An immediate response cancels the engine, and is the only way to give a body to a response that has none.
        if matches!(self.response_end, None | Some(End::Headers)) {
            return self.outbox.push(wire::immediate(status, edits, body));
        }
        edits.set(":status", status.to_string());
        edits.set("content-length", body.len().to_string());
        edits.remove("content-encoding");
        // Clients would prefer the engine's `retry-after-ms` to the `Retry-After` that the picker has bounded.
        edits.remove("retry-after-ms");
        self.begin_response(status, edits);
        self.write_body(body, true);
    }

    /// Has Envoy cut the client's connection.
    pub(super) fn abort(&mut self, reason: &str) {
        self.outbox.fail(Status::aborted(reason));
    }

    /// Passes one of Envoy's local replies back to Envoy unchanged.
    pub(super) async fn echo(&mut self, head: ResponseHead) {
        self.request = RequestState::Forwarded;
        self.outbox.push(wire::response_headers(HeaderEdits::default()));
        let mut is_over = head.is_last();
        while !is_over {
            match self.receive(self.clock.now() + self.upload_timeout).await {
                Received::Chunk { bytes, is_last } => {
                    self.write_body(bytes, is_last);
                    is_over = is_last;
                }
                _ => return,
            }
        }
    }

    /// Waits until Envoy's connection has taken all that was written.
    pub(super) async fn flush(&mut self) {
        self.outbox.emptied().await;
        // Boxed, so that the futures of streams without a takeover stay small.
        if let Some(takeover) = &mut self.takeover
            && let Err(status) = Box::pin(takeover.flush()).await
        {
            self.outbox.fail(status);
            self.outbox.emptied().await;
        }
    }

    async fn body_chunk_by(&mut self, deadline: Time) -> Result<Option<Vec<u8>>, EarlyExit> {
        if self.request != RequestState::Arriving {
            return Ok(None);
        }
        match self.next_of_request(deadline).await?.request {
            Some(Message::RequestBody(chunk)) => {
                if chunk.end_of_stream {
                    self.request = RequestState::Arrived { trailer_names: None };
                }
                Ok(Some(chunk.body))
            }
            Some(Message::RequestTrailers(trailers)) => {
                let names = trailers.trailers.into_iter().flat_map(|map| map.headers).map(|header| header.key);
                self.request = RequestState::Arrived { trailer_names: Some(names.collect()) };
                Ok(None)
            }
            _ => Err(EarlyExit::ClientLeft),
        }
    }

    async fn next_of_request(&mut self, deadline: Time) -> Result<Box<ProcessingRequest>, EarlyExit> {
        match self.inbox.next(self.clock.instant(deadline)).await {
            Next::Message(message) if matches!(message.request, Some(Message::ResponseHeaders(_))) => {
                Err(ResponseHead::of(*message).map_or(EarlyExit::ClientLeft, EarlyExit::LocalReply))
            }
            Next::Message(message) => Ok(message),
            Next::Wakeup => Err(Error::UploadTimeout(self.upload_timeout).into()),
            Next::ShuttingDown => Err(Error::ShuttingDown.into()),
            Next::Closed => Err(EarlyExit::ClientLeft),
        }
    }
}
