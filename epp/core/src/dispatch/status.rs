//! The dispatcher's state, for metrics.

use std::sync::Arc;

use super::{Dispatcher, ReplicaId, ReplicaSpec, Scores, Standing};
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
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct QueueStatus {
    pub model: Arc<str>,
    pub depth: usize,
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
        });
        statuses.collect()
    }

    pub fn queues(&self) -> Vec<QueueStatus> {
        self.fleet
            .models
            .values()
            .map(|model| QueueStatus { model: model.name.clone(), depth: model.queue.len() })
            .collect()
    }
}
