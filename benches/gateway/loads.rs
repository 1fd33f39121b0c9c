//! Steady loads on a path, against an engine whose only cost is a fixed step.

use std::{
    net::SocketAddr,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use bytes::Bytes;
use futures_util::future::join_all;
use llmgw_testkit::Process;
use serde_json::json;

use crate::{
    measure::{cpu_seconds, median, quantile},
    paths::RunningPath,
};

pub(crate) const CHAT: &str = "/v1/chat/completions";
pub(crate) const SLOTS: u32 = 8192;
const CHUNKS_PER_STREAM: usize = 100;

static PROMPTS: AtomicU64 = AtomicU64::new(0);

/// A simulated engine, which stops when this is dropped.
pub(crate) struct Engine {
    pub(crate) address: SocketAddr,
    _process: Process,
}

pub(crate) async fn engine(step_time: &str) -> Engine {
    let line = format!(
        "sim-engine --listen 127.0.0.1:0 --slots {SLOTS} --step-time {step_time} --prefill-token-time 0s \
         --sequence-time 0s --context-token-time 0s --prefill-chunk 10000000 --kv-tokens 20000000 --block-size 512"
    );
    let sim = Process::llmgw(&Vec::from_iter(line.split(' ')));
    let address = sim.address("listen").await;
    Engine { address, _process: sim }
}

pub(crate) fn body(prompt_bytes: usize, max_tokens: usize, stream: bool) -> Bytes {
    let sentence = "Tell me about the river and all the boats upon it. ";
    let messages = json!([{"role": "user", "content": sentence.repeat(prompt_bytes.div_ceil(sentence.len()))}]);
    json!({"model": "sim", "messages": messages, "max_tokens": max_tokens, "stream": stream}).to_string().into()
}

pub(crate) async fn is_served(path: &RunningPath) -> bool {
    let response = path.client.post(CHAT, &[("authorization", &path.authorization)], body(1, 1, false)).await;
    response.is_ok_and(|response| response.status == 200)
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct Latency {
    pub(crate) p50_ms: f64,
    pub(crate) p99_ms: f64,
}

/// A load of requests that each ask for one token.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Requests {
    pub(crate) prompt_bytes: usize,
    pub(crate) clients: usize,
    pub(crate) per_client: usize,
}

impl Requests {
    /// Returns each request's latency in milliseconds.
    async fn send(self, path: &RunningPath) -> Vec<f64> {
        let body = body(self.prompt_bytes, 1, false);
        let start = body.windows(4).position(|window| window == b"Tell").unwrap();
        // No two prompts begin alike, so that every block is new to a prefix index.
        let fresh = || {
            let mut body = body.to_vec();
            body[start..start + 12].copy_from_slice(format!("{:012}", PROMPTS.fetch_add(1, Relaxed)).as_bytes());
            body
        };
        let client = async |_| {
            let mut latencies = Vec::new();
            for _ in 0..self.per_client {
                let headers = [("authorization", &*path.authorization)];
                let response = path.client.post(CHAT, &headers, fresh()).await.unwrap();
                assert_eq!(response.status, 200, "{}", response.text());
                latencies.push(response.elapsed.as_secs_f64() * 1e3);
            }
            latencies
        };
        join_all((0..self.clients).map(client)).await.concat()
    }

    async fn warm_up(self, path: &RunningPath) {
        Self { per_client: self.per_client.div_ceil(10), ..self }.send(path).await;
    }

    pub(crate) async fn latency(self, path: &RunningPath) -> Latency {
        self.warm_up(path).await;
        let latencies = self.send(path).await;
        Latency { p50_ms: median(latencies.clone()), p99_ms: quantile(latencies, 0.99) }
    }

    /// Returns each process's CPU microseconds for one request.
    pub(crate) async fn cpu(self, path: &RunningPath) -> Vec<f64> {
        self.warm_up(path).await;
        cpu_per_item(&path.pids, self.clients * self.per_client, self.send(path)).await
    }
}

/// Returns each process's CPU microseconds for one chunk, including its share of opening and closing the streams.
pub(crate) async fn chunk_cpu(path: &RunningPath, streams: usize) -> Vec<f64> {
    let body = body(1000, CHUNKS_PER_STREAM, true);
    let headers = [("authorization", &*path.authorization)];
    let stream = async |_| {
        let text = path.client.post(CHAT, &headers, body.clone()).await.unwrap().text();
        let events = text.matches("data: ").count();
        let is_whole = if path.rewrites_events { events > CHUNKS_PER_STREAM } else { events == CHUNKS_PER_STREAM + 2 };
        assert!(is_whole && text.ends_with("[DONE]\n\n"), "{text}");
    };
    cpu_per_item(&path.pids, streams * CHUNKS_PER_STREAM, join_all((0..streams).map(stream))).await
}

pub(crate) async fn cpu_per_item(pids: &[u32], count: usize, work: impl Future) -> Vec<f64> {
    let used = || Vec::from_iter(pids.iter().map(|id| cpu_seconds(&[*id])));
    let before = used();
    work.await;
    used().iter().zip(before).map(|(after, before)| (after - before) * 1e6 / count as f64).collect()
}
