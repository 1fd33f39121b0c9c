//! A request that is at an engine: what it counts for there, and what it says of the engine's health.

use llmgw_config::EngineKind;

use super::{Demand, Dispatcher, ModelId, ReplicaId, State, Ticket, fleet::Fleet};
use crate::{Error, Time, replica::Load, response::Ending};

/// How a request ended, as far as its replica's health is concerned.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Outcome {
    Completed,
    /// The engine answered 429 or 503, or Envoy could not reach it.
    TurnedAway,
    /// The engine answered 500.
    InternalError,
    /// The engine answered another 5xx, or spoiled its stream.
    Fault,
    /// Held against the replica only if it did nothing for anyone meanwhile.
    TimedOut,
    /// The client left or was at fault.
    NoVerdict,
}

impl Outcome {
    pub fn of(ending: &Ending) -> Self {
        match ending {
            Ending::Complete => Self::Completed,
            Ending::EngineError { status, .. } => Self::of_error_status(*status),
            Ending::Failed(error) | Ending::Severed(error) => match error {
                // The fault itself is counted when Envoy reports the connection.
                Error::EngineUnreachable => Self::TurnedAway,
                Error::Truncated => Self::Fault,
                Error::FirstTokenTimeout(_) | Error::IdleTimeout(_) | Error::TotalTimeout(_) => Self::TimedOut,
                _ => Self::NoVerdict,
            },
        }
    }

    pub(super) fn of_error_status(status: u16) -> Self {
        match status {
            429 | 503 => Self::TurnedAway,
            // llama.cpp's answer to a route that its model does not have.
            501 => Self::NoVerdict,
            500 => Self::InternalError,
            502.. => Self::Fault,
            _ => Self::NoVerdict,
        }
    }
}

#[derive(Debug)]
pub(super) struct Flight {
    model: ModelId,
    order: Vec<ReplicaId>,
    /// Where it is counted.
    replica: ReplicaId,
    load: Load,
    last_heard: Time,
    has_begun: bool,
}

impl Flight {
    pub(super) fn begin(demand: &Demand, model: ModelId, order: Vec<ReplicaId>, fleet: &mut Fleet, now: Time) -> Self {
        let load = Load {
            requests: 1,
            sequences: demand.sequences,
            silent_streams: demand.stream.into(),
            live_streams: 0,
            context_tokens: demand.prompt_tokens,
        };
        let replica = order.first().copied().unwrap_or_default();
        if let Some(replica) = fleet.replicas.get_mut(replica) {
            replica.shift(Load::default(), load);
            replica.health.dispatched(now);
        }
        Self { model, order, replica, load, last_heard: now, has_begun: false }
    }

    /// The prompt that `replica` may still be reading for this request.
    pub(super) fn prefill_at(&self, replica: ReplicaId) -> Option<u64> {
        (self.replica == replica && !self.has_begun).then_some(self.load.context_tokens)
    }
}

impl<W> Dispatcher<W> {
    /// Envoy's attempt number `attempt`, counted from 1, was the last. The count moves to that replica.
    pub fn served_by(&mut self, ticket: Ticket, attempt: usize, now: Time) {
        let Some(State::Flying(flight)) = self.requests.get_mut(ticket) else { return };
        let Some((&served, skipped)) = flight.order.get(..attempt).and_then(<[_]>::split_last) else { return };
        if served == flight.replica {
            return;
        }
        let (skipped, model) = (skipped.to_vec(), flight.model);
        if let Some(replica) = self.fleet.replicas.get_mut(std::mem::replace(&mut flight.replica, served)) {
            replica.shift(flight.load, Load::default());
        }
        if let Some(replica) = self.fleet.replicas.get_mut(served) {
            replica.shift(Load::default(), flight.load);
        }
        for id in skipped {
            self.judge(id, |replica, _| replica.health.turned_away(now));
            self.request_probe(id);
        }
        self.reconsider(model, now);
    }

    /// The request has produced `tokens` more tokens.
    pub fn progress(&mut self, ticket: Ticket, tokens: u64, now: Time) {
        let Some(State::Flying(flight)) = self.requests.get_mut(ticket) else { return };
        let Some(replica) = self.fleet.replicas.get_mut(flight.replica) else { return };
        let old = flight.load;
        flight.load = Load {
            silent_streams: 0,
            live_streams: old.live_streams + old.silent_streams,
            context_tokens: old.context_tokens + tokens,
            ..old
        };
        flight.last_heard = now;
        replica.shift(old, flight.load);
        let is_first = !std::mem::replace(&mut flight.has_begun, true);
        if !is_first && !replica.health.is_stalled() {
            return replica.progressed(now);
        }
        let (id, model) = (flight.replica, flight.model);
        self.judge(id, |replica, _| {
            replica.progressed(now);
            replica.health.answered();
        });
        self.pump(model, now);
    }

    /// Releases all that the request holds, whether it is queued, in flight or refused.
    pub fn finish(&mut self, ticket: Ticket, outcome: Outcome, now: Time) {
        self.withdraw(ticket, now);
        let Some(State::Flying(flight)) = self.requests.remove(ticket) else { return };
        self.judge(flight.replica, |replica, routing| {
            replica.shift(flight.load, Load::default());
            match outcome {
                Outcome::Completed => {
                    replica.progressed(now);
                    if !flight.has_begun {
                        replica.health.answered();
                    }
                    replica.health.completed();
                }
                Outcome::TurnedAway => replica.health.turned_away(now),
                // llama.cpp also answers 500 to a request that it does not understand.
                Outcome::InternalError if replica.spec.engine == EngineKind::Llamacpp => {
                    replica.health.inconclusive(now)
                }
                Outcome::InternalError | Outcome::Fault => replica.health.faulted(routing, now),
                // The engine has finished, so it is the client that has stopped reading.
                Outcome::TimedOut if flight.has_begun && replica.claims_idleness() => replica.health.inconclusive(now),
                Outcome::TimedOut if !replica.has_progressed_since(flight.last_heard) => {
                    replica.health.faulted(routing, now)
                }
                Outcome::TimedOut | Outcome::NoVerdict => replica.health.inconclusive(now),
            }
        });
        if matches!(outcome, Outcome::Completed | Outcome::NoVerdict) {
            self.pump(flight.model, now);
        } else {
            self.request_probe(flight.replica);
            self.reconsider(flight.model, now);
        }
    }
}
