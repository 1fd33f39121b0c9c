//! What a pass learns of a model: that a revision works, or that there is no room for it.

use llmgw_fleet::Time;

use super::{Event, Fleet, Subject, replica::Replica, rollout::Shortfall, roster::Entry};
use crate::Profile;

impl Fleet {
    pub(super) fn note_progress(&mut self, name: &str, now: Time) {
        let Some((managed, history)) = self.models.get(name).zip(self.histories.get(name)) else { return };
        // Having scaled to zero proves nothing, and is no reason to forget what last worked.
        if managed.model.scaling.is_some() && managed.model.replicas == 0 {
            return self.histories.get_mut(name).into_iter().for_each(|history| history.expire(now));
        }
        let has_nothing_to_show = history.last_good.is_empty() && !self.replicas.of_model(name).any(Replica::is_ready);
        if managed.model.replicas > 0
            && history.has_no_trouble()
            && (has_nothing_to_show || history.last_good == managed.model.profiles)
        {
            return;
        }
        let roster = self.roster(&managed.model, history, now);
        let works = |entry: &Entry<'_>| entry.is_current && entry.is_available;
        let has_recovered =
            roster.count(|entry| works(entry) && entry.replica.spec.created >= history.backoff.failed_at) > 0;
        let is_whole = roster.count(works) >= managed.model.replicas;
        let outdated: Vec<&Entry<'_>> = roster.stale().filter(|entry| !entry.is_current).collect();
        // A replica of a profile that has not changed says nothing about one that has.
        let is_proof = |entry: &Entry<'_>| works(entry) && !history.is_last_good(&entry.replica.spec.workload);
        let is_proven = roster.count(works) > 0 && (is_whole || roster.count(is_proof) > 0 || !history.is_rolling());
        let last_good = if managed.model.replicas == 0 {
            Some(Vec::new())
        } else if history.last_good.is_empty() && !outdated.is_empty() {
            outdated.iter().find(|entry| entry.is_available).map(|entry| vec![Profile::of(&entry.replica.spec)])
        } else {
            (outdated.is_empty() && is_proven).then(|| managed.model.profiles.clone())
        };
        let Some(history) = self.histories.get_mut(name) else { return };
        history.expire(now);
        let subject = || Subject::Model(name.into());
        if (has_recovered || is_whole) && std::mem::take(&mut history.failures_in_a_row) > 0 {
            self.events.push(Event::note("model recovered", subject(), ""));
        }
        if let Some(profiles) = last_good.filter(|profiles| *profiles != history.last_good) {
            let revisions = Vec::from_iter(profiles.iter().map(|profile| profile.workload.revision())).join(", ");
            let detail = format!("a rollout that fails will fall back to {revisions}");
            self.events.extend((!profiles.is_empty()).then(|| Event::note("revision proven", subject(), detail)));
            history.last_good = profiles;
        }
        if is_whole && !history.is_rolling() {
            history.vacated.clear();
        }
    }

    pub(super) fn note_shortfall(&mut self, name: &str, shortfall: Option<Shortfall>, now: Time) {
        let Some(managed) = self.models.get_mut(name) else { return };
        if let Some(new) =
            shortfall.as_ref().filter(|new| managed.shortfall.as_ref().map(Shortfall::reason) != Some(new.reason()))
        {
            *managed.schedule_failures.entry(new.reason()).or_default() += 1;
            self.events.push(Event::warning("replica cannot be placed", Subject::Model(name.into()), new.to_string()));
        }
        (managed.shortfall, managed.observed_generation, managed.planned_at) = (shortfall, managed.generation, now);
    }
}
