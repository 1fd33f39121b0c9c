//! Keeps the newest routes and keys in Redis. A picker that cannot reach the controller adopts them if they are newer
//! than its own.

use std::{cmp::Ordering, sync::Arc};

use llmgw_proto::v1::{RouteSnapshot, TenantUpdate};
use llmgw_tenancy::millis;
use prost::Message;
use tokio::task::spawn_blocking;
use tracing::{info, warn};

use super::{HandoverError, Store};
use crate::{
    hub::Hub,
    tenancy::{self, Tenancy},
};

/// A Lua script that offers a snapshot to Redis. Its arguments are a version, a lifetime and, optionally, the snapshot.
///
/// It stores the snapshot if the version is newer than the stored version, renews the lifetime if the two are then
/// equal, and returns the stored version. A snapshot therefore expires one lifetime after the last picker used it.
const OFFER: &str = "
local stored = redis.call('HGET', KEYS[1], 'version') or ''
if ARGV[3] and stored < ARGV[1] then
  redis.call('HSET', KEYS[1], 'version', ARGV[1], 'snapshot', ARGV[3])
  stored = ARGV[1]
end
if stored == ARGV[1] then redis.call('PEXPIRE', KEYS[1], ARGV[2]) end
return stored";

/// A snapshot's Redis key, and the version that this picker has. Versions are compared as strings, and an empty version
/// means that there is no snapshot.
struct SnapshotSlot<'a> {
    store: &'a mut Store,
    key: String,
    version: String,
    lifetime_ms: i64,
}

impl<'a> SnapshotSlot<'a> {
    fn new(store: &'a mut Store, hub: &Hub, name: &str, version: Option<String>) -> Self {
        let lifetime_ms = millis(hub.settings.routing.endpoint_cache_max_age);
        Self { key: store.key(name), store, version: version.unwrap_or_default(), lifetime_ms }
    }

    /// Runs [`OFFER`], and returns how this picker's version compares with the stored one.
    async fn offer(&mut self, snapshot: Option<Vec<u8>>) -> Result<Ordering, HandoverError> {
        let mut script = redis::cmd("EVAL");
        script.arg(OFFER).arg(1).arg(&self.key).arg(&self.version).arg(self.lifetime_ms).arg(snapshot);
        let stored: String = self.store.query(&script).await?;
        Ok(self.version.cmp(&stored))
    }

    async fn fetch<M: Message + Default>(&mut self) -> Result<Option<M>, HandoverError> {
        let bytes: Option<Vec<u8>> = self.store.query(redis::cmd("HGET").arg(&self.key).arg("snapshot")).await?;
        Ok(bytes.and_then(|bytes| M::decode(&bytes[..]).ok()))
    }
}

pub(super) async fn exchange_routes(store: &mut Store, hub: &Hub, may_adopt: bool) -> Result<(), HandoverError> {
    let snapshot = hub.routes.borrow().snapshot.clone();
    let version = snapshot.as_ref().map(|snapshot| format!("{:020}.{:020}", snapshot.epoch, snapshot.generation));
    let mut slot = SnapshotSlot::new(store, hub, "routes", version);
    let lacks_controller = || may_adopt && !hub.routes.borrow().is_current;
    match slot.offer(None).await? {
        Ordering::Greater => {
            slot.offer(snapshot.map(|snapshot| snapshot.encode_to_vec())).await?;
        }
        Ordering::Less if lacks_controller() => {
            if let Some(routes) = slot.fetch::<RouteSnapshot>().await?.filter(|_| lacks_controller()) {
                info!("taking routes from another picker");
                hub.routes.send_modify(|latest| latest.snapshot = Some(Arc::new(routes)));
            }
        }
        _ => {}
    }
    Ok(())
}

pub(super) async fn exchange_keys(
    store: &mut Store,
    hub: &Hub,
    tenancy: &Arc<Tenancy>,
    may_adopt: bool,
) -> Result<(), HandoverError> {
    let version =
        tenancy.version().map(|version| format!("{:020}.{:020}", version.revision, tenancy.tokens.keys_changed_at()));
    let mut slot = SnapshotSlot::new(store, hub, "keys", version);
    let lacks_controller = || may_adopt && !tenancy.is_connected();
    match slot.offer(None).await? {
        Ordering::Greater => {
            let tenancy = tenancy.clone();
            slot.offer(spawn_blocking(move || tenancy.snapshot().encode_to_vec()).await.ok()).await?;
        }
        Ordering::Less if lacks_controller() => {
            let local_version = (tenancy.version().map(|version| version.revision), tenancy.tokens.keys_changed_at());
            let is_newer = |tree: &TenantUpdate| {
                let keys_changed_at = tree.issuer_keys.iter().map(|keys| keys.changed_at).max().unwrap_or(0);
                (tree.version.map(|version| version.revision), keys_changed_at) > local_version
            };
            if let Some(tree) = slot.fetch().await?.filter(|tree| lacks_controller() && is_newer(tree)) {
                match tenancy::adopt(tenancy, hub, tree) {
                    Ok(()) => info!(keys = tenancy.keys(), "taking keys from another picker"),
                    Err(error) => warn!(%error, "another picker's keys cannot be used"),
                }
            }
        }
        _ => {}
    }
    Ok(())
}
