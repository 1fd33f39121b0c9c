//! Client compatibility: path aliases, token counting, wildcard model names and CORS.

use llmgw_testkit::{Sim, model, tools, until};

use super::*;

const RESPONSE_BODY: &str = r#"{"results": [], "input_tokens": 7}"#;

/// Creates the gateway's first key, and waits until the picker has it.
pub(crate) async fn create_key(gateway: &Gateway, limits: &str) -> String {
    let key = gateway.ctl(&format!("keys create mine {limits}")).await.unwrap().trim().to_owned();
    until("the picker has the key", async || gateway.admin.metric("llmgw_keys", &[]).await == 1.0).await;
    key
}

#[tokio::test]
async fn path_aliases_are_rewritten_to_the_engines_path() {
    for delivery in ["Direct", "Relay"] {
        let mock = Mock::start().await;
        let gateway = Gateway::up(&model("sim", &[mock.address], json!({"delivery": delivery})), "").await;
        for (path, engine_path) in [
            ("/chat/completions", CHAT),
            ("/completions", "/v1/completions"),
            ("/embeddings", "/v1/embeddings"),
            ("/responses", "/v1/responses"),
            ("/rerank", "/v1/rerank"),
            ("/v2/rerank", "/v1/rerank"),
            ("/v1/messages/count_tokens?beta=true", "/v1/messages/count_tokens"),
            ("/tokenize", "/tokenize"),
            ("/detokenize", "/detokenize"),
        ] {
            let request = open(&gateway.client, path, &[], chat(1, false));
            let received = mock.receive().await;
            assert_eq!(received.target, engine_path);
            received.reply(200, "application/json", RESPONSE_BODY);
            assert_eq!(finish(request).await.text(), RESPONSE_BODY, "{delivery} {path}");
        }
    }
}

#[tokio::test]
async fn a_doubled_v1_prefix_and_a_websocket_upgrade_get_specific_errors_without_a_key() {
    let (_mock, gateway) = mock_behind_gateway("auth: {enabled: true}").await;
    let doubled = gateway.post("/v1/v1/messages", &chat(1, false)).await;
    assert_error(&doubled, 404, "unknown_path");
    assert!(doubled.json()["type"] == "error" && doubled.text().contains("base URL"), "{}", doubled.text());
    let upgrade = [
        ("connection", "Upgrade"),
        ("upgrade", "websocket"),
        ("sec-websocket-key", "a2V5"),
        ("sec-websocket-version", "13"),
    ];
    let response = gateway.client.open(Method::GET, "/v1/responses", &upgrade, "").await.unwrap();
    assert_error(&response.finish().await.unwrap(), 426, "websocket_not_supported");
}

#[tokio::test]
async fn counting_tokens_needs_a_key_counts_towards_rpm_and_is_free() {
    let mock = Mock::start().await;
    let resources = model("sim", &[mock.address], json!({"aliases": ["other"]}));
    let gateway = Gateway::up(&resources, "auth: {enabled: true}").await;
    let path = "/v1/messages/count_tokens";
    let text = "word ".repeat(5000);
    let body = |model| json!({"model": model, "messages": [{"role": "user", "content": text}]});
    assert_error(&gateway.post(path, &body("sim")).await, 401, "missing_api_key");
    let key = create_key(&gateway, "--rpm 2 --tpm 100").await;
    for _ in 0..2 {
        let request = open(&gateway.client, path, &[("x-api-key", &key)], body("other"));
        let received = mock.receive().await;
        assert!(received.json() == body("sim"), "nothing is added");
        received.reply(200, "application/json", RESPONSE_BODY);
        let response = finish(request).await;
        assert_eq!((response.status, response.header("x-ratelimit-remaining-tokens")), (200, "100"));
    }
    let refused = finish(open(&gateway.client, path, &[("x-api-key", &key)], body("sim"))).await;
    assert_error(&refused, 429, "request_rate_exceeded");
    assert_eq!(refused.json()["type"], "error");
    gateway.admin.settled().await;
    assert_eq!(gateway.admin.metric("llmgw_tokens_total", &[]).await, 0.0);
}

#[tokio::test]
async fn token_ids_never_come_from_a_fallback() {
    let sim = Sim::start(FAST).await;
    let resources = model("down", &[], json!({"fallbacks": ["sim"]})) + &model("sim", &[sim.address], json!({}));
    let gateway = Gateway::up(&resources, "").await;
    let body = json!({"model": "down", "prompt": "a", "max_tokens": 1});
    assert_eq!(gateway.post("/v1/completions", &body).await.status, 200);
    assert_error(&gateway.post("/tokenize", &body).await, 503, "no_replica");
}

#[tokio::test]
async fn a_wildcard_alias_yields_to_an_exact_name_even_if_that_model_is_down() {
    let sim = Sim::start(FAST).await;
    let resources =
        model("sim", &[sim.address], json!({"aliases": ["claude-*"]})) + &model("claude-down", &[], json!({}));
    for has_auth in [false, true] {
        let gateway = Gateway::up(&resources, &format!("auth: {{enabled: {has_auth}}}")).await;
        let key = if has_auth { create_key(&gateway, "--models sim,claude-down").await } else { String::new() };
        let send = async |name| {
            let body = json!({"model": name, "prompt": "a", "max_tokens": 1});
            finish(open(&gateway.client, "/v1/completions", &[("x-api-key", &key)], body)).await
        };
        let response = send("claude-haiku-4").await;
        assert_eq!((response.status, response.header("x-llmgw-served-model")), (200, "sim"));
        assert_error(&send("claude-down").await, 503, "no_replica");
        assert_error(&send("gpt-5").await, 404, "model_not_found");
        let listed = gateway.client.clone().with_key(&key).get("/v1/models").await.unwrap().text();
        assert!(listed.contains("claude-down") && !listed.contains('*'), "{listed}");
    }
}

