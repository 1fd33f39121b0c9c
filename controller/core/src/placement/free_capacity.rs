//! How many more replicas would fit, as opposed to where the next one goes.

use std::{cmp::Reverse, collections::BTreeMap};

use super::{Rejection, Request, offer::Offer};

/// The free hardware, as a model's profiles see it.
#[derive(Debug, Default)]
pub(crate) struct FreeCapacity<'a> {
    /// The size of each bin. A bin is a node's free GPUs of one kind, or its free places for CPU replicas.
    pub(crate) free: Vec<u32>,
    /// The node of each bin.
    pub(crate) nodes: Vec<&'a str>,
    pub(crate) pool_capacities: Vec<PoolCapacity>,
    /// The reasons of the pools that have no room.
    pub(crate) rejections: Vec<Rejection>,
}

/// Where in one pool a profile can run.
#[derive(Debug)]
pub(crate) struct PoolCapacity {
    /// The index of the profile in the request.
    pub(crate) profile: usize,
    pub(crate) pool: String,
    /// The cost of one replica. The pool's cost is per GPU, or per replica if it uses no GPU.
    pub(crate) cost: f64,
    pub(crate) footprint: Footprint,
}

/// The room that one replica needs, and the bins that it may use.
#[derive(Debug, Clone)]
pub(crate) struct Footprint {
    /// How much of a bin one shard takes: its number of GPUs, or 1 for a CPU replica.
    pub(crate) size: u32,
    pub(crate) nodes: u32,
    pub(crate) bins: Vec<usize>,
}

impl Footprint {
    /// How many replicas fit.
    pub(crate) fn room(&self, free: &[u32]) -> u32 {
        let shards = |most: u32| self.bins.iter().map(|bin| (free[*bin] / self.size).min(most)).sum::<u32>();
        // A replica has at most one shard on a node.
        let mut room = shards(u32::MAX) / self.nodes;
        while shards(room) / self.nodes < room {
            room = shards(room) / self.nodes;
        }
        room
    }
}

/// Whether the given number of replicas of each footprint all fit, when they are placed in this order.
pub(crate) fn pack(replicas: &[(&Footprint, u32)], free: &[u32]) -> bool {
    let mut free = free.to_vec();
    for &(footprint, count) in replicas {
        let mut bins = footprint.bins.clone();
        if footprint.nodes == 1 {
            bins.sort_by_key(|bin| free[*bin]);
        } else {
            bins.sort_by_key(|bin| Reverse(free[*bin]));
        }
        let mut left = count * footprint.nodes;
        for bin in bins {
            let shards = (free[bin] / footprint.size).min(count).min(left);
            free[bin] -= shards * footprint.size;
            left -= shards;
        }
        if left > 0 {
            return false;
        }
    }
    true
}

impl FreeCapacity<'_> {
    /// The number of replicas that fit, for the profile that has the most room.
    pub(crate) fn room(&self) -> u32 {
        let mut by_profile = BTreeMap::<usize, u32>::new();
        for pool_capacity in &self.pool_capacities {
            *by_profile.entry(pool_capacity.profile).or_default() += pool_capacity.footprint.room(&self.free);
        }
        by_profile.into_values().max().unwrap_or(0)
    }
}

impl<'a> Request<'a> {
    pub(crate) fn free_capacity(&self) -> FreeCapacity<'a> {
        let mut free_capacity = FreeCapacity::default();
        let mut bins = BTreeMap::new();
        for (index, profile) in self.profiles.iter().enumerate() {
            let size = profile.workload.gpus_per_node.max(1);
            let nodes = profile.workload.nodes;
            let pools = match self.candidates(profile, false) {
                Ok(pools) => pools,
                Err(rejection) => {
                    free_capacity.rejections.push(rejection);
                    continue;
                }
            };
            for candidates in pools {
                let pools_before = free_capacity.pool_capacities.len();
                for ((card, _), offers) in candidates.offers.iter().filter(|(_, offers)| offers.len() >= nodes as usize)
                {
                    let bin_of = |offer: &Offer<'a>| {
                        *bins.entry((offer.node, *card)).or_insert_with(|| {
                            free_capacity.free.push(offer.room);
                            free_capacity.nodes.push(offer.node);
                            free_capacity.free.len() - 1
                        })
                    };
                    let footprint = Footprint { size, nodes, bins: offers.iter().map(bin_of).collect() };
                    let pool = candidates.pool.pool.clone();
                    let cost = candidates.pool.cost * f64::from(size * nodes);
                    free_capacity.pool_capacities.push(PoolCapacity { profile: index, pool, cost, footprint });
                }
                if free_capacity.pool_capacities.len() == pools_before {
                    free_capacity.rejections.extend(candidates.verdict(profile).err());
                }
            }
        }
        free_capacity
    }
}
