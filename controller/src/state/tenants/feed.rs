//! Builds and broadcasts the tenant updates that pickers receive.

use std::sync::Arc;

use llmgw_controller_core::tenancy::{Change, Entry};
use llmgw_proto::v1::{IssuerKeys, ModelCacheUse, TenantUpdate};
use llmgw_tenancy::{Millis, StoreVersion};
use serde::{Deserialize, Serialize};
use tokio::sync::broadcast;

use super::{RegistryError, State, TenantRegistry, now};

const SCOPES_PER_UPDATE: usize = 500;
/// Prefix cache users are tracked for at most this many models.
const MAX_CACHED_MODELS: usize = 10_000;

/// What the registry broadcasts to the pickers' open watches.
#[derive(Clone)]
pub(crate) enum TenantEvent {
    Update(Arc<TenantUpdate>),
    Reloaded,
}

/// An issuer's public keys, as they were last fetched.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct KeySet {
    url: String,
    jwks: String,
    changed_at: Millis,
}

impl KeySet {
    fn for_pickers(&self, name: &str) -> IssuerKeys {
        IssuerKeys { name: name.into(), url: self.url.clone(), jwks: self.jwks.clone(), changed_at: self.changed_at }
    }
}

impl TenantRegistry {
    /// Broadcasts an issuer's keys if they have changed.
    pub(crate) fn push_issuer_keys(&self, name: &str, url: String, jwks: String) {
        let key_sets = &mut self.state.lock().key_sets;
        if key_sets.get(name).is_none_or(|known| known.url != url || known.jwks != jwks) {
            let keys = KeySet { url, jwks, changed_at: now() };
            let update = TenantUpdate { issuer_keys: vec![keys.for_pickers(name)], ..TenantUpdate::default() };
            key_sets.insert(name.into(), keys);
            let _ = self.events.send(TenantEvent::Update(Arc::new(update)));
        }
    }

    pub(crate) fn push_change(&self, change: &Change, version: StoreVersion) {
        let mut updates = Vec::from_iter(change.entries.chunks(SCOPES_PER_UPDATE).map(update_of));
        if let Some(last) = updates.last_mut() {
            last.version = Some(version.into());
            last.withdraws = change.withdraws();
        }
        for update in updates {
            let _ = self.events.send(TenantEvent::Update(Arc::new(update)));
        }
    }

    /// Broadcasts the cache uses that are new.
    pub(crate) fn push_cache_uses(&self, mut cache_uses: Vec<ModelCacheUse>) {
        let known = &mut self.state.lock().cache_users;
        cache_uses.retain(|cache_use| {
            let has_room = known.len() < MAX_CACHED_MODELS || known.contains_key(&cache_use.model);
            has_room && known.entry(cache_use.model.clone()).or_default().add(cache_use.into())
        });
        if !cache_uses.is_empty() {
            let _ =
                self.events.send(TenantEvent::Update(Arc::new(TenantUpdate { cache_uses, ..TenantUpdate::default() })));
        }
    }

    pub(crate) fn push_spend(&self) {
        let State { tree, spending, unfinished, .. } = &mut *self.state.lock();
        for (key, at, cost) in unfinished.expire(now()) {
            spending.add(tree, key, at, cost, now());
        }
        let is_live = |id: &_| tree.get(*id).is_some_and(|entry| entry.deleted_at.is_none());
        let changed = spending.take_changed().into_iter().filter(is_live);
        let spend = Vec::from_iter(changed.flat_map(|id| spending.of(id)).map(Into::into));
        if !spend.is_empty() {
            let _ = self.events.send(TenantEvent::Update(Arc::new(TenantUpdate { spend, ..TenantUpdate::default() })));
        }
    }

    /// Returns the whole tree in chunks, and a receiver for every later event.
    pub(crate) fn subscribe(&self) -> Result<(Vec<TenantUpdate>, broadcast::Receiver<TenantEvent>), RegistryError> {
        let state = self.state.lock();
        if state.is_lost {
            return Err(RegistryError::Lost);
        }
        let live = Vec::from_iter(state.tree.entries().filter(|entry| entry.deleted_at.is_none()));
        let chunk = |entries: &[&Entry]| TenantUpdate {
            spend: entries.iter().flat_map(|entry| state.spending.of(entry.scope.id)).map(Into::into).collect(),
            ..update_of(entries.iter().copied())
        };
        let mut chunks = vec![TenantUpdate { begins_tree: true, ..TenantUpdate::default() }];
        chunks.extend(live.chunks(SCOPES_PER_UPDATE).map(chunk));
        let uses = state
            .cache_users
            .iter()
            .flat_map(|(model, users)| users.uses().map(|cache_use| (model.as_str(), cache_use)));
        chunks.push(TenantUpdate {
            ends_tree: true,
            version: Some(state.version.into()),
            cache_uses: uses.map(Into::into).collect(),
            issuer_keys: state.key_sets.iter().map(|(name, keys)| keys.for_pickers(name)).collect(),
            ..TenantUpdate::default()
        });
        Ok((chunks, self.events.subscribe()))
    }
}

fn update_of<'a>(entries: impl IntoIterator<Item = &'a Entry>) -> TenantUpdate {
    let mut update = TenantUpdate::default();
    for Entry { scope, deleted_at, .. } in entries {
        if deleted_at.is_some() { update.removed.push(scope.id) } else { update.scopes.push(scope.into()) }
    }
    update
}
