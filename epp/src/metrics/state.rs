//! Gauges are read from the dispatcher at each scrape, so they cannot drift from it.

use std::fmt;

use llmgw_epp_core::dispatch::{CacheStatus, HealthStatus, ReplicaStatus};
use prometheus_client::{
    encoding::{DescriptorEncoder, NoLabelSet},
    metrics::MetricType,
};

use crate::{hub::Hub, tenancy::Tenancy, traces::ExportStats};

type Labels<'a> = Vec<(&'static str, &'a str)>;
type PerModel = (&'static str, &'static str, fn(&CacheStatus) -> u64);
type PerReplica = (&'static str, &'static str, fn(&ReplicaStatus) -> Option<f64>);

const PER_REPLICA: [PerReplica; 8] = [
    (
        "llmgw_precise_index_used",
        "1 while the replica's KV events decide what it has, and 0 while the estimate does",
        |replica| replica.spec.has_kv_events.then(|| replica.precise_blocks.is_some().into()),
    ),
    ("llmgw_precise_index_blocks", "Blocks that the replica has reported", |replica| {
        replica.precise_blocks.map(|blocks| blocks as f64)
    }),
    ("llmgw_prefix_index_blocks", "Prompt blocks that the replica is thought to have", |replica| {
        Some(replica.indexed_blocks as f64)
    }),
    ("llmgw_endpoint_inflight", "Sequences that this picker has at the replica", |replica| {
        Some(replica.inflight.into())
    }),
    ("llmgw_endpoint_slots", "Sequences that the replica runs at once, where known", |replica| {
        replica.slots.map(f64::from)
    }),
    ("llmgw_endpoint_score", "The replica's score in its latest pick", |replica| Some(replica.scores.total)),
    ("llmgw_endpoint_metrics_stale", "1 while the replica's metrics cannot be read", |replica| {
        Some(replica.stale.into())
    }),
    ("llmgw_endpoint_ejected", "1 while the replica is out of rotation", |replica| {
        Some((replica.health_status == HealthStatus::Ejected).into())
    }),
];

const PER_MODEL: [PerModel; 3] = [
    (
        "llmgw_working_set_tokens",
        "Context of running requests, and of conversations that are expected back",
        CacheStatus::working_set_tokens,
    ),
    ("llmgw_kv_capacity_tokens", "Context that the replicas in rotation can keep", |cache| cache.capacity_tokens),
    ("llmgw_held_conversations", "Turns that wait for room in a KV cache", |cache| cache.held_conversations),
];

pub(super) fn encode(hub: &Hub, encoder: &mut DescriptorEncoder<'_>) -> fmt::Result {
    let (replicas, queues, pools, held_bytes) = hub.dispatch(|dispatcher, now| {
        (dispatcher.replicas(now), dispatcher.queues(), dispatcher.pools(now), dispatcher.held_bytes())
    });
    for (name, help, value) in PER_REPLICA {
        let series =
            replicas.iter().filter_map(|replica| Some((vec![("replica", &*replica.spec.name)], value(replica)?)));
        gauge(encoder, name, help, series)?;
    }
    let by_scorer = replicas.iter().flat_map(|replica| {
        replica
            .scores
            .by_scorer()
            .map(|(scorer, value)| (vec![("scorer", scorer), ("replica", &*replica.spec.name)], value.into()))
    });
    gauge(encoder, "llmgw_scorer_value", "Each scorer's rating in the replica's latest pick", by_scorer)?;
    let depths = queues
        .iter()
        .map(|queue| (vec![("band", &*hub.bands[queue.band]), ("model", &*queue.model)], queue.depth as f64));
    gauge(encoder, "llmgw_admission_queue_depth", "Requests in the queue", depths)?;
    let models = hub.dispatch(|dispatcher, now| dispatcher.usability(now));
    let usable = models.iter().map(|(model, is_usable)| (vec![("model", &**model)], f64::from(*is_usable)));
    gauge(encoder, "llmgw_model_usable", "1 while it has a replica in rotation, or starts one on demand", usable)?;
    let saturations = pools.iter().map(|pool| (vec![("model", &*pool.model), ("pool", &*pool.pool)], pool.saturation));
    gauge(encoder, "llmgw_pool_saturation", "1 when the pool's slots or KV are full", saturations)?;
    let caches = hub.dispatch(|dispatcher, now| dispatcher.caches(now));
    for (name, help, value) in PER_MODEL {
        gauge(encoder, name, help, caches.iter().map(|cache| (vec![("model", &*cache.model)], value(cache) as f64)))?;
    }

    let open = hub.open_requests.len() + hub.unsettled.len();
    for (name, help, value) in [
        ("llmgw_requests_open", "Requests that have arrived and are not yet counted as ended", open as i64),
        ("llmgw_admission_queued_bytes", "Bytes of the bodies that are uploading or queued", held_bytes as i64),
        (
            "llmgw_relay_bytes",
            "Bytes of open relayed requests and their answers, and of answers lately ended for lack of room",
            hub.relay_memory.taken() as i64,
        ),
        ("llmgw_controller_connected", "1 while the picker is watching routes", hub.metrics.controller_connected.get()),
        ("llmgw_live_pickers", "Pickers among which this one divides headroom", hub.metrics.live_pickers.get()),
        (
            "llmgw_peers_heard",
            "Other pickers whose updates this one gets",
            hub.dispatch(|dispatcher, _| dispatcher.peers()) as i64,
        ),
    ] {
        encoder.encode_descriptor(name, help, None, MetricType::Gauge)?.encode_gauge(&value)?;
    }
    if let Some(tracer) = &hub.tracer {
        encode_traces(&tracer.stats, encoder)?;
    }
    encode_exports(hub, encoder)?;
    if let Some(tenancy) = &hub.tenancy {
        encode_tenancy(tenancy, encoder)?;
    }
    Ok(())
}

