//! The cheapest set of replicas that does some amount of work, by branch and bound.

use std::cmp::Reverse;

use crate::placement::{Footprint, pack};

/// Bounds the work of a search. When it is used up, the best mix so far is returned.
const SEARCH_BUDGET: usize = 2_000_000;
const EPSILON: f64 = 1e-9;

/// One profile in one pool.
#[derive(Debug, Clone)]
pub(crate) struct ReplicaKind {
    pub(crate) work: f64,
    pub(crate) cost: f64,
    pub(crate) footprint: Footprint,
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Mix {
    /// The number of replicas of each kind.
    pub(crate) counts: Vec<u32>,
    /// Whether the mix does all the work. If not, it is the largest mix that was found to fit.
    pub(crate) is_enough: bool,
    /// The search finished within its budget, so it skipped no candidate for lack of time.
    pub(crate) is_proven: bool,
}

/// Finds the cheapest mix that does `work`. `free` is the size of each bin, such as a node's free GPUs of one kind.
pub(crate) fn cheapest(kinds: &[ReplicaKind], free: &[u32], work: f64, max_replicas: u32) -> Mix {
    let mut order = Vec::from_iter(0..kinds.len());
    let price = |index: usize| kinds[index].cost / kinds[index].work;
    order.sort_by(|a, b| price(*a).total_cmp(&price(*b)).then(kinds[*b].work.total_cmp(&kinds[*a].work)));
    let mut search = Search {
        kinds,
        free,
        alone: kinds.iter().map(|kind| kind.footprint.room(free)).collect(),
        counts: vec![0; kinds.len()],
        best: BestMix { lacking: work, cost: f64::INFINITY, counts: vec![0; kinds.len()] },
        budget_left: SEARCH_BUDGET,
    };
    search.descend(&order, work, 0.0, max_replicas);
    Mix { is_enough: search.best.lacking <= EPSILON, counts: search.best.counts, is_proven: search.budget_left > 0 }
}

struct Search<'a> {
    kinds: &'a [ReplicaKind],
    free: &'a [u32],
    /// For each kind, the number of replicas that would fit if no other kind were placed.
    alone: Vec<u32>,
    counts: Vec<u32>,
    best: BestMix,
    budget_left: usize,
}

/// The best mix that a search has found so far.
struct BestMix {
    /// The work that the mix leaves undone.
    lacking: f64,
    cost: f64,
    counts: Vec<u32>,
}

impl Search<'_> {
    /// Tries each count for the first kind in `rest`, and recurses into the others.
    fn descend(&mut self, rest: &[usize], lacking: f64, cost: f64, replicas_left: u32) {
        if self.improves(lacking, cost) {
            self.best = BestMix { lacking: lacking.max(0.0), cost, counts: self.counts.clone() };
        }
        let needs_more = lacking > EPSILON;
        if !needs_more {
            return;
        }
        let Some((&index, others)) = rest.split_first() else { return };
        let (least_lacking, least_cost) = self.bound(rest, lacking, replicas_left);
        if !self.improves(least_lacking, cost + least_cost) {
            return;
        }
        let ReplicaKind { work, cost: each, .. } = self.kinds[index];
        let useful = ((lacking - EPSILON) / work).ceil().min(replicas_left.into()) as u32;
        for count in (0..=self.max_that_fit(index, useful)).rev() {
            self.counts[index] = count;
            let share = f64::from(count);
            self.descend(others, lacking - share * work, cost + share * each, replicas_left - count);
            self.budget_left = self.budget_left.saturating_sub(rest.len());
            if self.budget_left == 0 {
                break;
            }
        }
        self.counts[index] = 0;
    }

    /// Whether a mix beats the best so far. Less undone work wins, and cost decides only between mixes that do all the
    /// work.
    fn improves(&self, lacking: f64, cost: f64) -> bool {
        let BestMix { lacking: best_lacking, cost: best_cost, .. } = self.best;
        if best_lacking > EPSILON {
            lacking < best_lacking - EPSILON || lacking <= EPSILON
        } else {
            lacking <= EPSILON && cost < best_cost - EPSILON
        }
    }

    /// Lower bounds on the undone work and on the added cost, assuming that replicas can be fractional and do not
    /// compete for GPUs.
    fn bound(&self, rest: &[usize], lacking: f64, replicas_left: u32) -> (f64, f64) {
        let mut left = lacking;
        let mut cost = 0.0_f64;
        let mut largest = 0.0_f64;
        for (kind, room) in rest.iter().map(|index| (&self.kinds[*index], f64::from(self.alone[*index]))) {
            let share = (left / kind.work).clamp(0.0, room);
            left -= share * kind.work;
            cost += share * kind.cost;
            largest = largest.max(kind.work);
        }
        (left.max(lacking - largest * f64::from(replicas_left)), cost)
    }

    /// Finds by bisection how many replicas of kind `index`, up to `useful`, fit beside those that are already chosen.
    fn max_that_fit(&mut self, index: usize, useful: u32) -> u32 {
        let mut fits = 0;
        let mut too_many = useful.min(self.alone[index]) + 1;
        if self.counts.iter().all(|count| *count == 0) {
            return too_many - 1;
        }
        let mut candidate = too_many - 1;
        while fits + 1 < too_many {
            self.counts[index] = candidate;
            let chosen = self.kinds.iter().map(|kind| &kind.footprint).zip(self.counts.iter().copied());
            let mut chosen = Vec::from_iter(chosen.filter(|(_, count)| *count > 0));
            // Pack the largest shards first, so that small shards can fill the gaps.
            chosen.sort_by_key(|(footprint, _)| Reverse((footprint.size, footprint.nodes)));
            if pack(&chosen, self.free) {
                fits = candidate
            } else {
                too_many = candidate
            }
            self.budget_left = self.budget_left.saturating_sub(self.free.len());
            candidate = fits.midpoint(too_many);
        }
        fits
    }
}
