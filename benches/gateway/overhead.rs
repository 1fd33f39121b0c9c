//! What the gateway adds to a request, beside plain Envoy, a do-nothing ext_proc server and other gateways.

use llmgw_testkit::tools;

use crate::{
    loads::{self, Latency, Requests},
    measure::{self, median, peak_mebibytes, print_header},
    paths::{Delivery, Path, RunningPath},
};

const OWN_PATHS: [Path; 6] = [
    Path::EngineAlone,
    Path::PlainEnvoy,
    Path::DoNothing(Delivery::Direct),
    Path::Llmgw(Delivery::Direct),
    Path::DoNothing(Delivery::Relay),
    Path::Llmgw(Delivery::Relay),
];
const PEERS: [Path; 3] = [Path::Router("vllm-router"), Path::Router("smg"), Path::LiteLlm];
const SMALL_PROMPT: PromptLoads = PromptLoads {
    latency: Requests { prompt_bytes: 1000, clients: 1, per_client: 3000 },
    cpu: Requests { prompt_bytes: 1000, clients: 64, per_client: 150 },
};
const LARGE_PROMPT: PromptLoads = PromptLoads {
    latency: Requests { prompt_bytes: 400_000, clients: 1, per_client: 500 },
    cpu: Requests { prompt_bytes: 400_000, clients: 16, per_client: 80 },
};
const STREAMS: usize = 1000;
/// LiteLLM is so much slower that each of its loads is divided by this.
const LITELLM_DIVISOR: usize = 40;

/// The loads under which latency and CPU are measured for one size of prompt.
struct PromptLoads {
    latency: Requests,
    cpu: Requests,
}

struct RequestCost {
    latency: Latency,
    /// The CPU of each process for one request.
    cpu_us: Vec<f64>,
}

/// What one round has measured on one path.
struct Sample {
    small_prompt: RequestCost,
    large_prompt: RequestCost,
    /// The CPU of each process for one chunk.
    chunk_cpu_us: Vec<f64>,
    peak_mib: f64,
}

/// A unit of work whose CPU is measured.
#[derive(Clone, Copy)]
enum Work {
    SmallRequest,
    LargeRequest,
    Chunk,
}

impl Work {
    const ALL: [Self; 3] = [Self::SmallRequest, Self::LargeRequest, Self::Chunk];
}

impl Sample {
    fn cpu_by_process(&self, work: Work) -> &[f64] {
        match work {
            Work::SmallRequest => &self.small_prompt.cpu_us,
            Work::LargeRequest => &self.large_prompt.cpu_us,
            Work::Chunk => &self.chunk_cpu_us,
        }
    }
}

/// The samples of all rounds, in the order of `paths`.
struct Results {
    paths: Vec<Path>,
    samples: Vec<Vec<Sample>>,
}

pub(crate) async fn run(with_peers: bool) {
    let mut paths = OWN_PATHS.to_vec();
    paths.extend(PEERS.into_iter().filter(|_| with_peers && tools::are_installed(&["peers"])));
    let instant = loads::engine("0s").await;
    let paced = loads::engine("50ms").await;
    let samples = measure::interleaved("overhead", &paths, async |path| {
        let divisor = if *path == Path::LiteLlm { LITELLM_DIVISOR } else { 1 };
        let running = path.start(instant.address).await;
        let small_prompt = measure_requests(&running, SMALL_PROMPT, divisor).await;
        let large_prompt = measure_requests(&running, LARGE_PROMPT, divisor).await;
        drop(running);
        let running = path.start(paced.address).await;
        let chunk_cpu_us = loads::chunk_cpu(&running, STREAMS / divisor).await;
        Sample { small_prompt, large_prompt, chunk_cpu_us, peak_mib: peak_mebibytes(&running.pids) }
    })
    .await;
    let results = Results { paths, samples };
    results.print_costs();
    results.print_cpu_ratios();
    results.print_cpu_by_process();
}

async fn measure_requests(path: &RunningPath, loads: PromptLoads, divisor: usize) -> RequestCost {
    let reduced = |load: Requests| Requests { per_client: load.per_client.div_ceil(divisor), ..load };
    let latency = reduced(loads.latency).latency(path).await;
    let cpu_us = reduced(loads.cpu).cpu(path).await;
    RequestCost { latency, cpu_us }
}

