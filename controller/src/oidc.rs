//! The OpenID provider: discovery, the code flow with PKCE, and refreshing.

use std::{pin::Pin, sync::Arc, time::Duration};

use llmgw_config::settings::{Console, Oidc};
use llmgw_proto::transport::root_cause;
use llmgw_tenancy::secret;
use openidconnect::{
    AccessToken, AdditionalClaims, AsyncHttpClient, AuthType, AuthorizationCode, ClaimsVerificationError, ClientId,
    ClientSecret, CsrfToken, EndpointMaybeSet, EndpointNotSet, EndpointSet, HttpRequest, HttpResponse, IdToken,
    IdTokenClaims, IssuerUrl, Nonce, OAuth2TokenResponse, PkceCodeChallenge, PkceCodeVerifier, RedirectUrl,
    RefreshToken, RequestTokenError, Scope, SubjectIdentifier, TokenResponse, UserInfoClaims,
    core::{
        CoreAuthPrompt, CoreAuthenticationFlow, CoreClient, CoreClientAuthMethod, CoreGenderClaim,
        CoreJweContentEncryptionAlgorithm, CoreJwsSigningAlgorithm, CoreProviderMetadata, CoreTokenResponse,
    },
};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use tokio::{sync::Mutex, time::Instant};

use crate::http_client::{HttpClient, HttpError, read_secret};

const REDISCOVER_AFTER: Duration = Duration::from_secs(600);
/// How long a failed discovery is cached. Anyone can begin a sign-in, and that must not flood a provider that is down.
const RETRY_AFTER: Duration = Duration::from_secs(1);
const USUAL_SCOPES: [&str; 4] = ["email", "profile", "groups", OFFLINE_ACCESS];
const OFFLINE_ACCESS: &str = "offline_access";
/// The OAuth errors that mean that a refresh token is no longer valid. Dex uses `invalid_request`.
const REFUSALS: [&str; 4] = ["invalid_grant", "invalid_request", "access_denied", "interaction_required"];

type Client =
    CoreClient<EndpointSet, EndpointNotSet, EndpointNotSet, EndpointNotSet, EndpointMaybeSet, EndpointMaybeSet>;
type AnyIdToken = IdToken<OtherClaims, CoreGenderClaim, CoreJweContentEncryptionAlgorithm, CoreJwsSigningAlgorithm>;

#[derive(Debug, Clone, thiserror::Error)]
pub(crate) enum OidcError {
    #[error("the provider has refused: {0}")]
    Refused(String),
    #[error("the provider cannot be used: {0}")]
    Unusable(String),
}

fn unusable(error: impl std::error::Error + 'static) -> OidcError {
    let text = error.to_string();
    let cause = root_cause(&error);
    OidcError::Unusable(if text.contains(&cause) { text } else { format!("{text}: {cause}") })
}

pub(crate) struct Provider {
    pub(crate) issuer: String,
    /// Held from reading the provider's claims until accounts are updated, so that older claims never overwrite newer
    /// ones.
    pub(crate) update_lock: Mutex<()>,
    settings: Oidc,
    /// Each sign-in's state, nonce and PKCE verifier are derived from this, so nothing is stored until the callback.
    seed: String,
    discovery: Mutex<Option<(Instant, DiscoveryResult)>>,
}

type DiscoveryResult = Result<Arc<Discovered>, OidcError>;

struct Discovered {
    metadata: CoreProviderMetadata,
    http_client: HttpClient,
}

/// One browser's attempt to sign in.
pub(crate) struct Attempt<'a> {
    pub(crate) cookie: &'a str,
    /// Unique to this attempt. The provider returns it in `state`.
    pub(crate) id: &'a str,
    pub(crate) redirect_url: String,
}

/// A person's claims and groups, as the provider has reported them.
pub(crate) struct Profile {
    pub(crate) subject: String,
    claims: Map<String, Value>,
    pub(crate) groups: Vec<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
struct OtherClaims {
    #[serde(flatten)]
    by_name: Map<String, Value>,
}

impl AdditionalClaims for OtherClaims {}

impl Provider {
    /// `None` if single sign-on is off.
    pub(crate) fn new(console: &Console, seed: [u8; 32]) -> Option<Self> {
        Some(Self {
            issuer: console.oidc.issuer.clone()?,
            update_lock: Mutex::default(),
            settings: console.oidc.clone(),
            seed: secret::base62(seed),
            discovery: Mutex::default(),
        })
    }

