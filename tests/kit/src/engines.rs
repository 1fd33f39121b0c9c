//! Engines for tests: the simulator, and a mock whose responses the test writes.

use std::{
    io,
    net::SocketAddr,
    sync::{Arc, atomic::AtomicU16},
};

use axum::{body::Body, response::Response};
use bytes::Bytes;
use clap::Parser;
use http::{HeaderMap, Method, Request};
use http_body_util::BodyExt;
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use llmgw_sim::server::{Options, Server};
use parking_lot::Mutex;
use serde_json::Value;
use tokio::{
    net::{TcpListener, TcpSocket},
    sync::{mpsc, oneshot},
    task::JoinSet,
};
use tokio_stream::wrappers::UnboundedReceiverStream;
use tokio_util::task::AbortOnDropHandle;

use crate::{Client, WAIT_TIMEOUT, metric, until};

/// The simulated engine, as a task of this process.
pub struct Sim {
    pub address: SocketAddr,
    client: Client,
    task: AbortOnDropHandle<io::Result<()>>,
}

impl Sim {
    pub async fn start(flags: &str) -> Self {
        Self::start_at(([127, 0, 0, 1], 0).into(), flags).await
    }

    pub async fn start_at(listen: SocketAddr, flags: &str) -> Self {
        let line = format!("sim --listen {listen} {flags}");
        let server = Server::bind(Options::parse_from(line.split_whitespace())).unwrap();
        let address = server.address().unwrap();
        let (ready, is_ready) = oneshot::channel();
        let task = AbortOnDropHandle::new(tokio::spawn(server.run(|| ready.send(()).unwrap())));
        is_ready.await.unwrap();
        Self { address, client: Client::new(address), task }
    }

    /// Cuts every connection. The socket that is returned refuses new ones, and keeps other tests off the port.
    pub async fn kill(mut self) -> TcpSocket {
        self.task.abort();
        let _ = (&mut self.task).await;
        let socket = TcpSocket::new_v4().unwrap();
        socket.set_reuseaddr(true).unwrap();
        socket.bind(self.address).unwrap();
        socket
    }

    pub async fn set_faults(&self, faults: Value) {
        assert_eq!(self.client.open(Method::PUT, "/sim/faults", &[], faults.to_string()).await.unwrap().status, 200);
    }

    pub async fn metric(&self, name: &str) -> f64 {
        metric(&self.client.get("/metrics").await.unwrap().text(), &format!("vllm:{name}"), &[])
    }

    pub async fn until_holding(&self, requests: u32) {
        let held = async || self.metric("num_requests_running").await + self.metric("num_requests_waiting").await;
        until(&format!("the engine holds {requests} requests"), async || held().await == f64::from(requests)).await;
    }
}

/// An engine whose responses the test writes.
pub struct Mock {
    pub address: SocketAddr,
    /// What `/metrics` shows. Idle vLLM to begin with.
    pub metrics: Arc<Mutex<String>>,
    pub health_status: Arc<AtomicU16>,
    /// What `/v1/models` shows. No list to begin with.
    pub models: Arc<Mutex<Value>>,
    requests: tokio::sync::Mutex<mpsc::UnboundedReceiver<Received>>,
    _task: AbortOnDropHandle<()>,
}

/// A request that a [`Mock`] has received, and to which the test responds.
pub struct Received {
    pub target: String,
    pub headers: HeaderMap,
    pub body: Bytes,
    pub peer: SocketAddr,
    respond: oneshot::Sender<Response>,
}

/// The body of a streamed response. Dropping it ends the response normally.
pub struct ScriptedStream(mpsc::UnboundedSender<io::Result<Bytes>>);

