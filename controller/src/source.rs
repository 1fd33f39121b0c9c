//! The `Source` trait, which provides resources from files or from Kubernetes, and the task that applies its changes.

use std::collections::BTreeMap;

use llmgw_controller_core::{Catalog, tenancy::AuditEvent};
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
        for event in audit_events_between(&before, &catalog) {
            hub.tenants.fleet_audit.add(ACTOR, event);
        }
        on_change(&catalog);
        before.clone_from(&catalog);
        hub.change(|fleet, _| fleet.set_catalog(catalog));
    }
}

fn audit_events_between(before: &Catalog, after: &Catalog) -> Vec<AuditEvent> {
    let models = differences("model", &before.models, &after.models, |model| &model.name);
    let mut pools = differences("pool", &before.pools, &after.pools, |pool| &pool.name);
    pools.retain(|event| !after.rejected_pools.contains(&event.subject));
    [models, pools].concat()
}

fn differences<T: PartialEq>(kind: &str, before: &[T], after: &[T], name_of: fn(&T) -> &str) -> Vec<AuditEvent> {
    let event = |verb, name: &str| AuditEvent::new(format!("{kind}.{verb}"), name, json!({}));
    let mut gone = BTreeMap::from_iter(before.iter().map(|old| (name_of(old), old)));
    let mut audit_events = Vec::new();
    for new in after {
        match gone.remove(name_of(new)) {
            None => audit_events.push(event("create", name_of(new))),
            Some(old) if old != new => audit_events.push(event("update", name_of(new))),
            Some(_) => {}
        }
    }
    audit_events.extend(gone.into_keys().map(|name| event("delete", name)));
    audit_events
}
