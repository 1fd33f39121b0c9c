//! Feeds KV events to the precise prefix index, and finds an engine to tokenize a prompt.

use std::sync::Arc;

use super::{Dispatcher, HealthStatus, ReplicaId, ReplicaSpec};
use crate::{
    Time,
    kv::{Batch, PreciseIndex},
};

/// The engine and parameters with which to tokenize a model's prompt.
#[derive(Debug)]
pub struct TokenizeTarget {
    pub engine: Arc<ReplicaSpec>,
    /// The model's served name.
    pub model: Arc<str>,
    pub block_sizes: Vec<usize>,
    pub adapter: Option<Arc<str>>,
    pub salt: Option<u64>,
}

impl<W> Dispatcher<W> {
    /// `None` unless the model has a precise index, and a healthy replica that can tokenize.
    pub fn tokenizer(&mut self, name: &str, salt: Option<u64>, now: Time) -> Option<TokenizeTarget> {
        let (id, model) = self.fleet.find(name).ok().filter(|(_, model)| model.has_precise_index)?;
        let able = self.fleet.replicas_of(id).map(|(_, replica)| replica).filter(|replica| replica.spec.has_kv_events);
        let able: Vec<_> = able.filter(|replica| replica.health.status(now) == HealthStatus::Healthy).collect();
        let mut block_sizes: Vec<usize> =
            able.iter().filter_map(|replica| replica.precise.as_ref()?.block_size()).collect();
        block_sizes.sort_unstable();
        block_sizes.dedup();
        let adapter = model.adapters.get(name);
        Some(TokenizeTarget {
            engine: self.rng.choice(&able)?.spec.clone(),
            model: model.name.clone(),
            block_sizes,
            adapter: adapter.map(|adapter| adapter.name.clone()),
            salt: adapter.map(|adapter| adapter.salted(salt)).or(salt),
        })
    }

    /// Gives the replica an empty precise index, or removes its index.
    pub fn follow_kv_events(&mut self, id: ReplicaId, is_following: bool) {
        if let Some(replica) = self.fleet.replicas.get_mut(id) {
            replica.precise = is_following.then(PreciseIndex::default);
        }
    }

    /// The number of the next expected batch of KV events. `None` once the replica has gone down or restarted, after
    /// which the caller must subscribe to its events again.
    pub fn next_kv_batch(&self, id: ReplicaId) -> Option<u64> {
        Some(self.fleet.replicas.get(id)?.precise.as_ref()?.next_batch)
    }

    /// Applies a batch of KV events. Returns whether the index was lost, because batches were missed or it grew too
    /// large.
    pub fn kv_batch(&mut self, id: ReplicaId, number: u64, batch: Batch) -> bool {
        let Some(replica) = self.fleet.replicas.get_mut(id) else { return false };
        let prefix = &self.settings.routing.prefix;
        let cache_tokens = replica.cache_tokens().unwrap_or(prefix.approx_tree.default_cache_tokens);
        let Some(index) = &mut replica.precise else { return false };
        index.apply(number, batch, cache_tokens, prefix.precise.max_blocks)
    }
}
