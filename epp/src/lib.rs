//! The endpoint picker: Envoy's ext_proc server, and the I/O around [`llmgw_epp_core`].
//!
//! The core crate decides when and where a request goes. This crate connects it to Envoy, the engines, the controller
//! and Redis. Begin with `pipeline`, which takes one request through its steps, and `hub`, which holds the shared
//! state. [`Picker::start`] spawns the background tasks, such as `watch` for routes, `prober` for engine metrics, and
//! `tenancy` for keys, limits and usage.

mod access_log;
mod adapter_load;
mod canary;
mod credential;
mod drain;
mod engine_call;
mod engine_client;
mod explain;
mod exports;
mod handover;
mod hub;
mod insight;
mod kv_feed;
pub mod limiter;
mod metrics;
mod pipeline;
mod prober;
mod providers;
mod redis_connection;
mod relay_memory;
mod report;
mod resolver;
mod routes;
mod saved;
mod server;
mod sharing;
mod tenancy;
mod traces;
mod watch;

use std::{
    io,
    path::PathBuf,
    sync::Arc,
    time::{Duration, SystemTime},
};

use futures_util::future::OptionFuture;
use llmgw_config::Settings;
pub use llmgw_epp_core::SCORER_NAMES;
use llmgw_fleet::explanation::Explanation;
use llmgw_proto::{
    tls::Acceptor,
    transport::{Address, Listener},
};
use llmgw_tenancy::{Millis, millis};
use prometheus_client::registry::Registry;
use tokio::task::{JoinError, JoinSet};
use tracing::{info, warn};

pub use crate::{credential::CredentialError, traces::TracingSetupError};
use crate::{
    engine_call::Network,
    engine_client::EngineClient,
    exports::Exports,
    handover::Handover,
    hub::Hub,
    limiter::RedisSetupError,
    pipeline::Mode,
    providers::Providers,
    server::Server,
    tenancy::Tenancy,
    traces::{Export, Tracer},
};

/// The time that each shutdown step gets, such as for the errors of interrupted requests to reach Envoy.
const SHUTDOWN_STEP_TIMEOUT: Duration = Duration::from_secs(2);
/// The time that the picker's final report gets to reach the controller.
const LAST_REPORT: Duration = Duration::from_millis(100);

