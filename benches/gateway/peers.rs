//! The Mooncake trace on the real clock, through llmgw and through vllm-router, smg and Dynamo.

use std::{
    collections::{BTreeSet, HashSet},
    time::{Duration, Instant},
};

use futures_util::future::join_all;
use llmgw_testkit::{
    Client, tools,
    workload::{BLOCK_TOKENS, Call, Served},
};
use serde_json::json;

use crate::{
    live::{self, Engines},
    measure::{print_header, quantile},
    mocker::{self, Mocker},
    paths, peer_programs, plot,
    rules::{ENGINES, calibrated_speed},
    traces::{self, COLUMNS, print_row, sped_up, ttfts},
};

const REQUESTS: usize = 2000;
/// Engines and arrivals both run this many times faster than real time, which two cores can carry.
const SPEEDUP: u32 = 2;

/// The engines' event sources are added to these. It is the only set-up here that knows exactly what is cached.
pub(crate) const WITH_KV_EVENTS: &str = "--policy kv_aware --kv-event-block-size 512 --kv-event-model sim";

/// Each peer's program and flags. The tuned ones' trees match the engines' caches: 945,000 tokens of 5 characters.
const PEERS: [(&str, &str); 8] = [
    ("vllm-router", "--policy round_robin"),
    ("vllm-router", WITH_KV_EVENTS),
    ("vllm-router", "--policy kv_aware"),
    ("vllm-router", "--policy cache_aware"),
    (
        "vllm-router",
        "--policy cache_aware --cache-threshold 0.5 --balance-abs-threshold 8 --max-tree-size 5000000 --eviction-interval-secs 5",
    ),
    ("smg", "--policy cache_aware --load-monitor-interval 1"),
    (
        "smg",
        "--policy cache_aware --load-monitor-interval 1 --cache-threshold 0.1 --balance-abs-threshold 16 --max-tree-size 40000000 --eviction-interval-secs 5 --overlap-decay 1",
    ),
    (
        "smg",
        "--policy cache_aware --load-monitor-interval 1 --cache-threshold 0.5 --balance-abs-threshold 8 --max-tree-size 40000000 --eviction-interval-secs 5 --selection-accounting-ttl-ms 1000",
    ),
];

pub(crate) async fn run() {
    let Some(mut trace) = traces::mooncake().filter(|_| tools::are_installed(&["peers"])) else { return };
    trace.truncate(REQUESTS);
    let speed = calibrated_speed(&trace, &live::default_engine());
    let trace = sped_up(&trace, speed);
    print_header(
        &format!("Mooncake: {} requests at {speed:.2}x, {ENGINES} replicas, real clock", trace.len()),
        &COLUMNS,
    );
    let mut results: Vec<(String, Vec<f64>)> = Vec::new();
    for (program, flags) in PEERS.into_iter().chain([("llmgw", "")]) {
        let served = replay(program, flags, &trace).await;
        print_row(&format!("{program} `{flags}`").replace(" ``", ""), &served);
        let group = match flags {
            "--policy round_robin" => "round-robin",
            WITH_KV_EVENTS => "vllm-router with KV events",
            _ => program,
        };
        results.push((group.to_owned(), ttfts(&served)));
    }

    let p90 = |(_, ttfts): &(String, Vec<f64>)| quantile(ttfts.clone(), 0.9);
    let best_of = |name: &str| {
        results.iter().filter(|result| result.0 == name).min_by(|a, b| p90(a).total_cmp(&p90(b))).cloned().unwrap()
    };
    let best = ["round-robin", "vllm-router", "smg", "llmgw", "vllm-router with KV events"].map(best_of);
    let [_, vllm_router, smg, llmgw, with_events] = best.each_ref().map(p90);
    let overall = llmgw / vllm_router.min(smg).min(with_events);
    let without_events = llmgw / vllm_router.min(smg);
    println!(
        "\nllmgw's p90 TTFT is {overall:.2}x the best peer's (target: 0.7x), and {without_events:.2}x the best without KV events."
    );
    println!(
        "No router could go below {:.2} s: every prompt alone on an engine that has cached all earlier ones.",
        ideal_p90_ttft(&trace)
    );
    plot::distributions("peers", "Mooncake trace: time to first token, each peer at its best", &best);
}

