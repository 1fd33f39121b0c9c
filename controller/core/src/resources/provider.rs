//! A Model's `providers`.

use llmgw_config::{Settings, is_model_name};
use llmgw_fleet::rules::FieldError;
use schemars::JsonSchema;
use serde::Deserialize;

pub(super) const MAX_PROVIDERS: usize = 16;

#[derive(Debug, Clone, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase", expecting = "a mapping such as {name: acme, model: large-2}")]
pub struct Provider {
    /// The provider's name in the setting `providers`.
    #[schemars(length(max = 63))]
    pub name: String,
    /// What the provider calls the model.
    #[schemars(length(max = 253))]
    pub model: String,
    /// The most requests in flight at this provider. 256 if left out.
    #[serde(default = "default_concurrency")]
    #[schemars(range(min = 1, max = 1_000_000))]
    pub max_concurrency: u32,
    /// Backends with a higher priority get requests first. 10 if left out, which is below the engines' 100.
    #[serde(default = "default_priority")]
    pub priority: u32,
}

fn default_concurrency() -> u32 {
    256
}

fn default_priority() -> u32 {
    10
}

pub(super) fn field_errors(providers: &[Provider], settings: &Settings) -> Vec<FieldError> {
    if providers.len() > MAX_PROVIDERS {
        return vec![("spec.providers".into(), format!("must have at most {MAX_PROVIDERS} items"))];
    }
    let mistake = |(index, provider): (usize, &Provider)| {
        let (field, why) = match provider {
            Provider { name, .. } if !settings.providers.contains_key(name) => {
                ("name", format!("the setting `providers` has no `{name:.63}`"))
            }
            Provider { name, .. } if providers[..index].iter().any(|other| other.name == *name) => {
                ("name", "is listed twice".into())
            }
            Provider { model, .. } if !is_model_name(model) => {
                ("model", "must be 1 to 253 printable ASCII characters without spaces".into())
            }
            Provider { max_concurrency: 0 | 1_000_001.., .. } => ("maxConcurrency", "must be from 1 to 1000000".into()),
            _ => return None,
        };
        Some((format!("spec.providers[{index}].{field}"), why))
    };
    providers.iter().enumerate().filter_map(mistake).collect()
}
