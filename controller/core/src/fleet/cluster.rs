//! What differs on Kubernetes.

use std::collections::BTreeMap;

use llmgw_fleet::Time;

use super::Fleet;
use crate::{ClusterNode, node::Node};

impl Fleet {
    /// Its memory must then name every replica that may run, and `epoch` is the one that the Lease has.
    pub fn in_cluster(mut self, nodes: BTreeMap<String, ClusterNode>, epoch: u64) -> Self {
        self.epoch = epoch;
        self.set_cluster_nodes(nodes);
        self
    }

    pub fn set_cluster_nodes(&mut self, nodes: BTreeMap<String, ClusterNode>) {
        let absent = ClusterNode::default();
        for (name, node) in &mut self.nodes {
            let facts = nodes.get(name).unwrap_or(&absent);
            if node.cluster.as_ref() != Some(facts) {
                node.cluster = Some(facts.clone());
                node.forget_past_evictions();
                node.join_pools(&self.pools);
                self.fabrics_have_changed = true;
            }
        }
        self.cluster = Some(nodes);
    }

    /// A cordon alone moves nothing, and this is how a drain is told from one.
    pub fn eviction_asked(&mut self, replica: &str, rank: usize) {
        let Ok(name) = self.node_of(replica, rank).map(String::from) else { return };
        if let Some(node) = self.nodes.get_mut(&name) {
            node.evictions.insert(replica.into());
            node.forget_past_evictions();
        }
    }

    /// It has heard from the agents that it expects, or has given up waiting.
    pub fn has_settled(&self) -> bool {
        self.settling.is_none()
    }

    /// One that is not known yet is added.
    pub(super) fn node_named(&mut self, name: &str, now: Time) -> &mut Node {
        if !self.nodes.contains_key(name) {
            let cluster = self.cluster.as_ref().map(|nodes| nodes.get(name).cloned().unwrap_or_default());
            self.nodes.insert_sorted(name.into(), Node { cluster, ..Node::silent_since(now) });
        }
        &mut self.nodes[name]
    }
}
