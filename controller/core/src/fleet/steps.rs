//! Carries out the steps that are planned for a model.

use std::{collections::BTreeSet, sync::Arc};

use llmgw_fleet::{ReplicaSpec, Time, remote::Download};

use super::{
    Event, Fleet, Subject,
    replica::{Presence, Replica},
};
use crate::placement::{Past, Placement};

/// Leaves room for the suffixes of ids and pods within a 63-byte label.
const MAX_ID_STEM: usize = 40;

impl Fleet {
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

    pub(super) fn vacate(&mut self, model: &str, ids: Vec<String>, now: Time) {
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
}
