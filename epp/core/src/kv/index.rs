//! The precise prefix index: one replica's KV blocks, as its events report them.

use std::{collections::hash_map::Entry, sync::Arc};

use rustc_hash::FxHashMap;

use super::{
    Batch, Tokens,
    events::{Event, Parent, Stored},
    tokens::{Chain, prefix_hash},
};

/// Limits the calls of `recover_parent`, each of which searches all in-flight prompts.
const MAX_RECOVERIES_PER_BATCH: usize = 16;

/// The blocks in one replica's KV cache.
#[derive(Debug, Default)]
pub(crate) struct PreciseIndex {
    /// The sequence number of the next expected batch.
    pub(crate) next_batch: u64,
    /// 0 until a block has been stored.
    block_size: usize,
    /// Maps the engine's block hash to the block's prefix hash and its number of copies.
    blocks: FxHashMap<u64, (u64, u32)>,
    /// A reference count for each prefix hash that is cached.
    prefix_hashes: FxHashMap<u64, u32>,
    /// For each block that was recovered after events were lost, the prefix hashes of the blocks before it.
    ancestors: FxHashMap<u64, Box<[u64]>>,
    /// The prompts in flight on the replica, whose events may be still to come.
    in_flight: Vec<Chain>,
    /// After events were lost, how many more tokens the engine must store before the index is trusted again. By then,
    /// every block that the index missed has been evicted or is in use.
    tokens_to_relearn: u64,
    is_unsupported: bool,
}

impl PreciseIndex {
    pub(crate) fn len(&self) -> usize {
        self.prefix_hashes.len()
    }

    pub(crate) fn block_size(&self) -> Option<usize> {
        Some(self.block_size).filter(|size| *size > 0 && !self.is_unsupported)
    }

    pub(crate) fn is_trusted(&self) -> bool {
        self.block_size().is_some() && self.tokens_to_relearn == 0
    }

    /// Returns how many of the prompt's tokens the engine would find in its cache. `None` if the index cannot tell.
    pub(crate) fn cached_tokens(&self, tokens: &Tokens) -> Option<u64> {
        let chain = tokens.chain(self.block_size).filter(|_| self.is_trusted())?;
        // The last token is always computed, since that is what yields the next one.
        let chain = &chain[..(tokens.count as usize - 1) / self.block_size];
        let mut matched = chain.partition_point(|prefix_hash| self.prefix_hashes.contains_key(prefix_hash));
        for other in &self.in_flight {
            while chain.get(matched).is_some_and(|prefix_hash| other.get(matched) == Some(prefix_hash)) {
                matched += 1;
            }
        }
        Some((matched * self.block_size) as u64)
    }

    pub(crate) fn sent(&mut self, tokens: &Tokens) {
        self.in_flight.extend(tokens.chain(self.block_size).cloned());
    }

    pub(crate) fn ended(&mut self, tokens: &Tokens) {
        let chain = tokens.chain(self.block_size);
        if let Some(place) = chain.and_then(|chain| self.in_flight.iter().position(|other| Arc::ptr_eq(chain, other))) {
            self.in_flight.swap_remove(place);
        }
    }

    /// Applies a batch of events. Returns whether the index had to be cleared, because of a gap or because it grew too
    /// large.
    pub(crate) fn apply(&mut self, number: u64, batch: Batch, cache_tokens: u64, max_blocks: usize) -> bool {
        if number < self.next_batch {
            return false;
        }
        let has_gap = self.next_batch < number;
        self.next_batch = number.saturating_add(1);
        if has_gap {
            self.clear(cache_tokens);
        }
        let mut recoveries = 0..MAX_RECOVERIES_PER_BATCH;
        for event in batch.0 {
            match event {
                Event::Stored(stored) => self.store(stored, &mut recoveries),
                Event::Removed(hashes) => {
                    for hash in hashes {
                        self.remove(hash);
                    }
                }
                Event::Cleared => self.clear(0),
                Event::Unsupported => self.is_unsupported = true,
            }
        }
        let is_overfull = self.blocks.len().max(self.prefix_hashes.len()) > max_blocks;
        if is_overfull || self.is_unsupported {
            self.clear(cache_tokens);
        }
        has_gap || is_overfull
    }

    fn clear(&mut self, tokens_to_relearn: u64) {
        self.blocks = FxHashMap::default();
        self.prefix_hashes = FxHashMap::default();
        self.ancestors = FxHashMap::default();
        self.tokens_to_relearn = tokens_to_relearn;
    }

    fn store(&mut self, Stored { parent, block_size, blocks }: Stored, recoveries: &mut impl Iterator) {
        if block_size > self.block_size {
            self.block_size = block_size;
            self.in_flight = Vec::new();
        }
        let parent = match (parent, blocks.first()) {
            (Parent::Root(root), _) => Some(root),
            (Parent::Block(hash), _) if self.blocks.contains_key(&hash) => Some(self.blocks[&hash].0),
            (Parent::Block(hash), first) => {
                recoveries.next().and(first).and_then(|(_, child)| self.recover_parent(hash, *child))
            }
        };
        let Some(mut parent) = parent else { return };
        self.tokens_to_relearn = self.tokens_to_relearn.saturating_sub((blocks.len() * block_size) as u64);
        for (hash, content) in blocks {
            parent = prefix_hash(parent, content);
            self.add(hash, parent);
        }
    }

    /// Recovers the prefix hash of a block whose event was lost, from an in-flight prompt that continues with `child`.
    ///
    /// Without this, a system prompt that is never evicted would hide every conversation that begins with it.
    fn recover_parent(&mut self, hash: u64, child: u64) -> Option<u64> {
        let mut places = self.in_flight.iter().filter_map(|chain| {
            let place = chain.windows(2).position(|pair| prefix_hash(pair[0], child) == pair[1])?;
            Some((chain[place], &chain[..place]))
        });
        let (first_place, earlier) = places.next()?;
        if places.any(|(other, _)| other != first_place) {
            return None;
        }
        let earlier: Box<[u64]> = earlier.into();
        for prefix_hash in &earlier {
            *self.prefix_hashes.entry(*prefix_hash).or_default() += 1;
        }
        self.ancestors.insert(hash, earlier);
        self.add(hash, first_place);
        Some(first_place)
    }

    fn add(&mut self, hash: u64, prefix_hash: u64) {
        let (_, copies) = self.blocks.entry(hash).or_insert((prefix_hash, 0));
        *copies = copies.saturating_add(1);
        if *copies == 1 {
            *self.prefix_hashes.entry(prefix_hash).or_default() += 1;
        }
    }

    fn remove(&mut self, hash: u64) {
        let Entry::Occupied(mut block) = self.blocks.entry(hash) else { return };
        block.get_mut().1 -= 1;
        if block.get().1 > 0 {
            return;
        }
        for prefix_hash in self.ancestors.remove(&hash).into_iter().flatten().chain([block.remove().0]) {
            if let Entry::Occupied(mut count) = self.prefix_hashes.entry(prefix_hash) {
                *count.get_mut() -= 1;
                if *count.get() == 0 {
                    count.remove();
                }
            }
        }
    }
}
