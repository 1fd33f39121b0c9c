//! Which replicas to add or remove. Each step leads towards the cheapest mix, without restarting what already runs.

/// Running replicas are swapped for the ideal mix only if that saves more than this share of the cost.
const MIN_SWAP_SAVING: f64 = 0.2;

/// The number of replicas of each profile, highest priority first.
pub(crate) type Counts = Vec<u32>;

/// What the hardware offers a model. Each field is indexed by profile.
pub(crate) struct MixOptions {
    pub(crate) work: Vec<f64>,
    /// The cost of one replica. It is infinite if the profile has no room, or is the model's only profile.
    pub(crate) cost: Vec<f64>,
    /// The cheapest mix that fits on the hardware, or else the largest.
    pub(crate) ideal: Counts,
}

impl MixOptions {
    pub(crate) fn grow(&self, mix: &mut Counts, need: f64, max_replicas: u32) {
        while total(mix) < max_replicas && weighted_sum(mix, &self.work) < need {
            if !self.add(mix) {
                break;
            }
        }
    }

    pub(crate) fn shrink(&self, mix: &mut Counts, placed: &Counts, need: f64, min_replicas: u32) {
        while total(mix) > min_replicas {
            let spare = weighted_sum(mix, &self.work) - need;
            if !self.remove(mix, placed, spare) {
                break;
            }
        }
    }

    pub(crate) fn resize(&self, mix: &mut Counts, placed: &Counts, count: u32) {
        while total(mix) < count {
            if !self.add(mix) {
                break;
            }
        }
        while total(mix) > count {
            if !self.remove(mix, placed, f64::INFINITY) {
                break;
            }
        }
    }

    /// Returns the replicas to add if the ideal mix is much cheaper. Those that they replace are removed after the next
    /// cooldown.
    pub(crate) fn swap(&self, mix: &Counts, need: f64, min_replicas: u32) -> Option<Counts> {
        let is_allowed = total(&self.ideal) >= min_replicas && weighted_sum(&self.ideal, &self.work) >= need;
        let saves = weighted_sum(&self.ideal, &self.cost) < weighted_sum(mix, &self.cost) * (1.0 - MIN_SWAP_SAVING);
        (is_allowed && saves)
            .then(|| self.ideal.iter().zip(mix).map(|(ideal, own)| ideal.saturating_sub(*own)).collect())
    }

    /// Adds a replica that the ideal mix has, or else the one that would be cheapest if there were room.
    fn add(&self, mix: &mut Counts) -> bool {
        let best = least(0..mix.len(), |profile| (mix[profile] >= self.ideal[profile], self.price(profile)));
        let Some(best) = best else { return false };
        mix[best] += 1;
        true
    }

    /// Removes a replica that was never placed, or else the most expensive one that the ideal mix lacks. Its work must
    /// not exceed `spare`.
    fn remove(&self, mix: &mut Counts, placed: &Counts, spare: f64) -> bool {
        let is_needless = |own: usize| mix[own] > self.ideal[own].min(placed[own]);
        let can_go = (0..mix.len()).rev().filter(|own| self.work[*own] <= spare && mix[*own] > 0);
        // When scaling down by load, keep the placed replicas that the ideal mix has. Otherwise a swap could lose its
        // new, cheap replicas instead of the ones that they replace.
        let can_go = can_go.filter(|own| is_needless(*own) || spare.is_infinite());
        let worst = least(can_go, |own| (mix[own] <= placed[own], !is_needless(own), -self.price(own)));
        let Some(worst) = worst else { return false };
        mix[worst] -= 1;
        true
    }

    fn price(&self, profile: usize) -> f64 {
        self.cost[profile] / self.work[profile]
    }
}

pub(crate) fn total(counts: &Counts) -> u32 {
    counts.iter().sum()
}

pub(crate) fn weighted_sum(counts: &Counts, each: &[f64]) -> f64 {
    counts.iter().zip(each).filter(|(count, _)| **count > 0).map(|(count, each)| f64::from(*count) * each).sum()
}

/// The profile with the lowest rank, and the first one in a tie.
fn least<K: PartialOrd>(profiles: impl Iterator<Item = usize>, rank: impl Fn(usize) -> K) -> Option<usize> {
    profiles.reduce(|best, other| if rank(other) < rank(best) { other } else { best })
}
