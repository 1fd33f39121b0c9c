//! Shares out `relay.maxTotalBytes`.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

pub(crate) struct RelayRoom {
    size: usize,
    taken: AtomicUsize,
    shares: AtomicUsize,
}

/// One request's part, given up on drop.
pub(crate) struct Share {
    room: Arc<RelayRoom>,
    bytes: usize,
}

impl RelayRoom {
    pub(crate) fn new(size: usize) -> Arc<Self> {
        Arc::new(Self { size, taken: AtomicUsize::new(0), shares: AtomicUsize::new(0) })
    }

    pub(crate) fn taken(&self) -> usize {
        self.taken.load(Relaxed)
    }

    /// Half is kept for the answers that have begun to grow into.
    pub(crate) fn welcomes(&self, bytes: usize) -> bool {
        self.taken() + bytes <= self.size / 2
    }

    pub(crate) fn share(self: &Arc<Self>) -> Share {
        self.shares.fetch_add(1, Relaxed);
        Share { room: self.clone(), bytes: 0 }
    }
}

impl Share {
    /// Returns whether it fits. In a room that is full, one that has no more than an equal part still does.
    pub(crate) fn grow_to(&mut self, bytes: usize) -> bool {
        let (room, more) = (&self.room, bytes.saturating_sub(self.bytes));
        self.bytes += more;
        more == 0
            || room.taken.fetch_add(more, Relaxed) + more <= room.size
            || self.bytes <= room.size / room.shares.load(Relaxed).max(1)
    }

    /// An answer that did not fit may lie unread in Envoy, so its bytes are not free for others at once.
    pub(crate) fn give_up_after(&mut self, wait: Duration) {
        let mut kept = self.room.share();
        kept.bytes = std::mem::take(&mut self.bytes);
        tokio::spawn(async move {
            tokio::time::sleep(wait).await;
            drop(kept);
        });
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.room.taken.fetch_sub(self.bytes, Relaxed);
        self.room.shares.fetch_sub(1, Relaxed);
    }
}
