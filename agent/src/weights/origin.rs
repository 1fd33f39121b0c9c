//! The server that weights come from, and the HTTP code that Hugging Face and S3 share.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};
use http::{StatusCode, header::RANGE};
use llmgw_agent_core::{supervisor::DownloadRequest, weights::File};
use llmgw_config::settings::WeightCache;
use llmgw_fleet::remote::Remote;
use reqwest::{Client, RequestBuilder, Response, Url};

use super::{Secrets, error::FetchError, hub::Hub, s3::S3};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_LISTING_BYTES: usize = 32 << 20;
const MAX_ERROR_BYTES: usize = 16 << 10;
/// How long metadata requests are retried. An unreachable server is probably misconfigured, which should be reported soon.
const METADATA_RETRY_TIMEOUT: Duration = Duration::from_secs(16);
/// Hugging Face refuses to send a very large file in one answer.
const MAX_RANGE_BYTES: u64 = 8 << 30;
const LONGEST_PAUSE: Duration = Duration::from_secs(15);
const FIRST_PAUSE: Duration = Duration::from_millis(250);

pub(super) enum Origin {
    Hub(Hub),
    S3(S3),
}

impl Origin {
    pub(super) async fn open(
        wanted: &DownloadRequest,
        secrets: &Secrets,
        settings: &WeightCache,
    ) -> Result<Self, FetchError> {
        let credentials = secrets.read(wanted.secret.as_deref()).await?;
        let endpoint = |given: &Option<String>, variable: &str| {
            let text = given.clone().or_else(|| std::env::var(variable).ok().filter(|text| !text.is_empty()));
            let parse = |text: String| Url::parse(&text).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
            text.map(|text| parse(text).ok_or_else(|| FetchError::Setup("the endpoint is not an HTTP URL".into())))
                .transpose()
        };
        let session = |key: &str, endpoint: Option<&Url>| Session::new(credentials.hint(key), endpoint, settings);
        Ok(match &wanted.remote {
            Remote::Hub { repository, revision, .. } => {
                let endpoint = endpoint(&settings.hub_endpoint, "HF_ENDPOINT")?;
                Self::Hub(Hub::new(
                    session("HF_TOKEN", endpoint.as_ref())?,
                    endpoint,
                    (repository, revision),
                    &credentials,
                )?)
            }
            Remote::S3 { bucket, .. } => {
                let endpoint = endpoint(&settings.s3_endpoint, "AWS_ENDPOINT_URL")?;
                let session = session("AWS_ACCESS_KEY_ID", endpoint.as_ref())?;
                Self::S3(S3::new(session, endpoint, bucket, &wanted.remote, &credentials)?)
            }
        })
    }

    pub(super) async fn resolve(&self) -> Result<String, FetchError> {
        match self {
            Self::Hub(hub) => hub.resolve().await,
            Self::S3(s3) => s3.list().await.map(|(revision, _)| revision),
        }
    }

    pub(super) async fn list(&self, revision: &str) -> Result<Vec<File>, FetchError> {
        match self {
            Self::Hub(hub) => hub.list(revision).await,
            Self::S3(s3) => {
                let (found, files) = s3.list().await?;
                if found == revision { Ok(files) } else { Err(FetchError::Changed) }
            }
        }
    }

    /// Finds a checksum, where the listing has none.
    pub(super) async fn complete(&self, file: &mut File) -> Result<(), FetchError> {
        if let Self::S3(s3) = self {
            file.checksum = s3.checksum_of(file).await?;
        }
        Ok(())
    }

    pub(super) async fn read(&self, revision: &str, file: &File, offset: u64) -> Result<Response, FetchError> {
        let (session, request) = match self {
            Self::Hub(hub) => (&hub.session, hub.file(revision, file)),
            Self::S3(s3) => (&s3.session, s3.file(file)),
        };
        let range = match offset {
            _ if file.size - offset > MAX_RANGE_BYTES => {
                Some(format!("bytes={offset}-{}", offset + MAX_RANGE_BYTES - 1))
            }
            0 => None,
            _ => Some(format!("bytes={offset}-")),
        };
        let request = match range {
            Some(range) => request.header(RANGE, range),
            None => request,
        };
        session.send(request).await
    }
}

pub(super) struct Session {
    /// It drops `Authorization` when it is redirected to another host.
    pub(super) client: Client,
    hint: String,
}

