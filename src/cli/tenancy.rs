//! The arguments of the `ctl` commands that manage tenants and their keys.

use std::{path::PathBuf, time::Duration};

use clap::{Args, Subcommand, ValueEnum};
use llmgw_tenancy::{Amount, Limits, Millis, Path, Quota};
use serde::Serialize;

use super::usage::future_time;

#[derive(Subcommand)]
pub(crate) enum TenancyCommand {
    /// Create, list and delete organizations
    #[command(subcommand, alias = "org")]
    Orgs(GroupCommand),
    /// Create, list and delete teams, named ORG/TEAM
    #[command(subcommand, alias = "team")]
    Teams(GroupCommand),
    /// Create, list and delete projects, named ORG/TEAM/PROJECT
    #[command(subcommand, alias = "project")]
    Projects(GroupCommand),
    /// Create, list, rotate and revoke API keys, named ORG/TEAM/PROJECT/KEY
    #[command(subcommand, alias = "key")]
    Keys(KeyCommand),
    /// Show and change the limits of an org, a team, a project or a key
    #[command(subcommand)]
    Limits(LimitsCommand),
    /// Make orgs, teams, projects, keys and their limits match files
    Apply(ApplyArgs),
    /// List the gateways that hold keys, and forget those that are gone
    #[command(subcommand, alias = "gateway")]
    Gateways(GatewayCommand),
}

#[derive(Subcommand)]
pub(crate) enum GatewayCommand {
    /// List gateways, and whether each has confirmed the latest revocation
    List,
    /// Stop waiting for a permanently removed gateway to confirm revocations
    Forget {
        /// The gateway's name, as `gateways list` shows it
        name: String,
    },
}

#[derive(Subcommand)]
pub(crate) enum GroupCommand {
    /// Create an org, team or project, with or without limits
    Create(Box<CreateArgs>),
    /// List orgs, teams or projects, with their limits and spend
    List(ListArgs),
    /// Delete an org, team or project. Its usage is kept
    Delete {
        /// The full path, such as acme/search for a team
        path: Path,
        /// Also delete everything under the path, and revoke the keys there
        #[arg(short, long)]
        recursive: bool,
    },
}

#[derive(Subcommand)]
pub(crate) enum KeyCommand {
    /// Create a key, and print it once. A plain NAME goes into the project default/default/default, or into your own project after `ctl login`
    Create {
        /// When the key expires: a duration such as 90d, or a date or time
        #[arg(long, value_name = "WHEN", value_parser = future_time)]
        expires: Option<Millis>,
        #[command(flatten)]
        link: LinkArgs,
        #[command(flatten)]
        token: TokenArgs,
        #[command(flatten)]
        scope: Box<CreateArgs>,
    },
    /// List keys, with their limits and spend
    List(ListArgs),
    /// Give a key a new secret. Its limits and its spend stay
    Rotate {
        /// The key's path, or the start of its secret as `keys list` shows it
        key: String,
        /// For how long the old secret goes on working
        #[arg(long, value_name = "DURATION", default_value = "24h", value_parser = humantime::parse_duration)]
        overlap: Duration,
        #[command(flatten)]
        link: LinkArgs,
    },
    /// Import LiteLLM's teams and keys, so that the existing keys keep working
    Import(KeyImportArgs),
    /// Revoke a key permanently
    Revoke {
        /// The key's path, or the start of its secret as `keys list` shows it
        key: String,
    },
}

