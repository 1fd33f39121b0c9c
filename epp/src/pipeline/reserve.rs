//! Resolves a request's model, and reserves its likely tokens and cost under its key's limits.

use std::sync::Arc;

use llmgw_epp_core::{
    Error,
    dispatch::Forecast,
    request::{Head, Request},
    response::Adjustments,
    tenancy::{Allowance, Identity, ModelCatalog, ModelSelection, QuotaRequest, Verdict, Warnings},
};
use llmgw_tenancy::Level;

use super::{Context, Mode, billing::Account, tokenize::tokenize};
use crate::{hub::Hub, tenancy::Tenancy, wall_clock};

/// The models that may serve a request.
pub(super) enum Resolved {
    /// With auth off, this model and any of its fallbacks.
    Model(Arc<str>),
    ForKey(Box<KeySelection>),
}

pub(super) struct KeySelection {
    tenancy: Arc<Tenancy>,
    identity: Identity,
    catalog: Arc<ModelCatalog>,
    selection: ModelSelection,
}

/// Resolves the requested model name, and narrows the caller's fallbacks to the models that its key may use.
pub(super) fn resolve(cx: &mut Context, request: &Request, head: &mut Head) -> Result<Resolved, Error> {
    let Some(tenancy) = cx.hub.tenancy.clone() else {
        if request.api.has_token_ids() {
            head.caller.fallbacks = Some(Vec::new());
        }
        // Finding the conversation reads the prompt, which must not happen under the dispatcher's lock.
        let is_split = cx.hub.dispatch(|dispatcher, _| dispatcher.is_split(&request.model));
        let conversation = if is_split { request.conversation(&head.caller) } else { 0 };
        let model = cx.hub.dispatch(|dispatcher, _| dispatcher.resolve(&request.model, &head.caller, conversation))?;
        cx.log.model = Some(model.clone());
        return Ok(Resolved::Model(model));
    };
    // The key is looked up again after each wait, since it may have been revoked meanwhile.
    let identity = tenancy.identify(&head.credentials)?;
    // A draining picker's queue would refuse the request, and the picker might exit before settling its reservation.
    if cx.hub.open_requests.is_closed() && cx.ext.mode() == Mode::OwnEnvoy {
        return Err(Error::ShuttingDown);
    }
    let catalog = tenancy.catalog()?;
    let mut selection =
        catalog.selection(&identity, request.api, &request.model, || request.conversation(&head.caller))?;
    if request.api.has_token_ids() {
        selection.asked.fallbacks.clear();
        selection.free = None;
    }
    cx.log.model = Some(selection.asked.model.clone());
    head.caller.fallbacks = Some(selection.asked.fallbacks.clone());
    if !selection.asked.fallbacks.is_empty()
        && let Some(model) =
            cx.hub.dispatch(|dispatcher, now| dispatcher.serving_model(&selection.asked.model, &head.caller, now))
    {
        selection.allow_for(catalog.price_on(request.api, &model));
    }
    Ok(Resolved::ForKey(Box::new(KeySelection { tenancy, identity, catalog, selection })))
}

/// Reserves under the key's limits, and returns the model to queue for. If a budget does not cover the request, that
/// may be a free fallback model.
pub(super) async fn reserve(
    cx: &mut Context,
    resolved: Resolved,
    request: &mut Request,
    head: &mut Head,
) -> Result<Arc<str>, Error> {
    let for_key = match resolved {
        Resolved::ForKey(for_key) => for_key,
        Resolved::Model(model) => {
            await_context(&cx.hub, &model, request, head).await;
            tokenize(&cx.hub, &model, request, &head.caller).await;
            return Ok(model);
        }
    };
    await_context(&cx.hub, &for_key.selection.asked.model, request, head).await;
    let key_id = for_key.identity.scope(Level::Key).id;
    if !cx.hub.tokenizing.is_paused(key_id, cx.hub.clock.now()) {
        tokenize(&cx.hub, &for_key.selection.asked.model, request, &head.caller).await;
    }
    if let Some(tokens) = for_key.selection.tokens_per_media_part {
        request.set_tokens_per_media_part(tokens);
    }
    let is_waived = open_account(cx, &for_key, request, head).await.inspect_err(|_| {
        cx.hub.tokenizing.pause(key_id, cx.hub.clock.now());
    })?;
    let choice = for_key.selection.free.filter(|_| is_waived).unwrap_or(for_key.selection.asked);
    head.caller.fallbacks = Some(choice.fallbacks);
    Ok(choice.model)
}

