//! The picker behind Envoys that are configured as other gateways configure theirs.

use std::net::SocketAddr;

use llmgw_proto::transport::Address;
use llmgw_testkit::{Admin, Deployment, Process, Sim, model, until};
use tonic_health::pb::{HealthCheckRequest, health_check_response::ServingStatus, health_client::HealthClient};

use super::*;

const DESTINATION: &str = "x-gateway-destination-endpoint";
const SATURATED_METRICS: &str =
    "vllm:num_requests_running 1\nvllm:num_requests_waiting 900\nvllm:kv_cache_usage_perc 1.0\n";

/// A picker in inference extension mode, behind an Envoy that llmgw did not configure.
struct ForeignGateway {
    client: Client,
    picker: Process,
    _others: (Process, Process, Deployment),
}

fn typed(name: &str, mut config: Value) -> Value {
    config["@type"] = format!("type.googleapis.com/envoy.extensions.{name}").into();
    config
}

fn assignment(name: &str, addresses: &[SocketAddr]) -> Value {
    let endpoint = |address: &SocketAddr| json!({"endpoint": {"address": {"socket_address": {"address": address.ip(), "port_value": address.port()}}}});
    json!({"cluster_name": name, "endpoints": [{"lb_endpoints": Vec::from_iter(addresses.iter().map(endpoint))}]})
}

/// Istio's cluster reads only the metadata, tries its endpoints in order, and reports which one served.
fn istio_cluster(pool: &[SocketAddr]) -> Value {
    let key = |name: &str| json!({"key": "envoy.lb", "path": [{"key": name}]});
    let policy = |name: &str, config| json!({"policies": [{"typed_extension_config": {"name": "policy", "typed_config": typed(name, config)}}]});
    let config = json!({
        "override_host_sources": [{"metadata": key(DESTINATION)}],
        "selected_host_key": key("x-gateway-destination-endpoint-served"),
        "fallback_policy": policy("load_balancing_policies.round_robin.v3.RoundRobin", json!({})),
    });
    let balancing = policy("load_balancing_policies.override_host.v3.OverrideHost", config);
    json!({"name": "pool", "load_assignment": assignment("pool", pool), "load_balancing_policy": balancing})
}

/// Envoy AI Gateway's cluster reads only the header, which must hold one address.
fn envoy_ai_gateway_cluster() -> Value {
    let by_header = json!({"use_http_header": true, "http_header_name": DESTINATION});
    json!({"name": "pool", "type": "ORIGINAL_DST", "lb_policy": "CLUSTER_PROVIDED", "original_dst_lb_config": by_header})
}

