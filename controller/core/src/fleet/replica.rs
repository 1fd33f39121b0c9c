//! One replica: the state that its shards last reported, and the next command for each.

use std::{
    net::{IpAddr, SocketAddr},
    sync::Arc,
};

use llmgw_fleet::{Command, Failure, ReplicaSpec, ShardState, Time, remote::Progress};
use serde::{Deserialize, Serialize};

use crate::{ByName, node::Node};

/// A replica's spec, its phase, and the state of its shards.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Replica {
    pub(super) spec: Arc<ReplicaSpec>,
    pub(super) phase: Phase,
    /// The state of each shard, indexed by rank.
    pub(super) members: Vec<TrackedShard>,
    pub(super) ready_since: Option<Time>,
    /// The revision that the replica's remote weights are pinned to, once it is known.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) pin: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) enum Phase {
    Live,
    Draining {
        since: Time,
        /// The first generation of this controller's routes that no longer includes the replica.
        #[serde(skip)]
        withdrawn: Option<u64>,
    },
    Stopping,
}

/// The state of one shard of a replica.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct TrackedShard {
    pub(super) presence: Presence,
    /// The last command sent on the node's current stream, with its sequence number.
    #[serde(skip)]
    pub(super) sent: Option<(ShardCommand, u64)>,
    #[serde(skip)]
    pub(super) download: Option<Progress>,
}

/// What the controller knows about a shard from its agent.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) enum Presence {
    /// This controller has placed the shard, and its agent has not reported it yet.
    Placed,
    /// The shard is known only from another shard's report or from the checkpoint. Its own agent has not reported.
    Unheard,
    Reported {
        state: ShardState,
        port: Option<u16>,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        address: Option<IpAddr>,
        failure: Option<Failure>,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        revision: Option<String>,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        engine_version: Option<String>,
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        lacks_tool_parser: bool,
    },
    /// The agent on the shard's node does not have the shard.
    Absent,
}

/// The next command for a shard, in a form that is cheap to compare with the last one sent.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum ShardCommand {
    Prepare,
    Pin,
    Start {
        leader_port: u16,
        leader_address: Option<IpAddr>,
    },
    /// Tells the leader's agent that a worker's agent is disconnected, so that the worker may have died.
    Suspect,
    Drain,
    Stop,
    Forget,
}

impl TrackedShard {
    pub(super) fn new(presence: Presence) -> Self {
        Self { presence, sent: None, download: None }
    }

    pub(super) fn state(&self) -> Option<ShardState> {
        if let Presence::Reported { state, .. } = self.presence { Some(state) } else { None }
    }

    pub(super) fn failure(&self) -> Option<&Failure> {
        if let Presence::Reported { failure, .. } = &self.presence { failure.as_ref() } else { None }
    }

    /// Whether the shard's pod may still be unscheduled. A download or a state beyond `Pending` shows that it is bound.
    pub(super) fn may_lack_pod(&self) -> bool {
        self.state() <= Some(ShardState::Pending) && self.download.is_none()
    }

    pub(super) fn holds_gpus(&self) -> bool {
        self.presence != Presence::Absent && !self.state().is_some_and(ShardState::is_over)
    }
}

impl Replica {
    pub(super) fn new(spec: Arc<ReplicaSpec>, presence_of: impl Fn(&str) -> Presence) -> Self {
        let members = spec.shards.iter().map(|shard| TrackedShard::new(presence_of(&shard.node))).collect();
        let pin = spec.download.as_ref().and_then(|download| download.revision.clone());
        Self { spec, phase: Phase::Live, members, ready_since: None, pin }
    }

    pub(super) fn lacks_tool_parser(&self) -> bool {
        self.members.iter().any(|member| matches!(member.presence, Presence::Reported { lacks_tool_parser: true, .. }))
    }

    pub(super) fn engine_version(&self) -> Option<&str> {
        let Presence::Reported { engine_version, .. } = &self.members.first()?.presence else { return None };
        engine_version.as_deref()
    }

