//! The volumes of a shard's pod.

use std::path::Path;

use llmgw_config::Settings;
use serde_json::{Value, json};

use super::PARSERS_FILE;
use crate::engines::{Launch, parsers::WantedParsers};

const SHARED_MEMORY: &str = "/dev/shm";
const PARSERS: &str = "llmgw-parsers";
const WEIGHTS: &str = "llmgw-weights";

pub(super) struct Storage {
    pub(super) volumes: Vec<Value>,
    /// The volume mounts of every container.
    pub(super) mounts: Vec<Value>,
    /// The mount of downloaded weights, for the engine only. They appear by a rename, so must not be mounted earlier.
    pub(super) download: Option<Value>,
    /// The whole cache directory, for the init container, which sees the download appear in it.
    pub(super) cache: Option<Value>,
    /// Whether one of `mounts` has the weights.
    pub(super) holds_weights: bool,
}

impl Storage {
    pub(super) fn of(launch: &Launch, settings: &Settings) -> Self {
        let workload = &launch.replica.workload;
        let own = &workload.container;
        let is_mounted =
            |path: &str| own.volume_mounts.iter().any(|mount| Path::new(path).starts_with(&mount.mount_path));
        let mut storage = Self {
            volumes: own.volumes.iter().map(|volume| json!(volume)).collect(),
            mounts: own.volume_mounts.iter().map(|mount| json!(mount)).collect(),
            download: None,
            cache: None,
            holds_weights: is_mounted(&workload.source),
        };
        let chooses_parsers = WantedParsers::for_shard(workload, launch.rank).is_some();
        if let Some(entry) = &launch.entry {
            let cache = settings.agent.weights.directory();
            storage.volumes.push(json!({"name": WEIGHTS, "hostPath": {"path": cache, "type": "Directory"}}));
            storage.download =
                Some(json!({"name": WEIGHTS, "mountPath": cache.join(entry), "subPath": entry, "readOnly": true}));
            storage.cache = chooses_parsers.then(|| json!({"name": WEIGHTS, "mountPath": cache, "readOnly": true}));
        }
        // All of it, since weights often link to files beside their own directory.
        if let Some(path) = settings.kubernetes.host_path_above(&workload.source).filter(|_| !storage.holds_weights) {
            storage.volumes.push(json!({"name": WEIGHTS, "hostPath": {"path": path, "type": "Directory"}}));
            storage.mounts.push(json!({"name": WEIGHTS, "mountPath": path, "readOnly": true}));
            storage.holds_weights = true;
        }
        // The usual 64 MiB is too little for NCCL and for PyTorch's workers.
        if !is_mounted(SHARED_MEMORY) {
            let memory = json!({"medium": "Memory", "sizeLimit": own.shared_memory});
            storage.volumes.push(json!({"name": "llmgw-shm", "emptyDir": memory}));
            storage.mounts.push(json!({"name": "llmgw-shm", "mountPath": SHARED_MEMORY}));
        }
        if chooses_parsers {
            storage.volumes.push(json!({"name": PARSERS, "emptyDir": {}}));
            storage.mounts.push(json!({"name": PARSERS, "mountPath": Path::new(PARSERS_FILE).parent()}));
        }
        storage
    }
}
