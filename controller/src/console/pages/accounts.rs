//! Approving, suspending and moving people.

use axum::{Extension, extract::Query};
use llmgw_controller_core::tenancy::{Account, AccountError, AccountStatus, Amendment, Email, Role, Tree};
use llmgw_tenancy::Period;
use serde::Deserialize;

use super::{ContextExtension, Posted, keys::budget_cell, parse_field, visible_root};
use crate::{
    console::{
        blocks::{Block, Button, Cell, Field, Form, Table, paged},
        formatting::{date, money, url},
        guard::RequestContext,
        page::{Page, PageResult, done},
    },
    error::ApiError,
    handler::Params,
    state::tenants::now,
};

const PER_PAGE: usize = 100;
const PATH: &str = "/console/account";
const ROLES: [&str; 4] = ["Member", "Team admin", "Viewer", "Operator"];

#[derive(Deserialize)]
pub(in crate::console) struct Search {
    #[serde(default)]
    find: String,
    page: Option<usize>,
}

#[derive(Deserialize)]
pub(in crate::console) struct AccountQuery {
    name: Email,
}

#[derive(Deserialize)]
pub(in crate::console) struct AccountForm {
    name: Email,
    act: AccountAction,
    #[serde(default)]
    team: String,
    role: Option<Role>,
    #[serde(default)]
    budget: String,
    #[serde(default)]
    subject: String,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum AccountAction {
    Approve,
    Assign,
    Budget,
    Link,
    Suspend,
    Reinstate,
    Delete,
}

pub(in crate::console) async fn list(Extension(context): ContextExtension, query: Params<Search>) -> PageResult {
    let Query(Search { find, page: number }) = query?;
    let me = context.me()?;
    let team = visible_root(&context)?;
    let wanted = find.trim().to_lowercase();
    let (table, pager) = context.hub.tenants.read(|tree, spending| {
        let is_wanted = |account: &Account| {
            format!("{} {}", account.email, team_of(tree, account).to_lowercase()).contains(&wanted)
        };
        let mut found =
            Vec::from_iter(tree.accounts.all().filter(|account| tree.is_visible_to(account, me) && is_wanted(account)));
        found.sort_by_key(|account| account.status != AccountStatus::Pending);
        let link = |number: &str| url("/console/accounts", &[("find", &find), ("page", number)]);
        let (shown, pager) = paged(found, PER_PAGE, number, link);
        let rows = shown.into_iter().map(|account| {
            let spent = tree.project_of(account).map(|project| spending.during(project.scope.id, Period::Month, now()));
            vec![
                Cell::link(PATH, account.email.text()),
                Cell::state(account.state()),
                Cell::text(team_of(tree, account)),
                Cell::text(ROLES[account.role as usize]),
                Cell::text(date(account.created_at)),
                Cell::number(spent.map(money)),
            ]
        });
        let headings = ["Account", "State", "Team", "Role", "Signed up", "Spent this month"];
        (Table::new("", &headings, rows, "No account matches."), pager)
    });
    let mut page = Page::new(&context, "Accounts");
    page.lead = team.map(|team| format!("The people of {team}, and those who have asked to join it."));
    Ok(page.with(Form::filter(vec![Field::text("find", "Address or team", &find)])).with(table).with_all(pager).send())
}

pub(in crate::console) async fn show(Extension(context): ContextExtension, query: Params<AccountQuery>) -> PageResult {
    Ok(page(&context, &query?.name)?.send())
}

pub(in crate::console) async fn amend(Extension(context): ContextExtension, form: Posted<AccountForm>) -> PageResult {
    let AccountForm { name, act, team, role, budget, subject } = form?.0;
    let me = context.me()?.id;
    let attempt = async {
        let amendment = match act {
            AccountAction::Approve => Amendment::Approve { team: parse_field(&team)?, role },
            AccountAction::Assign => Amendment::Assign { team: parse_field(&team)?, role },
            AccountAction::Budget => Amendment::MonthlyBudget(parse_field(&budget)?),
            AccountAction::Link => Amendment::Link { subject },
            AccountAction::Suspend => Amendment::Suspend,
            AccountAction::Reinstate => Amendment::Reinstate,
            AccountAction::Delete => Amendment::Delete,
        };
        context.edit(|editor| editor.amend(Some(me), &name, amendment)).await
    };
    Ok(match attempt.await {
        Ok(()) if act == AccountAction::Delete => done("/console/accounts", &[], "delete"),
        Ok(()) => done(PATH, &[("name", name.text())], "account"),
        Err(error) => page(&context, &name)?.refused(&error),
    })
}

fn team_of(tree: &Tree, account: &Account) -> String {
    tree.team_of(account).map(|team| team.scope.path.to_string()).unwrap_or_default()
}

fn page<'a>(context: &'a RequestContext, email: &Email) -> Result<Page<'a>, ApiError> {
    let me = context.me()?;
    context.hub.tenants.read(|tree, spending| {
        let account = tree.accounts.find(email).filter(|account| tree.is_visible_to(account, me));
        let account = account.ok_or_else(|| AccountError::NotFound(email.clone()))?;
        let is_pending = account.status == AccountStatus::Pending;
        let project = tree.project_of(account);
        let mut facts = vec![
            ("State", Cell::state(account.state())),
            ("Role", Cell::text(ROLES[account.role as usize])),
            (if is_pending { "Asks to join" } else { "Team" }, Cell::text(team_of(tree, account))),
            ("Signed up", Cell::text(date(account.created_at))),
        ];
        facts.extend(
            account.identity.as_ref().map(|identity| ("Subject at the provider", Cell::Code(identity.subject.clone()))),
        );
        if let Some(scope) = project.map(|project| &project.scope) {
            let spent = spending.during(scope.id, Period::Month, now());
            let href = url("/console/usage", &[("under", scope.path.text())]);
            facts.push(("Monthly budget", budget_cell(spent, scope.budget(Period::Month, now()))));
            facts.push(("Usage and keys", Cell::Link { text: format!("{} this month", money(spent)), href }));
        }
        let warning = "Anyone can sign up with any address. Make sure that its holder has asked, before you approve.";
        Ok(Page::new(context, email.text())
            .with(Block::Facts(facts))
            .with_all(is_pending.then(|| Block::Note(warning.into())))
            .with_all(controls(tree, me, account, context.hub.provider.is_some())))
    })
}

