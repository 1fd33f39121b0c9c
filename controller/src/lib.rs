//! The controller: reads resources, and tells pickers where each model is served.

mod files;
mod routes;

use std::{path::PathBuf, sync::Arc, time::Duration};

use llmgw_config::{Problems, Settings};
use llmgw_controller_core::{Catalog, ResourceFile};
use llmgw_proto::transport::Listener;
use prometheus_client::{
    metrics::{counter::Counter, gauge::Gauge},
    registry::Registry,
};
use tokio_util::sync::CancellationToken;
use tracing::{error, info};

use crate::routes::Publisher;

const POLL_INTERVAL: Duration = Duration::from_millis(250);

/// Validates the resources under `paths`.
pub fn check(paths: &[PathBuf], settings: &Settings) -> Result<Catalog, Problems> {
    Catalog::from_files(&files::read(paths)?, settings)
}

pub struct Controller {
    paths: Arc<[PathBuf]>,
    settings: Arc<Settings>,
    loaded: Vec<ResourceFile>,
    publisher: Publisher,
    valid: Gauge,
    reloads: Counter,
}

impl Controller {
    /// Fails on a mistake in the files: at start there is no last good configuration to fall back on.
    pub fn new(paths: &[PathBuf], settings: Arc<Settings>, registry: &mut Registry) -> Result<Self, Problems> {
        let loaded = files::read(paths)?;
        let publisher = Publisher::new(&Catalog::from_files(&loaded, &settings)?, registry);
        let (valid, reloads) = (Gauge::default(), Counter::default());
        valid.set(1);
        registry.register("llmgw_resources_valid", "0 while the resource files have a mistake", valid.clone());
        registry.register("llmgw_resource_reloads", "Changes to the resource files that were applied", reloads.clone());
        Ok(Self { paths: paths.into(), settings, loaded, publisher, valid, reloads })
    }

    pub async fn run(mut self, listener: Listener, stop: CancellationToken) {
        let services = self.publisher.services(stop.clone());
        let serve = async {
            loop {
                let connection = listener.accept().await;
                tokio::spawn(connection.serve(services.clone(), stop.clone().cancelled_owned()));
            }
        };
        tokio::select! {
            () = stop.cancelled() => {}
            () = serve => {}
            () = self.follow_files() => {}
        }
    }

    /// Polls, because change notifications miss the symlink swaps of a ConfigMap and edits over NFS.
    async fn follow_files(&mut self) {
        let mut judged = Ok(self.loaded.clone());
        let mut previous = judged.clone();
        loop {
            tokio::time::sleep(POLL_INTERVAL).await;
            let paths = self.paths.clone();
            let Ok(current) = tokio::task::spawn_blocking(move || files::read(&paths)).await else { continue };
            // A file that is being written reads differently twice running.
            if current == previous && current != judged {
                judged = current.clone();
                self.reload(current.clone()).await;
            }
            previous = current;
        }
    }

    async fn reload(&mut self, files: Result<Vec<ResourceFile>, Problems>) {
        let settings = self.settings.clone();
        let files = files.and_then(|files| files::refuse_truncated(files, &self.loaded));
        let read = move || files.and_then(|files| Ok((Catalog::from_files(&files, &settings)?, files)));
        let Ok(catalog) = tokio::task::spawn_blocking(read).await else {
            return;
        };
        self.valid.set(catalog.is_ok().into());
        match catalog {
            Ok((catalog, files)) => {
                self.loaded = files;
                self.publisher.publish(&catalog);
                self.reloads.inc();
                info!(models = catalog.models.len(), "resources reloaded");
            }
            Err(problems) => error!(%problems, "resources rejected; the last good ones keep serving"),
        }
    }
}
