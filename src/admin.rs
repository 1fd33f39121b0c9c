//! The admin port.

use std::{net::SocketAddr, sync::Arc};

use anyhow::{Context, Result};
use axum::{
    Json, Router,
    extract::Path,
    http::{
        HeaderMap, StatusCode,
        header::{AUTHORIZATION, CONTENT_TYPE},
    },
    routing::get,
};
use llmgw_epp::Picker;
use prometheus_client::{encoding::text::encode, registry::Registry};
use serde_json::json;
use subtle::ConstantTimeEq;
use tokio::net::TcpListener;

pub(crate) const TOKEN_VARIABLE: &str = "LLMGW_ADMIN_TOKEN";
const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// Serves in the background, and returns the address as bound.
pub(crate) async fn start(
    address: SocketAddr,
    registry: Registry,
    api: Router,
    is_ready: impl Fn() -> bool + Clone + Send + Sync + 'static,
) -> Result<SocketAddr> {
    let listener =
        TcpListener::bind(address).await.with_context(|| format!("cannot listen on --admin-listen {address}"))?;
    let bound = listener.local_addr()?;
    let registry = Arc::new(registry);
    let metrics = async move || {
        let mut text = String::new();
        encode(&mut text, &registry)
            .map(|()| ([(CONTENT_TYPE, OPEN_METRICS)], text))
            .map_err(|_| StatusCode::INTERNAL_SERVER_ERROR)
    };
    let readiness = async move || {
        if is_ready() { (StatusCode::OK, "ok\n") } else { (StatusCode::SERVICE_UNAVAILABLE, "not ready\n") }
    };
    let router =
        api.route("/healthz", get(async || "ok\n")).route("/readyz", get(readiness)).route("/metrics", get(metrics));
    tokio::spawn(axum::serve(listener, router).into_future());
    Ok(bound)
}

/// The routes under `/admin`, which need the token if one is set.
pub(crate) fn picker_api(picker: &Picker) -> Router {
    let token = std::env::var(TOKEN_VARIABLE).ok().filter(|token| !token.trim().is_empty());
    let (expected, explain) = (token.map(|token| format!("Bearer {}", token.trim())), picker.explainer());
    let error =
        |status, code: &str, message: &str| (status, Json(json!({"error": {"code": code, "message": message}})));
    let handler = async move |headers: HeaderMap, Path(request_id): Path<String>| {
        let given = headers.get(AUTHORIZATION).map_or(&[][..], |value| value.as_bytes());
        if expected.is_some_and(|expected| !bool::from(expected.as_bytes().ct_eq(given))) {
            return Err(error(StatusCode::UNAUTHORIZED, "invalid_admin_token", "The admin token is missing or wrong."));
        }
        explain(&request_id)
            .map(Json)
            .ok_or_else(|| error(StatusCode::NOT_FOUND, "request_not_found", "No recent request has this id."))
    };
    Router::new().route("/admin/v1/requests/{id}", get(handler))
}
