//! Computes a change to the tree without applying it, so that it can be written to the store first.

mod accounts;
mod checks;
mod import;
mod manifest;
mod own_keys;
pub mod sign_on;
pub mod teams;

use std::collections::BTreeMap;

pub use accounts::{AccountError, Amendment};
pub(crate) use checks::{limits_error, rule_error};
pub use import::{ImportedKey, ImportedScope, import};
use llmgw_config::Settings;
use llmgw_tenancy::{
    Level, Limits, Millis, Owner, Path, Scope, Secret, TokenRule, TopUp,
    secret::{self, KEY_PREFIX},
};
pub use manifest::apply;
pub use own_keys::PLAYGROUND_KEY;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::{Account, AccountId, Entry, Link, SecretName, Tree};
use crate::entropy::Entropy;

const MAX_SCOPES: usize = 1_000_000;
/// The most secrets that one key may have, including those that overlap after a rotation.
const MAX_SECRETS: usize = 8;
const MAX_TOP_UPS: usize = 16;
const ID_DIGITS: usize = 16;

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum TenancyError {
    #[error("there is no {level} `{0}`{hint}", level = .0.level(), hint = if .0.level() == Level::Org { "; a team, a project or a key needs its whole path" } else { "" })]
    NotFound(Path),
    #[error("there is no {level} `{0}`; create it first, or pass --parents", level = .0.level())]
    NoParent(Path),
    #[error("the {level} `{0}` exists already", level = .0.level())]
    Exists(Path),
    #[error("the {level} `{0}` is not empty; --recursive deletes all that is in it, and revokes its keys", level = .0.level())]
    NotEmpty(Path),
    #[error("`{path}`: {field}: {message}")]
    Invalid { path: Path, field: &'static str, message: String },
    #[error("`{path}` belongs to {owner}; change it there")]
    Owned { path: Path, owner: Owner },
    #[error("`{path}` exists, and belongs to {owner}; set `spec.adopt: true` to take it over")]
    NotAdopted { path: Path, owner: String },
    #[error("there can be at most {MAX_SCOPES} orgs, teams, projects and keys")]
    Full,
    #[error("the backup has no {level} `{0}` to bring back", level = .0.level())]
    NotInBackup(Path),
    #[error("the link has been used, has expired or was never valid")]
    UnknownLink,
    #[error(transparent)]
    Account(#[from] AccountError),
}

/// How a new secret reaches its holder.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub enum Delivery {
    #[default]
    Shown,
    /// The secret is shown by a single-use link that is valid for this many milliseconds.
    LinkForMs(Millis),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Issued {
    Key(String),
    Link {
        token: String,
        expires_at: Millis,
    },
    /// The controller will write the key's new secret into this Kubernetes Secret.
    InSecret(SecretName),
}

/// The edits that an [`Editor`] has staged, with their entries for the audit log.
#[derive(Debug, Clone, Default)]
pub struct Change {
    /// Parents first.
    pub entries: Vec<Entry>,
    pub accounts: Vec<AccountChange>,
    pub audit_events: Vec<AuditEvent>,
}

impl Change {
    /// Whether the change takes away access, now or after an overlap: that of a key, a team or an account.
    pub fn withdraws(&self) -> bool {
        const WITHDRAWALS: [&str; 7] = [
            "key.revoke",
            "key.rotate",
            "key.rule",
            "team.suspend",
            "account.suspend",
            "account.lapse",
            "account.delete",
        ];
        self.audit_events.iter().any(|event| WITHDRAWALS.contains(&event.action.as_str()))
    }

    /// Whether gateways must confirm the change. An account without a project does not concern them.
    pub fn needs_confirmation(&self) -> bool {
        self.withdraws() && !self.entries.is_empty()
    }
}

#[derive(Debug, Clone)]
pub enum AccountChange {
    Put(Box<Account>),
    Remove(AccountId),
}

/// One change, as the audit log records it. It never holds a secret.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct AuditEvent {
    pub action: String,
    pub subject: String,
    pub detail: Value,
}

impl AuditEvent {
    pub fn new(action: impl Into<String>, subject: impl ToString, detail: Value) -> Self {
        Self { action: action.into(), subject: subject.to_string(), detail }
    }
}

/// Stages edits to a [`Tree`]. [`Self::finish`] returns them as one [`Change`].
pub struct Editor<'a> {
    tree: &'a Tree,
    settings: &'a Settings,
    now: Millis,
    entropy: Entropy,
    staged: BTreeMap<Path, Entry>,
    /// In order, so a later change to an account replaces an earlier one.
    accounts: Vec<AccountChange>,
    audit_events: Vec<AuditEvent>,
}

