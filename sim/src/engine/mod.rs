//! A model of a continuous-batching engine. It has no clock: a step says how long it takes, and the caller waits.

mod cache;
mod config;
#[cfg(test)]
mod tests;

use std::{collections::BTreeMap, time::Duration};

use rustc_hash::FxBuildHasher;
use schnellru::{ByLength, LruMap};

pub(crate) use self::cache::CacheChange;
use self::cache::{Allocation, BlockPool};
use self::config::Batch;
pub use self::config::{EngineConfig, EngineFlags, Preset};

/// One sequence to generate. It must fit in the KV cache on its own.
#[derive(Debug, Clone, Default)]
pub struct Job {
    pub id: u64,
    /// The prefix hash of each full block. The list may extend into the output, or cover only part of the prompt.
    pub blocks: Vec<u64>,
    pub prompt_tokens: u32,
    pub output_tokens: u32,
    pub priority: i64,
    /// Another engine has prefilled its prompt. As in vLLM, that counts as cached.
    pub is_prefilled: bool,
}

/// One generated token.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Token {
    pub job: u64,
    /// Counted from 0.
    pub index: u32,
    pub is_last: bool,
    /// How much of the job's prompt came from the cache.
    pub cached_tokens: u32,
}

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Counters {
    pub running: u32,
    pub waiting: u32,
    pub kv_usage: f64,
    pub prompt_tokens: u64,
    pub cached_tokens: u64,
    pub generated_tokens: u64,
    pub preemptions: u64,
}

#[derive(Debug)]
struct Sequence {
    job: Job,
    /// The priority and the arrival number. The lowest is scheduled first.
    rank: (i64, u64),
    allocation: Allocation,
    /// Tokens whose KV exists, or will when the current step ends.
    computed: u32,
    generated: u32,
    cached_tokens: Option<u32>,
}

impl Sequence {
    fn length(&self) -> u32 {
        self.job.prompt_tokens + self.generated
    }

    fn is_decoding(&self) -> bool {
        self.generated > 0 && self.length() - self.computed == 1
    }
}

/// The scheduler. A caller submits jobs, and alternates [`Self::begin_step`] with [`Self::end_step`].
#[derive(Debug)]
pub struct Engine {
    config: EngineConfig,
    pool: BlockPool,
    /// The blocks in CPU memory. A sequence's computed blocks are copied here when it stops.
    offloaded: LruMap<u64, (), ByLength, FxBuildHasher>,
    waiting: BTreeMap<(i64, u64), Sequence>,
    running: Vec<Sequence>,
    arrivals: u64,
    totals: Counters,
}

impl Engine {
    pub fn new(config: EngineConfig) -> Self {
        let pool = BlockPool::new((config.kv_tokens / config.block_size).max(1) as usize);
        let offloaded = LruMap::with_hasher(ByLength::new(config.offload_tokens / config.block_size), FxBuildHasher);
        Self {
            config,
            pool,
            offloaded,
            waiting: BTreeMap::new(),
            running: Vec::new(),
            arrivals: 0,
            totals: Counters::default(),
        }
    }

    pub fn submit(&mut self, mut job: Job) {
        job.prompt_tokens = job.prompt_tokens.max(1);
        job.output_tokens = job.output_tokens.max(1);
        self.arrivals += 1;
        let rank = (if self.config.priority_scheduling { job.priority } else { 0 }, self.arrivals);
        let sequence =
            Sequence { job, rank, allocation: Allocation::default(), computed: 0, generated: 0, cached_tokens: None };
        self.waiting.insert(rank, sequence);
    }

    pub fn cancel(&mut self, id: u64) {
        match self.running.iter().position(|sequence| sequence.job.id == id) {
            Some(index) => {
                self.stop(index);
            }
            None => self.waiting.retain(|_, sequence| sequence.job.id != id),
        }
    }

    pub fn reset_prefix_cache(&mut self) {
        self.pool.evict_unused();
        self.offloaded.clear();
    }

    /// The changes since the last call. They are recorded from the first call on.
    pub(crate) fn take_cache_changes(&mut self) -> Vec<CacheChange> {
        self.pool.changes.replace(Vec::new()).unwrap_or_default()
    }

    pub fn counters(&self) -> Counters {
        Counters {
            running: self.running.len() as u32,
            waiting: self.waiting.len() as u32,
            kv_usage: self.pool.usage(),
            ..self.totals
        }
    }

