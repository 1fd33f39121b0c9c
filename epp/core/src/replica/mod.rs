//! The picker's state for one replica: the requests that it has sent there, and the engine's latest metrics.

mod access;
mod adapters;
mod backlog;
mod decode_rate;
mod health;
mod load;
mod peer_load;
mod provider;
mod room;
mod slots;
mod spec;
mod working_set;

use std::{sync::Arc, time::Duration};

pub use access::{Access, Proxy};
pub(crate) use backlog::SHORT_PREFILL;
pub(crate) use health::EngineIdentity;
pub use health::HealthStatus;
pub(crate) use load::InFlightLoad;
pub use provider::Provider;
pub(crate) use room::CapacityNeed;
pub use spec::{DataParallelRank, ReplicaSpec};
pub(crate) use working_set::{IdleContext, WorkingSet};

use self::{
    adapters::Adapters,
    backlog::Backlog,
    decode_rate::DecodeRate,
    health::Health,
    peer_load::PeerLoad,
    slots::{ScrapeContext, Slots},
};
use crate::{
    Api, Time,
    kv::{PreciseIndex, Tokens},
    prefix::{Prefix, PrefixIndex},
    rates::{Cached, Throughput},
    request::AddedFields,
    schedule::Scores,
    scrape::EngineStats,
};

/// A scrape below either of these limits is not used to infer the KV cache's size, because rounding to blocks and to
/// the gauge's precision would dominate the result.
const MIN_SAMPLE_KV_USAGE: f64 = 0.02;
const MIN_SAMPLE_CONTEXT: u64 = 4096;

/// The picker's state for one replica.
#[derive(Debug)]
pub(crate) struct Replica {
    pub(crate) spec: Arc<ReplicaSpec>,
    /// The replica's relative capacity, where 1 is a whole engine of weight 100.
    pub(crate) capacity: f64,
    pub(crate) priority: u32,
    /// Identifies the replica in peer updates. It is the same on every picker.
    pub(crate) name_hash: u64,
    pub(crate) health: Health,
    /// The model name by which the engine is recognised, from its model list. Set only if no agent runs the engine.
    pub(crate) known_as: Option<Arc<str>>,
    /// The engine's model list shows that it is llama.cpp, whatever the spec says.
    pub(crate) is_llamacpp: bool,
    /// The API of the last request that ended on this replica.
    pub(crate) last_api: Option<Api>,
    pub(crate) refused_additions: AddedFields,
    /// The engine holds no prompt that was sent before this time.
    pub(crate) cache_empty_at: Time,
    pub(crate) index: PrefixIndex,
    /// The prefix index of the larger cache in CPU memory, which also holds all that is on the GPUs. Empty without such
    /// a cache.
    pub(crate) offload_index: PrefixIndex,
    /// Set while the engine's KV events are followed.
    pub(crate) precise: Option<PreciseIndex>,
    pub(crate) adapters: Adapters,
    pub(crate) completions: Throughput,
    pub(crate) decode_rate: DecodeRate,
    /// `None` until the engine has been asked.
    pub(crate) context: Option<ContextLength>,
    /// The replica's position in the round-robin order.
    pub(crate) round_robin_position: f64,
    backlog: Backlog,
    pub(crate) working_set: WorkingSet,
    pub(crate) load: InFlightLoad,
    peer_load: Option<PeerLoad>,
    /// The replica's scores from the latest pick in which it was a candidate.
    pub(crate) scores: Scores,
    /// The last probe could not read the engine's metrics.
    pub(crate) stale: bool,
    pub(crate) probe_requested: bool,
    pub(crate) failed_probes: u32,
    slots: Slots,
    /// The KV cache size inferred from scrapes, for an engine that does not report it.
    inferred_cache_tokens: Option<u64>,
    snapshot: Option<ScrapeSnapshot>,
    /// Sequences that ended during the current scrape. The engine may still have counted them.
    ended_while_scraping: u32,
    activity: ProgressTracker,
}

