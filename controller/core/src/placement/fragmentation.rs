//! Keeps small shards from fragmenting the free GPUs that Models with larger shards need.

use std::collections::BTreeMap;

use llmgw_fleet::Workload;

use crate::{ByName, node::Node};

/// How many more shards of one size the Models want.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Wanted {
    /// The shards of missing replicas, including the first replica of a Model that has scaled to zero.
    pub(crate) now: u32,
    /// Like `now`, but also counts scaling up to the maximum, and one more replica for a rollout or after a failure.
    pub(crate) later: u32,
}

/// By GPU class, and then by the number of GPUs in a shard.
pub(crate) type WantedShards = BTreeMap<String, BTreeMap<u32, Wanted>>;

/// The larger shard sizes for which there is no room to spare.
#[derive(Debug, Default)]
pub(super) struct Scarcity {
    pub(super) now: Sizes,
    pub(super) later: Sizes,
}

#[derive(Debug, Default)]
pub(super) struct Sizes(Vec<u32>);

impl Scarcity {
    pub(super) fn around(workload: &Workload, wanted: &WantedShards, nodes: &ByName<Node>) -> Self {
        let mut scarcity = Self::default();
        let Some((class, sizes)) = workload.gpu_class.as_ref().and_then(|class| wanted.get_key_value(class)) else {
            return scarcity;
        };
        let has_class = |node: &&Node| node.memberships.iter().any(|pool| pool.gpu_class.as_ref() == Some(class));
        for (&size, wanted) in sizes.range(workload.gpus_per_node + 1..) {
            let open = nodes.values().filter(|node| node.is_open()).filter(has_class);
            let room: u32 = open.map(|node| node.unheld_gpus() / size).sum();
            if room <= wanted.now {
                scarcity.now.0.push(size);
            }
            if room <= wanted.later {
                scarcity.later.0.push(size);
            }
        }
        scarcity
    }
}

impl Sizes {
    /// Whether taking `taken` of a node's `free` GPUs leaves room for fewer shards of any of these sizes.
    pub(super) fn lose_room(&self, free: u32, taken: u32) -> bool {
        self.0.iter().any(|size| (free - taken) / size < free / size)
    }
}
