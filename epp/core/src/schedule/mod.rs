//! Scores the replicas that passed the filters, and picks among them.

mod context;
mod pick_rules;
mod scorers;

pub(crate) use context::{Candidate, ScoringContext};
use fastrand::Rng;
use llmgw_config::settings::{self, Picker, PickerKind};
pub use scorers::SCORER_NAMES;

use self::scorers::SCORERS;

/// The total score of a replica whose metrics cannot be read is multiplied by this factor.
const STALE_FACTOR: f64 = 0.9;
/// The least weight of `inflight` in any profile, so that no pick rests on scrapes alone.
const MIN_INFLIGHT_WEIGHT: f64 = 0.1;

/// One replica's result in one pick.
#[derive(Debug, Clone, Copy)]
pub struct Scores {
    pub total: f64,
    /// NaN for a scorer that the profile does not use.
    by_scorer: [f32; SCORER_NAMES.len()],
}

impl Default for Scores {
    fn default() -> Self {
        Self { total: 0.0, by_scorer: [f32::NAN; SCORER_NAMES.len()] }
    }
}

impl Scores {
    pub fn by_scorer(&self) -> impl Iterator<Item = (&'static str, f32)> + use<> {
        SCORER_NAMES.iter().copied().zip(self.by_scorer).filter(|(_, value)| !value.is_nan())
    }
}

/// A routing profile, ready to use.
#[derive(Debug)]
pub(crate) struct Profile {
    weights: [f64; SCORER_NAMES.len()],
    pick_rule: Picker,
    pub(crate) pool_first: bool,
}

impl Profile {
    pub(crate) fn new(profile: &settings::Profile) -> Self {
        let weights = std::array::from_fn(|index| {
            let least = if SCORER_NAMES[index] == "inflight" { MIN_INFLIGHT_WEIGHT } else { 0.0 };
            profile.scorers.get(SCORER_NAMES[index]).copied().unwrap_or(0.0).max(least)
        });
        Self { weights, pick_rule: profile.picker, pool_first: profile.pool_first }
    }

    pub(crate) fn is_round_robin(&self) -> bool {
        self.pick_rule.kind == PickerKind::RoundRobin
    }

    pub(crate) fn score(&self, context: &ScoringContext<'_>) -> Vec<Scores> {
        let mut all = vec![Scores::default(); context.candidates.len()];
        let mut values = vec![0.0; all.len()];
        for (index, weight) in self.weights.iter().enumerate().filter(|(_, weight)| **weight > 0.0) {
            SCORERS[index](context, &mut values);
            for (scores, value) in all.iter_mut().zip(&values) {
                scores.total += weight * value;
                scores.by_scorer[index] = *value as f32;
            }
        }
        for (scores, _) in all.iter_mut().zip(context.candidates).filter(|(_, candidate)| candidate.replica.stale) {
            scores.total *= STALE_FACTOR;
        }
        all
    }

    pub(crate) fn pick(
        &self,
        candidates: &[Candidate<'_>],
        scores: &[Scores],
        count: usize,
        rng: &mut Rng,
    ) -> Vec<usize> {
        pick_rules::pick(self.pick_rule, candidates, scores, count, rng)
    }
}