impl ForeignGateway {
    /// The header `x-subset` becomes the subset hint.
    async fn start(engines: &[SocketAddr], pool: Value, body_mode: &str, flags: &[&str], settings: &str) -> Self {
        let files = Deployment::new(&model("sim", engines, json!({"aliases": ["alias"]})), settings);
        let controller = files.controller().await;
        let socket = files.socket("controller");
        let listen = ["--listen", "127.0.0.1:0", "--health-listen", &files.socket("health")];
        let picker = files
            .role(&[&["epp", "--inference-extension", "--controller", &socket], &listen[..], flags].concat())
            .await;
        let hint =
            json!({"metadata_namespace": "envoy.lb.subset_hint", "key": "x-gateway-destination-endpoint-subset"});
        let trailers = if body_mode == "BUFFERED" { "SKIP" } else { "SEND" };
        let ext_proc = json!({
            "grpc_service": {"envoy_grpc": {"cluster_name": "picker"}},
            "message_timeout": "300s",
            "processing_mode": {"request_body_mode": body_mode, "response_body_mode": body_mode, "request_trailer_mode": "SEND", "response_trailer_mode": trailers},
            "metadata_options": {"receiving_namespaces": {"untyped": ["envoy.lb"]}, "forwarding_namespaces": {"untyped": ["envoy.lb", "envoy.lb.subset_hint"]}},
        });
        let retries = json!({"retry_on": "retriable-status-codes", "retriable_status_codes": [503], "num_retries": 1});
        let to_pool = json!({"cluster": "pool", "retry_policy": retries});
        let routes = json!([
            {"match": {"prefix": "/", "headers": [{"name": "x-team"}]}, "route": to_pool, "response_headers_to_add": [{"header": {"key": "x-route", "value": "team"}}]},
            {"match": {"prefix": "/"}, "route": to_pool},
        ]);
        let manager = json!({
            "stat_prefix": "foreign",
            "route_config": {"virtual_hosts": [{"name": "all", "domains": ["*"], "routes": routes}]},
            "http_filters": [
                {"name": "hint", "typed_config": typed("filters.http.header_to_metadata.v3.Config", json!({"request_rules": [{"header": "x-subset", "on_header_present": hint}]}))},
                {"name": "picker", "typed_config": typed("filters.http.ext_proc.v3.ExternalProcessor", ext_proc)},
                {"name": "router", "typed_config": typed("filters.http.router.v3.Router", json!({}))},
            ],
        });
        let filter = json!({"name": "http", "typed_config": typed("filters.network.http_connection_manager.v3.HttpConnectionManager", manager)});
        let http2 = typed(
            "upstreams.http.v3.HttpProtocolOptions",
            json!({"explicit_http_config": {"http2_protocol_options": {}}}),
        );
        let mut to_picker = json!({
            "name": "picker",
            "load_assignment": assignment("picker", &[picker.address("listen").await]),
            "typed_extension_protocol_options": {"envoy.extensions.upstreams.http.v3.HttpProtocolOptions": http2},
        });
        if !flags.contains(&"--no-tls") {
            to_picker["transport_socket"] =
                json!({"name": "tls", "typed_config": typed("transport_sockets.tls.v3.UpstreamTlsContext", json!({}))});
        }
        let any_port = json!({"socket_address": {"address": "127.0.0.1", "port_value": 0}});
        let listener = json!({"name": "foreign", "address": any_port, "filter_chains": [{"filters": [filter]}]});
        let config = json!({"admin": {"address": any_port}, "static_resources": {"listeners": [listener], "clusters": [pool, to_picker]}});
        let (envoy, address) = files.envoy_with("foreign", &config).await;

        let health = HealthClient::new(files.socket("health").parse::<Address>().unwrap().connect(None).await.unwrap());
        for service in
            ["", "liveness", "readiness", "inference-extension", "envoy.service.ext_proc.v3.ExternalProcessor"]
        {
            let status = async || {
                health
                    .clone()
                    .check(HealthCheckRequest { service: service.into() })
                    .await
                    .map(|response| response.get_ref().status())
            };
            until("the picker is healthy", async || {
                status().await.is_ok_and(|status| status == ServingStatus::Serving)
            })
            .await;
        }
        Self { client: Client::new(address), picker, _others: (controller, envoy, files) }
    }

    async fn send(&self, headers: &[(&str, &str)], body: &Value) -> HttpResponse {
        self.client.post(CHAT, headers, body.to_string()).await.unwrap()
    }
}

