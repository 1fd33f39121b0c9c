//! Answers the filter that asks whether Envoy may make a third or a fourth attempt.

use std::sync::Arc;

use envoy_types::pb::envoy::service::ext_proc::v3::{
    ProcessingRequest, ProcessingResponse, processing_request::Request as Message,
};
use futures_util::{StreamExt, stream::BoxStream};
use llmgw_epp_core::Error;
use llmgw_proto::duplex::Replies;

use super::{HeaderEdits, wire};
use crate::hub::Hub;

/// Refuses a further attempt once two engines have failed during a request, because the request may be crashing them.
pub(in crate::pipeline) fn guard_retry(
    hub: Arc<Hub>,
    mut messages: BoxStream<'static, ProcessingRequest>,
) -> Replies<ProcessingResponse> {
    Box::pin(async_stream::stream! {
        let Some(first) = messages.next().await else { return };
        let (attempt, _) = wire::origin(&first.attributes);
        let Some(Message::RequestHeaders(headers)) = first.request else { return };
        let id = wire::into_pairs(headers).find(|(name, _)| name == "x-request-id").map(|(_, id)| id).unwrap_or_default();
        if hub.access_log.allows_attempt(&String::from_utf8_lossy(&id), attempt - 1).await {
            yield Ok(wire::pass_request_headers());
        } else {
            // The request's pipeline sees this response as a local reply from Envoy, and writes the client's error.
            yield Ok(wire::immediate(Error::EngineUnreachable.status(), HeaderEdits::default(), Vec::new()));
        }
    })
}
