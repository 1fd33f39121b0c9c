//! The commands and the environment with which each engine is started.

pub mod help;
mod llamacpp;
pub mod parsers;
mod sglang;
mod sim;
#[cfg(test)]
mod tests;
mod vllm;

use std::{
    collections::BTreeMap,
    fmt::Display,
    net::{IpAddr, SocketAddr},
    path::Path,
    sync::Arc,
};

use llmgw_config::{EngineKind, PriorityOrder, Settings};
use llmgw_fleet::{ReplicaSpec, Role, ShardSpec, Workload, args, pod::PodOptions};
use serde::{Deserialize, Serialize};

/// Stands for `$` in a pod's plan, to mark a variable. A user's arguments and variables cannot contain it.
pub(crate) const VARIABLE_MARK: char = '\0';
/// These variables hold values that are not yet known when a pod is created.
pub(crate) const OWN_ADDRESS: &str = "LLMGW_POD_IP";
pub(crate) const LEADER_ADDRESS: &str = "LLMGW_LEADER_IP";
pub(crate) const RENDEZVOUS_PORT: LeaderPort = LeaderPort { offset: 1, variable: "LLMGW_RENDEZVOUS_PORT" };
/// The port on which a prefill engine and a decode engine find each other.
pub(crate) const BOOTSTRAP_PORT: LeaderPort =
    LeaderPort { offset: Role::BOOTSTRAP_OFFSET, variable: "LLMGW_BOOTSTRAP_PORT" };

/// One of the ports of rank 0 that the other ranks must know.
#[derive(Clone, Copy)]
pub(crate) struct LeaderPort {
    offset: u16,
    pub(crate) variable: &'static str,
}

impl LeaderPort {
    pub(crate) fn after(self, http_port: u16) -> u16 {
        http_port.saturating_add(self.offset)
    }
}

/// Everything needed to launch a shard, including the ports and GPUs assigned on its node.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Launch {
    pub replica: Arc<ReplicaSpec>,
    pub rank: usize,
    /// The first port of this shard's block. `leader_port` is the same for rank 0.
    pub port: u16,
    pub leader_port: u16,
    /// The address at which the other ranks reach rank 0.
    pub leader_address: IpAddr,
    pub gpu_indices: Vec<u32>,
    /// Set on RoCE, if all of the shard's ports agree.
    pub gid_index: Option<u32>,
    /// The entry in the node's cache that holds the weights, if their source is remote.
    pub entry: Option<String>,
}

impl Launch {
    /// Where the engine finds its weights.
    pub fn weights(&self, settings: &Settings) -> String {
        let workload = &self.replica.workload;
        let Some((entry, remote)) = self.entry.as_ref().zip(workload.remote()) else { return workload.source.clone() };
        let mut path = settings.agent.weights.directory().join(entry);
        path.extend(remote.file());
        path.display().to_string()
    }
}

/// The node's configuration, which is the same for all of its shards.
#[derive(Debug, Clone)]
pub struct Host {
    pub settings: Arc<Settings>,
    pub interface: Option<String>,
    /// The `llmgw` executable, which is also the simulator.
    pub llmgw: String,
}

/// The steps start in order. As processes, they all run until the shard ends; in a pod, only the last does.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Plan {
    pub env: BTreeMap<String, String>,
    pub steps: Vec<Step>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Step {
    /// The step starts once this address accepts a connection.
    pub wait_for: Option<SocketAddr>,
    /// The program, with its subcommand.
    pub program: Vec<String>,
    pub args: Vec<String>,
}

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("agent.engines has no command for the install `{0}`")]
pub struct UnknownInstall(String);

