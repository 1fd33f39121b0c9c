//! Every replica, by its id and by its model.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use llmgw_fleet::Time;

use super::{
    AdminError,
    event::{Outbox, Subject},
    pickers::Pickers,
    replica::{Phase, Presence, Replica},
};
use crate::ByName;

#[derive(Debug, Default)]
pub(super) struct Replicas {
    by_id: ByName<Replica>,
    /// Replica ids by model, without the replicas that were started for a benchmark.
    by_model: BTreeMap<String, BTreeSet<String>>,
}

impl Replicas {
    pub(super) fn insert(&mut self, replica: Replica) {
        if !replica.spec.is_for_bench {
            self.by_model.entry(replica.spec.model.clone()).or_default().insert(replica.spec.id.clone());
        }
        self.by_id.insert_sorted(replica.spec.id.clone(), replica);
    }

    pub(super) fn note_ready(&mut self, outbox: &mut Outbox, now: Time) {
        for replica in self.iter_mut().filter(|replica| replica.ready_since.is_none() && replica.is_ready()) {
            replica.ready_since = Some(now);
            outbox.note("replica ready", Subject::replica(&replica.spec), "");
        }
    }

    /// Stops the draining replicas that no picker uses any more. `generation` is the current generation of the routes.
    pub(super) fn finish_drains(
        &mut self,
        pickers: &Pickers,
        generation: u64,
        timeout: Duration,
        outbox: &mut Outbox,
        now: Time,
    ) {
        for replica in self.iter_mut() {
            let Phase::Draining { since, withdrawn } = &mut replica.phase else { continue };
            if pickers.have_left(&replica.spec.id, *withdrawn.get_or_insert(generation), now) {
                replica.phase = Phase::Stopping;
            } else if now >= *since + timeout {
                replica.phase = Phase::Stopping;
                outbox.warn("drain timed out", Subject::replica(&replica.spec), "requests on it will fail");
            }
        }
    }

    /// Removes the stopping replicas whose shards are all gone or on lost nodes. A shard on a lost node is cleaned up
    /// if its agent returns and reports it.
    pub(super) fn remove_finished(&mut self, is_lost: impl Fn(&str) -> bool, outbox: &mut Outbox) {
        let is_finished = |replica: &Replica| {
            let mut shards = replica.spec.shards.iter().zip(&replica.members);
            replica.phase == Phase::Stopping
                && shards.all(|(shard, member)| member.presence == Presence::Absent || is_lost(&shard.node))
        };
        for (id, replica) in self.by_id.extract_if(.., |_, replica| is_finished(replica)) {
            self.by_model.entry(replica.spec.model.clone()).or_default().remove(&id);
            outbox.note("replica removed", Subject::replica(&replica.spec), "");
        }
        self.by_model.retain(|_, ids| !ids.is_empty());
    }

    pub(super) fn node_of(&self, id: &str, rank: usize) -> Result<&str, AdminError> {
        let replica = self.get(id).ok_or_else(|| AdminError::UnknownReplica(id.into()))?;
        let shard = replica.spec.shards.get(rank).ok_or_else(|| AdminError::UnknownRank(id.into(), rank))?;
        Ok(&shard.node)
    }

    pub(super) fn get(&self, id: &str) -> Option<&Replica> {
        self.by_id.get(id)
    }

    pub(super) fn get_mut(&mut self, id: &str) -> Option<&mut Replica> {
        self.by_id.get_mut(id)
    }

    pub(super) fn of_model(&self, model: &str) -> impl Iterator<Item = &Replica> + Clone + use<'_> {
        self.by_model.get(model).into_iter().flatten().filter_map(|id| self.by_id.get(id))
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Replica> {
        self.by_id.values()
    }

    pub(super) fn iter_mut(&mut self) -> impl Iterator<Item = &mut Replica> {
        self.by_id.values_mut()
    }
}
