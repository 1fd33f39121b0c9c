//! `ctl orgs`, `teams`, `projects`, `keys`, `limits` and `apply`.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, anyhow, bail, ensure};
use llmgw_controller_core::{
    api::{
        ApplyRequest, ChangeReport, DeleteQuery, Endpoint, GatewayQuery, ImportRequest, LimitsPatch, LimitsView,
        NewScope, PathQuery, RotateRequest, ScopeQuery, ScopeView, TopUpRequest, TopUpView, endpoints,
    },
    tenancy::{AuditEvent, Delivery, GatewayView},
};
use llmgw_tenancy::{
    Level, Limits, Path, TokenRule, millis,
    secret::{self, KEY_PREFIX},
};
use serde::Serialize;
use serde_json::{Map, Value, json};

use super::client::Client;
use crate::{
    cli::{
        Output,
        tenancy::{
            ApplyArgs, CreateArgs, GatewayCommand, GroupCommand, KeyCommand, KeyImportArgs, LimitsCommand, LinkArgs,
            ListArgs, TenancyCommand, TokenArgs,
        },
    },
    litellm,
    table::{self, Column, joined, pairs, show},
};

const DEFAULT_PROJECT: &str = "default/default/default";
const DRY_RUN: &str = "This was a dry run, and changed nothing.";
const FORMS: [&str; 4] = ["ORG", "ORG/TEAM", "ORG/TEAM/PROJECT", "ORG/TEAM/PROJECT/KEY"];

const PATH: Column<ScopeView> = ("PATH", |scope| show(&scope.path));
const STATE: Column<ScopeView> = ("STATE", |scope| show(&scope.state));
const TODAY: Column<ScopeView> = ("SPENT-TODAY", |scope| show(&scope.spent_today));
const MONTH: Column<ScopeView> = ("THIS-MONTH", |scope| show(&scope.spent_this_month));
const LIMITS: Column<ScopeView> = ("LIMITS", |scope| {
    let owner = scope.resource.as_ref().map(|name| format!(" (Team {name})"));
    limits_summary(&scope.limits, &scope.top_ups) + &owner.unwrap_or_default()
});
const KEYS: &[Column<ScopeView>] = &[
    PATH,
    ("SECRET", |scope| match scope.key.as_ref().and_then(|key| key.token.as_ref()) {
        Some(rule) => format!("tokens:{}", show(&rule.issuer)),
        None => joined(secret_prefixes(scope).map(show), ","),
    }),
    STATE,
    ("EXPIRES", |scope| show(&scope.key.as_ref().and_then(|key| key.expires_at))),
    ("LAST-USED", |scope| show(&scope.key.as_ref().and_then(|key| key.last_used_at))),
    TODAY,
    MONTH,
    LIMITS,
];

const GATEWAYS: &[Column<GatewayView>] = &[
    ("NAME", |gateway| show(&gateway.name)),
    ("STATE", |gateway| show(&gateway.state)),
    ("CONFIRMED", |gateway| show(&gateway.has_confirmed)),
];

/// A change that takes access away has been made, and may not be in force everywhere.
#[derive(Debug, thiserror::Error)]
#[error(
    "the change is made, but these gateways have not confirmed it and may still accept the old keys: {0}\n\
     `llmgw ctl gateways list` shows when they have. Run `llmgw ctl gateways forget NAME` for one that is gone for good"
)]
pub(crate) struct Unconfirmed(String);

impl Unconfirmed {
    pub(crate) const EXIT_STATUS: u8 = 3;

    pub(super) fn check(report: &ChangeReport) -> Result<()> {
        let gateways = &report.unconfirmed_gateways;
        if gateways.is_empty() { Ok(()) } else { Err(Self(joined(gateways.iter().map(show), ", ")).into()) }
    }
}

