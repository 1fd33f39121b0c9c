//! A Model's `profiles`: the ways in which llmgw may run it.

use std::{cmp::Reverse, collections::BTreeMap, time::Duration};

use llmgw_config::engine_traits::WeightsFormat;
use llmgw_config::{
    ByteSize, EngineKind, OBJECT_NAME_PATTERN, OBJECT_NAME_RULE, Problem, duration, is_object_name,
    settings::PullPolicy, yaml::Document,
};
use llmgw_fleet::{
    Adapter, LaunchMode, ReplicaSpec, Role, Workload,
    pod::{Container, Named, Quantity, Resources, SecretKey, Volume, VolumeMount},
    remote::Remote,
    rules,
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{DURATION_PATTERN, adapters};

const DEFAULT_PRIORITY: u32 = 100;
const DEFAULT_WEIGHT: u32 = 100;
/// Arguments are limited in size, because every agent report includes them for each replica.
const MAX_ARGUMENT_BYTES: usize = 32 << 10;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Profile {
    pub workload: Workload,
    /// Higher is placed first, and then filled first by the pickers.
    pub priority: u32,
    pub weight: u32,
    pub startup_timeout: Duration,
}

/// What a profile takes from its Model.
pub(super) struct Inherited<'a> {
    pub(super) served_name: &'a str,
    pub(super) source: Option<&'a str>,
    pub(super) has_precise_index: bool,
    pub(super) adapters: &'a [Adapter],
}

