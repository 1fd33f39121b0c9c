//! Watches the controller for keys, limits and spend. The last state stays in use while the controller is down.

use std::{convert::Infallible, sync::atomic::Ordering};

use llmgw_epp_core::tenancy::Directory;
use llmgw_proto::{
    MAX_SNAPSHOT_BYTES, Reconnect, tls,
    transport::{Address, ConnectError},
    v1::{TenantUpdate, WatchTenants, tenants_client::TenantsClient},
};
use tonic::Code;
use tracing::{info, warn};

use super::Tenancy;
use crate::{hub::Hub, wall_clock, watch::WatchError};

struct Watcher<'a> {
    tenancy: &'a Tenancy,
    hub: &'a Hub,
    epoch: u64,
    /// A full snapshot of the tenant tree that has only partly arrived.
    partial_snapshot: Option<Directory>,
}

pub(super) async fn run(tenancy: &Tenancy, hub: &Hub, controller: &Address) {
    let mut watcher = Watcher { tenancy, hub, epoch: 0, partial_snapshot: None };
    if let Some(cache) = &tenancy.cache
        && let Some(saved) = cache.lock().await.load(tenancy.settings.routing.endpoint_cache_max_age).await
        && tenancy.keys().is_none()
    {
        let _ = watcher.apply(saved);
    }
    watcher.stay_connected(controller).await;
}

/// Applies a full snapshot that another picker received from the controller.
pub(crate) fn adopt(tenancy: &Tenancy, hub: &Hub, tree: TenantUpdate) -> Result<(), WatchError> {
    Watcher { tenancy, hub, epoch: 0, partial_snapshot: None }.apply(tree)?;
    tenancy.confirmation_due.notify_one();
    Ok(())
}

impl Watcher<'_> {
    async fn stay_connected(&mut self, controller: &Address) {
        let mut reconnect = Reconnect::default();
        loop {
            let Err(error) = self.receive(controller).await;
            self.partial_snapshot = None;
            self.hub.dispatch(|dispatcher, _| dispatcher.shared_caches.disconnected());
            self.hub.mark_controller_unreachable();
            let was_connected = self.tenancy.controller.send_replace(None).is_some();
            if reconnect.should_log(&error, was_connected) {
                warn!(%controller, %error, "no controller; keeping the last keys and trying again");
            }
            reconnect.back_off().await;
        }
    }

    async fn receive(&mut self, controller: &Address) -> Result<Infallible, WatchError> {
        let files = self.tenancy.settings.tls.as_ref();
        let mut client =
            TenantsClient::new(controller.connect(files).await?).max_decoding_message_size(MAX_SNAPSHOT_BYTES);
        let has_keys =
            self.tenancy.directory.read().as_ref().is_some_and(|directory| directory.scopes().next().is_some());
        let watch = WatchTenants {
            gateway: self.tenancy.name.clone(),
            has_keys,
            version: self.tenancy.version().map(Into::into),
        };
        let mut updates = match client.watch(tls::call(watch, files).await.map_err(ConnectError::from)?).await {
            Err(status) if status.code() == Code::FailedPrecondition => {
                client.offer(tls::call(self.tenancy.snapshot(), files).await.map_err(ConnectError::from)?).await?;
                return Err(status.into());
            }
            opened => opened?.into_inner(),
        };
        while let Some(update) = updates.message().await? {
            let ends_tree = update.ends_tree;
            let withdraws = update.withdraws;
            self.apply(update)?;
            if ends_tree && self.tenancy.controller.send_replace(Some(client.clone())).is_none() {
                info!(%controller, keys = self.tenancy.keys(), "watching keys");
                self.hub.dispatch(|dispatcher, now| dispatcher.shared_caches.connected(now));
                self.hub.cache_used.notify_one();
            }
            if ends_tree || withdraws {
                self.tenancy.confirmation_due.notify_one();
            }
        }
        Err(WatchError::Ended)
    }

    fn apply(&mut self, update: TenantUpdate) -> Result<(), WatchError> {
        if update.epoch < self.epoch {
            return Err(WatchError::Stale);
        }
        self.epoch = update.epoch;
        if update.begins_tree {
            self.partial_snapshot = Some(Directory::default());
        }
        let scopes = update.scopes.into_iter().map(TryInto::try_into).collect::<Result<Vec<_>, _>>()?;
        let changes_tree =
            update.ends_tree || !scopes.is_empty() || !update.removed.is_empty() || !update.issuer_keys.is_empty();
        let tenancy = self.tenancy;
        let now = wall_clock();
        for spend in update.spend {
            tenancy.ledger.lock().learn(spend.id, spend.into(), now);
        }
        for keys in update.issuer_keys {
            tenancy.tokens.set_keys(keys);
        }
        for cache_use in &update.cache_uses {
            self.hub.dispatch(|dispatcher, _| dispatcher.shared_caches.learn(&cache_use.model, cache_use.into()));
        }
        let mut current = tenancy.directory.write();
        if let Some(directory) = self.partial_snapshot.as_mut().or(current.as_mut()) {
            for scope in scopes {
                directory.insert(scope);
            }
            for id in &update.removed {
                directory.remove(*id);
            }
        }
        // The old tree is freed only after the write lock is released, so that requests do not wait for that.
        let _old_tree = match self.partial_snapshot.take_if(|_| update.ends_tree) {
            Some(complete_tree) => current.replace(complete_tree),
            None => None,
        };
        if update.ends_tree || update.version.is_some() {
            *tenancy.version.write() = update.version.map(Into::into);
        }
        drop(current);
        if let Some(directory) = tenancy.directory.read().as_ref().filter(|_| update.ends_tree) {
            tenancy.ledger.lock().retain(|id| directory.contains(id));
        }
        for id in &update.removed {
            tenancy.ledger.lock().forget(*id);
        }
        tenancy.is_cache_dirty.store(true, Ordering::Relaxed);
        if changes_tree {
            tenancy.tree_changed.notify_one();
        }
        if update.ends_tree {
            self.hub.refresh_readiness();
        }
        Ok(())
    }
}
