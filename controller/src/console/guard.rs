//! Middleware that checks each console request's session, role and CSRF token.

use std::{net::IpAddr, sync::Arc};

use axum::{
    body::{Body, to_bytes},
    extract::{Request, State},
    middleware::Next,
    response::{IntoResponse, Redirect, Response},
};
use http::{HeaderMap, HeaderValue, Method, StatusCode, Uri, header};
use llmgw_config::settings::Auth;
use llmgw_controller_core::{
    tenancy::{Account, Editor, GatewayState, Role, TenancyError},
    throttle::Attempt,
};
use llmgw_proto::envoy::{CLIENT_HEADER, CSRF_HEADER, MAX_FORM_BYTES};
use llmgw_tenancy::secret;
use subtle::ConstantTimeEq;

use super::{blocks::Block, formatting::url, page::Page};
use crate::{actor::logged_in, error::ApiError, hub::Hub, seed::random_seed, state::tenants::now, store::StoreError};

const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
                      form-action 'self'; base-uri 'none'; frame-ancestors 'none'";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Access {
    Anyone,
    Member,
    /// Like `Member`, but the caller is the chat page's script, so errors are returned as JSON.
    Playground,
    /// Like `Member`, for pages with costly usage queries. Only a few members and team admins are served at once.
    Report,
    /// Viewers may also open `TeamAdmin` and `Operator` pages, but read-only.
    TeamAdmin,
    Operator,
}

/// The context of one console request: the session, the account and the client's address.
#[derive(Clone)]
pub(super) struct RequestContext {
    pub(super) hub: Arc<Hub>,
    pub(super) account: Option<Account>,
    /// The value of the session cookie. Before a login, it is a random value that only ties forms to this browser.
    pub(super) token: String,
    pub(super) address: Option<IpAddr>,
    pub(super) uri: Uri,
    /// The gateway's public base URL.
    pub(super) base: String,
    /// The request had no cookie, so `token` was just generated.
    pub(super) is_new: bool,
    /// The user is a viewer on a page for team admins or operators, and may not submit its forms.
    pub(super) is_read_only: bool,
}

/// An error to be shown as a page. [`guard`] renders it, since it has the request context.
#[derive(Clone)]
pub(super) struct ErrorPage(Arc<ApiError>);

impl<E: Into<ApiError>> From<E> for ErrorPage {
    fn from(error: E) -> Self {
        Self(Arc::new(error.into()))
    }
}

impl IntoResponse for ErrorPage {
    fn into_response(self) -> Response {
        axum::Extension(self).into_response()
    }
}

pub(super) async fn guard(State((hub, access)): State<(Arc<Hub>, Access)>, request: Request, next: Next) -> Response {
    let mut context = match RequestContext::begin(hub, &request) {
        Ok(context) => context,
        Err(error) => return error.into_response(),
    };
    let is_reading = matches!(*request.method(), Method::GET | Method::HEAD);
    let refusal = match context.admit(access, is_reading, request).await {
        Ok(request) => {
            let needs_permit = access == Access::Report && !context.sees_everything();
            let _permit = if needs_permit { context.hub.console.member_reports.acquire().await.ok() } else { None };
            // A write runs in its own task. Cancelling it half-way, when its browser disconnects, would make the tenant
            // registry reload.
            let handled = if is_reading { Ok(next.run(request).await) } else { tokio::spawn(next.run(request)).await };
            let mut response = handled.unwrap_or_else(|_| StatusCode::INTERNAL_SERVER_ERROR.into_response());
            let Some(refusal) = response.extensions_mut().remove::<ErrorPage>() else { return response };
            refusal
        }
        Err(error) if access == Access::Playground => return error.into_response(),
        Err(ApiError::NoSession) => {
            let back = context.uri.path_and_query().filter(|_| is_reading).map_or("", |target| target.as_str());
            return Redirect::to(&url("/console/login", &[("next", back)])).into_response();
        }
        Err(error) => error.into(),
    };
    let title = refusal.0.kind().0.canonical_reason().unwrap_or("Error");
    Page::narrow(&context, title).with(Block::Links(vec![("Back to the start".into(), "/".into())])).refused(&refusal.0)
}

pub(super) async fn add_security_headers(mut response: Response) -> Response {
    for (name, value) in [
        ("content-security-policy", POLICY),
        ("cache-control", "no-store"),
        ("cross-origin-opener-policy", "same-origin"),
        ("cross-origin-resource-policy", "same-origin"),
        ("referrer-policy", "same-origin"),
        ("x-content-type-options", "nosniff"),
    ] {
        response.headers_mut().entry(name).or_insert(HeaderValue::from_static(value));
    }
    response
}

impl RequestContext {
    fn begin(hub: Arc<Hub>, request: &Request) -> Result<Self, ApiError> {
        let base = base_of(&hub, request.headers());
        let cookies = request.headers().get_all(header::COOKIE).into_iter();
        // Another program on this host may have set a cookie that is not ASCII.
        let mut pairs = cookies.flat_map(|value| value.as_bytes().split(|byte| *byte == b';'));
        let shown = pairs.find_map(|pair| {
            let token = str::from_utf8(pair).ok()?.trim().strip_prefix(cookie_name(&base))?.strip_prefix('=')?;
            (!token.is_empty()).then(|| token.to_owned())
        });
        let is_new = shown.is_none();
        let token = match shown {
            Some(token) => token,
            None => secret::base62(random_seed().map_err(StoreError::Io)?),
        };
        Ok(Self {
            account: None,
            is_new,
            is_read_only: false,
            token,
            address: text(request.headers(), CLIENT_HEADER).and_then(|address| address.parse().ok()),
            uri: request.uri().clone(),
            base,
            hub,
        })
    }

