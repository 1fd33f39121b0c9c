//! Reading what `nvidia-smi` prints.

use std::str::FromStr;

use llmgw_fleet::{Gpu, GpuProcess};
use roxmltree::{Document, Node, ParsingOptions};

use super::{Card, GpuInventory, bus_id};

pub const SOURCE: &str = "nvidia-smi";
/// The columns for `--query-gpu`, the fallback for the XML. Old drivers reject a list that has any of the later ones.
pub const COLUMNS: [&str; 16] = [
    "uuid",
    "name",
    "pci.bus_id",
    "driver_version",
    "memory.total",
    "memory.used",
    "temperature.gpu",
    "ecc.mode.current",
    "ecc.errors.uncorrected.volatile.total",
    "retired_pages.pending",
    "mig.mode.current",
    "remapped_rows.pending",
    "remapped_rows.failure",
    "fabric.state",
    "fabric.status",
    "gpu_recovery_action",
];
/// How many of [`COLUMNS`] every driver knows.
pub const OLD_COLUMNS: usize = 11;

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum SmiError {
    #[error("its output is not the expected XML: {0}")]
    Xml(String),
    #[error("no GPU can be read: {0}")]
    Unreadable(String),
    #[error("it lists no GPU")]
    Empty,
}

/// Parses the output of `nvidia-smi -q -x`.
pub fn from_xml(text: &str) -> Result<GpuInventory, SmiError> {
    // The DOCTYPE names a file, which is never read.
    let options = ParsingOptions { allow_dtd: true, ..ParsingOptions::default() };
    let document =
        Document::parse_with_options(text.trim_start(), options).map_err(|error| SmiError::Xml(error.to_string()))?;
    let root = document.root_element();
    let read = |gpu: Node<'_, '_>| {
        let mut card = card_from(|_, path| element_at(gpu, path)?.text());
        let counters = element_at(gpu, "ecc_errors/volatile").into_iter().flat_map(|volatile| volatile.children());
        let uncorrected = counters.filter(|counter| counter.tag_name().name().contains("uncorrectable"));
        card.gpu.uncorrected_ecc_errors =
            uncorrected.filter_map(|counter| number::<u64>(counter.text()?)).reduce(u64::saturating_add);
        let processes = element_at(gpu, "processes").into_iter().flat_map(|list| list.children());
        // A desktop's own programs are of type G, and hold too little to matter.
        let computing = processes.filter(|process| text_at(*process, "type").is_some_and(|kind| kind != "G"));
        card.gpu.processes = computing.filter_map(|process| process_from(|_, path| text_at(process, path))).collect();
        card
    };
    let cards = root.children().filter(|node| node.has_tag_name("gpu")).map(read).collect();
    inventory(cards, text_at(root, "driver_version"), text_at(root, "cuda_version"))
}

/// Parses the output of `--query-gpu` and `--query-compute-apps`, with `--format=csv`.
pub fn from_csv(gpus: &str, processes: &str) -> Result<GpuInventory, SmiError> {
    let read = |row: Row<'_>| {
        let mut card = card_from(|column, _| row.cell(column));
        card.gpu.uncorrected_ecc_errors = row.get("ecc.errors.uncorrected.volatile.total").and_then(number);
        let own = rows(processes).filter(|process| process.get("gpu_uuid") == Some(&card.gpu.uuid));
        card.gpu.processes = own.filter_map(|process| process_from(|column, _| process.get(column))).collect();
        card
    };
    let driver_version = rows(gpus).next().and_then(|row| row.get("driver_version"));
    inventory(rows(gpus).map(read).collect(), driver_version, None)
}

/// Adds the output of `--query-gpu=pci.bus_id,compute_cap --format=csv`, since the XML lacks compute capabilities.
pub fn add_capabilities(inventory: &mut GpuInventory, text: &str) {
    for card in &mut inventory.cards {
        let own = rows(text).find(|row| row.get("pci.bus_id").is_some_and(|id| bus_id(id) == card.gpu.bus_id));
        card.gpu.compute_capability = own.and_then(|row| row.get("compute_cap")?.parse().ok());
    }
}

/// Adds the output of `nvidia-smi topo -m`, whose rows and columns are in the order of the inventory's cards.
pub fn add_topology(inventory: &mut GpuInventory, text: &str) {
    let cells = |line: &str| -> Vec<String> {
        let plain = line.replace("\u{1b}[4m", "").replace("\u{1b}[0m", "");
        plain.split('\t').map(str::trim).filter(|cell| !cell.is_empty()).map(String::from).collect()
    };
    let mut lines = text.lines().map(cells).filter(|cells| !cells.is_empty());
    let header = lines.next().unwrap_or_default();
    let bus_ids: Vec<String> = inventory.cards.iter().map(|card| card.gpu.bus_id.clone()).collect();
    let index_of = |title: &str| title.strip_prefix("GPU")?.parse::<usize>().ok();
    for line in lines {
        let Some(card) = index_of(&line[0]).and_then(|index| inventory.cards.get_mut(index)) else { continue };
        for (title, cell) in header.iter().zip(&line[1..]) {
            match index_of(title).and_then(|index| bus_ids.get(index)) {
                Some(peer) if cell.starts_with("NV") => card.nvlink_peers.push(peer.clone()),
                None if title == "NUMA Affinity" => card.gpu.numa_node = cell.parse().ok(),
                _ => {}
            }
        }
    }
}

