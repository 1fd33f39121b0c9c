//! Conversions for replica specs and shard statuses.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use llmgw_fleet::{
    Cause, Failure, LaunchMode, ReplicaSpec, Role, ShardSpec, ShardState, ShardStatus, Workload,
    remote::{Download, Progress},
};

use serde::de::DeserializeOwned;

use super::{Malformed, address, mirror, object_name, port, revision};
use crate::v1::{self, replica_spec::Shard};

mirror!(LaunchMode, v1::workload::LaunchMode, Mp, Ray);
mirror!(Cause, v1::failure::Cause, Engine, Prerequisite, Disruption);
mirror!(
    ShardState,
    v1::shard_status::State,
    Pending,
    Prepared,
    Starting,
    Loading,
    Ready,
    Draining,
    Stopping,
    Stopped,
    Failed
);

impl From<ShardStatus> for v1::ShardStatus {
    fn from(status: ShardStatus) -> Self {
        let failure = |Failure { cause, message, log_tail }| v1::Failure {
            cause: v1::failure::Cause::from(cause).into(),
            message,
            log_tail,
        };
        Self {
            replica: Some((*status.replica).clone().into()),
            state: v1::shard_status::State::from(status.state).into(),
            port: status.port.map(Into::into),
            address: status.address.map(|address| address.to_string()),
            failure: status.failure.map(failure),
            revision: status.revision,
            download: status
                .download
                .map(|Progress { done_bytes, total_bytes }| v1::DownloadProgress { done_bytes, total_bytes }),
            engine_version: status.engine_version,
            lacks_tool_parser: status.lacks_tool_parser,
        }
    }
}

impl TryFrom<v1::ShardStatus> for ShardStatus {
    type Error = Malformed;

    fn try_from(status: v1::ShardStatus) -> Result<Self, Malformed> {
        let failure =
            |wire: v1::Failure| Failure { cause: wire.cause().into(), message: wire.message, log_tail: wire.log_tail };
        Ok(Self {
            state: status.state().into(),
            replica: Arc::new(status.replica.ok_or(Malformed("replica"))?.try_into()?),
            port: status.port.map(port).transpose()?,
            address: status.address.map(address).transpose()?,
            failure: status.failure.map(failure),
            revision: status.revision.map(revision).transpose()?,
            download: status
                .download
                .map(|v1::DownloadProgress { done_bytes, total_bytes }| Progress { done_bytes, total_bytes }),
            engine_version: status.engine_version,
            lacks_tool_parser: status.lacks_tool_parser,
        })
    }
}

impl From<ReplicaSpec> for v1::ReplicaSpec {
    fn from(spec: ReplicaSpec) -> Self {
        let shard = |ShardSpec { node, address, gpus, hcas }| Shard { node, address: address.to_string(), gpus, hcas };
        Self {
            id: spec.id,
            model: spec.model,
            workload: Some(spec.workload.into()),
            pool: spec.pool,
            fabric: spec.fabric,
            secret: spec.secret,
            pod: spec.pod.and_then(|pod_options| serde_json::to_string(&pod_options).ok()),
            download: spec
                .download
                .map(|Download { revision, secret }| v1::replica_spec::Download { revision, secret }),
            for_bench: spec.is_for_bench,
            startup_timeout_ms: spec.startup_timeout.as_millis() as u64,
            created_unix_ms: spec.created.as_millis() as u64,
            shards: spec.shards.into_iter().map(shard).collect(),
        }
    }
}

impl TryFrom<v1::ReplicaSpec> for ReplicaSpec {
    type Error = Malformed;

    fn try_from(spec: v1::ReplicaSpec) -> Result<Self, Malformed> {
        let nodes: BTreeSet<&str> = spec.shards.iter().map(|shard| shard.node.as_str()).collect();
        if nodes.is_empty() || nodes.len() != spec.shards.len() {
            return Err(Malformed("list of shards"));
        }
        let shard = |Shard { node, address, gpus, hcas }| {
            let address = address.parse().map_err(|_| Malformed("shard address"))?;
            Ok(ShardSpec { node: object_name(node, "node name")?, address, gpus, hcas })
        };
        let download = |wire: v1::replica_spec::Download| {
            let secret = wire.secret.map(|name| object_name(name, "name of a Secret")).transpose()?;
            Ok(Download { revision: wire.revision.map(revision).transpose()?, secret })
        };
        Ok(Self {
            id: object_name(spec.id, "replica id")?,
            model: object_name(spec.model, "model name")?,
            workload: spec.workload.ok_or(Malformed("workload"))?.try_into()?,
            pool: object_name(spec.pool, "pool name")?,
            fabric: spec.fabric,
            secret: spec.secret,
            pod: from_json(spec.pod)?,
            download: spec.download.map(download).transpose()?,
            is_for_bench: spec.for_bench,
            startup_timeout: Duration::from_millis(spec.startup_timeout_ms),
            created: Duration::from_millis(spec.created_unix_ms),
            shards: spec.shards.into_iter().map(shard).collect::<Result<_, _>>()?,
        })
    }
}

impl From<Workload> for v1::Workload {
    fn from(workload: Workload) -> Self {
        Self {
            engine: workload.engine.name().into(),
            launch_mode: v1::workload::LaunchMode::from(workload.launch_mode).into(),
            profile: workload.profile,
            served_name: workload.served_name,
            source: workload.source,
            install: workload.install,
            image: workload.image,
            gpu_class: workload.gpu_class,
            tp: workload.tp,
            pp: workload.pp,
            nodes: workload.nodes,
            gpus_per_node: workload.gpus_per_node,
            max_concurrency: workload.max_concurrency,
            args: workload.args,
            env: workload.env,
            kv_events: workload.kv_events,
            role: workload.role.map(Role::name).unwrap_or_default().into(),
            adapters: workload.adapters.and_then(|adapters| serde_json::to_string(&adapters).ok()),
            container: serde_json::to_string(&workload.container).ok().filter(|_| !workload.container.is_default()),
        }
    }
}

impl TryFrom<v1::Workload> for Workload {
    type Error = Malformed;

    fn try_from(workload: v1::Workload) -> Result<Self, Malformed> {
        Ok(Self {
            engine: workload.engine.parse().map_err(|_| Malformed("engine"))?,
            launch_mode: workload.launch_mode().into(),
            profile: workload.profile,
            served_name: workload.served_name,
            source: workload.source,
            install: workload.install,
            image: workload.image,
            gpu_class: workload.gpu_class,
            tp: workload.tp,
            pp: workload.pp,
            nodes: workload.nodes,
            gpus_per_node: workload.gpus_per_node,
            max_concurrency: workload.max_concurrency,
            args: workload.args,
            env: workload.env,
            kv_events: workload.kv_events,
            role: Role::named(&workload.role),
            adapters: from_json(workload.adapters)?,
            container: from_json(workload.container)?.unwrap_or_default(),
        })
    }
}

fn from_json<T: DeserializeOwned>(text: Option<String>) -> Result<Option<T>, Malformed> {
    text.map(|text| serde_json::from_str(&text).map_err(|_| Malformed("JSON field of a replica"))).transpose()
}
