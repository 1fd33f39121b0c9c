//! Applies later revocations and rotations to a restored tree, so that a restore does not give access back.

use std::collections::{BTreeMap, BTreeSet};

use llmgw_tenancy::{Level, Millis, Path, Scope, ScopeId, Secret};
use serde::Serialize;
use serde_json::json;

use super::{Account, AccountChange, AccountStatus, AuditEvent, Change, Entry, Groups, TenancyError, Tree};

/// The placeholder prefix for a secret that is recovered from a gateway, since gateways do not receive prefixes.
const UNKNOWN_PREFIX: &str = "unknown";

/// The keys whose later changes a restore has kept or undone, for the report to the operator.
#[derive(Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct CarriedOver {
    pub revoked_keys: Vec<Path>,
    pub rotated_keys: Vec<Path>,
    /// The keys that were revoked after the backup, and work again because the operator asked to revive them.
    pub revived_keys: Vec<Path>,
}

/// Builds the [`Change`] that applies later revocations to a restored tree.
pub struct Recovery<'a> {
    older: &'a Tree,
    /// The keys at or below these paths are restored even if they were revoked after the backup.
    revive: &'a [Path],
    now: Millis,
    entries: BTreeMap<ScopeId, Entry>,
    accounts: Vec<AccountChange>,
    audit_events: Vec<AuditEvent>,
    carried: CarriedOver,
}

impl<'a> Recovery<'a> {
    pub fn new(older: &'a Tree, revive: &'a [Path], now: Millis) -> Result<Self, TenancyError> {
        if let Some(unknown) = revive.iter().find(|path| older.find(path).is_none()) {
            return Err(TenancyError::NotInBackup(unknown.clone()));
        }
        Ok(Self {
            older,
            revive,
            now,
            entries: BTreeMap::new(),
            accounts: Vec::new(),
            audit_events: Vec::new(),
            carried: CarriedOver::default(),
        })
    }

    /// Carries revocations over from the store that is being replaced. `deleted_accounts` has the time at which each
    /// address was last deleted.
    ///
    /// Limits, and deleted orgs, teams and projects, are restored as the backup has them, since they give nobody
    /// access.
    pub fn learn_from_store(&mut self, newer: &Tree, deleted_accounts: &BTreeMap<String, Millis>) {
        let personal = BTreeSet::from_iter(self.older.accounts.all().filter_map(|account| account.project));
        for new in newer.entries() {
            let Some(old) = self.older.get(new.scope.id) else {
                // Keep the record of the deletion, in case a newer backup in which the scope still exists is restored
                // later.
                if new.deleted_at.is_some() {
                    self.entries.insert(new.scope.id, new.clone());
                }
                continue;
            };
            let gives_access = old.scope.path.level() == Level::Key || personal.contains(&old.scope.id);
            if old.deleted_at.is_none() && gives_access {
                let Scope { secrets, token_rule, is_suspended, .. } = new.scope.clone();
                let scope = Scope { secrets, token_rule, is_suspended, ..old.scope.clone() };
                self.update(old, Entry { scope, ..new.clone() });
            } else if old.deleted_at.is_none() && old.groups != Groups::default() {
                let groups = if new.deleted_at.is_some() { Groups::default() } else { new.groups.clone() };
                self.update(old, Entry { groups, ..old.clone() });
            }
        }
        for old in self.older.accounts.all() {
            let was_deleted = deleted_accounts.get(old.email.text()).is_some_and(|at| *at >= old.created_at);
            match newer.accounts.get(old.id) {
                Some(new) if new != old => self.keep_account(old, new, newer),
                None if was_deleted => {
                    self.audit_events.push(AuditEvent::new("account.delete", &old.email, json!({})));
                    self.accounts.push(AccountChange::Remove(old.id));
                }
                _ => {}
            }
        }
    }

