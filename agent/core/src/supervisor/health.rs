//! Detects a stalled engine. A hung engine still answers its health route, so the test is whether it produces tokens.

use std::time::Duration;

use llmgw_fleet::{Time, scrape::EngineStats};

use super::ProbeKind;

const READINESS_INTERVAL: Duration = Duration::from_millis(200);
/// One lost answer may be the agent's own fault, as when its machine was suspended.
const MIN_UNANSWERED: u32 = 2;
/// After `Command::Suspect`, the stall timeout is divided by this.
const SUSPECT_DIVISOR: u32 = 6;

/// Schedules an engine's probes, and tracks when it last made progress.
#[derive(Debug)]
pub(super) struct HealthCheck {
    in_flight: Option<ProbeKind>,
    next_at: Time,
    progress_at: Time,
    stats: Option<EngineStats>,
    unanswered: u32,
    suspected_at: Option<Time>,
}

impl HealthCheck {
    pub(super) fn new(now: Time) -> Self {
        Self { in_flight: None, next_at: now, progress_at: now, stats: None, unanswered: 0, suspected_at: None }
    }

    pub(super) fn suspect(&mut self, now: Time) {
        self.suspected_at = Some(now);
        self.next_at = now;
        self.progress_at = now;
    }

    fn limit(&self, stall_timeout: Duration, now: Time) -> Duration {
        if self.suspected_at.is_some_and(|since| now < since + stall_timeout) {
            stall_timeout / SUSPECT_DIVISOR
        } else {
            stall_timeout
        }
    }

    /// Returns the probe that is due, and its timeout. An engine whose metrics show progress is not asked for a token.
    pub(super) fn next_probe(
        &mut self,
        is_loading: bool,
        stall_timeout: Duration,
        now: Time,
    ) -> Option<(ProbeKind, Duration)> {
        if self.in_flight.is_some() || now < self.next_at {
            return None;
        }
        let third = self.limit(stall_timeout, now) / 3;
        let (kind, timeout) = if is_loading {
            // The first request may have to wait for kernels to be compiled.
            (ProbeKind::Readiness, stall_timeout)
        } else if now >= self.progress_at + third {
            (ProbeKind::Token, third)
        } else {
            (ProbeKind::Progress, Duration::ZERO)
        };
        self.in_flight = Some(kind);
        Some((kind, timeout))
    }

    /// Records a probe's result. If the engine has stalled, returns the time limit that it exceeded.
    pub(super) fn record_result(
        &mut self,
        has_answered: bool,
        stats: Option<EngineStats>,
        stall_timeout: Duration,
        now: Time,
    ) -> Option<Duration> {
        let kind = self.in_flight.take();
        let limit = self.limit(stall_timeout, now);
        let is_loading = kind == Some(ProbeKind::Readiness);
        self.next_at = now + if is_loading && !has_answered { READINESS_INTERVAL } else { limit / 12 };
        let has_moved = self.stats.zip(stats).is_some_and(|(old, new)| new.has_moved_since(&old));
        self.stats = stats.or(self.stats);
        if has_answered || has_moved || is_loading {
            self.progress_at = now;
            self.unanswered = 0;
        } else if kind == Some(ProbeKind::Token) {
            self.unanswered += 1;
        }
        (self.unanswered >= MIN_UNANSWERED && now >= self.progress_at + limit).then_some(limit)
    }
}
