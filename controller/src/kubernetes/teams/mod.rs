//! Applies each Team resource to the tenancy tree, delivers its keys as Secrets, and writes its status.

mod secrets;

use std::{collections::BTreeMap, time::Duration};

use k8s_openapi::jiff::Timestamp;
use kube::{
    Api, Client, ResourceExt,
    api::{DynamicObject, Patch, PatchParams},
    runtime::watcher::Config,
};
use llmgw_controller_core::{Object, checkup::TaskFailureKind};
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::{Value, json};
use tokio::{task::JoinSet, time::timeout};
use tracing::warn;

use self::secrets::Deliveries;
use super::{objects::Kind, status::Condition, watch};
use crate::{
    access::teams::{Reconciler, Resources, TICK},
    hub::Hub,
};

const CALL_TIMEOUT: Duration = Duration::from_secs(15);

/// The observed state of the Team.
#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(super) struct TeamStatus {
    /// The `metadata.generation` that the controller has acted on.
    observed_generation: u64,
    /// The Team's conditions. `Ready`: its spec is applied, and every key has been written to its Secret.
    conditions: Vec<Condition>,
    /// The path that identifies the team in `llmgw ctl` commands.
    path: Option<String>,
}

#[derive(Clone, PartialEq)]
struct Observed {
    object: Object,
    status: Value,
}

pub(super) async fn follow(client: Client, hub: &Hub) {
    let api = Kind::Team.api(&client, None);
    let mut tasks = JoinSet::new();
    let mut watched = watch::start(api.clone(), Config::default(), observe, &mut tasks).await;
    let mut reconciler = Reconciler::default();
    let mut deliveries = Deliveries::new(client);
    let mut teams = BTreeMap::new();
    let mut resources = Resources::new();
    loop {
        let latest = watched.borrow_and_update().clone();
        resources.retain(|name, _| latest.contains_key(name));
        for (name, Observed { object, .. }) in &latest {
            if teams.get(name).is_none_or(|known: &Observed| known.object != *object) {
                resources.insert(name.clone(), object.read_team(&hub.settings).map_err(|rejected| rejected.message));
            }
        }
        teams = latest;
        // The tenant registry logs store errors itself.
        if reconciler.pass(hub, &resources, true).await.is_ok() {
            let mut undelivered = BTreeMap::new();
            for (name, resource) in &resources {
                let seen = &teams[name];
                let applied = resource.as_ref().ok().filter(|_| !reconciler.refusals.contains_key(name));
                let mut problem = None;
                if let Some(team) = applied {
                    if let Err(why) = deliveries.sync(hub, team, &seen.object.uid).await {
                        undelivered.insert(name.clone(), why.clone());
                        problem = Some(("NotDelivered", why));
                    }
                } else if let Some(why) = reconciler.refusals.get(name) {
                    problem = Some(("Refused", why.clone()));
                }
                write_status(&api, seen, resource.as_ref().ok().map(|team| team.path.to_string()), problem).await;
            }
            deliveries.forget_all_but(&resources);
            hub.task_failures.set_all(TaskFailureKind::KeyDelivery, undelivered);
        }
        let _ = timeout(TICK, watched.changed()).await;
    }
}

/// Returns `None` for a Team that is being deleted, even while a finalizer keeps it in the API server.
fn observe(mut team: DynamicObject) -> Option<Observed> {
    let object = Object {
        name: team.name_any(),
        uid: team.uid().filter(|_| team.metadata.deletion_timestamp.is_none())?,
        generation: team.metadata.generation.unwrap_or(0) as u64,
        created: 0,
        spec: team.data["spec"].take(),
        restart_annotation: None,
    };
    Some(Observed { object, status: team.data["status"].take() })
}

/// Writes the Team's status if it has changed. `problem` is a reason and a message.
async fn write_status(
    api: &Api<DynamicObject>,
    seen: &Observed,
    path: Option<String>,
    problem: Option<(&str, String)>,
) {
    let generation = seen.object.generation;
    let ready = match &problem {
        Some((reason, message)) => Condition::new("Ready", false, reason, Some(message)),
        None => Condition::new("Ready", true, "Ready", None),
    };
    let mut status =
        json!(TeamStatus { observed_generation: generation, conditions: vec![ready.at(generation)], path });
    let before = &seen.status["conditions"][0];
    let condition = &mut status["conditions"][0];
    let has_changed = before["status"] != condition["status"];
    let now = Timestamp::now().strftime("%FT%TZ").to_string();
    condition["lastTransitionTime"] = if has_changed { now.into() } else { before["lastTransitionTime"].clone() };
    if ["conditions", "path"].iter().all(|field| status[field] == seen.status[field]) {
        return;
    }
    let name = &seen.object.name;
    let patch = Patch::Merge(json!({"status": status}));
    if let Ok(Err(error)) = timeout(CALL_TIMEOUT, api.patch_status(name, &PatchParams::default(), &patch)).await {
        warn!(team = name, %error, "a Team's status cannot be written");
    }
}
