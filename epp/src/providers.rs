//! Calls to services outside the organisation. They get the body and their own key, and none of the client's headers.

use std::{
    collections::HashMap,
    io,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use futures_util::future::BoxFuture;
use http::{HeaderValue, Response, header};
use llmgw_config::{Settings, settings::Provider};
use llmgw_epp_core::Api;
use llmgw_proto::{envoy::tcp_keepalive, transport::root_cause};
use reqwest::{Body, Certificate, Client, redirect};
use tracing::warn;

/// With the TLS handshake, and perhaps through a proxy.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Debug, thiserror::Error)]
pub enum ProviderError {
    #[error("{} cannot be read: {error}", path.display())]
    File { path: PathBuf, error: io::Error },
    #[error("{} must hold the key alone, on one line", .0.display())]
    Key(PathBuf),
    #[error("{} holds no certificate", .0.display())]
    Authority(PathBuf),
    #[error("{}", root_cause(.0))]
    Http(#[from] reqwest::Error),
    #[error("it answers {0}; check its `url`, its key and its account")]
    Refused(http::StatusCode),
    #[error("the picker's settings do not have it")]
    Unknown,
}

#[derive(Default)]
pub(crate) struct Providers(HashMap<String, Arc<Line>>);

struct Line {
    client: Client,
    settings: Provider,
}

impl Providers {
    /// The error comes with the provider's name.
    pub(crate) async fn open(settings: &Settings) -> Result<Self, (String, ProviderError)> {
        let mut lines = HashMap::new();
        for (name, provider) in &settings.providers {
            lines.insert(name.clone(), Line::open(provider).await.map_err(|error| (name.clone(), error))?.into());
        }
        Ok(Self(lines))
    }

    /// Gives `None`, and logs why, if there is no answer that a client should see.
    pub(crate) fn call(&self, name: &Arc<str>, api: Api, body: Vec<u8>) -> BoxFuture<'static, Option<Response<Body>>> {
        let (line, name) = (self.0.get(&**name).cloned(), name.clone());
        Box::pin(async move {
            let answer = async { line.ok_or(ProviderError::Unknown)?.post(api, body).await }.await;
            answer.inspect_err(|error| warn!(provider = &*name, %error, "a provider cannot be used")).ok()
        })
    }
}

impl Line {
    async fn open(settings: &Provider) -> Result<Self, ProviderError> {
        let mut client = Client::builder()
            .user_agent(concat!("llmgw/", env!("CARGO_PKG_VERSION")))
            .connect_timeout(CONNECT_TIMEOUT)
            .tcp_keepalive(tcp_keepalive::IDLE)
            .tcp_keepalive_interval(tcp_keepalive::INTERVAL)
            .tcp_keepalive_retries(tcp_keepalive::PROBES)
            .redirect(redirect::Policy::none());
        if let Some(path) = &settings.ca_file {
            let authorities = Certificate::from_pem_bundle(&read(path).await?).ok().filter(|all| !all.is_empty());
            client = client.tls_certs_only(authorities.ok_or_else(|| ProviderError::Authority(path.clone()))?);
        } else if settings.url.starts_with("http:") {
            client = client.tls_certs_only([]);
        }
        // Plain HTTP must not leave this machine, not even for a proxy.
        let client = if settings.url.starts_with("http:") { client.no_proxy() } else { client };
        let line = Self { client: client.build()?, settings: settings.clone() };
        line.credential().await.map(|_| line)
    }

    /// The file is read for each request, so that a new key needs no restart.
    async fn credential(&self) -> Result<Option<HeaderValue>, ProviderError> {
        let Some(path) = &self.settings.key_file else { return Ok(None) };
        let bytes = read(path).await?;
        let key = llmgw_config::trim_secret(str::from_utf8(&bytes).unwrap_or_default());
        let scheme = if self.settings.key_header.is_some() { "" } else { "Bearer " };
        let is_one_word = !key.is_empty() && key.bytes().all(|byte| byte.is_ascii_graphic());
        let value = HeaderValue::try_from(format!("{scheme}{key}")).ok().filter(|_| is_one_word);
        let mut value = value.ok_or_else(|| ProviderError::Key(path.clone()))?;
        value.set_sensitive(true);
        Ok(Some(value))
    }

    async fn post(&self, api: Api, body: Vec<u8>) -> Result<Response<Body>, ProviderError> {
        let url = format!("{}{}", self.settings.url.trim_end_matches('/'), api.path().trim_start_matches("/v1"));
        let mut request = self
            .client
            .post(url)
            .header(header::CONTENT_TYPE, "application/json")
            .header(header::ACCEPT_ENCODING, "identity")
            .body(body);
        if let Some(credential) = self.credential().await? {
            request = request.header(self.settings.key_header.as_deref().unwrap_or("authorization"), credential);
        }
        let mut answer = Response::from(request.send().await?);
        // These are about our account: they would pass for a verdict on the client's key, and may quote ours.
        if answer.status().is_redirection() || matches!(answer.status().as_u16(), 401..=403 | 407) {
            return Err(ProviderError::Refused(answer.status()));
        }
        let all = std::mem::take(answer.headers_mut());
        for name in [header::CONTENT_TYPE, header::CONTENT_ENCODING, header::RETRY_AFTER] {
            for value in all.get_all(&name) {
                answer.headers_mut().append(&name, value.clone());
            }
        }
        Ok(answer)
    }
}

async fn read(path: &Path) -> Result<Vec<u8>, ProviderError> {
    tokio::fs::read(path).await.map_err(|error| ProviderError::File { path: path.into(), error })
}
