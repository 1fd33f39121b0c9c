//! A shard's pod. The chart's admission policy lets an agent create this shape and no other.

mod start;
mod storage;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};

use llmgw_config::{Settings, settings::Kubernetes};
use llmgw_fleet::{
    Workload,
    pod::{KUEUE_QUEUE_LABEL, MODEL_LABEL, NODE_LABEL, PodOptions, RANK_LABEL, REPLICA_LABEL, Requests, label_value},
};
use serde_json::{Value, json};

pub use self::start::{START_FILE, start_annotations};
use self::storage::Storage;
use crate::engines::{
    self, Host, Launch, OWN_ADDRESS, Plan, Step, UnknownInstall, VARIABLE_MARK, parsers::WantedParsers,
};

pub const ENGINE_CONTAINER: &str = "engine";
/// The init container. It checks the weights, and waits for the start command and for the leader.
pub const PREPARE_CONTAINER: &str = "prepare";
/// A pod's command is fixed before its weights arrive, so the init container chooses the parsers and writes them here.
pub const PARSERS_FILE: &str = "/run/llmgw-parsers/parsers.yaml";
/// The init container's termination message if it knows no parser for the model's tool calls.
pub const NO_TOOL_PARSER: &str = "no tool parser";

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum ManifestError {
    #[error(transparent)]
    Install(#[from] UnknownInstall),
    #[error("the profile has no `image`")]
    NoImage,
    #[error("this agent runs pods, and its controller is not on Kubernetes")]
    NoPodOptions,
}

pub fn name(replica: &str, rank: usize) -> String {
    format!("{replica}-{rank}")
}

/// Builds a shard's pod. The caller adds the owner references and the record annotation.
pub fn manifest(launch: &Launch, host: &Host) -> Result<Value, ManifestError> {
    let replica = &launch.replica;
    let settings = &host.settings.kubernetes;
    let workload = &replica.workload;
    let pod_options = replica.pod.as_ref().ok_or(ManifestError::NoPodOptions)?;
    let interface = if pod_options.host_network { host.interface.clone() } else { Some("eth0".into()) };
    let mut plan = engines::plan(launch, &Host { interface, ..host.clone() })?;
    if let Some(engine) = plan.steps.last_mut().filter(|_| WantedParsers::for_shard(workload, launch.rank).is_some()) {
        let own_args = engine.args.len().saturating_sub(workload.args.len());
        engine.args.splice(own_args..own_args, ["--config".into(), PARSERS_FILE.into()]);
    }
    let storage = Storage::of(launch, &host.settings);
    let pull_secrets = workload.container.image_pull_secrets.iter().map(|secret| &secret.name);
    let pull_secrets = BTreeSet::from_iter(pull_secrets.chain(&settings.image_pull_secrets));
    let requests = Requests::of(workload, pod_options);
    let node = json!({"key": "metadata.name", "operator": "In", "values": [replica.shards[launch.rank].node]});
    let on_node = json!({"nodeSelectorTerms": [{"matchFields": [node]}]});
    Ok(json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": metadata(launch, pod_options),
        "spec": {
            // Only the scheduler preempts, binds volumes and allocates DRA claims, so `nodeName` is left to it.
            "affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": on_node}},
            "resourceClaims": requests.claims,
            // One dead shard rebuilds the whole replica, which the kubelet cannot do.
            "restartPolicy": "Never",
            "terminationGracePeriodSeconds": host.settings.agent.stop_timeout.as_secs().max(1),
            "serviceAccountName": settings.engine_account(),
            "automountServiceAccountToken": false,
            // A Service named vllm would set VLLM_PORT, which vLLM reads as its own.
            "enableServiceLinks": false,
            "hostNetwork": pod_options.host_network,
            "dnsPolicy": if pod_options.host_network { "ClusterFirstWithHostNet" } else { "ClusterFirst" },
            "runtimeClassName": pod_options.runtime_class_name,
            "priorityClassName": pod_options.priority_class_name.clone().unwrap_or_else(|| settings.engine_priority_class()),
            "tolerations": pod_options.tolerations,
            "imagePullSecrets": Vec::from_iter(pull_secrets.into_iter().map(|name| json!({"name": name}))),
            "initContainers": [prepare(launch, &plan, &storage, &host.settings)],
            "containers": [engine(launch, &requests, &plan, &storage, settings)?],
            "volumes": Vec::from_iter(storage.volumes.iter().cloned().chain([start::volume()])),
        },
    }))
}

fn metadata(launch: &Launch, pod_options: &PodOptions) -> Value {
    let replica = &launch.replica;
    let mut labels = json!(pod_options.pod_labels);
    labels["app.kubernetes.io/name"] = "llmgw".into();
    labels["app.kubernetes.io/component"] = "engine".into();
    labels[MODEL_LABEL] = label_value(&replica.model).into();
    labels[REPLICA_LABEL] = replica.id.as_str().into();
    labels[RANK_LABEL] = launch.rank.to_string().into();
    labels[NODE_LABEL] = label_value(&replica.shards[launch.rank].node).into();
    let mut annotations = json!(pod_options.pod_annotations);
    annotations[start::ANNOTATION] = "".into();
    // Kueue then admits all of a replica's shards or none.
    if pod_options.pod_labels.contains_key(KUEUE_QUEUE_LABEL) && replica.shards.len() > 1 {
        labels["kueue.x-k8s.io/pod-group-name"] = replica.id.as_str().into();
        annotations["kueue.x-k8s.io/pod-group-total-count"] = replica.shards.len().to_string().into();
        annotations["kueue.x-k8s.io/retriable-in-group"] = "false".into();
    }
    json!({"name": name(&replica.id, launch.rank), "labels": labels, "annotations": annotations})
}

