//! Turns what the GPU driver and sysfs report into the `Hardware` that placement uses.

mod port;
mod simulated;
pub mod smi;
pub mod xids;

use llmgw_config::settings::Agent;
use llmgw_fleet::{Gpu, Hardware, Interconnect, Port, UNKNOWN_CLASS, class};
pub use port::read_port;
pub use simulated::simulated;

/// Xid errors that an application causes on a healthy GPU.
const APPLICATION_XIDS: [u32; 6] = [13, 31, 43, 45, 68, 109];

/// The GPUs that one probe of the driver found.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct GpuInventory {
    pub source: &'static str,
    pub driver_version: Option<String>,
    pub cuda_version: Option<String>,
    pub cards: Vec<Card>,
}

/// One GPU as the driver describes it.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Card {
    /// The fields that the driver gives. [`assemble`] derives the others.
    pub gpu: Gpu,
    /// Why the driver cannot identify the GPU, such as after it has fallen off the bus.
    pub unreadable: Option<String>,
    /// Whether the GPU has no memory of its own, like a GB10.
    pub uses_system_memory: bool,
    pub is_mig: bool,
    /// Whether Fabric Manager has set the GPU up. Only some NVSwitch systems report this.
    pub has_joined_fabric: Option<bool>,
    pub links_to_switch: bool,
    /// The bus ids at the other end of its NVLinks.
    pub nvlink_peers: Vec<String>,
    pub row_remapping_failed: bool,
    pub needs_reset: bool,
    /// The PCI root and bridges above it, outermost first.
    pub upstream: Vec<String>,
}

/// One port of an RDMA adapter.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Adapter {
    pub port: Port,
    /// The PCI root and bridges above it, outermost first.
    pub upstream: Vec<String>,
}

/// Converts a bus id from the driver's format, `00000000:A8:00.0`, to that of sysfs, `0000:a8:00.0`.
pub fn bus_id(reported: &str) -> String {
    let id = reported.trim().to_ascii_lowercase();
    let domain = id.split_once(':').and_then(|(domain, rest)| Some((u32::from_str_radix(domain, 16).ok()?, rest)));
    domain.map_or(id.clone(), |(domain, rest)| format!("{domain:04x}:{rest}"))
}

/// Combines GPUs and RDMA adapters, and derives each GPU's class, health and topology.
pub fn assemble(inventory: GpuInventory, adapters: Vec<Adapter>, settings: &Agent) -> Hardware {
    let cards = in_bus_order(inventory.cards);
    let domains = nvlink_domains(&cards);
    let idle_mib = (settings.gpus.idle_memory.0 >> 20) as u64;
    let gpu = |(index, card): (usize, &Card)| {
        let mut gpu = card.gpu.clone();
        gpu.xid_errors.retain(|xid| !APPLICATION_XIDS.contains(xid));
        if gpu.uuid.is_empty() {
            gpu.uuid = format!("unknown-{index}");
        }
        let derived = if gpu.memory_mib == 0 { UNKNOWN_CLASS.into() } else { class::of(&gpu.name, gpu.memory_mib) };
        let reason = unschedulable_because(card, &gpu.xid_errors);
        Gpu {
            index: index as u32,
            class: settings.gpus.class_of(&gpu.name, derived),
            schedulable: reason.is_none(),
            reason,
            // In a container the processes of others are hidden, and only their memory shows.
            busy: !gpu.processes.is_empty() || gpu.memory_used_mib > Some(idle_mib),
            interconnect: match domains[index] {
                _ if card.is_on_switch() => Interconnect::Nvswitch,
                Some(_) => Interconnect::Nvlink,
                None => Interconnect::Pcie,
            },
            nvlink_domain: domains[index],
            nearest_hcas: nearest_hcas(card, &adapters),
            ..gpu
        }
    };
    let gpus = cards.iter().enumerate().map(gpu).collect();
    let port =
        |Adapter { port, .. }| Port { fabric: port.fabric_among(settings.fabrics.iter()).map(Into::into), ..port };
    Hardware {
        source: inventory.source.into(),
        driver_version: inventory.driver_version,
        cuda_version: inventory.cuda_version,
        gpus,
        ports: adapters.into_iter().map(port).collect(),
    }
}

