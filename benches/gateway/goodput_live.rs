//! Coding agents on the real clock: through Envoy and llmgw, and through vllm-router and smg.
//!
//! Engines and agents run [`Fleet::speed`] times faster than real ones, and every router's times are divided by as much.

use std::{any::Any, sync::Arc, time::Duration};

use futures_util::{StreamExt, stream};
use llmgw_load::agents::{Replay, Score, Slo, Trace};
use llmgw_sim::engine::EngineConfig;
use llmgw_testkit::{Client, tools};
use serde_json::json;

use crate::{
    goodput::{COLUMNS, print_row},
    live::{self, Engines},
    measure::print_header,
    mocker, paths, peer_programs, peers, plot, traces,
};

const SEEDS: u32 = 3;
const WARM_UP: Duration = Duration::from_secs(480);
const DURATION: Duration = Duration::from_secs(960);

#[derive(Debug, Clone, Copy, PartialEq)]
enum RouterKind {
    Llmgw,
    ProgramScheduling,
    KvAware,
    Smg,
}

const ROUTERS: [(RouterKind, &str); 4] = [
    (RouterKind::Smg, "smg"),
    (RouterKind::KvAware, "vllm-router, kv_aware"),
    (RouterKind::ProgramScheduling, "vllm-router, program scheduling"),
    (RouterKind::Llmgw, "llmgw"),
];

#[derive(Debug, Clone, Copy)]
enum Fleet {
    Simulator,
    Mocker,
}

impl Fleet {
    fn replicas(self) -> u32 {
        match self {
            Self::Simulator => 4,
            // It takes several times as much CPU.
            Self::Mocker => 2,
        }
    }

    fn speed(self) -> u32 {
        match self {
            Self::Simulator => 8,
            // A mocker that lacks CPU falls behind its own timings, and every router's goodput falls with it.
            Self::Mocker => 4,
        }
    }

    fn engine(self) -> EngineConfig {
        match self {
            Self::Simulator => live::default_engine(),
            Self::Mocker => mocker::engine(),
        }
    }

    async fn start(self, has_kv_events: bool) -> Engines {
        let count = self.replicas() as usize;
        match self {
            Self::Simulator => Engines::simulated(count, &self.engine(), self.speed(), has_kv_events).await,
            Self::Mocker => Engines::mockers(count, self.speed()).await,
        }
    }
}

pub(crate) async fn on_simulator() {
    let Some(trace) = traces::coding_agents().filter(|_| tools::are_installed(&["peers"])) else { return };
    let curves = compare(Fleet::Simulator, &trace, &[8, 10, 12, 18]).await;
    plot::curves("goodput", "Goodput: turns a minute within the SLO, against agents, for each replica", &curves);
}

pub(crate) async fn on_mocker() {
    let Some(trace) = traces::coding_agents().filter(|_| mocker::enter_namespace("goodput-mocker")) else { return };
    compare(Fleet::Mocker, &trace, &[18, 27]).await;
}

/// Returns each router's goodput against `loads`, which are agents for each replica.
async fn compare(fleet: Fleet, trace: &Arc<Trace>, loads: &[u32]) -> [(String, Vec<(f64, f64)>); 4] {
    let replicas = fleet.replicas();
    print_header(&format!("Goodput, {fleet:?}: turns a minute for each of {replicas} replicas, real clock"), &COLUMNS);
    let mut curves = ROUTERS.map(|(_, name)| (name.to_owned(), Vec::new()));
    for load in loads {
        let agents = load * replicas;
        // All routers run side by side, so that they meet the same noise.
        let runs = (0..SEEDS).flat_map(|seed| ROUTERS.map(|(router_kind, _)| (router_kind, seed)));
        let runs =
            stream::iter(runs).map(|(router_kind, seed)| replay(fleet, router_kind, trace.clone(), agents, seed));
        let scores: Vec<Score> = runs.buffered(ROUTERS.len()).collect().await;
        for (place, (name, curve)) in curves.iter_mut().enumerate() {
            let mut own = Vec::from_iter(scores.iter().skip(place).step_by(ROUTERS.len()).copied());
            own.sort_by(|a, b| a.goodput.total_cmp(&b.goodput));
            let median = own[own.len() / 2];
            print_row(agents, replicas, name, median);
            eprintln!("{name}: {:.2?}", Vec::from_iter(own.iter().map(|score| score.goodput / f64::from(replicas))));
            curve.push((f64::from(*load), median.goodput / f64::from(replicas)));
        }
    }
    curves
}

