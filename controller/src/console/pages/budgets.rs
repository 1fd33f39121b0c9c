//! Notices about budgets that are nearly spent, and about the export of prompts and answers.

use llmgw_controller_core::tenancy::BudgetWarning;
use llmgw_tenancy::{Path, instant};

use crate::{
    console::{
        blocks::{Block, Cell, Table, Tone},
        formatting::{exact_money, money, time, url},
    },
    hub::Hub,
};

const MAX_LISTED: usize = 50;

/// The budget and export notices that apply to the keys at or below `top`.
pub(super) fn notices(hub: &Hub, top: &Path) -> Vec<Block> {
    let warnings = hub.budgets.warnings.lock().clone();
    let binds =
        |warning: &&BudgetWarning| warning.is_enforced && (top.is_within(&warning.path) || warning.path.is_within(top));
    let message = |warning: &BudgetWarning| {
        let resets_at = instant(warning.budget.period.end(warning.budget.start)).unwrap_or_default();
        let tone = if warning.percent == 100 { Tone::Bad } else { Tone::Busy };
        Block::Message(format!("{} It resets at {resets_at}.", warning.sentence()), tone)
    };
    let mut notices = Vec::from_iter(warnings.iter().filter(binds).take(MAX_LISTED).map(message));
    hub.tenants.read(|tree, _| {
        let above = tree.find(top).into_iter().flat_map(|entry| tree.lineage(entry.scope.id).skip(1));
        for scope in above.chain(tree.within(top)).map(|entry| &entry.scope) {
            if let Some(destination) = &scope.limits.export_to {
                let text = format!(
                    "The prompts and answers of the {} {} are exported to `{destination}`.",
                    scope.path.level(),
                    scope.path
                );
                notices.push(Block::Message(text, Tone::Busy));
            }
        }
    });
    notices
}

/// Lists all budget warnings, the most spent first. Returns `None` if there are none.
pub(super) fn table(hub: &Hub) -> Option<Table> {
    let mut warnings = hub.budgets.warnings.lock().clone();
    warnings.sort_by_key(|warning| (std::cmp::Reverse(warning.percent), warning.path.level()));
    let row = |warning: &BudgetWarning| {
        let path = warning.path.to_string();
        let budget = warning.budget;
        let kind = format!("{}{}", budget.period.adjective(), if warning.is_enforced { "" } else { ", observed" });
        vec![
            Cell::Link { href: url("/console/usage", &[("under", &path)]), text: path },
            Cell::text(kind),
            Cell::Number(format!("{}%", warning.percent)),
            Cell::Number(format!("{} of {}", money(warning.spent), exact_money(budget.amount))),
            Cell::Time(time(budget.period.end(budget.start))),
        ]
    };
    let headings = ["Whose", "Budget", "Reached", "Spent", "Resets"];
    (!warnings.is_empty())
        .then(|| Table::new("Budgets that are running out", &headings, warnings.iter().take(MAX_LISTED).map(row), ""))
}
