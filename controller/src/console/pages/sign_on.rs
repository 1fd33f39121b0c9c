//! Signing in at the OpenID provider, linking an existing account, and choosing among one's teams.

use axum::{
    Extension,
    extract::Query,
    response::{IntoResponse, Redirect, Response},
};
use llmgw_controller_core::{
    tenancy::{AccountError, GroupMap, Identity, Person, TenancyError, sign_on},
    throttle,
};
use llmgw_tenancy::{Millis, Path, secret};
use serde::{Deserialize, Serialize};
use subtle::ConstantTimeEq;
use tracing::info;

use super::{ContextExtension, Posted, login};
use crate::{
    access::people::confirmation_of,
    console::{
        blocks::{Block, Cell, Field, Form},
        formatting::url,
        guard::RequestContext,
        page::{Page, PageResult, done},
    },
    error::ApiError,
    handler::Params,
    oidc::{Attempt, OidcError, Profile, Provider},
    state::tenants::{RegistryError, now},
};

const CALLBACK_PATH: &str = "/console/sso/callback";
const LINK_PATH: &str = "/console/sso/link";
/// How long a sign-in at the provider may take.
const SIGN_IN_TIMEOUT: Millis = 900_000;
const STALE: ApiError = ApiError::Forbidden("this sign-in is too old, or was begun in another browser; try again");

#[derive(Default, Deserialize)]
#[serde(default)]
pub(in crate::console) struct Parameters {
    /// The page to return to after the login.
    next: String,
    state: String,
    code: String,
    error: String,
    error_description: String,
    password: String,
}

/// The payload of the OAuth `state` parameter, which also carries proof that this browser began the sign-in.
#[derive(Serialize, Deserialize)]
struct SignInState {
    began_at: Millis,
    number: u64,
    asks_consent: bool,
    next: String,
}

#[derive(Deserialize)]
pub(in crate::console) struct TeamForm {
    team: Path,
}

pub(in crate::console) async fn begin(Extension(context): ContextExtension, query: Params<Parameters>) -> PageResult {
    let Query(Parameters { next, .. }) = query?;
    Ok(redirect_to_provider(&context, &next, false)
        .await
        .unwrap_or_else(|error| login::refused(&context, &next, &error)))
}

pub(in crate::console) async fn finish(Extension(context): ContextExtension, query: Params<Parameters>) -> PageResult {
    let Query(parameters) = query?;
    // An authorization code works only once, so the exchange must finish even if the browser disconnects.
    let finished = tokio::spawn(async move {
        handle_callback(&context, parameters).await.unwrap_or_else(|error| login::refused(&context, "", &error))
    });
    Ok(finished.await.map_err(|_| STALE)?)
}

async fn redirect_to_provider(context: &RequestContext, next: &str, asks_consent: bool) -> Result<Response, ApiError> {
    let provider = provider(context)?;
    let state = SignInState { began_at: now(), number: context.hub.new_id(), asks_consent, next: next.into() };
    let id = hex::encode(serde_json::to_vec(&state).unwrap_or_default());
    let attempt = attempt(context, &id);
    let target = provider.begin(&attempt, format!("{}.{id}", provider.derive("state", &attempt)), asks_consent).await?;
    Ok((context.is_new.then(|| context.cookie(&context.token)), Redirect::to(&target)).into_response())
}

