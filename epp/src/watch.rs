//! Keeps the dispatcher's routes in step with the controller. Losing the controller changes nothing.

use std::{convert::Infallible, path::PathBuf, sync::Arc, time::Duration};

use futures_util::Stream;
use llmgw_proto::{
    MAX_SNAPSHOT_BYTES,
    transport::Address,
    v1::{ActiveBand, PickerReport, RouteSnapshot, routes_client::RoutesClient},
};
use tokio::sync::watch;
use tracing::{debug, info, warn};

use crate::{hub::Hub, prober::Probers, resolver::Resolver, route_cache::RouteCache};

const RECONNECT_DELAY: Duration = Duration::from_millis(500);
/// A band that wakes is reported at once. This is how soon one that has gone idle is.
const REPORT_INTERVAL: Duration = Duration::from_secs(10);
const SCRAPES_PER_LOOKUP: u32 = 5;

#[derive(Default)]
struct Latest {
    snapshot: Option<Arc<RouteSnapshot>>,
    /// The controller vouches for the snapshot at this moment.
    is_current: bool,
}

#[derive(Debug, thiserror::Error)]
enum WatchError {
    #[error("cannot connect")]
    Connect(#[from] tonic::transport::Error),
    #[error("{}", .0.message())]
    Call(#[from] tonic::Status),
    #[error("the controller ended the watch")]
    Ended,
}

pub(crate) async fn follow(hub: Arc<Hub>, controller: Address, state_dir: Option<PathBuf>) {
    let cache = state_dir.as_deref().map(RouteCache::in_directory);
    let saved = match &cache {
        Some(cache) => cache.load(hub.settings.routing.endpoint_cache_max_age).await,
        None => None,
    };
    let (sender, receiver) = watch::channel(Latest { snapshot: saved.map(Arc::new), is_current: false });
    tokio::join!(stay_connected(&hub, &controller, &sender), apply(hub.clone(), receiver, cache));
}

async fn stay_connected(hub: &Arc<Hub>, controller: &Address, latest: &watch::Sender<Latest>) {
    let mut is_first_try = true;
    loop {
        let Err(error) = receive(hub, controller, latest).await;
        let was_current = latest.send_if_modified(|latest| std::mem::take(&mut latest.is_current));
        if was_current | std::mem::take(&mut is_first_try) {
            warn!(%controller, %error, "no controller; keeping the last routes and trying again");
        }
        tokio::time::sleep(RECONNECT_DELAY).await;
    }
}

async fn receive(
    hub: &Arc<Hub>,
    controller: &Address,
    latest: &watch::Sender<Latest>,
) -> Result<Infallible, WatchError> {
    let mut client = RoutesClient::new(controller.connect().await?).max_decoding_message_size(MAX_SNAPSHOT_BYTES);
    let mut snapshots = client.watch(reports(hub.clone())).await?.into_inner();
    while let Some(snapshot) = snapshots.message().await? {
        let previous = latest.send_replace(Latest { snapshot: Some(Arc::new(snapshot)), is_current: true });
        if !previous.is_current {
            info!(%controller, "watching routes");
        }
    }
    Err(WatchError::Ended)
}

fn reports(hub: Arc<Hub>) -> impl Stream<Item = PickerReport> {
    let picker_name = format!("{}/{}", rustix::system::uname().nodename().to_string_lossy(), std::process::id());
    async_stream::stream! {
        loop {
            let active = hub.dispatch(|dispatcher, now| dispatcher.active_bands(now)).into_iter();
            let active_bands = active.map(|(model, band)| ActiveBand { model: model.to_string(), band: hub.bands[band].to_string() });
            yield PickerReport { picker_name: picker_name.clone(), active_bands: active_bands.collect() };
            let _ = tokio::time::timeout(REPORT_INTERVAL, hub.band_activated.notified()).await;
        }
    }
}

async fn apply(hub: Arc<Hub>, mut latest: watch::Receiver<Latest>, mut cache: Option<RouteCache>) {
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
            hub.dispatch(|dispatcher, now| dispatcher.apply(table.clone(), now));
            probers.reconcile();
            hub.ready.send_modify(|ready| *ready = !hub.open_requests.is_closed());
            debug!(version = snapshot.version, "routes applied");
        }
        hub.metrics.live_pickers.set(table.pickers.into());
        hub.metrics.forget_all_but(&table);
        applied = Some(table);
        // Saving again also renews the file's age.
        if let Some(cache) = cache.as_mut().filter(|_| is_current) {
            cache.save(&snapshot).await;
        }
    }
}