impl Results {
    fn of(&self, path: Path) -> &[Sample] {
        let index = self.paths.iter().position(|other| *other == path).unwrap();
        &self.samples[index]
    }

    /// The median over the rounds of the CPU of all processes together.
    fn cpu_us(&self, path: Path, work: Work) -> f64 {
        median(self.of(path).iter().map(|sample| sample.cpu_by_process(work).iter().sum::<f64>()))
    }

    /// The median over the rounds of what `path` adds to the latency of the engine alone.
    fn added_ms(&self, path: Path, latency: fn(&Sample) -> f64) -> f64 {
        let rounds = self.of(path).iter().zip(self.of(Path::EngineAlone));
        median(rounds.map(|(sample, engine_alone)| latency(sample) - latency(engine_alone)))
    }

    fn print_costs(&self) {
        let columns = [
            "Path",
            "1 KB: added p50, ms",
            "added p99",
            "CPU, µs",
            "400 KB: added p50, ms",
            "added p99",
            "CPU, µs",
            "CPU a chunk, µs",
            "Peak MiB",
        ];
        print_header("Overhead", &columns);
        for &path in self.paths.iter().filter(|path| **path != Path::EngineAlone) {
            println!(
                "| {} | {:.2} | {:.2} | {:.0} | {:.2} | {:.2} | {:.0} | {:.1} | {:.0} |",
                path.name(),
                self.added_ms(path, |sample| sample.small_prompt.latency.p50_ms),
                self.added_ms(path, |sample| sample.small_prompt.latency.p99_ms),
                self.cpu_us(path, Work::SmallRequest),
                self.added_ms(path, |sample| sample.large_prompt.latency.p50_ms),
                self.added_ms(path, |sample| sample.large_prompt.latency.p99_ms),
                self.cpu_us(path, Work::LargeRequest),
                self.cpu_us(path, Work::Chunk),
                median(self.of(path).iter().map(|sample| sample.peak_mib)),
            );
        }
    }

    fn print_cpu_ratios(&self) {
        print_header("CPU ratios", &["CPU", "1 KB request", "400 KB request", "Chunk", "Target"]);
        let ratios = |path: Path, base: Path| {
            Work::ALL.map(|work| format!("{:.2}x", self.cpu_us(path, work) / self.cpu_us(base, work))).join(" | ")
        };
        for delivery in [Delivery::Direct, Delivery::Relay] {
            let cells = ratios(Path::Llmgw(delivery), Path::DoNothing(delivery));
            println!("| llmgw over the do-nothing server, {delivery:?} | {cells} | 1.2x |");
        }
        for delivery in [Delivery::Direct, Delivery::Relay] {
            let cells = ratios(Path::DoNothing(delivery), Path::PlainEnvoy);
            println!("| the do-nothing server over plain Envoy, {delivery:?} | {cells} | |");
        }
    }

    fn print_cpu_by_process(&self) {
        print_header("Where the CPU goes", &["CPU, µs", "Envoy", "Server", "Controller"]);
        for (label, work) in [("1 KB", Work::SmallRequest), ("400 KB", Work::LargeRequest), ("chunk", Work::Chunk)] {
            for delivery in [Delivery::Direct, Delivery::Relay] {
                for (server, path) in
                    [("do-nothing server", Path::DoNothing(delivery)), ("llmgw", Path::Llmgw(delivery))]
                {
                    let [envoy, picker, controller] = [0, 1, 2].map(|process| self.process_cell(path, work, process));
                    println!("| {label}, {delivery:?}, {server} | {envoy} | {picker} | {controller} |");
                }
            }
        }
    }

    /// The median CPU of the path's process with this index, or an empty cell if the path has no such process.
    fn process_cell(&self, path: Path, work: Work, process: usize) -> String {
        let samples = self.of(path);
        if process >= samples[0].cpu_by_process(work).len() {
            return String::new();
        }
        format!("{:.1}", median(samples.iter().map(|sample| sample.cpu_by_process(work)[process])))
    }
}
