//! One request's ext_proc stream.
//!
//! The exchange runs as the body of the gRPC response. So a client that stops reading slows its engine's connection,
//! and one that leaves drops everything that its request held.

mod account;
mod answer;
mod extension;
mod framing;
mod inbox;
mod intake;
mod local;
mod outbox;
mod prefill;
mod prepare;
mod record;
mod relay;
mod release;
mod tokenize;
mod upload;
mod wire;

use std::sync::Arc;

use envoy_types::pb::envoy::service::ext_proc::v3::{
    ProcessingRequest, ProcessingResponse, processing_request::Request as Message,
};
use futures_util::stream::{self, PollNext};
use llmgw_epp_core::Dialect;
use llmgw_proto::duplex::{Inbound, Replies};
pub(crate) use record::Record;
pub(crate) use tokenize::Tokenizing;
use tokio::sync::mpsc;
use tokio_util::task::task_tracker::TaskTrackerToken;
use tonic::Status;

use self::{
    account::Account,
    answer::Answer,
    framing::Framing,
    inbox::{Inbox, Messages, Received},
    outbox::Outbox,
    wire::{HeaderEdits, Pieces},
};
use crate::hub::{HeldBytes, Hub, Lease};

pub(crate) fn process(hub: &Arc<Hub>, messages: Inbound<ProcessingRequest>) -> Replies<ProcessingResponse> {
    let answers = |framing: Option<Box<Framing>>| {
        let mut exchange = Exchange::new(hub.clone(), Messages::new(messages, framing));
        async_stream::stream! {
            while let Some(message) = exchange.next().await {
                yield message;
            }
        }
    };
    if hub.destinations.is_none() {
        return Box::pin(answers(None));
    }
    let (sender, mut receiver) = mpsc::channel(4);
    let (urgent, answers) =
        (stream::poll_fn(move |task| receiver.poll_recv(task)), answers(Some(Framing::new(sender).into())));
    Box::pin(stream::select_with_strategy(urgent, answers, |(): &mut ()| PollNext::Left))
}

struct Exchange {
    hub: Arc<Hub>,
    inbox: Inbox,
    outbox: Outbox,
    phase: Phase,
    dialect: Dialect,
    record: Record,
    account: Account,
    held: HeldBytes,
    queued: Option<Lease>,
    _open: TaskTrackerToken,
}

enum Phase {
    Intake,
    Answering(Box<Answer>),
    /// Envoy has answered the client itself, and still passes that answer through us.
    Echoing,
    Over,
}

impl Exchange {
    fn new(hub: Arc<Hub>, messages: Messages) -> Self {
        let now = hub.clock.now();
        Self {
            inbox: Inbox::new(messages, &hub, now + hub.settings.timeouts.upload),
            outbox: Outbox::default(),
            phase: Phase::Intake,
            dialect: Dialect::OpenAi,
            record: Record::new(now),
            account: Account::default(),
            held: HeldBytes::new(hub.clone()),
            queued: None,
            _open: hub.open_requests.token(),
            hub,
        }
    }

    async fn next(&mut self) -> Option<Result<ProcessingResponse, Status>> {
        loop {
            if let Some(message) = self.outbox.pop() {
                return Some(message);
            }
            match self.phase {
                // Boxed, so that a long stream does not carry the state of its intake.
                Phase::Intake => self.phase = Box::pin(self.take_in()).await,
                Phase::Answering(_) if self.is_relaying() => self.hear_engine().await,
                Phase::Answering(_) => self.hear_envoy().await,
                Phase::Echoing => {
                    let message = self.inbox.messages.next().await;
                    self.phase = self.echo(message.and_then(|message| message.request));
                }
                Phase::Over => return None,
            }
        }
    }

    fn send(&mut self, message: ProcessingResponse) {
        match &mut self.inbox.messages.framing {
            None => self.outbox.push(Ok(message)),
            Some(framing) => framing.outbound(message).into_iter().for_each(|message| self.outbox.push(Ok(message))),
        }
    }

    fn send_body(&mut self, pieces: Pieces) {
        match self.inbox.messages.framing {
            None => self.outbox.push_body(pieces),
            Some(_) => pieces.for_each(|piece| self.send(piece)),
        }
    }

    fn echo(&mut self, message: Option<Message>) -> Phase {
        let is_last = match message {
            Some(Message::ResponseHeaders(headers)) => {
                self.record.status = wire::header(&headers, ":status").parse().unwrap_or(500);
                self.record.code = Some("proxy_error");
                self.send(wire::response_headers(HeaderEdits::default()));
                headers.end_of_stream
            }
            Some(Message::ResponseBody(chunk)) => {
                self.send_body(wire::response_body(chunk.body, chunk.end_of_stream));
                chunk.end_of_stream
            }
            other => other.is_none(),
        };
        if is_last { Phase::Over } else { Phase::Echoing }
    }
}

impl Drop for Exchange {
    fn drop(&mut self) {
        self.leave_queue();
        self.conclude(None);
        // It has usage and no answer if it ends during a prefill.
        if self.record.usage.prompt > 0 {
            self.settle(self.record.usage);
        }
        self.account.reservation = None;
        std::mem::take(&mut self.record).close(&self.hub);
    }
}
