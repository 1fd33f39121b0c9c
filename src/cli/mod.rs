//! The command line: every command and its arguments.

pub(crate) mod accounts;
pub(crate) mod capacity;
mod ctl;
mod envoy;
mod pod;
pub(crate) mod tenancy;
pub(crate) mod usage;

use std::{
    net::{IpAddr, SocketAddr, ToSocketAddrs},
    path::PathBuf,
};

use clap::{Args, Parser, Subcommand, ValueEnum};
pub(crate) use ctl::{CertCommand, CertFiles, CtlArgs, CtlCommand, DrainArgs, EngineCheckArgs, Kind, LogsArgs};
pub(crate) use envoy::{EnvoyArgs, EnvoyConfigArgs};
use llmgw_config::Settings;
use llmgw_proto::transport::Address;
pub(crate) use pod::PodCommand;

/// One OpenAI-compatible endpoint for the LLMs on your own GPU servers
#[derive(Parser)]
#[command(name = "llmgw", version)]
pub(crate) struct Cli {
    #[command(subcommand)]
    pub(crate) command: Command,
}

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Run the controller, an agent, the picker and Envoy on this machine
    Up(UpArgs),
    /// Run the controller, which places replicas and sends routes to pickers
    Controller(ControllerArgs),
    /// Run the endpoint picker, which Envoy consults for each request
    Epp(EppArgs),
    /// Run the agent, which finds this node's GPUs and runs its engines
    Agent(AgentArgs),
    /// Validate resource and settings files
    Check(CheckArgs),
    /// Turn another gateway's configuration into Models and settings
    #[command(subcommand)]
    Import(ImportCommand),
    /// Inspect and steer a running gateway
    Ctl(CtlArgs),
    /// Run Envoy in front of a picker, and drain it on SIGTERM
    Envoy(EnvoyArgs),
    /// Print the CustomResourceDefinitions
    Crds,
    /// Print Envoy's configuration
    EnvoyConfig(EnvoyConfigArgs),
    /// Run a simulated inference engine
    SimEngine(Box<llmgw_sim::server::Options>),
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
    #[command(name = llmgw_agent::SHIM_COMMAND, hide = true)]
    Shim { directory: PathBuf },
    #[command(subcommand, hide = true)]
    Pod(PodCommand),
}

#[derive(Subcommand)]
pub(crate) enum ImportCommand {
    /// Write models.yaml, settings.yaml and the keys' files for a LiteLLM config.yaml, and list what is not carried over
    Litellm(LitellmArgs),
}

#[derive(Args)]
pub(crate) struct LitellmArgs {
    /// LiteLLM's config.yaml
    pub(crate) file: PathBuf,
    /// Directory to write to. Existing files are not overwritten
    #[arg(long, value_name = "DIR", default_value = "llmgw")]
    pub(crate) out: PathBuf,
    /// Directory in which gateways will find the key files, such as /etc/providers with the chart [default: keys in --out]
    #[arg(long, value_name = "DIR")]
    pub(crate) key_dir: Option<PathBuf>,
}

#[derive(Args)]
pub(crate) struct ConfigArg {
    /// Settings file
    #[arg(long, value_name = "FILE")]
    pub(crate) config: Option<PathBuf>,
}

#[derive(Args)]
pub(crate) struct FilesArg {
    /// Resource files, or directories of them; reloaded when they change
    #[arg(short = 'f', long = "filename", value_name = "FILE|DIR", num_args = 1.., required = true)]
    pub(crate) files: Vec<PathBuf>,
}

#[derive(Args)]
pub(crate) struct ExposureArg {
    /// Listen beyond loopback, although callers are not authenticated
    #[arg(long)]
    allow_unauthenticated: bool,
}

impl ExposureArg {
    pub(crate) fn check_gateway(&self, listen: SocketAddr, settings: &Settings) -> anyhow::Result<()> {
        let checked = if settings.auth.enabled { Ok(()) } else { self.check("--listen", &listen.into()) };
        checked.map_err(|error| anyhow::anyhow!("{error}, or set `auth.enabled`"))
    }

