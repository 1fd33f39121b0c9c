//! `make bench` runs every benchmark, and `make bench BENCH=overhead` one of them. All engines are simulated.
//!
//! `main` maps each benchmark's name to its module. `paths` starts the gateways to compare, `loads` and `traces` supply
//! the requests, and `measure` summarises the samples.

#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic, reason = "a benchmark that goes wrong must stop")]

mod autoscaling;
mod baseline;
mod chaos;
mod console;
mod control_plane;
mod do_nothing;
mod fleet;
mod goodput;
mod goodput_live;
mod growth;
mod isolation;
mod live;
mod loads;
mod measure;
mod memory_cap;
mod mocker;
mod neighbours;
mod overhead;
mod paths;
mod peer_programs;
mod peers;
mod picks;
mod plot;
mod precise;
mod pressure;
mod pressure_scenarios;
mod rules;
mod tenancy;
mod tokens;
mod traces;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const BENCHMARKS: [&str; 21] = [
    "goodput",
    "goodput-live",
    "goodput-mocker",
    "picks",
    "overhead",
    "growth",
    "pressure",
    "isolation",
    "isolation-live",
    "neighbours",
    "rules",
    "precise",
    "peers",
    "dynamo-router",
    "placement",
    "agent",
    "control-plane",
    "tenancy",
    "tokens",
    "console",
    "autoscaling",
];

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let args: Vec<String> = std::env::args().skip(1).filter(|arg| arg != "--bench").collect();
    let args: Vec<&str> = args.iter().map(String::as_str).collect();
    if let [do_nothing::COMMAND, mode, listen, engine] = args[..] {
        return do_nothing::serve(mode, listen, engine).await;
    }
    llmgw_testkit::raise_open_file_limit();
    for name in if args.is_empty() { &BENCHMARKS[..] } else { &args } {
        match *name {
            "overhead" => overhead::run(true).await,
            "overhead-alone" => overhead::run(false).await,
            "baseline" => baseline::run().await,
            "goodput" => goodput::run(),
            "goodput-live" => goodput_live::on_simulator().await,
            "goodput-mocker" => goodput_live::on_mocker().await,
            "dynamo-router" => peers::beside_dynamo().await,
            "growth" => growth::run().await,
            "pressure" => pressure::run().await,
            "chaos" => chaos::run().await,
            "picks" => picks::run(),
            "isolation" => isolation::run_virtual(),
            "isolation-live" => isolation::run_live().await,
            "neighbours" => neighbours::run().await,
            "rules" => rules::run(),
            "precise" => precise::run().await,
            "placement" => fleet::placement(),
            "agent" => fleet::idle_agent().await,
            "control-plane" => control_plane::run().await,
            "tenancy" => tenancy::run().await,
            "console" => console::run().await,
            "tokens" => tokens::run().await,
            "autoscaling" => autoscaling::run(),
            "peers" => peers::run().await,
            other => panic!("there is no benchmark `{other}`; there are: {}", BENCHMARKS.join(", ")),
        }
    }
}
