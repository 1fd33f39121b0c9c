//! The settings of an engine's pod that come from its Pool.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{GPU_RESOURCE, Quantity};
use crate::rules::FieldError;

/// A Pool's settings for the pods that run on its nodes.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct PodOptions {
    pub gpu_allocation: GpuAllocation,
    pub tolerations: Vec<Toleration>,
    pub runtime_class_name: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub priority_class_name: Option<String>,
    pub rdma_resources: BTreeMap<String, Quantity>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub host_rdma_names: Option<bool>,
    pub host_network: bool,
    pub pod_annotations: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub pod_labels: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cdi_kind: Option<String>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum GpuAllocation {
    #[default]
    DevicePlugin,
    Pinned,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Toleration {
    /// The taint key to tolerate. Matches every key if left out.
    key: Option<String>,
    /// How the taint's value is matched. Defaults to `Equal`.
    operator: Option<Operator>,
    /// The taint value to match when the operator is `Equal`.
    value: Option<String>,
    /// The taint effect to tolerate. Matches every effect if left out.
    effect: Option<Effect>,
    /// How many seconds a pod stays on a node after a `NoExecute` taint is added.
    toleration_seconds: Option<i64>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
enum Operator {
    Equal,
    Exists,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
enum Effect {
    NoSchedule,
    PreferNoSchedule,
    NoExecute,
}

/// A taint that keeps new pods off a node.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Taint {
    pub key: String,
    pub value: String,
    pub evicts: bool,
}

impl PodOptions {
    /// Managed clusters put this taint on every GPU node, and let any pod that requests a GPU tolerate it.
    pub fn tolerate_gpu_taint(&mut self) {
        let key = Some(GPU_RESOURCE.into());
        let operator = Some(Operator::Exists);
        self.tolerations.push(Toleration { key, operator, effect: Some(Effect::NoSchedule), ..Toleration::default() });
    }

    /// Whether RDMA devices have the same names in a pod as on its node.
    pub fn has_host_rdma_names(&self) -> bool {
        self.host_rdma_names.unwrap_or(self.host_network)
    }

    pub fn tolerates(&self, taint: &Taint) -> bool {
        self.tolerations.iter().any(|own| {
            let effect = if taint.evicts { Effect::NoExecute } else { Effect::NoSchedule };
            own.effect.is_none_or(|own| own == effect)
                && own.key.as_deref().is_none_or(|key| key.is_empty() || key == taint.key)
                && (own.operator == Some(Operator::Exists) || own.value.as_deref().unwrap_or_default() == taint.value)
        })
    }

    pub fn field_errors(&self) -> Vec<FieldError> {
        let mut field_errors: Vec<FieldError> = Vec::new();
        for (name, amount) in &self.rdma_resources {
            if !amount.is_valid() {
                field_errors.push((format!("rdmaResources.{name}"), Quantity::RULE.into()));
            }
        }
        for (index, toleration) in self.tolerations.iter().enumerate() {
            if toleration.key.is_none() && toleration.operator != Some(Operator::Exists) {
                field_errors.push((format!("tolerations[{index}]"), "needs a `key`, or `operator: Exists`".into()));
            }
        }
        for name in self.pod_labels.keys().filter(|name| is_own_label(name)) {
            field_errors.push((format!("podLabels.{name}"), "is a label that llmgw sets".into()));
        }
        field_errors
    }
}

fn is_own_label(name: &str) -> bool {
    name.starts_with("llmgw.dev/") || ["app.kubernetes.io/name", "app.kubernetes.io/component"].contains(&name)
}
