//! Bad input gets a JSON error, reaches no engine, and disturbs nobody else.

use llmgw_testkit::{WAIT_TIMEOUT, model};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use super::*;

/// Sends bytes that a well-behaved client would not, and reads up to the end of the JSON error.
async fn send_raw(gateway: &Gateway, request: &str) -> String {
    let mut stream = TcpStream::connect(gateway.address).await.unwrap();
    stream.write_all(request.as_bytes()).await.unwrap();
    let mut response = Vec::new();
    while !response.ends_with(b"}}") {
        let read = tokio::time::timeout(WAIT_TIMEOUT, stream.read_buf(&mut response)).await.unwrap().unwrap();
        assert_ne!(read, 0, "closed after `{}`", String::from_utf8_lossy(&response));
    }
    String::from_utf8(response).unwrap()
}

#[tokio::test]
async fn bad_requests_are_rejected_without_disturbing_an_open_stream() {
    let (mock, gateway) = mock_behind_gateway("").await;
    let bystander = open(&gateway.client, CHAT, &[], chat(5, true));
    let stream = mock.receive().await.begin(EVENTS);
    stream.send(TOKEN);

    let deep = format!(r#"{{"model":"sim","messages":{}"#, "[".repeat(1_000_000));
    let image = r#"{"model":"sim","messages":[{"content":[{"image_url":{"url":"http://media.invalid/a.png"}}]}]}"#;
    for (path, body, status, code) in [
        (CHAT, "", 400, "invalid_json"),
        (CHAT, r#"{"model":"sim","#, 400, "invalid_json"),
        (CHAT, &deep, 400, "invalid_json"),
        (CHAT, "[]", 400, "invalid_request"),
        (CHAT, r#"{"messages":[]}"#, 400, "missing_model"),
        (CHAT, r#"{"model":"sim","model":"other"}"#, 400, "duplicate_field"),
        (CHAT, image, 400, "media_url_not_allowed"),
        (CHAT, r#"{"model":"no\"such\r\nx: y"}"#, 404, "model_not_found"),
        ("/v1/responses", r#"{"model":"sim","previous_response_id":"r"}"#, 400, "unsupported_parameter"),
        ("/v1/load_lora_adapter", r#"{"model":"sim"}"#, 404, "unknown_path"),
        ("/v1/completions/../../reset_prefix_cache", r#"{"model":"sim"}"#, 404, "unknown_path"),
        ("/invocations", r#"{"model":"sim"}"#, 404, "unknown_path"),
        ("/v1/models", "{}", 405, "method_not_allowed"),
    ] {
        let response = gateway.client.post(path, &[], body.to_owned()).await.unwrap();
        assert_error(&response, status, code);
        assert_eq!(gateway.record_of(&response).await["code"], code);
    }
    assert_error(&gateway.client.get("/metrics").await.unwrap(), 404, "unknown_path");
    for (header, code) in [
        (("content-type", "multipart/form-data; boundary=x"), "unsupported_content_type"),
        (("content-encoding", "gzip"), "unsupported_content_encoding"),
        (("content-encoding", "zstd"), "unsupported_content_encoding"),
    ] {
        assert_error(&gateway.client.post(CHAT, &[header], vec![0x1f; 3 << 20]).await.unwrap(), 415, code);
    }
    let anthropic = gateway.post("/v1/messages", &json!({"model": "absent"})).await.json();
    assert_eq!([&anthropic["type"], &anthropic["error"]["type"]], ["error", "not_found_error"]);

    stream.send(DONE);
    drop(stream);
    assert_eq!(finish(bystander).await.text(), [TOKEN, DONE].concat());
    assert!(!mock.has_received().await);
    gateway.admin.settled().await;
    assert_eq!(gateway.admin.metric("llmgw_requests_total", &["absent"]).await, 0.0, "a client chose a label");
}

#[tokio::test]
async fn malformed_http_gets_a_json_error() {
    let (_mock, gateway) = mock_behind_gateway("limits: {maxRequestBytes: 1KiB}\ntimeouts: {upload: 1s}").await;
    let start = format!("POST {CHAT} HTTP/1.1\r\nhost: a\r\n");
    for (request, status, code) in [
        ("NOT HTTP\r\n\r\n".to_owned(), 400, "invalid_http"),
        (format!("{start}x: {}\r\n\r\n", "a".repeat(62_000)), 431, "headers_too_large"),
        (format!("{start}content-length: 9999999999\r\n\r\n"), 413, "request_too_large"),
        (
            format!("{start}transfer-encoding: chunked\r\n\r\n800\r\n{}\r\n", "a".repeat(0x800)),
            413,
            "request_too_large",
        ),
        (format!("{start}content-length: 100\r\n\r\n{{"), 408, "upload_timeout"),
    ] {
        let response = send_raw(&gateway, &request).await;
        assert!(
            response.starts_with(&format!("HTTP/1.1 {status} ")) && response.contains(&format!(r#""code":"{code}""#)),
            "{response}"
        );
    }
    gateway.admin.settled().await;
}

#[tokio::test]
async fn the_queue_is_bounded_by_count_and_by_bytes() {
    let mock = Mock::start().await;
    let settings = "admission: {targetWaitingPerReplica: 0, queueCapacityPerBand: 2}\nlimits: {maxRequestBytes: 1MiB, maxQueuedBytes: 1MiB}";
    let gateway = Gateway::up(&model("sim", &[mock.address], json!({"each": {"maxConcurrency": 1}})), settings).await;
    let large = json!({"model": "sim", "prompt": "x".repeat(600_000)});
    let mut sent = vec![open(&gateway.client, CHAT, &[], chat(1, false))];
    let running = mock.receive().await;
    sent.push(open(&gateway.client, CHAT, &[], &large));
    gateway.admin.until_metric("llmgw_admission_queue_depth", &[], 1.0).await;
    assert_error(&gateway.post(CHAT, &large).await, 503, "gateway_overloaded");
    sent.push(open(&gateway.client, CHAT, &[], chat(1, false)));
    gateway.admin.until_metric("llmgw_admission_queue_depth", &[], 2.0).await;
    assert_error(&gateway.post(CHAT, &chat(1, false)).await, 503, "queue_full");

    running.reply_ok();
    mock.receive().await.reply_ok();
    mock.receive().await.reply_ok();
    for request in sent {
        assert_eq!(finish(request).await.status, 200);
    }
    gateway.admin.settled().await;
    assert_eq!(gateway.admin.metric("llmgw_admission_rejected_total", &[r#"reason="full""#]).await, 2.0);
}
