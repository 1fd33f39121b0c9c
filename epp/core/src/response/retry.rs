//! When a relayed request is tried again, and where.

use std::{net::SocketAddr, sync::Arc};

use llmgw_config::Settings;

use super::Ending;
use crate::{
    Error,
    dispatch::{Grant, ReplicaSpec},
    request::Caller,
};

/// Counts a request's retries and resumes against their limits.
#[derive(Debug)]
pub struct RetryPolicy {
    max_retries: usize,
    max_resumes: u32,
    resumes: u32,
    /// The number of engines that received the request and then failed it.
    engine_failures: u32,
    /// The replicas that have failed without adding to the response, since the last one that added to it.
    without_progress: Vec<SocketAddr>,
}

/// An attempt that has failed.
#[derive(Debug, Clone, Copy)]
pub(super) struct Failure<'a> {
    pub(super) ending: &'a Ending,
    /// The client has been sent part of a stream, by this attempt or an earlier one.
    pub(super) has_begun: bool,
    pub(super) made_progress: bool,
    /// The failure was not an engine crashing or hanging on the request.
    pub(super) is_harmless: bool,
}

impl RetryPolicy {
    pub(super) fn new(settings: &Settings) -> Self {
        Self {
            max_retries: settings.routing.retries,
            max_resumes: settings.relay.max_resumes,
            resumes: 0,
            engine_failures: 0,
            without_progress: Vec::new(),
        }
    }

    /// Counts the failure, and returns whether another engine might do better and may still be asked.
    pub(super) fn allows_retry(&mut self, failure: Failure<'_>) -> bool {
        let is_retryable = match failure.ending {
            // llama.cpp answers 500 to a request that it does not understand, and so would its peers.
            Ending::EngineError { status, .. } => {
                matches!(status, 429 | 502..) || (*status == 500 && failure.has_begun)
            }
            Ending::Failed(error) | Ending::Aborted(error) => matches!(
                error,
                Error::EngineUnreachable
                    | Error::Truncated
                    | Error::UnreadableAnswer
                    | Error::FirstTokenTimeout(_)
                    | Error::IdleTimeout(_)
            ),
            Ending::Complete => false,
        };
        let has_tries_left = if failure.made_progress {
            self.resumes < self.max_resumes
        } else {
            self.without_progress.len() < self.max_retries
        };
        is_retryable && has_tries_left && self.allows_after_engine_failure(failure)
    }

    /// A request that crashes or hangs engines must not be taken to all of them.
    fn allows_after_engine_failure(&mut self, failure: Failure<'_>) -> bool {
        if failure.is_harmless || matches!(failure.ending, Ending::EngineError { status: 429 | 503, .. }) {
            return true;
        }
        self.count_engine_failure()
    }

    /// Counts the grant's prefill if that has broken off, and returns whether its replica may be sent the request.
    pub fn allows(&mut self, grant: &Grant) -> bool {
        let survives_prefill = self.count_prefill(grant);
        // A pick falls on a replica that has failed already only when no other is left.
        survives_prefill && !self.without_progress.contains(&grant.replicas[0].address)
    }

    /// Counts the grant's prefill if that has broken off. Returns whether an engine may still be sent the request.
    pub fn count_prefill(&mut self, grant: &Grant) -> bool {
        !grant.has_broken_prefill || self.count_engine_failure()
    }

    /// Returns whether another engine may be sent the request.
    fn count_engine_failure(&mut self) -> bool {
        self.engine_failures += 1;
        self.engine_failures <= self.max_resumes.max(1)
    }

    /// Notes that `replica` has failed, and steers the `caller`'s next pick away from it.
    pub fn after_failure(&mut self, replica: SocketAddr, made_progress: bool, caller: &mut Caller) {
        if made_progress {
            self.without_progress.clear();
        } else {
            self.without_progress.push(replica);
        }
        if caller.pin.is_none() {
            caller.avoided.retain(|earlier| *earlier != replica);
            caller.avoided.push(replica);
        }
    }

    /// Restricts a resumed request to the model that began it, since no other model can continue its text. Returns the
    /// model to queue for, or `None` after a provider, whose model may differ.
    pub fn restrict_to_model(replica: &ReplicaSpec, served_model: &Arc<str>, caller: &mut Caller) -> Option<Arc<str>> {
        caller.allows_external = false;
        caller.fallbacks = Some(Vec::new());
        replica.provider.is_none().then(|| served_model.clone())
    }

    pub(super) fn note_resume(&mut self) {
        self.resumes += 1;
    }

    pub fn resumes(&self) -> u32 {
        self.resumes
    }
}
