//! Finds the nodes that are not on the fabric that they claim, so that multi-node replicas avoid them.

use std::collections::BTreeMap;

use llmgw_fleet::{Command, PingTarget};

use super::{
    event::{Outbox, Subject},
    nodes::Nodes,
};
use crate::node::{
    AgentLink, Rails,
    fabrics::{self, FabricMember},
};

/// The result of the fabric checks for one node.
#[derive(Default)]
struct NodeResult {
    /// Why the node does not seem to be on a fabric, by fabric.
    mismatches: BTreeMap<String, String>,
    targets: Vec<PingTarget>,
}

/// Updates each node's fabric mismatches, and tells its agent which nodes to ping.
pub(super) fn verify(nodes: &mut Nodes, outbox: &mut Outbox) {
    if !std::mem::take(&mut nodes.fabrics_have_changed) {
        return;
    }
    let mut groups = BTreeMap::<(&str, &Rails), Vec<FabricMember<'_>>>::new();
    // A node whose agent is disconnected is checked by its last reported ports, and is left out of the pings.
    for (name, node) in nodes.by_name.iter().filter(|(_, node)| !node.record.is_lost) {
        for attachment in node.attachments.iter().filter(|attachment| !attachment.active.is_empty()) {
            let pings = node.pings.as_deref().filter(|_| node.is_connected());
            let member = FabricMember { node: name, ports: &attachment.active, pings };
            groups.entry((&attachment.fabric, &attachment.rails)).or_default().push(member);
        }
    }
    let mut findings = BTreeMap::<String, NodeResult>::new();
    for ((fabric, _), members) in groups {
        for (node, why) in fabrics::mismatches(fabric, &members) {
            findings.entry(node.into()).or_default().mismatches.insert(fabric.into(), why);
        }
        for (node, target) in fabrics::targets(fabric, &members) {
            findings.entry(node.into()).or_default().targets.push(target);
        }
    }
    for (name, node) in &mut nodes.by_name {
        let NodeResult { mismatches, targets } = findings.remove(name).unwrap_or_default();
        for (fabric, why) in mismatches.iter().filter(|(fabric, _)| !node.mismatches.contains_key(*fabric)) {
            outbox.warn("fabric mismatch", Subject::node(name), format!("{fabric}: {why}"));
        }
        for fabric in node.mismatches.keys().filter(|fabric| !mismatches.contains_key(*fabric)) {
            outbox.note("fabric mismatch over", Subject::node(name), fabric);
        }
        node.mismatches = mismatches;
        if let AgentLink::Connected { commands_sent } = &mut node.link
            && node.pings.is_some()
            && node.ping_targets.as_ref() != Some(&targets)
        {
            *commands_sent += 1;
            outbox.commands.push((name.clone(), Command::Ping(targets.clone())));
            node.ping_targets = Some(targets);
        }
    }
}
