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

        let mut rows = Vec::new();
        for (index, build) in builds.iter().enumerate() {
            tools::use_llmgw(build.clone());
            let stream_kb = stream_memory(delivery, IDLE_STREAMS, 1000).await * 1024.0 / IDLE_STREAMS as f64;
            let Latency { p50_ms, p99_ms } = latency[index];
            let [small, large, chunk] = [&small, &large, &chunk].map(|cpu| cpu[index].iter().sum::<f64>());
            rows.push([p50_ms, p99_ms, small, large, chunk, stream_kb]);
        }
        rows
    })
    .await;

    print_header("This build over the baseline", &[&["Delivery"][..], &COLUMNS].concat());
    for (rounds, delivery) in samples.iter().zip(deliveries) {
        let cell =
            |column: usize| format!("{:.2}x", median(rounds.iter().map(|rows| rows[1][column] / rows[0][column])));
        println!("| {delivery:?} | {} |", Vec::from_iter((0..COLUMNS.len()).map(cell)).join(" | "));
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
