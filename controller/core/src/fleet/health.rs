//! The one definition of a Model's health. The console, `ctl`, the resource's conditions and the alerts all show it.

use std::collections::BTreeMap;

use llmgw_fleet::Time;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{model::ModelState, observations::RequestProblem, snapshot::Snapshot, views::ModelStatus};

const MAX_NAMED: usize = 3;

/// What a client can expect of a Model. Worst first.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
pub enum Health {
    /// The Model does not answer.
    Failing,
    /// The Model answers, but some of its replicas or its requests fail.
    Degraded,
    #[default]
    Unknown,
    /// The Model does not answer yet, and nothing has gone wrong.
    Starting,
    /// The Model has no replica, on purpose.
    Idle,
    Ready,
}

impl Health {
    pub const ALL: [Self; 6] = [Self::Failing, Self::Degraded, Self::Unknown, Self::Starting, Self::Idle, Self::Ready];

    pub fn name(self) -> &'static str {
        ["Failing", "Degraded", "Unknown", "Starting", "Idle", "Ready"][self as usize]
    }
}

/// A problem with a Model that shows in the pickers' reports.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) struct HealthProblem {
    pub(super) health: Health,
    /// The cause contains no counts, so that a resource's status does not change with every request.
    pub(super) cause: String,
}

impl HealthProblem {
    pub(super) fn of(fleet: Snapshot<'_>, state: &ModelState, now: Time) -> Option<Self> {
        let problem = |health, cause: String| Some(Self { health, cause });
        let model = &state.model;
        let ready = Vec::from_iter(fleet.replicas.of_model(&model.name).filter(|replica| replica.is_ready()));
        let outside = model.endpoints.len() + model.providers.len();
        if !fleet.pickers.are_watching() {
            // If there has never been a gateway, the health of replicas is judged by the agents' reports alone.
            let is_unknown = outside > 0 || (!ready.is_empty() && fleet.pickers.are_expected(now));
            if !is_unknown {
                return None;
            }
            return problem(Health::Unknown, "no gateway reports to the controller".into());
        }
        let ejected = ejections(fleet, &model.name, ready.iter().map(|replica| &*replica.spec.id));
        let has_replica = ready.iter().any(|replica| fleet.is_serving(replica));
        let mut pickers = fleet.pickers.observations.pickers();
        let has_outside_engine =
            outside > 0 && (ejected.is_empty() || pickers.any(|picker| !picker.unusable.contains(&model.served_name)));
        if !ejected.is_empty() && !has_replica && !has_outside_engine {
            return problem(Health::Failing, format!("no engine can be used: {}", listed(&ejected)));
        }
        let request_problem = |name: &str| fleet.pickers.observations.request_problem(name, now);
        let is_served = has_replica || has_outside_engine;
        match request_problem(&model.served_name) {
            Some(_) if !is_served && model.scaling.is_some_and(|scaling| scaling.min == 0) => None,
            Some(_) if !is_served => problem(Health::Failing, "it has no ready replica, and requests fail".into()),
            Some(RequestProblem::MostFail(code)) => problem(Health::Failing, format!("most requests fail with {code}")),
            _ if !ejected.is_empty() => problem(Health::Degraded, format!("out of rotation: {}", listed(&ejected))),
            Some(RequestProblem::SomeFail(code)) => {
                problem(Health::Degraded, format!("some requests fail with {code}"))
            }
            Some(RequestProblem::Overloaded(code)) => {
                problem(Health::Degraded, format!("it is overloaded, and refuses requests with {code}"))
            }
            Some(RequestProblem::NoReplica) if !has_replica && model.endpoints.is_empty() => problem(
                Health::Degraded,
                "it has no ready replica for requests that may not go to its providers".into(),
            ),
            Some(RequestProblem::NoReplica) | None => model.adapters.iter().find_map(|adapter| {
                let (RequestProblem::MostFail(code) | RequestProblem::SomeFail(code)) = request_problem(&adapter.name)?
                else {
                    return None;
                };
                problem(Health::Degraded, format!("requests for the adapter {} fail with {code}", adapter.name))
            }),
        }
    }
}

/// The Model's replicas and endpoints that some picker has ejected, with the reasons.
fn ejections<'a>(
    fleet: Snapshot<'a>,
    model: &str,
    replicas: impl Iterator<Item = &'a str>,
) -> BTreeMap<&'a str, &'a str> {
    let prefix = format!("{model}/");
    let mut ejected = BTreeMap::from_iter(replicas.filter_map(|id| Some((id, fleet.pickers.ejection_of(id)?))));
    for picker in fleet.pickers.observations.pickers() {
        let endpoints = picker.ejected.range(prefix.clone()..).take_while(|(name, _)| name.starts_with(&prefix));
        ejected.extend(endpoints.map(|(name, reason)| (name.as_str(), reason.as_str())));
    }
    ejected
}

fn listed(ejected: &BTreeMap<&str, &str>) -> String {
    let describe = |(name, reason): (&&str, &&str)| match *reason {
        "" => (*name).to_owned(),
        reason => format!("{name} ({reason})"),
    };
    let named = Vec::from_iter(ejected.iter().take(MAX_NAMED).map(describe)).join(", ");
    match ejected.len().saturating_sub(MAX_NAMED) {
        0 => named,
        more => format!("{named} and {more} more"),
    }
}

/// A Model's health, with the status and the message that go with it.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Assessment {
    pub(super) health: Health,
    pub(super) status: ModelStatus,
    pub(super) message: Option<String>,
}

impl Assessment {
    /// `status` and `message` describe the progress of the Model's replicas. `has_engine` is true if a replica is ready
    /// or the Model has an endpoint.
    pub(super) fn new(
        status: ModelStatus,
        message: Option<String>,
        has_engine: bool,
        problem: Option<HealthProblem>,
    ) -> Self {
        use ModelStatus::{Degraded, Failing, Halted, Idle, Ready, Unknown, Unschedulable};
        let by_replicas = match status {
            Unknown => Health::Unknown,
            Failing | Degraded | Halted | Unschedulable if has_engine => Health::Degraded,
            Failing | Degraded | Halted | Unschedulable => Health::Failing,
            _ if has_engine => Health::Ready,
            Idle | Ready => Health::Idle,
            _ => Health::Starting,
        };
        let health = problem.as_ref().map_or(by_replicas, |problem| problem.health.min(by_replicas));
        let message = match (problem, message) {
            (Some(problem), Some(message)) if status != Ready => Some(format!("{}; {message}", problem.cause)),
            (Some(problem), _) => Some(problem.cause),
            (None, message) => message,
        };
        // `Halted` and `Unschedulable` are kept, because they say more about the cause than `Failing` does.
        let status = match health {
            _ if matches!(status, Halted | Unschedulable) => status,
            Health::Failing => Failing,
            Health::Degraded => Degraded,
            Health::Unknown => Unknown,
            _ => status,
        };
        Self { health, status, message }
    }
}
