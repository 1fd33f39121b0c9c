//! The controller: makes the fleet match the resources, and tells pickers where each model is served.
//!
//! This crate does the I/O around the logic in `llmgw_controller_core`. Begin with `hub`, which holds the shared state
//! and runs the reconcile loop. `server` serves agents and pickers over gRPC, `api` is the admin API, `console` is the
//! web console, and `store` is the SQL database. [`kubernetes`] adds leader election and the custom resources.

mod access;
mod actor;
mod agents;
mod api;
mod api_router;
mod auth;
mod capacity;
mod console;
mod error;
mod files;
mod handler;
mod http_client;
mod hub;
mod insight;
pub mod kubernetes;
mod metrics;
mod model_route;
mod oidc;
mod passwords;
mod routes;
mod seed;
mod server;
mod source;
mod state;
mod state_file;
mod store;
mod tenancy;
mod tokens;

use std::{
    io,
    path::PathBuf,
    sync::{Arc, OnceLock},
};

pub use files::{Files, read_tree as read_manifest_files};
use llmgw_config::{Problems, Settings};
use llmgw_controller_core::Fleet;
pub use llmgw_controller_core::{Catalog, Checkpoint, Model, tenancy::read_manifest};
use llmgw_proto::transport::Listener;
use prometheus_client::registry::Registry;
pub use source::Source;
pub use state_file::StateFile;
pub use store::{OpenError, Store, StoreError};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use crate::hub::{Hub, StateBackend};

/// Validates the resources under `paths`.
pub fn check(paths: &[PathBuf], settings: &Settings) -> Result<Catalog, Problems> {
    Catalog::from_files(&files::refuse_empty(files::read(paths)?, |_| true)?, settings)
}

/// A standalone controller, without leader election. On Kubernetes there is [`kubernetes::Candidate`].
pub struct Controller<S> {
    hub: Arc<Hub>,
    source: S,
}

impl<S: Source> Controller<S> {
    /// `checkpoint` is what the previous controller saved in `state_file`.
    pub fn new(
        source: S,
        state_file: StateFile,
        checkpoint: Option<Checkpoint>,
        store: Store,
        settings: Arc<Settings>,
        registry: &mut Registry,
    ) -> io::Result<Self> {
        let fleet = |seed, now| Fleet::new(settings.controller.clone(), source.catalog(), checkpoint, seed, now);
        let hub = Hub::new(settings.clone(), store, StateBackend::File(Arc::new(state_file)), fleet)?;
        registry.register_collector(Box::new(metrics::Exporter(Arc::new(OnceLock::from(hub.clone())))));
        Ok(Self { hub, source })
    }

    /// The routes under `/admin/v1`. The caller must guard them.
    pub fn api(&self) -> axum::Router {
        api::for_admin_token(self.hub.clone())
    }

    pub async fn run(
        self,
        listener: Listener,
        console: Option<Listener>,
        stop: CancellationToken,
    ) -> Result<(), OpenError> {
        let serve = async {
            loop {
                tokio::spawn(server::serve(listener.accept().await, self.hub.clone(), None, stop.clone()));
            }
        };
        let serve_console = async {
            while let Some(listener) = &console {
                tokio::spawn(console::serve(listener.accept().await, self.hub.clone()));
            }
        };
        let (teams, declared_teams) = watch::channel(self.source.catalog().teams);
        let ended = tokio::select! {
            () = stop.cancelled() => Ok(()),
            _ = async { tokio::join!(serve, serve_console) } => Ok(()),
            () = source::follow(self.source, &self.hub, |catalog| drop(teams.send_replace(catalog.teams.clone()))) => Ok(()),
            () = access::teams::follow_files(&self.hub, declared_teams) => Ok(()),
            () = access::run(&self.hub, None) => Ok(()),
            () = self.hub.keep_reconciling() => Ok(()),
            error = self.hub.tenants.run() => Err(error),
        };
        stop.cancel();
        self.hub.tenants.store.close().await;
        ended
    }
}
