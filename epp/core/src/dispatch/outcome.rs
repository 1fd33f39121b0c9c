//! What a request's end says about its replica's health.

use llmgw_config::settings::Routing;

use crate::{
    Error, Time,
    replica::Replica,
    response::{Ending, LACKS_MODEL},
};

/// How a request ended, as far as its replica's health is concerned.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Outcome {
    Completed,
    /// The engine answered 429 or 503 or lacks the model, or could not be reached.
    TurnedAway,
    /// The engine answered 500.
    InternalError,
    /// The engine answered with another 5xx, closed the connection early, or sent a corrupt stream.
    Fault,
    /// This counts as a fault only if the replica made no progress on any request meanwhile.
    TimedOut,
    /// The outcome says nothing about the replica, for example because the client disconnected or sent a bad request.
    NoVerdict,
}

impl Outcome {
    pub fn of(ending: &Ending) -> Self {
        match ending {
            Ending::Complete => Self::Completed,
            // Not a fault, because the missing model may be an adapter that another picker is reloading.
            Ending::EngineError { code: LACKS_MODEL, .. } => Self::TurnedAway,
            Ending::EngineError { status, .. } => Self::of_error_status(*status),
            Ending::Failed(error) | Ending::Aborted(error) => match error {
                Error::EngineUnreachable | Error::Truncated | Error::UnreadableAnswer => Self::Fault,
                Error::FirstTokenTimeout(_) | Error::IdleTimeout(_) | Error::TotalTimeout(_) => Self::TimedOut,
                _ => Self::NoVerdict,
            },
        }
    }

    pub fn of_error_status(status: u16) -> Self {
        match status {
            429 | 503 => Self::TurnedAway,
            // llama.cpp's answer to a route that its model does not have.
            501 => Self::NoVerdict,
            500 => Self::InternalError,
            // 401, 403 and 407 mean that the engine rejects the gateway's own credential.
            502.. | 401 | 403 | 407 => Self::Fault,
            _ => Self::NoVerdict,
        }
    }

    /// Updates the replica's health. `last_activity_at` is when the request was sent, or produced its latest token.
    pub(super) fn apply_to_health(
        self,
        replica: &mut Replica,
        has_begun: bool,
        last_activity_at: Time,
        routing: &Routing,
        now: Time,
    ) {
        match self {
            Self::Completed => {
                replica.progressed(now);
                if !has_begun {
                    replica.health.responded();
                }
                replica.health.completed();
            }
            Self::TurnedAway => replica.health.turned_away(now),
            Self::InternalError if replica.spec.engine.traits().refuses_with_500 => replica.health.inconclusive(now),
            Self::InternalError | Self::Fault => replica.health.suspect(routing),
            // The engine has finished, so it is the client that has stopped reading.
            Self::TimedOut if has_begun && replica.reports_idle() => replica.health.inconclusive(now),
            Self::TimedOut if !replica.has_progressed_since(last_activity_at) => replica.health.suspect(routing),
            Self::TimedOut | Self::NoVerdict => replica.health.inconclusive(now),
        }
    }
}
