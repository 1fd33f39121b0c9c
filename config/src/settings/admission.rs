use std::time::Duration;

use serde::Deserialize;

use super::Check;
use crate::units::duration;

#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Admission {
    /// Requests that may wait inside an engine, so that its batch refills without a pause.
    pub target_waiting_per_replica: u32,
    /// The share of an engine's KV cache above which it gets no more work.
    pub kv_ceiling: f64,
    #[serde(deserialize_with = "duration")]
    pub queue_ttl: Duration,
    pub queue_capacity_per_band: usize,
    /// Requests that a replica may hold while its metrics cannot be read and its size is unknown.
    pub stale_max_inflight: u32,
}

impl Default for Admission {
    fn default() -> Self {
        Self {
            target_waiting_per_replica: 4,
            kv_ceiling: 0.9,
            queue_ttl: Duration::from_secs(30),
            queue_capacity_per_band: 2000,
            stale_max_inflight: 64,
        }
    }
}

impl Admission {
    pub(super) fn check(&self, check: &mut Check<'_>) {
        check.within("admission.targetWaitingPerReplica", self.target_waiting_per_replica, 0..=1_000_000);
        check.within("admission.kvCeiling", self.kv_ceiling, 0.05..=1.0);
        check.duration("admission.queueTtl", self.queue_ttl);
        check.within("admission.queueCapacityPerBand", self.queue_capacity_per_band, 0..=1_000_000);
        check.within("admission.staleMaxInflight", self.stale_max_inflight, 1..=1_000_000);
    }
}
