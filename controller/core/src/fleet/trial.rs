//! The replica that a benchmark runs against. One that clients are using is neither a fair test nor fair to them.

use std::{net::SocketAddr, slice};

use llmgw_fleet::Time;

use super::{
    AdminError, Fleet, NONE_LEAVING, replica::Replica, rollout::Shortfall, roster::Displacement, views::progress_words,
};
use crate::{Endpoint, Slo, capacity::Shape};

/// A benchmark that is under way.
#[derive(Debug)]
pub(super) struct Trial {
    pub(super) replica: String,
    /// The operator has named it, so clients may share it.
    is_named: bool,
    had_traffic: bool,
    pub(super) failure: Option<String>,
}

#[derive(Debug, Clone)]
pub struct BenchTarget {
    pub replica: String,
    pub served_name: String,
    pub slo: Option<Slo>,
    /// That of the model's latest measurement.
    pub shape: Option<Shape>,
    pub runner: Runner,
}

#[derive(Debug, Clone)]
pub enum Runner {
    Fleet {
        profile: String,
        revision: String,
    },
    /// Something else runs it.
    External(Endpoint),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Readiness {
    /// With what it is doing.
    Starting(String),
    Ready {
        address: SocketAddr,
        engine_version: Option<String>,
        had_traffic: bool,
    },
}

impl Fleet {
    /// Takes the replica that is named, or one of an idle model's, or else starts one. [`Self::end_bench`] must follow.
    pub fn begin_bench(
        &mut self,
        name: &str,
        profile: Option<&str>,
        replica: Option<&str>,
        now: Time,
    ) -> Result<BenchTarget, AdminError> {
        if self.settling.is_some() {
            return Err(AdminError::Settling);
        } else if self.trials.contains_key(name) {
            return Err(AdminError::BenchRunning(name.into()));
        }
        let (managed, history) = self.managed(name)?;
        let (model, shape) = (&managed.model, history.benchmarks.latest_shape());
        let is_meant = |endpoint: &&Endpoint| replica.map_or(model.profiles.is_empty(), |name| name == endpoint.name);
        let is_named = replica.is_some();
        let (slo, served_name) = (model.slo, model.served_name.clone());
        let (replica, runner) = if let Some(endpoint) = model.endpoints.iter().find(is_meant) {
            (endpoint.name.clone(), Runner::External(endpoint.clone()))
        } else {
            let id = self.replica_for_bench(name, profile, replica, now)?;
            let workload = &self.replicas.get(&id).ok_or_else(|| AdminError::UnknownReplica(id.clone()))?.spec.workload;
            (id, Runner::Fleet { profile: workload.profile.clone(), revision: workload.revision() })
        };
        self.trials
            .insert(name.into(), Trial { replica: replica.clone(), is_named, had_traffic: false, failure: None });
        Ok(BenchTarget { replica, served_name, slo, shape, runner })
    }

    fn replica_for_bench(
        &mut self,
        name: &str,
        profile: Option<&str>,
        id: Option<&str>,
        now: Time,
    ) -> Result<String, AdminError> {
        let (managed, history) = self.managed(name)?;
        let mut live = self.replicas.of_model(name).filter(|replica| replica.is_live());
        if let Some(id) = id {
            let workload =
                &live.find(|own| own.spec.id == id).ok_or_else(|| AdminError::UnknownReplica(id.into()))?.spec.workload;
            let is_fit = history.is_current(workload) && profile.is_none_or(|name| name == workload.profile);
            let why = format!("replica `{id}` is not made from the profile as that is now");
            return if is_fit { Ok(id.into()) } else { Err(AdminError::NoSubject(why)) };
        }
        let profile = self.profile_of(name, profile)?;
        let own =
            live.filter(|replica| replica.spec.workload == profile.workload).max_by_key(|replica| replica.is_ready());
        if let Some(replica) = own.filter(|_| self.pickers.is_idle(&managed.model.served_name, now)) {
            return Ok(replica.spec.id.clone());
        }
        let withheld = self.withheld_from(name);
        let placement = self
            .request(name, slice::from_ref(profile), history, NONE_LEAVING, &withheld)
            .place()
            .map_err(|rejections| {
                let hint = own.map(|own| format!("; --replica {} loads one that serves clients", own.spec.id));
                let why = Shortfall { rejections, is_over_budget: false };
                AdminError::NoSubject(format!(
                    "there is no room for a replica to measure: {why}{}",
                    hint.unwrap_or_default()
                ))
            })?;
        Ok(self.create(name, placement, true, now))
    }

    /// Of a replica that llmgw runs.
    pub fn bench_readiness(&self, model: &str) -> Result<Readiness, AdminError> {
        let trial = self.trials.get(model).ok_or_else(|| AdminError::UnknownModel(model.into()))?;
        let Some(replica) = self.replicas.get(&trial.replica).filter(|replica| replica.is_live()) else {
            let what = trial.failure.as_ref().map_or("was stopped".into(), |failure| format!("failed {failure}"));
            return Err(AdminError::NoSubject(format!("replica `{}` {what}", trial.replica)));
        };
        if trial.had_traffic && !trial.is_named {
            let why =
                "clients have begun to use the replica, so the run has ended; the next one starts a replica of its own";
            return Err(AdminError::NoSubject(why.into()));
        }
        let download = replica.members.iter().find_map(|member| member.download);
        Ok(match replica.address().filter(|_| replica.is_ready()) {
            Some(address) => {
                let engine_version = replica.engine_version().map(Into::into);
                Readiness::Ready { address, engine_version, had_traffic: trial.had_traffic }
            }
            None => Readiness::Starting(download.map_or("starting".into(), progress_words)),
        })
    }

    pub fn end_bench(&mut self, model: &str) {
        self.trials.remove(model);
    }

    /// A replica that was started for a benchmark ends with it, or with the controller that ran it.
    pub(super) fn tend_trials(&mut self, now: Time) {
        let is_routed =
            |trial: &Trial| self.replicas.get(&trial.replica).is_some_and(|replica| !replica.spec.is_for_bench);
        let is_asked = |name: &str| self.models.get(name).is_some_and(|managed| self.load_of(&managed.model).is_some());
        let shared = self.trials.iter().filter(|(name, trial)| is_routed(trial) && is_asked(name));
        for name in Vec::from_iter(shared.map(|(name, _)| name.clone())) {
            self.trials.entry(name).and_modify(|trial| trial.had_traffic = true);
        }
        let is_over = |replica: &&Replica| {
            let is_wanted =
                || self.trials.get(&replica.spec.model).is_some_and(|trial| trial.replica == replica.spec.id);
            let must_leave = || self.displacement(replica) >= Some(Displacement::Evicted);
            replica.spec.is_for_bench && replica.is_live() && (!is_wanted() || must_leave())
        };
        let over = self.replicas.iter().filter(is_over).map(|replica| replica.spec.id.clone()).collect();
        self.retire(over, "its benchmark is over", now);
    }
}
