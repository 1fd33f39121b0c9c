//! Finds a decode replica the prefill replica that reads its prompt.

use super::{
    Demand, ReplicaId, Standing,
    fleet::{Fleet, Model},
};
use crate::{Time, replica::Replica};

impl Fleet {
    /// Those that could read this prompt for `decode`, whether or not they have room.
    pub(super) fn partners<'a>(
        &'a self,
        model: &Model,
        decode: &'a Replica,
        demand: &'a Demand,
        now: Time,
    ) -> impl Iterator<Item = (ReplicaId, &'a Replica)> + use<'a> {
        // SGLang's halves need Relay, which another gateway cannot offer, and no adapter is loaded for a prefill.
        let is_barred = decode.spec.is_concurrent_half() && demand.caller.max_attempts.is_some();
        let prefill = model.prefill.filter(|_| demand.can_be_split && demand.adapter.is_none() && !is_barred);
        // A decode that can read the prompt itself need not try one that has just turned a request away.
        let worst = if decode.spec.is_concurrent_half() { Standing::Busy } else { Standing::Healthy };
        prefill.into_iter().flat_map(|(id, _)| self.replicas_of(id)).filter(move |(_, other)| {
            decode.spec.pairs_with(&other.spec)
                && other.health.standing(now) <= worst
                && !demand.caller.avoided.contains(&other.spec.address)
        })
    }
}
