//! The fleet as the admin API shows it. Times are in seconds since the Unix epoch.

mod capacity;
mod models;
mod nodes;
mod pools;
mod states;

use std::{
    collections::BTreeMap,
    net::{IpAddr, SocketAddr},
};

pub use capacity::{AppliedView, BenchmarkView, CapacityView, PlanLine, PlanView, SloView};
use llmgw_config::EngineKind;
use llmgw_fleet::{Cause, Gpu, Port, ShardState, remote::Progress};
pub(super) use models::describe_download;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
pub use states::{CordonState, NodeState, PoolVerdict, ReplicaState};

use crate::Health;

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct NodeView {
    pub name: String,
    pub state: NodeState,
    pub cordon: Option<CordonState>,
    pub address: Option<IpAddr>,
    pub version: Option<String>,
    pub labels: BTreeMap<String, String>,
    pub hardware_source: String,
    /// Whether the node's GPUs are known only through Kubernetes, so their health and topology are unknown.
    #[serde(default)]
    pub has_inferred_gpus: bool,
    pub driver_version: Option<String>,
    pub probe_error: Option<String>,
    pub fabrics: Vec<String>,
    /// Why the node does not seem to be on a fabric that it claims, by fabric.
    pub fabric_mismatches: BTreeMap<String, String>,
    /// Whether the node's agent runs `ibping`.
    pub answers_pings: bool,
    pub cached_weights: Vec<String>,
    pub pools: Vec<String>,
    pub replicas: Vec<String>,
    pub gpus: Vec<GpuView>,
    pub ports: Vec<Port>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct GpuView {
    #[serde(flatten)]
    pub gpu: Gpu,
    /// Whether a new replica could use this GPU now.
    pub free: bool,
    pub replica: Option<String>,
    pub quarantined_until: Option<u64>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct PoolView {
    pub name: String,
    pub gpu_class: Option<String>,
    pub fabric: Option<String>,
    pub implicit: bool,
    pub relative_cost: f64,
    pub nodes: Vec<String>,
    pub gpus: usize,
    pub free_gpus: usize,
    pub replicas: usize,
    /// Why none of the pool's hardware can be used, and what to set.
    pub problem: Option<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ModelView {
    pub name: String,
    pub served_name: String,
    pub generation: u64,
    /// The generation that the controller has acted on.
    pub observed_generation: u64,
    #[serde(default)]
    pub health: Health,
    pub status: ModelStatus,
    pub message: Option<String>,
    pub priority: u32,
    /// The number of replicas that the Model should have now.
    pub replicas: u32,
    /// The minimum and maximum number of replicas, if the Model autoscales.
    pub scaling: Option<ScalingView>,
    /// The number of sequences that are queued or in flight, over all pickers.
    pub load: f64,
    /// The revision of each remote source.
    pub revisions: BTreeMap<String, String>,
    pub downloads: Vec<DownloadView>,
    pub ready: u32,
    /// The number of ready replicas that match the Model's current spec.
    pub up_to_date: u32,
    /// The number of the Model's engines that llmgw does not run.
    pub endpoints: usize,
    /// The number of replicas that are starting or serving.
    #[serde(skip)]
    pub live: u32,
    /// Why each pool has no room for a missing replica.
    #[serde(skip)]
    pub rejections: Vec<String>,
    pub last_failure: Option<FailureView>,
    pub retry_at: Option<u64>,
    #[serde(skip)]
    pub schedule_failures: BTreeMap<&'static str, u64>,
    #[serde(skip)]
    pub replica_failures: u64,
    #[serde(skip)]
    pub preemptions: u64,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize, JsonSchema)]
pub struct ScalingView {
    pub min: u32,
    pub max: u32,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct DownloadView {
    pub node: String,
    #[serde(flatten)]
    pub progress: Progress,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum ModelStatus {
    /// The Model has all its replicas, and no others.
    Ready,
    /// The Model has scaled to zero, and the next request starts a replica.
    Idle,
    Downloading,
    Starting,
    RollingOut,
    /// The Model's new revision fails, and the old one keeps serving.
    Halted,
    /// The Model answers, but some of its replicas or its requests fail.
    Degraded,
    Failing,
    Unschedulable,
    /// The controller has not heard from the agents or the gateways that could tell.
    Unknown,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct FailureView {
    pub replica: String,
    pub node: String,
    pub rank: usize,
    pub revision: String,
    pub at: u64,
    pub cause: Cause,
    pub message: String,
    pub log_tail: Vec<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ReplicaView {
    pub name: String,
    pub model: String,
    pub profile: String,
    pub revision: String,
    pub up_to_date: bool,
    /// Whether the replica was started for a benchmark, and so gets no requests.
    pub for_bench: bool,
    pub engine_version: Option<String>,
    pub state: ReplicaState,
    pub engine: EngineKind,
    pub pool: String,
    pub fabric: Option<String>,
    pub endpoint: Option<SocketAddr>,
    pub created: u64,
    pub shards: Vec<ShardView>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ShardView {
    pub node: String,
    pub state: Option<ShardState>,
    pub gpu_count: usize,
    /// The shard's GPUs. Empty if the kubelet chooses them.
    pub gpus: Vec<String>,
    pub gpu_indices: Vec<u32>,
    pub hcas: Vec<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct PlacementView {
    pub model: ModelView,
    pub pools: Vec<VerdictView>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct VerdictView {
    pub profile: String,
    pub pool: Option<String>,
    pub verdict: PoolVerdict,
    pub reason: Option<String>,
    pub message: Option<String>,
    pub shards: Vec<ShardView>,
}
