//! Fuzzes the parsers of `nvidia-smi`'s output and of an RDMA port's sysfs files.

use std::{collections::HashMap, net::Ipv6Addr};

use llmgw_agent_core::discovery::{Adapter, GpuInventory, assemble, confine, read_port, smi};
use llmgw_config::settings::Agent;

use crate::parts;

/// The parts are the GPUs as XML or CSV, the processes, the capabilities, the topology and `CUDA_VISIBLE_DEVICES`.
pub(crate) fn gpus(input: &[u8]) {
    let mut parts = parts(input).map(String::from_utf8_lossy);
    let [gpus, processes, capabilities, topology, visible] = [(); 5].map(|()| parts.next().unwrap_or_default());
    let Ok(mut inventory) = smi::from_xml(&gpus).or_else(|_| smi::from_csv(&gpus, &processes)) else { return };
    smi::add_capabilities(&mut inventory, &capabilities);
    smi::add_topology(&mut inventory, &topology);
    let count = inventory.cards.len();
    let mut hardware = assemble(inventory, Vec::new(), &Agent::default());
    confine(&mut hardware, &visible);
    assert!(hardware.gpus.iter().map(|gpu| gpu.index as usize).eq(0..count));
    for gpu in &hardware.gpus {
        assert_eq!(gpu.schedulable, gpu.reason.is_none());
        assert!(gpu.class.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-'), "{}", gpu.class);
        let first = gpu.nvlink_domain.map(|first| &hardware.gpus[first as usize]);
        assert!(first.is_none_or(|first| first.nvlink_domain == gpu.nvlink_domain));
    }
}

/// Each line is a file's name, a space and its text.
pub(crate) fn port(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    let files = HashMap::<_, _>::from_iter(text.lines().filter_map(|line| line.split_once(' ')));
    let adapter = Adapter { port: read_port(|name| Some(files.get(name)?.trim().into())), upstream: Vec::new() };
    let port = &assemble(GpuInventory::default(), vec![adapter], &Agent::default()).ports[0];
    assert!(port.rate_gbps.is_none_or(f64::is_finite), "JSON cannot carry it");
    assert!(port.gid_prefix.as_ref().is_none_or(|prefix| format!("{prefix}::").parse::<Ipv6Addr>().is_ok()));
    assert!(port.gid_index.is_none() || port.guid.is_none(), "one is for RoCE, the other for InfiniBand");
    assert!(port.gid_index.is_none_or(|index| files[&*format!("gid_attrs/types/{index}")].trim() == "RoCE v2"));
}