#[derive(Deserialize, JsonSchema)]
#[schemars(extend("x-kubernetes-validations" = [
    {"rule": "has(self.image) || self.?engine.orValue('') == 'sim'", "fieldPath": ".image", "message": "is required, except for the engine `sim`"},
    {"rule": "!has(self.source) || self.source.matches('^(/|hf://|s3://)')", "fieldPath": ".source", "message": "must be an absolute path, hf://org/repo@revision or s3://bucket/prefix"},
    {"rule": "has(self.gpuClass) || self.?engine.orValue('') != 'sglang'", "fieldPath": ".gpuClass", "message": "is required: SGLang needs GPUs"},
    {"rule": "has(self.gpuClass) || !has(self.gpusPerNode)", "fieldPath": ".gpusPerNode", "message": "needs a `gpuClass`"},
    {"rule": "self.?engine.orValue('') != 'llamacpp' || self.?nodes.orValue(1) == 1", "fieldPath": ".nodes", "message": "must be 1: llama.cpp runs on one node"},
    {"rule": "self.?launchMode.orValue('') != 'ray' || (has(self.gpuClass) && self.?engine.orValue('vllm') == 'vllm')", "fieldPath": ".launchMode", "message": "can be `ray` only for vLLM on GPUs"},
    {"rule": "has(self.args) || self.?tp.orValue(1) * self.?pp.orValue(1) % self.?nodes.orValue(1) == 0", "fieldPath": ".nodes", "message": "must divide tp x pp"},
]))]
#[serde(
    deny_unknown_fields,
    rename_all = "camelCase",
    expecting = "a mapping such as {name: h100, gpuClass: h100-80g}"
)]
pub(super) struct ProfileSpec {
    /// The profile's name. `default` if left out.
    #[schemars(length(max = 253), pattern(OBJECT_NAME_PATTERN))]
    name: Option<String>,
    /// The GPU class, as `kubectl get gpunodes` shows it, such as `h100-80g`. Left out for CPUs.
    #[schemars(pattern(OBJECT_NAME_PATTERN))]
    gpu_class: Option<String>,
    /// The kind of engine. `vllm` if left out.
    #[serde(default)]
    engine: EngineKind,
    /// The entry of the setting `agent.engines` that starts the engine. The engine's name if left out.
    #[schemars(pattern(OBJECT_NAME_PATTERN))]
    install: Option<String>,
    /// The engine's image. Required on Kubernetes, except for `sim`.
    image: Option<String>,
    /// When to pull the engine's image, as in a pod.
    image_pull_policy: Option<PullPolicy>,
    /// The Secrets for pulling the engine's image.
    image_pull_secrets: Option<Vec<Named>>,
    /// Weights to use instead of the Model's `source`, such as a quantised copy.
    #[schemars(length(max = 4096))]
    source: Option<String>,
    /// How vLLM starts its workers. `mp` if left out.
    #[serde(default)]
    launch_mode: LaunchMode,
    /// Whether replicas do prefill or decode, when a Model's `prefill` separates them. Both if left out.
    role: Option<Role>,
    /// Tensor parallelism. 1 if left out.
    #[schemars(range(min = 1, max = 1024))]
    tp: Option<u32>,
    /// Pipeline parallelism. 1 if left out.
    #[schemars(range(min = 1, max = 1024))]
    pp: Option<u32>,
    /// The number of nodes that one replica spans, all on one fabric. 1 if left out.
    #[schemars(range(min = 1, max = 256))]
    nodes: Option<u32>,
    /// The GPUs that a replica uses on each node. `tp` times `pp` divided by `nodes` if left out.
    #[schemars(range(min = 1, max = 256))]
    gpus_per_node: Option<u32>,
    /// The sequences that one replica runs at once. The engine's own default if left out.
    #[schemars(range(min = 1, max = 1_000_000))]
    max_concurrency: Option<u32>,
    /// CPU memory in which each data-parallel rank keeps the KV cache that its GPUs have no room for, such as `200GiB`.
    #[schemars(with = "Option<String>", length(max = 32))]
    kv_offload: Option<ByteSize>,
    /// Extra engine arguments, added after those that llmgw builds. Numbers need quotes.
    args: Option<Vec<String>>,
    /// The engine's environment variables, by name.
    env: Option<BTreeMap<String, String>>,
    /// Environment variables whose values come from Secrets, by name.
    secret_env: Option<BTreeMap<String, SecretKey>>,
    /// The compute resources of each shard, apart from its GPUs.
    resources: Option<Resources>,
    /// Gets each shard's GPUs through DRA, from this template in the Model's namespace. It must ask for `gpusPerNode` devices.
    resource_claim_template_name: Option<String>,
    /// The most that /dev/shm may hold. As much as the pod's memory if left out.
    shared_memory: Option<Quantity>,
    /// The volumes of engine pods. Only the kinds listed here are supported.
    volumes: Option<Vec<Volume>>,
    /// Where volumes are mounted in the engine's container.
    volume_mounts: Option<Vec<VolumeMount>>,
    /// A profile with a higher priority is placed first, and gets requests first. 100 if left out.
    priority: Option<u32>,
    /// A replica's capacity relative to others, where 100 is usual.
    #[schemars(range(min = 1, max = 100_000))]
    weight: Option<u32>,
    /// The time allowed for pulling the image and loading the weights. `20m` if left out.
    #[serde(default = "default_startup_timeout", deserialize_with = "duration")]
    #[schemars(with = "String", pattern(DURATION_PATTERN))]
    startup_timeout: Duration,
}

fn default_startup_timeout() -> Duration {
    Duration::from_secs(20 * 60)
}

