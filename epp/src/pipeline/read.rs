//! Receives and parses a request's body.

use llmgw_epp_core::{
    Api, Error,
    request::{Head, Request},
};

use super::{Context, EarlyExit};
use crate::hub::OpenRequest;

/// A larger body is parsed on a blocking thread, so that it does not delay the streams on this thread.
const INLINE_BYTES: usize = 1 << 20;
/// A client can claim any `Content-Length`, so the buffer grows to at most this multiple of the bytes received.
const MAX_GROWTH_FACTOR: usize = 2;
/// Spare buffer capacity for the fields that the gateway adds for the engine.
const SPARE_BYTES: usize = 256;

pub(super) async fn read(cx: &mut Context, api: Api, head: &Head) -> Result<Request, EarlyExit> {
    let settings = cx.hub.settings.clone();
    let body = upload(cx, head).await?;

    let is_small = body.len() <= INLINE_BYTES && !api.takes_audio();
    let content_type = api.takes_audio().then(|| head.content_type.clone());
    let parse = move || match content_type {
        Some(content_type) => Request::read_form(api, body, &content_type),
        None => Request::read(api, body, &settings.limits.allowed_media_hosts),
    };
    let request = if is_small {
        parse()?
    } else {
        tokio::task::spawn_blocking(parse).await.unwrap_or(Err(Error::ShuttingDown))?
    };
    request.check_multipliers(&cx.hub.settings.limits)?;
    if request.stream && cx.ext.can_stream() {
        cx.writer.expect_stream(api, cx.ext.arrived());
    }
    Ok(request)
}

async fn upload(cx: &mut Context, head: &Head) -> Result<Vec<u8>, EarlyExit> {
    let (open, mut displaced) = OpenRequest::begin(cx.hub.clone(), &head.caller)?;
    let open = cx.open_request.insert(open);
    let limit = cx.hub.settings.limits.max_request_bytes;
    let mut body = Vec::new();
    loop {
        let chunk = tokio::select! {
            biased;
            chunk = cx.ext.next_body_chunk() => chunk?.unwrap_or_default(),
            _ = &mut displaced => return Err(Error::Displaced.into()),
        };
        if body.len() + chunk.len() > limit.0 {
            return Err(Error::TooLarge(limit).into());
        }
        let is_last = cx.ext.has_whole_request();
        open.hold_bytes(chunk.len(), is_last)?;
        append(&mut body, chunk, head.content_length);
        if is_last {
            return Ok(body);
        }
    }
}

/// Appends a chunk, and reserves capacity ahead so that the body is copied less often.
fn append(body: &mut Vec<u8>, chunk: Vec<u8>, content_length: Option<usize>) {
    if body.is_empty() {
        *body = chunk;
        return;
    }
    let needed = body.len() + chunk.len();
    if let Some(length) = content_length.filter(|length| *length >= needed && needed > body.capacity()) {
        body.reserve_exact(length.min(needed * MAX_GROWTH_FACTOR) + SPARE_BYTES - body.len());
    }
    body.extend_from_slice(&chunk);
}