    pub(crate) fn check(&self, flag: &str, address: &Address) -> anyhow::Result<()> {
        anyhow::ensure!(
            self.allow_unauthenticated || address.is_local(),
            "{flag} {address} is open to other machines, and callers are not authenticated; \
             use a loopback address, or pass --allow-unauthenticated"
        );
        Ok(())
    }
}

#[derive(Args)]
pub(crate) struct PlaintextArg {
    /// Let the controller's port be used beyond loopback without the `tls` settings
    #[arg(long)]
    allow_plaintext: bool,
}

impl PlaintextArg {
    pub(crate) fn check(&self, flag: &str, address: &Address, settings: &Settings) -> anyhow::Result<()> {
        anyhow::ensure!(
            self.allow_plaintext || address.is_local() || settings.tls.is_some(),
            "{flag} {address} is beyond this machine, and nothing would be encrypted or authenticated; \
             set `tls` in --config (see `llmgw ctl cert`), or pass --allow-plaintext"
        );
        Ok(())
    }
}

#[derive(Args)]
pub(crate) struct UpArgs {
    #[command(flatten)]
    pub(crate) resources: FilesArg,
    #[command(flatten)]
    pub(crate) config: ConfigArg,
    /// Address for clients
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:8080", value_parser = socket_address)]
    pub(crate) listen: SocketAddr,
    /// Address for /healthz, /readyz, /metrics and `llmgw ctl`
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:9090", value_parser = socket_address)]
    pub(crate) admin_listen: SocketAddr,
    /// Directory for the gateway's own files [default: a temporary one, and ~/.local/state/llmgw/up for keys and usage when auth is on]
    #[arg(long, value_name = "DIR")]
    pub(crate) state_dir: Option<PathBuf>,
    /// Envoy's executable
    #[arg(long, value_name = "PATH", env = "LLMGW_ENVOY", default_value = "envoy")]
    pub(crate) envoy: PathBuf,
    #[command(flatten)]
    pub(crate) exposure: ExposureArg,
}

#[derive(Args)]
pub(crate) struct ControllerArgs {
    /// Resource files, or directories of them; reloaded when they change
    #[arg(short = 'f', long = "filename", value_name = "FILE|DIR", num_args = 1.., required_unless_present = "kubernetes")]
    pub(crate) files: Vec<PathBuf>,
    /// Take resources from Kubernetes, and keep the fleet's state there
    #[arg(long, conflicts_with = "files")]
    pub(crate) kubernetes: bool,
    /// IP address at which other controllers reach this controller
    #[arg(long, value_name = "IP", default_value = "127.0.0.1", requires = "kubernetes")]
    pub(crate) pod_address: IpAddr,
    /// Address for the admission webhook
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:10250", requires = "kubernetes", value_parser = socket_address)]
    pub(crate) webhook_listen: SocketAddr,
    #[command(flatten)]
    pub(crate) config: ConfigArg,
    /// Address for agents and pickers: HOST:PORT or unix:PATH
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:7443")]
    pub(crate) listen: Address,
    /// Address for /healthz, /readyz, /metrics and `llmgw ctl`
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:9090", value_parser = socket_address)]
    pub(crate) admin_listen: SocketAddr,
    /// Address for the console, if `console.enabled` is set: HOST:PORT or unix:PATH
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:9080")]
    pub(crate) console_listen: Address,
    /// Directory for the store, cordons and other state that must survive a restart [default: ~/.local/state/llmgw/controller]
    #[arg(long, value_name = "DIR")]
    pub(crate) state_dir: Option<PathBuf>,
    #[command(flatten)]
    pub(crate) plaintext: PlaintextArg,
}

#[derive(Args)]
pub(crate) struct EppArgs {
    /// The controller: HOST:PORT or unix:PATH
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:7443")]
    pub(crate) controller: Address,
    #[command(flatten)]
    pub(crate) config: ConfigArg,
    /// Address for Envoy and for gRPC health checks: HOST:PORT or unix:PATH
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:9002")]
    pub(crate) listen: Address,
    /// Address for /healthz, /readyz, /metrics and `llmgw ctl`
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:9091", value_parser = socket_address)]
    pub(crate) admin_listen: SocketAddr,
    /// Directory for usage records, and for the saved routes and keys that let the picker start while the controller is down [default for usage: a directory in ~/.local/state/llmgw/picker]
    #[arg(long, value_name = "DIR")]
    pub(crate) state_dir: Option<PathBuf>,
    #[command(flatten)]
    pub(crate) exposure: ExposureArg,
    #[command(flatten)]
    pub(crate) plaintext: PlaintextArg,
    #[command(flatten, next_help_heading = "Behind another gateway (experimental)")]
    pub(crate) extension: ExtensionArgs,
}

