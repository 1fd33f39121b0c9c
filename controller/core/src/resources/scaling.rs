//! A Model's `slo` and `scaling`.

use std::time::Duration;

use llmgw_config::{duration, optional_duration};
use schemars::JsonSchema;
use serde::Deserialize;

use super::{DURATION_PATTERN, MAX_REPLICAS};

const MAX_CONCURRENCY: u32 = 1_000_000;
pub(super) const ONE_DAY: Duration = Duration::from_secs(86_400);

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize, JsonSchema)]
#[schemars(extend("minProperties" = 1))]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Slo {
    /// The time to the first token that 99% of requests must meet.
    #[serde(default, deserialize_with = "optional_duration")]
    #[schemars(with = "Option<String>", pattern(DURATION_PATTERN))]
    pub ttft_p99: Option<Duration>,
    /// The mean time for each further token that 99% of requests must meet.
    #[serde(default, deserialize_with = "optional_duration")]
    #[schemars(with = "Option<String>", pattern(DURATION_PATTERN))]
    pub tpot_p99: Option<Duration>,
}

impl Default for Slo {
    fn default() -> Self {
        Self { ttft_p99: Some(Duration::from_secs(2)), tpot_p99: Some(Duration::from_millis(50)) }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[schemars(extend("x-kubernetes-validations" = [
    {"rule": "self.?min.orValue(1) <= self.max", "fieldPath": ".max", "message": "must be at least `min`"},
]))]
#[serde(deny_unknown_fields, rename_all = "camelCase", expecting = "a mapping such as {min: 1, max: 8}")]
pub struct Scaling {
    /// The fewest replicas to keep, whatever the load and other Models' priority. With 0, a request starts one. 1 if left out.
    #[serde(default = "one")]
    #[schemars(range(max = MAX_REPLICAS))]
    pub min: u32,
    /// The most replicas to run, over all profiles.
    #[schemars(range(min = 1, max = MAX_REPLICAS))]
    pub max: u32,
    /// The concurrent sequences at which a replica counts as full, unless its profile has an applied benchmark. The
    /// profile's `maxConcurrency` if left out, or else 32.
    #[schemars(range(min = 1, max = MAX_CONCURRENCY))]
    pub target_concurrency: Option<u32>,
    /// The share of the replicas' capacity to use. The rest is headroom for bursts and growth. 0.9 if left out.
    #[serde(default = "default_utilization")]
    #[schemars(range(min = 0.05, max = 1))]
    pub target_utilization: f64,
    /// The share of responses that should meet the `slo`. While fewer do, up to 50% more replicas are kept. 0.97 if left out.
    #[serde(default = "default_attainment")]
    #[schemars(range(min = 0, max = 0.999))]
    pub target_attainment: f64,
    /// The approximate period over which load is averaged. `1m` if left out.
    #[serde(default = "seconds::<60>", deserialize_with = "duration")]
    #[schemars(with = "String", pattern(DURATION_PATTERN))]
    pub window: Duration,
    /// The least time from one scale-up to the next. `15s` if left out.
    #[serde(default = "seconds::<15>", deserialize_with = "duration")]
    #[schemars(with = "String", pattern(DURATION_PATTERN))]
    pub scale_up_cooldown: Duration,
    /// How long a replica must be surplus before it is stopped. `10m` if left out.
    #[serde(default = "seconds::<600>", deserialize_with = "duration")]
    #[schemars(with = "String", pattern(DURATION_PATTERN))]
    pub scale_down_cooldown: Duration,
    /// The time without a request after which only `min` replicas stay. As `scaleDownCooldown` if left out.
    #[serde(default, deserialize_with = "optional_duration")]
    #[schemars(with = "Option<String>", pattern(DURATION_PATTERN))]
    pub idle_timeout: Option<Duration>,
    /// With `min: 0`, how long a request waits for the first replica. The setting `admission.holdTimeout` if left out, and at most that.
    #[serde(default, deserialize_with = "optional_duration")]
    #[schemars(with = "Option<String>", pattern(DURATION_PATTERN))]
    pub hold_timeout: Option<Duration>,
}

fn one() -> u32 {
    1
}

fn default_utilization() -> f64 {
    0.9
}

fn default_attainment() -> f64 {
    0.97
}

fn seconds<const COUNT: u64>() -> Duration {
    Duration::from_secs(COUNT)
}

impl Slo {
    pub(super) fn check(&self, require: &mut impl FnMut(bool, &str, &str)) {
        require(self.ttft_p99.or(self.tpot_p99).is_some(), "slo", "needs `ttftP99`, `tpotP99` or both");
        for (field, limit) in [("slo.ttftP99", self.ttft_p99), ("slo.tpotP99", self.tpot_p99)] {
            require(
                limit.is_none_or(|limit| !limit.is_zero() && limit <= ONE_DAY),
                field,
                "must be above 0, and at most 24h",
            );
        }
    }
}

impl Scaling {
    pub(super) fn check(&self, require: &mut impl FnMut(bool, &str, &str)) {
        require((1..=MAX_REPLICAS).contains(&self.max), "scaling.max", &format!("must be from 1 to {MAX_REPLICAS}"));
        require(self.min <= self.max.max(1), "scaling.max", "must be at least `min`");
        let is_possible = self.target_concurrency.is_none_or(|target| (1..=MAX_CONCURRENCY).contains(&target));
        require(is_possible, "scaling.targetConcurrency", &format!("must be from 1 to {MAX_CONCURRENCY}"));
        let is_share = (0.05..=1.0).contains(&self.target_utilization);
        require(is_share, "scaling.targetUtilization", "must be from 0.05 to 1; write 80% as 0.8");
        require(
            (0.0..=0.999).contains(&self.target_attainment),
            "scaling.targetAttainment",
            "must be from 0 to 0.999; write 97% as 0.97",
        );
        for (field, time) in [
            ("window", Some(self.window)),
            ("scaleUpCooldown", Some(self.scale_up_cooldown)),
            ("scaleDownCooldown", Some(self.scale_down_cooldown)),
            ("idleTimeout", self.idle_timeout),
            ("holdTimeout", self.hold_timeout),
        ] {
            let is_within = time.is_none_or(|time| (Duration::from_secs(1)..=ONE_DAY).contains(&time));
            require(is_within, &format!("scaling.{field}"), "must be from 1s to 24h");
        }
    }
}