/// A card whose bus id is unknown stays where the driver has listed it, so as not to shift the others' indices.
fn in_bus_order(cards: Vec<Card>) -> Vec<Card> {
    let (unplaced, placed): (Vec<_>, Vec<_>) =
        cards.into_iter().enumerate().partition(|(_, card)| card.gpu.bus_id.is_empty());
    let mut ordered = Vec::from_iter(placed.into_iter().map(|(_, card)| card));
    ordered.sort_by(|a, b| a.gpu.bus_id.cmp(&b.gpu.bus_id));
    for (index, card) in unplaced {
        ordered.insert(index, card);
    }
    ordered
}

impl Card {
    /// A GPU that the driver cannot read. `known` has the fields that are still known.
    pub fn unreadable(known: Gpu, why: &str) -> Self {
        Self { gpu: known, unreadable: Some(why.into()), ..Self::default() }
    }

    fn is_on_switch(&self) -> bool {
        self.links_to_switch || self.has_joined_fabric.is_some()
    }
}

fn unschedulable_because(card: &Card, xids: &[u32]) -> Option<String> {
    let errors = card.gpu.uncorrected_ecc_errors.unwrap_or(0);
    let reasons = [
        (card.unreadable.is_some(), format!("the driver cannot read it: {}", card.unreadable.as_deref().unwrap_or(""))),
        (card.is_mig, "MIG is enabled, and llmgw does not place replicas on MIG slices".to_owned()),
        (!xids.is_empty(), format!("the driver reported Xid {}", xids.first().unwrap_or(&0))),
        (card.row_remapping_failed, "its memory has rows that could not be remapped".into()),
        (errors > 0, format!("it has had {errors} uncorrected ECC errors since the driver was loaded")),
        (card.needs_reset, "the driver asks for it to be reset".into()),
        (card.has_joined_fabric == Some(false), "its NVSwitch fabric is not set up; is Fabric Manager running?".into()),
    ];
    reasons.into_iter().find(|(holds, _)| *holds).map(|(_, reason)| reason)
}

/// Returns each card's NVLink domain, identified by the domain's first card. All cards on an NVSwitch share a domain.
fn nvlink_domains(cards: &[Card]) -> Vec<Option<u32>> {
    let mut domains: Vec<usize> = (0..cards.len()).collect();
    for (a, one) in cards.iter().enumerate() {
        for (b, other) in cards.iter().enumerate() {
            if (one.is_on_switch() && other.is_on_switch()) || one.nvlink_peers.contains(&other.gpu.bus_id) {
                let kept = domains[a].min(domains[b]);
                let merged = domains[a].max(domains[b]);
                for first in domains.iter_mut().filter(|first| **first == merged) {
                    *first = kept;
                }
            }
        }
    }
    let is_shared = |first: usize| domains.iter().filter(|other| **other == first).count() > 1;
    domains.iter().map(|first| is_shared(*first).then_some(*first as u32)).collect()
}

fn nearest_hcas(card: &Card, adapters: &[Adapter]) -> Vec<String> {
    let nearness = |adapter: &Adapter| {
        let shared_bridges = card.upstream.iter().zip(&adapter.upstream).take_while(|(a, b)| a == b).count();
        // A virtual machine puts every device under one root, whatever its NUMA node.
        (shared_bridges.saturating_sub(1), card.gpu.numa_node.is_some() && card.gpu.numa_node == adapter.port.numa_node)
    };
    let usable = || adapters.iter().filter(|adapter| adapter.port.excluded.is_none());
    let best = usable().map(nearness).max().filter(|best| *best > (0, false));
    let mut hcas: Vec<String> =
        usable().filter(|adapter| Some(nearness(adapter)) == best).map(|adapter| adapter.port.hca.clone()).collect();
    hcas.dedup();
    hcas
}

