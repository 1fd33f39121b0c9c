//! Recovers a store that was lost, rolled back or restored, using the newer state of gateways or of the replaced store.

use std::{io, time::Duration};

use futures_util::Stream;
use llmgw_controller_core::tenancy::{CarriedOver, Change, Recovery, StoreRelation};
use llmgw_tenancy::{Millis, Path, Scope, StoreVersion};
use serde_json::json;
use tracing::{error, warn};

use super::{READ_ALL_TIMEOUT, RegistryError, TenantRegistry, WRITE_TIMEOUT, now};
use crate::store::history::{INIT, RECOVER, RESTORE, store_event};

/// After the controller starts, gateways are expected to reconnect and offer their trees within this time.
const GATEWAY_RECONNECT_GRACE: Duration = Duration::from_secs(2);
/// The actor in the audit log for changes that are recovered from a gateway.
const GATEWAY: &str = "gateway";

/// A gateway's copy of the whole tenant tree, which it sends when the store lacks changes that the gateway has.
#[derive(Clone)]
pub(crate) struct Offer {
    pub(crate) version: StoreVersion,
    pub(crate) scopes: Vec<Scope>,
}

/// The response to a gateway that asks to watch the tenant tree.
pub(crate) enum WatchDecision {
    Watch,
    /// The gateway must first send its tree as an [`Offer`], for this reason.
    Offer(RegistryError),
}

pub(crate) struct RestoreOutcome {
    pub(crate) rows: u64,
    pub(crate) carried: CarriedOver,
    /// The time of the backup's last change. It is set if neither a gateway nor the old store could supply later
    /// changes.
    pub(crate) keys_as_of: Option<Millis>,
    /// The time of the backup's last change. It is set if later changes came only from a gateway, which has no
    /// passwords or roles.
    pub(crate) accounts_as_of: Option<Millis>,
    pub(crate) revision: i64,
}

/// Decides whether a gateway may watch, or must first offer its tree. `known` is its version, or `None` if it has no
/// keys.
pub(crate) async fn check_gateway(
    tenants: &TenantRegistry,
    known: Option<StoreVersion>,
) -> Result<WatchDecision, RegistryError> {
    tenants.await_load().await?;
    let Some(known) = known else { return tenants.refuse_if_lost().map(|()| WatchDecision::Watch) };
    let objection = match store_relation(tenants, known).await? {
        StoreRelation::Known => return Ok(WatchDecision::Watch),
        StoreRelation::GatewayAhead => return Ok(WatchDecision::Offer(RegistryError::Behind)),
        StoreRelation::StoreLost => RegistryError::Lost,
        StoreRelation::Foreign => RegistryError::Foreign,
    };
    let has_as_new = tenants.offer.lock().as_ref().is_some_and(|offer| offer.version.revision >= known.revision);
    if has_as_new { Err(objection) } else { Ok(WatchDecision::Offer(objection)) }
}

async fn store_relation(tenants: &TenantRegistry, known: StoreVersion) -> Result<StoreRelation, RegistryError> {
    if tenants.is_lost() {
        return Ok(StoreRelation::StoreLost);
    }
    if tenants.state.lock().has_been_at(known) {
        return Ok(StoreRelation::Known);
    }
    let lineage = tenants.store.with_timeout(WRITE_TIMEOUT, tenants.store.lineage(known)).await?;
    let store_relation = lineage.store_relation(known);
    if store_relation == StoreRelation::StoreLost {
        tenants.set_lost(lineage.version);
    }
    Ok(store_relation)
}

