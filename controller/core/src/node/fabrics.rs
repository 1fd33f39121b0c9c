//! Checks that the nodes which claim a fabric really share it. Only nodes with equal `Rails` (link layer and port
//! speeds) can share a replica, so only those are compared.

use std::collections::{BTreeMap, BTreeSet};

use llmgw_fleet::{LinkLayer, Ping, PingTarget, Port};
use xxhash_rust::xxh3::xxh3_64;

/// The number of anchor nodes, which every node pings, so that a few miscabled nodes cannot split the ring.
const ANCHORS: usize = 3;

/// A node that claims to be on a fabric.
pub(crate) struct FabricMember<'a> {
    pub(crate) node: &'a str,
    /// The node's active ports.
    pub(crate) ports: &'a [Port],
    /// `None` if the node does not answer pings.
    pub(crate) pings: Option<&'a [Ping]>,
}

/// The nodes that do not seem to be on the fabric, each with the reason.
pub(crate) fn mismatches<'a>(fabric: &str, members: &[FabricMember<'a>]) -> BTreeMap<&'a str, String> {
    let mut found = by_subnet(members);
    let (unreached, reached) = by_ping(fabric, &Vec::from_iter(members));
    let peers = Vec::from_iter(members.iter().filter(|member| !found.contains_key(member.node)));
    found.extend(by_lid(&peers));
    // A successful ping overrides the subnet and LID checks. Those can be wrong, because nodes learn of a new subnet
    // manager at different times, and virtual functions share a LID.
    found.retain(|node, _| !reached.contains(node));
    unreached.into_iter().chain(found).collect()
}

/// The ping targets of each member: the anchor nodes, and its successor in a ring of the nodes that can ping.
pub(crate) fn targets<'a>(fabric: &str, members: &[FabricMember<'a>]) -> Vec<(&'a str, PingTarget)> {
    let can_ping = |own: &&FabricMember<'_>| own.pings.is_some() && own.ports.iter().all(|port| port.guid.is_some());
    let mut ring = Vec::from_iter(members.iter().filter(can_ping));
    // Order the ring by hash, so that a new node changes the targets of few other nodes.
    ring.sort_by_cached_key(|member| xxh3_64(member.node.as_bytes()));
    let mut targets = Vec::new();
    for (place, own) in ring.iter().enumerate() {
        let places = BTreeSet::from_iter((0..ANCHORS.min(ring.len())).chain([(place + 1) % ring.len()]));
        for other in places.into_iter().filter(|other| *other != place).map(|other| ring[other]) {
            let rails =
                own.ports.iter().zip(other.ports).filter_map(|(from, to)| Some((from.name(), to.guid.clone()?)));
            targets.push((
                own.node,
                PingTarget { fabric: fabric.into(), node: other.node.into(), rails: rails.collect() },
            ));
        }
    }
    targets
}

/// The most frequent key, or `None` if there is a tie.
fn commonest<K: Ord>(keys: impl Iterator<Item = K>) -> Option<K> {
    let mut counts = BTreeMap::<K, usize>::new();
    for key in keys {
        *counts.entry(key).or_default() += 1;
    }
    let most = counts.values().copied().max()?;
    let mut leaders = counts.into_iter().filter(|(_, count)| *count == most);
    let (key, _) = leaders.next()?;
    let is_tied = leaders.next().is_some();
    if is_tied { None } else { Some(key) }
}

/// Describes the InfiniBand subnets of a node's ports, each of which may be on its own subnet. `None` if any is
/// unknown, or for RoCE, whose prefixes prove nothing because it is routed.
fn subnets_of(member: &FabricMember<'_>) -> Option<String> {
    let subnet = |port: &Port| {
        let manager = port.sm_lid.filter(|lid| *lid != 0 && port.link_layer == LinkLayer::InfiniBand)?;
        Some(format!("prefix {} with its manager at LID {manager}", port.gid_prefix.as_ref()?))
    };
    let subnets: BTreeSet<String> = member.ports.iter().map(subnet).collect::<Option<_>>()?;
    Some(Vec::from_iter(subnets).join(" and "))
}

