//! `ctl bench`. The controller measures a replica's capacity.

mod agents;
mod plot;
mod report;

use std::{
    io::{self, IsTerminal},
    path::PathBuf,
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use futures_util::{StreamExt, TryStreamExt};
use indicatif::{ProgressBar, ProgressStyle};
use llmgw_controller_core::{
    api::{BenchmarkProgress, BenchmarkRequest, BenchmarkUpdate, ProfileQuery, endpoints},
    views::BenchmarkView,
};
pub(super) use report::{COLUMNS, describe, describe_shape, describe_slo, figure};
use tokio::time::timeout;
use tokio_util::{
    codec::{FramedRead, LinesCodec},
    io::StreamReader,
};

use super::client::{Client, Request, TIMEOUT};
use crate::{
    cli::{Output, capacity::BenchArgs},
    table::{joined, show},
};

const MAX_LINE_BYTES: usize = 1 << 20;

pub(super) async fn run(client: &Client, args: &BenchArgs, output: Output) -> Result<()> {
    if let Some(gateway) = &args.replay.gateway {
        return agents::run(&args.model, gateway, &args.replay, output).await;
    }
    if args.forget {
        let query = ProfileQuery { profile: args.profile.clone() };
        let response = client.call_on(endpoints::FORGET_BENCHMARK, &args.model, &query).await?;
        return output.print(&response, |_| "benchmark forgotten\n".into());
    }
    let mut result =
        if args.stored { stored(client, args, args.profile.as_deref()).await? } else { measure(client, args).await? };
    // Whatever fails from here on, the result is shown.
    let applied = if args.apply { apply(client, args, &mut result).await } else { Ok(()) };
    output.print(&result, describe)?;
    let stem = result.name.replace(|c: char| !c.is_ascii_alphanumeric(), "-");
    let path = args.plot.clone().unwrap_or_else(|| PathBuf::from(format!("bench-{stem}.svg")));
    match tokio::fs::write(&path, plot::latency_against_load(&result)).await {
        Ok(()) => eprintln!("The plot is in {}.", path.display()),
        Err(error) if args.plot.is_none() => {
            eprintln!("The plot cannot be written here ({error}); see --stored and --plot.")
        }
        Err(error) => bail!("cannot write {}: {error}; --stored takes the result up again", path.display()),
    }
    applied
}

async fn apply(client: &Client, args: &BenchArgs, result: &mut BenchmarkView) -> Result<()> {
    let Some(profile) = result.profile.clone() else {
        bail!("only a profile's benchmark can be applied; set the endpoint's `weight` and `maxConcurrency`");
    };
    client.call_on(endpoints::APPLY_BENCHMARK, &args.model, &ProfileQuery { profile: Some(profile.clone()) }).await?;
    *result = stored(client, args, Some(&profile)).await?;
    Ok(())
}

async fn stored(client: &Client, args: &BenchArgs, profile: Option<&str>) -> Result<BenchmarkView> {
    let mut found = client.list(endpoints::LIST_BENCHMARKS).await?;
    found.retain(|view| view.model == args.model.trim() && (profile.is_none() || view.profile.as_deref() == profile));
    let names = joined(found.iter().map(|view| show(&view.profile)), ", ");
    ensure!(found.len() <= 1, "several profiles have been measured, so name one with --profile: {names}");
    found.pop().context("there is no such benchmark; `ctl get benchmarks` lists them")
}

async fn measure(client: &Client, BenchArgs { model, profile, run, .. }: &BenchArgs) -> Result<BenchmarkView> {
    let benchmark = BenchmarkRequest {
        profile: profile.clone(),
        replica: run.replica.clone(),
        prompt_tokens: run.prompt_tokens,
        output_tokens: run.output_tokens,
        max_concurrency: run.max_concurrency,
        step_ms: u64::try_from(run.step_duration.as_millis()).unwrap_or(u64::MAX),
        sweep_prefix: run.sweep_prefix,
    };
    let request = Request::new(&endpoints::RUN_BENCHMARK, model, &benchmark)?;
    let response = client.send(request, TIMEOUT).await?;
    let bytes = StreamReader::new(response.body.into_data_stream().map_err(io::Error::other));
    let mut lines = FramedRead::new(bytes, LinesCodec::new_with_max_length(MAX_LINE_BYTES));
    let meter = ProgressMeter::new(run.sweep_prefix)?;
    while let Ok(Some(Ok(line))) = timeout(TIMEOUT, lines.next()).await {
        match serde_json::from_str(&line).context("the controller's response cannot be read")? {
            BenchmarkUpdate::Running { replica, progress } => meter.show(&show(&replica), progress),
            BenchmarkUpdate::Finished { result } => return Ok(*result),
            BenchmarkUpdate::Failed { error } => bail!("{}", show(&error)),
        }
    }
    bail!("the controller went away, and the run has ended without a result")
}

/// A bar on a terminal, and otherwise a line for each step.
struct ProgressMeter {
    bar: ProgressBar,
    is_sweep: bool,
}

impl ProgressMeter {
    fn new(is_sweep: bool) -> Result<Self> {
        let style = ProgressStyle::with_template("{spinner} [{bar:24}] {elapsed} {wide_msg}")?.progress_chars("=> ");
        let bar = ProgressBar::new(1).with_style(style).with_finish(indicatif::ProgressFinish::AndClear);
        bar.enable_steady_tick(Duration::from_millis(150));
        Ok(Self { bar, is_sweep })
    }

    fn show(&self, replica: &str, progress: BenchmarkProgress) {
        let message = match progress {
            BenchmarkProgress::Measuring { prefix_percent, concurrency, done, left } => {
                self.bar.set_length(done as u64 + u64::from(left));
                self.bar.set_position(done as u64);
                let shared =
                    if self.is_sweep { format!(", {prefix_percent}% of the prompt shared") } else { String::new() };
                format!("{replica}: concurrency {concurrency}{shared}")
            }
            BenchmarkProgress::Starting { starting } => {
                format!("{replica}: {}", show(starting.as_deref().unwrap_or("starting")))
            }
        };
        if message != self.bar.message() && !io::stderr().is_terminal() {
            eprintln!("{message}");
        }
        self.bar.set_message(message);
    }
}
