//! The arguments of `llmgw pod`, which the chart's and the agent's pods run.

use std::path::PathBuf;

use clap::Subcommand;
use llmgw_config::EngineKind;

use super::ConfigArg;

/// Commands that run only in pods that the chart or the agent creates.
#[derive(Subcommand)]
pub(crate) enum PodCommand {
    /// Check an engine's weights, and wait until it may start
    Prepare {
        #[arg(long)]
        weights: Option<PathBuf>,
        #[arg(long, default_value = "vllm", value_parser = |name: &str| name.parse::<EngineKind>().map_err(|_| "no such engine"))]
        engine: EngineKind,
        #[arg(long)]
        any_format: bool,
        #[arg(long)]
        await_leader: bool,
        /// The model's directory, whose files determine the engine's parsers
        #[arg(long)]
        parsers_for: Option<PathBuf>,
        #[arg(long)]
        chat_template: Option<PathBuf>,
        #[arg(long)]
        tool_parser: bool,
        #[arg(long)]
        reasoning_parser: bool,
    },
    /// Do nothing, as a placeholder for a node autoscaler
    Wait,
    /// Check the settings of a release, and create its missing Secrets
    PrepareRelease {
        /// The settings file of each role, with the controller's first
        #[arg(long = "config", required = true)]
        configs: Vec<PathBuf>,
        /// The Secret for the controller's certificate
        #[arg(long, value_name = "SECRET")]
        certificate: Option<String>,
        #[arg(long = "token", value_name = "SECRET")]
        tokens: Vec<String>,
        #[arg(long, value_name = "SECRET")]
        password: Option<String>,
    },
    /// Make the agent's user the owner of the node's weight cache
    OwnCache {
        directory: PathBuf,
        #[arg(long)]
        user: u32,
    },
    /// Write Secrets of another namespace to directories, with a file for each key
    CopySecrets {
        #[arg(long)]
        namespace: String,
        #[arg(long = "secret")]
        secrets: Vec<String>,
        /// The directory to write to, one for each --secret
        #[arg(long = "to")]
        directories: Vec<PathBuf>,
    },
    /// Check that the controller has agents, and that the gateway answers
    Test {
        #[arg(long)]
        controller: String,
        #[arg(long)]
        gateway: String,
        /// The gateway serves TLS, so only check that it accepts a connection
        #[arg(long)]
        gateway_has_tls: bool,
    },
    /// Stop every engine, if the chart has been removed
    Uninstall(ConfigArg),
}
