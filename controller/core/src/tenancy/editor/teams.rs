//! Makes the tree match Team resources.

use std::collections::BTreeSet;

use llmgw_tenancy::{Level, Limits, Millis, Owner, Path};
use serde_json::json;

use super::{Editor, TenancyError, invalid};
use crate::{
    resources::{Team, TeamScope},
    tenancy::{Entry, Tree},
};

/// How long the previous secret keeps working after a new one is issued for a Kubernetes Secret.
const DELIVERY_OVERLAP: Millis = 86_400_000;

/// Makes the team's part of the tree match the Team resource. Creates the org too, if it is missing.
pub fn apply(editor: &mut Editor<'_>, team: &Team) -> Result<(), TenancyError> {
    let tree = editor.tree;
    let is_in_place = tree.find(&team.path).is_some_and(|own| own.resource() == Some(&team.name));
    if !is_in_place && let Some(old) = team_of(tree, &team.name) {
        let why =
            format!("cannot change from `{}`, since that would revoke every key; make another Team", old.scope.path);
        return Err(invalid(&team.path, "spec.org and spec.name", why));
    }
    if let Some(org) = team.path.parent().filter(|org| editor.find(org).is_err()) {
        editor.create(&org, Limits::default(), None, false)?;
    }
    for declared in &team.scopes {
        take_or_create(editor, team, declared)?;
        editor.replace_limits(&declared.path, declared.limits.clone())?;
        if declared.path.level() == Level::Key {
            set_credentials(editor, declared)?;
        }
    }
    set_groups_and_resume(editor, team)?;
    remove_undeclared(editor, team);
    // Token rules are checked for conflicts last, so that a rule can move from one key to another.
    for TeamScope { path, token_rule, .. } in &team.scopes {
        if let Some(rule) = token_rule.as_ref().filter(|_| editor.staged.contains_key(path)) {
            editor.refuse_if_taken(path, rule)?;
        }
    }
    Ok(())
}

/// Applies only the removals of a Team that [`apply`] refuses, so that a name conflict cannot preserve access.
pub fn apply_withdrawals(editor: &mut Editor<'_>, team: &Team) -> Result<(), TenancyError> {
    let tree = editor.tree;
    let is_own = |entry: &&Entry| entry.resource() == Some(&team.name);
    let Some(current) = tree.find(&team.path).filter(is_own) else { return Ok(()) };
    let mut groups = current.groups.clone();
    groups.members.retain(|group| team.groups.members.contains(group) || team.groups.admins.contains(group));
    groups.admins.retain(|group| team.groups.admins.contains(group));
    if groups != current.groups {
        editor.stage(Entry { groups: groups.clone(), ..current.clone() }, "groups", json!(groups));
    }
    for declared in team.scopes.iter().filter(|scope| scope.path.level() == Level::Key) {
        let Some(key) = tree.find(&declared.path).filter(is_own) else { continue };
        // A changed token rule may be why the Team is refused, so the old rule is removed and the new one is not
        // applied.
        let token_rule = declared.token_rule.clone().filter(|rule| key.scope.token_rule.as_deref() == Some(rule));
        set_credentials(editor, &TeamScope { token_rule, ..declared.clone() })?;
    }
    remove_undeclared(editor, team);
    Ok(())
}

fn remove_undeclared(editor: &mut Editor<'_>, team: &Team) {
    let tree = editor.tree;
    let declared = BTreeSet::from_iter(team.scopes.iter().map(|scope| &scope.path));
    for entry in tree.within(&team.path).filter(|entry| entry.resource().is_some()) {
        if !declared.contains(&entry.scope.path) && editor.find(&entry.scope.path).is_ok() {
            editor.remove(&entry.scope.path);
        }
    }
}

/// Deletes the team of a resource that has been deleted. Its usage stays.
pub fn delete(editor: &mut Editor<'_>, resource: &str) {
    if let Some(team) = team_of(editor.tree, resource) {
        editor.remove(&team.scope.path);
    }
}

/// Suspends the team of a resource that is missing but was not seen to be deleted. Its keys work again if it returns.
pub fn suspend(editor: &mut Editor<'_>, resource: &str) {
    if let Some(mut team) = team_of(editor.tree, resource).filter(|team| !team.scope.is_suspended).cloned() {
        team.scope.is_suspended = true;
        editor.stage(team, "suspend", json!({"because": "its Team resource is missing"}));
    }
}

/// Issues a new secret for a key, and returns it to be written to the key's Kubernetes Secret.
pub fn issue_for_delivery(editor: &mut Editor<'_>, key: &Path) -> Result<String, TenancyError> {
    let entry = editor.find(key)?.clone();
    Ok(editor.add_secret(entry, DELIVERY_OVERLAP, "issue"))
}

fn team_of<'a>(tree: &'a Tree, resource: &str) -> Option<&'a Entry> {
    tree.teams().find(|team| team.resource() == Some(resource))
}

fn take_or_create(editor: &mut Editor<'_>, team: &Team, declared: &TeamScope) -> Result<(), TenancyError> {
    let owner = Some(Owner::Team(team.name.clone()));
    let path = declared.path.clone();
    let Ok(existing) = editor.find(&path) else {
        editor.add(&path, declared.limits.clone())?.scope.owner = owner;
        return Ok(());
    };
    let is_orphan = editor.tree.find(&team.path).is_some_and(|own| own.scope.is_suspended);
    match existing.scope.owner.clone() {
        same if same == owner => Ok(()),
        Some(other @ Owner::Team(_)) if !is_orphan => Err(TenancyError::Owned { path, owner: other }),
        _ if team.adopt => {
            let mut adopted = existing.clone();
            adopted.scope.owner = owner;
            editor.stage(adopted, "adopt", json!({"resource": team.name}));
            Ok(())
        }
        other => {
            Err(TenancyError::NotAdopted { path, owner: other.map_or("`llmgw ctl`".into(), |own| own.to_string()) })
        }
    }
}

fn set_credentials(editor: &mut Editor<'_>, declared: &TeamScope) -> Result<(), TenancyError> {
    let mut key = editor.find(&declared.path)?.clone();
    if key.scope.token_rule.as_deref() == declared.token_rule.as_ref() && key.delivered_in == declared.secret {
        return Ok(());
    }
    // If the key was delivered in a Secret, its secrets end, so that the readers of that Secret lose access. They also
    // end if the key now accepts JWTs.
    let ends_secrets = declared.token_rule.is_some() || key.delivered_in.is_some();
    let withdraws = key.scope.token_rule.is_some() || (ends_secrets && !key.scope.secrets.is_empty());
    if ends_secrets {
        key.scope.secrets.clear();
    }
    key.link = None;
    key.scope.token_rule = declared.token_rule.clone().map(Into::into);
    key.delivered_in = declared.secret.clone();
    let detail = json!({"token": declared.token_rule, "secret": declared.secret});
    editor.stage(key, if withdraws { "rule" } else { "declare" }, detail);
    Ok(())
}

fn set_groups_and_resume(editor: &mut Editor<'_>, team: &Team) -> Result<(), TenancyError> {
    let mut entry = editor.find(&team.path)?.clone();
    if entry.scope.is_suspended {
        entry.scope.is_suspended = false;
        editor.stage(entry.clone(), "resume", json!({}));
    }
    if entry.groups != team.groups {
        editor.stage(Entry { groups: team.groups.clone(), ..entry }, "groups", json!(team.groups));
    }
    Ok(())
}
