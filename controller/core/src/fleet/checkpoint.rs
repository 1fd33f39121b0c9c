//! The controller's checkpoint: operators' decisions, failure history, and the nodes to wait for after a restart.

use std::collections::BTreeMap;

use llmgw_fleet::Time;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{
    benchmarks::Benchmarks,
    history::History,
    nodes::Nodes,
    replica::{Phase, Presence, Replica, TrackedShard},
    replicas::Replicas,
    snapshot::Snapshot,
};
use crate::node::{Node, NodeRecord};

/// The state that a controller saves, and that the next one starts from.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Checkpoint {
    epoch: u64,
    nodes: BTreeMap<String, NodeRecord>,
    /// After a restart, these replicas stay in the routes until their agents report. The reports then take precedence.
    replicas: Vec<Replica>,
    models: BTreeMap<String, History>,
}

/// A kind of checkpoint entry that can be stored on its own, under the name of its node, replica or Model.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum CheckpointPart {
    Node,
    Replica,
    Model,
}

impl Checkpoint {
    /// Returns one entry as JSON. The checkpoint must come from a `Fleet`, which sorts the replicas by id.
    pub fn part(&self, part: CheckpointPart, name: &str) -> Value {
        let position = || self.replicas.binary_search_by(|replica| replica.spec.id.as_str().cmp(name)).ok();
        match part {
            CheckpointPart::Node => json!(self.nodes.get(name)),
            CheckpointPart::Replica => json!(position().and_then(|index| self.replicas.get(index))),
            CheckpointPart::Model => json!(self.models.get(name)),
        }
    }

    pub fn add(&mut self, part: CheckpointPart, name: &str, content: Value) -> Result<(), serde_json::Error> {
        match part {
            CheckpointPart::Node => {
                self.nodes.insert(name.into(), serde_json::from_value(content)?);
            }
            CheckpointPart::Replica => self.replicas.push(serde_json::from_value(content)?),
            CheckpointPart::Model => {
                self.models.insert(name.into(), serde_json::from_value(content)?);
            }
        }
        Ok(())
    }

    /// The names of the Models that have a history in the checkpoint.
    pub fn models(&self) -> impl Iterator<Item = &str> {
        self.models.keys().map(String::as_str)
    }

    /// Clears each Model's history except for its benchmarks. Used at a start that has no running engine to adopt.
    pub fn forget_runs(&mut self) {
        self.models.retain(|_, history| history.benchmarks != Benchmarks::default());
        for history in self.models.values_mut() {
            let benchmarks = std::mem::take(&mut history.benchmarks);
            *history = History::default();
            history.benchmarks = benchmarks;
        }
    }

    /// Drops all replicas, and all nodes except `node`. Used by a controller that starts together with its only agent,
    /// and so has no routes to preserve until the agent reports.
    pub fn confined_to(mut self, node: &str) -> Self {
        let record = self.nodes.remove(node).unwrap_or_default();
        Self { nodes: [(node.into(), record)].into(), replicas: Vec::new(), ..self }
    }

    pub(super) fn of(fleet: Snapshot<'_>, epoch: u64) -> Self {
        let remembered = |replica: &Replica| {
            let member = |member: &TrackedShard| {
                let presence =
                    if member.presence == Presence::Placed { Presence::Unheard } else { member.presence.clone() };
                TrackedShard::new(presence)
            };
            Replica {
                members: replica.members.iter().map(member).collect(),
                spec: replica.spec.clone(),
                pin: replica.pin.clone(),
                ..*replica
            }
        };
        Self {
            epoch,
            nodes: fleet.nodes.by_name.iter().map(|(name, node)| (name.clone(), node.record.clone())).collect(),
            replicas: fleet.replicas.iter().map(remembered).collect(),
            models: fleet.models.iter().map(|state| (state.name().into(), state.history.clone())).collect(),
        }
    }

    pub(super) fn next_epoch(&self) -> u64 {
        self.epoch.saturating_add(1)
    }

    /// Restores the nodes (all as disconnected), the replicas, and each Model's history.
    pub(super) fn restore(self, now: Time) -> (Nodes, Replicas, BTreeMap<String, History>) {
        let silent = self.nodes.into_iter().map(|(name, record)| (name, Node { record, ..Node::silent_since(now) }));
        let mut nodes = Nodes { by_name: silent.collect(), ..Nodes::default() };
        let mut replicas = Replicas::default();
        for mut replica in
            self.replicas.into_iter().filter(|replica| replica.members.len() == replica.spec.shards.len())
        {
            if let Phase::Draining { withdrawn, .. } = &mut replica.phase {
                *withdrawn = None;
            }
            nodes.host(&replica, now);
            replicas.insert(replica);
        }
        (nodes, replicas, self.models)
    }
}
