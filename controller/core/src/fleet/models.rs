//! The state of every Model, and the relations between Models: planning order and prefill pairing.

use std::{cmp::Reverse, collections::BTreeMap};

use super::{AdminError, event::Outbox, history::History, model::ModelState, replicas::Replicas};
use crate::{Model, placement::WantedShards};

#[derive(Debug, Default)]
pub(super) struct Models {
    by_name: BTreeMap<String, ModelState>,
    /// The further shards that Models want, as of the last [`Self::count_wanted_shards`].
    pub(super) wanted_shards: WantedShards,
}

impl Models {
    /// Replaces the set of Models, and keeps the state of those that remain. A new Model takes its history from
    /// `remembered`, which comes from the checkpoint.
    pub(super) fn replace(
        &mut self,
        models: Vec<Model>,
        mut remembered: BTreeMap<String, History>,
        outbox: &mut Outbox,
    ) {
        let mut before = std::mem::take(&mut self.by_name);
        for model in models {
            let name = model.name.clone();
            let new_state = || ModelState::new(&model, remembered.remove(&name).unwrap_or_default());
            let mut state = before.remove(&name).unwrap_or_else(new_state);
            state.update(model, outbox);
            self.by_name.insert(name, state);
        }
        self.note_partners();
    }

    pub(super) fn get(&self, name: &str) -> Option<&ModelState> {
        self.by_name.get(name)
    }

    pub(super) fn get_mut(&mut self, name: &str) -> Option<&mut ModelState> {
        self.by_name.get_mut(name)
    }

    /// Like [`Self::get`], but returns an error for the admin API if the Model is unknown.
    pub(super) fn find(&self, name: &str) -> Result<&ModelState, AdminError> {
        self.get(name).ok_or_else(|| AdminError::UnknownModel(name.into()))
    }

    pub(super) fn find_mut(&mut self, name: &str) -> Result<&mut ModelState, AdminError> {
        self.get_mut(name).ok_or_else(|| AdminError::UnknownModel(name.into()))
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &ModelState> {
        self.by_name.values()
    }

    pub(super) fn iter_mut(&mut self) -> impl Iterator<Item = &mut ModelState> {
        self.by_name.values_mut()
    }

    /// The order in which Models are planned, highest priority first. Within a priority, rollouts go first, so that
    /// they get the GPUs that they have vacated. Models that found no room last time take turns at the end.
    pub(super) fn by_urgency(&self) -> Vec<String> {
        let mut states = Vec::from_iter(self.iter());
        states.sort_by_cached_key(|state| {
            let is_waiting = state.shortfall.is_some() && state.observed_generation == state.generation;
            (Reverse(state.model.priority), is_waiting.then_some(state.planned_at), !state.history.is_rolling())
        });
        states.into_iter().map(|state| state.name().into()).collect()
    }

    /// The Model that does the prefill for this one.
    pub(super) fn prefill_of(&self, model: &Model) -> Option<&Model> {
        let other = &self.get(&model.prefill.as_ref()?.model)?.model;
        other.only_prefills().then_some(other)
    }

    pub(super) fn count_wanted_shards(&mut self, replicas: &Replicas) {
        self.wanted_shards.clear();
        for model in self.by_name.values().map(|state| &state.model) {
            let live = replicas.of_model(&model.name).filter(|replica| replica.is_live()).count() as u32;
            let (fewest, most) = match model.scaling {
                Some(scaling) => (model.replicas.max(1), scaling.max),
                None => (model.replicas, model.replicas),
            };
            for workload in model.profiles.iter().map(|profile| &profile.workload).filter(|_| most > 0) {
                let Some(class) = workload.gpu_class.clone() else { continue };
                let wanted = self.wanted_shards.entry(class).or_default().entry(workload.gpus_per_node).or_default();
                wanted.now = wanted.now.saturating_add(fewest.saturating_sub(live) * workload.nodes);
                wanted.later = wanted.later.saturating_add((most.saturating_sub(live) + 1) * workload.nodes);
            }
        }
    }

    fn note_partners(&mut self) {
        let mut partners = BTreeMap::<String, Vec<String>>::new();
        for decode in self.iter().map(|state| &state.model) {
            let Some(prefill) = self.prefill_of(decode) else { continue };
            partners.entry(decode.name.clone()).or_default().push(prefill.name.clone());
            partners.entry(prefill.name.clone()).or_default().push(decode.name.clone());
        }
        for (name, state) in &mut self.by_name {
            state.partners = partners.remove(name).unwrap_or_default();
        }
    }
}