impl Profile {
    pub(super) fn read_all(
        specs: impl Iterator<Item = ProfileSpec>,
        model: &Inherited<'_>,
        document: &Document,
        problems: &mut Vec<Problem>,
    ) -> Vec<Self> {
        let mut profiles: Vec<Self> = Vec::new();
        for (index, spec) in specs.enumerate() {
            let path = |field: &str| format!("spec.profiles[{index}].{field}");
            let source_field = if spec.source.is_some() { path("source") } else { "spec.source".into() };
            if let Some(message) = source_error(spec.source.as_deref().or(model.source), spec.engine) {
                let problem = document.problem(&source_field, message);
                if !problems.contains(&problem) {
                    problems.push(problem);
                }
            }
            let mut field_errors = spec.field_errors();
            if field_errors.is_empty() {
                let profile = spec.into_profile(model);
                field_errors = rules::field_errors(&profile.workload);
                if serde_json::to_vec(&profile.workload.container).is_ok_and(|json| json.len() > MAX_ARGUMENT_BYTES) {
                    field_errors
                        .push(("volumes".into(), "must be at most 32KiB together with the pod's other fields".into()));
                }
                if profiles.iter().any(|other| other.workload.profile == profile.workload.profile) {
                    field_errors.push(("name".into(), "must differ from every other profile's".into()));
                }
                profiles.push(profile);
            }
            problems.extend(field_errors.iter().map(|(field, message)| document.problem(&path(field), message)));
        }
        profiles.sort_by_key(|profile| Reverse(profile.priority));
        profiles
    }

    /// Reconstructs a replica's profile from its spec. The priority and the weight get their defaults.
    pub(crate) fn of(replica: &ReplicaSpec) -> Self {
        Self {
            workload: replica.workload.clone(),
            priority: DEFAULT_PRIORITY,
            weight: DEFAULT_WEIGHT,
            startup_timeout: replica.startup_timeout,
        }
    }
}

impl ProfileSpec {
    fn field_errors(&self) -> Vec<rules::FieldError> {
        let mut field_errors = Vec::new();
        for (field, name) in [("name", &self.name), ("gpuClass", &self.gpu_class), ("install", &self.install)] {
            if !name.as_deref().is_none_or(is_object_name) {
                field_errors.push((field.into(), OBJECT_NAME_RULE.into()));
            }
        }
        for (field, value, most) in [
            ("tp", self.tp, 1024),
            ("pp", self.pp, 1024),
            ("nodes", self.nodes, 256),
            ("gpusPerNode", self.gpus_per_node, 256),
            ("maxConcurrency", self.max_concurrency, 1_000_000),
            ("weight", self.weight, 100_000),
        ] {
            if value.is_some_and(|value| !(1..=most).contains(&value)) {
                field_errors.push((field.into(), format!("must be from 1 to {most}")));
            }
        }
        if !(Duration::from_secs(1)..=Duration::from_secs(86_400)).contains(&self.startup_timeout) {
            field_errors.push(("startupTimeout".into(), "must be from 1s to 24h".into()));
        }
        if self.resource_claim_template_name.is_some() && self.gpu_class.is_none() {
            field_errors.push(("resourceClaimTemplateName".into(), "needs a `gpuClass`".into()));
        }
        match (self.kv_offload, self.engine) {
            (Some(_), EngineKind::Sim) => {
                field_errors.push(("kvOffload".into(), "is not for `sim`, which takes --offload-tokens".into()))
            }
            (Some(size), _) if size < ByteSize::mib(1024) => {
                field_errors.push(("kvOffload".into(), "must be at least 1GiB".into()))
            }
            _ => {}
        }
        let variables = self.env.iter().flatten().flat_map(|(name, value)| [name, value]);
        let texts = self.args.iter().flatten().chain(variables).chain(&self.image);
        if texts.map(|text| text.len() + 1).sum::<usize>() > MAX_ARGUMENT_BYTES {
            field_errors.push(("args".into(), "must be at most 32KiB together with `env`".into()));
        }
        field_errors
    }

