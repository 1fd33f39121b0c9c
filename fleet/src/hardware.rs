//! A node's GPUs and RDMA ports, as `llmgw agent discover` prints them.

use std::{fmt, str::FromStr};

use llmgw_config::{FabricLabel, UNKNOWN_FABRIC};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize, Serializer};

/// The class of a card that the driver cannot describe. No pool has it.
pub const UNKNOWN_CLASS: &str = "unknown";
/// The source of a node's hardware when its agent has found no driver.
pub const NO_SOURCE: &str = "none";

#[derive(Debug, Clone, Default, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Hardware {
    /// Where the GPUs' description came from: `nvml`, `nvidia-smi`, `simulated` or `none`. On Kubernetes it may also be
    /// `labels` or `pool`.
    pub source: String,
    pub driver_version: Option<String>,
    pub cuda_version: Option<String>,
    pub gpus: Vec<Gpu>,
    pub ports: Vec<Port>,
}

impl Hardware {
    /// Whether the two are equal in everything that placement uses. Readings such as temperature are ignored.
    pub fn is_like(&self, other: &Self) -> bool {
        let is_alike = |(a, b): (&Gpu, &Gpu)| (&a.uuid, a.schedulable, a.busy) == (&b.uuid, b.schedulable, b.busy);
        self.ports == other.ports
            && self.gpus.len() == other.gpus.len()
            && self.gpus.iter().zip(&other.gpus).all(is_alike)
    }
}

/// One GPU of a node. A null value means unknown, not zero.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Gpu {
    /// The GPU's index in PCI bus order, which is CUDA's order under `CUDA_DEVICE_ORDER=PCI_BUS_ID`.
    pub index: u32,
    pub uuid: String,
    pub name: String,
    pub class: String,
    pub schedulable: bool,
    /// Why the GPU is not schedulable.
    pub reason: Option<String>,
    /// Whether any process, llmgw's or not, holds the GPU's memory.
    pub busy: bool,
    pub memory_mib: u64,
    pub memory_used_mib: Option<u64>,
    #[schemars(with = "Option<String>")]
    pub compute_capability: Option<Capability>,
    /// The PCI bus id, in the format that sysfs uses.
    pub bus_id: String,
    pub numa_node: Option<u32>,
    pub interconnect: Interconnect,
    /// An id shared by the node's GPUs that reach one another over NVLink.
    pub nvlink_domain: Option<u32>,
    /// The RDMA devices nearest to the GPU on the PCIe tree, or else those on its NUMA node.
    pub nearest_hcas: Vec<String>,
    pub ecc_enabled: Option<bool>,
    /// Uncorrected ECC errors since the driver was loaded.
    pub uncorrected_ecc_errors: Option<u64>,
    /// The Xid errors that indicate a hardware fault.
    pub xid_errors: Vec<u32>,
    pub temperature_c: Option<u32>,
    pub processes: Vec<GpuProcess>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct GpuProcess {
    pub pid: u32,
    pub name: Option<String>,
    pub memory_mib: Option<u64>,
    /// Whether the process belongs to none of llmgw's shards.
    pub foreign: bool,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Interconnect {
    #[default]
    Pcie,
    Nvlink,
    Nvswitch,
}

/// CUDA's compute capability: major and minor.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(try_from = "String")]
pub struct Capability(pub u32, pub u32);

impl fmt::Display for Capability {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.0, self.1)
    }
}

impl FromStr for Capability {
    type Err = std::num::ParseIntError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (major, minor) = text.split_once('.').unwrap_or((text, ""));
        Ok(Self(major.parse()?, minor.parse()?))
    }
}

impl TryFrom<String> for Capability {
    type Error = std::num::ParseIntError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}

impl Serialize for Capability {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Port {
    pub hca: String,
    pub port: u32,
    pub link_layer: LinkLayer,
    pub active: bool,
    pub rate_gbps: Option<f64>,
    #[serde(serialize_with = "or_unknown")]
    pub fabric: Option<String>,
    /// Why engines must not use the port, whatever its state.
    pub excluded: Option<String>,
    pub physical_state: Option<String>,
    pub gid_prefix: Option<String>,
    /// The index of the RoCE v2 GID to use. It differs from node to node.
    pub gid_index: Option<u32>,
    /// On InfiniBand, the port's GUID: the second half of its first GID.
    pub guid: Option<String>,
    pub lid: Option<u32>,
    pub sm_lid: Option<u32>,
    pub bus_id: Option<String>,
    pub numa_node: Option<u32>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
pub enum LinkLayer {
    #[default]
    InfiniBand,
    /// RDMA over Converged Ethernet (RoCE).
    Ethernet,
    /// Another link layer, such as a cloud provider's own transport. Such a port is excluded.
    Unknown,
}

fn or_unknown<S: Serializer>(fabric: &Option<String>, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(fabric.as_deref().unwrap_or(UNKNOWN_FABRIC))
}

impl Port {
    /// The port's name in the form that NCCL takes, such as `mlx5_0:1`.
    pub fn name(&self) -> String {
        format!("{}:{}", self.hca, self.port)
    }

    /// Returns the port's fabric: the one that it already has, or else that of the first label that names the port, or
    /// else that of the first label with its GID prefix. An excluded port has none.
    pub fn fabric_among<'a>(&'a self, labels: impl Iterator<Item = &'a FabricLabel> + Clone) -> Option<&'a str> {
        let named = || labels.clone().find(|label| label.names_port(&self.hca, self.port));
        let prefixed =
            || labels.clone().find(|label| self.gid_prefix.as_deref().is_some_and(|own| label.has_prefix(own)));
        let fabric = self.fabric.as_deref().or_else(|| named().or_else(prefixed).map(|label| label.name.as_str()));
        fabric.filter(|_| self.excluded.is_none())
    }
}
