//! What operators can tell the controller.

use llmgw_fleet::Time;

use super::{
    Event, Fleet, NONE_LEAVING, Subject,
    replica::{Phase, Presence},
    views::{PlacementView, VerdictView},
};
use crate::{
    Cordon, Profile,
    node::Node,
    placement::{Placement, Verdict},
};

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum AdminError {
    #[error("no node is named `{0}`")]
    UnknownNode(String),
    #[error("no model is named `{0}`")]
    UnknownModel(String),
    #[error("no replica is named `{0}`")]
    UnknownReplica(String),
    #[error("replica `{0}` has no rank {1}")]
    UnknownRank(String, usize),
    #[error("node `{0}` is connected; drain it and stop its agent first")]
    NodeConnected(String),
    #[error("the controller has just started, and is waiting for agents; try again shortly")]
    Settling,
    #[error("{0}")]
    UnknownProfile(String),
    #[error("profile `{0}` has not been measured")]
    NotMeasured(String),
    #[error("the measurement cannot be applied: {0}")]
    Unusable(String),
    #[error("model `{0}` is being measured already")]
    BenchRunning(String),
    #[error("{0}")]
    NoSubject(String),
}

impl Fleet {
    /// A weaker cordon does not undo a stronger one.
    pub fn cordon(&mut self, name: &str, cordon: Cordon) -> Result<(), AdminError> {
        let record = &mut self.node_to_change(name)?.record;
        record.cordon = record.cordon.max(Some(cordon));
        self.events.push(Event::note(
            if cordon == Cordon::Closed { "node cordoned" } else { "node draining" },
            Subject::node(name),
            "",
        ));
        Ok(())
    }

    /// Also releases its GPUs from quarantine.
    pub fn uncordon(&mut self, name: &str) -> Result<(), AdminError> {
        let record = &mut self.node_to_change(name)?.record;
        record.cordon = None;
        record.pardon();
        self.events.push(Event::note("node uncordoned", Subject::node(name), ""));
        Ok(())
    }

    /// Gives up a node's replicas at once, and stops expecting it.
    pub fn delete_node(&mut self, name: &str) -> Result<(), AdminError> {
        if self.node_to_change(name)?.is_connected() {
            return Err(AdminError::NodeConnected(name.into()));
        }
        let Some(node) = self.nodes.get_mut(name) else { return Ok(()) };
        for tenant in &node.tenants {
            let Some(replica) = self.replicas.get_mut(&tenant.replica.id) else { continue };
            (replica.phase, replica.members[tenant.rank].presence) = (Phase::Stopping, Presence::Absent);
        }
        self.nodes.shift_remove(name);
        self.fabrics_have_changed = true;
        self.events.push(Event::note("node deleted", Subject::node(name), ""));
        Ok(())
    }

    /// Ends a model's backoff, and lets a halted rollout try again. Weights that keep failing are looked up afresh.
    pub fn retry(&mut self, model: &str) -> Result<(), AdminError> {
        let history = self.histories.get_mut(model).ok_or_else(|| AdminError::UnknownModel(model.into()))?;
        let live = self.replicas.of_model(model).filter(|replica| replica.is_live());
        let is_failing = history.failures_in_a_row > 0;
        history.pins.retain(|source, _| {
            // A commit can always be had again, unlike a bucket's old objects.
            let is_proven =
                source.starts_with("hf://") && history.last_good.iter().any(|good| good.workload.source == *source);
            !is_failing || is_proven || live.clone().any(|replica| replica.spec.workload.source == *source)
        });
        history.forgive();
        Ok(())
    }

    /// A model's only profile needs no name.
    pub(super) fn profile_of(&self, model: &str, name: Option<&str>) -> Result<&Profile, AdminError> {
        let model = &self.managed(model)?.0.model;
        let known = Vec::from_iter(model.profiles.iter().map(|profile| &*profile.workload.profile)).join(", ");
        let why = match (name, &model.profiles[..]) {
            (None, [only]) => return Ok(only),
            (_, []) => format!("model `{}` has no profiles", model.name),
            (None, _) => format!("model `{}` has several profiles, so name one: {known}", model.name),
            (Some(name), _) => format!("model `{}` has no profile `{name}`; there are: {known}", model.name),
        };
        name.and_then(|name| model.profile(name)).ok_or(AdminError::UnknownProfile(why))
    }

    /// At first there is no memory in which a change could be saved.
    pub(super) fn check_can_save(&self) -> Result<(), AdminError> {
        if self.settling.is_some_and(|settling| settling.is_blind) { Err(AdminError::Settling) } else { Ok(()) }
    }

    fn node_to_change(&mut self, name: &str) -> Result<&mut Node, AdminError> {
        self.check_can_save()?;
        self.nodes.get_mut(name).ok_or_else(|| AdminError::UnknownNode(name.into()))
    }

    /// The node that has a replica's shard.
    pub fn node_of(&self, replica: &str, rank: usize) -> Result<&str, AdminError> {
        let spec = &self.replicas.get(replica).ok_or_else(|| AdminError::UnknownReplica(replica.into()))?.spec;
        spec.shards
            .get(rank)
            .map(|shard| shard.node.as_str())
            .ok_or_else(|| AdminError::UnknownRank(replica.into(), rank))
    }

    /// Where one more replica would go, and why not anywhere else.
    pub fn explain_placement(&self, name: &str, now: Time) -> Result<PlacementView, AdminError> {
        let ((managed, history), withheld) = (self.managed(name)?, self.withheld_from(name));
        let request = self.request(name, &managed.model.profiles, history, NONE_LEAVING, &withheld);
        let chosen = request.place().ok();
        let view = |verdict: Verdict| match verdict {
            Ok(placement) => {
                let is_it =
                    |chosen: &&Placement| (&chosen.profile, &chosen.pool) == (&placement.profile, &placement.pool);
                let chosen = chosen.as_ref().filter(is_it);
                let placement = chosen.unwrap_or(&placement);
                VerdictView {
                    profile: placement.profile.workload.profile.clone(),
                    pool: Some(placement.pool.clone()),
                    verdict: if chosen.is_some() { "chosen" } else { "fits" },
                    reason: None,
                    message: placement.warning.clone(),
                    shards: placement.shards.iter().map(|shard| self.shard_view(shard, None)).collect(),
                }
            }
            Err(rejection) => VerdictView {
                profile: rejection.profile,
                pool: rejection.pool,
                verdict: "rejected",
                reason: Some(rejection.reason),
                message: Some(rejection.message),
                shards: Vec::new(),
            },
        };
        Ok(PlacementView {
            model: self.model_view(managed, history, now),
            pools: request.explain().into_iter().map(view).collect(),
        })
    }
}
