//! A request that the picker sends to an engine itself.

use std::{cell::OnceCell, net::SocketAddr};

use bytes::Bytes;
use http::{HeaderMap, Method, Request, response::Parts};
use http_body_util::{BodyExt, Full};
use hyper::body::{Body, Incoming};
use hyper_util::{
    client::legacy::{Client, ResponseFuture, connect::HttpConnector},
    rt::{TokioExecutor, TokioTimer},
};
use llmgw_config::settings::Timeouts;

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
    builder.pool_timer(TokioTimer::new()).pool_idle_timeout(timeouts.engine_idle()).build(connector)
}

/// Dropping it hangs up, which cancels the engine's work.
pub(crate) enum EngineCall {
    Asking(ResponseFuture),
    Reading(Incoming),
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
                let answer = answer.await.map(http::Response::into_parts);
                let (heard, next) = answer.map_or((Heard::Unreachable, Self::Over), |(head, body)| {
                    (Heard::Head(head.into()), Self::Reading(body))
                });
                *self = next;
                heard
            }
            Self::Reading(body) => match body.frame().await {
                Some(Ok(frame)) => Heard::Chunk {
                    bytes: frame.into_data().map(Vec::from).unwrap_or_default(),
                    is_last: body.is_end_stream(),
                },
                None => Heard::Chunk { bytes: Vec::new(), is_last: true },
                Some(Err(_)) => Heard::BrokeOff,
            },
            Self::Over => Heard::Unreachable,
        }
    }
}
