//! Saves keys, limits and spend to disk. Keys are stored only as hashes.

use std::{
    path::Path,
    sync::{Arc, atomic::Ordering},
    time::{Duration, Instant, SystemTime},
};

use llmgw_proto::v1::TenantUpdate;
use prost::Message;
use tokio::time::{sleep, timeout};

use super::Tenancy;
use crate::saved::SnapshotFile;

const INTERVAL: Duration = Duration::from_secs(1);
const MAX_PAUSE: Duration = Duration::from_secs(10);

pub(super) struct KeyCache {
    file: SnapshotFile,
    confirmed_at: SystemTime,
}

impl KeyCache {
    pub(super) fn in_directory(directory: &Path) -> Self {
        Self { file: SnapshotFile::new(directory, "keys"), confirmed_at: SystemTime::UNIX_EPOCH }
    }

    pub(super) async fn load(&mut self, max_age: Duration) -> Option<TenantUpdate> {
        let (tree, confirmed_at) = self.file.load(max_age).await?;
        self.confirmed_at = confirmed_at;
        Some(tree)
    }

    pub(super) async fn save(&mut self, tenancy: &Arc<Tenancy>) {
        if tenancy.is_connected() {
            self.confirmed_at = SystemTime::now();
        }
        if tenancy.keys().is_some() && (tenancy.is_cache_dirty.swap(false, Ordering::Relaxed) || self.file.is_failing) {
            let tenancy = tenancy.clone();
            self.file.save(self.confirmed_at, move || tenancy.snapshot().encode_to_vec()).await;
        } else if tenancy.is_connected() {
            self.file.renew(self.confirmed_at).await;
        }
    }

    /// Used after a revocation. If the save fails, the stale file is removed, which works even on a full disk.
    pub(super) async fn save_or_remove(&mut self, tenancy: &Arc<Tenancy>) {
        self.save(tenancy).await;
        if self.file.is_failing {
            self.file.remove().await;
        }
    }
}

/// Saves a changed key at once, and changed spend within [`INTERVAL`]. The pause after a save grows with the time that
/// the save took, so a large tenant tree is saved less often.
pub(super) async fn keep_saving(tenancy: &Arc<Tenancy>) {
    while let Some(cache) = &tenancy.cache {
        let began = Instant::now();
        cache.lock().await.save(tenancy).await;
        sleep((began.elapsed() * 20).min(MAX_PAUSE)).await;
        let _ = timeout(INTERVAL, tenancy.tree_changed.notified()).await;
    }
}
