//! The accounts of people who sign in at the OpenID provider. Their groups decide their team and their role.

use std::collections::BTreeMap;

use llmgw_tenancy::{Limits, Millis, Path};
use serde_json::json;

use super::{AccountChange, AccountError, AuditEvent, Editor, TenancyError};
use crate::tenancy::{Access, Account, AccountId, AccountStatus, GroupMap, Identity, Person};

/// Signs a person in, creating or linking their account if needed, and returns the session's token. `matched_hash` is
/// set if they have also given the password of an existing account with their address.
pub fn sign_in(editor: &mut Editor<'_>, person: &Person, matched_hash: Option<&str>) -> Result<String, TenancyError> {
    let tree = editor.tree;
    let access = GroupMap::new(tree, &editor.settings.console.oidc).access_of(&person.groups);
    if access.is_empty() {
        return Err(AccountError::NoAccess.into());
    }
    let known = tree.accounts.with_identity(&person.issuer, &person.subject);
    let account = match (known, tree.accounts.find(&person.email)) {
        (Some(known), _) => known.clone(),
        (None, None) => create(editor, person)?,
        // Anyone could have signed up with this address, so the pending account is deleted and not linked.
        (None, Some(pending)) if pending.status == AccountStatus::Pending => {
            editor.audit(AuditEvent::new(
                "account.delete",
                &pending.email,
                json!({"because": "its address has signed in"}),
            ));
            editor.accounts.push(AccountChange::Remove(pending.id));
            create(editor, person)?
        }
        (None, Some(existing)) => {
            let has_password = existing.identity.is_none() && matched_hash == Some(&existing.password_hash);
            if !(person.is_email_verified && has_password) {
                return Err(AccountError::NeedsLink(person.email.clone()).into());
            }
            link(editor, existing.clone(), &person.issuer, &person.subject)
        }
    };
    let account = follow(editor, account, &access, None)?;
    editor.open_session(account, Millis::MAX)
}

/// Updates each account's team and role from its groups. `groups_of` returns `None` if the groups are unknown, and the
/// account is then left alone.
///
/// Returns the accounts that could not be moved, each with the reason. They are marked as lapsed, and do not block the
/// others.
pub fn follow_groups<'g>(
    editor: &mut Editor<'_>,
    groups_of: impl Fn(&Identity) -> Option<&'g [String]>,
) -> BTreeMap<String, String> {
    let tree = editor.tree;
    let map = GroupMap::new(tree, &editor.settings.console.oidc);
    let mut problems = BTreeMap::new();
    for account in tree.accounts.all() {
        let Some(groups) = account.identity.as_ref().and_then(&groups_of) else { continue };
        if let Err(error) = follow(editor, account.clone(), &map.access_of(groups), None) {
            problems.insert(account.email.to_string(), error.to_string());
            set_lapsed(editor, account.clone(), true);
        }
    }
    problems
}

/// Moves someone to another of the teams that their groups give them, which revokes their keys.
pub fn choose_team(editor: &mut Editor<'_>, id: AccountId, groups: &[String], team: &Path) -> Result<(), TenancyError> {
    let account = editor.active(id)?;
    let access = GroupMap::new(editor.tree, &editor.settings.console.oidc).access_of(groups);
    if !access.teams.contains_key(team) {
        return Err(AccountError::Forbidden("none of your groups gives you that team").into());
    }
    // Moving to another team and back would give the user a new project, and so remove the limits on this one.
    if editor.tree.project_of(&account).is_some_and(|project| project.scope.limits != Limits::default()) {
        return Err(
            AccountError::Forbidden("you have limits of your own in this team; ask its admin to lift them").into()
        );
    }
    follow(editor, account, &access, Some(team))?;
    Ok(())
}

/// Links an account to an OpenID subject. Its password and sessions end, since they would bypass the provider.
pub(super) fn link(editor: &mut Editor<'_>, mut account: Account, issuer: &str, subject: &str) -> Account {
    // A different subject at the same provider is a different person, so the previous holder's keys are revoked.
    if account.identity.as_ref().is_some_and(|earlier| earlier.issuer == issuer) {
        editor.leave_team(&mut account);
    }
    let identity = Identity { issuer: issuer.into(), subject: subject.into(), has_lapsed: account.has_lapsed() };
    let linked = Account { identity: Some(identity), password_hash: String::new(), sessions: Vec::new(), ..account };
    editor.stage_account(linked.clone(), "link", json!({"issuer": issuer, "subject": subject}));
    linked
}

fn create(editor: &mut Editor<'_>, person: &Person) -> Result<Account, AccountError> {
    let identity = Identity { issuer: person.issuer.clone(), subject: person.subject.clone(), has_lapsed: false };
    let blank = editor.blank_account(person.email.clone())?;
    let account = Account { status: AccountStatus::Active, identity: Some(identity), ..blank };
    editor.stage_account(account.clone(), "create", json!({"issuer": person.issuer, "subject": person.subject}));
    Ok(account)
}

/// Gives the account the team and the role that `access` grants. Changes nothing if it fails.
fn follow(
    editor: &mut Editor<'_>,
    account: Account,
    access: &Access<'_>,
    wanted_team: Option<&Path>,
) -> Result<Account, TenancyError> {
    // The account's keys are suspended and not revoked, so that a mistake at the provider can be undone.
    if access.is_empty() {
        return Ok(set_lapsed(editor, account, true));
    }
    let current_team = editor.tree.team_of(&account).map(|team| &team.scope.path);
    let (team, role) = access.place(wanted_team.or(current_team));
    if let Some(team) = team.filter(|_| team != current_team) {
        let project = Path::below(Some(team), account.email.text()).map_err(AccountError::InvalidChange)?;
        if editor.find(&project).is_ok() {
            return Err(TenancyError::Exists(project));
        }
    }
    let mut account = set_lapsed(editor, account, false);
    if (team, role) == (current_team, account.role) {
        return Ok(account);
    }
    if team.is_none() {
        editor.leave_team(&mut account);
    }
    editor.assign(account, team, role, "assign")
}

pub(super) fn set_lapsed(editor: &mut Editor<'_>, mut account: Account, has_lapsed: bool) -> Account {
    let Some(identity) = account.identity.as_mut().filter(|identity| identity.has_lapsed != has_lapsed) else {
        return account;
    };
    identity.has_lapsed = has_lapsed;
    account.sessions.clear();
    editor.lock_or_unlock_keys(&account);
    editor.stage_account(account.clone(), if has_lapsed { "lapse" } else { "renew" }, json!({}));
    account
}
