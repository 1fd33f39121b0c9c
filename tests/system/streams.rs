//! Responses: framing, usage, timeouts and cancellation.

use std::time::Duration;

use llmgw_testkit::{Sim, model};

use super::*;

const USAGE: &str = "data: {\"choices\":[],\"usage\":{\"prompt_tokens\":7,\"completion_tokens\":2}}\n\n";

fn usage_fields(record: &Value) -> Value {
    ["status", "code", "completion_tokens", "estimated"].iter().map(|field| record[field].clone()).collect()
}

#[tokio::test]
async fn usage_is_withheld_unless_the_client_asked_for_it() {
    let (mock, gateway) = mock_behind_gateway("").await;
    let framed = |events: &[&str]| events.concat().replace('\n', "\r\n").replace("data: ", "data:");
    let whole = framed(&[": ping\n\n", TOKEN, TOKEN, USAGE, DONE]);
    for (options, expected) in
        [(Value::Null, framed(&[": ping\n\n", TOKEN, TOKEN, DONE])), (json!({"include_usage": true}), whole.clone())]
    {
        let sent = open(&gateway.client, CHAT, &[], json!({"model": "sim", "stream": true, "stream_options": options}));
        let stream = mock.receive().await.begin(EVENTS);
        for byte in whole.bytes() {
            stream.send(vec![byte]);
            tokio::task::yield_now().await;
        }
        drop(stream);
        let response = finish(sent).await;
        assert_eq!(response.text(), expected);
        assert_eq!(usage_fields(&gateway.record_of(&response).await), json!([200, null, 2, false]));
    }
    gateway.admin.settled().await;
}

#[tokio::test]
async fn four_choices_count_as_four_sequences_and_all_arrive() {
    let sim = Sim::start("--slots 3 --step-time 1ms --hang").await;
    let gateway = Gateway::over(&[sim.address], "").await;
    let mut body = chat(6, true);
    body["n"] = 4.into();
    let sent = open(&gateway.client, CHAT, &[], body);
    gateway.admin.until_metric("llmgw_endpoint_inflight", &[], 4.0).await;
    sim.set_faults(json!({})).await;
    let response = finish(sent).await;
    assert_eq!(response.events().iter().filter(|event| event["choices"][0]["finish_reason"] == "length").count(), 4);
    assert_eq!(usage_fields(&gateway.record_of(&response).await), json!([200, null, 24, false]));
    gateway.admin.settled().await;
}

#[tokio::test]
async fn a_disconnect_reaches_the_engine_and_is_charged_for_what_was_used() {
    let sim = Sim::start("--step-time 2ms").await;
    let gateway = Gateway::over(&[sim.address], "").await;
    for client in [Client::new(gateway.address), Client::http2(gateway.address)] {
        let mut response = open(&client, CHAT, &[], chat(100_000, true)).await.unwrap();
        while response.events().len() <= 200 {
            assert!(response.read_more().await.unwrap());
        }
        let id = response.header("x-request-id").to_owned();
        drop(response);
        sim.until_holding(0).await;
        let record = gateway.process.logged(&id).await;
        assert_eq!([&record["status"], &record["estimated"]], [&json!(499), &json!(true)]);
        assert!(
            record["completion_tokens"].as_u64() >= Some(200) && record["prompt_tokens"].as_u64() > Some(0),
            "{record}"
        );
    }
    assert!(sim.metric("generation_tokens_total").await < 100_000.0);
    gateway.admin.settled().await;
}

#[tokio::test]
async fn a_disconnect_in_the_queue_or_before_the_headers_frees_everything() {
    let mock = Mock::start().await;
    let resources = model("sim", &[mock.address], json!({"each": {"maxConcurrency": 1}}));
    let gateway = Gateway::up(&resources, "admission: {targetWaitingPerReplica: 0, queueTtl: 1h}").await;
    let running = open(&gateway.client, CHAT, &[], chat(1, false));
    let received = mock.receive().await;
    let queued = open(&gateway.client, CHAT, &[], chat(1, true));
    gateway.admin.until_metric("llmgw_admission_queue_depth", &[], 1.0).await;
    queued.abort();
    gateway.admin.until_metric("llmgw_admission_rejected_total", &["client_gone"], 1.0).await;
    running.abort();
    received.until_cancelled().await;
    gateway.admin.settled().await;
    assert!(!mock.has_received().await);
}

