//! Drains a replica when someone deletes its Replica resource. Its pods survive until the drain ends, because the
//! engines' ServiceAccount is their second owner and so prevents garbage collection.

use std::collections::BTreeSet;

use super::{objects::Observed, watch::Watched};
use crate::hub::Hub;

/// The names of the Replicas that exist.
pub(super) fn names(replicas: &Watched<Observed>) -> BTreeSet<String> {
    replicas.borrow().values().map(|seen| seen.object.name.clone()).collect()
}

/// Tells the fleet of each deleted Replica. `known` holds the names of the Replicas that the fleet was started with.
pub(super) async fn follow(mut replicas: Watched<Observed>, mut known: BTreeSet<String>, hub: &Hub) {
    loop {
        let present = names(&replicas);
        for id in known.difference(&present) {
            hub.change(|fleet, now| fleet.replica_deleted(id, now));
        }
        known = present;
        if replicas.changed().await.is_err() {
            return;
        }
    }
}
