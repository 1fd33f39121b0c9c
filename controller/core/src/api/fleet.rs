//! Requests and responses about nodes, benchmarks and traffic. The fleet's own views are in [`crate::views`].

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Cordon, checkup::Finding, traffic::Rates, views::BenchmarkView};

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct DrainQuery {
    /// Stop replicas even where their Models' `rollout.maxUnavailable` does not allow it.
    #[serde(default)]
    pub force: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct PreviewQuery {
    pub cordon: Cordon,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct LogQuery {
    /// The shard to read, for a replica on several nodes.
    #[serde(default)]
    pub rank: usize,
    /// How many of the latest lines to read. The default is 200.
    pub tail: Option<u32>,
    /// Continue from the previous response's `cursor`.
    pub cursor: Option<u64>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct LogPage {
    pub lines: Vec<String>,
    pub cursor: u64,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ProfileQuery {
    pub profile: Option<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct PlanQuery {
    /// The requests a second that the Model should serve.
    pub target_rps: f64,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct BenchmarkRequest {
    pub profile: Option<String>,
    pub replica: Option<String>,
    pub prompt_tokens: Option<u32>,
    pub output_tokens: Option<u32>,
    pub max_concurrency: u32,
    /// How long each level of concurrency is held.
    pub step_ms: u64,
    /// Also measure with 50% and with 90% of each prompt shared.
    #[serde(default)]
    pub sweep_prefix: bool,
}

/// A line of a running benchmark's response. The last line has a result or an error.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(untagged)]
pub enum BenchmarkUpdate {
    Failed { error: String },
    Finished { result: Box<BenchmarkView> },
    Running { replica: String, progress: BenchmarkProgress },
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(untagged, rename_all_fields = "camelCase")]
pub enum BenchmarkProgress {
    /// `done` and `left` count the steps of the current ramp.
    Measuring { prefix_percent: u32, concurrency: u32, done: usize, left: u32 },
    /// The replica is not ready yet. `starting` says what it is doing, once that is known.
    Starting {
        #[serde(skip_serializing_if = "Option::is_none")]
        starting: Option<String>,
    },
}

/// What all pickers are doing now, added up.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Activity {
    pub pickers: usize,
    /// The names of the priority bands, highest first.
    pub bands: Vec<String>,
    pub total: Rates,
    /// Each Model's activity, by served name.
    pub models: BTreeMap<String, ModelActivity>,
    /// The endpoints that have a request or a fault.
    pub endpoints: BTreeMap<String, EndpointActivity>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ModelActivity {
    #[serde(flatten)]
    pub rates: Rates,
    /// The queued requests, by band.
    pub queued: BTreeMap<String, u64>,
    /// By pool, the highest saturation that any picker reports.
    pub saturation: BTreeMap<String, f64>,
    /// The working set divided by the size of the KV caches. It is the highest that any picker reports.
    pub working_set: Option<f64>,
    #[serde(default)]
    pub held_conversations: u64,
    /// The queued request that has waited longest.
    pub oldest_request_id: Option<String>,
    pub oldest_wait_ms: Option<u64>,
    /// Every endpoint that the Model is routed to.
    pub endpoints: Vec<String>,
    /// Whether at least one picker has no usable replica of the Model.
    pub unusable: bool,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
pub struct EndpointActivity {
    pub inflight: u64,
    pub slots: Option<u32>,
    pub ejected: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Checkup {
    /// The controller's version.
    pub version: String,
    pub items: Vec<Finding>,
}
