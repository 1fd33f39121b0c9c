//! The `kubernetes` settings: namespaces, images and what engine pods may use.

use std::path::{Component, Path};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Check;
use crate::{OBJECT_NAME_RULE, is_object_name};

/// Settings that llmgw's processes must share with the Helm chart, which writes this section.
#[derive(Debug, Clone, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Kubernetes {
    /// The prefix of the names of the Lease, the workloads and the service accounts.
    pub name: String,
    pub namespace: String,
    pub models_namespace: String,
    /// The namespace in which the agents run. Defaults to `namespace`.
    pub agent_namespace: Option<String>,
    /// llmgw's own image, which runs the simulator and the step before an engine starts.
    pub image: String,
    pub image_pull_policy: PullPolicy,
    /// The pull secrets for llmgw's image, in the models' namespace.
    pub image_pull_secrets: Vec<String>,
    /// The node directories that engines may mount. Paths must match exactly, because a subdirectory could be a link to anywhere.
    pub allowed_host_paths: Vec<String>,
    pub allow_host_network: bool,
    /// The PriorityClass of engines whose Pool names none. Defaults to the chart's own.
    pub priority_class_name: Option<String>,
    /// Create placeholder pods for a replica that cannot be placed, so that a node autoscaler adds nodes.
    pub placeholders: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum PullPolicy {
    Always,
    IfNotPresent,
    Never,
}

impl Default for Kubernetes {
    fn default() -> Self {
        Self {
            name: "llmgw".into(),
            namespace: "llmgw".into(),
            models_namespace: "llmgw-models".into(),
            image: concat!("llmgw:", env!("CARGO_PKG_VERSION")).into(),
            image_pull_policy: PullPolicy::IfNotPresent,
            image_pull_secrets: Vec::new(),
            allowed_host_paths: vec!["/models".into()],
            allow_host_network: false,
            agent_namespace: None,
            priority_class_name: None,
            placeholders: true,
        }
    }
}

impl Kubernetes {
    pub fn agent_namespace(&self) -> &str {
        self.agent_namespace.as_ref().unwrap_or(&self.namespace)
    }

    /// The service account of engine pods.
    pub fn engine_account(&self) -> String {
        format!("{}-engine", self.name)
    }

    /// The priority class of engines whose Pool names none.
    pub fn engine_priority_class(&self) -> String {
        self.priority_class_name.clone().unwrap_or_else(|| format!("{}-engine", self.name))
    }

    /// The innermost allowed host path that `path` lies in.
    pub fn host_path_above(&self, path: &str) -> Option<&str> {
        if !is_absolute_without_dot_dot(path) {
            return None;
        }
        let parents = self.allowed_host_paths.iter().filter(|allowed| Path::new(path).starts_with(allowed));
        let innermost = parents.max_by_key(|allowed| allowed.len())?;
        Some(innermost.trim_end_matches('/'))
    }

    pub(super) fn check(&self, check: &mut Check<'_>) {
        for (field, name) in
            [("name", &self.name), ("namespace", &self.namespace), ("modelsNamespace", &self.models_namespace)]
        {
            if !is_object_name(name) {
                check.fail(&format!("kubernetes.{field}"), OBJECT_NAME_RULE);
            }
        }
        if self.namespace == self.models_namespace {
            check.fail(
                "kubernetes.modelsNamespace",
                "must be another than llmgw's own, whose Secrets Models could mount",
            );
        }
        for (index, path) in self.allowed_host_paths.iter().enumerate() {
            if !is_absolute_without_dot_dot(path) || Path::new(path).parent().is_none() {
                check.fail(&format!("kubernetes.allowedHostPaths[{index}]"), "must be an absolute path below /");
            }
        }
    }
}

fn is_absolute_without_dot_dot(path: &str) -> bool {
    path.starts_with('/') && Path::new(path).components().all(|part| part != Component::ParentDir)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_cannot_climb_out_of_an_allowed_one_or_merely_begin_like_it() {
        let settings = Kubernetes::default();
        assert_eq!(["/models", "/models/a/"].map(|path| settings.host_path_above(path)), [Some("/models"); 2]);
        assert_eq!(["/models/../etc", "/models2", "models", "/"].map(|path| settings.host_path_above(path)), [None; 4]);
        let nested = Kubernetes { allowed_host_paths: vec!["/models".into(), "/models/a".into()], ..settings };
        assert_eq!(nested.host_path_above("/models/a"), Some("/models/a"));
    }
}
