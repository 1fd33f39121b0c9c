//! Takes GPUs from models of lower priority. Replicas are stopped only if that makes room for a new one.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use llmgw_fleet::{ReplicaSpec, Time};

use super::{model::ModelState, replica::Replica, snapshot::Snapshot};
use crate::{
    Profile,
    placement::{FreeCapacity, PoolCapacity},
};

/// A search for victims scans every node, so one that finds none is not repeated within this time.
const SEARCH_INTERVAL: Duration = Duration::from_secs(5);

#[derive(Clone, Copy)]
struct Victim<'a> {
    replica: &'a Replica,
    priority: u32,
    is_ready: bool,
}

/// For each model, the number of replicas that it can lose, and the number of ready replicas that it can lose.
type Budgets<'a> = BTreeMap<&'a str, (u32, u32)>;

/// The number of missing replicas for which a model may preempt others.
pub(super) fn replicas_missing(fleet: Snapshot<'_>, state: &ModelState, now: Time) -> u32 {
    // A model that keeps failing would only waste the GPUs that it takes from others.
    if state.history.is_crash_looping(now) {
        return 0;
    }
    let staying = fleet.live_replicas(state, now).count(|entry| entry.displacement.is_none());
    state.model.replicas.saturating_sub(staying)
}

/// The replicas to stop so that one more of a model fits.
pub(super) struct Preemption {
    pub(super) victims: Vec<Arc<ReplicaSpec>>,
    /// GPUs will become free, either from these victims or from replicas that are already draining.
    pub(super) is_room_coming: bool,
    /// The GPUs that will be free on the victims' nodes.
    gpus: Vec<String>,
}

impl Preemption {
    pub(super) fn plan(fleet: Snapshot<'_>, state: &ModelState, missing: u32) -> Self {
        let (victims, coming) = find_victims(fleet, state, missing);
        let victims = Vec::from_iter(victims.iter().map(|victim| victim.replica.spec.clone()));
        let leaving = BTreeSet::from_iter(victims.iter().map(|victim| victim.id.as_str()));
        let nodes = victims.iter().flat_map(|victim| &victim.shards).filter_map(|shard| fleet.nodes.get(&shard.node));
        let gpus = nodes.flat_map(|node| node.free_gpus(&leaving)).map(|gpu| gpu.uuid.clone()).collect();
        Self { is_room_coming: coming > 0 || !victims.is_empty(), victims, gpus }
    }

    /// Reserves the freed GPUs for the model that is preempting.
    pub(super) fn record(&self, state: &mut ModelState, now: Time) {
        state.awaits_room = self.is_room_coming;
        state.next_preemption = if self.victims.is_empty() { now + SEARCH_INTERVAL } else { now };
        if !self.is_room_coming && !state.history.is_rolling() {
            state.history.vacated.clear();
        }
        state.history.vacated.extend(self.gpus.iter().cloned());
    }
}