#[tokio::test]
async fn engine_errors_are_normalized_whatever_their_content_type() {
    let (mock, gateway) = mock_behind_gateway("").await;
    let too_long = r#"{"error":{"message":"maximum context length is 8","code":400}}"#;
    for (status, content_type, body, code) in [
        (400, "application/json", too_long, "context_length_exceeded"),
        (503, "text/plain", "loading", "engine_busy"),
        (500, "text/html", "", "engine_error"),
    ] {
        let sent = open(&gateway.client, CHAT, &[], chat(1, true));
        mock.receive().await.reply(status, content_type, body);
        let response = finish(sent).await;
        assert_error(&response, status, code);
        assert_eq!(response.header("x-llmgw-replica"), "sim/e0");
    }
    let sent = open(&gateway.client, CHAT, &[], chat(1, true));
    let stream = mock.receive().await.begin(EVENTS);
    stream.send(format!("data: {too_long}\n\n"));
    assert_error(&finish(sent).await, 400, "context_length_exceeded");
    for body in ["not JSON at all", ""] {
        let sent = open(&gateway.client, CHAT, &[], chat(1, true));
        mock.receive().await.reply(200, "application/json", body);
        let response = finish(sent).await;
        assert_eq!((response.status, response.text().as_str()), (200, body));
    }
    gateway.admin.settled().await;
}

#[tokio::test]
async fn a_stream_that_fails_is_never_made_to_look_complete() {
    let (mock, gateway) = mock_behind_gateway("routing: {breakerFaults: 9}").await;
    let begin = async || {
        let sent = open(&gateway.client, CHAT, &[], chat(9, true));
        let stream = mock.receive().await.begin(EVENTS);
        stream.send(TOKEN);
        let mut response = sent.await.unwrap();
        response.read_more().await.unwrap();
        (stream, response)
    };

    let (stream, response) = begin().await;
    stream.send("data: {\"error\":{\"message\":\"out of memory\"}}\n\n");
    drop(stream);
    let response = response.finish().await.unwrap();
    assert_eq!(response.events()[1]["error"]["message"], "out of memory");
    assert_eq!(usage_fields(&gateway.record_of(&response).await), json!([502, "engine_stream_error", 1, true]));

    let (stream, response) = begin().await;
    drop(stream);
    let response = response.finish().await.unwrap();
    assert_eq!(response.events()[1]["error"]["code"], "stream_truncated");
    assert!(!response.text().contains("[DONE]"));

    let (stream, mut response) = begin().await;
    stream.die();
    assert!(response.read_more().await.is_err());
    assert_eq!(usage_fields(&gateway.record_of(&response).await), json!([502, "stream_truncated", 1, true]));
    gateway.admin.settled().await;
}

#[tokio::test]
async fn an_engine_that_dies_between_its_headers_and_its_first_token_gives_a_json_error() {
    let sim = Sim::start("--die-after-tokens 0").await;
    let gateway = Gateway::over(&[sim.address], "").await;
    let response = gateway.post(CHAT, &chat(5, true)).await;
    assert_error(&response, 503, "engine_unreachable");
    assert_eq!(gateway.record_of(&response).await["code"], "engine_unreachable");
    gateway.admin.settled().await;
}

#[tokio::test]
async fn a_late_first_token_is_a_504_with_or_without_headers() {
    let (mock, gateway) = mock_behind_gateway("timeouts: {firstToken: 2s}").await;
    let sent = open(&gateway.client, CHAT, &[], chat(1, true));
    mock.receive().await.until_cancelled().await;
    assert_error(&finish(sent).await, 504, "first_token_timeout");

    let sent = open(&gateway.client, "/v1/responses", &[], chat(1, true));
    let stream = mock.receive().await.begin(EVENTS);
    stream.send(": ping\n\nevent: response.created\ndata: {\"type\":\"response.created\"}\n\n");
    stream.until_cancelled().await;
    assert_error(&finish(sent).await, 504, "first_token_timeout");
    gateway.admin.settled().await;
}

#[tokio::test]
async fn a_stream_that_stalls_or_overruns_ends_with_an_error_event() {
    for (settings, code) in [("timeouts: {idle: 500ms}", "idle_timeout"), ("timeouts: {total: 3s}", "total_timeout")] {
        let (mock, gateway) = mock_behind_gateway(settings).await;
        let sent = open(&gateway.client, CHAT, &[], chat(9, true));
        let stream = mock.receive().await.begin(EVENTS);
        stream.send([TOKEN, "data: {\"half an ev"].concat());
        stream.until_cancelled().await;
        let response = finish(sent).await;
        assert!(response.text().starts_with(&[TOKEN, "data: {\"error\""].concat()), "{}", response.text());
        assert_eq!(response.events()[1]["error"]["code"], code);
        gateway.admin.settled().await;
    }
}

