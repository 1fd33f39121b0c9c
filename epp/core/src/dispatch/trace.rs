//! Records why a request was sent to its replica, or why it got none.

use std::{sync::Arc, time::Duration};

use super::{LatencyLimits, ReplicaSpec, Scores};

/// The most replicas that one trace describes.
pub(super) const MAX_CONSIDERED: usize = 16;

/// The record of a request's wait and pick, for logs, spans and `llmgw ctl explain`.
#[derive(Debug, Clone, Default)]
pub struct DispatchTrace {
    /// The model in whose queue the request last waited.
    pub queue: Arc<str>,
    /// The number of requests of the same or a higher band that were queued when this request arrived.
    pub found_waiting: usize,
    pub waited: Duration,
    /// How long the same turn had already waited, in earlier attempts that got no replica.
    pub waited_before: Duration,
    /// Set if the request had not been given a replica.
    pub wait_reason: Option<WaitReason>,
    /// The model's latency targets.
    pub slo: Option<LatencyLimits>,
    pub profile: Arc<str>,
    /// The replicas' state at the end of the wait. The chosen replica and its backups come first.
    pub considered: Vec<ConsideredReplica>,
    pub scored: usize,
    pub filtered: usize,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum WaitReason {
    NoReplica,
    OthersFirst,
    OwnReplica,
    Prefilling,
    CacheFull,
    Quiet,
    Full,
}

impl WaitReason {
    pub fn describe(self) -> &'static str {
        match self {
            Self::NoReplica => "its model has no replica yet",
            Self::OthersFirst => {
                "requests of a higher band, of a tenant that has been served less, or that came earlier go first"
            }
            Self::OwnReplica => "the replica that has its conversation cached is full for the moment",
            Self::Prefilling => "the replicas are busy with earlier prompts",
            Self::CacheFull => "its prompt is not cached, and would push out conversations that are about to return",
            Self::Quiet => "the replicas with room are being kept free for a higher band",
            Self::Full => "no replica has slots and KV cache free for its band",
        }
    }
}

/// A replica as it was filtered or scored for one request.
#[derive(Debug, Clone)]
pub struct ConsideredReplica {
    pub replica: Arc<ReplicaSpec>,
    pub sequences: u32,
    pub verdict: ReplicaVerdict,
}

#[derive(Debug, Clone, Copy)]
pub enum ReplicaVerdict {
    Scored { scores: Scores, match_ratio: f32, wait_tokens: u32 },
    Unscored(Eligibility),
}

/// Whether a replica can take a request, or which filter excluded it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Eligibility {
    /// The replica can take the request. In a trace, this means that other requests were ahead in the queue.
    Available,
    /// The replica has no room for the request's band.
    Full,
    /// The replica has other prompts to prefill first, or another long prompt is ahead of the request.
    Prefilling,
    /// The prompt would evict conversations that are about to return from the replica's KV cache.
    CacheFull,
    /// The replica is in a quiet turn, and takes no prompts of this band for now.
    Quiet,
    /// A pool of higher priority had room.
    LowerPool,
    /// Another replica has the conversation cached, and is worth waiting for.
    LacksPrefix,
    /// Another replica has the adapter loaded.
    LacksAdapter,
    /// Another replica suits the prompt's length better: it has a prefill partner for a long prompt, or needs no
    /// partner for a short one.
    WrongRole,
    /// The request is pinned or restricted to other replicas.
    NotPinned,
    /// The replica serves another model, cannot serve the adapter, lacks a prefill partner that it needs, or is a
    /// provider that does not accept the request.
    Incompatible,
    /// The replica has already failed this request.
    Tried,
    Busy,
    Ejected,
}

impl ReplicaVerdict {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Scored { .. } => "scored",
            Self::Unscored(eligibility) => eligibility.name(),
        }
    }
}

impl Eligibility {
    fn name(self) -> &'static str {
        match self {
            Self::Available => "open",
            Self::Full => "full",
            Self::Prefilling => "prefilling",
            Self::CacheFull => "cache_full",
            Self::Quiet => "quiet",
            Self::LowerPool => "lower_pool",
            Self::LacksPrefix => "lacks_prefix",
            Self::LacksAdapter => "lacks_adapter",
            Self::WrongRole => "wrong_role",
            Self::NotPinned => "not_pinned",
            Self::Incompatible => "unable",
            Self::Tried => "tried",
            Self::Busy => "busy",
            Self::Ejected => "ejected",
        }
    }
}

/// How the prefix index affected the choice of replica.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum CacheDecision {
    /// The chosen replica has enough of the prompt cached.
    Hit,
    /// No replica has the prompt cached, so load decided.
    MissMinLoad,
    /// Another replica has the prompt cached, but was too busy.
    BalanceOverride,
    /// No replica has the prompt cached, and the chosen replica's metrics cannot be read.
    Stale,
    /// The index is off, or the prompt is shorter than a block.
    NotIndexed,
}

impl CacheDecision {
    pub fn name(self) -> &'static str {
        match self {
            Self::Hit => "hit",
            Self::MissMinLoad => "miss_min_load",
            Self::BalanceOverride => "balance_override",
            Self::Stale => "stale",
            Self::NotIndexed => "no_tree",
        }
    }
}
