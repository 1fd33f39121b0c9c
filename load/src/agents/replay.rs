//! Runs agents against an OpenAI-compatible endpoint, on the real clock.

use std::{sync::Arc, time::Duration};

use futures_util::future::try_join_all;
use parking_lot::Mutex;
use serde_json::Value;
use tokio::time::{Instant, sleep, timeout_at};

use super::{Agent, BLOCK_TOKENS, RETRY_PAUSE, Score, Served, Slo, Tally, Trace, Turn};
use crate::{
    client::{Client, HttpResponse},
    prompts::chat_body,
};

/// The last events of a stream, which hold its usage, are within this many bytes of its end.
const TAIL_BYTES: usize = 4096;

#[derive(Debug, thiserror::Error)]
#[error("the endpoint answers {status}: {message:.300}")]
pub struct ReplayError {
    status: u16,
    message: String,
}

/// The configuration of a replay.
pub struct Replay {
    /// Each turn goes to one of them at random, as behind a load balancer.
    pub endpoints: Vec<Client>,
    pub model: String,
    pub trace: Arc<Trace>,
    pub agents: u32,
    pub warm_up: Duration,
    /// The length of the scored period, which follows the warm-up.
    pub duration: Duration,
    pub slo: Slo,
    /// The engines run this many times faster than real ones, and so do the agents. All other times here are at real speed.
    pub speed: u32,
    pub seed: u32,
}

/// The times of the turn that an agent has open.
#[derive(Default)]
struct OpenTurn {
    first_sent: Option<Duration>,
    first_token: Option<Duration>,
}

impl Replay {
    /// Fails if a turn is refused for a reason that a retry cannot fix.
    pub async fn run(&self) -> Result<Score, ReplayError> {
        let end = self.warm_up + self.duration;
        let tally = &Mutex::new(Tally::new(self.warm_up..end, self.slo));
        let start = Instant::now();
        let agents = (0..self.agents).map(|number| async move {
            let agent = Agent::new(self.trace.clone(), u64::from(self.seed) << 32 | u64::from(number), self.warm_up);
            let mut open = OpenTurn::default();
            if let Ok(error) = timeout_at(start + end / self.speed, self.play(agent, start, &mut open, tally)).await {
                return Err(error);
            }
            if let Some(first_sent) = open.first_sent {
                tally.lock().add_unfinished(first_sent, open.first_token);
            }
            Ok(())
        });
        try_join_all(agents).await?;
        Ok(std::mem::take(&mut *tally.lock()).score())
    }

    async fn play(&self, mut agent: Agent, start: Instant, open: &mut OpenTurn, tally: &Mutex<Tally>) -> ReplayError {
        loop {
            let turn = agent.next_turn();
            sleep(turn.pause / self.speed).await;
            let body = chat_body(&self.model, &turn.blocks, BLOCK_TOKENS, turn.prompt_tokens, turn.output_tokens);
            let body = bytes::Bytes::from(body);
            open.first_sent = Some(start.elapsed() * self.speed);
            loop {
                match self.attempt(&turn, body.clone(), start, open).await {
                    Ok(Some(served)) => {
                        tally.lock().add(served);
                        break;
                    }
                    Ok(None) => sleep(RETRY_PAUSE / self.speed).await,
                    Err(error) => return error,
                }
            }
            *open = OpenTurn::default();
        }
    }

    /// `None` if the turn should be sent again.
    async fn attempt(
        &self,
        turn: &Turn,
        body: bytes::Bytes,
        start: Instant,
        open: &mut OpenTurn,
    ) -> Result<Option<Served>, ReplayError> {
        let endpoint = &self.endpoints[fastrand::usize(..self.endpoints.len())];
        let headers = [("x-session-id", turn.session.as_str())];
        let Ok(mut response) = endpoint.open(http::Method::POST, "/v1/chat/completions", &headers, body).await else {
            return Ok(None);
        };
        open.first_token = None;
        while let Ok(true) = response.read_more().await {
            // A keep-alive is a comment, and has no choices.
            if open.first_token.is_none() && response.text().contains("\"choices\"") {
                open.first_token = Some(start.elapsed() * self.speed);
            }
        }
        if (400..500).contains(&response.status) && !matches!(response.status, 408 | 429) {
            let message = response.json()["error"]["message"].as_str().map_or_else(|| response.text(), Into::into);
            return Err(ReplayError { status: response.status, message });
        }
        let (Some(first_sent), Some(first_token), Some(usage)) =
            (open.first_sent, open.first_token, usage_in(&response))
        else {
            return Ok(None);
        };
        let count = |value: &Value| value.as_u64().unwrap_or(0) as u32;
        Ok(Some(Served {
            first_sent,
            first_token,
            ended: start.elapsed() * self.speed,
            prompt_tokens: count(&usage["prompt_tokens"]),
            cached_tokens: count(&usage["prompt_tokens_details"]["cached_tokens"]),
            output_tokens: count(&usage["completion_tokens"]),
        }))
    }
}

/// The usage that a stream reports, if it ended with `[DONE]`.
fn usage_in(response: &HttpResponse) -> Option<Value> {
    let tail = String::from_utf8_lossy(&response.body[response.body.len().saturating_sub(TAIL_BYTES)..]);
    let mut events = tail.lines().rev().filter_map(|line| line.strip_prefix("data:")).map(str::trim);
    if events.next()? != "[DONE]" {
        return None;
    }
    let mut event: Value = serde_json::from_str(events.next()?).ok()?;
    Some(event.get_mut("usage")?.take()).filter(Value::is_object)
}
