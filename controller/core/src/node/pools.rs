//! Which fabrics a node is on, and which pools its hardware is in.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use llmgw_fleet::{LinkLayer, Port, UNKNOWN_CLASS, pod::PodOptions};

use super::Node;
use crate::Pool;

const DEFAULT_COST: f64 = 1.0;

/// A node's ports on one fabric.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Attachment {
    pub(crate) fabric: String,
    pub(crate) rails: Rails,
    pub(crate) active: Vec<Port>,
}

/// The link layer and the speeds of a node's ports on a fabric. Nodes can share a replica only if these are equal,
/// because NCCL hangs when its ranks' devices differ.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Rails {
    link_layer: LinkLayer,
    /// Each port's rate in Mb/s, or `None` if the port is down.
    rates: Vec<Option<u64>>,
}

/// A node's membership in one pool.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Membership {
    pub(crate) pool: String,
    pub(crate) gpu_class: Option<String>,
    pub(crate) fabric: Option<String>,
    pub(crate) cost: f64,
    /// No Pool resource declares this pool.
    pub(crate) is_implicit: bool,
    /// `None` outside Kubernetes.
    pub(crate) pod_options: Option<Arc<PodOptions>>,
}

impl Node {
    pub(crate) fn join_pools(&mut self, pools: &[Pool]) {
        self.infer_gpus(pools);
        let Some(labels) = self.labels().filter(|_| self.info.is_some()) else { return };
        let selecting: Vec<&Pool> = pools.iter().filter(|pool| pool.selects(labels)).collect();
        let described = self.hardware.gpus.iter().filter(|gpu| gpu.class != UNKNOWN_CLASS);
        let classes: BTreeSet<Option<&str>> = described.map(|gpu| Some(gpu.class.as_str())).chain([None]).collect();
        // A Pool applies only to nodes that have its class: others may have the same device names on another fabric.
        let own: Vec<&Pool> =
            selecting.into_iter().filter(|pool| classes.contains(&pool.gpu_class.as_deref())).collect();
        self.attachments = attachments(&self.hardware.ports, &own);

        let fabrics: Vec<&str> = self.attachments.iter().map(|attachment| attachment.fabric.as_str()).collect();
        let mut memberships: Vec<Membership> = Vec::new();
        for pool in own.iter().filter(|pool| pool.fabric_name().is_none_or(|name| fabrics.contains(&name))) {
            let is_same =
                |older: &Membership| older.gpu_class == pool.gpu_class && older.fabric.as_deref() == pool.fabric_name();
            // `Pinned` and `DevicePlugin` pools cannot share a node, because the kubelet could give a pinned GPU to
            // another pod.
            let conflicts = |older: &Membership| {
                let differs = older
                    .pod_options
                    .as_ref()
                    .is_some_and(|pod_options| pod_options.gpu_allocation != pool.pod_options.gpu_allocation);
                differs && older.gpu_class.is_some() && pool.gpu_class.is_some()
            };
            if !memberships.iter().any(|older| is_same(older) || conflicts(older)) {
                let pod_options = self.cluster.as_ref().map(|_| pool.pod_options.clone());
                memberships.push(Membership { pod_options, ..Membership::declared(pool) });
            }
        }
        // On Kubernetes there are no implicit pools: llmgw uses only the hardware that a Pool declares.
        if self.cluster.is_some() {
            self.memberships = memberships;
            return;
        }
        let places = fabrics.iter().copied().map(Some).chain(fabrics.is_empty().then_some(None));
        for (class, fabric) in classes.iter().flat_map(|class| places.clone().map(|fabric| (*class, fabric))) {
            if !pools.iter().any(|pool| pool.gpu_class.as_deref() == class && pool.fabric_name() == fabric) {
                memberships.push(Membership::implicit(class, fabric, pools));
            }
        }
        self.memberships = memberships;
    }
}

impl Membership {
    pub(crate) fn declared(pool: &Pool) -> Self {
        Self {
            pool: pool.name.clone(),
            gpu_class: pool.gpu_class.clone(),
            fabric: pool.fabric_name().map(Into::into),
            cost: pool.relative_cost,
            is_implicit: false,
            pod_options: None,
        }
    }

    fn implicit(class: Option<&str>, fabric: Option<&str>, declared: &[Pool]) -> Self {
        let mut pool = [class.or(Some("cpu")), fabric].into_iter().flatten().collect::<Vec<_>>().join(".");
        while declared.iter().any(|other| other.name == pool) {
            pool += ".implicit";
        }
        Self {
            pool,
            gpu_class: class.map(Into::into),
            fabric: fabric.map(Into::into),
            cost: DEFAULT_COST,
            is_implicit: true,
            pod_options: None,
        }
    }
}

fn attachments(ports: &[Port], pools: &[&Pool]) -> Vec<Attachment> {
    let mut by_fabric: BTreeMap<&str, Vec<&Port>> = BTreeMap::new();
    for port in ports {
        if let Some(fabric) = port.fabric_among(pools.iter().filter_map(|pool| pool.fabric.as_ref())) {
            by_fabric.entry(fabric).or_default().push(port);
        }
    }
    let attachment = |(fabric, mut ports): (&str, Vec<&Port>)| {
        // A fabric label may cover both InfiniBand and RoCE ports, which cannot reach each other, so keep only one
        // kind.
        let link_layer = ports.iter().map(|port| port.link_layer).min().unwrap_or_default();
        ports.retain(|port| port.link_layer == link_layer);
        let rate = |port: &&Port| port.active.then(|| (port.rate_gbps.unwrap_or(0.0) * 1000.0) as u64);
        let rails = Rails { link_layer, rates: ports.iter().map(rate).collect() };
        Attachment {
            fabric: fabric.into(),
            rails,
            active: ports.into_iter().filter(|port| port.active).cloned().collect(),
        }
    };
    by_fabric.into_iter().map(attachment).collect()
}
