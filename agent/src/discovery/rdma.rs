//! InfiniBand and RoCE ports, from `/sys/class/infiniband`.

use std::{
    fs, io,
    net::Ipv6Addr,
    path::{Path, PathBuf},
};

use llmgw_agent_core::discovery::Adapter;
use llmgw_fleet::{LinkLayer, Port};

use super::{DiscoveryError, pci, read_value};

/// In the product data of the devices through which an HGX board manages its NVSwitches.
const SWITCH_MANAGER: &[u8] = b"SMDL=SW_MNG";
/// The driver hands out the lowest free entries, and reading the unused ones is slow.
const GIDS_TO_SEARCH: u32 = 64;

pub(super) fn adapters(root: &Path) -> Result<Vec<Adapter>, DiscoveryError> {
    let mut adapters = Vec::new();
    for (hca, directory) in entries(&root.join("class/infiniband"))? {
        let (device, excluded) = (pci::Device::at(&directory.join("device")), exclusion(&hca, &directory));
        for (number, path) in entries(&directory.join("ports"))? {
            let port = Port {
                hca: hca.clone(),
                port: number.parse().unwrap_or(1),
                excluded: excluded.map(Into::into),
                bus_id: device.bus_id.clone(),
                numa_node: device.numa_node,
                ..read_port(&path)
            };
            adapters.push(Adapter { port, upstream: device.upstream.clone() });
        }
    }
    Ok(adapters)
}

/// With mlx5_2 before mlx5_10. A directory that is missing has none.
fn entries(directory: &Path) -> Result<Vec<(String, PathBuf)>, DiscoveryError> {
    let listed = fs::read_dir(directory).and_then(|entries| entries.collect::<io::Result<Vec<_>>>());
    let listed = match listed {
        Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) => Vec::new(),
        other => other.map_err(|error| DiscoveryError::Sysfs { path: directory.into(), error })?,
    };
    let mut entries: Vec<_> =
        listed.iter().map(|entry| (entry.file_name().to_string_lossy().into_owned(), entry.path())).collect();
    entries.sort_by_cached_key(|(name, _)| {
        (name.trim_end_matches(|c: char| c.is_ascii_digit()).to_owned(), name.len(), name.clone())
    });
    Ok(entries)
}

/// These all call their link layer InfiniBand.
fn exclusion(hca: &str, directory: &Path) -> Option<&'static str> {
    let is_iwarp = read_value(directory.join("node_type")).is_some_and(|kind| kind.contains("RNIC"));
    if hca.starts_with("hfi1") {
        Some("Omni-Path")
    } else if is_iwarp || hca.starts_with("i40iw") {
        Some("iWARP")
    } else {
        let product_data = fs::read(directory.join("device/vpd")).unwrap_or_default();
        product_data
            .windows(SWITCH_MANAGER.len())
            .any(|window| window == SWITCH_MANAGER)
            .then_some("it manages the NVSwitch")
    }
}

fn read_port(path: &Path) -> Port {
    let value = |name: &str| read_value(path.join(name));
    // As in `4: ACTIVE`.
    let word = |name: &str| value(name).map(|text| text.rsplit(": ").next().unwrap_or_default().to_owned());
    let hex = |name: &str| u32::from_str_radix(value(name)?.trim_start_matches("0x"), 16).ok();
    let gid =
        |index: u32| value(&format!("gids/{index}"))?.parse::<Ipv6Addr>().ok().filter(|gid| !gid.is_unspecified());

    let link_layer =
        if value("link_layer").as_deref() == Some("Ethernet") { LinkLayer::Ethernet } else { LinkLayer::InfiniBand };
    let routable = (0..GIDS_TO_SEARCH).filter(|_| link_layer == LinkLayer::Ethernet).filter_map(|index| {
        let gid = gid(index).filter(|gid| !gid.is_unicast_link_local())?;
        (value(&format!("gid_attrs/types/{index}"))? == "RoCE v2").then_some((gid.to_ipv4_mapped().is_none(), index))
    });
    let gid_index = routable.min().map(|(_, index)| index);
    let prefix = gid(gid_index.unwrap_or(0)).map(|gid| gid.segments()).filter(|segments| segments[..4] != [0; 4]);
    Port {
        link_layer,
        active: word("state").as_deref() == Some("ACTIVE"),
        rate_gbps: value("rate")
            .and_then(|rate| rate.split(' ').next()?.parse().ok())
            .filter(|rate: &f64| rate.is_finite()),
        physical_state: word("phys_state"),
        gid_prefix: prefix.map(|[a, b, c, d, ..]| format!("{a:04x}:{b:04x}:{c:04x}:{d:04x}")),
        gid_index,
        guid: gid(0)
            .filter(|_| link_layer == LinkLayer::InfiniBand)
            .map(|gid| format!("0x{:016x}", gid.to_bits() as u64)),
        lid: hex("lid"),
        sm_lid: hex("sm_lid"),
        ..Port::default()
    }
}
