//! Builds the picker's reports to the controller about its load and its replicas.

use std::{sync::Arc, time::Duration};

use futures_util::Stream;
use llmgw_epp_core::dispatch::Load;
use llmgw_proto::v1::{ActiveBand, ModelLoad, PickerReport};

use crate::hub::Hub;

/// How soon a change in load is reported. A band or a model that becomes active is reported at once.
const REPORT_INTERVAL: Duration = Duration::from_secs(2);
/// The interval while the controller may be waiting for a replica to drain or recover.
const WATCH_INTERVAL: Duration = Duration::from_millis(250);

pub(crate) fn picker_name() -> String {
    format!("{}/{}", rustix::system::uname().nodename().to_string_lossy(), std::process::id())
}

pub(crate) fn reports(hub: Arc<Hub>) -> impl Stream<Item = PickerReport> {
    let picker_name = picker_name();
    async_stream::stream! {
        let mut last = None;
        loop {
            let report = PickerReport { picker_name: picker_name.clone(), ..report(&hub) };
            let is_watched = !(report.lingering.is_empty() && report.ejected.is_empty());
            if last.replace(report.clone()).as_ref() != Some(&report) {
                yield report;
            }
            let interval = if is_watched { WATCH_INTERVAL } else { REPORT_INTERVAL };
            let _ = tokio::time::timeout(interval, hub.report_due.notified()).await;
        }
    }
}

fn report(hub: &Hub) -> PickerReport {
    // This is read first, so that the report never pairs newer routes with an older list of the replicas in use.
    let (epoch, generation) = *hub.applied.lock();
    let (active, lingering, ejected) =
        hub.dispatch(|dispatcher, now| (dispatcher.active_bands(now), dispatcher.lingering(), dispatcher.ejected(now)));
    let band =
        |(model, band): (Arc<str>, usize)| ActiveBand { model: model.to_string(), band: hub.bands[band].to_string() };
    let loads = hub.dispatch(|dispatcher, now| dispatcher.take_loads(now)).into_iter();
    let names = |names: Vec<Arc<str>>| names.iter().map(ToString::to_string).collect();
    let active_bands = active.into_iter().map(band).collect();
    PickerReport {
        active_bands,
        epoch,
        generation,
        lingering: names(lingering),
        ejected: names(ejected),
        serving_as: hub.serving_as.lock().clone(),
        loads: loads.map(|(model, load)| describe(&model, load)).collect(),
        ..PickerReport::default()
    }
}

fn describe(model: &str, load: Load) -> ModelLoad {
    let Load { sequences, answers, misses, kv_replicas, streamed_tokens, streaming_seconds, unloaded_seconds } = load;
    ModelLoad {
        model: model.into(),
        sequences,
        answers,
        misses,
        kv_replicas,
        streamed_tokens,
        streaming_seconds,
        unloaded_seconds,
    }
}
