//! What pickers see of each Model: the replicas that they have ejected, and how its requests end.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    time::Duration,
};

use llmgw_fleet::Time;

use crate::traffic::{ENGINE_BUSY, ErrorClass};

/// Pickers report every second. An observation that is older than this is dropped.
pub const OBSERVATION_LIFETIME: Duration = Duration::from_secs(8);
/// A Model's health is judged by the requests in this window. If there are fewer than `ENOUGH_REQUESTS`, the window
/// grows, up to `MAX_WINDOW`.
const WINDOW: Duration = Duration::from_secs(10);
const MAX_WINDOW: Duration = Duration::from_secs(60);
const ENOUGH_REQUESTS: u64 = 5;
/// A single error is ignored, and so is an error rate below one in twenty.
const MIN_ERRORS: u64 = 2;
const DEGRADED_AT_ONE_IN: u64 = 20;
const MAX_MODELS: usize = 10_000;

/// One picker's view, as of now.
#[derive(Debug, Clone, Default)]
pub struct Observation {
    /// Each replica or endpoint that the picker has ejected, with the reason.
    pub ejected: BTreeMap<String, String>,
    /// The served names for which the picker has no usable endpoint.
    pub unusable: BTreeSet<String>,
    /// The requests that have ended since the picker's previous observation.
    pub outcomes: Vec<Outcomes>,
}

/// How one team's requests for one served name have ended.
#[derive(Debug, Clone, Default)]
pub struct Outcomes {
    pub model: String,
    pub answered: u64,
    /// The class, the code and the count of each kind of error.
    pub errors: Vec<(ErrorClass, String, u64)>,
}

/// What is wrong with a Model's requests.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) enum RequestProblem {
    /// This variant and the next two hold the most common error code.
    MostFail(String),
    SomeFail(String),
    Overloaded(String),
    NoReplica,
}

/// Each picker's latest observation, and the last minute of request outcomes.
#[derive(Debug, Default)]
pub(super) struct Observations {
    /// Each picker's latest observation and its time of arrival, by stream id.
    latest: BTreeMap<u64, (Observation, Time)>,
    /// The one-second buckets of each served name, oldest first.
    seconds: BTreeMap<String, VecDeque<OutcomeBucket>>,
    /// There has been a picker, for this controller or for an earlier one.
    pub(super) has_had_any: bool,
}

/// The outcomes of the requests for one served name during one second.
#[derive(Debug, Default)]
struct OutcomeBucket {
    at: Time,
    answered: u64,
    errors: BTreeMap<(ErrorClass, String), u64>,
    /// At least one team got responses and no failure. This keeps one team's failing requests from making the whole
    /// Model look down.
    has_served_team: bool,
}

impl Observations {
    pub(super) fn add(&mut self, stream: u64, mut observation: Observation, now: Time) {
        for outcomes in std::mem::take(&mut observation.outcomes) {
            self.count(outcomes, now);
        }
        self.latest.insert(stream, (observation, now));
        self.has_had_any = true;
    }

    fn count(&mut self, Outcomes { model, answered, errors }: Outcomes, now: Time) {
        if self.seconds.len() >= MAX_MODELS && !self.seconds.contains_key(&model) {
            return;
        }
        let seconds = self.seconds.entry(model).or_default();
        if seconds.back().is_none_or(|last| now >= last.at + Duration::from_secs(1)) {
            seconds.push_back(OutcomeBucket { at: now, ..OutcomeBucket::default() });
        }
        let Some(second) = seconds.back_mut() else { return };
        second.answered = second.answered.saturating_add(answered);
        second.has_served_team |= answered > 0 && errors.iter().all(|(class, ..)| *class != ErrorClass::Failed);
        for (class, code, count) in errors.into_iter().filter(|(class, ..)| class.is_ours()) {
            let sum = second.errors.entry((class, code)).or_default();
            *sum = sum.saturating_add(count);
        }
    }

    pub(super) fn remove(&mut self, stream: u64) {
        self.latest.remove(&stream);
    }

    pub(super) fn expire(&mut self, now: Time) {
        self.latest.retain(|_, (_, at)| now < *at + OBSERVATION_LIFETIME);
        self.seconds.retain(|_, seconds| {
            seconds.retain(|second| now < second.at + MAX_WINDOW);
            !seconds.is_empty()
        });
    }

    pub(super) fn pickers(&self) -> impl Iterator<Item = &Observation> {
        self.latest.values().map(|(observation, _)| observation)
    }

