//! Pairs a decode replica with a prefill replica for disaggregated serving.

use std::cmp::Ordering;

use super::{
    Demand, Eligibility, HealthStatus, ReplicaId,
    filter::{FilterResult, FilteredReplica},
    fleet::{Fleet, Model},
};
use crate::{Time, replica::Replica};

impl Fleet {
    /// The replicas that could prefill this prompt for `decode`, whether or not they have room.
    pub(super) fn partners<'a>(
        &'a self,
        model: &Model,
        decode: &'a Replica,
        demand: &'a Demand,
        now: Time,
    ) -> impl Iterator<Item = (ReplicaId, &'a Replica)> + use<'a> {
        // SGLang's disaggregation needs Relay, which a request from another gateway cannot use. Requests for an adapter
        // are not split either, because adapters are not loaded on prefill replicas.
        let is_barred = decode.spec.needs_concurrent_partner() && demand.caller.max_attempts.is_some();
        let prefill = model.prefill.filter(|_| demand.can_be_split && demand.adapter.is_none() && !is_barred);
        // A decode replica that can prefill by itself need not try a partner that has just refused a request.
        let worst = if decode.spec.needs_concurrent_partner() { HealthStatus::Busy } else { HealthStatus::Healthy };
        prefill.into_iter().flat_map(|(id, _)| self.replicas_of(id)).filter(move |(_, other)| {
            decode.spec.pairs_with(&other.spec)
                && other.health.status(now) <= worst
                && !demand.caller.avoided.contains(&other.spec.address)
        })
    }
}

impl<'a> FilterResult<'a> {
    /// Assigns prefill replicas to the open replicas. If any open replica suits the prompt's length, the others are
    /// excluded.
    pub(super) fn pair_up(&mut self, fleet: &'a Fleet, model: &Model, now: Time) {
        let least = model.prefill.map_or(f64::MAX, |(_, least)| least as f64);
        let mut unsuited = Vec::new();
        let mut is_any_suited = false;
        // Replicas with the same engine kind and fabric have the same partners, so the search result is reused.
        let mut found: Vec<(&Replica, Option<ReplicaId>)> = Vec::new();
        for index in 0..self.entries.len() {
            let FilteredReplica { id, replica, state: Eligibility::Available, .. } = self.entries[index] else {
                continue;
            };
            if replica.spec.provider.is_some() {
                continue;
            }
            let is_long = self.uncached_tokens(replica) >= least;
            let must_pair = replica.spec.needs_concurrent_partner();
            let mut partner = None;
            if replica.spec.role.is_some() && (is_long || must_pair) {
                let known =
                    found.iter().find(|(other, _)| other.spec.pairs_with(&replica.spec)).map(|(_, known)| *known);
                partner = known.unwrap_or_else(|| {
                    self.soonest_prefill_replica(fleet.partners(model, replica, self.demand, now), now)
                });
                if known.is_none() {
                    found.push((replica, partner));
                }
            }
            self.entries[index].partner = partner;
            if must_pair && partner.is_none() {
                self.entries[index].state = Eligibility::Full;
            } else if is_long != partner.is_some() {
                unsuited.push(id);
            } else {
                is_any_suited = true;
            }
        }
        if is_any_suited {
            for entry in self.entries.iter_mut().filter(|entry| unsuited.contains(&entry.id)) {
                entry.state = Eligibility::WrongRole;
            }
        }
    }

    fn soonest_prefill_replica(
        &self,
        partners: impl Iterator<Item = (ReplicaId, &'a Replica)>,
        now: Time,
    ) -> Option<ReplicaId> {
        let costs = partners.filter(|(_, replica)| self.has_room(replica)).map(|(id, replica)| {
            let tokens =
                replica.pending_prefill(self.rates.prefill_seconds(), now) + self.prefill_cost(self.cached(replica));
            (id, (replica.health.status(now), tokens / replica.capacity, replica.sequences()))
        });
        costs.min_by(|(_, a), (_, b)| a.partial_cmp(b).unwrap_or(Ordering::Equal)).map(|(id, _)| id)
    }
}
