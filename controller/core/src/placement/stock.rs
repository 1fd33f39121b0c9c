//! How many more replicas would fit, as opposed to where the next one goes.

use std::{cmp::Reverse, collections::BTreeMap};

use super::{Rejection, Request, offer::Offer};

/// The free hardware, as a model's profiles see it.
#[derive(Debug, Default)]
pub(crate) struct Stock<'a> {
    /// Each is a node's free cards of one kind, or its places for CPU replicas.
    pub(crate) free: Vec<u32>,
    /// By bin.
    pub(crate) nodes: Vec<&'a str>,
    pub(crate) berths: Vec<Berth>,
    /// From the pools that have no room.
    pub(crate) rejections: Vec<Rejection>,
}

/// Where in one pool a profile can run.
#[derive(Debug)]
pub(crate) struct Berth {
    /// Its place in the request.
    pub(crate) profile: usize,
    pub(crate) pool: String,
    /// Of a replica: the pool's cost for each GPU, or for the replica if it has none.
    pub(crate) cost: f64,
    pub(crate) footprint: Footprint,
}

#[derive(Debug, Clone)]
pub(crate) struct Footprint {
    /// What a shard takes of a bin.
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

/// Whether so many of each fit together, when they are placed in this order.
pub(crate) fn pack(replicas: &[(&Footprint, u32)], free: &[u32]) -> bool {
    let mut free = free.to_vec();
    replicas.iter().all(|&(footprint, count)| {
        let mut bins = footprint.bins.clone();
        if footprint.nodes == 1 {
            bins.sort_by_key(|bin| free[*bin])
        } else {
            bins.sort_by_key(|bin| Reverse(free[*bin]))
        }
        let mut left = count * footprint.nodes;
        for bin in bins {
            let shards = (free[bin] / footprint.size).min(count).min(left);
            (free[bin], left) = (free[bin] - shards * footprint.size, left - shards);
        }
        left == 0
    })
}

impl Stock<'_> {
    /// Of whichever profile has the most.
    pub(crate) fn room(&self) -> u32 {
        let mut by_profile = BTreeMap::<usize, u32>::new();
        self.berths
            .iter()
            .for_each(|berth| *by_profile.entry(berth.profile).or_default() += berth.footprint.room(&self.free));
        by_profile.into_values().max().unwrap_or(0)
    }
}

impl<'a> Request<'a> {
    pub(crate) fn stock(&self) -> Stock<'a> {
        let (mut stock, mut bins) = (Stock::default(), BTreeMap::new());
        for (index, profile) in self.profiles.iter().enumerate() {
            let (size, nodes) = (profile.workload.gpus_per_node.max(1), profile.workload.nodes);
            for survey in self.survey(profile, false).map_err(|why| stock.rejections.push(why)).into_iter().flatten() {
                let berths_before = stock.berths.len();
                for ((card, _), offers) in survey.offers.iter().filter(|(_, offers)| offers.len() >= nodes as usize) {
                    let bin_of = |offer: &Offer<'a>| {
                        *bins.entry((offer.node, *card)).or_insert_with(|| {
                            stock.free.push(offer.room);
                            stock.nodes.push(offer.node);
                            stock.free.len() - 1
                        })
                    };
                    let footprint = Footprint { size, nodes, bins: offers.iter().map(bin_of).collect() };
                    let (pool, cost) = (survey.pool.pool.clone(), survey.pool.cost * f64::from(size * nodes));
                    stock.berths.push(Berth { profile: index, pool, cost, footprint });
                }
                if stock.berths.len() == berths_before {
                    stock.rejections.extend(survey.verdict(profile).err());
                }
            }
        }
        stock
    }
}
