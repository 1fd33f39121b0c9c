//! A Model's `prefill`, and the roles that go with it.

use llmgw_config::{EngineKind, OBJECT_NAME_PATTERN};
use llmgw_fleet::{Role, rules::FieldError};
use schemars::JsonSchema;
use serde::Deserialize;

use super::Model;

#[derive(Debug, Clone, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase", expecting = "a mapping such as {model: llama-prefill}")]
pub struct Prefill {
    /// The `metadata.name` of a Model with the same weights, whose profiles have `role: Prefill`.
    #[schemars(length(max = 253), pattern(OBJECT_NAME_PATTERN))]
    pub model: String,
    /// A prompt with fewer uncached tokens than this goes straight to decode. 1024 if left out.
    #[serde(default = "default_min_tokens")]
    pub min_tokens: u32,
}

fn default_min_tokens() -> u32 {
    1024
}

impl Model {
    fn roles(&self) -> impl Iterator<Item = (Option<Role>, EngineKind)> {
        let profiles = self.profiles.iter().map(|profile| (profile.workload.role, profile.workload.engine));
        profiles.chain(self.endpoints.iter().map(|endpoint| (endpoint.role, endpoint.engine)))
    }

    pub(crate) fn only_prefills(&self) -> bool {
        self.roles().any(|(role, _)| role == Some(Role::Prefill))
    }

    pub(super) fn role_error(&self) -> Option<FieldError> {
        let decodes = self.roles().any(|(role, _)| role == Some(Role::Decode));
        let list = if self.profiles.is_empty() { "spec.endpoints" } else { "spec.profiles" };
        let (field, why) = match &self.prefill {
            _ if self.only_prefills() && self.roles().any(|(role, _)| role != Some(Role::Prefill)) => {
                (list, "must all have `role: Prefill` if one has; put those in a Model of their own")
            }
            None if decodes => ("spec.prefill", "is required beside `role: Decode`"),
            Some(_) if !decodes => ("spec.prefill", "needs a profile or an endpoint with `role: Decode`"),
            _ => return None,
        };
        Some((field.into(), why.into()))
    }

    /// Explains why this Model's `prefill` cannot be paired with one of `models`, if it cannot.
    pub(super) fn pairing_error<'a>(&self, mut models: impl Iterator<Item = &'a Model>) -> Option<String> {
        let name = &self.prefill.as_ref()?.model;
        let Some(other) = models.find(|other| other.name == *name && other.only_prefills()) else {
            return Some(format!("no Model named `{name:.300}` has `role: Prefill`"));
        };
        let mut decodes = self.roles().filter(|(role, _)| role.is_some());
        let (_, engine) = decodes.find(|(_, engine)| other.roles().all(|(_, theirs)| theirs != *engine))?;
        Some(format!("`{name}` does not run {engine}, and only engines of one kind can be paired"))
    }
}