impl Session {
    fn new(hint: String, endpoint: Option<&Url>, settings: &WeightCache) -> Result<Self, FetchError> {
        let builder = || {
            let agent = concat!("llmgw/", env!("CARGO_PKG_VERSION"));
            Client::builder().user_agent(agent).connect_timeout(CONNECT_TIMEOUT).read_timeout(settings.stall_timeout)
        };
        // A node without any certificate authority can still use plain HTTP.
        let is_plain = endpoint.is_some_and(|url| url.scheme() == "http");
        let client =
            builder().build().or_else(|error| if is_plain { builder().tls_certs_only([]).build() } else { Err(error) });
        Ok(Self { client: client.map_err(|error| FetchError::Setup(FetchError::from(error).to_string()))?, hint })
    }

    /// Sends a request, and converts any status other than a success into an error.
    pub(super) async fn send(&self, request: RequestBuilder) -> Result<Response, FetchError> {
        let response = request.send().await?;
        let status = response.status();
        if status.is_success() {
            return Ok(response);
        }
        let [header, region, retry_after] = ["x-error-message", "x-amz-bucket-region", "retry-after"].map(|name| {
            response.headers().get(name).map(|value| String::from_utf8_lossy(value.as_bytes()).into_owned())
        });
        let retry_after = Duration::from_secs(retry_after.and_then(|seconds| seconds.parse().ok()).unwrap_or(0));
        let body =
            String::from_utf8_lossy(&read_whole(response, MAX_ERROR_BYTES).await.unwrap_or_default()).into_owned();
        let element = |name: &str| Some(body.split_once(&format!("<{name}>"))?.1.split_once('<')?.0.to_owned());
        let detail = header.or_else(|| element("Message")).or_else(|| element("Code"));
        let detail =
            detail.map(|detail| format!(": {:.300}", detail.replace(char::is_control, " "))).unwrap_or_default();
        Err(match status {
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => {
                FetchError::Denied { status, detail, hint: self.hint.clone() }
            }
            StatusCode::MOVED_PERMANENTLY | StatusCode::BAD_REQUEST if let Some(region) = region => {
                FetchError::Setup(format!(
                    "the server answers {status}{detail}; the bucket is in {region:.64}, which AWS_REGION must name"
                ))
            }
            StatusCode::NOT_FOUND => FetchError::Missing { detail },
            StatusCode::PRECONDITION_FAILED => FetchError::Changed,
            _ => FetchError::Refused { status, detail, retry_after },
        })
    }

    /// Reads a small response whole, and retries transient errors.
    pub(super) async fn send_with_retry(
        &self,
        request: impl Fn() -> RequestBuilder,
    ) -> Result<(http::HeaderMap, Vec<u8>), FetchError> {
        let mut backoff = Backoff::new(METADATA_RETRY_TIMEOUT);
        loop {
            let asked = async {
                let response = self.send(request()).await?;
                Ok((response.headers().clone(), read_whole(response, MAX_LISTING_BYTES).await?))
            };
            match asked.await {
                Err(error) => backoff.pause_after(error).await?,
                answer => return answer,
            }
        }
    }
}

/// Exponential backoff between attempts that make no progress, with a limit on the total wait.
pub(super) struct Backoff {
    left: Duration,
    pauses: ExponentialBackoff,
}

impl Backoff {
    pub(super) fn new(left: Duration) -> Self {
        let pauses =
            ExponentialBuilder::new().with_min_delay(FIRST_PAUSE).with_max_delay(LONGEST_PAUSE).without_max_times();
        Self { left, pauses: pauses.build() }
    }

    /// Waits before the next attempt. Returns the error instead if it is permanent or the time limit is used up.
    pub(super) async fn pause_after(&mut self, error: FetchError) -> Result<(), FetchError> {
        let asked = if let FetchError::Refused { retry_after, .. } = error { retry_after } else { Duration::ZERO };
        let pause = self.pauses.next().unwrap_or(LONGEST_PAUSE).max(asked);
        match self.left.checked_sub(pause) {
            Some(left) if error.is_transient() => self.left = left,
            _ => return Err(error),
        }
        tokio::time::sleep(pause).await;
        Ok(())
    }
}

async fn read_whole(mut response: Response, most: usize) -> Result<Vec<u8>, FetchError> {
    let mut body = Vec::new();
    while let Some(chunk) = response.chunk().await? {
        if body.len() + chunk.len() > most {
            return Err(FetchError::InvalidResponse("it is too long"));
        }
        body.extend_from_slice(&chunk);
    }
    Ok(body)
}
