//! The controller's own HTTP calls: to issuers, the OpenID provider and the webhook.

use std::{
    io,
    path::{Path, PathBuf},
    time::Duration,
};

use llmgw_proto::transport::root_cause;
use reqwest::{Certificate, Client, Request, RequestBuilder, redirect};

const TIMEOUT: Duration = Duration::from_secs(10);
const MAX_RESPONSE_BYTES: usize = 1 << 20;

#[derive(Debug, thiserror::Error)]
pub(crate) enum HttpError {
    #[error("{} cannot be read: {error}", path.display())]
    File { path: PathBuf, error: io::Error },
    /// The message omits the URL, which may be a secret.
    #[error("{0}")]
    Http(String),
    #[error("its answer is larger than 1 MiB")]
    TooLarge,
}

impl From<reqwest::Error> for HttpError {
    fn from(error: reqwest::Error) -> Self {
        Self::Http(root_cause(&error.without_url()))
    }
}

/// An HTTP client that follows no redirects, since one could leak a secret to another host.
#[derive(Clone)]
pub(crate) struct HttpClient(Client);

impl HttpClient {
    /// Builds a client for the host of `url`. `ca_file` replaces the system's certificate authorities.
    pub(crate) async fn new(url: &str, ca_file: Option<&Path>) -> Result<Self, HttpError> {
        let builder = Client::builder()
            .user_agent(concat!("llmgw/", env!("CARGO_PKG_VERSION")))
            .timeout(TIMEOUT)
            .redirect(redirect::Policy::none());
        let builder = match ca_file {
            Some(path) => builder.tls_certs_only(Certificate::from_pem_bundle(read_secret(path).await?.as_bytes())?),
            // Plain HTTP needs no certificate authorities, and the machine may have none installed.
            None if url.starts_with("http:") => builder.tls_certs_only([]),
            None => builder,
        };
        // Reading the system's authorities takes a while.
        let built = tokio::task::spawn_blocking(move || builder.build()).await;
        Ok(Self(built.map_err(|error| HttpError::Http(error.to_string()))??))
    }

    pub(crate) fn get(&self, url: &str) -> RequestBuilder {
        self.0.get(url)
    }

    pub(crate) fn post(&self, url: &str) -> RequestBuilder {
        self.0.post(url)
    }

    pub(crate) async fn send(&self, request: Request) -> Result<http::Response<Vec<u8>>, HttpError> {
        let mut response = self.0.execute(request).await?;
        let mut buffered = http::Response::new(Vec::new());
        *buffered.status_mut() = response.status();
        *buffered.headers_mut() = response.headers().clone();
        while let Some(chunk) = response.chunk().await? {
            if buffered.body().len() + chunk.len() > MAX_RESPONSE_BYTES {
                return Err(HttpError::TooLarge);
            }
            buffered.body_mut().extend_from_slice(&chunk);
        }
        Ok(buffered)
    }

    /// Returns the response body, or an error unless the status is 2xx.
    pub(crate) async fn fetch(&self, request: RequestBuilder) -> Result<Vec<u8>, HttpError> {
        let response = self.send(request.build()?).await?;
        match response.status() {
            status if status.is_success() => Ok(response.into_body()),
            status => Err(HttpError::Http(format!("it answers {status}"))),
        }
    }
}

/// Reads a secret file. Callers read it at each use, so that rotating it needs no restart.
pub(crate) async fn read_secret(path: &Path) -> Result<String, HttpError> {
    let unreadable = |error| HttpError::File { path: path.into(), error };
    let bytes = tokio::fs::read(path).await.map_err(unreadable)?;
    let text =
        llmgw_config::yaml::decode("", &bytes).map_err(|problem| unreadable(io::Error::other(problem.message)))?;
    Ok(text.trim().into())
}
