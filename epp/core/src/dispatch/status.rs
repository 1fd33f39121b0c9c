//! The dispatcher's state, for metrics and for the controller.

use std::{collections::BTreeMap, sync::Arc};

use super::{Dispatcher, ReplicaId, ReplicaSpec, Scores, Standing, State};
use crate::Time;

#[derive(Debug, Clone)]
pub struct ReplicaStatus {
    pub id: ReplicaId,
    pub spec: Arc<ReplicaSpec>,
    pub standing: Standing,
    pub inflight: u32,
    pub stale: bool,
    /// Declared, or learned by seeing it full.
    pub slots: Option<u32>,
    pub scores: Scores,
    /// Prompt blocks that it is thought to have cached.
    pub indexed_blocks: usize,
    /// The engine's own blocks, while its precise index is in use.
    pub precise_blocks: Option<usize>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct QueueStatus {
    pub model: Arc<str>,
    /// Its place in the settings.
    pub band: usize,
    pub depth: usize,
}

#[derive(Debug, Clone, PartialEq)]
pub struct PoolStatus {
    pub model: Arc<str>,
    pub pool: Arc<str>,
    /// The mean over its replicas, by capacity. An ejected one counts as full.
    pub saturation: f64,
}

impl<W> Dispatcher<W> {
    pub fn replicas(&self, now: Time) -> Vec<ReplicaStatus> {
        let statuses = self.fleet.replicas.iter().map(|(id, replica)| ReplicaStatus {
            id,
            spec: replica.spec.clone(),
            standing: replica.health.standing(now),
            inflight: replica.load.sequences,
            stale: replica.stale,
            slots: replica.known_slots(),
            scores: replica.scores,
            indexed_blocks: replica.index.len(),
            precise_blocks: replica.precise.as_ref().filter(|index| index.is_trusted()).map(|index| index.len()),
        });
        statuses.collect()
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
                let is_out = replica.health.standing(now) == Standing::Ejected;
                let saturation =
                    if is_out { 1.0 } else { replica.saturation(&self.settings.admission, self.fleet.blind_pickers()) };
                let (filled, capacity) = sums.entry((model.name.clone(), replica.spec.pool.clone())).or_default();
                (*filled, *capacity) = (*filled + saturation * replica.capacity, *capacity + replica.capacity);
            }
        }
        sums.into_iter()
            .map(|((model, pool), (filled, capacity))| PoolStatus { model, pool, saturation: filled / capacity })
            .collect()
    }

    /// For each model, whether it has a replica in rotation, or starts one on demand.
    pub fn usability(&self, now: Time) -> Vec<(Arc<str>, bool)> {
        let has_replica = |id| self.fleet.best_standing(id, true, now).is_some_and(|best| best < Standing::Ejected);
        self.fleet
            .models
            .iter()
            .map(|(id, model)| (model.name.clone(), has_replica(id) || model.holds().is_some()))
            .collect()
    }

    /// Each model and band that this picker has served lately.
    pub fn active_bands(&self, now: Time) -> Vec<(Arc<str>, usize)> {
        let models = self.fleet.models.values();
        models.flat_map(|model| model.activity.own(now).map(|band| (model.name.clone(), band))).collect()
    }

    /// The replicas that have left the routes, and that a request may still be using.
    pub fn lingering(&mut self) -> Vec<Arc<str>> {
        let is_used = |id: ReplicaId| {
            self.requests.values().any(|state| matches!(state, State::Flying(flight) if flight.may_use(id)))
        };
        self.fleet.withdrawn.retain(|id, _| is_used(*id));
        self.fleet.withdrawn.values().map(|replica| replica.name.clone()).collect()
    }

    pub fn ejected(&self, now: Time) -> Vec<Arc<str>> {
        let ejected = self.fleet.replicas.values().filter(|replica| replica.health.standing(now) == Standing::Ejected);
        ejected.map(|replica| replica.spec.name.clone()).collect()
    }

    pub fn held_bytes(&self) -> usize {
        self.held_bytes
    }
}