impl<'a> Editor<'a> {
    /// New secrets are derived from `seed`, so it must be secret and never reused.
    pub fn new(tree: &'a Tree, settings: &'a Settings, seed: [u8; 32], now: Millis) -> Self {
        Self {
            tree,
            settings,
            now,
            entropy: Entropy::new(seed),
            staged: BTreeMap::new(),
            accounts: Vec::new(),
            audit_events: Vec::new(),
        }
    }

    pub fn finish(self) -> Change {
        Change {
            entries: self.staged.into_values().collect(),
            accounts: self.accounts,
            audit_events: self.audit_events,
        }
    }

    /// Adds to the audit log.
    pub fn audit(&mut self, event: AuditEvent) {
        self.audit_events.push(event);
    }

    /// Creates a scope, and its missing ancestors if `parents` is set. A new key has no secret until one is
    /// [issued](Self::issue).
    pub fn create(
        &mut self,
        path: &Path,
        limits: Limits,
        expires_at: Option<Millis>,
        parents: bool,
    ) -> Result<(), TenancyError> {
        if expires_at.is_some_and(|at| at <= self.now || path.level() != Level::Key) {
            return Err(invalid(path, "expires", "is for keys, and must be in the future".into()));
        }
        if let Some(missing) = path.parent().filter(|parent| parents && self.find(parent).is_err()) {
            self.create(&missing, Limits::default(), None, true)?;
        }
        // A Team resource declares all of its team's projects, so none can be added by hand. Keys can be.
        let team = path.parent().filter(|_| path.level() == Level::Project && self.find(path).is_err());
        if let Some(team) = team.and_then(|team| self.find(&team).ok()) {
            refuse_if_owned(team)?;
        }
        self.add(path, limits)?.scope.expires_at = expires_at;
        Ok(())
    }

    /// Adds a scope, without checking who owns its parent.
    fn add(&mut self, path: &Path, limits: Limits) -> Result<&mut Entry, TenancyError> {
        if self.find(path).is_ok() {
            return Err(TenancyError::Exists(path.clone()));
        }
        if self.tree.live_count() + self.staged.len() >= MAX_SCOPES {
            return Err(TenancyError::Full);
        }
        self.check(path, &limits, &Limits::default())?;
        let id_of =
            |parent: Path| self.find(&parent).map(|entry| entry.scope.id).map_err(|_| TenancyError::NoParent(parent));
        let parent = path.parent().map(id_of).transpose()?;
        let detail = json!(limits);
        let scope = Scope::new(self.new_id(), parent, path.clone(), limits);
        Ok(self.stage(Entry::new(scope, self.now), "create", detail))
    }

    /// Deletes a scope, and everything below it if `recursive`. Deleted keys are revoked, and the members of deleted
    /// teams lose their access.
    pub fn delete(&mut self, path: &Path, recursive: bool) -> Result<(), TenancyError> {
        self.find(path)?;
        // A team that is suspended because its Team resource is missing may be deleted by hand, since nothing else
        // would delete it.
        let is_orphan = |entry: &Entry| self.tree.lineage(entry.scope.id).any(|above| above.scope.is_suspended);
        for entry in self.tree.within(path).filter(|entry| !is_orphan(entry)) {
            refuse_if_owned(entry)?;
        }
        if !recursive && self.tree.within(path).nth(1).is_some() {
            return Err(TenancyError::NotEmpty(path.clone()));
        }
        self.remove(path);
        Ok(())
    }

    /// Removes a scope and everything below it, without checking who owns them.
    fn remove(&mut self, path: &Path) {
        for entry in self.tree.within(path) {
            let verb = if entry.scope.path.level() == Level::Key { "revoke" } else { "delete" };
            self.stage(Entry { deleted_at: Some(self.now), link: None, ..entry.clone() }, verb, json!({}));
        }
        if path.level() <= Level::Team {
            self.dismiss_members(path);
        }
    }

    /// Sets the fields that `patch` names, and unsets those that are null in it. The same goes for those under `observe`.
    pub fn patch(&mut self, path: &Path, patch: Map<String, Value>) -> Result<(), TenancyError> {
        let mut fields = fields_of(&self.find(path)?.scope.limits);
        merge(&mut fields, patch);
        let limits =
            serde_json::from_value(fields.into()).map_err(|error| invalid(path, "limits", error.to_string()))?;
        self.set_limits(path, limits)
    }

