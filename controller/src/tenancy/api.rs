//! The admin API's routes for the tenancy tree.

use std::sync::Arc;

use axum::{Router, extract::DefaultBodyLimit};
use llmgw_controller_core::{
    api::{
        ApplyRequest, ChangeReport, DeleteQuery, Empty, GatewayQuery, ImportRequest, LimitsPatch, LimitsView, List,
        NewScope, PathQuery, RotateRequest, ScopeQuery, ScopeView, Timestamp, TopUpRequest, endpoints,
    },
    tenancy::{self, Account, AuditEvent, Delivery, GatewayView, Issued, TenancyError},
};
use llmgw_tenancy::{Level, Limits, Path, Period, TopUp};
use serde_json::json;

use super::{
    accounts, reports, session,
    views::{self, model_warnings},
};
use crate::{
    api_router::{ApiCall, ApiRouter},
    error::ApiError,
    hub::Hub,
    state::tenants::{EditOutcome, RegistryError, now},
};

const MAX_BODY_BYTES: usize = 64 << 20;
const MAX_WARNINGS: usize = 20;

pub(crate) fn router() -> Router<Arc<Hub>> {
    ApiRouter::default()
        .serve(endpoints::LIST_SCOPES, list)
        .serve(endpoints::CREATE_SCOPE, create)
        .serve(endpoints::DELETE_SCOPE, delete)
        .serve(endpoints::APPLY_SCOPES, apply)
        .serve(endpoints::IMPORT_SCOPES, import)
        .serve(endpoints::ROTATE_KEY, rotate)
        .serve(endpoints::SHOW_LIMITS, show_limits)
        .serve(endpoints::PATCH_LIMITS, patch_limits)
        .serve(endpoints::ADD_TOP_UP, add_top_up)
        .serve(endpoints::END_TOP_UPS, end_top_ups)
        .serve(endpoints::LIST_GATEWAYS, list_gateways)
        .serve(endpoints::FORGET_GATEWAY, forget_gateway)
        .serve(endpoints::LIST_ACCOUNTS, accounts::list)
        .serve(endpoints::CREATE_ACCOUNT, accounts::create)
        .serve(endpoints::PATCH_ACCOUNT, accounts::patch)
        .serve(endpoints::RESET_PASSWORD, accounts::reset_password)
        .serve_raw(endpoints::SHOW_SESSION, session::show)
        .serve_raw(endpoints::END_SESSION, session::end)
        .serve(endpoints::SUM_USAGE, reports::usage)
        .serve(endpoints::LIST_USAGE_RECORDS, reports::usage_records)
        .serve(endpoints::LIST_REQUESTS, reports::requests)
        .serve(endpoints::READ_AUDIT_LOG, reports::audit)
        .serve_raw(endpoints::BACK_UP, reports::backup)
        .serve_raw(endpoints::RESTORE, reports::restore)
        .serve(endpoints::INIT_STORE, reports::init)
        .finish()
        .layer(DefaultBodyLimit::max(MAX_BODY_BYTES))
}

async fn list(ApiCall { hub, actor, input, .. }: ApiCall<ScopeQuery>) -> Result<List<ScopeView>, ApiError> {
    let ScopeQuery { level, under, all } = input;
    hub.tenants.loaded().await?;
    let under = actor.authorize_path(&hub.tenants, under)?;
    let last_uses = if level == Level::Key { hub.tenants.store.last_uses(None).await? } else { Default::default() };

    let state = hub.tenants.state.lock();
    if let Some(missing) = under.as_ref().filter(|under| !all && state.tree.find(under).is_none()) {
        return Err(RegistryError::from(TenancyError::NotFound(missing.clone())).into());
    }
    let is_wanted = |path: &Path| path.level() == level && under.as_ref().is_none_or(|under| path.is_within(under));
    let mut found = Vec::from_iter(
        state.tree.entries().filter(|entry| is_wanted(&entry.scope.path) && (all || entry.deleted_at.is_none())),
    );
    found.sort_by_key(|entry| (&entry.scope.path, entry.created_at));
    let now = now();
    let views =
        found.into_iter().map(|entry| views::scope_view(&state, entry, last_uses.get(&entry.scope.id).copied(), now));
    Ok(List { items: views.collect() })
}

