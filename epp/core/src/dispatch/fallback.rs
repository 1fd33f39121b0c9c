//! Which model answers a request: its own, or a fallback.

use std::net::SocketAddr;

use super::{Demand, HealthStatus, ModelId, fleet::Fleet};
use crate::{Error, Time, error::excerpt, replica::Replica, request::PIN_HEADER};

impl Fleet {
    /// Chooses the model whose queue the request joins. A pinned request never goes to a fallback, however unhealthy
    /// its replica is.
    pub(super) fn target_model(&self, name: &str, demand: &Demand, now: Time) -> Result<ModelId, Error> {
        let Some(pin) = demand.caller.pin.as_deref() else {
            let target = self.best_target_model(name, demand, now)?;
            let is_eligible = |(_, replica): (_, &Replica)| {
                let health_status = replica.health.status(now);
                demand.caller.can_reach(replica.spec.address)
                    && self.is_usable(target, replica, demand, now)
                    && (health_status < HealthStatus::Ejected
                        || self.best_health(target, false, now) == Some(health_status))
            };
            let has_one = demand.caller.subset.is_none() || self.replicas_of(target).any(is_eligible);
            return if has_one { Ok(target) } else { Err(Error::NoReplica(name.to_owned())) };
        };
        let (id, _) = self.find(name)?;
        match self.replicas_of(id).find(|(_, replica)| &*replica.spec.name == pin) {
            Some((_, replica)) if self.is_usable(id, replica, demand, now) => Ok(id),
            Some(_) => Err(Error::NoReplica(name.to_owned())),
            None => Err(Error::UnknownChoice { header: PIN_HEADER, value: excerpt(pin) }),
        }
    }

    /// Returns the requested model, unless a fallback has a healthier replica than any of the model's own.
    pub(super) fn best_target_model(&self, name: &str, demand: &Demand, now: Time) -> Result<ModelId, Error> {
        let (requested, model) = self.find(name)?;
        let caller = &demand.caller;
        // A request for an adapter has no fallbacks, because no other model has the adapter.
        let fallbacks = if model.adapters.contains_key(name) { &[][..] } else { &model.fallbacks };
        if fallbacks.is_empty()
            && self.replicas_of(requested).any(|(_, replica)| self.is_usable(requested, replica, demand, now))
        {
            return Ok(requested);
        }
        let is_permitted =
            |id: &ModelId| caller.fallbacks.as_ref().is_none_or(|permitted| permitted.contains(&self.models[*id].name));
        let options = [requested].into_iter().chain(fallbacks.iter().copied().filter(is_permitted));
        let starting_model = options.clone().find(|id| self.models[*id].cold_start_hold().is_some());
        let rank = |id| {
            let (avoided, health_status) = self.best_avoiding(id, demand, now)?;
            Some((avoided.len() < caller.avoided.len(), health_status, id))
        };
        let best =
            options.filter_map(rank).min_by_key(|(has_failed_it, health_status, _)| (*has_failed_it, *health_status));
        // A model that is about to start a replica is preferred to one that has only ejected replicas.
        let best =
            best.filter(|(_, health_status, _)| *health_status < HealthStatus::Ejected || starting_model.is_none());
        best.map(|(.., id)| id).or(starting_model).ok_or_else(|| self.why_unserved(name, requested, demand))
    }

    fn why_unserved(&self, name: &str, model: ModelId, demand: &Demand) -> Error {
        if !self.models[model].is_external {
            return Error::NoReplica(name.to_owned());
        }
        let mut providers =
            self.replicas_and_providers(model, true).filter_map(|(_, replica)| replica.spec.provider.as_ref());
        match providers.find_map(|provider| provider.rejection(name, demand)) {
            Some(rejection) => rejection,
            None if demand.caller.allows_external => Error::NoReplica(name.to_owned()),
            None => Error::ExternalForbidden(name.to_owned()),
        }
    }

    /// Returns the replicas to avoid, and the best health among the rest. Replicas that have failed the request are
    /// avoided. If that leaves no usable replica, they are allowed again one by one, the earliest failure first.
    pub(super) fn best_avoiding<'a>(
        &self,
        model: ModelId,
        demand: &'a Demand,
        now: Time,
    ) -> Option<(&'a [SocketAddr], HealthStatus)> {
        let failed = &demand.caller.avoided;
        (0..=failed.len()).map(|first| &failed[first..]).find_map(|avoided| {
            let others = self.replicas_and_providers(model, demand.caller.allows_external).map(|(_, other)| other);
            let left = others
                .filter(|other| !avoided.contains(&other.spec.address) && self.is_usable(model, other, demand, now));
            Some((avoided, best_of(left, now)?))
        })
    }

    pub(super) fn best_health(&self, model: ModelId, allows_external: bool, now: Time) -> Option<HealthStatus> {
        best_of(self.replicas_and_providers(model, allows_external).map(|(_, replica)| replica), now)
    }

    /// Whether the replica can serve this request at all, regardless of its load.
    pub(super) fn is_usable(&self, model: ModelId, replica: &Replica, demand: &Demand, now: Time) -> bool {
        !replica.may_serve_other_model()
            && replica.spec.provider.as_ref().is_none_or(|provider| provider.accepts(demand))
            && demand.adapter.as_ref().is_none_or(|adapter| replica.can_serve(adapter, demand.api))
            && (!replica.spec.needs_concurrent_partner()
                || self.partners(&self.models[model], replica, demand, now).next().is_some())
    }
}

fn best_of<'a>(replicas: impl Iterator<Item = &'a Replica>, now: Time) -> Option<HealthStatus> {
    let mut best = None;
    for health_status in replicas.map(|replica| replica.health.status(now)) {
        best = Some(health_status.min(best.unwrap_or(health_status)));
        if health_status == HealthStatus::Healthy {
            break;
        }
    }
    best
}