/// The p90 TTFT if every prompt ran alone on an engine that has cached all earlier prompts.
fn ideal_p90_ttft(trace: &[(Duration, Call)]) -> f64 {
    let config = live::default_engine();
    let mut seen = HashSet::new();
    let ttfts = trace.iter().map(|(_, call)| {
        let cached = call.blocks.iter().take_while(|block| seen.contains(*block)).count() as u32 * BLOCK_TOKENS;
        seen.extend(call.blocks.iter().copied());
        let uncached = call.prompt_tokens.saturating_sub(cached).max(1);
        let pairs = f64::from(uncached) * f64::from(call.prompt_tokens - uncached / 2);
        let attention = config.attention_time.mul_f64(pairs / 1e6);
        (config.step_time * uncached.div_ceil(config.prefill_chunk) + config.prefill_token_time * uncached + attention)
            .as_secs_f64()
    });
    quantile(ttfts, 0.9)
}

/// Dynamo's own routers and llmgw, all before Dynamo's mocker.
pub(crate) async fn beside_dynamo() {
    const WORKERS: usize = 4;
    const ARRIVAL_SPEED: f64 = 1.5;
    let Some(mut trace) = traces::mooncake().filter(|_| mocker::enter_namespace("dynamo-router")) else { return };
    trace.truncate(REQUESTS);
    let trace = sped_up(&trace, ARRIVAL_SPEED);
    let title = format!("Mooncake: {} requests at {ARRIVAL_SPEED}x, {WORKERS} of Dynamo's mockers", trace.len());
    print_header(&title, &COLUMNS);
    for mode in ["round-robin", "kv"] {
        let dynamo = Mocker::start(WORKERS, mode, SPEEDUP).await;
        print_row(&format!("Dynamo `--router-mode {mode}`"), &send(&Client::new(dynamo.address), &trace).await);
    }
    let engines = Engines::mockers(WORKERS, SPEEDUP).await;
    let gateway = paths::llmgw_serving(&engines.addresses, json!({}), "").await;
    print_row("llmgw", &send(&gateway.client_with_key(), &trace).await);
}

async fn replay(program: &str, flags: &str, trace: &[(Duration, Call)]) -> Vec<Served> {
    let engines = Engines::simulated(ENGINES, &live::default_engine(), SPEEDUP, flags == WITH_KV_EVENTS).await;
    if program == "llmgw" {
        let gateway = paths::llmgw_serving(&engines.addresses, json!({}), "").await;
        return send(&gateway.client_with_key(), trace).await;
    }
    let flags = flags.to_owned() + &peer_programs::kv_event_flags(&engines);
    let (address, _peer) = peer_programs::router(program, &flags, &engines.addresses);
    let served = send(&Client::new(address), trace).await;
    let log = engines.simulators[0].log();
    let missing: BTreeSet<_> = log
        .lines()
        .filter_map(|line| line.split_once(r#""path":"#))
        .map(|(_, path)| path.trim_end_matches('}'))
        .collect();
    if !missing.is_empty() {
        eprintln!("{program} asked for routes that the simulator lacks: {}", Vec::from_iter(missing).join(", "));
    }
    served
}

async fn send(client: &Client, trace: &[(Duration, Call)]) -> Vec<Served> {
    live::until_serving(client).await;
    let start = Instant::now();
    let calls = trace.iter().map(|(at, call)| {
        let client = client.clone();
        let call = call.clone();
        let at = start + *at / SPEEDUP;
        tokio::spawn(async move {
            tokio::time::sleep_until(at.into()).await;
            live::call(&client, call, start, SPEEDUP).await
        })
    });
    join_all(calls).await.into_iter().map(Result::unwrap).collect()
}
