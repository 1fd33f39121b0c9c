//! The call to the replica that reads a request's prompt for another.

use std::sync::Arc;

use futures_util::future::BoxFuture;
use http::HeaderMap;
use llmgw_epp_core::{
    dispatch::{Grant, Outcome},
    request::Request,
};
use tokio::time::timeout;
use tracing::warn;

use super::release::rewrite_for;
use crate::{
    engine_call::{EngineCall, Heard, MAX_ANSWER_BYTES},
    hub::{Hub, Lease},
};

/// Dropping it hangs up.
pub(super) type PrefillCall = BoxFuture<'static, Result<Vec<u8>, Outcome>>;

/// `None` unless the grant has a handoff. The dispatcher hears how the call ends.
pub(super) fn call(
    hub: &Arc<Hub>,
    request: &Request,
    lease: &Lease,
    grant: &Grant,
    headers: HeaderMap,
) -> Option<PrefillCall> {
    let handoff = grant.handoff.as_ref()?;
    let body = handoff.prefill_body(request.clone(), rewrite_for(grant, &hub.settings));
    let (hub, ticket, replica, model) =
        (hub.clone(), lease.ticket, handoff.replica.clone(), grant.served_model.clone());
    let call = EngineCall::start(replica.address, request.api.path(), headers, body, &hub.settings.timeouts);
    Some(Box::pin(async move {
        let answer = timeout(hub.settings.timeouts.first_token, read(call)).await.unwrap_or(Err(Outcome::TimedOut));
        let outcome = answer.as_ref().err().copied().unwrap_or(Outcome::Completed);
        hub.dispatch(|dispatcher, now| dispatcher.prefill_ended(ticket, outcome, now));
        hub.metrics.count_prefill(&model, answer.is_ok());
        if !matches!(outcome, Outcome::Completed | Outcome::NoVerdict) {
            warn!(replica = &*replica.name, ?outcome, "a prefill has failed");
        }
        answer
    }))
}

async fn read(mut call: EngineCall) -> Result<Vec<u8>, Outcome> {
    let mut answer = Vec::new();
    loop {
        match call.next().await {
            Heard::Head(head) if head.status.is_success() => {}
            Heard::Head(head) => return Err(Outcome::of_error_status(head.status.as_u16())),
            Heard::Chunk { bytes, is_last } if answer.len() + bytes.len() <= MAX_ANSWER_BYTES => {
                answer.extend(bytes);
                if is_last {
                    return Ok(answer);
                }
            }
            Heard::Unreachable => return Err(Outcome::TurnedAway),
            Heard::Chunk { .. } | Heard::BrokeOff => return Err(Outcome::Fault),
        }
    }
}
