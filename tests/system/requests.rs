//! What clients may send, and what engines then get.

use llmgw_testkit::{Sim, model};

use super::*;

#[tokio::test]
async fn every_route_is_served_and_metered_streaming_or_not() {
    let sim = Sim::start("--step-time 1ms").await;
    let gateway = Gateway::up(&model("sim", &[sim.address], json!({"aliases": ["default"]})), "").await;
    let messages = json!([{"role": "user", "content": "one two three"}]);
    let mut total = 0;
    for (path, mut body, prompt, output) in [
        (CHAT, json!({"messages": messages, "max_tokens": 5}), 6, 5),
        ("/v1/completions", json!({"prompt": "one two three", "max_tokens": 5}), 3, 5),
        ("/v1/responses", json!({"input": "one two three", "max_output_tokens": 5}), 6, 5),
        ("/v1/messages", json!({"messages": messages, "max_tokens": 5}), 6, 5),
        ("/v1/embeddings", json!({"input": [[1, 2], [3]]}), 3, 0),
        ("/v1/rerank", json!({"query": "one", "documents": ["two", "three four"]}), 5, 0),
    ] {
        for stream in [false, output > 0] {
            body["model"] = "default".into();
            body["stream"] = stream.into();
            let response = gateway.post(path, &body).await;
            assert_eq!(
                (response.status, response.header("content-type").starts_with(EVENTS)),
                (200, stream),
                "{}",
                response.text()
            );
            let headers = ["x-llmgw-replica", "x-llmgw-pool", "x-llmgw-served-model", "x-llmgw-queue-ms"]
                .map(|name| response.header(name));
            assert_eq!(headers, ["sim/e0", "external", "sim", "0"]);
            let record = gateway.record_of(&response).await;
            let metered =
                ["status", "prompt_tokens", "completion_tokens", "estimated"].map(|field| record[field].clone());
            assert_eq!(metered, [json!(200), json!(prompt), json!(output), json!(false)], "{path}");
            total += output;
        }
    }
    gateway.admin.settled().await;
    assert_eq!(
        gateway.admin.metric("llmgw_requests_total", &[r#"{model="sim",pool="external",status="200"}"#]).await,
        12.0
    );
    assert_eq!(gateway.admin.metric("llmgw_tokens_total", &[r#"direction="completion""#]).await, f64::from(total));
    assert_eq!(gateway.admin.metric("llmgw_ttft_seconds_count", &[]).await, 4.0);
    assert!(!gateway.process.log().contains("one two"), "a prompt was logged");
}

#[tokio::test]
async fn models_are_listed_and_looked_up_over_both_http_versions() {
    let gateway = Gateway::up(&model("m", &[], json!({"servedName": "org/M", "aliases": ["default"]})), "").await;
    let upgrade_headers = [("connection", "upgrade"), ("upgrade", "TLS/1.2")];
    assert_eq!(gateway.client.open(Method::GET, "/v1/models", &upgrade_headers, "").await.unwrap().status, 200);
    for client in [gateway.client.clone(), Client::http2(gateway.address)] {
        let list = client.get("/v1/models").await.unwrap().json();
        assert_eq!(
            [&list["data"][0]["id"], &list["data"][1]["id"], &list["data"][2]],
            [&json!("default"), &json!("org/M"), &Value::Null]
        );
        assert_eq!(client.get("/v1/models/org%2FM").await.unwrap().json()["id"], "org/M");
        assert_error(&client.get("/v1/models/m").await.unwrap(), 404, "model_not_found");
        assert_error(&client.post(CHAT, &[], r#"{"model":"default"}"#).await.unwrap(), 503, "no_replica");
    }
}

#[tokio::test]
async fn unusual_bodies_reach_the_engine_byte_for_byte() {
    let (mock, gateway) = mock_behind_gateway("").await;
    for (path, body) in [
        (
            CHAT,
            r#"{"model":"sim","messages":[{"role":"tool","content":[{"type":"text","text":"hi"},{"type":"new","x":1}]}]}"#,
        ),
        (
            CHAT,
            r#"{ "model":"sim","messages":[{"role":"assistant","content":null,"tool_calls":[{"function":{"arguments":null}}]}] }"#,
        ),
        ("/v1/completions", r#"{"prompt":[[1],[2]],"model":"sim","temperature":1.0e0}"#),
        ("/v1/embeddings", r#"{"model":"sim","input":["a","\ud83d"]}"#),
    ] {
        let sent = open(&gateway.client, path, &[], body);
        let received = mock.receive().await;
        assert_eq!((received.target.as_str(), &received.body[..]), (path, body.as_bytes()));
        received.reply_ok();
        assert_eq!(finish(sent).await.status, 200);
    }
    gateway.admin.settled().await;
}

#[tokio::test]
async fn only_the_model_name_and_stream_options_are_rewritten_in_the_body() {
    let mock = Mock::start().await;
    let gateway = Gateway::up(&model("sim", &[mock.address], json!({"aliases": ["default"]})), "").await;
    let tools = r#""tools": [{"properties": {"z": 1.50, "a": "\u00e9", "m": 1e3}}]"#;
    let _sent = open(&gateway.client, CHAT, &[], format!(r#"{{"stream": true, "model": "default", {tools}}}"#));
    let expected = format!(
        r#"{{"stream": true, "model": "sim", {tools},"stream_options":{{"include_usage":true,"continuous_usage_stats":true}}}}"#
    );
    assert_eq!(mock.receive().await.body, expected);
}

#[tokio::test]
async fn internal_headers_and_fields_from_a_client_are_removed() {
    let (mock, gateway) = mock_behind_gateway("").await;
    let decoy = Mock::start().await;
    let decoy_address = decoy.address.to_string();
    let spoofed = [
        ("x-gateway-destination-endpoint", decoy_address.as_str()),
        ("x-envoy-original-dst-host", &decoy_address),
        ("x-envoy-upstream-rq-timeout-ms", "1"),
        ("x-envoy-retry-on", "5xx"),
        ("x-vllm-priority", "-100"),
        ("x-data-parallel-rank", "1"),
        ("authorization", "Bearer secret-key"),
    ];
    let headers = [
        &spoofed[..],
        &[("traceparent", "00-1-2-01"), ("x-request-id", "chosen-by-client"), ("accept-encoding", "gzip")],
    ]
    .concat();
    let body = json!({"priority": -100, "model": "sim", "cache_salt": "x", "kv_transfer_params": {}, "bootstrap_host": "h", "seed": 1});
    let sent = open(&gateway.client, "/v1/chat/completions?priority=1", &headers, body);
    let received = mock.receive().await;
    assert_eq!((received.target.as_str(), received.json()), (CHAT, json!({"model": "sim", "seed": 1})));
    for (name, _) in &spoofed {
        assert!(!received.headers.contains_key(*name), "{name} reached the engine");
    }
    assert_eq!(received.headers["traceparent"], "00-1-2-01");
    assert_eq!(received.headers["accept-encoding"], "identity");
    let request_id = received.headers["x-request-id"].clone();
    received.reply_ok();
    let response = finish(sent).await;
    assert_eq!((response.status, &response.headers["x-request-id"]), (200, &request_id));
    assert_ne!(request_id, "chosen-by-client");
    gateway.admin.settled().await;
    assert!(!decoy.has_received().await && !gateway.process.log().contains("secret-key"));
}

fn body_of_size(size: usize) -> String {
    let frame = r#"{"model":"sim","input":""}"#;
    frame.replace(r#""""#, &format!("\"{}\"", "x".repeat(size - frame.len())))
}

#[tokio::test]
async fn requests_pass_up_to_the_size_limit_and_large_responses_stream_through() {
    const LIMIT: usize = 32 << 20;
    let (mock, gateway) = mock_behind_gateway("").await;
    for size in [33 << 10, 5 << 20, LIMIT] {
        let sent = open(&gateway.client, "/v1/embeddings", &[], body_of_size(size));
        let received = mock.receive().await;
        assert!(received.body == body_of_size(size));
        received.reply_ok();
        assert_eq!(finish(sent).await.status, 200);
    }
    assert_error(
        &gateway.client.post("/v1/embeddings", &[], body_of_size(LIMIT + 1)).await.unwrap(),
        413,
        "request_too_large",
    );

    let large = format!(r#"{{"data":"{}","usage":{{"prompt_tokens":7}}}}"#, "0".repeat(50_000_000));
    let sent = open(&gateway.client, "/v1/embeddings", &[], body_of_size(100));
    mock.receive().await.reply(200, "application/json", large.clone());
    let response = finish(sent).await;
    assert!(response.body == large.as_bytes());
    assert_eq!(gateway.record_of(&response).await["prompt_tokens"], 7);
    gateway.admin.settled().await;
}

#[tokio::test]
async fn a_large_body_is_admitted_and_delivered_once_each_time() {
    let (mock, gateway) = mock_behind_gateway("").await;
    let body = body_of_size(1_200_000);
    for _ in 0..100 {
        let sent = open(&gateway.client, "/v1/embeddings", &[], &body);
        let received = mock.receive().await;
        assert!(received.body == body);
        received.reply_ok();
        assert_eq!(finish(sent).await.status, 200);
    }
    gateway.admin.settled().await;
    assert_eq!(gateway.admin.metric("llmgw_admission_wait_seconds_count", &[]).await, 100.0);
    assert!(!mock.has_received().await);
}
