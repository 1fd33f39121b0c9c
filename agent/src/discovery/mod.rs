//! Probing the node's hardware. A probe that fails is an error, and never a node without GPUs.

mod nvml;
mod pci;
mod rdma;
mod smi;
mod xid_file;

use std::{
    io,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use llmgw_agent_core::discovery::{Card, GpuInventory, assemble, confine, simulated};
use llmgw_config::{
    Settings,
    settings::{Agent, GpuProbe},
};
use llmgw_fleet::{Hardware, NO_SOURCE};
use tokio::sync::{mpsc, oneshot};

use self::{nvml::NvmlProbe, xid_file::XidFile};

/// A faulty GPU can block the driver's calls for ever.
const PROBE_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Debug, thiserror::Error)]
pub enum DiscoveryError {
    #[error("NVML: {0}")]
    Nvml(String),
    #[error("NVML's library, libnvidia-ml.so.1, cannot be loaded")]
    NoNvml,
    #[error("nvidia-smi: {0}")]
    Smi(String),
    #[error("nvidia-smi is not on PATH")]
    NoSmi,
    #[error("{0}, and {1}")]
    Both(Box<Self>, Box<Self>),
    #[error(
        "PCI device {0} is an NVIDIA GPU, but there is no NVML and no nvidia-smi; install the driver, or set agent.gpus.probe to `none`"
    )]
    NoDriver(String),
    #[error("cannot read {}: {error}", path.display())]
    Sysfs { path: PathBuf, error: io::Error },
    #[error("the GPU driver does not answer")]
    Timeout,
}

/// Probes once.
pub async fn discover(node: String, settings: Arc<Settings>) -> Result<Hardware, DiscoveryError> {
    Discovery::start(node, settings, false).probe().await
}

type Reply = oneshot::Sender<Result<Hardware, DiscoveryError>>;

/// Probes on a dedicated thread, which keeps NVML open to receive Xid errors, and can hang without blocking other work.
#[derive(Clone)]
pub(crate) struct Discovery(mpsc::Sender<Reply>);

impl Discovery {
    pub(crate) fn start(node: String, settings: Arc<Settings>, is_in_pod: bool) -> Self {
        let (sender, mut requests) = mpsc::channel::<Reply>(1);
        std::thread::spawn(move || {
            let _exit_on_panic = llmgw_proto::exit_on_panic::Guard;
            let library = std::cell::OnceCell::new();
            let xids = XidFile::open(settings.agent.weights.directory.as_deref());
            let mut driver = NvmlProbe::new(&library, &settings.agent.gpus.driver_roots, xids);
            let visible = std::env::var("CUDA_VISIBLE_DEVICES").ok().filter(|_| settings.agent.simulate.is_none());
            while let Some(reply) = requests.blocking_recv() {
                let mut found = probe(&node, &settings.agent, &mut driver, is_in_pod);
                if let (Ok(hardware), Some(list)) = (&mut found, &visible) {
                    confine(hardware, list);
                }
                let _ = reply.send(found);
            }
        });
        Self(sender)
    }

    pub(crate) async fn probe(&self) -> Result<Hardware, DiscoveryError> {
        let (reply, result) = oneshot::channel();
        self.0.try_send(reply).map_err(|_| DiscoveryError::Timeout)?;
        match tokio::time::timeout(PROBE_TIMEOUT, result).await {
            Ok(Ok(found)) => found,
            _ => Err(DiscoveryError::Timeout),
        }
    }
}

fn probe(
    name: &str,
    settings: &Agent,
    driver: &mut NvmlProbe<'_>,
    is_in_pod: bool,
) -> Result<Hardware, DiscoveryError> {
    if let Some(node) = &settings.simulate {
        return Ok(simulated(name, node, settings));
    }
    let root = &settings.sysfs_root;
    std::fs::read_dir(root).map_err(|error| DiscoveryError::Sysfs { path: root.clone(), error })?;
    let mut inventory = match inventory(settings, driver) {
        // Most clusters give the driver only to pods that request GPUs. The controller then goes by the Node.
        Err(DiscoveryError::NoDriver(_)) if is_in_pod => no_gpus(),
        other => other?,
    };
    locate_unreadable_cards(&mut inventory.cards, root);
    for card in inventory.cards.iter_mut().filter(|card| card.uses_system_memory) {
        let system = rustix::system::sysinfo();
        card.gpu.memory_mib = (system.totalram * u64::from(system.mem_unit)) >> 20;
    }
    for card in inventory.cards.iter_mut().filter(|card| !card.gpu.bus_id.is_empty()) {
        let device = pci::Device::at(&root.join("bus/pci/devices").join(&card.gpu.bus_id));
        card.gpu.numa_node = device.numa_node.or(card.gpu.numa_node);
        card.upstream = device.upstream;
    }
    Ok(assemble(inventory, rdma::adapters(root)?, settings))
}

/// A card that has fallen off the bus is still in sysfs, among those that the driver has not named.
fn locate_unreadable_cards(cards: &mut [Card], root: &Path) {
    let unlocated = cards.iter().filter(|card| card.gpu.bus_id.is_empty()).count();
    if unlocated == 0 {
        return;
    }
    let mut unnamed = pci::nvidia_gpus(root);
    unnamed.retain(|bus_id| cards.iter().all(|card| card.gpu.bus_id != *bus_id));
    if unnamed.len() == unlocated {
        for (card, bus_id) in cards.iter_mut().filter(|card| card.gpu.bus_id.is_empty()).zip(unnamed) {
            card.gpu.bus_id = bus_id;
        }
    }
}

fn inventory(settings: &Agent, driver: &mut NvmlProbe<'_>) -> Result<GpuInventory, DiscoveryError> {
    match settings.gpus.probe {
        GpuProbe::None => Ok(no_gpus()),
        GpuProbe::Nvml => driver.inventory(),
        GpuProbe::NvidiaSmi => smi::inventory(&pci::nvidia_gpus(&settings.sysfs_root)),
        GpuProbe::Auto => {
            let nvml_error = match driver.inventory() {
                Ok(inventory) => return Ok(inventory),
                Err(error) => error,
            };
            match (nvml_error, smi::inventory(&pci::nvidia_gpus(&settings.sysfs_root))) {
                (_, Ok(inventory)) => Ok(inventory),
                (DiscoveryError::NoNvml, Err(DiscoveryError::NoSmi)) => {
                    match pci::nvidia_gpus(&settings.sysfs_root).into_iter().next() {
                        Some(bus_id) => Err(DiscoveryError::NoDriver(bus_id)),
                        None => Ok(no_gpus()),
                    }
                }
                (nvml_error, Err(smi_error)) => Err(DiscoveryError::Both(nvml_error.into(), smi_error.into())),
            }
        }
    }
}

fn no_gpus() -> GpuInventory {
    GpuInventory { source: NO_SOURCE, ..GpuInventory::default() }
}

/// Whether the node's kernel has loaded NVIDIA's driver, even if this container cannot use it.
pub(crate) fn is_driver_loaded(settings: &Agent) -> bool {
    settings.sysfs_root.join("module/nvidia").exists()
}

/// A sysfs value. One that is missing or cannot be read is unknown.
fn read_value(path: PathBuf) -> Option<String> {
    std::fs::read_to_string(path).ok().map(|text| text.trim().to_owned())
}
