//! Tells the controller which revision of the keys this picker enforces, and which teams use unsalted caches.

use std::sync::Arc;

use llmgw_proto::v1::{CacheUses, Confirmation};
use llmgw_tenancy::millis;
use tracing::debug;

use super::Tenancy;
use crate::hub::Hub;

/// Confirms the revision of the keys whenever a confirmation is due. A failed confirmation is repeated when the watch
/// reconnects.
pub(super) async fn keep_confirming(tenancy: &Arc<Tenancy>) {
    loop {
        tenancy.confirmation_due.notified().await;
        let Some(version) = tenancy.version() else { continue };
        // A restart must not bring back a key whose revocation was confirmed.
        if let Some(cache) = &tenancy.cache {
            cache.lock().await.save_or_remove(tenancy).await;
        }
        send(tenancy, Confirmation { gateway: tenancy.name.clone(), revision: version.revision, stale_for_ms: None })
            .await;
    }
}

pub(super) async fn report_shutdown(tenancy: &Tenancy) {
    let could_start_stale = tenancy.cache.is_some() || !tenancy.settings.redis.urls.is_empty();
    let stale_for = if could_start_stale { millis(tenancy.settings.routing.endpoint_cache_max_age) } else { 0 };
    let revision = tenancy.version().map_or(0, |version| version.revision);
    send(tenancy, Confirmation { gateway: tenancy.name.clone(), revision, stale_for_ms: Some(stale_for) }).await;
}

/// Tells the controller about `other`, a picker that is serving without a connection to it, so that revocations wait
/// for that picker too.
pub(crate) async fn report_disconnected_picker(tenancy: &Tenancy, other: String) {
    send(tenancy, Confirmation { gateway: other, revision: 0, stale_for_ms: None }).await;
}

async fn send(tenancy: &Tenancy, confirmation: Confirmation) {
    if let Err(error) = tenancy.call(confirmation, async |mut controller, call| controller.confirm(call).await).await {
        debug!(error, "keys cannot be confirmed");
    }
}

pub(super) async fn keep_announcing(tenancy: &Tenancy, hub: &Hub) {
    loop {
        hub.cache_used.notified().await;
        let uses = hub.dispatch(|dispatcher, _| Vec::from_iter(dispatcher.shared_caches.uses().map(Into::into)));
        if uses.is_empty() {
            continue;
        }
        let announced =
            tenancy.call(CacheUses { uses }, async |mut controller, call| controller.announce_cache_uses(call).await);
        if let Err(error) = announced.await {
            debug!(error, "the use of caches cannot be announced");
        }
    }
}
