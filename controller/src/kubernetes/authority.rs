//! Publishes the controller's CA certificate in ConfigMaps and in the webhook configuration. The Helm chart cannot do
//! this, since the certificate is created inside the cluster.

use std::time::Duration;

use k8s_openapi::{
    ByteString,
    api::{admissionregistration::v1::ValidatingWebhookConfiguration, core::v1::ConfigMap},
};
use kube::{
    Api, Client,
    api::{Patch, PatchParams},
};
use llmgw_config::{Settings, settings::Kubernetes};
use serde_json::json;
use tokio::time::{sleep, timeout};
use tracing::warn;

const MANAGER: &str = "llmgw-controller";
const ENTRY: &str = "ca.crt";
const INTERVAL: Duration = Duration::from_secs(5);
const CALL_TIMEOUT: Duration = Duration::from_secs(15);

pub(super) async fn keep_published(client: Client, settings: &Settings) {
    let Some(path) = settings.tls.as_ref().map(|tls| &tls.ca) else { return };
    let cluster = &settings.kubernetes;
    let mut namespaces = vec![cluster.namespace.as_str(), cluster.agent_namespace(), &cluster.models_namespace];
    namespaces.dedup();
    let report = |place: &str, written: Result<kube::Result<()>, _>| {
        if let Ok(Err(error)) = written {
            warn!(place, %error, "the authority's certificate cannot be published");
        }
    };
    loop {
        // The kubelet replaces the file when the certificate is renewed.
        if let Ok(pem) = tokio::fs::read_to_string(path).await {
            for namespace in &namespaces {
                report(namespace, timeout(CALL_TIMEOUT, write_config_map(&client, cluster, namespace, &pem)).await);
            }
            report("the webhooks", timeout(CALL_TIMEOUT, patch_webhooks(&client, cluster, &pem)).await);
        }
        sleep(INTERVAL).await;
    }
}

async fn write_config_map(client: &Client, settings: &Kubernetes, namespace: &str, pem: &str) -> kube::Result<()> {
    let api = Api::<ConfigMap>::namespaced(client.clone(), namespace);
    let name = format!("{}-ca", settings.name);
    let published = api.get_opt(&name).await?.and_then(|map| map.data?.remove(ENTRY));
    if published.as_deref() != Some(pem) {
        let map = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}, "data": {ENTRY: pem}});
        api.patch(&name, &PatchParams::apply(MANAGER).force(), &Patch::Apply(map)).await?;
    }
    Ok(())
}

async fn patch_webhooks(client: &Client, settings: &Kubernetes, pem: &str) -> kube::Result<()> {
    let api = Api::<ValidatingWebhookConfiguration>::all(client.clone());
    let name = format!("{}-controller", settings.name);
    let Some(configuration) = api.get_opt(&name).await? else { return Ok(()) };
    let bundle = Some(ByteString(pem.into()));
    let stale = configuration.webhooks.into_iter().flatten().filter(|hook| hook.client_config.ca_bundle != bundle);
    let changes = Vec::from_iter(stale.map(|hook| json!({"name": hook.name, "clientConfig": {"caBundle": bundle}})));
    if !changes.is_empty() {
        api.patch(&name, &PatchParams::default(), &Patch::Strategic(json!({"webhooks": changes}))).await?;
    }
    Ok(())
}
