//! One pass over the whole fleet.

use std::{cmp::Reverse, collections::BTreeSet, sync::Arc};

use llmgw_fleet::{ReplicaSpec, Time, remote::Download};

use super::{
    Event, Fleet, Subject,
    replica::{Phase, Presence, Replica},
    rollout::{Planner, Shortfall, Step},
    roster::Entry,
};
use crate::{
    Model, Profile,
    node::Link,
    placement::{Past, Placement},
};

/// Bounds how long a pass takes, and how many commands it leaves.
const MAX_STEPS_A_MODEL: usize = 64;
/// In a large fleet, this leaves the rest of a burst of placements to later passes.
const MAX_NODES_SEARCHED: usize = 6000;
/// Leaves room for the suffixes of ids and pods within a 63-byte label.
const MAX_ID_STEM: usize = 40;

impl Fleet {
    pub fn reconcile(&mut self, now: Time) {
        let has_heard_all = self.nodes.values().all(|node| node.is_connected() || node.record.is_lost);
        self.settling = self.settling.filter(|settling| now < settling.until && (settling.is_blind || !has_heard_all));
        self.note_ready(now);
        self.pickers.note_asked(now);
        if self.settling.is_none() {
            self.age_nodes(now);
            self.remove_broken(now);
            self.remove_finished();
        }
        self.refresh_tenants();
        if self.settling.is_none() {
            self.verify_fabrics();
            self.pin_weights();
            self.note_engine_versions();
            self.tend_trials(now);
            self.scale_models(now);
        }
        self.refresh_routes(now);
        if self.settling.is_none() {
            self.finish_drains(now);
            self.issue_commands();
        }
    }

    /// Only brings the routes up to date, which costs far less than a pass.
    pub fn reroute(&mut self, now: Time) {
        self.note_ready(now);
        self.refresh_routes(now);
    }

    fn note_ready(&mut self, now: Time) {
        for replica in self.replicas.iter_mut().filter(|replica| replica.ready_since.is_none() && replica.is_ready()) {
            replica.ready_since = Some(now);
            self.events.push(Event::note("replica ready", Subject::replica(&replica.spec), ""));
        }
    }

    /// What is left on a lost node is dealt with if its agent returns and reports it.
    fn remove_finished(&mut self) {
        let is_lost = |name: &str| self.nodes.get(name).is_none_or(|node| node.record.is_lost);
        let gone = self.replicas.remove_if(|replica| {
            let mut shards = replica.spec.shards.iter().zip(&replica.members);
            replica.phase == Phase::Stopping
                && shards.all(|(shard, member)| member.presence == Presence::Absent || is_lost(&shard.node))
        });
        self.events
            .extend(gone.iter().map(|replica| Event::note("replica removed", Subject::replica(&replica.spec), "")));
    }

    fn scale_models(&mut self, now: Time) {
        let unwanted =
            self.replicas.iter().filter(|replica| replica.is_live() && !self.models.contains_key(&replica.spec.model));
        self.retire(unwanted.map(|replica| replica.spec.id.clone()).collect(), "its model is deleted", now);

        let scaling = self.models.iter().filter(|(_, managed)| managed.model.scaling.is_some());
        Vec::from_iter(scaling.map(|(name, _)| name.clone())).iter().for_each(|name| self.autoscale(name, now));

        let mut searches_left = (MAX_NODES_SEARCHED / self.nodes.len().max(1)).max(1);
        for name in self.models_by_urgency() {
            self.note_progress(&name, now);
            // A first decode replica chooses the fabric, and prefill takes its part before the others fill it.
            let prefill = self.models.get(&name).and_then(|managed| self.prefill_of(&managed.model));
            let is_first = |_: &&Model| !self.replicas.of_model(&name).any(Replica::is_live);
            if let Some(prefill) = prefill.filter(is_first).map(|prefill| prefill.name.clone()) {
                self.take_steps(&name, 1, &mut searches_left, now);
                self.take_steps(&prefill, MAX_STEPS_A_MODEL, &mut searches_left, now);
            }
            self.take_steps(&name, MAX_STEPS_A_MODEL, &mut searches_left, now);
            if searches_left == 0 {
                return;
            }
        }
    }

