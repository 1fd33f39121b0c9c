//! An HTTP client that records when each part of a response arrived.

use std::{
    net::SocketAddr,
    time::{Duration, Instant},
};

use bytes::Bytes;
use http::{HeaderMap, Method, Request};
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper_util::{
    client::legacy::{self, connect::HttpConnector},
    rt::{TokioExecutor, TokioTimer},
};
use serde_json::Value;

#[derive(Debug, thiserror::Error)]
pub enum ClientError {
    #[error("invalid request: {0}")]
    Invalid(#[from] http::Error),
    #[error("no answer: {0:?}")]
    Send(#[from] legacy::Error),
    #[error("the answer broke off: {0}")]
    Body(#[from] hyper::Error),
}

/// Keeps connections open between requests. Clones share them.
#[derive(Clone)]
pub struct Client {
    inner: legacy::Client<HttpConnector, Full<Bytes>>,
    server: SocketAddr,
    key: Option<String>,
}

impl Client {
    pub fn new(server: SocketAddr) -> Self {
        Self::with_protocol(server, false)
    }

    pub fn http2(server: SocketAddr) -> Self {
        Self::with_protocol(server, true)
    }

    fn with_protocol(server: SocketAddr, http2: bool) -> Self {
        let mut connector = HttpConnector::new();
        connector.set_nodelay(true);
        let mut builder = legacy::Client::builder(TokioExecutor::new());
        builder.pool_timer(TokioTimer::new()).pool_idle_timeout(Duration::from_secs(3)).http2_only(http2);
        Self { inner: builder.build(connector), server, key: None }
    }

    /// Sends this API key with every request.
    pub fn with_key(self, key: &str) -> Self {
        Self { key: Some(key.into()), ..self }
    }

    pub async fn get(&self, path: &str) -> Result<HttpResponse, ClientError> {
        self.open(Method::GET, path, &[], Bytes::new()).await?.finish().await
    }

    pub async fn post(
        &self,
        path: &str,
        headers: &[(&str, &str)],
        body: impl Into<Bytes>,
    ) -> Result<HttpResponse, ClientError> {
        self.open(Method::POST, path, headers, body).await?.finish().await
    }

    /// Returns once the headers have arrived. Dropping the response cancels the request.
    pub async fn open(
        &self,
        method: Method,
        path: &str,
        headers: &[(&str, &str)],
        body: impl Into<Bytes>,
    ) -> Result<HttpResponse, ClientError> {
        let mut request = Request::builder().method(method).uri(format!("http://{}{path}", self.server));
        if !headers.iter().any(|(name, _)| *name == "content-type") {
            request = request.header("content-type", "application/json");
        }
        if let Some(key) = &self.key {
            request = request.header("x-api-key", key);
        }
        for (name, value) in headers {
            request = request.header(*name, *value);
        }
        let sent = Instant::now();
        let (head, rest) = self.inner.request(request.body(Full::new(body.into()))?).await?.into_parts();
        Ok(HttpResponse {
            status: head.status.as_u16(),
            headers: head.headers,
            body: Vec::new(),
            first_byte: None,
            elapsed: sent.elapsed(),
            sent,
            rest,
        })
    }
}

/// An HTTP response whose body is read on demand, with its timings.
#[derive(Debug)]
pub struct HttpResponse {
    pub status: u16,
    pub headers: HeaderMap,
    /// The part of the body that has been read so far.
    pub body: Vec<u8>,
    /// From sending to the first byte of the body.
    pub first_byte: Option<Duration>,
    /// From sending to the last thing read.
    pub elapsed: Duration,
    sent: Instant,
    rest: Incoming,
}

impl HttpResponse {
    /// Returns false at the end of the body.
    pub async fn read_more(&mut self) -> Result<bool, ClientError> {
        let frame = self.rest.frame().await.transpose()?;
        self.elapsed = self.sent.elapsed();
        if let Some(data) = frame.as_ref().and_then(|frame| frame.data_ref()).filter(|data| !data.is_empty()) {
            self.first_byte.get_or_insert(self.elapsed);
            self.body.extend_from_slice(data);
        }
        Ok(frame.is_some())
    }

    pub async fn finish(mut self) -> Result<Self, ClientError> {
        while self.read_more().await? {}
        Ok(self)
    }

    /// The header's value, or an empty string if it is absent.
    pub fn header(&self, name: &str) -> &str {
        self.headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default()
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.body).into_owned()
    }

    /// Null if the body is not JSON.
    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap_or_default()
    }

    /// The data of each JSON event in a stream.
    pub fn events(&self) -> Vec<Value> {
        self.text().lines().filter_map(|line| serde_json::from_str(line.strip_prefix("data:")?).ok()).collect()
    }
}
