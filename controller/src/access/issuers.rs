//! Fetches each issuer's public keys for the pickers. While an issuer is unreachable, its last keys stay in use.

use std::time::Duration;

use futures_util::future::join_all;
use llmgw_config::{is_secure_url, settings::Issuer};
use llmgw_controller_core::checkup::TaskFailureKind;
use llmgw_proto::transport::root_cause;
use serde::Deserialize;
use serde_json::Value;
use tokio::time::{sleep, timeout};

use crate::{
    http_client::{HttpClient, HttpError},
    hub::Hub,
};

/// The shortest wait between fetches. A token with an unknown key id triggers a fetch and anyone can send such a token,
/// so this keeps the issuer from being flooded.
const MIN_PAUSE: Duration = Duration::from_secs(5);
const CLUSTER_TIMEOUT: Duration = Duration::from_secs(10);
const DISCOVERY_PATH: &str = "/.well-known/openid-configuration";

#[derive(Debug, thiserror::Error)]
enum FetchError {
    #[error(transparent)]
    HttpClient(#[from] HttpError),
    #[error("its answer cannot be read: {0}")]
    Json(#[from] serde_json::Error),
    #[error("the API server does not tell them: {0}")]
    Cluster(String),
    #[error("`inCluster` needs a controller that runs with --kubernetes")]
    NoCluster,
    #[error("it calls itself `{0}`")]
    OtherName(String),
    #[error("its keys are at {0}, without TLS")]
    Insecure(String),
    #[error("it lists no key")]
    NoKeys,
}

/// The two fields that are needed from a discovery document. Issuers of workload tokens omit most of the fields that
/// OpenID Connect requires.
#[derive(Deserialize)]
struct Discovery {
    issuer: String,
    jwks_uri: String,
}

pub(super) async fn keep_fetching(hub: &Hub, cluster: Option<&kube::Client>) {
    let follow = async |(name, issuer): (&String, &Issuer)| {
        loop {
            let fetched = fetch(issuer, cluster).await.map(|(url, jwks)| hub.tenants.push_issuer_keys(name, url, jwks));
            let pause = if fetched.is_ok() { issuer.refresh_interval } else { Duration::ZERO };
            hub.task_failures.set(TaskFailureKind::Issuer, name, fetched.err().map(|error| error.to_string()));
            sleep(MIN_PAUSE.min(issuer.refresh_interval)).await;
            let _ = timeout(pause.saturating_sub(MIN_PAUSE), hub.issuer_refresh[name].notified()).await;
        }
    };
    join_all(hub.settings.auth.issuers.iter().map(follow)).await;
}

/// Returns the issuer's URL, which is the `iss` claim of its tokens, and its JSON Web Key Set.
async fn fetch(issuer: &Issuer, cluster: Option<&kube::Client>) -> Result<(String, String), FetchError> {
    let (url, jwks) = match &issuer.url {
        Some(url) => (url.clone(), from_web(url, issuer).await?),
        None => from_cluster(cluster.ok_or(FetchError::NoCluster)?).await?,
    };
    let jwks: Value = serde_json::from_slice(&jwks)?;
    if jwks["keys"].as_array().is_none_or(Vec::is_empty) {
        return Err(FetchError::NoKeys);
    }
    Ok((url, jwks.to_string()))
}

async fn from_web(url: &str, issuer: &Issuer) -> Result<Vec<u8>, FetchError> {
    let http_client = HttpClient::new(issuer.jwks_url.as_deref().unwrap_or(url), issuer.ca_file.as_deref()).await?;
    let jwks_url = match &issuer.jwks_url {
        Some(given) => given.clone(),
        None => {
            let document =
                http_client.fetch(http_client.get(&format!("{}{DISCOVERY_PATH}", url.trim_end_matches('/')))).await?;
            match serde_json::from_slice(&document)? {
                Discovery { issuer, .. } if issuer != url => return Err(FetchError::OtherName(issuer)),
                Discovery { jwks_uri, .. } if !is_secure_url(&jwks_uri) => return Err(FetchError::Insecure(jwks_uri)),
                Discovery { jwks_uri, .. } => jwks_uri,
            }
        }
    };
    Ok(http_client.fetch(http_client.get(&jwks_url)).await?)
}

/// Fetches the cluster's issuer URL and key set from the API server. This works even if the issuer URL is outside the
/// cluster or unreachable.
async fn from_cluster(client: &kube::Client) -> Result<(String, Vec<u8>), FetchError> {
    let get = async |path: &'static str| {
        let mut request = http::Request::new(Vec::new());
        *request.uri_mut() = http::Uri::from_static(path);
        let answer = timeout(CLUSTER_TIMEOUT, client.request_text(request)).await;
        answer
            .map_err(|late| FetchError::Cluster(late.to_string()))?
            .map_err(|error| FetchError::Cluster(root_cause(&error)))
    };
    let Discovery { issuer, .. } = serde_json::from_str(&get(DISCOVERY_PATH).await?)?;
    Ok((issuer, get("/openid/v1/jwks").await?.into()))
}
