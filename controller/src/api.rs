//! The admin API's routes for the fleet.

use std::{sync::Arc, time::Duration};

use axum::{
    Json, Router,
    extract::{Path, Query, State, rejection::QueryRejection},
    response::{IntoResponse, Response},
    routing::{delete, get, post},
};
use llmgw_controller_core::{AdminError, Cordon, Fleet};
use llmgw_proto::v1::{LogLines, ReadLogs};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{capacity, error::ApiError, hub::Hub, insight, tenancy};

const LOG_TIMEOUT: Duration = Duration::from_secs(8);
const USUAL_TAIL: u32 = 200;

pub(crate) type Params<T> = Result<Query<T>, QueryRejection>;
pub(crate) type Shared = State<Arc<Hub>>;
pub(crate) type Answer = Result<Json<Value>, ApiError>;

pub(crate) fn router(hub: Arc<Hub>) -> Router {
    let command = |act: fn(&mut Fleet, &str) -> Result<(), AdminError>| {
        async move |State(hub): Shared, Path(name): Path<String>| change(&hub, |fleet| act(fleet, &name)).await
    };
    Router::new()
        .route("/admin/v1/nodes", get(async |State(hub): Shared| items(hub.read(|fleet, _| fleet.node_views()))))
        .route("/admin/v1/pools", get(async |State(hub): Shared| items(hub.read(|fleet, _| fleet.pool_views()))))
        .route("/admin/v1/models", get(async |State(hub): Shared| items(hub.read(Fleet::model_views))))
        .route("/admin/v1/replicas", get(async |State(hub): Shared| items(hub.read(|fleet, _| fleet.replica_views()))))
        .route("/admin/v1/nodes/{name}", delete(command(Fleet::delete_node)))
        .route("/admin/v1/nodes/{name}/cordon", post(command(|fleet, name| fleet.cordon(name, Cordon::Closed))))
        .route("/admin/v1/nodes/{name}/uncordon", post(command(Fleet::uncordon)))
        .route("/admin/v1/nodes/{name}/drain", post(drain))
        .route("/admin/v1/models/{name}/retry", post(command(Fleet::retry)))
        .route("/admin/v1/models/{name}/placement", get(placement))
        .route("/admin/v1/replicas/{name}/logs", get(logs))
        .merge(capacity::router())
        .merge(insight::router())
        .merge(tenancy::router())
        .with_state(hub)
}

pub(crate) fn items(views: Vec<impl Serialize>) -> Response {
    #[derive(Serialize)]
    struct List<T> {
        items: Vec<T>,
    }
    Json(List { items: views }).into_response()
}

/// Answers only once the change would survive a restart.
pub(crate) async fn change(hub: &Hub, act: impl FnOnce(&mut Fleet) -> Result<(), AdminError>) -> Answer {
    hub.change(|fleet, _| act(fleet))?;
    hub.save().await?;
    Ok(Json(json!({})))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct DrainQuery {
    #[serde(default)]
    force: bool,
}

async fn drain(State(hub): Shared, Path(name): Path<String>, query: Params<DrainQuery>) -> Answer {
    let cordon = if query?.force { Cordon::Forced } else { Cordon::Draining };
    change(&hub, |fleet| fleet.cordon(&name, cordon)).await
}

async fn placement(State(hub): Shared, Path(name): Path<String>) -> Answer {
    Ok(Json(json!(hub.read(|fleet, now| fleet.explain_placement(&name, now))?)))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct LogQuery {
    #[serde(default)]
    pub(crate) rank: usize,
    pub(crate) tail: Option<u32>,
    pub(crate) cursor: Option<u64>,
}

async fn logs(State(hub): Shared, Path(replica): Path<String>, query: Params<LogQuery>) -> Answer {
    let page = read_log(&hub, replica, query?.0).await?;
    Ok(Json(json!({"lines": page.lines, "cursor": page.cursor})))
}

pub(crate) async fn read_log(hub: &Hub, replica: String, query: LogQuery) -> Result<LogLines, ApiError> {
    let LogQuery { rank, tail, cursor } = query;
    let node = hub.read(|fleet, _| fleet.node_of(&replica, rank).map(String::from))?;
    let read = ReadLogs { request: hub.new_id(), replica, cursor, tail: tail.unwrap_or(USUAL_TAIL) };
    let answer = hub.sessions.lock().read_logs(&node, read).ok_or_else(|| ApiError::NoAgent(node.clone()))?;
    let mut page =
        tokio::time::timeout(LOG_TIMEOUT, answer).await.ok().and_then(Result::ok).ok_or(ApiError::NoAgent(node))?;
    page.error.take().map_or(Ok(page), |error| Err(ApiError::NoLog(error)))
}