#[derive(Subcommand)]
pub(crate) enum LimitsCommand {
    /// Show the limits of each level down to PATH, and the effective limits
    #[command(alias = "show")]
    Get {
        /// ORG, ORG/TEAM, ORG/TEAM/PROJECT or ORG/TEAM/PROJECT/KEY
        path: Path,
    },
    /// Change the limits that are named, and leave the others
    Set {
        /// ORG, ORG/TEAM, ORG/TEAM/PROJECT or ORG/TEAM/PROJECT/KEY
        path: Path,
        /// Only report the requests that exceed these rate, concurrency and budget limits, instead of refusing them
        #[arg(long)]
        observe: bool,
        #[command(flatten)]
        limits: Box<LimitArgs>,
    },
    /// Remove limits
    Unset {
        /// ORG, ORG/TEAM, ORG/TEAM/PROJECT or ORG/TEAM/PROJECT/KEY
        path: Path,
        /// The limits to remove, named like the flags of `limits set`
        #[arg(required = true, value_name = "LIMIT", value_delimiter = ',')]
        limits: Vec<LimitName>,
        /// Remove the observed limits of these names, and not the enforced ones
        #[arg(long)]
        observe: bool,
    },
    /// Raise a budget for a time
    TopUp {
        /// ORG, ORG/TEAM, ORG/TEAM/PROJECT or ORG/TEAM/PROJECT/KEY
        path: Path,
        /// The amount to add, in the units of the models' prices
        #[arg(required_unless_present = "end")]
        amount: Option<Amount>,
        /// Which budget to raise [default: the monthly budget, or the daily budget if there is no monthly one]
        #[arg(long, value_enum)]
        period: Option<Period>,
        /// When the top-up ends: a duration such as 3d, or a date or time [default: the end of the current day or month]
        #[arg(long, value_name = "WHEN", value_parser = future_time)]
        until: Option<Millis>,
        /// End the path's top-ups now
        #[arg(long, conflicts_with_all = ["amount", "period", "until"])]
        end: bool,
    },
}

#[derive(Args)]
pub(crate) struct CreateArgs {
    /// The full path, such as acme/search for a team
    pub(crate) path: Path,
    /// Also create any missing parent org, team or project
    #[arg(short, long)]
    pub(crate) parents: bool,
    #[command(flatten)]
    pub(crate) limits: LimitArgs,
}

#[derive(Args)]
pub(crate) struct ListArgs {
    /// List only what is in this org, team or project
    pub(crate) under: Option<Path>,
    /// Also list deleted and revoked entries
    #[arg(short, long)]
    pub(crate) all: bool,
}

#[derive(Args)]
pub(crate) struct LinkArgs {
    /// Print a one-time link that reveals the key, instead of the key itself
    #[arg(long)]
    pub(crate) link: bool,
    /// For how long the link works
    #[arg(long, value_name = "DURATION", default_value = "72h", requires = "link", value_parser = humantime::parse_duration)]
    pub(crate) link_ttl: Duration,
}

#[derive(Clone, Copy, ValueEnum)]
pub(crate) enum Period {
    Day,
    Month,
}

#[derive(Args)]
pub(crate) struct TokenArgs {
    /// Give the key no secret, and accept JWTs from this entry of `auth.issuers` instead
    #[arg(long, value_name = "NAME", requires = "claim", conflicts_with = "link")]
    pub(crate) issuer: Option<String>,
    /// A claim that the issuer's JWTs must have. The value may have one `*`. May be repeated
    #[arg(long, value_name = "NAME=VALUE", requires = "issuer", value_parser = claim)]
    pub(crate) claim: Vec<(String, String)>,
}

fn claim(text: &str) -> Result<(String, String), &'static str> {
    let (name, value) = text.split_once('=').ok_or("expected NAME=VALUE, such as repository=acme/search")?;
    Ok((name.into(), value.into()))
}

#[derive(Args)]
pub(crate) struct KeyImportArgs {
    /// Files with the responses of LiteLLM's /key/list, /team/list, /user/list and /organization/list, or - for standard input
    #[arg(required = true, value_name = "FILE")]
    pub(crate) files: Vec<PathBuf>,
    /// The org for the teams and keys that have no organization
    #[arg(long, value_name = "NAME", default_value = "litellm")]
    pub(crate) org: Path,
    /// LiteLLM's config.yaml, used to expand access groups and patterns in lists of models
    #[arg(long, value_name = "FILE")]
    pub(crate) litellm_config: Option<PathBuf>,
    /// Only print what would change
    #[arg(long)]
    pub(crate) dry_run: bool,
}

