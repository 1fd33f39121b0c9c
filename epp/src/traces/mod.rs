//! OpenTelemetry traces. The request path only generates ids. A background task builds the spans from the request's
//! log.

mod export;
mod spans;

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering},
};

use llmgw_config::Settings;
use llmgw_epp_core::trace_context::{RandomIds, TraceContext, TraceHeaders};
use opentelemetry_sdk::trace::{IdGenerator, RandomIdGenerator};
use tokio::sync::mpsc;

pub use self::export::TracingSetupError;
pub(crate) use self::{export::Export, spans::operation_name};
use crate::pipeline::RequestLog;

pub(crate) struct Tracer {
    pub(crate) stats: Arc<ExportStats>,
    settings: Arc<Settings>,
    queue: mpsc::Sender<RequestLog>,
}

/// Counts of export outcomes, either for sampled traces or for requests whose content is exported.
#[derive(Default)]
pub(crate) struct ExportStats {
    pub(crate) exported: AtomicU64,
    pub(crate) overflowed: AtomicU64,
    pub(crate) failed: AtomicU64,
}

impl ExportStats {
    /// Returns the count for each outcome.
    pub(crate) fn counts(&self) -> [(&'static str, u64); 3] {
        [("exported", &self.exported), ("queue_full", &self.overflowed), ("failed", &self.failed)]
            .map(|(outcome, count)| (outcome, count.load(Ordering::Relaxed)))
    }
}

impl Tracer {
    /// `None` when tracing is off. The collector need not be up.
    pub(crate) async fn start(settings: &Arc<Settings>) -> Result<Option<(Self, Export)>, TracingSetupError> {
        let Some(endpoint) = &settings.tracing.endpoint else { return Ok(None) };
        let (queue, records) = mpsc::channel(settings.tracing.max_queued_traces);
        let stats = Arc::<ExportStats>::default();
        let export = Export::start(endpoint, &settings.tracing, records, stats.clone()).await?;
        Ok(Some((Self { stats, settings: settings.clone(), queue }, export)))
    }

    pub(crate) fn begin(&self, headers: &TraceHeaders) -> TraceContext {
        let trace_id = u128::from_be_bytes(RandomIdGenerator::default().new_trace_id().to_bytes()).max(1);
        let ids = RandomIds { trace_id, server_span: span_id(), engine_span: span_id() };
        TraceContext::new(headers, &self.settings.tracing, ids)
    }

    /// Queues a sampled request's trace for export, without blocking.
    pub(crate) fn finish(&self, record: &RequestLog) {
        if !record.context.as_ref().is_some_and(|context| context.is_sampled) {
            return;
        }
        match self.queue.try_reserve() {
            Ok(place) => place.send(record.clone()),
            Err(_) => _ = self.stats.overflowed.fetch_add(1, Ordering::Relaxed),
        }
    }
}

fn span_id() -> u64 {
    u64::from_be_bytes(RandomIdGenerator::default().new_span_id().to_bytes()).max(1)
}
