//! Forgets the gateways whose pods have gone, so that neither revocations nor drains wait for them.

use std::time::Duration;

use k8s_openapi::api::core::v1::Pod;
use kube::{Api, Client, api::ListParams};

use crate::{hub::Hub, tenancy::POD_PREFIX};

/// Shorter than the time for which a revocation waits for a disconnected gateway.
const INTERVAL: Duration = Duration::from_secs(2);

pub(super) async fn forget_deleted(client: Client, hub: &Hub) {
    let pods = Api::<Pod>::all(client);
    loop {
        for name in &hub.tenants.gateways.disconnected() {
            let Some(pod) = name.strip_prefix(POD_PREFIX) else { continue };
            if is_deleted(&pods, pod).await {
                hub.tenants.gateways.change(|gateways| gateways.forget(name));
            }
        }
        for name in hub.read(|fleet, _| fleet.cut_off_pickers()) {
            let Some((pod, _)) = name.split_once('/') else { continue };
            if is_deleted(&pods, pod).await {
                hub.change(|fleet, _| fleet.forget_picker(&name));
            }
        }
        tokio::time::sleep(INTERVAL).await;
    }
}

async fn is_deleted(pods: &Api<Pod>, name: &str) -> bool {
    let found = pods.list_metadata(&ListParams::default().fields(&format!("metadata.name={name}"))).await;
    found.is_ok_and(|found| found.items.is_empty())
}
