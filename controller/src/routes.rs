//! The gRPC service from which pickers get their routes.

use std::{
    collections::{BTreeMap, BTreeSet},
    pin::Pin,
    sync::Arc,
};

use llmgw_controller_core::{Catalog, Model};
use llmgw_proto::v1::{
    ActiveBand, Endpoint, ModelRoute, PickerReport, RouteSnapshot,
    routes_server::{Routes, RoutesServer},
};
use parking_lot::Mutex;
use prometheus_client::{metrics::gauge::Gauge, registry::Registry};
use tokio::sync::watch;
use tokio_stream::Stream;
use tokio_util::sync::CancellationToken;
use tonic::{Request, Response, Status, Streaming};
use tracing::info;

#[derive(Clone)]
pub(crate) struct Publisher {
    snapshot: Arc<watch::Sender<RouteSnapshot>>,
    /// How many pickers report each model and band as active.
    reports: Arc<Mutex<BTreeMap<(String, String), u32>>>,
    pickers: Gauge,
}

impl Publisher {
    pub(crate) fn new(catalog: &Catalog, registry: &mut Registry) -> Self {
        let publisher =
            Self { snapshot: Arc::new(watch::Sender::default()), reports: Arc::default(), pickers: Gauge::default() };
        registry.register("llmgw_pickers_connected", "Pickers that are watching routes", publisher.pickers.clone());
        publisher.publish(catalog);
        publisher
    }

    pub(crate) fn publish(&self, catalog: &Catalog) {
        self.change(|snapshot| snapshot.models = catalog.models.iter().map(route_of).collect());
    }

    pub(crate) fn services(&self, stop: CancellationToken) -> tonic::service::Routes {
        tonic::service::Routes::new(RoutesServer::new(Service { publisher: self.clone(), stop }))
    }

    fn change(&self, change: impl FnOnce(&mut RouteSnapshot)) {
        self.snapshot.send_modify(|snapshot| {
            change(snapshot);
            snapshot.version += 1;
            self.pickers.set(snapshot.live_pickers.into());
        });
    }
}

fn route_of(model: &Model) -> ModelRoute {
    let endpoints = model.endpoints.iter().map(|endpoint| Endpoint {
        name: endpoint.name.clone(),
        host: endpoint.host.clone(),
        port: endpoint.port.into(),
        engine: endpoint.engine.name().to_owned(),
        pool: endpoint.pool.clone(),
        max_concurrency: endpoint.max_concurrency.unwrap_or(0),
        priority: endpoint.priority,
        weight: endpoint.weight,
    });
    ModelRoute {
        served_name: model.served_name.clone(),
        aliases: model.aliases.clone(),
        fallbacks: model.fallbacks.clone(),
        routing_profile: model.routing_profile.clone().unwrap_or_default(),
        endpoints: endpoints.collect(),
    }
}

/// Counts a picker as live for as long as its stream is.
struct Presence {
    publisher: Publisher,
    picker: String,
    active: BTreeSet<(String, String)>,
}

impl Presence {
    fn announce(publisher: Publisher, picker: String) -> Self {
        publisher.change(|snapshot| snapshot.live_pickers += 1);
        info!(picker, "picker connected");
        Self { publisher, picker, active: BTreeSet::new() }
    }

    fn report(&mut self, bands: Vec<ActiveBand>) {
        let active = bands.into_iter().map(|active| (active.model, active.band)).collect();
        let mut reports = self.publisher.reports.lock();
        for old in std::mem::replace(&mut self.active, active) {
            reports.entry(old).and_modify(|count| *count -= 1);
        }
        self.active.iter().for_each(|new| *reports.entry(new.clone()).or_default() += 1);
        reports.retain(|_, count| *count > 0);
        let union: Vec<_> = reports.keys().cloned().map(|(model, band)| ActiveBand { model, band }).collect();
        if self.publisher.snapshot.borrow().active_bands != union {
            self.publisher.change(|snapshot| snapshot.active_bands = union);
        }
    }
}

impl Drop for Presence {
    fn drop(&mut self) {
        self.report(Vec::new());
        self.publisher.change(|snapshot| snapshot.live_pickers -= 1);
        info!(picker = self.picker, "picker disconnected");
    }
}

struct Service {
    publisher: Publisher,
    stop: CancellationToken,
}

#[tonic::async_trait]
impl Routes for Service {
    type WatchStream = Pin<Box<dyn Stream<Item = Result<RouteSnapshot, Status>> + Send>>;

    async fn watch(&self, request: Request<Streaming<PickerReport>>) -> Result<Response<Self::WatchStream>, Status> {
        let mut reports = request.into_inner();
        let first = reports.message().await?.ok_or_else(|| Status::invalid_argument("a watch opens with a report"))?;
        let mut presence = Presence::announce(self.publisher.clone(), first.picker_name);
        presence.report(first.active_bands);
        let stop = self.stop.clone();
        Ok(Response::new(Box::pin(async_stream::stream! {
            let mut snapshots = presence.publisher.snapshot.subscribe();
            snapshots.mark_changed();
            loop {
                tokio::select! {
                    // Pickers that leave with us must not be announced to the others as gone.
                    biased;
                    () = stop.cancelled() => break,
                    _ = snapshots.changed() => {
                        let snapshot = snapshots.borrow_and_update().clone();
                        yield Ok(snapshot);
                    }
                    report = reports.message() => match report {
                        Ok(Some(report)) => presence.report(report.active_bands),
                        _ => break,
                    },
                }
            }
        })))
    }
}