    pub(super) fn request_problem(&self, served_name: &str, now: Time) -> Option<RequestProblem> {
        let mut answered = 0_u64;
        let mut errors = BTreeMap::<&(ErrorClass, String), u64>::new();
        let mut has_served_team = false;
        let total = |answered, errors: &BTreeMap<_, u64>| errors.values().copied().fold(answered, u64::saturating_add);
        for second in self.seconds.get(served_name)?.iter().rev() {
            if now >= second.at + WINDOW && total(answered, &errors) >= ENOUGH_REQUESTS {
                break;
            }
            answered = answered.saturating_add(second.answered);
            has_served_team |= second.has_served_team;
            for (error, count) in &second.errors {
                let sum = errors.entry(error).or_default();
                *sum = sum.saturating_add(*count);
            }
        }
        let requests = total(answered, &errors);
        // The commonest code of a class, if the class is common enough to matter.
        let common = |class| {
            let own = || errors.iter().filter(move |((own, _), _)| *own == class);
            let count = own().map(|(_, count)| *count).fold(0, u64::saturating_add);
            let ((_, code), _) = own().max_by_key(|(_, count)| **count)?;
            (count >= MIN_ERRORS && count >= requests / DEGRADED_AT_ONE_IN).then(|| (code.clone(), count))
        };
        match (common(ErrorClass::Failed), common(ErrorClass::Overloaded)) {
            (Some((code, count)), _) if count > answered && !has_served_team => Some(RequestProblem::MostFail(code)),
            (Some((code, _)), _) => Some(RequestProblem::SomeFail(code)),
            // With a full queue, no completed response may just mean that long ones are still running. If the engine
            // itself refuses requests and completes none, it counts as failing.
            (None, Some((code, _))) if code == ENGINE_BUSY && answered == 0 => Some(RequestProblem::MostFail(code)),
            (None, Some((code, _))) => Some(RequestProblem::Overloaded(code)),
            (None, None) => common(ErrorClass::NoReplica).map(|_| RequestProblem::NoReplica),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Adds one observation every `step` seconds. Each entry of `teams` holds a team's answered requests, its failed
    /// requests, and their error class.
    fn run(
        observations: &mut Observations,
        seconds: std::ops::Range<u64>,
        step: usize,
        teams: &[(u64, u64, ErrorClass)],
    ) {
        for second in seconds.step_by(step) {
            let outcomes = teams.iter().map(|&(answered, failed, class)| Outcomes {
                model: "m".into(),
                answered,
                errors: Vec::from_iter((failed > 0).then(|| (class, "code".into(), failed))),
            });
            let observation = Observation { outcomes: outcomes.collect(), ..Observation::default() };
            observations.add(0, observation, Time::from_secs(second));
        }
    }

    fn trouble_after_a_good_minute(step: usize, teams: &[(u64, u64, ErrorClass)]) -> Option<RequestProblem> {
        let mut observations = Observations::default();
        run(&mut observations, 0..60, step, &[(teams[0].0 + teams[0].1, 0, ErrorClass::Failed)]);
        run(&mut observations, 60..72, step, teams);
        observations.request_problem("m", Time::from_secs(72))
    }

    #[test]
    fn trouble_shows_within_twelve_seconds_and_only_where_it_is_ours() {
        use ErrorClass::*;
        let code = || "code".to_owned();
        let cases = [
            (1, vec![(0, 100, Failed)], Some(RequestProblem::MostFail(code()))),
            (5, vec![(0, 1, Failed)], Some(RequestProblem::SomeFail(code()))),
            (1, vec![(90, 10, Failed)], Some(RequestProblem::SomeFail(code()))),
            (1, vec![(99, 1, Failed)], None),
            (1, vec![(0, 1000, Failed), (1, 0, Failed)], Some(RequestProblem::SomeFail(code()))),
            (1, vec![(0, 100, Overloaded)], Some(RequestProblem::Overloaded(code()))),
            (1, vec![(0, 100, Limited), (0, 100, Invalid)], None),
        ];
        for (step, teams, expected) in cases {
            assert_eq!(trouble_after_a_good_minute(step, &teams), expected, "{teams:?}");
        }
    }

    #[test]
    fn trouble_ends_with_ten_good_seconds_or_a_quiet_minute() {
        let mut observations = Observations::default();
        run(&mut observations, 0..10, 1, &[(0, 10, ErrorClass::Failed)]);
        observations.expire(Time::from_secs(60));
        assert!(observations.request_problem("m", Time::from_secs(60)).is_some());
        observations.expire(Time::from_secs(70));
        assert_eq!(observations.request_problem("m", Time::from_secs(70)), None);
        run(&mut observations, 70..80, 1, &[(0, 10, ErrorClass::Failed)]);
        run(&mut observations, 80..90, 1, &[(10, 0, ErrorClass::Failed)]);
        assert_eq!(observations.request_problem("m", Time::from_secs(90)), None);
    }
}
