//! The precise index against the estimate, through Envoy: where it finds more, and what it costs.

use std::time::{Duration, Instant};

use futures_util::future::join_all;
use llmgw_sim::engine::EngineConfig;
use llmgw_testkit::{
    Admin, Client, Deployment, model,
    workload::{Served, conversations},
};
use serde_json::json;

use crate::{
    live::{self, Engines},
    measure::{cpu_seconds, peak_mebibytes, print_header, quantile},
    traces::ttfts,
};

const ENGINES: usize = 8;
const SPEEDUP: u32 = 4;

pub(crate) async fn run() {
    let columns =
        ["Set-up", "Index", "Cache hits", "TTFT p50, s", "TTFT p90, s", "Pickers' CPU a request, ms", "Picker, MiB"];
    print_header(&format!("Conversations on {ENGINES} replicas, at {SPEEDUP} times real speed"), &columns);
    for (name, pickers, has_bypass) in [
        ("one picker", 1, false),
        ("three pickers that do not share", 3, false),
        ("half the requests bypass the gateway", 1, true),
    ] {
        for index in ["Approximate", "Precise"] {
            let Measurement { served: all, picker_cpu_seconds, picker_peak_mib } =
                replay(index, pickers, has_bypass).await;
            let sum = |field: fn(&Served) -> u32| all.iter().map(|served| f64::from(field(served))).sum::<f64>();
            let hits = 100.0 * sum(|served| served.cached_tokens) / sum(|served| served.call.prompt_tokens);
            let [p50, p90] = [0.5, 0.9].map(|share| quantile(ttfts(&all), share));
            let cpu = picker_cpu_seconds * 1e3 / all.len() as f64;
            println!("| {name} | {index} | {hits:.1}% | {p50:.2} | {p90:.2} | {cpu:.1} | {picker_peak_mib:.0} |");
        }
    }
}

struct Measurement {
    /// The requests that went through the gateway.
    served: Vec<Served>,
    /// The CPU of all pickers together.
    picker_cpu_seconds: f64,
    /// The peak memory of one picker.
    picker_peak_mib: f64,
}

async fn replay(index: &str, count: usize, has_bypass: bool) -> Measurement {
    // Blocks of 16 tokens, as vLLM has.
    let config = EngineConfig { block_size: 16, ..live::default_engine() };
    let running = Engines::simulated(ENGINES, &config, SPEEDUP, index == "Precise").await;
    let addresses = running.addresses.clone();
    let deployment = Deployment::new(&model("sim", &addresses, json!({"prefixIndex": index})), "");
    let mut processes = vec![deployment.controller().await];
    let mut pickers = Vec::new();
    let mut clients = Vec::new();
    for name in &["a", "b", "c"][..count] {
        let picker = deployment.picker(name).await;
        let (envoy, client) = deployment.envoy(name).await;
        Admin::of(&picker).await.until_metric("llmgw_live_pickers", &[], clients.len() as f64 + 1.0).await;
        pickers.push(picker.id());
        clients.push(client);
        processes.extend([picker, envoy]);
    }
    let engines: Vec<Client> = addresses.into_iter().map(Client::new).collect();
    let mut rng = fastrand::Rng::with_seed(1);
    let start = Instant::now();
    let before = cpu_seconds(&pickers);
    let calls = conversations(200, Duration::from_secs(100)).into_iter().map(|(at, call)| {
        let bypasses = has_bypass && rng.bool();
        let client = if bypasses { &engines[rng.usize(..ENGINES)] } else { &clients[rng.usize(..count)] };
        async move {
            tokio::time::sleep_until((start + at / SPEEDUP).into()).await;
            Some(live::call(client, call, start, SPEEDUP).await).filter(|_| !bypasses)
        }
    });
    let served = join_all(calls).await.into_iter().flatten().collect();
    Measurement {
        served,
        picker_cpu_seconds: cpu_seconds(&pickers) - before,
        picker_peak_mib: peak_mebibytes(&pickers[..1]),
    }
}
