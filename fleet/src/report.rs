//! What the controller and an agent tell each other.

use std::{collections::BTreeMap, net::IpAddr, sync::Arc};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Hardware, ReplicaSpec, remote::Progress};

/// A command from the controller to an agent. All but `Ping` name a replica, of which a node has at most one shard.
/// Commands are idempotent.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Command {
    /// Check that the shard can run, and reserve its GPUs and ports.
    Prepare(Arc<ReplicaSpec>),
    /// The revision of the weights that every shard of the model downloads.
    Pin {
        replica: String,
        revision: String,
    },
    /// Start the engine. Every shard is prepared, and the first shard listens on the given port.
    Start {
        replica: String,
        leader_port: u16,
        /// The address of the first shard's pod, which the other shards connect to.
        leader_address: Option<IpAddr>,
    },
    /// Another shard's agent has fallen silent, so watch this engine more closely for a while.
    Suspect(String),
    /// The replica's route has been withdrawn. The engine keeps running.
    Drain(String),
    Stop(String),
    /// The controller has seen how the shard ended, so the agent can delete its record.
    Forget(String),
    /// Keep pinging these targets, which replace the earlier ones.
    Ping(Vec<PingTarget>),
}

/// A node to ping, which is configured to be on the same fabric as this one.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct PingTarget {
    pub fabric: String,
    pub node: String,
    /// Each rail is a pair of this node's port, such as `mlx5_0:1`, and the GUID of the other node's port.
    pub rails: Vec<(String, String)>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Ping {
    pub fabric: String,
    pub node: String,
    /// Whether the node answered on every rail.
    pub is_reached: bool,
}

/// A node's whole state.
#[derive(Debug, Clone, PartialEq)]
pub struct NodeReport {
    pub node: NodeInfo,
    /// The result of the last successful hardware probe.
    pub hardware: Hardware,
    /// Why the latest probe failed.
    pub probe_error: Option<String>,
    pub shards: Vec<ShardStatus>,
    /// The entries in the node's weights cache, including those being downloaded.
    pub cached_weights: Vec<String>,
    /// The ping results, which are `None` unless the agent runs `ibping` on its active ports.
    pub pings: Option<Vec<Ping>>,
    /// How many of this stream's commands the report reflects.
    pub commands_handled: u64,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct NodeInfo {
    pub name: String,
    /// Identifies the agent's state directory, which distinguishes a restart from a second agent with the same name.
    pub instance: String,
    pub address: IpAddr,
    pub version: String,
    pub labels: BTreeMap<String, String>,
    pub cpu_replicas: u32,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ShardStatus {
    pub replica: Arc<ReplicaSpec>,
    pub state: ShardState,
    /// The first of the shard's ports, once it is prepared.
    pub port: Option<u16>,
    /// The address of the shard's pod, once it has one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub address: Option<IpAddr>,
    /// The failure is set as soon as the shard fails, while its processes may still be stopping.
    pub failure: Option<Failure>,
    /// The revision of remote weights: the one that the shard resolved, until the controller pins one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub revision: Option<String>,
    /// The download's progress, which is set while the shard waits for its weights.
    #[serde(skip)]
    pub download: Option<Progress>,
    /// The version that the engine reports, once it is ready.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub engine_version: Option<String>,
    /// Whether the model can chat, and no parser is known for its tool calls.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub lacks_tool_parser: bool,
}

impl ShardStatus {
    pub fn new(replica: Arc<ReplicaSpec>, state: ShardState, port: Option<u16>) -> Self {
        Self {
            replica,
            state,
            port,
            address: None,
            failure: None,
            revision: None,
            download: None,
            engine_version: None,
            lacks_tool_parser: false,
        }
    }
}

/// The states of a shard, in the order in which it passes through them.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
pub enum ShardState {
    Pending,
    Prepared,
    Starting,
    Loading,
    Ready,
    Draining,
    Stopping,
    Stopped,
    Failed,
}

impl ShardState {
    pub const ALL: [Self; 9] = [
        Self::Pending,
        Self::Prepared,
        Self::Starting,
        Self::Loading,
        Self::Ready,
        Self::Draining,
        Self::Stopping,
        Self::Stopped,
        Self::Failed,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Pending => "Pending",
            Self::Prepared => "Prepared",
            Self::Starting => "Starting",
            Self::Loading => "Loading",
            Self::Ready => "Ready",
            Self::Draining => "Draining",
            Self::Stopping => "Stopping",
            Self::Stopped => "Stopped",
            Self::Failed => "Failed",
        }
    }

    /// Whether the shard has ended, and holds no processes, GPUs or ports.
    pub fn is_over(self) -> bool {
        matches!(self, Self::Stopped | Self::Failed)
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Failure {
    pub cause: Cause,
    pub message: String,
    pub log_tail: Vec<String>,
}

impl Failure {
    pub fn new(cause: Cause, message: impl Into<String>) -> Self {
        Self { cause, message: message.into(), log_tail: Vec::new() }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub enum Cause {
    /// The engine exited, stalled or never became ready.
    Engine,
    /// The node lacks the weights, the engine or free ports.
    Prerequisite,
    /// The node, the shard or its GPUs went away, which says nothing about the model.
    Disruption,
}