    pub(super) fn is_live(&self) -> bool {
        self.phase == Phase::Live
    }

    /// Whether the replica is live and its shards are ready. A worker whose agent has not reported counts as ready,
    /// because the leader becomes ready only after all its workers have joined.
    pub(super) fn is_ready(&self) -> bool {
        let is_ready = |member: &TrackedShard| member.state() == Some(ShardState::Ready);
        self.is_live()
            && self.members.first().is_some_and(is_ready)
            && self.members.iter().all(|member| is_ready(member) || member.presence == Presence::Unheard)
    }

    pub(super) fn address(&self) -> Option<SocketAddr> {
        match self.members.first()?.presence {
            Presence::Reported { port, address, .. } => Some(SocketAddr::new(self.spec.address_of(0, address)?, port?)),
            _ => None,
        }
    }

    /// Starts to drain the replica. A replica that never received requests stops at once.
    pub(super) fn retire(&mut self, now: Time) {
        self.phase = if self.ready_since.is_some() && !self.spec.is_for_bench {
            Phase::Draining { since: now, withdrawn: None }
        } else {
            Phase::Stopping
        };
    }

    /// Whether the agent of any worker shard is disconnected. If that worker has died, the leader still accepts
    /// requests and passes its health check, but never responds.
    pub(super) fn has_silent_worker(&self, nodes: &ByName<Node>) -> bool {
        self.spec.shards.iter().skip(1).any(|shard| !nodes.get(&shard.node).is_some_and(Node::is_connected))
    }

    pub(super) fn next_command(&self, rank: usize, nodes: &ByName<Node>) -> Option<ShardCommand> {
        let member = &self.members[rank];
        let is_prepared = |member: &TrackedShard| member.state() >= Some(ShardState::Prepared);
        match (self.phase, member.state()) {
            (Phase::Live, None) => (member.presence == Presence::Placed).then_some(ShardCommand::Prepare),
            (Phase::Live, Some(ShardState::Pending)) => {
                let was_unpinned = self.spec.download.as_ref().is_some_and(|download| download.revision.is_none());
                (was_unpinned && self.pin.is_some()).then_some(ShardCommand::Pin)
            }
            // No engine starts until every node has what it needs.
            (Phase::Live, Some(ShardState::Prepared)) if self.members.iter().all(is_prepared) => {
                let Presence::Reported { port, address, .. } = self.members[0].presence else { return None };
                // The leader's pod has no address until it has started, so the workers start after the leader.
                let can_start = rank == 0 || self.address().is_some();
                can_start.then_some(ShardCommand::Start { leader_port: port?, leader_address: address })
            }
            (Phase::Live, Some(ShardState::Ready)) if rank == 0 && self.has_silent_worker(nodes) => {
                Some(ShardCommand::Suspect)
            }
            (Phase::Draining { .. }, Some(ShardState::Ready)) => Some(ShardCommand::Drain),
            (Phase::Stopping, Some(state)) if state.is_over() => Some(ShardCommand::Forget),
            (Phase::Stopping, _) if member.holds_gpus() => Some(ShardCommand::Stop),
            _ => None,
        }
    }

    pub(super) fn command(&self, shard_command: ShardCommand) -> Command {
        let replica = self.spec.id.clone();
        match shard_command {
            ShardCommand::Prepare => Command::Prepare(self.spec.clone()),
            ShardCommand::Pin => Command::Pin { replica, revision: self.pin.clone().unwrap_or_default() },
            ShardCommand::Start { leader_port, leader_address } => {
                Command::Start { replica, leader_port, leader_address }
            }
            ShardCommand::Suspect => Command::Suspect(replica),
            ShardCommand::Drain => Command::Drain(replica),
            ShardCommand::Stop => Command::Stop(replica),
            ShardCommand::Forget => Command::Forget(replica),
        }
    }
}
