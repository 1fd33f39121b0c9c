//! Plans the next step for one model. The step follows from the current state, so no plan is kept between passes.

use std::{borrow::Cow, cmp::Reverse, fmt};

use llmgw_fleet::{Time, Workload};

use super::{
    history::History,
    live_replicas::{Displacement, LiveReplica, LiveReplicas},
    model::ModelState,
    snapshot::Snapshot,
};
use crate::{
    Model, Profile,
    placement::{Placement, Reason, Rejection},
};

/// The most outdated replicas for which the planner checks whether stopping that one alone makes room. Each check runs
/// a whole placement.
const MAX_TRIES: usize = 16;

/// The next action for one model.
pub(super) enum Step {
    Create(Box<Placement>),
    /// Retire these replicas, for this reason.
    Retire(Vec<String>, &'static str),
    /// Stop these replicas, because their replacement needs their GPUs.
    Vacate(Vec<String>),
    Wait(Option<Shortfall>),
}

/// Why a model's missing replicas cannot be placed.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) struct Shortfall {
    pub(super) rejections: Vec<Rejection>,
    /// There would be room if `maxUnavailable` allowed more replicas to stop.
    pub(super) is_over_budget: bool,
}

/// Chooses the next [`Step`] for one model from a snapshot of the fleet.
pub(super) struct Planner<'a> {
    fleet: Snapshot<'a>,
    state: &'a ModelState,
    model: &'a Model,
    history: &'a History,
    live_replicas: LiveReplicas<'a>,
    now: Time,
}

impl<'a> Planner<'a> {
    pub(super) fn new(fleet: Snapshot<'a>, state: &'a ModelState, now: Time) -> Self {
        Self {
            fleet,
            state,
            model: &state.model,
            history: &state.history,
            live_replicas: fleet.live_replicas(state, now),
            now,
        }
    }

    pub(super) fn next_step(&self) -> Step {
        self.retire_surplus().or_else(|| self.fall_back()).unwrap_or_else(|| self.grow())
    }

    /// Retires one replica that the model can do without.
    fn retire_surplus(&self) -> Option<Step> {
        let live_replicas = &self.live_replicas;
        let wanted = self.model.replicas;
        let retire = |entry: &LiveReplica<'_>, why| Step::Retire(vec![entry.id().into()], why);
        if let Some(entry) = live_replicas.stale().find(|entry| entry.displacement == Some(Displacement::Forced)) {
            return Some(retire(entry, "its node is drained by force"));
        }
        if let Some(entry) = live_replicas.stale().find(|entry| !entry.replica.is_ready() && !self.is_fallback(entry)) {
            return Some(retire(entry, "it is no longer wanted, and was not yet ready"));
        }
        if live_replicas.count(LiveReplica::should_stay) > wanted {
            let staying = live_replicas.0.iter().filter(|entry| entry.should_stay());
            let least = staying.min_by_key(|entry| {
                let workload = &entry.replica.spec.workload;
                let preference = self.model.profiles.iter().position(|profile| profile.workload == *workload);
                (
                    self.lack_of(workload) >= 0,
                    entry.is_available,
                    entry.replica.is_ready(),
                    Reverse(preference),
                    Reverse(entry.replica.spec.created),
                )
            });
            return least.map(|entry| retire(entry, "the model has more than it asks for"));
        }
        let available = live_replicas.available();
        let spare = live_replicas.stale().filter(|entry| available >= wanted + u32::from(entry.is_available));
        spare.max_by_key(|entry| (!entry.is_available, entry.displacement)).map(|entry| retire(entry, "it is replaced"))
    }

    /// How many more replicas of a profile the autoscaler wants than there are. 0 for a model that does not scale.
    fn lack_of(&self, workload: &Workload) -> i64 {
        let Some(mix) = &self.history.mix else { return 0 };
        let kept = self
            .live_replicas
            .count(|entry| entry.should_stay() && entry.replica.spec.workload.profile == workload.profile);
        i64::from(mix.get(&workload.profile).copied().unwrap_or(0)) - i64::from(kept)
    }

