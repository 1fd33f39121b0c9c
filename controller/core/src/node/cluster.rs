//! What Kubernetes says of a node.

use std::collections::{BTreeMap, BTreeSet};

use llmgw_fleet::pod::{GpuAllocation, PodOptions, Taint};

use super::{GpuLabels, Node};

const ZONE_LABEL: &str = "topology.kubernetes.io/zone";

/// The relevant state of a Kubernetes Node. The default value stands for a node that is not in the cluster.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct ClusterNode {
    pub exists: bool,
    pub is_ready: bool,
    pub is_cordoned: bool,
    pub labels: BTreeMap<String, String>,
    pub taints: Vec<Taint>,
    /// The number of GPUs that the device plugin advertises.
    pub allocatable_gpus: u32,
    /// The number of GPUs that pods other than llmgw's have requested.
    pub foreign_gpus: u32,
    /// How many of the `foreign_gpus` an engine's pod could preempt, by that pod's PriorityClass. The key `None` is for
    /// a Pool that names no class.
    pub preemptible_gpus: BTreeMap<Option<String>, u32>,
    pub gpu_labels: GpuLabels,
}

impl Node {
    /// The node's Kubernetes labels, or else those that its agent reports.
    pub(crate) fn labels(&self) -> Option<&BTreeMap<String, String>> {
        self.cluster.as_ref().map(|cluster| &cluster.labels).or(self.info.as_ref().map(|info| &info.labels))
    }

    pub(crate) fn zone(&self) -> Option<&str> {
        self.labels()?.get(ZONE_LABEL).map(String::as_str)
    }

    pub(crate) fn is_cordoned(&self) -> bool {
        self.record.cordon.is_some() || self.cluster.as_ref().is_some_and(|cluster| cluster.is_cordoned)
    }

    /// Whether the replica is on this node and could not be placed here again, because of a cordon or a taint. Some
    /// node autoscalers taint a node that they drain, instead of cordoning it.
    pub(crate) fn is_closed_to(&self, replica: &str) -> bool {
        let Some(allocation) = self.allocations.iter().find(|allocation| allocation.replica.id == replica) else {
            return false;
        };
        let mut taints = self.cluster.iter().flat_map(|cluster| &cluster.taints);
        self.is_cordoned()
            || taints
                .any(|taint| allocation.replica.pod.as_ref().is_some_and(|pod_options| !pod_options.tolerates(taint)))
    }

    pub(crate) fn forget_past_evictions(&mut self) {
        let evictions = std::mem::take(&mut self.evictions);
        self.evictions = evictions.into_iter().filter(|replica| self.is_closed_to(replica)).collect();
    }

    /// Whether a command to stop a shard would be carried out: the agent is connected and the Node is not unready.
    pub(crate) fn can_stop_shards(&self) -> bool {
        self.is_connected() && !self.is_unready()
    }

    pub(crate) fn is_unready(&self) -> bool {
        self.cluster.as_ref().is_some_and(|cluster| !cluster.is_ready)
    }

    pub(crate) fn has_left_cluster(&self) -> bool {
        self.cluster.as_ref().is_some_and(|cluster| !cluster.exists)
    }

    /// The pod options of the node's oldest GPU pool. `None` outside Kubernetes.
    fn gpu_pod_options(&self) -> Option<&PodOptions> {
        self.memberships.iter().find(|pool| pool.gpu_class.is_some())?.pod_options.as_deref()
    }

    /// Whether the kubelet chooses the GPUs, so that only their number matters and not their UUIDs.
    pub(crate) fn counts_gpus(&self) -> bool {
        self.gpu_pod_options().is_some_and(|pod_options| pod_options.gpu_allocation == GpuAllocation::DevicePlugin)
    }

    /// How many more GPUs an engine could get, once the replicas in `leaving` have gone.
    pub(super) fn requestable_gpus(&self, leaving: &BTreeSet<&str>) -> usize {
        let Some(cluster) = self.cluster.as_ref().filter(|_| self.counts_gpus()) else { return usize::MAX };
        let staying = self
            .allocations
            .iter()
            .filter(|allocation| allocation.holds_gpus && !leaving.contains(&*allocation.replica.id));
        let taken = staying.map(|allocation| allocation.gpus().len()).sum::<usize>() + cluster.foreign_gpus as usize;
        // Without a device plugin, GPUs are available only through DRA claims. Other pods' claims are not counted here,
        // and are left to the scheduler.
        let offered =
            if cluster.allocatable_gpus == 0 { self.hardware.gpus.len() } else { cluster.allocatable_gpus as usize };
        (offered + self.preemptible_gpus()).saturating_sub(taken)
    }

    pub(crate) fn must_preempt_for(&self, gpus: usize, leaving: &BTreeSet<&str>) -> bool {
        let preemptible = self.preemptible_gpus();
        preemptible > 0 && self.requestable_gpus(leaving).saturating_sub(preemptible) < gpus
    }

    fn preemptible_gpus(&self) -> usize {
        let Some((cluster, pod_options)) = self.cluster.as_ref().zip(self.gpu_pod_options()) else { return 0 };
        cluster.preemptible_gpus.get(&pod_options.priority_class_name).map_or(0, |gpus| *gpus as usize)
    }
}
