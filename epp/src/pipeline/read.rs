//! Takes in a request's body, and reads what the gateway needs to know of it.

use llmgw_epp_core::{
    Api, Error,
    request::{Head, Request},
};

use super::{Context, Halt};
use crate::hub::HeldBytes;

/// A larger body is read on another thread, so that it does not delay the streams on this one.
const INLINE_BYTES: usize = 1 << 20;
/// A stated length costs a client nothing, so room is made for only this many times what has come.
const MOST_GROWTH: usize = 2;
/// For the fields that are added for the engine.
const SPARE_BYTES: usize = 256;

pub(super) async fn read(cx: &mut Context, api: Api, head: &Head) -> Result<(Request, HeldBytes), Halt> {
    let settings = cx.hub.settings.clone();
    if cx.hub.open_requests.len() > settings.limits.max_concurrent_requests as usize {
        cx.hub.dispatch(|dispatcher, now| dispatcher.displace_for(&head.caller, now))?;
    }
    let mut held = HeldBytes::new(cx.hub.clone());
    let mut body = Vec::new();
    while let Some(chunk) = cx.ext.next_body_chunk().await? {
        let limit = settings.limits.max_request_bytes;
        if body.len() + chunk.len() > limit.0 {
            return Err(Error::TooLarge(limit).into());
        }
        held.add(&head.caller, chunk.len())?;
        append(&mut body, chunk, head.content_length);
    }

    let is_small = body.len() <= INLINE_BYTES;
    let parse = move || Request::read(api, body, &settings.limits.allowed_media_hosts);
    let request =
        if is_small { parse() } else { tokio::task::spawn_blocking(parse).await.unwrap_or(Err(Error::ShuttingDown)) }?;
    if request.stream && cx.ext.can_stream() {
        cx.writer.expect_stream(api, cx.ext.arrived());
    }
    Ok((request, held))
}

/// A body that outgrows its room is copied.
fn append(body: &mut Vec<u8>, chunk: Vec<u8>, content_length: Option<usize>) {
    if body.is_empty() {
        *body = chunk;
        return;
    }
    let needed = body.len() + chunk.len();
    if let Some(length) = content_length.filter(|length| *length >= needed && needed > body.capacity()) {
        body.reserve_exact(length.min(needed * MOST_GROWTH) + SPARE_BYTES - body.len());
    }
    body.extend_from_slice(&chunk);
}