    /// Derives a secret for `purpose` that only this controller can compute, and that is tied to one browser and
    /// attempt.
    pub(crate) fn derive(&self, purpose: &str, attempt: &Attempt<'_>) -> String {
        secret::base62(secret::hash(&json!([purpose, attempt.cookie, attempt.id, self.seed]).to_string()))
    }

    /// Returns the provider's authorization URL, to which the browser is redirected.
    pub(crate) async fn begin(
        &self,
        attempt: &Attempt<'_>,
        state: String,
        asks_consent: bool,
    ) -> Result<String, OidcError> {
        let discovered = self.discover(REDISCOVER_AFTER).await?;
        let client = self.client(&discovered).await?.set_redirect_uri(redirect_url(attempt)?);
        let nonce = Nonce::new(self.derive("nonce", attempt));
        let challenge =
            PkceCodeChallenge::from_code_verifier_sha256(&PkceCodeVerifier::new(self.derive("pkce", attempt)));
        let request = client
            .authorize_url(CoreAuthenticationFlow::AuthorizationCode, || CsrfToken::new(state), || nonce)
            .add_scopes(self.scopes(&discovered).into_iter().map(Scope::new))
            .set_pkce_challenge(challenge);
        let request = if asks_consent { request.add_prompt(CoreAuthPrompt::Consent) } else { request };
        Ok(request.url().0.into())
    }

    /// Whether a sign-in asks for a refresh token.
    pub(crate) async fn wants_offline_access(&self) -> bool {
        let discovered = self.discover(REDISCOVER_AFTER).await;
        discovered.is_ok_and(|discovered| self.scopes(&discovered).iter().any(|scope| scope == OFFLINE_ACCESS))
    }

    /// Exchanges an authorization code for the person's profile and refresh token.
    pub(crate) async fn finish(
        &self,
        attempt: &Attempt<'_>,
        code: String,
    ) -> Result<(Profile, Option<String>), OidcError> {
        let discovered = self.discover(REDISCOVER_AFTER).await?;
        let client = self.client(&discovered).await?.set_redirect_uri(redirect_url(attempt)?);
        let request = client.exchange_code(AuthorizationCode::new(code)).map_err(unusable)?;
        let request = request.set_pkce_verifier(PkceCodeVerifier::new(self.derive("pkce", attempt)));
        let tokens = request.request_async(&discovered.http_client).await.map_err(token_error)?;
        let profile = self.profile(&tokens, Expected::Nonce(&self.derive("nonce", attempt))).await?;
        Ok((profile, tokens.refresh_token().map(|token| token.secret().clone())))
    }

    /// Returns the person's current groups, and the refresh token to use next. The token may have been rotated even if
    /// fetching the groups failed. It is empty if the provider has refused the old token.
    pub(crate) async fn refresh(&self, subject: &str, refresh_token: &str) -> (Result<Vec<String>, OidcError>, String) {
        let refreshed = async {
            let discovered = self.discover(REDISCOVER_AFTER).await?;
            let client = self.client(&discovered).await?;
            let token = RefreshToken::new(refresh_token.into());
            let request = client.exchange_refresh_token(&token).map_err(unusable)?;
            request.request_async(&discovered.http_client).await.map_err(token_error)
        };
        match refreshed.await {
            Ok(tokens) => {
                let profile = self.profile(&tokens, Expected::Subject(subject)).await;
                let next = tokens.refresh_token().map_or(refresh_token, |token| token.secret());
                (profile.map(|profile| profile.groups), next.into())
            }
            Err(refusal @ OidcError::Refused(_)) => (Err(refusal), String::new()),
            Err(error) => (Err(error), refresh_token.into()),
        }
    }

