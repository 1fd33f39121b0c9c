//! Shares out `relay.maxTotalBytes`.

use std::{
    collections::{HashMap, hash_map::Entry},
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::Mutex;

pub(crate) struct RelayRoom {
    size: usize,
    /// Of requests that are open.
    open: AtomicUsize,
    /// Of answers that did not fit, and that may still lie unread in Envoy.
    abandoned: AtomicUsize,
    /// Of both kinds.
    shares: AtomicUsize,
    /// Only those that have a share.
    tenants: Mutex<HashMap<Arc<str>, Tenant>>,
}

#[derive(Default)]
struct Tenant {
    shares: usize,
    bytes: Arc<AtomicUsize>,
}

/// One request's part, given up on drop.
pub(crate) struct Share {
    room: Arc<RelayRoom>,
    tenant: Arc<str>,
    tenants_bytes: Arc<AtomicUsize>,
    bytes: usize,
}

impl RelayRoom {
    pub(crate) fn new(size: usize) -> Arc<Self> {
        Arc::new(Self { size, open: 0.into(), abandoned: 0.into(), shares: 0.into(), tenants: Mutex::default() })
    }

    pub(crate) fn taken(&self) -> usize {
        self.open.load(Relaxed) + self.abandoned.load(Relaxed)
    }

    /// Half is kept for the answers that have begun to grow into. So is half of the part that a tenant is sure of.
    pub(crate) fn welcomes(&self, tenant: &str, bytes: usize) -> bool {
        if self.taken() + bytes <= self.size / 2 {
            return true;
        }
        let tenants = self.tenants.lock();
        let own = tenants.get(tenant).map(|own| own.bytes.load(Relaxed));
        let sure_part = self.size / 2 / (tenants.len() + usize::from(own.is_none()));
        own.unwrap_or(0) + bytes <= sure_part / 2
    }

    pub(crate) fn share(self: &Arc<Self>, tenant: &Arc<str>) -> Share {
        self.shares.fetch_add(1, Relaxed);
        let mut tenants = self.tenants.lock();
        let own = tenants.entry(tenant.clone()).or_default();
        own.shares += 1;
        Share { room: self.clone(), tenant: tenant.clone(), tenants_bytes: own.bytes.clone(), bytes: 0 }
    }
}

impl Share {
    /// Returns whether it fits.
    ///
    /// In a room that is full, one that has no more than an equal part still does, for a while. So does any of a tenant
    /// that has no more than an equal part of half the room, whatever other tenants hold.
    pub(crate) fn grow_to(&mut self, bytes: usize) -> bool {
        let more = bytes.saturating_sub(self.bytes);
        if more == 0 {
            return true;
        }
        self.bytes += more;
        let of_tenant = self.add_to_tenant(more);
        let room = &self.room;
        let open = room.open.fetch_add(more, Relaxed) + more;
        let has_room = open <= room.size && room.taken() <= 2 * room.size;
        let is_small = || open <= 2 * room.size && self.bytes <= room.size / room.shares.load(Relaxed).max(1);
        has_room || is_small() || of_tenant <= room.size / 2 / room.tenants.lock().len().max(1)
    }

    /// Without this, each answer that is ended would let the others grow, and all would pile up in Envoy.
    pub(crate) fn abandon_for(&self, wait: Duration) {
        let (kept, bytes) = (self.room.share(&self.tenant), self.bytes);
        kept.room.abandoned.fetch_add(bytes, Relaxed);
        kept.add_to_tenant(bytes);
        tokio::spawn(async move {
            tokio::time::sleep(wait).await;
            kept.room.abandoned.fetch_sub(bytes, Relaxed);
            kept.take_from_tenant(bytes);
        });
    }

    /// Returns the tenant's new total.
    fn add_to_tenant(&self, bytes: usize) -> usize {
        self.tenants_bytes.fetch_add(bytes, Relaxed) + bytes
    }

    fn take_from_tenant(&self, bytes: usize) {
        self.tenants_bytes.fetch_sub(bytes, Relaxed);
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.room.open.fetch_sub(self.bytes, Relaxed);
        self.room.shares.fetch_sub(1, Relaxed);
        self.take_from_tenant(self.bytes);
        if let Entry::Occupied(mut tenant) = self.room.tenants.lock().entry(self.tenant.clone()) {
            tenant.get_mut().shares -= 1;
            if tenant.get().shares == 0 {
                tenant.remove();
            }
        }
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
        let mut shares = Vec::from_iter((0..100).map(|_| room.share(&"a".into())));
        assert_eq!(grow_together(&room, &mut shares, 100), 100);
        assert!((78..=80).contains(&grow_together(&room, &mut shares, 125)));
        assert_eq!(grow_together(&room, &mut shares, 1000), 0);
        assert!(!room.welcomes("a", 1) && room.share(&"a".into()).grow_to(50) && !room.share(&"a".into()).grow_to(500));
        assert!(room.welcomes("b", 1250) && !room.welcomes("b", 1251));
        assert!(room.share(&"b".into()).grow_to(2500) && !room.share(&"b".into()).grow_to(2501), "another tenant");
    }
}