/// If the request has a large cap on output tokens and the model's context length is not known yet, waits briefly for a
/// probe to fetch the length.
async fn await_context(hub: &Hub, model: &str, request: &Request, head: &Head) {
    if Adjustments::depends_on_context(request) {
        hub.await_probes(|dispatcher, now| dispatcher.awaits_context(model, &head.caller, now)).await;
    }
}

/// Reserves the request's tokens and cost, and opens its bill. Returns true if a budget does not cover the request and
/// it continues on a free model.
async fn open_account(cx: &mut Context, for_key: &KeySelection, request: &Request, head: &Head) -> Result<bool, Error> {
    let KeySelection { tenancy, identity, catalog, selection } = for_key;
    let usual_output = cx.hub.settings.limits.default_output_tokens;
    let forecast = forecast(&cx.hub, for_key, request, head).await;
    let quota = Arc::new(QuotaRequest::of(request, selection, identity, forecast, usual_output, wall_clock())?);
    let key_id = identity.scope(Level::Key).id;
    let mut account =
        Account { key_id, at: quota.at, catalog: catalog.clone(), reservation: None, allowance: None, forecast };
    let mut is_waived = false;
    if !quota.scopes.is_empty() {
        let (verdict, reservation) = match tenancy.limiter.reserve(quota.clone()).await {
            Err(Error::LimiterDown) if quota.is_only_observed() => (Verdict::default(), None),
            decision => decision?,
        };
        cx.writer.add_headers(verdict.headers(&quota));
        warn_of_limits(cx, tenancy, &quota, &verdict);
        if let Some(error) = verdict.error(&quota) {
            return Err(error);
        }
        is_waived = verdict.waived;
        account.reservation = reservation;
        account.allowance = (identity.has_budget() && !is_waived).then_some(Allowance(verdict.reserved));
    }
    if is_waived {
        cx.writer.add_headers([("x-llmgw-budget-fallback", "true".into())]);
    }
    cx.billing.open(account);
    Ok(is_waived)
}

fn warn_of_limits(cx: &mut Context, tenancy: &Tenancy, quota: &QuotaRequest, verdict: &Verdict) {
    let mut warnings = Warnings::of(quota, verdict, &tenancy.ledger.lock(), &cx.hub.settings.budgets.warn_at);
    cx.writer.add_headers(warnings.headers());
    tenancy.notices.add_exhausted(warnings.exhausted.drain(..));
    cx.log.warnings = (warnings != Warnings::default()).then(|| warnings.into());
}

/// Returns the dispatcher's forecast for sizing the reservation, if a budget or a `tpm` limit applies. Waits briefly
/// for the model's context length if that is needed and not known yet.
async fn forecast(
    hub: &Hub,
    KeySelection { identity, selection, .. }: &KeySelection,
    request: &Request,
    head: &Head,
) -> Forecast {
    let model = &selection.asked.model;
    if !identity.has_budget() && !identity.has_tpm() {
        return Forecast::default();
    }
    if QuotaRequest::depends_on_context(request, selection, identity, hub.settings.limits.default_output_tokens) {
        hub.await_probes(|dispatcher, now| dispatcher.awaits_context(model, &head.caller, now)).await;
    }
    let demand = request.demand(head.caller.clone());
    hub.dispatch(|dispatcher, _| dispatcher.forecast(model, &demand))
}
