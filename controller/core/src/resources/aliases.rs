//! The aliases that can clash with another Model's without being equal to them: wildcards, and weighted aliases.

use llmgw_config::Wildcard;
use schemars::JsonSchema;
use serde::Deserialize;

use super::Model;

#[derive(Debug, Clone, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a mapping such as {name: chat, weight: 10}")]
pub struct WeightedAlias {
    /// What clients send as `model`. It may have one `*`.
    #[schemars(length(max = 253))]
    pub name: String,
    /// This Model's share of the alias's traffic, relative to the sum of all the weights for the name.
    pub weight: u32,
}

/// The aliases that Models have been given so far.
#[derive(Default)]
pub(super) struct AliasClaims(Vec<Claim>);

struct Claim {
    alias: String,
    is_weighted: bool,
    model: String,
}

impl Claim {
    fn all_of(model: &Model) -> impl Iterator<Item = Self> {
        let wildcards = model.aliases.iter().filter(|alias| alias.contains('*')).map(|alias| (alias, false));
        let weighted = model.weighted_aliases.iter().map(|alias| (&alias.name, true));
        wildcards.chain(weighted).map(|(alias, is_weighted)| Self {
            alias: alias.clone(),
            is_weighted,
            model: model.name.clone(),
        })
    }

    fn overlaps(&self, other: &Self) -> bool {
        let is_shared = self.is_weighted && other.is_weighted && self.alias == other.alias;
        let wildcards = Wildcard::of(&self.alias).zip(Wildcard::of(&other.alias));
        !is_shared && wildcards.is_some_and(|(own, others)| own.overlaps(&others))
    }
}

impl AliasClaims {
    /// Describes how `model` conflicts with the Models that were added, if it does.
    pub(super) fn conflict(&self, model: &Model) -> Option<String> {
        for own in Claim::all_of(model) {
            if let Some(other) = self.0.iter().find(|other| own.overlaps(other)) {
                return Some(format!("`{}` overlaps `{}` of Model `{}`", own.alias, other.alias, other.model));
            }
        }
        let is_exclusive = |name: &String| model.exclusive_names().any(|own| own == name);
        if let Some(alias) = model.weighted_aliases.iter().find(|alias| is_exclusive(&alias.name)) {
            return Some(format!("`{}` cannot be both a weighted alias and another name of this Model", alias.name));
        }
        let shared = self.0.iter().find(|claim| claim.is_weighted && is_exclusive(&claim.alias))?;
        Some(format!("`{}` is a weighted alias of Model `{}`", shared.alias, shared.model))
    }

    pub(super) fn add(&mut self, model: &Model) {
        self.0.extend(Claim::all_of(model));
    }

    pub(super) fn remove(&mut self, model: &Model) {
        self.0.retain(|claim| claim.model != model.name);
    }
}
