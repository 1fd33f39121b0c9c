//! Scopes as the admin API shows them.

use llmgw_controller_core::{
    api::{ChangeReport, KeyView, LimitsView, ScopeView, SecretView, Timestamp, TopUpView},
    tenancy::{Entry, GatewayState, GatewayView, Tree},
};
use llmgw_tenancy::{Level, Limits, Millis, Path, Period, Scope};

use crate::state::{
    publisher::Models,
    tenants::{EditOutcome, State},
};

pub(super) fn scope_view(state: &State, entry: &Entry, last_used: Option<Millis>, now: Millis) -> ScopeView {
    let scope = &entry.scope;
    let spent = |period| Some(state.spending.during(scope.id, period, now).to_string());
    let top_ups = scope.top_ups.iter().filter(|top_up| now < top_up.until);
    ScopeView {
        path: scope.path.clone(),
        level: scope.path.level(),
        state: scope_state(&state.tree, entry, now).into(),
        limits: scope.limits.clone(),
        spent_today: spent(Period::Day),
        spent_this_month: spent(Period::Month),
        created_at: Timestamp(entry.created_at),
        deleted_at: entry.deleted_at.map(Timestamp),
        resource: entry.resource().map(Into::into),
        top_ups: top_ups
            .map(|top_up| TopUpView { period: top_up.period, amount: top_up.amount, until: Timestamp(top_up.until) })
            .collect(),
        key: (scope.path.level() == Level::Key).then(|| key_view(scope, last_used, now)),
    }
}

fn key_view(key: &Scope, last_used: Option<Millis>, now: Millis) -> KeyView {
    let working = key.secrets.iter().filter(|secret| secret.expires_at.is_none_or(|at| at > now));
    KeyView {
        token: key.token_rule.as_deref().cloned(),
        secrets: working
            .map(|secret| SecretView { prefix: secret.prefix.clone(), expires_at: secret.expires_at.map(Timestamp) })
            .collect(),
        expires_at: key.expires_at.map(Timestamp),
        last_used_at: last_used.map(Timestamp),
    }
}

/// The levels from the organisation down to `entry`, and the limits that result.
pub(super) fn limits_view(state: &State, entry: &Entry, models: &Models, now: Millis) -> LimitsView {
    let upwards = Vec::from_iter(state.tree.lineage(entry.scope.id));
    let served = |name: &String| models.get(name).map_or(name, |(served, _)| served).clone();
    let by_served_names = |limits: &Limits| Limits {
        models: limits.models.as_ref().map(|names| names.iter().map(served).collect()),
        ..limits.clone()
    };
    let effective = upwards.iter().map(|entry| by_served_names(&entry.scope.limits)).reduce(Limits::under);
    let levels = upwards.iter().rev().map(|entry| scope_view(state, entry, None, now));
    LimitsView { items: levels.collect(), effective: effective.unwrap_or_default() }
}

pub(crate) fn scope_state(tree: &Tree, Entry { scope, deleted_at, link, .. }: &Entry, now: Millis) -> &'static str {
    match (scope.path.level(), deleted_at) {
        (Level::Key, Some(_)) => "revoked",
        (_, Some(_)) => "deleted",
        _ if scope.expires_at.is_some_and(|at| at <= now) => "expired",
        _ if tree.lineage(scope.id).any(|level| level.scope.is_suspended) => "suspended",
        _ if scope.token_rule.is_some() => "active",
        (Level::Key, _) if scope.secrets.is_empty() && link.as_ref().is_some_and(|link| link.expires_at > now) => {
            "unclaimed"
        }
        (Level::Key, _) if scope.secrets.is_empty() => "unissued",
        _ => "active",
    }
}

/// Warns of unknown models in `limits`, and of a budget fallback that is not free. These are not errors, since a model
/// may be created or changed after the limits that name it.
pub(super) fn model_warnings(path: &Path, limits: &Limits, models: &Models) -> Vec<String> {
    let named = limits.models.iter().flatten().chain(&limits.budget_fallback);
    let unknown = named
        .filter(|name| !models.contains_key(*name))
        .map(|name| format!("`{path}`: no model is served as `{name}` now"));
    let paid =
        limits.budget_fallback.iter().filter(|name| models.get(*name).is_some_and(|(_, price)| !price.is_free()));
    unknown
        .chain(paid.map(|name| format!("`{path}`: the budget fallback `{name}` is used only while its price is 0")))
        .collect()
}

pub(super) fn change_report(edited: EditOutcome, mut warnings: Vec<String>) -> ChangeReport {
    if edited.is_unstored {
        warnings.push(
            "the change is in force, but the store cannot be written to; it is stored as soon as that is possible"
                .into(),
        );
    }
    let (stopped, unconfirmed): (Vec<_>, Vec<_>) =
        edited.unconfirmed.into_iter().partition(|gateway| gateway.state == GatewayState::Stopped);
    warnings.extend(stopped.iter().map(|GatewayView { name, .. }| {
        format!("the gateway {name} is stopped; if it starts soon without the controller, it has its older keys")
    }));
    let unconfirmed_gateways = unconfirmed.into_iter().map(|gateway| gateway.name).collect();
    ChangeReport { changes: edited.audit_events, warnings, unconfirmed_gateways, ..ChangeReport::default() }
}
