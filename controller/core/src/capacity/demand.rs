//! When a model should have more replicas, or fewer.
//!
//! Pickers report load as open sequences. That count rises faster than the request rate, because a fuller batch is
//! slower, so a fleet that was sized by it would oscillate. If there is a benchmark, its curve converts sequences back
//! into a request rate. Otherwise, the time per token shows how much of the count is due to the slowdown. Real requests
//! differ from a benchmark's, so a safety margin grows when responses miss the SLO although there should be enough
//! replicas.

use std::{collections::VecDeque, time::Duration};

use llmgw_fleet::{Load, Time};

use crate::Scaling;

/// A replica is removed only if the rest have this much headroom, so that noise does not bring it back.
const HEADROOM: f64 = 1.05;
/// The headroom grows by this much whenever a removed replica is needed again within a few cooldowns.
const HEADROOM_STEP: f64 = 0.05;
const MAX_ADDED_HEADROOM: f64 = 0.15;
const COOLDOWNS_TO_STAY_GONE: u32 = 6;
const ADDED_HEADROOM_HALF_LIFE: Duration = Duration::from_secs(12 * 3600);
/// Some requests miss the SLO on any fleet, so the margin for SLO misses is capped.
const MAX_MARGIN: f64 = 1.5;
/// Over this time, the margin changes by the difference between the SLO miss rate and its target. A faster change would
/// not leave new replicas time to start and take effect.
const MARGIN_TIME: Duration = Duration::from_secs(600);
/// Caps how far the SLO miss rate counts as above its target, so that a burst of misses has a bounded effect.
const MAX_EXCESS: f64 = 0.2;
/// Caps the ratio of the observed time per token to an idle engine's. A higher ratio means that the baseline is wrong.
const MAX_SLOWDOWN: f64 = 5.0;
const MAX_PEAKS: u32 = 256;

/// The work that a replica does at each load.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct ThroughputCurve {
    /// The number of sequences that saturate the replica.
    pub(crate) full: f64,
    /// Points of (sequences, work), increasing in both.
    pub(crate) curve: Vec<(f64, f64)>,
}

impl ThroughputCurve {
    /// The curve of a replica without a benchmark, whose work is counted in sequences.
    pub(crate) fn direct(full: f64) -> Self {
        Self { full, curve: vec![(full, full)] }
    }

    /// The work at a fraction `fill` of saturation. Above 1, the sequences that must queue count in full.
    pub(crate) fn work_at(&self, fill: f64) -> f64 {
        let sequences = fill.min(1.0) * self.full;
        let overload = fill.max(1.0);
        let mut previous_load = 0.0_f64;
        let mut previous_work = 0.0_f64;
        for &(load, work) in &self.curve {
            if load >= sequences {
                let increase = (work - previous_work) * (sequences - previous_load) / (load - previous_load);
                return (previous_work + increase) * overload;
            }
            previous_load = load;
            previous_work = work;
        }
        previous_work * overload
    }
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Advice {
    Stay,
    /// Scale up to this capacity.
    Grow(f64),
    /// Scale down to no less than this capacity.
    Shrink(f64),
    /// The model is idle, so scale down to the minimum.
    Idle,
}

/// The time per output token of streamed responses, in seconds.
#[derive(Debug, Clone, Copy)]
pub(crate) struct TokenLatency {
    pub(crate) mean: f64,
    /// The time per token on an otherwise idle engine.
    pub(crate) unloaded: f64,
}

/// A model's recent load, from which the autoscaler tells when to scale.
#[derive(Debug)]
pub(crate) struct Demand {
    /// The capacity that the load needs, on average over the window.
    need: f64,
    /// The peaks of `need` within the scale-down cooldown, each later and lower than the one before. The first is the
    /// maximum.
    peaks: VecDeque<(Time, f64)>,
    margin: f64,
    /// The load, averaged over the window.
    recent: Load,
    seen_at: Time,
    calibrated_at: Time,
    last_request_at: Time,
    grown_at: Option<Time>,
    /// The time of the last scale-down, unless the model has scaled up since.
    shrunk_at: Option<Time>,
    added_headroom: f64,
    reviewed_at: Time,
    /// The time since which the load has been fully reported. A scale-down waits for one cooldown after it.
    watched_since: Time,
}

impl Demand {
    pub(crate) fn new(now: Time) -> Self {
        Self {
            need: 0.0,
            peaks: VecDeque::new(),
            margin: 1.0,
            recent: Load::default(),
            seen_at: now,
            calibrated_at: now,
            last_request_at: now,
            grown_at: None,
            shrunk_at: None,
            added_headroom: 0.0,
            reviewed_at: now,
            watched_since: now,
        }
    }

    pub(crate) fn note_requests(&mut self, now: Time) {
        self.last_request_at = now;
    }

