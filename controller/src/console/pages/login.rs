//! Signing up, logging in and out, and changing one's password.

use axum::{
    Extension,
    extract::Query,
    response::{IntoResponse, Redirect, Response},
};
use llmgw_controller_core::{
    tenancy::{AccountError, Email},
    throttle::Attempt,
};
use serde::Deserialize;
use tracing::info;

use super::{ContextExtension, Posted};
use crate::{
    actor::logged_in,
    console::{
        blocks::{Block, Field, Form},
        formatting::url,
        guard::RequestContext,
        page::{Page, PageResult, done},
    },
    error::ApiError,
    handler::Params,
    passwords,
};

#[derive(Default, Deserialize)]
#[serde(default)]
pub(in crate::console) struct LoginForm {
    email: String,
    password: String,
    team: String,
    new: String,
    again: String,
    /// The page to return to after the login.
    next: String,
}

pub(in crate::console) async fn login_form(
    Extension(context): ContextExtension,
    query: Params<LoginForm>,
) -> PageResult {
    let Query(LoginForm { next, .. }) = query?;
    Ok(login_page(&context, &LoginForm { next, ..LoginForm::default() }).send())
}

pub(in crate::console) async fn log_in(Extension(context): ContextExtension, form: Posted<LoginForm>) -> PageResult {
    let input = form?.0;
    let attempt = async {
        refuse_without_passwords(&context)?;
        let email: Email = input.email.parse().map_err(ApiError::InvalidInput)?;
        let hash = check_password(&context, &email, &input.password).await?;
        let login = context.hub.tenants.edit(email.text(), |editor| editor.log_in(&email, &hash));
        Ok(login.await?.0)
    };
    Ok(match attempt.await {
        Ok(token) => start_session(&context, &token, &input.next),
        Err(error) => login_page(&context, &input).refused(&error),
    })
}

/// Sets the session cookie and redirects to `next`, or to a default page if `next` is not a console page.
pub(super) fn start_session(context: &RequestContext, token: &str, next: &str) -> Response {
    let is_ours =
        next == "/chat" || (next.starts_with("/console/") && next.bytes().all(|byte| byte.is_ascii_graphic()));
    let sees_everything = logged_in(&context.hub, token).is_some_and(|account| account.role.sees_everything());
    let first_page = if sees_everything { "/console/overview" } else { "/console/keys" };
    (context.cookie(token), Redirect::to(if is_ours { next } else { first_page })).into_response()
}

fn refuse_without_passwords(context: &RequestContext) -> Result<(), ApiError> {
    if context.hub.settings.console.passwords { Ok(()) } else { Err(ApiError::PasswordsOff) }
}

/// Checks a password, subject to throttling, and returns the hash that it matched.
pub(super) async fn check_password(
    context: &RequestContext,
    email: &Email,
    password: &str,
) -> Result<String, ApiError> {
    let hub = &context.hub;
    hub.tenants.loaded().await?;
    let account = hub.tenants.read(|tree, _| tree.accounts.find(email).cloned());
    let hash = account.as_ref().map(|account| account.password_hash.clone()).filter(|hash| !hash.is_empty());
    let target = hash.clone().unwrap_or_else(|| email.to_string());
    let guess = Attempt::Guess(&target, context.address);
    context.throttle(guess)?;
    let is_right = hub.passwords.matches(password.into(), hash).await?;
    let Some(account) = account.filter(|_| is_right) else {
        info!(%email, address = context.address.map(tracing::field::display), "wrong password");
        return Err(AccountError::WrongPassword.into());
    };
    // Only a successful login is refunded to the throttle. Otherwise anyone who signs up could keep the hasher busy.
    account.check_active()?;
    context.throttle(Attempt::Change(account.id))?;
    hub.console.throttle.lock().forgive(guess);
    Ok(account.password_hash)
}

pub(in crate::console) async fn log_out(Extension(context): ContextExtension) -> PageResult {
    let logout = context.hub.tenants.edit(context.me()?.email.text(), |editor| {
        editor.log_out(&context.token);
        Ok(())
    });
    logout.await?;
    Ok((context.cookie(""), done("/", &[], "logout")).into_response())
}

pub(in crate::console) async fn signup_form(Extension(context): ContextExtension) -> PageResult {
    Ok(signup_page(&context, &LoginForm::default())?.send())
}

