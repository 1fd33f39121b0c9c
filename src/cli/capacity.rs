//! The arguments of the `ctl` commands that measure and plan capacity.

use std::{path::PathBuf, time::Duration};

use clap::{Args, value_parser};

#[derive(Args)]
pub(crate) struct BenchArgs {
    pub(crate) model: String,
    /// The profile to measure. Required if the Model has several profiles
    #[arg(long, value_name = "NAME")]
    pub(crate) profile: Option<String>,
    /// Make routing weight, admission and scaling follow the result
    #[arg(long)]
    pub(crate) apply: bool,
    /// Take the result of the last run, instead of measuring
    #[arg(long, conflicts_with = "run")]
    pub(crate) stored: bool,
    /// Delete the stored result, so that the Model's own values apply again
    #[arg(long, conflicts_with_all = ["run", "stored", "apply", "plot"])]
    pub(crate) forget: bool,
    /// File for the plot of latency against load [default: bench-MODEL-PROFILE.svg]
    #[arg(long, value_name = "FILE")]
    pub(crate) plot: Option<PathBuf>,
    #[command(flatten, next_help_heading = "The run")]
    pub(crate) run: RunArgs,
    #[command(flatten, next_help_heading = "Coding agents")]
    pub(crate) replay: ReplayArgs,
}

#[derive(Args)]
#[group(id = "replay", conflicts_with_all = ["run", "profile", "apply", "stored", "forget", "plot"], requires_all = ["agents", "gateway"])]
pub(crate) struct ReplayArgs {
    /// Measure the whole Model's goodput with this many coding agents, instead of one replica's capacity. A list makes several runs
    #[arg(long, value_name = "COUNT", value_delimiter = ',', value_parser = value_parser!(u32).range(1..=4096))]
    pub(crate) agents: Vec<u32>,
    /// The gateway's plain HTTP URL, to which the coding agents send requests. With auth on, they use the key in LLMGW_API_KEY
    #[arg(long, value_name = "URL")]
    pub(crate) gateway: Option<String>,
    /// Recorded conversations, one on each line [default: generated ones]
    #[arg(long, value_name = "FILE")]
    pub(crate) trace: Option<PathBuf>,
    /// Replay only conversations of up to this many tokens
    #[arg(long, value_name = "COUNT", default_value_t = 131_072, value_parser = value_parser!(u32).range(1024..=2_000_000))]
    pub(crate) max_context: u32,
    /// How long each run warms up before it is scored
    #[arg(long, value_name = "DURATION", default_value = "5m", value_parser = humantime::parse_duration)]
    pub(crate) warm_up: Duration,
    /// For how long each run is scored
    #[arg(long, value_name = "DURATION", default_value = "15m", value_parser = humantime::parse_duration)]
    pub(crate) duration: Duration,
}

#[derive(Args)]
#[group(id = "run")]
pub(crate) struct RunArgs {
    /// Benchmark this replica, even if clients are using it. By default an idle replica is used, or one is started for the run
    #[arg(long, value_name = "NAME")]
    pub(crate) replica: Option<String>,
    /// Prompt tokens in each request [default: as in the model's last run, or else 512]
    #[arg(long, value_name = "COUNT", value_parser = value_parser!(u32).range(16..=1_000_000))]
    pub(crate) prompt_tokens: Option<u32>,
    /// Output tokens in each request [default: as in the model's last run, or else 128]
    #[arg(long, value_name = "COUNT", value_parser = value_parser!(u32).range(2..=32_768))]
    pub(crate) output_tokens: Option<u32>,
    /// The highest concurrency to try if the SLO still holds
    #[arg(long, value_name = "COUNT", default_value_t = 512, value_parser = value_parser!(u32).range(1..=4096))]
    pub(crate) max_concurrency: u32,
    /// The least time for which each concurrency is measured
    #[arg(long, value_name = "DURATION", default_value = "10s", value_parser = humantime::parse_duration)]
    pub(crate) step_duration: Duration,
    /// Also measure with 50% and 90% of each prompt shared
    #[arg(long)]
    pub(crate) sweep_prefix: bool,
}