    async fn admit(&mut self, access: Access, is_reading: bool, mut request: Request) -> Result<Request, ApiError> {
        let least = match access {
            Access::Anyone => None,
            Access::Member | Access::Playground | Access::Report => Some(Role::Member),
            Access::TeamAdmin => Some(Role::TeamAdmin),
            Access::Operator => Some(Role::Viewer),
        };
        if least.is_some() {
            self.hub.tenants.loaded().await?;
        }
        self.account = logged_in(&self.hub, &self.token);
        self.is_read_only = least >= Some(Role::TeamAdmin) && self.me()?.role == Role::Viewer;
        if (least.is_some() && Some(self.me()?.role) < least) || (self.is_read_only && !is_reading) {
            return Err(ApiError::Forbidden("your role does not allow this"));
        }
        if !is_reading {
            request = self.check_csrf(request).await?;
        }
        request.extensions_mut().insert(self.clone());
        Ok(request)
    }

    async fn check_csrf(&self, request: Request) -> Result<Request, ApiError> {
        let (head, body) = request.into_parts();
        let form = to_bytes(body, MAX_FORM_BYTES).await.map_err(|_| ApiError::FormTooLarge)?;
        let in_form = form.split(|byte| *byte == b'&').find_map(|field| field.strip_prefix(b"csrf="));
        let proof = text(&head.headers, CSRF_HEADER).map(str::as_bytes).or(in_form).unwrap_or_default();
        let is_from_elsewhere = text(&head.headers, "sec-fetch-site").is_some_and(|site| site != "same-origin");
        if is_from_elsewhere || !bool::from(proof.ct_eq(self.csrf().as_bytes())) {
            return Err(ApiError::Forbidden("the page is out of date, or cookies are off; reload it and try again"));
        }
        Ok(Request::from_parts(head, Body::from(form)))
    }

    /// Returns the CSRF token, which is derived from the session cookie.
    pub(super) fn csrf(&self) -> String {
        hex::encode(secret::hash(&format!("csrf {}", self.token)))
    }

    pub(super) fn me(&self) -> Result<&Account, ApiError> {
        self.account.as_ref().ok_or(ApiError::NoSession)
    }

    pub(super) fn is_operator(&self) -> bool {
        self.account.as_ref().is_some_and(|account| account.role == Role::Operator)
    }

    pub(super) fn sees_everything(&self) -> bool {
        self.account.as_ref().is_some_and(|account| account.role.sees_everything())
    }

    pub(super) fn throttle(&self, attempt: Attempt<'_>) -> Result<(), ApiError> {
        self.hub.console.throttle.lock().admit(attempt, now()).map_err(|wait| ApiError::Throttled(wait.as_secs() + 1))
    }

    /// Applies an edit to the tenant tree, with the user's email address as the actor in the audit log.
    pub(super) async fn edit<T>(
        &self,
        edit: impl FnOnce(&mut Editor<'_>) -> Result<T, TenancyError>,
    ) -> Result<T, ApiError> {
        let me = self.me()?;
        if !self.is_operator() {
            self.throttle(Attempt::Change(me.id))?;
        }
        let (result, edited) = self.hub.tenants.edit(me.email.text(), edit).await?;
        match edited.unconfirmed.iter().filter(|gateway| gateway.state != GatewayState::Stopped).count() {
            0 => Ok(result),
            count => Err(ApiError::Unconfirmed(count)),
        }
    }

    /// Returns the `Set-Cookie` header for the session cookie. An empty `token` deletes the cookie.
    pub(super) fn cookie(&self, token: &str) -> [(header::HeaderName, String); 1] {
        let lifetime = if token.is_empty() { 0 } else { self.hub.settings.console.session_ttl.as_secs().max(3600) };
        let name = cookie_name(&self.base);
        let secure = if is_secure(&self.base) { "; Secure" } else { "" };
        [(header::SET_COOKIE, format!("{name}={token}; Path=/; Max-Age={lifetime}; HttpOnly; SameSite=Lax{secure}"))]
    }
}

/// `auth.publicUrl`, or while that is not set, the address that this browser has used.
fn base_of(hub: &Hub, headers: &HeaderMap) -> String {
    let public = &hub.settings.auth.public_url;
    match text(headers, "x-forwarded-proto").zip(text(headers, "host")) {
        Some((scheme, host)) if *public == Auth::default().public_url => format!("{scheme}://{host}"),
        _ => public.trim_end_matches('/').into(),
    }
}

fn is_secure(base: &str) -> bool {
    base.starts_with("https:")
}

/// Over HTTPS, the `__Host-` prefix stops a sibling subdomain from setting this cookie.
fn cookie_name(base: &str) -> &'static str {
    if is_secure(base) { "__Host-llmgw" } else { "llmgw" }
}

fn text<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}