#[tokio::test]
async fn an_unread_http2_stream_blocks_no_other_and_loses_its_slot() {
    let settings = "timeouts: {upload: 5s, idle: 2s, total: 5s}\nadmission: {queueTtl: 1s, holdTimeout: 1s}";
    let (mock, gateway) = mock_behind_gateway(settings).await;
    let client = Client::http2(gateway.address);
    let request = open(&client, CHAT, &[], chat(1, true));
    let stream = mock.receive().await.begin(EVENTS);
    let event = bytes::Bytes::from(TOKEN.replace('é', &"e".repeat(60_000)));
    for _ in 0..2000 {
        stream.send(event.clone());
    }
    stream.send(DONE);
    let mut unread = request.await.unwrap();
    assert_eq!(client.get("/v1/models").await.unwrap().status, 200);
    gateway.admin.until_metric("llmgw_requests_open", &[], 0.0).await;
    stream.until_cancelled().await;
    while unread.read_more().await.unwrap_or(false) {}
    assert!(!unread.text().contains(DONE));
}

#[tokio::test]
async fn a_json_response_that_exceeds_the_total_timeout_is_cut_off() {
    let (mock, gateway) = mock_behind_gateway("timeouts: {total: 3s}").await;
    let sent = open(&gateway.client, CHAT, &[], chat(9, false));
    let body = mock.receive().await.begin("application/json");
    body.send("{\"choices\":");
    assert!(sent.await.unwrap().finish().await.is_err());
    body.until_cancelled().await;
    gateway.admin.settled().await;
}

/// The test must really wait, to outlast Envoy's default message and route timeouts.
#[tokio::test]
async fn a_long_silent_response_and_a_long_wait_in_the_queue_both_succeed() {
    let mock = Mock::start().await;
    let resources = model("sim", &[mock.address], json!({"each": {"maxConcurrency": 1}}));
    let settings = "admission: {targetWaitingPerReplica: 0, queueTtl: 2m}\ntimeouts: {firstToken: 1s, idle: 1s}";
    let gateway = Gateway::up(&resources, settings).await;
    let silent = open(&gateway.client, CHAT, &[], chat(1, false));
    let received = mock.receive().await;
    let queued = open(&gateway.client, CHAT, &[], chat(1, false));
    gateway.admin.until_metric("llmgw_admission_queue_depth", &[], 1.0).await;
    tokio::time::sleep(Duration::from_secs(25)).await;
    received.reply_ok();
    mock.receive().await.reply_ok();
    let silent = finish(silent).await;
    let queued = finish(queued).await;
    assert_eq!((silent.status, queued.status), (200, 200));
    assert!(queued.header("x-llmgw-queue-ms").parse::<u32>().unwrap() >= 25_000);
}

#[tokio::test]
async fn a_request_that_times_out_in_the_queue_gets_a_504() {
    let mock = Mock::start().await;
    let resources = model("sim", &[mock.address], json!({"each": {"maxConcurrency": 1}}));
    let gateway = Gateway::up(&resources, "admission: {targetWaitingPerReplica: 0, queueTtl: 300ms}").await;
    let _running = open(&gateway.client, CHAT, &[], chat(1, false));
    let _received = mock.receive().await;
    assert_error(&gateway.post(CHAT, &chat(1, true)).await, 504, "queue_timeout");
    gateway.admin.until_metric("llmgw_admission_rejected_total", &[r#"reason="ttl""#], 1.0).await;
}

#[tokio::test]
async fn a_connection_is_not_reused_once_the_engine_might_close_it() {
    let (mock, gateway) = mock_behind_gateway("timeouts: {engineKeepAlive: 3s}").await;
    let connection = async || {
        let sent = open(&gateway.client, CHAT, &[], chat(1, false));
        let received = mock.receive().await;
        let peer = received.peer;
        received.reply_ok();
        assert_eq!(finish(sent).await.status, 200);
        peer
    };
    let first = connection().await;
    tokio::time::sleep(Duration::from_secs(3)).await;
    assert_ne!(connection().await, first);
}

#[tokio::test]
async fn streams_to_llama_cpp_use_connection_close_and_the_client_does_not_see_it() {
    let mock = Mock::start().await;
    for delivery in ["Direct", "Relay"] {
        let spec = json!({"delivery": delivery, "each": {"engine": "llamacpp"}});
        let gateway = Gateway::up(&model("sim", &[mock.address], spec), "").await;
        for is_stream in [true, false] {
            let sent = open(&gateway.client, CHAT, &[], chat(1, is_stream));
            let received = mock.receive().await;
            assert_eq!(received.headers.get("connection").is_some_and(|value| value == "close"), is_stream);
            if is_stream {
                received.reply(200, EVENTS, [TOKEN, DONE].concat())
            } else {
                received.reply_ok()
            }
            let response = finish(sent).await;
            assert_eq!((response.status, response.header("connection")), (200, ""));
        }
    }
}
