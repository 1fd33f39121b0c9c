//! Whether one node can take a shard, and how good a place it is.

use std::{collections::BTreeMap, iter::Sum, net::IpAddr};

use llmgw_fleet::{Gpu, Port, Role, ShardSpec, Workload, rules};

use super::{
    AVOID_AFTER_FAILURES, Request, cluster,
    fragmentation::Scarcity,
    gpus::{self, Choice},
    rejection::Obstacle,
};
use crate::{
    Cordon, Spread,
    node::{Allocation, Attachment, Membership, Node},
};

/// Lower is better, and each field outweighs all that follow it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Score {
    /// Recent failures of this profile on the node and the GPUs.
    failures: u32,
    /// For a decode replica, 1 if the fabric has no prefill or decode replica of the pair yet. For a prefill replica,
    /// the number of prefill replicas that the fabric would have for every 1000 decode replicas.
    unpaired: u32,
    /// With `spread`, the number of the model's replicas in the same zone and, in `crowded_node`, on the same node.
    crowded_zone: u32,
    crowded_node: u32,
    /// Kubernetes would have to preempt other pods.
    preempts: u32,
    /// The pool's cost, in thousandths.
    cost: u64,
    /// The GPUs are not all in one NVLink domain.
    split_nvlink: u32,
    /// A CPU replica would compete with engines on GPUs.
    beside_gpus: u32,
    /// The shard takes room that a model with larger shards needs now.
    blocks_larger: u32,
    /// Losing the node would lose every replica of the model.
    holds_every_sibling: u32,
    /// The shard takes room that a model with larger shards may need later.
    fragments: u32,
    siblings_on_node: u32,
    /// The weights would have to be downloaded.
    lacks_weights: u32,
    /// Empty nodes are kept for large models, or removed by a node autoscaler.
    opens_empty_node: u32,
    siblings_on_fabric: u32,
    gpus_left_over: u32,
    /// The sum of the distances from each GPU to its nearest port on the fabric.
    hca_distance: u32,
}

impl Sum for Score {
    fn sum<I: Iterator<Item = Self>>(scores: I) -> Self {
        scores.fold(Self::default(), |a, b| Self {
            failures: a.failures + b.failures,
            unpaired: a.unpaired + b.unpaired,
            crowded_zone: a.crowded_zone + b.crowded_zone,
            crowded_node: a.crowded_node + b.crowded_node,
            preempts: a.preempts + b.preempts,
            cost: a.cost + b.cost,
            blocks_larger: a.blocks_larger + b.blocks_larger,
            fragments: a.fragments + b.fragments,
            split_nvlink: a.split_nvlink + b.split_nvlink,
            beside_gpus: a.beside_gpus + b.beside_gpus,
            holds_every_sibling: a.holds_every_sibling + b.holds_every_sibling,
            lacks_weights: a.lacks_weights + b.lacks_weights,
            opens_empty_node: a.opens_empty_node + b.opens_empty_node,
            siblings_on_node: a.siblings_on_node + b.siblings_on_node,
            siblings_on_fabric: a.siblings_on_fabric + b.siblings_on_fabric,
            gpus_left_over: a.gpus_left_over + b.gpus_left_over,
            hca_distance: a.hca_distance + b.hca_distance,
        })
    }
}

/// A place on one node where a shard could run.
pub(super) struct Offer<'a> {
    pub(super) node: &'a str,
    address: IpAddr,
    pub(super) gpus: Vec<&'a Gpu>,
    /// The node's number of free GPUs of this kind, or of free places for CPU replicas.
    pub(super) room: u32,
    /// Set for a replica that needs a fabric.
    pub(super) attachment: Option<&'a Attachment>,
    pub(super) warning: Option<String>,
    pub(super) score: Score,
}

impl Offer<'_> {
    pub(super) fn shard(&self) -> ShardSpec {
        ShardSpec {
            node: self.node.into(),
            address: self.address,
            gpus: self.gpus.iter().map(|gpu| gpu.uuid.clone()).collect(),
            hcas: self.attachment.iter().flat_map(|attachment| &attachment.active).map(Port::name).collect(),
        }
    }
}

