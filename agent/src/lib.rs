//! The node agent: finds the node's GPUs and fabrics, and runs the engines that the controller places there.
//!
//! The decisions are in `llmgw_agent_core`, and this crate does the I/O. Begin with [`Agent::start`], and then the main
//! loop in `driver`. `link` talks to the controller, `process` and `pods` run engines, and `weights` downloads models.

mod discovery;
mod driver;
mod engine_check;
mod engine_probe;
mod ibping;
mod identity;
mod json_file;
mod link;
mod metrics;
mod pods;
mod process;
mod runtime;
mod weights;

use std::{
    io,
    path::PathBuf,
    sync::Arc,
    time::{Duration, Instant},
};

pub use discovery::{DiscoveryError, discover};
pub use engine_check::{Finding, check_engines};
pub use identity::node_name;
use llmgw_agent_core::engines::UnknownInstall;
use llmgw_config::Settings;
use llmgw_proto::{exit_on_panic, tls::TlsError, transport::Address};
pub use pods::{ParserRequest, prepare_pod};
pub use process::{HUGE_PAGES_VARIABLE, SHIM_COMMAND, is_state_dir, run_shim};
use prometheus_client::registry::Registry;
use tokio::task::JoinSet;

pub use weights::Weights;

use crate::{
    driver::Driver,
    pods::PodRuntime,
    process::ProcessRuntime,
    weights::{Cache, Secrets},
};

#[derive(Debug, thiserror::Error)]
pub enum AgentError {
    #[error("cannot use {}: {error}", path.display())]
    StateDir { path: PathBuf, error: io::Error },
    #[error("another agent is using {}", .0.display())]
    StateDirInUse(PathBuf),
    #[error("{} was written by a newer llmgw", .0.display())]
    NewerState(PathBuf),
    #[error("cannot find llmgw's own executable: {0}")]
    Executable(io::Error),
    #[error("cannot list this node's engine pods: {0}")]
    Pods(#[from] kube::Error),
    #[error("{0}")]
    Name(String),
    #[error(transparent)]
    Install(#[from] UnknownInstall),
    #[error(transparent)]
    Tls(#[from] TlsError),
}

pub struct Options {
    pub settings: Arc<Settings>,
    pub node_name: String,
    pub engines: Engines,
}

/// How the agent runs engines.
pub enum Engines {
    Processes {
        state_dir: PathBuf,
        /// They end if this process does, however it does. Otherwise they wait to be adopted.
        die_with_agent: bool,
    },
    Pods(kube::Client),
}

/// A running agent. Dropping it leaves the engines alone.
pub struct Agent {
    driver: Arc<Driver>,
    tasks: JoinSet<()>,
    link: JoinSet<()>,
}

impl Agent {
    /// Adopts the engines that an earlier agent has left.
    pub async fn start(mut options: Options, registry: &mut Registry) -> Result<Self, AgentError> {
        let mut tasks = JoinSet::new();
        let settings = Arc::make_mut(&mut options.settings);
        let secrets = match &options.engines {
            Engines::Processes { state_dir, .. } => {
                let beside = std::path::absolute(state_dir.join("weights"));
                let beside = beside.map_err(|error| AgentError::StateDir { path: state_dir.clone(), error })?;
                settings.agent.weights.directory.get_or_insert(beside);
                Secrets::Directory(settings.agent.weights.secrets_directory.clone())
            }
            Engines::Pods(client) => {
                Secrets::Cluster(kube::Api::namespaced(client.clone(), &settings.kubernetes.models_namespace).into())
            }
        };
        let cache = Cache::new(settings.agent.weights.clone(), secrets).await;
        let (runtime, records): (Arc<dyn runtime::Runtime>, _) = match &options.engines {
            Engines::Processes { state_dir, die_with_agent } => {
                let (runtime, records) = ProcessRuntime::open(&options, state_dir, *die_with_agent).await?;
                (Arc::new(runtime), records)
            }
            Engines::Pods(client) => {
                let (runtime, records) = PodRuntime::open(&options, client.clone(), &mut tasks).await?;
                (Arc::new(runtime), records)
            }
        };
        let is_in_pod = matches!(options.engines, Engines::Pods(_));
        let driver = Arc::new(Driver::new(options.node_name, options.settings, runtime, cache, records));
        registry.register_collector(Box::new(metrics::Exporter(driver.clone())));
        tasks.spawn(exit_on_panic::task(driver.clone().run(is_in_pod)));
        let pinging = driver.clone();
        tasks.spawn(exit_on_panic::task(async move { pinging.pinger.run().await }));
        Ok(Self { driver, tasks, link: JoinSet::new() })
    }

    /// Connects to the controller, and reconnects whenever the stream breaks.
    pub fn connect(&mut self, controller: Address) {
        self.link.spawn(exit_on_panic::task(link::stay_connected(self.driver.clone(), controller)));
    }

    /// Tells whether it has a stream to the controller.
    pub fn readiness(&self) -> impl Fn() -> bool + Clone + use<> {
        let driver = self.driver.clone();
        move || driver.is_connected()
    }

    /// Completes, with the reason, when a node without engines has lacked its GPUs for all of `duration`, and a new
    /// container might have them.
    pub async fn gpus_missing_for(&self, duration: Duration) -> String {
        let settings = &self.driver.settings.agent;
        let had_driver = discovery::is_driver_loaded(settings);
        let mut changes = self.driver.changes.subscribe();
        let mut since = Instant::now();
        loop {
            let _ = changes.changed().await;
            let supervisor = self.driver.supervisor.lock();
            let reason = supervisor.hardware().filter(|_| supervisor.is_empty()).and_then(|(hardware, error)| {
                let has_come = !had_driver && hardware.gpus.is_empty() && discovery::is_driver_loaded(settings);
                error.or(has_come.then_some("the driver was installed after this container was created"))
            });
            match reason {
                Some(reason) if since.elapsed() > duration => return reason.into(),
                Some(_) => {}
                None => since = Instant::now(),
            }
        }
    }

    /// Returns when no process of any engine is left.
    pub async fn stop_engines(mut self) {
        // The controller would take what follows for failures, and place replacements here.
        self.link.shutdown().await;
        self.driver.close().await;
        self.tasks.shutdown().await;
    }
}
