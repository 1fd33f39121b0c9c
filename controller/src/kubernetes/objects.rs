//! The objects that the controller reads and writes. They are read untyped, so that no malformed one can break a watch.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::ConfigMap;
use kube::{
    Api, Client, ResourceExt,
    api::{ApiResource, DynamicObject, GroupVersionKind},
    runtime::watcher::Config,
};
use llmgw_config::settings::Kubernetes;
use llmgw_controller_core::{Checkpoint, CheckpointPart, Object, RESTART_ANNOTATION};
use llmgw_fleet::pod::{GROUP, MODEL_LABEL, VERSION};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::task::JoinSet;
use tracing::warn;
use xxhash_rust::xxh3::xxh3_64;

use super::{
    ClusterError,
    watch::{self, Watched},
};

/// The state that the next leader needs is in this annotation of a Replica or a GpuNode, and in the entry `STATE_ENTRY`
/// of a history ConfigMap.
pub(super) const STATE_ANNOTATION: &str = "llmgw.dev/state";
pub(super) const STATE_ENTRY: &str = "state";
/// Marks the ConfigMaps that are the controller's.
pub(super) const HISTORY_LABEL: &str = "llmgw.dev/history";
const FORMAT: u32 = 1;

/// The kinds of objects, in the order in which they are written. Replicas come first, since an agent needs the Replica
/// before it can create the pod.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Kind {
    Replica,
    /// A ConfigMap with a Model's failures, and the versions of it that last worked.
    History,
    Model,
    Pool,
    GpuNode,
    Team,
}

impl Kind {
    /// The kinds that describe the fleet. Teams have a watch of their own.
    pub(super) const OF_FLEET: [Self; 5] = [Self::Replica, Self::History, Self::Model, Self::Pool, Self::GpuNode];

    pub(super) fn resource(self) -> ApiResource {
        match self {
            Self::History => ApiResource::erase::<ConfigMap>(&()),
            custom => ApiResource::from_gvk(&GroupVersionKind::gvk(GROUP, VERSION, &format!("{custom:?}"))),
        }
    }

    /// Whether users own objects of this kind, so that the controller writes only their status.
    pub(super) fn is_user_owned(self) -> bool {
        matches!(self, Self::Model | Self::Pool | Self::Team)
    }

    pub(super) fn api(self, client: &Client, namespace: Option<&str>) -> Api<DynamicObject> {
        match namespace {
            Some(namespace) => Api::namespaced_with(client.clone(), namespace, &self.resource()),
            None => Api::all_with(client.clone(), &self.resource()),
        }
    }

    /// Hashes the fields that the controller writes, without the conditions' transition times.
    pub(super) fn digest(self, body: &Value, state: Option<&str>) -> u64 {
        let mut fields =
            json!([body["status"], if self.is_user_owned() { &Value::Null } else { &body["spec"] }, state]);
        let conditions = fields.pointer_mut("/0/conditions").and_then(Value::as_array_mut).into_iter().flatten();
        for condition in conditions.filter_map(Value::as_object_mut) {
            condition.remove("lastTransitionTime");
        }
        fields.sort_all_objects();
        xxh3_64(fields.to_string().as_bytes())
    }
}

/// An object as the watch last reported it.
#[derive(Debug, Clone, PartialEq)]
pub(super) struct Observed {
    /// Its `spec` is null unless the kind is user-owned.
    pub(super) object: Object,
    pub(super) namespace: Option<String>,
    pub(super) version: String,
    pub(super) digest: u64,
    pub(super) conditions: Value,
    state: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct State {
    format: u32,
    #[serde(default)]
    memory: Value,
    /// The version of a Model that is in force.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    accepted: Option<Object>,
}

impl State {
    pub(super) fn text(memory: Value, accepted: Option<Object>) -> String {
        serde_json::to_string(&Self { format: FORMAT, memory, accepted }).unwrap_or_default()
    }
}

/// A watch cache of the fleet's objects, by kind.
#[derive(Clone)]
pub(super) struct Objects {
    /// The namespace that Models are in.
    pub(super) namespace: String,
    pub(super) kinds: BTreeMap<Kind, Watched<Observed>>,
}

impl Objects {
    pub(super) async fn watch(client: &Client, settings: &Kubernetes, tasks: &mut JoinSet<()>) -> Self {
        let namespace = settings.models_namespace.clone();
        let mut kinds = BTreeMap::new();
        for kind in Kind::OF_FLEET {
            // Models are watched in all namespaces, so that a Model in the wrong namespace gets a status that says so.
            let api = kind.api(client, matches!(kind, Kind::Replica | Kind::History).then_some(&namespace));
            let selector = format!("{HISTORY_LABEL},{MODEL_LABEL}");
            let config = if kind == Kind::History { Config::default().labels(&selector) } else { Config::default() };
            kinds.insert(kind, watch::start(api, config, move |object| observe(kind, object), tasks).await);
        }
        Self { namespace, kinds }
    }

