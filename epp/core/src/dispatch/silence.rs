//! Handles requests that send no output: whether the replica is still working, and how much it has generated meanwhile.

use std::time::Duration;

use super::{Dispatcher, ReplicaId, State, Ticket};
use crate::Time;

/// A prefill may take this many times as long as the measured rate suggests, since its cost grows faster than its
/// length.
const PREFILL_TOLERANCE: u32 = 8;
/// The number of scrapes that may fail before a replica is assumed to have made no progress.
pub(super) const MISSED_SCRAPES: u32 = 3;
/// A stream that has been silent for longer is taken to be holding output back.
const LONGEST_ORDINARY_GAP: Duration = Duration::from_secs(5);

/// The time since which an engine may have generated output that it has not sent.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum HiddenOutputStart {
    /// The response is not a stream.
    AfterPrefill,
    /// The stream's latest event arrived at this time.
    Since(Time),
}

/// The span of a replica's busy time in which it generated unseen output for a request.
#[derive(Debug, Clone, Copy)]
pub struct HiddenOutput {
    replica: ReplicaId,
    sequences: u32,
    start: f64,
    end: f64,
    /// The part of the span that the prefill probably took. Used only if the engine has no live token counter.
    prefill_seconds: f64,
    /// Whether output was probably generated. False for a stream whose replica showed no progress, which suggests a
    /// stall.
    is_likely: bool,
}

impl<W> Dispatcher<W> {
    /// The time until which a silent stream counts as alive, judged by its replica's progress on any request.
    pub fn alive_until(&self, ticket: Ticket) -> Time {
        let Some(State::InFlight(in_flight)) = self.requests.get(ticket) else { return Time::ZERO };
        let assignment = in_flight.remote_prefill.as_deref().unwrap_or(&in_flight.assignment);
        let Some(replica) = self.fleet.replicas.get(assignment.replica) else {
            return self
                .fleet
                .removed_replicas
                .get(&assignment.replica)
                .map_or(Time::ZERO, |draining| draining.alive_until);
        };
        // A provider exposes no progress, and its models may reason for many minutes without sending output.
        if replica.spec.provider.is_some() {
            return Time::MAX;
        }
        let routing = &self.settings.routing;
        let grace = routing.stall_timeout.max(routing.scrape_interval * MISSED_SCRAPES);
        let by_progress = replica.last_progress() + grace;
        if in_flight.generated > 0 {
            return by_progress;
        }
        // Some engines show no progress during a prefill.
        let slowest = Duration::from_secs(assignment.uncached_tokens) / routing.min_prefill_rate;
        let measured = in_flight.expected_prefill(&self.fleet).map(|time| time.saturating_mul(PREFILL_TOLERANCE));
        by_progress.max(in_flight.started + grace + slowest.min(measured.unwrap_or(slowest)))
    }

    /// Returns the span in which the engine may have generated output that it did not send. Call this before the ticket
    /// is finished. It requests a scrape if one is needed to cover the span.
    pub fn hidden_output(&mut self, ticket: Ticket, hidden: HiddenOutputStart, now: Time) -> Option<HiddenOutput> {
        let Some(State::InFlight(in_flight)) = self.requests.get(ticket) else { return None };
        let prefill = in_flight.expected_prefill(&self.fleet).unwrap_or_default();
        let (since, prefill) = match hidden {
            HiddenOutputStart::Since(moment) if now <= moment + LONGEST_ORDINARY_GAP => return None,
            HiddenOutputStart::Since(moment) => (moment, Duration::ZERO),
            // The engine's token counter also advances for other requests during this prefill, so the span starts after
            // the prefill.
            HiddenOutputStart::AfterPrefill if in_flight.assignment.found_busy => {
                (in_flight.started + prefill, Duration::ZERO)
            }
            HiddenOutputStart::AfterPrefill => (in_flight.started, prefill),
        };
        let id = in_flight.assignment.replica;
        let replica = self.fleet.replicas.get_mut(id)?;
        let end = replica.note_busy_time(now);
        let output = HiddenOutput {
            replica: id,
            sequences: in_flight.demand.sequences,
            start: end - now.saturating_sub(since).as_secs_f64(),
            end,
            prefill_seconds: prefill.as_secs_f64(),
            is_likely: hidden == HiddenOutputStart::AfterPrefill
                || replica.spec.provider.is_some()
                || replica.has_progressed_since(since),
        };
        if self.awaits_scrape(&output) {
            self.request_probe(id);
        }
        Some(output)
    }

    /// Whether [`Self::hidden_tokens`] will know more after the next scrape.
    pub fn awaits_scrape(&self, output: &HiddenOutput) -> bool {
        let replica = self.fleet.replicas.get(output.replica);
        replica.is_some_and(|replica| !replica.stale && replica.decode_rate.awaits_scrape(output.end))
    }

    /// Estimates the tokens generated in the span, from the engine's live counter or else from measured decode rates.
    /// Returns 0 if neither is available.
    pub fn hidden_tokens(&self, output: &HiddenOutput) -> u64 {
        let Some(replica) = self.fleet.replicas.get(output.replica) else { return 0 };
        let by_rate = || {
            let rates = &self.fleet.models[self.fleet.owners[output.replica]].rates;
            let of_model =
                rates.step_seconds().filter(|seconds| *seconds > 0.0).map(|seconds| replica.capacity / seconds);
            let per_second = replica.decode_rate.of_responses().or(of_model).filter(|_| output.is_likely)?;
            Some(per_second * (output.end - output.start - output.prefill_seconds))
        };
        let each = replica.decode_rate.counted_between(output.start, output.end).or_else(by_rate).unwrap_or(0.0);
        (each * f64::from(output.sequences)).round() as u64
    }
}
