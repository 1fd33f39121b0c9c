//! The picker's connections to engines.

use std::{cell::OnceCell, collections::HashMap, sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::{HeaderMap, HeaderValue, Method, Request, Response, StatusCode, header};
use http_body_util::{BodyExt, Full, Limited};
use hyper_util::{
    client::legacy::{Client, connect::HttpConnector},
    rt::{TokioExecutor, TokioTimer},
};
use llmgw_config::{
    Settings,
    settings::{Credential, Timeouts},
};
use llmgw_epp_core::dispatch::{Proxy, ReplicaSpec};
use llmgw_proto::envoy::tcp_keepalive;
use parking_lot::Mutex;

use crate::{
    credential::{self, CredentialError},
    engine_call::{BrokenBody, EngineCallError, MAX_RESPONSE_BYTES, ResponseBodyStream},
};

/// The size limit of each connection's read buffer, which would otherwise grow to 400 KB. This also limits the size of
/// response headers.
const READ_BUFFER_BYTES: usize = 64 << 10;

type PlainClient = Client<HttpConnector, Full<Bytes>>;
type CallResult = Result<Response<ResponseBodyStream>, EngineCallError>;

thread_local! {
    /// Each worker thread has its own client, so that forwarding a chunk never wakes another thread.
    static PLAIN_CLIENT: OnceCell<PlainClient> = const { OnceCell::new() };
}

#[derive(Clone)]
pub(crate) struct EngineClient {
    settings: Arc<Settings>,
    /// An HTTP client for each proxy in front of engines. Each client is pinned to one address of the proxy's host.
    proxy_clients: Arc<Mutex<HashMap<Arc<Proxy>, reqwest::Client>>>,
}

impl EngineClient {
    pub(crate) fn new(settings: Arc<Settings>) -> Self {
        Self { settings, proxy_clients: Arc::default() }
    }

    /// Checks that every credential's files can be used. An error is returned with the name of the credential.
    pub(crate) async fn check_credentials(&self) -> Result<(), (String, CredentialError)> {
        for (name, credential) in &self.settings.credentials {
            let key = credential::key_header(credential.key_file.as_deref(), None).await.map(drop);
            let authorities = credential::client_builder(true, credential.ca_file.as_deref()).await.map(drop);
            key.and(authorities).map_err(|error| (name.clone(), error))?;
        }
        Ok(())
    }

    /// Closes the connections to the proxies that none of `replicas` uses.
    pub(crate) fn keep_only<'a>(&self, replicas: impl Iterator<Item = &'a ReplicaSpec>) {
        let in_use = Vec::from_iter(replicas.filter_map(|replica| replica.access.proxy.as_ref()));
        self.proxy_clients.lock().retain(|proxy, _| in_use.contains(&proxy));
    }

    /// Sends a GET, or a POST if there is a `body`. The whole response must arrive within `time_limit`.
    pub(crate) async fn fetch(
        &self,
        engine: &ReplicaSpec,
        path: &str,
        body: Option<Vec<u8>>,
        time_limit: Duration,
    ) -> Result<(StatusCode, Bytes), EngineCallError> {
        let content_type = body.as_ref().map(|_| (header::CONTENT_TYPE, HeaderValue::from_static("application/json")));
        let exchange = async {
            let response = self.send(engine, path, HeaderMap::from_iter(content_type), body).await?;
            let status = response.status();
            let body = Limited::new(response.into_body(), MAX_RESPONSE_BYTES).collect().await;
            Ok((status, body.map_err(|_| EngineCallError::NoAnswer)?.to_bytes()))
        };
        tokio::time::timeout(time_limit, exchange).await.unwrap_or(Err(EngineCallError::NoAnswer))
    }

    /// Sends a GET, or a POST if there is a `body`. The future completes when the response headers arrive.
    pub(crate) fn send(
        &self,
        engine: &ReplicaSpec,
        path: &str,
        mut headers: HeaderMap,
        body: Option<Vec<u8>>,
    ) -> BoxFuture<'static, CallResult> {
        let method = if body.is_some() { Method::POST } else { Method::GET };
        if let Some(proxy) = engine.access.proxy.clone() {
            return Box::pin(self.clone().send_through(proxy, method, path.to_owned(), headers, body));
        }
        headers.extend(HeaderValue::try_from(engine.host()).ok().map(|host| (header::HOST, host)));
        let request = Request::builder().method(method).uri(format!("http://{}{path}", engine.address));
        let sending = request.body(Full::from(body.unwrap_or_default())).map(|mut request| {
            *request.headers_mut() = headers;
            PLAIN_CLIENT.with(|client| client.get_or_init(|| plain_client(&self.settings.timeouts)).request(request))
        });
        Box::pin(async move {
            let response = sending.map_err(|_| EngineCallError::Unreachable)?.await?;
            Ok(response.map(|body| body.map_err(|_| BrokenBody).boxed_unsync()))
        })
    }

    async fn send_through(
        self,
        proxy: Arc<Proxy>,
        method: Method,
        path: String,
        mut headers: HeaderMap,
        body: Option<Vec<u8>>,
    ) -> CallResult {
        let credential = proxy.credential.as_ref().and_then(|name| self.settings.credentials.get(name));
        if let Some(credential) = credential {
            headers.extend(
                credential::key_header(credential.key_file.as_deref(), credential.key_header.as_deref()).await?,
            );
        }
        let client = self.client_for(&proxy, credential).await?;
        let mut request = client.request(method, format!("{}{path}", proxy.url)).headers(headers);
        if let Some(body) = body {
            request = request.body(body);
        }
        let mut response = match request.send().await {
            Ok(response) => Response::from(response),
            Err(error) if error.is_connect() => return Err(CredentialError::from(error).into()),
            Err(_) => return Err(EngineCallError::NoAnswer),
        };
        // The proxy's session cookie belongs to the gateway and must not reach a client.
        response.headers_mut().remove(header::SET_COOKIE);
        Ok(response.map(|body| body.map_err(|_| BrokenBody).boxed_unsync()))
    }

    async fn client_for(
        &self,
        proxy: &Arc<Proxy>,
        credential: Option<&Credential>,
    ) -> Result<reqwest::Client, CredentialError> {
        if let Some(client) = self.proxy_clients.lock().get(proxy) {
            return Ok(client.clone());
        }
        let ca_file = credential.and_then(|credential| credential.ca_file.as_deref());
        let client = credential::client_builder(proxy.url.has_tls, ca_file)
            .await?
            .no_proxy()
            .resolve(&proxy.url.host, proxy.socket)
            .pool_idle_timeout(self.settings.timeouts.engine_idle())
            .build()?;
        self.proxy_clients.lock().insert(proxy.clone(), client.clone());
        Ok(client)
    }
}

fn plain_client(timeouts: &Timeouts) -> PlainClient {
    let mut connector = HttpConnector::new();
    connector.set_connect_timeout(Some(timeouts.connect));
    connector.set_nodelay(true);
    connector.set_keepalive(Some(tcp_keepalive::IDLE));
    connector.set_keepalive_interval(Some(tcp_keepalive::INTERVAL));
    connector.set_keepalive_retries(Some(tcp_keepalive::PROBES));
    let mut builder = Client::builder(TokioExecutor::new());
    builder.http1_max_buf_size(READ_BUFFER_BYTES);
    builder.pool_timer(TokioTimer::new()).pool_idle_timeout(timeouts.engine_idle()).build(connector)
}
