//! What a cordon or a drain would do, worked out on a copy of the nodes.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use llmgw_fleet::{ReplicaSpec, Time};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{AdminError, model::ModelState, replica::Replica, snapshot::Snapshot};
use crate::{ByName, Cordon, node::Node, placement::Request};

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct DrainPreview {
    pub replicas: Vec<ReplicaDrainPreview>,
    /// The Models that serve now, but would be unavailable temporarily or permanently.
    pub models_stopped: Vec<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ReplicaDrainPreview {
    pub name: String,
    pub model: String,
    pub fate: DrainOutcome,
    /// A description of what would happen to the replica.
    pub message: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum DrainOutcome {
    Stays,
    /// The replica serves until its replacement is ready.
    Moves,
    /// The replica stops before its replacement is ready.
    Restarts,
    /// The replica stops and has no replacement.
    Stops,
}

impl DrainPreview {
    pub(super) fn of(fleet: Snapshot<'_>, name: &str, cordon: Cordon, now: Time) -> Result<Self, AdminError> {
        let mut nodes = fleet.nodes.by_name.clone();
        let node = nodes.get_mut(name).ok_or_else(|| AdminError::UnknownNode(name.into()))?;
        node.record.cordon = Some(cordon);
        let live = node.allocations.iter().filter_map(|allocation| fleet.replicas.get(&allocation.replica.id));
        let mut leaving = Vec::from_iter(
            live.filter(|replica| replica.is_live() && !replica.spec.is_for_bench)
                .filter_map(|replica| Some((fleet.models.get(&replica.spec.model)?, replica))),
        );
        leaving.sort_by_key(|(state, replica)| (std::cmp::Reverse(state.model.priority), &replica.spec.id));

        let mut simulation = DrainSimulation { fleet, nodes, cordon, serving: BTreeMap::new(), now };
        let replicas = leaving.iter().map(|(state, replica)| simulation.drain(state, replica)).collect();
        let has_stopped = |(state, replica): &&(&ModelState, &Replica)| {
            // Providers do not count as a substitute for replicas, because most keys may not use them.
            fleet.is_serving(replica)
                && simulation.serving.get(state.name()) == Some(&0)
                && state.model.endpoints.is_empty()
        };
        let stopped = BTreeSet::from_iter(leaving.iter().filter(has_stopped).map(|(state, _)| state.name().to_owned()));
        Ok(Self { replicas, models_stopped: stopped.into_iter().collect() })
    }
}

struct DrainSimulation<'a> {
    fleet: Snapshot<'a>,
    /// A copy of the nodes, with the cordon applied and with the replacements that have been placed so far.
    nodes: ByName<Node>,
    cordon: Cordon,
    /// For each Model, the number of replicas that keep serving throughout the drain.
    serving: BTreeMap<&'a str, u32>,
    now: Time,
}

impl<'a> DrainSimulation<'a> {
    fn drain(&mut self, state: &'a ModelState, replica: &Replica) -> ReplicaDrainPreview {
        let fleet = self.fleet;
        let model = &state.model;
        let serving_now = || fleet.live_replicas(state, self.now).count(|entry| fleet.is_serving(entry.replica));
        let serving = *self.serving.entry(state.name()).or_insert_with(serving_now);
        let is_serving = fleet.is_serving(replica);
        let may_stop = !is_serving || serving > model.replicas.saturating_sub(model.rollout.max_unavailable);
        let is_forced = self.cordon == Cordon::Forced;
        let spare_room = self.replace(state, replica, false);

        let (fate, message) = match spare_room {
            Some(_) if self.cordon == Cordon::Closed => (DrainOutcome::Stays, "it goes on serving".into()),
            None if self.cordon == Cordon::Closed => {
                (DrainOutcome::Stays, "it goes on serving, but no other node has room to replace it if it fails".into())
            }
            Some(nodes) if is_forced || !is_serving => {
                (DrainOutcome::Restarts, format!("it stops, and starts again on {nodes}"))
            }
            Some(nodes) => (DrainOutcome::Moves, format!("it serves until its replacement on {nodes} is ready")),
            None if !may_stop && !is_forced => {
                let why = "no other node has room, and rollout.maxUnavailable lets it not stop, so the drain waits";
                (DrainOutcome::Stays, why.to_owned() + self.preemption_note(state))
            }
            None => match self.replace(state, replica, true) {
                Some(nodes) => (DrainOutcome::Restarts, format!("it stops, and starts again on {nodes}")),
                None => (
                    DrainOutcome::Stops,
                    format!("it stops, and no other node has room{}", self.preemption_note(state)),
                ),
            },
        };
        if is_serving && matches!(fate, DrainOutcome::Restarts | DrainOutcome::Stops) {
            self.serving.insert(state.name(), serving.saturating_sub(1));
        }
        ReplicaDrainPreview { name: replica.spec.id.clone(), model: model.name.clone(), fate, message }
    }

    /// Places a replacement on the copied nodes, and returns their names. If `has_stopped`, the old replica's GPUs on
    /// its other nodes count as free.
    fn replace(&mut self, state: &ModelState, replica: &Replica, has_stopped: bool) -> Option<String> {
        let leaving = BTreeSet::from_iter(has_stopped.then_some(&*replica.spec.id));
        let withheld = self.fleet.withheld_from(&state.model);
        let request = self.fleet.request(state, &state.model.profiles, &leaving, &withheld);
        let placement = Request { nodes: &self.nodes, ..request }.place().ok()?;
        let spec = Arc::new(ReplicaSpec {
            id: String::new(),
            workload: placement.profile.workload,
            pool: placement.pool,
            fabric: placement.fabric,
            pod: placement.pod,
            shards: placement.shards,
            ..ReplicaSpec::clone(&replica.spec)
        });
        for (rank, shard) in spec.shards.iter().enumerate() {
            self.nodes.get_mut(&shard.node)?.add_allocation(&spec, rank);
        }
        Some(Vec::from_iter(spec.shards.iter().map(|shard| &*shard.node)).join(", "))
    }

    fn preemption_note(&self, state: &ModelState) -> &'static str {
        let can_yield = |other: &ModelState| {
            let model = &other.model;
            model.priority < state.model.priority && model.scaling.is_some() && model.replicas > model.min_replicas()
        };
        if self.fleet.models.iter().any(can_yield) { "; its Model may then preempt one of lower priority" } else { "" }
    }
}
