//! Authenticates a request. Its identity decides its tenant, band, limits and cache salt.

use llmgw_epp_core::{
    Api, Error,
    request::{Call, Head, Request},
    tenancy::Identity,
};
use llmgw_tenancy::Level;

use super::{Context, Mode, context::TraceParent};

/// Returns the caller's identity, or `None` if the request needs no key. What is known about the caller is written to
/// the request's log even if the request is refused.
pub(super) async fn identify(cx: &mut Context, head: &mut Head) -> Result<Option<Identity>, Error> {
    cx.request_id = std::mem::take(&mut head.request_id);
    cx.writer.set_dialect(head.dialect, head.api);
    cx.log.request_id = cx.request_id.clone();

    let is_open = matches!(
        head.call,
        Ok(Call::Health | Call::ShowClaim | Call::Claim { .. })
            | Err(Error::UnknownPath(_) | Error::DoubledVersion(_) | Error::WebSocket)
    );
    let tenancy = cx.hub.tenancy.as_ref().filter(|_| !is_open);
    let identity = match tenancy {
        Some(tenancy) => tenancy.authenticate(&mut head.credentials).await.map(Some),
        None => Ok(None),
    };
    let mut applied = Ok(());
    if let Ok(Some(identity)) = &identity {
        cx.log.key = Some(identity.scope(Level::Key).path.text().clone());
        applied = identity.apply_to(&mut head.caller, &cx.hub.settings);
    } else if let Some(tenancy) = tenancy {
        // Log the refused key's path, so that the holder of an expired key can find the refusals.
        cx.log.key = tenancy.key_path(&head.credentials);
    }
    // A third-party gateway cannot call a provider.
    head.caller.allows_external &= cx.ext.mode() == Mode::OwnEnvoy;
    head.caller.allows_external &= !head.api.is_some_and(Api::has_token_ids);

    cx.log.band = cx.hub.bands[head.caller.band].clone();
    cx.log.tenant = head.caller.tenant.clone();
    cx.log.api = head.api;
    cx.log.counts_for_team = head.api.is_some() && identity.is_ok();
    if let Some(tracer) = cx.hub.tracer.as_ref().filter(|_| head.api.is_some()) {
        let context = tracer.begin(&head.trace);
        cx.trace_parent =
            Some(TraceParent { header: context.engine_header(), keeps_state: context.client_span.is_some() });
        cx.log.context = Some(context.into());
    }
    applied.and(identity)
}

/// Labels a request's usage, and begins the export of its content if its team has opted in.
pub(super) fn attribute(cx: &mut Context, identity: &Identity, request: &Request, head: &mut Head) {
    cx.log.labels = std::mem::take(&mut head.labels);
    cx.log.labels.complete(request, identity.tags());
    if let Some(destination) = identity.export_to().filter(|_| request.api.generates()) {
        cx.writer.add_headers([("x-llmgw-exported-to", destination.into())]);
        cx.writer.capture = cx.hub.exports.capture(destination, identity.scope(Level::Team).id, request);
    }
}