async fn create(ApiCall { hub, actor, input, .. }: ApiCall<NewScope>) -> Result<ChangeReport, ApiError> {
    if let Some(account) = actor.account().filter(|_| actor.limited_account().is_some()) {
        return create_own_key(&hub, account, input).await;
    }
    let NewScope { path, limits, parents, expires_at, delivery, token } = input;
    let warnings = model_warnings(&path, &limits, &hub.publisher.models());
    let edit = hub.tenants.edit(actor.name(), |editor| {
        editor.create(&path, limits, expires_at, parents)?;
        match token {
            Some(rule) => editor.accept_tokens(&path, rule).map(|()| None),
            None if path.level() == Level::Key => editor.issue(&path, delivery, 0).map(Some),
            None => Ok(None),
        }
    });
    let (issued, edited) = edit.await?;
    Ok(report(&hub, edited, issued, warnings))
}

/// Creates a key in the caller's own project. Callers who are not operators may create nothing else.
async fn create_own_key(hub: &Hub, account: &Account, key: NewScope) -> Result<ChangeReport, ApiError> {
    let own_project = hub.tenants.read(|tree, _| tree.project_of(account).map(|project| project.scope.path.clone()));
    let is_plain = key.limits == Limits::default() && key.token.is_none() && matches!(key.delivery, Delivery::Shown);
    if own_project.is_none() || key.path.parent() != own_project || !is_plain {
        return Err(ApiError::Forbidden("your role can make only keys in your own project, with a name and an expiry"));
    }
    let edit = hub
        .tenants
        .edit(account.email.text(), |editor| editor.create_own_key(account.id, key.path.name(), key.expires_at));
    let (secret, edited) = edit.await?;
    Ok(report(hub, edited, Some(Issued::Key(secret)), Vec::new()))
}

async fn delete(ApiCall { hub, actor, input, .. }: ApiCall<DeleteQuery>) -> Result<ChangeReport, ApiError> {
    let deletion = hub.tenants.edit(actor.name(), |editor| match actor.limited_account() {
        Some(account) => editor.revoke_as(account, &input.path),
        None => editor.delete(&input.path, input.recursive),
    });
    let ((), edited) = deletion.await?;
    Ok(report(&hub, edited, None, Vec::new()))
}

async fn apply(ApiCall { hub, actor, input, .. }: ApiCall<ApplyRequest>) -> Result<ChangeReport, ApiError> {
    let ApplyRequest { scopes, prune, dry_run } = input;
    let models = hub.publisher.models();
    hub.tenants.loaded().await?;
    let (mut warnings, edited) =
        hub.tenants.edit_or_dry_run(actor.name(), dry_run, |editor| tenancy::apply(editor, &scopes, prune)).await?;
    warnings.truncate(MAX_WARNINGS);
    let with_limits = scopes.iter().filter_map(|scope| Some((&scope.path, scope.limits.as_ref()?)));
    warnings.extend(with_limits.flat_map(|(path, limits)| model_warnings(path, limits, &models)).take(MAX_WARNINGS));
    Ok(report(&hub, edited, None, warnings))
}

async fn import(ApiCall { hub, actor, input, .. }: ApiCall<ImportRequest>) -> Result<ChangeReport, ApiError> {
    let ImportRequest { scopes, dry_run } = input;
    hub.tenants.loaded().await?;
    let (mut warnings, edited) =
        hub.tenants.edit_or_dry_run(actor.name(), dry_run, |editor| tenancy::import(editor, &scopes)).await?;
    let models = hub.publisher.models();
    warnings.extend(scopes.iter().flat_map(|scope| model_warnings(&scope.path, &scope.limits, &models)));
    Ok(report(&hub, edited, None, warnings))
}

async fn rotate(ApiCall { hub, actor, input, .. }: ApiCall<RotateRequest>) -> Result<ChangeReport, ApiError> {
    let RotateRequest { path, overlap_ms, delivery } = input;
    let (issued, edited) = hub.tenants.edit(actor.name(), |editor| editor.issue(&path, delivery, overlap_ms)).await?;
    Ok(report(&hub, edited, Some(issued), Vec::new()))
}

