//! The state of one request, which every step of the pipeline receives.

use std::{net::SocketAddr, sync::Arc};

use llmgw_epp_core::{
    Api, Error, Time,
    dispatch::{OpenRequestId, Outcome},
    response::{BillingOutcome, Ending, EngineWork, Opening, Step},
};
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::{
    EarlyExit, RequestLog, billing::Billing, ext_proc::ExtProc, progress::ProgressSchedule, settle::Settlement,
    writer::ResponseWriter,
};
use crate::hub::{Hub, Lease, OpenRequest};

/// Everything that one request holds. Dropping it settles the bill and logs the request.
pub(super) struct Context {
    pub(super) hub: Arc<Hub>,
    pub(super) ext: ExtProc,
    pub(super) writer: ResponseWriter,
    pub(super) billing: Billing,
    pub(super) log: RequestLog,
    pub(super) progress: ProgressSchedule,
    /// Set once the request's upload has begun.
    pub(super) open_request: Option<OpenRequest>,
    /// The request's place in a queue or on a replica.
    pub(super) lease: Option<Lease>,
    /// Envoy's id for the request.
    pub(super) request_id: String,
    /// The `traceparent` for engines, if tracing is on.
    pub(super) trace_parent: Option<TraceParent>,
    /// The engine whose response Envoy is proxying. Only Envoy's access log can tell who has cut that response.
    pub(super) proxied_engine: Option<SocketAddr>,
    open: Option<TaskTrackerToken>,
}

pub(super) struct TraceParent {
    pub(super) header: String,
    /// Whether the client's `tracestate` is kept. Without a valid `traceparent` from the client, it describes no trace.
    pub(super) keeps_state: bool,
}

impl Context {
    pub(super) fn new(hub: Arc<Hub>, ext: ExtProc) -> Self {
        Self {
            ext,
            writer: ResponseWriter::default(),
            billing: Billing::default(),
            log: RequestLog::new(hub.clock.now()),
            progress: ProgressSchedule::default(),
            open_request: None,
            lease: None,
            request_id: String::new(),
            trace_parent: None,
            proxied_engine: None,
            open: Some(hub.open_requests.token()),
            hub,
        }
    }

    /// Records the engine's work so far, so that it is accounted for if the request ends at the next `await`.
    pub(super) fn observe(&mut self, work: EngineWork) {
        self.billing.observe(work);
        if let Some(lease) = &mut self.lease {
            lease.usage = work.usage;
        }
    }

    pub(super) fn journal_progress(&mut self, now: Time) {
        if self.progress.is_due(self.billing.is_billable(), now) {
            let bill = self.billing.so_far();
            if self.progress.should_record(bill.usage.completion, now) {
                self.log.publish_progress(bill, &self.hub, now);
            }
        }
    }

    /// Records how the response ended, and settles the bill immediately. A client that has seen the end of a response
    /// may send its next request before this context is dropped.
    pub(super) fn conclude(&mut self, ending: &Ending, engine_status: u16, outcome: Outcome) {
        self.proxied_engine = None;
        // A hung engine can still tokenize, so only requests that run the model count towards its health.
        if let Some(lease) = self.lease.as_mut().filter(|_| self.log.api.is_none_or(Api::runs_model)) {
            lease.outcome = outcome;
        }
        match ending {
            Ending::Complete => self.log.succeed(engine_status),
            Ending::EngineError { status, code } => self.log.fail_with(*status, code),
            Ending::Failed(error) | Ending::Aborted(error) => self.log.fail(error),
        }
        self.billing.settle(if *ending == Ending::Complete {
            BillingOutcome::Completed
        } else {
            BillingOutcome::Failed
        });
    }

    /// Sends the error or Envoy's local reply for a request that has left the pipeline early.
    pub(super) async fn handle_early_exit(&mut self, early_exit: EarlyExit) {
        let local_reply = match early_exit {
            EarlyExit::ClientLeft => return,
            EarlyExit::LocalReply(head) => head,
            EarlyExit::Refused(error) => match self.refuse(error).await {
                Err(EarlyExit::LocalReply(head)) => head,
                _ => return,
            },
        };
        self.release();
        self.log.fail_with(local_reply.status(), "proxy_error");
        self.ext.echo(*local_reply).await;
    }

    async fn refuse(&mut self, error: Error) -> Result<(), EarlyExit> {
        self.release();
        self.log.fail(&error);
        self.ext.discard_body().await?;
        let mut reply = error.reply();
        reply.status = self.ext.mode().status_of(&error).unwrap_or(self.writer.status_of(&reply));
        self.log.fail_with(reply.status, error.code());
        let step = Step { opening: Some(Opening::Error(reply.into())), ..Step::refusal(error) };
        self.writer.write(&mut self.ext, step, None, self.hub.clock.now());
        Ok(())
    }

    fn release(&mut self) {
        self.open_request = None;
        self.end_lease();
        self.billing.settle(BillingOutcome::Failed);
    }

    pub(super) fn open_request_id(&self) -> OpenRequestId {
        self.open_request.as_ref().map(|open| open.open_request_id).unwrap_or_default()
    }

    /// Releases the lease. If the request is still queued, its place in the queue is logged first.
    pub(super) fn end_lease(&mut self) {
        let Some(lease) = self.lease.take() else { return };
        if let Some(trace) = lease.place_in_queue() {
            self.log.left_queue(trace);
        }
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        let hidden = self.billing.hidden().zip(self.lease.as_ref()).and_then(|(hidden, lease)| {
            self.hub.dispatch(|dispatcher, now| dispatcher.hidden_output(lease.ticket, hidden, now))
        });
        self.end_lease();
        self.open_request = None;
        self.log.end(self.hub.clock.now());
        let settlement = Settlement {
            billing: std::mem::take(&mut self.billing),
            log: std::mem::take(&mut self.log),
            capture: self.writer.capture.take(),
            hidden_output: hidden,
            unfinished_response: self.proxied_engine.map(|engine| (std::mem::take(&mut self.request_id), engine)),
            has_begun: self.writer.has_begun(),
            _open: self.open.take(),
        };
        settlement.finish(&self.hub);
    }
}
