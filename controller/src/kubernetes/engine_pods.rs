//! Watches engine pods. A node's agent creates and deletes them, and the controller deletes them only on lost nodes.

use std::time::Duration;

use k8s_openapi::api::core::v1::{Affinity, Pod};
use kube::{
    Api, Client, ResourceExt,
    api::{ApiResource, DeleteParams, NotUsed, Object},
    runtime::watcher::Config,
};
use llmgw_fleet::pod::{KUEUE_QUEUE_LABEL, REPLICA_LABEL};
use serde::{Deserialize, de::IgnoredAny};
use tokio::{
    task::JoinSet,
    time::{sleep, timeout},
};
use tracing::warn;

use super::watch::{self, Watched};
use crate::hub::Hub;

const INTERVAL: Duration = Duration::from_secs(10);

#[derive(Debug, Clone, PartialEq)]
pub(super) struct EnginePod {
    pub(super) name: String,
    pub(super) replica: String,
    /// The node that the pod is bound to, or else the node that its affinity requires.
    pub(super) node: String,
    pub(super) is_bound: bool,
    /// The pod's Kueue queue, while a scheduling gate holds the pod back.
    pub(super) queue: Option<String>,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    node_name: Option<String>,
    affinity: Affinity,
    scheduling_gates: Vec<IgnoredAny>,
}

/// Watches the engine pods that are not being deleted.
pub(super) async fn watch(client: &Client, namespace: &str, tasks: &mut JoinSet<()>) -> Watched<EnginePod> {
    let pods = Api::namespaced_with(client.clone(), namespace, &ApiResource::erase::<Pod>(&()));
    watch::start(pods, Config::default().labels(REPLICA_LABEL), observe, tasks).await
}

fn observe(pod: Object<Spec, NotUsed>) -> Option<EnginePod> {
    let awaited_node = || {
        let required =
            pod.spec.affinity.node_affinity.as_ref()?.required_during_scheduling_ignored_during_execution.as_ref()?;
        let field = required.node_selector_terms.first()?.match_fields.as_ref()?.first()?;
        field.values.as_ref()?.first().cloned()
    };
    let seen = EnginePod {
        name: pod.name_any(),
        replica: pod.labels().get(REPLICA_LABEL)?.clone(),
        node: pod.spec.node_name.clone().or_else(awaited_node)?,
        is_bound: pod.spec.node_name.is_some(),
        queue: pod.labels().get(KUEUE_QUEUE_LABEL).filter(|_| !pod.spec.scheduling_gates.is_empty()).cloned(),
    };
    pod.metadata.deletion_timestamp.is_none().then_some(seen)
}

/// Deletes the engine pods of lost nodes. The engines' ServiceAccount is their second owner, so they would otherwise
/// never be garbage-collected, and would keep using up quota.
pub(super) async fn delete_strays(client: Client, engines: Watched<EnginePod>, hub: &Hub) {
    let pods = Api::<Pod>::namespaced(client, &hub.settings.kubernetes.models_namespace);
    loop {
        let mut strays = Vec::from_iter(engines.borrow().values().cloned());
        hub.read(|fleet, _| strays.retain(|pod| fleet.is_stray(&pod.replica, &pod.node)));
        for stray in strays {
            if let Ok(Err(error)) = timeout(INTERVAL, pods.delete(&stray.name, &DeleteParams::default())).await {
                warn!(pod = stray.name, %error, "its node is lost, and it cannot be deleted");
            }
        }
        sleep(INTERVAL).await;
    }
}