async fn replay(fleet: Fleet, router_kind: RouterKind, trace: Arc<Trace>, agents: u32, seed: u32) -> Score {
    let engines = fleet.start(router_kind == RouterKind::KvAware).await;
    let (client, _router) = start(router_kind, fleet, &engines).await;
    live::until_serving(&client).await;
    let replay = Replay {
        endpoints: vec![client],
        model: "sim".into(),
        trace,
        agents,
        warm_up: WARM_UP,
        duration: DURATION,
        slo: Slo::default(),
        speed: fleet.speed(),
        seed,
    };
    replay.run().await.unwrap()
}

async fn start(router_kind: RouterKind, fleet: Fleet, engines: &Engines) -> (Client, Box<dyn Any>) {
    let (program, flags) = match router_kind {
        RouterKind::Llmgw => {
            let [queue_ttl, scrape_interval] = [30_000, 2000].map(|millis| millis / fleet.speed());
            let settings =
                format!("admission: {{queueTtl: {queue_ttl}ms}}\nrouting: {{scrapeInterval: {scrape_interval}ms}}");
            let gateway = paths::llmgw_serving(&engines.addresses, json!({}), &settings).await;
            return (gateway.client_with_key(), Box::new(gateway));
        }
        RouterKind::ProgramScheduling => ("vllm-router", program_scheduling_flags(fleet)),
        RouterKind::KvAware => {
            ("vllm-router", peers::WITH_KV_EVENTS.to_owned() + &peer_programs::kv_event_flags(engines))
        }
        RouterKind::Smg => {
            let tree_characters = engines.addresses.len() as u32 * fleet.engine().kv_tokens * 5;
            let flags = format!(
                "--policy cache_aware --load-monitor-interval 1 --max-tree-size {tree_characters} --eviction-interval-secs 5"
            );
            ("smg", flags)
        }
    };
    let (address, peer) = peer_programs::router(program, &flags, &engines.addresses);
    (Client::new(address), Box::new(peer))
}

/// Its cost models are set to the engine's own constants.
fn program_scheduling_flags(fleet: Fleet) -> String {
    let engine = fleet.engine();
    let scaled = |seconds: f64| seconds / f64::from(fleet.speed());
    let [step, prompt_token, sequence, context_token, million_pairs] = [
        engine.step_time,
        engine.prefill_token_time,
        engine.sequence_time,
        engine.context_token_time,
        engine.attention_time,
    ]
    .map(|time| scaled(time.as_secs_f64()));
    let chunk = f64::from(engine.prefill_chunk);
    let config = json!({
        "program_scheduling_enable_key": "auto",
        "global_queue": true,
        "binding_strategy": std::env::var("LLMGW_BINDING_STRATEGY").unwrap_or("reasoning_token_balance".into()),
        "token_capacity_per_dp_rank": engine.kv_tokens,
        "metrics_interval_seconds": scaled(1.0),
        "queue_timeout_seconds": scaled(600.0),
        "force_resume_timeout_seconds": scaled(300.0),
        "paused_retention_ttl_seconds": scaled(1800.0),
        "shared_prefix_freshness_warmup_seconds": scaled(100.0),
        "max_acting_ttl_seconds": scaled(10.0),
        "prefill_cost_model": {
            "intercept_seconds": step,
            "linear_seconds_per_1k_tokens": 1000.0 * (prompt_token + step / chunk),
            "quadratic_seconds_per_1k_tokens_squared": million_pairs / 2.0,
            "decode_throughput_alpha": step / (step + chunk * prompt_token),
        },
        "decode_throughput_model": {
            "fixed_step_seconds": step,
            "batch_step_seconds_per_request": sequence,
            "context_step_seconds_per_token": context_token,
        },
    });
    format!("--policy round_robin --enable-program-scheduling --program-scheduling-config-json {config}")
}
