//! One pass over the Models, which carries out what the autoscaler, the planner and preemption decide.

use std::sync::Arc;

use llmgw_fleet::{ReplicaSpec, Time, remote::Download};

use super::{
    benchmark_run,
    event::{Outbox, Subject},
    models::Models,
    nodes::Nodes,
    pickers::Pickers,
    preemption::{self, Preemption},
    progress::Progress,
    replica::{Presence, Replica},
    replicas::Replicas,
    rollout::{Planner, Step},
    scaling,
    snapshot::Snapshot,
};
use crate::{
    capacity::demand::Demand,
    entropy::Entropy,
    placement::{Placement, PlacementHistory},
};

/// Bounds how long a pass takes, and how many commands it queues.
const MAX_STEPS_PER_MODEL: usize = 64;
/// Caps the nodes that one pass scans, summed over its placement searches. In a large fleet, a burst of placements is
/// therefore spread over several passes.
const MAX_NODES_SEARCHED: usize = 6000;
/// The most bytes of a model's name that a replica id uses. This leaves room for the suffixes of the id and the pod
/// name within Kubernetes' 63-byte limit on labels.
const MAX_ID_STEM: usize = 40;

/// One reconciliation pass. Passes run only after the controller has heard from its agents.
pub(super) struct Pass<'a> {
    pub(super) models: &'a mut Models,
    pub(super) nodes: &'a mut Nodes,
    pub(super) replicas: &'a mut Replicas,
    pub(super) pickers: &'a Pickers,
    pub(super) outbox: &'a mut Outbox,
    pub(super) entropy: &'a mut Entropy,
    pub(super) now: Time,
}