    /// The model's profiles, in the order in which placement tries them.
    fn profiles(&self) -> Cow<'a, [Profile]> {
        let mut profiles = Cow::from(&self.model.profiles);
        if self.history.mix.is_some() && profiles.len() > 1 {
            profiles.to_mut().sort_by_cached_key(|profile| self.lack_of(&profile.workload) <= 0);
        }
        profiles
    }

    fn is_halted(&self) -> bool {
        self.history.is_rolling() && self.history.failures_in_a_row > 0
    }

    fn is_fallback(&self, entry: &LiveReplica<'_>) -> bool {
        self.is_halted() && entry.displacement.is_none() && self.history.is_last_good(&entry.replica.spec.workload)
    }

    /// While a new revision is failing, replaces missing replicas with the last revision that worked.
    fn fall_back(&self) -> Option<Step> {
        let allowed_gap = if self.history.is_abandoned() { 0 } else { self.model.rollout.max_unavailable };
        let sound =
            self.live_replicas.count(|entry| entry.displacement.is_none() && (!entry.is_current || entry.is_available));
        let is_due = self.is_halted() && self.now >= self.history.last_good_backoff.ends();
        if !is_due || sound >= self.model.replicas.saturating_sub(allowed_gap) {
            return None;
        }
        let old: Vec<Profile> = self
            .history
            .last_good
            .iter()
            .filter(|profile| !self.history.is_current(&profile.workload))
            .cloned()
            .collect();
        Some(Step::Create(self.place(&old, &[]).ok()?.into()))
    }

    /// Creates a missing replica if the backoff and `maxSurge` allow it, or else tries to make room for one.
    fn grow(&self) -> Step {
        let live_replicas = &self.live_replicas;
        let history = self.history;
        let wanted = self.model.replicas;
        let is_unproven = |entry: &LiveReplica<'_>| {
            entry.should_stay() && !entry.is_available && entry.replica.spec.created >= history.backoff.failed_at
        };
        let tries_one_at_a_time = self.is_halted() || history.failures_in_a_row > 1;
        let must_wait =
            self.now < history.backoff.ends() || (tries_one_at_a_time && live_replicas.count(is_unproven) > 0);
        if must_wait || live_replicas.count(LiveReplica::should_stay) >= wanted {
            return Step::Wait(None);
        }
        let staying = live_replicas.count(|entry| entry.displacement.is_none());
        let leaving = self.leaving();
        let mut rejections = Vec::new();
        if staying < wanted || staying + leaving < wanted.saturating_add(self.model.rollout.max_surge) {
            match self.place(&self.profiles(), &[]) {
                Ok(placement) => return Step::Create(placement.into()),
                Err(found) => rejections = found,
            }
        }
        let is_starting = |entry: &LiveReplica<'_>| entry.should_stay() && !entry.is_available;
        if (staying > wanted && live_replicas.count(is_starting) > 0) || leaving > 0 {
            return Step::Wait(None);
        }
        self.make_room(rejections)
    }

    /// The number of retired replicas whose GPUs will soon be free.
    fn leaving(&self) -> u32 {
        let is_reachable = |node: &str| self.fleet.nodes.get(node).is_some_and(|node| node.can_stop_shards());
        let retired = self.fleet.replicas.of_model(&self.model.name).filter(|replica| !replica.is_live());
        let holding = retired.filter(|replica| {
            let mut shards = replica.spec.shards.iter().zip(&replica.members);
            shards.any(|(shard, member)| member.holds_gpus() && is_reachable(&shard.node))
        });
        holding.count() as u32
    }

    /// Stops replicas before their replacements are there, within `maxUnavailable`.
    fn make_room(&self, rejections: Vec<Rejection>) -> Step {
        let floor = self.model.replicas.saturating_sub(self.model.rollout.max_unavailable);
        let budget = self.live_replicas.available().saturating_sub(floor) as usize;
        let is_affordable =
            |victims: &[&LiveReplica<'_>]| victims.iter().filter(|entry| entry.is_available).count() <= budget;
        let ids =
            |victims: &[&LiveReplica<'_>]| -> Vec<String> { victims.iter().map(|entry| entry.id().into()).collect() };
        let mut is_over_budget = false;
        for entry in self.live_replicas.stale().filter(|entry| entry.displacement == Some(Displacement::Evicted)) {
            if is_affordable(&[entry]) {
                return Step::Retire(ids(&[entry]), "it must leave its node, and there is no room elsewhere");
            }
            is_over_budget = true;
        }
        if let Some(victims) = self.victims() {
            if is_affordable(&victims) {
                return Step::Vacate(ids(&victims));
            }
            is_over_budget = true;
        }
        // Report no shortfall while a replica is starting: once it is available, `maxUnavailable` lets another one
        // stop.
        let is_stuck =
            !is_over_budget || self.live_replicas.count(|entry| entry.should_stay() && !entry.is_available) == 0;
        Step::Wait(is_stuck.then_some(Shortfall { rejections, is_over_budget }))
    }

    /// The smallest set of outdated replicas that must stop before a new one can be placed.
    fn victims(&self) -> Option<Vec<&LiveReplica<'a>>> {
        let mut outdated: Vec<&LiveReplica<'a>> =
            self.live_replicas.stale().filter(|entry| entry.displacement.is_none()).collect();
        if outdated.is_empty() || self.history.is_abandoned() {
            return None;
        }
        outdated.sort_by_key(|entry| entry.is_available);
        let all: Vec<&str> = outdated.iter().map(|entry| entry.id()).collect();
        let placement = self.place(&self.model.profiles, &all).ok()?;
        let is_enough = |entry: &&&LiveReplica<'_>| self.place(&self.model.profiles, &[entry.id()]).is_ok();
        if let Some(entry) = outdated.iter().take(MAX_TRIES).find(is_enough) {
            return Some(vec![entry]);
        }
        outdated.retain(|entry| {
            let mut pairs =
                entry.replica.spec.shards.iter().flat_map(|old| placement.shards.iter().map(move |new| (old, new)));
            pairs.any(|(old, new)| {
                old.node == new.node && (old.gpus == new.gpus || old.gpus.iter().any(|gpu| new.gpus.contains(gpu)))
            })
        });
        Some(outdated).filter(|victims| !victims.is_empty())
    }

    fn place(&self, profiles: &[Profile], leaving: &[&str]) -> Result<Placement, Vec<Rejection>> {
        let leaving = leaving.iter().copied().collect();
        self.fleet.request(self.state, profiles, &leaving, &self.fleet.withheld_from(self.model)).place()
    }
}

impl Shortfall {
    pub(super) fn reason(&self) -> Reason {
        if self.is_over_budget {
            "max_unavailable"
        } else {
            self.rejections.first().map_or("no_room", |first| first.reason)
        }
    }
}

impl fmt::Display for Shortfall {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_over_budget {
            return f.write_str("there is no spare room, and rollout.maxUnavailable lets no more replicas stop");
        }
        let Some((first, others)) = self.rejections.split_first() else { return f.write_str("there is no room") };
        if let Some(pool) = &first.pool {
            write!(f, "pool {pool}: ")?;
        }
        f.write_str(&first.message)?;
        if others.is_empty() { Ok(()) } else { write!(f, " (and {} more; see explain-placement)", others.len()) }
    }
}
