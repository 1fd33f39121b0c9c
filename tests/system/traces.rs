//! OpenTelemetry traces, as a collector and an engine see them.

use std::{fs, net::SocketAddr, path::Path, sync::Arc};

use llmgw_testkit::{Sim, model, until};
use opentelemetry_proto::tonic::{
    collector::trace::v1::{
        ExportTraceServiceRequest, ExportTraceServiceResponse,
        trace_service_server::{TraceService, TraceServiceServer},
    },
    common::v1::{KeyValue, any_value},
    trace::v1::{Span, span::SpanKind, status::StatusCode},
};
use parking_lot::Mutex;
use rustix::process::Signal;
use tokio::net::{TcpListener, TcpSocket};
use tokio_stream::wrappers::TcpListenerStream;
use tokio_util::task::AbortOnDropHandle;
use tonic::{
    Request, Response, Status,
    transport::{Identity, Server, ServerTlsConfig},
};

use super::*;
use crate::commands::llmgw;

const TRACE: &str = "0123456789abcdef0123456789abcdef";
const CLIENT_SPAN: &str = "fedcba9876543210";

#[derive(Clone, Default)]
struct ExportLog(Arc<Mutex<Vec<Request<ExportTraceServiceRequest>>>>);

#[tonic::async_trait]
impl TraceService for ExportLog {
    async fn export(
        &self,
        request: Request<ExportTraceServiceRequest>,
    ) -> Result<Response<ExportTraceServiceResponse>, Status> {
        self.0.lock().push(request);
        Ok(Response::new(ExportTraceServiceResponse::default()))
    }
}

/// An OTLP collector that records every export it receives.
struct Collector {
    address: SocketAddr,
    exports: ExportLog,
    _task: AbortOnDropHandle<Result<(), tonic::transport::Error>>,
}

impl Collector {
    async fn start() -> Self {
        Self::serve(TcpListener::bind("127.0.0.1:0").await.unwrap(), Server::builder())
    }

    fn serve(listener: TcpListener, mut server: Server) -> Self {
        let address = listener.local_addr().unwrap();
        let exports = ExportLog::default();
        let router = server.add_service(TraceServiceServer::new(exports.clone()));
        let task = tokio::spawn(router.serve_with_incoming(TcpListenerStream::new(listener)));
        Self { address, exports, _task: AbortOnDropHandle::new(task) }
    }

    fn spans(&self, trace_id: &str) -> Vec<Span> {
        let exports = self.exports.0.lock();
        let resources = exports.iter().flat_map(|export| &export.get_ref().resource_spans);
        let spans = resources.flat_map(|resource| &resource.scope_spans).flat_map(|scope| &scope.spans);
        spans.filter(|span| hex::encode(&span.trace_id) == trace_id).cloned().collect()
    }

    /// Waits for a trace. A request's spans arrive in one export, with the server span first.
    async fn trace<const SPANS: usize>(&self, trace_id: &str) -> [Span; SPANS] {
        until("the trace has come", async || !self.spans(trace_id).is_empty()).await;
        self.spans(trace_id).try_into().unwrap()
    }
}

fn parent(flags: &str) -> String {
    format!("00-{TRACE}-{CLIENT_SPAN}-{flags}")
}

#[track_caller]
fn assert_attributes(attributes: &[KeyValue], expected: Value) {
    for (key, expected) in expected.as_object().unwrap() {
        let found = attributes.iter().find(|attribute| attribute.key == *key);
        let value = match found.and_then(|attribute| attribute.value.clone()?.value) {
            Some(any_value::Value::StringValue(text)) => json!(text),
            Some(any_value::Value::IntValue(number)) => json!(number),
            Some(any_value::Value::BoolValue(flag)) => json!(flag),
            Some(any_value::Value::DoubleValue(number)) if number > 0.0 => json!("positive"),
            None => Value::Null,
            other => panic!("{key} is {other:?}"),
        };
        assert_eq!(value, *expected, "{key}");
    }
}

fn is_error(span: &Span) -> bool {
    span.status.as_ref().is_some_and(|status| status.code() == StatusCode::Error)
}

