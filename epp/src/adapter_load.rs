//! Loads a LoRA adapter on an engine. Other requests and pickers may be loading the same adapter concurrently.

use llmgw_epp_core::{
    adapter::{Adapter, ModelList},
    dispatch::ReplicaSpec,
};
use tokio::sync::Mutex;
use xxhash_rust::xxh3::xxh3_64;

use crate::{engine_call::EngineCallError, hub::Hub};

const MAX_REASON_CHARS: usize = 500;

#[derive(Debug, thiserror::Error)]
pub(crate) enum LoadError {
    #[error(transparent)]
    Call(#[from] EngineCallError),
    #[error("the engine does not list its models")]
    Unlisted,
    #[error("the engine answers {0}")]
    Refused(String),
    #[error("it takes longer than routing.adapterLoadTimeout")]
    Timeout,
}

/// Locks, striped by replica and adapter, so that one request cannot unload what another has just loaded.
pub(crate) struct AdapterLocks([Mutex<()>; 64]);

impl Default for AdapterLocks {
    fn default() -> Self {
        Self(std::array::from_fn(|_| Mutex::default()))
    }
}

pub(crate) async fn ensure(hub: &Hub, replica: &ReplicaSpec, adapter: &Adapter) -> Result<(), LoadError> {
    let AdapterLocks(locks) = &hub.adapter_locks;
    let hash = xxh3_64(format!("{} {}", replica.name, adapter.name).as_bytes());
    let load_with_lock = async {
        let _guard = locks[hash as usize % locks.len()].lock().await;
        load(hub, replica, adapter).await
    };
    tokio::time::timeout(hub.settings.routing.adapter_load_timeout, load_with_lock)
        .await
        .unwrap_or(Err(LoadError::Timeout))
}

/// Success is decided by the engine's model list, because an engine refuses to load an adapter that another picker has
/// loaded meanwhile.
async fn load(hub: &Hub, engine: &ReplicaSpec, adapter: &Adapter) -> Result<(), LoadError> {
    let fetch = |route, body| hub.engines.fetch(engine, route, body, hub.settings.routing.adapter_load_timeout);
    let listing = ModelList::read(&fetch(ModelList::ROUTE, None).await?.1).ok_or(LoadError::Unlisted)?;
    if listing.has(adapter) {
        return Ok(());
    }
    let mut last_response = String::new();
    for (route, body) in listing.load_requests(adapter) {
        let (status, response) = fetch(route, Some(body)).await?;
        last_response = format!("{status} on {route}: {:.MAX_REASON_CHARS$}", String::from_utf8_lossy(&response));
    }
    let listing = ModelList::read(&fetch(ModelList::ROUTE, None).await?.1).ok_or(LoadError::Unlisted)?;
    if listing.has(adapter) { Ok(()) } else { Err(LoadError::Refused(last_response)) }
}
