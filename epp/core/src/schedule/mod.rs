//! Where a request goes: score the candidates that passed the filters, then pick.

mod scorers;

use fastrand::Rng;
use llmgw_config::{
    Settings,
    settings::{self, PickerKind},
};
pub use scorers::SCORER_NAMES;

use self::scorers::SCORERS;
use crate::replica::Replica;

/// What remains of the score of a replica whose metrics cannot be read.
const STALE_FACTOR: f64 = 0.9;
/// The least weight of `inflight` in any profile, so that no pick rests on scrapes alone.
const LEAST_INFLIGHT_WEIGHT: f64 = 0.1;

/// One replica's result in one pick.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Scores {
    pub total: f64,
    by_scorer: [Option<f32>; SCORER_NAMES.len()],
}

impl Scores {
    pub fn by_scorer(&self) -> impl Iterator<Item = (&'static str, f32)> {
        SCORER_NAMES.iter().zip(self.by_scorer).filter_map(|(name, value)| Some((*name, value?)))
    }
}

/// What a scorer may look at.
pub(crate) struct Field<'a> {
    pub(crate) candidates: &'a [&'a Replica],
    pub(crate) settings: &'a Settings,
    pub(crate) pickers: u32,
}

impl Field<'_> {
    /// A stale replica gets the worst fresh rating: it must neither attract traffic nor be shut out.
    fn rate_by_scrape(&self, scores: &mut [f64], rate: impl Fn(&Replica) -> f64) {
        let mut worst_fresh: f64 = 1.0;
        for (score, replica) in scores.iter_mut().zip(self.candidates) {
            *score = rate(replica);
            worst_fresh = if replica.stale { worst_fresh } else { worst_fresh.min(*score) };
        }
        for (score, _) in scores.iter_mut().zip(self.candidates).filter(|(_, replica)| replica.stale) {
            *score = score.min(worst_fresh);
        }
    }

    /// 1 for no burden, and 0 for the heaviest.
    fn rate_against_worst(&self, scores: &mut [f64], burden: impl Fn(&Replica) -> f64) {
        scores.iter_mut().zip(self.candidates).for_each(|(score, replica)| *score = burden(replica));
        let worst = scores.iter().copied().fold(f64::MIN_POSITIVE, f64::max);
        scores.iter_mut().for_each(|score| *score = 1.0 - *score / worst);
    }
}

/// A routing profile, ready to use.
#[derive(Debug)]
pub(crate) struct Profile {
    weights: [f64; SCORER_NAMES.len()],
    picker: PickerKind,
}

impl Profile {
    pub(crate) fn new(profile: &settings::Profile) -> Self {
        let weights = std::array::from_fn(|index| {
            let least = if SCORER_NAMES[index] == "inflight" { LEAST_INFLIGHT_WEIGHT } else { 0.0 };
            profile.scorers.get(SCORER_NAMES[index]).copied().unwrap_or(0.0).max(least)
        });
        Self { weights, picker: profile.picker }
    }

    pub(crate) fn score(&self, field: &Field<'_>) -> Vec<Scores> {
        let mut all = vec![Scores::default(); field.candidates.len()];
        let mut values = vec![0.0; all.len()];
        for (index, weight) in self.weights.iter().enumerate().filter(|(_, weight)| **weight > 0.0) {
            SCORERS[index](field, &mut values);
            for (scores, value) in all.iter_mut().zip(&values) {
                scores.total += weight * value;
                scores.by_scorer[index] = Some(*value as f32);
            }
        }
        for (scores, _) in all.iter_mut().zip(field.candidates).filter(|(_, replica)| replica.stale) {
            scores.total *= STALE_FACTOR;
        }
        all
    }

    /// Up to `count` positions in `scores`: the choice, then its backups.
    pub(crate) fn pick(&self, scores: &[Scores], count: usize, rng: &mut Rng) -> Vec<usize> {
        let PickerKind::MaxScore = self.picker;
        // Starting anywhere breaks ties at random.
        let start = rng.usize(..scores.len().max(1));
        let mut order = Vec::with_capacity(count);
        while order.len() < count {
            let unused = (start..scores.len()).chain(0..start).filter(|index| !order.contains(index));
            let Some(best) = unused.max_by(|a, b| scores[*a].total.total_cmp(&scores[*b].total)) else { break };
            order.push(best);
        }
        order
    }
}
