//! Computes the objects and statuses that the controller should have in the API server.

use std::collections::BTreeMap;

use llmgw_controller_core::{CheckpointPart, Declared, Rejected, ValidationResult, views::ReplicaState};
use llmgw_fleet::pod::{MODEL_LABEL, label_value};
use serde_json::{Value, json};

use crate::{
    hub::Hub,
    kubernetes::{
        objects::{HISTORY_LABEL, Kind, Objects, STATE_ANNOTATION, STATE_ENTRY, State, history_name},
        status::{self, ModelStatus, NodeStatus, PoolStatus},
    },
};

/// Calls `want` with each object's kind, key and body. An object whose body is `None` is neither written nor deleted.
pub(super) fn each(
    hub: &Hub,
    objects: &Objects,
    declared: &Declared,
    mut want: impl FnMut(Kind, String, Option<Value>),
) {
    let (checkpoint, replicas, models) =
        hub.read(|fleet, now| (fleet.checkpoint(), fleet.replica_views(), fleet.model_views(now)));
    // While a new leader catches up, statuses that it does not know yet are left as they are. Otherwise every condition
    // would briefly turn `Unknown`.
    let is_catching_up = hub.read(|fleet, now| fleet.is_catching_up(now));
    let Some(checkpoint) = checkpoint else { return };
    let state = |part, name: &str| State::text(checkpoint.part(part, name), None);
    let owned_by = |model: &str| {
        let resource = Kind::Model.resource();
        let uid = objects.uid_of(Kind::Model, model)?;
        let owner = json!({"apiVersion": resource.api_version, "kind": resource.kind, "name": model, "uid": uid, "controller": true});
        Some(json!({"labels": {MODEL_LABEL: label_value(model)}, "ownerReferences": [owner]}))
    };

    for view in replicas {
        let key = objects.key(Kind::Replica, &view.name);
        let state = state(CheckpointPart::Replica, &view.name);
        let is_unknown = view.state == ReplicaState::Unknown;
        let (spec, status) = status::of_replica(view);
        let body = owned_by(&spec.model).filter(|_| !(is_catching_up && is_unknown)).map(|mut metadata| {
            metadata["annotations"] = json!({STATE_ANNOTATION: state});
            json!({"metadata": metadata, "spec": spec, "status": status})
        });
        want(Kind::Replica, key, body);
    }
    for view in &models {
        let (Some(accepted), Some(mut metadata)) = (declared.accepted_model(&view.name), owned_by(&view.name)) else {
            continue;
        };
        let state = State::text(checkpoint.part(CheckpointPart::Model, &view.name), Some(accepted.clone()));
        metadata["labels"][HISTORY_LABEL] = "true".into();
        let body = json!({"metadata": metadata, "data": {STATE_ENTRY: state}});
        want(Kind::History, objects.key(Kind::History, &history_name(&accepted.uid)), Some(body));
    }

    let mut models = BTreeMap::from_iter(models.into_iter().map(|view| (view.name.clone(), view)));
    // The maps are cloned, since `want` borrows the same watch channels.
    let [seen_models, seen_pools] = [Kind::Model, Kind::Pool].map(|kind| objects.kinds[&kind].borrow().clone());
    for (key, seen) in seen_models {
        let name = &seen.object.name;
        let generation = seen.object.generation;
        let status = if seen.namespace.as_ref() == Some(&objects.namespace) {
            let view = models.remove(name);
            // No status is written until the fleet has acted on the Model's latest generation.
            let is_current =
                view.as_ref().is_none_or(|view| view.observed_generation == view.generation && !is_catching_up);
            let verdict = declared.model_verdict(name).filter(|verdict| verdict.generation == generation);
            let verdict = verdict.filter(|verdict| {
                is_current
                    && (verdict.outcome.is_err() || view.as_ref().is_some_and(|view| view.generation == generation))
            });
            verdict.map(|verdict| ModelStatus::new(name, &verdict, view))
        } else {
            let outcome = Err(Rejected {
                reason: "WrongNamespace",
                message: status::wrong_namespace_message(&objects.namespace),
            });
            Some(ModelStatus::new(name, &ValidationResult { generation, outcome }, None))
        };
        want(Kind::Model, key, status.map(|status| json!({"status": status})));
    }
    // This is a separate read, so that the fleet's lock is never held for long.
    let (pools, nodes) = hub.read(|fleet, _| (fleet.pool_views(), fleet.node_views()));
    for name in seen_pools.into_keys() {
        let view = pools.iter().find(|pool| pool.name == name);
        let body = declared.pool_verdict(&name).map(|verdict| json!({"status": PoolStatus::new(&verdict, view)}));
        want(Kind::Pool, name, body);
    }
    for view in nodes {
        let name = view.name.clone();
        let metadata = json!({"annotations": {STATE_ANNOTATION: state(CheckpointPart::Node, &view.name)}});
        want(Kind::GpuNode, name, Some(json!({"metadata": metadata, "status": NodeStatus::new(view)})));
    }
}
