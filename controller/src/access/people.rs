//! Refreshes each person's groups from the OpenID provider, and updates their accounts to match.

use std::{
    collections::{HashMap, HashSet},
    time::Duration,
};

use futures_util::{StreamExt, stream};
use llmgw_controller_core::{
    checkup::TaskFailureKind,
    tenancy::{Editor, GroupConfirmation, Identity, sign_on},
};
use llmgw_tenancy::millis;
use tokio::time::sleep;
use tracing::{debug, info};

use crate::{
    hub::Hub,
    oidc::{OidcError, Provider},
    state::tenants::{RegistryError, now},
    store::Subject,
};

/// The actor in the audit log.
const ACTOR: &str = "groups";
const TICK: Duration = Duration::from_secs(5);
const MAX_CONCURRENT_REFRESHES: usize = 8;

pub(super) async fn keep_checking(hub: &Hub) {
    hub.tenants.until_loaded().await;
    let tick = TICK.min(hub.settings.console.oidc.recheck_interval);
    // The two loops are separate, so that a provider that hangs does not delay a change to a Team's groups.
    let ask = async {
        let Some(provider) = &hub.provider else { return };
        loop {
            if !refresh_due_accounts(hub, provider).await.unwrap_or(false) {
                sleep(tick).await;
            }
        }
    };
    let follow = async {
        loop {
            if let Err(error) = follow_groups(hub).await {
                debug!(%error, "accounts cannot follow their groups");
            }
            sleep(tick).await;
        }
    };
    tokio::join!(ask, follow);
}

/// Returns the groups that the OpenID provider last confirmed for this identity, and when it did so.
pub(crate) async fn confirmation_of(
    hub: &Hub,
    identity: &Identity,
) -> Result<Option<GroupConfirmation>, RegistryError> {
    let mut found =
        hub.tenants.use_store(hub.tenants.store.sign_ons(&identity.issuer, Some(&identity.subject))).await?;
    Ok(found.remove(&subject_of(identity)))
}

/// Refreshes the groups of one batch of accounts that are due. Returns true if there were any, since more may be due.
async fn refresh_due_accounts(hub: &Hub, provider: &Provider) -> Result<bool, RegistryError> {
    let tenants = &hub.tenants;
    let issuer = &provider.issuer;
    let interval = millis(hub.settings.console.oidc.recheck_interval);
    let due = tenants.use_store(tenants.store.sign_ons_due(issuer, now() - interval)).await?;
    if due.is_empty() {
        hub.task_failures.set(
            TaskFailureKind::Provider,
            "discovery",
            provider.check().await.err().map(|error| error.to_string()),
        );
        return Ok(false);
    }
    let recheck = |(subject, used): (String, String)| async move {
        let (answer, next_token) = provider.refresh(&subject, &used).await;
        let (groups, failure) = match answer {
            Ok(groups) => (Some(groups), None),
            Err(OidcError::Refused(reason)) => {
                info!(subject, reason, "the provider no longer vouches for this person");
                (Some(Vec::new()), None)
            }
            Err(error) => (None, Some(error.to_string())),
        };
        hub.task_failures.set(TaskFailureKind::Provider, "refresh", failure);
        let subject = (issuer.clone(), subject);
        tenants.use_store(tenants.store.note_recheck(&subject, &used, &next_token, groups.as_deref(), now())).await
    };
    // Every refresh runs to completion, since the provider may have rotated the refresh token.
    let results: Vec<_> = stream::iter(due).map(recheck).buffer_unordered(MAX_CONCURRENT_REFRESHES).collect().await;
    for result in results {
        result?;
    }
    Ok(true)
}

async fn follow_groups(hub: &Hub) -> Result<(), RegistryError> {
    let tenants = &hub.tenants;
    let settings = &hub.settings.console.oidc;
    let _guard = match &hub.provider {
        Some(provider) => Some(provider.update_lock.lock().await),
        None if tenants.read(|tree, _| tree.accounts.all().all(|account| account.identity.is_none())) => return Ok(()),
        None => None,
    };
    let issuer = settings.issuer.as_deref().unwrap_or_default();
    let confirmations = tenants.use_store(tenants.store.sign_ons(issuer, None)).await?;
    report_unchecked(hub, &confirmations);
    // If single sign-on has been turned off, the settings that map groups to access are gone too. Stored groups are
    // then ignored until they expire, which ends the account's access.
    let groups_of = |identity: &Identity| {
        let groups = confirmations.get(&subject_of(identity))?.groups_at(now(), settings)?;
        (hub.provider.is_some() || groups.is_empty()).then_some(groups)
    };
    let follow = |editor: &mut Editor<'_>| Ok(sign_on::follow_groups(editor, groups_of));
    let (problems, change) = tenants.dry_run_edit(follow)?;
    hub.task_failures.set_all(TaskFailureKind::Account, problems);
    if !change.audit_events.is_empty() {
        tenants.edit_without_waiting(ACTOR, follow).await?;
    }

    let subjects: HashSet<Subject> = tenants
        .read(|tree, _| tree.accounts.all().filter_map(|account| account.identity.as_ref()).map(subject_of).collect());
    // The grace period of a subject without a confirmation starts now.
    for unknown in subjects.iter().filter(|subject| !confirmations.contains_key(subject)) {
        tenants.use_store(tenants.store.confirm_sign_on(unknown, None, None, now())).await?;
    }
    for deleted in confirmations.keys().filter(|subject| !subjects.contains(subject)) {
        tenants.use_store(tenants.store.forget_sign_on(deleted)).await?;
    }
    Ok(())
}

/// Reports how many people have access but no refresh token with which to recheck them.
fn report_unchecked(hub: &Hub, confirmations: &HashMap<Subject, GroupConfirmation>) {
    let is_unchecked = |identity: &&Identity| {
        !identity.has_lapsed && confirmations.get(&subject_of(identity)).is_some_and(|known| known.asked_at.is_none())
    };
    let count = hub.tenants.read(|tree, _| {
        tree.accounts.all().filter_map(|account| account.identity.as_ref()).filter(is_unchecked).count()
    });
    hub.task_failures.set(
        TaskFailureKind::UncheckedGroups,
        "accounts without a refresh token",
        (count > 0).then(|| count.to_string()),
    );
}

fn subject_of(identity: &Identity) -> Subject {
    (identity.issuer.clone(), identity.subject.clone())
}
