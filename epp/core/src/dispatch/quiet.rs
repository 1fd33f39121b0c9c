//! Quiet turns, which keep lower bands' prefills from delaying the first tokens of higher bands.
//!
//! A free slot is not enough for a fast first token: a request also waits for any prefill in progress. So while bands
//! compete, the replicas take turns at being quiet, and lower bands start no prefill that would run into a replica's
//! turn. Turns follow the wall clock, so that pickers agree on them without communicating.

use std::time::Duration;

use llmgw_config::settings::Admission;

use super::{HealthStatus, ModelId, ReplicaId, fleet::Fleet};
use crate::{Time, replica::Replica};

/// A band counts as active for this long after its last request.
const ACTIVE_WINDOW: Duration = Duration::from_secs(120);
/// A replica stays closed after its quiet turn for the turn's length divided by this number, to protect a request that
/// chose the replica at the last moment.
const GUARD_DIVISOR: u32 = 8;

/// The bands in which a model has recently had requests.
#[derive(Debug, Default)]
pub(super) struct BandActivity {
    last_seen: Vec<Option<Time>>,
    /// One bit for each band that is active at any picker, as reported by the controller.
    reported: u32,
}

impl BandActivity {
    /// Returns whether the band was idle until now.
    pub(super) fn note(&mut self, band: usize, now: Time) -> bool {
        self.last_seen.resize(self.last_seen.len().max(band + 1), None);
        self.last_seen[band].replace(now).is_none_or(|last| last + ACTIVE_WINDOW <= now)
    }

    pub(super) fn set_reported(&mut self, bands: &[usize]) {
        self.reported = bands.iter().fold(0, |bits, band| bits | 1 << (band % 32));
    }

    /// The bands that are active at this picker, leaving out those that only other pickers report.
    pub(super) fn local_bands(&self, now: Time) -> impl Iterator<Item = usize> {
        let bands = self.last_seen.iter().enumerate();
        bands.filter(move |(_, last)| last.is_some_and(|last| last + ACTIVE_WINDOW > now)).map(|(band, _)| band)
    }

    /// The highest band that must yield: its saturation ceiling is below 1, and a band above it is active. All lower
    /// bands must yield too.
    pub(super) fn first_to_yield(&self, admission: &Admission, now: Time) -> Option<usize> {
        let active = self.local_bands(now).fold(self.reported, |bits, band| bits | 1 << band);
        let mut below_highest = active.trailing_zeros() as usize + 1..admission.bands.len();
        below_highest.find(|band| active & 1 << band != 0 && admission.bands[*band].saturation_ceiling < 1.0)
    }
}

/// The quiet turns of one model's replicas, as they affect one request.
pub(super) struct QuietTurns {
    /// The healthy replicas of the best pool, which is where higher bands go.
    rotation: Vec<ReplicaId>,
    length: Duration,
    /// The number of the current quiet turn, counted from the epoch.
    number: u128,
    into_turn: Duration,
    pub(super) must_yield: bool,
    prefill_seconds: Option<f64>,
    step_seconds: f64,
}

impl QuietTurns {
    /// `None` while no bands compete.
    pub(super) fn of(fleet: &Fleet, id: ModelId, band: usize, admission: &Admission, now: Time) -> Option<Self> {
        let model = fleet.models.get(id)?;
        let length = admission.quiet_turn;
        let first_to_yield = model.activity.first_to_yield(admission, now).filter(|_| !length.is_zero())?;
        let healthy =
            || fleet.replicas_of(id).filter(|(_, replica)| replica.health.status(now) == HealthStatus::Healthy);
        let best = healthy().map(|(_, replica)| replica.priority).max()?;
        Some(Self {
            rotation: healthy().filter(|(_, replica)| replica.priority == best).map(|(id, _)| id).collect(),
            length,
            number: now.as_nanos() / length.as_nanos(),
            into_turn: Duration::from_nanos((now.as_nanos() % length.as_nanos()) as u64),
            must_yield: band >= first_to_yield,
            prefill_seconds: model.rates.prefill_seconds(),
            step_seconds: model.rates.step_seconds().unwrap_or(0.0),
        })
    }

    pub(super) fn quiet_replica(&self) -> Option<ReplicaId> {
        (self.rotation.len() > 1).then(|| self.rotation[(self.number % self.rotation.len() as u128) as usize])
    }

    /// A replica's position in the rotation. The caller must go through the model's replicas in order.
    pub(super) fn place_of(&self, id: ReplicaId, next_place: &mut usize) -> Option<usize> {
        let place = Some(*next_place).filter(|place| self.rotation.get(*place) == Some(&id))?;
        *next_place += 1;
        Some(place)
    }

    /// Whether a lower band may start `tokens` of prefill on the replica at `place`.
    pub(super) fn allows(&self, place: usize, replica: &Replica, tokens: f64, now: Time) -> bool {
        let pending = replica.pending_prefill(self.prefill_seconds, now);
        let seconds = |tokens| self.seconds_to_prefill(tokens, replica);
        let is_nearly_idle = seconds(pending) <= self.step_seconds;
        // A higher band's request that cannot use the quiet replica should find at most one prompt ahead of it.
        let is_paced = is_nearly_idle || seconds(pending + tokens) <= self.guard().as_secs_f64();
        let size = self.rotation.len();
        if size == 1 {
            return is_paced;
        }
        let turns_since_own = ((self.number % size as u128) as usize + size - place) % size;
        if turns_since_own == 0 || (turns_since_own == 1 && self.into_turn < self.guard()) {
            return false;
        }
        let open = (self.length * (size - 1) as u32 - self.guard()).as_secs_f64();
        let left = (self.length * (size - turns_since_own) as u32 - self.into_turn).as_secs_f64();
        // A prefill that is too long to fit between two quiet turns must still run. It does least harm if it starts
        // just after the replica's turn.
        is_paced && (seconds(pending + tokens) + self.step_seconds <= left || left > open * 0.75)
    }

    /// When one of the `closed` replicas may next open: at the end of its turn, or when it has finished its prefills.
    pub(super) fn next_opening<'a>(&self, closed: impl Iterator<Item = &'a Replica>, now: Time) -> Time {
        let turn_start = now - self.into_turn;
        let next_turn =
            turn_start + self.guard() + if self.into_turn < self.guard() { Duration::ZERO } else { self.length };
        let busy_for = closed.map(|replica| {
            self.seconds_to_prefill(replica.pending_prefill(self.prefill_seconds, now), replica) - self.step_seconds
        });
        let soonest = busy_for
            .filter(|seconds| *seconds > 0.0)
            .reduce(f64::min)
            .and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
        soonest.map_or(next_turn, |wait| next_turn.min(now + wait.clamp(self.guard() / 16, self.length)))
    }

    fn seconds_to_prefill(&self, tokens: f64, replica: &Replica) -> f64 {
        tokens * self.prefill_seconds.unwrap_or(0.0) / replica.capacity
    }

    fn guard(&self) -> Duration {
        self.length / GUARD_DIVISOR
    }
}
