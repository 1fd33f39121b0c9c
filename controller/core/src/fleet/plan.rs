//! `ctl plan`: the cheapest replicas that serve a load.

use std::collections::BTreeSet;

use super::{
    benchmarks::Validity,
    model::ModelState,
    snapshot::Snapshot,
    views::{PlanLine, PlanView},
};
use crate::{
    Profile,
    capacity::mix::{self, Mix, ReplicaKind},
    placement::FreeCapacity,
};

/// Finds the cheapest mix with a capacity of `need`, and passes it to `read`. `work` holds the capacity of one replica
/// of each of `profiles`. The hardware of the model's own replicas counts as free.
pub(super) fn cheapest_mix<T>(
    fleet: Snapshot<'_>,
    state: &ModelState,
    profiles: &[Profile],
    work: &[f64],
    need: f64,
    read: impl FnOnce(&FreeCapacity<'_>, &Mix) -> T,
) -> T {
    let own = BTreeSet::from_iter(fleet.replicas.of_model(state.name()).map(|replica| replica.spec.id.as_str()));
    let withheld = fleet.withheld_from(&state.model);
    let free_capacity = fleet.request(state, profiles, &own, &withheld).free_capacity();
    let kinds = free_capacity.pool_capacities.iter().map(|pool_capacity| ReplicaKind {
        work: work[pool_capacity.profile],
        cost: pool_capacity.cost,
        footprint: pool_capacity.footprint.clone(),
    });
    let most = state.model.scaling.map_or(u32::MAX, |scaling| scaling.max);
    read(&free_capacity, &mix::cheapest(&Vec::from_iter(kinds), &free_capacity.free, need, most))
}

pub(super) fn plan(fleet: Snapshot<'_>, state: &ModelState, target_rps: f64) -> PlanView {
    let ModelState { model, history, .. } = state;
    let name = state.name();
    let evaluated = history.benchmarks.evaluate(model, |results| Some(&results.latest));
    let mut profiles = Vec::new();
    let mut work = Vec::new();
    let mut notes = Vec::new();
    let mut shape = None;
    for profile in &model.profiles {
        let own = &profile.workload.profile;
        let again = format!("run `ctl bench {name} --profile {own}`");
        match evaluated.iter().find(|(other, ..)| *other == profile) {
            Some((_, measurement, Validity::Valid(capacity))) => {
                profiles.push(profile.clone());
                work.push(capacity.requests_per_second);
                shape = Some(measurement.shape);
            }
            Some((.., Validity::Stale(why))) => {
                notes.push(format!("profile {own}: its benchmark is stale: {why}; {again}"))
            }
            Some((.., Validity::MissesSlo)) => notes.push(format!("profile {own}: even one request misses the SLO")),
            None => notes.push(format!("profile {own}: it has not been measured; {again}")),
        }
    }
    if model.profiles.is_empty() {
        notes.push("the Model has no profiles".to_owned());
    }
    cheapest_mix(fleet, state, &profiles, &work, target_rps, |free_capacity, mix| {
        let mut lines: Vec<PlanLine> = Vec::new();
        for (pool_capacity, &replicas) in
            free_capacity.pool_capacities.iter().zip(&mix.counts).filter(|(_, count)| **count > 0)
        {
            let workload = &profiles[pool_capacity.profile].workload;
            let count = f64::from(replicas);
            lines.push(PlanLine {
                profile: workload.profile.clone(),
                pool: pool_capacity.pool.clone(),
                replicas,
                gpus: replicas * workload.gpus_per_node * workload.nodes,
                requests_per_second: count * work[pool_capacity.profile],
                cost: count * pool_capacity.cost,
            });
        }
        if !mix.is_enough {
            notes.extend(free_capacity.rejections.iter().map(ToString::to_string));
            let most = model.scaling.map(|scaling| scaling.max).filter(|most| mix.counts.iter().sum::<u32>() == *most);
            notes.extend(most.map(|most| format!("scaling.max allows no more than {most} replicas")));
        }
        if let Some(scaling) = model.scaling.filter(|scaling| mix.is_enough && scaling.target_utilization < 1.0) {
            let kept = target_rps / scaling.target_utilization;
            notes.push(format!(
                "for this load the autoscaler would keep room for {kept:.1}, by scaling.targetUtilization"
            ));
        }
        if !mix.is_proven {
            notes.push("the search was cut short, so there may be a better mix".to_owned());
        }
        PlanView {
            model: name.into(),
            target_rps,
            feasible: mix.is_enough,
            requests_per_second: lines.iter().fold(0.0, |sum, line| sum + line.requests_per_second),
            cost: lines.iter().fold(0.0, |sum, line| sum + line.cost),
            slo: model.slo.unwrap_or_default().into(),
            shape,
            mix: lines,
            notes,
        }
    })
}
