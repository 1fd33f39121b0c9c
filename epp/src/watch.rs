//! Keeps the dispatcher's routes in step with the controller. Losing the controller changes nothing.

use std::{
    convert::Infallible,
    path::PathBuf,
    sync::Arc,
    time::{Duration, SystemTime},
};

use futures_util::Stream;
use llmgw_epp_core::dispatch::Load;
use llmgw_proto::{
    MAX_SNAPSHOT_BYTES, Malformed, tls,
    transport::{Address, ConnectError, root_cause},
    v1::{ActiveBand, ModelLoad, PickerReport, RouteSnapshot, routes_client::RoutesClient},
};
use prost::Message;
use tokio::sync::watch;
use tonic::transport::Channel;
use tracing::{debug, info, warn};

use crate::{hub::Hub, insight, prober::Probers, resolver::Resolver, saved::Saved};

pub(crate) const RECONNECT_DELAY: Duration = Duration::from_millis(500);
/// A band or a model that wakes is reported at once. This is how soon a change in load is.
const REPORT_INTERVAL: Duration = Duration::from_secs(2);
/// While the controller may be waiting for a replica to be left, or to come back.
const WATCH_INTERVAL: Duration = Duration::from_millis(250);
const SCRAPES_PER_LOOKUP: u32 = 5;

#[derive(Default)]
struct Latest {
    snapshot: Option<Arc<RouteSnapshot>>,
    /// The controller vouches for the snapshot at this moment.
    is_current: bool,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum WatchError {
    #[error(transparent)]
    Connect(#[from] ConnectError),
    #[error("{}", root_cause(.0))]
    Call(#[from] tonic::Status),
    #[error(transparent)]
    Malformed(#[from] Malformed),
    #[error("the controller ended the watch")]
    Ended,
    #[error("its epoch is older than that of a controller before it")]
    Stale,
}

pub(crate) async fn follow(hub: Arc<Hub>, controller: Address, state_dir: Option<PathBuf>) {
    let cache = state_dir.as_deref().map(|directory| Saved::new(directory, "routes"));
    let saved = match &cache {
        Some(cache) => cache.load(hub.settings.routing.endpoint_cache_max_age).await,
        None => None,
    };
    let (sender, receiver) =
        watch::channel(Latest { snapshot: saved.map(|(routes, _)| Arc::new(routes)), is_current: false });
    tokio::join!(stay_connected(&hub, &controller, &sender), apply(hub.clone(), receiver, cache));
}

async fn stay_connected(hub: &Arc<Hub>, controller: &Address, latest: &watch::Sender<Latest>) {
    let (mut epoch, mut logged) = (0, None);
    loop {
        let Err(error) = receive(hub, controller, latest, &mut epoch).await;
        let error = error.to_string();
        let was_current = latest.send_if_modified(|latest| std::mem::take(&mut latest.is_current));
        if was_current || logged.as_ref() != Some(&error) {
            warn!(%controller, error, "no controller; keeping the last routes and trying again");
        }
        logged = Some(error);
        tokio::time::sleep(RECONNECT_DELAY).await;
    }
}

async fn receive(
    hub: &Arc<Hub>,
    controller: &Address,
    latest: &watch::Sender<Latest>,
    epoch: &mut u64,
) -> Result<Infallible, WatchError> {
    let channel = controller.connect(hub.settings.tls.as_ref()).await?;
    tokio::select! {
        biased;
        never = insight::attend(hub, channel.clone()) => match never {},
        ended = watch_routes(hub, controller, channel, latest, epoch) => ended,
    }
}

async fn watch_routes(
    hub: &Arc<Hub>,
    controller: &Address,
    channel: Channel,
    latest: &watch::Sender<Latest>,
    epoch: &mut u64,
) -> Result<Infallible, WatchError> {
    let mut client = RoutesClient::new(channel).max_decoding_message_size(MAX_SNAPSHOT_BYTES);
    let mut snapshots = client
        .watch(tls::call(reports(hub.clone()), hub.settings.tls.as_ref()).await.map_err(ConnectError::from)?)
        .await?
        .into_inner();
    while let Some(snapshot) = snapshots.message().await? {
        if snapshot.epoch < *epoch {
            return Err(WatchError::Stale);
        }
        *epoch = snapshot.epoch;
        let previous = latest.send_replace(Latest { snapshot: Some(Arc::new(snapshot)), is_current: true });
        if !previous.is_current {
            info!(%controller, "watching routes");
        }
    }
    Err(WatchError::Ended)
}

pub(crate) fn picker_name() -> String {
    format!("{}/{}", rustix::system::uname().nodename().to_string_lossy(), std::process::id())
}

fn reports(hub: Arc<Hub>) -> impl Stream<Item = PickerReport> {
    let picker_name = picker_name();
    async_stream::stream! {
        let mut last = None;
        loop {
            let report = PickerReport { picker_name: picker_name.clone(), ..report(&hub) };
            let is_watched = !(report.lingering.is_empty() && report.ejected.is_empty());
            if last.replace(report.clone()).as_ref() != Some(&report) {
                yield report;
            }
            let _ = tokio::time::timeout(if is_watched { WATCH_INTERVAL } else { REPORT_INTERVAL }, hub.report_due.notified()).await;
        }
    }
}

fn report(hub: &Hub) -> PickerReport {
    // Read first: routes that are applied meanwhile must not be vouched for by an older list of replicas in use.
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
        loads: loads
            .map(|(model, Load { sequences, answers, misses })| ModelLoad {
                model: model.to_string(),
                sequences,
                answers,
                misses,
            })
            .collect(),
        ..PickerReport::default()
    }
}

async fn apply(hub: Arc<Hub>, mut latest: watch::Receiver<Latest>, mut cache: Option<Saved>) {
    let (mut resolver, mut probers) = (Resolver::default(), Probers::new(hub.clone()));
    let mut lookups = tokio::time::interval(hub.settings.routing.scrape_interval * SCRAPES_PER_LOOKUP);
    lookups.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
    let mut applied = None;
    loop {
        let only_new = tokio::select! {
            _ = lookups.tick() => false,
            _ = latest.changed() => true,
        };
        let (snapshot, is_current) = {
            let latest = latest.borrow_and_update();
            (latest.snapshot.clone(), latest.is_current)
        };
        hub.metrics.controller_connected.set(is_current.into());
        let Some(snapshot) = snapshot else { continue };
        resolver.resolve(&snapshot, only_new).await;
        let table = resolver.table(&snapshot, &hub.settings.admission);
        if applied.as_ref() != Some(&table) {
            hub.gate.iter().for_each(|gate| gate.apply(&table));
            hub.dispatch(|dispatcher, now| dispatcher.apply(table.clone(), now));
            probers.reconcile();
            hub.refresh_readiness();
            debug!(version = snapshot.version, "routes applied");
        }
        let routes = (snapshot.epoch, snapshot.generation);
        if std::mem::replace(&mut *hub.applied.lock(), routes) != routes {
            hub.report_due.notify_one();
        }
        hub.metrics.live_pickers.set(table.pickers.into());
        hub.metrics.forget_all_but(&table);
        applied = Some(table);
        // Saving again also renews the file's age.
        if let Some(cache) = cache.as_mut().filter(|_| is_current) {
            cache.save(SystemTime::now(), move || snapshot.encode_to_vec()).await;
        }
    }
}
