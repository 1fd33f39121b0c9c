//! The `admission` settings: queues, priority bands and fair share.

use std::{cmp::Reverse, collections::BTreeMap, time::Duration};

use schemars::JsonSchema;
use serde::Deserialize;

use super::{Check, is_label};
use crate::units::duration;

const MAX_BANDS: usize = 16;

#[derive(Debug, Clone, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Admission {
    /// Requests that may wait inside an engine, so that its batch refills without a pause.
    pub target_waiting_per_replica: u32,
    /// The share of an engine's KV cache above which it gets no more work.
    pub kv_ceiling: f64,
    #[serde(deserialize_with = "duration")]
    pub queue_ttl: Duration,
    /// The longest that a request waits for a model that has scaled to zero.
    #[serde(deserialize_with = "duration")]
    pub hold_timeout: Duration,
    pub queue_capacity_per_band: usize,
    /// Requests that a replica may hold while its metrics cannot be read and its size is unknown.
    pub stale_max_inflight: u32,
    /// The priority bands. They are served highest priority first, whatever their order in the file.
    pub bands: Vec<Band>,
    default_band: Option<String>,
    /// Each tenant's weight within its band. A tenant that is not listed has weight 1.
    pub tenant_weights: BTreeMap<String, f64>,
    /// For how long each replica in turn is kept free of lower bands' prompts. Zero turns that off.
    #[serde(deserialize_with = "duration")]
    pub quiet_turn: Duration,
}

#[derive(Debug, Clone, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Band {
    pub name: String,
    pub priority: i32,
    /// The share of a replica's slots and KV that this band may fill. The rest is a reserve for higher bands.
    pub saturation_ceiling: f64,
}

impl Default for Admission {
    fn default() -> Self {
        let band = |(name, priority, saturation_ceiling): (&str, _, _)| Band {
            name: name.into(),
            priority,
            saturation_ceiling,
        };
        Self {
            target_waiting_per_replica: 4,
            kv_ceiling: 0.9,
            queue_ttl: Duration::from_secs(30),
            hold_timeout: Duration::from_secs(600),
            queue_capacity_per_band: 2000,
            stale_max_inflight: 64,
            bands: [("platinum", 400, 1.0), ("gold", 300, 1.0), ("silver", 200, 0.95), ("bronze", 100, 0.9)]
                .map(band)
                .into(),
            default_band: None,
            tenant_weights: BTreeMap::new(),
            quiet_turn: Duration::from_millis(500),
        }
    }
}

impl Admission {
    pub fn weight_of(&self, tenant: &str) -> f64 {
        self.tenant_weights.get(tenant).copied().unwrap_or(1.0)
    }

    /// Returns a band's index in [`Self::bands`].
    pub fn band_named(&self, name: &str) -> Option<usize> {
        self.bands.iter().position(|band| band.name.eq_ignore_ascii_case(name))
    }

    /// The index of the default band. Unless one is configured, it is the lowest band that may fill a replica, so that
    /// unlabelled traffic leaves no capacity unused.
    pub fn default_band(&self) -> usize {
        let named = self.default_band.as_deref().and_then(|name| self.band_named(name));
        named.or_else(|| self.bands.iter().rposition(|band| band.saturation_ceiling >= 1.0)).unwrap_or(0)
    }

    /// About the longest that a conversation's turn waits for room in a KV cache, counting rejections and retries.
    pub fn longest_hold(&self) -> Duration {
        (self.queue_ttl * 8).min(Duration::from_secs(240))
    }

    /// A request that waits only for its prefill goes to a lower pool or a provider after this long.
    pub fn overflow_after(&self) -> Duration {
        self.queue_ttl / 10
    }

    pub fn longest_wait(&self) -> Duration {
        self.queue_ttl.max(self.hold_timeout)
    }

    pub(super) fn sort_bands(&mut self) {
        self.bands.sort_by_key(|band| Reverse(band.priority));
    }

    pub(super) fn check(&self, check: &mut Check<'_>) {
        check.within("admission.targetWaitingPerReplica", self.target_waiting_per_replica, 0..=1_000_000);
        check.within("admission.kvCeiling", self.kv_ceiling, 0.05..=1.0);
        check.duration("admission.queueTtl", self.queue_ttl);
        check.duration("admission.holdTimeout", self.hold_timeout);
        check.within("admission.queueCapacityPerBand", self.queue_capacity_per_band, 0..=1_000_000);
        check.within("admission.staleMaxInflight", self.stale_max_inflight, 1..=1_000_000);
        if !self.quiet_turn.is_zero() {
            check.duration("admission.quietTurn", self.quiet_turn);
        }
        for (tenant, weight) in &self.tenant_weights {
            check.within(&format!("admission.tenantWeights.{tenant}"), *weight, 0.001..=1e6);
        }
        if let Some(name) = self.default_band.as_deref().filter(|name| self.band_named(name).is_none()) {
            check.fail("admission.defaultBand", format!("no band is named `{name}`"));
        }
        if !(1..=MAX_BANDS).contains(&self.bands.len()) {
            return check.fail("admission.bands", format!("must have from 1 to {MAX_BANDS} bands"));
        }
        for (index, band) in self.bands.iter().enumerate() {
            let field = |name: &str| format!("admission.bands[{index}].{name}");
            if !is_label(&band.name) || self.band_named(&band.name) != Some(index) {
                check.fail(&field("name"), "must be unique, and up to 63 letters, digits, `-` and `_`");
            }
            if self.bands[..index].iter().any(|other| other.priority == band.priority) {
                check.fail(&field("priority"), "must differ from every other band's");
            }
            check.within(&field("priority"), band.priority, -1_000_000..=1_000_000);
            check.within(&field("saturationCeiling"), band.saturation_ceiling, 0.01..=1000.0);
            let outranks =
                |other: &&Band| other.priority > band.priority && other.saturation_ceiling < band.saturation_ceiling;
            if let Some(higher) = self.bands.iter().find(outranks) {
                check.fail(
                    &field("saturationCeiling"),
                    format!("must not be above that of `{}`, a higher band", higher.name),
                );
            }
        }
    }
}
