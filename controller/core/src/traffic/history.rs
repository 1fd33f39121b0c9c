//! Traffic by time, team, band and model, as it is stored. The number of rows is bounded, whatever clients do.

use std::collections::{BTreeMap, HashSet};

use llmgw_tenancy::Millis;

use super::ErrorClass;

pub const MINUTE: Millis = 60_000;
const HOUR: Millis = 60 * MINUTE;
/// Finest first.
pub const RESOLUTIONS: [Resolution; 2] =
    [Resolution { step: MINUTE, kept_for: 26 * HOUR }, Resolution { step: 15 * MINUTE, kept_for: 8 * 24 * HOUR }];
/// The team or model name of a row that sums over all of them. No real name has a control character.
pub const ALL: &str = "\u{1}";
/// The team or model name of a row that sums over those that have no row of their own.
pub const OTHER: &str = "(other)";
/// The most rows by team and model in one time step. Beyond it, each team gets one row for its other models. Beyond
/// twice as many, further teams share one row.
const MAX_DETAILED_ROWS: usize = 1000;
/// The number of recent time steps whose series are remembered, in order to enforce `MAX_DETAILED_ROWS`.
const OPEN_STEPS: usize = 32;
/// This limit is reached only while the store is unavailable.
const MAX_UNSTORED_ROWS: usize = 50_000;
/// The upper bounds of a histogram's buckets, in milliseconds. The last bucket also holds all larger values.
const BOUNDS: [u32; BUCKETS] = [
    1, 10, 20, 35, 60, 100, 170, 300, 500, 850, 1500, 2500, 4000, 6500, 10_000, 17_000, 30_000, 60_000, 120_000,
    300_000,
];
pub const BUCKETS: usize = 20;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Resolution {
    pub step: Millis,
    pub kept_for: Millis,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Series {
    pub team: String,
    pub band: String,
    pub model: String,
}

/// Identifies a stored row. Keys sort by time, oldest first.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct RowKey {
    pub at: Millis,
    pub step: Millis,
    pub series: Series,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Histogram([i64; BUCKETS]);

impl Histogram {
    pub fn add(&mut self, millis: u32, count: i64) {
        let bucket = &mut self.0[BOUNDS.partition_point(|bound| *bound <= millis).min(BUCKETS - 1)];
        *bucket = bucket.saturating_add(count);
    }

    /// Estimates a quantile in milliseconds, by linear interpolation within its bucket.
    pub fn quantile(&self, quantile: f64) -> Option<f64> {
        let mut rank = self.0.iter().map(|count| *count as f64).sum::<f64>() * quantile;
        let mut lower = 0.0;
        for (count, upper) in self.0.iter().map(|count| *count as f64).zip(BOUNDS.map(f64::from)) {
            if count > 0.0 && rank <= count {
                return Some(if lower == 0.0 { 0.0 } else { lower + (upper - lower) * rank / count });
            }
            rank -= count;
            lower = upper;
        }
        None
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Sums {
    pub requests: i64,
    /// Answered within the SLO.
    pub goodput: i64,
    pub failed: i64,
    /// Refused because of overload, or because there was no replica.
    pub shed: i64,
    pub limited: i64,
    pub invalid: i64,
    pub prompt_tokens: i64,
    pub cached_tokens: i64,
    pub completion_tokens: i64,
    pub ttft: Histogram,
    pub queue: Histogram,
}

impl Sums {
    /// The names of [`Self::values`] that come before the two histograms.
    pub const COUNTERS: [&str; 9] = [
        "requests",
        "goodput",
        "failed",
        "shed",
        "limited",
        "invalid",
        "prompt_tokens",
        "cached_tokens",
        "completion_tokens",
    ];

    pub fn values(mut self) -> Vec<i64> {
        self.fields().map(|field| *field).collect()
    }

    pub fn add(&mut self, values: impl IntoIterator<Item = i64>) {
        for (field, value) in self.fields().zip(values) {
            *field = field.saturating_add(value);
        }
    }

    pub fn add_errors(&mut self, class: ErrorClass, count: i64) {
        let field = match class {
            ErrorClass::Failed => &mut self.failed,
            ErrorClass::Overloaded | ErrorClass::NoReplica => &mut self.shed,
            ErrorClass::Limited => &mut self.limited,
            ErrorClass::Invalid => &mut self.invalid,
        };
        *field = field.saturating_add(count);
    }

    /// The share of prompt tokens that came from an engine's cache.
    pub fn cache_hits(&self) -> Option<f64> {
        (self.prompt_tokens > 0).then(|| (self.cached_tokens as f64 / self.prompt_tokens as f64).min(1.0))
    }

    /// The requests that failed, were shed or hit a limit. Invalid requests are not counted.
    pub fn unserved(&self) -> i64 {
        self.failed.saturating_add(self.shed).saturating_add(self.limited)
    }

    fn fields(&mut self) -> impl Iterator<Item = &mut i64> {
        let Self {
            requests,
            goodput,
            failed,
            shed,
            limited,
            invalid,
            prompt_tokens,
            cached_tokens,
            completion_tokens,
            ttft,
            queue,
        } = self;
        let counters =
            [requests, goodput, failed, shed, limited, invalid, prompt_tokens, cached_tokens, completion_tokens];
        counters.into_iter().chain(&mut ttft.0).chain(&mut queue.0)
    }
}

/// Sums that have yet to be added to the store's.
#[derive(Debug, Default)]
pub struct Recorder {
    unstored: BTreeMap<RowKey, Sums>,
    /// The per-team series that each time step has, by the step's start and length.
    known: BTreeMap<(Millis, Millis), HashSet<Series>>,
}

impl Recorder {
    pub fn add(&mut self, at: Millis, series: &Series, sums: Sums) {
        for Resolution { step, .. } in RESOLUTIONS {
            let at = at - at.rem_euclid(step);
            let all_teams = Series { team: ALL.into(), ..series.clone() };
            let all_models = Series { model: ALL.into(), ..all_teams.clone() };
            for series in [self.within_bounds(at, step, series), all_teams, all_models] {
                self.add_row(RowKey { at, step, series }, sums);
            }
        }
    }

    /// Records that a gateway was reporting at this time, so that an absence of traffic is shown as zero and not as
    /// unknown.
    pub fn mark_watched(&mut self, at: Millis) {
        for Resolution { step, .. } in RESOLUTIONS {
            let series = Series { team: ALL.into(), band: String::new(), model: ALL.into() };
            self.add_row(RowKey { at: at - at.rem_euclid(step), step, series }, Sums::default());
        }
    }

    pub fn take(&mut self) -> BTreeMap<RowKey, Sums> {
        std::mem::take(&mut self.unstored)
    }

    /// Adds `sums` to a pending row. Also used to put back the rows that could not be written to the store.
    pub fn add_row(&mut self, key: RowKey, sums: Sums) {
        self.unstored.entry(key).or_default().add(sums.values());
        if self.unstored.len() > MAX_UNSTORED_ROWS {
            self.unstored.pop_first();
        }
    }

    fn within_bounds(&mut self, at: Millis, step: Millis, wanted: &Series) -> Series {
        if self.known.len() > OPEN_STEPS {
            self.known.pop_first();
        }
        let known = self.known.entry((at, step)).or_default();
        let mut series = wanted.clone();
        if known.len() >= MAX_DETAILED_ROWS && !known.contains(&series) {
            series.model = OTHER.into();
        }
        if known.len() >= 2 * MAX_DETAILED_ROWS && !known.contains(&series) {
            series.team = OTHER.into();
        }
        known.insert(series.clone());
        series
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_thousand_teams_on_many_models_take_bounded_rows_and_each_keeps_its_total() {
        let mut recorder = Recorder::default();
        for number in 0..10_000 {
            let series =
                Series { team: (number % 1000).to_string(), band: "b".into(), model: (number / 50).to_string() };
            recorder.add(0, &series, Sums { requests: 1, ..Sums::default() });
        }
        let rows = Vec::from_iter(recorder.take().into_iter().filter(|(key, _)| key.step == MINUTE));
        assert_eq!(rows.len(), 2000 + 200 + 1);
        let requests = |team: &str, is_wanted: fn(&str) -> bool| {
            let own = rows.iter().filter(|(key, _)| key.series.team == team && is_wanted(&key.series.model));
            own.map(|(_, sums)| sums.requests).sum::<i64>()
        };
        assert_eq!((requests("0", |_| true), requests("999", |_| true)), (10, 10));
        assert_eq!((requests(ALL, |model| model == "7"), requests(ALL, |model| model == ALL)), (50, 10_000));
    }

    #[test]
    fn a_quantile_lies_in_its_bucket() {
        let mut histogram = Histogram::default();
        assert_eq!(histogram.quantile(0.5), None);
        histogram.add(0, 90);
        histogram.add(2000, 10);
        assert_eq!((histogram.quantile(0.5), histogram.quantile(0.95)), (Some(0.0), Some(2000.0)));
    }
}
