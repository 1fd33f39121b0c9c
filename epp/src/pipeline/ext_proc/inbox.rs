//! Waits for Envoy's next message, a timer or shutdown, whichever comes first.

use std::{
    future::poll_fn,
    pin::Pin,
    task::{Context, Poll, ready},
};

use envoy_types::pb::envoy::service::ext_proc::v3::{ProcessingRequest, processing_request::Request as Message};
use futures_util::{StreamExt, stream::BoxStream};
use tokio::time::{Instant, Sleep};
use tokio_util::sync::{CancellationToken, WaitForCancellationFutureOwned};

use super::outbox::Outbox;

/// Response chunks are merged until they reach this size.
const JOINED_BYTES: usize = 16 << 10;

pub(super) struct Inbox {
    messages: BoxStream<'static, ProcessingRequest>,
    /// An event that was read while response chunks were being merged. It is returned next.
    put_back: Option<Next>,
    /// Receives the replies that a third-party gateway needs immediately, before the pipeline has a reply of its own.
    outbox: Outbox,
    timer: Pin<Box<Sleep>>,
    interrupt: Pin<Box<WaitForCancellationFutureOwned>>,
}

pub(super) enum Next {
    Message(Box<ProcessingRequest>),
    Closed,
    Wakeup,
    ShuttingDown,
}

impl Inbox {
    pub(super) fn new(
        messages: BoxStream<'static, ProcessingRequest>,
        outbox: Outbox,
        interrupt: CancellationToken,
        first_wakeup: Instant,
    ) -> Self {
        let timer = Box::pin(tokio::time::sleep_until(first_wakeup));
        Self { messages, put_back: None, outbox, timer, interrupt: Box::pin(interrupt.cancelled_owned()) }
    }

    /// Waits for the next message until `wakeup`. This is cancel-safe.
    pub(super) fn next(&mut self, wakeup: Instant) -> impl Future<Output = Next> {
        // Each token postpones the wakeup. The timer is moved later only when it fires, which saves an update per
        // token.
        if wakeup < self.timer.deadline() {
            self.timer.as_mut().reset(wakeup);
        }
        poll_fn(move |task| {
            if let Poll::Ready(mut next) = self.poll_message(task) {
                self.join_waiting(&mut next, task);
                return Poll::Ready(next);
            }
            if self.interrupt.as_mut().poll(task).is_ready() {
                return Poll::Ready(Next::ShuttingDown);
            }
            while self.timer.as_mut().poll(task).is_ready() {
                if self.timer.deadline() >= wakeup {
                    return Poll::Ready(Next::Wakeup);
                }
                self.timer.as_mut().reset(wakeup);
            }
            Poll::Pending
        })
    }

    fn poll_message(&mut self, task: &mut Context<'_>) -> Poll<Next> {
        if let Some(next) = self.put_back.take() {
            return Poll::Ready(next);
        }
        loop {
            let Some(mut message) = ready!(self.messages.poll_next_unpin(task)) else {
                return Poll::Ready(Next::Closed);
            };
            if self.outbox.frame_inbound(&mut message) {
                return Poll::Ready(Next::Message(Box::new(message)));
            }
        }
    }

    /// Merges the response chunks that have already arrived into `first`. A picker that has fallen behind then answers
    /// them in one message, which saves work for Envoy too.
    fn join_waiting(&mut self, first: &mut Next, task: &mut Context<'_>) {
        let Next::Message(first) = first else { return };
        let Some(Message::ResponseBody(chunk)) = &mut first.request else { return };
        while !chunk.end_of_stream && chunk.body.len() < JOINED_BYTES {
            let Poll::Ready(next) = self.poll_message(task) else { return };
            if let Next::Message(message) = &next
                && let Some(Message::ResponseBody(more)) = &message.request
            {
                chunk.body.extend_from_slice(&more.body);
                chunk.end_of_stream = more.end_of_stream;
            } else {
                self.put_back = Some(next);
                return;
            }
        }
    }
}
