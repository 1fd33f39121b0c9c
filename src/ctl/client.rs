use std::time::Duration;

use axum::body::{Body, to_bytes};
use http::{Method, Request, StatusCode, Uri};
use hyper_util::{
    client::legacy::{self, connect::HttpConnector},
    rt::TokioExecutor,
};
use llmgw_proto::transport::{Address, root_cause};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::Value;
use tokio::time::timeout;

use crate::{table::show, token};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// Longer than a commit may take, so that a change is seldom made after it was reported as failed.
pub(super) const TIMEOUT: Duration = Duration::from_secs(90);
const MAX_ANSWER_BYTES: usize = 256 << 20;

/// When no server has the answer, the last of these that occurred is the one to tell.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord, thiserror::Error)]
pub(crate) enum ClientError {
    #[error("{0} has no such route; --server must name the admin port of the controller")]
    NoRoute(String),
    #[error("{message}")]
    Refused { code: String, message: String },
    #[error("cannot ask {0}: {1}")]
    Unreachable(String, String),
    #[error("cannot ask {0}: it wants its admin token in {VARIABLE}", VARIABLE = token::VARIABLE)]
    Unauthorized(String),
}

pub(crate) struct Client {
    servers: Vec<String>,
    http: legacy::Client<HttpConnector, Body>,
}

pub(super) fn escaped(segment: &str) -> String {
    utf8_percent_encode(segment.trim(), NON_ALPHANUMERIC).to_string()
}

/// `route` with the members of `parameters` that are not null.
pub(super) fn with_query(route: &str, parameters: &Value) -> String {
    let given = parameters.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null());
    let pairs = given.map(|(name, value)| format!("{name}={}", value.as_str().map_or(value.to_string(), escaped)));
    format!("{route}?{}", Vec::from_iter(pairs).join("&"))
}

impl Client {
    pub(crate) fn new(servers: Vec<String>) -> Self {
        let mut connector = HttpConnector::new();
        connector.set_connect_timeout(Some(CONNECT_TIMEOUT));
        Self { servers, http: legacy::Client::builder(TokioExecutor::new()).build(connector) }
    }

    /// `path` is below `/admin/v1/`.
    pub(super) async fn ask(&self, method: Method, path: &str) -> Result<Value, ClientError> {
        self.tell(method, path, &Value::Null).await
    }

    pub(super) async fn tell(&self, method: Method, path: &str, body: &Value) -> Result<Value, ClientError> {
        let body = if body.is_null() { Body::empty() } else { body.to_string().into() };
        let answer =
            if method == Method::GET { self.get(path).await } else { self.send(method, path, body, TIMEOUT).await };
        answer?.json().await
    }

    pub(crate) async fn list(&self, kind: &str) -> Result<Vec<Value>, ClientError> {
        Ok(serde_json::from_value(self.ask(Method::GET, kind).await?["items"].take()).unwrap_or_default())
    }

    /// The first server's answer that is not an error.
    pub(super) async fn get(&self, path: &str) -> Result<Answer, ClientError> {
        let mut errors = Vec::new();
        for server in &self.servers {
            let answer = timeout(TIMEOUT, self.open_one(server, Method::GET, path, Body::empty())).await;
            match answer.unwrap_or_else(|_| Err(too_slow(server))) {
                Ok(answer) => return Ok(answer),
                Err(error) => errors.push(error),
            }
        }
        Err(errors.into_iter().max().unwrap_or_else(|| ClientError::NoRoute("no server".into())))
    }

    /// A change is sent only once, to the first server that is a controller.
    pub(super) async fn send(
        &self,
        method: Method,
        path: &str,
        body: Body,
        patience: Duration,
    ) -> Result<Answer, ClientError> {
        let server = match &self.servers[..] {
            [only] => only.clone(),
            _ => self.get("pools").await?.server,
        };
        timeout(patience, self.open_one(&server, method, path, body)).await.map_err(|_| too_slow(&server))?
    }

    async fn open_one(&self, server: &str, method: Method, path: &str, body: Body) -> Result<Answer, ClientError> {
        let base = if server.contains("://") { server.to_owned() } else { format!("http://{server}") };
        let uri: Uri = format!("{}/admin/v1/{path}", base.trim_end_matches('/'))
            .parse()
            .map_err(|error| unreachable(server, &error))?;
        let host = uri.host().unwrap_or_default().trim_matches(['[', ']']).to_owned();
        // The file's token belongs to this machine, and must not be shown to another.
        let own_token = || token::from_file().filter(|_| Address::Tcp { host, port: 0 }.is_local());
        let mut request = Request::builder().method(method).uri(uri).header("content-type", "application/json");
        if let Some(token) = token::from_environment().or_else(own_token) {
            request = request.header("authorization", format!("Bearer {token}"));
        }
        let request = request.body(body).map_err(|error| unreachable(server, &error))?;
        let (head, body) = self.http.request(request).await.map_err(|error| unreachable(server, &error))?.into_parts();
        let answer = Answer { server: server.into(), body: Body::new(body) };
        let json = match head.status {
            StatusCode::OK => return Ok(answer),
            StatusCode::UNAUTHORIZED => return Err(ClientError::Unauthorized(server.into())),
            _ => answer.json().await?,
        };
        match json["error"]["code"].as_str() {
            // The clients' port answers so.
            None | Some("unknown_path") => Err(ClientError::NoRoute(server.into())),
            Some(code) => Err(ClientError::Refused { code: code.into(), message: show(&json["error"]["message"]) }),
        }
    }
}

pub(super) struct Answer {
    server: String,
    pub(super) body: Body,
}

impl Answer {
    pub(super) async fn json(self) -> Result<Value, ClientError> {
        let bytes =
            timeout(TIMEOUT, to_bytes(self.body, MAX_ANSWER_BYTES)).await.map_err(|_| too_slow(&self.server))?;
        let json = serde_json::from_slice(&bytes.map_err(|error| unreachable(&self.server, &error))?);
        json.ok().filter(Value::is_object).ok_or(ClientError::NoRoute(self.server))
    }
}

fn unreachable(server: &str, error: &(dyn std::error::Error + 'static)) -> ClientError {
    ClientError::Unreachable(server.into(), root_cause(error))
}

fn too_slow(server: &str) -> ClientError {
    ClientError::Unreachable(server.into(), "it did not answer".into())
}
