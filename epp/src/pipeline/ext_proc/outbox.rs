//! The queue of messages for Envoy. The pipeline fills it, and the gRPC response stream drains it.

use std::{collections::VecDeque, future::poll_fn, sync::Arc, task::Poll};

use envoy_types::pb::envoy::service::ext_proc::v3::{ProcessingRequest, ProcessingResponse};
use futures_util::stream;
use llmgw_proto::duplex::Replies;
use parking_lot::Mutex;
use tonic::Status;

use super::{
    framing::{Framing, Inbound},
    wire::BodyChunks,
};

/// The message queue. One task polls both of its ends, so the lock is never contended and no waker is needed.
#[derive(Clone)]
pub(in crate::pipeline) struct Outbox(Arc<Mutex<Shared>>);

struct Shared {
    entries: VecDeque<Entry>,
    /// Set behind a third-party gateway, which may buffer bodies.
    framing: Option<Box<Framing>>,
}

#[expect(clippy::large_enum_variant, reason = "a box would cost each message an allocation")]
enum Entry {
    Message(Result<ProcessingResponse, Status>),
    /// A body is split into messages lazily, so that it is never in memory twice.
    Body(BodyChunks),
}

impl Outbox {
    pub(super) fn new(needs_framing: bool) -> Self {
        Self(Arc::new(Mutex::new(Shared { entries: VecDeque::new(), framing: needs_framing.then(Box::default) })))
    }

    /// Returns the gRPC response stream. It polls `pipeline` only while the outbox is empty, which applies backpressure
    /// to the engine.
    pub(in crate::pipeline) fn replies(
        self,
        pipeline: impl Future<Output = ()> + Send + 'static,
    ) -> Replies<ProcessingResponse> {
        let mut pipeline = Some(Box::pin(pipeline));
        Box::pin(stream::poll_fn(move |task| {
            if let Some(message) = self.pop() {
                return Poll::Ready(Some(message));
            }
            if let Some(running) = &mut pipeline
                && running.as_mut().poll(task).is_ready()
            {
                pipeline = None;
            }
            match self.pop() {
                None if pipeline.is_some() => Poll::Pending,
                message => Poll::Ready(message),
            }
        }))
    }

    /// Completes once [`Self::replies`] has taken everything.
    pub(super) fn emptied(&self) -> impl Future<Output = ()> {
        poll_fn(|_| if self.0.lock().entries.is_empty() { Poll::Ready(()) } else { Poll::Pending })
    }

    pub(super) fn push(&self, message: ProcessingResponse) {
        self.0.lock().push(message);
    }

    pub(super) fn push_body(&self, pieces: BodyChunks) {
        let mut shared = self.0.lock();
        if shared.framing.is_none() {
            return shared.entries.push_back(Entry::Body(pieces));
        }
        for piece in pieces {
            shared.push(piece);
        }
    }

    pub(super) fn fail(&self, status: Status) {
        self.0.lock().entries.push_back(Entry::Message(Err(status)));
    }

    pub(super) fn buffers_response(&self) -> bool {
        self.0.lock().framing.as_ref().is_some_and(|framing| framing.buffers_response())
    }

    /// Returns whether the message is for the pipeline.
    pub(super) fn frame_inbound(&self, message: &mut ProcessingRequest) -> bool {
        let mut shared = self.0.lock();
        let Some(framing) = &mut shared.framing else { return true };
        let Inbound { immediate_reply, is_for_pipeline } = framing.inbound(message);
        shared.entries.extend(immediate_reply.map(Entry::Message));
        is_for_pipeline
    }

    fn pop(&self) -> Option<Result<ProcessingResponse, Status>> {
        let entries = &mut self.0.lock().entries;
        loop {
            let Some(entry) = entries.pop_front() else {
                // Free the spare capacity. Behind a third-party gateway, all the pieces of a long prompt are queued at
                // once.
                entries.shrink_to(4);
                return None;
            };
            match entry {
                Entry::Message(message) => return Some(message),
                Entry::Body(mut pieces) => {
                    let Some(piece) = pieces.next() else { continue };
                    if !pieces.is_exhausted() {
                        entries.push_front(Entry::Body(pieces));
                    }
                    return Some(Ok(piece));
                }
            }
        }
    }
}

impl Shared {
    fn push(&mut self, message: ProcessingResponse) {
        let framed = match &mut self.framing {
            Some(framing) => framing.outbound(message),
            None => Some(message),
        };
        self.entries.extend(framed.map(|message| Entry::Message(Ok(message))));
    }
}