async fn trace_id_of(gateway: &Gateway, response: &HttpResponse) -> String {
    gateway.record_of(response).await["trace_id"].as_str().unwrap().to_owned()
}

#[tokio::test]
async fn a_request_is_one_connected_trace_from_its_client_to_its_engine() {
    let collector = Collector::start().await;
    let mock = Mock::start().await;
    let settings = json!({
        "auth": {"enabled": true},
        "admission": {"targetWaitingPerReplica": 0, "queueTtl": "5m"},
        "tracing": {
            "endpoint": format!("http://{}", collector.address), "sampleRatio": 0,
            "headers": {"X-Scope-OrgID": "ml"}, "resourceAttributes": {"k8s.cluster.name": "hall-a"},
        },
    });
    let resources = model("sim", &[mock.address], json!({"each": {"maxConcurrency": 1}}));
    let gateway = Gateway::up(&resources, &settings.to_string()).await;
    let key = gateway.ctl("keys create -p acme/search/web/k").await.unwrap().trim().to_owned();
    gateway.admin.until_metric("llmgw_keys", &[], 1.0).await;
    let client = gateway.client.clone().with_key(&key);

    let ahead = open(&client, CHAT, &[], chat(1, false));
    let running = mock.receive().await;
    let traced = open(&client, CHAT, &[("traceparent", &parent("01")), ("tracestate", "vendor=1")], chat(9, true));
    gateway.admin.until_metric("llmgw_admission_queue_depth", &[], 1.0).await;
    let queued_at = std::time::UNIX_EPOCH.elapsed().unwrap().as_nanos() as u64;
    running.reply_ok();
    let received = mock.receive().await;
    let engine_headers = received.headers.clone();
    let usage = json!({"choices": [], "usage": {
        "prompt_tokens": 12, "completion_tokens": 2, "prompt_tokens_details": {"cached_tokens": 8},
    }});
    received.reply(200, EVENTS, format!("{}data: {usage}\n\n{DONE}", TOKEN.replace('é', "private answer")));
    let response = finish(traced).await;

    let [server, queue, pick, engine] = collector.trace(TRACE).await;
    assert_eq!(
        [&server, &queue, &pick, &engine].map(|span| (&*span.name, span.kind())),
        [
            ("POST /v1/chat/completions", SpanKind::Server),
            ("queue", SpanKind::Internal),
            ("pick", SpanKind::Internal),
            ("chat sim", SpanKind::Client),
        ]
    );
    assert_eq!((&*hex::encode(&server.parent_span_id), &*server.trace_state), (CLIENT_SPAN, "vendor=1"));
    let mut times = vec![server.start_time_unix_nano];
    for child in [&queue, &pick, &engine] {
        assert!(child.parent_span_id == server.span_id && child.span_id != server.span_id && !is_error(child));
        times.extend([child.start_time_unix_nano, child.end_time_unix_nano]);
    }
    times.insert(2, queued_at);
    times.push(server.end_time_unix_nano);
    assert!(times.is_sorted(), "{times:?}");

    let forwarded = Vec::from_iter(engine_headers.get_all("traceparent"));
    assert_eq!(forwarded, [&format!("00-{TRACE}-{}-01", hex::encode(&engine.span_id))]);
    assert_eq!(engine_headers["tracestate"], "vendor=1");
    assert_eq!(trace_id_of(&gateway, &response).await, TRACE);
    assert_attributes(
        &server.attributes,
        json!({
            "http.route": CHAT, "http.response.status_code": 200, "llmgw.team": "acme/search", "llmgw.cost_micros": 14,
            "llmgw.request_id": response.header("x-request-id"), "error.type": null,
        }),
    );
    assert_attributes(&pick.attributes, json!({"llmgw.replica": "sim/e0", "llmgw.pick.scored": 1}));
    assert_attributes(
        &engine.attributes,
        json!({
            "gen_ai.operation.name": "chat", "gen_ai.provider.name": "vllm", "gen_ai.request.model": "sim",
            "gen_ai.response.model": "sim", "gen_ai.request.stream": true, "gen_ai.usage.input_tokens": 12,
            "gen_ai.usage.output_tokens": 2, "gen_ai.usage.cache_read.input_tokens": 8,
            "gen_ai.response.time_to_first_chunk": "positive", "server.port": mock.address.port(),
        }),
    );

    assert!(gateway.record_of(&finish(ahead).await).await["trace_id"].is_null(), "a ratio of 0 samples nothing");
    gateway.admin.until_metric("llmgw_traces_total", &["exported"], 1.0).await;
    let export = collector.exports.0.lock().pop().unwrap();
    assert_eq!(export.metadata().get("x-scope-orgid").unwrap(), "ml");
    let resource = export.get_ref().resource_spans[0].resource.as_ref().unwrap();
    assert_attributes(&resource.attributes, json!({"service.name": "llmgw", "k8s.cluster.name": "hall-a"}));
    let sent = format!("{export:?}");
    assert!(
        sent.contains("acme/search") && !["hello there", "private", &key[..17]].iter().any(|text| sent.contains(text))
    );
}

