//! The adapters that a replica has.

use std::sync::Arc;

use llmgw_config::engine_traits::AdapterLoading;
use rustc_hash::FxHashMap;

use super::Replica;
use crate::{Api, adapter::Adapter};

#[derive(Debug, Default)]
pub(crate) struct Adapters {
    /// The id of each adapter that is loaded on the replica, by the adapter's name.
    pub(crate) loaded: FxHashMap<Arc<str>, u64>,
    /// The ids of the adapters being loaded, with one entry for each request that waits for a load.
    loading: Vec<u64>,
}

impl Adapters {
    pub(crate) fn has(&self, adapter: &Adapter) -> bool {
        self.loaded.get(&adapter.name) == Some(&adapter.id)
    }

    pub(crate) fn will_have(&self, adapter: &Adapter) -> bool {
        self.has(adapter) || self.loading.contains(&adapter.id)
    }

    pub(crate) fn begin_loading(&mut self, adapter: &Adapter) {
        self.loading.push(adapter.id);
    }

    pub(crate) fn end_loading(&mut self, adapter: &Adapter, is_loaded: bool) {
        if let Some(place) = self.loading.iter().position(|id| *id == adapter.id) {
            self.loading.swap_remove(place);
        }
        if is_loaded {
            self.loaded.insert(adapter.name.clone(), adapter.id);
        }
    }
}

impl Replica {
    pub(crate) fn can_serve(&self, adapter: &Adapter, api: Option<Api>) -> bool {
        let is_loadable = self.spec.engine.traits().adapters != AdapterLoading::AtLaunch || self.adapters.has(adapter);
        self.spec.takes_adapters && is_loadable && self.applies_adapters_on(api)
    }

    pub(crate) fn applies_adapters_on(&self, api: Option<Api>) -> bool {
        !self.spec.engine.traits().ignores_adapters_on_some_routes || !matches!(api, Some(Api::Responses | Api::Rerank))
    }
}
