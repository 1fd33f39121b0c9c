//! The gateways, the certificates, and every check of `ctl doctor`.

use axum::Extension;
use llmgw_controller_core::checkup::{CheckStatus, Finding};
use llmgw_proto::v1::PickerStats;

use super::{ContextExtension, MAX_ROWS};
use crate::{
    console::{
        blocks::{Cell, Table, Tone},
        formatting::{count, date, sentence},
        page::{Page, PageResult},
    },
    insight::checkup,
};

pub(in crate::console) async fn show(Extension(context): ContextExtension) -> PageResult {
    let facts = checkup::facts(&context.hub).await;
    let picker_stats = context.hub.insight.picker_stats();
    let headings = ["Picker", "Version", "Envoy", "Redis", "Usage waiting", "Engines out of rotation"];
    let gateways = Table::new(
        "",
        &headings,
        picker_stats.iter().map(|stats| gateway_row(stats)),
        "No gateway reports to the controller.",
    );
    let certificate_row = |(whose, end): &(String, Option<i64>)| {
        vec![Cell::text(whose), Cell::text(end.map_or("Unreadable".into(), |end| date(end.saturating_mul(1000))))]
    };
    let mut certificates = facts.certificates.clone();
    certificates.sort_by_key(|(_, end)| *end);
    let certificates = certificates.iter().take(MAX_ROWS).map(certificate_row);
    let checks = facts.run_checks(context.hub.now()).into_iter().map(check_row);
    Ok(Page::live(&context, "Gateways")
        .with(gateways)
        .with(Table::new("Every check", &["Check", "Verdict", "Finding"], checks, ""))
        .with(Table::new("Certificates", &["Whose", "Ends"], certificates, "None is in use."))
        .send())
}

fn gateway_row(stats: &PickerStats) -> Vec<Cell> {
    let envoy = match &stats.envoy_versions[..] {
        _ if stats.is_extension => Cell::text("Another gateway's"),
        [] => Cell::Badge("Not connected".into(), Tone::Bad),
        versions => Cell::text(versions.join(", ")),
    };
    let redis = match stats.reaches_redis {
        Some(true) => Cell::Badge("Reached".into(), Tone::Good),
        Some(false) => Cell::state("Unreachable"),
        None => Cell::text("Not in use"),
    };
    let ejected = stats.endpoints.iter().filter(|endpoint| endpoint.is_ejected).count();
    let usage = Cell::Number(format!("{} bytes", count(stats.usage_waiting_bytes)));
    vec![Cell::text(&stats.picker_name), Cell::text(&stats.version), envoy, redis, usage, Cell::count(ejected)]
}

fn check_row(finding: Finding) -> Vec<Cell> {
    let verdict = match finding.verdict {
        CheckStatus::Ok => Cell::Badge("OK".into(), Tone::Good),
        CheckStatus::Warning => Cell::Badge("Warning".into(), Tone::Busy),
        CheckStatus::Failure => Cell::Badge("Failure".into(), Tone::Bad),
    };
    vec![Cell::text(&finding.check), verdict, Cell::Prose(sentence(&finding.message))]
}
