//! A takeover writes a response's body through an extra Envoy filter, when the engine has sent only headers so far.
//!
//! [`llmgw_proto::envoy::takeover`] describes the filters. The engine's body still arrives through the main filter.

use std::{collections::HashMap, sync::Arc, time::Duration};

use envoy_types::pb::envoy::service::ext_proc::v3::{ProcessingRequest, ProcessingResponse};
use futures_util::{StreamExt, stream::BoxStream};
use llmgw_proto::{
    duplex::Replies,
    envoy::takeover::{ID_HEADER, MARK_HEADER},
};
use parking_lot::Mutex;
use tokio::sync::mpsc;
use tonic::Status;

use super::{HeaderEdits, ResponseHead, wire};

/// How long to wait for the writer filter's call, and for Envoy to accept each chunk.
const TIMEOUT: Duration = Duration::from_secs(30);

struct Piece {
    bytes: Vec<u8>,
    is_last: bool,
}

/// The response bodies whose writer filters have not called yet. A body may outlast its request.
#[derive(Clone, Default)]
pub(crate) struct Takeovers(Arc<Mutex<Unclaimed>>);

#[derive(Default)]
struct Unclaimed {
    last_id: u64,
    bodies: HashMap<String, mpsc::Receiver<Piece>>,
}

/// The pipeline's sending end of a takeover.
pub(super) struct Takeover {
    writer: mpsc::Sender<Piece>,
    unsent: Vec<Piece>,
}

impl Takeovers {
    /// Starts a takeover, and adds to `edits` the headers that make Envoy run the primer and writer filters.
    pub(super) fn begin(&self, edits: &mut HeaderEdits) -> Takeover {
        let (writer, body) = mpsc::channel(4);
        let mut unclaimed = self.0.lock();
        unclaimed.last_id += 1;
        // The id is unguessable, because an engine can set response headers too and could otherwise claim another
        // request's body.
        let id = format!("{}-{:x}", unclaimed.last_id, crate::random_id().unwrap_or_default());
        unclaimed.bodies.insert(id.clone(), body);
        edits.set(MARK_HEADER, "1");
        edits.set(ID_HEADER, id.clone());

        let takeovers = self.clone();
        tokio::spawn(async move {
            tokio::time::sleep(TIMEOUT).await;
            takeovers.claim(&id);
        });
        Takeover { writer, unsent: Vec::new() }
    }

    /// Answers the primer filter, by replacing the response's body with one byte.
    pub(in crate::pipeline) fn prime(messages: BoxStream<'static, ProcessingRequest>) -> Replies<ProcessingResponse> {
        Box::pin(messages.take(1).map(|_| Ok(wire::replace_body(b":".into()))))
    }

    /// Answers the writer filter, by streaming the body that the pipeline writes.
    pub(in crate::pipeline) fn write(
        self,
        mut messages: BoxStream<'static, ProcessingRequest>,
    ) -> Replies<ProcessingResponse> {
        Box::pin(async_stream::try_stream! {
            let head = messages.next().await.and_then(ResponseHead::of);
            let body = head.and_then(|head| self.claim(&head.header(ID_HEADER)));
            let mut body = body.ok_or_else(|| Status::not_found("no request has this response"))?;
            // Envoy takes a body only once it has sent us the primer's byte.
            messages.next().await;
            yield wire::response_headers(HeaderEdits::removing(vec![MARK_HEADER.into(), ID_HEADER.into()]));
            loop {
                let Piece { bytes, is_last } = body.recv().await.ok_or_else(|| Status::aborted("the request has ended"))?;
                for message in wire::response_body(bytes, is_last) {
                    yield message;
                }
                if is_last {
                    break;
                }
            }
        })
    }

    fn claim(&self, id: &str) -> Option<mpsc::Receiver<Piece>> {
        self.0.lock().bodies.remove(id)
    }
}

impl Takeover {
    pub(super) fn write(&mut self, bytes: Vec<u8>, is_last: bool) {
        self.unsent.push(Piece { bytes, is_last });
    }

    /// Fails if the writer filter has gone, or has never called.
    pub(super) async fn flush(&mut self) -> Result<(), Status> {
        for piece in self.unsent.drain(..) {
            self.writer
                .send_timeout(piece, TIMEOUT)
                .await
                .map_err(|_| Status::aborted("the response has no writer"))?;
        }
        Ok(())
    }
}