    pub(super) fn key(&self, kind: Kind, name: &str) -> String {
        match kind {
            Kind::Pool | Kind::GpuNode => name.into(),
            _ => format!("{}/{name}", self.namespace),
        }
    }

    pub(super) fn uid_of(&self, kind: Kind, name: &str) -> Option<String> {
        Some(self.kinds[&kind].borrow().get(&self.key(kind, name))?.object.uid.clone())
    }

    pub(super) fn accepted_model(&self, name: &str) -> Option<Object> {
        let key = self.key(Kind::History, &history_name(&self.uid_of(Kind::Model, name)?));
        let text = self.kinds[&Kind::History].borrow().get(&key)?.state.clone()?;
        serde_json::from_str::<State>(&text).ok()?.accepted
    }

    /// Assembles the checkpoint that earlier leaders saved. State in a newer format is an error, since ignoring it
    /// would get its engines deleted as strays.
    pub(super) fn checkpoint(&self) -> Result<Checkpoint, ClusterError> {
        let mut checkpoint = Checkpoint::default();
        for (kind, part) in [
            (Kind::GpuNode, CheckpointPart::Node),
            (Kind::Replica, CheckpointPart::Replica),
            (Kind::History, CheckpointPart::Model),
        ] {
            for (key, seen) in self.kinds[&kind].borrow().iter() {
                let added = match serde_json::from_str::<State>(seen.state.as_deref().unwrap_or_default()) {
                    Ok(state) if state.format > FORMAT => {
                        return Err(ClusterError::NewerState(format!("{kind:?} {key}")));
                    }
                    Ok(state) => {
                        checkpoint.add(part, &state.accepted.as_ref().unwrap_or(&seen.object).name, state.memory)
                    }
                    Err(error) => Err(error),
                };
                if let Err(error) = added {
                    warn!(?kind, key, %error, "its state cannot be read, and is left out");
                }
            }
        }
        Ok(checkpoint)
    }
}

/// The name of a Model's history ConfigMap. It uses the uid, since a Model's name may be too long or may be reused.
pub(super) fn history_name(model_uid: &str) -> String {
    format!("llmgw-history-{model_uid}")
}

fn observe(kind: Kind, mut object: DynamicObject) -> Option<Observed> {
    // An object that is being deleted counts as gone, even while someone else's finalizer keeps it in the API server.
    if object.metadata.deletion_timestamp.is_some() {
        return None;
    }
    let entry = object.data["data"][STATE_ENTRY].as_str().map(String::from);
    let state = entry.or(object.annotations_mut().remove(STATE_ANNOTATION)).filter(|_| !kind.is_user_owned());
    Some(Observed {
        namespace: object.namespace(),
        version: object.resource_version()?,
        digest: kind.digest(&object.data, state.as_deref()),
        conditions: object.data["status"]["conditions"].clone(),
        state,
        object: Object {
            name: object.name_any(),
            uid: object.uid()?,
            generation: object.metadata.generation.unwrap_or(0) as u64,
            created: object.creation_timestamp().map_or(0, |time| time.0.as_second()),
            spec: if kind.is_user_owned() { object.data["spec"].clone() } else { Value::Null },
            restart_annotation: object.annotations().get(RESTART_ANNOTATION).cloned(),
        },
    })
}