/// Merges a gateway's tree at once if it is from this store, and otherwise keeps it for a later restore.
pub(crate) async fn take_offer(tenants: &TenantRegistry, offer: Offer) -> Result<(), RegistryError> {
    let mut writer = tenants.lock_writer().await?;
    let is_caught_up = tenants.catch_up(&mut writer).await;
    match store_relation(tenants, offer.version).await? {
        StoreRelation::Known => {}
        StoreRelation::GatewayAhead => {
            let newer_here = tenants
                .store
                .with_timeout(READ_ALL_TIMEOUT, tenants.store.subjects_since(offer.version.changed_at))
                .await?;
            let (mut change, carried) = tenants.read(|tree, _| {
                let mut recovery = Recovery::new(tree, &[], now())?;
                recovery.learn_from_gateway(offer.scopes, |path| newer_here.contains(&**path.text()));
                Ok::<_, RegistryError>(recovery.finish())
            })?;
            change.audit_events.push(store_event(RECOVER, offer.version.changed_at, json!({})));
            let revoked = carried.revoked_keys.len();
            let rotated = carried.rotated_keys.len();
            warn!(revoked, rotated, "the store lacked changes that a gateway has, and has taken them over");
            tenants
                .commit_change(&mut writer, change, GATEWAY, StoreVersion::next_after_replacement, is_caught_up)
                .await?;
        }
        store_relation => {
            if store_relation == StoreRelation::Foreign {
                error!("{}", RegistryError::Foreign);
            }
            let mut kept = tenants.offer.lock();
            if kept.as_ref().is_none_or(|kept| kept.version.revision < offer.version.revision) {
                *kept = Some(offer);
            }
        }
    }
    Ok(())
}

/// Restores a backup in one transaction.
pub(crate) async fn restore(
    tenants: &TenantRegistry,
    lines: impl Stream<Item = io::Result<String>>,
    replace: bool,
    revive: &[Path],
    actor: &str,
) -> Result<RestoreOutcome, RegistryError> {
    tenants.await_load().await?;
    if tenants.is_lost() {
        tokio::time::sleep_until(tenants.started + GATEWAY_RECONNECT_GRACE).await;
    }
    let mut writer = tenants.lock_writer().await?;
    tenants.catch_up(&mut writer).await?;
    let deleted_accounts = tenants.store.deleted_accounts().await?;
    let current = tenants.store.lineage(StoreVersion::default()).await?;
    let restored = tenants.store.restore(lines, replace).await?;

    let backup = restored.version;
    let is_same_store = |version: StoreVersion| !version.is_blank() && version.store_id == backup.store_id;
    let is_store_usable = is_same_store(current.version) && current.has_scopes;
    let is_best_known = |offer: &Offer| {
        let is_behind_store = is_store_usable && offer.version.revision <= current.version.revision;
        is_same_store(offer.version) && offer.version.revision >= backup.revision && !is_behind_store
    };
    let offer = tenants.offer.lock().clone().filter(is_best_known);
    let accounts_as_of =
        offer.as_ref().filter(|offer| offer.version.revision > backup.revision).map(|_| backup.changed_at);
    let mut recovery = Recovery::new(&restored.tree, revive, now())?;
    let known_until = match offer {
        Some(offer) => {
            recovery.learn_from_gateway(offer.scopes, |_| false);
            Some(offer.version.changed_at)
        }
        None => {
            tenants.read(|tree, _| recovery.learn_from_store(tree, &deleted_accounts));
            is_store_usable.then_some(current.version.changed_at)
        }
    };
    if accounts_as_of.is_some() || (known_until.is_none() && tenants.is_lost()) {
        recovery.end_sessions();
    }
    let (mut change, carried) = recovery.finish();
    let rows = restored.rows;
    change.audit_events.push(store_event(
        RESTORE,
        known_until.unwrap_or(0).max(backup.changed_at),
        json!({"rows": rows}),
    ));
    restored.commit(&change, actor, now()).await?;

    *tenants.offer.lock() = None;
    tenants.catch_up(&mut writer).await?;
    let keys_as_of = known_until.is_none().then_some(backup.changed_at);
    Ok(RestoreOutcome { rows, carried, keys_as_of, accounts_as_of, revision: tenants.state.lock().version.revision })
}

/// Accepts the store as it is. Gateways then discard the keys of any other store.
pub(crate) async fn init(tenants: &TenantRegistry, actor: &str) -> Result<(), RegistryError> {
    let mut writer = tenants.lock_writer().await?;
    tenants.catch_up(&mut writer).await?;
    let change = Change { audit_events: vec![store_event(INIT, now(), json!({}))], ..Change::default() };
    tenants.commit_change(&mut writer, change, actor, StoreVersion::next_after_replacement, Ok(())).await?;
    *tenants.offer.lock() = None;
    Ok(())
}
