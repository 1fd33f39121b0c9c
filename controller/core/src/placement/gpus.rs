//! Which of a node's free GPUs a shard gets.

use llmgw_fleet::{Gpu, Port};

use crate::node::Attachment;

pub(super) struct Choice<'a> {
    pub(super) gpus: Vec<&'a Gpu>,
    pub(super) gpu_score: GpuScore,
}

/// Lower is better, and each field outweighs all that follow it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct GpuScore {
    pub(super) strikes: u32,
    pub(super) splits_nvlink: bool,
    pub(super) hca_distance: u32,
    splits_numa: bool,
    /// The size of the NVLink or NUMA group that the GPUs come from. Using the smallest keeps larger groups whole.
    group_size: usize,
}

impl GpuScore {
    fn is_ideal(self) -> bool {
        self.strikes + self.hca_distance == 0 && !self.splits_nvlink && !self.splits_numa
    }
}

/// An NVLink domain and a NUMA node, either of which a grouping may ignore.
type Place = (Option<u32>, Option<u32>);

const GROUPINGS: [fn(&Gpu) -> Place; 4] = [
    |gpu| (gpu.nvlink_domain, gpu.numa_node),
    |gpu| (gpu.nvlink_domain, None),
    |gpu| (None, gpu.numa_node),
    |_| (None, None),
];

pub(super) fn choose<'a>(
    free: &[&'a Gpu],
    count: usize,
    fabric: Option<&Attachment>,
    strikes: impl Fn(&Gpu) -> u32,
) -> Option<Choice<'a>> {
    if free.len() < count {
        return None;
    }
    let distance =
        |gpu: &Gpu| fabric.and_then(|fabric| fabric.active.iter().map(|port| hops(gpu, port)).min()).unwrap_or(0);
    let mut cards: Vec<(u32, u32, &Gpu)> = free.iter().map(|gpu| (strikes(gpu), distance(gpu), *gpu)).collect();
    let mut best: Option<Choice<'a>> = None;
    for place_of in GROUPINGS {
        cards.sort_by_key(|(strikes, distance, gpu)| (place_of(gpu), *strikes, *distance, gpu.index));
        for group in cards.chunk_by(|a, b| place_of(a.2) == place_of(b.2)) {
            let Some(chosen @ [(_, _, first), others @ ..]) = group.get(..count) else { continue };
            let gpu_score = GpuScore {
                strikes: chosen.iter().map(|(strikes, ..)| strikes).sum(),
                splits_nvlink: others
                    .iter()
                    .any(|(.., gpu)| gpu.nvlink_domain.is_none() || gpu.nvlink_domain != first.nvlink_domain),
                hca_distance: chosen.iter().map(|(_, distance, _)| distance).sum(),
                splits_numa: others.iter().any(|(.., gpu)| gpu.numa_node != first.numa_node),
                group_size: group.len(),
            };
            if best.as_ref().is_none_or(|best| gpu_score < best.gpu_score) {
                let mut gpus: Vec<&Gpu> = chosen.iter().map(|(.., gpu)| *gpu).collect();
                gpus.sort_by_key(|gpu| gpu.index);
                best = Some(Choice { gpus, gpu_score });
            }
        }
        // A coarser grouping could find only the same cards, or worse ones.
        if best.as_ref().is_some_and(|best| free.len() == count || best.gpu_score.is_ideal()) {
            break;
        }
    }
    best
}

/// The distance from a GPU to a port: 0 for one of its nearest HCAs, 1 on the same NUMA node, and otherwise 2.
fn hops(gpu: &Gpu, port: &Port) -> u32 {
    let shares_numa = gpu.numa_node.is_some() && gpu.numa_node == port.numa_node;
    if gpu.nearest_hcas.contains(&port.hca) {
        0
    } else if shares_numa {
        1
    } else {
        2
    }
}