async fn show_limits(ApiCall { hub, actor, input, .. }: ApiCall<PathQuery>) -> Result<LimitsView, ApiError> {
    let PathQuery { path } = input;
    let models = hub.publisher.models();
    hub.tenants.loaded().await?;
    actor.authorize_path(&hub.tenants, Some(path.clone()))?;
    let state = hub.tenants.state.lock();
    let entry = state.tree.find(&path).ok_or_else(|| RegistryError::from(TenancyError::NotFound(path.clone())))?;
    let mut view = views::limits_view(&state, entry, &models, now());
    // The organisation's spend is hidden, since it is largely that of other teams.
    if !actor.sees_everything()
        && let Some(org) = view.items.first_mut()
    {
        org.spent_today = None;
        org.spent_this_month = None;
    }
    Ok(view)
}

async fn patch_limits(ApiCall { hub, actor, input, .. }: ApiCall<LimitsPatch>) -> Result<ChangeReport, ApiError> {
    let LimitsPatch { path, limits } = input;
    let new_limits: Limits = serde_json::from_value(limits.clone().into()).unwrap_or_default();
    let warnings = model_warnings(&path, &new_limits, &hub.publisher.models());
    let ((), edited) = hub.tenants.edit(actor.name(), |editor| editor.patch(&path, limits)).await?;
    Ok(report(&hub, edited, None, warnings))
}

async fn add_top_up(ApiCall { hub, actor, input, .. }: ApiCall<TopUpRequest>) -> Result<ChangeReport, ApiError> {
    let TopUpRequest { path, amount, period, until } = input;
    hub.tenants.loaded().await?;
    let limits =
        hub.tenants.read(|tree, _| tree.find(&path).map(|entry| entry.scope.limits.enforced())).unwrap_or_default();
    let has_only_daily = limits.monthly_budget.is_none() && limits.daily_budget.is_some();
    let period = period.unwrap_or(if has_only_daily { Period::Day } else { Period::Month });
    let top_up = TopUp { period, amount, until: until.unwrap_or_else(|| period.end(now())) };
    let ((), edited) = hub.tenants.edit(actor.name(), |editor| editor.top_up(&path, top_up)).await?;
    Ok(report(&hub, edited, None, Vec::new()))
}

async fn end_top_ups(ApiCall { hub, actor, input, .. }: ApiCall<PathQuery>) -> Result<ChangeReport, ApiError> {
    let ((), edited) = hub.tenants.edit(actor.name(), |editor| editor.end_top_ups(&input.path)).await?;
    Ok(report(&hub, edited, None, Vec::new()))
}

async fn list_gateways(ApiCall { hub, .. }: ApiCall) -> Result<List<GatewayView>, ApiError> {
    hub.tenants.await_load().await?;
    let revision = hub.tenants.state.lock().last_withdrawal;
    Ok(hub.tenants.gateways.views(revision).into())
}

async fn forget_gateway(ApiCall { hub, actor, input, .. }: ApiCall<GatewayQuery>) -> Result<Empty, ApiError> {
    let GatewayQuery { name } = input;
    hub.tenants.await_load().await?;
    hub.change(|fleet, _| fleet.forget_picker(&name));
    let is_forgotten = hub.tenants.gateways.change(|gateways| gateways.forget(&name));
    if !is_forgotten {
        return Err(ApiError::UnknownGateway(name));
    }
    hub.tenants.fleet_audit.add(actor.name(), AuditEvent::new("gateway.forget", name, json!({})));
    hub.tenants.fleet_audit.flush().await;
    Ok(Empty {})
}

fn report(hub: &Hub, edited: EditOutcome, issued: Option<Issued>, mut warnings: Vec<String>) -> ChangeReport {
    let auth = &hub.settings.auth;
    if !auth.enabled {
        warnings.push("keys and limits have no effect until `auth.enabled` is set".into());
    }
    let mut report = views::change_report(edited, warnings);
    match issued {
        Some(Issued::Key(key)) => report.key = Some(key),
        Some(Issued::Link { token, expires_at }) => {
            report.link = Some(format!("{}/claim/{token}", auth.public_url.trim_end_matches('/')));
            report.link_expires_at = Some(Timestamp(expires_at));
        }
        Some(Issued::InSecret(secret)) => report.delivered_in = Some(secret.to_string()),
        None => {}
    }
    report
}