/// The context length from an engine's model list, and when the list was requested.
#[derive(Debug, Clone, Copy)]
pub(crate) struct ContextLength {
    pub(crate) tokens: Option<u64>,
    pub(crate) asked_at: Time,
}

/// A scrape, with the load that this picker knew of at that moment.
#[derive(Debug, Clone, Copy)]
struct ScrapeSnapshot {
    stats: EngineStats,
    taken_at: Time,
    our_sequences: u32,
    our_tokens: u64,
    /// The gauges show work, but no known request is there and the counters have not moved.
    frozen: bool,
}

impl ScrapeSnapshot {
    fn recount(&mut self, before: InFlightLoad, after: InFlightLoad) {
        self.our_sequences = self.our_sequences.saturating_add(after.sequences).saturating_sub(before.sequences);
        self.our_tokens = self.our_tokens.saturating_add(after.context_tokens).saturating_sub(before.context_tokens);
    }
}

/// Tracks whether a replica that has work makes progress between probes.
#[derive(Debug, Default)]
struct ProgressTracker {
    checked_at: Time,
    progress_at: Time,
    progressed: bool,
    had_silent_stream: bool,
    had_request: bool,
    /// How long the replica has had work without progress. Clients that disconnect and retry do not reset it.
    silence: Duration,
}

impl Replica {
    pub(crate) fn new(spec: ReplicaSpec, now: Time) -> Self {
        Self {
            slots: Slots::declared(spec.max_concurrency),
            capacity: spec.capacity(),
            priority: spec.priority,
            name_hash: ReplicaSpec::name_hash(&spec.name, spec.rank_index()),
            spec: Arc::new(spec),
            index: PrefixIndex::default(),
            offload_index: PrefixIndex::default(),
            precise: None,
            adapters: Adapters::default(),
            completions: Throughput::default(),
            decode_rate: DecodeRate::default(),
            context: None,
            round_robin_position: 0.0,
            backlog: Backlog::default(),
            working_set: WorkingSet::default(),
            inferred_cache_tokens: None,
            health: Health::default(),
            known_as: None,
            is_llamacpp: false,
            last_api: None,
            refused_additions: AddedFields::default(),
            cache_empty_at: Time::ZERO,
            load: InFlightLoad::default(),
            peer_load: None,
            scores: Scores::default(),
            stale: false,
            probe_requested: false,
            failed_probes: 0,
            snapshot: None,
            ended_while_scraping: 0,
            activity: ProgressTracker { checked_at: now, ..ProgressTracker::default() },
        }
    }

    pub(crate) fn update_spec(&mut self, spec: ReplicaSpec) {
        self.slots.declared = spec.max_concurrency;
        self.capacity = spec.capacity();
        self.priority = spec.priority;
        if !spec.has_kv_events {
            self.precise = None;
        }
        self.spec = Arc::new(spec);
    }

    /// The share of a prompt that the replica has cached. `guess` carries the number of matched blocks from one replica
    /// to the next, to speed up the lookup.
    pub(crate) fn cached(&self, prefix: &Prefix, tokens: Option<&Tokens>, guess: &mut usize) -> Cached {
        let on_gpu = self.share_on_gpu(prefix, tokens, guess);
        if self.offload_index.len() == 0 {
            return Cached { share: on_gpu, offloaded_share: 0.0 };
        }
        let share = on_gpu.max(prefix.share_of(self.offload_index.matched(prefix, *guess)));
        Cached { share, offloaded_share: share - on_gpu }
    }

    fn share_on_gpu(&self, prefix: &Prefix, tokens: Option<&Tokens>, guess: &mut usize) -> f64 {
        if let Some((cached, tokens)) = self.cached_tokens(tokens).zip(tokens) {
            return cached as f64 / tokens.count as f64;
        }
        let matched = self.index.matched(prefix, *guess);
        if matched == 0 {
            return 0.0;
        }
        *guess = matched;
        prefix.share_of(matched)
    }

