//! The measurements that a model keeps, and whether they still hold.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{AdminError, Event, Fleet, Subject};
use crate::{
    Model, Profile,
    capacity::{Capacity, Measurement, Shape},
};

/// By profile.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub(super) struct Benchmarks(pub(super) BTreeMap<String, Results>);

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Results {
    pub(super) latest: Measurement,
    /// It stays in force while a later one is only looked at.
    pub(super) applied: Option<Measurement>,
    /// That of the profile's newest replica, when it last had one.
    engine_version: Option<String>,
}

/// What a measurement means for its model as that is now.
pub(super) enum Worth {
    Sound(Capacity),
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
    /// Of each profile that has a measurement of the kind that `choose` picks.
    pub(super) fn judge<'a>(
        &'a self,
        model: &'a Model,
        choose: impl Fn(&Results) -> Option<&Measurement>,
    ) -> Vec<(&'a Profile, &'a Measurement, Worth)> {
        let found = model.profiles.iter().filter_map(|profile| {
            let results = self.0.get(&profile.workload.profile)?;
            choose(results).map(|measurement| (profile, measurement, results.staleness(measurement, profile)))
        });
        let found = Vec::from_iter(found);
        let fresh = found.iter().filter(|(.., staleness)| staleness.is_none());
        let newest = fresh.max_by_key(|(_, measurement, _)| measurement.measured_at).map(|(_, newest, _)| newest.shape);
        let worth = |profile: &Profile, measurement: &Measurement| match newest {
            // Requests a second compare only if the requests are alike.
            Some(Shape { prompt_tokens, output_tokens }) if newest != Some(measurement.shape) => Worth::Stale(format!(
                "another profile has since been measured with {prompt_tokens} + {output_tokens} tokens a request"
            )),
            _ => {
                let (slo, ramp) = (model.slo.unwrap_or_default(), measurement.ramps.first());
                ramp.and_then(|ramp| ramp.capacity(&slo, profile.workload.slots()))
                    .map_or(Worth::MissesSlo, Worth::Sound)
            }
        };
        let judged = found.into_iter().map(|(profile, measurement, staleness)| {
            (profile, measurement, staleness.map_or_else(|| worth(profile, measurement), Worth::Stale))
        });
        judged.collect()
    }

    pub(super) fn latest_shape(&self) -> Option<Shape> {
        self.0
            .values()
            .map(|results| &results.latest)
            .max_by_key(|latest| latest.measured_at)
            .map(|latest| latest.shape)
    }
}

impl Fleet {
    pub fn record_measurement(&mut self, model: &str, profile: &str, latest: Measurement) -> Result<(), AdminError> {
        let (benchmarks, profile) = self.benchmarks_of(model, Some(profile))?;
        let applied = benchmarks.0.remove(&profile).and_then(|old| old.applied);
        benchmarks.0.insert(profile, Results { engine_version: latest.engine_version.clone(), latest, applied });
        self.review_benchmarks(model);
        Ok(())
    }

    /// Makes routing, admission and scaling follow the profile's latest measurement.
    pub fn apply_measurement(&mut self, model: &str, profile: Option<&str>) -> Result<(), AdminError> {
        let profile = self.benchmarks_of(model, profile)?.1;
        let (managed, history) = self.managed(model)?;
        let judged = history.benchmarks.judge(&managed.model, |results| Some(&results.latest));
        match judged.into_iter().find(|(own, ..)| own.workload.profile == profile) {
            None => return Err(AdminError::NotMeasured(profile)),
            Some((.., Worth::Stale(why))) => return Err(AdminError::Unusable(format!("it is stale: {why}"))),
            Some((.., Worth::MissesSlo)) => return Err(AdminError::Unusable("even one request misses the SLO".into())),
            Some((.., Worth::Sound(capacity))) if capacity.is_cut_short => {
                return Err(AdminError::Unusable(
                    "the ramp ended before the replica was full; raise --max-concurrency".into(),
                ));
            }
            Some((.., Worth::Sound(_))) => {}
        }
        let results = self.benchmarks_of(model, Some(&profile))?.0.0.get_mut(&profile);
        results.into_iter().for_each(|results| results.applied = Some(results.latest.clone()));
        self.events.push(Event::note("benchmark applied", Subject::Model(model.into()), format!("profile {profile}")));
        self.review_benchmarks(model);
        Ok(())
    }

    pub fn forget_measurement(&mut self, model: &str, profile: Option<&str>) -> Result<(), AdminError> {
        let (benchmarks, profile) = self.benchmarks_of(model, profile)?;
        benchmarks.0.remove(&profile).ok_or(AdminError::NotMeasured(profile))?;
        self.review_benchmarks(model);
        Ok(())
    }

    /// With the profile's name.
    fn benchmarks_of(&mut self, model: &str, profile: Option<&str>) -> Result<(&mut Benchmarks, String), AdminError> {
        self.check_can_save()?;
        let profile = self.profile_of(model, profile)?.workload.profile.clone();
        Ok((&mut self.histories.entry(model.into()).or_default().benchmarks, profile))
    }

    pub(super) fn note_engine_versions(&mut self) {
        let mut changed = Vec::new();
        for (name, history) in self.histories.iter_mut().filter(|(_, history)| !history.benchmarks.0.is_empty()) {
            let mut current =
                Vec::from_iter(self.replicas.of_model(name).filter(|own| history.is_current(&own.spec.workload)));
            current.sort_by_key(|replica| replica.spec.created);
            for (profile, results) in &mut history.benchmarks.0 {
                let own = current.iter().rev().filter(|replica| replica.spec.workload.profile == *profile);
                let newest = own.filter_map(|replica| replica.engine_version()).next();
                if let Some(version) = newest.filter(|version| Some(*version) != results.engine_version.as_deref()) {
                    results.engine_version = Some(version.into());
                    changed.push(name.clone());
                }
            }
        }
        changed.iter().for_each(|name| self.review_benchmarks(name));
    }

    /// Must follow every change to a model or its measurements.
    pub(super) fn review_benchmarks(&mut self, name: &str) {
        let Some((managed, history)) = self.models.get_mut(name).zip(self.histories.get(name)) else { return };
        let mut tuning = BTreeMap::new();
        for (profile, _, worth) in history.benchmarks.judge(&managed.model, |results| results.applied.as_ref()) {
            let profile = &profile.workload.profile;
            let why = match worth {
                Worth::Sound(capacity) => {
                    tuning.insert(profile.clone(), capacity);
                    continue;
                }
                Worth::Stale(why) => why,
                Worth::MissesSlo => "even one request misses the SLO".into(),
            };
            if managed.tuning.contains_key(profile) {
                let detail = format!(
                    "profile {profile}: {why}; the Model's own values apply until the next `ctl bench --apply`"
                );
                self.events.push(Event::warning("benchmark stale", Subject::Model(name.into()), detail));
            }
        }
        if tuning != managed.tuning {
            // Its averages were in another unit.
            (managed.tuning, managed.demand) = (tuning, None);
        }
    }
}
