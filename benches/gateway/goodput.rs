//! Coding agents on the virtual clock, from half the load of peak goodput to twice that load.

use std::time::Duration;

use llmgw_load::agents::Score;
use llmgw_sim::engine::{EngineConfig, Preset};
use llmgw_testkit::{flood, virtual_agents::VirtualReplay, virtual_fleet::Router, workload::preset};

use crate::{
    measure::{mean, print_header},
    traces,
};

const REPLICAS: u32 = 4;
const SEEDS: u32 = 3;
/// Each engine preset with its loads, as numbers of agents on all replicas together.
const PRESETS: [(&str, Preset, [u32; 7]); 2] = [
    ("8B", Preset::Llama8bH200, [24, 32, 40, 48, 56, 72, 96]),
    ("32B", Preset::Qwen32bH100, [8, 12, 14, 16, 20, 24, 32]),
];
pub(crate) const COLUMNS: [&str; 6] =
    ["Agents per replica", "Set-up", "Goodput", "Throughput", "Cache hits", "Longest TTFT, s"];

pub(crate) fn run() {
    let Some(trace) = traces::coding_agents() else { return };
    for (name, engine_preset, loads) in PRESETS {
        let warm_up = Duration::from_secs(900);
        let duration = Duration::from_secs(5400);
        let replay = VirtualReplay {
            trace: trace.clone(),
            engine: engine_preset.into(),
            replicas: REPLICAS as usize,
            warm_up,
            duration,
            seed: 0,
        };
        let offloading = EngineConfig { offload_tokens: 2 * replay.engine.kv_tokens, ..replay.engine.clone() };
        let offloading = VirtualReplay { engine: offloading, ..replay.clone() };
        print_header(
            &format!("Goodput, {name}: turns a minute for each of {REPLICAS} replicas, virtual clock"),
            &COLUMNS,
        );
        for agents in loads {
            print_row(agents, REPLICAS, "one picker", over_seeds(&replay, &Router::learning(1), agents));
        }
        for agents in [loads[3], loads[5]] {
            print_row(agents, REPLICAS, "two pickers", over_seeds(&replay, &Router::sharing(2, ""), agents));
        }
        print_row(
            loads[5],
            REPLICAS,
            "twice the cache in CPU memory",
            over_seeds(&offloading, &Router::learning(1), loads[5]),
        );
        println!();
        for tokens in [8000, 32_000, 100_000] {
            let wait = flood::longest_wait_beside_long_prompts(&preset(engine_preset), tokens);
            println!("Beside 200 open prompts of {tokens} tokens, another tenant waits at most {wait:.1} s.");
        }
    }
}

/// The mean over all seeds, except that the longest TTFT is the longest of any seed.
fn over_seeds(replay: &VirtualReplay, router: &Router, agents: u32) -> Score {
    let run = |seed| VirtualReplay { seed, ..replay.clone() }.run(router.clone(), agents);
    let scores = std::thread::scope(|scope| {
        let threads = Vec::from_iter((0..SEEDS).map(|seed| scope.spawn(move || run(seed))));
        Vec::from_iter(threads.into_iter().map(|thread| thread.join().unwrap()))
    });
    let mean_of = |field: fn(&Score) -> f64| mean(scores.iter().map(field));
    Score {
        throughput: mean_of(|score| score.throughput),
        goodput: mean_of(|score| score.goodput),
        cached_share: mean_of(|score| score.cached_share),
        median_ttft_seconds: mean_of(|score| score.median_ttft_seconds),
        longest_ttft_seconds: scores.iter().map(|score| score.longest_ttft_seconds).fold(0.0, f64::max),
    }
}

/// A row under [`COLUMNS`].
pub(crate) fn print_row(agents: u32, replicas: u32, name: &str, score: Score) {
    let [agents, goodput, throughput] =
        [agents.into(), score.goodput, score.throughput].map(|all| all / f64::from(replicas));
    let hits = score.cached_share * 100.0;
    let longest = score.longest_ttft_seconds;
    println!("| {agents} | {name} | {goodput:.2} | {throughput:.2} | {hits:.0}% | {longest:.0} |");
}
