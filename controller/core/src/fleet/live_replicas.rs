//! A model's live replicas, each with the state that a rollout depends on.

use super::replica::Replica;

/// Why a replica should move to other nodes. The weakest reason comes first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Displacement {
    /// One of the replica's GPUs or nodes is unhealthy, or it is a prefill replica with no decode replica on its
    /// fabric. It stops only once a replacement is ready.
    Unhealthy,
    /// Its node is draining or has left its pool.
    Evicted,
    /// Its node is drained by force, so it stops regardless of `maxUnavailable`.
    Forced,
}

/// One live replica in a [`LiveReplicas`].
pub(super) struct LiveReplica<'a> {
    pub(super) replica: &'a Replica,
    /// The replica matches the model's current spec, and is not waiting to be replaced by a restart.
    pub(super) is_current: bool,
    pub(super) displacement: Option<Displacement>,
    /// Pickers can use the replica. A replica that is to stay must also have been ready for `minReady`.
    pub(super) is_available: bool,
}

impl LiveReplica<'_> {
    pub(super) fn id(&self) -> &str {
        &self.replica.spec.id
    }

    /// Whether the replica is up to date and may stay on its nodes.
    pub(super) fn should_stay(&self) -> bool {
        self.is_current && self.displacement.is_none()
    }
}

/// The live replicas of one model.
pub(super) struct LiveReplicas<'a>(pub(super) Vec<LiveReplica<'a>>);

impl<'a> LiveReplicas<'a> {
    pub(super) fn count(&self, predicate: impl Fn(&LiveReplica<'a>) -> bool) -> u32 {
        self.0.iter().filter(|entry| predicate(entry)).count() as u32
    }

    pub(super) fn available(&self) -> u32 {
        self.count(|entry| entry.is_available)
    }

    /// The replicas that are to be replaced.
    pub(super) fn stale(&self) -> impl Iterator<Item = &LiveReplica<'a>> {
        self.0.iter().filter(|entry| !entry.should_stay())
    }
}
