//! What pickers are sent.

use std::sync::Arc;

use llmgw_controller_core::tenancy::Entry;
use llmgw_proto::v1::TenantUpdate;
use tokio::sync::broadcast;

use super::{Books, State};

const SCOPES_PER_UPDATE: usize = 500;

#[derive(Clone)]
pub(super) enum News {
    Update(Arc<TenantUpdate>),
    Reloaded,
}

impl Books {
    pub(super) fn push_entries(&self, entries: &[Entry]) {
        for entries in entries.chunks(SCOPES_PER_UPDATE) {
            let _ = self.news.send(News::Update(Arc::new(update_of(entries))));
        }
    }

    pub(super) fn push_spend(&self) {
        let State { tree, spending, .. } = &mut *self.state.lock();
        let is_live = |id: &_| tree.get(*id).is_some_and(|entry| entry.deleted_at.is_none());
        let changed = spending.take_changed().into_iter().filter(is_live);
        let spend = Vec::from_iter(changed.flat_map(|id| spending.of(id)).map(Into::into));
        if !spend.is_empty() {
            let _ = self.news.send(News::Update(Arc::new(TenantUpdate { spend, ..TenantUpdate::default() })));
        }
    }

    /// The whole tree in pieces, and all news after it.
    pub(super) fn subscribe(&self) -> (Vec<TenantUpdate>, broadcast::Receiver<News>) {
        let state = self.state.lock();
        let live = Vec::from_iter(state.tree.entries().filter(|entry| entry.deleted_at.is_none()));
        let piece = |entries: &[&Entry]| TenantUpdate {
            spend: entries.iter().flat_map(|entry| state.spending.of(entry.scope.id)).map(Into::into).collect(),
            ..update_of(entries.iter().copied())
        };
        let mut pieces = vec![TenantUpdate { begins_tree: true, ..TenantUpdate::default() }];
        pieces.extend(live.chunks(SCOPES_PER_UPDATE).map(piece));
        pieces.push(TenantUpdate { ends_tree: true, ..TenantUpdate::default() });
        (pieces, self.news.subscribe())
    }
}

fn update_of<'a>(entries: impl IntoIterator<Item = &'a Entry>) -> TenantUpdate {
    let mut update = TenantUpdate::default();
    for Entry { scope, deleted_at, .. } in entries {
        if deleted_at.is_some() { update.removed.push(scope.id) } else { update.scopes.push(scope.into()) }
    }
    update
}
