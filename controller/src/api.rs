//! The admin API's routes for the fleet, and its errors.

use std::{io, sync::Arc, time::Duration};

use axum::{
    Json, Router,
    extract::{
        Path, Query, State,
        rejection::{JsonRejection, QueryRejection},
    },
    http::StatusCode,
    response::{IntoResponse, Response},
    routing::{delete, get, post},
};
use llmgw_controller_core::{AdminError, Cordon, Fleet, tenancy::TenancyError};
use llmgw_proto::v1::ReadLogs;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{
    capacity,
    hub::Hub,
    store::StoreError,
    tenancy::{self, BooksError},
};

const LOG_TIMEOUT: Duration = Duration::from_secs(8);
const USUAL_TAIL: u32 = 200;

pub(crate) type Params<T> = Result<Query<T>, QueryRejection>;
pub(crate) type Shared = State<Arc<Hub>>;
pub(crate) type Answer = Result<Json<Value>, ApiError>;

#[derive(Debug, thiserror::Error)]
pub(crate) enum ApiError {
    #[error(transparent)]
    Books(#[from] BooksError),
    #[error("{}", .0.body_text())]
    Body(#[from] JsonRejection),
    #[error("{0}")]
    Invalid(&'static str),
    #[error(transparent)]
    Fleet(#[from] AdminError),
    #[error("{}", .0.body_text())]
    Query(#[from] QueryRejection),
    #[error("the change is in force, but would not survive a restart: the state cannot be saved: {0}")]
    NotSaved(#[from] io::Error),
    #[error("the agent of node `{0}` does not answer")]
    NoAgent(String),
    #[error("{0}")]
    NoLog(String),
    #[error("{0}")]
    Bench(String),
}

impl From<StoreError> for ApiError {
    fn from(error: StoreError) -> Self {
        Self::Books(error.into())
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let (status, code) = match &self {
            Self::Fleet(AdminError::UnknownNode(_)) => (StatusCode::NOT_FOUND, "node_not_found"),
            Self::Fleet(AdminError::UnknownModel(_)) => (StatusCode::NOT_FOUND, "model_not_found"),
            Self::Fleet(AdminError::UnknownReplica(_)) => (StatusCode::NOT_FOUND, "replica_not_found"),
            Self::Fleet(AdminError::UnknownRank(..)) => (StatusCode::NOT_FOUND, "rank_not_found"),
            Self::Fleet(AdminError::NodeConnected(_)) => (StatusCode::CONFLICT, "node_connected"),
            Self::Fleet(AdminError::UnknownProfile(_)) => (StatusCode::NOT_FOUND, "profile_not_found"),
            Self::Fleet(AdminError::NotMeasured(_)) => (StatusCode::NOT_FOUND, "benchmark_not_found"),
            Self::Fleet(AdminError::Unusable(_)) => (StatusCode::CONFLICT, "benchmark_unusable"),
            Self::Fleet(AdminError::BenchRunning(_)) => (StatusCode::CONFLICT, "benchmark_running"),
            Self::Fleet(AdminError::NoSubject(_)) | Self::Bench(_) => (StatusCode::CONFLICT, "benchmark_failed"),
            Self::Fleet(AdminError::Settling) => (StatusCode::SERVICE_UNAVAILABLE, "starting"),
            Self::Books(BooksError::Tenancy(error)) => match error {
                TenancyError::NotFound(_) | TenancyError::NoParent(_) | TenancyError::UnknownLink => {
                    (StatusCode::NOT_FOUND, "scope_not_found")
                }
                TenancyError::Exists(_) => (StatusCode::CONFLICT, "scope_exists"),
                TenancyError::NotEmpty(_) => (StatusCode::CONFLICT, "scope_not_empty"),
                TenancyError::Full => (StatusCode::CONFLICT, "too_many_scopes"),
                TenancyError::Invalid { .. } => (StatusCode::BAD_REQUEST, "invalid_limits"),
            },
            Self::Books(BooksError::Store(StoreError::BadBackup(_))) => (StatusCode::BAD_REQUEST, "invalid_backup"),
            Self::Books(BooksError::Store(StoreError::NotEmpty)) => (StatusCode::CONFLICT, "store_not_empty"),
            Self::Books(BooksError::Store(StoreError::TooManyRows(_))) => (StatusCode::BAD_REQUEST, "too_many_rows"),
            Self::Books(_) => (StatusCode::SERVICE_UNAVAILABLE, "store_unavailable"),
            Self::Body(_) => (StatusCode::BAD_REQUEST, "invalid_body"),
            Self::Query(_) | Self::Invalid(_) => (StatusCode::BAD_REQUEST, "invalid_query"),
            Self::NotSaved(_) => (StatusCode::INTERNAL_SERVER_ERROR, "not_saved"),
            Self::NoAgent(_) => (StatusCode::SERVICE_UNAVAILABLE, "agent_unavailable"),
            Self::NoLog(_) => (StatusCode::NOT_FOUND, "log_not_found"),
        };
        (status, Json(json!({"error": {"code": code, "message": self.to_string()}}))).into_response()
    }
}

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
struct LogQuery {
    #[serde(default)]
    rank: usize,
    tail: Option<u32>,
    cursor: Option<u64>,
}

async fn logs(State(hub): Shared, Path(replica): Path<String>, query: Params<LogQuery>) -> Answer {
    let LogQuery { rank, tail, cursor } = query?.0;
    let node = hub.read(|fleet, _| fleet.node_of(&replica, rank).map(String::from))?;
    let read = ReadLogs { request: hub.new_id(), replica, cursor, tail: tail.unwrap_or(USUAL_TAIL) };
    let answer = hub.sessions.lock().read_logs(&node, read).ok_or_else(|| ApiError::NoAgent(node.clone()))?;
    let page =
        tokio::time::timeout(LOG_TIMEOUT, answer).await.ok().and_then(Result::ok).ok_or(ApiError::NoAgent(node))?;
    page.error
        .map_or(Ok(Json(json!({"lines": page.lines, "cursor": page.cursor}))), |error| Err(ApiError::NoLog(error)))
}
