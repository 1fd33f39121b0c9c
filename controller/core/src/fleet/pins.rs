//! Pins all of a model's shards to one revision of its remote weights: the first that an agent resolves.

use llmgw_fleet::ShardState;

use super::{
    event::{Outbox, Subject},
    models::Models,
    replica::{Presence, Replica},
    replicas::Replicas,
};
use crate::placement::PlacementHistory;

/// Sets the revision of each live replica that downloads weights, and records it in its Model's history.
pub(super) fn pin_weights(models: &mut Models, replicas: &mut Replicas, outbox: &mut Outbox) {
    let needs_pin = |replica: &Replica| {
        let spec = &replica.spec;
        let is_known =
            || models.get(&spec.model).is_some_and(|state| state.history.pins.contains_key(&spec.workload.source));
        replica.is_live() && spec.download.is_some() && (replica.pin.is_none() || !is_known())
    };
    let mut unpinned = Vec::from_iter(replicas.iter_mut().filter(|replica| needs_pin(replica)));
    // Go through the oldest replicas first, so that a controller without a checkpoint pins the revision that already
    // runs.
    unpinned.sort_by_key(|replica| replica.spec.created);
    for replica in unpinned {
        let Some(history) = models.get_mut(&replica.spec.model).map(|state| &mut state.history) else { continue };
        let reports = replica.members.iter().filter_map(|member| match &member.presence {
            Presence::Reported { revision: Some(revision), state, .. } => {
                Some((*state > ShardState::Pending || member.download.is_some(), revision))
            }
            _ => None,
        });
        let workload = &replica.spec.workload;
        let revision = if replica.pin.is_some() {
            replica.pin.clone()
        } else {
            match reports.max_by_key(|(is_in_use, _)| *is_in_use) {
                Some((true, revision)) => Some(revision.clone()),
                found => history.revision(workload).or(found.map(|(_, revision)| revision.clone())),
            }
        };
        let Some(revision) = revision else { continue };
        if !history.pins.contains_key(&workload.source) {
            let detail = format!("{} is revision {revision}", workload.source);
            outbox.note("weights pinned", Subject::model(&replica.spec.model), detail);
            history.pins.insert(workload.source.clone(), revision.clone());
        }
        replica.pin = Some(revision);
    }
}
