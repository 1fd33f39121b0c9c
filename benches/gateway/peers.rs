//! The Mooncake trace on the real clock, through llmgw and through vllm-router and smg.

use std::{
    any::Any,
    net::{SocketAddr, TcpListener},
    process::Command,
    time::{Duration, Instant},
};

use futures_util::future::join_all;
use llmgw_testkit::{
    Client, Gateway, Process, model, tools, until,
    workload::{Call, Served, engine_config},
};
use serde_json::json;

use crate::{
    live,
    measure::{print_header, quantile},
    plot,
    rules::{ENGINES, calibrated_speed},
    traces::{self, COLUMNS, print_row, sped_up, ttfts},
};

const REQUESTS: usize = 2000;
/// Two cores can carry this much faster a clock, and a run then takes under two minutes.
const HASTE: u32 = 3;

/// Each peer's program and flags. Their trees are sized to the engines' caches: 1.2M tokens of 5 characters.
const PEERS: [(&str, &str); 8] = [
    ("vllm-router", "--policy round_robin"),
    ("vllm-router", "--policy kv_aware"),
    ("vllm-router", "--policy cache_aware"),
    ("vllm-router", "--policy cache_aware --cache-threshold 0.1 --balance-abs-threshold 16 --max-tree-size 6000000 --eviction-interval-secs 5"),
    ("vllm-router", "--policy cache_aware --cache-threshold 0.5 --balance-abs-threshold 8 --max-tree-size 6000000 --eviction-interval-secs 5"),
    ("smg", "--policy cache_aware --load-monitor-interval 1"),
    ("smg", "--policy cache_aware --load-monitor-interval 1 --cache-threshold 0.1 --balance-abs-threshold 16 --max-tree-size 48000000 --eviction-interval-secs 5 --overlap-decay 1"),
    ("smg", "--policy cache_aware --load-monitor-interval 1 --cache-threshold 0.5 --balance-abs-threshold 8 --max-tree-size 48000000 --eviction-interval-secs 5 --selection-accounting-ttl-ms 1000"),
];

pub(crate) async fn run() {
    let Some(mut trace) = traces::mooncake().filter(|_| tools::are_installed(&["peers"])) else { return };
    trace.truncate(std::env::var("N").map_or(REQUESTS, |n| n.parse().unwrap()));
    let speed = calibrated_speed(&trace, &engine_config());
    let trace = sped_up(&trace, speed);
    print_header(&format!("Mooncake: {} requests at {speed:.2}x, {ENGINES} replicas, real clock", trace.len()), &COLUMNS);
    let mut results: Vec<(String, Vec<f64>)> = Vec::new();
    for (program, flags) in PEERS.into_iter().filter(|p| std::env::var("P").is_ok_and(|x| p.1.contains(&x)) || std::env::var("P").is_err()).chain([("llmgw", "")]) {
        let served = replay(program, flags, &trace).await;
        print_row(&format!("{program} `{flags}`").replace(" ``", ""), &served);
        results.push((if flags.ends_with("round_robin") { "round-robin" } else { program }.to_owned(), ttfts(&served)));
    }

    let p90 = |(_, ttfts): &(String, Vec<f64>)| quantile(ttfts.clone(), 0.9);
    let best_of = |name: &str| results.iter().filter(|result| result.0 == name).min_by(|a, b| p90(a).total_cmp(&p90(b))).cloned().unwrap();
    let best = ["round-robin", "vllm-router", "smg", "llmgw"].map(best_of);
    println!("\nllmgw's p90 TTFT is {:.2}x the best peer's (target: 0.7x).", p90(&best[3]) / p90(&best[1]).min(p90(&best[2])));
    plot::distributions("peers", "Mooncake trace: time to first token, each peer at its best", &best);
}

async fn replay(program: &str, flags: &str, trace: &[(Duration, Call)]) -> Vec<Served> {
    let (engines, addresses) = live::engines(ENGINES, &engine_config(), HASTE).await;
    let (client, _router): (Client, Box<dyn Any>) = if program == "llmgw" {
        let gateway = Gateway::up(&model("sim", &addresses, json!({})), "").await;
        (gateway.client.clone(), Box::new(gateway))
    } else {
        let (address, peer) = start_peer(program, flags, &addresses);
        (Client::new(address), Box::new(peer))
    };
    let answers = async || live::call(&client, Call::unique(0, 8, 1), Instant::now(), 1).await.engine.is_some();
    until("the router serves", answers).await;
    // A peer may serve as soon as it knows one engine.
    tokio::time::sleep(Duration::from_secs(3)).await;

    let start = Instant::now();
    let calls = trace.iter().map(|(at, call)| {
        let (client, call, at) = (client.clone(), call.clone(), start + *at / HASTE);
        tokio::spawn(async move {
            tokio::time::sleep_until(at.into()).await;
            live::call(&client, call, start, HASTE).await
        })
    });
    let served = join_all(calls).await.into_iter().map(Result::unwrap).collect();
    let log = engines[0].log();
    let missing: std::collections::BTreeSet<_> = log.lines().filter_map(|line| line.split_once(r#""path":"#)).map(|(_, path)| path.trim_end_matches('}')).collect();
    if !missing.is_empty() {
        eprintln!("{program} asked for routes that the simulator lacks: {}", Vec::from_iter(missing).join(", "));
    }
    served
}

fn start_peer(program: &str, flags: &str, engines: &[SocketAddr]) -> (SocketAddr, Process) {
    let [address, metrics] = [0; 2].map(|_| TcpListener::bind("127.0.0.1:0").unwrap()).map(|socket| socket.local_addr().unwrap());
    let own = match program {
        "smg" => "launch --backend vllm --disable-tokenizer-autoload --history-backend none",
        _ => "--worker-startup-check-interval 1",
    };
    let (port, metrics_port) = (address.port(), metrics.port());
    let line = format!("{own} {flags} --host 127.0.0.1 --port {port} --prometheus-host 127.0.0.1 --prometheus-port {metrics_port} --log-level error");
    let mut command = Command::new(tools::path("peers/bin").join(program));
    command.args(line.split(' ')).arg("--worker-urls").args(engines.iter().map(|engine| format!("http://{engine}")));
    command.envs([("HF_HUB_OFFLINE", "1"), ("HF_HUB_DISABLE_TELEMETRY", "1"), ("DO_NOT_TRACK", "1"), ("NO_PROXY", "127.0.0.1")]);
    (address, Process::spawn(&mut command))
}
