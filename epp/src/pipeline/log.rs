//! What is logged, counted and traced for a request. It never holds a prompt, a response or a key.
//!
//! The pipeline only writes to it: nothing that is decided about a request depends on its log.

use std::{sync::Arc, time::Duration};

use llmgw_epp_core::{
    Api, Error, Time,
    dispatch::{DispatchTrace, Grant, LatencyLimits, ReplicaSpec},
    request::{Labels, Request},
    response::Usage,
    tenancy::Warnings,
    trace_context::TraceContext,
};
use llmgw_proto::{
    UNFINISHED_STATUS,
    v1::{RequestError, UsageRecord},
};
use llmgw_tenancy::{Amount, Millis};
use tracing::info;

use super::billing::{Bill, Charge};
use crate::{exports::Capture, hub::Hub, wall_clock};

/// The customary status for a client that left.
const CLIENT_GONE: u16 = 499;
const CLIENT_GONE_CODE: &str = "client_gone";
const LONG_WAIT: Duration = Duration::from_secs(5);

/// The record of one request, from which its log line, metrics, spans and usage are made.
#[derive(Clone, Default)]
pub(crate) struct RequestLog {
    pub(crate) request_id: String,
    pub(crate) api: Option<Api>,
    pub(crate) is_stream: bool,
    /// Set when tracing is on.
    pub(crate) context: Option<Arc<TraceContext>>,
    pub(crate) arrived: Time,
    pub(crate) queued: Option<Time>,
    /// When the request was released to an engine.
    pub(crate) released: Option<Time>,
    /// The served name to which the client's model name resolved.
    pub(crate) model: Option<Arc<str>>,
    pub(crate) band: Arc<str>,
    pub(crate) tenant: Arc<str>,
    /// Set for an inference request that is authenticated or needs no key.
    pub(super) counts_for_team: bool,
    /// The key's path. The secret is never kept here.
    pub(crate) key: Option<Arc<str>>,
    pub(crate) labels: Labels,
    pub(crate) warnings: Option<Arc<Warnings>>,
    charge: Option<Charge>,
    /// Whether a provisional usage record has been journalled for the request while it ran.
    has_progress_record: bool,
    /// Health checks are neither logged nor counted, because load balancers send them constantly.
    pub(super) is_health_check: bool,
    pub(crate) dispatch_trace: Option<DispatchTrace>,
    pub(crate) grant: Option<Grant>,
    pub(crate) attempts: usize,
    /// How often the stream was resumed on another replica. `None` unless the request is relayed.
    pub(crate) resumes: Option<u32>,
    /// The request's final status. For a stream that failed, this differs from the 200 that the client received.
    pub(crate) status: u16,
    pub(crate) code: Option<&'static str>,
    /// The picker's own error. Its message may quote the client's request, so it is not logged.
    pub(crate) refusal: Option<Error>,
    pub(crate) is_finished: bool,
    pub(crate) usage: Usage,
    pub(crate) ttft: Option<Duration>,
    /// The mean time between the tokens of a stream that was complete.
    pub(crate) tpot: Option<Duration>,
    pub(crate) duration: Duration,
    /// When a stream's latest token came, and how many sequences it has.
    last_token: Time,
    sequences: u32,
}

impl RequestLog {
    pub(super) fn new(arrived: Time) -> Self {
        Self { arrived, status: CLIENT_GONE, code: Some(CLIENT_GONE_CODE), ..Self::default() }
    }

    /// Records when the request first entered a queue. Later calls change nothing.
    pub(super) fn entered_queue(&mut self, now: Time) {
        self.queued.get_or_insert(now);
    }

    pub(super) fn left_queue(&mut self, trace: DispatchTrace) {
        if self.released.is_none() {
            self.dispatch_trace = Some(trace);
        }
    }

    pub(super) fn released(&mut self, request: &Request, now: Time) {
        self.released = Some(now);
        self.is_stream = request.stream;
        self.grant = None;
    }

    /// Records a Relay attempt. The logged grant accumulates the replicas that were tried.
    pub(super) fn relayed_to(&mut self, grant: &Grant, resumes: u32) {
        let mut tried = self.grant.take().map(|earlier| earlier.replicas).unwrap_or_default();
        tried.push(grant.replicas[0].clone());
        self.attempts = tried.len();
        self.resumes = Some(resumes);
        self.grant = Some(Grant { replicas: tried, ..grant.clone() });
    }

