//! The client of the admin API.

use std::{sync::OnceLock, time::Duration};

use axum::body::{Body, to_bytes};
use http::{Method, StatusCode};
use llmgw_controller_core::api::{self, Endpoint, ErrorResponse, Input, List, PREFIX, endpoints};
use llmgw_proto::transport::{Address, root_cause};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use reqwest::{Body as Upload, Url, redirect};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Value, json};
use tokio::time::timeout;

use super::{login::Login, with_scheme};
use crate::{table::show, token};

const DEFAULT_SERVER: &str = "http://127.0.0.1:9090";
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// Longer than a commit may take, so that a change is seldom made after it was reported as failed.
pub(super) const TIMEOUT: Duration = Duration::from_secs(90);
const MAX_RESPONSE_BYTES: usize = 256 << 20;

/// When every server fails, the error that is listed last here is the one that is shown.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord, thiserror::Error)]
pub(crate) enum ClientError {
    #[error("the request's query cannot be encoded: {0}")]
    InvalidQuery(String),
    #[error("{0} has no such route; --server must name the admin port of the controller")]
    NoRoute(String),
    #[error("{message}")]
    Refused { code: String, message: String },
    #[error("cannot ask {0}: {1}")]
    Unreachable(String, String),
    #[error("cannot ask {0}: it wants its admin token in {VARIABLE}", VARIABLE = token::VARIABLE)]
    Unauthorized(String),
    #[error("your session at {0} has ended; run `llmgw ctl login`, or `llmgw ctl logout` to use the admin token")]
    LoggedOut(String),
    #[error("{0} has no console, or one that is too old for `ctl login`")]
    NoConsole(String),
    #[error("the response of {0} cannot be read ({1}); use the ctl of the controller's release")]
    Unreadable(String, String),
}

pub(crate) struct Client {
    servers: Vec<String>,
    /// Set if the only server is a gateway at which someone has logged in.
    session: Option<String>,
    http: OnceLock<reqwest::Client>,
}

/// A request that is ready to be sent.
pub(super) struct Request {
    method: Method,
    /// The path below the API's prefix, with its query.
    target: String,
    pub(super) body: Upload,
}

impl Request {
    /// `name` fills the path's parameter, if it has one.
    pub(super) fn new<I: Serialize, R>(endpoint: &Endpoint<I, R>, name: &str, input: &I) -> Result<Self, ClientError> {
        let method = match endpoint.method {
            api::Method::Get => Method::GET,
            api::Method::Post => Method::POST,
            api::Method::Put => Method::PUT,
            api::Method::Patch => Method::PATCH,
            api::Method::Delete => Method::DELETE,
        };
        let path = endpoint.path.replace("{name}", &utf8_percent_encode(name.trim(), NON_ALPHANUMERIC).to_string());
        match endpoint.input {
            Input::Nothing => Ok(Self { method, target: path, body: Upload::default() }),
            Input::Body => Ok(Self { method, target: path, body: json!(input).to_string().into() }),
            Input::Query | Input::QueryAndLines => {
                let query =
                    serde_urlencoded::to_string(input).map_err(|error| ClientError::InvalidQuery(error.to_string()))?;
                Ok(Self { method, target: format!("{path}?{query}"), body: Upload::default() })
            }
        }
    }
}

impl Client {
    /// The admin token in the environment takes precedence over a saved login, which may have expired.
    pub(crate) fn new(servers: Vec<String>) -> Self {
        let is_for_servers = |login: &Login| servers.iter().all(|server| server.trim_end_matches('/') == login.gateway);
        if let Some(login) = Login::saved().filter(|login| token::from_environment().is_none() && is_for_servers(login))
        {
            return Self::of_login(login);
        }
        let servers = if servers.is_empty() { vec![DEFAULT_SERVER.into()] } else { servers };
        Self { servers, session: None, http: OnceLock::new() }
    }

    pub(super) fn of_login(Login { gateway, token }: Login) -> Self {
        Self { servers: vec![gateway], session: Some(token), http: OnceLock::new() }
    }

    pub(super) fn is_logged_in(&self) -> bool {
        self.session.is_some()
    }

    pub(super) async fn call<I: Serialize, R: DeserializeOwned>(
        &self,
        endpoint: Endpoint<I, R>,
        input: &I,
    ) -> Result<R, ClientError> {
        self.call_on(endpoint, "", input).await
    }

    /// Calls an endpoint whose path names a node, a Model, a replica or a request.
    pub(super) async fn call_on<I: Serialize, R: DeserializeOwned>(
        &self,
        endpoint: Endpoint<I, R>,
        name: &str,
        input: &I,
    ) -> Result<R, ClientError> {
        let request = Request::new(&endpoint, name, input)?;
        let response = match endpoint.method {
            api::Method::Get => self.get(&request.target).await?,
            _ => self.send(request, TIMEOUT).await?,
        };
        response.json().await
    }