    /// Builds a profile from the ID token. If that lacks the email address or the groups, UserInfo is queried too.
    async fn profile(&self, tokens: &CoreTokenResponse, expected: Expected<'_>) -> Result<Profile, OidcError> {
        let (subject, mut claims) = match (tokens.id_token(), expected) {
            (Some(token), _) => self.verify(&token.to_string().parse().map_err(unusable)?, expected).await?,
            (None, Expected::Subject(subject)) => (subject.into(), Map::new()),
            (None, Expected::Nonce(_)) => return Err(OidcError::Unusable("it has sent no ID token".into())),
        };
        let lacks_email = matches!(expected, Expected::Nonce(_)) && !claims.contains_key("email");
        if lacks_email || self.groups_in(&claims).is_none() {
            match self.user_info(tokens.access_token(), &subject).await? {
                Some(more) => claims.extend(more),
                None if claims.is_empty() => return Err(OidcError::Unusable("it tells nothing on a refresh".into())),
                None => {}
            }
        }
        // Some providers leave the claim out for someone who is in no group.
        Ok(Profile { subject, groups: self.groups_in(&claims).unwrap_or_default(), claims })
    }

    /// Verifies an ID token, and returns its subject and claims.
    async fn verify(
        &self,
        token: &AnyIdToken,
        expected: Expected<'_>,
    ) -> Result<(String, Map<String, Value>), OidcError> {
        let verify_with = async |max_age| {
            let discovered = self.discover(max_age).await?;
            let client = self.client(&discovered).await?;
            let algorithms = discovered.metadata.id_token_signing_alg_values_supported().iter();
            let verifier = client
                .id_token_verifier()
                .set_allowed_algs(algorithms.filter(|algorithm| **algorithm != CoreJwsSigningAlgorithm::None).cloned())
                .set_other_audience_verifier_fn(|_| true);
            Ok::<_, OidcError>(token.claims(&verifier, |nonce: Option<&Nonce>| expected.check_nonce(nonce)).cloned())
        };
        let verified: Result<IdTokenClaims<_, _>, _> = match verify_with(REDISCOVER_AFTER).await? {
            // The provider may have rotated its keys.
            Err(ClaimsVerificationError::SignatureVerification(_)) => verify_with(Duration::ZERO).await?,
            verified => verified,
        };
        let claims = verified.map_err(unusable)?;
        if matches!(expected, Expected::Subject(subject) if subject != claims.subject().as_str()) {
            return Err(OidcError::Unusable("a refresh has named another subject".into()));
        }
        Ok((claims.subject().to_string(), members_of(json!(claims))))
    }

    /// Fetches the claims from the UserInfo endpoint. Returns `None` if the provider has no such endpoint.
    async fn user_info(&self, token: &AccessToken, subject: &str) -> Result<Option<Map<String, Value>>, OidcError> {
        let discovered = self.discover(REDISCOVER_AFTER).await?;
        let client = self.client(&discovered).await?;
        let Ok(request) = client.user_info(token.clone(), Some(SubjectIdentifier::new(subject.into()))) else {
            return Ok(None);
        };
        let claims: UserInfoClaims<OtherClaims, CoreGenderClaim> =
            request.request_async(&discovered.http_client).await.map_err(unusable)?;
        Ok(Some(members_of(json!(claims))))
    }

    /// Reads the configured groups claim. The name of a nested claim is written as `outer/inner`.
    fn groups_in(&self, claims: &Map<String, Value>) -> Option<Vec<String>> {
        let name = &self.settings.groups_claim;
        let nested = || name.split_once('/').and_then(|(outer, rest)| claims.get(outer)?.pointer(&format!("/{rest}")));
        match claims.get(name).or_else(nested)? {
            Value::Array(names) => Some(names.iter().filter_map(Value::as_str).map(Into::into).collect()),
            other => other.as_str().map(|name| vec![name.into()]),
        }
    }

    fn scopes(&self, discovered: &Discovered) -> Vec<String> {
        let is_listed = |name: &&str| match discovered.metadata.scopes_supported() {
            Some(listed) => listed.iter().any(|scope| scope.as_str() == *name),
            None => *name != "groups",
        };
        let usual = || USUAL_SCOPES.into_iter().filter(is_listed).map(Into::into).collect();
        let mut scopes: Vec<String> = self.settings.scopes.clone().unwrap_or_else(usual);
        scopes.retain(|scope| scope != "openid");
        scopes
    }

