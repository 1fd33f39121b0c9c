//! The call to the prefill replica, for disaggregated prefill and decode.

use std::{pin::pin, sync::Arc};

use futures_util::future::BoxFuture;
use llmgw_epp_core::{
    dispatch::{Grant, Outcome, Ticket},
    request::{Request, Rewrite},
    response::Deadlines,
};
use tokio::time::timeout_at;
use tracing::warn;

use super::{Context, attempt::engine_headers};
use crate::{engine_call::EngineCall, hub::Hub};

/// A running prefill. Dropping it cancels the call.
pub(super) type PrefillCall = BoxFuture<'static, Result<Vec<u8>, Outcome>>;

/// Starts the prefill call, or returns `None` if the grant has no handoff from a prefill replica. The call's outcome is
/// reported to the dispatcher.
pub(super) fn call(
    cx: &Context,
    request: &Request,
    ticket: Ticket,
    grant: &Grant,
    cap: Option<u64>,
) -> Option<PrefillCall> {
    let handoff = grant.handoff.as_ref()?;
    let hub = cx.hub.clone();
    let body = handoff.prefill_body(request.clone(), Rewrite::of(grant, hub.settings.routing.inject_usage, cap));
    let call = hub.upstreams.call(&handoff.replica, request.api, engine_headers(cx, &[]), body);
    let replica = handoff.replica.clone();
    let model = grant.served_model.clone();
    Some(Box::pin(async move {
        let response = read_in_time(&hub, ticket, call).await;
        let outcome = response.as_ref().err().copied().unwrap_or(Outcome::Completed);
        hub.dispatch(|dispatcher, now| dispatcher.prefill_ended(ticket, outcome, now));
        hub.metrics.count_prefill(&model, response.is_ok());
        if !matches!(outcome, Outcome::Completed | Outcome::NoVerdict) {
            warn!(replica = &*replica.name, ?outcome, "a prefill has failed");
        }
        response
    }))
}

/// Reads the prefill's response, with the same timeout as a stream's first token.
async fn read_in_time(hub: &Arc<Hub>, ticket: Ticket, call: EngineCall) -> Result<Vec<u8>, Outcome> {
    let mut deadlines = Deadlines::new(&hub.settings.timeouts, true, hub.clock.now());
    let mut response = pin!(call.read_whole());
    loop {
        if let Ok(response) = timeout_at(hub.clock.instant(deadlines.next()), response.as_mut()).await {
            return response;
        }
        let alive_until = || hub.dispatch(|dispatcher, _| dispatcher.alive_until(ticket));
        if deadlines.check(hub.clock.now(), alive_until).is_some() {
            return Err(Outcome::TimedOut);
        }
    }
}
