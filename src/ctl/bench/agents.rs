//! `ctl bench --agents`: a Model's goodput under coding agents, measured through the gateway.

use std::{fs::File, io::Read, path::Path, sync::Arc, time::Duration};

use anyhow::{Context, Result, ensure};
use llmgw_config::{ByteSize, Problems, trim_secret, yaml};
use llmgw_load::{
    agents::{Replay, Score, Slo, Trace},
    client::Client,
};
use reqwest::Url;
use serde_json::json;

use crate::{
    cli::{Output, capacity::ReplayArgs},
    ctl::with_scheme,
    table,
};

const KEY_VARIABLE: &str = "LLMGW_API_KEY";
const MAX_TRACE: ByteSize = ByteSize::mib(256);
const LONGEST_RUN: Duration = Duration::from_secs(86_400);

pub(super) async fn run(model: &str, gateway: &str, args: &ReplayArgs, output: Output) -> Result<()> {
    ensure!(!args.duration.is_zero(), "--duration must be above zero");
    ensure!(args.duration.max(args.warm_up) <= LONGEST_RUN, "--duration and --warm-up can be at most 24h");
    let trace = Arc::new(match &args.trace {
        Some(path) => {
            read_trace(path, args.max_context).with_context(|| format!("cannot replay {}", path.display()))?
        }
        None => Trace::generate(args.max_context),
    });
    let client = connect(gateway).await.with_context(|| format!("cannot use the gateway {gateway}"))?;
    let mut scores = Vec::new();
    for &agents in &args.agents {
        eprintln!("Replaying {agents} agents for {}.", humantime::format_duration(args.warm_up + args.duration));
        let replay = Replay {
            endpoints: vec![client.clone()],
            model: model.into(),
            trace: trace.clone(),
            agents,
            warm_up: args.warm_up,
            duration: args.duration,
            slo: Slo::default(),
            speed: 1,
            // Each run needs a new seed, or the engines would have the last run's prompts cached.
            seed: getrandom::u32().unwrap_or(agents),
        };
        scores.push((agents, replay.run().await?));
    }
    let items = scores.iter().map(|(agents, score)| json!({"agents": agents, "score": score}));
    output.print(&json!({"items": Vec::from_iter(items)}), |_| describe(&scores))
}

fn read_trace(path: &Path, max_context: u32) -> Result<Trace> {
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_TRACE.0 as u64 + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() <= MAX_TRACE.0, "it is larger than the limit of {MAX_TRACE}");
    let text = yaml::decode(&path.display().to_string(), &bytes).map_err(Problems::from)?;
    Ok(Trace::read(&text, max_context)?)
}

async fn connect(gateway: &str) -> Result<Client> {
    let url = Url::parse(&with_scheme(gateway, "http"))?;
    ensure!(
        url.scheme() == "http",
        "the agents speak only plain HTTP; run them beside the gateway, or forward its port"
    );
    let connection = tokio::net::TcpStream::connect(&*url.socket_addrs(|| None)?).await?;
    let mut client = Client::new(connection.peer_addr()?);
    if let Ok(key) = std::env::var(KEY_VARIABLE) {
        client = client.with_key(trim_secret(&key));
    }
    let models = client.get("/v1/models").await?;
    ensure!(models.status != 401, "it wants a valid key in {KEY_VARIABLE}");
    ensure!(models.status == 200, "it answers {} to /v1/models", models.status);
    Ok(client)
}

fn describe(scores: &[(u32, Score)]) -> String {
    let headings = ["AGENTS", "TURNS/MIN", "GOODPUT/MIN", "CACHED", "TTFT P50", "LONGEST TTFT"].map(String::from);
    let rows = scores.iter().map(|(agents, score)| {
        vec![
            agents.to_string(),
            format!("{:.1}", score.throughput),
            format!("{:.1}", score.goodput),
            format!("{:.0}%", score.cached_share * 100.0),
            format!("{:.1}s", score.median_ttft_seconds),
            format!("{:.1}s", score.longest_ttft_seconds),
        ]
    });
    table::render(&Vec::from_iter([headings.to_vec()].into_iter().chain(rows)))
}
