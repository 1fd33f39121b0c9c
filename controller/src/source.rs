//! The `Source` trait, which provides resources from files or from Kubernetes, and the task that applies its changes.

use std::collections::BTreeMap;

use llmgw_controller_core::{Catalog, tenancy::Note};
use prometheus_client::metrics::gauge::Gauge;
use serde_json::json;

use crate::hub::Hub;

/// The actor in the audit log. Git or the API server's own audit log knows who has edited a resource.
pub(crate) const ACTOR: &str = "resources";

/// Where resources come from.
pub trait Source: Send {
    /// Returns the last valid resources.
    fn catalog(&self) -> Catalog;
    /// Completes when [`Self::catalog`] has changed.
    fn changed(&mut self) -> impl Future<Output = ()> + Send;
    /// A gauge that is 0 while the source is invalid. `None` if each resource reports that in its own status.
    fn validity(&self) -> Option<Gauge> {
        None
    }
}

/// Applies each new catalog from `source` to the fleet, audits the differences, and passes the catalog to `on_change`.
pub(crate) async fn follow(mut source: impl Source, hub: &Hub, on_change: impl Fn(&Catalog)) {
    if let Some(valid) = source.validity() {
        let _ = hub.resources_valid.set(valid);
    }
    let mut before = source.catalog();
    loop {
        source.changed().await;
        let catalog = source.catalog();
        for note in audit_notes(&before, &catalog) {
            hub.tenants.fleet_audit.add(ACTOR, note);
        }
        on_change(&catalog);
        before.clone_from(&catalog);
        hub.change(|fleet, _| fleet.set_catalog(catalog));
    }
}

fn audit_notes(before: &Catalog, after: &Catalog) -> Vec<Note> {
    let models = differences("model", &before.models, &after.models, |model| &model.name);
    let mut pools = differences("pool", &before.pools, &after.pools, |pool| &pool.name);
    pools.retain(|note| !after.rejected_pools.contains(&note.subject));
    [models, pools].concat()
}

fn differences<T: PartialEq>(kind: &str, before: &[T], after: &[T], name_of: fn(&T) -> &str) -> Vec<Note> {
    let note = |verb, name: &str| Note::new(format!("{kind}.{verb}"), name, json!({}));
    let mut gone = BTreeMap::from_iter(before.iter().map(|old| (name_of(old), old)));
    let mut notes = Vec::new();
    for new in after {
        match gone.remove(name_of(new)) {
            None => notes.push(note("create", name_of(new))),
            Some(old) if old != new => notes.push(note("update", name_of(new))),
            Some(_) => {}
        }
    }
    notes.extend(gone.into_keys().map(|name| note("delete", name)));
    notes
}