fn engine(
    launch: &Launch,
    requests: &Requests,
    plan: &Plan,
    storage: &Storage,
    settings: &Kubernetes,
) -> Result<Value, ManifestError> {
    let workload = &launch.replica.workload;
    let (image, pull_policy) = match (&workload.image, workload.engine) {
        (Some(image), _) => (image, workload.container.image_pull_policy),
        (None, engine) if engine.traits().is_built_in => (&settings.image, Some(settings.image_pull_policy)),
        (None, _) => return Err(ManifestError::NoImage),
    };
    let is_leader = launch.rank == 0;
    let uses_rdma = !launch.replica.shards[launch.rank].hcas.is_empty();
    // The agent checks the engine's health. This probe only keeps the pod unready until it listens, and never kills it.
    let probe = json!({"tcpSocket": {"port": launch.port}, "periodSeconds": 1, "failureThreshold": i32::MAX});
    Ok(json!({
        "name": ENGINE_CONTAINER,
        "image": image,
        "imagePullPolicy": pull_policy,
        "command": Vec::from_iter(command(&plan.steps).iter().map(|word| literal(word))),
        "env": environment(&plan.env, workload, is_leader),
        "ports": is_leader.then(|| json!([{"name": "http", "containerPort": launch.port}])),
        "startupProbe": is_leader.then_some(probe),
        "resources": requests.resources,
        "volumeMounts": Vec::from_iter(storage.download.iter().chain(&storage.mounts)),
        "securityContext": {
            "allowPrivilegeEscalation": false,
            // RDMA locks memory, and a pod cannot raise its limit on that.
            "capabilities": {"add": Vec::from_iter(uses_rdma.then_some("IPC_LOCK"))},
        },
    }))
}

fn prepare(launch: &Launch, plan: &Plan, storage: &Storage, settings: &Settings) -> Value {
    let workload = &launch.replica.workload;
    let weights = launch.weights(settings);
    let own_template = workload.arguments().value_of(&["--chat-template"]).filter(|path| path.starts_with('/'));
    let parsers = WantedParsers::for_shard(workload, launch.rank);
    let mut command = vec!["llmgw", "pod", "prepare"];
    if storage.holds_weights {
        command.extend(["--weights", &workload.source]);
    }
    if storage.holds_weights || parsers.is_some() {
        command.extend(["--engine", workload.engine.name()]);
        if workload.arguments().has_any(&["--load-format"]) {
            command.push("--any-format");
        }
    }
    if let Some(wanted) = parsers {
        command.extend(["--parsers-for", &weights]);
        if let Some(path) = own_template {
            command.extend(["--chat-template", path]);
        }
        if wanted.tools {
            command.push("--tool-parser");
        }
        if wanted.reasoning {
            command.push("--reasoning-parser");
        }
    }
    if plan.steps.first().is_some_and(|step| step.wait_for.is_some()) {
        command.push("--await-leader");
    }
    let amounts = json!({"cpu": "100m", "memory": "64Mi"});
    json!({
        "name": PREPARE_CONTAINER,
        "image": settings.kubernetes.image,
        "imagePullPolicy": settings.kubernetes.image_pull_policy,
        "command": Vec::from_iter(command.into_iter().map(literal)),
        "resources": {"requests": amounts, "limits": amounts},
        "volumeMounts": Vec::from_iter(storage.mounts.iter().chain(&storage.cache).cloned().chain([start::mount()])),
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "securityContext": {"allowPrivilegeEscalation": false},
    })
}

/// Only one container can have the GPUs, so several steps go through a shell. Each word reaches it as an argument.
fn command(steps: &[Step]) -> Vec<String> {
    let words = steps.iter().flat_map(|step| step.program.iter().chain(&step.args)).cloned();
    if steps.len() == 1 {
        return words.collect();
    }
    let mut script = String::new();
    let mut numbers = 1..;
    for (index, step) in steps.iter().enumerate() {
        if index > 0 {
            script += " && ";
        }
        if index + 1 == steps.len() {
            script += "exec";
        }
        let own = numbers.by_ref().take(step.program.len() + step.args.len());
        script.extend(own.map(|number| format!(" \"${{{number}}}\"")));
    }
    ["sh".into(), "-c".into(), script, "sh".into()].into_iter().chain(words).collect()
}

fn environment(variables: &BTreeMap<String, String>, workload: &Workload, is_leader: bool) -> Vec<Value> {
    let secrets = &workload.container.secret_env;
    let address = json!({"name": OWN_ADDRESS, "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}});
    let plain = variables.iter().filter(|(name, _)| !secrets.contains_key(*name));
    let plain = plain.map(|(name, value)| json!({"name": name, "value": literal(value)}));
    let secret = secrets.iter().map(|(name, key)| json!({"name": name, "valueFrom": {"secretKeyRef": key}}));
    let leader = start::leader_variables().into_iter().filter(|_| !is_leader);
    [address].into_iter().chain(leader).chain(plain).chain(secret).collect()
}

/// Escapes `$`, because the kubelet would expand `$(NAME)` in a user's text.
fn literal(text: &str) -> String {
    text.replace('$', "$$").replace(VARIABLE_MARK, "$")
}