#[tokio::test]
async fn behind_istio_destinations_are_tried_in_order_and_the_serving_replica_is_reported() {
    let busy = Sim::start("--error-status 503").await;
    let idle = Sim::start("").await;
    let other_model = Mock::start().await;
    let pool = istio_cluster(&[other_model.address, busy.address, idle.address]);
    let gateway = ForeignGateway::start(
        &[busy.address, idle.address],
        pool,
        "FULL_DUPLEX_STREAMED",
        &["--destinations", "2"],
        "",
    )
    .await;
    until("a request was first sent to the busy one", async || {
        let response = gateway.send(&[], &chat(3, true)).await;
        assert!(response.text().ends_with(DONE), "{}", response.text());
        assert_eq!(response.header("x-llmgw-replica"), "sim/e1");
        gateway.picker.log().contains(r#""attempts":2"#)
    })
    .await;
    assert!(!other_model.has_received().await);
}

#[tokio::test]
async fn behind_envoy_ai_gateway_one_address_goes_in_the_header_in_either_body_mode() {
    for (mode, flags) in [("FULL_DUPLEX_STREAMED", &[][..]), ("BUFFERED", &[]), ("BUFFERED", &["--no-tls"])] {
        let engines = [Sim::start("").await, Sim::start("").await];
        let decoy = Mock::start().await;
        let addresses = engines.each_ref().map(|engine| engine.address);
        let gateway = ForeignGateway::start(&addresses, envoy_ai_gateway_cluster(), mode, flags, "").await;
        let long = json!({"model": "alias", "messages": [{"role": "user", "content": "word ".repeat(30_000)}], "max_tokens": 2});
        let response = gateway.send(&[(DESTINATION, &decoy.address.to_string())], &long).await;
        assert_eq!((response.status, &response.json()["usage"]["completion_tokens"]), (200, &json!(2)), "{mode}");
        let stream = gateway.send(&[("x-team", "a")], &chat(3, true)).await;
        assert_eq!(stream.header("x-route"), "team");
        assert!(stream.text().ends_with(DONE) && !stream.text().contains("usage"), "{mode}: {}", stream.text());
        assert!(stream.header("x-llmgw-replica").starts_with("sim/") && !decoy.has_received().await);

        assert_error(&gateway.send(&[], &json!({"model": "absent"})).await, 404, "model_not_found");
        assert_eq!(gateway.send(&[], &chat(9_999_999, false)).await.json()["error"]["type"], "invalid_request_error");
        assert_eq!(gateway.client.get("/v1/models").await.unwrap().json()["data"][1]["id"], "sim");
    }
}

#[tokio::test]
async fn only_the_subset_is_picked_from_and_a_shed_request_gets_429() {
    let engines = [Mock::start().await, Mock::start().await];
    let addresses = engines.each_ref().map(|engine| engine.address);
    let gateway = ForeignGateway::start(
        &addresses,
        istio_cluster(&addresses),
        "FULL_DUPLEX_STREAMED",
        &["--destinations", "2"],
        "admission: {queueTtl: 300ms}",
    )
    .await;
    for engine in engines.iter().cycle().take(8) {
        let subset = format!("10.9.9.9, {}", engine.address);
        let opened = open(&gateway.client, CHAT, &[("x-subset", &subset)], chat(1, false));
        let received = engine.receive().await;
        assert_eq!(received.headers[DESTINATION], engine.address.to_string());
        received.reply_ok();
        assert_eq!(finish(opened).await.status, 200);
    }
    for subset in ["10.9.9.9", "nonsense"] {
        assert_error(&gateway.send(&[("x-subset", subset)], &chat(1, false)).await, 503, "no_replica");
    }

    *engines[0].metrics.lock() = SATURATED_METRICS.into();
    let only_full = addresses[0].to_string();
    let mut held = Vec::new();
    until("the full engine sheds a request", async || {
        let mut opened = open(&gateway.client, CHAT, &[("x-subset", &only_full)], chat(1, false));
        tokio::select! {
            received = engines[0].receive() => held.push((received, opened)),
            response = &mut opened => return response.unwrap().status == 429,
        }
        false
    })
    .await;
}

#[tokio::test]
async fn a_response_from_an_engine_that_was_not_picked_is_withheld() {
    let unlisted = Sim::start("").await;
    let other_model = Sim::start("").await;
    let gateway = ForeignGateway::start(
        &[unlisted.address],
        istio_cluster(&[other_model.address]),
        "FULL_DUPLEX_STREAMED",
        &[],
        "",
    )
    .await;
    assert_error(&gateway.send(&[], &chat(1, false)).await, 503, "engine_unreachable");
}

#[tokio::test]
async fn a_draining_picker_fails_readiness_and_serves_its_queue() {
    let engine = Mock::start().await;
    let mut gateway =
        ForeignGateway::start(&[engine.address], envoy_ai_gateway_cluster(), "FULL_DUPLEX_STREAMED", &[], "").await;
    let admin = Admin::of(&gateway.picker).await;
    *engine.metrics.lock() = SATURATED_METRICS.into();
    until("the engine is known to be full", async || admin.metric("llmgw_pool_saturation", &[]).await >= 1.0).await;
    let running = open(&gateway.client, CHAT, &[], chat(1, false));
    let first = engine.receive().await;
    let queued = open(&gateway.client, CHAT, &[], chat(1, false));
    admin.until_metric("llmgw_admission_queue_depth", &[], 1.0).await;
    gateway.picker.signal(rustix::process::Signal::TERM);
    until("it is unready", async || !admin.is_ready().await).await;
    first.reply_ok();
    engine.receive().await.reply_ok();
    assert_eq!([finish(running).await.status, finish(queued).await.status], [200; 2]);
    assert!(gateway.picker.exit().await.success());
}

#[tokio::test]
async fn an_unsupported_body_mode_fails_immediately() {
    let engine = Mock::start().await;
    let gateway = ForeignGateway::start(&[engine.address], envoy_ai_gateway_cluster(), "NONE", &[], "").await;
    assert_eq!(gateway.send(&[(DESTINATION, &engine.address.to_string())], &chat(1, false)).await.status, 500);
    gateway.picker.logged("FULL_DUPLEX_STREAMED or BUFFERED").await;
    assert!(!engine.has_received().await);
}