pub(super) fn first_team_advice(tree: &Tree) -> Option<Block> {
    let advice = "There is no team yet. An operator makes one with `llmgw ctl teams create --parents ORG/TEAM`.";
    tree.teams().next().is_none().then(|| Block::Note(advice.into()))
}

/// The forms and buttons that `me` may use on `account`.
fn controls(tree: &Tree, me: &Account, account: &Account, has_provider: bool) -> Vec<Block> {
    let email = account.email.text();
    let is_pending = account.status == AccountStatus::Pending;
    let may = |amendment| tree.may_amend(me, account, &amendment).is_ok();
    let form = |title, act, mut fields: Vec<Field>, submit| {
        fields.extend([Field::hidden("name", email), Field::hidden("act", act)]);
        Form::post(PATH, fields, submit).titled(title)
    };
    let current = team_of(tree, account);
    let is_operator = me.role == Role::Operator;
    let teams = tree.teams().map(|team| (&**team.scope.path.text(), &**team.scope.path.text()));
    let team =
        Field::choice("team", "Team", &current, current.is_empty().then_some(("", "None")).into_iter().chain(teams));
    let role = Field::choice("role", "Role", account.role.name(), Role::ALL.map(Role::name).into_iter().zip(ROLES));
    let mut blocks = Vec::from_iter(first_team_advice(tree));
    if is_pending {
        blocks.push(
            form("Approval", "approve", if is_operator { vec![team, role] } else { Vec::new() }, "Approve").into(),
        );
    } else if account.identity.is_some() {
        blocks.push(Block::Note("This person's groups at the provider decide their team and their role.".into()));
    } else if is_operator {
        // Team and role have separate forms, so that submitting one from a stale page does not revert the other.
        let question =
            (!current.is_empty()).then_some("A move to another team revokes this person's keys, for good. Move?");
        blocks.push(Form { question, ..form("Team", "assign", vec![team], "Move") }.into());
        if me.id != account.id {
            blocks.push(form("Role", "assign", vec![role], "Set role").into());
        }
    }
    if let Some(project) = tree.project_of(account).filter(|_| may(Amendment::MonthlyBudget(None))) {
        let budget = project.scope.limits.monthly_budget.map(|budget| budget.to_string()).unwrap_or_default();
        let field = Field::text("budget", "Amount, or empty for none", &budget);
        blocks.push(form("Monthly budget", "budget", vec![field], "Set budget").into());
    }
    if has_provider && !is_pending && may(Amendment::Link { subject: String::new() }) {
        let hint =
            "The person is shown it when they sign in. Take it only from them, since its holder gets this account.";
        let field = Field { is_required: true, ..Field::text("subject", "Subject", "").hinted(hint) };
        blocks.push(form("Link to single sign-on", "link", vec![field], "Link").into());
    }
    let button = |label, act: &str, effect: Option<&str>| Button {
        label,
        action: PATH,
        values: vec![("name", email.into()), ("act", act.into())],
        question: effect.map(|effect| format!("{label} {email}? {effect}")),
    };
    let mut buttons = Vec::new();
    if account.status == AccountStatus::Active && may(Amendment::Suspend) {
        buttons.push(button("Suspend", "suspend", Some("Its sessions and keys stop working at once.")));
    }
    if account.status.is_suspended() && may(Amendment::Reinstate) {
        buttons.push(button("Reinstate", "reinstate", None));
    }
    if may(Amendment::Delete) {
        buttons.push(button("Delete", "delete", Some("Its keys are revoked for good.")));
    }
    blocks.push(Block::Buttons(buttons));
    blocks
}
