//! The Pool resource: hardware of one GPU class on one fabric.

use std::{collections::BTreeMap, sync::Arc};

use llmgw_config::{FabricLabel, OBJECT_NAME_PATTERN, OBJECT_NAME_RULE, Problems, is_object_name, yaml::Document};
use llmgw_fleet::pod::{GpuAllocation, PodOptions, Quantity, Toleration};
use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::Deserialize;

use super::Resource;

/// A valid Pool.
#[derive(Debug, Clone, PartialEq)]
pub struct Pool {
    pub name: String,
    /// `None` for CPUs.
    pub gpu_class: Option<String>,
    pub fabric: Option<FabricLabel>,
    pub node_selector: BTreeMap<String, String>,
    pub relative_cost: f64,
    pub pod_options: Arc<PodOptions>,
}

/// Hardware that is granted to llmgw: one GPU class on one fabric.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [
    {"rule": "has(self.gpuClass) || self.?gpuAllocation.orValue('') != 'Pinned'", "fieldPath": ".gpuAllocation", "message": "can be `Pinned` only with a `gpuClass`"},
    {"rule": "!has(self.tolerations) || self.tolerations.all(t, has(t.key) || t.?operator.orValue('') == 'Exists')", "fieldPath": ".tolerations", "message": "each needs a `key`, or `operator: Exists`"},
]))]
struct PoolSpec {
    /// The GPU class, as `kubectl get gpunodes` shows it, such as `h100-80g`. Left out for CPUs.
    #[schemars(length(max = 253), pattern(OBJECT_NAME_PATTERN))]
    gpu_class: Option<String>,
    /// The InfiniBand or RoCE fabric that the nodes share. Replicas on several nodes need one.
    fabric: Option<FabricLabel>,
    /// The labels that a node must have. Every node with the class if left out.
    node_selector: Option<BTreeMap<String, String>>,
    /// The pool's cost relative to other pools. Cheaper pools are filled first. 1 if left out.
    #[schemars(range(min = 0, max = 1_000_000))]
    relative_cost: Option<f64>,
    /// `DevicePlugin`, the default, requests nvidia.com/gpu. `Pinned` takes exact cards, and only on tainted nodes.
    gpu_allocation: Option<GpuAllocation>,
    /// The tolerations of engine pods. Nodes with other taints are not used.
    #[schemars(length(max = 64))]
    tolerations: Option<Vec<Toleration>>,
    /// The RuntimeClass of engine pods.
    runtime_class_name: Option<String>,
    /// The PriorityClass of engine pods. They preempt pods of a lower class, and pods of a higher class preempt them
    /// without a drain. The chart's `models.priorityClassName` if left out.
    priority_class_name: Option<String>,
    /// The RDMA resources that each pod requests if its replica spans several nodes or has a `role`, such as
    /// `rdma/hca_shared_devices_a: 1`.
    rdma_resources: Option<BTreeMap<String, Quantity>>,
    /// Whether RDMA devices have the same names in a pod as on its node, so that engines can be told which to use. As `hostNetwork` if left out.
    host_rdma_names: Option<bool>,
    /// Whether engine pods use their node's network. The chart's `models.allowHostNetwork` must allow it.
    host_network: Option<bool>,
    /// Annotations for engine pods, such as those that attach a second network.
    pod_annotations: Option<BTreeMap<String, String>>,
    /// Labels for engine pods, such as `kueue.x-k8s.io/queue-name`.
    pod_labels: Option<BTreeMap<String, String>>,
    /// The CDI device kind of `Pinned` GPUs, if the container runtime uses CDI, such as `runtime.nvidia.com/gpu`.
    #[schemars(pattern("^[a-z0-9.-]+/[a-z0-9._-]+$"))]
    cdi_kind: Option<String>,
}

impl Pool {
    pub fn spec_schema(generator: SchemaGenerator) -> Schema {
        generator.into_root_schema_for::<PoolSpec>()
    }

    pub(super) fn read(document: &Document) -> Result<Self, Problems> {
        let Resource::<Option<PoolSpec>> { metadata, spec, .. } = document.parse()?;
        let spec = spec.unwrap_or_default();
        let mut problems = Vec::new();
        for (field, name) in [("metadata.name", Some(&metadata.name)), ("spec.gpuClass", spec.gpu_class.as_ref())] {
            if !name.is_none_or(|name| is_object_name(name)) {
                problems.push(document.problem(field, OBJECT_NAME_RULE));
            }
        }
        for (field, message) in spec.fabric.iter().flat_map(FabricLabel::field_errors) {
            problems.push(document.problem(&format!("spec.fabric.{field}"), message));
        }
        let relative_cost = spec.relative_cost.unwrap_or(1.0);
        if !(0.0..=1e6).contains(&relative_cost) {
            problems.push(document.problem("spec.relativeCost", "must be from 0 to 1000000"));
        }
        let mut pod_options = PodOptions {
            gpu_allocation: spec.gpu_allocation.unwrap_or_default(),
            tolerations: spec.tolerations.unwrap_or_default(),
            runtime_class_name: spec.runtime_class_name,
            priority_class_name: spec.priority_class_name,
            rdma_resources: spec.rdma_resources.unwrap_or_default(),
            host_rdma_names: spec.host_rdma_names,
            host_network: spec.host_network.unwrap_or_default(),
            pod_annotations: spec.pod_annotations.unwrap_or_default(),
            pod_labels: spec.pod_labels.unwrap_or_default(),
            cdi_kind: spec.cdi_kind,
        };
        problems.extend(
            pod_options.field_errors().iter().map(|(field, why)| document.problem(&format!("spec.{field}"), why)),
        );
        if spec.gpu_class.is_some() {
            pod_options.tolerate_gpu_taint();
        }
        Problems(problems).or(Self {
            pod_options: pod_options.into(),
            name: metadata.name,
            gpu_class: spec.gpu_class,
            fabric: spec.fabric,
            node_selector: spec.node_selector.unwrap_or_default(),
            relative_cost,
        })
    }

    pub(crate) fn selects(&self, labels: &BTreeMap<String, String>) -> bool {
        self.node_selector.iter().all(|(key, value)| labels.get(key) == Some(value))
    }

    pub(crate) fn fabric_name(&self) -> Option<&str> {
        self.fabric.as_ref().map(|fabric| fabric.name.as_str())
    }
}
