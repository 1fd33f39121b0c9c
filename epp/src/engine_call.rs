//! A request that the picker sends to an engine itself.

use std::{cell::OnceCell, net::SocketAddr, time::Duration};

use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::{HeaderMap, Method, Request, Response, StatusCode, header, response::Parts};
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::{Body, Incoming};
use hyper_util::{
    client::legacy::{Client, ResponseFuture, connect::HttpConnector},
    rt::{TokioExecutor, TokioTimer},
};
use llmgw_config::settings::Timeouts;

/// Of an answer that is read whole.
pub(crate) const MAX_ANSWER_BYTES: usize = 16 << 20;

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
        let response = client.request(request).await;
        let response =
            response.map_err(|error| if error.is_connect() { AskError::Unreachable } else { AskError::NoAnswer })?;
        let status = response.status();
        let body = Limited::new(response.into_body(), MAX_ANSWER_BYTES).collect().await;
        Ok((status, body.map_err(|_| AskError::NoAnswer)?.to_bytes()))
    };
    tokio::time::timeout(patience, exchange).await.unwrap_or(Err(AskError::NoAnswer))
}

/// Dropping it hangs up, which cancels the engine's work.
pub(crate) enum EngineCall {
    Asking(ResponseFuture),
    Reading(Incoming),
    AskingProvider(BoxFuture<'static, Option<Response<reqwest::Body>>>),
    ReadingProvider(reqwest::Body),
    Over,
}

pub(crate) enum Heard {
    Head(Box<Parts>),
    Chunk {
        bytes: Vec<u8>,
        is_last: bool,
    },
    /// No head came.
    Unreachable,
    BrokeOff,
}

impl EngineCall {
    pub(crate) fn start(
        engine: SocketAddr,
        path: &str,
        headers: HeaderMap,
        body: Vec<u8>,
        timeouts: &Timeouts,
    ) -> Self {
        let Ok(uri) = format!("http://{engine}{path}").parse() else { return Self::Over };
        let mut request = Request::new(Full::new(body.into()));
        (*request.method_mut(), *request.uri_mut(), *request.headers_mut()) = (Method::POST, uri, headers);
        Self::Asking(CLIENT.with(|own| own.get_or_init(|| client(timeouts)).request(request)))
    }

    /// It may be dropped before it completes, and loses nothing then.
    pub(crate) async fn next(&mut self) -> Heard {
        match self {
            Self::Asking(answer) => {
                let answer = answer.await.ok();
                self.begin_reading(answer, Self::Reading)
            }
            Self::AskingProvider(answer) => {
                let answer = answer.await;
                self.begin_reading(answer, Self::ReadingProvider)
            }
            Self::Reading(body) => next_chunk(body).await,
            Self::ReadingProvider(body) => next_chunk(body).await,
            Self::Over => Heard::Unreachable,
        }
    }

    fn begin_reading<B>(&mut self, answer: Option<Response<B>>, reading: fn(B) -> Self) -> Heard {
        let Some((head, body)) = answer.map(Response::into_parts) else {
            *self = Self::Over;
            return Heard::Unreachable;
        };
        *self = reading(body);
        Heard::Head(head.into())
    }
}

async fn next_chunk(body: &mut (impl Body<Data = Bytes> + Unpin)) -> Heard {
    match body.frame().await {
        Some(Ok(frame)) => {
            Heard::Chunk { bytes: frame.into_data().map(Vec::from).unwrap_or_default(), is_last: body.is_end_stream() }
        }
        None => Heard::Chunk { bytes: Vec::new(), is_last: true },
        Some(Err(_)) => Heard::BrokeOff,
    }
}