    /// Raises a budget until `top_up.until`. Team resources do not declare top-ups, so this also works on their scopes.
    pub fn top_up(&mut self, path: &Path, top_up: TopUp) -> Result<(), TenancyError> {
        let mut entry = self.find(path)?.clone();
        entry.scope.top_ups.retain(|earlier| self.now < earlier.until);
        let first_error = if entry.scope.budget(top_up.period, self.now).is_none() {
            format!("it has no {} budget to raise", top_up.period.adjective())
        } else if top_up.until <= self.now || top_up.amount.0 == 0 {
            "needs an amount above 0, and an end in the future".into()
        } else if entry.scope.top_ups.len() >= MAX_TOP_UPS {
            format!("it has {MAX_TOP_UPS} already")
        } else {
            entry.scope.top_ups.push(top_up);
            let until = llmgw_tenancy::instant(top_up.until);
            self.stage(entry, "top-up", json!({"period": top_up.period, "amount": top_up.amount, "until": until}));
            return Ok(());
        };
        Err(invalid(path, "top-up", first_error))
    }

    pub fn end_top_ups(&mut self, path: &Path) -> Result<(), TenancyError> {
        let mut entry = self.find(path)?.clone();
        let ended = std::mem::take(&mut entry.scope.top_ups);
        if ended.iter().any(|top_up| self.now < top_up.until) {
            self.stage(entry, "end-top-ups", json!({}));
        }
        Ok(())
    }

    /// Makes a newly created key accept the JWTs that match `rule`.
    pub fn accept_tokens(&mut self, path: &Path, rule: TokenRule) -> Result<(), TenancyError> {
        let first_error = (path.level() != Level::Key).then(|| "is for keys".into());
        if let Some(why) = first_error.or_else(|| rule_error(&rule, self.settings)) {
            return Err(invalid(path, "token", why));
        }
        self.refuse_if_taken(path, &rule)?;
        let mut entry = self.find(path)?.clone();
        let detail = json!(rule);
        entry.scope.token_rule = Some(rule.into());
        self.stage(entry, "tokens", detail);
        Ok(())
    }

    /// Fails if `rule` overlaps that of another team's key, or equals that of another key in the same team. Rules may
    /// overlap within a team, where the more specific one wins.
    fn refuse_if_taken(&self, path: &Path, rule: &TokenRule) -> Result<(), TenancyError> {
        let competes = |other: &Entry| match other.scope.token_rule.as_deref() {
            Some(other_rule) if other.scope.path.team() != path.team() => other_rule.overlaps(rule),
            other_rule => other_rule == Some(rule) && other.scope.path != *path,
        };
        let mut rivals = self.tree.entries().chain(self.staged.values()).filter(|entry| competes(entry));
        match rivals.find(|rival| self.find(&rival.scope.path).is_ok_and(competes)) {
            Some(rival) => {
                Err(invalid(path, "token", format!("`{}` has a rule for the same tokens", rival.scope.path)))
            }
            None => Ok(()),
        }
    }

    /// Gives a key a new secret. Its older secrets keep working for `overlap`. With a link, that time starts when the
    /// link is claimed.
    pub fn issue(&mut self, path: &Path, delivery: Delivery, overlap: Millis) -> Result<Issued, TenancyError> {
        let mut entry = self.find(path)?.clone();
        if path.level() != Level::Key || entry.scope.expires_at.is_some_and(|at| at <= self.now) {
            return Err(invalid(path, "path", "must name a key that has not expired".into()));
        }
        if entry.scope.token_rule.is_some() {
            return Err(invalid(path, "path", "names a key that takes tokens, and has no secret".into()));
        }
        if let Some(secret) = entry.delivered_in.clone() {
            self.retire_secrets(&mut entry, overlap);
            self.stage(entry, "rotate", json!({"overlapSeconds": overlap / 1000}));
            return Ok(Issued::InSecret(secret));
        }
        let Delivery::LinkForMs(lifetime) = delivery else {
            let verb = if entry.scope.secrets.is_empty() { "issue" } else { "rotate" };
            return Ok(Issued::Key(self.add_secret(entry, overlap, verb)));
        };
        let token = self.token_for(entry.scope.id);
        let expires_at = self.now.saturating_add(lifetime);
        entry.link = Some(Link { token_hash: secret::hash(&token), expires_at, overlap });
        self.stage(entry, "link", json!({"validForSeconds": lifetime / 1000}));
        Ok(Issued::Link { token, expires_at })
    }

    pub fn claim(&mut self, token: &str) -> Result<String, TenancyError> {
        let entry = id_in(token).and_then(|id| self.tree.get(id)).ok_or(TenancyError::UnknownLink)?;
        let link =
            entry.link.as_ref().filter(|link| link.token_hash == secret::hash(token) && self.now < link.expires_at);
        let overlap = link.ok_or(TenancyError::UnknownLink)?.overlap;
        Ok(self.add_secret(entry.clone(), overlap, "claim"))
    }