    fn take_steps(&mut self, name: &str, most: usize, searches_left: &mut usize, now: Time) {
        for _ in 0..most {
            let Some((managed, history)) = self.managed(name).ok().filter(|_| *searches_left > 0) else { return };
            let step = Planner::new(self, &managed.model, history, now).next_step();
            *searches_left -= usize::from(!matches!(step, Step::Retire(..) | Step::Wait(None)));
            match step {
                Step::Create(placement) => drop(self.create(name, *placement, false, now)),
                Step::Retire(ids, why) => self.retire(ids, why, now),
                Step::Vacate(ids) => self.vacate(name, ids, now),
                Step::Wait(shortfall) => {
                    let shortfall = shortfall.filter(|_| !self.preempt_for(name, now));
                    return self.note_shortfall(name, shortfall, now);
                }
            }
        }
    }

    /// Within a priority, rollouts go first, for the room that they have made, and those that found none last time take turns at the end.
    fn models_by_urgency(&self) -> Vec<String> {
        let mut models = Vec::from_iter(&self.models);
        models.sort_by_cached_key(|(name, managed)| {
            let is_waiting = managed.shortfall.is_some() && managed.observed_generation == managed.generation;
            (
                Reverse(managed.model.priority),
                is_waiting.then_some(managed.planned_at),
                !self.histories.get(*name).is_some_and(|history| history.is_rolling()),
            )
        });
        models.into_iter().map(|(name, _)| name.clone()).collect()
    }

    fn note_progress(&mut self, name: &str, now: Time) {
        let Some((managed, history)) = self.models.get(name).zip(self.histories.get(name)) else { return };
        // Having scaled to zero proves nothing, and is no reason to forget what last worked.
        if managed.model.scaling.is_some() && managed.model.replicas == 0 {
            return self.histories.get_mut(name).into_iter().for_each(|history| history.expire(now));
        }
        let has_nothing_to_show = history.last_good.is_empty() && !self.replicas.of_model(name).any(Replica::is_ready);
        if managed.model.replicas > 0
            && history.has_no_trouble()
            && (has_nothing_to_show || history.last_good == managed.model.profiles)
        {
            return;
        }
        let roster = self.roster(&managed.model, history, now);
        let works = |entry: &Entry<'_>| entry.is_current && entry.is_available;
        let has_recovered =
            roster.count(|entry| works(entry) && entry.replica.spec.created >= history.backoff.failed_at) > 0;
        let is_whole = roster.count(works) >= managed.model.replicas;
        let outdated: Vec<&Entry<'_>> = roster.stale().filter(|entry| !entry.is_current).collect();
        // A replica of a profile that has not changed says nothing about one that has.
        let is_proof = |entry: &Entry<'_>| works(entry) && !history.is_last_good(&entry.replica.spec.workload);
        let is_proven = roster.count(works) > 0 && (is_whole || roster.count(is_proof) > 0 || !history.is_rolling());
        let last_good = if managed.model.replicas == 0 {
            Some(Vec::new())
        } else if history.last_good.is_empty() && !outdated.is_empty() {
            outdated.iter().find(|entry| entry.is_available).map(|entry| vec![Profile::of(&entry.replica.spec)])
        } else {
            (outdated.is_empty() && is_proven).then(|| managed.model.profiles.clone())
        };
        let Some(history) = self.histories.get_mut(name) else { return };
        history.expire(now);
        let subject = || Subject::Model(name.into());
        if (has_recovered || is_whole) && std::mem::take(&mut history.failures_in_a_row) > 0 {
            self.events.push(Event::note("model recovered", subject(), ""));
        }
        if let Some(profiles) = last_good.filter(|profiles| *profiles != history.last_good) {
            let revisions = Vec::from_iter(profiles.iter().map(|profile| profile.workload.revision())).join(", ");
            let detail = format!("a rollout that fails will fall back to {revisions}");
            self.events.extend((!profiles.is_empty()).then(|| Event::note("revision proven", subject(), detail)));
            history.last_good = profiles;
        }
        if is_whole && !history.is_rolling() {
            history.vacated.clear();
        }
    }

    fn note_shortfall(&mut self, name: &str, shortfall: Option<Shortfall>, now: Time) {
        let Some(managed) = self.models.get_mut(name) else { return };
        if let Some(new) =
            shortfall.as_ref().filter(|new| managed.shortfall.as_ref().map(Shortfall::reason) != Some(new.reason()))
        {
            *managed.schedule_failures.entry(new.reason()).or_default() += 1;
            self.events.push(Event::warning("replica cannot be placed", Subject::Model(name.into()), new.to_string()));
        }
        (managed.shortfall, managed.observed_generation, managed.planned_at) = (shortfall, managed.generation, now);
    }

