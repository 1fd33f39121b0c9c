//! Divides the memory limit `relay.maxTotalBytes` between relayed requests and their tenants.

use std::{
    collections::{HashMap, hash_map::Entry},
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::Mutex;

/// Counts the bytes that relayed requests hold, in total and for each tenant.
pub(crate) struct RelayMemory {
    size: usize,
    /// The bytes of open requests.
    open: AtomicUsize,
    /// The bytes of responses that were ended for lack of memory, and that Envoy may still be buffering.
    abandoned: AtomicUsize,
    /// The number of reservations, both open and abandoned.
    reservations: AtomicUsize,
    /// The tenants that have a reservation.
    tenants: Mutex<HashMap<Arc<str>, TenantUsage>>,
}

#[derive(Default)]
struct TenantUsage {
    reservations: usize,
    bytes: Arc<AtomicUsize>,
}

/// One request's part of the memory, released on drop.
pub(crate) struct MemoryReservation {
    memory: Arc<RelayMemory>,
    tenant: Arc<str>,
    tenant_bytes: Arc<AtomicUsize>,
    bytes: usize,
}

impl RelayMemory {
    pub(crate) fn new(size: usize) -> Arc<Self> {
        Arc::new(Self { size, open: 0.into(), abandoned: 0.into(), reservations: 0.into(), tenants: Mutex::default() })
    }

    pub(crate) fn taken(&self) -> usize {
        self.open.load(Relaxed) + self.abandoned.load(Relaxed)
    }

    /// Whether a new request may be relayed. Half of the memory, and half of each tenant's guaranteed part, is kept for
    /// responses that are already growing.
    pub(crate) fn can_admit(&self, tenant: &str, bytes: usize) -> bool {
        if self.taken() + bytes <= self.size / 2 {
            return true;
        }
        let tenants = self.tenants.lock();
        let held = tenants.get(tenant).map(|held| held.bytes.load(Relaxed));
        let guaranteed_bytes = self.size / 2 / (tenants.len() + usize::from(held.is_none()));
        held.unwrap_or(0) + bytes <= guaranteed_bytes / 2
    }

    pub(crate) fn reservation(self: &Arc<Self>, tenant: &Arc<str>) -> MemoryReservation {
        self.reservations.fetch_add(1, Relaxed);
        let mut tenants = self.tenants.lock();
        let usage = tenants.entry(tenant.clone()).or_default();
        usage.reservations += 1;
        MemoryReservation { memory: self.clone(), tenant: tenant.clone(), tenant_bytes: usage.bytes.clone(), bytes: 0 }
    }
}

impl MemoryReservation {
    /// Grows the reservation to `bytes`, and returns whether that size fits.
    ///
    /// When memory is full, a reservation that is within an equal share of the limit still fits, until open requests
    /// hold twice the limit. A reservation also fits if its tenant is within an equal share of half the limit, whatever
    /// other tenants hold.
    pub(crate) fn grow_to(&mut self, bytes: usize) -> bool {
        let more = bytes.saturating_sub(self.bytes);
        if more == 0 {
            return true;
        }
        self.bytes += more;
        let of_tenant = self.add_to_tenant(more);
        let memory = &self.memory;
        let open = memory.open.fetch_add(more, Relaxed) + more;
        let has_room = open <= memory.size && memory.taken() <= 2 * memory.size;
        let is_small =
            || open <= 2 * memory.size && self.bytes <= memory.size / memory.reservations.load(Relaxed).max(1);
        has_room || is_small() || of_tenant <= memory.size / 2 / memory.tenants.lock().len().max(1)
    }

    /// Keeps this reservation's bytes counted for `wait`, because Envoy may still be buffering the ended response.
    /// Otherwise each ended response would let the others grow, and all of them would pile up in Envoy.
    pub(crate) fn abandon_for(&self, wait: Duration) {
        let kept = self.memory.reservation(&self.tenant);
        let bytes = self.bytes;
        kept.memory.abandoned.fetch_add(bytes, Relaxed);
        kept.add_to_tenant(bytes);
        tokio::spawn(async move {
            tokio::time::sleep(wait).await;
            kept.memory.abandoned.fetch_sub(bytes, Relaxed);
            kept.take_from_tenant(bytes);
        });
    }

    /// Returns the tenant's new total.
    fn add_to_tenant(&self, bytes: usize) -> usize {
        self.tenant_bytes.fetch_add(bytes, Relaxed) + bytes
    }

    fn take_from_tenant(&self, bytes: usize) {
        self.tenant_bytes.fetch_sub(bytes, Relaxed);
    }
}

impl Drop for MemoryReservation {
    fn drop(&mut self) {
        self.memory.open.fetch_sub(self.bytes, Relaxed);
        self.memory.reservations.fetch_sub(1, Relaxed);
        self.take_from_tenant(self.bytes);
        if let Entry::Occupied(mut tenant) = self.memory.tenants.lock().entry(self.tenant.clone()) {
            tenant.get_mut().reservations -= 1;
            if tenant.get().reservations == 0 {
                tenant.remove();
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Grows all the reservations in step to `bytes`, abandons each that does not fit, and returns how many are left.
    fn grow_together(memory: &Arc<RelayMemory>, reservations: &mut Vec<MemoryReservation>, bytes: usize) -> usize {
        for bytes in 1..=bytes {
            reservations.retain_mut(|reservation| {
                let fits = reservation.grow_to(bytes);
                if !fits {
                    reservation.abandon_for(Duration::from_secs(3600));
                }
                fits
            });
            assert!(memory.taken() <= 2 * memory.size + memory.size / 10);
        }
        reservations.len()
    }

    #[tokio::test]
    async fn full_memory_ends_only_enough_responses_until_as_much_again_is_abandoned() {
        let memory = RelayMemory::new(10_000);
        let mut reservations = Vec::from_iter((0..100).map(|_| memory.reservation(&"a".into())));
        assert_eq!(grow_together(&memory, &mut reservations, 100), 100);
        assert!((78..=80).contains(&grow_together(&memory, &mut reservations, 125)));
        assert_eq!(grow_together(&memory, &mut reservations, 1000), 0);
        assert!(
            !memory.can_admit("a", 1)
                && memory.reservation(&"a".into()).grow_to(50)
                && !memory.reservation(&"a".into()).grow_to(500)
        );
        assert!(memory.can_admit("b", 1250) && !memory.can_admit("b", 1251));
        assert!(
            memory.reservation(&"b".into()).grow_to(2500) && !memory.reservation(&"b".into()).grow_to(2501),
            "another tenant"
        );
    }
}
