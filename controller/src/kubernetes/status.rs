//! The status of each custom resource. No field changes unless the fleet does, so an idle fleet causes no writes.

use std::collections::BTreeMap;

use k8s_openapi::jiff::Timestamp;
use llmgw_controller_core::{
    Health, Rejected, ValidationResult,
    views::{
        CordonState, DownloadView, ModelStatus as Progress, ModelView, NodeState, NodeView, PoolView, ReplicaState,
        ReplicaView,
    },
};
use llmgw_fleet::pod::{MODEL_LABEL, RANK_LABEL, label_value};
use schemars::JsonSchema;
use serde::Serialize;

const MAX_ITEMS: usize = 32;

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(super) struct Condition {
    /// What it is about.
    r#type: &'static str,
    /// `True`, `False` or `Unknown`.
    status: &'static str,
    /// Why, in one word.
    reason: String,
    /// Why, for people.
    message: String,
    /// The generation that it is about.
    observed_generation: Option<u64>,
    /// When `status` last changed.
    #[schemars(extend("format" = "date-time"))]
    last_transition_time: Option<String>,
}

impl Condition {
    pub(super) fn new(r#type: &'static str, is_true: bool, reason: &str, message: Option<&str>) -> Self {
        let status = if is_true { "True" } else { "False" };
        let message = message.unwrap_or_default().into();
        Self { r#type, status, reason: reason.into(), message, observed_generation: None, last_transition_time: None }
    }

    fn unknown_if(self, is_unknown: bool) -> Self {
        if is_unknown { Self { status: "Unknown", ..self } } else { self }
    }

    pub(super) fn at(self, generation: u64) -> Self {
        Self { observed_generation: Some(generation), ..self }
    }

    fn from_verdict(r#type: &'static str, verdict: &ValidationResult) -> Self {
        let condition = match &verdict.outcome {
            Ok(warning) => Self::new(r#type, true, "Accepted", warning.as_deref()),
            Err(Rejected { reason, message }) => Self::new(r#type, false, reason, Some(message)),
        };
        condition.at(verdict.generation)
    }
}

pub(super) fn wrong_namespace_message(home: &str) -> String {
    format!("llmgw runs only the Models in the namespace {home}")
}

/// How far the Model has come.
#[derive(Default, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(super) struct ModelStatus {
    /// The generation that the controller has acted on.
    observed_generation: u64,
    /// `Accepted`: the spec is in force. `Available`: it can answer. `Ready`: it has all its replicas, none out of date.
    conditions: Vec<Condition>,
    /// Ready, Idle, Starting, Degraded, Failing or Unknown, as the console and the alerts have it.
    health: Option<&'static str>,
    /// What clients send as `model`.
    served_name: Option<String>,
    /// What the spec that is in force asks for, or the autoscaler.
    desired_replicas: u32,
    /// Those that are starting or serving.
    replicas: u32,
    /// Those that are serving.
    ready_replicas: u32,
    /// Those that are serving, and were made from this spec.
    updated_replicas: u32,
    /// Selects the pods that serve HTTP, for an autoscaler.
    selector: String,
    /// Why each pool has no room for a replica that is lacking.
    placement: Option<Vec<String>>,
    /// The revision that all replicas have, for each `hf://` or `s3://` source.
    revisions: Option<BTreeMap<String, String>>,
    /// The nodes that are downloading its weights.
    downloads: Option<Vec<Download>>,
    /// The latest replica to fail since the profiles last changed.
    last_failure: Option<Failure>,
    /// When a replica is next tried, after a failure.
    retry_at: Option<String>,
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
struct Download {
    /// Its name.
    node: String,
    /// What it has so far.
    done_bytes: u64,
    /// 0 until the files are listed.
    total_bytes: u64,
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
struct Failure {
    /// Its name.
    replica: String,
    /// Where the shard that failed was.
    node: String,
    /// When it failed.
    time: Option<String>,
    /// What went wrong, in the engine's words if it had any.
    message: String,
    /// The end of that shard's log.
    log_tail: Vec<String>,
}

impl ModelStatus {
    pub(super) fn new(name: &str, verdict: &ValidationResult, view: Option<ModelView>) -> Self {
        let accepted = Condition::from_verdict("Accepted", verdict);
        let selector = format!("{MODEL_LABEL}={},{RANK_LABEL}=0", label_value(name));
        let Some(view) = view else {
            let conditions =
                ["Accepted", "Available", "Ready"].map(|about| Condition::from_verdict(about, verdict)).into();
            return Self { observed_generation: verdict.generation, conditions, selector, ..Self::default() };
        };
        let (ready, generation) = if verdict.outcome.is_err() {
            (Condition::from_verdict("Ready", verdict), verdict.generation)
        } else {
            let is_ready = matches!(view.status, Progress::Ready | Progress::Idle);
            let ready = Condition::new("Ready", is_ready, &format!("{:?}", view.status), view.message.as_deref());
            (ready.unknown_if(view.status == Progress::Unknown), view.observed_generation)
        };
        let (is_available, reason) = match view.health {
            Health::Ready => (true, "Serving"),
            Health::Degraded => (true, "Degraded"),
            Health::Idle if view.scaling.is_some() => (true, "OnDemand"),
            Health::Unknown => (false, "Unknown"),
            Health::Failing if view.ready > 0 || view.endpoints > 0 => (false, "Failing"),
            Health::Failing | Health::Starting | Health::Idle => (false, "NoReplica"),
        };
        let cause = view.message.as_deref().filter(|_| view.health <= Health::Unknown);
        let available =
            Condition::new("Available", is_available, reason, cause).unknown_if(view.health == Health::Unknown);
        let download = |DownloadView { node, progress }| Download {
            node,
            done_bytes: progress.done_bytes,
            total_bytes: progress.total_bytes,
        };
        let downloads = Vec::from_iter(view.downloads.into_iter().take(MAX_ITEMS).map(download));
        let rejections = Vec::from_iter(view.rejections.into_iter().take(MAX_ITEMS));
        Self {
            observed_generation: generation,
            conditions: vec![accepted, available.at(generation), ready.at(generation)],
            health: Some(view.health.name()),
            served_name: Some(view.served_name),
            desired_replicas: view.replicas,
            replicas: view.live,
            ready_replicas: view.ready,
            updated_replicas: view.up_to_date,
            selector,
            placement: Some(rejections).filter(|rejections| !rejections.is_empty()),
            revisions: Some(view.revisions).filter(|revisions| !revisions.is_empty()),
            downloads: Some(downloads).filter(|downloads| !downloads.is_empty()),
            last_failure: view.last_failure.map(|failure| Failure {
                replica: failure.replica,
                node: failure.node,
                time: time(failure.at),
                message: failure.message,
                log_tail: failure.log_tail,
            }),
            retry_at: view.retry_at.and_then(time),
        }
    }
}

/// What the Pool holds.
#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(super) struct PoolStatus {
    /// The generation that the controller has acted on.
    observed_generation: u64,
    /// `Accepted`: the spec is in force. `Ready`: it also has a node that can be used.
    conditions: Vec<Condition>,
    /// Those that match it, and that no older Pool has taken.
    nodes: usize,
    /// On those nodes.
    gpus: usize,
    /// Those that a new replica could have.
    free_gpus: usize,
    /// That were placed in it.
    replicas: usize,
}

impl PoolStatus {
    pub(super) fn new(verdict: &ValidationResult, view: Option<&PoolView>) -> Self {
        let count = |of: fn(&PoolView) -> usize| view.map_or(0, of);
        let nodes = count(|pool| pool.nodes.len());
        let problem = view.and_then(|pool| pool.problem.as_deref());
        let ready = match verdict.outcome {
            Ok(_) if nodes == 0 => Condition::new("Ready", false, "NoNodes", problem),
            Ok(_) if problem.is_some() => Condition::new("Ready", false, "Unusable", problem),
            Ok(_) => Condition::new("Ready", true, "Ready", None),
            Err(_) => Condition::from_verdict("Ready", verdict),
        };
        Self {
            observed_generation: verdict.generation,
            conditions: vec![Condition::from_verdict("Accepted", verdict), ready.at(verdict.generation)],
            nodes,
            gpus: count(|pool| pool.gpus),
            free_gpus: count(|pool| pool.free_gpus),
            replicas: count(|pool| pool.replicas),
        }
    }
}

/// What was placed, and where. It never changes.
#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [{"rule": "self == oldSelf", "message": "cannot be changed; edit the Model"}]))]
pub(super) struct ReplicaSpec {
    /// The Model that owns it.
    pub(super) model: String,
    /// The one of the Model's that it runs.
    profile: String,
    /// Differs between replicas whose engines were started differently.
    revision: String,
    /// Whose hardware it has.
    pool: String,
    /// Set when it has several nodes.
    fabric: Option<String>,
    /// By rank. The pod of rank N is named REPLICA-N.
    #[schemars(length(max = 256), inner(length(max = 253)))]
    nodes: Vec<String>,
    /// On each of them.
    gpus_per_node: usize,
}

/// How it is doing.
#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(super) struct ReplicaStatus {
    /// `Ready`: it gets requests.
    conditions: Vec<Condition>,
    /// Pending, Starting, Ready, Unreachable, Draining, Stopping, Failed or Unknown.
    state: &'static str,
    /// It was made from the Model as that is now.
    up_to_date: bool,
    /// Where it serves.
    endpoint: Option<String>,
    /// By rank, as each agent last reported it.
    shard_states: Vec<&'static str>,
}

pub(super) fn of_replica(view: ReplicaView) -> (ReplicaSpec, ReplicaStatus) {
    let status = ReplicaStatus {
        conditions: vec![
            Condition::new("Ready", view.state == ReplicaState::Ready, view.state.name(), None)
                .unknown_if(view.state == ReplicaState::Unknown),
        ],
        state: view.state.name(),
        up_to_date: view.up_to_date,
        endpoint: view.endpoint.map(|address| address.to_string()),
        shard_states: view.shards.iter().map(|shard| shard.state.map_or("Unknown", |state| state.name())).collect(),
    };
    let ReplicaView { model, profile, revision, pool, fabric, shards, .. } = view;
    let gpus_per_node = shards.first().map_or(0, |shard| shard.gpu_count);
    let nodes = shards.into_iter().map(|shard| shard.node).collect();
    (ReplicaSpec { model, profile, revision, pool, fabric, nodes, gpus_per_node }, status)
}

/// What the node's agent has found.
#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(super) struct NodeStatus {
    /// `Ready`: its agent is connected, and can probe the hardware. `FabricMismatch`: it does not seem to be on a fabric that it claims.
    conditions: Vec<Condition>,
    /// Ready, Unreachable, Lost or Unknown, and then any of Cordoned, Draining and Drained.
    state: String,
    /// The number of each class, as in `8 x h100-80g`.
    classes: String,
    /// Those that a new replica could have.
    free_gpus: usize,
    /// Those that its ports are known to be on.
    fabrics: Vec<String>,
    /// Those that it is in.
    pools: Vec<String>,
    /// Those that have a shard here.
    replicas: Vec<String>,
    /// Where its GPUs are known from: nvml, nvidia-smi, labels, pool, simulated or none.
    source: String,
    /// NVIDIA's.
    driver_version: Option<String>,
    /// llmgw's.
    agent_version: Option<String>,
    /// In the order of their bus ids.
    gpus: Vec<Gpu>,
    /// InfiniBand and RoCE.
    ports: Vec<Port>,
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
struct Gpu {
    /// As the driver has it.
    uuid: String,
    /// What a Pool and a profile call it.
    class: String,
    /// The one that has it pinned.
    replica: Option<String>,
    /// Why it is not used.
    problem: Option<String>,
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
struct Port {
    /// The device and the port's number.
    name: String,
    /// It is up.
    active: bool,
    /// Rounded down.
    rate_gbps: Option<u32>,
    /// From a Pool, or from the agent's settings.
    fabric: Option<String>,
}

impl NodeStatus {
    pub(super) fn new(view: NodeView) -> Self {
        let mut classes = BTreeMap::<&str, usize>::new();
        for card in &view.gpus {
            *classes.entry(&card.gpu.class).or_default() += 1;
        }
        let reason = if view.state == NodeState::Ready && view.probe_error.is_some() {
            "ProbeFailed"
        } else {
            view.state.name()
        };
        let gpus = view.gpus.iter().map(|card| Gpu {
            uuid: card.gpu.uuid.clone(),
            class: card.gpu.class.clone(),
            replica: card.replica.clone(),
            problem: card
                .gpu
                .reason
                .clone()
                .or(card.quarantined_until.and_then(time).map(|end| format!("quarantined until {end}"))),
        });
        let ports = view.ports.iter().map(|port| Port {
            name: port.name(),
            active: port.active,
            rate_gbps: port.rate_gbps.map(|rate| rate as u32),
            fabric: port.fabric.clone(),
        });
        let unknowns =
            view.has_inferred_gpus.then_some("its agent has no NVML, so GPU health and topology are unknown");
        let mismatches = Vec::from_iter(view.fabric_mismatches.iter().map(|(fabric, why)| format!("{fabric}: {why}")));
        let has_mismatch = !mismatches.is_empty();
        let mismatch_reason = if has_mismatch { "Mismatch" } else { "NoneFound" };
        let mismatch = Condition::new("FabricMismatch", has_mismatch, mismatch_reason, Some(&mismatches.join("; ")));
        let ready = Condition::new("Ready", reason == "Ready", reason, view.probe_error.as_deref().or(unknowns))
            .unknown_if(reason == "Unknown");
        let mut states = vec![view.state.name()];
        states.extend(view.cordon.map(CordonState::name));
        Self {
            conditions: vec![ready, mismatch],
            state: states.join(","),
            classes: Vec::from_iter(classes.iter().map(|(class, count)| format!("{count} x {class}"))).join(", "),
            free_gpus: view.gpus.iter().filter(|card| card.free).count(),
            gpus: gpus.collect(),
            ports: ports.collect(),
            fabrics: view.fabrics,
            pools: view.pools,
            replicas: view.replicas,
            source: view.hardware_source,
            driver_version: view.driver_version,
            agent_version: view.version,
        }
    }
}

fn time(seconds: u64) -> Option<String> {
    Timestamp::from_second(seconds.try_into().ok()?).ok().map(|time| time.to_string())
}
