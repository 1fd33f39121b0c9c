//! One revision of remote weights for all of a model's shards. The first that an agent looks up is the one.

use llmgw_fleet::ShardState;

use super::{Event, Fleet, Subject, history::History, replica::Presence};
use crate::placement::Past;

impl Fleet {
    pub(super) fn pin_weights(&mut self) {
        let mut unsure =
            Vec::from_iter(self.replicas.iter_mut().filter(|replica| replica.is_live()).filter(|replica| {
                let is_known = |history: &History| history.pins.contains_key(&replica.spec.workload.source);
                replica.spec.download.is_some()
                    && (replica.pin.is_none() || !self.histories.get(&replica.spec.model).is_some_and(is_known))
            }));
        // A controller without memory learns the revision from the replicas that run it.
        unsure.sort_by_key(|replica| replica.spec.created);
        for replica in unsure {
            let Some(history) = self.histories.get_mut(&replica.spec.model) else { continue };
            let reports = replica.members.iter().filter_map(|member| match &member.presence {
                Presence::Reported { revision: Some(revision), state, .. } => {
                    Some((*state > ShardState::Pending || member.download.is_some(), revision))
                }
                _ => None,
            });
            let workload = &replica.spec.workload;
            let revision = match reports.max_by_key(|(is_in_use, _)| *is_in_use) {
                _ if replica.pin.is_some() => replica.pin.clone(),
                Some((true, revision)) => Some(revision.clone()),
                found => history.revision(workload).or(found.map(|(_, revision)| revision.clone())),
            };
            let Some(revision) = revision else { continue };
            if !history.pins.contains_key(&workload.source) {
                let detail = format!("{} is revision {revision}", workload.source);
                self.events.push(Event::note("weights pinned", Subject::Model(replica.spec.model.clone()), detail));
                history.pins.insert(workload.source.clone(), revision.clone());
            }
            replica.pin = Some(revision);
        }
    }
}
