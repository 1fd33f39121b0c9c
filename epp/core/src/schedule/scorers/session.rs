//! Scores 1 for the session's replica and 0 for the others. The session's replica is the one that has its conversation
//! cached. For a new conversation, it is chosen by rendezvous hashing among the replicas that are not overloaded.

use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::schedule::{Candidate, ScoringContext};

pub(super) fn score(context: &ScoringContext<'_>, scores: &mut [f64]) {
    scores.fill(0.0);
    let affinity = &context.settings.routing.prefix.session_affinity;
    let Some(session) = context.session.filter(|_| affinity.enabled) else { return };
    let replicas = || context.candidates.iter().map(|candidate| candidate.replica);
    if let Some(last) = context.last_replica {
        let is_home = |candidate: &Candidate<'_>| candidate.replica.name_hash == last && candidate.credited_match > 0.0;
        return context.rate(scores, |candidate| is_home(candidate).into());
    }
    let total: f64 = replicas().map(|replica| f64::from(replica.sequences())).sum();
    let bound = affinity.load_factor * (total + 1.0) / replicas().map(|replica| replica.capacity).sum::<f64>();
    let within_bound = replicas()
        .enumerate()
        .filter(|(_, replica)| f64::from(replica.sequences()) < (bound * replica.capacity).ceil());
    // Weighted rendezvous hashing: a replica's chance of the lowest draw is proportional to its capacity.
    let draws = within_bound.map(|(index, replica)| {
        let uniform = xxh3_64_with_seed(&session.to_le_bytes(), replica.name_hash) as f64 / u64::MAX as f64;
        (index, -uniform.ln() / replica.capacity)
    });
    if let Some((index, _)) = draws.min_by(|a, b| a.1.total_cmp(&b.1)) {
        scores[index] = 1.0;
    }
}