pub(super) async fn run(client: &Client, command: TenancyCommand, output: Output) -> Result<()> {
    let tenancy = Tenancy { client, output };
    match command {
        TenancyCommand::Orgs(command) => tenancy.groups(Level::Org, command).await,
        TenancyCommand::Teams(command) => tenancy.groups(Level::Team, command).await,
        TenancyCommand::Projects(command) => tenancy.groups(Level::Project, command).await,
        TenancyCommand::Keys(command) => tenancy.keys(command).await,
        TenancyCommand::Limits(command) => tenancy.limits(command).await,
        TenancyCommand::Apply(args) => tenancy.apply(&args).await,
        TenancyCommand::Gateways(command) => tenancy.gateways(command).await,
    }
}

pub(super) struct Tenancy<'a> {
    pub(super) client: &'a Client,
    pub(super) output: Output,
}

impl Tenancy<'_> {
    async fn groups(&self, level: Level, command: GroupCommand) -> Result<()> {
        match command {
            GroupCommand::Create(args) => {
                let scope = NewScope {
                    path: at_level(args.path, level)?,
                    limits: args.limits.into(),
                    parents: args.parents,
                    expires_at: None,
                    delivery: Delivery::Shown,
                    token: None,
                };
                self.change(endpoints::CREATE_SCOPE, &scope).await
            }
            GroupCommand::List(args) => self.list(level, args, &[PATH, STATE, TODAY, MONTH, LIMITS]).await,
            GroupCommand::Delete { path, recursive } => self.delete(at_level(path, level)?, recursive).await,
        }
    }

    async fn keys(&self, command: KeyCommand) -> Result<()> {
        match command {
            KeyCommand::Create { scope, expires, link, token } => {
                let CreateArgs { path, parents, limits } = *scope;
                let parents = parents || path.level() == Level::Org;
                let key = NewScope {
                    path: self.key_path(path).await?,
                    limits: limits.into(),
                    parents,
                    expires_at: expires,
                    delivery: delivery(&link),
                    token: token_rule(token)?,
                };
                self.change(endpoints::CREATE_SCOPE, &key).await
            }
            KeyCommand::List(args) => self.list(Level::Key, args, KEYS).await,
            KeyCommand::Rotate { key, overlap, link } => {
                let path = self.find_key(&key).await?;
                let rotation = RotateRequest { path, overlap_ms: millis(overlap), delivery: delivery(&link) };
                self.change(endpoints::ROTATE_KEY, &rotation).await
            }
            KeyCommand::Import(args) => self.import(&args).await,
            KeyCommand::Revoke { key } => self.delete(self.find_key(&key).await?, false).await,
        }
    }

    async fn import(&self, args: &KeyImportArgs) -> Result<()> {
        at_level(args.org.clone(), Level::Org)?;
        let import = litellm::read_keys(args)?;
        for note in &import.notes {
            eprintln!("warning: {}", note.replace(char::is_control, " "));
        }
        self.change(endpoints::IMPORT_SCOPES, &ImportRequest { scopes: import.scopes, dry_run: args.dry_run }).await?;
        if args.dry_run {
            eprintln!("{DRY_RUN}");
        }
        Ok(())
    }

    async fn limits(&self, command: LimitsCommand) -> Result<()> {
        match command {
            LimitsCommand::Get { path } => self
                .output
                .print(&self.client.call(endpoints::SHOW_LIMITS, &PathQuery { path }).await?, describe_limits),
            LimitsCommand::Set { path, limits, observe } => {
                self.patch_limits(path, fields_of(&Limits::from(*limits)), observe).await
            }
            LimitsCommand::Unset { path, limits, observe } => {
                let names = BTreeSet::from_iter(limits);
                self.patch_limits(path, names.iter().map(|name| (show(name), Value::Null)).collect(), observe).await
            }
            LimitsCommand::TopUp { path, amount: Some(amount), period, until, end: false } => {
                let top_up = TopUpRequest { path, amount, period: period.map(Into::into), until };
                self.change(endpoints::ADD_TOP_UP, &top_up).await
            }
            LimitsCommand::TopUp { path, .. } => self.change(endpoints::END_TOP_UPS, &PathQuery { path }).await,
        }
    }

    async fn patch_limits(&self, path: Path, mut limits: Map<String, Value>, observe: bool) -> Result<()> {
        ensure!(!limits.is_empty(), "name at least one limit, such as --rpm 600");
        if observe {
            limits = Map::from_iter([("observe".into(), limits.into())]);
        }
        self.change(endpoints::PATCH_LIMITS, &LimitsPatch { path, limits }).await
    }

    async fn gateways(&self, command: GatewayCommand) -> Result<()> {
        match command {
            GatewayCommand::List => {
                let gateways = self.client.call(endpoints::LIST_GATEWAYS, &()).await?;
                self.output.print(&gateways, |gateways| table::of(&gateways.items, GATEWAYS))
            }
            GatewayCommand::Forget { name } => {
                let response =
                    self.client.call(endpoints::FORGET_GATEWAY, &GatewayQuery { name: name.trim().into() }).await?;
                self.output.print(&response, |_| format!("gateway {name} forgotten\n"))
            }
        }
    }

    async fn apply(&self, ApplyArgs { files, prune, dry_run }: &ApplyArgs) -> Result<()> {
        let paths =
            Vec::from_iter(files.iter().map(|file| if file == "-" { "/dev/stdin".into() } else { file.clone() }));
        let files = llmgw_controller::read_manifest_files(&paths)?;
        ensure!(!files.is_empty(), "there is no .yaml, .yml or .json file there");
        let scopes = llmgw_controller::read_manifest(&files)?;
        self.change(endpoints::APPLY_SCOPES, &ApplyRequest { scopes, prune: *prune, dry_run: *dry_run }).await?;
        if *dry_run {
            eprintln!("{DRY_RUN}");
        }
        Ok(())
    }

    async fn list(&self, level: Level, ListArgs { under, all }: ListArgs, columns: &[Column<ScopeView>]) -> Result<()> {
        let scopes = self.client.call(endpoints::LIST_SCOPES, &ScopeQuery { level, under, all }).await?;
        self.output.print(&scopes, |scopes| table::of(&scopes.items, columns))
    }

    async fn delete(&self, path: Path, recursive: bool) -> Result<()> {
        self.change(endpoints::DELETE_SCOPE, &DeleteQuery { path, recursive }).await
    }

    /// Makes a change, and prints what it has done.
    pub(super) async fn change<I: Serialize>(&self, endpoint: Endpoint<I, ChangeReport>, input: &I) -> Result<()> {
        let report = self.client.call(endpoint, input).await?;
        for warning in &report.warnings {
            eprintln!("warning: {}", show(warning));
        }
        self.output.print(&report, describe_report)?;
        Unconfirmed::check(&report)
    }

    async fn key_path(&self, path: Path) -> Result<Path> {
        if path.level() != Level::Org {
            return at_level(path, Level::Key);
        }
        let mut own_project = None;
        if self.client.is_logged_in() {
            own_project = self.client.call(endpoints::SHOW_SESSION, &()).await?.project;
        }
        let project = own_project.map_or(DEFAULT_PROJECT.into(), |project| project.to_string());
        format!("{project}/{path}").parse().map_err(|why: String| anyhow!(why))
    }

    /// A secret is matched here by its first characters, and is never sent.
    async fn find_key(&self, key: &str) -> Result<Path> {
        let key = key.trim();
        if !key.starts_with(KEY_PREFIX) {
            return self.key_path(key.parse().map_err(|why: String| anyhow!(why))?).await;
        }
        let prefix = secret::prefix(key);
        let query = ScopeQuery { level: Level::Key, under: None, all: false };
        let keys = self.client.call(endpoints::LIST_SCOPES, &query).await?.items;
        let mut found = keys.into_iter().filter(|key| secret_prefixes(key).any(|other| *other == prefix));
        let path = found.next().with_context(|| format!("no working key starts with {prefix}"))?.path;
        ensure!(found.next().is_none(), "several keys start with {prefix}; name one by its path");
        Ok(path)
    }
}

