//! Workloads on the real clock. `speedup` runs everything that many times faster, and is undone in the results.

use std::{
    net::SocketAddr,
    time::{Duration, Instant},
};

use futures_util::future::join_all;
use llmgw_sim::engine::{EngineConfig, Preset};
use llmgw_testkit::{
    Client, Process, until,
    virtual_agents::MAX_CONTEXT,
    workload::{Call, Served, engine_flags, preset},
};
use serde_json::Value;

use crate::mocker::Mocker;

pub(crate) fn default_engine() -> EngineConfig {
    preset(Preset::Llama8bH200)
}

/// Engines that stop when this is dropped.
pub(crate) struct Engines {
    pub(crate) addresses: Vec<SocketAddr>,
    /// Where each publishes its KV events, if they do.
    pub(crate) kv_events: Vec<String>,
    pub(crate) simulators: Vec<Process>,
    _mockers: Vec<Mocker>,
}

impl Engines {
    pub(crate) async fn simulated(count: usize, config: &EngineConfig, speedup: u32, has_kv_events: bool) -> Self {
        let flags = engine_flags(config, speedup);
        let events = if has_kv_events { "--kv-events 127.0.0.1:0" } else { "" };
        let line = format!("sim-engine --listen 127.0.0.1:0 --max-model-len {MAX_CONTEXT} {flags} {events}");
        let simulators = Vec::from_iter((0..count).map(|_| Process::llmgw(&Vec::from_iter(line.split_whitespace()))));
        let mut addresses = Vec::new();
        let mut kv_events = Vec::new();
        for simulator in &simulators {
            addresses.push(simulator.address("listen").await);
            if has_kv_events {
                kv_events.push(simulator.logged("publishing KV events").await["endpoint"].as_str().unwrap().into());
            }
        }
        Self { addresses, kv_events, simulators, _mockers: Vec::new() }
    }

    pub(crate) async fn mockers(count: usize, speedup: u32) -> Self {
        let mockers = join_all((0..count).map(|_| Mocker::start(1, "round-robin", speedup))).await;
        Self {
            addresses: mockers.iter().map(|mocker| mocker.address).collect(),
            kv_events: mockers.iter().map(|mocker| mocker.kv_events.clone()).collect(),
            simulators: Vec::new(),
            _mockers: mockers,
        }
    }
}

/// Returns once a router answers, and has had time to find all its engines.
pub(crate) async fn until_serving(client: &Client) {
    until("the router serves", async || call(client, Call::unique(0, 8, 1), Instant::now(), 1).await.engine.is_some())
        .await;
    // A peer may serve as soon as it knows one engine.
    tokio::time::sleep(Duration::from_secs(3)).await;
}

/// The simulator sends nothing before a chat's first token, so the first byte is that token.
pub(crate) async fn call(client: &Client, call: Call, start: Instant, speedup: u32) -> Served {
    let body = call.body();
    let headers = Vec::from_iter(call.headers());
    let sent = start.elapsed() * speedup;
    let response = client.post("/v1/chat/completions", &headers, body).await;
    let total = start.elapsed() * speedup - sent;
    let usage = |body: &[u8]| -> Option<Value> {
        let tail = String::from_utf8_lossy(&body[body.len().saturating_sub(1000)..]);
        Some(serde_json::from_str::<Value>(tail.rsplit("data: ").nth(1)?).ok()?["usage"].take())
    };
    let whole = response.ok().and_then(|response| Some((response.first_byte?, usage(&response.body)?)));
    match whole.filter(|(_, usage)| usage["completion_tokens"] == call.output_tokens) {
        Some((first_byte, usage)) => {
            let cached_tokens = usage["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap_or(0) as u32;
            Served { call, sent, ttft: first_byte * speedup, total, cached_tokens, engine: Some(0) }
        }
        None => Served { call, sent, total, ..Served::default() },
    }
}
