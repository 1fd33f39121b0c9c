//! The settings of a shard's pod. Types with Kubernetes' names are subsets of its types, and serialise in the same way.

mod container;
mod options;
mod requests;

use std::borrow::Cow;

pub use container::{Container, Named, Resources, SecretKey, Volume, VolumeMount};
pub use options::{GpuAllocation, PodOptions, Taint, Toleration};
pub use requests::Requests;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};

pub const GPU_RESOURCE: &str = "nvidia.com/gpu";
/// The port on which an engine serves, unless its pod uses the host network.
pub const HTTP_PORT: u16 = 8000;

pub const GROUP: &str = "llmgw.dev";
pub const VERSION: &str = "v1alpha1";
/// These labels are on every object that belongs to a Model or to a replica.
pub const MODEL_LABEL: &str = "llmgw.dev/model";
pub const REPLICA_LABEL: &str = "llmgw.dev/replica";
/// The label with a shard's rank. Rank 0 serves HTTP.
pub const RANK_LABEL: &str = "llmgw.dev/rank";
/// This label lets an agent find its pods before the scheduler has bound them.
pub const NODE_LABEL: &str = "llmgw.dev/node";
/// This label has the same value on all placeholder pods of one replica.
pub const PLACEHOLDER_LABEL: &str = "llmgw.dev/placeholder";
pub const KUEUE_QUEUE_LABEL: &str = "kueue.x-k8s.io/queue-name";
/// The prefix of a shard's failure message when its node lacks the resources that its pod requests.
pub const UNSCHEDULABLE: &str = "the scheduler cannot place its pod";

/// Converts a name to a label value, which is at most 63 bytes long.
pub fn label_value(name: &str) -> Cow<'_, str> {
    if name.len() <= 63 {
        return name.into();
    }
    let hash = xxhash_rust::xxh3::xxh3_64(name.as_bytes()) as u32;
    format!("{}{hash:08x}", &name[..name.floor_char_boundary(55)]).into()
}

/// An amount as Kubernetes writes it: `4`, `500m`, `16Gi`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Quantity(pub String);

impl Quantity {
    const SUFFIXES: [&str; 12] = ["", "m", "k", "M", "G", "T", "P", "Ki", "Mi", "Gi", "Ti", "Pi"];
    const RULE: &str = "must be a quantity, such as 4, 500m or 16Gi";

    fn is_valid(&self) -> bool {
        let (number, suffix) = self.0.split_at(self.0.find(char::is_alphabetic).unwrap_or(self.0.len()));
        number.starts_with(|c: char| c.is_ascii_digit())
            && number.parse::<f64>().is_ok()
            && Self::SUFFIXES.contains(&suffix)
    }
}

impl JsonSchema for Quantity {
    fn schema_name() -> Cow<'static, str> {
        "Quantity".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        let pattern = format!(r"^[0-9]+(\.[0-9]*)?({})$", Self::SUFFIXES.join("|"));
        json_schema!({"x-kubernetes-int-or-string": true, "pattern": pattern})
    }
}
