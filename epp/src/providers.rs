//! Calls providers, the model services outside the organisation. A provider gets the request's body and the gateway's
//! key for that provider, but no header that identifies the client.

use std::{collections::HashMap, sync::Arc};

use futures_util::future::BoxFuture;
use http::{HeaderMap, HeaderName, HeaderValue, Response, StatusCode, header};
use llmgw_config::{Settings, settings::Provider};
use llmgw_epp_core::Api;
use reqwest::{Body, Client, Url};
use tracing::warn;

use crate::credential::{self, CredentialError};

const VERSION_HEADER: &str = "anthropic-version";
/// The Messages API refuses a request without a version.
const USUAL_VERSION: HeaderValue = HeaderValue::from_static("2023-06-01");
const BETA_HEADER: &str = "anthropic-beta";
/// With this beta, long prompts cost twice as much.
const LONG_CONTEXT_BETA: &str = "context-1m";

#[derive(Debug, thiserror::Error)]
enum CallError {
    #[error(transparent)]
    Credential(#[from] CredentialError),
    #[error("its `url` is not valid")]
    Url,
    #[error("it answers {0}; check its `url`, its key and its account")]
    Refused(StatusCode),
}

#[derive(Default)]
pub(crate) struct Providers(HashMap<String, Arc<ProviderClient>>);

struct ProviderClient {
    client: Client,
    settings: Provider,
}

impl Providers {
    /// Sets up the providers' clients. An error is returned with the name of the provider that caused it.
    pub(crate) async fn open(settings: &Settings) -> Result<Self, (String, CredentialError)> {
        let mut clients = HashMap::new();
        for (name, provider) in &settings.providers {
            let client = ProviderClient::open(provider).await.map_err(|error| (name.clone(), error))?;
            clients.insert(name.clone(), client.into());
        }
        Ok(Self(clients))
    }

    /// Calls the provider `name`. `headers` are the headers that an engine would get. Returns `None`, and logs the
    /// reason, if there is no response that a client should see.
    pub(crate) fn call(
        &self,
        name: &Arc<str>,
        api: Api,
        headers: HeaderMap,
        body: Vec<u8>,
    ) -> BoxFuture<'static, Option<Response<Body>>> {
        let client = self.0.get(&**name).cloned();
        let name = name.clone();
        Box::pin(async move {
            let response = async { client.ok_or(CredentialError::Unknown)?.post(api, &headers, body).await }.await;
            response.inspect_err(|error| warn!(provider = &*name, %error, "a provider cannot be used")).ok()
        })
    }
}

impl ProviderClient {
    async fn open(settings: &Provider) -> Result<Self, CredentialError> {
        let has_tls = !settings.url.starts_with("http:");
        let builder = credential::client_builder(has_tls, settings.ca_file.as_deref()).await?;
        // Plain HTTP must not leave this machine, so it never goes through a proxy.
        let builder = if has_tls { builder } else { builder.no_proxy() };
        credential::key_header(settings.key_file.as_deref(), None).await?;
        Ok(Self { client: builder.build()?, settings: settings.clone() })
    }

    async fn post(&self, api: Api, offered: &HeaderMap, body: Vec<u8>) -> Result<Response<Body>, CallError> {
        let mut headers = self.headers(api, offered);
        let key = credential::key_header(self.settings.key_file.as_deref(), self.settings.key_header.as_deref());
        headers.extend(key.await?);
        let request = self.client.post(self.url(api)?).headers(headers).body(body);
        let mut response = Response::from(request.send().await.map_err(CredentialError::from)?);
        // These responses concern the gateway's account with the provider, so they are not passed on. A client would
        // blame its own key, and the body may quote the gateway's key.
        if response.status().is_redirection() || matches!(response.status().as_u16(), 401..=403 | 407) {
            return Err(CallError::Refused(response.status()));
        }
        let all = std::mem::take(response.headers_mut());
        for name in [header::CONTENT_TYPE, header::CONTENT_ENCODING, header::RETRY_AFTER] {
            for value in all.get_all(&name) {
                response.headers_mut().append(&name, value.clone());
            }
        }
        Ok(response)
    }

    fn url(&self, api: Api) -> Result<Url, CallError> {
        let text = format!("{}{}", self.settings.url.trim_end_matches('/'), api.path().trim_start_matches("/v1"));
        let mut url = Url::parse(&text).map_err(|_| CallError::Url)?;
        if !self.settings.query.is_empty() {
            url.query_pairs_mut().extend_pairs(&self.settings.query);
        }
        Ok(url)
    }

    /// Builds the provider's headers. Of the `offered` headers, only those that say how to parse the body are
    /// forwarded.
    fn headers(&self, api: Api, offered: &HeaderMap) -> HeaderMap {
        let mut headers = HeaderMap::new();
        headers.insert(header::ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        headers.extend(offered.get(header::CONTENT_TYPE).map(|value| (header::CONTENT_TYPE, value.clone())));
        if matches!(api, Api::Messages | Api::CountTokens) {
            headers.insert(VERSION_HEADER, offered.get(VERSION_HEADER).cloned().unwrap_or(USUAL_VERSION));
            if let Some(betas) = self.betas(offered) {
                headers.insert(BETA_HEADER, betas);
            }
        }
        for (name, value) in &self.settings.headers {
            if let (Ok(name), Ok(value)) = (HeaderName::try_from(name), HeaderValue::try_from(value)) {
                headers.insert(name, value);
            }
        }
        headers
    }

    /// Returns the beta flags to forward. The Messages API rejects a beta feature's field unless its flag is sent.
    fn betas(&self, offered: &HeaderMap) -> Option<HeaderValue> {
        let allows_long_context = self.settings.allow_unpriced.iter().any(|name| name == LONG_CONTEXT_BETA);
        let lists = offered.get_all(BETA_HEADER).into_iter().filter_map(|value| value.to_str().ok());
        let betas = lists.flat_map(|list| list.split(',')).map(str::trim);
        let priced = Vec::from_iter(betas.filter(|beta| allows_long_context || !beta.starts_with(LONG_CONTEXT_BETA)));
        HeaderValue::try_from(priced.join(",")).ok().filter(|value| !value.is_empty())
    }
}
