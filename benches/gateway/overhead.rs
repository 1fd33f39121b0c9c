//! What the gateway adds to a request, beside plain Envoy and a do-nothing ext_proc server.

use std::{any::Any, net::SocketAddr, process::Command};

use futures_util::future::join_all;
use llmgw_testkit::{Client, Deployment, Gateway, Process, model};
use serde_json::{Value, json};

use crate::{
    do_nothing,
    measure::{cpu_seconds, median, peak_mebibytes, print_header, quantile},
};

const ROUNDS: usize = 5;
const SEQUENTIAL_REQUESTS: usize = 3000;
const CLIENTS: usize = 64;
const REQUESTS_PER_CLIENT: usize = 150;
const STREAMS: usize = 1000;
const CHUNKS_PER_STREAM: usize = 100;
const CHAT: &str = "/v1/chat/completions";

#[derive(Debug, Clone, Copy, PartialEq)]
enum Path {
    EngineAlone,
    PlainEnvoy,
    DoNothing,
    Llmgw,
    Relay,
}

const PATHS: [(Path, &str); 5] = [
    (Path::EngineAlone, "engine alone"),
    (Path::PlainEnvoy, "plain Envoy"),
    (Path::DoNothing, "Envoy + do-nothing ext_proc"),
    (Path::Llmgw, "llmgw"),
    (Path::Relay, "llmgw with Relay"),
];

/// A path that is up, with the processes whose cost counts.
struct Running {
    client: Client,
    ids: Vec<u32>,
    _parts: Box<dyn Any>,
}

#[derive(Debug, Clone, Copy, Default)]
struct Sample {
    p50_ms: f64,
    p99_ms: f64,
    request_us: f64,
    chunk_us: f64,
    mebibytes: f64,
}

pub(crate) async fn run() {
    let engine = async |step_time| {
        let free = [
            "--prefill-token-time",
            "0s",
            "--sequence-time",
            "0s",
            "--context-token-time",
            "0s",
            "--prefill-chunk",
            "1000000",
        ];
        let sim = Process::llmgw(
            &[&["sim-engine", "--listen", "127.0.0.1:0", "--slots", "2048", "--step-time", step_time], &free[..]]
                .concat(),
        );
        (sim.address("listen").await, sim)
    };
    let (instant, paced) = (engine("0s").await, engine("50ms").await);
    let mut rounds = [[Sample::default(); PATHS.len()]; ROUNDS];
    for (round, samples) in rounds.iter_mut().enumerate() {
        eprintln!("overhead: round {} of {ROUNDS}", round + 1);
        for offset in 0..PATHS.len() {
            let index = (round + offset) % PATHS.len();
            measure_requests(&start(PATHS[index].0, instant.0).await, &mut samples[index]).await;
            measure_streams(&start(PATHS[index].0, paced.0).await, &mut samples[index]).await;
        }
    }
    report(&rounds);
}

fn report(rounds: &[[Sample; PATHS.len()]]) {
    let columns =
        ["Path", "Added p50, ms", "Added p99, ms", "CPU per request, µs", "CPU per chunk, µs", "Peak memory, MiB"];
    print_header(&format!("Overhead: medians of {ROUNDS} interleaved rounds"), &columns);
    let of = |index: usize, field: fn(&Sample) -> f64| median(rounds.iter().map(|round| field(&round[index])));
    let added = |index: usize, field: fn(&Sample) -> f64| {
        median(rounds.iter().map(|round| field(&round[index]) - field(&round[0])))
    };
    println!("| {} | ({:.2} in all) | ({:.2} in all) | | | |", PATHS[0].1, of(0, |s| s.p50_ms), of(0, |s| s.p99_ms));
    for (index, (_, name)) in PATHS.iter().enumerate().skip(1) {
        let (p50, p99) = (added(index, |s| s.p50_ms), added(index, |s| s.p99_ms));
        let (request, chunk, memory) =
            (of(index, |s| s.request_us), of(index, |s| s.chunk_us), of(index, |s| s.mebibytes));
        println!("| {name} | {p50:.2} | {p99:.2} | {request:.0} | {chunk:.1} | {memory:.0} |");
    }
    let ratio = |field| of(3, field) / of(2, field);
    println!("\nllmgw adds {:.2} ms at p99 (target: under 2).", added(3, |s| s.p99_ms));
    println!(
        "Its CPU is {:.2}x the do-nothing path's per request and {:.2}x per chunk (target: 1.25x).",
        ratio(|s| s.request_us),
        ratio(|s| s.chunk_us)
    );
    println!("Relay takes {:.2}x Direct's CPU per chunk (target: 1x).", of(4, |s| s.chunk_us) / of(3, |s| s.chunk_us));
}