fn by_subnet<'a>(members: &[FabricMember<'a>]) -> BTreeMap<&'a str, String> {
    let known = Vec::from_iter(members.iter().filter_map(|member| Some((member.node, subnets_of(member)?))));
    let usual = commonest(known.iter().map(|(_, subnets)| subnets));
    let others = usual.map_or("as many nodes have another".into(), |usual| format!("most nodes have {usual}"));
    let odd = known.iter().filter(|(_, subnets)| Some(subnets) != usual);
    odd.map(|(node, subnets)| (*node, format!("its subnet has {subnets}, and {others}"))).collect()
}

/// Finds nodes that have the same LID, and so must be on different subnets. This tells apart two subnets that both have
/// the default prefix and their subnet managers at the same LID.
fn by_lid<'a>(members: &[&FabricMember<'a>]) -> BTreeMap<&'a str, String> {
    let mut holders = BTreeMap::new();
    let mut found = BTreeMap::new();
    for member in members {
        let ports = member.ports.iter().enumerate().filter(|(_, port)| port.link_layer == LinkLayer::InfiniBand);
        for (rail, port, lid) in ports.filter_map(|(rail, port)| Some((rail, port, port.lid.filter(|lid| *lid != 0)?)))
        {
            let holder = *holders.entry((rail, &port.gid_prefix, port.sm_lid, lid)).or_insert(member.node);
            if holder != member.node {
                let why = |other| format!("node {other} also has LID {lid}, so they are on different subnets");
                found.extend([(member.node, why(holder)), (holder, why(member.node))]);
            }
        }
    }
    found
}

/// Groups the nodes by successful pings. Returns the nodes that cannot reach the largest group, each with the reason,
/// and the members of that group.
fn by_ping<'a>(fabric: &str, members: &[&FabricMember<'a>]) -> (BTreeMap<&'a str, String>, BTreeSet<&'a str>) {
    let pings = |own: &FabricMember<'a>| own.pings.into_iter().flatten().filter(|ping| ping.fabric == fabric);
    // Judge only the nodes that have reported pings of their own. Before that, a failed ping to a node may be the
    // sender's fault.
    let tested = Vec::from_iter(members.iter().filter(|member| pings(member).next().is_some()));
    let places = BTreeMap::from_iter(tested.iter().enumerate().map(|(place, member)| (member.node, place)));
    let mut edges = Vec::new();
    for (from, member) in tested.iter().enumerate() {
        edges.extend(pings(member).filter_map(|ping| Some((from, *places.get(&*ping.node)?, ping.is_reached))));
    }
    let mut groups = Vec::from_iter(0..tested.len());
    for &(from, to, _) in edges.iter().filter(|(.., is_reached)| *is_reached) {
        let merged = root(&mut groups, from);
        let kept = root(&mut groups, to);
        groups[merged] = kept;
    }
    let groups = Vec::from_iter((0..tested.len()).map(|place| root(&mut groups, place)));
    let main = commonest(groups.iter().copied());
    let mut found = BTreeMap::new();
    for (own, other) in edges.iter().flat_map(|&(from, to, _)| [(from, to), (to, from)]) {
        if groups[own] != groups[other] && main.is_none_or(|main| groups[other] == main) {
            found
                .entry(tested[own].node)
                .or_insert_with(|| format!("ibping fails between it and node {}", tested[other].node));
        }
    }
    let is_linked = |place: &usize| Some(groups[*place]) == main && tested.len() > 1;
    (found, (0..tested.len()).filter(is_linked).map(|place| tested[place].node).collect())
}

/// Finds a node's group in a union-find forest, and shortens the path to it.
fn root(parents: &mut [usize], mut place: usize) -> usize {
    while parents[place] != place {
        parents[place] = parents[parents[place]];
        place = parents[place];
    }
    place
}
