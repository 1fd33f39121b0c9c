//! Everything that the controller holds for one Model.

use std::collections::BTreeMap;

use llmgw_fleet::Time;

use super::{
    AdminError,
    benchmark_run::BenchmarkRun,
    benchmarks::Validity,
    event::{Outbox, Subject},
    health::{Health, HealthProblem},
    history::History,
    replica::Replica,
    replicas::Replicas,
    rollout::Shortfall,
};
use crate::{
    Model, Profile,
    capacity::{Capacity, Measurement, demand::Demand},
    placement::Reason,
};

/// A Model's spec, together with the controller's state for it.
#[derive(Debug)]
pub(super) struct ModelState {
    /// The spec. If it has `scaling`, `replicas` holds the autoscaler's latest decision.
    pub(super) model: Model,
    /// The only field that is saved in the checkpoint.
    pub(super) history: History,
    pub(super) benchmark_run: Option<BenchmarkRun>,
    pub(super) generation: u64,
    pub(super) observed_generation: u64,
    pub(super) shortfall: Option<Shortfall>,
    /// The problem that the last health review found.
    problem: Option<HealthProblem>,
    /// When the planner last finished with this Model.
    pub(super) planned_at: Time,
    /// How often placement has begun to fail, by reason.
    pub(super) schedule_failures: BTreeMap<Reason, u64>,
    pub(super) replica_failures: u64,
    pub(super) preemptions: u64,
    /// The capacity of each profile, according to its applied benchmark.
    pub(super) measured_capacity: BTreeMap<String, Capacity>,
    /// The load history, if the Model is autoscaled.
    pub(super) demand: Option<Demand>,
    pub(super) next_search: Time,
    pub(super) next_preemption: Time,
    /// Whether other models' replicas are draining to make room for this one.
    pub(super) awaits_room: bool,
    /// For a decode Model, the name of its prefill Model. For a prefill Model, the names of its decode Models.
    pub(super) partners: Vec<String>,
}

impl ModelState {
    /// The caller must then call [`Self::update`] to finish the initialisation.
    pub(super) fn new(model: &Model, history: History) -> Self {
        let mut model = model.clone();
        if model.scaling.is_some() {
            model.replicas = 0;
        }
        Self {
            model,
            history,
            benchmark_run: None,
            generation: 0,
            observed_generation: 0,
            shortfall: None,
            problem: None,
            planned_at: Time::ZERO,
            schedule_failures: BTreeMap::new(),
            replica_failures: 0,
            preemptions: 0,
            measured_capacity: BTreeMap::new(),
            demand: None,
            next_search: Time::ZERO,
            next_preemption: Time::ZERO,
            awaits_room: false,
            partners: Vec::new(),
        }
    }

    pub(super) fn name(&self) -> &str {
        &self.model.name
    }

    /// Replaces the spec with the catalog's current one.
    pub(super) fn update(&mut self, mut model: Model, outbox: &mut Outbox) {
        self.history.reset_if_workloads_changed(&model);
        match model.scaling {
            Some(scaling) => {
                let decided = self.history.mix.as_ref().map(|mix| mix.values().sum());
                model.replicas = decided.unwrap_or(self.model.replicas).clamp(scaling.min, scaling.max);
            }
            None => self.demand = None,
        }
        let has_changed = self.generation == 0 || self.model != model;
        self.generation = model.generation.unwrap_or(self.generation + u64::from(has_changed));
        self.model = model;
        self.review_benchmarks(outbox);
    }

    /// Drops removed replicas from a running restart, and starts a new restart if the annotation has changed. Call it
    /// only once the controller knows all replicas.
    pub(super) fn follow_restarts(&mut self, replicas: &Replicas, outbox: &mut Outbox) {
        self.history.restarting.retain(|id| replicas.get(id).is_some());
        if self.history.note_restart_annotation(&self.model) {
            self.restart(replicas, outbox);
        }
    }

    /// Marks all live replicas for replacement, as in a rollout.
    pub(super) fn restart(&mut self, replicas: &Replicas, outbox: &mut Outbox) {
        let live = replicas.of_model(self.name()).filter(|replica| replica.is_live());
        self.history.restarting = live.map(|replica| replica.spec.id.clone()).collect();
        self.retry(replicas);
        let detail = format!("{} replicas will be replaced", self.history.restarting.len());
        outbox.note("model restarting", Subject::model(self.name()), detail);
    }

    /// Ends the Model's backoff, and lets a halted rollout try again. The revision of weights that keep failing is
    /// resolved again.
    pub(super) fn retry(&mut self, replicas: &Replicas) {
        let live = replicas.of_model(&self.model.name).filter(|replica| replica.is_live());
        let history = &mut self.history;
        if history.failures_in_a_row > 0 {
            history.pins.retain(|source, _| {
                // A Hugging Face commit can always be downloaded again, unlike an S3 bucket's old objects.
                let is_proven =
                    source.starts_with("hf://") && history.last_good.iter().any(|good| good.workload.source == *source);
                is_proven || live.clone().any(|replica| replica.spec.workload.source == *source)
            });
        }
        history.reset_failures();
    }

