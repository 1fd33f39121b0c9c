//! What agents say. Their reports, and not the controller's memory, are the truth about what runs.

use std::{sync::Arc, time::Duration};

use llmgw_fleet::{NodeReport, ReplicaSpec, ShardStatus, Time};

use super::{
    Event, Fleet, Subject,
    replica::{Phase, Presence, Replica},
};
use crate::node::{Link, Node};

const MAX_NODES: usize = 10_000;
/// After this a lost node is forgotten, unless it is cordoned.
const KEEP_LOST: Duration = Duration::from_secs(24 * 3600);

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error("another agent is connected as `{0}`; give each its own agent.nodeName")]
    NameInUse(String),
    #[error("the fleet is at its limit of {MAX_NODES} nodes")]
    Full,
}

impl Fleet {
    /// A stream has opened with this report. It replaces any earlier one from the same agent.
    pub fn agent_connected(&mut self, report: NodeReport, now: Time) -> Result<(), Refusal> {
        let name = report.node.name.clone();
        if self.nodes.len() >= MAX_NODES && !self.nodes.contains_key(&name) {
            return Err(Refusal::Full);
        }
        let node = self.node_named(&name, now);
        if node.is_connected() && node.info.as_ref().is_some_and(|info| info.instance != report.node.instance) {
            return Err(Refusal::NameInUse(name));
        }
        (node.link, node.record.is_lost) = (Link::Connected { commands_sent: 0 }, false);
        (node.ping_targets, self.fabrics_have_changed) = (None, true);
        for tenant in self.nodes.get(&name).into_iter().flat_map(|node| &node.tenants) {
            self.replicas
                .get_mut(&tenant.replica.id)
                .into_iter()
                .for_each(|replica| replica.members[tenant.rank].sent = None);
        }
        self.commands.retain(|(to, _)| *to != name);
        self.events.push(Event::note(
            "agent connected",
            Subject::node(&name),
            format!("{} shards", report.shards.len()),
        ));
        self.agent_reported(report, now);
        Ok(())
    }

    /// Returns whether it changes more than cards' readings.
    pub fn agent_reported(&mut self, report: NodeReport, now: Time) -> bool {
        let NodeReport { node: info, hardware, probe_error, shards, cached_weights, pings, commands_handled } = report;
        let name = info.name.clone();
        shards.iter().for_each(|shard| self.adopt(&shard.replica, &name, now));
        let Some(node) = self.nodes.get_mut(&name) else { return false };
        let mut is_news = !node.hardware.is_like(&hardware) || node.probe_error != probe_error;
        self.fabrics_have_changed |= is_news || node.pings != pings || node.info.as_ref() != Some(&info);
        (node.pings, node.cached_weights) = (pings, cached_weights);
        if let Some(error) = probe_error.as_ref().filter(|_| node.probe_error.is_none()) {
            self.events.push(Event::warning("hardware probe failed", Subject::node(&name), error));
        }
        (node.info, node.probe_error) = (Some(info), probe_error);
        node.set_hardware(hardware);
        node.join_pools(&self.pools);

        for tenant in &node.tenants {
            let Some(replica) = self.replicas.get_mut(&tenant.replica.id) else { continue };
            let member = &mut replica.members[tenant.rank];
            let is_in_the_post = member.sent.is_none_or(|(_, number)| commands_handled < number);
            let status = shards.iter().find(|shard| shard.replica.id == tenant.replica.id);
            let presence = match status.cloned() {
                Some(ShardStatus { state, port, address, failure, revision, engine_version, .. }) => {
                    Presence::Reported { state, port, address, failure, revision, engine_version }
                }
                None if member.presence == Presence::Placed && is_in_the_post => continue,
                None => Presence::Absent,
            };
            let download = status.and_then(|status| status.download);
            is_news |= member.presence != presence || member.download != download;
            (member.presence, member.download) = (presence, download);
        }
        is_news
    }