#[tokio::test]
async fn every_engines_context_overflow_error_becomes_context_length_exceeded() {
    let (mock, gateway) = mock_behind_gateway("").await;
    for (message, code) in [
        ("The decoder prompt (length 9) is longer than the maximum model length of 8.", "context_length_exceeded"),
        ("Input length (9 tokens) exceeds the maximum allowed length (8 tokens).", "context_length_exceeded"),
        ("prompt is too long: 9 tokens > 8 maximum", "context_length_exceeded"),
        ("max_tokens=9 cannot be greater than max_model_len=8. Please request fewer.", "context_length_exceeded"),
        ("The engine prompt length 9 exceeds the max_model_len 8. Please reduce prompt.", "context_length_exceeded"),
        ("input (9 tokens) is too large to process. increase the physical batch size", "context_length_exceeded"),
        ("temperature must be at most 2", "bad_request"),
    ] {
        let request = open(&gateway.client, CHAT, &[], chat(1, false));
        let error = json!({"error": {"message": message, "code": "bad_request"}});
        mock.receive().await.reply(400, "application/json", error.to_string());
        assert_error(&finish(request).await, 400, code);
    }
}

#[tokio::test]
async fn without_keys_only_listed_origins_are_served_with_or_without_a_preflight() {
    let sim = Sim::start(FAST).await;
    let gateway = Gateway::over(&[sim.address], "auth: {allowedOrigins: ['https://chat.example.com']}").await;
    let gateway_origin = format!("http://{}", gateway.address);
    for (origin, status, readable_by) in [
        ("https://chat.example.com", 200, "https://chat.example.com"),
        (&gateway_origin, 200, ""),
        ("https://example.com", 403, ""),
        ("null", 403, ""),
    ] {
        let form_headers = [("origin", origin), ("content-type", "application/x-www-form-urlencoded")];
        let response = gateway.client.post(CHAT, &form_headers, chat(1, false).to_string()).await.unwrap();
        assert_eq!(
            (response.status, response.header("access-control-allow-origin")),
            (status, readable_by),
            "{origin}"
        );
        let preflight_headers = [("origin", origin), ("access-control-request-method", "POST")];
        let preflight = gateway.client.open(Method::OPTIONS, CHAT, &preflight_headers, "").await.unwrap();
        assert_eq!(preflight.header("access-control-allow-origin"), readable_by, "{origin}");
        assert_eq!(preflight.header("access-control-allow-credentials"), "");
    }
}

#[tokio::test]
async fn with_a_key_a_page_on_any_origin_streams_a_response_in_chromium() {
    if !tools::are_installed(&["browser"]) {
        return;
    }
    let sim = Sim::start(FAST).await;
    let gateway = Gateway::over(&[sim.address], "auth: {enabled: true}").await;
    let key = create_key(&gateway, "--rpm 10").await;
    let mut python = tokio::process::Command::new(tools::path("venv/bin/python"));
    python.arg(tools::repository().join("tests/clients/other_origin.py"));
    // Any page will do, as long as it has another origin.
    python.args([format!("http://{}/v1/models", sim.address), format!("http://{}", gateway.address), key]);
    let output = python.env("NO_PROXY", "127.0.0.1").output().await.unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}

#[tokio::test]
async fn max_tokens_is_lowered_even_for_a_gateways_first_request() {
    let sim = Sim::start(&format!("{FAST} --max-model-len 2000")).await;
    let gateway = Gateway::over(&[sim.address], "").await;
    let response = gateway.post(CHAT, &chat(32_000, false)).await;
    assert!(response.status == 200 && response.header("x-llmgw-max-tokens").starts_with("19"), "{}", response.text());
}

#[tokio::test]
async fn recorded_coding_agent_requests_are_served() {
    let sim = Sim::start(FAST).await;
    let gateway = Gateway::over(&[sim.address], "auth: {enabled: true}").await;
    let key = create_key(&gateway, "--daily-budget 100").await;
    for agent in std::fs::read_dir(tools::repository().join("tests/fixtures/agents")).unwrap() {
        let text =
            std::fs::read_to_string(agent.unwrap().path()).unwrap().replace("Bearer KEY", &format!("Bearer {key}"));
        let requests: Vec<Value> = serde_json::from_str(&text).unwrap();
        for request in requests.iter().filter(|request| request["method"] == "POST") {
            let headers = request["headers"].as_object().unwrap().iter();
            let headers = Vec::from_iter(headers.map(|(name, value)| (name.as_str(), value.as_str().unwrap())));
            let path = request["path"].as_str().unwrap();
            let response = gateway.client.post(path, &headers, request["body"].to_string()).await.unwrap();
            assert!(response.status == 200 && !response.text().contains("\"error\":{"), "{path}: {}", response.text());
        }
    }
}

#[tokio::test]
async fn the_cohere_clients_can_rerank() {
    if !tools::are_installed(&["clients"]) {
        return;
    }
    let sim = Sim::start(FAST).await;
    crate::real_engine::run_clients("cohere_rerank.py", &Gateway::over(&[sim.address], "").await).await;
}