    pub(super) fn saw_tokens(&mut self, sequences: u32, now: Time) {
        self.ttft.get_or_insert(now.saturating_sub(self.arrived));
        self.last_token = now;
        self.sequences = sequences;
    }

    pub(super) fn succeed(&mut self, status: u16) {
        self.status = status;
        self.code = None;
    }

    pub(super) fn fail(&mut self, error: &Error) {
        self.fail_with(error.status(), error.code());
        self.refusal = Some(error.clone());
    }

    pub(super) fn fail_with(&mut self, status: u16, code: &'static str) {
        self.status = status;
        self.code = Some(code);
    }

    pub(super) fn end(&mut self, now: Time) {
        self.duration = now.saturating_sub(self.arrived);
    }

    pub(crate) fn replica(&self) -> Option<&ReplicaSpec> {
        self.grant.as_ref()?.replicas.get(self.attempts.saturating_sub(1)).map(Arc::as_ref)
    }

    /// The replica that ran the prefill, if that was not the one that decoded.
    fn prefill(&self) -> Option<&ReplicaSpec> {
        Some(&self.grant.as_ref()?.handoff.as_ref()?.replica)
    }

    pub(crate) fn served_model(&self) -> &str {
        self.grant.as_ref().map(|grant| &*grant.served_model).or(self.model.as_deref()).unwrap_or_default()
    }

    pub(crate) fn pool(&self) -> &str {
        self.replica().map_or("", |replica| &replica.pool)
    }

    pub(crate) fn team(&self) -> Option<&Arc<str>> {
        self.counts_for_team.then_some(&self.tenant)
    }

    pub(crate) fn cost(&self) -> Option<Amount> {
        self.charge.map(|charge| charge.cost)
    }

    pub(crate) fn client_left(&self) -> bool {
        self.code == Some(CLIENT_GONE_CODE)
    }

    /// Whether the request ended with an error status. A client's disconnect does not count as a failure.
    pub(crate) fn has_failed(&self) -> bool {
        self.status >= 400 && self.status != CLIENT_GONE
    }

    /// Whether the client disconnected after a long wait in the queue, which is a sign of overload.
    pub(crate) fn was_abandoned_in_queue(&self) -> bool {
        self.client_left() && self.queued.is_some() && self.grant.is_none() && self.duration >= LONG_WAIT
    }

    /// Whether the request completed within its model's SLO, including the time that it waited in earlier, refused
    /// attempts.
    pub(crate) fn is_goodput(&self) -> bool {
        let Some(trace) =
            self.dispatch_trace.as_ref().filter(|_| self.code.is_none() && self.api.is_none_or(Api::runs_model))
        else {
            return false;
        };
        let ttft = self.ttft.map(|ttft| trace.waited_before + ttft);
        let tokens = self.usage.completion / u64::from(self.sequences.max(1));
        trace.slo.unwrap_or(LatencyLimits::DEFAULT_SLO).are_met(ttft, trace.waited_before + self.duration, tokens)
    }

    pub(crate) fn is_limited(&self) -> bool {
        matches!(self.refusal, Some(Error::Limited(_)))
    }