    fn into_profile(self, model: &Inherited<'_>) -> Profile {
        let workers = self.tp.unwrap_or(1) * self.pp.unwrap_or(1);
        let mut args = self.kv_offload.map(|size| offload_args(self.engine, size, workers)).unwrap_or_default();
        args.extend(self.args.unwrap_or_default());
        let mut workload = Workload {
            profile: self.name.unwrap_or_else(|| "default".into()),
            served_name: model.served_name.into(),
            source: self.source.as_deref().or(model.source).unwrap_or_default().into(),
            engine: self.engine,
            install: self.install.unwrap_or_else(|| self.engine.name().into()),
            image: self.image,
            launch_mode: self.launch_mode,
            gpu_class: self.gpu_class,
            tp: self.tp.unwrap_or(1),
            pp: self.pp.unwrap_or(1),
            nodes: self.nodes.unwrap_or(1),
            gpus_per_node: 0,
            max_concurrency: self.max_concurrency,
            args,
            env: self.env.unwrap_or_default(),
            kv_events: false,
            role: self.role,
            adapters: adapters::at_launch(model.adapters, self.engine),
            container: Container {
                image_pull_policy: self.image_pull_policy,
                image_pull_secrets: self.image_pull_secrets.unwrap_or_default(),
                resources: self.resources.unwrap_or_default(),
                shared_memory: self.shared_memory,
                volumes: self.volumes.unwrap_or_default(),
                volume_mounts: self.volume_mounts.unwrap_or_default(),
                secret_env: self.secret_env.unwrap_or_default(),
                resource_claim_template_name: self.resource_claim_template_name,
            },
        };
        // A picker follows one stream of KV events for each engine, and every data-parallel rank has its own.
        workload.kv_events =
            model.has_precise_index && workload.engine.traits().kv_events.is_some() && !workload.has_several_caches();
        let ranks = workload.gpus_needed();
        let even_share = if workload.gpu_class.is_some() { (ranks / workload.nodes).clamp(1, 256) } else { 0 };
        workload.gpus_per_node = self.gpus_per_node.unwrap_or(even_share);
        Profile {
            workload,
            priority: self.priority.unwrap_or(DEFAULT_PRIORITY),
            weight: self.weight.unwrap_or(DEFAULT_WEIGHT),
            startup_timeout: self.startup_timeout,
        }
    }
}

/// The arguments that offload KV cache to CPU memory. vLLM takes the total for a data-parallel rank in GiB, and SGLang
/// takes the size for each of the rank's `workers` in GB.
fn offload_args(engine: EngineKind, ByteSize(bytes): ByteSize, workers: u32) -> Vec<String> {
    let line = match engine {
        EngineKind::Vllm => format!("--kv-offloading-size {}", bytes as f64 / f64::from(1 << 30)),
        EngineKind::Sglang => {
            format!("--enable-hierarchical-cache --hicache-size {}", (bytes / workers as usize / 1_000_000_000).max(1))
        }
        EngineKind::Llamacpp => format!("--cache-ram {}", bytes >> 20),
        EngineKind::Sim => String::new(),
    };
    line.split_whitespace().map(String::from).collect()
}

fn source_error(source: Option<&str>, engine: EngineKind) -> Option<&'static str> {
    match source {
        None if engine.traits().weights == WeightsFormat::Unneeded => None,
        None => Some("is required: the path of the weights on the nodes"),
        Some(source) if source.contains("://") && source.len() <= 4096 => match source.parse::<Remote>() {
            Ok(remote) if engine.traits().weights == WeightsFormat::GgufFile && remote.file().is_none() => {
                Some("must end in the name of a GGUF file for llama.cpp, as in hf://org/repo@main/model-q4_k_m.gguf")
            }
            read => read.err(),
        },
        Some(source) if !source.starts_with('/') || source.contains('\0') || source.len() > 4096 => {
            Some("must be an absolute path on the nodes, such as /models/Llama-3.3-70B-Instruct")
        }
        Some(_) => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_engine_is_given_the_size_of_its_offloaded_cache_in_its_own_unit() {
        let line = |engine| offload_args(engine, ByteSize::mib(400 * 1024), 4).join(" ");
        assert_eq!(line(EngineKind::Vllm), "--kv-offloading-size 400");
        assert_eq!(line(EngineKind::Sglang), "--enable-hierarchical-cache --hicache-size 107");
        assert_eq!(line(EngineKind::Llamacpp), "--cache-ram 409600");
    }
}
