//! The gRPC service from which pickers get their routes.

use std::{pin::Pin, sync::Arc};

use llmgw_controller_core::PickerReport as CoreReport;
use llmgw_fleet::Load;
use llmgw_proto::{
    tls::Role,
    v1::{ActiveBand, ModelLoad, PickerReport, RouteSnapshot, routes_server::Routes},
};
use tokio_stream::Stream;
use tokio_util::sync::CancellationToken;
use tonic::{Request, Response, Status, Streaming};
use tracing::info;

use crate::{auth::Caller, hub::Hub, state::publisher::Active};

/// The upper bound on each value in a load report. It is far above any real value.
const MAX_LOAD: f64 = 1e12;

/// Counts a picker as live for as long as its stream is open.
struct PickerConnection {
    hub: Arc<Hub>,
    id: u64,
    picker: String,
    active: Active,
}

impl PickerConnection {
    fn announce(hub: Arc<Hub>, picker: String) -> Self {
        hub.publisher.snapshot.send_modify(|snapshot| snapshot.live_pickers += 1);
        info!(picker, "picker connected");
        Self { id: hub.new_id(), hub, picker, active: Active::new() }
    }

    fn report(&mut self, report: PickerReport) {
        self.set_active(report.active_bands);
        let generation = if report.epoch == self.hub.epoch { report.generation } else { 0 };
        let report = CoreReport {
            serving_as: Some(report.serving_as).filter(|name| !name.is_empty()),
            generation,
            lingering: report.lingering.into_iter().collect(),
            ejected: report.ejected.into_iter().collect(),
            loads: report.loads.into_iter().filter_map(load_of).collect(),
        };
        self.hub.apply_report(|fleet, _| fleet.picker_reported(self.id, report));
    }

    fn set_active(&mut self, bands: Vec<ActiveBand>) {
        let active = bands.into_iter().map(|active| (active.model, active.band)).collect();
        self.hub.publisher.replace_active(&self.active, &active);
        self.active = active;
    }
}

/// Returns `None` if a value is out of range.
fn load_of(load: ModelLoad) -> Option<(String, Load)> {
    let ModelLoad {
        model,
        sequences,
        answers,
        misses,
        kv_replicas,
        streamed_tokens,
        streaming_seconds,
        unloaded_seconds,
    } = load;
    let values = [sequences, answers, misses, kv_replicas, streamed_tokens, streaming_seconds, unloaded_seconds];
    let load = Load { sequences, answers, misses, kv_replicas, streamed_tokens, streaming_seconds, unloaded_seconds };
    values.iter().all(|value| (0.0..=MAX_LOAD).contains(value)).then_some((model, load))
}

impl Drop for PickerConnection {
    fn drop(&mut self) {
        self.hub.change(|fleet, now| fleet.picker_disconnected(self.id, now));
        self.set_active(Vec::new());
        self.hub.publisher.snapshot.send_modify(|snapshot| snapshot.live_pickers -= 1);
        info!(picker = self.picker, "picker disconnected");
    }
}

pub(crate) struct Service {
    pub(crate) hub: Arc<Hub>,
    pub(crate) caller: Caller,
    pub(crate) stop: CancellationToken,
}

#[tonic::async_trait]
impl Routes for Service {
    type WatchStream = Pin<Box<dyn Stream<Item = Result<RouteSnapshot, Status>> + Send>>;

    async fn watch(&self, request: Request<Streaming<PickerReport>>) -> Result<Response<Self::WatchStream>, Status> {
        self.caller.authenticate(Role::Picker, request.metadata()).await?;
        let mut reports = request.into_inner();
        let first = reports.message().await?.ok_or_else(|| Status::invalid_argument("a watch opens with a report"))?;
        let mut connection = PickerConnection::announce(self.hub.clone(), first.picker_name.clone());
        connection.report(first);
        let stop = self.stop.clone();
        Ok(Response::new(Box::pin(async_stream::stream! {
            let mut snapshots = connection.hub.publisher.snapshot.subscribe();
            snapshots.mark_changed();
            loop {
                tokio::select! {
                    // Check `stop` first. Otherwise, at shutdown, a picker could be told that the other pickers have
                    // gone.
                    biased;
                    () = stop.cancelled() => break,
                    _ = snapshots.changed() => {
                        let snapshot = snapshots.borrow_and_update().clone();
                        if snapshot.generation > 0 {
                            yield Ok(snapshot);
                        }
                    }
                    report = reports.message() => match report {
                        Ok(Some(report)) => connection.report(report),
                        _ => break,
                    },
                }
            }
        })))
    }
}
