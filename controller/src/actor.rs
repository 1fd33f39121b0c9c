//! Who is calling the admin API, and what each role may ask of it.

use std::sync::Arc;

use axum::{
    Extension,
    extract::{Request, State},
    middleware::Next,
    response::Response,
};
use http::{HeaderMap, Method, header};
use llmgw_controller_core::{
    tenancy::{Account, AccountId, Role},
    throttle::Attempt,
};
use llmgw_tenancy::Path;

use crate::{
    error::ApiError,
    hub::Hub,
    state::tenants::{TenantRegistry, now},
};

#[derive(Clone)]
pub(crate) enum Actor {
    AdminToken,
    /// A person who has logged in with `llmgw ctl login`.
    Person(Arc<Account>),
}

pub(crate) type Acting = Extension<Actor>;

impl Actor {
    /// The caller's name in the audit log.
    pub(crate) fn name(&self) -> &str {
        self.account().map_or("admin", |account| account.email.text())
    }

    pub(crate) fn account(&self) -> Option<&Account> {
        if let Self::Person(account) = self { Some(account) } else { None }
    }

    /// Returns the caller's account id, unless the caller is an operator or has the admin token.
    pub(crate) fn limited_account(&self) -> Option<AccountId> {
        self.account().filter(|account| account.role != Role::Operator).map(|account| account.id)
    }

    pub(crate) fn sees_everything(&self) -> bool {
        self.account().is_none_or(|account| account.role.sees_everything())
    }

    /// Like [`authorize_path`], except that the admin token may see every path.
    pub(crate) fn authorize_path(
        &self,
        tenants: &TenantRegistry,
        under: Option<Path>,
    ) -> Result<Option<Path>, ApiError> {
        match self.account() {
            Some(account) => authorize_path(tenants, account, under),
            None => Ok(under),
        }
    }
}

/// Checks that `account` may see the path `under`, and returns it. If `under` is `None`, returns the highest path that
/// the account may see, or `None` if it may see everything.
pub(crate) fn authorize_path(
    tenants: &TenantRegistry,
    account: &Account,
    under: Option<Path>,
) -> Result<Option<Path>, ApiError> {
    let visible_root = tenants.read(|tree, _| tree.visible_path_of(account).map(|top| top.cloned()))?;
    match (under, visible_root) {
        (Some(under), Some(top)) if !under.is_within(&top) => {
            Err(ApiError::Forbidden("you can see only your own team, or as a member your own keys"))
        }
        (under, visible_root) => Ok(under.or(visible_root)),
    }
}

/// Returns the account that has this session token. While passwords are off, only single sign-on accounts are accepted.
pub(crate) fn logged_in(hub: &Hub, token: &str) -> Option<Account> {
    let account = hub.tenants.read(|tree, _| tree.accounts.logged_in(token, now()).cloned());
    account.filter(|account| hub.settings.console.passwords || account.identity.is_some())
}

pub(crate) fn bearer(headers: &HeaderMap) -> Result<&str, ApiError> {
    let token = headers.get(header::AUTHORIZATION).and_then(|value| value.to_str().ok()?.strip_prefix("Bearer "));
    token.ok_or(ApiError::NoSession)
}

/// Middleware that admits the calls that a person's role allows. Handlers confine members and team admins to their own
/// scopes.
pub(crate) async fn admit_person(
    State(hub): State<Arc<Hub>>,
    mut request: Request,
    next: Next,
) -> Result<Response, ApiError> {
    let token = bearer(request.headers())?;
    hub.tenants.loaded().await?;
    let account = logged_in(&hub, token).ok_or(ApiError::NoSession)?;
    let route = request.uri().path().strip_prefix("/admin/v1/").unwrap_or_default();
    let is_reading = request.method() == Method::GET;
    if account.role < least_role(request.method(), route)? {
        return Err(ApiError::Forbidden("your role does not allow this"));
    }
    if account.role != Role::Operator && !is_reading {
        let admitted = hub.console.throttle.lock().admit(Attempt::Change(account.id), now());
        admitted.map_err(|wait| ApiError::Throttled(wait.as_secs() + 1))?;
    }
    let needs_permit = is_reading && !account.role.sees_everything();
    let _permit = if needs_permit { hub.console.member_reports.acquire().await.ok() } else { None };
    request.extensions_mut().insert(Actor::Person(account.into()));
    Ok(next.run(request).await)
}

fn least_role(method: &Method, route: &str) -> Result<Role, ApiError> {
    Ok(match (method.as_str(), route) {
        // A backup contains every key and password hash, and more people can reach the gateway than the admin port.
        (_, "backup" | "store") => {
            return Err(ApiError::Forbidden(
                "backups and restores need the admin token, on the controller's admin port",
            ));
        }
        ("GET", "scopes" | "limits" | "usage" | "usage/requests" | "requests") => Role::Member,
        ("POST" | "DELETE", "scopes") | (_, "session") => Role::Member,
        ("GET" | "PATCH", "accounts") => Role::TeamAdmin,
        ("GET", _) => Role::Viewer,
        _ => Role::Operator,
    })
}
