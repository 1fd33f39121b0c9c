//! Tests of the whole system, through the real Envoy. They form one binary, because linking is slow.
//!
//! Each module covers one feature; `requests` is a good one to read first. This file holds the shared helpers, and
//! `llmgw_testkit` starts the processes and the mock engines.

#![allow(clippy::unwrap_used, clippy::panic, reason = "helpers fail as tests do")]

mod accounting;
mod adapters;
mod admission;
mod audio;
mod autoscaling;
mod bad_input;
mod bills;
mod budgets;
mod calibration;
mod capacity;
mod chaos;
mod clients;
mod commands;
mod compatibility;
mod console;
mod content_export;
mod declarations;
mod disaggregation;
mod discovery;
mod durability;
mod endpoints;
mod extension;
mod fabrics;
mod failover;
mod fleet;
mod goodput;
mod health;
mod isolation;
mod keys;
mod lifecycle;
mod limiter;
mod limits;
mod litellm;
mod load;
mod long_responses;
mod monitoring;
mod node_facts;
mod on_call;
mod placement;
mod precise_index;
mod preemption;
mod providers;
mod real_engine;
mod reconciliation;
mod redis_faults;
mod reference;
mod relay;
mod requests;
mod revocation;
mod roles;
mod runtime;
mod security;
mod sharing;
mod store;
mod streams;
mod teams;
mod tokens;
mod traces;
mod usage_labels;
mod weights;

use http::Method;
use llmgw_testkit::{Client, Gateway, HttpResponse, Mock, Redis};
use serde_json::{Value, json};
use tokio::task::JoinHandle;

const CHAT: &str = "/v1/chat/completions";
/// Flags that make the simulated engine respond almost at once.
const FAST: &str = "--step-time 100us --prefill-token-time 0us";
const EVENTS: &str = "text/event-stream";
/// A streamed chat event with one token.
const TOKEN: &str = "data: {\"choices\":[{\"index\":0,\"delta\":{\"content\":\"é\"},\"finish_reason\":null}]}\n\n";
const DONE: &str = "data: [DONE]\n\n";

fn chat(max_tokens: u32, stream: bool) -> Value {
    json!({"model": "sim", "messages": [{"role": "user", "content": "hello there"}], "max_tokens": max_tokens, "stream": stream})
}

/// The timeout is long, so that a busy test machine is not mistaken for a Redis outage.
fn redis_settings(redis: &Redis, extra: &str) -> String {
    format!("redis: {{urls: [{}], timeout: 20s, {extra}}}\n", redis.url())
}

async fn mock_behind_gateway(settings: &str) -> (Mock, Gateway) {
    let mock = Mock::start().await;
    let gateway = Gateway::over(&[mock.address], settings).await;
    (mock, gateway)
}

/// Sends a POST in the background. The task ends when the response headers arrive, and aborting it disconnects.
fn open(
    client: &Client,
    path: &'static str,
    headers: &[(&'static str, &str)],
    body: impl ToString,
) -> JoinHandle<HttpResponse> {
    let client = client.clone();
    let body = body.to_string();
    let headers: Vec<_> = headers.iter().map(|(name, value)| (*name, value.to_string())).collect();
    tokio::spawn(async move {
        let headers: Vec<_> = headers.iter().map(|(name, value)| (*name, value.as_str())).collect();
        client.open(Method::POST, path, &headers, body).await.unwrap()
    })
}

/// Waits for a request from [`open`] and reads its whole response.
async fn finish(request: JoinHandle<HttpResponse>) -> HttpResponse {
    request.await.unwrap().finish().await.unwrap()
}

#[track_caller]
fn assert_error(response: &HttpResponse, status: u16, code: &str) {
    assert_eq!(
        (response.status, response.json()["error"]["code"].as_str()),
        (status, Some(code)),
        "{}",
        response.text()
    );
    assert_eq!(response.header("content-type"), "application/json");
    assert!(response.json()["error"]["message"].as_str().is_some_and(|message| !message.is_empty()));
    assert_eq!(response.header("retry-after").is_empty(), !matches!(status, 429 | 503));
}
