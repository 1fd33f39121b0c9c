//! The key and the certificate authorities with which the picker calls a provider, or an engine that needs them.

use std::{
    io,
    path::{Path, PathBuf},
    time::Duration,
};

use http::{HeaderName, HeaderValue, header};
use llmgw_proto::{envoy::tcp_keepalive, transport::root_cause};
use reqwest::{Certificate, Client, ClientBuilder, redirect};

/// Includes the TLS handshake and any proxy.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Debug, thiserror::Error)]
pub enum CredentialError {
    #[error("{} cannot be read: {error}", path.display())]
    File { path: PathBuf, error: io::Error },
    #[error("{} must hold the key alone, on one line", .0.display())]
    Key(PathBuf),
    #[error("{} holds no certificate", .0.display())]
    Authority(PathBuf),
    #[error("{}", root_cause(.0))]
    Http(#[from] reqwest::Error),
    #[error("the picker's settings do not have it")]
    Unknown,
}

/// Builds the header for the key in `file`. The file is read for each request, so a new key needs no restart.
pub(crate) async fn key_header(
    file: Option<&Path>,
    name: Option<&str>,
) -> Result<Option<(HeaderName, HeaderValue)>, CredentialError> {
    let Some(path) = file else { return Ok(None) };
    let bytes = read(path).await?;
    let key = llmgw_config::trim_secret(str::from_utf8(&bytes).unwrap_or_default());
    let (name, value) = match name.and_then(|name| HeaderName::try_from(name).ok()) {
        Some(name) => (name, key.to_owned()),
        None => (header::AUTHORIZATION, format!("Bearer {key}")),
    };
    let is_one_word = !key.is_empty() && key.bytes().all(|byte| byte.is_ascii_graphic());
    let value = HeaderValue::try_from(value).ok().filter(|_| is_one_word);
    let mut value = value.ok_or_else(|| CredentialError::Key(path.into()))?;
    value.set_sensitive(true);
    Ok(Some((name, value)))
}

/// The whole value of an `Authorization` header, such as `Basic …`, from `file`.
pub(crate) async fn authorization(file: Option<&Path>) -> Result<Option<HeaderValue>, CredentialError> {
    let Some(path) = file else { return Ok(None) };
    let bytes = read(path).await?;
    let text = llmgw_config::trim_secret(str::from_utf8(&bytes).unwrap_or_default());
    let value = HeaderValue::try_from(text).ok().filter(|value| !value.is_empty());
    let mut value = value.ok_or_else(|| CredentialError::Key(path.into()))?;
    value.set_sensitive(true);
    Ok(Some(value))
}

/// Configures an HTTP client. It follows no redirects, because a redirect could send the key to another host.
pub(crate) async fn client_builder(has_tls: bool, ca_file: Option<&Path>) -> Result<ClientBuilder, CredentialError> {
    let builder = Client::builder()
        .user_agent(concat!("llmgw/", env!("CARGO_PKG_VERSION")))
        .connect_timeout(CONNECT_TIMEOUT)
        .tcp_keepalive(tcp_keepalive::IDLE)
        .tcp_keepalive_interval(tcp_keepalive::INTERVAL)
        .tcp_keepalive_retries(tcp_keepalive::PROBES)
        .redirect(redirect::Policy::none());
    Ok(match ca_file {
        Some(path) => {
            let authorities = Certificate::from_pem_bundle(&read(path).await?).ok().filter(|all| !all.is_empty());
            builder.tls_certs_only(authorities.ok_or_else(|| CredentialError::Authority(path.into()))?)
        }
        None if has_tls => builder,
        // Plain HTTP needs no root certificates, and the machine may have none to load.
        None => builder.tls_certs_only([]),
    })
}

async fn read(path: &Path) -> Result<Vec<u8>, CredentialError> {
    tokio::fs::read(path).await.map_err(|error| CredentialError::File { path: path.into(), error })
}
