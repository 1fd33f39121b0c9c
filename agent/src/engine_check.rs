//! `ctl engine-check`: whether an installed engine knows the flags that it would be given.

use std::{process::Stdio, sync::Arc, time::Duration};

use llmgw_agent_core::engines::{
    Host,
    help::{self, ProgramFlags},
};
use llmgw_config::{EngineKind, Settings};
use llmgw_fleet::{LaunchMode, Workload};
use serde::Serialize;
use tokio::process::Command;

use crate::{AgentError, process::own_executable};

/// vLLM imports PyTorch in order to print its help.
const HELP_TIMEOUT: Duration = Duration::from_secs(300);

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Finding {
    pub program: String,
    pub flags: Vec<String>,
    pub unknown: Vec<String>,
    /// Why there was no help to check against.
    pub error: Option<String>,
}

/// Checks every flag that llmgw can pass to `engines`, and the flags that it would pass for `workloads`. If `recorded` is
/// given, it is used as each program's help text.
pub async fn check_engines(
    engines: &[(EngineKind, LaunchMode)],
    mut workloads: Vec<Workload>,
    recorded: Option<&str>,
    settings: Arc<Settings>,
) -> Result<Vec<Finding>, AgentError> {
    workloads.extend(engines.iter().map(|(engine, mode)| help::widest_workload(*engine, engine.name(), *mode)));
    let host = Host { settings, interface: None, llmgw: own_executable()?.display().to_string() };
    let mut findings = Vec::new();
    for usage in help::program_flags(&workloads, &host)? {
        let help = match recorded {
            Some(text) => Ok(text.to_owned()),
            None => print_help(&usage).await,
        };
        findings.push(Finding {
            program: usage.program.join(" "),
            flags: usage.flags.iter().cloned().collect(),
            unknown: help.iter().flat_map(|text| usage.flags_missing_from(text)).map(Into::into).collect(),
            error: help.err(),
        });
    }
    Ok(findings)
}

async fn print_help(usage: &ProgramFlags) -> Result<String, String> {
    let (program, subcommand) = usage.program.split_first().ok_or("its command is empty")?;
    let mut command = Command::new(program);
    command.args(subcommand).arg(usage.help_flag).stdin(Stdio::null()).kill_on_drop(true);
    // Without a device to assume, vLLM prints no help on a machine that has no GPU.
    command.env("VLLM_TARGET_DEVICE", "cpu").envs(&usage.env);
    let output =
        tokio::time::timeout(HELP_TIMEOUT, command.output()).await.map_err(|_| "it printed no help in five minutes")?;
    let output = output.map_err(|error| format!("it cannot be run: {error}"))?;
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    if output.status.success() {
        return Ok(text);
    }
    Err(format!(
        "its help failed: {}",
        text.lines().rfind(|line| !line.trim().is_empty()).unwrap_or("it printed nothing")
    ))
}
