//! Requests and responses about usage, single requests, the audit log and backups.

use llmgw_tenancy::{Amount, Level, Millis, Path};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{ChangeReport, Timestamp};

/// What to include in a report, and how to group its sums.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct ReportQuery {
    /// The start of the range, in milliseconds since the Unix epoch. For sums, the default is the start of the month.
    pub from: Option<Millis>,
    /// The exclusive end of the range, in milliseconds since the Unix epoch.
    pub to: Option<Millis>,
    pub under: Option<Path>,
    /// Include only the model with this served name.
    pub model: Option<String>,
    /// Sum for each scope of this level.
    pub level: Option<Level>,
    #[serde(default)]
    pub by_model: bool,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub by_user: bool,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub by_tag: bool,
    /// Sum for each period of this length.
    pub period: Option<Interval>,
    /// In the list of requests, include only those with this status: a code such as 429, a class such as 5xx, `error`,
    /// `failed`, `no-room`, `limit` or `invalid`.
    pub status: Option<String>,
    /// How many of the latest rows to list. The default is 100.
    pub limit: Option<u32>,
}

impl ReportQuery {
    /// The fields that each [`UsageRow`] has under this query, in order.
    pub fn usage_columns(&self) -> Vec<&'static str> {
        let groups = [
            self.period.map(|_| "period"),
            self.level.map(Level::name),
            self.by_model.then_some("model"),
            self.by_user.then_some("user"),
            self.by_tag.then_some("tag"),
        ];
        let sums = ["requests", "failed", "estimated", "promptTokens", "cachedTokens", "completionTokens", "cost"];
        groups.into_iter().flatten().chain(sums).collect()
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Interval {
    Hour,
    Day,
    Month,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct UsageReport {
    pub from: Timestamp,
    pub to: Option<Timestamp>,
    pub items: Vec<UsageRow>,
}

/// The sums of one group. It has only the grouping fields that the query asked for.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct UsageRow {
    /// The start of the period.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub period: Option<Timestamp>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub org: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub team: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub project: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub key: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub model: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub user: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tag: Option<String>,
    pub requests: i64,
    pub failed: i64,
    /// The number of requests whose token counts are estimates.
    pub estimated: i64,
    pub prompt_tokens: i64,
    pub cached_tokens: i64,
    pub completion_tokens: i64,
    /// The total cost, as a decimal amount.
    pub cost: String,
}

/// One request. A request that was refused has no pool, tokens or cost.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct RequestRecord {
    pub at: Timestamp,
    pub request_id: String,
    /// The path of the caller's key.
    pub key: String,
    /// The name that the client asked for.
    pub model: String,
    pub served_model: String,
    pub pool: Option<String>,
    pub status: i64,
    /// Whether the token counts are estimates, because the engine reported no final usage.
    pub estimated: bool,
    pub prompt_tokens: Option<i64>,
    pub cached_tokens: Option<i64>,
    pub completion_tokens: Option<i64>,
    pub cost: Option<Amount>,
    pub queue_ms: Option<i64>,
    pub ttft_ms: Option<i64>,
    pub duration_ms: Option<i64>,
    /// The end user that the request named.
    pub user: Option<String>,
    pub tags: Option<String>,
    /// The error's code. Only `/requests` fills in this and `reason`.
    pub code: Option<String>,
    /// The limit that refused the request.
    pub reason: Option<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct AuditEntry {
    pub at: Timestamp,
    pub actor: String,
    /// What was done, as a kind and a verb, such as `key.revoke`.
    pub action: String,
    pub subject: String,
    pub detail: Value,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RestoreQuery {
    /// Discard everything in the store, except its revocations and rotations.
    #[serde(default)]
    pub replace: bool,
    /// Paths, one on each line, whose keys come back although they were revoked after the backup.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub revive: String,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct RestoreReport {
    #[serde(flatten)]
    pub report: ChangeReport,
    pub rows: u64,
    /// The time of the backup's last change, if no record of later changes to keys was found.
    pub keys_as_of: Option<Timestamp>,
    /// The time of the backup's last change, if later changes were known only to gateways, which hold no accounts.
    pub accounts_as_of: Option<Timestamp>,
    /// Keys that were revoked after the backup, and stay revoked.
    pub revoked_keys: Vec<Path>,
    /// Keys that were rotated after the backup, and keep their newer secret.
    pub rotated_keys: Vec<Path>,
    /// Keys that were revoked after the backup, and work again.
    pub revived_keys: Vec<Path>,
}
