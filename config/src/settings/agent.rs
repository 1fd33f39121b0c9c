//! The `agent` settings: a node's identity, GPUs and engine installs.

use std::{collections::BTreeMap, net::IpAddr, path::PathBuf, time::Duration};

use schemars::JsonSchema;
use serde::Deserialize;

use super::{Check, WeightCache, section};
use crate::{ByteSize, FabricLabel, OBJECT_NAME_RULE, is_object_name, is_variable_name, units::duration};

/// Each shard gets this many ports in a row: HTTP, the rendezvous, and those that engines count on from there.
pub const PORTS_PER_SHARD: u16 = 10;

#[derive(Debug, Clone, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Agent {
    /// The node's name. Defaults to the name in the agent's certificate, or else the host name.
    pub node_name: Option<String>,
    /// Where engines listen. By default the address from which the controller is reached.
    pub address: Option<IpAddr>,
    /// The network interface over which shards find each other. By default the one that has `address`.
    pub interface: Option<String>,
    #[serde(deserialize_with = "section")]
    pub labels: BTreeMap<String, String>,
    #[serde(deserialize_with = "section")]
    pub fabrics: Vec<FabricLabel>,
    pub port_range: (u16, u16),
    /// How many replicas without GPUs this node may run.
    pub cpu_replicas: u32,
    /// The engines installed on this node, by the name in a profile's `install`, which defaults to the engine's name.
    #[serde(deserialize_with = "section")]
    pub engines: BTreeMap<String, Install>,
    #[serde(deserialize_with = "section")]
    pub gpus: Gpus,
    #[serde(deserialize_with = "section")]
    pub weights: WeightCache,
    /// The `ibping` command that checks fabrics, if the node has it. An empty list turns the check off.
    pub ibping: Vec<String>,
    pub sysfs_root: PathBuf,
    /// How long an engine has to exit after SIGTERM before it gets SIGKILL.
    #[serde(deserialize_with = "duration")]
    pub stop_timeout: Duration,
    /// For how long an engine may fail to produce a token when asked.
    #[serde(deserialize_with = "duration")]
    pub stall_timeout: Duration,
    /// How much log output is kept for each shard.
    pub log_size: ByteSize,
    pub simulate: Option<SimulatedNode>,
}

impl Default for Agent {
    fn default() -> Self {
        Self {
            node_name: None,
            address: None,
            interface: None,
            labels: BTreeMap::new(),
            fabrics: Vec::new(),
            port_range: (20_000, 20_999),
            cpu_replicas: 8,
            engines: BTreeMap::new(),
            gpus: Gpus::default(),
            weights: WeightCache::default(),
            ibping: vec!["ibping".into()],
            sysfs_root: "/sys".into(),
            stop_timeout: Duration::from_secs(10),
            stall_timeout: Duration::from_secs(180),
            log_size: ByteSize::mib(4),
            simulate: None,
        }
    }
}

/// One installation of an engine on this node.
#[derive(Debug, Clone, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Install {
    /// The command to run in place of `vllm`, `sglang` or `llama-server`.
    pub command: Vec<String>,
    /// The command to run in place of `ray`. Defaults to the `ray` in the same directory as `command`.
    pub ray_command: Vec<String>,
    #[serde(deserialize_with = "section")]
    pub env: BTreeMap<String, String>,
}

#[derive(Debug, Clone, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Gpus {
    pub probe: GpuProbe,
    #[serde(deserialize_with = "duration")]
    pub probe_interval: Duration,
    /// Classes to use instead of the derived ones, by the card's reported name or its derived class.
    #[serde(deserialize_with = "section")]
    pub classes: BTreeMap<String, String>,
    /// A GPU with more memory in use than this is busy.
    pub idle_memory: ByteSize,
    /// Directories in which NVIDIA's driver may be installed, if the system's loader does not find it.
    #[serde(deserialize_with = "section")]
    pub driver_roots: Vec<PathBuf>,
}