async fn handle_callback(context: &RequestContext, parameters: Parameters) -> Result<Response, ApiError> {
    let provider = provider(context)?;
    let (proof, id) = parameters.state.split_once('.').ok_or(STALE)?;
    let attempt = attempt(context, id);
    let is_ours = bool::from(proof.as_bytes().ct_eq(provider.derive("state", &attempt).as_bytes()));
    let state = hex::decode(id).ok().and_then(|json| serde_json::from_slice::<SignInState>(&json).ok());
    let state = state.filter(|state| is_ours && now() - state.began_at < SIGN_IN_TIMEOUT).ok_or(STALE)?;
    if !parameters.error.is_empty() {
        let reason = format!("{:.100} {:.300}", parameters.error, parameters.error_description);
        return Err(OidcError::Refused(reason.trim().into()).into());
    }
    let (profile, refresh_token) = provider.finish(&attempt, parameters.code).await?;
    let person = person_of(provider, profile)?;
    // Some providers issue a refresh token only after a consent prompt. Others would show that prompt at every
    // sign-in, so it is requested only when needed.
    if refresh_token.is_none() && !state.asks_consent && needs_refresh_token(context, provider, &person).await? {
        return redirect_to_provider(context, &state.next, true).await;
    }
    match sign_in(context, &person, refresh_token.as_deref(), None).await {
        Ok(token) => Ok(login::start_session(context, &token, &state.next)),
        Err(ApiError::TenantRegistry(RegistryError::Tenancy(TenancyError::Account(AccountError::NeedsLink(
            email,
        ))))) => {
            info!(%email, subject = person.subject, "someone has signed in whose address has an account that is not linked");
            context.hub.console.unlinked.put(secret::hash(&context.token), (person, refresh_token));
            Ok(Redirect::to(&url(LINK_PATH, &[("next", &state.next)])).into_response())
        }
        Err(error) => Err(error),
    }
}

fn person_of(provider: &Provider, profile: Profile) -> Result<Person, ApiError> {
    let (email, is_email_verified) =
        profile.email().ok_or(ApiError::Forbidden("the provider has not told your email address; tell an operator"))?;
    let email =
        email.parse().map_err(|why| ApiError::InvalidInput(format!("your address cannot be used here: {why}")))?;
    Ok(Person {
        issuer: provider.issuer.clone(),
        subject: profile.subject,
        email,
        is_email_verified,
        groups: profile.groups,
    })
}

async fn needs_refresh_token(context: &RequestContext, provider: &Provider, person: &Person) -> Result<bool, ApiError> {
    let hub = &context.hub;
    let identity = Identity { issuer: person.issuer.clone(), subject: person.subject.clone(), has_lapsed: false };
    let has_one = confirmation_of(hub, &identity).await?.is_some_and(|known| known.asked_at.is_some());
    let has_access = hub
        .tenants
        .read(|tree, _| !GroupMap::new(tree, &hub.settings.console.oidc).access_of(&person.groups).is_empty());
    Ok(has_access && !has_one && provider.wants_offline_access().await)
}

/// Stores the person's groups and refresh token, and signs them in. Returns the session token.
async fn sign_in(
    context: &RequestContext,
    person: &Person,
    refresh_token: Option<&str>,
    matched_hash: Option<&str>,
) -> Result<String, ApiError> {
    let tenants = &context.hub.tenants;
    tenants.loaded().await?;
    let known = tenants.read(|tree, _| tree.accounts.with_identity(&person.issuer, &person.subject).cloned());
    if let Some(account) = &known {
        context.throttle(throttle::Attempt::Change(account.id))?;
    }
    let _guard = provider(context)?.update_lock.lock().await;
    // The groups are stored first, so that a person who has lost their groups loses access even if the sign-in fails.
    let subject = (person.issuer.clone(), person.subject.clone());
    tenants.use_store(tenants.store.confirm_sign_on(&subject, Some(&person.groups), refresh_token, now())).await?;
    let actor = known.as_ref().map_or(&person.email, |account| &account.email).text();
    Ok(tenants.edit_without_waiting(actor, |editor| sign_on::sign_in(editor, person, matched_hash)).await?.0)
}

pub(in crate::console) async fn link_form(
    Extension(context): ContextExtension,
    query: Params<Parameters>,
) -> PageResult {
    let (person, _) = context.hub.console.unlinked.get(&secret::hash(&context.token)).ok_or(STALE)?;
    Ok(link_page(&context, &person, &query?.next).send())
}

