//! Encodes a finished request as the OpenTelemetry event `gen_ai.client.inference.operation.details`, either in a log
//! record or attached to a span.

use llmgw_config::settings::ContentExport;
use llmgw_epp_core::{Time, content::Content};
use opentelemetry_proto::tonic::{
    collector::{logs::v1::ExportLogsServiceRequest, trace::v1::ExportTraceServiceRequest},
    common::v1::{AnyValue, ArrayValue, InstrumentationScope, KeyValue, KeyValueList, any_value},
    logs::v1::{LogRecord, ResourceLogs, ScopeLogs},
    resource::v1::Resource,
    trace::v1::{ResourceSpans, ScopeSpans, Span, Status, span, status::StatusCode},
};
use opentelemetry_sdk::trace::{IdGenerator, RandomIdGenerator};
use prost::Message;
use serde_json::{Value, json};

use super::FinishedRequest;
use crate::{pipeline::RequestLog, traces::operation_name};

const EVENT_NAME: &str = "gen_ai.client.inference.operation.details";

pub(super) fn encode(batch: &[FinishedRequest], settings: &ContentExport) -> Vec<u8> {
    let resource = Some(Resource { attributes: key_values(json!({"service.name": "llmgw"})), ..Resource::default() });
    let scope = Some(InstrumentationScope { name: "llmgw".into(), ..InstrumentationScope::default() });
    let events = batch.iter().map(|finished| Event::of(finished, settings.max_text_bytes.0));
    if settings.sends_logs() {
        let logs = ScopeLogs { scope, log_records: events.map(Event::into_log).collect(), ..ScopeLogs::default() };
        let resource_logs = vec![ResourceLogs { resource, scope_logs: vec![logs], ..ResourceLogs::default() }];
        ExportLogsServiceRequest { resource_logs }.encode_to_vec()
    } else {
        let spans = ScopeSpans { scope, spans: events.map(Event::into_span).collect(), ..ScopeSpans::default() };
        let resource_spans = vec![ResourceSpans { resource, scope_spans: vec![spans], ..ResourceSpans::default() }];
        ExportTraceServiceRequest { resource_spans }.encode_to_vec()
    }
}

struct Event<'a> {
    record: &'a RequestLog,
    operation: &'static str,
    attributes: Vec<KeyValue>,
    /// The attributes that hold the prompt and the response.
    messages: [(&'static str, Value); 3],
}

impl<'a> Event<'a> {
    fn of(FinishedRequest { capture, record }: &'a FinishedRequest, max_text_bytes: usize) -> Self {
        let content = Content::of(capture.api, &capture.request, &capture.response, max_text_bytes);
        let operation = operation_name(capture.api);
        let labels = &record.labels;
        let attributes = key_values(json!({
            "gen_ai.operation.name": operation,
            "gen_ai.provider.name": record.replica().map(|replica| replica.engine.name()),
            "gen_ai.request.model": record.model,
            "gen_ai.response.model": record.served_model(),
            "gen_ai.usage.input_tokens": record.usage.prompt,
            "gen_ai.usage.output_tokens": record.usage.completion,
            "gen_ai.usage.cache_read.input_tokens": record.usage.cached,
            "error.type": record.code,
            "user.id": Some(&labels.end_user).filter(|user| !user.is_empty()),
            "llmgw.tags": Some(&labels.tags).filter(|tags| !tags.is_empty()),
            "llmgw.team": record.tenant,
            "llmgw.key": record.key,
            "llmgw.request_id": record.request_id,
            "llmgw.cost_micros": record.cost().map(|cost| cost.0),
            "llmgw.content.truncated": content.is_truncated || capture.lacks_prompt || capture.lacks_end,
        }));
        let messages = [
            ("gen_ai.system_instructions", content.system_instructions),
            ("gen_ai.input.messages", content.input_messages),
            ("gen_ai.output.messages", content.output_messages),
        ];
        Self { record, operation, attributes, messages }
    }

    fn ended(&self) -> u64 {
        nanos(self.record.arrived + self.record.duration)
    }

    /// Builds a log record, which is linked to the request's trace if tracing is on.
    fn into_log(self) -> LogRecord {
        let time_unix_nano = self.ended();
        let trace = self.record.context.as_deref();
        let messages = key_values(self.messages.into_iter().filter(|(_, list)| *list != json!([])).collect());
        LogRecord {
            event_name: EVENT_NAME.into(),
            time_unix_nano,
            trace_id: trace.map(|trace| trace.trace_id.to_be_bytes().into()).unwrap_or_default(),
            span_id: trace.map(|trace| trace.engine_span.to_be_bytes().into()).unwrap_or_default(),
            attributes: [self.attributes, messages].concat(),
            ..LogRecord::default()
        }
    }

    /// Builds a span that is the root of a new trace, because the destination has none of the request's other spans.
    fn into_span(self) -> Span {
        let ended = self.ended();
        let given = self.messages.into_iter().filter(|(_, list)| *list != json!([]));
        // Spans have no structured attributes, so the GenAI conventions put the messages in JSON strings.
        let messages = key_values(given.map(|(name, list)| (name, list.to_string())).collect());
        let event =
            span::Event { name: EVENT_NAME.into(), time_unix_nano: ended, attributes: messages, ..Default::default() };
        let error = self.record.code.filter(|_| self.record.has_failed());
        let ids = RandomIdGenerator::default();
        Span {
            trace_id: ids.new_trace_id().to_bytes().into(),
            span_id: ids.new_span_id().to_bytes().into(),
            name: format!("{} {}", self.operation, self.record.served_model()),
            kind: span::SpanKind::Client.into(),
            start_time_unix_nano: nanos(self.record.arrived),
            end_time_unix_nano: ended,
            attributes: self.attributes,
            events: vec![event],
            status: error.map(|code| Status { code: StatusCode::Error.into(), message: code.into() }),
            ..Span::default()
        }
    }
}

fn nanos(time: Time) -> u64 {
    time.as_nanos() as u64
}

/// Converts the non-null members of a JSON object to OTLP attributes.
fn key_values(object: Value) -> Vec<KeyValue> {
    let Value::Object(members) = object else { return Vec::new() };
    let given = members.into_iter().filter(|(_, value)| !value.is_null());
    given.map(|(key, value)| KeyValue { key, value: Some(any_value(value)), ..KeyValue::default() }).collect()
}

fn any_value(json: Value) -> AnyValue {
    use any_value::Value as Any;
    let value = match json {
        Value::Null => None,
        Value::Bool(flag) => Some(Any::BoolValue(flag)),
        Value::Number(number) => number.as_i64().map(Any::IntValue).or(number.as_f64().map(Any::DoubleValue)),
        Value::String(text) => Some(Any::StringValue(text)),
        Value::Array(items) => Some(Any::ArrayValue(ArrayValue { values: items.into_iter().map(any_value).collect() })),
        object @ Value::Object(_) => Some(Any::KvlistValue(KeyValueList { values: key_values(object) })),
    };
    AnyValue { value }
}
