//! The picker's copy of the tenancy tree. Only the controller's updates change it.

use std::sync::Arc;

use llmgw_tenancy::{Millis, Scope, ScopeId, secret::Hash};
use rustc_hash::FxHashMap;

use super::Identity;
use crate::{
    Error,
    jwt::{Claims, RuleIndex, TokenError},
    request::Credentials,
};

/// The orgs, teams, projects and keys, indexed for authentication.
#[derive(Debug, Default)]
pub struct Directory {
    scopes: FxHashMap<ScopeId, Arc<Scope>>,
    keys: FxHashMap<Hash, Arc<Scope>>,
    rules: RuleIndex,
}

impl Directory {
    pub fn insert(&mut self, scope: Scope) {
        self.remove(scope.id);
        let scope = Arc::new(scope);
        self.keys.extend(scope.secrets.iter().map(|secret| (secret.hash, scope.clone())));
        self.rules.insert(&scope);
        self.scopes.insert(scope.id, scope);
    }

    pub fn remove(&mut self, id: ScopeId) {
        let Some(scope) = self.scopes.remove(&id) else { return };
        self.rules.remove(&scope);
        for secret in &scope.secrets {
            self.keys.remove(&secret.hash);
        }
    }

    pub fn contains(&self, id: ScopeId) -> bool {
        self.scopes.contains_key(&id)
    }

    pub fn scopes(&self) -> impl Iterator<Item = &Arc<Scope>> {
        self.scopes.values()
    }

    pub fn secrets(&self) -> usize {
        self.keys.len()
    }

    /// Returns the API key that a JWT with these claims maps to.
    pub fn key_for(&self, issuer: &str, claims: &Claims) -> Result<ScopeId, TokenError> {
        self.rules.find(issuer, claims).map(|key| key.id)
    }

    /// Returns the key that the credentials belong to, even if it has expired or is suspended.
    pub fn key(&self, credentials: &Credentials) -> Option<&Arc<Scope>> {
        match credentials.token_key {
            Some(id) => self.scopes.get(&id),
            None => credentials.hashes.iter().flatten().find_map(|hash| self.keys.get(hash)),
        }
    }

    pub fn identify(&self, credentials: &Credentials, now: Millis) -> Result<Identity, Error> {
        if credentials.hashes == [None; 2] {
            return Err(Error::MissingKey);
        }
        let key = self.key(credentials).ok_or(Error::InvalidKey)?;
        let secret =
            credentials.hashes.iter().flatten().find_map(|hash| key.secrets.iter().find(|secret| secret.hash == *hash));
        let expiries = [key.expires_at, secret.and_then(|secret| secret.expires_at)];
        if expiries.into_iter().flatten().any(|expiry| expiry <= now) {
            return Err(Error::ExpiredKey);
        }
        let parent = |scope: &Scope| scope.parent.and_then(|id| self.scopes.get(&id)).cloned().ok_or(Error::InvalidKey);
        let project = parent(key)?;
        let team = parent(&project)?;
        if project.is_suspended || team.is_suspended {
            return Err(Error::SuspendedKey);
        }
        Ok(Identity { chain: [parent(&team)?, team, project, key.clone()] })
    }
}