    async fn client(&self, discovered: &Discovered) -> Result<Client, OidcError> {
        let secret_file = self.settings.client_secret_file.clone().unwrap_or_default();
        let secret = ClientSecret::new(read_secret(&secret_file).await.map_err(unusable)?);
        let methods = discovered.metadata.token_endpoint_auth_methods_supported();
        let takes_basic = methods.is_none_or(|methods| methods.contains(&CoreClientAuthMethod::ClientSecretBasic));
        let id = ClientId::new(self.settings.client_id.clone());
        let client = CoreClient::from_provider_metadata(discovered.metadata.clone(), id, Some(secret));
        Ok(client.set_auth_type(if takes_basic { AuthType::BasicAuth } else { AuthType::RequestBody }))
    }

    /// Checks that discovery succeeds and that the client secret can be read.
    pub(crate) async fn check(&self) -> Result<(), OidcError> {
        self.client(&*self.discover(REDISCOVER_AFTER).await?).await.map(drop)
    }

    /// Returns the provider's endpoints and keys, from the cache if that is younger than `max_age`.
    async fn discover(&self, max_age: Duration) -> Result<Arc<Discovered>, OidcError> {
        let mut latest = self.discovery.lock().await;
        if let Some((at, result)) = &*latest
            && at.elapsed() < if result.is_ok() { max_age } else { RETRY_AFTER }
        {
            return result.clone();
        }
        let fetch = async {
            let http_client =
                HttpClient::new(&self.issuer, self.settings.ca_file.as_deref()).await.map_err(unusable)?;
            let issuer = IssuerUrl::new(self.issuer.clone()).map_err(unusable)?;
            let metadata = CoreProviderMetadata::discover_async(issuer, &http_client).await.map_err(unusable)?;
            Ok(Arc::new(Discovered { metadata, http_client }))
        };
        let result = fetch.await;
        *latest = Some((Instant::now(), result.clone()));
        result
    }
}

/// The value that an ID token must contain: the nonce at a sign-in, or the same subject at a refresh.
#[derive(Clone, Copy)]
enum Expected<'a> {
    Nonce(&'a str),
    Subject(&'a str),
}

impl Expected<'_> {
    fn check_nonce(self, found: Option<&Nonce>) -> Result<(), String> {
        match self {
            Self::Nonce(nonce) if found.is_none_or(|found| found.secret() != nonce) => {
                Err("it is of another sign-in".into())
            }
            _ => Ok(()),
        }
    }
}

impl Profile {
    /// Returns the email address, and whether the provider has verified it. Entra ID may give the address only as
    /// `preferred_username`.
    pub(crate) fn email(&self) -> Option<(&str, bool)> {
        let text = |name: &str| self.claims.get(name).and_then(Value::as_str);
        let email = text("email").map(|email| (email, self.claims.get("email_verified") == Some(&true.into())));
        email.or_else(|| text("preferred_username").filter(|name| name.contains('@')).map(|name| (name, false)))
    }
}

fn members_of(object: Value) -> Map<String, Value> {
    if let Value::Object(members) = object { members } else { Map::new() }
}

fn redirect_url(attempt: &Attempt<'_>) -> Result<RedirectUrl, OidcError> {
    RedirectUrl::new(attempt.redirect_url.clone()).map_err(unusable)
}

fn token_error(
    error: RequestTokenError<
        HttpError,
        openidconnect::StandardErrorResponse<openidconnect::core::CoreErrorResponseType>,
    >,
) -> OidcError {
    match error {
        RequestTokenError::ServerResponse(answer) if REFUSALS.contains(&answer.error().as_ref()) => {
            OidcError::Refused(answer.to_string())
        }
        other => unusable(other),
    }
}

impl<'c> AsyncHttpClient<'c> for HttpClient {
    type Error = HttpError;
    type Future = Pin<Box<dyn Future<Output = Result<HttpResponse, HttpError>> + Send + 'c>>;

    fn call(&'c self, request: HttpRequest) -> Self::Future {
        Box::pin(async move {
            // The URLs come from the provider's discovery document, so each one is checked before secrets are sent to
            // it.
            if !llmgw_config::is_secure_url(&request.uri().to_string()) {
                return Err(HttpError::Http(format!("{} has no TLS", request.uri())));
            }
            self.send(request.try_into()?).await
        })
    }
}
