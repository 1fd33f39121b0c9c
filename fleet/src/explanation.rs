//! A picker's account of one request, as `llmgw ctl explain` and the console show it.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

/// What became of a request, and how its replica was chosen.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Explanation {
    pub request_id: String,
    pub route: Option<String>,
    /// The name that the client asked for.
    pub model: Option<String>,
    pub band: String,
    pub tenant: String,
    /// The path of the caller's key.
    pub key: Option<String>,
    pub finished: bool,
    pub status: Option<u16>,
    /// The error's code, if the request failed.
    pub code: Option<String>,
    /// The limit that refused the request.
    pub reason: Option<String>,
    /// The request's time in a queue. Null if the request never reached a queue.
    pub queue: Option<QueueVisit>,
    pub wait_reason: Option<String>,
    /// The routing profile.
    pub profile: Option<String>,
    pub replica: Option<String>,
    pub attempts: usize,
    pub cache_decision: Option<String>,
    pub ttft_ms: Option<u64>,
    pub duration_ms: Option<u64>,
    pub candidates: Vec<Candidate>,
    /// How many more replicas were considered.
    pub candidates_omitted: usize,
}

/// A request's time in a Model's queue.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct QueueVisit {
    pub model: String,
    pub waited_ms: u64,
    /// How many requests of the same or a higher band were in the queue when this request arrived.
    pub found_waiting: usize,
    /// How long the request waited in earlier attempts, which were refused.
    pub waited_before_ms: u64,
}

/// A replica that was considered for a request.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Candidate {
    pub replica: String,
    /// The data-parallel rank.
    pub rank: Option<u32>,
    pub pool: String,
    /// `scored`, or the reason why the replica was filtered out.
    pub state: String,
    /// The replica's position in the order of attempts, counted from 1.
    pub attempt: Option<usize>,
    /// The sequences that the replica had in flight.
    pub sequences: u32,
    /// The share of the prompt that the replica had cached.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub match_ratio: Option<f64>,
    /// The prefill that would come before the request's first token.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub wait_tokens: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub score: Option<f64>,
    /// Each scorer's result, by the scorer's name.
    #[serde(skip_serializing_if = "Map::is_empty")]
    #[schemars(with = "BTreeMap<String, f64>")]
    pub scorers: Map<String, Value>,
}
