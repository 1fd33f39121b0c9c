use std::{
    net::{SocketAddr, ToSocketAddrs},
    path::PathBuf,
};

use clap::{Args, Parser, Subcommand, ValueEnum};
use llmgw_proto::transport::Address;

/// One OpenAI-compatible endpoint for the LLMs on your own GPU servers
#[derive(Parser)]
#[command(name = "llmgw", version)]
pub(crate) struct Cli {
    #[command(subcommand)]
    pub(crate) command: Command,
}

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Run the controller, the picker and Envoy on this machine
    Up(UpArgs),
    /// Run the controller, which reads resources and sends routes to pickers
    Controller(ControllerArgs),
    /// Run the endpoint picker, which Envoy consults for each request
    Epp(EppArgs),
    /// Validate resource and settings files
    Check(CheckArgs),
    /// Ask a running gateway
    Ctl(CtlArgs),
    /// Print Envoy's configuration
    EnvoyConfig(EnvoyConfigArgs),
    /// Run a simulated inference engine
    SimEngine(Box<llmgw_sim::server::Options>),
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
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
pub(crate) struct UpArgs {
    #[command(flatten)]
    pub(crate) resources: FilesArg,
    #[command(flatten)]
    pub(crate) config: ConfigArg,
    /// Address for clients
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:8080", value_parser = socket_address)]
    pub(crate) listen: SocketAddr,
    /// Address for /healthz, /readyz and /metrics
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:9090", value_parser = socket_address)]
    pub(crate) admin_listen: SocketAddr,
    /// Directory for the gateway's own files [default: a temporary one]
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
    #[command(flatten)]
    pub(crate) resources: FilesArg,
    #[command(flatten)]
    pub(crate) config: ConfigArg,
    /// Address for pickers: HOST:PORT or unix:PATH
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:7443")]
    pub(crate) listen: Address,
    /// Address for /healthz, /readyz and /metrics
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:9090", value_parser = socket_address)]
    pub(crate) admin_listen: SocketAddr,
    #[command(flatten)]
    pub(crate) exposure: ExposureArg,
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
    /// Address for /healthz, /readyz and /metrics
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:9091", value_parser = socket_address)]
    pub(crate) admin_listen: SocketAddr,
    /// Directory in which to save routes, for a start while the controller is away
    #[arg(long, value_name = "DIR")]
    pub(crate) state_dir: Option<PathBuf>,
    #[command(flatten)]
    pub(crate) exposure: ExposureArg,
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
pub(crate) struct EnvoyConfigArgs {
    #[command(flatten)]
    pub(crate) config: ConfigArg,
    /// Address for clients
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:8080", value_parser = socket_address)]
    pub(crate) listen: SocketAddr,
    /// The picker: HOST:PORT or unix:PATH
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:9002")]
    pub(crate) picker: Address,
    /// Address for Envoy's own admin interface: IP:PORT or unix:PATH [default: none]
    #[arg(long, value_name = "ADDRESS")]
    pub(crate) envoy_admin: Option<Address>,
}

#[derive(Args)]
#[command(after_help = "LLMGW_ADMIN_TOKEN holds the admin token, if the server has one.")]
pub(crate) struct CtlArgs {
    /// The admin port; with several pickers, give each one's
    #[arg(
        long,
        global = true,
        value_name = "URL",
        env = "LLMGW_SERVER",
        value_delimiter = ',',
        default_value = "http://127.0.0.1:9090"
    )]
    pub(crate) server: Vec<String>,
    /// Output format
    #[arg(short, long, global = true, value_enum, default_value_t = Output::Text)]
    pub(crate) output: Output,
    #[command(subcommand)]
    pub(crate) command: CtlCommand,
}

#[derive(Subcommand)]
pub(crate) enum CtlCommand {
    /// Show where a recent request waited, how each replica scored, and why it was refused if it was
    Explain {
        /// From the response's x-request-id header, or from the log
        request_id: String,
    },
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub(crate) enum Output {
    Text,
    Json,
}

/// Also takes `localhost:8080`, and `:8080` for every interface.
fn socket_address(text: &str) -> Result<SocketAddr, String> {
    let text = if text.starts_with(':') { format!("0.0.0.0{text}") } else { text.to_owned() };
    let found = text.to_socket_addrs().ok().and_then(|addresses| addresses.min_by_key(SocketAddr::is_ipv6));
    found.ok_or_else(|| "expected HOST:PORT, such as 127.0.0.1:8080".to_owned())
}
