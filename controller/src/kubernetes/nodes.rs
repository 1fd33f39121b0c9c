//! Watches the cluster's nodes, and counts the GPUs that pods other than llmgw's have requested on each.

use std::collections::BTreeMap;

use k8s_openapi::{
    api::{
        core::v1::{Node, Pod},
        scheduling::v1::PriorityClass,
    },
    apimachinery::pkg::api::resource::Quantity,
};
use kube::{
    Api, Client, ResourceExt,
    api::{ApiResource, NotUsed, Object},
    runtime::watcher::Config,
};
use llmgw_config::{Settings, settings::Gpus};
use llmgw_controller_core::{ClusterNode, GpuLabels};
use llmgw_fleet::pod::{GPU_RESOURCE, PLACEHOLDER_LABEL, REPLICA_LABEL, Taint};
use serde::Deserialize;
use tokio::task::JoinSet;

use super::watch::{self, Watched};

/// These taints are ignored, since they repeat what the node's spec and conditions say.
const IMPLIED_TAINTS: [&str; 3] =
    ["node.kubernetes.io/unschedulable", "node.kubernetes.io/not-ready", "node.kubernetes.io/unreachable"];

pub(super) struct Nodes {
    nodes: Watched<ClusterNode>,
    requests: Watched<GpuRequest>,
    /// The value of each PriorityClass whose pods preempt others.
    priorities: Watched<i32>,
    /// The PriorityClass of engines whose Pool names none.
    default_class: String,
}

/// The GPU request of a pod that is not llmgw's.
#[derive(PartialEq)]
struct GpuRequest {
    node: String,
    gpus: u32,
    priority: i32,
}

/// Only the fields that are needed, since every pod in the cluster is deserialised into this.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct PodSpec {
    node_name: String,
    priority: i32,
    containers: Vec<Container>,
    init_containers: Vec<Container>,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Container {
    resources: Resources,
    restart_policy: Option<String>,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
struct Resources {
    limits: BTreeMap<String, Quantity>,
}

impl Nodes {
    pub(super) async fn watch(client: &Client, settings: &Settings, tasks: &mut JoinSet<()>) -> Self {
        let own_namespace = Some(settings.kubernetes.models_namespace.clone());
        let request = move |pod: Object<PodSpec, NotUsed>| {
            let has_our_label =
                [REPLICA_LABEL, PLACEHOLDER_LABEL].iter().any(|label| pod.labels().contains_key(*label));
            let is_ours = pod.namespace() == own_namespace && has_our_label;
            let gpus = pod.spec.gpus();
            (gpus > 0 && !is_ours).then_some(GpuRequest { node: pod.spec.node_name, gpus, priority: pod.spec.priority })
        };
        let priority =
            |class: PriorityClass| (class.preemption_policy.as_deref() != Some("Never")).then_some(class.value);
        let gpus = settings.agent.gpus.clone();
        let pods = Api::all_with(client.clone(), &ApiResource::erase::<Pod>(&()));
        let running = Config::default().fields("spec.nodeName!=,status.phase!=Succeeded,status.phase!=Failed");
        Self {
            nodes: watch::start(
                Api::all(client.clone()),
                Config::default(),
                move |node| Some(cluster_node(node, &gpus)),
                tasks,
            )
            .await,
            priorities: watch::start(Api::all(client.clone()), Config::default(), priority, tasks).await,
            default_class: settings.kubernetes.engine_priority_class(),
            requests: watch::start(pods, running, request, tasks).await,
        }
    }

    pub(super) fn current(&self) -> BTreeMap<String, ClusterNode> {
        let mut nodes = self.nodes.borrow().clone();
        let priorities = self.priorities.borrow();
        let named = priorities.iter().map(|(class, value)| (Some(class), *value));
        let classes = Vec::from_iter(named.chain(priorities.get(&self.default_class).map(|value| (None, *value))));
        for request in self.requests.borrow().values() {
            let Some(node) = nodes.get_mut(&request.node) else { continue };
            node.foreign_gpus = node.foreign_gpus.saturating_add(request.gpus);
            for (class, _) in classes.iter().filter(|(_, value)| *value > request.priority) {
                let preemptible = node.preemptible_gpus.entry(class.cloned()).or_default();
                *preemptible = preemptible.saturating_add(request.gpus);
            }
        }
        nodes
    }

    pub(super) async fn changed(&mut self) {
        tokio::select! {
            Ok(()) = self.nodes.changed() => {}
            Ok(()) = self.requests.changed() => {}
            Ok(()) = self.priorities.changed() => {}
            else => std::future::pending().await,
        }
    }
}

impl PodSpec {
    /// The pod's effective GPU request. An init container frees its GPUs when it exits, while a sidecar keeps them.
    fn gpus(&self) -> u32 {
        let gpus_of = |container: &Container| count(container.resources.limits.get(GPU_RESOURCE));
        let mut peak = self.containers.iter().map(gpus_of).fold(0, u32::saturating_add);
        let mut sidecars: u32 = 0;
        for container in &self.init_containers {
            if container.restart_policy.is_some() {
                sidecars = sidecars.saturating_add(gpus_of(container));
            } else {
                peak = peak.max(gpus_of(container));
            }
        }
        peak.saturating_add(sidecars)
    }
}

fn cluster_node(node: Node, settings: &Gpus) -> ClusterNode {
    let labels = node.metadata.labels.unwrap_or_default();
    let spec = node.spec.unwrap_or_default();
    let status = node.status.unwrap_or_default();
    let taints = spec.taints.into_iter().flatten();
    let taints = taints.filter(|taint| taint.effect != "PreferNoSchedule" && !IMPLIED_TAINTS.contains(&&*taint.key));
    ClusterNode {
        exists: true,
        is_ready: status.conditions.iter().flatten().any(|found| found.type_ == "Ready" && found.status == "True"),
        is_cordoned: spec.unschedulable.unwrap_or_default(),
        gpu_labels: GpuLabels::read(&labels, settings),
        labels,
        taints: taints
            .map(|taint| Taint {
                evicts: taint.effect == "NoExecute",
                key: taint.key,
                value: taint.value.unwrap_or_default(),
            })
            .collect(),
        allocatable_gpus: count(status.allocatable.unwrap_or_default().get(GPU_RESOURCE)),
        ..ClusterNode::default()
    }
}

fn count(quantity: Option<&Quantity>) -> u32 {
    quantity.and_then(|quantity| quantity.0.replace('k', "000").parse().ok()).unwrap_or(0)
}