/// The search for one profile. Siblings are the model's live, up-to-date replicas on nodes that are not draining.
pub(super) struct Search<'a> {
    request: Request<'a>,
    workload: &'a Workload,
    revision: String,
    /// The name of the weights' entry in a node's cache.
    entry: Option<String>,
    avoids_failing_nodes: bool,
    siblings: u32,
    siblings_by_fabric: BTreeMap<Option<&'a str>, u32>,
    siblings_by_zone: BTreeMap<Option<&'a str>, u32>,
    partners_by_fabric: BTreeMap<&'a str, u32>,
    scarcity: Scarcity,
}

impl<'a> Search<'a> {
    pub(super) fn new(request: Request<'a>, workload: &'a Workload, avoids_failing_nodes: bool) -> Self {
        let mut search = Self {
            request,
            workload,
            revision: workload.revision(),
            entry: workload.remote().and_then(|remote| Some(remote.entry(&request.history.revision(workload)?))),
            avoids_failing_nodes,
            siblings: 0,
            siblings_by_fabric: BTreeMap::new(),
            siblings_by_zone: BTreeMap::new(),
            partners_by_fabric: BTreeMap::new(),
            scarcity: Scarcity::around(workload, request.wanted_shards, request.nodes),
        };
        for node in request.nodes.values() {
            let led_from_here: Vec<_> = search.siblings_on(node).filter(|allocation| allocation.rank == 0).collect();
            for allocation in led_from_here {
                let own = node.attachments.first().map(|attachment| attachment.fabric.as_str());
                *search.siblings_by_fabric.entry(allocation.replica.fabric.as_deref().or(own)).or_default() += 1;
                *search.siblings_by_zone.entry(node.zone()).or_default() += 1;
                search.siblings += 1;
            }
            let leaders = node.allocations.iter().filter(|allocation| allocation.is_live && allocation.rank == 0);
            let partners =
                leaders.map(|allocation| &allocation.replica).filter(|other| request.partners.contains(&other.model));
            for fabric in partners.filter_map(|other| other.workload.role.and(other.fabric.as_deref())) {
                *search.partners_by_fabric.entry(fabric).or_default() += 1;
            }
        }
        search
    }

    fn siblings_on(&self, node: &'a Node) -> impl Iterator<Item = &'a Allocation> + use<'a> {
        let Request { model, profiles, .. } = self.request;
        node.allocations.iter().filter(move |allocation| {
            let is_current = || profiles.iter().any(|profile| profile.workload == allocation.replica.workload);
            allocation.is_live
                && allocation.replica.model == model
                && node.record.cordon <= Some(Cordon::Closed)
                && is_current()
        })
    }

    /// One offer for each kind of card of which the node has enough.
    pub(super) fn offers(&self, name: &'a str, node: &'a Node, pool: &Membership) -> Result<Vec<Offer<'a>>, Obstacle> {
        let info = node.info.as_ref().filter(|_| node.is_connected()).ok_or(Obstacle::Unreachable)?;
        let failures = self.request.history.recent_failures(&self.workload.profile, name);
        if node.is_cordoned() {
            return Err(Obstacle::Cordoned);
        } else if self.avoids_failing_nodes && failures >= AVOID_AFTER_FAILURES {
            return Err(Obstacle::KeepsFailing);
        }
        cluster::check(node, pool, self.workload.uses_dra())?;
        let attachment = self.attachment(node, pool)?;
        let siblings_on_node = self.siblings_on(node).count() as u32;
        let siblings_on_fabric = self.siblings_by_fabric.get(&pool.fabric.as_deref()).copied().unwrap_or(0);
        let partners = pool.fabric.as_deref().and_then(|fabric| self.partners_by_fabric.get(fabric));
        let (crowded_zone, crowded_node) = match self.request.spread {
            Spread::Auto => (0, 0),
            Spread::Nodes => (0, siblings_on_node),
            Spread::Zones => (self.siblings_by_zone.get(&node.zone()).copied().unwrap_or(0), siblings_on_node),
        };
        let score = Score {
            failures,
            crowded_zone,
            crowded_node,
            unpaired: match self.workload.role {
                None => 0,
                Some(Role::Decode) => (partners.is_none() && siblings_on_fabric == 0).into(),
                Some(Role::Prefill) => (siblings_on_fabric + 1) * 1000 / partners.ok_or(Obstacle::NoDecode)?,
            },
            cost: (pool.cost * 1000.0) as u64,
            holds_every_sibling: (siblings_on_node > 0 && siblings_on_node == self.siblings).into(),
            lacks_weights: self.entry.as_ref().is_some_and(|entry| !node.cached_weights.contains(entry)).into(),
            siblings_on_node,
            siblings_on_fabric,
            ..Score::default()
        };
        let offer = |gpus, room, warning, score| Offer {
            node: name,
            address: info.address,
            gpus,
            room,
            attachment,
            warning,
            score,
        };

