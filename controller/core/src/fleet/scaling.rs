//! Builds the autoscaler's inputs for a model, and records its decision. The planner then adds or retires replicas.

use std::{slice, time::Duration};

use llmgw_fleet::{Load, Time};

use super::{
    event::{Outbox, Subject},
    history::History,
    live_replicas::LiveReplica,
    model::ModelState,
    plan,
    snapshot::{NONE_LEAVING, Snapshot},
};
use crate::{
    Model, Scaling,
    capacity::{
        autoscaler::{self, Decision, Hardware, Inputs},
        demand::{Demand, ThroughputCurve},
        steps::{Counts, MixOptions, total},
    },
};

/// The concurrency that is assumed for an engine whose limit is unknown.
const DEFAULT_CONCURRENCY: u32 = 32;
/// The time between searches for a mix, each of which scans every node. A shorter cooldown overrides it.
const SEARCH_INTERVAL: Duration = Duration::from_secs(15);

/// `None` for a model that does not scale.
pub(super) fn decide(fleet: Snapshot<'_>, state: &ModelState, demand: &mut Demand, now: Time) -> Option<Decision> {
    let inputs = inputs(fleet, state, state.model.scaling.as_ref()?, now);
    Some(autoscaler::decide(&inputs, &HardwareFor { fleet, state }, demand, now))
}

pub(super) fn apply(Decision { mix, reason }: Decision, state: &mut ModelState, outbox: &mut Outbox, now: Time) {
    let before = state.model.replicas;
    let after = total(&mix);
    if let Some(why) = reason.as_ref().filter(|_| before != after) {
        let what = if after > before { "scaled up" } else { "scaled down" };
        outbox.note(what, Subject::model(state.name()), format!("from {before} to {after}: {why}"));
    }
    let names = state.model.profiles.iter().map(|profile| profile.workload.profile.clone());
    state.history.mix = Some(names.zip(mix).filter(|(_, count)| *count > 0).collect());
    state.model.replicas = after;
    if let Some(scaling) = state.model.scaling.filter(|_| reason.is_some()) {
        state.next_search = now + SEARCH_INTERVAL.min(scaling.scale_up_cooldown).min(scaling.scale_down_cooldown);
    }
}

fn inputs<'a>(fleet: Snapshot<'_>, state: &ModelState, scaling: &'a Scaling, now: Time) -> Inputs<'a> {
    let ModelState { model, history, .. } = state;
    let live_replicas = fleet.live_replicas(state, now);
    let by_profile = |predicate: &dyn Fn(&LiveReplica<'_>) -> bool| -> Counts {
        let count =
            |name: &str| live_replicas.count(|entry| predicate(entry) && entry.replica.spec.workload.profile == name);
        model.profiles.iter().map(|profile| count(&profile.workload.profile)).collect()
    };
    let placed = by_profile(&|_| true);
    let serving = by_profile(&|entry| fleet.is_serving(entry.replica));
    let ejected = by_profile(&|entry| entry.replica.is_ready() && !fleet.is_serving(entry.replica));
    Inputs {
        scaling,
        curves: curves(state, scaling),
        is_measured: is_measured(state),
        tpot_limit: model.slo.and_then(|slo| slo.tpot_p99).filter(|_| scaling.target_attainment > 0.0),
        wanted: wanted_mix(model, history, &placed, live_replicas.stale().count() == 0),
        load: load_beyond_endpoints(fleet, model, scaling),
        is_starting: total(&serving) + total(&ejected) == 0 && total(&placed) > 0 && history.failures_in_a_row == 0,
        is_load_uncertain: !fleet.pickers.are_complete(now) || state.benchmark_run.is_some(),
        is_unstable: !history.is_stable(),
        may_search: now >= state.next_search,
        placed,
        serving,
        ejected,
    }
}

fn is_measured(state: &ModelState) -> bool {
    state.measured_capacity.len() == state.model.profiles.len()
}

