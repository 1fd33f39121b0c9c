//! Changes to accounts, and who may make them.

use llmgw_tenancy::{Amount, Level, Limits, Millis, Path, secret};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::{AccountChange, AuditEvent, Editor, TenancyError, sign_on};
use crate::tenancy::{Account, AccountId, AccountStatus, Email, Entry, Role, Session, Tree};

const MAX_ACCOUNTS: usize = 100_000;
/// Anyone can sign up, so pending accounts have a lower limit.
const MAX_PENDING: usize = 1000;
const MAX_SESSIONS: usize = 10;
/// The limit that OpenID Connect sets.
const MAX_SUBJECT_BYTES: usize = 255;

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum AccountError {
    #[error("there is no account `{0}`")]
    NotFound(Email),
    #[error("there is an account `{0}` already")]
    Exists(Email),
    #[error("there are too many accounts, or too many that wait for approval; tell an operator")]
    Full,
    #[error("nobody can approve an account yet; an operator must first run `llmgw ctl accounts create`")]
    NotSetUp,
    #[error("the email address or the password is wrong")]
    WrongPassword,
    #[error("the account is waiting for approval")]
    Pending,
    #[error("the account is suspended")]
    Suspended,
    #[error("none of your groups gives you access; ask an operator which group does")]
    NoAccess,
    #[error("there is an account `{0}` already, which is not linked to you")]
    NeedsLink(Email),
    #[error("{0}")]
    Forbidden(&'static str),
    #[error("{0}")]
    InvalidChange(String),
}

/// What can be done to someone's account.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub enum Amendment {
    /// Approves the account. Without `team`, it joins the team that it asked for.
    Approve {
        team: Option<Path>,
        role: Option<Role>,
    },
    /// Sets the account's team or role. Moving it to another team revokes its keys.
    Assign {
        team: Option<Path>,
        role: Option<Role>,
    },
    MonthlyBudget(Option<Amount>),
    /// Confirms that the account is that of this subject at the OpenID provider.
    Link {
        subject: String,
    },
    Suspend,
    Reinstate,
    Delete,
}