    pub(crate) fn note_grown(&mut self, scaling: &Scaling, now: Time) {
        self.grown_at = Some(now);
        let shrunk_at = self.shrunk_at.take();
        if shrunk_at.is_some_and(|at| now < at + scaling.scale_down_cooldown * COOLDOWNS_TO_STAY_GONE) {
            self.added_headroom = (self.added_headroom + HEADROOM_STEP).min(MAX_ADDED_HEADROOM);
        }
    }

    pub(crate) fn note_shrunk(&mut self, now: Time) {
        self.shrunk_at = Some(now);
    }

    /// Whether it is time to look for a cheaper mix. Returns true at most once in each scale-down cooldown.
    pub(crate) fn is_time_to_review(&mut self, scaling: &Scaling, now: Time) -> bool {
        let is_due = now >= self.reviewed_at + scaling.scale_down_cooldown;
        if is_due {
            self.reviewed_at = now;
        }
        is_due
    }

    /// Restarts the cooldown, because some of the load may not have been reported.
    pub(crate) fn note_uncertain_load(&mut self, now: Time) {
        self.watched_since = now;
        self.last_request_at = now;
    }

    /// Adds the current load, `work`, to the moving average and to the peaks.
    pub(crate) fn observe(&mut self, work: f64, scaling: &Scaling, now: Time) {
        let elapsed = now.saturating_sub(self.seen_at);
        self.seen_at = now;
        self.need += (work * self.margin / scaling.target_utilization - self.need) * weight(elapsed, scaling);
        self.added_headroom *= 0.5_f64.powf(elapsed.div_duration_f64(ADDED_HEADROOM_HALF_LIFE));
        while self.peaks.pop_back_if(|(_, peak)| *peak <= self.need).is_some() {}
        let grain: Duration = scaling.scale_down_cooldown / MAX_PEAKS;
        if self.peaks.back().is_none_or(|(at, _)| now >= *at + grain) {
            self.peaks.push_back((now, self.need));
        }
        while self.peaks.pop_front_if(|(at, _)| now > *at + scaling.scale_down_cooldown).is_some() {}
    }

    /// Adjusts the margin to the recent SLO miss rate. `capacity` is that of the ready replicas.
    pub(crate) fn calibrate(&mut self, load: Load, capacity: f64, scaling: &Scaling, now: Time) {
        let elapsed = now.saturating_sub(self.calibrated_at);
        self.calibrated_at = now;
        let recent = &mut self.recent;
        for (mean, latest) in [
            (&mut recent.answers, load.answers),
            (&mut recent.misses, load.misses),
            (&mut recent.streamed_tokens, load.streamed_tokens),
            (&mut recent.streaming_seconds, load.streaming_seconds),
            (&mut recent.unloaded_seconds, load.unloaded_seconds),
        ] {
            *mean += (latest - *mean) * weight(elapsed, scaling);
        }
        let has_evidence = recent.answers * scaling.window.as_secs_f64() >= 1.0;
        let miss_rate = if has_evidence { recent.misses / recent.answers } else { 0.0 };
        let excess = miss_rate - (1.0 - scaling.target_attainment);
        // SLO misses do not raise the margin while more replicas are needed anyway.
        let excess = excess.min(if self.need <= capacity { MAX_EXCESS } else { 0.0 });
        self.margin = (self.margin + excess * elapsed.div_duration_f64(MARGIN_TIME)).clamp(1.0, MAX_MARGIN);
    }

    /// `None` while too little is streamed to tell.
    pub(crate) fn token_latency(&self) -> Option<TokenLatency> {
        let Load { streamed_tokens, streaming_seconds, unloaded_seconds, .. } = self.recent;
        (streamed_tokens >= 1.0 && streaming_seconds > 0.0).then(|| TokenLatency {
            mean: streaming_seconds / streamed_tokens,
            unloaded: unloaded_seconds.max(streaming_seconds / MAX_SLOWDOWN).min(streaming_seconds) / streamed_tokens,
        })
    }

    /// Says whether to scale. `capacity` covers all wanted replicas that are not ejected, even those that have not
    /// started.
    pub(crate) fn advise(&self, capacity: f64, scaling: &Scaling, now: Time) -> Advice {
        let has_cooled = |cooldown| self.grown_at.is_none_or(|at| now >= at + cooldown);
        let cooldown = scaling.scale_down_cooldown;
        if now >= self.last_request_at + scaling.idle_timeout.unwrap_or(cooldown) {
            Advice::Idle
        } else if self.need > capacity {
            if has_cooled(scaling.scale_up_cooldown) { Advice::Grow(self.need) } else { Advice::Stay }
        } else if has_cooled(cooldown) && now >= self.watched_since + cooldown {
            Advice::Shrink(self.peaks.front().map_or(self.need, |(_, peak)| *peak) * (HEADROOM + self.added_headroom))
        } else {
            Advice::Stay
        }
    }
}

/// The weight of the latest value in an exponential moving average over the window.
fn weight(elapsed: Duration, scaling: &Scaling) -> f64 {
    1.0 - (-2.0 * elapsed.div_duration_f64(scaling.window)).exp()
}
