//! Where pickers are to send each model's requests.

use std::collections::BTreeMap;

use llmgw_tenancy::Price;

use super::{Fleet, replica::Replica};
use crate::{Endpoint, Model, Profile};

#[derive(Debug, Clone, PartialEq)]
pub struct Route {
    pub served_name: String,
    pub aliases: Vec<String>,
    pub fallbacks: Vec<String>,
    pub routing_profile: Option<String>,
    pub price: Price,
    pub tokens_per_media_part: Option<u32>,
    pub endpoints: Vec<Endpoint>,
}

impl Fleet {
    /// With their generation. `None` while they might lack replicas that are serving.
    pub fn routes(&self) -> Option<(u64, &[Route])> {
        let has_profiles = || self.models.values().any(|managed| !managed.model.profiles.is_empty());
        let is_unsure = self.settling.is_some_and(|settling| settling.is_blind && has_profiles());
        (self.generation > 0 && !is_unsure).then_some((self.generation, &self.routes))
    }

    pub(super) fn refresh_routes(&mut self) {
        let is_in_outage = self.is_in_outage();
        let routes: Vec<Route> =
            self.models.values().map(|managed| self.route_of(&managed.model, is_in_outage)).collect();
        if self.generation == 0 || routes != self.routes {
            (self.routes, self.generation) = (routes, self.generation + 1);
        }
    }

    fn route_of(&self, model: &Model, is_in_outage: bool) -> Route {
        let ready = self.replicas.of_model(&model.name).filter(|replica| replica.is_ready());
        let served_name = self.name_in_use(model, ready.clone());
        let is_renaming = served_name != model.served_name;
        let answering = ready.filter(|replica| replica.spec.workload.served_name == served_name);
        let managed = answering.filter_map(|replica| self.endpoint_of(replica, model, is_in_outage));
        Route {
            served_name: served_name.into(),
            aliases: model.aliases.iter().chain(is_renaming.then_some(&model.served_name)).cloned().collect(),
            fallbacks: model.fallbacks.clone(),
            routing_profile: model.routing_profile.clone(),
            price: model.price,
            tokens_per_media_part: model.tokens_per_media_part,
            endpoints: model.endpoints.iter().filter(|_| !is_renaming).cloned().chain(managed).collect(),
        }
    }

    /// An engine answers only to the name that it was started with. So after a renaming, the name with the most replicas serves.
    fn name_in_use<'a>(&self, model: &'a Model, ready: impl Iterator<Item = &'a Replica>) -> &'a str {
        let mut counts = BTreeMap::from([(model.served_name.as_str(), model.endpoints.len())]);
        ready.for_each(|replica| *counts.entry(&replica.spec.workload.served_name).or_default() += 1);
        let is_anothers = |name: &str| {
            let mut others =
                self.models.values().map(|managed| &managed.model).filter(|other| other.name != model.name);
            others.any(|other| other.served_name == name || other.aliases.iter().any(|alias| alias == name))
        };
        let usable = counts.into_iter().filter(|(name, _)| *name == model.served_name || !is_anothers(name));
        usable
            .max_by_key(|(name, count)| (*count, *name == model.served_name))
            .map_or(&model.served_name, |(name, _)| name)
    }

    fn endpoint_of(&self, replica: &Replica, model: &Model, is_in_outage: bool) -> Option<Endpoint> {
        let (spec, address) = (&replica.spec, replica.address()?);
        let profile = model.profiles.iter().find(|profile| profile.workload.profile == spec.workload.profile);
        let routing = |profile: &Profile| (profile.priority, profile.weight);
        let (priority, weight) = profile.map_or_else(|| routing(&Profile::of(spec)), routing);
        let is_suspect = replica.has_silent_worker(&self.nodes) && !is_in_outage && self.settling.is_none();
        Some(Endpoint {
            name: spec.id.clone(),
            host: address.ip().to_string(),
            port: address.port(),
            engine: spec.workload.engine,
            pool: spec.pool.clone(),
            max_concurrency: spec.workload.slots(),
            priority: if is_suspect { 0 } else { priority },
            weight,
        })
    }
}
