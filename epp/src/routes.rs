//! Keeps the dispatcher, the probers and the saved copy in step with the latest routes.

use std::{sync::Arc, time::SystemTime};

use futures_util::future::OptionFuture;
use llmgw_proto::v1::RouteSnapshot;
use prost::Message;
use tracing::debug;

use crate::{hub::Hub, prober::Probers, resolver::Resolver, saved::SnapshotFile};

const SCRAPES_PER_LOOKUP: u32 = 5;

#[derive(Default)]
pub(crate) struct LatestRoutes {
    pub(crate) snapshot: Option<Arc<RouteSnapshot>>,
    /// Set while the picker is connected to the controller, so that the snapshot is up to date.
    pub(crate) is_current: bool,
}

pub(crate) async fn apply(hub: Arc<Hub>) {
    let mut latest = hub.routes.subscribe();
    let mut resolver = Resolver::default();
    let mut probers = Probers::new(hub.clone());
    let mut lookups = tokio::time::interval(hub.settings.routing.scrape_interval * SCRAPES_PER_LOOKUP);
    lookups.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
    let mut applied = None;
    loop {
        let known = latest.borrow().snapshot.clone();
        let look_up_again = async {
            lookups.tick().await;
            OptionFuture::from(known.as_ref().map(|known| resolver.resolve(known, false))).await
        };
        // New routes cancel the periodic lookup, so that slow DNS answers about the old routes do not delay them.
        tokio::select! {
            _ = look_up_again => {}
            _ = latest.changed() => {}
        }
        let (snapshot, is_current) = {
            let latest = latest.borrow_and_update();
            (latest.snapshot.clone(), latest.is_current)
        };
        hub.metrics.controller_connected.set(is_current.into());
        let Some(snapshot) = snapshot else { continue };
        resolver.resolve(&snapshot, true).await;
        let table = resolver.table(&snapshot, &hub.settings);
        hub.insight.left_out.lock().clone_from(&resolver.refused);
        if applied.as_ref() != Some(&table) {
            if let Some(tenancy) = &hub.tenancy {
                tenancy.apply(&table);
            }
            hub.dispatch(|dispatcher, now| dispatcher.apply(table.clone(), now));
            probers.reconcile();
            hub.refresh_readiness();
            debug!(generation = snapshot.generation, "routes applied");
        }
        let routes = (snapshot.epoch, snapshot.generation);
        if std::mem::replace(&mut *hub.applied.lock(), routes) != routes {
            hub.report_due.notify_one();
        }
        hub.metrics.live_pickers.set(table.pickers.into());
        hub.metrics.forget_all_but(&table);
        applied = Some(table);
    }
}

/// Loads the saved routes if none have arrived yet, and then saves each update. No other task waits for this one.
pub(crate) async fn keep_saved(hub: &Hub, mut file: SnapshotFile) {
    let routing = &hub.settings.routing;
    if let Some((saved, _)) = file.load(routing.endpoint_cache_max_age).await {
        hub.routes.send_modify(|latest| {
            latest.snapshot.get_or_insert_with(|| Arc::new(saved));
        });
    }
    let mut latest = hub.routes.subscribe();
    let mut last_saved: Option<Arc<RouteSnapshot>> = None;
    loop {
        let current = Some(latest.borrow_and_update())
            .filter(|routes| routes.is_current)
            .and_then(|routes| routes.snapshot.clone());
        if let Some(snapshot) = current {
            if last_saved.as_ref().is_some_and(|saved| Arc::ptr_eq(saved, &snapshot)) && !file.is_failing {
                file.renew(SystemTime::now()).await;
            } else {
                last_saved = Some(snapshot.clone());
                file.save(SystemTime::now(), move || snapshot.encode_to_vec()).await;
            }
        }
        let _ = tokio::time::timeout(routing.scrape_interval * SCRAPES_PER_LOOKUP, latest.changed()).await;
    }
}
