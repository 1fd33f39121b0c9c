//! What every resource has in common.

use llmgw_config::{Problem, yaml::Document};
use serde::{
    Deserialize,
    de::{DeserializeOwned, IgnoredAny},
};

const API_VERSION: &str = "llmgw.dev/v1alpha1";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    Model,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", expecting = "a resource with apiVersion, kind, metadata and spec")]
struct TypeOnly {
    api_version: String,
    kind: String,
}

pub(crate) fn kind_of(document: &Document) -> Result<Kind, Problem> {
    let TypeOnly { api_version, kind } = document.parse()?;
    if api_version != API_VERSION {
        return Err(document.problem("apiVersion", format!("must be {API_VERSION}, not `{api_version}`")));
    }
    match kind.as_str() {
        "Model" => Ok(Kind::Model),
        _ => Err(document.problem("kind", format!("must be Model, not `{kind}`"))),
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, bound = "Spec: DeserializeOwned")]
pub(crate) struct Resource<Spec> {
    #[serde(rename = "apiVersion")]
    _api_version: IgnoredAny,
    #[serde(rename = "kind")]
    _kind: IgnoredAny,
    pub(crate) metadata: Metadata,
    pub(crate) spec: Spec,
    /// Present in what `kubectl get` prints.
    #[serde(default, rename = "status")]
    _status: IgnoredAny,
}

/// Kubernetes owns this object, so its other fields pass.
#[derive(Deserialize)]
pub(crate) struct Metadata {
    pub(crate) name: String,
}

/// Kubernetes' rule for names, so that a file that works here also applies there.
pub(crate) fn is_object_name(name: &str) -> bool {
    let is_label = |label: &str| {
        let is_plain = |b: u8| b.is_ascii_lowercase() || b.is_ascii_digit();
        !label.is_empty()
            && !label.starts_with('-')
            && !label.ends_with('-')
            && label.bytes().all(|b| is_plain(b) || b == b'-')
    };
    name.len() <= 253 && name.split('.').all(is_label)
}
