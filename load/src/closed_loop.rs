//! Closed-loop load on one engine: each client sends its next request when its last has ended.

use std::{
    error::Error,
    net::SocketAddr,
    time::{Duration, Instant},
};

use fastrand::Rng;
use futures_util::{StreamExt, stream::FuturesUnordered};
use serde_json::{Value, json};
use tokio::time::timeout;

use crate::{client::Client, prompts::WORDS};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(600);
/// Bounds the size of a response. A token's event is far smaller.
const MAX_BYTES_PER_TOKEN: usize = 4096;
const MIN_TIMINGS: usize = 3;

/// The engine to measure, and the shape of the requests.
#[derive(Debug, Clone)]
pub struct Load {
    pub engine: SocketAddr,
    pub model: String,
    /// The prompt has this many common words, which most tokenizers take as one token each.
    pub prompt_tokens: u32,
    pub output_tokens: u32,
    /// How much of each prompt all requests share.
    pub prefix_percent: u32,
    /// This must differ for each run, or the engine would have the last one's prompts cached.
    pub seed: u64,
}

#[derive(Debug, Clone, Copy)]
pub struct Timing {
    pub ttft: Duration,
    pub total: Duration,
    pub output_tokens: u32,
    /// The share of the prompt that was cached, if the engine reports it.
    pub cached_share: Option<f64>,
}

/// The result of a run at one concurrency.
#[derive(Debug, Default)]
pub struct Round {
    pub timings: Vec<Timing>,
    /// The first failure ends the round.
    pub failure: Option<String>,
}

impl Load {
    /// Lasts at least `duration` from when every client has had one response, and until there is one more for each.
    pub async fn run(&self, concurrency: u32, duration: Duration) -> Round {
        let mut rng = Rng::with_seed(self.seed.wrapping_add(concurrency.into()));
        let shared = self.prompt_tokens * self.prefix_percent / 100;
        let prefix = words(&mut Rng::with_seed(self.seed.wrapping_sub(self.prefix_percent.into())), shared);
        let mut send = |output_tokens: u32, is_first: bool| {
            let prompt = prefix.clone() + &words(&mut rng, self.prompt_tokens - shared);
            let sent = Instant::now();
            async move {
                let result = timeout(REQUEST_TIMEOUT, self.time_request(prompt, output_tokens)).await;
                (is_first, sent, result.unwrap_or_else(|_| Err("no whole answer within ten minutes".into())))
            }
        };
        // First responses of different lengths keep the clients out of step, as real ones are.
        let lengths = (1..=concurrency).map(|place| (self.output_tokens * place).div_ceil(concurrency));
        let mut open = FuturesUnordered::from_iter(lengths.map(|length| send(length, true)));
        let mut round = Round::default();
        let mut warming = concurrency;
        let mut began = None;
        while let Some((is_first, sent, result)) = open.next().await {
            let timing = match result {
                Ok(timing) => timing,
                Err(why) => return Round { failure: Some(why), ..round },
            };
            if began.is_some_and(|began| sent >= began) {
                round.timings.push(timing);
            }
            warming -= u32::from(is_first);
            let has_enough = round.timings.len() >= MIN_TIMINGS.max(concurrency as usize);
            if warming == 0 {
                let measuring_since = *began.get_or_insert_with(Instant::now);
                if has_enough && measuring_since.elapsed() >= duration {
                    break;
                }
            }
            open.push(send(self.output_tokens, false));
        }
        round
    }

    async fn time_request(&self, prompt: String, output_tokens: u32) -> Result<Timing, String> {
        let body = json!({
            "model": self.model, "prompt": prompt, "max_tokens": output_tokens, "ignore_eos": true, "temperature": 0,
            "stream": true, "stream_options": {"include_usage": true},
        });
        // llama.cpp closes a connection after a stream, without saying that it will.
        let opened = Client::new(self.engine).open(http::Method::POST, "/v1/completions", &[], body.to_string()).await;
        let mut response = opened.map_err(|error| cause_of(&error))?;
        while response.read_more().await.map_err(|error| cause_of(&error))? {
            if response.body.len() > MAX_BYTES_PER_TOKEN * (output_tokens as usize + 16) {
                return Err("the answer is longer than was asked for".into());
            }
        }
        let text = response.text();
        let mut events =
            text.lines().rev().filter_map(|line| serde_json::from_str::<Value>(line.strip_prefix("data:")?).ok());
        let last = events.next().unwrap_or_else(|| response.json());
        let usage = &last["usage"];
        let error_message = last["error"]["message"].as_str();
        let (200, Some(ttft), Some(tokens)) =
            (response.status, response.first_byte, usage["completion_tokens"].as_u64())
        else {
            return Err(format!(
                "the engine answers {}: {:.300}",
                response.status,
                error_message.unwrap_or("no count of tokens")
            ));
        };
        let cached = usage["prompt_tokens_details"]["cached_tokens"].as_f64();
        let cached_share = cached.zip(usage["prompt_tokens"].as_f64()).map(|(cached, all)| cached / all.max(1.0));
        Ok(Timing { ttft, total: response.elapsed, output_tokens: tokens as u32, cached_share })
    }
}

fn cause_of(error: &dyn Error) -> String {
    error.source().map_or_else(|| error.to_string(), cause_of)
}

fn words(rng: &mut Rng, count: u32) -> String {
    (0..count).flat_map(|_| [" ", WORDS[rng.usize(..WORDS.len())]]).collect()
}
