//! What users declare, and what every resource has in common.

mod adapters;
mod aliases;
mod catalog;
mod declared;
mod endpoint;
mod model;
mod pool;
mod prefill;
mod profile;
mod provider;
mod scaling;
mod team;

pub(crate) use aliases::WeightedAlias;
pub use catalog::{Catalog, ResourceFile};
pub use declared::{Declared, Object, Rejected, ValidationResult};
pub use endpoint::Endpoint;
use llmgw_config::{Problem, yaml::Document};
pub use model::{Model, Rollout, Spread};
pub use pool::Pool;
pub use prefill::Prefill;
pub use profile::Profile;
pub use provider::Provider;
pub use scaling::{Scaling, Slo};
use serde::{
    Deserialize,
    de::{DeserializeOwned, IgnoredAny},
};
pub use team::Team;
pub(crate) use team::TeamScope;

/// Giving this annotation a new value replaces a Model's replicas.
pub const RESTART_ANNOTATION: &str = "llmgw.dev/restartedAt";
const API_VERSION: &str = "llmgw.dev/v1alpha1";
const MAX_REPLICAS: u32 = 10_000;
/// The durations that `duration` accepts, as a pattern for schemas.
const DURATION_PATTERN: &str = r"^ *([0-9]+(\.[0-9]+)? *[a-zµ]+ *)+$";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Kind {
    Model,
    Pool,
    Team,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", expecting = "a resource with apiVersion, kind, metadata and spec")]
struct TypeOnly {
    api_version: String,
    kind: String,
}

fn kind_of(document: &Document) -> Result<Kind, Problem> {
    let TypeOnly { api_version, kind } = document.parse()?;
    if api_version != API_VERSION {
        return Err(document.problem("apiVersion", format!("must be {API_VERSION}, not `{api_version}`")));
    }
    match kind.as_str() {
        "Model" => Ok(Kind::Model),
        "Pool" => Ok(Kind::Pool),
        "Team" => Ok(Kind::Team),
        _ => Err(document.problem("kind", format!("must be Model, Pool or Team, not `{kind}`"))),
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, bound = "Spec: DeserializeOwned")]
struct Resource<Spec> {
    #[serde(rename = "apiVersion")]
    _api_version: IgnoredAny,
    #[serde(rename = "kind")]
    _kind: IgnoredAny,
    metadata: Metadata,
    spec: Spec,
    /// Present in what `kubectl get` prints.
    #[serde(default, rename = "status")]
    _status: IgnoredAny,
}

/// A resource's metadata. Unknown fields are ignored, because Kubernetes adds its own.
#[derive(Deserialize)]
struct Metadata {
    name: String,
    generation: Option<u64>,
    annotations: Option<Annotations>,
}

#[derive(Deserialize)]
struct Annotations {
    /// [`RESTART_ANNOTATION`].
    #[serde(rename = "llmgw.dev/restartedAt")]
    restarted_at: Option<String>,
}