fn body(max_tokens: usize, stream: bool) -> String {
    let messages = json!([{"role": "user", "content": "Tell me about the river and its boats. ".repeat(25)}]);
    json!({"model": "sim", "messages": messages, "max_tokens": max_tokens, "stream": stream}).to_string()
}

async fn measure_requests(path: &Running, sample: &mut Sample) {
    let body = bytes::Bytes::from(body(1, false));
    let one_after_another = async |count| {
        let mut latencies = Vec::new();
        for _ in 0..count {
            let answer = path.client.post(CHAT, &[], body.clone()).await.unwrap();
            assert_eq!(answer.status, 200, "{}", answer.text());
            latencies.push(answer.elapsed.as_secs_f64() * 1e3);
        }
        latencies
    };
    one_after_another(300).await;
    let latencies = one_after_another(SEQUENTIAL_REQUESTS).await;
    (sample.p50_ms, sample.p99_ms) = (median(latencies.clone()), quantile(latencies, 0.99));
    let before = cpu_seconds(&path.ids);
    join_all((0..CLIENTS).map(|_| one_after_another(REQUESTS_PER_CLIENT))).await;
    sample.request_us = (cpu_seconds(&path.ids) - before) * 1e6 / (CLIENTS * REQUESTS_PER_CLIENT) as f64;
}

async fn measure_streams(path: &Running, sample: &mut Sample) {
    let before = cpu_seconds(&path.ids);
    for answer in join_all((0..STREAMS).map(|_| path.client.post(CHAT, &[], body(CHUNKS_PER_STREAM, true)))).await {
        assert_eq!(answer.unwrap().text().matches("data: ").count(), CHUNKS_PER_STREAM + 2);
    }
    sample.chunk_us = (cpu_seconds(&path.ids) - before) * 1e6 / (STREAMS * CHUNKS_PER_STREAM) as f64;
    sample.mebibytes = peak_mebibytes(&path.ids);
}

async fn start(path: Path, engine: SocketAddr) -> Running {
    let running = |address, ids, parts: Box<dyn Any>| Running { client: Client::new(address), ids, _parts: parts };
    let deployment = Deployment::new("", "");
    match path {
        Path::EngineAlone => running(engine, Vec::new(), Box::new(())),
        Path::PlainEnvoy => {
            let (envoy, address) =
                deployment.envoy_with("plain", &without_ext_proc(deployment.envoy_config("none"), engine)).await;
            running(address, vec![envoy.id()], Box::new((envoy, deployment)))
        }
        Path::DoNothing => {
            let args = [do_nothing::COMMAND, &deployment.socket("picker"), &engine.to_string()];
            let picker = Process::spawn(Command::new(std::env::current_exe().unwrap()).args(args));
            picker.logged("listening").await;
            let (envoy, address) = deployment.envoy_with("picker", &deployment.envoy_config("picker")).await;
            running(address, vec![envoy.id(), picker.id()], Box::new((envoy, picker, deployment)))
        }
        Path::Llmgw | Path::Relay => {
            let delivery = if path == Path::Relay { "Relay" } else { "Direct" };
            let resources = model("sim", &[engine], json!({"delivery": delivery, "each": {"maxConcurrency": 2048}}));
            let gateway = Gateway::up(&resources, "runtime: {workers: 1}").await;
            running(
                gateway.address,
                [vec![gateway.process.id()], gateway.process.children()].concat(),
                Box::new(gateway),
            )
        }
    }
}

fn without_ext_proc(mut config: Value, engine: SocketAddr) -> Value {
    let resources = &mut config["static_resources"];
    let http = &mut resources["listeners"][0]["filter_chains"][0]["filters"][0]["typed_config"];
    http["http_filters"].as_array_mut().unwrap().remove(0);
    http["route_config"]["virtual_hosts"][0]["routes"][0] =
        json!({"match": {"prefix": "/"}, "route": {"cluster": "engines", "timeout": "0s"}});
    let address = json!({"socket_address": {"address": engine.ip().to_string(), "port_value": engine.port()}});
    resources["clusters"][0] = json!({
        "name": "engines",
        "circuit_breakers": resources["clusters"][0]["circuit_breakers"],
        "load_assignment": {"cluster_name": "engines", "endpoints": [{"lb_endpoints": [{"endpoint": {"address": address}}]}]},
    });
    config
}
