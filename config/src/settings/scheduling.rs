//! Settings for routing profiles, prefix indexes and session affinity.

use std::{collections::BTreeMap, time::Duration};

use schemars::JsonSchema;
use serde::Deserialize;

use super::{Check, is_label};
use crate::units::duration;

/// How to choose among the replicas that have room.
#[derive(Debug, Clone, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Profile {
    pub scorers: BTreeMap<String, f64>,
    pub picker: Picker,
    /// Use a pool of lower priority only when the higher ones are full. Otherwise all pools are scored together.
    pub pool_first: bool,
}

impl Default for Profile {
    fn default() -> Self {
        Self { scorers: BTreeMap::new(), picker: Picker::default(), pool_first: true }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Picker {
    #[serde(rename = "type")]
    pub kind: PickerKind,
    /// The softmax temperature. Other kinds of picker ignore it.
    pub temperature: f64,
}

impl Default for Picker {
    fn default() -> Self {
        Self { kind: PickerKind::MaxScore, temperature: 0.2 }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum PickerKind {
    MaxScore,
    P2c,
    Softmax,
    RoundRobin,
}

impl Profile {
    pub(super) fn built_in() -> BTreeMap<String, Self> {
        let profile = |name: &str, kind, scorers: &[(&str, f64)]| {
            let scorers = scorers.iter().map(|(scorer, weight)| ((*scorer).to_owned(), *weight)).collect();
            (name.to_owned(), Self { scorers, picker: Picker { kind, ..Picker::default() }, pool_first: true })
        };
        BTreeMap::from([
            profile("chat", PickerKind::MaxScore, &[("token-cost", 4.0), ("session", 2.0)]),
            profile("batch", PickerKind::MaxScore, &[("queue", 3.0), ("kv", 1.0), ("load", 1.0), ("prefix", 0.5)]),
            profile("long-context", PickerKind::Softmax, &[("kv", 3.0), ("prefix", 2.0), ("queue", 1.0)]),
            profile("debug", PickerKind::RoundRobin, &[]),
        ])
    }

    pub(super) fn check(&self, name: &str, check: &mut Check<'_>) {
        let field = format!("routing.profiles.{name}");
        if !is_label(name) {
            check.fail(&field, "a profile's name must be up to 63 letters, digits, `-` and `_`");
        }
        check.within(&format!("{field}.picker.temperature"), self.picker.temperature, 0.0..=1e6);
        for (scorer, weight) in &self.scorers {
            let field = format!("{field}.scorers.{scorer}");
            check.within(&field, *weight, 0.0..=1e6);
            if !check.scorers.contains(&scorer.as_str()) {
                check.fail(&field, format!("is not a scorer; there are: {}", check.scorers.join(", ")));
            }
        }
    }
}

#[derive(Debug, Clone, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Prefix {
    pub session_affinity: SessionAffinity,
    pub approx_tree: ApproxTree,
    pub precise: PreciseIndex,
}

/// The prefix cache index for Models with `prefixIndex: Precise`.
#[derive(Debug, Clone, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct PreciseIndex {
    #[serde(deserialize_with = "duration")]
    pub tokenize_timeout: Duration,
    /// The most requests that are tokenized at once. Further requests are routed without their tokens.
    pub max_tokenizing: usize,
    /// The most KV cache blocks that are indexed for each replica.
    pub max_blocks: usize,
}

impl Default for PreciseIndex {
    fn default() -> Self {
        Self { tokenize_timeout: Duration::from_millis(250), max_tokenizing: 64, max_blocks: 1_000_000 }
    }
}

#[derive(Debug, Clone, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct SessionAffinity {
    pub enabled: bool,
    pub header: String,
    /// A session leaves its replica when the replica's load reaches this multiple of the mean load.
    pub load_factor: f64,
}

impl Default for SessionAffinity {
    fn default() -> Self {
        Self { enabled: true, header: "x-session-id".into(), load_factor: 1.25 }
    }
}

/// The picker's estimate of what each engine has cached.
#[derive(Debug, Clone, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct ApproxTree {
    pub enabled: bool,
    /// The share of a prompt that must match for a hit.
    pub cache_threshold: f64,
    /// A replica's cache is ignored while its load exceeds the lowest load both by this amount and by the factor `balanceRelThreshold`.
    pub balance_abs_threshold: u32,
    pub balance_rel_threshold: f64,
    /// Blocks remembered for all replicas together.
    pub max_tree_size: usize,
    /// The size assumed for a cache whose engine does not state one.
    pub default_cache_tokens: u64,
}

impl Default for ApproxTree {
    fn default() -> Self {
        Self {
            enabled: true,
            cache_threshold: 0.3,
            balance_abs_threshold: 16,
            balance_rel_threshold: 1.5,
            max_tree_size: 2_000_000,
            default_cache_tokens: 250_000,
        }
    }
}

impl Prefix {
    pub(super) fn check(&self, check: &mut Check<'_>) {
        let Self { session_affinity: session, approx_tree: tree, precise } = self;
        check.duration("routing.prefix.precise.tokenizeTimeout", precise.tokenize_timeout);
        check.within("routing.prefix.precise.maxTokenizing", precise.max_tokenizing, 1..=100_000);
        check.within("routing.prefix.precise.maxBlocks", precise.max_blocks, 1..=100_000_000);
        if !is_label(&session.header) {
            check.fail("routing.prefix.sessionAffinity.header", "must be a header's name");
        }
        check.within("routing.prefix.sessionAffinity.loadFactor", session.load_factor, 1.0..=1000.0);
        check.within("routing.prefix.approxTree.cacheThreshold", tree.cache_threshold, 0.0..=1.0);
        check.within("routing.prefix.approxTree.balanceRelThreshold", tree.balance_rel_threshold, 1.0..=1000.0);
        check.within("routing.prefix.approxTree.maxTreeSize", tree.max_tree_size, 1..=1_000_000_000);
        check.within("routing.prefix.approxTree.defaultCacheTokens", tree.default_cache_tokens, 1..=1_000_000_000);
    }
}