impl Gpus {
    /// Returns a card's configured class, or else `derived`. Spaces and dashes in its name count as equal, since node
    /// labels have dashes where the driver has spaces.
    pub fn class_of(&self, card: &str, derived: String) -> String {
        let named = self.classes.iter().find(|(name, _)| name.replace(' ', "-") == card.replace(' ', "-"));
        named.map(|(_, class)| class).or(self.classes.get(&derived)).cloned().unwrap_or(derived)
    }
}

impl Default for Gpus {
    fn default() -> Self {
        Self {
            probe: GpuProbe::Auto,
            probe_interval: Duration::from_secs(15),
            classes: BTreeMap::new(),
            idle_memory: ByteSize::mib(1024),
            driver_roots: Vec::new(),
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum GpuProbe {
    Auto,
    Nvml,
    NvidiaSmi,
    None,
}

/// Hardware to report instead of the machine's own.
#[derive(Debug, Clone, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct SimulatedNode {
    pub gpus: u32,
    pub gpu_name: String,
    pub gpu_memory: ByteSize,
    /// GPUs in each NVLink domain. 0 for none.
    pub nvlink: u32,
    /// InfiniBand devices, named from `mlx5_0` on.
    pub hcas: u32,
}

impl Default for SimulatedNode {
    fn default() -> Self {
        Self {
            gpus: 8,
            gpu_name: "NVIDIA H100 80GB HBM3".into(),
            gpu_memory: ByteSize::mib(81_559),
            nvlink: 8,
            hcas: 0,
        }
    }
}

impl Agent {
    pub(super) fn check(&self, check: &mut Check<'_>) {
        if !self.node_name.as_deref().is_none_or(is_object_name) {
            check.fail("agent.nodeName", OBJECT_NAME_RULE);
        }
        if self.address.is_some_and(|address| address.is_unspecified()) {
            check.fail("agent.address", "must be an address at which pickers can reach this node");
        }
        for (index, fabric) in self.fabrics.iter().enumerate() {
            for (field, message) in fabric.field_errors() {
                check.fail(&format!("agent.fabrics[{index}].{field}"), message);
            }
            if fabric.hcas.is_empty() && fabric.gid_prefix.is_none() {
                check.fail(&format!("agent.fabrics[{index}]"), "needs `hcas` or `gidPrefix`");
            }
            for other in self.fabrics[..index].iter().filter(|other| other.name != fabric.name) {
                if let Some(hca) = fabric.hcas.iter().find(|hca| other.hcas.contains(hca)) {
                    check.fail(
                        &format!("agent.fabrics[{index}].hcas"),
                        format!("`{hca}` is already in `{}`", other.name),
                    );
                }
            }
        }
        let (first, last) = self.port_range;
        if first < 1024 || last.saturating_sub(first) < PORTS_PER_SHARD - 1 {
            check.fail(
                "agent.portRange",
                format!("must be [FIRST, LAST]: {PORTS_PER_SHARD} ports or more, from 1024 up"),
            );
        }
        for (name, install) in &self.engines {
            if install.command.first().is_some_and(|program| !program.contains('/') && program.contains(' ')) {
                check.fail(
                    &format!("agent.engines.{name}.command"),
                    "must have the program and each argument as an item",
                );
            }
            for variable in install.env.keys().filter(|variable| !is_variable_name(variable)) {
                check.fail(&format!("agent.engines.{name}.env.{variable}"), "is not a name that a variable can have");
            }
        }
        for (name, _) in self.gpus.classes.iter().filter(|(_, class)| !is_object_name(class)) {
            check.fail(&format!("agent.gpus.classes.{name}"), OBJECT_NAME_RULE);
        }
        self.weights.check(check);
        check.within("agent.cpuReplicas", self.cpu_replicas, 0..=256);
        check.within("agent.logSize", self.log_size, ByteSize::kib(64)..=ByteSize::mib(1024));
        check.duration("agent.gpus.probeInterval", self.gpus.probe_interval);
        check.duration("agent.stopTimeout", self.stop_timeout);
        check.duration("agent.stallTimeout", self.stall_timeout);
        if let Some(node) = &self.simulate {
            check.within("agent.simulate.gpus", node.gpus, 0..=64);
            check.within("agent.simulate.hcas", node.hcas, 0..=64);
        }
    }
}
