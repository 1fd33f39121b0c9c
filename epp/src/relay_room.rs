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
    /// Of requests that are open.
    open: AtomicUsize,
    /// Of answers that did not fit, and that may still lie unread in Envoy.
    abandoned: AtomicUsize,
    /// Of both kinds.
    shares: AtomicUsize,
}

/// One request's part, given up on drop.
pub(crate) struct Share {
    room: Arc<RelayRoom>,
    bytes: usize,
}

impl RelayRoom {
    pub(crate) fn new(size: usize) -> Arc<Self> {
        Arc::new(Self { size, open: 0.into(), abandoned: 0.into(), shares: 0.into() })
    }

    pub(crate) fn taken(&self) -> usize {
        self.open.load(Relaxed) + self.abandoned.load(Relaxed)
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
    /// Returns whether it fits. In a room that is full, one that has no more than an equal part still does, for a while.
    pub(crate) fn grow_to(&mut self, bytes: usize) -> bool {
        let (room, more) = (&self.room, bytes.saturating_sub(self.bytes));
        if more == 0 {
            return true;
        }
        self.bytes += more;
        let open = room.open.fetch_add(more, Relaxed) + more;
        let has_room = open <= room.size && room.taken() <= 2 * room.size;
        has_room || (open <= 2 * room.size && self.bytes <= room.size / room.shares.load(Relaxed).max(1))
    }

    /// Without this, each answer that is ended would let the others grow, and all would pile up in Envoy.
    pub(crate) fn abandon_for(&self, wait: Duration) {
        let (kept, bytes) = (self.room.share(), self.bytes);
        kept.room.abandoned.fetch_add(bytes, Relaxed);
        tokio::spawn(async move {
            tokio::time::sleep(wait).await;
            kept.room.abandoned.fetch_sub(bytes, Relaxed);
            drop(kept);
        });
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.room.open.fetch_sub(self.bytes, Relaxed);
        self.room.shares.fetch_sub(1, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns how many are left when they have reached `bytes` in step, or been ended.
    fn grow_together(room: &Arc<RelayRoom>, shares: &mut Vec<Share>, bytes: usize) -> usize {
        for bytes in 1..=bytes {
            shares.retain_mut(|share| {
                let fits = share.grow_to(bytes);
                if !fits {
                    share.abandon_for(Duration::from_secs(3600));
                }
                fits
            });
            assert!(room.taken() <= 2 * room.size + room.size / 10);
        }
        shares.len()
    }

    #[tokio::test]
    async fn a_full_room_ends_only_enough_answers_until_as_much_again_is_abandoned() {
        let room = RelayRoom::new(10_000);
        let mut shares = Vec::from_iter((0..100).map(|_| room.share()));
        assert_eq!(grow_together(&room, &mut shares, 100), 100);
        assert!((78..=80).contains(&grow_together(&room, &mut shares, 125)));
        assert_eq!(grow_together(&room, &mut shares, 1000), 0);
        assert!(!room.welcomes(1) && room.share().grow_to(50) && !room.share().grow_to(500));
    }
}