    /// Its stream has ended, or it has missed its heartbeats.
    pub fn agent_disconnected(&mut self, name: &str, now: Time) {
        if let Some(node) = self.nodes.get_mut(name).filter(|node| node.is_connected()) {
            (node.link, self.fabrics_have_changed) = (Link::Silent { since: now }, true);
            self.events.push(Event::warning("agent unreachable", Subject::node(name), "its engines keep their routes"));
        }
    }

    fn adopt(&mut self, spec: &Arc<ReplicaSpec>, reporter: &str, now: Time) {
        let strangers = spec.shards.iter().filter(|shard| !self.nodes.contains_key(&shard.node)).count();
        let is_sound = spec.shards.len() == spec.workload.nodes as usize && self.nodes.len() + strangers <= MAX_NODES;
        match (self.replicas.get(&spec.id), self.nodes.get_mut(reporter)) {
            (None, _) if is_sound && spec.rank_of(reporter).is_some() => {
                // Another agent that is connected would have reported its shard, and the replica would be known.
                let is_connected = |name: &str| self.nodes.get(name).is_some_and(Node::is_connected);
                let presence = |node: &str| if is_connected(node) { Presence::Absent } else { Presence::Unheard };
                let mut replica = Replica::new(spec.clone(), presence);
                // No pod is made before its Replica, so this one was given up, and Kubernetes is deleting it.
                if self.cluster.is_some() {
                    replica.phase = Phase::Stopping;
                }
                self.add_replica(replica, now);
            }
            // The node was deleted, and has come back.
            (Some(known), Some(node)) if node.tenants.iter().all(|tenant| tenant.replica.id != spec.id) => {
                known.spec.rank_of(reporter).into_iter().for_each(|rank| node.add_tenant(&known.spec, rank));
            }
            _ => {}
        }
    }

    pub(super) fn add_replica(&mut self, replica: Replica, now: Time) {
        for (rank, shard) in replica.spec.shards.iter().enumerate() {
            self.node_named(&shard.node, now).add_tenant(&replica.spec, rank);
        }
        self.replicas.insert(replica);
    }

    pub(super) fn refresh_tenants(&mut self) {
        for node in self.nodes.values_mut() {
            node.tenants.retain_mut(|tenant| {
                let Some(replica) = self.replicas.get(&tenant.replica.id) else { return false };
                (tenant.holds, tenant.is_live) = (replica.members[tenant.rank].holds_gpus(), replica.is_live());
                true
            });
        }
    }

    /// When many agents go missing together, the likelier fault is the controller's own network.
    pub(super) fn is_in_outage(&self) -> bool {
        let expected = || self.nodes.values().filter(|node| node.is_expected());
        let missing = expected().filter(|node| !node.is_connected()).count();
        missing > 1 && missing as f64 > expected().count() as f64 * self.settings.max_missing_share
    }

    pub(super) fn age_nodes(&mut self, now: Time) {
        let is_in_outage = self.is_in_outage();
        self.nodes.retain(|name, node| {
            node.record.expire(now, &self.settings);
            let is_excused = is_in_outage && node.is_expected();
            let Link::Silent { since } = &mut node.link else { return true };
            // Agents come back one by one, and the last of them must not be taken for lost.
            if is_excused {
                *since = now;
            }
            let since = *since;
            let is_overdue = now >= since + self.settings.lost_after || (node.is_unready() && !is_excused);
            if !node.record.is_lost && is_overdue {
                (node.record.is_lost, self.fabrics_have_changed) = (true, true);
                self.events.push(Event::warning(
                    "node lost",
                    Subject::node(name),
                    "its replicas are given up once pickers cannot reach them",
                ));
            }
            let is_past = now >= since + KEEP_LOST && node.record.cordon.is_none();
            !(node.record.is_lost && node.tenants.is_empty() && (is_past || node.has_left_cluster()))
        });
    }
}
