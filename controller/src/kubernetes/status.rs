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
    /// The name of the condition, such as `Ready`.
    r#type: &'static str,
    /// Whether the condition holds: `True`, `False` or `Unknown`.
    status: &'static str,
    /// A one-word, machine-readable reason for the condition's status.
    reason: String,
    /// A human-readable explanation of the condition's status. It may be empty.
    message: String,
    /// The `metadata.generation` that the condition describes.
    observed_generation: Option<u64>,
    /// The time when the condition's `status` last changed.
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

/// The observed state of the Model.
#[derive(Default, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(super) struct ModelStatus {
    /// The `metadata.generation` that the controller has acted on.
    observed_generation: u64,
    /// The Model's conditions. `Accepted`: its spec is valid and applied. `Available`: it can answer requests. `Ready`: it has all its replicas, and none is out of date.
    conditions: Vec<Condition>,
    /// The Model's health, as in the console and alerts: Ready, Idle, Starting, Degraded, Failing or Unknown.
    health: Option<&'static str>,
    /// The name that clients send in a request's `model` field.
    served_name: Option<String>,
    /// The number of replicas that the applied spec or the autoscaler asks for.
    desired_replicas: u32,
    /// The number of replicas that are starting or serving.
    replicas: u32,
    /// The number of replicas that are serving requests.
    ready_replicas: u32,
    /// The number of serving replicas that match the Model's current spec.
    updated_replicas: u32,
    /// The label selector for the Model's pods that serve HTTP, for use by an autoscaler.
    selector: String,
    /// The reasons why a missing replica cannot be placed in each pool.
    placement: Option<Vec<String>>,
    /// The revision of the weights that all replicas use, for each `hf://` or `s3://` source.
    revisions: Option<BTreeMap<String, String>>,
    /// The progress of each node that is downloading the Model's weights.
    downloads: Option<Vec<Download>>,
    /// The most recent replica failure since the Model's profiles last changed.
    last_failure: Option<Failure>,
    /// The time when the controller will next try to start a replica after a failure.
    retry_at: Option<String>,
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
struct Download {
    /// The name of the node that is downloading the weights.
    node: String,
    /// The number of bytes downloaded so far.
    done_bytes: u64,
    /// The total size of the download in bytes, or 0 until the files have been listed.
    total_bytes: u64,
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
struct Failure {
    /// The name of the replica that failed.
    replica: String,
    /// The node that ran the failed shard.
    node: String,
    /// The time when the replica failed.
    time: Option<String>,
    /// The cause of the failure, using the engine's own error message if there was one.
    message: String,
    /// The last lines of the failed shard's log.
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

/// The observed state of the Pool.
#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(super) struct PoolStatus {
    /// The `metadata.generation` that the controller has acted on.
    observed_generation: u64,
    /// The Pool's conditions. `Accepted`: its spec is valid and applied. `Ready`: it also has a usable node.
    conditions: Vec<Condition>,
    /// The number of nodes that match the Pool and whose hardware no older Pool has claimed.
    nodes: usize,
    /// The number of GPUs of the Pool's class on its nodes.
    gpus: usize,
    /// The number of the Pool's GPUs that are available to a new replica.
    free_gpus: usize,
    /// The number of replicas placed in the Pool.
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

/// What the replica runs and where it was placed. It cannot be changed.
#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [{"rule": "self == oldSelf", "message": "cannot be changed; edit the Model"}]))]
pub(super) struct ReplicaSpec {
    /// The name of the Model that owns the replica.
    pub(super) model: String,
    /// The name of the Model's profile that the replica runs.
    profile: String,
    /// A hash of the replica's workload. It differs between replicas whose engines are configured differently.
    revision: String,
    /// The name of the Pool whose hardware the replica uses.
    pool: String,
    /// The network fabric that the replica uses. It is set when the replica needs one, as when it spans several nodes.
    fabric: Option<String>,
    /// The nodes that the replica runs on, in rank order. The pod of rank N is named REPLICA-N.
    #[schemars(length(max = 256), inner(length(max = 253)))]
    nodes: Vec<String>,
    /// The number of GPUs that the replica uses on each of its nodes.
    gpus_per_node: usize,
}

/// The observed state of the replica.
#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(super) struct ReplicaStatus {
    /// The replica's conditions. `Ready`: it can receive requests.
    conditions: Vec<Condition>,
    /// The replica's state: Pending, Starting, Ready, Unreachable, Draining, Stopping, Failed or Unknown.
    state: &'static str,
    /// Whether the replica matches its Model's current spec.
    up_to_date: bool,
    /// The address at which the replica serves requests.
    endpoint: Option<String>,
    /// The state of each of the replica's shards in rank order, as last reported by its node's agent.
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

/// The observed hardware and state of the node.
#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(super) struct NodeStatus {
    /// The node's conditions. `Ready`: its agent is connected and can probe the hardware. `FabricMismatch`: the node does not appear to be on a fabric that it is declared to be on.
    conditions: Vec<Condition>,
    /// The node's state: Ready, Unreachable, Lost or Unknown, followed by Cordoned, Draining or Drained if one applies.
    state: String,
    /// The number of GPUs of each class on the node, such as `8 x h100-80g`.
    classes: String,
    /// The number of the node's GPUs that are available to a new replica.
    free_gpus: usize,
    /// The network fabrics that the node is known to be attached to.
    fabrics: Vec<String>,
    /// The pools that the node belongs to.
    pools: Vec<String>,
    /// The replicas that have a shard on the node.
    replicas: Vec<String>,
    /// The source of the node's GPU information: nvml, nvidia-smi, labels, pool, simulated or none.
    source: String,
    /// The version of the NVIDIA driver on the node.
    driver_version: Option<String>,
    /// The version of the llmgw agent on the node.
    agent_version: Option<String>,
    /// The node's GPUs, ordered by PCI bus ID.
    gpus: Vec<Gpu>,
    /// The node's InfiniBand and RoCE ports.
    ports: Vec<Port>,
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
struct Gpu {
    /// The GPU's UUID, as reported by the driver.
    uuid: String,
    /// The GPU's class, such as `h100-80g`, by which Pools and profiles select it.
    class: String,
    /// The replica that this particular GPU is assigned to, if any.
    replica: Option<String>,
    /// The reason why the GPU cannot be used, if any.
    problem: Option<String>,
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
struct Port {
    /// The port's device name and port number, such as `mlx5_0:1`.
    name: String,
    /// Whether the port's link is up.
    active: bool,
    /// The port's link rate in gigabits per second, rounded down.
    rate_gbps: Option<u32>,
    /// The fabric that the port is on, according to a Pool or the agent's settings.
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