/// Builds the commands and the environment for one shard.
pub fn plan(launch: &Launch, host: &Host) -> Result<Plan, UnknownInstall> {
    let workload = &launch.replica.workload;
    let install = host.settings.agent.engines.get(&workload.install).cloned().unwrap_or_default();
    let command = match workload.engine {
        _ if !install.command.is_empty() => install.command,
        engine if workload.install != engine.name() => return Err(UnknownInstall(workload.install.clone())),
        EngineKind::Vllm => vec!["vllm".into()],
        EngineKind::Sglang => vec!["sglang".into()],
        EngineKind::Llamacpp => vec!["llama-server".into()],
        EngineKind::Sim => vec![host.llmgw.clone(), "sim-engine".into()],
    };
    let beside = || vec![Path::new(&command[0]).with_file_name("ray").display().to_string()];
    let ray_command = if install.ray_command.is_empty() { beside() } else { install.ray_command };
    let shard = Shard { launch, workload, settings: &host.settings, command, ray_command };
    let mut plan = match workload.engine {
        EngineKind::Vllm => vllm::plan(&shard),
        EngineKind::Sglang => sglang::plan(&shard),
        EngineKind::Llamacpp => llamacpp::plan(&shard),
        EngineKind::Sim => sim::plan(&shard),
    };
    plan.env.extend(shard.network_env(host.interface.as_deref()));
    plan.env.extend(install.env.into_iter().chain(workload.env.clone()));
    plan.env.extend(shard.device_env());
    Ok(plan)
}

/// The input of each engine's `plan` function.
struct Shard<'a> {
    launch: &'a Launch,
    workload: &'a Workload,
    settings: &'a Settings,
    command: Vec<String>,
    ray_command: Vec<String>,
}

impl Shard<'_> {
    fn spec(&self) -> &ShardSpec {
        &self.launch.replica.shards[self.launch.rank]
    }

    fn weights(&self) -> String {
        self.launch.weights(self.settings)
    }

    fn is_leader(&self) -> bool {
        self.launch.rank == 0
    }

    fn is_pod(&self) -> bool {
        self.launch.replica.pod.is_some()
    }

    fn host(&self) -> String {
        if self.is_pod() { pod_variable(OWN_ADDRESS) } else { self.spec().address.to_string() }
    }

    fn leader_host(&self) -> String {
        if self.is_leader() {
            self.host()
        } else if self.is_pod() {
            pod_variable(LEADER_ADDRESS)
        } else {
            self.launch.leader_address.to_string()
        }
    }

    fn leader_port(&self, port: LeaderPort) -> String {
        if self.is_pod() && !self.is_leader() {
            pod_variable(port.variable)
        } else {
            port.after(self.launch.leader_port).to_string()
        }
    }

    fn socket(&self, host: &str, port: impl Display) -> String {
        if self.launch.leader_address.is_ipv6() { format!("[{host}]:{port}") } else { format!("{host}:{port}") }
    }

    fn rendezvous(&self) -> String {
        self.socket(&self.leader_host(), self.rendezvous_port())
    }

    fn rendezvous_port(&self) -> String {
        self.leader_port(RENDEZVOUS_PORT)
    }

    /// The rendezvous address that a step waits for.
    fn rendezvous_address(&self) -> SocketAddr {
        SocketAddr::new(self.launch.leader_address, RENDEZVOUS_PORT.after(self.launch.leader_port))
    }

    /// The ports for publishing and replaying KV events, if this shard publishes them. The chart's NetworkPolicy names them.
    fn kv_event_ports(&self) -> Option<[u16; 2]> {
        (self.workload.kv_events && self.is_leader()).then(|| [3, 4].map(|offset| self.launch.port + offset))
    }

    fn bootstrap_port(&self) -> String {
        self.leader_port(BOOTSTRAP_PORT)
    }

    /// Its fabric's ports, if the engine knows them by the node's names. A pod's virtual functions have names of their own.
    fn rdma_ports(&self) -> Option<&[String]> {
        let has_host_names = self.launch.replica.pod.as_ref().is_none_or(PodOptions::has_host_rdma_names);
        Some(self.spec().hcas.as_slice()).filter(|ports| has_host_names && !ports.is_empty())
    }

    /// Whether pickers put a request's band in its `priority`.
    fn gets_priorities(&self) -> bool {
        self.settings.priority_order_of(self.workload.engine) != PriorityOrder::Unsupported
    }

    /// Rounded up, so that the gateway still closes first.
    fn keep_alive_seconds(&self) -> u64 {
        self.settings.timeouts.engine_keep_alive.as_secs_f64().ceil() as u64
    }

    fn line(&self) -> CommandLine<'_> {
        CommandLine { args: Vec::new(), profile: self.workload.arguments() }
    }

    /// The engine's own step, with its batch size and the profile's arguments.
    fn serve(&self, subcommand: &[&str], mut line: CommandLine<'_>, wait_for: Option<SocketAddr>) -> Step {
        if let Some(slots) = self.workload.max_concurrency
            && let Some(flag) = self.workload.engine.traits().slot_flags.first()
        {
            line.set(flag, slots);
        }
        let program = self.command.iter().cloned().chain(subcommand.iter().map(|word| (*word).into())).collect();
        Step { wait_for, program, args: [line.args, self.workload.args.clone()].concat() }
    }

    /// NCCL's and Gloo's network settings. A profile or an install may override them.
    fn network_env(&self, interface: Option<&str>) -> BTreeMap<String, String> {
        let mut env =
            variables([("NCCL_IB_DISABLE", &u8::from(self.spec().hcas.is_empty())), ("PYTHONUNBUFFERED", &1)]);
        if self.workload.nodes > 1 {
            // Without a usable device, NCCL would otherwise go on over TCP, and say so only at its level INFO.
            env.insert("NCCL_NET".into(), "IB".into());
        }
        if let Some(interface) = interface {
            env.extend(variables([
                ("NCCL_SOCKET_IFNAME", &format!("={interface}")),
                ("GLOO_SOCKET_IFNAME", &interface),
            ]));
        }
        // A pod with a network of its own has other indices than its node, and NCCL finds them.
        let is_on_host_network = self.launch.replica.pod.as_ref().is_none_or(|pod_options| pod_options.host_network);
        let gid_index = self.launch.gid_index.filter(|_| is_on_host_network);
        if let Some(index) = gid_index {
            env.insert("NCCL_IB_GID_INDEX".into(), index.to_string());
        }
        env
    }

    fn device_env(&self) -> BTreeMap<String, String> {
        let indices: Vec<String> = self.launch.gpu_indices.iter().map(u32::to_string).collect();
        // By default CUDA puts the fastest card first. Some engines do not take UUIDs.
        let mut env = variables([("CUDA_DEVICE_ORDER", &"PCI_BUS_ID")]);
        if !self.is_pod() {
            env.insert("CUDA_VISIBLE_DEVICES".into(), indices.join(","));
        } else if self.spec().gpus.is_empty() {
            // Images for CUDA ask for every card.
            env.insert("NVIDIA_VISIBLE_DEVICES".into(), "void".into());
        } else if !self.launch.replica.counts_gpus() {
            let kind = self.launch.replica.pod.as_ref().and_then(|pod_options| pod_options.cdi_kind.as_ref());
            let device = |uuid: &String| kind.map_or(uuid.clone(), |kind| format!("{kind}={uuid}"));
            env.insert("NVIDIA_VISIBLE_DEVICES".into(), Vec::from_iter(self.spec().gpus.iter().map(device)).join(","));
        }
        if let Some(ports) = self.rdma_ports() {
            // Without the `=`, mlx5_1 would also match mlx5_10.
            env.insert("NCCL_IB_HCA".into(), format!("={}", ports.join(",")));
        }
        env
    }
}

