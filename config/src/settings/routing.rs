//! The `routing` settings: how the picker watches replicas and chooses among them.

use std::{collections::BTreeMap, time::Duration};

use schemars::JsonSchema;
use serde::Deserialize;

use super::{Check, Prefix, Profile};
use crate::units::duration;

#[derive(Debug, Clone, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Routing {
    #[serde(deserialize_with = "duration")]
    pub scrape_interval: Duration,
    /// Ask engines for a stream's usage when the client did not.
    pub inject_usage: bool,
    /// Further endpoints to try after the first.
    pub retries: usize,
    /// Consecutive faults after which a replica gets a canary request. The replica is ejected if the canary fails.
    pub breaker_faults: u32,
    /// How long a replica's first ejection lasts. It doubles with each failed trial, up to `maxCooldown`.
    #[serde(deserialize_with = "duration")]
    pub cooldown: Duration,
    #[serde(deserialize_with = "duration")]
    pub max_cooldown: Duration,
    /// How long a replica may hold work without producing a token, beyond the time that its prefill may take.
    #[serde(deserialize_with = "duration")]
    pub stall_timeout: Duration,
    /// The slowest prefill, in tokens a second, that still counts as working.
    pub min_prefill_rate: u32,
    /// A picker that starts without a controller uses routes that it saved at most this long ago.
    #[serde(deserialize_with = "duration")]
    pub endpoint_cache_max_age: Duration,
    /// How long an engine may take to load a LoRA adapter.
    #[serde(deserialize_with = "duration")]
    pub adapter_load_timeout: Duration,
    pub default_profile: String,
    /// Additions to, and replacements of, the built-in profiles.
    profiles: BTreeMap<String, Profile>,
    pub prefix: Prefix,
    /// Records kept for `llmgw ctl explain`.
    pub explain_history: usize,
}

impl Default for Routing {
    fn default() -> Self {
        Self {
            scrape_interval: Duration::from_secs(2),
            inject_usage: true,
            retries: 3,
            breaker_faults: 3,
            cooldown: Duration::from_secs(15),
            max_cooldown: Duration::from_secs(300),
            stall_timeout: Duration::from_secs(30),
            min_prefill_rate: 200,
            endpoint_cache_max_age: Duration::from_secs(300),
            adapter_load_timeout: Duration::from_secs(20),
            default_profile: "chat".into(),
            profiles: BTreeMap::new(),
            prefix: Prefix::default(),
            explain_history: 10_000,
        }
    }
}

impl Routing {
    /// The built-in profiles and the user's own.
    pub fn profiles(&self) -> BTreeMap<String, Profile> {
        let mut all = Profile::built_in();
        all.extend(self.profiles.clone());
        all
    }

    pub(super) fn check(&self, check: &mut Check<'_>) {
        check.duration("routing.scrapeInterval", self.scrape_interval);
        check.within("routing.retries", self.retries, 0..=3);
        check.within("routing.breakerFaults", self.breaker_faults, 1..=1000);
        check.duration("routing.cooldown", self.cooldown);
        check.duration("routing.maxCooldown", self.max_cooldown);
        check.duration("routing.stallTimeout", self.stall_timeout);
        check.within("routing.minPrefillRate", self.min_prefill_rate, 1..=100_000_000);
        check.duration("routing.endpointCacheMaxAge", self.endpoint_cache_max_age);
        check.duration("routing.adapterLoadTimeout", self.adapter_load_timeout);
        if !self.profiles().contains_key(&self.default_profile) {
            check.fail("routing.defaultProfile", format!("no profile is named `{}`", self.default_profile));
        }
        for (name, profile) in &self.profiles {
            profile.check(name, check);
        }
        self.prefix.check(check);
        check.within("routing.explainHistory", self.explain_history, 0..=1_000_000);
    }
}
