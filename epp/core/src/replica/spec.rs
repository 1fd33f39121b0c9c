//! A replica as the routes describe it.

use std::{net::SocketAddr, sync::Arc};

use llmgw_config::EngineKind;
use llmgw_config::engine_traits::Disaggregation;
use llmgw_fleet::Role;

use super::{Access, Provider, access::placeholder_address};

/// A replica's address, engine and limits.
#[derive(Debug, Clone, PartialEq)]
pub struct ReplicaSpec {
    pub name: Arc<str>,
    /// The engine's address. For a provider or an engine behind a proxy, this is a placeholder that only identifies the
    /// replica.
    pub address: SocketAddr,
    pub access: Access,
    pub engine: EngineKind,
    pub pool: Arc<str>,
    pub max_concurrency: Option<u32>,
    /// Requests that may wait inside the engine, if that has been measured.
    pub target_waiting: Option<u32>,
    /// The pool's priority. Higher priorities are filled first.
    pub priority: u32,
    /// Relative capacity, where 100 is usual.
    pub weight: u32,
    /// Whether the picker should subscribe to the engine's KV events.
    pub has_kv_events: bool,
    /// Whether the model has adapters and the engine can serve them.
    pub takes_adapters: bool,
    pub role: Option<Role>,
    /// Only replicas on the same fabric are paired.
    pub fabric: Arc<str>,
    /// The port of SGLang's bootstrap server, on a prefill replica.
    pub bootstrap_port: u16,
    /// Set if the replica is an external provider.
    pub provider: Option<Provider>,
    /// The model name that the engine must list, if llmgw runs it. An engine at this address that does not list the
    /// name belongs to another replica.
    pub listed_as: Option<Arc<str>>,
    /// Set by the dispatcher when it treats each data-parallel rank of an engine as a separate replica.
    pub rank: Option<DataParallelRank>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct DataParallelRank {
    pub index: u32,
    pub count: u32,
}

impl ReplicaSpec {
    pub fn external(name: &str, provider: Provider, max_concurrency: u32, priority: u32) -> Self {
        Self {
            name: name.into(),
            address: placeholder_address(name),
            pool: provider.name.clone(),
            max_concurrency: Some(max_concurrency),
            target_waiting: Some(0),
            priority,
            provider: Some(provider),
            ..Self::default()
        }
    }

    /// A hash that identifies the replica, and is the same on every picker.
    pub(crate) fn name_hash(name: &str, rank_index: u32) -> u64 {
        xxhash_rust::xxh3::xxh3_64_with_seed(name.as_bytes(), rank_index.into())
    }

    pub(crate) fn rank_index(&self) -> u32 {
        self.rank.map_or(0, |rank| rank.index)
    }

    /// The fraction of its engine that this data-parallel rank represents.
    pub(crate) fn share_of_engine(&self) -> f64 {
        1.0 / f64::from(self.rank.map_or(1, |rank| rank.count))
    }

    pub(crate) fn capacity(&self) -> f64 {
        f64::from(self.weight.max(1)) / 100.0 * self.share_of_engine()
    }

    pub(crate) fn answers_any_name(&self) -> bool {
        self.engine.traits().answers_any_name
    }

    /// Whether the replica answers only together with a replica of the other role, as in SGLang's disaggregation.
    pub(crate) fn needs_concurrent_partner(&self) -> bool {
        self.role.is_some() && self.engine.traits().disaggregation == Some(Disaggregation::Concurrent)
    }

    /// Whether requests must go through Relay. Envoy has no API keys or CA certificates for providers and proxied
    /// engines, and Envoy's request to a decode replica could not be cancelled if the concurrent prefill failed.
    pub fn needs_relay(&self) -> bool {
        self.provider.is_some() || self.access.proxy.is_some() || self.needs_concurrent_partner()
    }

    pub(crate) fn takes_same_request_as(&self, other: &Self) -> bool {
        self.access == other.access
    }

    /// The engine's or provider's own name for the model that clients call `served_name`.
    pub fn name_for<'a>(&'a self, served_name: &'a Arc<str>) -> &'a Arc<str> {
        let at_provider = self.provider.as_ref().map(|provider| &provider.model);
        at_provider.or(self.access.model.as_ref()).unwrap_or(served_name)
    }

    /// The address to connect to.
    pub fn socket(&self) -> SocketAddr {
        self.access.proxy.as_ref().map_or(self.address, |proxy| proxy.socket)
    }

    /// The `Host` header to send to the engine.
    pub fn host(&self) -> String {
        self.access.host.as_deref().map_or_else(|| self.socket().to_string(), Into::into)
    }

    pub(crate) fn pairs_with(&self, other: &Self) -> bool {
        self.role.is_some() && other.role.is_some() && self.engine == other.engine && self.fabric == other.fabric
    }
}

impl Default for ReplicaSpec {
    fn default() -> Self {
        Self {
            name: Arc::default(),
            address: ([0; 4], 0).into(),
            access: Access::default(),
            engine: EngineKind::default(),
            pool: Arc::default(),
            max_concurrency: None,
            target_waiting: None,
            priority: 100,
            weight: 100,
            has_kv_events: false,
            takes_adapters: false,
            role: None,
            fabric: Arc::default(),
            bootstrap_port: 0,
            provider: None,
            listed_as: None,
            rank: None,
        }
    }
}
