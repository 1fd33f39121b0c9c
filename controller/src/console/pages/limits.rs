//! The table of every limit that applies to a person's keys, and of how much of each is left.

use std::collections::HashMap;

use llmgw_controller_core::tenancy::{Spending, Tree};
use llmgw_proto::v1::LimitUse;
use llmgw_tenancy::{Amount, Level, Period, Scope, ScopeId};

use super::keys::budget_cell;
use crate::{
    console::{
        blocks::{Cell, Table},
        formatting::{NOTHING, UNKNOWN, count, exact_money, money, time},
    },
    hub::Hub,
    insight::limit_uses,
    state::tenants::now,
};

pub(super) async fn table(hub: &Hub, project: &Scope) -> Table {
    let scopes = hub.tenants.read(|tree, _| applicable_scopes(tree, project));
    let has_counts = |scope: &&Scope| {
        [scope.limits.enforced(), scope.limits.observe]
            .iter()
            .any(|quota| quota.rpm.or(quota.tpm).or(quota.concurrency).is_some())
    };
    let counted = Vec::from_iter(scopes.iter().filter(has_counts).map(|scope| scope.id));
    let uses = if counted.is_empty() { None } else { limit_uses(hub, &counted).await };
    let rows: Vec<_> = hub
        .tenants
        .read(|_, spending| scopes.iter().flat_map(|scope| rows_of(scope, spending, uses.as_ref())).collect());
    Table::new("Limits", &["Limit", "Binds", "Shared with", "Used", "Left"], rows, "No limit binds your keys.")
}

/// The scopes whose limits apply: from the org down to the project, and then each of its keys.
fn applicable_scopes(tree: &Tree, project: &Scope) -> Vec<Scope> {
    let mut scopes = Vec::from_iter(tree.lineage(project.id).map(|entry| entry.scope.clone()));
    scopes.reverse();
    scopes.extend(tree.within(&project.path).skip(1).map(|entry| entry.scope.clone()));
    scopes
}

fn rows_of(scope: &Scope, spending: &Spending, uses: Option<&HashMap<ScopeId, LimitUse>>) -> Vec<Vec<Cell>> {
    let limits = &scope.limits;
    let level = scope.path.level();
    let row = |name: &str, [used, left]: [Cell; 2]| {
        let binds =
            if level == Level::Key { Cell::Code(scope.path.name().into()) } else { Cell::text("All your keys") };
        let shared = ["The organisation", "Your team", "Nobody", "Nobody"][level as usize];
        vec![Cell::text(name), binds, Cell::text(shared), used, left]
    };
    let used = uses.and_then(|uses| uses.get(&scope.id));
    let mut rows = Vec::new();
    for (quota, kind) in [(limits.enforced(), ""), (limits.observe, ", only observed")] {
        for (name, limit, used) in [
            ("Requests a minute", quota.rpm, used.map(|used| used.requests)),
            ("Tokens a minute", quota.tpm, used.map(|used| used.tokens)),
            ("Open requests", quota.concurrency, used.map(|used| used.open_requests)),
        ] {
            rows.extend(limit.map(|limit| row(&format!("{name}{kind}"), count_cells(limit, used))));
        }
    }
    for used in scope.budget_uses(now(), |period| spending.during(scope.id, period, now())) {
        let name = if used.period == Period::Day { "Daily budget" } else { "Monthly budget" };
        let top_ups = scope.top_ups.iter().filter(|top_up| top_up.period == used.period && now() < top_up.until);
        let name = match top_ups.map(|top_up| top_up.until).min() {
            _ if !used.is_enforced => format!("{name}, only observed"),
            Some(until) => format!("{name}, topped up until {}", time(until)),
            None => name.into(),
        };
        rows.push(row(&name, budget_cells(used.budget, used.spent, level)));
    }
    if let Some(models) = &limits.models {
        let allowed = if models.is_empty() { "None".into() } else { format!("Only {}", models.join(", ")) };
        rows.push(row("Models", [Cell::text(allowed), Cell::Number(NOTHING.into())]));
    }
    rows
}

fn count_cells(limit: u64, used: Option<u64>) -> [Cell; 2] {
    let Some(used) = used else {
        return [Cell::text(format!("{UNKNOWN}, of {}", count(limit))), Cell::Number(UNKNOWN.into())];
    };
    let meter = Cell::Meter(used as f64 / limit.max(1) as f64, format!("{} of {}", count(used), count(limit)));
    [meter, Cell::count(limit.saturating_sub(used))]
}

fn budget_cells(budget: Amount, spent: Amount, level: Level) -> [Cell; 2] {
    let left = Amount(budget.0.saturating_sub(spent.0).max(0));
    if level > Level::Org {
        return [budget_cell(spent, Some(budget)), Cell::Number(money(left))];
    }
    // An org's spend is largely that of other teams, so it is shown only in tenths.
    let tenths_left = (left.0 as f64 / budget.0.max(1) as f64 * 10.0).ceil();
    let meter = Cell::Meter(1.0 - tenths_left / 10.0, format!("of {}", exact_money(budget)));
    [meter, Cell::Number(if left.0 == 0 { money(left) } else { format!("up to {}%", tenths_left * 10.0) })]
}
