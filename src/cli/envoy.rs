//! The arguments of `llmgw envoy` and `llmgw envoy-config`.

use std::{net::SocketAddr, path::PathBuf, time::Duration};

use clap::Args;
use llmgw_envoy::{ClientTls, Sockets};
use llmgw_proto::transport::Address;

use super::{ConfigArg, ExposureArg, socket_address};

#[derive(Args)]
pub(crate) struct FrontArgs {
    #[command(flatten)]
    pub(crate) config: ConfigArg,
    /// Address for clients
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:8080", value_parser = socket_address)]
    pub(crate) listen: SocketAddr,
    /// The picker: HOST:PORT or unix:PATH
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:9002")]
    picker: Address,
    /// The controller's --console-listen, if `console.enabled` is set: HOST:PORT or unix:PATH
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:9080")]
    console: Address,
    /// Certificate chain in PEM form, for serving clients over TLS
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// Private key for --tls-cert
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
}

impl FrontArgs {
    pub(crate) fn sockets(self, admin: Option<Address>) -> Sockets {
        let tls = self.tls_cert.zip(self.tls_key).map(|(cert, key)| ClientTls { cert, key, secret_file: None });
        Sockets { listen: self.listen, tls, picker: self.picker, console: self.console, admin }
    }
}

#[derive(Args)]
pub(crate) struct EnvoyConfigArgs {
    #[command(flatten)]
    pub(crate) front: FrontArgs,
    /// Address for Envoy's own admin interface: IP:PORT or unix:PATH [default: none]
    #[arg(long, value_name = "ADDRESS")]
    pub(crate) envoy_admin: Option<Address>,
}

#[derive(Args)]
pub(crate) struct EnvoyArgs {
    #[command(flatten)]
    pub(crate) front: FrontArgs,
    /// Envoy's executable
    #[arg(long, value_name = "PATH", env = "LLMGW_ENVOY", default_value = "envoy")]
    pub(crate) envoy: PathBuf,
    /// After SIGTERM, keep accepting for this long, while load balancers catch up
    #[arg(long, value_name = "DURATION", default_value = "0s", value_parser = humantime::parse_duration)]
    pub(crate) linger: Duration,
    #[command(flatten)]
    pub(crate) exposure: ExposureArg,
}