#[derive(Args)]
pub(crate) struct ApplyArgs {
    /// Files and directories, which make one tree together, or - for standard input
    #[arg(short = 'f', long = "filename", value_name = "FILE|DIR", num_args = 1.., required = true)]
    pub(crate) files: Vec<PathBuf>,
    /// In the orgs that the files name, delete unlisted teams and projects with their keys, and revoke unlisted keys that `apply` created
    #[arg(long)]
    pub(crate) prune: bool,
    /// Only print what would change
    #[arg(long)]
    pub(crate) dry_run: bool,
}

#[derive(Args)]
#[command(next_help_heading = "Limits")]
pub(crate) struct LimitArgs {
    /// The most requests in any minute
    #[arg(long, value_name = "COUNT")]
    rpm: Option<u64>,
    /// The most tokens in any minute, not counting cached input
    #[arg(long, value_name = "COUNT")]
    tpm: Option<u64>,
    /// The most requests in flight at once
    #[arg(long, value_name = "COUNT")]
    concurrency: Option<u64>,
    /// Budget for each UTC day, in the units of the models' prices
    #[arg(long, value_name = "UNITS")]
    daily_budget: Option<Amount>,
    /// Budget for each calendar month, in the units of the models' prices
    #[arg(long, value_name = "UNITS")]
    monthly_budget: Option<Amount>,
    /// The only models that may be used, with commas between them; '' allows none
    #[arg(long, value_name = "NAMES", value_parser = names)]
    models: Option<Names>,
    /// A free model, which answers when a budget does not cover a request
    #[arg(long, value_name = "MODEL")]
    budget_fallback: Option<String>,
    /// The priority band
    #[arg(long, value_name = "NAME")]
    band: Option<String>,
    /// The routing profile of requests that name none
    #[arg(long, value_name = "NAME")]
    routing_profile: Option<String>,
    /// Share no prefix cache with other teams (the default). Teams that set false share a cache with one another
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    isolate_cache: Option<bool>,
    /// Let requests name their replica
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    allow_pinning: Option<bool>,
    /// Let requests go to providers outside the organisation; false also forbids it for all levels below
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    allow_external: Option<bool>,
    /// Tags for the usage of every request, with commas between them
    #[arg(long, value_name = "TAGS", value_parser = names)]
    tags: Option<Names>,
    /// Export prompts and responses to this entry of the `contentExports` setting
    #[arg(long, value_name = "NAME")]
    export_to: Option<String>,
}

impl From<LimitArgs> for Limits {
    fn from(args: LimitArgs) -> Self {
        Self {
            rpm: args.rpm,
            tpm: args.tpm,
            concurrency: args.concurrency,
            daily_budget: args.daily_budget,
            monthly_budget: args.monthly_budget,
            models: args.models.map(|Names(names)| names),
            budget_fallback: args.budget_fallback,
            band: args.band,
            routing_profile: args.routing_profile,
            isolate_cache: args.isolate_cache,
            allow_pinning: args.allow_pinning,
            allow_external: args.allow_external,
            tags: args.tags.map(|Names(names)| names),
            export_to: args.export_to,
            observe: Quota::default(),
        }
    }
}

#[derive(Clone)]
struct Names(Vec<String>);

fn names(text: &str) -> Result<Names, std::convert::Infallible> {
    Ok(Names(text.split(',').map(str::trim).filter(|name| !name.is_empty()).map(Into::into).collect()))
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, ValueEnum, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) enum LimitName {
    Rpm,
    Tpm,
    Concurrency,
    DailyBudget,
    MonthlyBudget,
    Models,
    BudgetFallback,
    Band,
    RoutingProfile,
    IsolateCache,
    AllowPinning,
    AllowExternal,
    Tags,
    ExportTo,
}

impl From<Period> for llmgw_tenancy::Period {
    fn from(period: Period) -> Self {
        match period {
            Period::Day => Self::Day,
            Period::Month => Self::Month,
        }
    }
}
