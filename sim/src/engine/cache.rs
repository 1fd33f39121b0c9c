//! KV memory in blocks. A block that no sequence uses stays cached until its room is needed.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

/// An engine's KV cache, with prefix caching and LRU eviction.
#[derive(Debug)]
pub(super) struct BlockPool {
    capacity: usize,
    /// Blocks that sequences hold, each counted once however many share it.
    used: usize,
    cached: FxHashMap<u64, Entry>,
    /// Cached blocks that nobody holds, least recently used first.
    idle: BTreeMap<u64, u64>,
    releases: u64,
    /// The changes to publish as KV events. It is `None` unless they are being recorded.
    pub(super) changes: Option<Vec<CacheChange>>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum CacheChange {
    /// Block number `index` of a job.
    Stored {
        job: u64,
        index: usize,
        hash: u64,
        parent: Option<u64>,
    },
    Removed {
        hash: u64,
    },
}

#[derive(Debug)]
struct Entry {
    ref_count: u32,
    released_at: u64,
}

/// One sequence's blocks: the first `shared` are in the cache, and the rest are still being filled.
#[derive(Debug, Default)]
pub(super) struct Allocation {
    shared: usize,
    private: usize,
}

impl BlockPool {
    pub(super) fn new(capacity: usize) -> Self {
        Self { capacity, used: 0, cached: FxHashMap::default(), idle: BTreeMap::new(), releases: 0, changes: None }
    }

    pub(super) fn usage(&self) -> f64 {
        self.used as f64 / self.capacity as f64
    }

    /// Allocates `total` blocks, reusing the longest cached start of `prefix`. Also returns the number of cache hits.
    pub(super) fn acquire(&mut self, prefix: &[u64], total: usize) -> Option<(Allocation, usize)> {
        let hits = prefix.iter().take_while(|hash| self.cached.contains_key(hash)).count();
        let already_held = prefix[..hits].iter().filter(|hash| self.cached[hash].ref_count > 0).count();
        if self.used + total - already_held > self.capacity {
            return None;
        }
        for hash in &prefix[..hits] {
            self.hold(*hash);
        }
        let mut allocation = Allocation { shared: hits, private: 0 };
        self.grow(&mut allocation, total);
        Some((allocation, hits))
    }

    /// Returns false if there is no room for `total` blocks.
    pub(super) fn grow(&mut self, allocation: &mut Allocation, total: usize) -> bool {
        let more = total.saturating_sub(allocation.shared + allocation.private);
        if self.used + more > self.capacity {
            return false;
        }
        self.used += more;
        allocation.private += more;
        while self.used + self.idle.len() > self.capacity {
            let Some((_, hash)) = self.idle.pop_first() else { break };
            self.evict(hash);
        }
        true
    }

    /// Adds the `computed` blocks to the prefix cache, so that later requests can reuse them.
    pub(super) fn publish(&mut self, allocation: &mut Allocation, job: u64, computed: &[u64]) {
        for (index, hash) in computed.iter().enumerate().skip(allocation.shared).take(allocation.private) {
            if let Some(changes) = &mut self.changes
                && !self.cached.contains_key(hash)
            {
                changes.push(CacheChange::Stored {
                    job,
                    index,
                    hash: *hash,
                    parent: computed[..index].last().copied(),
                });
            }
            self.used -= 1;
            self.hold(*hash);
            allocation.shared += 1;
            allocation.private -= 1;
        }
    }

    pub(super) fn release(&mut self, allocation: Allocation, hashes: &[u64]) {
        self.used -= allocation.private;
        // The end of a prompt is of use to the fewest others, so it is evicted first.
        for hash in hashes[..allocation.shared].iter().rev() {
            let Some(entry) = self.cached.get_mut(hash) else { continue };
            entry.ref_count -= 1;
            if entry.ref_count == 0 {
                self.releases += 1;
                entry.released_at = self.releases;
                self.idle.insert(self.releases, *hash);
                self.used -= 1;
            }
        }
    }

    pub(super) fn evict_unused(&mut self) {
        for hash in std::mem::take(&mut self.idle).into_values() {
            self.evict(hash);
        }
    }

    fn evict(&mut self, hash: u64) {
        self.cached.remove(&hash);
        if let Some(changes) = &mut self.changes {
            changes.push(CacheChange::Removed { hash });
        }
    }

    fn hold(&mut self, hash: u64) {
        let entry = self.cached.entry(hash).or_insert(Entry { ref_count: 0, released_at: 0 });
        if entry.ref_count == 0 {
            self.idle.remove(&entry.released_at);
            self.used += 1;
        }
        entry.ref_count += 1;
    }
}
