//! The dispatcher's state, for metrics and for the controller.

use std::{collections::BTreeMap, sync::Arc};

use super::{Dispatcher, HealthStatus, ModelId, ReplicaId, ReplicaSpec, Scores, State, fair::BandQueue};
use crate::{Time, replica::Replica};

#[derive(Debug, Clone)]
pub struct ReplicaStatus {
    pub id: ReplicaId,
    pub spec: Arc<ReplicaSpec>,
    pub health_status: HealthStatus,
    /// Why the replica is ejected or on trial.
    pub ejection_reason: Option<&'static str>,
    pub inflight: u32,
    pub stale: bool,
    /// The number of sequences that the engine runs at once, as declared or as learned by seeing the engine full.
    pub slots: Option<u32>,
    pub scores: Scores,
    /// The number of prompt blocks that the replica is thought to have cached.
    pub indexed_blocks: usize,
    /// The number of the engine's KV blocks in the precise index, while that index is trusted.
    pub precise_blocks: Option<usize>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct QueueStatus {
    pub model: Arc<str>,
    /// The band's index in the settings.
    pub band: usize,
    pub depth: usize,
}

#[derive(Debug, Clone, PartialEq)]
pub struct PoolStatus {
    pub model: Arc<str>,
    pub pool: Arc<str>,
    /// The mean saturation of the model's replicas, weighted by capacity. An ejected replica counts as full.
    pub saturation: f64,
}

/// A model's KV caches, over the replicas that are in rotation and whose size is known.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct CacheStatus {
    pub model: Arc<str>,
    pub(super) engines: f64,
    pub capacity_tokens: u64,
    pub(super) running_tokens: u64,
    /// The tokens of the conversations that are expected back.
    pub(super) idle_tokens: u64,
    /// The number of long prompts that are queued at this picker until a KV cache has room.
    pub held_conversations: u64,
    pub(super) held_tokens: u64,
}

impl CacheStatus {
    pub fn working_set_tokens(&self) -> u64 {
        self.running_tokens + self.idle_tokens
    }
}

impl<W> Dispatcher<W> {
    /// Returns one status for each engine, which covers all its data-parallel ranks.
    pub fn replicas(&self, now: Time) -> Vec<ReplicaStatus> {
        let engines = self.fleet.replicas.iter().filter(|(_, replica)| replica.spec.rank_index() == 0);
        let statuses = engines.map(|(id, first)| {
            let ranks = || self.fleet.ranks_of_engine(id).map(|id| &self.fleet.replicas[id]);
            ReplicaStatus {
                id,
                spec: first.spec.clone(),
                health_status: ranks().map(|rank| rank.health.status(now)).min().unwrap_or(HealthStatus::Healthy),
                ejection_reason: ranks().find_map(|rank| rank.health.ejection_reason()),
                inflight: ranks().map(|rank| rank.load.sequences).sum(),
                stale: first.stale,
                slots: ranks().map(Replica::known_slots).sum(),
                scores: first.scores,
                indexed_blocks: ranks().map(|rank| rank.index.len()).sum(),
                precise_blocks: first.precise.as_ref().filter(|index| index.is_trusted()).map(|index| index.len()),
            }
        });
        statuses.collect()
    }

    pub fn caches(&self, now: Time) -> Vec<CacheStatus> {
        self.fleet.models.keys().map(|id| self.cache_status(id, now)).collect()
    }

    pub(super) fn cache_status(&self, id: ModelId, now: Time) -> CacheStatus {
        let model = &self.fleet.models[id];
        let mut status = CacheStatus { model: model.name.clone(), ..CacheStatus::default() };
        for (_, replica) in
            self.fleet.replicas_of(id).filter(|(_, replica)| replica.health.status(now) < HealthStatus::Ejected)
        {
            let Some(capacity) = replica.retained_tokens() else { continue };
            status.engines += replica.spec.share_of_engine();
            status.capacity_tokens += capacity;
            status.running_tokens += replica.running_tokens(self.fleet.uncoordinated_pickers());
            if model.protects_conversations() {
                status.idle_tokens += replica.working_set.idle_tokens(usize::MAX);
            }
        }
        let long_prompts =
            model.queues.iter().flat_map(BandQueue::long_prompts).filter_map(|ticket| self.waiting(ticket));
        for waiting in long_prompts.filter(|_| model.protects_conversations()) {
            status.held_conversations += 1;
            status.held_tokens += (waiting.demand.prompt_tokens as f64 * model.rates.token_scale()) as u64;
        }
        status
    }

    pub fn queues(&self) -> Vec<QueueStatus> {
        let mut statuses = Vec::new();
        for (id, model) in &self.fleet.models {
            for (band, queue) in model.queues.iter().enumerate() {
                statuses.push(QueueStatus {
                    model: model.name.clone(),
                    band,
                    depth: queue.len() + self.parked_in(id, band).count(),
                });
            }
        }
        statuses
    }

    pub fn pools(&self, now: Time) -> Vec<PoolStatus> {
        let mut sums: BTreeMap<(Arc<str>, Arc<str>), (f64, f64)> = BTreeMap::new();
        for (id, model) in &self.fleet.models {
            for (_, replica) in self.fleet.replicas_of(id) {
                let is_out = replica.health.status(now) == HealthStatus::Ejected;
                let saturation = if is_out {
                    1.0
                } else {
                    replica.saturation(&self.settings.admission, self.fleet.uncoordinated_pickers())
                };
                let (filled, capacity) = sums.entry((model.name.clone(), replica.spec.pool.clone())).or_default();
                *filled += saturation * replica.capacity;
                *capacity += replica.capacity;
            }
        }
        sums.into_iter()
            .map(|((model, pool), (filled, capacity))| PoolStatus { model, pool, saturation: filled / capacity })
            .collect()
    }

    /// For each model, whether it has a replica in rotation, or starts one on demand.
    pub fn usability(&self, now: Time) -> Vec<(Arc<str>, bool)> {
        let has_replica = |id| self.fleet.best_health(id, true, now).is_some_and(|best| best < HealthStatus::Ejected);
        self.fleet
            .models
            .iter()
            .map(|(id, model)| (model.name.clone(), has_replica(id) || model.cold_start_hold().is_some()))
            .collect()
    }

    /// Each model and band that this picker has served lately.
    pub fn active_bands(&self, now: Time) -> Vec<(Arc<str>, usize)> {
        let models = self.fleet.models.values();
        models.flat_map(|model| model.activity.local_bands(now).map(|band| (model.name.clone(), band))).collect()
    }

    /// The replicas that have left the routes, and that a request may still be using.
    pub fn lingering(&mut self) -> Vec<Arc<str>> {
        let is_used = |id: ReplicaId| {
            self.requests.values().any(|state| matches!(state, State::InFlight(in_flight) if in_flight.may_use(id)))
        };
        self.fleet.removed_replicas.retain(|id, _| is_used(*id));
        self.fleet.removed_replicas.values().map(|replica| replica.name.clone()).collect()
    }

    pub fn ejected(&self, now: Time) -> Vec<Arc<str>> {
        let ejected = self.replicas(now).into_iter().filter(|replica| replica.health_status == HealthStatus::Ejected);
        ejected.map(|replica| replica.spec.name.clone()).collect()
    }

    pub fn held_bytes(&self) -> usize {
        self.held_bytes
    }
}