    /// Chooses the next batch and says how long it takes. `None` when there is nothing to do.
    pub fn begin_step(&mut self) -> Option<Duration> {
        let preempted = self.make_room_for_running();
        let mut budget = self.config.prefill_chunk;
        let mut batch = Batch::default();
        let mut index = 0;
        while index < self.running.len() || (budget > 0 && !preempted && self.admit_one(&mut batch)) {
            let sequence = &mut self.running[index];
            if sequence.is_decoding() {
                sequence.computed += 1;
                batch.add_decode(sequence.computed);
            } else {
                let tokens = budget.min(sequence.length() - sequence.computed);
                batch.add_prefill(sequence.computed, tokens);
                sequence.computed += tokens;
                budget -= tokens;
            }
            let full_blocks = ((sequence.computed / self.config.block_size) as usize).min(sequence.job.blocks.len());
            self.pool.publish(&mut sequence.allocation, sequence.job.id, &sequence.job.blocks[..full_blocks]);
            index += 1;
        }
        (!self.running.is_empty()).then(|| self.config.step_duration(&batch))
    }

    /// Every sequence whose prefill is complete produces a token.
    pub fn end_step(&mut self, mut emit: impl FnMut(Token)) {
        let mut index = 0;
        while let Some(sequence) = self.running.get_mut(index) {
            index += 1;
            if sequence.computed < sequence.length() {
                continue;
            }
            let cached_tokens = sequence.cached_tokens.unwrap_or(0);
            if sequence.generated == 0 {
                self.totals.prompt_tokens += u64::from(sequence.job.prompt_tokens);
                self.totals.cached_tokens += u64::from(cached_tokens);
            }
            let is_last = sequence.generated + 1 == sequence.job.output_tokens;
            emit(Token { job: sequence.job.id, index: sequence.generated, is_last, cached_tokens });
            sequence.generated += 1;
            self.totals.generated_tokens += 1;
            if is_last {
                index -= 1;
                self.stop(index);
            }
        }
    }

    /// When KV runs out, the least important sequence goes back to the queue, to be computed again later.
    /// Returns whether any sequence was preempted.
    fn make_room_for_running(&mut self) -> bool {
        let before = self.totals.preemptions;
        let mut index = 0;
        while let Some(sequence) = self.running.get_mut(index) {
            let blocks = sequence.length().div_ceil(self.config.block_size) as usize;
            if self.pool.grow(&mut sequence.allocation, blocks) {
                index += 1;
                continue;
            }
            let victim = (0..self.running.len()).max_by_key(|index| self.running[*index].rank).unwrap_or(index);
            if victim < index {
                index -= 1;
            }
            let sequence = self.stop(victim);
            self.waiting.insert(sequence.rank, sequence);
            self.totals.preemptions += 1;
        }
        self.totals.preemptions > before
    }

    /// Moves the first waiting sequence to `running`. Returns false if there is none, or no room for it.
    fn admit_one(&mut self, batch: &mut Batch) -> bool {
        if self.running.len() >= self.config.slots as usize {
            return false;
        }
        let Some(entry) = self.waiting.first_entry() else {
            return false;
        };
        let length = entry.get().length();
        let block_size = self.config.block_size;
        let blocks = &entry.get().job.blocks;
        // The last token is always computed, since that is what yields the next one.
        let reusable = &blocks[..(((length - 1) / block_size) as usize).min(blocks.len())];
        let Some((allocation, hits)) = self.pool.acquire(reusable, length.div_ceil(block_size) as usize) else {
            return false;
        };
        let loaded = reusable[hits..].iter().take_while(|hash| self.offloaded.peek(*hash).is_some()).count();
        batch.loaded_tokens += loaded as u32 * block_size;
        let mut sequence = Sequence { allocation, computed: (hits + loaded) as u32 * block_size, ..entry.remove() };
        if std::mem::take(&mut sequence.job.is_prefilled) {
            sequence.computed = length - 1;
        }
        sequence.cached_tokens.get_or_insert(sequence.computed);
        self.running.push(sequence);
        true
    }

    fn stop(&mut self, index: usize) -> Sequence {
        let mut sequence = self.running.remove(index);
        if self.config.offload_tokens > 0 {
            for hash in sequence.job.blocks.iter().take((sequence.computed / self.config.block_size) as usize).rev() {
                self.offloaded.insert(*hash, ());
            }
        }
        self.pool.release(std::mem::take(&mut sequence.allocation), &sequence.job.blocks);
        sequence
    }
}