impl Pass<'_> {
    pub(super) fn run(&mut self) {
        self.models.count_wanted_shards(self.replicas);
        self.update_benchmark_runs();
        let is_orphan = |replica: &&Replica| replica.is_live() && self.models.get(&replica.spec.model).is_none();
        let orphans = self.replicas.iter().filter(is_orphan).map(|replica| replica.spec.id.clone()).collect();
        self.retire(orphans, "its model is deleted");

        let scaling = self.models.iter().filter(|state| state.model.scaling.is_some());
        for name in Vec::from_iter(scaling.map(|state| state.name().to_owned())) {
            self.autoscale(&name);
        }

        let mut searches_left = (MAX_NODES_SEARCHED / self.nodes.by_name.len().max(1)).max(1);
        for name in self.models.by_urgency() {
            self.note_progress(&name);
            // The first decode replica determines the fabric. Its prefill replicas are placed next, before further
            // decode replicas fill that fabric.
            if let Some(prefill) = self.prefill_of_first_replica(&name) {
                self.take_steps(&name, 1, &mut searches_left);
                self.take_steps(&prefill, MAX_STEPS_PER_MODEL, &mut searches_left);
            }
            self.take_steps(&name, MAX_STEPS_PER_MODEL, &mut searches_left);
            if searches_left == 0 {
                return;
            }
        }
    }

    fn snapshot(&self) -> Snapshot<'_> {
        Snapshot {
            models: self.models,
            nodes: self.nodes,
            replicas: self.replicas,
            pickers: self.pickers,
            is_settling: false,
        }
    }

    /// Marks the benchmarks that share their replica with clients, and retires the benchmark replicas that are no
    /// longer needed, including those that an earlier controller left behind.
    fn update_benchmark_runs(&mut self) {
        for name in benchmark_run::shared_with_clients(self.snapshot()) {
            if let Some(benchmark_run) = self.models.get_mut(&name).and_then(|state| state.benchmark_run.as_mut()) {
                benchmark_run.had_traffic = true;
            }
        }
        self.retire(benchmark_run::unwanted_replicas(self.snapshot()), "its benchmark is over");
    }

    fn autoscale(&mut self, name: &str) {
        let Some(state) = self.models.get_mut(name) else { return };
        let mut demand = state.demand.take().unwrap_or_else(|| Demand::new(self.now));
        let decision =
            self.models.get(name).and_then(|state| scaling::decide(self.snapshot(), state, &mut demand, self.now));
        if let Some((state, decision)) = self.models.get_mut(name).zip(decision) {
            state.demand = Some(demand);
            scaling::apply(decision, state, self.outbox, self.now);
        }
    }

    fn note_progress(&mut self, name: &str) {
        let progress = self.models.get(name).and_then(|state| Progress::of(self.snapshot(), state, self.now));
        if let Some((state, progress)) = self.models.get_mut(name).zip(progress) {
            progress.record(state, self.outbox, self.now);
        }
    }

    fn prefill_of_first_replica(&self, name: &str) -> Option<String> {
        let prefill = self.models.prefill_of(&self.models.get(name)?.model)?;
        (!self.replicas.of_model(name).any(Replica::is_live)).then(|| prefill.name.clone())
    }

    fn take_steps(&mut self, name: &str, most: usize, searches_left: &mut usize) {
        for _ in 0..most {
            if *searches_left == 0 {
                return;
            }
            let Some(state) = self.models.get(name) else { return };
            let step = Planner::new(self.snapshot(), state, self.now).next_step();
            let has_searched = !matches!(step, Step::Retire(..) | Step::Wait(None));
            if has_searched {
                *searches_left -= 1;
            }
            match step {
                Step::Create(placement) => {
                    self.create(name, *placement, false);
                }
                Step::Retire(ids, why) => self.retire(ids, why),
                Step::Vacate(ids) => self.vacate(name, ids),
                Step::Wait(shortfall) => {
                    let is_room_coming = shortfall.is_some() && self.preempt_for(name);
                    let shortfall = if is_room_coming { None } else { shortfall };
                    if let Some(state) = self.models.get_mut(name) {
                        state.note_shortfall(shortfall, self.outbox, self.now);
                    }
                    return;
                }
            }
        }
    }

    /// Creates a replica, and returns its id.
    pub(super) fn create(&mut self, model: &str, placement: Placement, is_for_bench: bool) -> String {
        let Placement { profile, pool, fabric, pod, shards, warning, .. } = placement;
        let id = self.new_id(model);
        let download = profile.workload.remote().and(self.models.get(model)).map(|state| Download {
            revision: state.history.revision(&profile.workload),
            secret: state.model.source_secret.clone(),
        });
        let nodes: Vec<&str> = shards.iter().map(|shard| shard.node.as_str()).collect();
        let place = format!("profile {} in pool {pool} on {}", profile.workload.profile, nodes.join(", "));
        let spec = ReplicaSpec {
            id: id.clone(),
            model: model.into(),
            workload: profile.workload,
            pool,
            fabric,
            startup_timeout: profile.startup_timeout,
            created: self.now,
            secret: self.entropy.word(32),
            pod,
            download,
            is_for_bench,
            shards,
        };
        self.outbox.note("replica placed", Subject::replica(&spec), place);
        if let Some(why) = warning {
            self.outbox.warn("replica placed on a poor fit", Subject::replica(&spec), why);
        }
        let replica = Replica::new(Arc::new(spec), |_| Presence::Placed);
        self.nodes.host(&replica, self.now);
        self.replicas.insert(replica);
        self.models.count_wanted_shards(self.replicas);
        id
    }

    /// The id is random, so that it cannot clash with a replica that an earlier controller left on a silent node.
    fn new_id(&mut self, model: &str) -> String {
        let stem = model[..model.len().min(MAX_ID_STEM)].trim_end_matches(['-', '.']);
        loop {
            let id = format!("{stem}-{}", self.entropy.word(6));
            if self.replicas.get(&id).is_none() {
                return id;
            }
        }
    }

    fn retire(&mut self, ids: Vec<String>, why: &'static str) {
        for id in ids {
            let Some(replica) = self.replicas.get_mut(&id) else { continue };
            replica.retire(self.now);
            self.outbox.note("replica retiring", Subject::replica(&replica.spec), why);
        }
    }

    fn vacate(&mut self, model: &str, ids: Vec<String>) {
        let shards = ids.iter().filter_map(|id| self.replicas.get(id)).flat_map(|replica| &replica.spec.shards);
        if let Some(state) = self.models.get_mut(model) {
            state.history.vacated.extend(shards.flat_map(|shard| shard.gpus.clone()));
        }
        self.retire(ids, "its replacement needs its room");
    }

    /// Preempts replicas for a model that lacks room. Returns whether GPUs will become free for it.
    fn preempt_for(&mut self, name: &str) -> bool {
        let Some(state) = self.models.get(name) else { return false };
        let missing = preemption::replicas_missing(self.snapshot(), state, self.now);
        if missing == 0 {
            return false;
        } else if self.now < state.next_preemption {
            return state.awaits_room;
        }
        let preemption = Preemption::plan(self.snapshot(), state, missing);
        if let Some(state) = self.models.get_mut(name) {
            preemption.record(state, self.now);
        }
        for victim in &preemption.victims {
            let why = format!("model {name} has a higher priority, and needs its GPUs");
            self.outbox.warn("replica preempted", Subject::replica(victim), why);
            if let Some(loser) = self.models.get_mut(&victim.model) {
                loser.preemptions += 1;
            }
        }
        self.retire(preemption.victims.iter().map(|victim| victim.id.clone()).collect(), "it is preempted");
        preemption.is_room_coming
    }
}
