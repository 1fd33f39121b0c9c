//! Whether a team may use the prompt cache of an engine that cannot salt it.
//!
//! A team may use the cache if no other team has used the model since the engine was last seen empty. Pickers report
//! their teams to each other through the controller, so a picker that has lost the controller lets nobody use such a
//! cache.

use std::{sync::Arc, time::Duration};

use llmgw_config::engine_traits::CacheSalt;
use llmgw_tenancy::{CacheUse, CacheUsers, millis};
use rustc_hash::FxHashMap;

use super::{ReplicaId, fleet::Fleet};
use crate::{Time, replica::Replica, request::PromptCache};

/// A team's use of a cache is announced as lasting this long, and is renewed after half of that time. The other half
/// allows for clock skew.
const LEASE: Duration = Duration::from_secs(10);
/// After a controller outage, the other pickers have this long to report the teams that they served during it.
const RECONNECT_GRACE: Duration = Duration::from_secs(3);

/// Which teams have used each prompt cache that takes no salt.
#[derive(Debug, Default)]
pub struct SharedCaches {
    /// The users of each cache, keyed by every name from [`cache_names`].
    users: FxHashMap<Arc<str>, CacheUsers>,
    /// The time from which `users` is complete. `None` while the controller is disconnected.
    complete_from: Option<Time>,
    has_been_complete: bool,
}

impl SharedCaches {
    /// Records a cache use that the controller has relayed from any picker.
    pub fn learn(&mut self, model: &str, cache_use: CacheUse) {
        self.users.entry(model.into()).or_default().add(cache_use);
    }

    pub fn connected(&mut self, now: Time) {
        let wait = if self.has_been_complete { RECONNECT_GRACE } else { Duration::ZERO };
        self.complete_from.get_or_insert(now + wait);
        self.has_been_complete = true;
    }

    pub fn disconnected(&mut self) {
        self.complete_from = None;
    }

    pub fn uses(&self) -> impl Iterator<Item = (&str, CacheUse)> {
        self.users.iter().flat_map(|(model, users)| users.uses().map(move |cache_use| (&**model, cache_use)))
    }

    /// Decides whether a request that may be sent to any of `replicas` may use the prompt cache.
    pub(super) fn access(&self, fleet: &Fleet, replicas: &[ReplicaId], salt: u64, now: Time) -> PromptCache {
        let is_complete = self.complete_from.is_some_and(|from| now >= from);
        let holds_others = |id: ReplicaId| {
            let mut users = cache_names(fleet, id).filter_map(|name| self.users.get(&name));
            let cache_empty_at = millis(fleet.replicas[id].cache_empty_at);
            !is_complete || users.any(|users| users.has_other_since(salt, cache_empty_at))
        };
        if unsalted(fleet, replicas).any(holds_others) { PromptCache::Shared } else { PromptCache::Usable }
    }

    /// Records a request's use of these replicas' caches. Returns whether the other pickers must be told.
    pub(super) fn note(&mut self, fleet: &Fleet, replicas: &[ReplicaId], salt: u64, now: Time) -> bool {
        let mut has_changes = false;
        for name in unsalted(fleet, replicas).flat_map(|id| cache_names(fleet, id)) {
            let users = self.users.entry(name).or_default();
            if !users.covers(CacheUse { salt, until: millis(now + LEASE / 2) }) {
                has_changes |= users.add(CacheUse { salt, until: millis(now + LEASE) });
            }
        }
        has_changes
    }
}

/// The keys under which the users of a replica's cache are recorded. One is the model's name. An engine that llmgw does
/// not run can outlive its Model or belong to several, so its address is a key too.
fn cache_names(fleet: &Fleet, id: ReplicaId) -> impl Iterator<Item = Arc<str>> {
    let spec = &fleet.replicas[id].spec;
    let address = spec.listed_as.is_none().then(|| format!("at {}", spec.address).into());
    address.into_iter().chain([fleet.models[fleet.owners[id]].name.clone()])
}

fn unsalted(fleet: &Fleet, replicas: &[ReplicaId]) -> impl Iterator<Item = ReplicaId> {
    let takes_no_salt =
        |replica: &Replica| replica.is_llamacpp || replica.spec.engine.traits().cache_salt == CacheSalt::Unsupported;
    replicas.iter().copied().filter(move |id| takes_no_salt(&fleet.replicas[*id]))
}
