//! Infers a node's GPUs from its Kubernetes labels and Pools, when its agent cannot reach the driver.

use std::collections::BTreeMap;

use llmgw_config::settings::Gpus;
use llmgw_fleet::{Capability, Gpu, NO_SOURCE, class};

use super::{MAX_GPUS, Node};
use crate::Pool;

const FROM_LABELS: &str = "labels";
const FROM_POOL: &str = "pool";
/// The labels in which GKE and Karpenter name a node's GPU model. They do not give its exact memory.
const CLOUD_LABELS: [&str; 2] = ["cloud.google.com/gke-accelerator", "karpenter.k8s.aws/instance-gpu-name"];

/// What GPU feature discovery and the cloud have labelled a node with.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct GpuLabels {
    product: Option<String>,
    memory_mib: Option<u64>,
    class: Option<String>,
    count: Option<u32>,
    capability: Option<Capability>,
}

impl GpuLabels {
    pub fn read(labels: &BTreeMap<String, String>, settings: &Gpus) -> Self {
        let nvidia = |name: &str| labels.get(&format!("nvidia.com/gpu.{name}"));
        let number = |name: &str| nvidia(name)?.parse::<u32>().ok();
        let product = nvidia("product").or(CLOUD_LABELS.iter().find_map(|name| labels.get(*name)));
        let product = product.map(|product| product.trim_end_matches("-SHARED"));
        let memory_mib = number("memory").map(u64::from).filter(|memory| *memory > 0);
        Self {
            product: product.map(Into::into),
            memory_mib,
            class: product.zip(memory_mib).map(|(name, memory)| settings.class_of(name, class::of(name, memory))),
            count: number("count"),
            capability: number("compute.major")
                .zip(number("compute.minor"))
                .map(|(major, minor)| Capability(major, minor)),
        }
    }

    /// Whether the node's GPU class may be taken from `pool`. A Pool without a node selector is ignored if the node's
    /// labels name another GPU model.
    fn agree_with_pool(&self, pool: &Pool, class: &str) -> bool {
        let agrees = |product: &String| class.starts_with(&format!("{}-", class::model(product)));
        !pool.node_selector.is_empty() || self.product.as_ref().is_none_or(agrees)
    }
}

impl Node {
    /// Whether the GPUs were inferred and not read from the driver. Their health and topology are then unknown.
    pub(crate) fn has_inferred_gpus(&self) -> bool {
        [FROM_LABELS, FROM_POOL].contains(&self.hardware.source.as_str())
    }

    pub(super) fn infer_gpus(&mut self, pools: &[Pool]) {
        let lacks_driver = self.hardware.source == NO_SOURCE || self.has_inferred_gpus();
        let Some((cluster, info)) = self.cluster.as_ref().zip(self.info.as_ref()).filter(|_| lacks_driver) else {
            return;
        };
        let labels = &cluster.gpu_labels;
        // GPU labels and allocatable GPUs vanish briefly when their DaemonSets restart. That must not move running
        // replicas, so the class and the number of the GPUs in use take precedence.
        let holders = || self.allocations.iter().filter(|allocation| allocation.holds_gpus);
        let class_in_use = holders().find_map(|allocation| allocation.replica.workload.gpu_class.as_ref());
        let gpus_in_use: usize = holders().map(|allocation| allocation.gpus().len()).sum();

        let mut selecting = pools.iter().filter(|pool| pool.selects(&cluster.labels));
        let class_of_pool =
            selecting.find_map(|pool| pool.gpu_class.as_ref().filter(|class| labels.agree_with_pool(pool, class)));
        let class = class_in_use.or(labels.class.as_ref()).or(class_of_pool);
        // Prefer the label's count, because a device plugin that shares GPUs advertises more than the node has.
        let count = (labels.count.unwrap_or(cluster.allocatable_gpus) as usize).max(gpus_in_use).min(MAX_GPUS);
        let is_mig = labels.product.as_ref().is_some_and(|product| product.contains("-MIG-"));
        let card = |class: &String, index: usize| Gpu {
            index: index as u32,
            uuid: format!("{}/{index}", info.name),
            name: labels.product.clone().unwrap_or_else(|| class.clone()),
            class: class.clone(),
            schedulable: !is_mig,
            reason: is_mig.then(|| "MIG is enabled, and llmgw does not place replicas on MIG slices".into()),
            memory_mib: labels.memory_mib.unwrap_or(0),
            compute_capability: labels.capability,
            ..Gpu::default()
        };
        let mut hardware = std::mem::take(&mut self.hardware);
        hardware.gpus = class.map(|class| (0..count).map(|index| card(class, index)).collect()).unwrap_or_default();
        hardware.source = match labels.class {
            _ if hardware.gpus.is_empty() => NO_SOURCE.into(),
            Some(_) => FROM_LABELS.into(),
            None => FROM_POOL.into(),
        };
        self.set_hardware(hardware);
    }
}
