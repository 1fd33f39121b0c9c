//! What the controller knows of one node.

mod cluster;
pub(crate) mod fabrics;
mod inferred;
mod pools;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

pub use cluster::ClusterNode;
pub use inferred::GpuLabels;
use llmgw_config::settings::Controller;
use llmgw_fleet::{Gpu, Hardware, NodeInfo, Ping, PingTarget, ReplicaSpec, Time, UNKNOWN_CLASS};
pub(crate) use pools::{Attachment, Membership, Rails};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The most failures that are remembered for one GPU.
const MAX_STRIKES: usize = 128;
/// A node's GPUs beyond this number are not used, because a `gpu_mask` has one bit for each.
const MAX_GPUS: usize = u64::BITS as usize;

/// A node's hardware, its agent's connection, its pools, and the shards that are placed on it.
#[derive(Debug, Clone, Default)]
pub(crate) struct Node {
    /// `None` until its agent has reported to this controller.
    pub(crate) info: Option<NodeInfo>,
    /// Changed only by [`Self::set_hardware`].
    pub(crate) hardware: Hardware,
    /// Whether all the node's GPUs have the same name and class.
    pub(crate) is_uniform: bool,
    pub(crate) probe_error: Option<String>,
    /// `None` outside Kubernetes.
    pub(crate) cluster: Option<ClusterNode>,
    /// The replicas that Kubernetes has tried to evict since the node was cordoned or tainted.
    pub(crate) evictions: BTreeSet<String>,
    pub(crate) link: AgentLink,
    pub(crate) record: NodeRecord,
    pub(crate) attachments: Vec<Attachment>,
    /// For each fabric that the node claims but does not seem to be on, the reason.
    pub(crate) mismatches: BTreeMap<String, String>,
    /// The agent's latest ping results. `None` unless it runs `ibping`.
    pub(crate) pings: Option<Vec<Ping>>,
    /// The ping targets that were last sent on the agent's current stream.
    pub(crate) ping_targets: Option<Vec<PingTarget>>,
    pub(crate) cached_weights: Vec<String>,
    /// The pools that the node is in, in order of preference.
    pub(crate) memberships: Vec<Membership>,
    pub(crate) allocations: Vec<Allocation>,
}

/// The state of the stream to a node's agent.
#[derive(Debug, Clone, Copy)]
pub(crate) enum AgentLink {
    Connected { commands_sent: u64 },
    Silent { since: Time },
}

impl Default for AgentLink {
    fn default() -> Self {
        Self::Silent { since: Time::ZERO }
    }
}

/// The state of a node that its agent cannot report, and that is therefore saved in the checkpoint.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct NodeRecord {
    pub(crate) cordon: Option<Cordon>,
    /// The agent has been disconnected for so long that the controller no longer waits for it.
    pub(crate) is_lost: bool,
    /// The recent engine failures on each GPU, by UUID, newest first.
    strikes: BTreeMap<String, Vec<GpuFailure>>,
    /// The end of each GPU's quarantine, by UUID.
    pub(crate) quarantined: BTreeMap<String, Time>,
}

/// How far to take a node out of use, from the mildest option to the strongest.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub enum Cordon {
    /// The node gets no new replicas.
    Closed,
    /// The node gets no new replicas, and its replicas are moved or stopped as fast as their Models allow.
    Draining,
    /// The node's replicas are removed even if that makes their Models unavailable.
    Forced,
}

/// An engine failure that is counted against a GPU.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct GpuFailure {
    pub(crate) at: Time,
    pub(crate) revision: String,
    /// The same workload was running well elsewhere, so the GPU is the likelier culprit.
    pub(crate) is_witnessed: bool,
}

/// A replica with a shard on the node.
#[derive(Debug, Clone)]
pub(crate) struct Allocation {
    pub(crate) replica: Arc<ReplicaSpec>,
    pub(crate) rank: usize,
    /// A bit mask of the shard's GPUs by their index on the node, which saves placement from comparing UUIDs.
    gpu_mask: u64,
    /// The shard may still be using its GPUs.
    pub(crate) holds_gpus: bool,
    /// The replica is neither draining nor stopping.
    pub(crate) is_live: bool,
}

impl Allocation {
    /// Computes `gpu_mask` for this hardware.
    fn locate(&mut self, hardware: &Hardware) {
        let own = hardware.gpus.iter().take(MAX_GPUS).enumerate().filter(|(_, gpu)| self.gpus().contains(&gpu.uuid));
        self.gpu_mask = own.map(|(place, _)| 1 << place).sum();
    }

    pub(crate) fn gpus(&self) -> &[String] {
        &self.replica.shards[self.rank].gpus
    }
}

impl Node {
    pub(crate) fn silent_since(since: Time) -> Self {
        Self { link: AgentLink::Silent { since }, ..Self::default() }
    }

    pub(crate) fn set_hardware(&mut self, hardware: Hardware) {
        for allocation in &mut self.allocations {
            allocation.locate(&hardware);
        }
        self.is_uniform = hardware.gpus.array_windows().all(|[a, b]| (&a.name, &a.class) == (&b.name, &b.class));
        self.hardware = hardware;
    }