pub(in crate::console) async fn sign_up(Extension(context): ContextExtension, form: Posted<LoginForm>) -> PageResult {
    let input = form?.0;
    let page = signup_page(&context, &input)?;
    let attempt = async {
        let email: Email = input.email.parse().map_err(ApiError::InvalidInput)?;
        context.throttle(Attempt::Signup(context.address))?;
        let hash = hash_new(&context, &input).await?;
        Ok(context.hub.tenants.edit(email.text(), |editor| editor.sign_up(email.clone(), hash, &input.team)).await?)
    };
    Ok(match attempt.await {
        Ok(_) => done("/console/login", &[], "signup"),
        Err(error) => page.refused(&error),
    })
}

pub(in crate::console) async fn password_form(Extension(context): ContextExtension) -> PageResult {
    Ok(password_page(&context).send())
}

pub(in crate::console) async fn change_password(
    Extension(context): ContextExtension,
    form: Posted<LoginForm>,
) -> PageResult {
    let input = form?.0;
    let email = &context.me()?.email;
    let attempt = async {
        let old = check_password(&context, email, &input.password).await?;
        let new = hash_new(&context, &input).await?;
        let changed = context.edit(|editor| {
            editor.set_password(email, Some(&old), new.clone())?;
            editor.log_in(email, &new)
        });
        changed.await
    };
    Ok(match attempt.await {
        Ok(token) => (context.cookie(&token), done("/console/password", &[], "password")).into_response(),
        Err(error) => password_page(&context).refused(&error),
    })
}

async fn hash_new(context: &RequestContext, input: &LoginForm) -> Result<String, ApiError> {
    if input.new != input.again {
        return Err(ApiError::Invalid("the two passwords differ"));
    }
    Ok(context.hub.passwords.hash(input.new.clone()).await?)
}

/// The login page, with the error of a failed sign-in.
pub(super) fn refused(context: &RequestContext, next: &str, error: &ApiError) -> Response {
    login_page(context, &LoginForm { next: next.into(), ..LoginForm::default() }).refused(error)
}

fn login_page<'a>(context: &'a RequestContext, input: &LoginForm) -> Page<'a> {
    let sign_on = ("Sign in with single sign-on".into(), url("/console/sso", &[("next", &input.next)]));
    let page =
        Page::narrow(context, "Log in").with_all(context.hub.provider.as_ref().map(|_| Block::Links(vec![sign_on])));
    if !context.hub.settings.console.passwords {
        return page;
    }
    let fields = vec![
        email_field(input),
        password_field("password", "Password", "current-password"),
        Field::hidden("next", &input.next),
    ];
    let signup = Block::Links(vec![("Ask for an account".into(), "/console/signup".into())]);
    page.with(Form::post("/console/login", fields, "Log in"))
        .with(Block::Note("If you have forgotten your password, an operator can reset it.".into()))
        .with_all(context.hub.settings.console.signup.then_some(signup))
}

fn signup_page<'a>(context: &'a RequestContext, input: &LoginForm) -> Result<Page<'a>, ApiError> {
    refuse_without_passwords(context)?;
    if !context.hub.settings.console.signup {
        return Err(ApiError::Forbidden("accounts are made by operators here; ask one of them"));
    }
    let team = Field::text("team", "Team", &input.team).hinted("Its admin can approve you. Leave it empty if unsure.");
    let fields = [email_field(input), team].into_iter().chain(new_password_fields("Password")).collect();
    Ok(Page::narrow(context, "Ask for an account").with(Form::post("/console/signup", fields, "Sign up")))
}

fn password_page(context: &RequestContext) -> Page<'_> {
    let current = password_field("password", "Current password", "current-password");
    let fields = [current].into_iter().chain(new_password_fields("New password")).collect();
    Page::narrow(context, "Change your password").with(Form::post("/console/password", fields, "Change password"))
}

fn email_field(input: &LoginForm) -> Field {
    let field = Field::text("email", "Email address", &input.email);
    Field { kind: "email", autocomplete: Some("username"), is_required: true, ..field }
}

pub(super) fn password_field(name: &'static str, label: &'static str, autocomplete: &'static str) -> Field {
    Field { kind: "password", autocomplete: Some(autocomplete), is_required: true, ..Field::text(name, label, "") }
}

fn new_password_fields(label: &'static str) -> [Field; 2] {
    let hint = format!("At least {} characters.", passwords::CHARS.start());
    [password_field("new", label, "new-password").hinted(hint), password_field("again", "Repeat it", "new-password")]
}
