//! Comparing the flags that llmgw builds with an engine's own help.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::Ipv4Addr,
    sync::Arc,
    time::Duration,
};

use llmgw_config::EngineKind;
use llmgw_fleet::{LaunchMode, ReplicaSpec, ShardSpec, Workload, args::flag_of};

use super::{Host, Launch, UnknownInstall, plan};

/// Descriptions, which may mention flags that are gone, are indented further.
const MAX_DEFINITION_INDENT: usize = 8;

/// One program, and the flags that llmgw would pass to it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ProgramFlags {
    pub program: Vec<String>,
    pub help_flag: &'static str,
    pub env: BTreeMap<String, String>,
    pub flags: BTreeSet<String>,
}

impl ProgramFlags {
    /// The flags that `help` does not define.
    pub fn flags_missing_from(&self, help: &str) -> Vec<&str> {
        let is_definition = |line: &&str| {
            line.trim_start().starts_with('-') && line.len() - line.trim_start().len() <= MAX_DEFINITION_INDENT
        };
        let words = help.lines().filter(is_definition).flat_map(|line| line.split([' ', ',', '/', '[', ']']));
        let defined: BTreeSet<String> = words.filter_map(flag_of).collect();
        self.flags.iter().filter(|flag| !defined.contains(*flag)).map(String::as_str).collect()
    }
}

/// A workload that makes an engine's adapter use every flag that it has, but for those of KV events, adapters and roles.
pub fn widest_workload(engine: EngineKind, install: &str, launch_mode: LaunchMode) -> Workload {
    let nodes = if engine.traits().runs_on_several_nodes { 2 } else { 1 };
    Workload {
        engine,
        install: install.into(),
        launch_mode,
        gpu_class: Some("any".into()),
        tp: nodes,
        pp: 1,
        nodes,
        gpus_per_node: 1,
        max_concurrency: Some(1),
        ..Workload::default()
    }
}

/// Collects the flags of each program over all ranks of the workloads.
pub fn program_flags(workloads: &[Workload], host: &Host) -> Result<Vec<ProgramFlags>, UnknownInstall> {
    let mut program_flags: BTreeMap<Vec<String>, ProgramFlags> = BTreeMap::new();
    for workload in workloads {
        let install_env = host.settings.agent.engines.get(&workload.install).map(|install| install.env.clone());
        for launch in launches(workload) {
            for step in plan(&launch, host)?.steps {
                let usage = program_flags.entry(step.program.clone()).or_insert_with(|| {
                    let is_serve = step.program.last().is_some_and(|word| word == "serve");
                    let help_flag = if is_serve { workload.engine.traits().serve_help_flag } else { "--help" };
                    ProgramFlags {
                        program: step.program,
                        help_flag,
                        env: install_env.clone().unwrap_or_default(),
                        flags: BTreeSet::new(),
                    }
                });
                usage.flags.extend(step.args.iter().filter_map(|arg| flag_of(arg)));
            }
        }
    }
    Ok(program_flags.into_values().collect())
}

fn launches(workload: &Workload) -> impl Iterator<Item = Launch> {
    let shard =
        ShardSpec { node: String::new(), address: Ipv4Addr::LOCALHOST.into(), gpus: Vec::new(), hcas: Vec::new() };
    let replica = Arc::new(ReplicaSpec {
        id: String::new(),
        model: String::new(),
        workload: workload.clone(),
        pool: String::new(),
        fabric: None,
        startup_timeout: Duration::ZERO,
        created: Duration::ZERO,
        secret: String::new(),
        pod: None,
        download: None,
        is_for_bench: false,
        shards: vec![shard; workload.nodes as usize],
    });
    (0..workload.nodes as usize).map(move |rank| Launch {
        replica: replica.clone(),
        rank,
        port: 0,
        leader_port: 0,
        leader_address: Ipv4Addr::LOCALHOST.into(),
        gpu_indices: Vec::new(),
        gid_index: None,
        entry: None,
    })
}
