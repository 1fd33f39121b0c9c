//! The approximate prefix index. It estimates what an engine has cached from the prompts that were sent to it, and
//! needs no tokenizer.

use std::{fmt, sync::Arc};

use rustc_hash::FxBuildHasher;
use schnellru::{LruMap, UnlimitedCompact};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64_with_seed;

pub(crate) const BYTES_PER_TOKEN: u64 = 4;
/// At most this many bytes of a prompt are hashed.
pub(crate) const MAX_BYTES: usize = 4 << 20;

/// Returns the byte offset at which the first `blocks` blocks end. Later blocks are larger, so a long prompt needs few
/// entries, and a match is still accurate to 256 bytes or an eighth of its length.
fn block_end(blocks: usize) -> usize {
    let small = blocks.min(32);
    let medium = (blocks - small).min(56);
    small * 256 + medium * 1024 + (blocks - small - medium) * 4096
}

fn block_size(index: usize) -> usize {
    block_end(index + 1) - block_end(index)
}

/// A chained hash for each whole block of a prompt's text.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Prefix {
    hashes: Arc<[u64]>,
    bytes: usize,
}

impl Prefix {
    /// Hashes the concatenation of `parts`. The result does not depend on where the content is split.
    pub(crate) fn of<'a>(parts: impl IntoIterator<Item = &'a [u8]>) -> Self {
        let mut hashes = Vec::new();
        let mut begun = Vec::new();
        let mut bytes = 0;
        for mut part in parts {
            bytes += part.len();
            while let Some((end, rest)) = part.split_at_checked(block_size(hashes.len()) - begun.len()) {
                if !begun.is_empty() {
                    begun.extend_from_slice(end);
                }
                let block = if begun.is_empty() { end } else { &begun };
                hashes.push(xxh3_64_with_seed(block, hashes.last().copied().unwrap_or(0)));
                begun.clear();
                part = rest;
            }
            begun.extend_from_slice(part);
        }
        Self { hashes: hashes.into(), bytes }
    }

    /// Returns a copy that matches only prompts with the same salt.
    pub(crate) fn salted(&self, salt: u64) -> Self {
        Self { hashes: self.hashes.iter().map(|hash| hash ^ salt).collect(), bytes: self.bytes }
    }

    pub(crate) fn hashes(&self) -> &[u64] {
        &self.hashes
    }

    /// The share of the prompt that its first `blocks` hold.
    pub(crate) fn share_of(&self, blocks: usize) -> f64 {
        block_end(blocks) as f64 / self.bytes.max(1) as f64
    }
}

/// How much one replica's index may hold.
#[derive(Debug, Clone, Copy)]
pub(crate) struct IndexCapacity {
    /// The prompt text that would fill the engine's cache.
    pub(crate) bytes: usize,
    /// The bytes of prompts that the engine has been sent but has not yet processed. The index may exceed `bytes` by
    /// this much, because the engine may still reject those prompts and evict nothing for them.
    pub(crate) pending_bytes: usize,
    pub(crate) blocks: usize,
}

/// The blocks that one replica is assumed to have cached. They are evicted in the same LRU order as the engine's own.
pub(crate) struct PrefixIndex {
    sizes: LruMap<u64, u16, UnlimitedCompact, FxBuildHasher>,
    bytes: usize,
}

impl Default for PrefixIndex {
    fn default() -> Self {
        Self { sizes: LruMap::with_hasher(UnlimitedCompact, FxBuildHasher), bytes: 0 }
    }
}

impl fmt::Debug for PrefixIndex {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "PrefixIndex({} blocks)", self.len())
    }
}

impl PrefixIndex {
    pub(crate) fn len(&self) -> usize {
        self.sizes.len()
    }

    /// How many of the prompt's blocks are in the index. `guess` is the result for another replica, which is often the
    /// same.
    pub(crate) fn matched(&self, prefix: &Prefix, guess: usize) -> usize {
        let hashes = prefix.hashes();
        // A block is never evicted before those that follow it, so the matches are one run from the start.
        let has = |hash: &u64| self.sizes.peek(hash).is_some();
        if !hashes.first().is_some_and(has) {
            return 0;
        }
        match hashes.split_at(guess.min(hashes.len())) {
            ([earlier @ .., last], _) if !has(last) => earlier.partition_point(has),
            (known, [next, later @ ..]) if has(next) => known.len() + 1 + later.partition_point(has),
            (known, _) => known.len(),
        }
    }

