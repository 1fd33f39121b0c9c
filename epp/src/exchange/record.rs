//! What is logged, counted and traced for a request. It never holds a prompt, an answer or a key.

use std::{sync::Arc, time::Duration};

use llmgw_epp_core::{
    Api, Error, Time,
    dispatch::{Grant, ReplicaSpec, Trace},
    response::Usage,
    trace_context::TraceContext,
};
use llmgw_proto::v1::UsageRecord;
use llmgw_tenancy::{Amount, Millis, ScopeId};
use tracing::info;

use crate::hub::Hub;

/// The customary status for a client that left.
const CLIENT_GONE: u16 = 499;
const CLIENT_GONE_CODE: &str = "client_gone";

/// Of a request that its limits admitted.
#[derive(Clone, Copy)]
pub(super) struct Bill {
    pub(super) key_id: ScopeId,
    pub(super) at: Millis,
    pub(super) cost: Amount,
}

#[derive(Clone, Default)]
pub(crate) struct Record {
    pub(crate) request_id: String,
    pub(crate) api: Option<Api>,
    pub(crate) is_stream: bool,
    /// Set when tracing is on.
    pub(crate) context: Option<Arc<TraceContext>>,
    pub(crate) arrived: Time,
    pub(crate) queued: Option<Time>,
    /// When it was let go towards an engine.
    pub(crate) released: Option<Time>,
    /// The served name behind the one that the client sent.
    pub(crate) model: Option<Arc<str>>,
    pub(crate) band: Arc<str>,
    pub(crate) tenant: Arc<str>,
    /// It is for an engine, and its key, if one is needed, is known.
    pub(super) counts_for_team: bool,
    /// Its path, not its secret.
    pub(crate) key: Option<Arc<str>>,
    pub(super) bill: Option<Bill>,
    pub(crate) trace: Option<Trace>,
    pub(crate) grant: Option<Grant>,
    pub(crate) attempts: usize,
    /// How often another replica went on with its stream. `None` unless it is relayed.
    pub(crate) resumes: Option<u32>,
    /// The client has been sent a status.
    pub(super) has_begun: bool,
    /// How it ended. For a stream that broke, this is not the 200 that it began with.
    pub(crate) status: u16,
    pub(crate) code: Option<&'static str>,
    /// Our own error. It may quote the client, so it is not logged.
    pub(crate) refusal: Option<Error>,
    pub(crate) is_finished: bool,
    pub(crate) usage: Usage,
    pub(crate) ttft: Option<Duration>,
    /// The mean time between the tokens of a stream that was complete.
    pub(crate) tpot: Option<Duration>,
    pub(crate) duration: Duration,
}

impl Record {
    pub(super) fn new(arrived: Time) -> Self {
        Self { arrived, status: CLIENT_GONE, code: Some(CLIENT_GONE_CODE), ..Self::default() }
    }

    pub(super) fn succeed(&mut self, status: u16) {
        (self.status, self.code) = (status, None);
    }

    pub(super) fn fail(&mut self, error: &Error) {
        (self.status, self.code, self.refusal) = (error.status(), Some(error.code()), Some(error.clone()));
    }

    pub(crate) fn replica(&self) -> Option<&ReplicaSpec> {
        self.grant.as_ref()?.replicas.get(self.attempts.saturating_sub(1)).map(Arc::as_ref)
    }

    /// The replica that read the prompt for the one that answered.
    pub(super) fn prefill(&self) -> Option<&ReplicaSpec> {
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
        self.bill.map(|bill| bill.cost)
    }

    pub(crate) fn client_left(&self) -> bool {
        self.code == Some(CLIENT_GONE_CODE)
    }

    /// A client that leaves is no failure.
    pub(crate) fn has_failed(&self) -> bool {
        self.status >= 400 && self.status != CLIENT_GONE
    }

    pub(crate) fn is_limited(&self) -> bool {
        matches!(self.refusal, Some(Error::Limited(_)))
    }

    /// Why it never left the queue.
    pub(crate) fn rejection(&self) -> Option<&'static str> {
        match self.code.filter(|_| self.grant.is_none())? {
            "queue_full" | "gateway_overloaded" => Some("full"),
            "displaced" => Some("displaced"),
            "queue_timeout" => Some("ttl"),
            CLIENT_GONE_CODE if self.model.is_some() => Some(CLIENT_GONE_CODE),
            _ => None,
        }
    }

    /// An answer that just stops was cut by its client, unless Envoy reports that its engine went away.
    pub(super) fn close(mut self, hub: &Arc<Hub>) {
        self.duration = hub.clock.now().saturating_sub(self.arrived);
        let cut_short =
            self.replica().filter(|_| self.status == CLIENT_GONE && self.attempts > 0 && self.resumes.is_none());
        let attempt = cut_short.map(|replica| (self.request_id.clone(), replica.address));
        let (Some(attempt), Ok(runtime)) = (attempt, tokio::runtime::Handle::try_current()) else {
            return self.publish(hub);
        };
        let (hub, open) = (hub.clone(), hub.unsettled.token());
        runtime.spawn(async move {
            if hub.failures.include(&attempt).await {
                self.fail(if self.has_begun { &Error::Truncated } else { &Error::EngineUnreachable });
            }
            self.publish(&hub);
            drop(open);
        });
    }

    fn for_store(&self, Bill { key_id, at, cost }: Bill) -> UsageRecord {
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
            queue_ms: self.trace.as_ref().map(|trace| millis(trace.waited)),
            ttft_ms: self.ttft.map(millis),
            duration_ms: millis(self.duration),
        }
    }

    fn publish(mut self, hub: &Hub) {
        self.is_finished = true;
        hub.metrics.count(&self);
        hub.tracer.iter().for_each(|tracer| tracer.finish(&self));
        hub.insight.tally.count(&self);
        if let (Some(gate), Some(bill)) = (&hub.gate, self.bill) {
            gate.usage.add(self.for_store(bill));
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
            queue_ms = self.trace.as_ref().map(|trace| millis(trace.waited)),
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
