//! The settings of an engine's pod that come from its profile.

use std::collections::BTreeMap;

use llmgw_config::{OBJECT_NAME_RULE, is_object_name, is_variable_name, settings::PullPolicy};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{GPU_RESOURCE, Quantity};
use crate::rules::{BARRED_VARIABLES, FieldError, is_reserved_variable};

/// A profile's container settings. An engine that runs as a process ignores them.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Container {
    pub image_pull_policy: Option<PullPolicy>,
    pub image_pull_secrets: Vec<Named>,
    pub resources: Resources,
    pub shared_memory: Option<Quantity>,
    pub volumes: Vec<Volume>,
    pub volume_mounts: Vec<VolumeMount>,
    pub secret_env: BTreeMap<String, SecretKey>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub resource_claim_template_name: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Named {
    /// The name of an object in the Model's namespace.
    pub name: String,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SecretKey {
    /// The name of a Secret in the Model's namespace.
    pub name: String,
    /// The key of the Secret's entry that holds the value.
    pub key: String,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Resources {
    /// The resources that the node must have free for the engine.
    pub requests: BTreeMap<String, Quantity>,
    /// The most of each resource that the engine may use.
    pub limits: BTreeMap<String, Quantity>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Volume {
    /// The name by which `volumeMounts` refers to the volume.
    pub name: String,
    /// A PersistentVolumeClaim in the Model's namespace.
    pub persistent_volume_claim: Option<Claim>,
    /// A directory on the node, which must be one of the chart's `models.allowedHostPaths`. A mount's `subPath` selects a part of it.
    pub host_path: Option<HostPath>,
    /// A directory on an NFS server.
    pub nfs: Option<Nfs>,
    /// A ConfigMap's entries, as files.
    pub config_map: Option<Named>,
    /// A Secret's entries, as files.
    pub secret: Option<Secret>,
    /// Scratch space that is deleted with the pod.
    pub empty_dir: Option<EmptyDir>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Claim {
    /// The name of a PersistentVolumeClaim in the Model's namespace.
    claim_name: String,
    /// Makes every mount of the volume read-only.
    read_only: Option<bool>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct HostPath {
    /// The path on the node.
    pub path: String,
    /// The type of the path, as in a pod's `hostPath`: `Directory`, `DirectoryOrCreate` or `File`.
    r#type: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Nfs {
    /// The NFS server's host name or address.
    server: String,
    /// The exported path on the NFS server.
    path: String,
    /// Makes every mount of the volume read-only.
    read_only: Option<bool>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Secret {
    /// The name of a Secret in the Model's namespace.
    secret_name: String,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct EmptyDir {
    /// The storage medium: `Memory`, or the node's disk if left out.
    medium: Option<String>,
    /// The pod is evicted if the volume grows beyond this size.
    size_limit: Option<Quantity>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct VolumeMount {
    /// The name of an entry in `volumes`.
    pub name: String,
    /// The path at which the volume is mounted in the engine's container.
    pub mount_path: String,
    /// Mounts only this part of the volume.
    pub sub_path: Option<String>,
    /// Mounts the volume read-only. Defaults to false.
    pub read_only: Option<bool>,
}

impl Container {
    pub fn is_default(&self) -> bool {
        *self == Self::default()
    }

    pub(crate) fn field_errors(&self) -> Vec<FieldError> {
        let mut field_errors = Vec::new();
        let mut require = |holds: bool, field: String, why: &str| {
            if !holds {
                field_errors.push((field, why.into()));
            }
        };
        for (kind, amounts) in [("requests", &self.resources.requests), ("limits", &self.resources.limits)] {
            for (name, amount) in amounts {
                require(amount.is_valid(), format!("resources.{kind}.{name}"), Quantity::RULE);
                require(name != GPU_RESOURCE, format!("resources.{kind}.{name}"), "is set from `gpusPerNode`");
            }
        }
        require(self.shared_memory.as_ref().is_none_or(Quantity::is_valid), "sharedMemory".into(), Quantity::RULE);
        let has_usable_template = self.resource_claim_template_name.as_deref().is_none_or(is_object_name);
        require(has_usable_template, "resourceClaimTemplateName".into(), OBJECT_NAME_RULE);
        for (index, volume) in self.volumes.iter().enumerate() {
            let name = &volume.name;
            let is_usable =
                is_object_name(name) && name.len() <= 63 && !name.contains('.') && !name.starts_with("llmgw-");
            let is_new = self.volumes[..index].iter().all(|other| other.name != *name);
            let why = "must be lower-case letters, digits and `-`, differ from the others, and not start with `llmgw-`";
            require(is_usable && is_new, format!("volumes[{index}].name"), why);
            let why = "needs one of persistentVolumeClaim, hostPath, nfs, configMap, secret and emptyDir";
            require(volume.sources() == 1, format!("volumes[{index}]"), why);
        }
        for (index, mount) in self.volume_mounts.iter().enumerate() {
            let is_known = self.volumes.iter().any(|volume| volume.name == mount.name);
            require(is_known, format!("volumeMounts[{index}].name"), "names none of `volumes`");
            require(mount.mount_path.starts_with('/'), format!("volumeMounts[{index}].mountPath"), "must be absolute");
        }
        for name in self.secret_env.keys() {
            let is_free = is_variable_name(name) && !is_reserved_variable(name) && !BARRED_VARIABLES.contains(&&**name);
            require(is_free, format!("secretEnv.{name}"), "is not a variable that a profile can set");
        }
        field_errors
    }
}

impl Volume {
    fn sources(&self) -> usize {
        let Self { name: _, persistent_volume_claim: claim, host_path, nfs, config_map, secret, empty_dir } = self;
        [
            claim.is_some(),
            host_path.is_some(),
            nfs.is_some(),
            config_map.is_some(),
            secret.is_some(),
            empty_dir.is_some(),
        ]
        .into_iter()
        .filter(|is_set| *is_set)
        .count()
    }
}
