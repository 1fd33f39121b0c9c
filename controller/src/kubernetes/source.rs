//! Models and Pools from the API server.

use std::sync::Arc;

use llmgw_config::Settings;
use llmgw_controller_core::{Catalog, Declared};
use parking_lot::Mutex;

use super::{
    objects::{Kind, Objects, Observed},
    watch::Watched,
};
use crate::Source;

/// An object's uid, with its generation and restart annotation.
type Version = (String, (u64, Option<String>));

pub(super) struct Resources {
    objects: Objects,
    settings: Arc<Settings>,
    declared: Arc<Mutex<Declared>>,
    models: Watched<Observed>,
    pools: Watched<Observed>,
    followed: Vec<Version>,
}

impl Resources {
    pub(super) fn new(objects: Objects, settings: Arc<Settings>) -> Self {
        let [models, pools] = [Kind::Model, Kind::Pool].map(|kind| objects.kinds[&kind].clone());
        Self { objects, settings, declared: Arc::default(), models, pools, followed: Vec::new() }
    }

    /// The validation results of the Models and Pools from which the latest catalog was built.
    pub(super) fn declared(&self) -> Arc<Mutex<Declared>> {
        self.declared.clone()
    }

    /// The versions of all Models and Pools. Writing a status does not change them.
    fn versions(&self) -> Vec<Version> {
        let models = self.models.borrow();
        let pools = self.pools.borrow();
        models.values().chain(pools.values()).map(|seen| (seen.object.uid.clone(), seen.object.version())).collect()
    }
}

impl Source for Resources {
    fn catalog(&self) -> Catalog {
        let models = self.models.borrow().clone();
        let pools = self.pools.borrow().clone();
        let in_namespace = models.values().filter(|seen| seen.namespace.as_ref() == Some(&self.objects.namespace));
        let models = in_namespace.map(|seen| &seen.object);
        let pools = pools.values().map(|seen| &seen.object);
        self.declared.lock().update(models, pools, |name| self.objects.accepted_model(name), &self.settings)
    }

    async fn changed(&mut self) {
        while self.versions() == self.followed {
            tokio::select! {
                Ok(()) = self.models.changed() => {}
                Ok(()) = self.pools.changed() => {}
                else => std::future::pending().await,
            }
        }
        self.followed = self.versions();
    }
}
