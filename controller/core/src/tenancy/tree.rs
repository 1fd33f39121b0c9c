//! The tree of orgs, teams, projects and keys.

use std::{collections::BTreeMap, fmt};

use llmgw_tenancy::{Level, Millis, Owner, Path, Scope, ScopeId, secret::Hash};
use rustc_hash::FxHashMap;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{AccountChange, Accounts, Change};

/// An org, team, project or key, with the state that only the controller needs.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Entry {
    pub scope: Scope,
    pub created_at: Millis,
    /// When the scope was deleted or revoked. The entry is kept, so that its past usage can still be attributed.
    pub deleted_at: Option<Millis>,
    pub link: Option<Link>,
    /// The OpenID groups of a team.
    pub groups: Groups,
    /// The Secret in which a key is delivered.
    pub delivered_in: Option<SecretName>,
}

/// Groups at the OpenID provider. Their people get an account in the team when they first sign in.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Groups {
    /// Groups whose members get the role `member`.
    pub members: Vec<String>,
    /// Groups whose members get the role `team-admin`.
    pub admins: Vec<String>,
}

/// A Secret that the controller writes. Its namespace must have agreed to that.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SecretName {
    /// The Secret's namespace. It needs the RoleBinding `llmgw-team-NAME`, with the name of the Team.
    pub namespace: String,
    /// The Secret's name. The API key is written to its `api-key` entry.
    pub name: String,
}

impl Entry {
    pub fn new(scope: Scope, created_at: Millis) -> Self {
        Self { scope, created_at, deleted_at: None, link: None, groups: Groups::default(), delivered_in: None }
    }

    /// The name of the Team resource that owns the scope, if any.
    pub fn resource(&self) -> Option<&str> {
        match &self.scope.owner {
            Some(Owner::Team(name)) => Some(name),
            _ => None,
        }
    }

    /// Whether `secret` is the key's newest secret, and no rotation has given it an expiry.
    pub fn has_current_secret(&self, secret: &str) -> bool {
        let newest = self.scope.secrets.last();
        newest.is_some_and(|own| own.hash == llmgw_tenancy::secret::hash(secret) && own.expires_at.is_none())
    }
}

impl fmt::Display for SecretName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name)
    }
}

/// A key's unused claim link. The secret is generated only when the link is claimed, so it cannot be stolen earlier.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Link {
    pub token_hash: Hash,
    pub expires_at: Millis,
    /// For how long after the claim the key's older secrets work.
    pub overlap: Millis,
}

/// All scopes, including deleted ones, and all accounts.
#[derive(Debug, Default)]
pub struct Tree {
    pub accounts: Accounts,
    entries: FxHashMap<ScopeId, Entry>,
    live: BTreeMap<Path, ScopeId>,
}

impl Tree {
    pub fn apply(&mut self, change: Change) {
        for entry in change.entries {
            self.put(entry);
        }
        for account in change.accounts {
            match account {
                AccountChange::Put(account) => self.accounts.put(*account),
                AccountChange::Remove(id) => self.accounts.remove(id),
            }
        }
    }

    fn put(&mut self, entry: Entry) {
        let id = entry.scope.id;
        let path = &entry.scope.path;
        if entry.deleted_at.is_none() {
            self.live.insert(path.clone(), id);
        } else if self.live.get(path) == Some(&id) {
            self.live.remove(path);
        }
        self.entries.insert(id, entry);
    }

    pub fn get(&self, id: ScopeId) -> Option<&Entry> {
        self.entries.get(&id)
    }

    pub fn find(&self, path: &Path) -> Option<&Entry> {
        self.get(*self.live.get(path)?)
    }

    /// All entries, including deleted ones, in no particular order.
    pub fn entries(&self) -> impl Iterator<Item = &Entry> {
        self.entries.values()
    }

    /// Whether there is or was a scope of this path.
    pub fn has_had(&self, path: &Path) -> bool {
        self.live.contains_key(path) || self.entries().any(|entry| entry.scope.path == *path)
    }

    /// The live teams, in order of path.
    pub fn teams(&self) -> impl Iterator<Item = &Entry> {
        self.live.iter().filter(|(path, _)| path.level() == Level::Team).filter_map(|(_, id)| self.get(*id))
    }

    /// `top` and the live scopes below it, parents first.
    pub fn within<'a>(&'a self, top: &'a Path) -> impl Iterator<Item = &'a Entry> {
        let near = self.live.range(top..).take_while(|(path, _)| path.text().starts_with(&**top.text()));
        near.filter(|(path, _)| path.is_within(top)).filter_map(|(_, id)| self.get(*id))
    }

    /// Returns the scope `id` and its ancestors, up to its org.
    pub fn lineage(&self, id: ScopeId) -> impl Iterator<Item = &Entry> {
        std::iter::successors(self.get(id), |entry| self.get(entry.scope.parent?)).take(4)
    }

    pub fn live_count(&self) -> usize {
        self.live.len()
    }
}

impl FromIterator<Entry> for Tree {
    fn from_iter<I: IntoIterator<Item = Entry>>(entries: I) -> Self {
        let mut tree = Self::default();
        for entry in entries {
            tree.put(entry);
        }
        tree
    }
}