pub(in crate::console) async fn link(Extension(context): ContextExtension, form: Posted<Parameters>) -> PageResult {
    let Parameters { password, next, .. } = form?.0;
    let browser = secret::hash(&context.token);
    let (person, refresh_token) = context.hub.console.unlinked.get(&browser).ok_or(STALE)?;
    let linked = async {
        if !can_link_by_password(&context, &person) {
            return Err(ApiError::Forbidden("only an operator can link this account"));
        }
        let hash = login::check_password(&context, &person.email, &password).await?;
        sign_in(&context, &person, refresh_token.as_deref(), Some(&hash)).await
    };
    Ok(match linked.await {
        Ok(token) => {
            context.hub.console.unlinked.take(&browser);
            login::start_session(&context, &token, &next)
        }
        Err(error) => link_page(&context, &person, &next).refused(&error),
    })
}

fn can_link_by_password(context: &RequestContext, person: &Person) -> bool {
    let has_password = context
        .hub
        .tenants
        .read(|tree, _| tree.accounts.find(&person.email).is_some_and(|account| account.identity.is_none()));
    person.is_email_verified && has_password
}

fn link_page<'a>(context: &'a RequestContext, person: &Person, next: &str) -> Page<'a> {
    let fields =
        vec![login::password_field("password", "Its password", "current-password"), Field::hidden("next", next)];
    let by_password = can_link_by_password(context, person).then(|| Form::post(LINK_PATH, fields, "Link it"));
    let by_operator = format!(
        "{} an operator to link it, and give them these two. Then sign in again.",
        if by_password.is_some() { "If you do not have the password, ask" } else { "Ask" }
    );
    let mut page = Page::narrow(context, "Link your account");
    page.lead = Some(
        "Your address has an account already. Once it is linked, your groups decide its team and its role, and its \
         password ends. Its keys stay, unless your groups put you in another team."
            .into(),
    );
    page.with_all(by_password).with(Block::Note(by_operator)).with(Block::Facts(vec![
        ("Address", Cell::text(&person.email)),
        ("Subject", Cell::Code(person.subject.clone())),
    ]))
}

/// The form for changing team. Returns `None` unless the user's groups give access to several teams.
pub(super) async fn team_form(context: &RequestContext, current: &Path) -> Option<Form> {
    let hub = &context.hub;
    let groups = own_groups(context).await.ok()?;
    let teams = hub.tenants.read(|tree, _| {
        let access = GroupMap::new(tree, &hub.settings.console.oidc).access_of(&groups);
        Vec::from_iter(access.teams.keys().map(|team| (team.to_string(), team.to_string())))
    });
    let has_choice = teams.len() > 1;
    let form = Form::post("/console/team", vec![Field::choice("team", "Team", current.text(), teams)], "Move");
    let question = Some("A move to another team revokes your keys, for good. Move?");
    has_choice.then(|| Form { question, ..form.titled("Your teams") })
}

pub(in crate::console) async fn choose_team(
    Extension(context): ContextExtension,
    form: Posted<TeamForm>,
) -> PageResult {
    let TeamForm { team } = form?.0;
    let me = context.me()?.id;
    let groups = own_groups(&context).await?;
    context.edit(|editor| sign_on::choose_team(editor, me, &groups, &team)).await?;
    Ok(done("/console/keys", &[], "team"))
}

async fn own_groups(context: &RequestContext) -> Result<Vec<String>, ApiError> {
    let identity = context.me()?.identity.as_ref().ok_or(ApiError::Forbidden("only an operator can move you"))?;
    Ok(confirmation_of(&context.hub, identity).await?.and_then(|known| known.groups).unwrap_or_default())
}

fn provider(context: &RequestContext) -> Result<&Provider, ApiError> {
    context.hub.provider.as_ref().ok_or(ApiError::Forbidden("single sign-on is not set up here"))
}

fn attempt<'a>(context: &'a RequestContext, id: &'a str) -> Attempt<'a> {
    Attempt { cookie: &context.token, id, redirect_url: format!("{}{CALLBACK_PATH}", context.base) }
}