    /// Returns its id.
    pub(super) fn create(&mut self, model: &str, placement: Placement, is_for_bench: bool, now: Time) -> String {
        let Placement { profile, pool, fabric, pod, shards, warning, .. } = placement;
        let stem = model[..model.len().min(MAX_ID_STEM)].trim_end_matches(['-', '.']);
        // Random, so that it cannot be that of a replica which an earlier controller left on a silent node.
        let id = loop {
            let id = format!("{stem}-{}", self.entropy.word(6));
            if self.replicas.get(&id).is_none() {
                break id;
            }
        };
        let download = profile.workload.remote().and(self.managed(model).ok()).map(|(managed, history)| Download {
            revision: history.revision(&profile.workload),
            secret: managed.model.source_secret.clone(),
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
            created: now,
            secret: self.entropy.word(32),
            pod,
            download,
            is_for_bench,
            shards,
        };
        self.events.push(Event::note("replica placed", Subject::replica(&spec), place));
        self.events
            .extend(warning.map(|why| Event::warning("replica placed on a poor fit", Subject::replica(&spec), why)));
        self.add_replica(Replica::new(Arc::new(spec), |_| Presence::Placed), now);
        id
    }

    pub(super) fn retire(&mut self, ids: Vec<String>, why: &'static str, now: Time) {
        for id in ids {
            let Some(replica) = self.replicas.get_mut(&id) else { continue };
            replica.retire(now);
            self.events.push(Event::note("replica retiring", Subject::replica(&replica.spec), why));
        }
    }

    fn vacate(&mut self, model: &str, ids: Vec<String>, now: Time) {
        let shards = ids.iter().filter_map(|id| self.replicas.get(id)).flat_map(|replica| &replica.spec.shards);
        if let Some(history) = self.histories.get_mut(model) {
            history.vacated.extend(shards.flat_map(|shard| shard.gpus.clone()));
        }
        self.retire(ids, "its replacement needs its room", now);
    }

    /// The GPUs that other models have had vacated, and still need. A model of higher priority may take them.
    pub(super) fn withheld_from(&self, model: &str) -> BTreeSet<&str> {
        let priority = self.models.get(model).map(|managed| managed.model.priority);
        let is_short = |name: &str| {
            let live = self.replicas.of_model(name).filter(|replica| replica.is_live()).count();
            self.models
                .get(name)
                .is_some_and(|other| live < other.model.replicas as usize && Some(other.model.priority) >= priority)
        };
        let others = self.histories.iter().filter(|(name, history)| !history.vacated.is_empty() && *name != model);
        others
            .filter(|(name, _)| is_short(name))
            .flat_map(|(_, history)| &history.vacated)
            .map(String::as_str)
            .collect()
    }

    fn finish_drains(&mut self, now: Time) {
        for replica in self.replicas.iter_mut() {
            let Phase::Draining { since, withdrawn } = &mut replica.phase else { continue };
            if self.pickers.have_left(&replica.spec.id, *withdrawn.get_or_insert(self.generation), now) {
                replica.phase = Phase::Stopping;
            } else if now >= *since + self.settings.drain_timeout {
                replica.phase = Phase::Stopping;
                self.events.push(Event::warning(
                    "drain timed out",
                    Subject::replica(&replica.spec),
                    "requests on it will fail",
                ));
            }
        }
    }

    fn issue_commands(&mut self) {
        for replica in self.replicas.iter_mut() {
            for rank in 0..replica.members.len() {
                let (order, name) = (replica.order_for(rank, &self.nodes), &replica.spec.shards[rank].node);
                let sent = &mut replica.members[rank].sent;
                *sent = sent.filter(|(sent, _)| Some(*sent) == order);
                let Some(order) = order.filter(|_| sent.is_none()) else { continue };
                let Some(Link::Connected { commands_sent }) = self.nodes.get_mut(name).map(|node| &mut node.link)
                else {
                    continue;
                };
                *commands_sent += 1;
                self.commands.push((name.clone(), replica.command(order)));
                replica.members[rank].sent = Some((order, *commands_sent));
            }
        }
    }
}
