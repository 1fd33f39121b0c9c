//! Detects that a model has recovered from its failures, or that a new revision works.

use llmgw_fleet::Time;

use super::{
    event::{Outbox, Subject},
    live_replicas::LiveReplica,
    model::ModelState,
    replica::Replica,
    snapshot::Snapshot,
};
use crate::Profile;

/// What a model's available replicas show about its recovery and its rollout.
#[derive(Default)]
pub(super) struct Progress {
    /// A replica that was started since the last failure works.
    has_recovered: bool,
    /// The model has all its replicas, and they are up to date.
    is_complete: bool,
    /// What a failing rollout should fall back to from now on.
    last_good: Option<Vec<Profile>>,
}

impl Progress {
    /// `None` if there is nothing to record, as in most passes.
    pub(super) fn of(fleet: Snapshot<'_>, state: &ModelState, now: Time) -> Option<Self> {
        let ModelState { model, history, .. } = state;
        // Having scaled to zero proves nothing, and is no reason to forget what last worked.
        if model.scaling.is_some() && model.replicas == 0 {
            return Some(Self::default());
        }
        let has_nothing_to_show =
            history.last_good.is_empty() && !fleet.replicas.of_model(&model.name).any(Replica::is_ready);
        if model.replicas > 0 && history.is_stable() && (has_nothing_to_show || history.last_good == model.profiles) {
            return None;
        }
        let live_replicas = fleet.live_replicas(state, now);
        let works = |entry: &LiveReplica<'_>| entry.is_current && entry.is_available;
        let has_recovered =
            live_replicas.count(|entry| works(entry) && entry.replica.spec.created >= history.backoff.failed_at) > 0;
        let is_complete = live_replicas.count(works) >= model.replicas;
        let outdated: Vec<&LiveReplica<'_>> = live_replicas.stale().filter(|entry| !entry.is_current).collect();
        // A working replica of an unchanged profile does not prove that a changed profile works.
        let is_proof = |entry: &LiveReplica<'_>| works(entry) && !history.is_last_good(&entry.replica.spec.workload);
        let is_proven = live_replicas.count(works) > 0
            && (is_complete || live_replicas.count(is_proof) > 0 || !history.is_rolling());
        let last_good = if model.replicas == 0 {
            Some(Vec::new())
        } else if history.last_good.is_empty() && !outdated.is_empty() {
            outdated.iter().find(|entry| entry.is_available).map(|entry| vec![Profile::of(&entry.replica.spec)])
        } else {
            (outdated.is_empty() && is_proven).then(|| model.profiles.clone())
        };
        Some(Self { has_recovered, is_complete, last_good })
    }

    pub(super) fn record(self, state: &mut ModelState, outbox: &mut Outbox, now: Time) {
        let history = &mut state.history;
        let subject = || Subject::model(&state.model.name);
        history.expire(now);
        if (self.has_recovered || self.is_complete) && history.failures_in_a_row > 0 {
            history.failures_in_a_row = 0;
            outbox.note("model recovered", subject(), "");
        }
        if let Some(profiles) = self.last_good.filter(|profiles| *profiles != history.last_good) {
            if !profiles.is_empty() {
                let revisions = Vec::from_iter(profiles.iter().map(|profile| profile.workload.revision())).join(", ");
                outbox.note(
                    "revision proven",
                    subject(),
                    format!("a rollout that fails will fall back to {revisions}"),
                );
            }
            history.last_good = profiles;
        }
        if self.is_complete && !history.is_rolling() {
            history.vacated.clear();
        }
    }
}
