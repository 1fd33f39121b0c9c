//! The fleet at one moment, read-only. Every decision about a Model is made from this.

use std::collections::BTreeSet;

use llmgw_fleet::{Load, Role, ShardSpec, Time};

use super::{
    live_replicas::{Displacement, LiveReplica, LiveReplicas},
    model::ModelState,
    models::Models,
    nodes::Nodes,
    pickers::Pickers,
    replica::Replica,
    replicas::Replicas,
};
use crate::{Cordon, Model, Profile, node::Membership, placement::Request};

/// The `leaving` set for a placement that counts no existing replica's GPUs as free.
pub(super) const NONE_LEAVING: &BTreeSet<&str> = &BTreeSet::new();

#[derive(Clone, Copy)]
pub(super) struct Snapshot<'a> {
    pub(super) models: &'a Models,
    pub(super) nodes: &'a Nodes,
    pub(super) replicas: &'a Replicas,
    pub(super) pickers: &'a Pickers,
    /// The controller is still waiting for agents.
    pub(super) is_settling: bool,
}

impl<'a> Snapshot<'a> {
    /// Whether the replica is ready, and at least one picker can use it.
    pub(super) fn is_serving(self, replica: &Replica) -> bool {
        replica.is_ready() && !self.pickers.have_all_ejected(&replica.spec.id)
    }

    pub(super) fn live_replicas(self, state: &ModelState, now: Time) -> LiveReplicas<'a> {
        let entry = |replica| {
            let mut entry = LiveReplica {
                replica,
                is_current: state.history.is_up_to_date(&replica.spec),
                displacement: self.displacement(replica),
                is_available: false,
            };
            let has_settled = replica.ready_since.is_some_and(|since| now >= since + state.model.rollout.min_ready);
            entry.is_available = self.is_serving(replica) && (has_settled || !entry.should_stay());
            entry
        };
        LiveReplicas(self.replicas.of_model(state.name()).filter(|replica| replica.is_live()).map(entry).collect())
    }

    /// The strongest reason why the replica should move to other nodes, if there is one.
    pub(super) fn displacement(self, replica: &Replica) -> Option<Displacement> {
        let spec = &replica.spec;
        let is_home = |pool: &Membership| {
            pool.gpu_class == spec.workload.gpu_class && (spec.fabric.is_none() || pool.fabric == spec.fabric)
        };
        let of_shard = |shard: &ShardSpec| {
            let node = self.nodes.get(&shard.node)?;
            match node.record.cordon {
                Some(Cordon::Forced) => Some(Displacement::Forced),
                Some(Cordon::Draining) => Some(Displacement::Evicted),
                _ if node.evictions.contains(&spec.id) => Some(Displacement::Evicted),
                _ if node.is_unready() && node.is_connected() => Some(Displacement::Unhealthy),
                _ if node.info.is_none() || node.probe_error.is_some() => None,
                _ if !spec.counts_gpus() && !shard.gpus.is_empty() && node.has_inferred_gpus() => None,
                _ if !spec.counts_gpus() && !node.has_healthy_gpus_for(spec) => Some(Displacement::Unhealthy),
                _ if self.nodes.rejected_pools.contains(&spec.pool) => None,
                _ => (!node.memberships.iter().any(is_home)).then_some(Displacement::Evicted),
            }
        };
        let stranded = self.is_stranded(replica).then_some(Displacement::Unhealthy);
        spec.shards.iter().filter_map(of_shard).max().or(stranded)
    }

    /// Whether this is a prefill replica whose decode replicas are all on other fabrics.
    fn is_stranded(self, replica: &Replica) -> bool {
        if replica.spec.workload.role != Some(Role::Prefill) {
            return false;
        }
        let partners = self.models.get(&replica.spec.model).into_iter().flat_map(|state| &state.partners);
        let others = partners.flat_map(|name| self.replicas.of_model(name));
        let mut decodes = others.filter(|other| other.is_live() && other.spec.workload.role.is_some()).peekable();
        decodes.peek().is_some() && decodes.all(|other| other.spec.fabric != replica.spec.fabric)
    }

    /// The model's load summed over all pickers. `None` if none of them has had a recent request for it.
    pub(super) fn load_of(self, model: &Model) -> Option<Load> {
        let own = self.replicas.of_model(&model.name).map(|replica| &replica.spec.workload.served_name);
        let names = BTreeSet::from_iter(own.chain([&model.served_name]));
        names.into_iter().filter_map(|name| self.pickers.load_of(name)).reduce(|sum, load| sum + load)
    }

    /// The GPUs that were vacated for other models, which still need them. A model of higher priority may take them.
    pub(super) fn withheld_from(self, model: &Model) -> BTreeSet<&'a str> {
        let has_claim = |other: &&ModelState| {
            let live = || self.replicas.of_model(other.name()).filter(|replica| replica.is_live()).count();
            !other.history.vacated.is_empty()
                && other.name() != model.name
                && other.model.priority >= model.priority
                && live() < other.model.replicas as usize
        };
        self.models.iter().filter(has_claim).flat_map(|other| &other.history.vacated).map(String::as_str).collect()
    }

    /// Builds a placement request for a replica of one of `profiles`.
    pub(super) fn request(
        self,
        state: &'a ModelState,
        profiles: &'a [Profile],
        leaving: &'a BTreeSet<&'a str>,
        withheld: &'a BTreeSet<&'a str>,
    ) -> Request<'a> {
        Request {
            nodes: &self.nodes.by_name,
            model: state.name(),
            partners: &state.partners,
            profiles,
            spread: state.model.spread,
            wanted_shards: &self.models.wanted_shards,
            history: &state.history,
            leaving,
            withheld,
        }
    }
}
