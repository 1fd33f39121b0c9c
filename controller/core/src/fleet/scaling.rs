//! The autoscaler. It decides how many replicas of each profile a model should have, and the planner gets them.

use std::{slice, time::Duration};

use llmgw_fleet::{Load, Time};

use super::{Event, Fleet, Managed, NONE_LEAVING, Subject, history::History, roster::Entry};
use crate::{
    Model, Scaling,
    capacity::{
        demand::{Advice, Demand, Gearing},
        steps::{Counts, Options, total, weigh},
    },
};

/// The sequences that fill an engine of which nothing is known.
const USUAL_CONCURRENCY: u32 = 32;
/// A queue overstates the lack, so a model grows to no more than twice its ready replicas, or by this many.
const LEAST_GROWTH: u32 = 4;
/// The search for a mix goes through every node.
const SEARCH_INTERVAL: Duration = Duration::from_secs(15);

impl Managed {
    /// By profile. Work is in requests a second if all are measured, and otherwise in sequences.
    fn gearings(&self, scaling: &Scaling) -> Vec<Gearing> {
        let is_all_measured = self.tuning.len() == self.model.profiles.len();
        let gearings = self.model.profiles.iter().map(|profile| match self.tuning.get(&profile.workload.profile) {
            Some(capacity) if is_all_measured => {
                Gearing { full: (capacity.batch + capacity.waiting).into(), curve: capacity.curve.clone() }
            }
            Some(capacity) => Gearing::direct(capacity.batch.into()),
            None => Gearing::direct(
                scaling.target_concurrency.or(profile.workload.slots()).unwrap_or(USUAL_CONCURRENCY).into(),
            ),
        });
        gearings.collect()
    }
}

impl Fleet {
    /// Over all pickers, if any of them has been asked for the model lately.
    pub(super) fn load_of(&self, model: &Model) -> Option<Load> {
        let mut names = Vec::from_iter(self.replicas.of_model(&model.name).map(|own| &own.spec.workload.served_name));
        names.retain(|name| **name != model.served_name);
        names.sort();
        names.dedup();
        names.into_iter().chain([&model.served_name]).filter_map(|name| self.pickers.load_of(name)).reduce(|a, b| a + b)
    }

    pub(super) fn autoscale(&mut self, name: &str, now: Time) {
        let Some(managed) = self.models.get_mut(name) else { return };
        let Some(scaling) = managed.model.scaling else { return };
        let mut demand = managed.demand.take().unwrap_or_else(|| Demand::new(now));
        let Ok((managed, history)) = self.managed(name) else { return };
        let (mix, why, has_searched) = self.size(managed, history, &scaling, &mut demand, now);
        let Some((managed, history)) = self.models.get_mut(name).zip(self.histories.get_mut(name)) else { return };
        let (before, after) = (managed.model.replicas, mix.iter().sum());
        if let Some(why) = why.filter(|_| before != after) {
            let what = if after > before { "scaled up" } else { "scaled down" };
            self.events.push(Event::note(
                what,
                Subject::Model(name.into()),
                format!("from {before} to {after}: {why}"),
            ));
        }
        let names = managed.model.profiles.iter().map(|profile| profile.workload.profile.clone());
        history.mix = Some(names.zip(mix).filter(|(_, count)| *count > 0).collect());
        (managed.model.replicas, managed.demand) = (after, Some(demand));
        if has_searched {
            managed.next_search = now + SEARCH_INTERVAL.min(scaling.scale_up_cooldown).min(scaling.scale_down_cooldown);
        }
    }

