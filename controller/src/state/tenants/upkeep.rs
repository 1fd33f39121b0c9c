//! Background maintenance of the store: saving runtime state, refilling the disk reserve, and pruning old usage.

use std::{collections::BTreeMap, convert::Infallible, time::Duration};

use llmgw_controller_core::tenancy::oldest_hours_kept;
use llmgw_tenancy::{Millis, ScopeId, millis};
use tokio::time::sleep;

use super::{READ_ALL_TIMEOUT, TICK, TenantRegistry, WRITE_TIMEOUT, feed::KeySet, now, traffic_log};
use crate::store::StoreError;

const PRUNE_INTERVAL: Duration = Duration::from_secs(600);
/// The names of the rows in the `runtime_state` table.
const GATEWAYS: &str = "gateways";
const CACHE_USERS: &str = "cacheUsers";
const KEY_SETS: &str = "issuerKeys";

/// Loads what the previous controller saved, and the requests that may still be in flight.
pub(super) async fn load_saved_state(tenants: &TenantRegistry) -> Result<(), StoreError> {
    tenants.store.create_side_tables().await?;
    let gateways = match tenants.store.load_runtime_state(GATEWAYS).await? {
        Some(gateways) => gateways,
        None => serde_json::from_str(&tenants.store.marker.read_gateways().await).unwrap_or_default(),
    };
    let cache_users = tenants.store.load_runtime_state(CACHE_USERS).await?.unwrap_or_default();
    let key_sets: BTreeMap<String, KeySet> = tenants.store.load_runtime_state(KEY_SETS).await?.unwrap_or_default();
    let longest_request = tenants.settings.admission.longest_wait() + tenants.settings.timeouts.total;
    let unfinished = tenants.store.unfinished(now().saturating_sub(millis(longest_request))).await?;

    tenants.gateways.change(|known| known.merge_earlier(gateways));
    let mut state = tenants.state.lock();
    state.cache_users = cache_users;
    for (name, keys) in key_sets.into_iter().filter(|(name, _)| tenants.settings.auth.issuers.contains_key(name)) {
        state.key_sets.entry(name).or_insert(keys);
    }
    for (request, cost) in unfinished {
        state.unfinished.update(request, Some(cost), now());
    }
    Ok(())
}

/// Saves the runtime state whenever it changes. A failed write is retried, and other writes log the store's errors.
pub(super) async fn keep_saving_runtime_state(tenants: &TenantRegistry) -> Infallible {
    tenants.until_loaded().await;
    let mut saved_gateways = String::new();
    let mut saved_cache_users = String::new();
    let mut saved_key_sets = String::new();
    loop {
        refill_reserve(tenants).await;
        merge_stored_confirmations(tenants).await;
        tenants.gateways.change(|gateways| gateways.prune(now()));
        let gateways = tenants.gateways.to_json();
        if gateways != saved_gateways {
            let _ = tenants.store.marker.write_gateways(&gateways).await;
            save_runtime_state(tenants, GATEWAYS, gateways, &mut saved_gateways).await;
        }
        let cache_users = serde_json::to_string(&tenants.state.lock().cache_users).unwrap_or_default();
        if cache_users != saved_cache_users {
            save_runtime_state(tenants, CACHE_USERS, cache_users, &mut saved_cache_users).await;
        }
        let key_sets = serde_json::to_string(&tenants.state.lock().key_sets).unwrap_or_default();
        if key_sets != saved_key_sets {
            save_runtime_state(tenants, KEY_SETS, key_sets, &mut saved_key_sets).await;
        }
        tenants.gateways.await_next_save(TICK).await;
    }
}

async fn refill_reserve(tenants: &TenantRegistry) {
    if let Some(reserve) = &tenants.store.reserve
        && !reserve.is_whole().await
        && let Ok(_writer) = tenants.lock_writer().await
    {
        reserve.refill().await;
    }
}

async fn save_runtime_state(tenants: &TenantRegistry, name: &'static str, json: String, saved: &mut String) {
    if let Ok(_writer) = tenants.lock_writer().await
        && tenants.store.with_timeout(WRITE_TIMEOUT, tenants.store.save_runtime_state(name, json.clone())).await.is_ok()
    {
        *saved = json;
    }
}

/// Reads gateways' confirmations from the store. A gateway that is disconnected from this controller may be connected
/// to another controller that shares the store.
async fn merge_stored_confirmations(tenants: &TenantRegistry) {
    if !tenants.gateways.away().is_empty()
        && let Ok(Some(stored)) =
            tenants.store.with_timeout(WRITE_TIMEOUT, tenants.store.load_runtime_state(GATEWAYS)).await
    {
        tenants.gateways.change(|gateways| gateways.take_confirmations(&stored));
    }
}

pub(super) async fn keep_pruning(tenants: &TenantRegistry) -> Infallible {
    let store = &tenants.store;
    let usage = &tenants.settings.usage;
    tenants.until_loaded().await;
    let mut pruned_until = BTreeMap::new();
    loop {
        let [requests, hours] = [usage.retention, usage.hourly_retention].map(|age| now().saturating_sub(millis(age)));
        while let Ok(writer) = tenants.lock_writer().await
            && let Ok(true) = store.with_timeout(WRITE_TIMEOUT, store.prune(requests, hours)).await
        {
            drop(writer);
            sleep(TICK / 5).await;
        }
        prune_largest_teams(tenants, requests, &mut pruned_until).await;
        traffic_log::prune(tenants).await;
        sleep(PRUNE_INTERVAL).await;
    }
}

/// Limits the request records after `since` to `usage.maxRequests`. `pruned_until` avoids scanning the same rows again.
async fn prune_largest_teams(tenants: &TenantRegistry, since: Millis, pruned_until: &mut BTreeMap<ScopeId, Millis>) {
    let store = &tenants.store;
    let Ok(counts) = store.with_timeout(READ_ALL_TIMEOUT, store.hourly_counts(since)).await else { return };
    let oldest_kept = oldest_hours_kept(counts, tenants.settings.usage.max_requests);
    pruned_until.retain(|team, _| oldest_kept.contains_key(team));
    for (team, end) in oldest_kept {
        let start = pruned_until.entry(team).or_insert(since);
        while *start < end {
            let Ok(writer) = tenants.lock_writer().await else { return };
            let Ok(next) = store.with_timeout(WRITE_TIMEOUT, store.prune_team(team, *start..end)).await else { return };
            *start = next;
            drop(writer);
            sleep(TICK / 5).await;
        }
    }
}