/// Returns the victims that make room for one more replica, and the number of replicas that will fit anyway once the
/// draining ones have stopped.
fn find_victims<'a>(fleet: Snapshot<'a>, state: &'a ModelState, missing: u32) -> (Vec<Victim<'a>>, u32) {
    let ModelState { model, history, .. } = state;
    let (candidates, budgets) = preemptible_replicas(fleet, model.priority);
    if candidates.is_empty() && history.vacated.is_empty() {
        return (Vec::new(), 0);
    }
    let on_gpus =
        Vec::<Profile>::from_iter(model.profiles.iter().filter(|own| own.workload.gpu_class.is_some()).cloned());
    let withheld = fleet.withheld_from(model);
    let draining = Vec::from_iter(fleet.replicas.iter().filter(|other| !other.is_live()).map(|other| &*other.spec.id));
    let without = |victims: &[Victim<'a>]| {
        BTreeSet::from_iter(draining.iter().copied().chain(victims.iter().map(|victim| &*victim.replica.spec.id)))
    };
    let room =
        |victims: &[Victim<'a>]| fleet.request(state, &on_gpus, &without(victims), &withheld).free_capacity().room();
    let coming = room(&[]);
    if coming >= missing {
        return (Vec::new(), coming);
    }
    let everyone = without(&candidates);
    let free_capacity = fleet.request(state, &on_gpus, &everyone, &withheld).free_capacity();
    let mut options = victims_by_pool(fleet, &free_capacity, &on_gpus, &candidates, &budgets, &draining, &withheld);
    options.sort_by_key(|victims| disruption_cost(victims));
    let mut chosen = options.into_iter().find(|victims| room(victims) > coming).unwrap_or_default();
    // A multi-node victim may have freed more than expected, so spare every victim that is not needed.
    for index in (0..chosen.len()).rev() {
        let spared = chosen.remove(index);
        if room(&chosen) <= coming {
            chosen.insert(index, spared);
        }
    }
    (chosen, coming)
}

/// The replicas that a model of this priority may preempt, least important first.
fn preemptible_replicas(fleet: Snapshot<'_>, priority: u32) -> (Vec<Victim<'_>>, Budgets<'_>) {
    let mut candidates = Vec::new();
    let mut budgets = Budgets::new();
    for model in fleet.models.iter().map(|state| &state.model).filter(|model| model.priority < priority) {
        let live = fleet.replicas.of_model(&model.name).filter(|replica| replica.is_live());
        let victim = |replica| Victim { replica, priority: model.priority, is_ready: fleet.is_serving(replica) };
        let own = Vec::from_iter(live.map(victim));
        let spare = |count: usize| (count as u32).saturating_sub(model.min_replicas());
        if model.scaling.is_some() && spare(own.len()) > 0 {
            budgets.insert(&model.name, (spare(own.len()), spare(own.iter().filter(|own| own.is_ready).count())));
            candidates.extend(own.into_iter().filter(|own| own.replica.spec.workload.gpu_class.is_some()));
        }
    }
    candidates.sort_by_key(|victim| (victim.priority, victim.is_ready, Reverse(victim.replica.spec.created)));
    (candidates, budgets)
}

/// For each pool in `free_capacity`, the victims on the nodes where one more shard causes the least disruption.
fn victims_by_pool<'a>(
    fleet: Snapshot<'_>,
    free_capacity: &FreeCapacity<'_>,
    profiles: &[Profile],
    candidates: &[Victim<'a>],
    budgets: &Budgets<'a>,
    draining: &[&'a str],
    withheld: &BTreeSet<&str>,
) -> Vec<Vec<Victim<'a>>> {
    let mut by_node = BTreeMap::<&str, Vec<Victim<'a>>>::new();
    for victim in candidates {
        for shard in &victim.replica.spec.shards {
            by_node.entry(&shard.node).or_default().push(*victim);
        }
    }
    let victims_in_pool = |pool_capacity: &PoolCapacity| {
        let class = profiles[pool_capacity.profile].workload.gpu_class.as_ref();
        let footprint = &pool_capacity.footprint;
        let shards_on = |node: &str, victims: &[Victim<'a>]| {
            let leaving = draining.iter().copied().chain(victims.iter().map(|victim| &*victim.replica.spec.id));
            let free = fleet.nodes.get(node).map(|node| node.free_gpus(&leaving.collect())).unwrap_or_default();
            let usable = free.iter().filter(|gpu| Some(&gpu.class) == class && !withheld.contains(&*gpu.uuid));
            usable.count() as u32 / footprint.size
        };
        // Adds to `chosen` until one more shard fits on the node.
        let clear = |node: &str, mut chosen: Vec<Victim<'a>>| {
            let before = shards_on(node, &[]);
            for victim in by_node.get(node)? {
                if shards_on(node, &chosen) > before {
                    break;
                } else if chosen.iter().all(|other| other.replica.spec.id != victim.replica.spec.id) {
                    chosen.push(*victim);
                    if !is_within_budgets(&chosen, budgets) {
                        chosen.pop();
                    }
                }
            }
            (shards_on(node, &chosen) > before).then_some(chosen)
        };
        let nodes = footprint.bins.iter().map(|bin| free_capacity.nodes[*bin]);
        let mut ranked =
            Vec::from_iter(nodes.filter_map(|node| Some((disruption_cost(&clear(node, Vec::new())?), node))));
        ranked.sort();
        let mut chosen = Vec::new();
        let mut cleared = 0;
        for (_, node) in ranked {
            if cleared < footprint.nodes
                && let Some(more) = clear(node, chosen.clone())
            {
                chosen = more;
                cleared += 1;
            }
        }
        chosen
    };
    free_capacity.pool_capacities.iter().map(victims_in_pool).filter(|victims| !victims.is_empty()).collect()
}

/// A sort key for a set of victims: their highest priority, how many are ready, and how many there are.
fn disruption_cost(victims: &[Victim<'_>]) -> (Option<u32>, usize, usize) {
    let ready = victims.iter().filter(|victim| victim.is_ready).count();
    (victims.iter().map(|victim| victim.priority).max(), ready, victims.len())
}

fn is_within_budgets(victims: &[Victim<'_>], budgets: &Budgets<'_>) -> bool {
    budgets.iter().all(|(model, (any, ready))| {
        let own = || victims.iter().filter(|victim| victim.replica.spec.model == *model);
        own().count() as u32 <= *any && own().filter(|victim| victim.is_ready).count() as u32 <= *ready
    })
}
