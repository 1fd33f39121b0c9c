//! One task for each replica checks its health and reads its metrics.

use std::{collections::HashMap, sync::Arc, time::Duration};

use bytes::Bytes;
use http::StatusCode;
use llmgw_epp_core::{
    adapter::ModelList,
    dispatch::{Probe, ReplicaId, ReplicaSpec},
    scrape::{self, MissingMetric, NO_METRICS, Scrape},
};
use llmgw_proto::exit_on_panic;
use tokio::{sync::Notify, time::sleep};
use tokio_util::task::AbortOnDropHandle;
use tracing::{info, warn};

use crate::{engine_call::EngineCallError, hub::Hub, kv_feed};

/// A busy llama.cpp can take over a second to answer.
const MIN_TIMEOUT: Duration = Duration::from_secs(2);
/// Probes that are requested early are still at least the scrape interval divided by this apart, because a scrape costs
/// vLLM 10 ms.
const MIN_GAP_DIVISOR: u32 = 8;

#[derive(Debug, thiserror::Error)]
enum ProbeError {
    #[error(transparent)]
    Call(#[from] EngineCallError),
    #[error("{NO_METRICS}")]
    Unpublished,
    #[error("the metrics page answers {0}")]
    Status(StatusCode),
    #[error(transparent)]
    Contract(#[from] MissingMetric),
}

/// The tasks that probe replicas and follow their KV events.
pub(crate) struct Probers {
    hub: Arc<Hub>,
    running: HashMap<ReplicaId, AbortOnDropHandle<()>>,
    feeds: HashMap<ReplicaId, AbortOnDropHandle<()>>,
}

impl Probers {
    pub(crate) fn new(hub: Arc<Hub>) -> Self {
        Self { hub, running: HashMap::new(), feeds: HashMap::new() }
    }

    /// Starts and stops probers and followers of KV events, to match the dispatcher's replicas.
    pub(crate) fn reconcile(&mut self) {
        let replicas = self.hub.dispatch(|dispatcher, now| dispatcher.replicas(now));
        self.hub.engines.keep_only(replicas.iter().map(|replica| &*replica.spec));
        let mut old = std::mem::take(&mut self.feeds);
        for replica in replicas.iter().filter(|replica| replica.spec.has_kv_events) {
            let follow = || kv_feed::follow(self.hub.clone(), replica.id, replica.spec.clone());
            let task = old
                .remove(&replica.id)
                .unwrap_or_else(|| AbortOnDropHandle::new(tokio::spawn(exit_on_panic::task(follow()))));
            self.feeds.insert(replica.id, task);
        }
        let mut old = std::mem::take(&mut self.running);
        let mut wakers = self.hub.probers.lock();
        for replica in replicas.into_iter().filter(|replica| replica.spec.provider.is_none()) {
            let task = old.remove(&replica.id).unwrap_or_else(|| {
                let wanted = wakers.entry(replica.id).or_default().clone();
                let prober = Prober { hub: self.hub.clone(), id: replica.id, spec: replica.spec };
                AbortOnDropHandle::new(tokio::spawn(exit_on_panic::task(prober.run(wanted))))
            });
            self.running.insert(replica.id, task);
        }
        wakers.retain(|id, _| !old.contains_key(id));
        self.hub.insight.metrics_errors.lock().retain(|id, _| self.running.contains_key(id));
    }
}

struct Prober {
    hub: Arc<Hub>,
    id: ReplicaId,
    spec: Arc<ReplicaSpec>,
}

impl Prober {
    async fn run(self, wanted: Arc<Notify>) {
        let interval = self.hub.settings.routing.scrape_interval;
        let mut jitter = fastrand::Rng::with_seed(self.hub.clock.now().subsec_nanos().into());
        loop {
            let health = self.get(self.hub.settings.health_path_of(self.spec.engine)).await;
            self.hub.dispatch(|dispatcher, _| {
                for rank in dispatcher.ranks(self.id) {
                    dispatcher.probe_started(rank);
                }
            });
            let (probe, by_rank) = match health {
                Err(EngineCallError::Unreachable) => (Probe::Down, Vec::new()),
                Err(error @ EngineCallError::Credential(_)) => {
                    self.record_metrics_error(Some(&error.into()));
                    (Probe::Down, Vec::new())
                }
                // Only a 5xx other than 501 means down. An engine that lacks the health route, or requires a key for
                // it, has still shown that it is alive.
                Ok((status, _)) if status.is_server_error() && status != StatusCode::NOT_IMPLEMENTED => {
                    (Probe::Down, Vec::new())
                }
                _ => {
                    let scrape = self.scrape().await;
                    self.record_metrics_error(scrape.as_ref().err());
                    match scrape {
                        Ok(Scrape { whole, ranks }) => (Probe::Scraped(whole), ranks),
                        Err(_) => (if health.is_ok() { Probe::NoMetrics } else { Probe::TimedOut }, Vec::new()),
                    }
                }
            };
            let is_asked = self.hub.dispatch(|dispatcher, now| dispatcher.wants_listing(self.id, probe, now));
            let listing = if is_asked { self.list_models().await } else { None };
            self.hub.dispatch(|dispatcher, now| {
                if matches!(probe, Probe::Scraped(_)) {
                    dispatcher.count_ranks(self.id, by_rank.len(), now);
                }
                let ranks = dispatcher.ranks(self.id);
                for (index, &id) in ranks.iter().enumerate() {
                    let own_stats = by_rank.get(index).filter(|_| ranks.len() > 1);
                    let probe = own_stats.copied().map_or(probe, Probe::Scraped);
                    match &listing {
                        Some(listing) => dispatcher.listed(id, probe, listing, now),
                        None => dispatcher.probed(id, probe, now),
                    }
                    if is_asked {
                        dispatcher.context_listed(id, listing.as_ref(), now);
                    }
                }
            });
            self.hub.probe_ended.notify_waiters();

            let min_gap = interval / MIN_GAP_DIVISOR;
            sleep(min_gap).await;
            let rest = interval.mul_f64(0.9 + 0.2 * jitter.f64()) - min_gap;
            let _ = tokio::time::timeout(rest, wanted.notified()).await;
        }
    }

    async fn list_models(&self) -> Option<ModelList> {
        ModelList::read(&self.get(ModelList::ROUTE).await.ok()?.1)
    }

    fn record_metrics_error(&self, error: Option<&ProbeError>) {
        let replica = &*self.spec.name;
        let errors = &self.hub.insight.metrics_errors;
        let before = match error {
            Some(error) => errors.lock().insert(self.id, error.to_string()),
            None => errors.lock().remove(&self.id),
        };
        match (before.is_some(), error) {
            (false, Some(error)) => warn!(replica, %error, "metrics cannot be read; scheduling by local counts"),
            (true, None) => info!(replica, "metrics can be read again"),
            _ => {}
        }
    }

    async fn scrape(&self) -> Result<Scrape, ProbeError> {
        let settings = &self.hub.settings;
        match self.get(settings.metrics_path_of(self.spec.engine)).await? {
            (StatusCode::OK, body) => {
                Ok(scrape::parse_ranks(&String::from_utf8_lossy(&body), &settings.metrics_of(self.spec.engine))?)
            }
            (StatusCode::NOT_FOUND, _) => Err(ProbeError::Unpublished),
            (status, _) => Err(ProbeError::Status(status)),
        }
    }

    async fn get(&self, path: &str) -> Result<(StatusCode, Bytes), EngineCallError> {
        let settings = &self.hub.settings;
        let time_limit = settings.timeouts.connect + settings.routing.scrape_interval.max(MIN_TIMEOUT);
        self.hub.engines.fetch(&self.spec, path, None, time_limit).await
    }
}
