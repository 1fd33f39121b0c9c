//! Envoy's messages, and the two things that can cut a wait for them short.

use std::{future::poll_fn, pin::Pin, task::Poll};

use envoy_types::pb::envoy::service::ext_proc::v3::{ProcessingRequest, processing_request::Request as Message};
use futures_util::{StreamExt, stream::Peekable};
use llmgw_epp_core::Time;
use llmgw_proto::duplex::Inbound;
use tokio::time::Sleep;
use tokio_util::sync::WaitForCancellationFutureOwned;

use super::framing::Framing;
use crate::hub::Hub;

/// No more is joined to a chunk of this size.
const JOINED_BYTES: usize = 16 << 10;

pub(super) struct Inbox {
    pub(super) messages: Messages,
    alarm: Pin<Box<Sleep>>,
    interrupt: Pin<Box<WaitForCancellationFutureOwned>>,
}

pub(super) enum Received {
    Message(Box<ProcessingRequest>),
    Closed,
    Late,
    Interrupted,
}

impl Inbox {
    pub(super) fn new(messages: Messages, hub: &Hub, deadline: Time) -> Self {
        let alarm = Box::pin(tokio::time::sleep_until(hub.clock.instant(deadline)));
        Self { messages, alarm, interrupt: Box::pin(hub.interrupt.clone().cancelled_owned()) }
    }

    pub(super) async fn receive(&mut self, hub: &Hub, deadline: Time) -> Received {
        let deadline = hub.clock.instant(deadline);
        // Each token puts the deadline off. The alarm follows only when it rings, which saves a timer update per token.
        if deadline < self.alarm.deadline() {
            self.alarm.as_mut().reset(deadline);
        }
        loop {
            tokio::select! {
                biased;
                message = self.messages.next() => {
                    return message.map_or(Received::Closed, |message| Received::Message(Box::new(message)));
                }
                () = &mut self.interrupt => return Received::Interrupted,
                () = &mut self.alarm => {
                    if self.alarm.deadline() >= deadline {
                        return Received::Late;
                    }
                    self.alarm.as_mut().reset(deadline);
                }
            }
        }
    }
}

pub(super) struct Messages {
    stream: Peekable<Inbound<ProcessingRequest>>,
    /// Set behind another gateway.
    pub(super) framing: Option<Box<Framing>>,
}

impl Messages {
    pub(super) fn new(stream: Inbound<ProcessingRequest>, framing: Option<Box<Framing>>) -> Self {
        Self { stream: stream.peekable(), framing }
    }

    pub(super) async fn next(&mut self) -> Option<ProcessingRequest> {
        loop {
            let mut message = self.stream.next().await?;
            let Some(framing) = &mut self.framing else {
                self.join_waiting(&mut message).await;
                return Some(message);
            };
            if framing.inbound(&mut message) {
                return Some(message);
            }
        }
    }

    /// A picker that has fallen behind answers several chunks at once, which helps Envoy too. This never waits.
    async fn join_waiting(&mut self, message: &mut ProcessingRequest) {
        let Some(Message::ResponseBody(chunk)) = &mut message.request else { return };
        let is_chunk = |next: &ProcessingRequest| matches!(next.request, Some(Message::ResponseBody(_)));
        while !chunk.end_of_stream && chunk.body.len() < JOINED_BYTES {
            let mut next = Pin::new(&mut self.stream).next_if(is_chunk);
            let Poll::Ready(Some(next)) = poll_fn(|task| Poll::Ready(Pin::new(&mut next).poll(task))).await else {
                return;
            };
            if let Some(Message::ResponseBody(next)) = next.request {
                chunk.body.extend_from_slice(&next.body);
                chunk.end_of_stream = next.end_of_stream;
            }
        }
    }
}
