//! Frees the slots of responses that an engine has finished, but that a slow client has not yet read.

use std::time::Duration;

use super::{Dispatcher, OpenRequestId, ReplicaId, State, Ticket};
use crate::Time;

/// A shorter response fits into Envoy's buffers, so it ends whether or not it is read.
pub const LONG_RESPONSE_BYTES: usize = 64 << 10;
/// A response that is being read is never silent for this long once its engine has finished.
const MIN_SILENCE: Duration = Duration::from_millis(250);

impl<W> Dispatcher<W> {
    /// Records that the response has reached [`LONG_RESPONSE_BYTES`], so a slow client can now delay its end.
    pub fn mark_response_long(&mut self, ticket: Ticket, open_request: OpenRequestId) {
        let Some(State::InFlight(in_flight)) = self.requests.get(ticket) else { return };
        let id = in_flight.assignment.replica;
        let is_probed = self.fleet.replicas.get(id).is_some_and(|replica| replica.spec.provider.is_none());
        if let Some(entry) = self.long_responses.entry(id).filter(|_| is_probed) {
            entry.or_default().push((ticket, open_request));
        }
    }

    /// After a probe, if this picker counts more sequences than the engine reports, frees the slots of long responses
    /// that have gone silent.
    ///
    /// If such a response is in fact still running, the next scrape counts it as another sender's load.
    pub(super) fn release_unread(&mut self, id: ReplicaId, now: Time) {
        let (Some(tickets), Some(replica)) = (self.long_responses.get_mut(id), self.fleet.replicas.get_mut(id)) else {
            return;
        };
        tickets.retain(|(ticket, open_request)| {
            let Some(State::InFlight(in_flight)) = self.requests.get_mut(*ticket) else { return false };
            let is_finished = replica.uncounted_by_engine() > 0 && now >= in_flight.last_activity_at + MIN_SILENCE;
            if is_finished {
                replica.release(std::mem::take(&mut in_flight.assignment.load), now);
                self.open_requests.mark_unread(*open_request);
            }
            !is_finished
        });
    }
}
