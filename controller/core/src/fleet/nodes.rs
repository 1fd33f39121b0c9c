//! The nodes, the Pools that they are sorted into, and what Kubernetes says of them.

use std::{collections::BTreeMap, time::Duration};

use llmgw_config::settings::Controller;
use llmgw_fleet::Time;

use super::{
    AdminError,
    event::{Outbox, Subject},
    replica::{Phase, Presence, Replica},
    replicas::Replicas,
};
use crate::{
    ByName, ClusterNode, Cordon, Pool,
    node::{AgentLink, Node},
};

/// A lost node is forgotten once it has been silent for this long, unless it is cordoned.
const KEEP_LOST: Duration = Duration::from_secs(24 * 3600);

#[derive(Debug, Default)]
pub(super) struct Nodes {
    pub(super) by_name: ByName<Node>,
    pub(super) pools: Vec<Pool>,
    pub(super) rejected_pools: Vec<String>,
    /// `None` outside Kubernetes.
    pub(super) cluster: Option<BTreeMap<String, ClusterNode>>,
    pub(super) fabrics_have_changed: bool,
}

impl Nodes {
    pub(super) fn get(&self, name: &str) -> Option<&Node> {
        self.by_name.get(name)
    }

    pub(super) fn get_mut(&mut self, name: &str) -> Option<&mut Node> {
        self.by_name.get_mut(name)
    }

    /// Returns the node, and first adds it if it is unknown.
    pub(super) fn get_or_add(&mut self, name: &str, now: Time) -> &mut Node {
        if !self.by_name.contains_key(name) {
            let cluster = self.cluster.as_ref().map(|nodes| nodes.get(name).cloned().unwrap_or_default());
            self.by_name.insert_sorted(name.into(), Node { cluster, ..Node::silent_since(now) });
        }
        &mut self.by_name[name]
    }

    pub(super) fn is_connected(&self, name: &str) -> bool {
        self.get(name).is_some_and(Node::is_connected)
    }

    pub(super) fn is_lost(&self, name: &str) -> bool {
        self.get(name).is_none_or(|node| node.record.is_lost)
    }

    pub(super) fn have_all_reported(&self) -> bool {
        self.by_name.values().all(|node| node.is_connected() || node.record.is_lost)
    }

    /// Whether so many agents are disconnected at once that the controller's own network is the likelier fault.
    pub(super) fn are_in_outage(&self, settings: &Controller) -> bool {
        let expected = || self.by_name.values().filter(|node| node.is_expected());
        let missing = expected().filter(|node| !node.is_connected()).count();
        missing > 1 && missing as f64 > expected().count() as f64 * settings.max_missing_share
    }

    pub(super) fn set_pools(&mut self, pools: Vec<Pool>, rejected: Vec<String>) {
        self.rejected_pools = rejected;
        if self.pools == pools {
            return;
        }
        self.pools = pools;
        for node in self.by_name.values_mut() {
            node.join_pools(&self.pools);
        }
        self.fabrics_have_changed = true;
    }

    pub(super) fn set_cluster(&mut self, cluster: BTreeMap<String, ClusterNode>) {
        let absent = ClusterNode::default();
        for (name, node) in &mut self.by_name {
            let facts = cluster.get(name).unwrap_or(&absent);
            if node.cluster.as_ref() != Some(facts) {
                node.cluster = Some(facts.clone());
                node.forget_past_evictions();
                node.join_pools(&self.pools);
                self.fabrics_have_changed = true;
            }
        }
        self.cluster = Some(cluster);
    }

    /// Records a new replica on each of its nodes.
    pub(super) fn host(&mut self, replica: &Replica, now: Time) {
        for (rank, shard) in replica.spec.shards.iter().enumerate() {
            self.get_or_add(&shard.node, now).add_allocation(&replica.spec, rank);
        }
    }

    pub(super) fn refresh_allocations(&mut self, replicas: &Replicas) {
        for node in self.by_name.values_mut() {
            node.allocations.retain_mut(|allocation| {
                let Some(replica) = replicas.get(&allocation.replica.id) else { return false };
                allocation.holds_gpus = replica.members[allocation.rank].holds_gpus();
                allocation.is_live = replica.is_live();
                true
            });
        }
    }

    /// Marks silent nodes as lost, and forgets nodes that have been lost for a long time.
    pub(super) fn age(&mut self, settings: &Controller, outbox: &mut Outbox, now: Time) {
        let is_in_outage = self.are_in_outage(settings);
        self.by_name.retain(|name, node| {
            node.record.expire(now, settings);
            let is_excused = is_in_outage && node.is_expected();
            let AgentLink::Silent { since } = &mut node.link else { return true };
            // After an outage agents reconnect one by one, and the last of them must not be marked as lost.
            if is_excused {
                *since = now;
            }
            let since = *since;
            let is_overdue = now >= since + settings.lost_after || (node.is_unready() && !is_excused);
            if !node.record.is_lost && is_overdue {
                node.record.is_lost = true;
                self.fabrics_have_changed = true;
                outbox.warn(
                    "node lost",
                    Subject::node(name),
                    "its replicas are given up once pickers cannot reach them",
                );
            }
            let is_past = now >= since + KEEP_LOST && node.record.cordon.is_none();
            !(node.record.is_lost && node.allocations.is_empty() && (is_past || node.has_left_cluster()))
        });
    }

    pub(super) fn cordon(&mut self, name: &str, cordon: Cordon, outbox: &mut Outbox) -> Result<(), AdminError> {
        let record = &mut self.find_mut(name)?.record;
        record.cordon = record.cordon.max(Some(cordon));
        outbox.note(if cordon == Cordon::Closed { "node cordoned" } else { "node draining" }, Subject::node(name), "");
        Ok(())
    }

    pub(super) fn uncordon(&mut self, name: &str, outbox: &mut Outbox) -> Result<(), AdminError> {
        let record = &mut self.find_mut(name)?.record;
        record.cordon = None;
        record.clear_quarantine();
        outbox.note("node uncordoned", Subject::node(name), "");
        Ok(())
    }

    pub(super) fn delete(
        &mut self,
        name: &str,
        replicas: &mut Replicas,
        outbox: &mut Outbox,
    ) -> Result<(), AdminError> {
        let node = self.find_mut(name)?;
        if node.is_connected() {
            return Err(AdminError::NodeConnected(name.into()));
        }
        for allocation in &node.allocations {
            let Some(replica) = replicas.get_mut(&allocation.replica.id) else { continue };
            replica.phase = Phase::Stopping;
            replica.members[allocation.rank].presence = Presence::Absent;
        }
        self.by_name.shift_remove(name);
        self.fabrics_have_changed = true;
        outbox.note("node deleted", Subject::node(name), "");
        Ok(())
    }

    fn find_mut(&mut self, name: &str) -> Result<&mut Node, AdminError> {
        self.get_mut(name).ok_or_else(|| AdminError::UnknownNode(name.into()))
    }
}
