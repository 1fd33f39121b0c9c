//! Assembles the admin API, and serves its routes for nodes, Models and replicas.

use std::sync::Arc;

use axum::{Extension, Router, middleware::from_fn_with_state};
use llmgw_controller_core::{
    AdminError, Cordon, DrainPreview, Fleet,
    api::{DrainQuery, Empty, LogQuery, PreviewQuery, endpoints, openapi},
    tenancy::AuditEvent,
    views::PlacementView,
};
use serde_json::json;

use crate::{
    actor::{Actor, admit_person},
    api_router::{ApiCall, ApiRouter},
    capacity,
    error::ApiError,
    handler::{change, read_log},
    hub::Hub,
    insight, tenancy,
};

/// The API on the admin port. The caller must have checked the admin token.
pub(crate) fn for_admin_token(hub: Arc<Hub>) -> Router {
    routes().layer(Extension(Actor::AdminToken)).with_state(hub)
}

/// The API on the console's port, which `llmgw ctl` uses after a login.
pub(crate) fn for_people(hub: Arc<Hub>) -> Router {
    let guarded = routes().route_layer(from_fn_with_state(hub.clone(), admit_person));
    let login = ApiRouter::default().serve_raw(endpoints::LOG_IN, tenancy::session::redeem).finish();
    guarded.merge(login).with_state(hub)
}

fn routes() -> Router<Arc<Hub>> {
    ApiRouter::default()
        .serve(endpoints::LIST_NODES, |call| async move { Ok(call.hub.read(|fleet, _| fleet.node_views()).into()) })
        .serve(endpoints::LIST_POOLS, |call| async move { Ok(call.hub.read(|fleet, _| fleet.pool_views()).into()) })
        .serve(endpoints::LIST_MODELS, |call| async move { Ok(call.hub.read(Fleet::model_views).into()) })
        .serve(
            endpoints::LIST_REPLICAS,
            |call| async move { Ok(call.hub.read(|fleet, _| fleet.replica_views()).into()) },
        )
        .serve(endpoints::DELETE_NODE, |call| command(call, "node.delete", Fleet::delete_node))
        .serve(endpoints::CORDON_NODE, |call| {
            command(call, "node.cordon", |fleet, name| fleet.cordon(name, Cordon::Closed))
        })
        .serve(endpoints::UNCORDON_NODE, |call| command(call, "node.uncordon", Fleet::uncordon))
        .serve(endpoints::DRAIN_NODE, drain)
        .serve(endpoints::PREVIEW_DRAIN, preview)
        .serve(endpoints::RETRY_MODEL, |call| command(call, "model.retry", Fleet::retry))
        .serve(endpoints::RESTART_MODEL, |call| command(call, "model.restart", Fleet::restart))
        .serve(endpoints::EXPLAIN_PLACEMENT, placement)
        .serve(endpoints::READ_LOG, |call: ApiCall<LogQuery>| async move {
            read_log(&call.hub, call.name, call.input).await
        })
        .serve(endpoints::SHOW_OPENAPI, |_| async { Ok(openapi()) })
        .finish()
        .merge(capacity::router())
        .merge(insight::router())
        .merge(tenancy::router())
}

/// Acts on the node or the Model that the path names. `action` is its name in the audit log.
async fn command(
    call: ApiCall,
    action: &'static str,
    act: fn(&mut Fleet, &str) -> Result<(), AdminError>,
) -> Result<Empty, ApiError> {
    let event = AuditEvent::new(action, &call.name, json!({}));
    change(&call.hub, call.actor.name(), event, |fleet| act(fleet, &call.name)).await
}

async fn drain(ApiCall { hub, actor, name, input }: ApiCall<DrainQuery>) -> Result<Empty, ApiError> {
    let cordon = if input.force { Cordon::Forced } else { Cordon::Draining };
    let detail = if input.force { json!({"force": true}) } else { json!({}) };
    change(&hub, actor.name(), AuditEvent::new("node.drain", &name, detail), |fleet| fleet.cordon(&name, cordon)).await
}

async fn preview(ApiCall { hub, name, input, .. }: ApiCall<PreviewQuery>) -> Result<DrainPreview, ApiError> {
    Ok(hub.read(|fleet, now| fleet.preview_drain(&name, input.cordon, now))?)
}

async fn placement(ApiCall { hub, name, .. }: ApiCall) -> Result<PlacementView, ApiError> {
    Ok(hub.read(|fleet, now| fleet.explain_placement(&name, now))?)
}
