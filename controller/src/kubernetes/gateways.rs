//! Forgets the gateways whose pods have gone without a word, so that revocations do not wait for them.

use std::time::Duration;

use k8s_openapi::api::core::v1::Pod;
use kube::{Api, Client, api::ListParams};

use crate::{hub::Hub, tenancy::POD_PREFIX};

const INTERVAL: Duration = Duration::from_secs(1);
/// While any is away and still has its pod.
const SLOW_INTERVAL: Duration = Duration::from_secs(10);

pub(super) async fn forget_deleted(client: Client, hub: &Hub) {
    let pods = Api::<Pod>::all(client);
    loop {
        let away = hub.books.gateways.away();
        for name in &away {
            let Some(pod) = name.strip_prefix(POD_PREFIX) else { continue };
            let found = pods.list_metadata(&ListParams::default().fields(&format!("metadata.name={pod}"))).await;
            if found.is_ok_and(|found| found.items.is_empty()) {
                hub.books.gateways.change(|gateways| gateways.forget(name));
            }
        }
        tokio::time::sleep(if away.is_empty() { INTERVAL } else { SLOW_INTERVAL }).await;
    }
}
