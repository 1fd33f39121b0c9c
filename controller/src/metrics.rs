//! The fleet's metrics, made afresh for each scrape so that no series outlives its node or model.

use std::{
    collections::BTreeMap,
    fmt,
    sync::{Arc, OnceLock, atomic::Ordering},
};

use llmgw_controller_core::{
    Health,
    views::{BenchmarkView, ModelView, NodeState, NodeView, ReplicaState, ReplicaView},
};
use llmgw_proto::tls;
use prometheus_client::{
    collector::Collector,
    encoding::{DescriptorEncoder, NoLabelSet},
    metrics::MetricType::{self, Counter, Gauge},
};

use crate::hub::Hub;

/// The Prometheus collector. The cell stays empty while this controller is a standby.
pub(crate) struct Exporter(pub(crate) Arc<OnceLock<Arc<Hub>>>);

impl fmt::Debug for Exporter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Exporter")
    }
}

impl Collector for Exporter {
    fn encode(&self, mut encoder: DescriptorEncoder<'_>) -> fmt::Result {
        let mut writer = MetricsWriter(&mut encoder);
        let leads = [([], self.0.get().is_some().into())];
        writer.add("llmgw_controller_leader", "0 in a standby, which has no metric of the fleet", Gauge, [], leads)?;
        let Some(hub) = self.0.get() else { return Ok(()) };
        let (nodes, models, replicas, benchmarks) = hub.read(|fleet, now| {
            (fleet.node_views(), fleet.model_views(now), fleet.replica_views(), fleet.benchmark_views())
        });
        encode_controller(&mut writer, hub)?;
        encode_nodes(&mut writer, &nodes)?;
        encode_models(&mut writer, &models, &benchmarks)?;
        encode_replicas(&mut writer, &models, &replicas)
    }
}

fn encode_controller(writer: &mut MetricsWriter<'_, '_>, hub: &Hub) -> fmt::Result {
    let pickers = [([], hub.publisher.live_pickers().into())];
    writer.add("llmgw_pickers_connected", "Pickers that are watching routes", Gauge, [], pickers)?;
    let saves = [([], (!hub.cannot_save.load(Ordering::Relaxed)).into())];
    writer.add("llmgw_state_saved", "0 while the controller's state cannot be written", Gauge, [], saves)?;
    let is_up = [([], hub.tenants.is_up().into())];
    writer.add("llmgw_store_up", "0 while the store of keys and usage cannot be used", Gauge, [], is_up)?;
    let stored = [([], hub.tenants.records_stored.load(Ordering::Relaxed))];
    writer.add("llmgw_usage_stored", "Usage records that this controller has stored", Counter, [], stored)?;
    let warnings = hub.budgets.warnings.lock().clone();
    let thresholds = Vec::from_iter(warnings.iter().map(|warning| warning.percent.to_string()));
    let enforced = warnings.iter().zip(&thresholds).filter(|(warning, _)| warning.is_enforced);
    writer.add(
        "llmgw_budgets_at_threshold",
        "Budgets by the highest threshold that they have reached",
        Gauge,
        ["level", "period", "threshold"],
        enforced
            .map(|(warning, threshold)| ([warning.path.level().name(), warning.budget.period.name(), &**threshold], 1)),
    )?;
    let expiries = hub.settings.tls.iter().flat_map(tls::expiries);
    writer.add(
        "llmgw_certificate_expiry_timestamp_seconds",
        "When the controller's certificate or its authority's ends",
        Gauge,
        ["setting"],
        expiries.map(|(setting, end)| ([setting], end.max(0) as u64)),
    )
}

fn encode_nodes(writer: &mut MetricsWriter<'_, '_>, nodes: &[NodeView]) -> fmt::Result {
    let connected = nodes.iter().map(|node| ([&*node.name], (node.state == NodeState::Ready).into()));
    writer.add("llmgw_agent_connected", "1 while a node's agent has its stream", Gauge, ["node"], connected)?;
    let fabrics: Vec<String> = nodes.iter().map(|node| node.fabrics.join(",")).collect();
    let gpus =
        || nodes.iter().zip(&fabrics).flat_map(|(node, fabric)| node.gpus.iter().map(move |gpu| (node, fabric, gpu)));
    let free = gpus().map(|(node, fabric, gpu)| ([&*node.name, &*gpu.gpu.class, &**fabric], gpu.free.into()));
    writer.add("llmgw_gpu_free", "GPUs that a new replica could have", Gauge, ["node", "gpu_class", "fabric"], free)?;
    let all = gpus().map(|(node, fabric, gpu)| ([&*node.name, &*gpu.gpu.class, &**fabric], 1));
    writer.add("llmgw_gpus", "GPUs that agents have reported", Gauge, ["node", "gpu_class", "fabric"], all)?;
    let unschedulable =
        gpus().map(|(node, _, gpu)| ([&*node.name], (!gpu.gpu.schedulable || gpu.quarantined_until.is_some()).into()));
    writer.add(
        "llmgw_gpu_unschedulable",
        "GPUs that are unhealthy, quarantined or under MIG",
        Gauge,
        ["node"],
        unschedulable,
    )?;

    let claims = nodes.iter().flat_map(|node| node.fabrics.iter().map(move |fabric| (node, fabric)));
    let mismatches =
        claims.map(|(node, fabric)| ([&*node.name, &**fabric], node.fabric_mismatches.contains_key(fabric).into()));
    writer.add(
        "llmgw_fabric_mismatch",
        "1 while a node does not seem to be on a fabric that it claims",
        Gauge,
        ["node", "fabric"],
        mismatches,
    )
}

