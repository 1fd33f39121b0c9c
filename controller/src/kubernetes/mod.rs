//! The controller on Kubernetes. One pod leads, and keeps all that it knows of the fleet in the API server.

mod authority;
mod crds;
mod deletions;
mod engine_pods;
mod events;
mod gateways;
mod lease;
mod mirror;
mod nodes;
mod objects;
mod placeholders;
mod source;
mod standby;
mod status;
mod teams;
mod uninstall;
mod watch;
mod webhook;

use std::{
    io,
    net::IpAddr,
    sync::{Arc, OnceLock},
};

pub use crds::definitions;
use kube::Client;
use llmgw_config::Settings;
use llmgw_controller_core::Fleet;
use llmgw_proto::transport::{Address, Connection, Listener};
use prometheus_client::registry::Registry;
use tokio::{sync::mpsc, task::JoinSet};
use tokio_util::sync::CancellationToken;
use tracing::info;
pub use uninstall::uninstall;

use self::{
    lease::Election,
    mirror::Mirror,
    nodes::Nodes,
    objects::{Kind, Objects},
    source::Resources,
    standby::Standby,
};
use crate::{
    OpenError, Source, Store, console,
    hub::{Hub, StateBackend},
    metrics, server,
    tokens::Tokens,
};

/// The most admin API changes that may be queued for the mirror to write to the API server.
const MAX_FLUSHES: usize = 64;

#[derive(Debug, thiserror::Error)]
pub enum ClusterError {
    #[error("this controller has lost its Lease, and must start afresh")]
    Deposed,
    #[error("{0} was written by a newer llmgw")]
    NewerState(String),
    #[error(transparent)]
    Store(#[from] OpenError),
    #[error(transparent)]
    Api(#[from] kube::Error),
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// The options of a [`Candidate`]. All controllers of an installation must listen on the same ports.
pub struct Options {
    pub client: Client,
    pub settings: Arc<Settings>,
    pub store: Store,
    /// This controller's holder identity in the Lease. It must be unique among the running controllers.
    pub identity: String,
    pub pod_address: IpAddr,
    pub admin_port: u16,
}

/// A controller that takes part in leader election, and proxies its callers to the leader until it wins.
pub struct Candidate {
    client: Client,
    settings: Arc<Settings>,
    store: Store,
    election: Election,
    standby: Standby,
    hub: Arc<OnceLock<Arc<Hub>>>,
}

impl Candidate {
    pub fn new(options: Options, registry: &mut Registry) -> Self {
        let Options { client, settings, store, identity, pod_address, admin_port } = options;
        let election = Election::new(client.clone(), &settings.kubernetes, identity, pod_address);
        let hub = Arc::<OnceLock<_>>::default();
        registry.register_collector(Box::new(metrics::Exporter(hub.clone())));
        Self { standby: Standby::new(election.other_leader(), admin_port), client, settings, store, election, hub }
    }

    /// The routes under `/admin`. The caller must guard them.
    pub fn api(&self) -> axum::Router {
        self.standby.api(self.hub.clone())
    }

    /// Returns the readiness check, which passes if this controller leads or knows a leader to proxy to.
    pub fn readiness(&self) -> impl Fn() -> bool + Clone + use<> {
        let hub = self.hub.clone();
        let other_leader = self.election.other_leader();
        move || hub.get().is_some() || other_leader.borrow().is_some()
    }

    /// Serves until `stop` is cancelled or leadership is lost, and then releases the Lease.
    pub async fn run(
        self,
        grpc: Listener,
        webhook: Listener,
        console: Option<Listener>,
        stop: CancellationToken,
    ) -> Result<(), ClusterError> {
        let tokens = Arc::new(Tokens::new(self.client.clone(), &self.settings.kubernetes));
        let serve_grpc = |connection, hub| server::serve(connection, hub, Some(tokens.clone()), stop.clone());
        let elect_and_lead = async {
            let term = self.election.win().await;
            info!(epoch = term.epoch, "leading");
            tokio::select! {
                // A process that was frozen must see that its term is over before it does anything else.
                biased;
                () = self.election.hold(&term) => Err(ClusterError::Deposed),
                led = self.lead(term.epoch) => led,
            }
        };
        let serve_console = async {
            match &console {
                Some(listener) => self.accept(listener, console::serve).await,
                None => std::future::pending().await,
            }
        };
        let ended = tokio::select! {
            () = stop.cancelled() => Ok(()),
            ended = elect_and_lead => ended,
            () = self.accept(&grpc, serve_grpc) => Ok(()),
            () = self.accept(&webhook, webhook::serve) => Ok(()),
            () = serve_console => Ok(()),
        };
        stop.cancel();
        tokio::join!(self.election.resign(), self.store.close());
        ended
    }

    async fn accept<F>(&self, listener: &Listener, serve: impl Fn(Connection, Arc<Hub>) -> F)
    where
        F: Future<Output = ()> + Send + 'static,
    {
        let Address::Tcp { port, .. } = *listener.address() else { return };
        loop {
            let connection = listener.accept().await;
            match self.hub.get() {
                Some(hub) => drop(tokio::spawn(serve(connection, hub.clone()))),
                None => self.standby.proxy_connection(connection, port),
            }
        }
    }

    async fn lead(&self, epoch: u64) -> Result<(), ClusterError> {
        let mut watches = JoinSet::new();
        let settings = &self.settings;
        let objects = Objects::watch(&self.client, &settings.kubernetes, &mut watches).await;
        let mut nodes = Nodes::watch(&self.client, settings, &mut watches).await;
        let engines = engine_pods::watch(&self.client, &settings.kubernetes.models_namespace, &mut watches).await;
        let replicas = objects.kinds[&Kind::Replica].clone();
        let known_replicas = deletions::names(&replicas);
        let checkpoint = objects.checkpoint()?;
        let resources = Resources::new(objects.clone(), settings.clone());
        let (flush, flushes) = mpsc::channel(MAX_FLUSHES);
        let hub = Hub::new(settings.clone(), self.store.clone(), StateBackend::Mirror(flush), |seed, now| {
            let fleet = Fleet::new(settings.controller.clone(), resources.catalog(), Some(checkpoint), seed, now);
            fleet.in_cluster(nodes.current(), epoch)
        })?;
        let hub = self.hub.get_or_init(|| hub);
        let mirror = Mirror::new(self.client.clone(), objects.clone(), resources.declared());
        let follow_nodes = async {
            loop {
                nodes.changed().await;
                hub.change(|fleet, _| fleet.set_cluster_nodes(nodes.current()));
            }
        };
        let run_fleet = async {
            tokio::join!(
                events::record(self.client.clone(), hub, &objects),
                hub.keep_reconciling(),
                crate::source::follow(resources, hub, |_| {}),
                crate::access::run(hub, Some(self.client.clone())),
                teams::follow(self.client.clone(), hub),
                mirror.run(hub, flushes),
                gateways::forget_deleted(self.client.clone(), hub),
                authority::keep_published(self.client.clone(), settings),
                deletions::follow(replicas, known_replicas, hub),
                placeholders::keep(self.client.clone(), engines.clone(), hub),
                engine_pods::delete_strays(self.client.clone(), engines.clone(), hub),
                follow_nodes,
            )
        };
        tokio::select! {
            _ = run_fleet => Ok(()),
            error = hub.tenants.run() => Err(error.into()),
        }
    }
}
