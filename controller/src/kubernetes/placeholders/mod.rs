//! Placeholder pods, which make a node autoscaler add nodes for replicas that cannot be placed. Autoscalers react only
//! to unschedulable pods, and a real engine pod is always pinned to an existing node.

mod plan;

use std::{collections::BTreeMap, time::Duration};

use k8s_openapi::api::core::v1::{Pod, ServiceAccount};
use kube::{
    Api, Client, ResourceExt,
    api::{DeleteParams, PostParams},
    runtime::watcher::Config,
};
use llmgw_config::settings::Kubernetes;
use llmgw_controller_core::Unplaced;
use llmgw_fleet::pod::PLACEHOLDER_LABEL;
use serde_json::{Value, json};
use tokio::{
    task::JoinSet,
    time::{sleep, timeout},
};
use tracing::warn;

use self::plan::{Observed, Planner};
use super::{
    engine_pods::EnginePod,
    watch::{self, Watched},
};
use crate::hub::Hub;

const TICK: Duration = Duration::from_secs(10);
const MIN_PAUSE: Duration = Duration::from_millis(250);
const ROUND_TIMEOUT: Duration = Duration::from_secs(60);
/// An engine that has no pod after this may be waiting for a ResourceQuota that placeholders have used up.
const POD_CREATION_GRACE: Duration = Duration::from_secs(10);

#[derive(Debug, thiserror::Error)]
enum WriteError {
    #[error(transparent)]
    Api(#[from] kube::Error),
    #[error(transparent)]
    Manifest(#[from] serde_json::Error),
}

pub(super) async fn keep(client: Client, mut engines: Watched<EnginePod>, hub: &Hub) {
    let settings = &hub.settings.kubernetes;
    let pods = Api::<Pod>::namespaced(client.clone(), &settings.models_namespace);
    let accounts = Api::namespaced(client, &settings.models_namespace);
    let mut tasks = JoinSet::new();
    let mut watched =
        watch::start(pods.clone(), Config::default().labels(PLACEHOLDER_LABEL), observe, &mut tasks).await;
    let mut passes = hub.passes.subscribe();
    let mut planner = Planner::default();
    loop {
        if let Some(unplaced) = unplaced(hub, &engines) {
            let seen = watched.borrow_and_update().values().cloned().collect();
            let unbound = Vec::from_iter(engines.borrow_and_update().values().filter(|pod| !pod.is_bound).cloned());
            let round = write(&pods, &accounts, planner.wanted(&unplaced, &seen, &unbound, settings), &seen, settings);
            if let Ok(Err(error)) = timeout(ROUND_TIMEOUT, round).await {
                warn!(%error, "placeholder pods cannot be written, so no node autoscaler hears of replicas without room");
                sleep(TICK).await;
            }
        }
        sleep(MIN_PAUSE).await;
        tokio::select! {
            _ = timeout(TICK, passes.changed()) => {}
            Ok(()) = watched.changed() => {}
            Ok(()) = engines.changed() => {}
        }
    }
}

/// The replicas that need placeholders. Returns `None` while the controller is still waiting for agents.
fn unplaced(hub: &Hub, engines: &Watched<EnginePod>) -> Option<Vec<Unplaced>> {
    let settings = &hub.settings.kubernetes;
    let (unplaced, pending) = hub.read(|fleet, now| {
        fleet
            .has_settled()
            .then(|| (fleet.unplaced(now), fleet.shards_pending_since(now.saturating_sub(POD_CREATION_GRACE))))
    })?;
    let has_pod = |(replica, rank): &(String, usize)| {
        engines.borrow().contains_key(&format!("{}/{replica}-{rank}", settings.models_namespace))
    };
    Some(if settings.placeholders && pending.iter().all(has_pod) { unplaced } else { Vec::new() })
}

fn observe(pod: Pod) -> Option<(String, Observed)> {
    let phase = pod.status.as_ref().and_then(|status| status.phase.as_deref());
    let seen = Observed {
        group: pod.labels().get(PLACEHOLDER_LABEL)?.clone(),
        node: pod.spec.as_ref().and_then(|spec| spec.node_name.clone()),
        has_ended: matches!(phase, Some("Failed" | "Succeeded")),
    };
    pod.metadata.deletion_timestamp.is_none().then(|| (pod.name_any(), seen))
}

/// Tries every write, and returns the last failure.
async fn write(
    pods: &Api<Pod>,
    accounts: &Api<ServiceAccount>,
    mut wanted: BTreeMap<String, Value>,
    seen: &BTreeMap<String, Observed>,
    settings: &Kubernetes,
) -> Result<(), WriteError> {
    let mut outcome = Ok(());
    for (name, pod) in seen {
        if wanted.remove(name).is_none() || pod.has_ended {
            outcome = ignore_repeat(pods.delete(name, &DeleteParams::default()).await).and(outcome);
        }
    }
    if wanted.is_empty() {
        return outcome;
    }
    // The engines' ServiceAccount owns the placeholders, so they are garbage-collected with the installation.
    let account = accounts.get_metadata(&settings.engine_account()).await?;
    let owner = json!({"apiVersion": "v1", "kind": "ServiceAccount", "name": account.name_any(), "uid": account.uid(), "controller": true});
    for (name, mut manifest) in wanted {
        manifest["metadata"]["name"] = name.into();
        manifest["metadata"]["ownerReferences"] = json!([owner]);
        let pod = serde_json::from_value(manifest)?;
        outcome = ignore_repeat(pods.create(&PostParams::default(), &pod).await).and(outcome);
    }
    outcome
}

/// Treats Not Found and Conflict as success: the watch lags, so a write may be a repeat.
fn ignore_repeat<T>(result: kube::Result<T>) -> Result<(), WriteError> {
    match result {
        Err(kube::Error::Api(status)) if matches!(status.code, 404 | 409) => Ok(()),
        other => Ok(other.map(drop)?),
    }
}
