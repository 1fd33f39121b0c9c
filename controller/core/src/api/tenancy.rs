//! Requests and responses about the tenancy tree and the console's accounts. A scope is any node of that tree.

use llmgw_tenancy::{Amount, Level, Limits, Millis, Path, Period, TokenRule};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::Timestamp;
use crate::tenancy::{Amendment, AuditEvent, Declaration, Delivery, Email, ImportedScope, Role};

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ScopeQuery {
    pub level: Level,
    pub under: Option<Path>,
    /// Include deleted scopes and revoked keys.
    #[serde(default)]
    pub all: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct PathQuery {
    pub path: Path,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct DeleteQuery {
    pub path: Path,
    /// Also delete everything below the path.
    #[serde(default)]
    pub recursive: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct GatewayQuery {
    pub name: String,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct NewScope {
    pub path: Path,
    #[serde(default)]
    pub limits: Limits,
    /// Also create any missing parent scopes.
    #[serde(default)]
    pub parents: bool,
    /// When a key stops working, in milliseconds since the Unix epoch.
    pub expires_at: Option<Millis>,
    #[serde(default)]
    pub delivery: Delivery,
    /// Makes a key that accepts JWTs and has no secret.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub token: Option<TokenRule>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct ApplyRequest {
    pub scopes: Vec<Declaration>,
    /// Delete what is no longer declared.
    #[serde(default)]
    pub prune: bool,
    #[serde(default)]
    pub dry_run: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct ImportRequest {
    pub scopes: Vec<ImportedScope>,
    #[serde(default)]
    pub dry_run: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct RotateRequest {
    pub path: Path,
    /// How long the old secret keeps working.
    pub overlap_ms: Millis,
    #[serde(default)]
    pub delivery: Delivery,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct LimitsPatch {
    pub path: Path,
    /// Limits by name, with their new values. Null removes a limit.
    pub limits: Map<String, Value>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct TopUpRequest {
    pub path: Path,
    pub amount: Amount,
    /// The budget period to top up. By default the month, or the day if only the day has a budget.
    pub period: Option<Period>,
    /// When the top-up expires, in milliseconds since the Unix epoch. The default is the end of the current period.
    pub until: Option<Millis>,
}

/// What a change to the tenancy tree or to an account has done.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ChangeReport {
    pub changes: Vec<AuditEvent>,
    pub warnings: Vec<String>,
    /// The gateways that may still accept keys which the change has taken away.
    #[serde(default)]
    pub unconfirmed_gateways: Vec<String>,
    /// A new secret, which is shown only this once.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub key: Option<String>,
    /// A link that shows a new secret once.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub link: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub link_expires_at: Option<Timestamp>,
    /// The Kubernetes Secret that gets a new secret.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub delivered_in: Option<String>,
    /// A new password, which is shown only this once.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub password: Option<String>,
}

/// An organisation, a team, a project or a key.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ScopeView {
    pub path: Path,
    pub level: Level,
    /// `active`, `suspended` or `deleted`. A key can also be `revoked`, `expired`, `unclaimed` or `unissued`.
    pub state: String,
    pub limits: Limits,
    /// Today's spending as a decimal amount, or null if the caller may not see it.
    pub spent_today: Option<String>,
    pub spent_this_month: Option<String>,
    pub created_at: Timestamp,
    pub deleted_at: Option<Timestamp>,
    /// The Team resource that owns this scope.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub resource: Option<String>,
    #[serde(default)]
    pub top_ups: Vec<TopUpView>,
    #[serde(flatten)]
    pub key: Option<KeyView>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct TopUpView {
    pub period: Period,
    pub amount: Amount,
    pub until: Timestamp,
}

/// The fields that only a key has.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct KeyView {
    /// The JWTs that stand for the key.
    pub token: Option<TokenRule>,
    /// The secrets that work now.
    pub secrets: Vec<SecretView>,
    pub expires_at: Option<Timestamp>,
    pub last_used_at: Option<Timestamp>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct SecretView {
    /// The secret's first characters.
    pub prefix: String,
    pub expires_at: Option<Timestamp>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct LimitsView {
    /// Each level, from the organisation down.
    pub items: Vec<ScopeView>,
    /// The limits that result from all levels together.
    pub effective: Limits,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct NewAccount {
    pub email: Email,
    pub team: Option<Path>,
    pub role: Option<Role>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct AccountPatch {
    pub email: Email,
    pub change: Amendment,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct PasswordReset {
    pub email: Email,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct AccountView {
    pub email: Email,
    pub state: String,
    pub role: Role,
    pub team: Option<Path>,
    /// The project that holds the person's own keys.
    pub project: Option<Path>,
    /// The OpenID provider at which `subject` identifies the person.
    pub issuer: Option<String>,
    pub subject: Option<String>,
    pub created_at: Timestamp,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct SessionView {
    /// The caller's email address, or `admin` for the admin token.
    pub email: String,
    pub role: Role,
    pub team: Option<Path>,
    pub project: Option<Path>,
    pub expires_at: Option<Timestamp>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct SessionToken {
    pub token: String,
}
