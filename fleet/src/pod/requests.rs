//! The resources that a shard requests from the scheduler. An engine's pod and its placeholder pod request the same.

use serde_json::{Value, json};

use super::{GPU_RESOURCE, GpuAllocation, PodOptions, Quantity};
use crate::Workload;

/// The name of a DRA claim within its pod.
const CLAIM: &str = "gpus";

pub struct Requests {
    /// A container's `resources`.
    pub resources: Value,
    /// A pod's `resourceClaims`.
    pub claims: Value,
}

impl Requests {
    pub fn of(workload: &Workload, options: &PodOptions) -> Self {
        let template = workload.container.resource_claim_template_name.as_ref();
        let mut resources = workload.container.resources.clone();
        if template.is_none() && options.gpu_allocation == GpuAllocation::DevicePlugin && workload.gpus_per_node > 0 {
            resources.limits.insert(GPU_RESOURCE.into(), Quantity(workload.gpus_per_node.to_string()));
        }
        if workload.needs_fabric() {
            resources.limits.extend(options.rdma_resources.clone());
        }
        let mut resources = json!(resources);
        let Some(template) = template else { return Self { resources, claims: Value::Null } };
        resources["claims"] = json!([{"name": CLAIM}]);
        Self { resources, claims: json!([{"name": CLAIM, "resourceClaimTemplateName": template}]) }
    }
}
