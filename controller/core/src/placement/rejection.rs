//! Why a pool cannot take a replica, in words.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
};

use llmgw_fleet::Workload;

use crate::node::Membership;

/// What keeps a shard off a node. Later variants mean that the node came closer to fitting.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Obstacle {
    Unreachable,
    NotReady,
    Cordoned,
    Tainted(String),
    KeepsFailing,
    NoFabric,
    FabricMismatch,
    PortsDown,
    NoDecode,
    ProbeFailed,
    NoDriver,
    NotDedicated,
    NoDevicePlugin,
    MixedCards,
    BadCardOnOffer,
    OtherAllocation,
    NoCpuRoom,
    TooFewGpus,
    Unfit(String),
}

/// A rejection's kind, for a metric's label.
pub(crate) type Reason = &'static str;

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Rejection {
    pub(crate) profile: String,
    pub(crate) pool: Option<String>,
    pub(crate) reason: Reason,
    pub(crate) message: String,
    pub(super) has_avoided_nodes: bool,
}

impl Obstacle {
    pub(super) fn describe(&self) -> (Reason, &str) {
        match self {
            Self::Unreachable => ("node_unreachable", "unreachable"),
            Self::Cordoned => ("cordoned", "cordoned"),
            Self::NotReady => ("node_not_ready", "not ready"),
            Self::Tainted(why) => ("tainted", why),
            Self::NotDedicated => ("gpu_allocation", "`Pinned` needs a taint that keeps other pods away"),
            Self::NoDriver => ("gpu_allocation", "`Pinned` needs NVML; set the chart's agent.privileged"),
            Self::NoDevicePlugin => (
                "gpu_allocation",
                "no nvidia.com/gpu is allocatable; run the device plugin, or set a profile's resourceClaimTemplateName",
            ),
            Self::MixedCards => ("gpu_allocation", "the cards differ, and the device plugin may hand out any"),
            Self::BadCardOnOffer => ("gpu_allocation", "the device plugin still offers a card that is unschedulable"),
            Self::OtherAllocation => ("gpu_allocation", "pinned and requested GPUs cannot share a node"),
            Self::KeepsFailing => ("keeps_failing", "the profile keeps failing there"),
            Self::NoFabric => ("no_fabric", "on no known fabric"),
            Self::FabricMismatch => ("fabric_mismatch", "does not seem to be on the fabric; see `ctl get nodes`"),
            Self::PortsDown => ("ports_down", "no active port on the fabric"),
            Self::NoDecode => ("no_decode", "no decode replica that names this Model is on the fabric"),
            Self::ProbeFailed => ("probe_failed", "the hardware probe fails"),
            Self::NoCpuRoom => ("no_room", "at the limit of agent.cpuReplicas"),
            Self::TooFewGpus => ("no_room", "too few free GPUs"),
            Self::Unfit(why) => ("unfit", why),
        }
    }
}

impl Rejection {
    pub(super) fn no_pool(workload: &Workload, classes: &BTreeSet<&str>) -> Self {
        let wanted = workload.gpu_class.as_deref().unwrap_or("cpu");
        let message = match Vec::from_iter(classes.iter().copied()).join(", ") {
            known if known.is_empty() => "no agent has reported a node that is in a pool".into(),
            known => format!("no pool has class {wanted}; there are: {known}"),
        };
        Self { profile: workload.profile.clone(), pool: None, reason: "no_pool", message, has_avoided_nodes: false }
    }

    /// Explains why a pool has no room. `able` holds the nodes that could take a shard, grouped by GPU name and rails.
    /// A replica cannot span groups.
    pub(super) fn of_pool(
        workload: &Workload,
        pool: &Membership,
        able: Vec<Vec<&str>>,
        obstacles: &BTreeMap<Obstacle, Vec<&str>>,
    ) -> Self {
        let mut parts = vec![format!("needs {}", needs(workload))];
        match &able[..] {
            [] => {}
            [nodes] => parts.push(format!("only {} could take a shard", listed(nodes))),
            groups => {
                let groups: Vec<String> = groups.iter().take(4).map(|nodes| listed(nodes)).collect();
                parts.push(format!("cards or rails differ between {}", groups.join(" and ")));
            }
        }
        parts.extend(obstacles.iter().map(|(obstacle, nodes)| format!("{}: {}", listed(nodes), obstacle.describe().1)));
        let nearest = obstacles.keys().next_back().map_or("too_few_nodes", |obstacle| obstacle.describe().0);
        Self {
            profile: workload.profile.clone(),
            pool: Some(pool.pool.clone()),
            reason: if able.len() > 1 { "nodes_differ" } else { nearest },
            message: parts.join("; "),
            has_avoided_nodes: obstacles.contains_key(&Obstacle::KeepsFailing),
        }
    }
}

impl fmt::Display for Rejection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let pool = self.pool.as_ref().map(|pool| format!(" in pool {pool}")).unwrap_or_default();
        write!(f, "profile {}{pool}: {}", self.profile, self.message)
    }
}

fn needs(workload: &Workload) -> String {
    let nodes = if workload.nodes == 1 { "a node".into() } else { format!("{} nodes of one fabric", workload.nodes) };
    match workload.gpus_per_node {
        0 => nodes,
        1 => format!("1 free GPU on {}{nodes}", if workload.nodes == 1 { "" } else { "each of " }),
        gpus => format!("{gpus} free GPUs on {}{nodes}", if workload.nodes == 1 { "" } else { "each of " }),
    }
}

fn listed(nodes: &[&str]) -> String {
    const MOST: usize = 3;
    match nodes.split_at_checked(MOST) {
        Some((shown, rest)) if !rest.is_empty() => format!("{} and {} more", shown.join(", "), rest.len()),
        _ => nodes.join(", "),
    }
}
