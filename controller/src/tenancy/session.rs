//! The admin API's routes for `llmgw ctl login`, `whoami` and `logout`.

use axum::{Json, extract::State};
use http::HeaderMap;
use llmgw_controller_core::{
    api::{AccountView, Empty, SessionToken, SessionView, Timestamp},
    tenancy::Role,
};
use llmgw_tenancy::secret;

use super::accounts;
use crate::{
    actor::{Acting, bearer, logged_in},
    error::ApiError,
    handler::Shared,
};

/// Issues a session token to `llmgw ctl login`, once a user has typed its code into the console.
pub(crate) async fn redeem(State(hub): Shared, headers: HeaderMap) -> Result<Json<SessionToken>, ApiError> {
    let code = secret::login_code(bearer(&headers)?);
    let approver = hub.console.ctl_logins.take(&code).ok_or(ApiError::LoginPending)?;
    let account = logged_in(&hub, &approver).ok_or(ApiError::NoSession)?;
    let (token, _) = hub.tenants.edit(account.email.text(), |editor| editor.share_session(&approver)).await?;
    Ok(Json(SessionToken { token }))
}

pub(super) async fn show(State(hub): Shared, actor: Acting, headers: HeaderMap) -> Result<Json<SessionView>, ApiError> {
    let email = actor.name().to_owned();
    let Some(account) = actor.account() else {
        return Ok(Json(SessionView { email, role: Role::Operator, team: None, project: None, expires_at: None }));
    };
    let hash = secret::hash(bearer(&headers)?);
    let session = account.sessions.iter().find(|session| session.token_hash == hash);
    let AccountView { role, team, project, .. } = hub.tenants.read(|tree, _| accounts::view(tree, account));
    let expires_at = session.map(|session| Timestamp(session.expires_at));
    Ok(Json(SessionView { email, role, team, project, expires_at }))
}

pub(super) async fn end(State(hub): Shared, actor: Acting, headers: HeaderMap) -> Result<Json<Empty>, ApiError> {
    let token = bearer(&headers)?;
    let logout = hub.tenants.edit(actor.name(), |editor| {
        editor.log_out(token);
        Ok(())
    });
    logout.await?;
    Ok(Json(Empty {}))
}