    pub(crate) fn add_allocation(&mut self, replica: &Arc<ReplicaSpec>, rank: usize) {
        let mut allocation =
            Allocation { replica: replica.clone(), rank, gpu_mask: 0, holds_gpus: true, is_live: true };
        allocation.locate(&self.hardware);
        self.allocations.push(allocation);
    }

    pub(crate) fn is_connected(&self) -> bool {
        matches!(self.link, AgentLink::Connected { .. })
    }

    /// Whether the node's agent should be connected. A drained node may well have been switched off.
    pub(crate) fn is_expected(&self) -> bool {
        let is_retired = self.is_cordoned() && self.allocations.is_empty() && !self.is_connected();
        !self.record.is_lost && !is_retired && !self.has_left_cluster()
    }

    pub(crate) fn holder_of(&self, gpu: &Gpu) -> Option<&ReplicaSpec> {
        let holder =
            self.allocations.iter().find(|allocation| allocation.holds_gpus && allocation.gpus().contains(&gpu.uuid));
        holder.map(|allocation| &*allocation.replica)
    }

    /// A quick count of the GPUs that no shard holds. It includes faulty GPUs and those that other pods use.
    pub(crate) fn unheld_gpus(&self) -> u32 {
        let held: usize = self
            .allocations
            .iter()
            .filter(|allocation| allocation.holds_gpus)
            .map(|allocation| allocation.gpus().len())
            .sum();
        self.hardware.gpus.len().saturating_sub(held) as u32
    }

    /// The GPUs that a new replica could use once the replicas in `leaving` have stopped.
    pub(crate) fn free_gpus(&self, leaving: &BTreeSet<&str>) -> Vec<&Gpu> {
        let is_counted = self.counts_gpus();
        let mut held_now = 0_u64;
        let mut held_afterwards = 0_u64;
        for allocation in self.allocations.iter().filter(|allocation| allocation.holds_gpus) {
            held_now |= allocation.gpu_mask;
            if !leaving.contains(&*allocation.replica.id) {
                held_afterwards |= allocation.gpu_mask;
            }
        }
        let is_free = |(index, gpu): &(usize, &Gpu)| {
            let is_usable = if is_counted {
                gpu.class != UNKNOWN_CLASS
            } else {
                gpu.schedulable && (!gpu.busy || has_bit(held_now, *index))
            };
            !has_bit(held_afterwards, *index) && is_usable && !self.record.quarantined.contains_key(&gpu.uuid)
        };
        let mut free = Vec::with_capacity(self.hardware.gpus.len());
        let cards = self.hardware.gpus.iter().take(MAX_GPUS).enumerate();
        free.extend(cards.filter(is_free).map(|(_, gpu)| gpu).take(self.requestable_gpus(leaving)));
        free
    }

    /// Whether the GPUs that a replica has here are all still there, and schedulable.
    pub(crate) fn has_healthy_gpus_for(&self, replica: &Arc<ReplicaSpec>) -> bool {
        self.allocations.iter().filter(|allocation| Arc::ptr_eq(&allocation.replica, replica)).all(|allocation| {
            let gpus = self.hardware.gpus.iter().take(MAX_GPUS).enumerate();
            let own = gpus.filter(|(index, _)| has_bit(allocation.gpu_mask, *index));
            own.filter(|(_, gpu)| gpu.schedulable).count() == allocation.gpus().len()
        })
    }

    /// Whether new GPU replicas may be placed on the node.
    pub(crate) fn is_open(&self) -> bool {
        self.can_stop_shards() && !self.is_cordoned() && self.probe_error.is_none()
    }

    pub(crate) fn attachment(&self, fabric: &str) -> Option<&Attachment> {
        self.attachments.iter().find(|attachment| attachment.fabric == fabric)
    }
}

fn has_bit(mask: u64, index: usize) -> bool {
    (mask >> index) & 1 == 1
}

impl NodeRecord {
    /// Counts the GPU's recent failures that were of this revision, or of a workload that ran well elsewhere.
    pub(crate) fn gpu_failure_count(&self, gpu: &str, revision: &str) -> u32 {
        let strikes = self.strikes.get(gpu).into_iter().flatten();
        strikes.filter(|strike| strike.is_witnessed || strike.revision == revision).count() as u32
    }

    /// Records a failure on the GPU. Returns whether that puts the GPU in quarantine.
    pub(crate) fn record_gpu_failure(&mut self, gpu: &str, strike: GpuFailure, settings: &Controller) -> bool {
        let until = strike.at + settings.quarantine_for;
        let strikes = self.strikes.entry(gpu.into()).or_default();
        strikes.insert(0, strike);
        strikes.truncate(MAX_STRIKES);
        let witnessed = strikes.iter().filter(|strike| strike.is_witnessed).count() as u32;
        let is_over_limit = settings.quarantine_after > 0 && witnessed >= settings.quarantine_after;
        is_over_limit && self.quarantined.insert(gpu.into(), until).is_none()
    }

    pub(crate) fn expire(&mut self, now: Time, settings: &Controller) {
        self.quarantined.retain(|_, until| now < *until);
        self.strikes.retain(|_, strikes| {
            strikes.retain(|strike| now < strike.at + settings.quarantine_for);
            !strikes.is_empty()
        });
    }

    pub(crate) fn clear_quarantine(&mut self) {
        self.quarantined.clear();
        self.strikes.clear();
    }
}
