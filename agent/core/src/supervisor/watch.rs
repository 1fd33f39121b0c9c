//! Whether an engine still works. A hung one answers its health check, so it is judged by tokens.

use std::time::Duration;

use llmgw_fleet::{Time, scrape::EngineStats};

use super::Question;

const READINESS_INTERVAL: Duration = Duration::from_millis(200);
/// One lost answer may be the agent's own fault, as when its machine was suspended.
const LEAST_UNANSWERED: u32 = 2;
/// An engine that is doubted gets this fraction of the usual time.
const DOUBT_DIVISOR: u32 = 6;

#[derive(Debug)]
pub(super) struct Watch {
    asking: Option<Question>,
    next_at: Time,
    progress_at: Time,
    stats: Option<EngineStats>,
    unanswered: u32,
    doubted_at: Option<Time>,
}

impl Watch {
    pub(super) fn new(now: Time) -> Self {
        Self { asking: None, next_at: now, progress_at: now, stats: None, unanswered: 0, doubted_at: None }
    }

    pub(super) fn doubt(&mut self, now: Time) {
        (self.doubted_at, self.next_at, self.progress_at) = (Some(now), now, now);
    }

    fn limit(&self, stall_timeout: Duration, now: Time) -> Duration {
        if self.doubted_at.is_some_and(|since| now < since + stall_timeout) {
            stall_timeout / DOUBT_DIVISOR
        } else {
            stall_timeout
        }
    }

    /// With how long to wait for a token. An engine that is visibly at work is not asked for one.
    pub(super) fn next_question(
        &mut self,
        is_loading: bool,
        stall_timeout: Duration,
        now: Time,
    ) -> Option<(Question, Duration)> {
        if self.asking.is_some() || now < self.next_at {
            return None;
        }
        let third = self.limit(stall_timeout, now) / 3;
        let asked = match now >= self.progress_at + third {
            // The first request may have kernels compiled for it.
            _ if is_loading => (Question::Readiness, stall_timeout),
            true => (Question::Token, third),
            false => (Question::Progress, Duration::ZERO),
        };
        self.asking = Some(asked.0);
        Some(asked)
    }

    /// If it has stalled, returns the limit that it has passed.
    pub(super) fn answered(
        &mut self,
        has_answered: bool,
        stats: Option<EngineStats>,
        stall_timeout: Duration,
        now: Time,
    ) -> Option<Duration> {
        let (question, limit) = (self.asking.take(), self.limit(stall_timeout, now));
        let is_loading = question == Some(Question::Readiness);
        self.next_at = now + if is_loading && !has_answered { READINESS_INTERVAL } else { limit / 12 };
        let has_moved = self.stats.zip(stats).is_some_and(|(old, new)| new.has_moved_since(&old));
        self.stats = stats.or(self.stats);
        if has_answered || has_moved || is_loading {
            (self.progress_at, self.unanswered) = (now, 0);
        } else if question == Some(Question::Token) {
            self.unanswered += 1;
        }
        (self.unanswered >= LEAST_UNANSWERED && now >= self.progress_at + limit).then_some(limit)
    }
}
