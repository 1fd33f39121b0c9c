//! The admin port, which serves health checks, metrics and the admin API.

use std::{net::SocketAddr, sync::Arc};

use anyhow::{Context, Result};
use axum::{
    Json, Router,
    extract::{Path, Request},
    http::{HeaderMap, StatusCode},
    middleware::{Next, from_fn},
    response::{IntoResponse, Response},
    routing::get,
};
use llmgw_controller_core::api::{ErrorResponse, PREFIX, endpoints};
use llmgw_epp::Picker;
use tokio::net::TcpListener;
use tracing::warn;

use crate::{metrics_page::MetricsPage, token};

/// Starts serving in the background, and returns the address that was bound.
pub(crate) async fn start(
    address: SocketAddr,
    metrics: impl Into<MetricsPage>,
    api: Router,
    is_ready: impl Fn() -> bool + Clone + Send + Sync + 'static,
) -> Result<SocketAddr> {
    let listener =
        TcpListener::bind(address).await.with_context(|| format!("cannot listen on --admin-listen {address}"))?;
    let bound = listener.local_addr()?;
    let page = Arc::new(metrics.into());
    let metrics = move |headers: HeaderMap| page.clone().serve(headers);
    let readiness = async move || {
        if is_ready() { (StatusCode::OK, "ok\n") } else { (StatusCode::SERVICE_UNAVAILABLE, "not ready\n") }
    };
    let api = if api.has_routes() { require_admin_token(api) } else { api };
    let router =
        api.route("/healthz", get(async || "ok\n")).route("/readyz", get(readiness)).route("/metrics", get(metrics));
    tokio::spawn(llmgw_proto::exit_on_panic::task(axum::serve(listener, router).into_future()));
    Ok(bound)
}

/// Lets through only requests that carry the admin token.
fn require_admin_token(api: Router) -> Router {
    let token = token::for_server()
        .inspect_err(|error| warn!(error = format!("{error:#}"), "the admin API refuses every request"));
    let token: Option<Arc<str>> = token.ok().map(Into::into);
    api.route_layer(from_fn(move |request: Request, next: Next| {
        let is_authorized = token.as_ref().is_some_and(|token| token::matches_bearer(token, request.headers()));
        async move {
            if !is_authorized {
                return error(StatusCode::UNAUTHORIZED, "invalid_admin_token", "The admin token is missing or wrong.");
            }
            next.run(request).await
        }
    }))
}

fn error(status: StatusCode, code: &str, message: &str) -> Response {
    (status, Json(ErrorResponse::new(code, message))).into_response()
}

pub(crate) fn picker_api(picker: &Picker) -> Router {
    let explain = picker.explainer();
    let handler = async move |Path(request_id): Path<String>| match explain(&request_id) {
        Some(request) => Json(request).into_response(),
        None => error(StatusCode::NOT_FOUND, "request_not_found", "No recent request has this id."),
    };
    Router::new().route(&format!("{PREFIX}{}", endpoints::EXPLAIN_REQUEST.path), get(handler))
}
