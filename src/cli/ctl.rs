//! The arguments of `llmgw ctl`.

use std::{path::PathBuf, time::Duration};

use clap::{ArgGroup, Args, Subcommand, ValueEnum};
use llmgw_config::EngineKind;

use super::{
    ConfigArg, Format, accounts::AccountCommand, capacity::BenchArgs, tenancy::TenancyCommand, usage::StoreCommand,
};

#[derive(Args)]
#[command(
    after_help = "LLMGW_ADMIN_TOKEN holds the admin token. A server of the same user on this machine needs none, and nor does a gateway after `ctl login`."
)]
pub(crate) struct CtlArgs {
    /// URL of the controller's admin port. If several are given, the first that can answer is used [default: the gateway of `ctl login`, or else http://127.0.0.1:9090]
    #[arg(long, global = true, value_name = "URL", env = "LLMGW_SERVER", value_delimiter = ',')]
    pub(crate) server: Vec<String>,
    /// Output format
    #[arg(short, long, global = true, value_enum, default_value_t = Format::Text)]
    pub(crate) output: Format,
    #[command(subcommand)]
    pub(crate) command: CtlCommand,
}

#[derive(Subcommand)]
pub(crate) enum CtlCommand {
    /// Sign in, so that later commands run with your console account and role
    Login {
        /// The gateway, such as https://llm.example.com [default: that of the last login]
        url: Option<String>,
    },
    /// End the session of `ctl login`
    Logout,
    /// Show your name as the audit log records it, and your role
    Whoami,
    /// List nodes, pools, models, replicas or benchmarks, or show one in detail
    Get { kind: Kind, name: Option<String> },
    /// Watch pools, queues and replicas. Without a terminal, print them once
    Top {
        /// How often to refresh
        #[arg(long, value_name = "DURATION", default_value = "2s", value_parser = humantime::parse_duration)]
        interval: Duration,
    },
    /// Check every part of the installation, and say what to do about each fault
    Doctor {
        /// Also call the gateway from here, as a client would, and check its certificate
        #[arg(long, value_name = "URL")]
        gateway: Option<String>,
    },
    /// Print an engine's output
    Logs(LogsArgs),
    /// Show where a model's next replica would go, and why each other pool is rejected
    ExplainPlacement { model: String },
    /// Measure how much one replica serves within the Model's SLO
    Bench(BenchArgs),
    /// Find the cheapest replicas that serve a load within the SLO, on the hardware that is free
    Plan {
        model: String,
        /// Requests a second to serve, at the request size that was benchmarked
        #[arg(long, value_name = "RATE")]
        target_rps: f64,
    },
    /// Place no more replicas on a node
    Cordon {
        node: String,
        /// Only print what cordoning would mean for the node's replicas
        #[arg(long)]
        dry_run: bool,
    },
    /// Allow replicas on a node again, and release its GPUs from quarantine
    Uncordon { node: String },
    /// Cordon a node, and move its replicas elsewhere
    Drain(DrainArgs),
    /// Remove a node that will not come back
    DeleteNode { node: String },
    /// Try a failing model again now, and resume its rollout
    Retry { model: String },
    /// Replace a model's replicas, as a rollout does
    Restart { model: String },
    /// Show where a recent request waited, how each replica scored, and why it was refused if it was
    Explain {
        /// The request's id, from the response's x-request-id header or from the log
        request_id: String,
    },
    #[command(flatten)]
    Tenancy(Box<TenancyCommand>),
    /// Create, approve and suspend the console's accounts
    #[command(subcommand, alias = "account")]
    Accounts(AccountCommand),
    #[command(flatten)]
    Store(StoreCommand),
    /// Issue the certificates with which agents and pickers reach the controller
    #[command(subcommand)]
    Cert(CertCommand),
    /// Test the flags that llmgw builds against the help of the engines on this machine
    EngineCheck(EngineCheckArgs),
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub(crate) enum Kind {
    #[value(alias = "node")]
    Nodes,
    #[value(alias = "pool")]
    Pools,
    #[value(alias = "model")]
    Models,
    #[value(alias = "replica")]
    Replicas,
    #[value(alias = "benchmark")]
    Benchmarks,
}

#[derive(Args)]
pub(crate) struct LogsArgs {
    /// A replica's name, or a model's name to select its oldest replica
    pub(crate) name: String,
    /// Keep printing until the replica is gone
    #[arg(short, long)]
    pub(crate) follow: bool,
    /// The rank of the shard to show, for a replica that spans several nodes
    #[arg(long, default_value_t = 0)]
    pub(crate) rank: usize,
    /// How many of the latest lines to print first
    #[arg(long, value_name = "COUNT", default_value_t = 200)]
    pub(crate) tail: u32,
    /// Print the last lines of the model's latest replica to have failed
    #[arg(short, long, conflicts_with_all = ["follow", "rank"])]
    pub(crate) previous: bool,
}

#[derive(Args)]
pub(crate) struct DrainArgs {
    pub(crate) node: String,
    /// Stop the node's replicas without waiting for replacements, ignoring their models' maxUnavailable
    #[arg(long)]
    pub(crate) force: bool,
    /// Only say what would move and what would stop
    #[arg(long)]
    pub(crate) dry_run: bool,
    /// Do not ask before a Model's last replica is stopped. Without a terminal, the command never asks
    #[arg(short, long)]
    pub(crate) yes: bool,
    /// How long to wait for the node to be empty; 0s does not wait
    #[arg(long, value_name = "DURATION", default_value = "1h", value_parser = humantime::parse_duration)]
    pub(crate) timeout: Duration,
}

#[derive(Subcommand)]
pub(crate) enum CertCommand {
    /// Create the certificate authority: ca.pem and ca-key.pem
    InitCa(CertFiles),
    /// Issue the controller's certificate: server.pem and server-key.pem
    IssueServer {
        /// Every name and IP address by which agents and pickers dial the controller
        #[arg(required = true, value_name = "HOST", value_delimiter = ',')]
        hosts: Vec<String>,
        #[command(flatten)]
        files: CertFiles,
    },
    /// Issue an agent's or a picker's certificate: agent-NAME.pem or picker-NAME.pem, and its key
    #[command(group(ArgGroup::new("holder").required(true)))]
    IssueClient {
        /// Issue the certificate for the agent of this node
        #[arg(long, value_name = "NAME", group = "holder")]
        node: Option<String>,
        /// Issue the certificate for the picker of this name
        #[arg(long, value_name = "NAME", group = "holder")]
        picker: Option<String>,
        #[command(flatten)]
        files: CertFiles,
    },
}

#[derive(Args)]
pub(crate) struct CertFiles {
    /// Directory that holds the certificate authority and receives the new files
    #[arg(long, value_name = "DIR", default_value = ".")]
    pub(crate) dir: PathBuf,
    /// How many days the certificate is valid [default: 3650 for the authority, otherwise 730]
    #[arg(long, value_parser = clap::value_parser!(u64).range(1..=36_500))]
    pub(crate) days: Option<u64>,
    /// Replace files that exist
    #[arg(long)]
    pub(crate) force: bool,
}

#[derive(Args)]
pub(crate) struct EngineCheckArgs {
    /// Engines for which to check every flag that llmgw may pass: vllm, sglang, llamacpp or sim
    #[arg(value_name = "ENGINE", required_unless_present = "files")]
    pub(crate) engines: Vec<EngineKind>,
    /// Also check vLLM's launch under Ray, and `ray start`
    #[arg(long)]
    pub(crate) ray: bool,
    /// Check the profiles of the Models in these files, including their own args
    #[arg(short = 'f', long = "filename", value_name = "FILE|DIR", num_args = 1..)]
    pub(crate) files: Vec<PathBuf>,
    /// Read the engine's help text from this file, instead of running the engine
    #[arg(long, value_name = "FILE")]
    pub(crate) help_file: Option<PathBuf>,
    #[command(flatten)]
    pub(crate) config: ConfigArg,
}
