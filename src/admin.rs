//! The admin port.

use std::{net::SocketAddr, sync::Arc};

use anyhow::{Context, Result};
use axum::{
    Json, Router,
    extract::{Path, Request},
    http::{
        HeaderMap, StatusCode,
        header::{ACCEPT, AUTHORIZATION, CONTENT_TYPE},
    },
    middleware::{Next, from_fn},
    response::{IntoResponse, Response},
    routing::get,
};
use llmgw_epp::Picker;
use prometheus_client::{
    encoding::{prometheus_text, text},
    metrics::info::Info,
    registry::Registry,
};
use serde_json::json;
use subtle::ConstantTimeEq;
use tokio::net::TcpListener;
use tracing::warn;

use crate::token;

const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// Serves in the background, and returns the address as bound.
pub(crate) async fn start(
    address: SocketAddr,
    mut registry: Registry,
    api: Router,
    is_ready: impl Fn() -> bool + Clone + Send + Sync + 'static,
) -> Result<SocketAddr> {
    let listener =
        TcpListener::bind(address).await.with_context(|| format!("cannot listen on --admin-listen {address}"))?;
    let bound = listener.local_addr()?;
    registry.register(
        "llmgw_build",
        "The version that is running",
        Info::new([("version", env!("CARGO_PKG_VERSION"))]),
    );
    let registry = Arc::new(registry);
    let metrics = move |headers: HeaderMap| metrics_page(registry.clone(), headers);
    let readiness = async move || {
        if is_ready() { (StatusCode::OK, "ok\n") } else { (StatusCode::SERVICE_UNAVAILABLE, "not ready\n") }
    };
    let api = if api.has_routes() { guard(api) } else { api };
    let router =
        api.route("/healthz", get(async || "ok\n")).route("/readyz", get(readiness)).route("/metrics", get(metrics));
    tokio::spawn(llmgw_proto::vital::task(axum::serve(listener, router).into_future()));
    Ok(bound)
}

/// In OpenMetrics for those who ask for it, and otherwise in the older format that every tool reads.
async fn metrics_page(registry: Arc<Registry>, headers: HeaderMap) -> Response {
    let mut accepted = headers.get_all(ACCEPT).iter().filter_map(|value| value.to_str().ok());
    let wants_open_metrics = accepted.any(|types| types.contains("application/openmetrics-text"));
    // A large fleet's page takes a while, and certificates are read from their files.
    let encoded = tokio::task::spawn_blocking(move || {
        let mut page = String::new();
        let format = if wants_open_metrics {
            text::encode(&mut page, &registry).map(|()| OPEN_METRICS)
        } else {
            prometheus_text::encode(&mut page, &registry).map(|()| prometheus_text::CONTENT_TYPE)
        };
        format.ok().map(|format| ([(CONTENT_TYPE, format)], page))
    });
    encoded.await.ok().flatten().ok_or(StatusCode::INTERNAL_SERVER_ERROR).into_response()
}

/// Lets through only requests that carry the admin token.
fn guard(api: Router) -> Router {
    let token = token::for_server()
        .inspect_err(|error| warn!(error = format!("{error:#}"), "the admin API refuses every request"));
    let expected: Option<Arc<str>> = token.ok().map(|token| format!("Bearer {token}").into());
    api.route_layer(from_fn(move |request: Request, next: Next| {
        let given = request.headers().get(AUTHORIZATION).map_or(&[][..], |value| value.as_bytes());
        let is_known = expected.as_ref().is_some_and(|expected| expected.as_bytes().ct_eq(given).into());
        async move {
            if !is_known {
                return error(StatusCode::UNAUTHORIZED, "invalid_admin_token", "The admin token is missing or wrong.");
            }
            next.run(request).await
        }
    }))
}

fn error(status: StatusCode, code: &str, message: &str) -> Response {
    (status, Json(json!({"error": {"code": code, "message": message}}))).into_response()
}

pub(crate) fn picker_api(picker: &Picker) -> Router {
    let explain = picker.explainer();
    let handler = async move |Path(request_id): Path<String>| match explain(&request_id) {
        Some(request) => Json(request).into_response(),
        None => error(StatusCode::NOT_FOUND, "request_not_found", "No recent request has this id."),
    };
    Router::new().route("/admin/v1/requests/{id}", get(handler))
}
