//! The keys that people make and revoke for themselves.

use llmgw_tenancy::{Level, Limits, Millis, Path};

use super::{AccountError, Editor, TenancyError};
use crate::tenancy::{AccountId, Role, Tree};

/// The key with which the console chats on someone's behalf.
pub const PLAYGROUND_KEY: &str = "playground";

impl Tree {
    pub fn is_playground_key(&self, key: &Path) -> bool {
        let holder = |project: Path| {
            self.project_of(self.accounts.find(&project.name().parse().ok()?)?).filter(|own| own.scope.path == project)
        };
        key.name() == PLAYGROUND_KEY && key.parent().and_then(holder).is_some()
    }
}

impl Editor<'_> {
    /// Creates a key in the account's own project, and returns its secret.
    pub fn create_own_key(
        &mut self,
        by: AccountId,
        name: &str,
        expires_at: Option<Millis>,
    ) -> Result<String, TenancyError> {
        let (project, path) = self.own_key(by, name.trim())?;
        let held = self.tree.within(&project).skip(1).filter(|key| key.scope.path.name() != PLAYGROUND_KEY).count();
        let most = self.settings.console.max_keys as usize;
        if path.name() == PLAYGROUND_KEY {
            return Err(
                AccountError::InvalidChange(format!("the name `{PLAYGROUND_KEY}` is kept for the chat page")).into()
            );
        }
        if held >= most {
            return Err(AccountError::InvalidChange(format!("you can hold at most {most} keys")).into());
        }
        self.create(&path, Limits::default(), expires_at, false)?;
        Ok(self.add_secret(self.find(&path)?.clone(), 0, "issue"))
    }

    /// Issues a new secret for the user's playground key, which is created if it is missing. Earlier secrets end at
    /// once.
    pub fn renew_playground_key(&mut self, by: AccountId) -> Result<String, TenancyError> {
        let (_, path) = self.own_key(by, PLAYGROUND_KEY)?;
        if self.find(&path).is_err() {
            self.create(&path, Limits::default(), None, false)?;
        }
        Ok(self.add_secret(self.find(&path)?.clone(), 0, "issue"))
    }

    /// Revokes a key on behalf of the account `by`. Members and viewers may revoke their own keys, team admins their
    /// team's keys, and operators any key.
    pub fn revoke_as(&mut self, by: AccountId, key: &Path) -> Result<(), TenancyError> {
        let by = self.active(by)?;
        let reach = self.tree.team_administered_by(&by).or_else(|| self.tree.project_of(&by));
        let is_reached = by.role == Role::Operator || reach.is_some_and(|top| key.is_within(&top.scope.path));
        if key.level() != Level::Key || !is_reached {
            return Err(AccountError::Forbidden("that is not a key of yours to revoke").into());
        }
        // A revoked playground key would be created again on next use, which would remove any limits that were set on
        // it.
        if self.tree.is_playground_key(key) {
            return Err(AccountError::Forbidden("the chat page's key cannot be revoked here").into());
        }
        self.delete(key, false)
    }

    /// Returns the path of the account's project, and the path that a key called `name` has in it.
    fn own_key(&self, by: AccountId, name: &str) -> Result<(Path, Path), AccountError> {
        let project = self.tree.project_of(&self.active(by)?);
        let project = project.ok_or(AccountError::Forbidden("you are in no team, so you can have no keys"))?;
        let path = &project.scope.path;
        Ok((path.clone(), Path::below(Some(path), name).map_err(AccountError::InvalidChange)?))
    }
}
