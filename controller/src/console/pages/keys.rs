//! A person's own keys, limits and spend.

use std::collections::HashMap;

use axum::Extension;
use llmgw_controller_core::tenancy::{Entry, Spending, Tree};
use llmgw_tenancy::{Amount, Millis, Path, Period, ScopeId};
use serde::Deserialize;

use super::{
    ContextExtension, MAX_ROWS, Posted, accounts::first_team_advice, budgets, landing::routes_for, limits, sign_on,
};
use crate::{
    console::{
        blocks::{Block, Button, Cell, Field, Form, Table},
        formatting::{NOTHING, ago, date, exact_money, money},
        guard::RequestContext,
        page::{Page, PageResult, done},
    },
    error::ApiError,
    state::tenants::now,
    tenancy::scope_state,
};

const NO_LIMIT: &str = "No limit";
const DAY: Millis = 86_400_000;
const LIFETIMES: [(&str, &str); 4] = [("90", "In 90 days"), ("7", "In 7 days"), ("365", "In a year"), ("0", "Never")];

#[derive(Deserialize)]
pub(in crate::console) struct NewKey {
    name: String,
    /// The key's lifetime. With 0, it never expires.
    days: u16,
}

#[derive(Deserialize)]
pub(in crate::console) struct Revocation {
    path: Path,
}

pub(in crate::console) async fn show(Extension(context): ContextExtension) -> PageResult {
    Ok(page(&context, None, None).await?.send())
}

/// Creates a key. Its secret is shown only in this response.
pub(in crate::console) async fn create(Extension(context): ContextExtension, form: Posted<NewKey>) -> PageResult {
    let input = form?.0;
    let me = context.me()?.id;
    let expires_at = (input.days > 0).then(|| now() + Millis::from(input.days) * DAY);
    Ok(match context.edit(|editor| editor.create_own_key(me, &input.name, expires_at)).await {
        Ok(secret) => page(&context, Some(secret), None).await?.send(),
        Err(error) => page(&context, None, Some(&input)).await?.refused(&error),
    })
}

pub(in crate::console) async fn revoke(Extension(context): ContextExtension, form: Posted<Revocation>) -> PageResult {
    let Revocation { path } = form?.0;
    let me = context.me()?;
    context.edit(|editor| editor.revoke_as(me.id, &path)).await?;
    let own_project = context.hub.tenants.read(|tree, _| tree.project_of(me).map(|project| project.scope.path.clone()));
    Ok(match path.parent().filter(|project| Some(project) != own_project.as_ref()) {
        Some(project) => done("/console/usage", &[("under", project.text())], "revoke"),
        None => done("/console/keys", &[], "revoke"),
    })
}

async fn page<'a>(
    context: &'a RequestContext,
    secret: Option<String>,
    input: Option<&NewKey>,
) -> Result<Page<'a>, ApiError> {
    let me = context.me()?;
    let tenants = &context.hub.tenants;
    let mut page = Page::new(context, "Your keys");
    let Some(project) = tenants.read(|tree, _| tree.project_of(me).map(|project| project.scope.clone())) else {
        let advice = "You are in no team, so you can have no keys and cannot chat. An operator can put you in one, under Accounts.";
        return Ok(page.with(Block::Note(advice.into())).with_all(tenants.read(|tree, _| first_team_advice(tree))));
    };
    let team = project.path.parent().unwrap_or_else(|| project.path.clone());
    page.lead = Some(format!("You are in the team {team}."));
    // A newly created key's secret must be shown even if this query fails.
    let last_uses = tenants.store.last_uses(Some(project.id)).await.unwrap_or_default();
    let (stats, keys) = tenants.read(|tree, spending| {
        let [today, month] = Period::BOTH.map(|period| money(spending.during(project.id, period, now())));
        let stats = Block::Stats(vec![("Spent today", today), ("Spent this month", month)]);
        (stats, table(tree, spending, &project.path, &last_uses, true))
    });
    let (name, days) = input.map_or(("", "90".into()), |input| (&input.name, input.days.to_string()));
    let name = Field { is_required: true, ..Field::text("name", "Name", name) };
    let form =
        Form::post("/console/keys", vec![name, Field::choice("days", "Expires", &days, LIFETIMES)], "Create key");
    let models = Vec::from_iter(routes_for(context).into_iter().map(|route| format!("`{}`", route.served_name)));
    let models = if models.is_empty() { "none".into() } else { models.join(", ") };
    let note = format!("All limits hold at once. Days and months are in UTC. Your models: {models}.");
    Ok(page
        .with_all(secret.map(Block::Secret))
        .with_all(budgets::notices(&context.hub, &project.path))
        .with(stats)
        .with(keys)
        .with(form.titled("New key"))
        .with(limits::table(&context.hub, &project).await)
        .with(Block::Note(note))
        .with_all(sign_on::team_form(context, &team).await))
}

/// The keys of a project.
pub(super) fn table(
    tree: &Tree,
    spending: &Spending,
    project: &Path,
    last_uses: &HashMap<ScopeId, Millis>,
    may_revoke: bool,
) -> Table {
    let now = now();
    let row = |key: &Entry| {
        let scope = &key.scope;
        let name = key.scope.path.name();
        let is_playground = tree.is_playground_key(&scope.path);
        let secret = match scope.secrets.last() {
            _ if is_playground => Cell::text("For the chat page"),
            Some(secret) => Cell::Code(format!("{}…", secret.prefix)),
            None => Cell::maybe(scope.token_rule.as_ref().map(|rule| format!("Tokens of {}", rule.issuer))),
        };
        let revoke = Button {
            label: "Revoke",
            action: "/console/keys/revoke",
            values: vec![("path", scope.path.to_string())],
            question: Some(format!("Revoke the key {name}? It stops working at once, for good.")),
        };
        vec![
            Cell::text(name),
            secret,
            Cell::state(scope_state(tree, key, now)),
            Cell::text(scope.expires_at.map_or("Never".into(), date)),
            Cell::maybe(last_uses.get(&scope.id).map(|at| ago(*at, now))),
            Cell::Number(money(spending.during(scope.id, Period::Month, now))),
            match key.resource() {
                Some(resource) => Cell::text(format!("In the Team {resource}")),
                None if is_playground || !may_revoke => Cell::text(NOTHING),
                None => Cell::Button(revoke),
            },
        ]
    };
    let headings = ["Name", "Secret", "State", "Expires", "Last used", "This month", ""];
    Table::new("Keys", &headings, tree.within(project).skip(1).take(MAX_ROWS).map(row), "No keys yet.")
}

pub(super) fn budget_cell(spent: Amount, budget: Option<Amount>) -> Cell {
    let Some(budget) = budget else { return Cell::text(NO_LIMIT) };
    let share = if budget.0 == 0 { 1.0 } else { spent.0 as f64 / budget.0 as f64 };
    Cell::Meter(share, format!("{} of {}", money(spent), exact_money(budget)))
}
