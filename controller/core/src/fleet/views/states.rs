//! The states that the views show.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use strum::{IntoStaticStr, VariantArray};

/// Whether a node's agent is connected.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema, IntoStaticStr)]
pub enum NodeState {
    Ready,
    Unreachable,
    /// The node has been unreachable for so long that its replicas were given up.
    Lost,
    /// A new controller is waiting for the node's agent to connect.
    Unknown,
}

impl NodeState {
    pub fn name(self) -> &'static str {
        self.into()
    }
}

/// How far a node has been taken out of use.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema, IntoStaticStr)]
pub enum CordonState {
    /// The node gets no new replicas.
    Cordoned,
    /// The node's replicas are being moved or stopped.
    Draining,
    Drained,
}

impl CordonState {
    pub fn name(self) -> &'static str {
        self.into()
    }
}

/// A replica's lifecycle state.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema, IntoStaticStr, VariantArray)]
pub enum ReplicaState {
    Pending,
    Starting,
    Ready,
    /// The replica's agents last reported it ready, but every picker has ejected it.
    Unreachable,
    Draining,
    Stopping,
    Failed,
    /// Neither an agent nor a picker can report the replica's state.
    Unknown,
}

impl ReplicaState {
    pub const ALL: &[Self] = Self::VARIANTS;

    pub fn name(self) -> &'static str {
        self.into()
    }
}

/// Whether a Model's next replica would go to a pool.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema, IntoStaticStr)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum PoolVerdict {
    Chosen,
    /// The replica fits, but another pool is preferred.
    Fits,
    Rejected,
}

impl PoolVerdict {
    pub fn name(self) -> &'static str {
        self.into()
    }
}