    pub(super) fn note_shortfall(&mut self, shortfall: Option<Shortfall>, outbox: &mut Outbox, now: Time) {
        let reason_before = self.shortfall.as_ref().map(Shortfall::reason);
        if let Some(new) = shortfall.as_ref().filter(|new| reason_before != Some(new.reason())) {
            *self.schedule_failures.entry(new.reason()).or_default() += 1;
            outbox.warn("replica cannot be placed", Subject::model(self.name()), new.to_string());
        }
        self.shortfall = shortfall;
        self.observed_generation = self.generation;
        self.planned_at = now;
    }

    /// Returns whether the problem differs from the previous one. Emits an event when a problem starts or ends.
    pub(super) fn note_problem(&mut self, problem: Option<HealthProblem>, outbox: &mut Outbox) -> bool {
        let bad_health = |problem: &Option<HealthProblem>| {
            problem.as_ref().map(|problem| problem.health).filter(|health| *health < Health::Unknown)
        };
        let subject = || Subject::model(self.name());
        match (&problem, bad_health(&self.problem), bad_health(&problem)) {
            (Some(new), before, Some(health)) if before != Some(health) => {
                let what = if health == Health::Failing { "model failing" } else { "model degraded" };
                outbox.warn(what, subject(), &*new.cause);
            }
            (None, Some(_), _) => outbox.note("model recovered", subject(), "the gateways see no more trouble"),
            _ => {}
        }
        let has_changed = self.problem != problem;
        self.problem = problem;
        has_changed
    }

    /// Looks up a profile by name. The name may be left out if the model has only one profile.
    pub(super) fn profile(&self, name: Option<&str>) -> Result<&Profile, AdminError> {
        let model = &self.model;
        let known = Vec::from_iter(model.profiles.iter().map(|profile| &*profile.workload.profile)).join(", ");
        let why = match (name, &model.profiles[..]) {
            (None, [only]) => return Ok(only),
            (_, []) => format!("model `{}` has no profiles", model.name),
            (None, _) => format!("model `{}` has several profiles, so name one: {known}", model.name),
            (Some(name), _) => format!("model `{}` has no profile `{name}`; there are: {known}", model.name),
        };
        name.and_then(|name| model.profile(name)).ok_or(AdminError::UnknownProfile(why))
    }

    /// The routing weight of a profile. Measured profiles are weighted by throughput, and the first of them keeps its
    /// declared weight.
    pub(super) fn weight_of(&self, profile: &Profile) -> u32 {
        let rate = |profile: &Profile| Some(self.measured_capacity.get(&profile.workload.profile)?.requests_per_second);
        let unit = self.model.profiles.iter().find_map(|first| Some(f64::from(first.weight) / rate(first)?));
        rate(profile).zip(unit).map_or(profile.weight, |(rate, unit)| ((rate * unit).round() as u32).max(1))
    }

    pub(super) fn record_measurement(
        &mut self,
        profile: &str,
        measurement: Measurement,
        outbox: &mut Outbox,
    ) -> Result<(), AdminError> {
        self.profile(Some(profile))?;
        self.history.benchmarks.record(profile, measurement);
        self.review_benchmarks(outbox);
        Ok(())
    }

    pub(super) fn apply_measurement(&mut self, profile: Option<&str>, outbox: &mut Outbox) -> Result<(), AdminError> {
        let profile = self.profile(profile)?.workload.profile.clone();
        self.history.benchmarks.apply(&self.model, &profile)?;
        outbox.note("benchmark applied", Subject::model(self.name()), format!("profile {profile}"));
        self.review_benchmarks(outbox);
        Ok(())
    }

    pub(super) fn forget_measurement(&mut self, profile: Option<&str>, outbox: &mut Outbox) -> Result<(), AdminError> {
        let profile = self.profile(profile)?.workload.profile.clone();
        self.history.benchmarks.0.remove(&profile).ok_or(AdminError::NotMeasured(profile))?;
        self.review_benchmarks(outbox);
        Ok(())
    }

    /// A measurement is stale once its profile's newest replica runs another version of the engine.
    pub(super) fn note_engine_versions(&mut self, replicas: &Replicas, outbox: &mut Outbox) {
        if self.history.benchmarks.0.is_empty() {
            return;
        }
        let own = replicas.of_model(&self.model.name);
        let mut current: Vec<&Replica> =
            own.filter(|replica| self.history.is_current(&replica.spec.workload)).collect();
        current.sort_by_key(|replica| replica.spec.created);
        if self.history.benchmarks.note_engine_versions(&current) {
            self.review_benchmarks(outbox);
        }
    }

    /// Recomputes `measured_capacity`. Call it after every change to the Model or its measurements.
    fn review_benchmarks(&mut self, outbox: &mut Outbox) {
        let mut measured_capacity = BTreeMap::new();
        for (profile, _, validity) in self.history.benchmarks.evaluate(&self.model, |results| results.applied.as_ref())
        {
            let profile = &profile.workload.profile;
            let why = match validity {
                Validity::Valid(capacity) => {
                    measured_capacity.insert(profile.clone(), capacity);
                    continue;
                }
                Validity::Stale(why) => why,
                Validity::MissesSlo => "even one request misses the SLO".into(),
            };
            if self.measured_capacity.contains_key(profile) {
                let detail = format!(
                    "profile {profile}: {why}; the Model's own values apply until the next `ctl bench --apply`"
                );
                outbox.warn("benchmark stale", Subject::model(self.name()), detail);
            }
        }
        if measured_capacity != self.measured_capacity {
            self.measured_capacity = measured_capacity;
            // Discard the load history, because the unit in which it was measured has changed.
            self.demand = None;
        }
    }
}
