//! An engine's data-parallel ranks. Each has its own KV cache, so each is routed to as a replica of its own.

use std::{net::SocketAddr, sync::Arc};

use rustc_hash::FxHashMap;

use super::{Dispatcher, ReplicaId, ReplicaSpec, RouteTable, fleet::Fleet};
use crate::{Time, replica::DataParallelRank};

/// The rank counts from the engines' metrics, and the routes as they were before [`Self::expand`].
#[derive(Debug, Default)]
pub(super) struct Ranks {
    counts: FxHashMap<(Arc<str>, SocketAddr), u32>,
    routes: RouteTable,
}

impl Ranks {
    /// Replaces each data-parallel engine in the table with one replica for each rank.
    pub(super) fn expand(&mut self, mut table: RouteTable) -> RouteTable {
        self.routes = table.clone();
        let known = std::mem::take(&mut self.counts);
        for model in table.models.iter_mut().filter(|_| !known.is_empty()) {
            for engine in std::mem::take(&mut model.replicas) {
                let key = (engine.name.clone(), engine.address);
                let Some(&count) = known.get(&key) else {
                    model.replicas.push(engine);
                    continue;
                };
                self.counts.insert(key, count);
                model.replicas.extend((0..count).map(|index| ReplicaSpec {
                    rank: Some(DataParallelRank { index, count }),
                    max_concurrency: engine.max_concurrency.map(|slots| slots.div_ceil(count)),
                    ..engine.clone()
                }));
            }
        }
        table
    }
}

impl Fleet {
    /// An engine is probed under the id of its first rank.
    pub(super) fn first_rank(&self, id: ReplicaId) -> ReplicaId {
        self.ranks_of_engine(id).next().unwrap_or(id)
    }

    /// All the ranks of a replica's engine, in order.
    pub(super) fn ranks_of_engine(&self, id: ReplicaId) -> impl Iterator<Item = ReplicaId> {
        let spec = self.replicas.get(id).map(|replica| &replica.spec);
        let rank = spec.and_then(|spec| spec.rank);
        let hashes = spec.into_iter().flat_map(move |spec| {
            (0..rank.map_or(0, |rank| rank.count)).map(|index| ReplicaSpec::name_hash(&spec.name, index))
        });
        hashes.filter_map(|hash| self.by_name_hash.get(&hash).copied()).chain(rank.is_none().then_some(id))
    }
}

impl<W> Dispatcher<W> {
    /// The replicas, one for each data-parallel rank, of the engine that is probed as `id`.
    pub fn ranks(&self, id: ReplicaId) -> Vec<ReplicaId> {
        self.fleet.ranks_of_engine(id).collect()
    }

    /// Records that the engine's metrics show `count` ranks. Disaggregated prefill and decode engines are not split by
    /// rank, because they choose their ranks themselves.
    pub fn count_ranks(&mut self, id: ReplicaId, count: usize, now: Time) {
        let Some(spec) = self.fleet.replicas.get(id).map(|replica| &replica.spec) else { return };
        let count = Some(count as u32).filter(|count| *count > 1 && spec.role.is_none());
        if count == spec.rank.map(|rank| rank.count) {
            return;
        }
        let key = (spec.name.clone(), spec.address);
        match count {
            Some(count) => self.ranks.counts.insert(key, count),
            None => self.ranks.counts.remove(&key),
        };
        self.apply(self.ranks.routes.clone(), now);
    }
}