impl Mock {
    pub async fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        let idle = "vllm:num_requests_running 0\nvllm:num_requests_waiting 0\nvllm:kv_cache_usage_perc 0\n";
        let metrics = Arc::new(Mutex::new(idle.to_owned()));
        let health_status = Arc::new(AtomicU16::new(200));
        let (sender, requests) = mpsc::unbounded_channel();
        let models = Arc::new(Mutex::new(Value::Null));
        let handler = MockHandler {
            models: models.clone(),
            metrics: metrics.clone(),
            health_status: health_status.clone(),
            sender,
        };
        let task = tokio::spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((stream, peer)) = listener.accept().await {
                stream.set_nodelay(true).unwrap();
                let handler = handler.clone();
                let service = service_fn(move |request| handler.clone().handle(request, peer));
                connections.spawn(http1::Builder::new().serve_connection(TokioIo::new(stream), service));
            }
        });
        Self { address, metrics, health_status, models, requests: requests.into(), _task: AbortOnDropHandle::new(task) }
    }

    /// The next request that is not a probe.
    pub async fn receive(&self) -> Received {
        tokio::time::timeout(WAIT_TIMEOUT, self.requests.lock().await.recv()).await.expect("no request came").unwrap()
    }

    pub async fn has_received(&self) -> bool {
        !self.requests.lock().await.is_empty()
    }
}

/// Responds to a [`Mock`]'s probes, and passes all other requests to the test.
#[derive(Clone)]
struct MockHandler {
    models: Arc<Mutex<Value>>,
    metrics: Arc<Mutex<String>>,
    health_status: Arc<AtomicU16>,
    sender: mpsc::UnboundedSender<Received>,
}

impl MockHandler {
    async fn handle(self, request: Request<Incoming>, peer: SocketAddr) -> io::Result<Response> {
        let (head, body) = request.into_parts();
        let health = self.health_status.load(std::sync::atomic::Ordering::Relaxed);
        match head.uri.path() {
            "/health" | "/ready" => return Ok(Response::builder().status(health).body(Body::empty()).unwrap()),
            "/metrics" => return Ok(Response::new(self.metrics.lock().clone().into())),
            "/v1/models" => return Ok(Response::new(self.models.lock().to_string().into())),
            _ => {}
        }
        let body = body.collect().await.map_err(io::Error::other)?.to_bytes();
        let (respond, response) = oneshot::channel();
        let _ = self.sender.send(Received { target: head.uri.to_string(), headers: head.headers, body, peer, respond });
        response.await.map_err(io::Error::other)
    }
}

impl Received {
    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap()
    }

    pub fn reply(self, status: u16, content_type: &str, body: impl Into<Body>) {
        self.reply_with(status, &[("content-type", content_type)], body);
    }

    pub fn reply_with(self, status: u16, headers: &[(&str, &str)], body: impl Into<Body>) {
        let mut head = Response::builder().status(status);
        for (name, value) in headers {
            head = head.header(*name, *value);
        }
        let _ = self.respond.send(head.body(body.into()).unwrap());
    }

    pub fn reply_ok(self) {
        self.reply(200, "application/json", r#"{"usage":{"prompt_tokens":1,"completion_tokens":1}}"#);
    }

    pub fn begin(self, content_type: &str) -> ScriptedStream {
        let (sender, chunks) = mpsc::unbounded_channel();
        self.reply(200, content_type, Body::from_stream(UnboundedReceiverStream::new(chunks)));
        ScriptedStream(sender)
    }

    pub async fn until_cancelled(mut self) {
        tokio::time::timeout(WAIT_TIMEOUT, self.respond.closed()).await.expect("the request was not cancelled");
    }
}

impl ScriptedStream {
    pub fn send(&self, chunk: impl Into<Bytes>) {
        let _ = self.0.send(Ok(chunk.into()));
    }

    /// Drops the connection.
    pub fn die(self) {
        let _ = self.0.send(Err(io::Error::other("scripted death")));
    }

    pub async fn until_cancelled(self) {
        tokio::time::timeout(WAIT_TIMEOUT, self.0.closed()).await.expect("the stream was not cancelled");
    }
}