fn encode_models(
    writer: &mut MetricsWriter<'_, '_>,
    models: &[ModelView],
    benchmarks: &[BenchmarkView],
) -> fmt::Result {
    let healths = models
        .iter()
        .flat_map(|model| Health::ALL.map(|health| ([&*model.name, health.name()], (model.health == health).into())));
    writer.add("llmgw_model_health", "1 for the health that a model has", Gauge, ["model", "health"], healths)?;
    let loads = models.iter().map(|model| ([&*model.name], model.load.ceil() as u64));
    writer.add(
        "llmgw_model_load",
        "Sequences that are queued or at engines, over all pickers",
        Gauge,
        ["model"],
        loads,
    )?;
    let stale = benchmarks.iter().map(|benchmark| {
        (
            [&*benchmark.model, benchmark.profile.as_deref().unwrap_or_default()],
            (benchmark.stale.is_some() || benchmark.has_lapsed).into(),
        )
    });
    writer.add(
        "llmgw_capacity_profile_stale",
        "1 if a profile's benchmark no longer holds",
        Gauge,
        ["model", "profile"],
        stale,
    )
}

fn encode_replicas(writer: &mut MetricsWriter<'_, '_>, models: &[ModelView], replicas: &[ReplicaView]) -> fmt::Result {
    let preempted = models.iter().map(|model| ([&*model.name], model.preemptions));
    writer.add(
        "llmgw_replicas_preempted",
        "Replicas that a model has lost to others of higher priority",
        Counter,
        ["model"],
        preempted,
    )?;
    let zeros = models.iter().flat_map(|model| ReplicaState::ALL.iter().map(|state| ([&*model.name, state.name()], 0)));
    let counts = zeros.chain(replicas.iter().map(|replica| ([&*replica.model, replica.state.name()], 1)));
    writer.add("llmgw_replicas", "Replicas that llmgw runs", Gauge, ["model", "state"], counts)?;
    let wanted = models.iter().map(|model| ([&*model.name], model.replicas.into()));
    writer.add("llmgw_replicas_wanted", "Replicas that a model asks for", Gauge, ["model"], wanted)?;
    let failures = models.iter().map(|model| ([&*model.name], model.replica_failures));
    writer.add("llmgw_replica_failures", "Replicas that have failed", Counter, ["model"], failures)?;
    let unplaced = models
        .iter()
        .flat_map(|model| model.schedule_failures.iter().map(|(why, count)| ([&*model.name, *why], *count)));
    writer.add(
        "llmgw_schedule_failures",
        "Times that a model has come to lack room",
        Counter,
        ["model", "reason"],
        unplaced,
    )
}

struct MetricsWriter<'a, 'b>(&'a mut DescriptorEncoder<'b>);

impl MetricsWriter<'_, '_> {
    /// Samples with the same labels are summed.
    fn add<'v, const LABELS: usize>(
        &mut self,
        name: &str,
        help: &str,
        kind: MetricType,
        labels: [&str; LABELS],
        samples: impl IntoIterator<Item = ([&'v str; LABELS], u64)>,
    ) -> fmt::Result {
        let mut sums: BTreeMap<[&str; LABELS], u64> = BTreeMap::new();
        for (values, count) in samples {
            *sums.entry(values).or_default() += count;
        }
        let mut family = self.0.encode_descriptor(name, help, None, kind)?;
        for (values, sum) in sums {
            let pairs: Vec<_> = labels.into_iter().zip(values).collect();
            match kind {
                Counter if pairs.is_empty() => family.encode_counter::<NoLabelSet, _, u64>(&sum, None)?,
                Counter => family.encode_family(&pairs)?.encode_counter::<NoLabelSet, _, u64>(&sum, None)?,
                _ if pairs.is_empty() => family.encode_gauge(&(sum as i64))?,
                _ => family.encode_family(&pairs)?.encode_gauge(&(sum as i64))?,
            }
        }
        Ok(())
    }
}
