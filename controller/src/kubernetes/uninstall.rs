//! Stops all engines after the Helm chart has been removed. Users' Models, Pools and Teams are kept.

use std::time::Duration;

use k8s_openapi::api::{apps::v1::Deployment, core::v1::Pod};
use kube::{
    Api, Client, ResourceExt,
    api::{DeleteParams, ListParams, Patch, PatchParams},
};
use llmgw_config::settings::Kubernetes;
use llmgw_fleet::pod::REPLICA_LABEL;
use serde_json::json;
use tokio::time::{Instant, sleep};
use tracing::{info, warn};

use super::{ClusterError, objects::Kind};

const POLL: Duration = Duration::from_millis(500);
/// The wait for pods is bounded, since a pod on a dead node remains until the node returns or is deleted.
const POD_EXIT_TIMEOUT: Duration = Duration::from_secs(90);

/// Does nothing while the chart is installed, since applying the output of `helm template` also runs the uninstall
/// hook.
pub async fn uninstall(client: Client, settings: &Kubernetes) -> Result<(), ClusterError> {
    let deployments = Api::<Deployment>::namespaced(client.clone(), &settings.namespace);
    let controller = deployments.get_metadata_opt(&format!("{}-controller", settings.name)).await?;
    if controller.is_some_and(|found| found.metadata.deletion_timestamp.is_none()) {
        info!("llmgw is installed, so there is nothing to do");
        return Ok(());
    }
    let delete = DeleteParams::background();
    let all = ListParams::default();
    // Wait for the controllers to exit first, since a running controller would replace each deleted engine.
    let controllers = all.clone().labels("app.kubernetes.io/name=llmgw,app.kubernetes.io/component=controller");
    until_gone(&Api::namespaced(client.clone(), &settings.namespace), &controllers).await?;

    // The pods' second owner, the engines' ServiceAccount, was deleted with the chart. Deleting the Replicas therefore
    // makes Kubernetes garbage-collect the pods.
    Kind::Replica.api(&client, Some(&settings.models_namespace)).delete_collection(&delete, &all).await?;
    Kind::GpuNode.api(&client, None).delete_collection(&delete, &all).await?;
    let blank = Patch::Merge(json!({"status": null}));
    for kind in [Kind::Model, Kind::Pool, Kind::Team] {
        for object in kind.api(&client, None).list_metadata(&all).await? {
            let api = kind.api(&client, object.namespace().as_deref());
            unless_gone(api.patch_status(&object.name_any(), &PatchParams::default(), &blank).await)?;
        }
    }
    until_gone(&Api::namespaced(client, &settings.models_namespace), &all.labels(REPLICA_LABEL)).await?;
    info!("engines stopped");
    Ok(())
}

async fn until_gone(pods: &Api<Pod>, which: &ListParams) -> kube::Result<()> {
    let deadline = Instant::now() + POD_EXIT_TIMEOUT;
    loop {
        let left = pods.list_metadata(which).await?.items;
        if left.is_empty() {
            return Ok(());
        } else if Instant::now() >= deadline {
            warn!(pods = ?Vec::from_iter(left.iter().map(ResourceExt::name_any)), "these have yet to end");
            return Ok(());
        }
        sleep(POLL).await;
    }
}

fn unless_gone<T>(result: kube::Result<T>) -> kube::Result<()> {
    match result {
        Err(kube::Error::Api(status)) if status.code == 404 => Ok(()),
        other => other.map(drop),
    }
}