#[tokio::test]
async fn a_malformed_parent_begins_a_new_trace_and_an_unsampled_one_is_only_passed_on() {
    let collector = Collector::start().await;
    let (mock, gateway) = mock_behind_gateway(&format!("tracing: {{endpoint: 'http://{}'}}", collector.address)).await;
    let exchange = async |parent: &str| {
        let request = open(&gateway.client, CHAT, &[("traceparent", parent), ("tracestate", "a=1")], chat(1, false));
        let received = mock.receive().await;
        let header = |name| received.headers.get(name).map(|value| value.to_str().unwrap().to_owned());
        let headers = (header("traceparent").unwrap(), header("tracestate"));
        received.reply_ok();
        (trace_id_of(&gateway, &finish(request).await).await, headers)
    };
    let (logged, (forwarded, state)) = exchange(&parent("00")).await;
    assert!(forwarded.starts_with(&format!("00-{TRACE}-")) && forwarded.ends_with("-00"), "{forwarded}");
    assert_eq!((&*logged, state.as_deref()), (TRACE, Some("a=1")));

    let (trace_id, headers) = exchange(&parent("01").to_uppercase()).await;
    let [server, _, _, engine] = collector.trace(&trace_id).await;
    assert_eq!(headers, (format!("00-{trace_id}-{}-01", hex::encode(&engine.span_id)), None));
    assert!(trace_id != TRACE && server.parent_span_id.is_empty() && collector.spans(TRACE).is_empty());
}

#[tokio::test]
async fn a_failure_is_marked_on_the_stage_where_it_happened() {
    let collector = Collector::start().await;
    let mock = Mock::start().await;
    let settings = format!(
        "tracing: {{endpoint: 'http://{}'}}\nadmission: {{targetWaitingPerReplica: 0, queueTtl: 50ms}}",
        collector.address
    );
    let gateway = Gateway::up(&model("sim", &[mock.address], json!({"each": {"maxConcurrency": 1}})), &settings).await;
    let unknown = gateway.post(CHAT, &json!({"model": "made up by the client"})).await;
    let failing = open(&gateway.client, CHAT, &[], chat(1, false));
    let running = mock.receive().await;
    let late = gateway.post(CHAT, &chat(1, false)).await;
    running.reply(500, "text/plain", "it quotes the prompt");

    let [server] = collector.trace(&trace_id_of(&gateway, &unknown).await).await;
    assert_attributes(&server.attributes, json!({"llmgw.code": "model_not_found", "error.type": null}));
    assert!(!is_error(&server));
    let spans: [_; 2] = collector.trace(&trace_id_of(&gateway, &late).await).await;
    assert_eq!(spans.each_ref().map(is_error), [true, true]);
    assert_attributes(&spans[1].attributes, json!({"error.type": "queue_timeout"}));
    let spans: [_; 4] = collector.trace(&trace_id_of(&gateway, &finish(failing).await).await).await;
    assert_eq!(spans.each_ref().map(is_error), [true, false, false, true]);
    assert_attributes(&spans[3].attributes, json!({"error.type": "engine_error"}));
    let sent = format!("{:?}", collector.exports.0.lock());
    assert!(!sent.contains("made up") && !sent.contains("quotes"));
}

