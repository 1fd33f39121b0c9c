//! Gathers the facts for `ctl doctor` and the console's overview.

use std::sync::{Arc, atomic::Ordering};

use llmgw_config::settings::Tls;
use llmgw_controller_core::{
    api::Checkup,
    checkup::{CheckupInputs, PickerStatus},
};
use llmgw_proto::{tls, v1::PickerStats};

use crate::{api_router::ApiCall, error::ApiError, hub::Hub};

pub(super) async fn run(ApiCall { hub, .. }: ApiCall) -> Result<Checkup, ApiError> {
    let facts = facts(&hub).await;
    Ok(Checkup { items: facts.run_checks(hub.now()), version: facts.version })
}

pub(crate) async fn facts(hub: &Hub) -> CheckupInputs {
    let files = hub.settings.tls.clone();
    let loaded = tokio::task::spawn_blocking(move || files.as_ref().map(own_certificates)).await;
    let mut certificates = loaded.ok().flatten().unwrap_or_default();
    certificates.extend(hub.insight.certificates.lock().values().map(|(holder, end)| (holder.clone(), Some(*end))));
    certificates.sort();
    certificates.dedup();
    let is_store_up = hub.tenants.loaded().await.is_ok() && hub.tenants.is_up();
    let (nodes, models) = hub.read(|fleet, now| (fleet.node_views(), fleet.model_views(now)));
    CheckupInputs {
        version: env!("CARGO_PKG_VERSION").into(),
        is_catching_up: hub.read(|fleet, now| fleet.is_catching_up(now)),
        has_auth: hub.settings.auth.enabled,
        is_store_up,
        is_store_lost: hub.tenants.is_lost(),
        gateways_away: hub.tenants.gateways.away(),
        is_state_saved: !hub.cannot_save.load(Ordering::Relaxed),
        has_bad_files: hub.resources_valid.get().is_some_and(|valid| valid.get() == 0),
        certificates,
        pickers: hub.insight.picker_stats().into_iter().map(Arc::unwrap_or_clone).map(picker_facts).collect(),
        nodes,
        task_failures: hub.task_failures.list(),
        pools: hub.read(|fleet, _| fleet.pool_views()),
        models,
        endpoints: hub.publisher.routes().iter().map(|route| route.endpoints.len()).sum(),
    }
}

fn own_certificates(files: &Tls) -> Vec<(String, Option<i64>)> {
    let ends = tls::expiries(files);
    let end_of = |setting| ends.iter().find(|(name, _)| *name == setting).map(|(_, end)| *end);
    ["tls.ca", "tls.cert"].map(|setting| (format!("the controller's {setting}"), end_of(setting))).into()
}

fn picker_facts(stats: PickerStats) -> PickerStatus {
    let endpoints = stats.endpoints;
    PickerStatus {
        name: stats.picker_name,
        version: stats.version,
        envoy_versions: (!stats.is_extension).then_some(stats.envoy_versions),
        has_auth: stats.has_auth,
        reaches_redis: stats.reaches_redis,
        usage_waiting_bytes: stats.usage_waiting_bytes,
        usage_dropped: stats.usage_dropped,
        usage_damaged_bytes: stats.usage_damaged_bytes,
        is_journal_failing: stats.is_journal_failing,
        metrics_errors: endpoints
            .into_iter()
            .filter_map(|endpoint| Some((endpoint.name, endpoint.metrics_error?)))
            .collect(),
    }
}