impl Editor<'_> {
    /// Creates an account that waits for approval. `team` is what the user typed: a team's path, its name, or nothing.
    pub fn sign_up(&mut self, email: Email, password_hash: String, team: &str) -> Result<(), TenancyError> {
        // Refuse sign-ups while the store is empty, because a backup may be about to be restored into it.
        if self.tree.accounts.all().next().is_none() && self.tree.live_count() == 0 {
            return Err(AccountError::NotSetUp.into());
        }
        if self.tree.accounts.all().filter(|other| other.status == AccountStatus::Pending).count() >= MAX_PENDING {
            return Err(AccountError::Full.into());
        }
        let wanted = team.trim().to_lowercase();
        let is_selected = |entry: &&Entry| {
            let path = &entry.scope.path;
            [&**path.text(), path.name()].iter().any(|text| text.to_lowercase() == wanted)
        };
        let teams = Vec::from_iter(self.tree.teams().filter(is_selected));
        let invalid_change =
            |why| Err(AccountError::InvalidChange(format!("{why}; write ORG/TEAM, or leave it empty")).into());
        let asked = match teams[..] {
            _ if wanted.is_empty() => None,
            [only] => Some(&only.scope),
            [] => return invalid_change("no team has that name"),
            _ => return invalid_change("several teams have that name"),
        };
        let account = Account { asked_team: asked.map(|team| team.id), ..self.new_account(email, password_hash)? };
        self.stage_account(account, "signup", json!({"team": asked.map(|team| &team.path)}));
        Ok(())
    }

    /// Creates an account that needs no approval.
    pub fn create_account(
        &mut self,
        email: Email,
        password_hash: String,
        team: Option<&Path>,
        role: Role,
    ) -> Result<(), TenancyError> {
        let account = Account { status: AccountStatus::Active, ..self.new_account(email, password_hash)? };
        self.assign(account, team, role, "create")?;
        Ok(())
    }

    /// Applies `amendment` on behalf of the account `by`, which is `None` for the holder of the admin token.
    pub fn amend(&mut self, by: Option<AccountId>, email: &Email, amendment: Amendment) -> Result<(), TenancyError> {
        let mut account = self.account(email)?;
        let by = by.map(|id| self.active(id)).transpose()?;
        if let Some(by) = &by {
            self.tree.may_amend(by, &account, &amendment)?;
        }
        let invalid_change = |why: &str| Err(AccountError::InvalidChange(format!("`{email}` {why}")).into());
        let own_team = self.tree.team_of(&account).map(|team| team.scope.path.clone());
        match (amendment, account.status) {
            (Amendment::Approve { team, role }, AccountStatus::Pending) => {
                account.status = AccountStatus::Active;
                account.asked_team = None;
                self.assign(account, team.or(own_team).as_ref(), role.unwrap_or_default(), "approve")?;
                Ok(())
            }
            (Amendment::Approve { .. }, _) => invalid_change("has been approved already"),
            (Amendment::Delete, _) => {
                self.leave_team(&mut account);
                self.audit(AuditEvent::new("account.delete", email, json!({})));
                self.accounts.push(AccountChange::Remove(account.id));
                Ok(())
            }
            (_, AccountStatus::Pending) => invalid_change("is waiting for approval; approve it or delete it"),
            (Amendment::Link { subject }, _) => {
                let Some(issuer) = &self.settings.console.oidc.issuer else {
                    return invalid_change("cannot be linked while `console.oidc` is not set");
                };
                match self.tree.accounts.with_identity(issuer, subject.trim()) {
                    _ if !(1..=MAX_SUBJECT_BYTES).contains(&subject.trim().len()) => {
                        invalid_change("needs the subject that its holder is shown")
                    }
                    Some(other) => invalid_change(&format!("cannot be linked to a subject that `{}` has", other.email)),
                    None => {
                        sign_on::link(self, account, issuer, subject.trim());
                        Ok(())
                    }
                }
            }
            (Amendment::Assign { .. }, _) if account.identity.is_some() => {
                invalid_change("gets its team and its role from its groups; change those at the provider")
            }
            (Amendment::Assign { team, role }, _) => {
                let role = role.unwrap_or(account.role);
                self.assign(account, team.or(own_team).as_ref(), role, "assign")?;
                Ok(())
            }
            (Amendment::MonthlyBudget(budget), _) => match self.tree.project_of(&account) {
                Some(own) => self.patch(&own.scope.path, Map::from_iter([("monthlyBudget".into(), json!(budget))])),
                None => invalid_change("is in no team"),
            },
            (Amendment::Suspend, _) => {
                let is_by_team = by.is_some_and(|by| by.role != Role::Operator);
                self.set_status(
                    account,
                    if is_by_team { AccountStatus::SuspendedByTeam } else { AccountStatus::Suspended },
                );
                Ok(())
            }
            (Amendment::Reinstate, _) => {
                self.set_status(account, AccountStatus::Active);
                Ok(())
            }
        }
    }

    /// Sets a password, and ends all the account's sessions. `old_hash` is the hash that the user's old password was
    /// verified against, or `None` for a reset.
    pub fn set_password(
        &mut self,
        email: &Email,
        old_hash: Option<&str>,
        new_hash: String,
    ) -> Result<(), TenancyError> {
        let account = self.account(email)?;
        if account.identity.is_some() {
            return Err(AccountError::InvalidChange(format!(
                "`{email}` signs in at the provider, and has no password"
            ))
            .into());
        }
        if old_hash.is_some_and(|old| old != account.password_hash) {
            return Err(AccountError::WrongPassword.into());
        }
        let verb = if old_hash.is_some() { "password" } else { "reset" };
        self.stage_account(Account { password_hash: new_hash, sessions: Vec::new(), ..account }, verb, json!({}));
        Ok(())
    }

    /// Opens a session, and returns its token. `matched_hash` is the hash that the password was verified against. The
    /// login fails if the password has changed since.
    pub fn log_in(&mut self, email: &Email, matched_hash: &str) -> Result<String, TenancyError> {
        let account = self.account(email).ok().filter(|account| account.password_hash == matched_hash);
        self.open_session(account.ok_or(AccountError::WrongPassword)?, Millis::MAX)
    }

    /// Opens another session for the user of `token`, such as for `llmgw ctl`. It expires no later than the original.
    pub fn share_session(&mut self, token: &str) -> Result<String, TenancyError> {
        let account =
            self.tree.accounts.logged_in(token, self.now).ok_or(AccountError::Forbidden("the session has ended"))?;
        let session = account.sessions.iter().find(|session| session.token_hash == secret::hash(token));
        self.open_session(account.clone(), session.map_or(self.now, |session| session.expires_at))
    }

    pub(super) fn open_session(&mut self, mut account: Account, latest_end: Millis) -> Result<String, TenancyError> {
        account.check_active()?;
        let token = self.token_for(account.id);
        let lifetime = llmgw_tenancy::millis(self.settings.console.session_ttl);
        let expires_at = self.now.saturating_add(lifetime).min(latest_end);
        account.sessions.retain(|session| self.now < session.expires_at);
        account.sessions.drain(..account.sessions.len().saturating_sub(MAX_SESSIONS - 1));
        account.sessions.push(Session { token_hash: secret::hash(&token), expires_at });
        self.stage_account(account, "login", json!({}));
        Ok(token)
    }

    pub fn log_out(&mut self, token: &str) {
        if let Some(mut account) = self.tree.accounts.logged_in(token, self.now).cloned() {
            account.sessions.retain(|session| session.token_hash != secret::hash(token));
            self.stage_account(account, "logout", json!({}));
        }
    }

    pub(super) fn active(&self, id: AccountId) -> Result<Account, AccountError> {
        let account = self.tree.accounts.get(id).ok_or(AccountError::Forbidden("your account has been deleted"))?;
        account.check_active()?;
        Ok(account.clone())
    }

    /// Ends the access of the members of deleted teams at or below `top`. Operators and viewers keep their role.
    pub(super) fn dismiss_members(&mut self, top: &Path) {
        let tree = self.tree;
        let is_member = |account: &&Account| tree.project_of(account).is_some_and(|own| own.scope.path.is_within(top));
        for account in tree.accounts.all().filter(is_member).filter(|account| !account.role.sees_everything()) {
            // An OpenID account lapses instead of being suspended, because its groups may grant it another team.
            if account.identity.is_some() {
                sign_on::set_lapsed(self, account.clone(), true);
                continue;
            }
            let dismissed = Account {
                status: AccountStatus::Suspended,
                role: Role::Member,
                sessions: Vec::new(),
                ..account.clone()
            };
            self.stage_account(dismissed, "suspend", json!({"because": "its team was deleted"}));
        }
    }

    pub(super) fn assign(
        &mut self,
        mut account: Account,
        team: Option<&Path>,
        role: Role,
        verb: &str,
    ) -> Result<Account, TenancyError> {
        let invalid_change = |why| Err(AccountError::InvalidChange(why).into());
        match team {
            Some(path) if path.level() != Level::Team => {
                return invalid_change(format!("`{path}` is not of the form ORG/TEAM"));
            }
            None if !role.sees_everything() => return invalid_change(format!("`{}` needs a team", account.email)),
            Some(path) if self.tree.project_of(&account).is_none_or(|own| !own.scope.path.is_within(path)) => {
                self.find(path)?;
                let path = Path::below(Some(path), account.email.text()).map_err(AccountError::InvalidChange)?;
                let project = &mut self.add(&path, Limits::default())?.scope;
                project.is_suspended = account.is_locked_out();
                let project = project.id;
                self.leave_team(&mut account);
                account.project = Some(project);
            }
            _ => {}
        }
        account.role = role;
        if self.tree.accounts.get(account.id) != Some(&account) {
            self.stage_account(account.clone(), verb, json!({"role": role, "team": team}));
        }
        Ok(account)
    }

    pub(super) fn leave_team(&mut self, account: &mut Account) {
        if let Some(project) = self.tree.project_of(account) {
            self.remove(&project.scope.path);
        }
        account.project = None;
    }

    fn set_status(&mut self, account: Account, status: AccountStatus) {
        if account.status == status {
            return;
        }
        let account = Account { status, sessions: Vec::new(), ..account };
        self.lock_or_unlock_keys(&account);
        self.stage_account(account, if status.is_suspended() { "suspend" } else { "reinstate" }, json!({}));
    }

    /// Suspends or resumes the account's project to match the account's state.
    pub(super) fn lock_or_unlock_keys(&mut self, account: &Account) {
        let path = self.tree.project_of(account).map(|project| &project.scope.path);
        if let Some(mut project) = path.and_then(|path| self.find(path).ok()).cloned() {
            project.scope.is_suspended = account.is_locked_out();
            self.staged.insert(project.scope.path.clone(), project);
        }
    }

    fn new_account(&mut self, email: Email, password_hash: String) -> Result<Account, AccountError> {
        if self.tree.accounts.find(&email).is_some() {
            return Err(AccountError::Exists(email));
        }
        Ok(Account { password_hash, ..self.blank_account(email)? })
    }

    pub(super) fn blank_account(&mut self, email: Email) -> Result<Account, AccountError> {
        if self.tree.accounts.all().nth(MAX_ACCOUNTS - 1).is_some() {
            return Err(AccountError::Full);
        }
        Ok(Account {
            id: self.new_id(),
            email,
            role: Role::Member,
            status: AccountStatus::Pending,
            asked_team: None,
            project: None,
            password_hash: String::new(),
            identity: None,
            sessions: Vec::new(),
            created_at: self.now,
        })
    }

    /// The account, including the edit that was last staged for it.
    fn account(&self, email: &Email) -> Result<Account, AccountError> {
        match self.accounts.last() {
            Some(AccountChange::Put(staged)) if staged.email == *email => Ok(Account::clone(staged)),
            _ => self.tree.accounts.find(email).cloned().ok_or_else(|| AccountError::NotFound(email.clone())),
        }
    }

    pub(super) fn stage_account(&mut self, account: Account, verb: &str, detail: Value) {
        self.audit(AuditEvent::new(format!("account.{verb}"), &account.email, detail));
        self.accounts.push(AccountChange::Put(account.into()));
    }
}

