//! An operator's first page: what is wrong now, worst first.

use std::time::Duration;

use axum::Extension;
use llmgw_controller_core::api::Activity;
use llmgw_controller_core::views::NodeState;
use llmgw_controller_core::{
    Health,
    checkup::{AffectedResource, CheckStatus, CheckupInputs, Finding},
    traffic::history::MINUTE,
};
use tokio::time::timeout;

use super::{ContextExtension, budgets, traffic};
use crate::{
    console::{
        blocks::{Block, Problem, Tone},
        formatting::{UNKNOWN, count, part_of, rate, url},
        page::{Page, PageResult},
    },
    hub::Hub,
    insight::{checkup, current_activity},
    state::tenants::now,
    store::{Split, TrafficFilter},
};

/// Each check's name, title and link to a page with details. The checks that affect clients most come first.
const CHECKS: [(&str, &str, (&str, &str)); 11] = [
    ("gateways", "Gateways", GATEWAYS),
    ("envoy", "Envoy", GATEWAYS),
    ("models", "Models", ("Models", "/console/models")),
    ("redis", "Redis", GATEWAYS),
    ("agents", "Nodes", ("Fleet", "/console/fleet?view=trouble")),
    ("store", "Store", GATEWAYS),
    ("identity", "Identity", GATEWAYS),
    ("teams", "Teams", ("Usage", "/console/usage")),
    ("certificates", "Certificates", GATEWAYS),
    ("metrics", "Engine metrics", GATEWAYS),
    ("versions", "Versions", GATEWAYS),
];
const GATEWAYS: (&str, &str) = ("Gateways", "/console/gateways");
const RECENT_MINUTES: i64 = 5;
/// The findings must not wait for a store that is slow.
const STORE_TIMEOUT: Duration = Duration::from_secs(2);
const MAX_TEAMS: usize = 10;

pub(in crate::console) async fn show(Extension(context): ContextExtension) -> PageResult {
    let hub = &context.hub;
    let facts = checkup::facts(hub).await;
    let mut findings = facts.run_checks(hub.now());
    findings.retain(|finding| finding.verdict != CheckStatus::Ok);
    findings.sort_by_key(|finding| {
        (finding.verdict != CheckStatus::Failure, CHECKS.iter().position(|(name, ..)| *name == finding.check))
    });
    let problems = if findings.is_empty() {
        Block::Message("Nothing is wrong. Every check of `llmgw ctl doctor` passes.".into(), Tone::Good)
    } else {
        Block::Problems(findings.into_iter().map(problem).collect())
    };
    let links = [("Gateways and every check", GATEWAYS.1), ("Traffic by team", "/console/traffic?by=team")];
    Ok(Page::live(&context, "Overview")
        .with(stats(&facts, &current_activity(hub)))
        .with(problems)
        .with_all(refused_teams(hub).await)
        .with_all(budgets::table(hub))
        .with(Block::Links(links.map(|(text, href)| (text.into(), href.into())).into()))
        .send())
}

fn stats(facts: &CheckupInputs, activity: &Activity) -> Block {
    let known = |figure: String, is_known: bool| if is_known { figure } else { UNKNOWN.into() };
    let healthy = facts.models.iter().filter(|model| model.health >= Health::Idle).count();
    let connected = facts.nodes.iter().filter(|node| node.state == NodeState::Ready).count();
    let has_rates = activity.pickers > 0 && !facts.is_catching_up;
    Block::Stats(vec![
        ("Models healthy", known(part_of(healthy, facts.models.len()), !facts.is_catching_up)),
        ("Nodes connected", part_of(connected, facts.nodes.len())),
        ("Gateways", count(activity.pickers)),
        ("Requests a second", known(rate(activity.total.requests_per_second), has_rates)),
        ("Errors a second", known(rate(activity.total.failures_per_second), has_rates)),
    ])
}

fn problem(finding: Finding) -> Problem {
    let check = CHECKS.iter().find(|(name, ..)| *name == finding.check);
    let (_, area, (page, href)) = check.copied().unwrap_or(("", &finding.check, GATEWAYS));
    let link = |cause| match cause {
        AffectedResource::Model(name) => (format!("Model {name}"), url("/console/model", &[("name", &name)])),
        AffectedResource::Node(name) => (format!("Node {name}"), url("/console/node", &[("name", &name)])),
    };
    let mut links = Vec::from_iter(finding.affected.into_iter().map(link));
    if links.is_empty() {
        links.push((page.into(), href.into()));
    }
    let (severity, tone) =
        if finding.verdict == CheckStatus::Failure { ("Failure", Tone::Bad) } else { ("Warning", Tone::Busy) };
    let (what, detail) = finding.message.split_once(": ").unwrap_or_default();
    let advice = finding.advice.unwrap_or_default();
    Problem { severity, tone, title: format!("{area}: {what}"), detail: detail.into(), advice, links }
}

/// The teams with recently failed or refused requests, if any. Store errors are ignored: a finding reports them.
async fn refused_teams(hub: &Hub) -> Option<Block> {
    let to = now() - now() % MINUTE + MINUTE;
    let filter =
        TrafficFilter { step: MINUTE, from: to - (RECENT_MINUTES + 1) * MINUTE, to, ..TrafficFilter::default() };
    let mut teams = timeout(STORE_TIMEOUT, hub.tenants.store.traffic_by(&filter, Split::Team)).await.ok()?.ok()?;
    teams.retain(|(_, sums)| sums.unserved() > 0);
    let title = format!("Teams with failed or refused requests in the last {RECENT_MINUTES} minutes");
    let link = |team: &str| url("/console/traffic", &[("team", team)]);
    (!teams.is_empty()).then(|| traffic::table(title, Split::Team, teams, MAX_TEAMS, &filter, link).into())
}