    pub(crate) fn cached_tokens(&self, tokens: Option<&Tokens>) -> Option<u64> {
        self.precise.as_ref()?.cached_tokens(tokens?)
    }

    /// Whether another model's engine may have this address. An engine that answers to any model name must list its
    /// models after an outage before it gets requests.
    pub(crate) fn may_serve_other_model(&self) -> bool {
        self.health.identity == EngineIdentity::OtherModel || (self.health.is_down() && self.spec.answers_any_name())
    }

    /// Removes a prompt's blocks after the first `kept` from the indexes, because the engine did not prefill them.
    pub(crate) fn retract(&mut self, prefix: &Prefix, kept: usize) {
        self.index.retract(prefix, kept);
        self.offload_index.retract(prefix, kept);
    }

    /// Forgets everything that an engine loses when it restarts.
    pub(crate) fn forget_contents(&mut self) {
        self.index.clear();
        self.offload_index.clear();
        self.working_set = WorkingSet::default();
        self.precise = None;
        self.adapters.loaded.clear();
        self.context = None;
    }

    /// Replaces one request's part of the load.
    pub(crate) fn replace_load(&mut self, old: InFlightLoad, new: InFlightLoad) {
        self.load.replace(old, new);
        self.ended_while_scraping =
            self.ended_while_scraping.saturating_add(old.sequences.saturating_sub(new.sequences));
        if new.requests < old.requests && old.silent_streams == 0 {
            self.slots.record_end();
        }
        self.activity.had_request |= new.requests > 0;
        self.activity.had_silent_stream |= new.silent_streams > 0;
        self.slots.record_running(self.load.live_streams);
    }

    /// How many more sequences the picker counted than the engine reported, at the last scrape.
    pub(crate) fn uncounted_by_engine(&self) -> u32 {
        let snapshot = self.snapshot.filter(|_| !self.stale);
        snapshot.map_or(0, |snapshot| {
            snapshot.our_sequences.saturating_sub(snapshot.stats.running + snapshot.stats.waiting)
        })
    }

    /// Removes the load of a request that the engine had already finished at the last scrape.
    pub(crate) fn release(&mut self, load: InFlightLoad, now: Time) {
        self.note_busy_time(now);
        self.replace_load(load, InFlightLoad::default());
        if let Some(snapshot) = &mut self.snapshot {
            snapshot.recount(load, InFlightLoad::default());
        }
    }

    pub(crate) fn progressed(&mut self, now: Time) {
        self.activity.progressed = true;
        self.activity.progress_at = now;
        self.health.progressed();
    }

    pub(crate) fn has_progressed_since(&self, moment: Time) -> bool {
        self.activity.progress_at > moment
    }

    pub(crate) fn last_progress(&self) -> Time {
        self.activity.progress_at
    }

    /// Call this before the load changes. Returns the seconds for which the replica has been busy so far.
    pub(crate) fn note_busy_time(&mut self, now: Time) -> f64 {
        self.decode_rate.advance(self.load.sequences, now)
    }

    pub(crate) fn scrape_started(&mut self) {
        self.ended_while_scraping = 0;
    }

    pub(crate) fn observe(&mut self, stats: EngineStats, bands_compete: bool, now: Time) {
        let previous = self.snapshot.map(|snapshot| snapshot.stats);
        let restarted = previous.is_some_and(|old| {
            old.start_time != stats.start_time || stats.work_done.is_some_and(|work| Some(work) < old.work_done)
        });
        if restarted {
            self.slots = Slots::declared(self.spec.max_concurrency);
            self.health.reset();
            self.forget_contents();
        }
        if restarted || (stats.work_done == Some(0) && stats.running + stats.waiting == 0) {
            // A request may have reached the engine since the scrape before this one.
            self.cache_empty_at = self.snapshot.map_or(now, |snapshot| snapshot.taken_at);
        }
        let moved = previous.is_some_and(|old| stats.has_moved_since(&old));
        if moved {
            self.progressed(now);
        }
        self.decode_rate.observe(&stats, self.load.sequences, now);
        let known = self.known_load();
        let our_sequences = known.sequences.saturating_add(self.ended_while_scraping);
        let frozen = previous.is_some() && !moved && our_sequences == 0;
        if !frozen {
            let stagger = self.name_hash as f64 / u64::MAX as f64;
            self.slots.observe(&stats, ScrapeContext { ours: known.sequences, bands_compete, stagger }, now);
        }
        // Prompts in the engine's queue hold no blocks yet, so the KV usage gauge does not include them.
        let our_tokens = known.context_tokens.saturating_sub(known.tokens_of_queued(stats.waiting));
        self.snapshot = Some(ScrapeSnapshot { stats, taken_at: now, our_sequences, our_tokens, frozen });
        self.backlog.scraped();
        self.infer_cache_size(&stats, known);
        self.stale = false;
    }