    /// Takes over the whole state of a gateway that has a later version of the same store.
    ///
    /// `is_newer_here` says whether a path has been changed in the restored tree since. Such paths are left alone.
    pub fn learn_from_gateway(&mut self, mut scopes: Vec<Scope>, is_newer_here: impl Fn(&Path) -> bool) {
        let alive = BTreeSet::from_iter(scopes.iter().map(|scope| scope.id));
        let has_newer_within = |top: &Path| self.older.within(top).any(|entry| is_newer_here(&entry.scope.path));
        let is_gone = |old: &&Entry| {
            old.deleted_at.is_none() && !alive.contains(&old.scope.id) && !has_newer_within(&old.scope.path)
        };
        for old in Vec::from_iter(self.older.entries().filter(is_gone)) {
            self.update(old, Entry { deleted_at: Some(self.now), link: None, ..old.clone() });
        }
        scopes.retain(|scope| !is_newer_here(&scope.path));
        scopes.sort_by_key(|scope| scope.path.level());
        let suspended_accounts = self.older.accounts.all().filter(|account| account.is_locked_out());
        let suspended_projects = BTreeSet::from_iter(suspended_accounts.filter_map(|account| account.project));
        for mut scope in scopes {
            scope.is_suspended |= suspended_projects.contains(&scope.id);
            match self.older.get(scope.id) {
                Some(old) if old.deleted_at.is_none() => {
                    let secrets = with_prefixes(scope.secrets, &old.scope.secrets);
                    let link = old.link.clone().filter(|_| secrets == old.scope.secrets);
                    self.update(old, Entry { scope: Scope { secrets, ..scope }, link, ..old.clone() });
                }
                Some(_) => {}
                None => self.add(Scope { secrets: with_prefixes(scope.secrets, &[]), ..scope }),
            }
        }
        // Gateways do not know about accounts, so suspend each account whose project has been deleted or suspended.
        for account in self.older.accounts.all().filter(|account| account.check_active().is_ok()) {
            let project = account.project.and_then(|id| self.entries.get(&id));
            if project.is_some_and(|project| project.deleted_at.is_some() || project.scope.is_suspended) {
                let suspended = Account { status: AccountStatus::Suspended, sessions: Vec::new(), ..account.clone() };
                self.audit_events.push(AuditEvent::new("account.suspend", &account.email, json!({})));
                self.accounts.push(AccountChange::Put(suspended.into()));
            }
        }
    }

    /// Makes every user log in again, for when the later state of the accounts is unknown.
    pub fn end_sessions(&mut self) {
        let is_changed = |account: &Account, changes: &[AccountChange]| {
            changes.iter().any(|change| matches!(change, AccountChange::Put(changed) if changed.id == account.id))
        };
        for account in self.older.accounts.all() {
            if !account.sessions.is_empty() && !is_changed(account, &self.accounts) {
                self.accounts.push(AccountChange::Put(Account { sessions: Vec::new(), ..account.clone() }.into()));
            }
        }
    }

    pub fn finish(mut self) -> (Change, CarriedOver) {
        let mut entries = Vec::from_iter(self.entries.into_values());
        // Deletions come first, because a new scope may reuse the path of a deleted one.
        entries.sort_by_key(|entry| (entry.deleted_at.is_none(), entry.scope.path.level()));
        self.carried.revoked_keys.sort();
        self.carried.rotated_keys.sort();
        self.carried.revived_keys.sort();
        (Change { entries, accounts: self.accounts, audit_events: self.audit_events }, self.carried)
    }

    fn update(&mut self, old: &Entry, mut new: Entry) {
        let path = &old.scope.path;
        let is_key = path.level() == Level::Key;
        if new.deleted_at.is_some() && self.revive.iter().any(|named| path.is_within(named) || named.is_within(path)) {
            new.deleted_at = None;
            if is_key {
                self.carried.revived_keys.push(path.clone());
            }
        }
        if is_key && new.deleted_at.is_some() {
            self.carried.revoked_keys.push(path.clone());
            self.audit_events.push(AuditEvent::new("key.revoke", path, json!({})));
        } else if is_key && new.scope.secrets != old.scope.secrets {
            self.carried.rotated_keys.push(path.clone());
            self.audit_events.push(AuditEvent::new("key.rotate", path, json!({})));
        }
        if new != *old {
            self.entries.insert(new.scope.id, new);
        }
    }

    /// Adds a scope that the older tree lacks, unless its parent is gone or its path is taken.
    fn add(&mut self, scope: Scope) {
        let is_alive = |id| self.entries.get(&id).or(self.older.get(id)).is_some_and(|own| own.deleted_at.is_none());
        let is_taken = self.older.find(&scope.path).is_some_and(|holder| is_alive(holder.scope.id));
        if !is_taken && scope.parent.is_none_or(is_alive) {
            self.entries.insert(scope.id, Entry::new(scope, self.now));
        }
    }

    /// Keeps an account with its current password, sessions, role and status.
    fn keep_account(&mut self, old: &Account, new: &Account, newer: &Tree) {
        let mut account = new.clone();
        match newer.project_of(new) {
            Some(project) if self.older.get(project.scope.id).is_none() => self.add(project.scope.clone()),
            Some(_) => {}
            None => account.project = old.project,
        }
        self.accounts.push(AccountChange::Put(account.into()));
    }
}

fn with_prefixes(secrets: Vec<Secret>, known: &[Secret]) -> Vec<Secret> {
    let named = |secret: Secret| {
        let prefix = known.iter().find(|own| own.hash == secret.hash).map_or(UNKNOWN_PREFIX, |own| &own.prefix);
        Secret { prefix: prefix.into(), ..secret }
    };
    secrets.into_iter().map(named).collect()
}