/// One curve for each profile. Work is in requests a second if all profiles are measured, and otherwise in sequences.
fn curves(state: &ModelState, scaling: &Scaling) -> Vec<ThroughputCurve> {
    let curves =
        state.model.profiles.iter().map(|profile| match state.measured_capacity.get(&profile.workload.profile) {
            Some(capacity) if is_measured(state) => {
                ThroughputCurve { full: (capacity.batch + capacity.waiting).into(), curve: capacity.curve.clone() }
            }
            Some(capacity) => ThroughputCurve::direct(capacity.batch.into()),
            None => ThroughputCurve::direct(
                scaling.target_concurrency.or(profile.workload.slots()).unwrap_or(DEFAULT_CONCURRENCY).into(),
            ),
        });
    curves.collect()
}

/// The load that is left for replicas once the Model's external endpoints have taken their share.
fn load_beyond_endpoints(fleet: Snapshot<'_>, model: &Model, scaling: &Scaling) -> Option<Load> {
    let mut load = fleet.load_of(model)?;
    for endpoint in model.endpoints.iter().filter(|endpoint| !fleet.pickers.have_all_ejected(&endpoint.name)) {
        let slots = endpoint.max_concurrency.or(scaling.target_concurrency).unwrap_or(DEFAULT_CONCURRENCY);
        load.sequences -= f64::from(slots) * scaling.target_utilization;
        load.kv_replicas -= scaling.target_utilization;
    }
    let is_any_left = load.sequences >= 0.0 || load.kv_replicas > 0.0;
    is_any_left.then_some(Load { sequences: load.sequences.max(0.0), kv_replicas: load.kv_replicas.max(0.0), ..load })
}

/// The fleet's free hardware, as one model can use it.
struct HardwareFor<'a> {
    fleet: Snapshot<'a>,
    state: &'a ModelState,
}

impl Hardware for HardwareFor<'_> {
    fn options(&self, work: &[f64], need: f64) -> MixOptions {
        let mut ideal = vec![0; work.len()];
        let mut cost = vec![f64::INFINITY; work.len()];
        // One profile leaves nothing to choose.
        if work.len() > 1 {
            plan::cheapest_mix(self.fleet, self.state, &self.state.model.profiles, work, need, |free_capacity, mix| {
                for (pool_capacity, count) in free_capacity.pool_capacities.iter().zip(&mix.counts) {
                    ideal[pool_capacity.profile] += count;
                    cost[pool_capacity.profile] = pool_capacity.cost.min(cost[pool_capacity.profile]);
                }
            });
        }
        MixOptions { work: work.into(), ideal, cost }
    }

    /// Counts only free GPUs, because a cheaper mix does not justify preemption.
    fn has_room_for(&self, more: &Counts) -> bool {
        let Self { fleet, state } = self;
        let withheld = fleet.withheld_from(&state.model);
        let room =
            |profile| fleet.request(state, slice::from_ref(profile), NONE_LEAVING, &withheld).free_capacity().room();
        state.model.profiles.iter().zip(more).all(|(profile, count)| *count == 0 || room(profile) >= *count)
    }
}

/// The mix that the autoscaler last decided on. Once that many replicas are placed, their actual mix counts instead,
/// because the planner may have had to use other profiles.
fn wanted_mix(model: &Model, history: &History, placed: &Counts, is_settled: bool) -> Counts {
    let Some(wanted) = &history.mix else { return placed.clone() };
    let count: u32 = wanted.values().sum();
    if is_settled && total(placed) == count {
        return placed.clone();
    }
    let mut mix =
        Vec::from_iter(model.profiles.iter().map(|own| wanted.get(&own.workload.profile).copied().unwrap_or(0)));
    let of_removed_profiles = count - total(&mix);
    if let Some(first) = mix.first_mut() {
        *first += of_removed_profiles;
    }
    mix
}
