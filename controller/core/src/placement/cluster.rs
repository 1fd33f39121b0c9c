//! Checks whether Kubernetes could run a shard's pod on a node, so that no pod is created that it would refuse.

use llmgw_fleet::pod::GpuAllocation;

use super::rejection::Obstacle;
use crate::node::{Membership, Node};

pub(super) fn check(node: &Node, pool: &Membership, uses_dra: bool) -> Result<(), Obstacle> {
    let Some((cluster, pod_options)) = node.cluster.as_ref().zip(pool.pod_options.as_ref()) else { return Ok(()) };
    if !cluster.is_ready {
        return Err(Obstacle::NotReady);
    } else if let Some(taint) = cluster.taints.iter().find(|taint| !pod_options.tolerates(taint)) {
        return Err(Obstacle::Tainted(format!("the Pool does not tolerate the taint {}", taint.key)));
    }
    let cards = &node.hardware.gpus;
    let healthy = || cards.iter().filter(|gpu| gpu.schedulable);
    let has_other_kind = || {
        node.allocations.iter().any(|allocation| {
            allocation.holds_gpus
                && !allocation.gpus().is_empty()
                && allocation.replica.counts_gpus() != node.counts_gpus()
        })
    };
    Err(match pod_options.gpu_allocation {
        _ if pool.gpu_class.is_none() => return Ok(()),
        _ if has_other_kind() => Obstacle::OtherAllocation,
        GpuAllocation::Pinned if uses_dra => Obstacle::OtherAllocation,
        GpuAllocation::Pinned if node.has_inferred_gpus() => Obstacle::NoDriver,
        GpuAllocation::Pinned if cluster.taints.is_empty() => Obstacle::NotDedicated,
        GpuAllocation::Pinned if cluster.foreign_gpus > 0 => Obstacle::OtherAllocation,
        GpuAllocation::DevicePlugin if cluster.allocatable_gpus == 0 && !uses_dra => Obstacle::NoDevicePlugin,
        GpuAllocation::DevicePlugin if healthy().zip(healthy().skip(1)).any(|(a, b)| a.name != b.name) => {
            Obstacle::MixedCards
        }
        GpuAllocation::DevicePlugin if healthy().count() < cards.len().min(cluster.allocatable_gpus as usize) => {
            Obstacle::BadCardOnOffer
        }
        _ => return Ok(()),
    })
}
