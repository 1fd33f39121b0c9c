//! The limits of a LiteLLM key, team, user or organization.

use std::collections::BTreeSet;

use llmgw_config::is_model_name;
use llmgw_tenancy::{Amount, Limits};
use serde_json::Value;

use super::ModelGroups;

/// In a list of models, each of these names means that this level adds no restriction of its own.
const ALL_MODELS: [&str; 3] = ["all-proxy-models", "all-team-models", "*"];
const NO_MODELS: &str = "no-default-models";
const WITHOUT_EQUIVALENT: [&str; 8] = [
    "tpd_limit",
    "model_max_budget",
    "budget_limits",
    "soft_budget",
    "aliases",
    "access_group_ids",
    "policies",
    "allowed_routes",
];
const IN_METADATA: [&str; 4] = ["team_member_budget_id", "model_rpm_limit", "model_tpm_limit", "guardrails"];
const DAY_SECONDS: f64 = 86_400.0;
const MONTH_SECONDS: f64 = 30.0 * DAY_SECONDS;

/// Converts a row's limits, and returns notes on how the result differs from LiteLLM's.
pub(super) fn limits_of(row: &Value, groups: &ModelGroups) -> (Limits, Vec<String>) {
    // A row's own value takes precedence over the value in its linked budget.
    let field = |name: &str| if row[name].is_null() { &row["litellm_budget_table"][name] } else { &row[name] };
    let number = |name: &str| field(name).as_f64().or_else(|| field(name).as_str()?.parse().ok());
    let counts = ["rpm_limit", "tpm_limit", "max_parallel_requests"].map(|name| number(name).map(|count| count as u64));
    let [rpm, tpm, concurrency] = counts.map(|count| count.map(|count| count.clamp(1, 1_000_000_000_000)));
    let models = if counts.contains(&Some(0)) { Some(Vec::new()) } else { models_of(&row["models"], groups) };
    let mut limits = Limits { rpm, tpm, concurrency, models, ..Limits::default() };
    let mut notes = Vec::new();
    if let Some(budget) = number("max_budget") {
        let spent = row["spend"].as_f64().unwrap_or(0.0);
        notes.extend(set_budget(&mut limits, budget, spent, field("budget_duration").as_str()));
    }
    let in_row = WITHOUT_EQUIVALENT.into_iter().filter(|name| is_set(field(name)));
    let in_metadata = IN_METADATA.into_iter().filter(|name| is_set(&row["metadata"][name]));
    notes.extend(in_row.chain(in_metadata).map(|name| format!("`{name}` is not carried over")));
    (limits, notes)
}

/// Converts a list of allowed models. Returns `None` if it allows all of them, as an empty list does in LiteLLM.
fn models_of(listed: &Value, groups: &ModelGroups) -> Option<Vec<String>> {
    let names = Vec::from_iter(listed.as_array()?.iter().filter_map(Value::as_str));
    if names.is_empty() || names.iter().any(|name| ALL_MODELS.contains(name)) {
        return None;
    }
    let models = names.into_iter().filter(|name| *name != NO_MODELS).flat_map(|name| groups.expand(name));
    Some(BTreeSet::from_iter(models.filter(|name| is_model_name(name))).into_iter().collect())
}

/// Sets a daily or monthly budget. Returns a note if LiteLLM's period was neither a day nor a month.
fn set_budget(limits: &mut Limits, budget: f64, spent: f64, duration: Option<&str>) -> Option<String> {
    let amount = |units: f64| Amount((units * 1e6).round() as i64).clamp(Amount(0), Amount::MAX);
    let Some(seconds) = duration.and_then(seconds_of) else {
        let left = amount(budget - spent);
        limits.monthly_budget = Some(left);
        return Some(format!("its budget had no period, so the {left} that are left have become a monthly budget"));
    };
    let (period, limit, adjective) = if seconds <= DAY_SECONDS {
        (DAY_SECONDS, &mut limits.daily_budget, "daily")
    } else {
        (MONTH_SECONDS, &mut limits.monthly_budget, "monthly")
    };
    let scaled = amount(budget * period / seconds);
    *limit = Some(scaled);
    (seconds != period).then(|| {
        format!(
            "its budget of {budget} for {} has become a {adjective} budget of {scaled}",
            duration.unwrap_or_default()
        )
    })
}

fn seconds_of(duration: &str) -> Option<f64> {
    let (count, unit) = duration.split_at(duration.find(|c: char| !c.is_ascii_digit())?);
    let unit = match unit {
        "s" => 1.0,
        "m" => 60.0,
        "h" | "hourly" => 3600.0,
        "d" | "daily" => DAY_SECONDS,
        "w" | "weekly" => 7.0 * DAY_SECONDS,
        "mo" | "monthly" => MONTH_SECONDS,
        _ => return None,
    };
    Some(count.parse().unwrap_or(1.0) * unit).filter(|seconds| *seconds > 0.0)
}

fn is_set(value: &Value) -> bool {
    match value {
        Value::Null => false,
        Value::Array(items) => items.iter().any(|item| item != "llm_api_routes"),
        Value::Object(fields) => !fields.is_empty(),
        _ => true,
    }
}
