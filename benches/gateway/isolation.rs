//! Platinum's first tokens and bronze's throughput during a flood.

use std::time::{Duration, Instant};

use fastrand::Rng;
use futures_util::future::join_all;
use llmgw_sim::engine::Preset;
use llmgw_testkit::{
    Admin, Client, Deployment,
    flood::{self, BRONZE_CLIENTS, ENGINES},
    model,
    virtual_fleet::Router,
    workload::{Served, preset},
};
use serde_json::json;

use crate::{live, measure::print_header, plot};

/// The flood must outgrow the replicas, and three of the 8B preset would run all of it at once.
const ENGINE: Preset = Preset::Qwen32bH100;
const COLUMNS: [&str; 6] =
    ["Platinum prompt", "Set-up", "TTFT p50, ms", "TTFT p99, ms", "p99 relative to idle", "Bronze throughput"];

fn print_row(prompt_tokens: u32, name: &str, [served, idle, direct]: [&[Served]; 3], end: Duration) {
    let [p50, p99] = [0.5, 0.99].map(|share| flood::platinum_ttft(served, share) * 1e3);
    let slowdown = p99 / 1e3 / flood::platinum_ttft(idle, 0.99);
    let share = 100.0 * flood::bronze_throughput(served, end) / flood::bronze_throughput(direct, end);
    let throughput = if share > 0.0 { format!("{share:.0}%") } else { String::new() };
    println!("| {prompt_tokens} | {name} | {p50:.0} | {p99:.0} | {slowdown:.2}x | {throughput} |");
}

pub(crate) fn run_virtual() {
    let end = Duration::from_secs(1015);
    print_header("Isolation: 1,000 platinum requests, virtual clock", &COLUMNS);
    for prompt_tokens in [2000, 200] {
        let run = |router, clients, picker_per_band| {
            flood::run_virtual(router, &preset(ENGINE), clients, prompt_tokens, picker_per_band, end)
        };
        let idle = run(Router::gateway(1, ""), 0, false);
        let direct = run(Router::LeastLoaded, BRONZE_CLIENTS, false);
        let print = |name, served: &[Served]| print_row(prompt_tokens, name, [served, &idle, &direct], end);
        print("idle", &idle);
        print("no gateway", &direct);
        for (name, router, picker_per_band) in [
            ("one picker", Router::gateway(1, ""), false),
            ("two pickers", Router::gateway(2, ""), false),
            ("two pickers, one for each band", Router::gateway(2, ""), true),
            ("three pickers", Router::gateway(3, ""), false),
            ("three pickers that share", Router::sharing(3, ""), false),
            ("three pickers that share, one for each band", Router::sharing(3, ""), true),
            ("one picker, slots learned", Router::learning(1), false),
            ("two pickers, slots learned", Router::learning(2), false),
            ("one picker, `quietTurn: 0s`", Router::gateway(1, "admission: {quietTurn: 0s}"), false),
        ] {
            print(name, &run(router, BRONZE_CLIENTS, picker_per_band));
        }
    }
}

pub(crate) async fn run_live() {
    const PROMPT_TOKENS: u32 = 2000;
    let end = flood::SETTLING + Duration::from_secs(110);
    print_header("Isolation: 110 platinum requests, through Envoy, slots learned", &COLUMNS);
    let idle = live_flood(1, 0, PROMPT_TOKENS, end).await;
    let direct = live_flood(0, BRONZE_CLIENTS, PROMPT_TOKENS, end).await;
    let print = |name, served: &[Served]| print_row(PROMPT_TOKENS, name, [served, &idle, &direct], end);
    print("idle", &idle);
    print("no gateway", &direct);
    let one = live_flood(1, BRONZE_CLIENTS, PROMPT_TOKENS, end).await;
    print("one picker", &one);
    let two = live_flood(2, BRONZE_CLIENTS, PROMPT_TOKENS, end).await;
    print("two pickers", &two);
    let series =
        [("idle", idle), ("no gateway", direct), ("one picker", one), ("two pickers", two)].map(|(name, all)| {
            let platinum = all.iter().filter(|served| served.call.band == "platinum");
            (name.to_owned(), platinum.map(|served| served.ttft.as_secs_f64()).collect())
        });
    plot::distributions("isolation", "Platinum time to first token during a bronze flood", &series);
}

/// Without pickers, the clients are spread evenly over the engines.
async fn live_flood(pickers: usize, bronze_clients: usize, prompt_tokens: u32, end: Duration) -> Vec<Served> {
    let running = live::Engines::simulated(ENGINES, &preset(ENGINE), 1, false).await;
    let addresses = running.addresses.clone();
    let deployment = Deployment::new(&model("sim", &addresses, json!({})), "");
    let mut processes = vec![deployment.controller().await];
    let mut clients: Vec<Client> =
        if pickers == 0 { addresses.into_iter().map(Client::new).collect() } else { Vec::new() };
    for name in &["a", "b"][..pickers] {
        let picker = deployment.picker(name).await;
        let (envoy, client) = deployment.envoy(name).await;
        Admin::of(&picker).await.until_metric("llmgw_live_pickers", &[], clients.len() as f64 + 1.0).await;
        clients.push(client);
        processes.extend([picker, envoy]);
    }

    let start = Instant::now();
    let clients = &clients;
    let bronze = (0..bronze_clients).map(async |number| {
        let mut rng = Rng::with_seed(number as u64 + 10);
        let mut all = Vec::new();
        let client = &clients[number % clients.len()];
        while let Ok(served) =
            tokio::time::timeout_at((start + end).into(), live::call(client, flood::bronze(&mut rng), start, 1)).await
        {
            all.push(served);
        }
        all
    });
    let platinum = flood::platinum(prompt_tokens, end, &mut Rng::with_seed(2)).into_iter().enumerate().map(
        async |(number, (at, call))| {
            tokio::time::sleep_until((start + at).into()).await;
            live::call(&clients[number % clients.len()], call, start, 1).await
        },
    );
    let (bronze, platinum) = tokio::join!(join_all(bronze), join_all(platinum));
    [bronze.concat(), platinum].concat()
}
