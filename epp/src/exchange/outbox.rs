//! What waits to be sent to Envoy.

use std::collections::VecDeque;

use envoy_types::pb::envoy::service::ext_proc::v3::ProcessingResponse;
use tonic::Status;

use super::wire::Pieces;

#[derive(Default)]
pub(super) struct Outbox(VecDeque<Entry>);

#[expect(clippy::large_enum_variant, reason = "a box would cost each chunk an allocation")]
enum Entry {
    Message(Result<ProcessingResponse, Status>),
    /// Each piece is cut when its turn comes, so that a body is never held twice.
    Body(Pieces),
}

impl Outbox {
    pub(super) fn push(&mut self, message: Result<ProcessingResponse, Status>) {
        self.0.push_back(Entry::Message(message));
    }

    pub(super) fn push_body(&mut self, pieces: Pieces) {
        self.0.push_back(Entry::Body(pieces));
    }

    pub(super) fn pop(&mut self) -> Option<Result<ProcessingResponse, Status>> {
        loop {
            let Some(entry) = self.0.pop_front() else {
                // Behind another gateway, a long prompt's pieces all wait at once.
                self.0.shrink_to(4);
                return None;
            };
            match entry {
                Entry::Message(message) => return Some(message),
                Entry::Body(mut pieces) => {
                    let Some(piece) = pieces.next() else { continue };
                    self.0.push_front(Entry::Body(pieces));
                    return Some(Ok(piece));
                }
            }
        }
    }
}
