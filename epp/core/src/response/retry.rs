//! Decides whether a relayed request is retried, and which replicas the retry avoids.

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
    /// The replicas that have failed without sending output, since the last attempt that did send some.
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
    pub(super) failed_without_crash: bool,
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
            // A 500 is retried only in mid-stream. llama.cpp answers 500 to a request that it cannot parse, and every
            // other replica would do the same.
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

    /// Limits the retries after crashes and hangs, so that one request cannot bring down every replica in turn.
    fn allows_after_engine_failure(&mut self, failure: Failure<'_>) -> bool {
        if failure.failed_without_crash || matches!(failure.ending, Ending::EngineError { status: 429 | 503, .. }) {
            return true;
        }
        self.count_engine_failure()
    }

    /// Calls [`Self::count_prefill`], and returns whether the request may be sent to the grant's replica.
    pub fn allows(&mut self, grant: &Grant) -> bool {
        let survives_prefill = self.count_prefill(grant);
        // The dispatcher picks a replica that has already failed only if no other is left, so the request gives up
        // then.
        survives_prefill && !self.without_progress.contains(&grant.replicas[0].address)
    }

    /// Counts an engine failure if the grant's prefill replica failed while processing the prompt. Returns whether the
    /// request may still be sent to an engine.
    pub fn count_prefill(&mut self, grant: &Grant) -> bool {
        !grant.has_broken_prefill || self.count_engine_failure()
    }

    /// Counts an engine failure, and returns whether the request may be sent to another engine.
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