    pub(crate) fn insert(&mut self, prefix: &Prefix, room: IndexCapacity) {
        // The engine will refuse a prompt that is larger than its whole cache, and evict nothing for it.
        if prefix.bytes > room.bytes {
            return;
        }
        for (index, hash) in prefix.hashes().iter().enumerate().rev() {
            if self.sizes.get(hash).is_some() {
                continue;
            }
            let size = block_size(index);
            while self.bytes + size > room.bytes.saturating_add(room.pending_bytes) || self.len() >= room.blocks {
                let Some((_, evicted)) = self.sizes.pop_oldest() else { break };
                self.bytes -= usize::from(evicted);
            }
            self.sizes.insert(*hash, size as u16);
            self.bytes += size;
        }
        self.trim(room);
    }

    /// Evicts the oldest blocks until the index fits `room`, which shrinks as the engine processes its pending prompts.
    pub(crate) fn trim(&mut self, room: IndexCapacity) {
        while self.bytes > room.bytes.saturating_add(room.pending_bytes) {
            let Some((_, evicted)) = self.sizes.pop_oldest() else { break };
            self.bytes -= usize::from(evicted);
        }
    }

    /// Removes the blocks after the first `kept`, when the engine turns out not to have prefilled them.
    pub(crate) fn retract(&mut self, prefix: &Prefix, kept: usize) {
        for hash in prefix.hashes().iter().skip(kept) {
            self.bytes -= self.sizes.remove(hash).map_or(0, usize::from);
        }
    }

    pub(crate) fn clear(&mut self) {
        *self = Self::default();
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const ROOMY: IndexCapacity = IndexCapacity { bytes: usize::MAX, pending_bytes: 0, blocks: usize::MAX };

    fn prompt(shared: usize, fill: u8, length: usize) -> Prefix {
        Prefix::of([&vec![0; shared][..], &vec![fill; length - shared]])
    }

    proptest! {
        #![proptest_config(crate::seeded(200))]

        #[test]
        fn a_match_is_close_to_what_is_shared_whatever_the_guess(shared in 0..200_000usize, guess in 0..200usize) {
            let mut index = PrefixIndex::default();
            index.insert(&prompt(shared, 1, 200_000), ROOMY);
            let matched = block_end(index.matched(&prompt(shared, 2, 200_000), guess));
            prop_assert!(matched <= shared && shared - matched <= 256.max(shared / 8));
        }

        #[test]
        fn a_prefix_is_the_same_wherever_its_content_is_cut(length in 0..80_000usize, part in 1..9000usize) {
            let content = Vec::from_iter((0..length).map(|at| (at % 251) as u8));
            prop_assert_eq!(Prefix::of(content.chunks(part)), Prefix::of([&content[..]]));
        }
    }

    #[test]
    fn the_end_of_the_least_recently_used_prompt_goes_first() {
        let mut index = PrefixIndex::default();
        for fill in [1, 2, 1, 3] {
            index.insert(&prompt(0, fill, 2560), IndexCapacity { bytes: 256 * 25, ..ROOMY });
        }
        index.insert(&prompt(0, 4, 100_000), IndexCapacity { bytes: 256 * 25, ..ROOMY });
        assert_eq!([1, 2, 3].map(|fill| index.matched(&prompt(0, fill, 2560), 0)), [10, 5, 10]);
    }

    #[test]
    fn memory_stops_growing_at_the_bound() {
        let mut index = PrefixIndex::default();
        let mut fill = |prompts: std::ops::Range<u32>| {
            for number in prompts {
                index.insert(&Prefix::of([&number.to_le_bytes()[..]; 640]), IndexCapacity { blocks: 1000, ..ROOMY });
            }
            (index.len(), index.sizes.memory_usage())
        };
        let (blocks, bytes) = fill(0..5000);
        assert!(blocks == 1000 && bytes < 1000 * 120, "{bytes}");
        assert_eq!(fill(5000..10_000), (blocks, bytes));
    }
}