fn secret_prefixes(scope: &ScopeView) -> impl Iterator<Item = &String> {
    scope.key.iter().flat_map(|key| &key.secrets).map(|secret| &secret.prefix)
}

/// A secret is alone on standard output, so that a script can take it. What explains it goes to standard error.
fn describe_report(report: &ChangeReport) -> String {
    let changes = joined(report.changes.iter().map(describe_change), "\n");
    if let Some(key) = &report.key {
        eprintln!("{changes}\nThe key is shown only this once:");
        format!("{key}\n")
    } else if let Some(password) = &report.password {
        eprintln!("{changes}\nThe password is shown only this once:");
        format!("{password}\n")
    } else if let Some(link) = &report.link {
        eprintln!("{changes}\nThe link works once, until {}:", show(&report.link_expires_at));
        format!("{link}\n")
    } else if let Some(secret) = &report.delivered_in {
        format!("{changes}\nThe new secret goes into the Secret {}.\n", show(secret))
    } else if report.changes.is_empty() {
        "nothing to change\n".into()
    } else {
        changes + "\n"
    }
}

fn describe_change(change: &AuditEvent) -> String {
    let action = show(&change.action);
    let (level, verb) = action.split_once('.').unwrap_or_default();
    let done = match verb {
        "limits" | "assign" => "changed",
        "reset" => "has a new password",
        "suspend" => "suspended",
        "import" => "imported",
        "link" if level == "account" => "linked",
        "link" => "has a claim link",
        "tokens" => "takes tokens",
        "top-up" => "topped up",
        "end-top-ups" => "has no more top-ups",
        _ => &format!("{verb}d"),
    };
    let detail = Some(pairs(&change.detail)).filter(|detail| detail != "-" && verb != "link");
    let detail = detail.map(|detail| format!(": {detail}"));
    format!("{level} {} {done}{}", show(&change.subject), detail.unwrap_or_default())
}