#[derive(Args)]
pub(crate) struct ExtensionArgs {
    /// Serve as an endpoint picker of the Gateway API Inference Extension
    #[arg(long)]
    pub(crate) inference_extension: bool,
    /// The most endpoints to name for a request; only some gateways take more than one
    #[arg(long, value_name = "COUNT", default_value_t = 1, requires = "inference_extension", value_parser = clap::value_parser!(u8).range(1..=4))]
    pub(crate) destinations: u8,
    /// Address for gRPC health checks without TLS
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:9003", requires = "inference_extension")]
    pub(crate) health_listen: Address,
    /// Serve the gateway without TLS, instead of with a self-signed certificate
    #[arg(long, requires = "inference_extension")]
    pub(crate) no_tls: bool,
}

#[derive(Args)]
pub(crate) struct CheckArgs {
    /// Resource files, or directories of them
    #[arg(short = 'f', long = "filename", value_name = "FILE|DIR", num_args = 1.., required_unless_present = "config")]
    pub(crate) files: Vec<PathBuf>,
    #[command(flatten)]
    pub(crate) config: ConfigArg,
}

#[derive(Args)]
#[command(args_conflicts_with_subcommands = true)]
pub(crate) struct AgentArgs {
    #[command(subcommand)]
    pub(crate) command: Option<AgentCommand>,
    /// The controller: HOST:PORT or unix:PATH
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:7443")]
    pub(crate) controller: Address,
    #[command(flatten)]
    pub(crate) node: NodeArgs,
    /// Address for /healthz, /readyz and /metrics
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:9092", value_parser = socket_address)]
    pub(crate) admin_listen: SocketAddr,
    /// Stop the engines when the agent exits, instead of leaving them for the next agent to adopt
    #[arg(long)]
    pub(crate) stop_engines_on_exit: bool,
    /// Run engines as pods
    #[arg(long, conflicts_with = "state_dir")]
    pub(crate) kubernetes: bool,
    /// Overrides agent.nodeName
    #[arg(long, value_name = "NAME")]
    pub(crate) node_name: Option<String>,
    /// Overrides agent.address
    #[arg(long, value_name = "IP")]
    pub(crate) node_address: Option<IpAddr>,
    #[command(flatten)]
    pub(crate) plaintext: PlaintextArg,
}

#[derive(Args)]
pub(crate) struct NodeArgs {
    #[command(flatten)]
    pub(crate) config: ConfigArg,
    /// Directory for the engines' records and logs [default: ~/.local/state/llmgw/agent/NODE]
    #[arg(long, value_name = "DIR")]
    pub(crate) state_dir: Option<PathBuf>,
}

#[derive(Subcommand)]
pub(crate) enum AgentCommand {
    /// Print this node's GPUs and fabrics
    Discover {
        #[command(flatten)]
        config: ConfigArg,
        /// Output format
        #[arg(short, long, value_enum, default_value_t = Output::Text)]
        output: Output,
        /// Directory to read in place of /sys
        #[arg(long, value_name = "DIR")]
        sysfs_root: Option<PathBuf>,
    },
    /// Stop the engines that an agent has left running
    StopEngines(NodeArgs),
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub(crate) enum Output {
    Text,
    Json,
}

/// What `ctl` can print.
#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub(crate) enum Format {
    Text,
    Json,
    /// CSV, for `usage` and `audit`
    Csv,
}

/// Also takes `localhost:8080`, and `:8080` for every interface.
fn socket_address(text: &str) -> Result<SocketAddr, String> {
    let text = if text.starts_with(':') { format!("0.0.0.0{text}") } else { text.to_owned() };
    let found = text.to_socket_addrs().ok().and_then(|addresses| addresses.min_by_key(SocketAddr::is_ipv6));
    found.ok_or_else(|| "expected HOST:PORT, such as 127.0.0.1:8080".to_owned())
}
