//! A Model's default and maximum values for the fields of a request.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::rules::FieldError;

/// Fields with which a client could jump the queue, read another's cache, hide tokens or make an engine contact a host.
const STEERING_FIELDS: [&str; 16] = [
    "priority",
    "cache_salt",
    "extra_key",
    "kv_transfer_params",
    "ec_transfer_params",
    "routed_dp_rank",
    "data_parallel_rank",
    "disagg_prefill_dp_rank",
    "lora",
    "lora_path",
    "rid",
    "request_id",
    "vllm_xargs",
    "id_slot",
    "multi_modal_uuids",
    "stream_interval",
];
/// Every field that some engine treats as a limit on output tokens. In llama.cpp, the last two override an API's own
/// field.
pub const CAP_FIELDS: [&str; 4] = ["max_tokens", "max_output_tokens", "max_completion_tokens", "n_predict"];
/// Fields that make an engine generate several choices for each prompt.
pub const CHOICE_FIELDS: [&str; 4] = ["n", "n_cmpl", "best_of", "beam_width"];
/// Fields that the gateway sets, or uses to count a prompt's tokens.
const GATEWAY_FIELDS: [&str; 16] = [
    "model",
    "stream",
    "stream_options",
    "timings_per_token",
    "cache_prompt",
    "store",
    "min_tokens",
    "messages",
    "prompt",
    "input",
    "system",
    "instructions",
    "tools",
    "functions",
    "documents",
    "query",
];
const MAX_FIELDS: usize = 64;

pub fn is_steering_field(name: &str) -> bool {
    STEERING_FIELDS.contains(&name) || name.starts_with("bootstrap_")
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Parameters {
    /// Values for the fields that a request leaves out, such as `temperature`.
    #[schemars(schema_with = "any_mapping")]
    pub defaults: BTreeMap<String, Value>,
    /// Upper limits for numeric request fields. A higher value is lowered to the limit. `max_tokens` covers the output cap of every API.
    pub maximums: BTreeMap<String, f64>,
}

fn any_mapping(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
    schemars::json_schema!({"type": "object", "x-kubernetes-preserve-unknown-fields": true})
}

impl Parameters {
    pub fn is_empty(&self) -> bool {
        self.defaults.is_empty() && self.maximums.is_empty()
    }

    pub fn default_cap(&self) -> Option<u64> {
        CAP_FIELDS.iter().filter_map(|name| self.defaults.get(*name)?.as_u64()).min()
    }

    pub fn maximum_cap(&self) -> Option<u64> {
        CAP_FIELDS.iter().filter_map(|name| self.maximums.get(*name)).map(|tokens| *tokens as u64).min()
    }

    /// Validates the parameters. Each error names its field as a Model does.
    pub fn field_errors(&self) -> Vec<FieldError> {
        if self.defaults.len().max(self.maximums.len()) > MAX_FIELDS {
            return vec![("spec.parameters".into(), format!("must have at most {MAX_FIELDS} fields of each kind"))];
        }
        let of_defaults = self.defaults.iter().filter_map(|(name, value)| {
            Some((format!("spec.parameters.defaults.{name}"), self.default_value_error(name, value)?.into()))
        });
        let of_maximums = self.maximums.iter().filter_map(|(name, value)| {
            Some((format!("spec.parameters.maximums.{name}"), maximum_error(name, *value)?.into()))
        });
        of_defaults.chain(of_maximums).collect()
    }

    fn default_value_error(&self, name: &str, value: &Value) -> Option<&'static str> {
        let is_cap = CAP_FIELDS.contains(&name);
        let maximum = if is_cap { self.maximum_cap().map(|cap| cap as f64) } else { self.maximums.get(name).copied() };
        if CHOICE_FIELDS.contains(&name) {
            Some("cannot have a default, since a client expects one answer")
        } else if is_cap && value.as_u64().is_none_or(|tokens| tokens == 0) {
            Some("must be a whole number of at least 1")
        } else if value.is_null() {
            Some("needs a value")
        } else if maximum.is_some_and(|maximum| value.as_f64().is_none_or(|value| value > maximum)) {
            Some("must be a number that is at most its maximum")
        } else {
            name_error(name)
        }
    }
}

fn maximum_error(name: &str, value: f64) -> Option<&'static str> {
    let is_count = CAP_FIELDS.contains(&name) || CHOICE_FIELDS.contains(&name);
    if !value.is_finite() {
        Some("must be a number")
    } else if is_count && (value < 1.0 || value.fract() != 0.0) {
        Some("must be a whole number of at least 1")
    } else {
        name_error(name)
    }
}

fn name_error(name: &str) -> Option<&'static str> {
    let is_word = name.bytes().all(|byte| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'_');
    if !is_word || !(1..=63).contains(&name.len()) {
        Some("must be named as in a request, such as `max_tokens` or `top_p`")
    } else if is_steering_field(name) || GATEWAY_FIELDS.contains(&name) {
        Some("is a field that the gateway manages")
    } else {
        None
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn field_errors(parameters: Value) -> Vec<String> {
        let parameters: Parameters = serde_json::from_value(parameters).unwrap();
        parameters.field_errors().into_iter().map(|(field, _)| field.replace("spec.parameters.", "")).collect()
    }

    #[test]
    fn invalid_parameters_are_rejected_with_their_field_name() {
        let sound =
            json!({"defaults": {"top_p": 0.9, "stop": ["x"], "max_tokens": 9}, "maximums": {"n": 2, "top_p": 1}});
        assert_eq!(field_errors(sound), [""; 0]);
        for (name, value) in
            [("n", json!(2)), ("priority", json!(0)), ("maxTokens", json!(9)), ("max_tokens", json!("9"))]
        {
            assert_eq!(field_errors(json!({"defaults": {name: value}})), [format!("defaults.{name}")]);
        }
        assert_eq!(field_errors(json!({"maximums": {"max_tokens": 0.5}})), ["maximums.max_tokens"]);
        let crossed = json!({"defaults": {"max_tokens": 9}, "maximums": {"max_output_tokens": 8}});
        assert_eq!(field_errors(crossed), ["defaults.max_tokens"]);
    }
}