    /// Accounts for the time since the last call, and returns how long the replica has had work without progress.
    pub(crate) fn silence(&mut self, now: Time) -> Duration {
        // A response that is not streamed shows no progress until it ends, except in the engine's counters.
        let counters_would_move = self.stats().is_some_and(|stats| stats.counts_live);
        let awaits_engine = self.load.requests > self.load.live_streams || self.reports_requests();
        let activity = &mut self.activity;
        if activity.progressed {
            activity.silence = Duration::ZERO;
        } else if activity.had_silent_stream || (activity.had_request && counters_would_move && awaits_engine) {
            activity.silence += now.saturating_sub(activity.checked_at);
        }
        activity.checked_at = now;
        activity.progressed = false;
        activity.had_request = self.load.requests > 0;
        activity.had_silent_stream = self.load.silent_streams > 0;
        activity.silence
    }

    pub(crate) fn forget_silence(&mut self) {
        self.activity.silence = Duration::ZERO;
    }

    pub(crate) fn cache_tokens(&self) -> Option<u64> {
        self.snapshot.and_then(|snapshot| snapshot.stats.kv_capacity_tokens).or(self.inferred_cache_tokens)
    }

    /// The size of the engine's KV cache in CPU memory. `None` unless it is larger than the cache on the GPUs.
    pub(crate) fn offload_tokens(&self) -> Option<u64> {
        self.snapshot?.stats.offload_capacity_tokens.filter(|tokens| Some(*tokens) > self.cache_tokens())
    }

    /// The tokens of context that the replica can keep cached, on its GPUs or offloaded to CPU memory.
    pub(crate) fn retained_tokens(&self) -> Option<u64> {
        self.offload_tokens().or(self.cache_tokens())
    }

    /// Infers the KV cache size as context tokens divided by KV usage, while the engine runs only known streams. Shared
    /// prefixes make the cache look larger than it is, so the estimate falls faster than it rises.
    fn infer_cache_size(&mut self, stats: &EngineStats, ours: InFlightLoad) {
        let are_all_ours = stats.waiting == 0 && stats.running == ours.sequences && ours.live_streams == ours.requests;
        let Some(usage) = stats.kv_usage.filter(|usage| *usage >= MIN_SAMPLE_KV_USAGE) else { return };
        if !are_all_ours || self.ended_while_scraping > 0 || ours.context_tokens < MIN_SAMPLE_CONTEXT {
            return;
        }
        let seen = (ours.context_tokens as f64 / usage) as u64;
        let known = self.inferred_cache_tokens.unwrap_or(seen);
        self.inferred_cache_tokens =
            Some(if seen < known { known - (known - seen) / 4 } else { known + (seen - known) / 32 });
    }

    /// Whether the engine's gauges show any request.
    pub(crate) fn reports_requests(&self) -> bool {
        self.stats().is_some_and(|stats| stats.running + stats.waiting > 0)
    }

    pub(crate) fn reports_idle(&self) -> bool {
        self.stats().is_some() && !self.reports_requests()
    }

    fn stats(&self) -> Option<EngineStats> {
        self.snapshot.filter(|_| !self.stale).map(|snapshot| snapshot.stats)
    }
}
