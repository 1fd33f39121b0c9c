//! The replicas that cannot be placed, for which a node autoscaler should add nodes.

use std::collections::BTreeSet;

use llmgw_fleet::{
    Time, Workload,
    pod::{GpuAllocation, UNSCHEDULABLE},
};

use super::{live_replicas::LiveReplica, model::ModelState, snapshot::Snapshot};
use crate::{Pool, placement::PlacementHistory};

/// The most shards that are requested for one Model at a time. The rest follow as nodes arrive.
const MAX_SHARDS: u32 = 64;

#[derive(Debug, Clone, PartialEq)]
pub struct Unplaced {
    pub model: String,
    pub workload: Workload,
    /// The pool that should grow.
    pub pool: Pool,
    pub replicas: u32,
    /// The nodes on which the Model's placed replicas are still starting.
    pub nodes_taken: BTreeSet<String>,
}

impl Unplaced {
    pub(super) fn of(fleet: Snapshot<'_>, state: &ModelState, now: Time) -> Option<Self> {
        let ModelState { model, history, shortfall, .. } = state;
        // Placement does not count CPUs and memory, so only the Kubernetes scheduler can tell that a node lacks them.
        let was_refused = history.failures_in_a_row > 0
            && history.last_failure.as_ref().is_some_and(|failure| failure.message.starts_with(UNSCHEDULABLE));
        if shortfall.is_none() && !was_refused {
            return None;
        }
        let live_replicas = fleet.live_replicas(state, now);
        // A pending replica on a node that has already refused its profile is only a retry, and does not count as
        // placed.
        let is_retry = |entry: &LiveReplica<'_>| {
            let spec = &entry.replica.spec;
            spec.shards.iter().zip(&entry.replica.members).any(|(shard, member)| {
                member.may_lack_pod() && history.recent_failures(&spec.workload.profile, &shard.node) > 0
            })
        };
        let placed = live_replicas.count(|entry| entry.should_stay() && !(was_refused && is_retry(entry)));
        // A rollout reuses the room of the replicas that it replaces, so it needs new nodes only for its surge.
        let staying = live_replicas.count(|entry| entry.displacement.is_none());
        let surge = model.replicas.saturating_add(model.rollout.max_surge).saturating_sub(staying).max(1);
        let missing = model.replicas.saturating_sub(placed).min(surge);

        let (workload, pool) = model.profiles.iter().find_map(|profile| {
            let workload = &profile.workload;
            let pools = fleet.nodes.pools.iter().filter(|pool| could_grow_for(pool, workload));
            Some((workload, pools.min_by(|a, b| a.relative_cost.total_cmp(&b.relative_cost))?))
        })?;
        let starting = live_replicas.0.iter().filter(|entry| !entry.replica.is_ready());
        (missing > 0).then(|| Self {
            model: model.name.clone(),
            workload: workload.clone(),
            pool: pool.clone(),
            replicas: missing.min((MAX_SHARDS / workload.nodes).max(1)),
            nodes_taken: starting
                .flat_map(|entry| &entry.replica.spec.shards)
                .map(|shard| shard.node.clone())
                .collect(),
        })
    }
}

/// Whether a node autoscaler could add a node to this pool for the workload. A `Pinned` Pool cannot grow, because its
/// pods request no GPU and would therefore fit on any existing node.
fn could_grow_for(pool: &Pool, workload: &Workload) -> bool {
    pool.gpu_class == workload.gpu_class
        && pool.pod_options.gpu_allocation == GpuAllocation::DevicePlugin
        && (pool.fabric.is_some() || !workload.needs_fabric())
}
