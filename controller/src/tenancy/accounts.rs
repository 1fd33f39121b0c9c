//! The admin API's routes for the console's accounts.

use llmgw_controller_core::{
    api::{AccountPatch, AccountView, ChangeReport, List, NewAccount, PasswordReset, Timestamp},
    tenancy::{Account, Tree},
};
use llmgw_tenancy::secret;

use super::views;
use crate::{
    api_router::ApiCall, error::ApiError, hub::Hub, seed::random_seed, state::tenants::EditOutcome, store::StoreError,
};

const PASSWORD_CHARS: usize = 20;

pub(super) async fn list(ApiCall { hub, actor, .. }: ApiCall) -> Result<List<AccountView>, ApiError> {
    hub.tenants.loaded().await?;
    let tree = &hub.tenants.state.lock().tree;
    let visible =
        tree.accounts.all().filter(|account| actor.account().is_none_or(|me| tree.is_visible_to(account, me)));
    Ok(List { items: visible.map(|account| view(tree, account)).collect() })
}

pub(super) fn view(tree: &Tree, account: &Account) -> AccountView {
    AccountView {
        email: account.email.clone(),
        state: account.state().into(),
        role: account.role,
        team: tree.team_of(account).map(|team| team.scope.path.clone()),
        project: tree.project_of(account).map(|project| project.scope.path.clone()),
        issuer: account.identity.as_ref().map(|identity| identity.issuer.clone()),
        subject: account.identity.as_ref().map(|identity| identity.subject.clone()),
        created_at: Timestamp(account.created_at),
    }
}

pub(super) async fn create(ApiCall { hub, actor, input, .. }: ApiCall<NewAccount>) -> Result<ChangeReport, ApiError> {
    let NewAccount { email, team, role } = input;
    let role = role.unwrap_or_default();
    let (password, hash) = new_password(&hub).await?;
    let ((), edited) =
        hub.tenants.edit(actor.name(), |editor| editor.create_account(email, hash, team.as_ref(), role)).await?;
    Ok(report(&hub, edited, Some(password)))
}

pub(super) async fn patch(ApiCall { hub, actor, input, .. }: ApiCall<AccountPatch>) -> Result<ChangeReport, ApiError> {
    let AccountPatch { email, change } = input;
    let by = actor.account().map(|account| account.id);
    let ((), edited) = hub.tenants.edit(actor.name(), |editor| editor.amend(by, &email, change)).await?;
    Ok(report(&hub, edited, None))
}

pub(super) async fn reset_password(
    ApiCall { hub, actor, input, .. }: ApiCall<PasswordReset>,
) -> Result<ChangeReport, ApiError> {
    let (password, hash) = new_password(&hub).await?;
    let ((), edited) = hub.tenants.edit(actor.name(), |editor| editor.set_password(&input.email, None, hash)).await?;
    Ok(report(&hub, edited, Some(password)))
}

/// Returns a password and its hash. The server generates it, so that nobody types one into a shell.
async fn new_password(hub: &Hub) -> Result<(String, String), ApiError> {
    if !hub.settings.console.passwords {
        return Err(ApiError::PasswordsOff);
    }
    let password: String =
        secret::base62(random_seed().map_err(StoreError::Io)?).chars().take(PASSWORD_CHARS).collect();
    Ok((password.clone(), hub.passwords.hash(password).await?))
}

fn report(hub: &Hub, edited: EditOutcome, password: Option<String>) -> ChangeReport {
    let mut warnings = Vec::new();
    if !hub.settings.console.enabled {
        warnings.push("nobody can log in until `console.enabled` is set".into());
    }
    ChangeReport { password, ..views::change_report(edited, warnings) }
}
