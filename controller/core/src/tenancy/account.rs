//! People who use the console. Each has a project of their own in their team, for their keys.

use std::{collections::BTreeMap, fmt, str::FromStr};

use llmgw_config::settings::Role;
use llmgw_tenancy::{
    Millis, Path, ScopeId,
    secret::{self, Hash},
};
use rustc_hash::FxHashMap;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{AccountError, Entry, Tree, editor::id_in};

/// An address is also the name of the account's project, so it has the same length limit.
const MAX_EMAIL_CHARS: usize = 63;

pub type AccountId = i64;

/// An email address in lower case. Only ASCII is allowed, so that two cannot look alike.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
pub struct Email(String);

/// Whether an account is waiting for approval, active or suspended.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum AccountStatus {
    Pending,
    Active,
    /// Suspended by a team admin, who can undo it.
    SuspendedByTeam,
    /// Only an operator can undo this suspension.
    Suspended,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Account {
    pub id: AccountId,
    pub email: Email,
    pub role: Role,
    pub status: AccountStatus,
    /// The team that a pending account asked to join.
    pub asked_team: Option<ScopeId>,
    pub project: Option<ScopeId>,
    /// Empty for an account that signs in through OpenID.
    pub password_hash: String,
    /// Set if the user signs in at the OpenID provider. Their groups then decide the account's team and role.
    pub identity: Option<Identity>,
    /// Oldest first.
    pub sessions: Vec<Session>,
    pub created_at: Millis,
}

/// An account's identity at the OpenID provider.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Identity {
    pub issuer: String,
    pub subject: String,
    pub has_lapsed: bool,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Session {
    pub token_hash: Hash,
    pub expires_at: Millis,
}

#[derive(Debug, Default)]
pub struct Accounts {
    by_id: FxHashMap<AccountId, Account>,
    ids: BTreeMap<Email, AccountId>,
}

impl Accounts {
    pub fn put(&mut self, account: Account) {
        self.ids.insert(account.email.clone(), account.id);
        self.by_id.insert(account.id, account);
    }

    pub fn remove(&mut self, id: AccountId) {
        if let Some(account) = self.by_id.remove(&id) {
            self.ids.remove(&account.email);
        }
    }

    pub fn get(&self, id: AccountId) -> Option<&Account> {
        self.by_id.get(&id)
    }

    pub fn find(&self, email: &Email) -> Option<&Account> {
        self.get(*self.ids.get(email)?)
    }

    pub fn with_identity(&self, issuer: &str, subject: &str) -> Option<&Account> {
        let is_match = |identity: &Identity| identity.subject == subject && identity.issuer == issuer;
        self.by_id.values().find(|account| account.identity.as_ref().is_some_and(is_match))
    }

    /// Returns all accounts, in order of email address.
    pub fn all(&self) -> impl Iterator<Item = &Account> {
        self.ids.values().filter_map(|id| self.get(*id))
    }

    /// Returns the active account that has an unexpired session with this token.
    pub fn logged_in(&self, token: &str, now: Millis) -> Option<&Account> {
        let account = self.get(id_in(token)?)?;
        let hash = secret::hash(token);
        let has_session = account.sessions.iter().any(|session| session.token_hash == hash && now < session.expires_at);
        (has_session && account.check_active().is_ok()).then_some(account)
    }
}

impl Tree {
    /// Returns the account's project, unless it has none or the project has been deleted.
    pub fn project_of(&self, account: &Account) -> Option<&Entry> {
        self.get(account.project?).filter(|project| project.deleted_at.is_none())
    }

    /// Returns the account's team, or for a pending account the team that it asked to join.
    pub fn team_of(&self, account: &Account) -> Option<&Entry> {
        let id = self.project_of(account).and_then(|project| project.scope.parent).or(account.asked_team)?;
        self.get(id).filter(|team| team.deleted_at.is_none())
    }

    /// The team that `account` is an admin of.
    pub fn team_administered_by(&self, account: &Account) -> Option<&Entry> {
        self.team_of(account).filter(|_| account.role == Role::TeamAdmin && account.check_active().is_ok())
    }

    /// The root of the subtree that `account` may see: the team for a team admin, and their own project for a member.
    /// `None` if the account may see everything.
    pub fn visible_path_of(&self, account: &Account) -> Result<Option<&Path>, AccountError> {
        if account.role.sees_everything() {
            return Ok(None);
        }
        let top = self.team_administered_by(account).or(self.project_of(account));
        Ok(Some(&top.ok_or(AccountError::Forbidden("you are in no team"))?.scope.path))
    }

    /// Whether the holder of the account `to` may see `account`.
    pub fn is_visible_to(&self, account: &Account, to: &Account) -> bool {
        let own = self.team_administered_by(to).map(|team| team.scope.id);
        to.role.sees_everything() || own.is_some_and(|own| self.team_of(account).is_some_and(|of| of.scope.id == own))
    }
}

impl AccountStatus {
    pub fn name(self) -> &'static str {
        match self {
            Self::Pending => "pending",
            Self::Active => "active",
            Self::SuspendedByTeam | Self::Suspended => "suspended",
        }
    }

    pub fn is_suspended(self) -> bool {
        matches!(self, Self::SuspendedByTeam | Self::Suspended)
    }
}

impl Account {
    pub fn check_active(&self) -> Result<(), AccountError> {
        match self.status {
            AccountStatus::Pending => Err(AccountError::Pending),
            AccountStatus::SuspendedByTeam | AccountStatus::Suspended => Err(AccountError::Suspended),
            AccountStatus::Active if self.has_lapsed() => Err(AccountError::NoAccess),
            AccountStatus::Active => Ok(()),
        }
    }

    /// Whether the OpenID provider no longer lists the user in a group with access, or has not confirmed it in time.
    pub fn has_lapsed(&self) -> bool {
        self.identity.as_ref().is_some_and(|identity| identity.has_lapsed)
    }

    /// Whether the account's keys are disabled.
    pub fn is_locked_out(&self) -> bool {
        self.status.is_suspended() || self.has_lapsed()
    }

    pub fn state(&self) -> &'static str {
        if self.status == AccountStatus::Active && self.has_lapsed() { "lapsed" } else { self.status.name() }
    }
}

impl Email {
    pub fn text(&self) -> &str {
        &self.0
    }
}

impl FromStr for Email {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        let is_part = |part: &str| {
            !part.is_empty() && part.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-_+'".contains(&byte))
        };
        if text.len() > MAX_EMAIL_CHARS
            || !text.split_once('@').is_some_and(|(name, host)| is_part(name) && is_part(host))
        {
            return Err(format!(
                "an email address looks like name@example.com, and has at most {MAX_EMAIL_CHARS} ASCII characters"
            ));
        }
        Ok(Self(text.to_ascii_lowercase()))
    }
}

impl TryFrom<String> for Email {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl fmt::Display for Email {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}
