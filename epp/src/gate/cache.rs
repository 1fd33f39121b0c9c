//! Keys, limits and spend on disk. Of a key, only its hash is there.

use std::{
    path::Path,
    sync::{Arc, atomic::Ordering},
    time::{Duration, Instant, SystemTime},
};

use llmgw_proto::v1::TenantUpdate;
use prost::Message;
use tokio::time::{sleep, timeout};

use super::Gate;
use crate::saved::Saved;

const INTERVAL: Duration = Duration::from_secs(1);
const LONGEST_REST: Duration = Duration::from_secs(10);

pub(super) struct KeyCache {
    file: Saved,
    vouched: SystemTime,
}

impl KeyCache {
    pub(super) fn in_directory(directory: &Path) -> Self {
        Self { file: Saved::new(directory, "keys"), vouched: SystemTime::UNIX_EPOCH }
    }

    pub(super) async fn load(&mut self, max_age: Duration) -> Option<TenantUpdate> {
        let (tree, vouched) = self.file.load(max_age).await?;
        self.vouched = vouched;
        Some(tree)
    }

    pub(super) async fn save(&mut self, gate: &Arc<Gate>) {
        if gate.is_following() {
            self.vouched = SystemTime::now();
        }
        if gate.keys().is_some() && (gate.has_news.swap(false, Ordering::Relaxed) || self.file.is_failing) {
            let gate = gate.clone();
            self.file.save(self.vouched, move || gate.whole_tree().encode_to_vec()).await;
        } else if gate.is_following() {
            self.file.renew(self.vouched).await;
        }
    }

    /// For when keys have been withdrawn. Removing a file needs no room on its disk.
    pub(super) async fn save_or_remove(&mut self, gate: &Arc<Gate>) {
        self.save(gate).await;
        if self.file.is_failing {
            self.file.remove().await;
        }
    }
}

/// A changed key is saved at once, and spend within [`INTERVAL`]. A large tree is saved less often.
pub(super) async fn keep_saving(gate: &Arc<Gate>) {
    while let Some(cache) = &gate.cache {
        let began = Instant::now();
        cache.lock().await.save(gate).await;
        sleep((began.elapsed() * 20).min(LONGEST_REST)).await;
        let _ = timeout(INTERVAL, gate.tree_changed.notified()).await;
    }
}
