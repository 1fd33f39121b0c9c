//! The specification of a replica. It is fixed at placement, and every shard carries a full copy.

use std::{collections::BTreeMap, net::IpAddr, time::Duration};

use llmgw_config::EngineKind;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{
    Time, args,
    pod::{Container, GpuAllocation, PodOptions},
    remote::{Download, Remote},
};

/// The parts of a profile that determine how its engines run. A replica is out of date when its model has no equal
/// workload.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Workload {
    pub profile: String,
    pub served_name: String,
    /// The weights' path on the node, or a [`Remote`]. It is empty for the simulator.
    pub source: String,
    pub engine: EngineKind,
    /// The name of an entry in the agent's `engines` setting.
    pub install: String,
    pub image: Option<String>,
    pub launch_mode: LaunchMode,
    /// The class of GPU to run on, or `None` to run on CPUs.
    pub gpu_class: Option<String>,
    pub tp: u32,
    pub pp: u32,
    pub nodes: u32,
    pub gpus_per_node: u32,
    pub max_concurrency: Option<u32>,
    pub args: Vec<String>,
    pub env: BTreeMap<String, String>,
    #[serde(default, skip_serializing_if = "Container::is_default")]
    pub container: Container,
    /// Whether the engine publishes KV cache events.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub kv_events: bool,
    /// The LoRA adapters to load at startup, or `None` if the engine serves no adapters. Pickers load the others.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub adapters: Option<Vec<Adapter>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub role: Option<Role>,
}

/// The phase that an engine runs when prefill and decode are disaggregated.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Role {
    Prefill,
    Decode,
}

impl Role {
    /// The offset from a shard's HTTP port to SGLang's bootstrap port, where a prefill engine waits for its decode
    /// engine.
    pub const BOOTSTRAP_OFFSET: u16 = 8;

    pub fn name(self) -> &'static str {
        if self == Self::Prefill { "prefill" } else { "decode" }
    }

    pub fn named(name: &str) -> Option<Self> {
        [Self::Prefill, Self::Decode].into_iter().find(|role| role.name() == name)
    }
}

/// A LoRA adapter.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a mapping such as {name: support, source: /models/support-lora}")]
pub struct Adapter {
    /// The adapter's name, which clients send as `model`.
    #[schemars(length(max = 253))]
    pub name: String,
    /// The adapter's directory, as the engines see it.
    #[schemars(length(max = 4096), pattern("^/"))]
    pub source: String,
}

/// How vLLM starts its workers.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum LaunchMode {
    #[default]
    Mp,
    Ray,
}

impl Workload {
    /// A short identifier by which people can tell workloads apart.
    pub fn revision(&self) -> String {
        format!("{:08x}", xxhash_rust::xxh3::xxh3_64(&serde_json::to_vec(self).unwrap_or_default()) as u32)
    }

    pub fn needs_fabric(&self) -> bool {
        self.nodes > 1 || self.role.is_some()
    }

    /// Whether the GPUs come from a DRA claim instead of the device plugin.
    pub fn uses_dra(&self) -> bool {
        self.container.resource_claim_template_name.is_some()
    }

    pub fn remote(&self) -> Option<Remote> {
        self.source.parse().ok()
    }

    pub fn arguments(&self) -> args::Args<'_> {
        args::Args { engine: self.engine, list: &self.args }
    }

    /// The number of sequences that one replica runs at once, if the profile states it.
    pub fn slots(&self) -> Option<u32> {
        let in_args = || self.arguments().number_of(self.engine.traits().slot_flags);
        let slots = self.max_concurrency.or_else(in_args).filter(|slots| *slots > 0)?;
        Some(if self.engine.traits().has_slots_per_rank { slots.saturating_mul(self.data_parallel()) } else { slots })
    }

    /// The number of copies of the model that the engine itself runs, each on [`Self::workers`] GPUs.
    pub fn data_parallel(&self) -> u32 {
        self.size_in(&["--data-parallel-size", "-dp", "--dp-size"])
    }

    /// The GPUs that a replica needs. SGLang's data-parallel attention shares those of one copy.
    pub fn gpus_needed(&self) -> u32 {
        let shares_gpus = self.arguments().has_any(self.engine.traits().dp_attention_flags);
        self.workers().saturating_mul(if shares_gpus { 1 } else { self.data_parallel() })
    }

    /// The workers of one copy of the model, each of which takes a GPU.
    pub fn workers(&self) -> u32 {
        let context_parallel = self.size_in(self.engine.traits().context_parallel_flags);
        (self.tp * self.pp).saturating_mul(context_parallel)
    }

    /// Whether a replica has several KV caches. SGLang's attention ranks share GPUs, but each has its own cache and
    /// ports.
    pub fn has_several_caches(&self) -> bool {
        self.data_parallel() > 1 || self.size_in(&["--attn-dp-size", "--attention-data-parallel-size"]) > 1
    }

    fn size_in(&self, flags: &[&str]) -> u32 {
        self.arguments().number_of(flags).unwrap_or(1)
    }
}

/// A replica as the controller placed it: its workload, and the node and GPUs of each shard.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ReplicaSpec {
    pub id: String,
    /// The Model's `metadata.name`.
    pub model: String,
    pub workload: Workload,
    pub pool: String,
    /// The fabric is set when the replica has several shards, or a prefill or decode role.
    pub fabric: Option<String>,
    pub startup_timeout: Duration,
    pub created: Time,
    /// A secret that only the replica's shards know, for engines that use one to authenticate each other.
    pub secret: String,
    /// The Pool's pod options. They are set on Kubernetes, where each shard is a pod.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pod: Option<PodOptions>,
    /// How to download the weights. This is set only if their source is remote.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub download: Option<Download>,
    /// Whether the replica exists only for a benchmark, and so gets no route.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_for_bench: bool,
    /// The shards in order of rank, each on a different node. The first serves HTTP.
    pub shards: Vec<ShardSpec>,
}

/// Where one shard runs.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ShardSpec {
    pub node: String,
    /// The node's address. A pod gets its own address when it starts.
    pub address: IpAddr,
    /// The GPUs' UUIDs. Indices are not used, because they change when a card is added or lost.
    pub gpus: Vec<String>,
    /// The RDMA ports on the replica's fabric, such as `mlx5_0:1`.
    pub hcas: Vec<String>,
}

impl ReplicaSpec {
    /// Whether the kubelet chooses the GPUs. If so, only the number of GPUs in `shards` matters.
    pub fn counts_gpus(&self) -> bool {
        self.pod.as_ref().is_some_and(|options| options.gpu_allocation == GpuAllocation::DevicePlugin)
    }

    /// Returns a shard's address: the one that its agent has reported for a pod, and otherwise its node's.
    pub fn address_of(&self, rank: usize, reported: Option<IpAddr>) -> Option<IpAddr> {
        if self.pod.is_some() { reported } else { Some(self.shards.get(rank)?.address) }
    }

    pub fn rank_of(&self, node: &str) -> Option<usize> {
        self.shards.iter().position(|shard| shard.node == node)
    }
}