/// Takes out of use the cards that the agent's own `CUDA_VISIBLE_DEVICES` does not list, by index or by the start of a UUID.
pub fn confine(hardware: &mut Hardware, visible: &str) {
    for gpu in hardware.gpus.iter_mut().filter(|gpu| gpu.schedulable) {
        let names_it = |item: &str| item.parse() == Ok(gpu.index) || (item.len() > 4 && gpu.uuid.starts_with(item));
        if !visible.split(',').map(str::trim).any(names_it) {
            gpu.schedulable = false;
            gpu.reason = Some("not in the agent's CUDA_VISIBLE_DEVICES".into());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cards(count: usize, change: impl Fn(usize, &mut Card)) -> GpuInventory {
        let card = |index: usize| {
            let gpu = Gpu { name: "NVIDIA A100".into(), bus_id: format!("0000:{index:02x}:00.0"), ..Gpu::default() };
            let mut card = Card { gpu, ..Card::default() };
            change(index, &mut card);
            card
        };
        GpuInventory { cards: (0..count).rev().map(card).collect(), ..GpuInventory::default() }
    }

    fn gpus(inventory: GpuInventory) -> Vec<Gpu> {
        assemble(inventory, Vec::new(), &Agent::default()).gpus
    }

    #[test]
    fn bridged_pairs_are_domains_of_their_own() {
        let found = gpus(cards(5, |index, card| card.nvlink_peers = vec![format!("0000:{:02x}:00.0", index ^ 1)]));
        assert_eq!(
            Vec::from_iter(found.iter().map(|gpu| gpu.nvlink_domain)),
            [Some(0), Some(0), Some(2), Some(2), None]
        );
        assert_eq!((found[0].interconnect, found[4].interconnect), (Interconnect::Nvlink, Interconnect::Pcie));
    }

    #[test]
    fn only_errors_of_the_hardware_make_a_card_unschedulable() {
        let found = gpus(cards(4, |index, card| match index {
            0 => card.gpu.xid_errors = vec![13, 43],
            1 => card.gpu.xid_errors = vec![31, 79],
            2 => card.gpu.uncorrected_ecc_errors = Some(2),
            _ => card.gpu.memory_used_mib = Some(70_000),
        }));
        assert_eq!(
            Vec::from_iter(found.iter().map(|gpu| (gpu.schedulable, gpu.busy))),
            [(true, false), (false, false), (false, false), (true, true)]
        );
        assert_eq!(found[1].reason.as_deref(), Some("the driver reported Xid 79"));
    }

    #[test]
    fn a_card_that_cannot_be_read_keeps_its_place_and_alone_is_unschedulable() {
        let mut inventory = cards(3, |index, card| card.gpu.uuid = format!("GPU-{index}"));
        inventory.cards.reverse();
        inventory.cards[1] = Card::unreadable(Gpu::default(), "it has fallen off the bus");
        let found = gpus(inventory);
        assert_eq!(
            Vec::from_iter(found.iter().map(|gpu| (gpu.index, &*gpu.uuid, gpu.schedulable))),
            [(0, "GPU-0", true), (1, "unknown-1", false), (2, "GPU-2", true)]
        );
        assert_eq!(found[1].reason.as_deref(), Some("the driver cannot read it: it has fallen off the bus"));
    }

    #[test]
    fn the_nearest_hca_shares_a_bridge_or_else_the_numa_node() {
        let path = |text: &str| text.split('/').map(String::from).collect::<Vec<_>>();
        let adapter = |hca: &str, upstream, numa| Adapter {
            port: Port { hca: hca.into(), numa_node: Some(numa), ..Port::default() },
            upstream: path(upstream),
        };
        let adapters =
            vec![adapter("a", "root0/switch0", 0), adapter("b", "root0/switch1", 0), adapter("c", "root1", 1)];
        let inventory = cards(3, |index, card| {
            card.upstream = path(["root0/switch1", "root2", "root3"][index]);
            card.gpu.numa_node = [Some(0), Some(0), None][index];
        });
        let found = assemble(inventory, adapters, &Agent::default()).gpus;
        assert_eq!(Vec::from_iter(found.iter().map(|gpu| gpu.nearest_hcas.join(","))), ["b", "a,b", ""]);
    }

    #[test]
    fn a_bus_id_keeps_its_domain() {
        assert_eq!([bus_id("00000000:A8:00.0"), bus_id("00000018:06:00.0")], ["0000:a8:00.0", "0018:06:00.0"]);
    }

    #[test]
    fn cards_that_the_agent_itself_may_not_see_are_unschedulable() {
        let mut hardware = simulated("n", &Default::default(), &Agent::default());
        confine(&mut hardware, "2, SIM-n-5");
        assert_eq!(Vec::from_iter(hardware.gpus.iter().filter(|gpu| gpu.schedulable).map(|gpu| gpu.index)), [2, 5]);
    }
}