    /// Returns the mix, why it has changed, and whether the hardware was searched.
    fn size(
        &self,
        managed: &Managed,
        history: &History,
        scaling: &Scaling,
        demand: &mut Demand,
        now: Time,
    ) -> (Counts, Option<String>, bool) {
        let (model, gearings) = (&managed.model, managed.gearings(scaling));
        let roster = self.roster(model, history, now);
        let by_profile = |holds: fn(&Entry<'_>) -> bool| -> Counts {
            let count = |name: &str| roster.count(|entry| holds(entry) && entry.replica.spec.workload.profile == name);
            model.profiles.iter().map(|profile| count(&profile.workload.profile)).collect()
        };
        let (placed, ready) = (by_profile(|_| true), by_profile(|entry| entry.replica.is_ready()));
        let mut mix = wanted_mix(model, history, &placed, roster.stale().count() == 0);

        let load = self.load_beyond_endpoints(model, scaling);
        let is_starting = total(&ready) == 0 && total(&placed) > 0 && history.failures_in_a_row == 0;
        if load.is_some() || is_starting {
            demand.note_asked(now);
        }
        if !self.pickers.are_complete(now) || self.trials.contains_key(&model.name) {
            demand.note_doubt(now);
        }
        demand.observe(work_of(load.unwrap_or(0.0), &gearings, &ready), scaling, now);

        let work = Vec::from_iter(gearings.iter().map(|gearing| gearing.work_at(1.0)));
        demand.calibrate(self.load_of(model).unwrap_or_default(), weigh(&ready, &work), scaling, now);
        let before = total(&mix);
        let fewest = scaling.min.max(u32::from(load.is_some() || before > 0));
        let advice = demand.advise(weigh(&mix, &work), scaling, now);
        let allowed = if advice == Advice::Rest { scaling.min } else { before.clamp(fewest, scaling.max) };
        let mut why = load.map_or("it has no requests".into(), |load| format!("{load:.1} sequences are open"));
        let smallest = work.iter().copied().fold(f64::INFINITY, f64::min);
        let options = |need: f64| self.options(model, history, work.clone(), need);
        match advice {
            _ if allowed != before => {
                options(smallest * f64::from(allowed)).resize(&mut mix, &placed, allowed);
            }
            _ if before == 0 || now < managed.next_search => return (mix, None, false),
            Advice::Stay | Advice::Rest => return (mix, None, false),
            Advice::Grow(need) => {
                let most = total(&ready) + total(&ready).max(LEAST_GROWTH);
                options(need).grow(&mut mix, need, most.min(scaling.max));
            }
            Advice::Shrink(need) => {
                let may_swap = mix == ready && history.has_no_trouble() && demand.is_time_to_review(scaling, now);
                if !may_swap && (before == fewest || weigh(&mix, &work) - need < smallest) {
                    return (mix, None, false);
                }
                let options = options(need);
                options.shrink(&mut mix, &placed, need, fewest);
                let additions = options.swap(&mix, need, fewest).filter(|_| may_swap && total(&mix) == before);
                if let Some(more) = additions
                    .filter(|more| before + total(more) <= scaling.max && self.has_room_for(model, history, more))
                {
                    mix.iter_mut().zip(more).for_each(|(count, more)| *count += more);
                    why = "a cheaper mix will take over".into();
                }
            }
        }
        if total(&mix) > before {
            demand.note_grown(now);
        }
        (mix, Some(why), true)
    }

    /// Engines that something else runs take their share first.
    fn load_beyond_endpoints(&self, model: &Model, scaling: &Scaling) -> Option<f64> {
        let working = model.endpoints.iter().filter(|endpoint| !self.pickers.have_all_ejected(&endpoint.name));
        let slots = working.map(|endpoint| endpoint.max_concurrency.or(scaling.target_concurrency));
        let taken =
            slots.map(|slots| f64::from(slots.unwrap_or(USUAL_CONCURRENCY))).sum::<f64>() * scaling.target_utilization;
        self.load_of(model).map(|load| load.sequences - taken).filter(|rest| *rest >= 0.0)
    }

    /// Beside the replicas that it has. Saving is no reason to preempt.
    fn has_room_for(&self, model: &Model, history: &History, counts: &Counts) -> bool {
        let withheld = self.withheld_from(&model.name);
        let room = |profile| {
            self.request(&model.name, slice::from_ref(profile), history, NONE_LEAVING, &withheld).stock().room()
        };
        model.profiles.iter().zip(counts).all(|(profile, count)| *count == 0 || room(profile) >= *count)
    }

    fn options(&self, model: &Model, history: &History, work: Vec<f64>, need: f64) -> Options {
        let (mut ideal, mut cost) = (vec![0; work.len()], vec![f64::INFINITY; work.len()]);
        // One profile leaves nothing to choose.
        if work.len() > 1 {
            self.cheapest_mix((model, history), (&model.profiles, &work), need, |stock, mix| {
                for (berth, count) in stock.berths.iter().zip(&mix.counts) {
                    ideal[berth.profile] += count;
                    cost[berth.profile] = berth.cost.min(cost[berth.profile]);
                }
            });
        }
        Options { work, ideal, cost }
    }
}

/// What was last decided. Once that many are placed, it is what they are: the planner may have had to take others.
fn wanted_mix(model: &Model, history: &History, placed: &Counts, is_settled: bool) -> Counts {
    let Some(wanted) = &history.mix else { return placed.clone() };
    let count: u32 = wanted.values().sum();
    if is_settled && total(placed) == count {
        return placed.clone();
    }
    let mut mix =
        Vec::from_iter(model.profiles.iter().map(|own| wanted.get(&own.workload.profile).copied().unwrap_or(0)));
    let of_removed_profiles = count - total(&mix);
    mix.iter_mut().take(1).for_each(|first| *first += of_removed_profiles);
    mix
}

/// What `load` sequences ask of the `ready` replicas, or of one of the first profile if there are none.
fn work_of(load: f64, gearings: &[Gearing], ready: &Counts) -> f64 {
    let first = [1];
    let counts = if total(ready) == 0 { &first[..] } else { ready };
    let replicas = || gearings.iter().zip(counts.iter().map(|count| f64::from(*count)));
    let fill = load / replicas().map(|(gearing, count)| gearing.full * count).sum::<f64>();
    replicas().map(|(gearing, count)| gearing.work_at(fill) * count).sum()
}
