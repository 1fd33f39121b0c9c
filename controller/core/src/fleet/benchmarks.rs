//! A model's stored benchmark results, and whether they are still valid.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{AdminError, replica::Replica};
use crate::{
    Model, Profile,
    capacity::{Capacity, Measurement, Shape},
};

/// A model's benchmark results, by profile.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub(super) struct Benchmarks(pub(super) BTreeMap<String, Results>);

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Results {
    pub(super) latest: Measurement,
    /// The measurement that routing, admission and scaling use. A newer one replaces it only when it is applied.
    pub(super) applied: Option<Measurement>,
    /// The engine version of the profile's newest replica, when it last had one.
    engine_version: Option<String>,
}

/// Whether a measurement is valid for the model's current spec.
pub(super) enum Validity {
    Valid(Capacity),
    Stale(String),
    /// Even one request at a time is too slow.
    MissesSlo,
}

impl Results {
    fn staleness(&self, measurement: &Measurement, profile: &Profile) -> Option<String> {
        if measurement.revision != profile.workload.revision() {
            return Some("the profile has changed since".into());
        }
        let (old, new) = measurement.engine_version.as_ref().zip(self.engine_version.as_ref())?;
        (old != new).then(|| format!("the engine was version {old}, and is now {new}"))
    }
}

impl Benchmarks {
    /// Checks the validity of the measurement that `choose` picks, for each profile that has one.
    pub(super) fn evaluate<'a>(
        &'a self,
        model: &'a Model,
        choose: impl Fn(&Results) -> Option<&Measurement>,
    ) -> Vec<(&'a Profile, &'a Measurement, Validity)> {
        let found = model.profiles.iter().filter_map(|profile| {
            let results = self.0.get(&profile.workload.profile)?;
            choose(results).map(|measurement| (profile, measurement, results.staleness(measurement, profile)))
        });
        let found = Vec::from_iter(found);
        let fresh = found.iter().filter(|(.., staleness)| staleness.is_none());
        let newest = fresh.max_by_key(|(_, measurement, _)| measurement.measured_at).map(|(_, newest, _)| newest.shape);
        let validity = |profile: &Profile, measurement: &Measurement| match newest {
            // Request rates are comparable between profiles only if they were measured with the same token counts.
            Some(Shape { prompt_tokens, output_tokens }) if newest != Some(measurement.shape) => {
                Validity::Stale(format!(
                    "another profile has since been measured with {prompt_tokens} + {output_tokens} tokens a request"
                ))
            }
            _ => {
                let slo = model.slo.unwrap_or_default();
                let ramp = measurement.ramps.first();
                ramp.and_then(|ramp| ramp.capacity(&slo, profile.workload.slots()))
                    .map_or(Validity::MissesSlo, Validity::Valid)
            }
        };
        let evaluated = found.into_iter().map(|(profile, measurement, staleness)| {
            (profile, measurement, staleness.map_or_else(|| validity(profile, measurement), Validity::Stale))
        });
        evaluated.collect()
    }

    pub(super) fn latest_shape(&self) -> Option<Shape> {
        self.0
            .values()
            .map(|results| &results.latest)
            .max_by_key(|latest| latest.measured_at)
            .map(|latest| latest.shape)
    }

    pub(super) fn record(&mut self, profile: &str, latest: Measurement) {
        let applied = self.0.remove(profile).and_then(|old| old.applied);
        self.0.insert(profile.into(), Results { engine_version: latest.engine_version.clone(), latest, applied });
    }

    /// Applies the profile's latest measurement. Fails if it is stale, misses the SLO, or never saturated the replica.
    pub(super) fn apply(&mut self, model: &Model, profile: &str) -> Result<(), AdminError> {
        let evaluated = self.evaluate(model, |results| Some(&results.latest));
        let validity =
            evaluated.into_iter().find(|(own, ..)| own.workload.profile == profile).map(|(.., validity)| validity);
        let Some((validity, results)) = validity.zip(self.0.get_mut(profile)) else {
            return Err(AdminError::NotMeasured(profile.into()));
        };
        let why = match validity {
            Validity::Stale(why) => format!("it is stale: {why}"),
            Validity::MissesSlo => "even one request misses the SLO".into(),
            Validity::Valid(capacity) if capacity.is_cut_short => {
                "the ramp ended before the replica was full; raise --max-concurrency".into()
            }
            Validity::Valid(_) => {
                results.applied = Some(results.latest.clone());
                return Ok(());
            }
        };
        Err(AdminError::Unusable(why))
    }

    /// Records the engine version of each profile's newest replica, and returns whether any has changed. `replicas`
    /// must be sorted oldest first.
    pub(super) fn note_engine_versions(&mut self, replicas: &[&Replica]) -> bool {
        let mut has_changed = false;
        for (profile, results) in &mut self.0 {
            let mut own = replicas.iter().rev().filter(|replica| replica.spec.workload.profile == *profile);
            let newest = own.find_map(|replica| replica.engine_version());
            if let Some(version) = newest.filter(|version| Some(*version) != results.engine_version.as_deref()) {
                results.engine_version = Some(version.into());
                has_changed = true;
            }
        }
        has_changed
    }
}