#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error("the usage journal in {} cannot be used: {error}", directory.display())]
    Journal { directory: PathBuf, error: io::Error },
    #[error("providers.{0}: {1}")]
    Provider(String, CredentialError),
    #[error("credentials.{0}: {1}")]
    Credential(String, CredentialError),
    #[error("contentExports.{0}: {1}")]
    Export(String, CredentialError),
    #[error(transparent)]
    Redis(#[from] RedisSetupError),
    #[error(transparent)]
    Tracing(#[from] TracingSetupError),
    #[error(transparent)]
    Io(#[from] io::Error),
}

pub struct Options {
    pub settings: Arc<Settings>,
    /// The name that identifies this gateway to the controller across restarts.
    pub name: String,
    pub listener: Listener,
    pub controller: Address,
    /// Where the last routes and keys are saved, so that the picker can start while the controller is down.
    pub cache_dir: Option<PathBuf>,
    /// Where usage is journalled until the controller has stored it.
    pub journal_dir: Option<PathBuf>,
    pub extension: Option<Extension>,
}

/// Options for serving a third-party gateway as a Gateway API Inference Extension endpoint picker.
pub struct Extension {
    /// The most endpoints to name for a request. Most gateways fail on more than one.
    pub destinations: usize,
    pub tls: Option<Acceptor>,
    /// The listener for gRPC health checks, which does not use TLS.
    pub health: Listener,
}

/// A running picker. Dropping it cuts its streams.
pub struct Picker {
    hub: Arc<Hub>,
    server: Server,
    traces: Option<Export>,
    /// Set if Redis is configured.
    handover: Option<Arc<Handover>>,
    tasks: JoinSet<()>,
}

impl Picker {
    pub async fn start(options: Options, registry: &mut Registry) -> Result<Self, StartError> {
        let settings = options.settings;
        let journal_dir = options.journal_dir.as_deref();
        let cache_dir = options.cache_dir.as_deref();
        let tenancy = if settings.auth.enabled {
            Some(Arc::new(Tenancy::open(settings.clone(), options.name.clone(), journal_dir, cache_dir).await?))
        } else {
            None
        };
        let (tracer, traces) = Tracer::start(&settings).await?.unzip();
        let mode = match &options.extension {
            Some(extension) => Mode::Extension { max_endpoints: extension.destinations },
            None => Mode::OwnEnvoy,
        };
        let providers = match mode {
            Mode::OwnEnvoy => {
                Providers::open(&settings).await.map_err(|(name, error)| StartError::Provider(name, error))?
            }
            Mode::Extension { .. } => Providers::default(),
        };
        let engines = EngineClient::new(settings.clone());
        engines.check_credentials().await.map_err(|(name, error)| StartError::Credential(name, error))?;
        let upstreams = Box::new(Network { providers, engines: engines.clone() });
        let mut tasks = JoinSet::new();
        let exports =
            Exports::start(&settings, &mut tasks).await.map_err(|(name, error)| StartError::Export(name, error))?;
        let hub = Arc::new(Hub::new(settings, mode, tenancy, tracer, exports, engines, upstreams));
        *hub.serving_as.lock() = options.name;
        registry.register_collector(Box::new(metrics::Exporter(hub.clone())));
        let server = Server::start(&hub, options.listener, options.extension, &mut tasks)?;
        tasks.spawn(hub.clone().run_timer());
        tasks.spawn(canary::keep_sending(hub.clone()));
        let handover =
            (!hub.settings.redis.urls.is_empty()).then(|| Handover::new(hub.clone(), options.controller.clone()));
        if let Some(handover) = handover.clone() {
            tasks.spawn(handover.run());
        }
        if hub.settings.pickers_share() {
            redis_connection::Connector::read(&hub.settings.redis).await?;
            tasks.spawn(sharing::run(hub.clone(), random_id()? as u64));
        }
        if let Some(tenancy) = hub.tenancy.clone() {
            tasks.spawn(tenancy.run(hub.clone(), options.controller.clone()));
        }
        tasks.spawn(watch::follow(hub.clone(), options.controller, options.cache_dir));
        Ok(Self { hub, server, traces, handover, tasks })
    }

    /// The value is true from when the picker has its first routes and keys until the drain begins.
    pub fn readiness(&self) -> tokio::sync::watch::Receiver<bool> {
        self.hub.ready.subscribe()
    }

    /// Completes if a background task has panicked. The picker must then exit, or revoked keys might keep working and
    /// queues never expire.
    pub async fn broken(&mut self) -> JoinError {
        loop {
            match self.tasks.join_next().await {
                Some(Err(error)) => return error,
                Some(Ok(())) => {}
                None => std::future::pending().await,
            }
        }
    }

    /// Returns a registry of the per-team metrics, which [`Self::start`] leaves out of its registry.
    pub fn team_metrics(&self) -> Registry {
        let mut registry = Registry::default();
        registry.register_collector(Box::new(metrics::TeamExporter(self.hub.clone())));
        registry
    }

    /// Returns a function that explains a recent request, given its id.
    pub fn explainer(&self) -> impl Fn(&str) -> Option<Explanation> + Clone + use<> {
        let hub = self.hub.clone();
        move |request_id| explain::explain(&hub, request_id)
    }

    /// Stops taking new requests and, behind llmgw's own Envoy, refuses the queued requests. Open requests may finish
    /// until the drain timeout passes or `stop_waiting` completes, and are then interrupted.
    pub async fn drain(&self, stop_waiting: impl Future<Output = ()>) {
        let requests = &self.hub.open_requests;
        requests.close();
        self.hub.ready.send_replace(false);
        if self.hub.mode != Mode::OwnEnvoy {
            // A third-party gateway keeps sending requests while its connections last, and would pass a refusal to its
            // client.
            self.server.stop_accepting();
        } else {
            self.hub.dispatch(|dispatcher, now| dispatcher.drain(now));
        }
        info!(open_requests = requests.len(), "draining");
        tokio::select! {
            () = requests.wait() => return,
            () = tokio::time::sleep(self.hub.settings.timeouts.drain) => {}
            () = stop_waiting => {}
        }
        warn!(open_requests = requests.len(), "ending the requests that are still open");
        self.hub.interrupt.lock().cancel();
        let _ = tokio::time::timeout(SHUTDOWN_STEP_TIMEOUT, requests.wait()).await;
    }

    /// Closes the connections to Envoy once their pending data has been sent, and flushes the last usage and traces.
    pub async fn stop(self) {
        self.hub.serving_as.lock().clear();
        self.hub.report_due.notify_one();
        self.hub.unsettled.close();
        self.hub.unsettled.wait().await;
        let _ = tokio::time::timeout(SHUTDOWN_STEP_TIMEOUT, self.server.stop()).await;
        // A request whose client has stopped reading ends only with its connection, and must still be charged.
        self.server.cut();
        let _ = tokio::time::timeout(SHUTDOWN_STEP_TIMEOUT, self.hub.open_requests.wait()).await;
        self.hub.unsettled.wait().await;
        let time_limit = self.hub.settings.usage.flush_timeout;
        let usage = async {
            let Some(tenancy) = &self.hub.tenancy else { return };
            tenancy.flush_journal(time_limit).await;
            // The journal's directory may be deleted along with this picker, and the controller may be down.
            let handover =
                self.handover.as_ref().map(|handover| tokio::time::timeout(time_limit, handover.leave_usage()));
            tokio::join!(tenancy.close(time_limit), OptionFuture::from(handover));
        };
        let traces = OptionFuture::from(self.traces.map(Export::close));
        tokio::join!(usage, traces, self.hub.exports.flush(SHUTDOWN_STEP_TIMEOUT), tokio::time::sleep(LAST_REPORT));
    }
}

/// The wall-clock time. Expiries and budgets use it to follow the calendar across a suspend or a clock correction.
fn wall_clock() -> Millis {
    millis(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default())
}

/// Returns a random non-negative id, such as the one that distinguishes runs of a picker.
fn random_id() -> io::Result<i64> {
    getrandom::u64().map(|bits| (bits >> 1) as i64).map_err(|error| io::Error::other(error.to_string()))
}
