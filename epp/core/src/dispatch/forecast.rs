//! Estimates for a request that has no replica yet. They size the request's quota and budget reservation.

use std::time::Duration;

use super::{Demand, Dispatcher, HealthStatus, ModelId, ReplicaId, fleet::Model};
use crate::{
    Time,
    adapter::ModelList,
    replica::{ContextLength, Replica},
    request::Caller,
    tenancy::ASSUMED_LONGEST_OUTPUT,
};

/// An engine that did not report its context length is asked again after this long.
const ASK_AGAIN_AFTER: Duration = Duration::from_secs(60);

/// What is expected of a request's replica before one has been chosen.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Forecast {
    /// The largest share of the prompt that any replica is thought to have cached.
    pub cached_share: f64,
    /// The longest context length among the models that may answer the request.
    pub context_tokens: Option<u64>,
}

impl<W> Dispatcher<W> {
    pub fn forecast(&self, name: &str, demand: &Demand) -> Forecast {
        let Ok((id, model)) = self.fleet.find(name) else { return Forecast::default() };
        let salted = model.adapters.get(name).map(|adapter| demand.prefix.salted(adapter.id));
        let prefix = salted.as_ref().unwrap_or(&demand.prefix);
        let tokens = demand.tokens_for(&model.name);
        let mut guess = 0;
        let replicas = self.fleet.replicas_and_providers(id, demand.caller.allows_external);
        let best_match =
            replicas.map(|(_, replica)| replica.cached(prefix, tokens, &mut guess).share).fold(0.0, f64::max);

        let assumed = demand.prompt_tokens + ASSUMED_LONGEST_OUTPUT;
        let context_of = |model: &Model| {
            let model_context = model.context_tokens.unwrap_or(assumed);
            if demand.caller.allows_external && !model.providers.is_empty() {
                model_context.max(assumed)
            } else {
                model_context
            }
        };
        let context_tokens =
            self.model_and_fallbacks(id, &demand.caller).map(|id| context_of(&self.fleet.models[id])).max();
        Forecast { cached_share: best_match * model.rates.cache_hit_rate(), context_tokens }
    }

    /// The longest known context length among a model's replicas. For a weighted alias, this is the shortest among its
    /// models.
    pub fn context_tokens(&self, name: &str) -> Option<u64> {
        self.fleet.names.targets(name).iter().filter_map(|target| self.fleet.models[target.model].context_tokens).min()
    }

    /// Requests the context lengths of the engines that may answer. Returns whether a first response is still pending.
    pub fn awaits_context(&mut self, name: &str, caller: &Caller, now: Time) -> bool {
        let Ok((requested, _)) = self.fleet.find(name) else { return false };
        let unknown =
            self.model_and_fallbacks(requested, caller).filter(|id| self.fleet.models[*id].context_tokens.is_none());
        let mut is_awaited = false;
        for id in Vec::from_iter(unknown) {
            self.fleet.models[id].wants_context = true;
            let can_be_asked = |replica: &Replica| {
                replica.spec.provider.is_none() && replica.health.status(now) < HealthStatus::Ejected
            };
            let is_unasked = |replica: &Replica| replica.context.is_none() && can_be_asked(replica);
            let has_asked = self.fleet.replicas_of(id).any(|(_, replica)| replica.context.is_some());
            let unasked = self.fleet.replicas_of(id).find(|(_, replica)| is_unasked(replica));
            if let Some((replica, _)) = unasked.filter(|_| !has_asked) {
                self.request_probe(replica);
                is_awaited = true;
            }
        }
        self.fleet.models[requested].wants_context = true;
        is_awaited
    }

    /// Records the context length from an engine's model list. `listing` is `None` if the engine returned no list.
    pub fn context_listed(&mut self, id: ReplicaId, listing: Option<&ModelList>, now: Time) {
        let Some(&owner) = self.fleet.owners.get(id) else { return };
        let replica = &mut self.fleet.replicas[id];
        let name = replica.spec.name_for(&self.fleet.models[owner].name);
        let is_own = |listing: &&ModelList| replica.spec.listed_as.as_ref().is_none_or(|name| listing.has_model(name));
        let listed_tokens = listing.filter(is_own).and_then(|listing| listing.context_of(name));
        let tokens = listed_tokens.or(replica.context.and_then(|context| context.tokens));
        replica.context = Some(ContextLength { tokens, asked_at: now });

        let longest = self.fleet.replicas_of(owner).filter_map(|(_, replica)| replica.context?.tokens).max();
        let model = &mut self.fleet.models[owner];
        model.context_tokens = longest.or(model.context_tokens);
    }

    pub(super) fn lacks_context(&self, id: ReplicaId, now: Time) -> bool {
        let is_open = |context: ContextLength| context.tokens.is_none() && now >= context.asked_at + ASK_AGAIN_AFTER;
        self.fleet.models[self.fleet.owners[id]].wants_context && self.fleet.replicas[id].context.is_none_or(is_open)
    }

    /// A model, and those of its fallbacks that the caller may use.
    fn model_and_fallbacks(&self, requested: ModelId, caller: &Caller) -> impl Iterator<Item = ModelId> {
        let is_permitted =
            |id: &ModelId| caller.fallbacks.as_ref().is_none_or(|names| names.contains(&self.fleet.models[*id].name));
        [requested].into_iter().chain(self.fleet.models[requested].fallbacks.iter().copied().filter(is_permitted))
    }
}
