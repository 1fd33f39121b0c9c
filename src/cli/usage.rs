//! The arguments of the `ctl` commands that report usage.

use std::path::PathBuf;

use clap::{Args, Subcommand, ValueEnum};
use jiff::{Timestamp, civil::DateTime, tz::Offset};
use llmgw_tenancy::{Millis, Path, millis};

#[derive(Subcommand)]
pub(crate) enum StoreCommand {
    /// Sum requests, tokens and cost
    Usage(UsageArgs),
    /// List the latest requests, including refused ones
    Requests(RequestsArgs),
    /// Show who changed which key, limit, node or Model, and when
    Audit(Selection),
    /// Write keys, limits, usage and the audit log to a file, or to standard output for -
    Backup { file: PathBuf },
    /// Load a backup into an empty store, from standard input for -
    Restore {
        file: PathBuf,
        /// Replace everything in the store, except key revocations and rotations, and accounts' passwords, roles,
        /// suspensions and deletions
        #[arg(long)]
        replace: bool,
        /// Bring back the keys at or below this path, although they were revoked after the backup. May be repeated
        #[arg(long, value_name = "PATH")]
        revive: Vec<Path>,
    },
    /// Accept the current store after the previous store was lost. Gateways discard the previous store's keys
    InitStore,
}

#[derive(Args)]
pub(crate) struct Selection {
    /// Only this org, team, project or key
    pub(crate) under: Option<Path>,
    /// From this month, date or time, in UTC unless it has an offset [default for sums: the start of the month]
    #[arg(long, value_name = "WHEN", value_parser = time)]
    pub(crate) from: Option<Millis>,
    /// Up to, but not including, this month, date or time
    #[arg(long, value_name = "WHEN", value_parser = time)]
    pub(crate) to: Option<Millis>,
    /// How many of the latest entries to list. Does not apply to sums
    #[arg(long, value_name = "COUNT", default_value_t = 100)]
    pub(crate) limit: u32,
}

#[derive(Args)]
pub(crate) struct UsageArgs {
    #[command(flatten)]
    pub(crate) selection: Selection,
    /// Group the sums by these fields, such as team,model,day
    #[arg(long, value_name = "GROUPS", value_delimiter = ',', default_value = "team")]
    pub(crate) by: Vec<Group>,
    /// Only the requests that this model served
    #[arg(long, value_name = "SERVED_NAME")]
    pub(crate) model: Option<String>,
    /// List single requests instead of sums
    #[arg(long, conflicts_with = "by")]
    pub(crate) requests: bool,
}

#[derive(Args)]
pub(crate) struct RequestsArgs {
    #[command(flatten)]
    pub(crate) selection: Selection,
    /// Only the requests for this model
    #[arg(long, value_name = "SERVED_NAME")]
    pub(crate) model: Option<String>,
    /// Only the requests with this status: a code such as 429, a class such as 5xx, or error, failed, no-room, limit or invalid
    #[arg(long)]
    pub(crate) status: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub(crate) enum Group {
    Org,
    Team,
    Project,
    Key,
    Model,
    /// The end user that requests name
    User,
    Tag,
    Month,
    Day,
    Hour,
}

fn time(text: &str) -> Result<Millis, String> {
    let in_utc = |text: &str| Offset::UTC.to_timestamp(text.parse::<DateTime>()?);
    let text = text.trim();
    let found = text.parse::<Timestamp>().or_else(|_| in_utc(text)).or_else(|_| in_utc(&format!("{text}-01")));
    found.map(Timestamp::as_millisecond).map_err(|_| "expected 2026-03, 2026-03-31 or 2026-03-31T14:00Z".into())
}

pub(super) fn future_time(text: &str) -> Result<Millis, String> {
    let later = |wait| Timestamp::now().as_millisecond().saturating_add(millis(wait));
    time(text).or_else(|why| {
        humantime::parse_duration(text).map(later).map_err(|_| format!("{why}, or a duration such as 90d"))
    })
}
