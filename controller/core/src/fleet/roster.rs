//! A model's live replicas, each with all that a rollout asks about it.

use llmgw_fleet::{ShardSpec, Time};

use super::{Fleet, history::History, replica::Replica};
use crate::{Cordon, Model, node::Membership};

/// Why a replica should be somewhere else. Weakest first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Displacement {
    /// A GPU of its or its node is unhealthy, or it has no partner on its fabric. It goes only when a replacement is there.
    Unhealthy,
    /// Its node is draining or has left its pool.
    Evicted,
    Forced,
}

pub(super) struct Entry<'a> {
    pub(super) replica: &'a Replica,
    /// Its workload is one of the model's.
    pub(super) is_current: bool,
    pub(super) displacement: Option<Displacement>,
    /// Pickers can use it. One that is to stay must also have been ready for `minReady`.
    pub(super) is_available: bool,
}

impl Entry<'_> {
    pub(super) fn id(&self) -> &str {
        &self.replica.spec.id
    }

    pub(super) fn is_keeper(&self) -> bool {
        self.is_current && self.displacement.is_none()
    }
}

pub(super) struct Roster<'a>(pub(super) Vec<Entry<'a>>);

impl<'a> Roster<'a> {
    pub(super) fn count(&self, holds: impl Fn(&Entry<'a>) -> bool) -> u32 {
        self.0.iter().filter(|entry| holds(entry)).count() as u32
    }

    pub(super) fn available(&self) -> u32 {
        self.count(|entry| entry.is_available)
    }

    /// Those that are to be replaced.
    pub(super) fn stale(&self) -> impl Iterator<Item = &Entry<'a>> {
        self.0.iter().filter(|entry| !entry.is_keeper())
    }
}

impl Fleet {
    pub(super) fn roster(&self, model: &Model, history: &History, now: Time) -> Roster<'_> {
        let entry = |replica| {
            let mut entry = Entry {
                replica,
                is_current: history.is_current(&replica.spec.workload),
                displacement: self.displacement(replica),
                is_available: false,
            };
            let has_settled = replica.ready_since.is_some_and(|since| now >= since + model.rollout.min_ready);
            entry.is_available =
                replica.is_ready() && !self.pickers.have_all_ejected(entry.id()) && (has_settled || !entry.is_keeper());
            entry
        };
        Roster(self.replicas.of_model(&model.name).filter(|replica| replica.is_live()).map(entry).collect())
    }

    pub(super) fn displacement(&self, replica: &Replica) -> Option<Displacement> {
        let (class, fabric) = (&replica.spec.workload.gpu_class, &replica.spec.fabric);
        let is_home = |pool: &Membership| pool.gpu_class == *class && (fabric.is_none() || pool.fabric == *fabric);
        let of_shard = |shard: &ShardSpec| {
            let node = self.nodes.get(&shard.node)?;
            match node.record.cordon {
                Some(Cordon::Forced) => Some(Displacement::Forced),
                Some(Cordon::Draining) => Some(Displacement::Evicted),
                _ if node.evictions.contains(&replica.spec.id) => Some(Displacement::Evicted),
                _ if node.is_unready() && node.is_connected() => Some(Displacement::Unhealthy),
                _ if node.info.is_none() || node.probe_error.is_some() => None,
                _ if !replica.spec.counts_gpus() && !node.is_sound_for(&replica.spec) => Some(Displacement::Unhealthy),
                _ if self.rejected_pools.contains(&replica.spec.pool) => None,
                _ => (!node.memberships.iter().any(is_home)).then_some(Displacement::Evicted),
            }
        };
        let stranded = self.is_stranded(replica).then_some(Displacement::Unhealthy);
        replica.spec.shards.iter().filter_map(of_shard).max().or(stranded)
    }
}