    fn set_limits(&mut self, path: &Path, limits: Limits) -> Result<(), TenancyError> {
        let entry = self.find(path)?;
        if entry.scope.limits != limits {
            refuse_if_owned(entry)?;
        }
        self.replace_limits(path, limits)
    }

    /// Replaces a scope's limits, without checking who owns the scope.
    fn replace_limits(&mut self, path: &Path, limits: Limits) -> Result<(), TenancyError> {
        let mut entry = self.find(path)?.clone();
        self.check(path, &limits, &entry.scope.limits)?;
        let old = fields_of(&entry.scope.limits);
        let new = fields_of(&limits);
        let changed = old.keys().chain(new.keys()).filter(|field| old.get(*field) != new.get(*field));
        let detail =
            Map::from_iter(changed.map(|field| (field.clone(), json!({"from": old.get(field), "to": new.get(field)}))));
        if !detail.is_empty() {
            entry.scope.limits = limits;
            self.stage(entry, "limits", detail.into());
        }
        Ok(())
    }

    fn add_secret(&mut self, mut entry: Entry, overlap: Millis, verb: &str) -> String {
        let key = format!("{KEY_PREFIX}{}", secret::base62(self.entropy.bytes()));
        self.retire_secrets(&mut entry, overlap);
        let secrets = &mut entry.scope.secrets;
        secrets.drain(..secrets.len().saturating_sub(MAX_SECRETS - 1));
        let mut detail = json!({"prefix": secret::prefix(&key)});
        if !secrets.is_empty() {
            detail["overlapSeconds"] = (overlap / 1000).into();
        }
        secrets.push(Secret { hash: secret::hash(&key), prefix: secret::prefix(&key).into(), expires_at: None });
        self.stage(Entry { link: None, ..entry }, verb, detail);
        key
    }

    /// Makes a key's secrets expire after `overlap`, unless they expire sooner.
    fn retire_secrets(&self, entry: &mut Entry, overlap: Millis) {
        let end = self.now.saturating_add(overlap);
        for old in &mut entry.scope.secrets {
            old.expires_at = Some(old.expires_at.map_or(end, |own| own.min(end)));
        }
        entry.scope.secrets.retain(|old| old.expires_at > Some(self.now));
    }

    fn check(&self, path: &Path, limits: &Limits, old: &Limits) -> Result<(), TenancyError> {
        match limits_error(limits, old, self.settings) {
            Some((field, message)) => Err(invalid(path, field, message)),
            None => Ok(()),
        }
    }

    fn new_id(&mut self) -> i64 {
        self.entropy.bytes().first_chunk().map_or(0, |bytes| i64::from_le_bytes(*bytes) & i64::MAX)
    }

    /// A random token that begins with the id of its scope or account.
    fn token_for(&mut self, id: i64) -> String {
        format!("{id:0ID_DIGITS$x}{}", secret::base62(self.entropy.bytes()))
    }

    fn find(&self, path: &Path) -> Result<&Entry, TenancyError> {
        let entry = self.staged.get(path).or_else(|| self.tree.find(path));
        entry.filter(|entry| entry.deleted_at.is_none()).ok_or_else(|| TenancyError::NotFound(path.clone()))
    }

    fn stage(&mut self, entry: Entry, verb: &str, detail: Value) -> &mut Entry {
        let path = entry.scope.path.clone();
        self.audit(AuditEvent::new(format!("{}.{verb}", path.level()), &path, detail));
        self.staged.entry(path).insert_entry(entry).into_mut()
    }
}

pub(super) fn id_in(token: &str) -> Option<i64> {
    i64::from_str_radix(token.get(..ID_DIGITS)?, 16).ok()
}

fn invalid(path: &Path, field: &'static str, message: String) -> TenancyError {
    TenancyError::Invalid { path: path.clone(), field, message }
}

fn refuse_if_owned(entry: &Entry) -> Result<(), TenancyError> {
    match &entry.scope.owner {
        Some(owner @ Owner::Team(_)) => {
            Err(TenancyError::Owned { path: entry.scope.path.clone(), owner: owner.clone() })
        }
        _ => Ok(()),
    }
}

fn merge(fields: &mut Map<String, Value>, patch: Map<String, Value>) {
    for (name, value) in patch {
        match value {
            Value::Null => {
                fields.shift_remove(&name);
            }
            Value::Object(inner_patch) => {
                let mut inner = fields.get(&name).and_then(Value::as_object).cloned().unwrap_or_default();
                merge(&mut inner, inner_patch);
                fields.insert(name, inner.into());
            }
            value => {
                fields.insert(name, value);
            }
        }
    }
}

fn fields_of(limits: &Limits) -> Map<String, Value> {
    if let Value::Object(fields) = json!(limits) { fields } else { Map::new() }
}
