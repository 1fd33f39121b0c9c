//! A request's body, as Envoy hands it over.

use std::time::Duration;

use envoy_types::pb::envoy::service::ext_proc::v3::{ProcessingRequest, processing_request::Request as Message};
use llmgw_epp_core::{Error, Time, request::Head};

use super::{Exchange, Received, intake::Halt};

const DISCARD_PATIENCE: Duration = Duration::from_millis(250);
const DISCARD_LIMIT: Duration = Duration::from_secs(5);
/// A stated length costs a client nothing, so room is made for only this many times what has come.
const MOST_GROWTH: usize = 2;
/// For the fields that are added for the engine.
const SPARE_BYTES: usize = 256;

#[derive(Default)]
pub(super) struct Upload {
    pub(super) deadline: Time,
    pub(super) is_complete: bool,
    pub(super) trailer_names: Option<Vec<String>>,
}

impl Exchange {
    pub(super) async fn read_body(&mut self, upload: &mut Upload, head: &Head) -> Result<Vec<u8>, Halt> {
        let mut body = Vec::new();
        while let Some(chunk) = self.next_chunk(upload, upload.deadline).await? {
            let limit = self.hub.settings.limits.max_request_bytes;
            if body.len() + chunk.len() > limit.0 {
                return Err(Error::TooLarge(limit).into());
            }
            self.held.add(&head.caller, chunk.len())?;
            if body.is_empty() {
                body = chunk;
            } else {
                make_room(&mut body, chunk.len(), head.content_length);
                body.extend_from_slice(&chunk);
            }
        }
        Ok(body)
    }

    /// Envoy closes on a client that is still sending, and most clients then report a broken pipe instead of our error.
    pub(super) async fn discard_rest(&mut self, upload: &mut Upload) -> Result<(), Halt> {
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

    pub(super) async fn receive(&mut self, deadline: Time) -> Result<Box<ProcessingRequest>, Halt> {
        match self.inbox.receive(&self.hub, deadline).await {
            Received::Message(message) => Ok(message),
            Received::Closed => Err(Halt::Overtaken(None)),
            Received::Late => Err(Error::UploadTimeout(self.hub.settings.timeouts.upload).into()),
            Received::Interrupted => Err(Error::ShuttingDown.into()),
        }
    }
}

/// A body that outgrows its room is copied.
fn make_room(body: &mut Vec<u8>, more: usize, content_length: Option<usize>) {
    let needed = body.len() + more;
    if let Some(length) = content_length.filter(|length| *length >= needed && needed > body.capacity()) {
        body.reserve_exact(length.min(needed * MOST_GROWTH) + SPARE_BYTES - body.len());
    }
}