fn at_level(path: Path, level: Level) -> Result<Path> {
    if path.level() != level {
        bail!(
            "`{path}` is the path of {} {}; write {}",
            if path.level() == Level::Org { "an" } else { "a" },
            path.level(),
            FORMS[level as usize]
        );
    }
    Ok(path)
}

fn describe_limits(view: &LimitsView) -> String {
    let levels = table::of(&view.items, &[PATH, TODAY, MONTH, LIMITS]);
    format!("{levels}\nIn force: {}\n", limits_summary(&view.effective, &[]))
}

fn limits_summary(limits: &Limits, top_ups: &[TopUpView]) -> String {
    let mut fields = fields_of(&Limits { observe: Default::default(), ..limits.clone() });
    for (name, limit) in fields_of(&limits.observe) {
        fields.insert(format!("observe.{name}"), limit);
    }
    if !top_ups.is_empty() {
        let words =
            |top_up: &TopUpView| format!("{}/{} until {}", top_up.amount, show(&top_up.period), show(&top_up.until));
        fields.insert("topUp".into(), top_ups.iter().map(words).collect());
    }
    pairs(&fields.into())
}

/// The limits that are set, under the names that they have in JSON.
fn fields_of(limits: &impl Serialize) -> Map<String, Value> {
    json!(limits).as_object().cloned().unwrap_or_default()
}

fn token_rule(TokenArgs { issuer, claim }: TokenArgs) -> Result<Option<TokenRule>> {
    let Some(issuer) = issuer else { return Ok(None) };
    let count = claim.len();
    let claims = BTreeMap::from_iter(claim);
    ensure!(claims.len() == count, "a claim can be named only once; make a key for each value");
    Ok(Some(TokenRule { issuer, claims }))
}

fn delivery(LinkArgs { link, link_ttl }: &LinkArgs) -> Delivery {
    if *link { Delivery::LinkForMs(millis(*link_ttl)) } else { Delivery::Shown }
}
