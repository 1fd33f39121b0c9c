//! Handles agents' streams. Their reports, and not the checkpoint, are the source of truth about what runs.

use std::sync::Arc;

use llmgw_fleet::{NodeReport, ReplicaSpec, ShardStatus, Time};

use super::{
    event::{Outbox, Subject},
    nodes::Nodes,
    replica::{Phase, Presence, Replica},
    replicas::Replicas,
};
use crate::node::AgentLink;

const MAX_NODES: usize = 10_000;

/// Why an agent's connection is refused.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum ConnectError {
    #[error("another agent is connected as `{0}`; give each its own agent.nodeName")]
    NameInUse(String),
    #[error("the fleet is at its limit of {MAX_NODES} nodes")]
    Full,
}

/// The parts of the fleet that agents' streams change.
pub(super) struct AgentHandler<'a> {
    pub(super) nodes: &'a mut Nodes,
    pub(super) replicas: &'a mut Replicas,
    pub(super) outbox: &'a mut Outbox,
}

impl AgentHandler<'_> {
    pub(super) fn connected(&mut self, report: NodeReport, now: Time) -> Result<(), ConnectError> {
        let name = report.node.name.clone();
        if self.nodes.by_name.len() >= MAX_NODES && self.nodes.get(&name).is_none() {
            return Err(ConnectError::Full);
        }
        let node = self.nodes.get_or_add(&name, now);
        if node.is_connected() && node.info.as_ref().is_some_and(|info| info.instance != report.node.instance) {
            return Err(ConnectError::NameInUse(name));
        }
        node.link = AgentLink::Connected { commands_sent: 0 };
        node.record.is_lost = false;
        node.ping_targets = None;
        for allocation in &node.allocations {
            if let Some(replica) = self.replicas.get_mut(&allocation.replica.id) {
                replica.members[allocation.rank].sent = None;
            }
        }
        self.nodes.fabrics_have_changed = true;
        self.outbox.commands.retain(|(to, _)| *to != name);
        self.outbox.note("agent connected", Subject::node(&name), format!("{} shards", report.shards.len()));
        self.reported(report, now);
        Ok(())
    }

    /// Applies an agent's report. Returns whether it changes anything besides the GPUs' readings.
    pub(super) fn reported(&mut self, report: NodeReport, now: Time) -> bool {
        let NodeReport { node: info, hardware, probe_error, shards, cached_weights, pings, commands_handled } = report;
        let name = info.name.clone();
        for shard in &shards {
            self.adopt(&shard.replica, &name, now);
        }
        let Some(node) = self.nodes.by_name.get_mut(&name) else { return false };
        if let Some(error) = &probe_error
            && node.probe_error.is_none()
        {
            self.outbox.warn("hardware probe failed", Subject::node(&name), error);
        }
        self.nodes.fabrics_have_changed |= node.pings != pings || node.info.as_ref() != Some(&info);
        node.pings = pings;
        node.cached_weights = cached_weights;
        node.info = Some(info);
        let hardware_before = std::mem::take(&mut node.hardware);
        node.set_hardware(hardware);
        node.join_pools(&self.nodes.pools);
        let mut has_changed = !node.hardware.is_like(&hardware_before) || node.probe_error != probe_error;
        node.probe_error = probe_error;
        self.nodes.fabrics_have_changed |= has_changed;

        for allocation in &node.allocations {
            let Some(replica) = self.replicas.get_mut(&allocation.replica.id) else { continue };
            let member = &mut replica.members[allocation.rank];
            let is_command_pending = member.sent.is_none_or(|(_, number)| commands_handled < number);
            let status = shards.iter().find(|shard| shard.replica.id == allocation.replica.id);
            let presence = match status.cloned() {
                Some(ShardStatus {
                    state,
                    port,
                    address,
                    failure,
                    revision,
                    engine_version,
                    lacks_tool_parser,
                    ..
                }) => Presence::Reported { state, port, address, failure, revision, engine_version, lacks_tool_parser },
                None if member.presence == Presence::Placed && is_command_pending => continue,
                None => Presence::Absent,
            };
            let download = status.and_then(|status| status.download);
            has_changed |= member.presence != presence || member.download != download;
            member.presence = presence;
            member.download = download;
        }
        has_changed
    }

    pub(super) fn disconnected(&mut self, name: &str, now: Time) {
        if let Some(node) = self.nodes.get_mut(name).filter(|node| node.is_connected()) {
            node.link = AgentLink::Silent { since: now };
            self.nodes.fabrics_have_changed = true;
            self.outbox.warn("agent unreachable", Subject::node(name), "its engines keep their routes");
        }
    }

    /// Starts to track a replica that an agent reports, unless it is already known.
    fn adopt(&mut self, spec: &Arc<ReplicaSpec>, reporter: &str, now: Time) {
        if let Some(known) = self.replicas.get(&spec.id) {
            // Restore the shard's allocation, which is missing if the node was deleted and has since reconnected.
            if let Some((node, rank)) = self.nodes.get_mut(reporter).zip(known.spec.rank_of(reporter))
                && node.allocations.iter().all(|allocation| allocation.replica.id != spec.id)
            {
                node.add_allocation(&known.spec, rank);
            }
            return;
        }
        let unknown_nodes = spec.shards.iter().filter(|shard| self.nodes.get(&shard.node).is_none()).count();
        let is_valid = spec.shards.len() == spec.workload.nodes as usize && spec.rank_of(reporter).is_some();
        if !is_valid || self.nodes.by_name.len() + unknown_nodes > MAX_NODES {
            return;
        }
        // If another connected agent had its shard, it would have reported it, and the replica would already be known.
        let presence = |node: &str| if self.nodes.is_connected(node) { Presence::Absent } else { Presence::Unheard };
        let mut replica = Replica::new(spec.clone(), presence);
        // On Kubernetes, a Replica resource is always created before its pods, so an unknown replica has been given up
        // or deleted. It is drained, because it may still have requests.
        if self.nodes.cluster.is_some() {
            replica.phase = Phase::Draining { since: now, withdrawn: None };
        }
        self.nodes.host(&replica, now);
        self.replicas.insert(replica);
    }

    /// Queues the next command for each shard, unless it has been sent already.
    pub(super) fn issue_commands(&mut self) {
        for replica in self.replicas.iter_mut() {
            for rank in 0..replica.members.len() {
                let next = replica.next_command(rank, &self.nodes.by_name);
                let member = &mut replica.members[rank];
                let is_already_sent = member.sent.is_some_and(|(sent, _)| Some(sent) == next);
                if is_already_sent {
                    continue;
                }
                member.sent = None;
                let Some(shard_command) = next else { continue };
                let name = &replica.spec.shards[rank].node;
                let Some(AgentLink::Connected { commands_sent }) = self.nodes.get_mut(name).map(|node| &mut node.link)
                else {
                    continue;
                };
                *commands_sent += 1;
                self.outbox.commands.push((name.clone(), replica.command(shard_command)));
                replica.members[rank].sent = Some((shard_command, *commands_sent));
            }
        }
    }
}