    pub(crate) async fn list<T: DeserializeOwned>(
        &self,
        endpoint: Endpoint<(), List<T>>,
    ) -> Result<Vec<T>, ClientError> {
        Ok(self.call(endpoint, &()).await?.items)
    }

    /// Returns the first response of any server that is not an error.
    pub(super) async fn get(&self, target: &str) -> Result<Response, ClientError> {
        let mut errors = Vec::new();
        for server in &self.servers {
            let request = Request { method: Method::GET, target: target.into(), body: Upload::default() };
            match timeout(TIMEOUT, self.send_to(server, request)).await {
                Ok(Ok(response)) => return Ok(response),
                Ok(Err(error)) => errors.push(error),
                Err(_) => errors.push(too_slow(server)),
            }
        }
        Err(errors.into_iter().max().unwrap_or_else(|| ClientError::NoRoute("no server".into())))
    }

    /// Sends a change only once, to the first server that is a controller.
    pub(super) async fn send(&self, request: Request, time_limit: Duration) -> Result<Response, ClientError> {
        let server = match &self.servers[..] {
            [only] => only.clone(),
            _ => self.get(endpoints::LIST_POOLS.path).await?.server,
        };
        timeout(time_limit, self.send_to(&server, request)).await.map_err(|_| too_slow(&server))?
    }

    async fn send_to(&self, server: &str, Request { method, target, body }: Request) -> Result<Response, ClientError> {
        let base = with_scheme(server, "http");
        let prefix = if self.is_logged_in() { "/console" } else { "" };
        let url = Url::parse(&format!("{}{prefix}{PREFIX}{target}", base.trim_end_matches('/')));
        let url = url.map_err(|error| unreachable(server, &error))?;
        let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']).to_owned();
        // The file's token belongs to this machine, and must not be shown to another.
        let own_token = || token::from_file().filter(|_| Address::Tcp { host, port: 0 }.is_local());
        let http = self.http().map_err(|error| unreachable(server, &error))?;
        let mut request = http.request(method, url).header("content-type", "application/json").body(body);
        if let Some(token) = self.session.clone().or_else(token::from_environment).or_else(own_token) {
            request = request.bearer_auth(token);
        }
        let response = request.send().await.map_err(|error| unreachable(server, &error))?;
        let status = response.status();
        let response = Response { server: server.into(), body: Body::from_stream(response.bytes_stream()) };
        let body: Value = match status {
            StatusCode::OK => return Ok(response),
            StatusCode::UNAUTHORIZED if !self.is_logged_in() => return Err(ClientError::Unauthorized(server.into())),
            _ if self.is_logged_in() => response.json().await.unwrap_or_default(),
            _ => response.json().await?,
        };
        let error = serde_json::from_value(body).map(|ErrorResponse { error }| error);
        // The clients' port responds with `unknown_path`.
        Err(match error.ok().filter(|error| error.code != "unknown_path") {
            Some(error) if error.code == "session_ended" => ClientError::LoggedOut(server.into()),
            Some(error) => ClientError::Refused { code: error.code, message: show(&error.message) },
            None if self.is_logged_in() => ClientError::NoConsole(server.into()),
            None => ClientError::NoRoute(server.into()),
        })
    }

    fn http(&self) -> reqwest::Result<&reqwest::Client> {
        if let Some(http) = self.http.get() {
            return Ok(http);
        }
        let mut builder =
            reqwest::Client::builder().connect_timeout(CONNECT_TIMEOUT).redirect(redirect::Policy::none());
        // An admin port is never behind a proxy, and a machine that needs no TLS may have no authorities at all.
        if !self.servers.iter().any(|server| server.starts_with("https:")) {
            builder = builder.no_proxy().tls_certs_only([]);
        }
        let built = builder.build()?;
        Ok(self.http.get_or_init(|| built))
    }
}

pub(super) struct Response {
    server: String,
    pub(super) body: Body,
}

impl Response {
    pub(super) async fn json<R: DeserializeOwned>(self) -> Result<R, ClientError> {
        let Self { server, body } = self;
        let bytes = timeout(TIMEOUT, to_bytes(body, MAX_RESPONSE_BYTES)).await.map_err(|_| too_slow(&server))?;
        let bytes = bytes.map_err(|error| unreachable(&server, &error))?;
        let Ok(object @ Value::Object(_)) = serde_json::from_slice(&bytes) else {
            return Err(ClientError::NoRoute(server));
        };
        serde_json::from_value(object).map_err(|error| ClientError::Unreadable(server, show(&error.to_string())))
    }
}

fn unreachable(server: &str, error: &(dyn std::error::Error + 'static)) -> ClientError {
    ClientError::Unreachable(server.into(), root_cause(error))
}

fn too_slow(server: &str) -> ClientError {
    ClientError::Unreachable(server.into(), "it did not answer".into())
}