fn encode_traces(stats: &ExportStats, encoder: &mut DescriptorEncoder<'_>) -> fmt::Result {
    let help = "Sampled traces, by what became of them";
    let mut family = encoder.encode_descriptor("llmgw_traces", help, None, MetricType::Counter)?;
    for (outcome, count) in stats.counts() {
        family.encode_family(&[("outcome", outcome)])?.encode_counter::<NoLabelSet, _, u64>(&count, None)?;
    }
    Ok(())
}

fn encode_exports(hub: &Hub, encoder: &mut DescriptorEncoder<'_>) -> fmt::Result {
    let help = "Requests whose prompt and answer were to be exported, by what became of them";
    let mut family = encoder.encode_descriptor("llmgw_content_exports", help, None, MetricType::Counter)?;
    for (destination, stats) in hub.exports.stats_by_destination() {
        for (outcome, count) in stats.counts() {
            let labels = [("destination", destination), ("outcome", outcome)];
            family.encode_family(&labels)?.encode_counter::<NoLabelSet, _, u64>(&count, None)?;
        }
    }
    Ok(())
}

fn encode_tenancy(tenancy: &Tenancy, encoder: &mut DescriptorEncoder<'_>) -> fmt::Result {
    let reservations = tenancy.ledger.lock().open();
    for (name, help, value) in [
        ("llmgw_keys", "Secrets that the picker knows", tenancy.keys().unwrap_or(0) as i64),
        ("llmgw_usage_pending", "1 while any usage is not yet stored", tenancy.usage.is_pending().into()),
        (
            "llmgw_usage_journal_failing",
            "1 while usage waits in memory because its journal cannot be written",
            tenancy.usage.is_journal_failing().into(),
        ),
        ("llmgw_keys_current", "1 while the picker is watching keys", tenancy.is_connected().into()),
        ("llmgw_limiter_degraded", "1 while Redis cannot be used", tenancy.limiter.is_degraded().into()),
        ("llmgw_reservations_open", "Requests that hold a part of a limit", reservations as i64),
        (
            "llmgw_usage_journal_bytes",
            "Usage that the controller has not stored yet",
            tenancy.usage.waiting_bytes() as i64,
        ),
    ] {
        encoder.encode_descriptor(name, help, None, MetricType::Gauge)?.encode_gauge(&value)?;
    }
    for (name, help, count) in [
        ("llmgw_usage_dropped", "Usage records for which the journal had no room", tenancy.usage.dropped()),
        (
            "llmgw_usage_damaged_bytes",
            "Bytes of the journal that were damaged and skipped",
            tenancy.usage.damaged_bytes(),
        ),
    ] {
        let mut counter = encoder.encode_descriptor(name, help, None, MetricType::Counter)?;
        counter.encode_counter::<NoLabelSet, _, u64>(&count, None)?;
    }
    Ok(())
}

fn gauge<'a>(
    encoder: &mut DescriptorEncoder<'_>,
    name: &str,
    help: &str,
    series: impl Iterator<Item = (Labels<'a>, f64)>,
) -> fmt::Result {
    let mut family = encoder.encode_descriptor(name, help, None, MetricType::Gauge)?;
    for (labels, value) in series {
        let mut metric = family.encode_family(&labels)?;
        if value.fract() == 0.0 {
            metric.encode_gauge(&(value as i64))?;
        } else {
            metric.encode_gauge(&value)?;
        }
    }
    Ok(())
}
