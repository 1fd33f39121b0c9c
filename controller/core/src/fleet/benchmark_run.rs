//! Chooses the replica for a benchmark. A replica that serves clients is avoided, since it would skew the result and
//! slow the clients.

use std::{net::SocketAddr, slice};

use llmgw_fleet::{Time, Workload};

use super::{
    AdminError,
    live_replicas::Displacement,
    model::ModelState,
    replica::Replica,
    replicas::Replicas,
    rollout::Shortfall,
    snapshot::{NONE_LEAVING, Snapshot},
    views::describe_download,
};
use crate::{Endpoint, Slo, capacity::Shape, placement::Placement};

/// A benchmark that is under way.
#[derive(Debug)]
pub(super) struct BenchmarkRun {
    pub(super) replica: String,
    /// The operator has named the replica, so clients may share it.
    is_named: bool,
    pub(super) had_traffic: bool,
    pub(super) failure: Option<String>,
}

/// What the load generator needs to know about the replica or endpoint that it measures.
#[derive(Debug, Clone)]
pub struct BenchTarget {
    pub replica: String,
    pub served_name: String,
    pub slo: Option<Slo>,
    /// The request shape of the model's latest measurement.
    pub shape: Option<Shape>,
    pub runner: BenchEngine,
}

/// The engine that a benchmark measures.
#[derive(Debug, Clone)]
pub enum BenchEngine {
    Fleet {
        profile: String,
        revision: String,
    },
    /// An engine that llmgw does not run.
    External(Endpoint),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Readiness {
    /// The replica is starting. The text describes its progress.
    Starting(String),
    Ready {
        address: SocketAddr,
        engine_version: Option<String>,
        had_traffic: bool,
    },
}

/// Whether a benchmark uses an existing replica or endpoint, or starts a new replica.
pub(super) enum Choice {
    Existing(String),
    New(Box<Placement>),
}

impl BenchTarget {
    pub(super) fn new(state: &ModelState, replica: String, runner: BenchEngine) -> Self {
        let shape = state.history.benchmarks.latest_shape();
        Self { replica, served_name: state.model.served_name.clone(), slo: state.model.slo, shape, runner }
    }
}

impl BenchEngine {
    fn of(workload: &Workload) -> Self {
        Self::Fleet { profile: workload.profile.clone(), revision: workload.revision() }
    }
}

impl BenchmarkRun {
    pub(super) fn new(replica: String, is_named: bool) -> Self {
        Self { replica, is_named, had_traffic: false, failure: None }
    }

    pub(super) fn readiness(&self, replicas: &Replicas) -> Result<Readiness, AdminError> {
        let Some(replica) = replicas.get(&self.replica).filter(|replica| replica.is_live()) else {
            let what = self.failure.as_ref().map_or("was stopped".into(), |failure| format!("failed {failure}"));
            return Err(AdminError::NoBenchTarget(format!("replica `{}` {what}", self.replica)));
        };
        if self.had_traffic && !self.is_named {
            let why =
                "clients have begun to use the replica, so the run has ended; the next one starts a replica of its own";
            return Err(AdminError::NoBenchTarget(why.into()));
        }
        let download = replica.members.iter().find_map(|member| member.download);
        Ok(match replica.address().filter(|_| replica.is_ready()) {
            Some(address) => {
                let engine_version = replica.engine_version().map(Into::into);
                Readiness::Ready { address, engine_version, had_traffic: self.had_traffic }
            }
            None => Readiness::Starting(download.map_or("starting".into(), describe_download)),
        })
    }
}

/// Chooses the benchmark's target: the named replica or endpoint, an existing replica if the model is idle, or else a
/// placement for a new replica. For a Model without profiles, the default is its first endpoint.
pub(super) fn choose(
    fleet: Snapshot<'_>,
    state: &ModelState,
    profile: Option<&str>,
    named: Option<&str>,
    now: Time,
) -> Result<(Choice, BenchEngine), AdminError> {
    let model = &state.model;
    if state.benchmark_run.is_some() {
        return Err(AdminError::BenchRunning(model.name.clone()));
    }
    let is_selected = |endpoint: &&Endpoint| named.map_or(model.profiles.is_empty(), |name| name == endpoint.name);
    if let Some(endpoint) = model.endpoints.iter().find(is_selected) {
        return Ok((Choice::Existing(endpoint.name.clone()), BenchEngine::External(endpoint.clone())));
    }
    let mut live = fleet.replicas.of_model(&model.name).filter(|replica| replica.is_live());
    if let Some(id) = named {
        let replica = live.find(|own| own.spec.id == id).ok_or_else(|| AdminError::UnknownReplica(id.into()))?;
        let workload = &replica.spec.workload;
        if !state.history.is_current(workload) || profile.is_some_and(|name| name != workload.profile) {
            return Err(AdminError::NoBenchTarget(format!(
                "replica `{id}` is not made from the profile as that is now"
            )));
        }
        return Ok((Choice::Existing(id.into()), BenchEngine::of(workload)));
    }

    let profile = state.profile(profile)?;
    let runner = BenchEngine::of(&profile.workload);
    let own = live.filter(|replica| replica.spec.workload == profile.workload).max_by_key(|replica| replica.is_ready());
    if let Some(replica) = own.filter(|_| fleet.pickers.is_idle(&model.served_name, now)) {
        return Ok((Choice::Existing(replica.spec.id.clone()), runner));
    }
    let withheld = fleet.withheld_from(model);
    match fleet.request(state, slice::from_ref(profile), NONE_LEAVING, &withheld).place() {
        Ok(placement) => Ok((Choice::New(placement.into()), runner)),
        Err(rejections) => {
            let why = Shortfall { rejections, is_over_budget: false };
            let hint = own.map(|own| format!("; --replica {} loads one that serves clients", own.spec.id));
            let hint = hint.unwrap_or_default();
            Err(AdminError::NoBenchTarget(format!("there is no room for a replica to measure: {why}{hint}")))
        }
    }
}

/// The Models whose benchmark runs on a replica that is in the routes, and that clients are sending requests to.
pub(super) fn shared_with_clients(fleet: Snapshot<'_>) -> Vec<String> {
    let is_shared = |state: &&ModelState| {
        let replica = state.benchmark_run.as_ref().and_then(|benchmark_run| fleet.replicas.get(&benchmark_run.replica));
        replica.is_some_and(|replica| !replica.spec.is_for_bench) && fleet.load_of(&state.model).is_some()
    };
    fleet.models.iter().filter(is_shared).map(|state| state.name().into()).collect()
}

/// The benchmark replicas whose benchmark is over, or that must leave their nodes.
pub(super) fn unwanted_replicas(fleet: Snapshot<'_>) -> Vec<String> {
    let is_wanted = |replica: &Replica| {
        let benchmark_run = fleet.models.get(&replica.spec.model).and_then(|state| state.benchmark_run.as_ref());
        benchmark_run.is_some_and(|benchmark_run| benchmark_run.replica == replica.spec.id)
            && fleet.displacement(replica) < Some(Displacement::Evicted)
    };
    let for_bench = fleet.replicas.iter().filter(|replica| replica.spec.is_for_bench && replica.is_live());
    for_bench.filter(|replica| !is_wanted(replica)).map(|replica| replica.spec.id.clone()).collect()
}