fn pod_variable(variable: &str) -> String {
    format!("{VARIABLE_MARK}({variable})")
}

fn variables<const COUNT: usize>(pairs: [(&str, &dyn Display); COUNT]) -> BTreeMap<String, String> {
    pairs.into_iter().map(|(name, value)| (name.to_owned(), value.to_string())).collect()
}

/// Builds an engine's command line.
struct CommandLine<'a> {
    args: Vec<String>,
    profile: args::Args<'a>,
}

impl CommandLine<'_> {
    fn add(&mut self, arg: impl Display) -> &mut Self {
        self.args.push(arg.to_string());
        self
    }

    fn set(&mut self, flag: &str, value: impl Display) -> &mut Self {
        self.add(flag).add(value)
    }

    /// A publisher binds only if its host is `*`.
    fn publish_kv_events(&mut self, [live, replay]: [u16; 2], more: &str) {
        let config =
            format!(r#"{{{more}"publisher":"zmq","endpoint":"tcp://*:{live}","replay_endpoint":"tcp://*:{replay}"}}"#);
        self.add_default(&["--kv-events-config", &config], &[]);
    }

    /// Adds `args`, unless the profile has their flag or one of its `other_forms`.
    fn add_default(&mut self, args: &[&str], other_forms: &[&str]) -> &mut Self {
        if !self.profile.has_any(&[&args[..1], other_forms].concat()) {
            self.args.extend(args.iter().map(|arg| (*arg).into()));
        }
        self
    }
}