impl Tree {
    pub fn may_amend(&self, by: &Account, account: &Account, amendment: &Amendment) -> Result<(), AccountError> {
        if !self.is_visible_to(account, by) {
            return Err(AccountError::NotFound(account.email.clone()));
        }
        let is_own_team = |path: &Path| self.team_administered_by(by).is_some_and(|team| team.scope.path == *path);
        let refusal = match (by.role, amendment) {
            (Role::Viewer, _) => "your role can only read",
            // On their own account, operators may change only the team and the budget. This keeps the last operator
            // from locking everyone out.
            (
                Role::Operator,
                Amendment::Assign { role: None | Some(Role::Operator), .. } | Amendment::MonthlyBudget(_),
            ) => {
                return Ok(());
            }
            _ if by.id == account.id => "someone else must do that to your own account",
            (Role::Operator, _) => return Ok(()),
            _ if account.role != Role::Member => "a team admin manages only members",
            _ if account.status == AccountStatus::Suspended => "an operator has suspended this account",
            (_, Amendment::Approve { team, role: None | Some(Role::Member) }) if team.iter().all(is_own_team) => {
                return Ok(());
            }
            (_, Amendment::Suspend | Amendment::Reinstate | Amendment::MonthlyBudget(_)) => return Ok(()),
            (_, Amendment::Delete) if account.status == AccountStatus::Pending => return Ok(()),
            _ => "only an operator can do that",
        };
        Err(AccountError::Forbidden(refusal))
    }
}
