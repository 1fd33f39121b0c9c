//! A replica's health: its circuit breaker, its backoff after refusals, and the results of its probes.

use std::time::Duration;

use llmgw_config::settings::Routing;

use crate::Time;

const FIRST_BACKOFF: Duration = Duration::from_millis(250);
const MAX_BACKOFF: Duration = Duration::from_secs(4);

/// A replica's health, ordered from best to worst.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum HealthStatus {
    Healthy,
    /// The replica has just refused a request.
    Busy,
    /// The replica gets requests only when no other replica is available.
    Ejected,
}

/// Whether the engine at a replica's address is the expected one. Ports and pod addresses are reused, and routes can be
/// out of date.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum EngineIdentity {
    /// The engine has not listed its models yet, or reports no start time by which to recognise it later.
    #[default]
    Unknown,
    Own {
        start_time: u64,
    },
    OtherModel,
}

/// Everything that decides a replica's [`HealthStatus`].
#[derive(Debug, Default)]
pub(crate) struct Health {
    pub(crate) identity: EngineIdentity,
    /// The replica's probe is failing.
    down: bool,
    /// The engine has requests but makes no progress.
    stalled: bool,
    faults_in_a_row: u32,
    canary: CanaryState,
    breaker: Option<OpenBreaker>,
    backoff: Duration,
    busy_until: Time,
    /// A trial request has been sent to see whether the replica still refuses requests.
    busy_trial: bool,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
enum CanaryState {
    #[default]
    Unneeded,
    Wanted,
    Sent,
}

#[derive(Debug)]
struct OpenBreaker {
    until: Time,
    cooldown: Duration,
    on_trial: bool,
}

impl Health {
    pub(crate) fn status(&self, now: Time) -> HealthStatus {
        let is_cooling_down = self.breaker.as_ref().is_some_and(|breaker| now < breaker.until);
        if self.down || self.stalled || is_cooling_down || self.identity == EngineIdentity::OtherModel {
            HealthStatus::Ejected
        } else if now < self.busy_until {
            HealthStatus::Busy
        } else {
            HealthStatus::Healthy
        }
    }

    /// Why the replica is ejected or on trial.
    pub(crate) fn ejection_reason(&self) -> Option<&'static str> {
        [
            (self.identity == EngineIdentity::OtherModel, "another model's engine has its address"),
            (self.down, "its health check fails"),
            (self.stalled, "it holds work and produces no tokens"),
            (self.breaker.is_some(), "requests to it fail"),
        ]
        .into_iter()
        .find_map(|(applies, reason)| applies.then_some(reason))
    }

    /// When the backoff or cooldown ends, if one is running.
    pub(crate) fn next_change(&self, now: Time) -> Option<Time> {
        let until = self.busy_until.max(self.breaker.as_ref().map_or(Time::ZERO, |breaker| breaker.until));
        (until > now).then_some(until)
    }

    /// Records a dispatch. Until the replica answers again, it gets one trial request for each backoff or cooldown.
    pub(crate) fn dispatched(&mut self, now: Time) {
        if !self.backoff.is_zero() && now >= self.busy_until {
            self.busy_until = now + self.backoff;
            self.busy_trial = true;
        }
        if let Some(breaker) = self.breaker.as_mut().filter(|breaker| now >= breaker.until) {
            breaker.until = now + breaker.cooldown;
            breaker.on_trial = true;
        }
    }

    /// Records that the replica has begun a successful response.
    pub(crate) fn responded(&mut self) {
        self.backoff = Duration::ZERO;
        self.busy_until = Time::ZERO;
        self.stalled = false;
        self.breaker.take_if(|breaker| breaker.on_trial);
    }

    pub(crate) fn completed(&mut self) {
        self.faults_in_a_row = 0;
    }

    /// Records a request that showed nothing about health. If the breaker is on trial, the next trial may start after a
    /// short backoff instead of a full cooldown.
    pub(crate) fn inconclusive(&mut self, now: Time) {
        if let Some(breaker) = self.breaker.as_mut().filter(|breaker| breaker.on_trial) {
            breaker.until = breaker.until.min(now + FIRST_BACKOFF);
        }
    }

    pub(crate) fn turned_away(&mut self, now: Time) {
        // Requests that were in flight together count as one refusal.
        if std::mem::take(&mut self.busy_trial) || now >= self.busy_until {
            self.backoff = (self.backoff * 2).clamp(FIRST_BACKOFF, MAX_BACKOFF);
            self.busy_until = now + self.backoff;
        }
    }

    /// Records a failure that the request itself may have caused. Enough such failures trigger a canary, which decides
    /// whether the replica is broken.
    pub(crate) fn suspect(&mut self, routing: &Routing) {
        if self.count_fault(routing) && self.canary == CanaryState::Unneeded {
            self.canary = CanaryState::Wanted;
        }
    }

    /// Records that no connection to the replica could be made.
    pub(crate) fn unreachable(&mut self, routing: &Routing, now: Time) {
        self.turned_away(now);
        if self.count_fault(routing) {
            self.open_breaker(routing, now);
        }
    }

    /// Returns whether a canary is to be sent now.
    pub(crate) fn begin_canary(&mut self) -> bool {
        let is_wanted = self.canary == CanaryState::Wanted;
        if is_wanted {
            self.canary = CanaryState::Sent;
        }
        is_wanted
    }

    pub(crate) fn canary_ended(&mut self, has_failed: bool, routing: &Routing, now: Time) {
        // The result is ignored if the health was reset meanwhile, for example by an engine restart.
        if std::mem::take(&mut self.canary) != CanaryState::Sent {
            return;
        }
        if has_failed {
            self.open_breaker(routing, now);
        } else {
            self.faults_in_a_row = 0;
            self.breaker.take_if(|breaker| breaker.on_trial);
        }
    }

    /// Counts a fault. Returns whether the count has reached `breaker_faults` or, if the breaker is open, whether a
    /// trial was under way.
    fn count_fault(&mut self, routing: &Routing) -> bool {
        self.faults_in_a_row = self.faults_in_a_row.saturating_add(1);
        self.breaker.as_ref().map_or(self.faults_in_a_row >= routing.breaker_faults, |breaker| breaker.on_trial)
    }

    fn open_breaker(&mut self, routing: &Routing, now: Time) {
        let cooldown = match &self.breaker {
            Some(breaker) if breaker.on_trial => (breaker.cooldown * 2).min(routing.max_cooldown).max(routing.cooldown),
            Some(_) => return,
            None => routing.cooldown,
        };
        self.breaker = Some(OpenBreaker { until: now + cooldown, cooldown, on_trial: false });
    }

    pub(crate) fn probed(&mut self, is_up: bool) {
        if self.down && is_up {
            // The recorded faults were caused by the outage that has just ended.
            self.reset();
        }
        self.down = !is_up;
    }

    pub(crate) fn reset(&mut self) {
        *self = Self { identity: self.identity, ..Self::default() };
    }

    pub(crate) fn stall(&mut self) {
        self.stalled = true;
    }

    pub(crate) fn is_down(&self) -> bool {
        self.down
    }

    pub(crate) fn is_stalled(&self) -> bool {
        self.stalled
    }

    /// Records progress, which ends a stall.
    pub(crate) fn progressed(&mut self) {
        self.stalled = false;
    }

    /// Opens the breaker of a stalled replica that has no requests left, since only a trial can show whether it works.
    pub(crate) fn open_breaker_after_stall(&mut self, routing: &Routing, now: Time) {
        self.stalled = false;
        self.faults_in_a_row = self.faults_in_a_row.max(routing.breaker_faults);
        self.open_breaker(routing, now);
    }
}
