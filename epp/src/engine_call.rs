//! A request that the picker sends to an engine itself.

use std::{cell::OnceCell, net::SocketAddr, time::Duration};

use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::{HeaderMap, Method, Request, Response, StatusCode, header, response::Parts};
use http_body_util::{BodyExt, Full, Limited, combinators::UnsyncBoxBody};
use hyper::body::Body;
use hyper_util::{
    client::legacy::{Client, connect::HttpConnector},
    rt::{TokioExecutor, TokioTimer},
};
use llmgw_config::settings::Timeouts;
use llmgw_epp_core::{
    Api,
    dispatch::{Outcome, ReplicaSpec},
};
use llmgw_proto::envoy::tcp_keepalive;

use crate::providers::Providers;

/// Of an answer that is read whole.
const MAX_ANSWER_BYTES: usize = 16 << 20;

/// A connection keeps its buffer, which would otherwise grow to 400 KB. It also bounds an answer's head.
const READ_BUFFER_BYTES: usize = 64 << 10;

pub(crate) type EngineClient = Client<HttpConnector, Full<Bytes>>;

thread_local! {
    /// One for each of the picker's threads, so that a chunk passes through without waking another.
    static CLIENT: OnceCell<EngineClient> = const { OnceCell::new() };
}

pub(crate) fn client(timeouts: &Timeouts) -> EngineClient {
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

#[derive(Debug, thiserror::Error)]
pub(crate) enum AskError {
    #[error("the engine cannot be reached")]
    Unreachable,
    #[error("the engine did not answer")]
    NoAnswer,
}

impl From<hyper_util::client::legacy::Error> for AskError {
    fn from(error: hyper_util::client::legacy::Error) -> Self {
        if error.is_connect() { Self::Unreachable } else { Self::NoAnswer }
    }
}

pub(crate) fn thread_client(timeouts: &Timeouts) -> EngineClient {
    CLIENT.with(|own| own.get_or_init(|| client(timeouts)).clone())
}

/// A GET, or a POST if there is a `body`, whose whole answer must come within `patience`.
pub(crate) async fn ask(
    client: &EngineClient,
    engine: SocketAddr,
    path: &str,
    body: Option<Vec<u8>>,
    patience: Duration,
) -> Result<(StatusCode, Bytes), AskError> {
    let mut request = Request::get(format!("http://{engine}{path}"));
    if body.is_some() {
        request = request.method(Method::POST).header(header::CONTENT_TYPE, "application/json");
    }
    let request = request.body(Full::from(body.unwrap_or_default())).map_err(|_| AskError::NoAnswer)?;
    let exchange = async {
        let response = client.request(request).await?;
        let status = response.status();
        let body = Limited::new(response.into_body(), MAX_ANSWER_BYTES).collect().await;
        Ok((status, body.map_err(|_| AskError::NoAnswer)?.to_bytes()))
    };
    tokio::time::timeout(patience, exchange).await.unwrap_or(Err(AskError::NoAnswer))
}

/// Whatever answers the calls that the picker relays. Tests put their own engines here.
pub(crate) trait Upstreams: Send + Sync {
    fn call(&self, replica: &ReplicaSpec, api: Api, headers: HeaderMap, body: Vec<u8>) -> EngineCall;
}

pub(crate) struct Network {
    pub(crate) providers: Providers,
    pub(crate) timeouts: Timeouts,
}

impl Upstreams for Network {
    fn call(&self, replica: &ReplicaSpec, api: Api, headers: HeaderMap, body: Vec<u8>) -> EngineCall {
        if let Some(provider) = &replica.provider {
            let answer = self.providers.call(&provider.name, api, body);
            return EngineCall::new(async { answer.await.ok_or(AskError::NoAnswer) });
        }
        let Ok(uri) = format!("http://{}{}", replica.address, api.path()).parse() else { return EngineCall::Over };
        let mut request = Request::new(Full::new(body.into()));
        *request.method_mut() = Method::POST;
        *request.uri_mut() = uri;
        *request.headers_mut() = headers;
        let answer = CLIENT.with(|own| own.get_or_init(|| client(&self.timeouts)).request(request));
        EngineCall::new(async { Ok(answer.await?) })
    }
}

type AnswerBody = UnsyncBoxBody<Bytes, ()>;

/// Dropping it hangs up, which cancels the engine's work.
pub(crate) enum EngineCall {
    Asking(BoxFuture<'static, Result<Response<AnswerBody>, AskError>>),
    Reading(AnswerBody),
    Over,
}

pub(crate) enum Heard {
    Head(Box<Parts>),
    Chunk {
        bytes: Vec<u8>,
        is_last: bool,
    },
    /// No head came.
    Nothing(AskError),
    BrokeOff,
}

impl EngineCall {
    pub(crate) fn new<B>(answer: impl Future<Output = Result<Response<B>, AskError>> + Send + 'static) -> Self
    where
        B: Body<Data = Bytes> + Send + 'static,
    {
        Self::Asking(Box::pin(async { Ok(answer.await?.map(|body| body.map_err(drop).boxed_unsync())) }))
    }

    /// It may be dropped before it completes, and loses nothing then.
    pub(crate) async fn next(&mut self) -> Heard {
        let answer = match self {
            Self::Asking(answer) => answer.await,
            Self::Reading(body) => return next_chunk(body).await,
            Self::Over => Err(AskError::Unreachable),
        };
        match answer.map(Response::into_parts) {
            Ok((head, body)) => {
                *self = Self::Reading(body);
                Heard::Head(head.into())
            }
            Err(error) => {
                *self = Self::Over;
                Heard::Nothing(error)
            }
        }
    }

    /// The body of a successful answer.
    pub(crate) async fn read_whole(mut self) -> Result<Vec<u8>, Outcome> {
        let mut answer = Vec::new();
        loop {
            match self.next().await {
                Heard::Head(head) if head.status.is_success() => {}
                Heard::Head(head) => return Err(Outcome::of_error_status(head.status.as_u16())),
                Heard::Chunk { bytes, is_last } if answer.len() + bytes.len() <= MAX_ANSWER_BYTES => {
                    answer.extend(bytes);
                    if is_last {
                        return Ok(answer);
                    }
                }
                Heard::Nothing(AskError::Unreachable) => return Err(Outcome::TurnedAway),
                Heard::Nothing(AskError::NoAnswer) | Heard::Chunk { .. } | Heard::BrokeOff => {
                    return Err(Outcome::Fault);
                }
            }
        }
    }
}

async fn next_chunk(body: &mut AnswerBody) -> Heard {
    match body.frame().await {
        Some(Ok(frame)) => {
            Heard::Chunk { bytes: frame.into_data().map(Vec::from).unwrap_or_default(), is_last: body.is_end_stream() }
        }
        None => Heard::Chunk { bytes: Vec::new(), is_last: true },
        Some(Err(_)) => Heard::BrokeOff,
    }
}