fn inventory(
    cards: Vec<Card>,
    driver_version: Option<&str>,
    cuda_version: Option<&str>,
) -> Result<GpuInventory, SmiError> {
    if cards.iter().all(|card| card.unreadable.is_some()) {
        return Err(cards.into_iter().find_map(|card| card.unreadable).map_or(SmiError::Empty, SmiError::Unreadable));
    }
    Ok(GpuInventory {
        source: SOURCE,
        driver_version: driver_version.map(Into::into),
        cuda_version: cuda_version.map(Into::into),
        cards,
    })
}

/// `text` takes a value's column in the CSV and its path in the XML.
fn card_from<'a>(text: impl Fn(&'static str, &'static str) -> Option<&'a str>) -> Card {
    let field = |column, path| text(column, path).and_then(known);
    let is = |column, path, value| field(column, path) == Some(value);
    let memory = text("memory.total", "fb_memory_usage/total").unwrap_or_default();
    let uses_system_memory = ["N/A", "Not Supported"].contains(&memory.trim().trim_matches(['[', ']']));
    let gpu = Gpu {
        uuid: field("uuid", "uuid").unwrap_or_default().into(),
        name: field("name", "product_name").unwrap_or_default().into(),
        bus_id: field("pci.bus_id", "pci/pci_bus_id").map(bus_id).unwrap_or_default(),
        memory_mib: number(memory).unwrap_or(0),
        memory_used_mib: field("memory.used", "fb_memory_usage/used").and_then(number),
        temperature_c: field("temperature.gpu", "temperature/gpu_temp").and_then(number),
        ecc_enabled: field("ecc.mode.current", "ecc_mode/current_ecc").map(|mode| mode == "Enabled"),
        ..Gpu::default()
    };
    let required = [
        ("uuid", !gpu.uuid.is_empty()),
        ("name", !gpu.name.is_empty()),
        ("pci.bus_id", !gpu.bus_id.is_empty()),
        ("memory.total", gpu.memory_mib > 0 || uses_system_memory),
    ];
    if let Some((column, _)) = required.iter().find(|(_, is_there)| !is_there) {
        return Card::unreadable(gpu, &format!("it gives no {column}"));
    }
    let fabric_works = field("fabric.status", "fabric/status").is_none_or(|status| status == "Success");
    Card {
        gpu,
        uses_system_memory,
        is_mig: is("mig.mode.current", "mig_mode/current_mig", "Enabled"),
        has_joined_fabric: field("fabric.state", "fabric/state").map(|state| state == "Completed" && fabric_works),
        row_remapping_failed: is("remapped_rows.failure", "remapped_rows/remapped_row_failure", "Yes"),
        needs_reset: is("remapped_rows.pending", "remapped_rows/remapped_row_pending", "Yes")
            || is("retired_pages.pending", "retired_pages/pending_retirement", "Yes")
            || field("gpu_recovery_action", "gpu_recovery_action").is_some_and(|action| action != "None"),
        ..Card::default()
    }
}

fn process_from<'a>(field: impl Fn(&'static str, &'static str) -> Option<&'a str>) -> Option<GpuProcess> {
    Some(GpuProcess {
        pid: field("pid", "pid").and_then(number)?,
        name: field("process_name", "process_name").map(Into::into),
        memory_mib: field("used_gpu_memory", "used_memory").and_then(number),
        foreign: true,
    })
}

/// Finds an element by its full path, because names such as `total` occur in several places.
fn element_at<'a, 'input>(node: Node<'a, 'input>, path: &str) -> Option<Node<'a, 'input>> {
    path.split('/').try_fold(node, |parent, name| parent.children().find(|child| child.has_tag_name(name)))
}

fn text_at<'a>(node: Node<'a, '_>, path: &str) -> Option<&'a str> {
    element_at(node, path)?.text().and_then(known)
}

fn known(value: &str) -> Option<&str> {
    const ABSENT: [&str; 6] =
        ["N/A", "Not Supported", "Insufficient Permissions", "Unknown Error", "GPU is lost", "Requested functionality"];
    let value = value.trim();
    (!value.is_empty() && !value.starts_with('[') && !ABSENT.iter().any(|absent| value.starts_with(absent)))
        .then_some(value)
}

/// Parses a number and ignores its unit.
fn number<T: FromStr>(value: &str) -> Option<T> {
    value.split_whitespace().next()?.parse().ok()
}

struct Row<'a> {
    header: &'a str,
    line: &'a str,
}

impl<'a> Row<'a> {
    fn get(&self, column: &str) -> Option<&'a str> {
        self.cell(column).and_then(known)
    }

    fn cell(&self, column: &str) -> Option<&'a str> {
        // A title may be followed by its unit.
        let index = self.header.split(", ").position(|title| title.split_whitespace().next() == Some(column))?;
        self.line.split(", ").nth(index)
    }
}

