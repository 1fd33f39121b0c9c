//! One team's first tokens beside a key that does all it can to hurt it, and beside one that sends the same load properly.

use std::time::{Duration, Instant};

use futures_util::future::join_all;
use http::Method;
use llmgw_config::settings::Limits;
use llmgw_testkit::{
    Process, Site, SiteGateway,
    hostile::{CAUSES_500, CAUSES_CLOSE, FragileEngine, leave_unread, send_and_stall},
    model,
};
use serde_json::json;
use tokio::time::sleep;

use crate::{
    loads::CHAT,
    measure::{print_header, quantile},
};

const ENGINES: usize = 2;
const SLOTS: u32 = 64;
const WARM_UP: Duration = Duration::from_secs(10);
const MEASURED: Duration = Duration::from_secs(90);
const VICTIM_CLIENTS: usize = 8;
/// The neighbour keeps this many long streams open, and this many times the largest `n` in short answers.
const LONG_STREAMS: usize = 16;
const WIDE_REQUESTS: usize = 4;
const LONG_TOKENS: u32 = 4000;
const SHORT_TOKENS: u32 = 100;
/// Between two of the neighbour's requests that break engines.
const POISON_INTERVAL: Duration = Duration::from_millis(50);

#[derive(Debug, Clone, Copy, PartialEq)]
enum Neighbour {
    WellBehaved,
    Hostile,
}

pub(crate) async fn run() {
    print_header(
        "Beside another team",
        &["Neighbour", "Requests", "Failed", "TTFT p50, ms", "TTFT p95, ms", "p95 ratio"],
    );
    let mut base = None;
    for neighbour in [Neighbour::WellBehaved, Neighbour::Hostile] {
        let ttfts = measure(neighbour).await;
        let times = Vec::from_iter(ttfts.iter().flatten().copied());
        let count = ttfts.len();
        let failed = ttfts.len() - times.len();
        let p50 = quantile(times.clone(), 0.5);
        let p95 = quantile(times, 0.95);
        let ratio = p95 / *base.get_or_insert(p95);
        let name = match neighbour {
            Neighbour::WellBehaved => "well-behaved",
            Neighbour::Hostile => "hostile",
        };
        println!("| {name} | {count} | {failed} | {p50:.0} | {p95:.0} | {ratio:.2}x |");
    }
}

/// The milliseconds to the first token of each of the other team's requests, or `None` if it failed.
async fn measure(neighbour: Neighbour) -> Vec<Option<f64>> {
    let mut engines = Vec::new();
    for _ in 0..ENGINES {
        let sim = Process::llmgw(&["sim-engine", "--listen", "127.0.0.1:0", "--slots", &SLOTS.to_string()]);
        engines.push((FragileEngine::before(sim.address("listen").await).await, sim));
    }
    let addresses = Vec::from_iter(engines.iter().map(|(engine, _)| engine.address));
    let site = Site::start(&model("sim", &addresses, json!({"each": {"maxConcurrency": SLOTS}})), "", 1).await;
    let gateway = &site.gateways[0];
    let noisy = site.key("acme/noisy/p/k").await;
    let victim = site.key("acme/victim/p/k").await;

    let measured = async {
        sleep(WARM_UP).await;
        let end = Instant::now() + MEASURED;
        join_all((0..VICTIM_CLIENTS).map(|client| first_tokens(gateway, &victim, client, end))).await.concat()
    };
    tokio::select! {
        ttfts = measured => ttfts,
        _ = make_noise(gateway, &noisy, neighbour) => unreachable!("the neighbour never stops"),
    }
}

fn body(text: &str, tokens: u32, n: u32) -> String {
    json!({"model": "sim", "messages": [{"role": "user", "content": text}], "max_tokens": tokens, "n": n, "stream": true}).to_string()
}

async fn first_tokens(gateway: &SiteGateway, key: &str, client: usize, end: Instant) -> Vec<Option<f64>> {
    let mut ttfts = Vec::new();
    let mut pauses = fastrand::Rng::with_seed(client as u64);
    while Instant::now() < end {
        let ask = async {
            let began = Instant::now();
            let body = body(&format!("question {} of {client}", ttfts.len()), 10, 1);
            let mut response = gateway.client.open(Method::POST, CHAT, &[("x-api-key", key)], body).await.ok()?;
            response.read_more().await.ok()?;
            let first_token = began.elapsed();
            let response = response.finish().await.ok()?;
            (response.status == 200 && response.text().ends_with("[DONE]\n\n"))
                .then_some(first_token.as_secs_f64() * 1e3)
        };
        let ttft = ask.await;
        ttfts.push(ttft);
        sleep(Duration::from_millis(pauses.u64(100..900))).await;
    }
    ttfts
}

async fn make_noise(gateway: &SiteGateway, key: &str, neighbour: Neighbour) {
    let is_hostile = neighbour == Neighbour::Hostile;
    let limits = Limits::default();
    let send = async |body: String| drop(gateway.client.post(CHAT, &[("x-api-key", key)], body).await);

    let (clients, n) = if is_hostile {
        (WIDE_REQUESTS, limits.max_sequences)
    } else {
        (WIDE_REQUESTS * limits.max_sequences as usize, 1)
    };
    let short = async |_| loop {
        send(body("many answers", SHORT_TOKENS, n)).await;
    };
    let long = async |_| loop {
        let body = body("a long answer", LONG_TOKENS, 1);
        if is_hostile { leave_unread(gateway.address, key, body, WARM_UP + MEASURED).await } else { send(body).await }
    };
    let small = async |poison| loop {
        let text = if is_hostile { poison } else { "a small question" };
        tokio::join!(send(body(text, 1, 1)), sleep(POISON_INTERVAL));
    };
    let uploads = async {
        let mut largest = body("a large body", 1, 1);
        largest.push_str(&" ".repeat(limits.max_request_bytes.0 - largest.len()));
        let fills_memory = limits.max_queued_bytes.0 / limits.max_request_bytes.0;
        let mut connections = Vec::new();
        for number in 0.. {
            let sent = &largest.as_bytes()[..largest.len() - usize::from(is_hostile)];
            connections.push(send_and_stall(gateway.address, key, sent, largest.len()).await);
            if number >= fills_memory {
                sleep(Duration::from_secs(1)).await;
            }
        }
    };
    tokio::join!(
        join_all((0..clients).map(short)),
        join_all((0..LONG_STREAMS).map(long)),
        join_all([CAUSES_500, CAUSES_CLOSE].map(small)),
        uploads,
    );
}
