//! Where a new replica goes. The answer depends only on the nodes and the request.

mod cluster;
mod fragmentation;
mod free_capacity;
mod gpus;
mod offer;
mod rejection;

use std::collections::{BTreeMap, BTreeSet};

pub(crate) use fragmentation::WantedShards;
pub(crate) use free_capacity::{Footprint, FreeCapacity, PoolCapacity, pack};
use llmgw_fleet::{ShardSpec, Workload, pod::PodOptions};
pub(crate) use rejection::{Reason, Rejection};

use self::{
    offer::{Offer, Score, Search},
    rejection::Obstacle,
};
use crate::{
    ByName, Profile, Spread,
    node::{Membership, Node, Rails},
};

/// After this many recent failures of a profile on a node, that pair is used only if no other node or profile fits.
pub(crate) const AVOID_AFTER_FAILURES: u32 = 2;

/// The part of a model's history that placement uses.
pub(crate) trait PlacementHistory {
    /// The number of recent failures of the profile on the node.
    fn recent_failures(&self, profile: &str, node: &str) -> u32;
    /// The revision that the workload's remote weights are pinned to.
    fn revision(&self, workload: &Workload) -> Option<String>;
}

/// A request to place one replica, with everything that the result depends on.
#[derive(Clone, Copy)]
pub(crate) struct Request<'a> {
    pub(crate) nodes: &'a ByName<Node>,
    pub(crate) model: &'a str,
    /// The prefill or decode Models that this model is paired with.
    pub(crate) partners: &'a [String],
    /// Highest priority first.
    pub(crate) profiles: &'a [Profile],
    pub(crate) spread: Spread,
    pub(crate) wanted_shards: &'a WantedShards,
    pub(crate) history: &'a dyn PlacementHistory,
    /// The ids of the replicas whose GPUs and CPU places count as free.
    pub(crate) leaving: &'a BTreeSet<&'a str>,
    /// GPUs that are kept for other models.
    pub(crate) withheld: &'a BTreeSet<&'a str>,
}

#[derive(Debug, Clone)]
pub(crate) struct Placement {
    pub(crate) profile: Profile,
    pub(crate) pool: String,
    pub(crate) fabric: Option<String>,
    pub(crate) pod: Option<PodOptions>,
    pub(crate) shards: Vec<ShardSpec>,
    pub(crate) warning: Option<String>,
    score: Score,
}

/// The best placement for one profile in one pool, or the reason why there is none.
pub(crate) type PoolResult = Result<Placement, Rejection>;

impl<'a> Request<'a> {
    pub(crate) fn place(&self) -> Result<Placement, Vec<Rejection>> {
        let mut rejections: Vec<Rejection> = Vec::new();
        for avoids_failing_nodes in [true, false] {
            rejections.clear();
            for profile in self.profiles {
                let mut fitting: Vec<Placement> = Vec::new();
                for verdict in self.verdicts(profile, avoids_failing_nodes) {
                    match verdict {
                        Ok(placement) => fitting.push(placement),
                        Err(rejection) => rejections.push(rejection),
                    }
                }
                if let Some(best) = fitting.into_iter().min_by_key(|placement| placement.score) {
                    return Ok(best);
                }
            }
            if !rejections.iter().any(|rejection| rejection.has_avoided_nodes) {
                break;
            }
        }
        Err(rejections)
    }

    /// Every pool's verdict on every profile.
    pub(crate) fn explain(&self) -> Vec<PoolResult> {
        self.profiles.iter().flat_map(|profile| self.verdicts(profile, false)).collect()
    }

    fn verdicts(&self, profile: &'a Profile, avoids_failing_nodes: bool) -> Vec<PoolResult> {
        match self.candidates(profile, avoids_failing_nodes) {
            Ok(pools) => pools.into_iter().map(|candidates| candidates.verdict(profile)).collect(),
            Err(rejection) => vec![Err(rejection)],
        }
    }

    fn candidates(
        &self,
        profile: &'a Profile,
        avoids_failing_nodes: bool,
    ) -> Result<Vec<PoolCandidates<'a>>, Rejection> {
        let workload = &profile.workload;
        let search = Search::new(*self, workload, avoids_failing_nodes);
        let mut pools: BTreeMap<&str, PoolCandidates<'_>> = BTreeMap::new();
        for (name, node) in self.nodes {
            let of_class = node.memberships.iter().filter(|membership| membership.gpu_class == workload.gpu_class);
            // For a replica that needs no fabric, a node is considered only in its first pool of the class.
            for membership in of_class.take(if workload.needs_fabric() { usize::MAX } else { 1 }) {
                let candidates = pools.entry(&membership.pool).or_insert_with(|| PoolCandidates::of(membership));
                match search.offers(name, node, membership) {
                    Ok(offers) => {
                        for offer in offers {
                            candidates.add(offer);
                        }
                    }
                    Err(obstacle) => candidates.obstacles.entry(obstacle).or_default().push(name),
                }
            }
        }
        if pools.is_empty() {
            let memberships = self.nodes.values().flat_map(|node| &node.memberships);
            let classes: BTreeSet<&str> = memberships.map(|pool| pool.gpu_class.as_deref().unwrap_or("cpu")).collect();
            return Err(Rejection::no_pool(workload, &classes));
        }
        Ok(pools.into_values().collect())
    }
}

/// Why Kubernetes could not run one of the pool's pods on this node, or `None` if it could.
pub(crate) fn pod_obstacle(node: &Node, pool: &Membership, uses_dra: bool) -> Option<String> {
    cluster::check(node, pool, uses_dra).err().map(|obstacle| obstacle.describe().1.into())
}

/// One pool's nodes, sorted into those that could take a shard and those that could not.
struct PoolCandidates<'a> {
    pool: &'a Membership,
    /// The offers, grouped by GPU name and rails, which must be the same for all shards of a replica.
    offers: BTreeMap<(&'a str, Option<&'a Rails>), Vec<Offer<'a>>>,
    obstacles: BTreeMap<Obstacle, Vec<&'a str>>,
}

impl<'a> PoolCandidates<'a> {
    fn of(pool: &'a Membership) -> Self {
        Self { pool, offers: BTreeMap::new(), obstacles: BTreeMap::new() }
    }

    fn add(&mut self, offer: Offer<'a>) {
        // Cards of one class can still differ, as SXM and PCIe do.
        let card = offer.gpus.first().map_or("", |gpu| gpu.name.as_str());
        self.offers.entry((card, offer.attachment.map(|attachment| &attachment.rails))).or_default().push(offer);
    }

    fn verdict(mut self, profile: &Profile) -> PoolResult {
        let workload: &Workload = &profile.workload;
        let total = |offers: &[Offer<'_>]| offers.iter().map(|offer| offer.score).sum::<Score>();
        let groups = self.offers.values_mut().filter_map(|offers| {
            offers.sort_by_key(|offer| offer.score);
            offers.get(..workload.nodes as usize)
        });
        let Some(best) = groups.min_by_key(|offers| total(offers)) else {
            let groups = self.offers.values().map(|offers| offers.iter().map(|offer| offer.node).collect()).collect();
            return Err(Rejection::of_pool(workload, self.pool, groups, &self.obstacles));
        };
        Ok(Placement {
            profile: profile.clone(),
            pool: self.pool.pool.clone(),
            fabric: self.pool.fabric.clone().filter(|_| workload.needs_fabric()),
            pod: self.pool.pod_options.as_deref().cloned(),
            shards: best.iter().map(Offer::shard).collect(),
            warning: best.iter().find_map(|offer| offer.warning.clone()),
            score: total(best),
        })
    }
}