fn rows(text: &str) -> impl Iterator<Item = Row<'_>> {
    let mut lines = text.lines().filter(|line| !line.trim().is_empty());
    let header = lines.next().unwrap_or_default();
    lines.map(move |line| Row { header, line })
}

#[cfg(test)]
mod tests {
    use super::*;

    const XML: &str = r#"<?xml version="1.0" ?><!DOCTYPE nvidia_smi_log SYSTEM "x.dtd"><nvidia_smi_log>
        <driver_version>1.2</driver_version><gpu><product_name>NVIDIA H100</product_name><uuid>GPU-a</uuid>
        <mig_mode><current_mig>Enabled</current_mig></mig_mode>
        <mig_devices><mig_device><fb_memory_usage><total>9984 MiB</total></fb_memory_usage></mig_device></mig_devices>
        <pci><pci_bus_id>00000000:A8:00.0</pci_bus_id></pci>
        <fb_memory_usage><total>81559 MiB</total><used>Insufficient Permissions</used></fb_memory_usage>
        <ecc_errors><volatile><sram_uncorrectable>1</sram_uncorrectable><dram_correctable>9</dram_correctable>
        <dram_uncorrectable>2</dram_uncorrectable></volatile></ecc_errors>
        <fabric><state>In Progress</state><status>N/A</status></fabric>
        <processes><process_info><pid>5</pid><type>G</type></process_info>
        <process_info><pid>6</pid><type>C</type><used_memory>7 MiB</used_memory></process_info></processes>
        </gpu></nvidia_smi_log>"#;

    #[test]
    fn values_are_read_by_their_full_path_and_unknown_is_not_zero() {
        let card = from_xml(XML).unwrap().cards.remove(0);
        assert_eq!((card.gpu.memory_mib, card.gpu.memory_used_mib, card.gpu.temperature_c), (81559, None, None));
        assert_eq!(
            (card.is_mig, card.has_joined_fabric, card.gpu.uncorrected_ecc_errors),
            (true, Some(false), Some(3))
        );
        assert_eq!(card.gpu.processes, [GpuProcess { pid: 6, name: None, memory_mib: Some(7), foreign: true }]);
    }

    #[test]
    fn output_that_is_cut_or_empty_is_an_error() {
        assert!(matches!(from_xml(&XML[..400]), Err(SmiError::Xml(_))));
        assert_eq!(from_xml("<nvidia_smi_log/>"), Err(SmiError::Empty));
        assert_eq!(from_csv("No devices were found\n", ""), Err(SmiError::Empty));
        assert_eq!(
            from_csv("uuid, name\n[Unknown Error], x\n", ""),
            Err(SmiError::Unreadable("it gives no uuid".into()))
        );
    }

    #[test]
    fn a_lost_card_and_one_without_memory_of_its_own_hide_no_other() {
        let gpus = "uuid, name, pci.bus_id, memory.total [MiB], memory.used [MiB]\n\
            a, NVIDIA GB10, 0:01:00.0, [N/A], [N/A]\n\
            [GPU is lost], [GPU is lost], 0:02:00.0, [GPU is lost], [GPU is lost]\n\
            c, n, 0:03:00.0, [Insufficient Permissions], 1 MiB";
        let cards = from_csv(gpus, "").unwrap().cards;
        let found = Vec::from_iter(cards.iter().map(|card| (card.uses_system_memory, card.unreadable.is_some())));
        assert_eq!(found, [(true, false), (false, true), (false, true)]);
        assert_eq!(cards[0].gpu.memory_used_mib, None);
    }

    #[test]
    fn the_topology_gives_peers_and_numa_nodes() {
        let gpus = "uuid, name, pci.bus_id, memory.total [MiB]\na, n, 0:01:00.0, 1 MiB\nb, n, 0:02:00.0, 1 MiB\nc, n, 0:03:00.0, 1 MiB";
        let mut inventory = from_csv(gpus, "").unwrap();
        let matrix = "\t\u{1b}[4mGPU0\tGPU1\tGPU2\tNIC0\tCPU Affinity\tNUMA Affinity\tGPU NUMA ID\u{1b}[0m\n\
            GPU0\t X \tNV4\tSYS\tPIX\t0-7\t0\t\tN/A\nGPU1\tNV4\t X \tSYS\tPIX\t0-7\t0\t\tN/A\n\
            GPU2\tSYS\tSYS\t X \tSYS\t8-15\t\t1\t\tN/A\nNIC0\tPIX\tPIX\tSYS\t X \n\nLegend:\n  NV#  = a bonded set\n";
        add_topology(&mut inventory, matrix);
        let found: Vec<_> =
            inventory.cards.iter().map(|card| (card.nvlink_peers.join(""), card.gpu.numa_node)).collect();
        assert_eq!(
            found,
            [("0000:02:00.0".into(), Some(0)), ("0000:01:00.0".into(), Some(0)), (String::new(), Some(1))]
        );
    }
}
