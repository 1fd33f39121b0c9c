//! When a model should have more replicas, or fewer.
//!
//! Pickers count open sequences. Those rise faster than the requests behind them, since a fuller batch is slower, and
//! a fleet that was sized by them would swing. So where there is a benchmark, its curve turns them back into requests.

use std::{collections::VecDeque, time::Duration};

use llmgw_fleet::Time;

use crate::Scaling;

/// A replica goes only if the rest have this much to spare, so that noise does not bring it back.
const SPARE: f64 = 1.05;
const MAX_PEAKS: u32 = 256;

/// The work that a replica does at each load.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Gearing {
    /// The sequences that fill it.
    pub(crate) full: f64,
    /// Work by sequences, rising in both.
    pub(crate) curve: Vec<(f64, f64)>,
}

impl Gearing {
    /// Its work is counted in sequences.
    pub(crate) fn direct(full: f64) -> Self {
        Self { full, curve: vec![(full, full)] }
    }

    /// Beyond 1, the sequences that must queue count in full.
    pub(crate) fn work_at(&self, fill: f64) -> f64 {
        let (sequences, mut before) = (fill.min(1.0) * self.full, (0.0, 0.0));
        for &(load, work) in &self.curve {
            if load >= sequences {
                return (before.1 + (work - before.1) * (sequences - before.0) / (load - before.0)) * fill.max(1.0);
            }
            before = (load, work);
        }
        before.1 * fill.max(1.0)
    }
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Advice {
    Stay,
    /// To this capacity.
    Grow(f64),
    /// To no less than this.
    Shrink(f64),
    /// To the minimum.
    Rest,
}

#[derive(Debug)]
pub(crate) struct Demand {
    /// The capacity that the load needs, on average over the window.
    need: f64,
    /// Of `need` within the cooldown, each later and lower than the one before.
    peaks: VecDeque<(Time, f64)>,
    seen_at: Time,
    asked_at: Time,
    grown_at: Option<Time>,
    /// Nothing is known of the load before this.
    watched_since: Time,
}

impl Demand {
    pub(crate) fn new(now: Time) -> Self {
        Self { need: 0.0, peaks: VecDeque::new(), seen_at: now, asked_at: now, grown_at: None, watched_since: now }
    }

    pub(crate) fn note_asked(&mut self, now: Time) {
        self.asked_at = now;
    }

    pub(crate) fn note_grown(&mut self, now: Time) {
        self.grown_at = Some(now);
    }

    /// Some of the load may be out of sight, so the cooldown begins again.
    pub(crate) fn note_doubt(&mut self, now: Time) {
        (self.watched_since, self.asked_at) = (now, now);
    }

    /// `work` is what is asked for now.
    pub(crate) fn observe(&mut self, work: f64, scaling: &Scaling, now: Time) {
        let elapsed = now.saturating_sub(std::mem::replace(&mut self.seen_at, now));
        let weight = 1.0 - (-2.0 * elapsed.div_duration_f64(scaling.window)).exp();
        self.need += (work / scaling.target_utilization - self.need) * weight;
        while self.peaks.pop_back_if(|(_, peak)| *peak <= self.need).is_some() {}
        let grain: Duration = scaling.scale_down_cooldown / MAX_PEAKS;
        if self.peaks.back().is_none_or(|(at, _)| now >= *at + grain) {
            self.peaks.push_back((now, self.need));
        }
        while self.peaks.pop_front_if(|(at, _)| now > *at + scaling.scale_down_cooldown).is_some() {}
    }

    /// `capacity` is that of the replicas that are wanted, started or not.
    pub(crate) fn advise(&self, capacity: f64, scaling: &Scaling, now: Time) -> Advice {
        let has_cooled = |cooldown| self.grown_at.is_none_or(|at| now >= at + cooldown);
        let cooldown = scaling.scale_down_cooldown;
        if now >= self.asked_at + scaling.idle_timeout.unwrap_or(cooldown) {
            Advice::Rest
        } else if self.need > capacity {
            if has_cooled(scaling.scale_up_cooldown) { Advice::Grow(self.need) } else { Advice::Stay }
        } else if has_cooled(cooldown) && now >= self.watched_since + cooldown {
            Advice::Shrink(self.peaks.front().map_or(self.need, |(_, peak)| *peak) * SPARE)
        } else {
            Advice::Stay
        }
    }
}
