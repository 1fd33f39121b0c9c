//! The traffic of a chaos run, and what each client saw.

use std::time::{Duration, Instant};

use fastrand::Rng;
use http::Method;
use serde_json::{Value, json};
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use super::{Plan, rig::MODELS};
use crate::{Client, HttpResponse, WAIT_TIMEOUT};

/// A client's pauses keep it below this for an hour.
const MAX_REQUESTS_PER_CLIENT: usize = 50_000;

/// The gateways that the clients call, and the keys that they use.
#[derive(Clone)]
pub(super) struct Targets {
    pub(super) gateways: Vec<Client>,
    pub(super) keys: Vec<String>,
}

/// The parameters of one request.
#[derive(Debug, Clone, Copy)]
pub(super) struct RequestSpec {
    pub(super) gateway: usize,
    pub(super) key: usize,
    pub(super) model: &'static str,
    pub(super) words: u64,
    pub(super) tokens: u64,
    pub(super) stream: bool,
    /// Whether the client disconnects as soon as the response begins.
    pub(super) leaves: bool,
}

/// How a request ended, as its client saw it.
#[derive(Debug, PartialEq)]
pub(super) enum RequestOutcome {
    /// A complete response, with the prompt and completion tokens that its usage reported.
    Whole([u64; 2]),
    Error(String),
    ConnectionCut,
    Left,
    Hung,
    /// An invalid response, which no injected fault can explain.
    Wrong(String),
}

impl RequestOutcome {
    pub(super) fn name(&self) -> String {
        match self {
            Self::Whole(_) => "whole".into(),
            Self::Error(code) => code.clone(),
            Self::ConnectionCut => "connection cut".into(),
            Self::Left => "the client left".into(),
            Self::Hung | Self::Wrong(_) => format!("{self:?}"),
        }
    }
}

/// One request and its outcome.
#[derive(Debug)]
pub(super) struct Sent {
    pub(super) request: RequestSpec,
    /// The request id, which is empty if no response headers arrived.
    pub(super) id: String,
    pub(super) began: Instant,
    pub(super) ended: Instant,
    pub(super) ending: RequestOutcome,
}

pub(super) async fn run(targets: Targets, plan: Plan, stop: CancellationToken) -> Vec<Sent> {
    let mut seeds = Rng::with_seed(plan.seed);
    let client = |_| run_client(targets.clone(), seeds.fork(), stop.clone());
    JoinSet::from_iter((0..plan.clients).map(client)).join_all().await.into_iter().flatten().collect()
}

async fn run_client(targets: Targets, mut rng: Rng, stop: CancellationToken) -> Vec<Sent> {
    let mut sent = Vec::new();
    while !stop.is_cancelled() && sent.len() < MAX_REQUESTS_PER_CLIENT {
        let stream = rng.u8(..4) > 0;
        let request = RequestSpec {
            gateway: rng.usize(..targets.gateways.len()),
            key: rng.usize(..targets.keys.len()),
            model: rng.choice(MODELS).unwrap(),
            words: rng.u64(1..400),
            tokens: rng.u64(2..50),
            stream,
            leaves: stream && rng.u8(..10) == 0,
        };
        sent.push(send(&targets, request, rng.u32(..)).await);
        tokio::time::sleep(Duration::from_millis(rng.u64(75..200))).await;
    }
    sent
}

/// Each `topic` makes another prompt, so that the prefix indexes keep turning over.
pub(super) async fn send(targets: &Targets, request: RequestSpec, topic: u32) -> Sent {
    let messages = json!([{"role": "user", "content": format!("{:05x} ", topic >> 12).repeat(request.words as usize)}]);
    let options = request.stream.then(|| json!({"include_usage": true}));
    let body = json!({"model": request.model, "messages": messages, "max_tokens": request.tokens, "stream": request.stream, "stream_options": options});
    let began = Instant::now();
    let mut id = String::new();
    let exchange = async {
        let headers = [("x-api-key", &*targets.keys[request.key])];
        let response =
            targets.gateways[request.gateway].open(Method::POST, "/v1/chat/completions", &headers, body.to_string());
        let response = response.await.ok()?;
        id = response.header("x-request-id").into();
        if request.leaves && response.status == 200 {
            return Some(RequestOutcome::Left);
        }
        let response = response.finish().await.ok()?;
        Some(classify(&response, request))
    };
    let ending = match tokio::time::timeout(WAIT_TIMEOUT, exchange).await {
        Ok(Some(ending)) => ending,
        Ok(None) => RequestOutcome::ConnectionCut,
        Err(_) => RequestOutcome::Hung,
    };
    Sent { request, id, began, ended: Instant::now(), ending }
}

fn classify(response: &HttpResponse, request: RequestSpec) -> RequestOutcome {
    let is_stream = request.stream && response.status == 200;
    let events = if is_stream { response.events() } else { vec![response.json()] };
    let last = events.last().unwrap_or(&Value::Null);
    let has_text =
        |event: &&Value| event["choices"][0]["delta"]["content"].as_str().is_some_and(|text| !text.is_empty());
    let is_complete = !is_stream
        || (events.iter().filter(has_text).count() as u64 == request.tokens
            && response.body.ends_with(b"data: [DONE]\n\n"));
    let usage = ["prompt_tokens", "completion_tokens"].map(|name| last["usage"][name].as_u64().unwrap_or(0));
    match (response.status, last["error"]["code"].as_str()) {
        (200 | 429 | 502..=504, Some(code)) => RequestOutcome::Error(code.into()),
        (200, None) if is_complete && usage[1] == request.tokens => RequestOutcome::Whole(usage),
        (status, _) => RequestOutcome::Wrong(format!("{status}: {}", response.text())),
    }
}
