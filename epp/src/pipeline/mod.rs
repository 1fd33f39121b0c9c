//! Takes one request from its headers to its bill. [`serve`] has the steps in order.
//!
//! The pipeline runs as the body of the gRPC response, and not as a task. A client that stops reading therefore applies
//! backpressure to its engine, and a client that disconnects drops everything that its request held. The future can be
//! dropped at any `await`, which is why a request is settled and logged when its [`Context`] is dropped.

mod admit;
mod attempt;
mod billing;
mod claim_page;
mod context;
mod direct;
mod ext_proc;
mod identify;
mod local;
mod log;
mod prefill;
mod progress;
mod read;
mod relay;
mod reserve;
mod settle;
#[cfg(test)]
mod tests;
mod tokenize;
mod writer;

use std::sync::Arc;

use envoy_types::pb::envoy::service::ext_proc::v3::{ProcessingRequest, ProcessingResponse};
pub(crate) use ext_proc::{Mode, Takeovers};
use futures_util::stream::BoxStream;
use http::HeaderMap;
use llmgw_epp_core::{
    Error,
    dispatch::Grant,
    request::{Call, Head, Request},
};
use llmgw_proto::{
    duplex::Replies,
    envoy::{FILTER_METADATA, RETRY_GUARD, takeover},
};
pub(crate) use log::RequestLog;
pub(crate) use tokenize::TokenizeLimiter;

use self::{
    context::Context,
    ext_proc::{ExtProc, ResponseHead},
};
use crate::hub::Hub;

/// Why a request leaves the pipeline before it is complete.
enum EarlyExit {
    Refused(Error),
    ClientLeft,
    /// Envoy has begun a local reply, which it still passes through the picker.
    LocalReply(Box<ResponseHead>),
}

impl From<Error> for EarlyExit {
    fn from(error: Error) -> Self {
        Self::Refused(error)
    }
}

/// A request that has been granted a replica. The context's lease holds its place on that replica.
struct Admitted {
    request: Request,
    head: Head,
    /// The model that the request queued for, which may be a fallback for a spent budget.
    model: Arc<str>,
    grant: Grant,
}

/// Answers one ext_proc call. The call's gRPC `metadata` says which of Envoy's filters is calling.
pub(crate) fn process(
    hub: &Arc<Hub>,
    metadata: &HeaderMap,
    messages: BoxStream<'static, ProcessingRequest>,
) -> Replies<ProcessingResponse> {
    let filter = metadata.get(FILTER_METADATA).and_then(|name| name.to_str().ok());
    let (ext, outbox) = match filter {
        Some(RETRY_GUARD) => return ext_proc::guard_retry(hub.clone(), messages),
        Some(takeover::PRIMER) => return Takeovers::prime(messages),
        Some(takeover::WRITER) => return hub.takeovers.clone().write(messages),
        _ => ExtProc::new(hub, filter == Some(takeover::MAIN), messages),
    };
    let mut cx = Box::new(Context::new(hub.clone(), ext));
    outbox.replies(async move {
        if let Err(early_exit) = serve(&mut cx).await {
            Box::pin(cx.handle_early_exit(early_exit)).await;
        }
        cx.ext.flush().await;
    })
}

/// Runs the request's steps. Each step is boxed, so that a long stream does not keep the memory of the other steps.
async fn serve(cx: &mut Context) -> Result<(), EarlyExit> {
    let Some(admitted) = Box::pin(run_until_granted(cx)).await? else { return Ok(()) };
    if relay::is_chosen(cx, &admitted) {
        Box::pin(relay::run(cx, admitted)).await
    } else {
        Box::pin(direct::run(cx, admitted)).await
    }
}

/// Runs the steps up to the grant of a replica. Returns `None` if the picker has answered the request itself.
async fn run_until_granted(cx: &mut Context) -> Result<Option<Box<Admitted>>, EarlyExit> {
    let mut head = cx.ext.read_head(&cx.hub.settings).await?;
    let identity = identify::identify(cx, &mut head).await?;
    let api = match head.call.clone()? {
        Call::Infer(api) => api,
        call => {
            local::respond(cx, call, &head.caller, identity.as_ref()).await?;
            return Ok(None);
        }
    };
    let mut request = read::read(cx, api, &head).await?;
    if let Some(identity) = &identity {
        identify::attribute(cx, identity, &request, &mut head);
    }
    let selection = reserve::resolve(cx, &request, &mut head)?;
    let model = reserve::reserve(cx, selection, &mut request, &mut head).await?;
    let grant = admit::find_replica(cx, &model, &request, &head).await?;
    Ok(Some(Box::new(Admitted { request, head, model, grant })))
}