    /// Returns the reason why the request never left the queue.
    pub(crate) fn rejection(&self) -> Option<&'static str> {
        match self.code.filter(|_| self.grant.is_none())? {
            "queue_full" | "gateway_overloaded" => Some("full"),
            "displaced" => Some("displaced"),
            "queue_timeout" => Some("ttl"),
            CLIENT_GONE_CODE if self.model.is_some() => Some(CLIENT_GONE_CODE),
            _ => None,
        }
    }

    /// Returns the mean time between one sequence's tokens, or `None` if the tokens came all at once. Sequences are
    /// generated in parallel, so the output tokens are divided evenly among them.
    fn time_per_token(&self) -> Option<Duration> {
        let streamed_for = self.last_token.checked_sub(self.arrived + self.ttft?).filter(|time| !time.is_zero())?;
        let gaps = (self.usage.completion / u64::from(self.sequences.max(1))).saturating_sub(1);
        streamed_for.checked_div(gaps.try_into().ok()?)
    }

    fn for_store(&self, Charge { key_id, at, cost }: Charge) -> UsageRecord {
        let millis = |duration: Duration| duration.as_millis() as u32;
        UsageRecord {
            request_id: self.request_id.clone(),
            at,
            key_id,
            model: self.model.as_deref().unwrap_or_default().into(),
            served_model: self.served_model().into(),
            pool: self.pool().into(),
            status: self.status.into(),
            prompt_tokens: self.usage.prompt,
            cached_tokens: self.usage.cached.unwrap_or(0),
            completion_tokens: self.usage.completion,
            cost: cost.0,
            estimated: self.usage.estimated,
            queue_ms: self.dispatch_trace.as_ref().map(|trace| millis(trace.waited)),
            ttft_ms: self.ttft.map(millis),
            duration_ms: millis(self.duration),
            replaces_progress: self.has_progress_record,
            end_user: self.labels.end_user.clone(),
            tags: self.labels.tags.clone(),
        }
    }

    pub(crate) fn for_error_log(&self, now: Millis) -> RequestError {
        let millis = |duration: Duration| duration.as_millis() as u32;
        let quotes_no_request =
            |error: &&Error| matches!(error, Error::NeverFits(_)) || matches!(error.status(), 401..=403 | 429 | 500..);
        RequestError {
            request_id: self.request_id.clone(),
            at: self.charge.map_or(now, |charge| charge.at),
            key: self.key.as_deref().unwrap_or_default().into(),
            model: self.served_model().into(),
            status: self.status.into(),
            code: self.code.unwrap_or_default().into(),
            reason: self.refusal.as_ref().filter(quotes_no_request).map(ToString::to_string).unwrap_or_default(),
            queue_ms: self.dispatch_trace.as_ref().map(|trace| millis(trace.waited)),
            duration_ms: millis(self.duration),
            has_usage_record: self.charge.is_some(),
        }
    }

    /// Adds a stream to the history when it starts, so that `ctl explain` finds it while it runs.
    pub(super) fn publish_start(&self, hub: &Hub) {
        hub.history.add(self.clone());
    }

    pub(super) fn publish_progress(&mut self, bill: Bill, hub: &Hub, now: Time) {
        let Some((tenancy, charge)) = hub.tenancy.as_ref().zip(bill.charge) else { return };
        self.usage = bill.usage;
        self.end(now);
        tenancy.usage.add(UsageRecord { status: UNFINISHED_STATUS, estimated: true, ..self.for_store(charge) });
        self.has_progress_record = true;
    }

    pub(super) fn publish(mut self, bill: Bill, capture: Option<Box<Capture>>, hub: &Hub) {
        if self.is_health_check {
            return;
        }
        self.is_finished = true;
        self.usage = bill.usage;
        self.charge = bill.charge;
        self.tpot = self.time_per_token().filter(|_| self.code.is_none());
        hub.metrics.count(&self);
        if let Some(tracer) = &hub.tracer {
            tracer.finish(&self);
        }
        if let Some(capture) = capture {
            capture.export(&self);
        }
        let now = wall_clock();
        hub.insight.traffic.count(&self, now);
        if (self.has_failed() || self.was_abandoned_in_queue()) && self.api.is_some() && hub.tenancy.is_some() {
            hub.insight.errors.add(&self, now);
        }
        if let Some((tenancy, charge)) = hub.tenancy.as_ref().zip(self.charge) {
            tenancy.usage.add(self.for_store(charge));
        }
        let millis = |duration: Duration| duration.as_millis() as u64;
        let usage = self.grant.as_ref().map(|_| self.usage);
        info!(
            request_id = self.request_id,
            trace_id = self.context.as_deref().and_then(TraceContext::id_for_log),
            route = self.api.map(Api::path),
            status = self.status,
            code = self.code,
            model = self.model.as_deref(),
            served_model = self.grant.as_ref().map(|grant| &*grant.served_model),
            replica = self.replica().map(|replica| &*replica.name),
            prefill_replica = self.prefill().map(|replica| &*replica.name),
            attempts = self.attempts,
            resumes = self.resumes,
            band = &*self.band,
            tenant = &*self.tenant,
            key = self.key.as_deref(),
            cache = self.grant.as_ref().map(|grant| grant.cache.name()),
            predicted_cached_tokens = self.grant.as_ref().and_then(|grant| grant.cached_tokens),
            queue_ms = self.dispatch_trace.as_ref().map(|trace| millis(trace.waited)),
            ttft_ms = self.ttft.map(millis),
            duration_ms = millis(self.duration),
            prompt_tokens = usage.map(|usage| usage.prompt),
            cached_tokens = usage.and_then(|usage| usage.cached),
            completion_tokens = usage.map(|usage| usage.completion),
            estimated = usage.map(|usage| usage.estimated),
            cost_micros = self.cost().map(|cost| cost.0),
            "request"
        );
        hub.history.add(self);
    }
}
