//! Records the fleet's events as Kubernetes Events, for `kubectl describe`.

use std::time::Duration;

use k8s_openapi::jiff::Timestamp;
use kube::{
    Api, Client,
    api::{ApiResource, DynamicObject, PostParams},
};
use llmgw_controller_core::{Event, Subject};
use serde_json::{Value, json};
use tokio::{sync::broadcast::error::RecvError, time::timeout};
use tracing::{debug, warn};

use super::objects::{Kind, Objects};
use crate::hub::Hub;

const WRITE_TIMEOUT: Duration = Duration::from_secs(10);
/// Where Kubernetes keeps the events of objects without a namespace.
const NODE_EVENTS_NAMESPACE: &str = "default";

pub(super) async fn record(client: Client, hub: &Hub, objects: &Objects) {
    let mut events = hub.events.subscribe();
    let resource = ApiResource::erase::<k8s_openapi::api::core::v1::Event>(&());
    loop {
        let event = match events.recv().await {
            Ok(event) => event,
            Err(RecvError::Lagged(count)) => {
                warn!(count, "events were not recorded in Kubernetes, and are only in this log");
                continue;
            }
            Err(RecvError::Closed) => return,
        };
        let Some((namespace, body)) = describe(&event, objects) else { continue };
        let Ok(body) = serde_json::from_value::<DynamicObject>(body) else { continue };
        let api = Api::<DynamicObject>::namespaced_with(client.clone(), namespace, &resource);
        if let Ok(Err(error)) = timeout(WRITE_TIMEOUT, api.create(&PostParams::default(), &body)).await {
            debug!(%error, "an event was not recorded");
        }
    }
}

/// Returns the namespace and body of a Kubernetes Event. A replica's events are attached to its Model, which outlives
/// the replica.
fn describe<'a>(event: &Event, objects: &'a Objects) -> Option<(&'a str, Value)> {
    let (kind, name, namespace) = match &event.subject {
        // Only a node's warnings are recorded, since each change of leader causes a connection event for every node.
        Subject::Node(_) if !event.is_warning => return None,
        Subject::Node(name) => (Kind::GpuNode, name, None),
        Subject::Model(name) | Subject::Replica { model: name, .. } => (Kind::Model, name, Some(&*objects.namespace)),
    };
    let capitalised = |word: &str| word.get(..1).map(|first| first.to_uppercase() + &word[1..]);
    let detail = if event.detail.is_empty() { event.what } else { &event.detail };
    let message = match &event.subject {
        Subject::Replica { id, .. } => format!("{id}: {detail:.900}"),
        _ => format!("{detail:.900}"),
    };
    let resource = kind.resource();
    let uid = objects.uid_of(kind, name)?;
    let now = Timestamp::now().strftime("%FT%TZ").to_string();
    let body = json!({
        "apiVersion": "v1",
        "kind": "Event",
        "metadata": {"generateName": "llmgw-"},
        "involvedObject": {"apiVersion": resource.api_version, "kind": resource.kind, "namespace": namespace, "name": name, "uid": uid},
        "type": if event.is_warning { "Warning" } else { "Normal" },
        "reason": String::from_iter(event.what.split(' ').filter_map(capitalised)),
        "message": message,
        "source": {"component": "llmgw-controller"},
        "firstTimestamp": now,
        "lastTimestamp": now,
        "count": 1,
    });
    Some((namespace.unwrap_or(NODE_EVENTS_NAMESPACE), body))
}