#[tokio::test]
async fn with_tracing_off_a_clients_headers_are_passed_on_unchanged() {
    let (mock, gateway) = mock_behind_gateway("").await;
    let request = open(&gateway.client, CHAT, &[("traceparent", &parent("01")), ("tracestate", "a=1")], chat(1, false));
    let received = mock.receive().await;
    assert_eq!([&received.headers["traceparent"], &received.headers["tracestate"]], [&parent("01"), "a=1"]);
    received.reply_ok();
    assert!(gateway.record_of(&finish(request).await).await["trace_id"].is_null());
    let _request = open(&gateway.client, CHAT, &[], chat(1, false));
    assert!(!mock.receive().await.headers.contains_key("traceparent"));
}

fn serving_tls(directory: &Path) -> Server {
    for command in ["init-ca", "issue-server 127.0.0.1"] {
        llmgw(&format!("ctl cert {command} --dir {}", directory.display()), &[]).unwrap();
    }
    let [cert, key] = ["server.pem", "server-key.pem"].map(|name| fs::read(directory.join(name)).unwrap());
    Server::builder().tls_config(ServerTlsConfig::new().identity(Identity::from_pem(cert, key))).unwrap()
}

#[tokio::test]
async fn a_request_that_ends_during_the_drain_reaches_a_collector_over_tls() {
    let directory = tempfile::tempdir().unwrap();
    let collector = Collector::serve(TcpListener::bind("127.0.0.1:0").await.unwrap(), serving_tls(directory.path()));
    let endpoint = format!("https://{}", collector.address);
    let tracing = json!({"endpoint": endpoint, "caFile": directory.path().join("ca.pem"), "timeout": "1m"});
    let (mock, mut gateway) = mock_behind_gateway(&json!({"tracing": tracing}).to_string()).await;
    let request = open(&gateway.client, CHAT, &[("traceparent", &parent("01"))], chat(1, false));
    let received = mock.receive().await;
    gateway.process.signal(Signal::TERM);
    gateway.process.logged("draining").await;
    received.reply_ok();
    assert_eq!(finish(request).await.status, 200);
    assert!(gateway.process.exit().await.success());
    assert_eq!(collector.spans(TRACE).len(), 4);
}

#[tokio::test]
async fn a_hung_collector_blocks_no_request_and_the_trace_queue_is_bounded() {
    let sim = Sim::start(FAST).await;
    let unresponsive = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let endpoint = format!("http://{}", unresponsive.local_addr().unwrap());
    let settings = json!({"tracing": {"endpoint": endpoint, "timeout": "1h", "maxQueuedTraces": 2}});
    let gateway = Gateway::over(&[sim.address], &settings.to_string()).await;
    assert_eq!(gateway.post(CHAT, &chat(1, false)).await.status, 200);
    let _stuck_export = unresponsive.accept().await.unwrap();
    for _ in 0..20 {
        assert_eq!(gateway.post(CHAT, &chat(1, false)).await.status, 200);
    }
    gateway.admin.until_metric("llmgw_traces_total", &["queue_full"], 18.0).await;
    gateway.admin.settled().await;
}

#[tokio::test]
async fn a_collector_outage_is_logged_once_and_export_resumes_afterwards() {
    let sim = Sim::start(FAST).await;
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let settings = format!("tracing: {{endpoint: 'http://{}'}}", socket.local_addr().unwrap());
    let gateway = Gateway::over(&[sim.address], &settings).await;
    for failed in [1.0, 2.0] {
        assert_eq!(gateway.post(CHAT, &chat(1, false)).await.status, 200);
        gateway.admin.until_metric("llmgw_traces_total", &["failed"], failed).await;
    }
    let collector = Collector::serve(socket.listen(16).unwrap(), Server::builder());
    let response = gateway.post(CHAT, &chat(1, false)).await;
    collector.trace::<4>(&trace_id_of(&gateway, &response).await).await;
    gateway.process.logged("the collector takes traces again").await;
    assert_eq!(gateway.process.log().matches("the collector takes no traces").count(), 1);
}
