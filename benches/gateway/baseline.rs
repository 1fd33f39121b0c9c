//! This build beside an earlier one, which `BASELINE` names, in one run.

use std::{net::SocketAddr, path::PathBuf};

use futures_util::future::join_all;
use llmgw_testkit::tools;

use crate::{
    growth::stream_memory,
    loads::{self, Latency, Requests},
    measure::{self, median, print_header},
    paths::{Delivery, Path, RunningPath},
};

const ALONE: Requests = Requests { prompt_bytes: 1000, clients: 1, per_client: 2000 };
const SMALL: Requests = Requests { prompt_bytes: 1000, clients: 64, per_client: 150 };
const LARGE: Requests = Requests { prompt_bytes: 400_000, clients: 16, per_client: 40 };
const STREAMS: usize = 250;
const IDLE_STREAMS: usize = 1000;
const COLUMNS: [&str; 6] = ["1 KB: latency p50", "p99", "CPU", "400 KB: CPU", "CPU a chunk", "Memory a stream"];

/// What one build costs in one round. CPU is that of Envoy, the picker and the controller together.
struct Cost {
    p50_ms: f64,
    p99_ms: f64,
    small_cpu_us: f64,
    large_cpu_us: f64,
    chunk_cpu_us: f64,
    stream_kb: f64,
}

struct Round {
    baseline: Cost,
    current: Cost,
}

pub(crate) async fn run() {
    let baseline = PathBuf::from(std::env::var_os("BASELINE").expect("BASELINE must name an earlier llmgw binary"));
    let builds = [Some(baseline), None];
    let instant = loads::engine("0s").await;
    let paced = loads::engine("50ms").await;
    let deliveries = [Delivery::Direct, Delivery::Relay];
    let samples = measure::interleaved("baseline", &deliveries, async |&delivery| {
        let paths = start_both(&builds, delivery, instant.address).await;
        let latency = side_by_side(&paths, async |path| ALONE.latency(path).await).await;
        let small = side_by_side(&paths, async |path| SMALL.cpu(path).await).await;
        let large = side_by_side(&paths, async |path| LARGE.cpu(path).await).await;
        let paths = start_both(&builds, delivery, paced.address).await;
        let chunk = side_by_side(&paths, async |path| loads::chunk_cpu(path, STREAMS).await).await;
        eprintln!("{delivery:?}: µs of Envoy, picker and controller: {small:.0?} {large:.0?} {chunk:.1?}");

        let cost_of = async |index: usize| {
            tools::use_llmgw(builds[index].clone());
            let stream_kb = stream_memory(delivery, IDLE_STREAMS, 1000).await * 1024.0 / IDLE_STREAMS as f64;
            let Latency { p50_ms, p99_ms } = latency[index];
            Cost {
                p50_ms,
                p99_ms,
                small_cpu_us: small[index].iter().sum(),
                large_cpu_us: large[index].iter().sum(),
                chunk_cpu_us: chunk[index].iter().sum(),
                stream_kb,
            }
        };
        Round { baseline: cost_of(0).await, current: cost_of(1).await }
    })
    .await;

    print_header("This build over the baseline", &[&["Delivery"][..], &COLUMNS].concat());
    for (rounds, delivery) in samples.iter().zip(deliveries) {
        let ratio = |value: fn(&Cost) -> f64| {
            let ratios = rounds.iter().map(|round| value(&round.current) / value(&round.baseline));
            format!("{:.2}x", median(ratios))
        };
        let cells = [
            ratio(|cost| cost.p50_ms),
            ratio(|cost| cost.p99_ms),
            ratio(|cost| cost.small_cpu_us),
            ratio(|cost| cost.large_cpu_us),
            ratio(|cost| cost.chunk_cpu_us),
            ratio(|cost| cost.stream_kb),
        ];
        println!("| {delivery:?} | {} |", cells.join(" | "));
    }
}

async fn start_both(builds: &[Option<PathBuf>], delivery: Delivery, engine: SocketAddr) -> Vec<RunningPath> {
    let mut paths = Vec::new();
    for build in builds {
        tools::use_llmgw(build.clone());
        paths.push(Path::Llmgw(delivery).start(engine).await);
    }
    paths
}

/// A shared machine's speed drifts by more than two builds differ, so both take their load at the same time.
async fn side_by_side<T>(paths: &[RunningPath], load: impl AsyncFn(&RunningPath) -> T) -> Vec<T> {
    join_all(paths.iter().map(|path| load(path))).await
}