        let Some(class) = &self.workload.gpu_class else {
            let staying =
                node.allocations.iter().filter(|allocation| !self.request.leaving.contains(&*allocation.replica.id));
            let taken =
                staying.filter(|allocation| allocation.holds_gpus && allocation.gpus().is_empty()).count() as u32;
            if taken >= info.cpu_replicas {
                return Err(Obstacle::NoCpuRoom);
            }
            return Ok(vec![offer(
                Vec::new(),
                info.cpu_replicas - taken,
                None,
                Score { beside_gpus: (!node.hardware.gpus.is_empty()).into(), ..score },
            )]);
        };
        if node.probe_error.is_some() {
            return Err(Obstacle::ProbeFailed);
        }
        let mut free = node.free_gpus(self.request.leaving);
        let is_empty = free.len() == node.hardware.gpus.len();
        free.retain(|gpu| !self.request.withheld.contains(gpu.uuid.as_str()));
        // A node with only one kind of GPU needs no filter, because it is in a pool of this class.
        if !node.is_uniform {
            free.retain(|gpu| gpu.class == *class);
            free.sort_by_key(|gpu| &gpu.name);
        }
        let strikes = |gpu: &Gpu| node.record.gpu_failure_count(&gpu.uuid, &self.revision);
        let mut offers = Vec::new();
        for alike in free.chunk_by(|a, b| node.is_uniform || a.name == b.name) {
            let count = self.workload.gpus_per_node as usize;
            let Some(Choice { gpus, gpu_score }) = gpus::choose(alike, count, attachment, strikes) else { continue };
            let warning = rules::fit(self.workload, alike[0].compute_capability).map_err(Obstacle::Unfit)?;
            let score = Score {
                failures: failures + gpu_score.strikes,
                split_nvlink: gpu_score.splits_nvlink.into(),
                preempts: node.must_preempt_for(count, self.request.leaving).into(),
                blocks_larger: self.scarcity.now.lose_room(alike.len() as u32, count as u32).into(),
                fragments: self.scarcity.later.lose_room(alike.len() as u32, count as u32).into(),
                opens_empty_node: is_empty.into(),
                gpus_left_over: (free.len() - count) as u32,
                hca_distance: gpu_score.hca_distance,
                ..score
            };
            offers.push(offer(gpus, alike.len() as u32, warning, score));
        }
        if offers.is_empty() { Err(Obstacle::TooFewGpus) } else { Ok(offers) }
    }

    fn attachment(&self, node: &'a Node, pool: &Membership) -> Result<Option<&'a Attachment>, Obstacle> {
        if !self.workload.needs_fabric() {
            return Ok(None);
        }
        let fabric = pool.fabric.as_deref().ok_or(Obstacle::NoFabric)?;
        if node.mismatches.contains_key(fabric) {
            return Err(Obstacle::FabricMismatch);
        }
        let attachment = node.attachment(fabric);
        attachment.filter(|attachment| !attachment.active.is_empty()).map(Some).ok_or(Obstacle::PortsDown)
    }
}
