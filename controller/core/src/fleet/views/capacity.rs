//! Benchmarks and capacity plans as the admin API shows them.

use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{
    Slo,
    capacity::{Measurement, Ramp, Shape, Step},
    fleet::{benchmarks::Validity, model::ModelState},
};

#[derive(Debug, Clone, Copy, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct SloView {
    pub ttft_p99_ms: Option<f64>,
    pub tpot_p99_ms: Option<f64>,
}

/// A profile's latest measurement.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct BenchmarkView {
    /// `MODEL/PROFILE`, or the name of an engine that something else runs.
    pub name: String,
    pub model: String,
    pub profile: Option<String>,
    pub gpu_class: Option<String>,
    pub slo: SloView,
    /// Why the measurement is out of date, if it is.
    pub stale: Option<String>,
    /// The capacity that routing, admission and scaling use. It may be from an earlier measurement.
    pub applied: Option<AppliedView>,
    /// Whether the applied measurement is out of date.
    #[serde(skip)]
    pub has_lapsed: bool,
    /// The capacity found in each ramp, or null where even one request misses the SLO.
    pub capacities: Vec<Option<CapacityView>>,
    #[serde(flatten)]
    pub measurement: Measurement,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct CapacityView {
    pub max_concurrency_at_slo: u32,
    /// The highest request rate of any step within the SLO.
    pub requests_per_second: f64,
    /// Whether a higher load was tried, and missed the SLO.
    pub is_bounded: bool,
    pub last_step: Step,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct AppliedView {
    pub measured_at: u64,
    pub weight: u32,
    pub max_concurrency: u32,
    pub target_waiting: u32,
    pub requests_per_second: f64,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct PlanView {
    pub model: String,
    pub target_rps: f64,
    /// Whether the target rate can be met. If not, `mix` is the largest that fits.
    pub feasible: bool,
    pub requests_per_second: f64,
    pub cost: f64,
    pub slo: SloView,
    /// The token counts of the requests that were measured.
    pub shape: Option<Shape>,
    pub mix: Vec<PlanLine>,
    /// What the plan left out, and why.
    pub notes: Vec<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct PlanLine {
    pub profile: String,
    pub pool: String,
    pub replicas: u32,
    pub gpus: u32,
    pub requests_per_second: f64,
    pub cost: f64,
}

impl From<Slo> for SloView {
    fn from(slo: Slo) -> Self {
        let ms = |limit: Option<Duration>| limit.map(|limit| limit.as_micros() as f64 / 1000.0);
        Self { ttft_p99_ms: ms(slo.ttft_p99), tpot_p99_ms: ms(slo.tpot_p99) }
    }
}

impl BenchmarkView {
    /// Builds the view of a measurement that is not stored with a profile.
    pub fn new(name: String, model: &str, slo: Slo, measurement: Measurement) -> Self {
        let capacity = |ramp: &Ramp| {
            ramp.capacity(&slo, None).map(|capacity| CapacityView {
                max_concurrency_at_slo: capacity.at_slo.concurrency,
                requests_per_second: capacity.requests_per_second,
                is_bounded: ramp.steps.iter().any(|step| !step.meets(&slo)),
                last_step: capacity.at_slo,
            })
        };
        Self {
            name,
            model: model.into(),
            profile: None,
            gpu_class: None,
            slo: slo.into(),
            stale: None,
            applied: None,
            has_lapsed: false,
            capacities: measurement.ramps.iter().map(capacity).collect(),
            measurement,
        }
    }

    pub(in crate::fleet) fn all_of(state: &ModelState) -> Vec<Self> {
        let mut views = Vec::new();
        let model = &state.model;
        let benchmarks = &state.history.benchmarks;
        for (profile, latest, validity) in benchmarks.evaluate(model, |results| Some(&results.latest)) {
            let name = &profile.workload.profile;
            let chosen = benchmarks.0.get(name).and_then(|results| results.applied.as_ref());
            let applied = state.measured_capacity.get(name).zip(chosen).map(|(capacity, chosen)| AppliedView {
                measured_at: chosen.measured_at,
                weight: state.weight_of(profile),
                max_concurrency: capacity.batch,
                target_waiting: capacity.waiting,
                requests_per_second: capacity.requests_per_second,
            });
            views.push(Self {
                profile: Some(name.clone()),
                gpu_class: profile.workload.gpu_class.clone(),
                stale: if let Validity::Stale(why) = validity { Some(why) } else { None },
                has_lapsed: chosen.is_some() && applied.is_none(),
                applied,
                ..Self::new(
                    format!("{}/{name}", model.name),
                    &model.name,
                    model.slo.unwrap_or_default(),
                    latest.clone(),
                )
            });
        }
        views
    }
}
