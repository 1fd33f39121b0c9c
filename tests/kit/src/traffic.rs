//! Background streaming traffic, for tests that disrupt a fleet while it serves.

use std::{sync::Arc, time::Instant};

use http::Method;
use parking_lot::Mutex;
use serde_json::json;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use crate::{Client, until};

/// Far more than any test waits for.
const MAX_REQUESTS_PER_CLIENT: usize = 20_000;

/// One request and its outcome.
#[derive(Debug, Clone)]
pub struct Sent {
    pub at: Instant,
    pub request_id: String,
    /// Empty in an error that Envoy made.
    replica: String,
    /// What the client saw, unless that was a complete response.
    pub failure: Option<String>,
}

/// Clients that each ask for one stream after another.
pub struct Traffic {
    sent: Arc<Mutex<Vec<Sent>>>,
    stop: CancellationToken,
    clients: JoinSet<()>,
}

impl Traffic {
    pub fn start(client: &Client, model: &str, clients: usize, tokens: u32) -> Self {
        let mut traffic = Self { sent: Arc::default(), stop: CancellationToken::new(), clients: JoinSet::new() };
        for number in 0..clients {
            let client = client.clone();
            let model = model.to_owned();
            let sent = traffic.sent.clone();
            let stop = traffic.stop.clone();
            traffic.clients.spawn(async move {
                for turn in (0..MAX_REQUESTS_PER_CLIENT).take_while(|_| !stop.is_cancelled()) {
                    let body = json!({"model": model, "prompt": format!("{number} {turn}"), "max_tokens": tokens, "stream": true});
                    let outcome = send(&client, body.to_string()).await;
                    sent.lock().push(outcome);
                }
            });
        }
        traffic
    }

    /// Waits for a response from this replica to a request that is yet to be sent.
    pub async fn reaches(&self, replica: &str) {
        let now = Instant::now();
        let is_it = |sent: &Sent| sent.at > now && sent.replica == replica && sent.failure.is_none();
        until(&format!("{replica} answers"), async || self.sent.lock().iter().any(is_it)).await;
    }

    /// Lets the open streams end, and returns every request.
    pub async fn finish(self) -> Vec<Sent> {
        self.stop.cancel();
        self.clients.join_all().await;
        let sent = std::mem::take(&mut *self.sent.lock());
        assert!(!sent.is_empty());
        sent
    }

    /// Lets the open streams end, and returns the requests that failed.
    pub async fn failures(self) -> Vec<Sent> {
        self.finish().await.into_iter().filter(|sent| sent.failure.is_some()).collect()
    }
}

async fn send(client: &Client, body: String) -> Sent {
    let at = Instant::now();
    let response = match client.open(Method::POST, "/v1/completions", &[], body).await {
        Ok(response) => response,
        Err(error) => {
            return Sent { at, request_id: String::new(), replica: String::new(), failure: Some(error.to_string()) };
        }
    };
    let [request_id, replica] = ["x-request-id", "x-llmgw-replica"].map(|name| response.header(name).to_owned());
    let text = response.finish().await.map_or_else(|error| error.to_string(), |response| response.text());
    let is_whole = text.contains(r#""finish_reason":"length""#) && !text.contains(r#""error""#);
    Sent { at, request_id, replica, failure: (!is_whole).then_some(text) }
}
