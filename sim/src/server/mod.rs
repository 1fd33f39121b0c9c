//! The simulated engine behind vLLM's HTTP interface.

mod adapters;
mod driver;
mod kv_events;
mod metrics;
mod ranks;
mod request;
mod response;
mod routes;
mod transfer;

use std::{io, net::SocketAddr, sync::Arc, time::Duration};

use hyper::server::conn::http1;
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    service::TowerToHyperService,
};
use serde::Deserialize;
use serde_json::json;
use tokio::{net::TcpSocket, task::JoinSet};

use self::{driver::Driver, kv_events::Publisher, ranks::Ranks, transfer::Pairing};
use crate::engine::EngineFlags;

#[derive(Debug, Clone, clap::Parser)]
pub struct Options {
    /// Address to serve on
    #[arg(long, default_value = "127.0.0.1:8000")]
    pub listen: SocketAddr,
    /// Model name to answer to; may be repeated
    #[arg(long, default_value = "sim")]
    model: Vec<String>,
    /// Longest prompt and answer together, in tokens
    #[arg(long, default_value_t = 131_072, value_parser = clap::value_parser!(u32).range(2..))]
    max_model_len: u32,
    /// Length of an answer when the request sets no cap
    #[arg(long, default_value_t = 32, value_parser = clap::value_parser!(u32).range(1..))]
    output_tokens: u32,
    /// Close a connection that has been idle for this long
    #[arg(long, default_value = "5s", value_parser = humantime::parse_duration)]
    keep_alive: Duration,
    /// Publish KV cache events over ZeroMQ on this address, and replay them on the next port
    #[arg(long, value_name = "ADDRESS")]
    kv_events: Option<SocketAddr>,
    /// Load and unload LoRA adapters on request
    #[arg(long)]
    enable_lora: bool,
    #[command(flatten, next_help_heading = "Several nodes")]
    ranks: Ranks,
    #[command(flatten, next_help_heading = "Prefill and decode")]
    pairing: Pairing,
    #[command(flatten, next_help_heading = "Engine")]
    engine: EngineFlags,
    /// Run this many copies of the engine, each with its own KV cache, behind one port
    #[arg(long, default_value_t = 1, conflicts_with = "kv_events", value_parser = clap::value_parser!(u8).range(1..), help_heading = "Engine")]
    data_parallel_size: u8,
    /// Run this many times faster than the configured step times
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..), help_heading = "Engine")]
    speed: u32,
    /// Refuse connections for this long, as vLLM does while it loads
    #[arg(long, default_value = "0s", value_parser = humantime::parse_duration, help_heading = "Faults")]
    startup_delay: Duration,
    #[command(flatten, next_help_heading = "Faults")]
    faults: Faults,
}

/// Faults to simulate. `PUT /sim/faults` replaces them while the engine runs.
#[derive(Debug, Clone, Default, clap::Args, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
struct Faults {
    /// Accept requests and answer health checks, but produce no tokens
    #[arg(long)]
    hang: bool,
    /// Drop each request's connection after this many tokens
    #[arg(long, value_name = "COUNT")]
    die_after_tokens: Option<usize>,
    /// Answer every inference request with this status
    #[arg(long, value_name = "STATUS", value_parser = clap::value_parser!(u16).range(400..600))]
    error_status: Option<u16>,
    /// Answer 500 on /metrics
    #[arg(long)]
    break_metrics: bool,
}

impl Options {
    fn served_name(&self) -> &str {
        self.model.first().map_or("sim", String::as_str)
    }

    fn context_length(&self) -> u32 {
        let engine = self.engine.config();
        self.max_model_len.min(engine.kv_tokens / engine.block_size * engine.block_size)
    }
}

/// Holds its port from the start, and accepts connections once it runs.
pub struct Server {
    socket: TcpSocket,
    options: Options,
}

impl Server {
    pub fn bind(mut options: Options) -> io::Result<Self> {
        let socket = if options.listen.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        socket.bind(options.listen)?;
        options.listen = socket.local_addr()?;
        Ok(Self { socket, options })
    }

    pub fn address(&self) -> io::Result<SocketAddr> {
        self.socket.local_addr()
    }

    /// Calls `on_ready` once connections are accepted. Dropping the future cuts them all, as killing an engine would.
    pub async fn run(self, on_ready: impl FnOnce()) -> io::Result<()> {
        tokio::time::sleep(self.options.startup_delay).await;
        let workers = self.options.ranks.join().await?;
        let listener = self.socket.listen(8192)?;
        let mut publisher = None;
        let mut sources = json!({});
        let mut tasks = JoinSet::new();
        if let Some(address) = self.options.kv_events {
            let (bound, replayer) = Publisher::bind(address).await?;
            tracing::info!(endpoint = %bound.endpoint, "publishing KV events");
            sources["0"] =
                json!({"endpoint": bound.endpoint.to_string(), "replay_endpoint": bound.replay_endpoint.to_string()});
            tasks.spawn(replayer.run());
            publisher = Some(bound);
        }
        on_ready();
        let new_driver = |_| Arc::new(Driver::new(self.options.engine.config(), self.options.faults.clone()));
        let drivers = Vec::from_iter((0..self.options.data_parallel_size).map(new_driver));
        let speed = self.options.speed;
        let mut http = http1::Builder::new();
        http.timer(TokioTimer::new()).header_read_timeout(self.options.keep_alive);
        let service = TowerToHyperService::new(routes::router(self.options, drivers.clone(), sources));
        for worker in workers {
            tasks.spawn(ranks::hang_when_lost(worker, drivers[0].clone()));
        }
        for driver in drivers {
            let publisher = publisher.take();
            tasks.spawn(async move { driver.run(speed, publisher).await });
        }
        loop {
            let Ok((stream, _)) = listener.accept().await else {
                tokio::time::sleep(Duration::from_millis(10)).await;
                continue;
            };
            let _ = stream.set_nodelay(true);
            let connection = http.serve_connection(TokioIo::new(stream), service.clone());
            tasks.spawn(async { drop(connection.await) });
            while tasks.try_join_next().is_some() {}
        }
    }
}
