//! Converts a finished request into spans, named after OpenTelemetry's conventions for HTTP and for generative AI.

use std::{ops::Range, sync::Arc, time::SystemTime};

use llmgw_epp_core::{
    Api, Time,
    dispatch::{DispatchTrace, Grant},
    trace_context::TraceContext,
};
use opentelemetry::{
    InstrumentationScope, KeyValue, Value,
    trace::{SpanContext, SpanKind, Status, TraceFlags},
};
use opentelemetry_sdk::trace::{SpanData, SpanEvents, SpanLinks};

use super::span_id;
use crate::pipeline::RequestLog;

/// The server span, and a child for each stage that the request reached.
pub(super) fn of(record: &RequestLog) -> Vec<SpanData> {
    let (Some(context), Some(api)) = (&record.context, record.api) else { return Vec::new() };
    let request = Request { record, context, api, ended: record.arrived + record.duration };
    let mut spans = vec![request.server()];
    let (Some(queued), Some(trace)) = (record.queued, &record.dispatch_trace) else { return spans };
    let dequeued = queued + trace.waited;
    spans.push(request.queue(trace, queued..dequeued));
    if let (Some(grant), Some(released)) = (&record.grant, record.released) {
        spans.extend([request.pick(trace, grant, dequeued..released), request.engine(grant, released)]);
    }
    spans
}

struct Request<'a> {
    record: &'a RequestLog,
    context: &'a TraceContext,
    api: Api,
    ended: Time,
}

impl Request<'_> {
    fn server(&self) -> SpanData {
        let record = self.record;
        let attributes = [
            text("http.request.method", "POST"),
            text("http.route", self.api.path()),
            text("url.path", self.api.path()),
            count("http.response.status_code", record.status),
            text("llmgw.request_id", &record.request_id),
            text("llmgw.band", &record.band),
        ];
        let optional = [
            record.model.as_deref().map(|model| text("gen_ai.request.model", model)),
            record.team().map(|team| text("llmgw.team", team)),
            record.cost().map(|cost| KeyValue::new("llmgw.cost_micros", cost.0)),
        ];
        let name = format!("POST {}", self.api.path());
        let span = self.span(self.context.server_span, name, record.arrived..self.ended, attributes, optional);
        SpanData {
            parent_span_id: self.context.client_span.unwrap_or(0).into(),
            parent_span_is_remote: self.context.client_span.is_some(),
            span_kind: SpanKind::Server,
            // A client's mistake is not a server's error.
            ..self.with_ending(span, record.status >= 500)
        }
    }

    fn queue(&self, trace: &DispatchTrace, time: Range<Time>) -> SpanData {
        let attributes = [
            text("llmgw.band", &self.record.band),
            text("llmgw.queue.model", &trace.queue),
            count("llmgw.queue.found_waiting", trace.found_waiting),
        ];
        let span = self.span(span_id(), "queue".into(), time, attributes, []);
        if self.record.grant.is_some() { span } else { self.with_ending(span, !self.record.client_left()) }
    }

    fn pick(&self, trace: &DispatchTrace, grant: &Grant, time: Range<Time>) -> SpanData {
        let attributes = [
            text("llmgw.pick.profile", &trace.profile),
            count("llmgw.pick.scored", trace.scored),
            count("llmgw.pick.filtered", trace.filtered),
            text("llmgw.cache.decision", grant.cache.name()),
            KeyValue::new("llmgw.cache.match_ratio", grant.match_ratio),
        ];
        let choice = grant.replicas.first().map(|replica| text("llmgw.replica", &replica.name));
        self.span(span_id(), "pick".into(), time, attributes, [choice])
    }

    fn engine(&self, grant: &Grant, released: Time) -> SpanData {
        let record = self.record;
        let operation = operation_name(self.api);
        let model = record.model.as_deref().unwrap_or(&grant.served_model);
        let replica = record.replica();
        let attributes = [
            text("gen_ai.operation.name", operation),
            text("gen_ai.request.model", model),
            KeyValue::new("gen_ai.request.stream", record.is_stream),
            text("gen_ai.response.model", &grant.served_model),
            count("gen_ai.usage.input_tokens", record.usage.prompt),
            count("gen_ai.usage.output_tokens", record.usage.completion),
            KeyValue::new("llmgw.usage.estimated", record.usage.estimated),
            count("llmgw.attempts", record.attempts),
        ];
        let first_chunk = record.ttft.map(|ttft| (record.arrived + ttft).saturating_sub(released));
        let optional = [
            record.usage.cached.map(|cached| count("gen_ai.usage.cache_read.input_tokens", cached)),
            first_chunk.map(|wait| KeyValue::new("gen_ai.response.time_to_first_chunk", wait.as_secs_f64())),
            replica.map(|replica| text("gen_ai.provider.name", replica.engine.name())),
            replica.map(|replica| KeyValue::new("server.address", replica.socket().ip().to_string())),
            replica.map(|replica| count("server.port", replica.socket().port())),
            replica.map(|replica| text("llmgw.replica", &replica.name)),
            replica.map(|replica| text("llmgw.pool", &replica.pool)),
        ];
        let name = format!("{operation} {model}");
        let span = self.span(self.context.engine_span, name, released..self.ended, attributes, optional);
        SpanData { span_kind: SpanKind::Client, ..self.with_ending(span, !record.client_left()) }
    }

    /// Builds a span whose parent is the server span.
    fn span(
        &self,
        id: u64,
        name: String,
        time: Range<Time>,
        attributes: impl IntoIterator<Item = KeyValue>,
        optional: impl IntoIterator<Item = Option<KeyValue>>,
    ) -> SpanData {
        let state = self.context.state.parse().unwrap_or_default();
        SpanData {
            span_context: SpanContext::new(self.context.trace_id.into(), id.into(), TraceFlags::SAMPLED, false, state),
            parent_span_id: self.context.server_span.into(),
            parent_span_is_remote: false,
            span_kind: SpanKind::Internal,
            name: name.into(),
            start_time: SystemTime::UNIX_EPOCH + time.start,
            end_time: SystemTime::UNIX_EPOCH + time.end,
            attributes: attributes.into_iter().chain(optional.into_iter().flatten()).collect(),
            dropped_attributes_count: 0,
            events: SpanEvents::default(),
            links: SpanLinks::default(),
            status: Status::Unset,
            instrumentation_scope: InstrumentationScope::builder("llmgw").build(),
        }
    }

    /// Records how the request ended. Only the error code is exported, because an error message may quote the client.
    fn with_ending(&self, mut span: SpanData, counts_as_error: bool) -> SpanData {
        let Some(code) = self.record.code else { return span };
        span.attributes.push(text("llmgw.code", code));
        if counts_as_error {
            span.attributes.push(text("error.type", code));
            span.status = Status::error(code);
        }
        span
    }
}

pub(crate) fn operation_name(api: Api) -> &'static str {
    match api {
        Api::Chat | Api::Responses | Api::Messages => "chat",
        Api::Completions => "text_completion",
        Api::Embeddings => "embeddings",
        Api::Rerank => "rerank",
        Api::CountTokens | Api::Tokenize | Api::Detokenize => "tokenize",
        Api::Transcription => "transcription",
        Api::Translation => "translation",
    }
}

fn text(key: &'static str, value: &str) -> KeyValue {
    KeyValue::new(key, Arc::<str>::from(value))
}

fn count(key: &'static str, value: impl TryInto<i64>) -> KeyValue {
    KeyValue::new(key, Value::I64(value.try_into().unwrap_or(i64::MAX)))
}
