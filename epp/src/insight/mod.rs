//! Sends statistics to the controller and answers its queries, for the console, `ctl top`, `ctl explain` and `ctl
//! doctor`.

mod envoys;
mod errors;
mod traffic;

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
    time::Duration,
};

pub(crate) use envoys::LoadStatsService;
use llmgw_epp_core::dispatch::{HealthStatus, ReplicaId};
use llmgw_proto::{
    Reconnect, tls,
    v1::{
        EndpointUse, KvCache, LimitUse, PickerMessage, PickerQueryResponse, PickerStats, PoolSaturation, QueueDepth,
        insight_client::InsightClient, picker_message::Kind,
    },
};
use llmgw_tenancy::ScopeId;
use parking_lot::Mutex;
use tokio::{sync::mpsc, time::MissedTickBehavior};
use tonic::transport::Channel;
use tracing::debug;

use self::{errors::Errors, traffic::TrafficStats};
use crate::pipeline::Mode;
use crate::{explain::explain, hub::Hub, report::picker_name, wall_clock, watch::WatchError};

const STATS_INTERVAL: Duration = Duration::from_secs(1);
const RESPONSES_BUFFERED: usize = 16;

/// The statistics and problems that are collected for the controller.
#[derive(Default)]
pub(crate) struct Insight {
    pub(crate) traffic: TrafficStats,
    pub(crate) errors: Errors,
    /// The endpoints that this picker has left out of its route table, each with the reason.
    pub(crate) left_out: Mutex<BTreeSet<(String, &'static str)>>,
    /// Why a replica's metrics cannot be read.
    pub(crate) metrics_errors: Mutex<HashMap<ReplicaId, String>>,
    /// One entry for each Envoy that is connected.
    pub(crate) envoy_versions: Mutex<Vec<String>>,
}

/// Keeps the stream to the controller open. It retries forever, because routing does not depend on it.
pub(crate) async fn keep_reporting(hub: &Arc<Hub>, controller: Channel) -> std::convert::Infallible {
    let mut reconnect = Reconnect::default();
    loop {
        if let Err(error) = run_stream(hub, controller.clone()).await {
            debug!(%error, "statistics cannot be sent to the controller");
        }
        reconnect.back_off().await;
    }
}

async fn run_stream(hub: &Arc<Hub>, controller: Channel) -> Result<(), WatchError> {
    let (responses, mut outgoing) = mpsc::channel(RESPONSES_BUFFERED);
    let task_hub = hub.clone();
    let kind = async_stream::stream! {
        task_hub.insight.traffic.mark_late();
        let mut ticks = tokio::time::interval(STATS_INTERVAL);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            let kind = tokio::select! {
                _ = ticks.tick() => Kind::PickerStats(collect_stats(&task_hub)),
                response = outgoing.recv() => match response {
                    Some(response) => Kind::Answer(response),
                    None => break,
                },
            };
            yield PickerMessage { kind: Some(kind) };
        }
    };
    let call = tls::call(kind, hub.settings.tls.as_ref()).await.map_err(|error| WatchError::Connect(error.into()))?;
    let mut queries = InsightClient::new(controller).attend(call).await?.into_inner();
    while let Some(query) = queries.message().await? {
        let mut response = PickerQueryResponse { id: query.id, ..PickerQueryResponse::default() };
        if query.scope_ids.is_empty() {
            response.json = explain(hub, &query.request_id).and_then(|request| serde_json::to_string(&request).ok());
        } else {
            response.limit_uses = limit_uses(hub, &query.scope_ids);
        }
        let _ = responses.send(response).await;
    }
    Ok(())
}

fn limit_uses(hub: &Hub, scope_ids: &[ScopeId]) -> Vec<LimitUse> {
    let Some(tenancy) = &hub.tenancy else { return Vec::new() };
    let read = |&scope_id: &ScopeId| {
        let used = tenancy.ledger.lock().limit_use(scope_id, wall_clock());
        LimitUse { scope_id, requests: used.requests, tokens: used.tokens, open_requests: used.open_requests }
    };
    scope_ids.iter().map(read).collect()
}

fn collect_stats(hub: &Hub) -> PickerStats {
    let (replicas, queues, pools) =
        hub.dispatch(|dispatcher, now| (dispatcher.replicas(now), dispatcher.queues(), dispatcher.pools(now)));
    let models = hub.dispatch(|dispatcher, now| dispatcher.usability(now));
    let context_tokens = hub.dispatch(|dispatcher, _| {
        let known = |(model, _): &(Arc<str>, bool)| Some((model.to_string(), dispatcher.context_tokens(model)?));
        models.iter().filter_map(known).collect()
    });
    let left_out = hub.insight.left_out.lock().clone().into_iter().map(|(name, reason)| EndpointUse {
        name,
        is_ejected: true,
        ejection: reason.into(),
        ..EndpointUse::default()
    });
    let errors = hub.insight.metrics_errors.lock();
    let endpoints = replicas.iter().map(|replica| EndpointUse {
        name: replica.spec.name.to_string(),
        inflight: replica.inflight,
        slots: replica.slots,
        is_ejected: replica.health_status == HealthStatus::Ejected,
        ejection: replica.ejection_reason.unwrap_or_default().into(),
        metrics_error: errors.get(&replica.id).cloned(),
    });
    let queues = queues.iter().filter(|queue| queue.depth > 0).map(|queue| QueueDepth {
        model: queue.model.to_string(),
        band: hub.bands[queue.band].to_string(),
        depth: queue.depth as u64,
    });
    let pools = pools.iter().map(|pool| PoolSaturation {
        model: pool.model.to_string(),
        pool: pool.pool.to_string(),
        saturation: pool.saturation,
    });
    let caches = hub.dispatch(|dispatcher, now| dispatcher.caches(now)).into_iter().map(|cache| KvCache {
        model: cache.model.to_string(),
        working_set_tokens: cache.working_set_tokens(),
        capacity_tokens: cache.capacity_tokens,
        held_conversations: cache.held_conversations,
    });
    let tenancy = hub.tenancy.as_deref();
    PickerStats {
        picker_name: picker_name(),
        version: env!("CARGO_PKG_VERSION").into(),
        queues: queues.collect(),
        pools: pools.collect(),
        caches: caches.filter(|cache| cache.capacity_tokens > 0).collect(),
        longest_waits: hub.history.longest_waits(hub.clock.now()),
        endpoints: endpoints
            .filter(|replica| replica.inflight > 0 || replica.is_ejected || replica.metrics_error.is_some())
            .chain(left_out)
            .collect(),
        errors: hub.insight.errors.take(),
        context_tokens,
        traffic: hub.insight.traffic.take(),
        envoy_versions: hub.insight.envoy_versions.lock().clone(),
        is_extension: hub.mode != Mode::OwnEnvoy,
        has_auth: tenancy.is_some(),
        reaches_redis: tenancy
            .filter(|_| !hub.settings.redis.urls.is_empty())
            .map(|tenancy| !tenancy.limiter.is_degraded()),
        usage_waiting_bytes: tenancy.map_or(0, |tenancy| tenancy.usage.waiting_bytes()),
        unusable_models: models
            .iter()
            .filter(|(_, is_usable)| !is_usable)
            .map(|(model, _)| model.to_string())
            .collect(),
        is_journal_failing: tenancy.is_some_and(|tenancy| tenancy.usage.is_journal_failing()),
        usage_damaged_bytes: tenancy.map_or(0, |tenancy| tenancy.usage.damaged_bytes()),
        usage_dropped: tenancy.map_or(0, |tenancy| tenancy.usage.dropped()),
    }
}
