//! External engines: behind TLS, a key, a path prefix or a host name, and under another model name.

use llmgw_testkit::{Sim, TlsProxy, managed, model};

use super::*;
use crate::commands::llmgw;

#[tokio::test]
async fn a_rejected_engine_credential_gives_502_and_a_new_one_needs_no_restart() {
    let sim = Sim::start(&format!("{FAST} --model theirs")).await;
    let proxy = TlsProxy::before(sim.address).await;
    let resources = managed("sim", json!({"endpoints": [{"url": proxy.url, "credential": "lab", "model": "theirs"}]}));
    let gateway = Gateway::up(&resources, &json!({"credentials": {"lab": proxy.credential()}}).to_string()).await;
    assert_eq!(gateway.post(CHAT, &chat(2, true)).await.status, 200);
    assert!(gateway.client.get("/v1/models/sim").await.unwrap().json()["max_model_len"].is_u64());
    proxy.write_key("outdated");
    let refused = gateway.post(CHAT, &chat(2, false)).await;
    assert_error(&refused, 502, "engine_refused_key");
    assert!(!refused.text().contains("is wrong"));
    proxy.write_key(TlsProxy::KEY);
    assert_eq!(gateway.post(CHAT, &chat(2, false)).await.status, 200);
}

#[tokio::test]
async fn an_engine_gets_its_own_host_and_name_and_needs_no_metrics() {
    for delivery in ["Direct", "Relay"] {
        let mock = Mock::start().await;
        let host = format!("localhost:{}", mock.address.port());
        let endpoint = json!({"url": format!("http://{host}/v1"), "model": "qwen3:4b"});
        let resources = managed("sim", json!({"endpoints": [endpoint], "delivery": delivery}));
        *mock.metrics.lock() = String::new();
        let gateway = Gateway::up(&resources, "").await;
        let request = open(&gateway.client, CHAT, &[], chat(1, false));
        let received = mock.receive().await;
        assert_eq!(
            json!([received.headers["host"].to_str().unwrap(), received.json()["model"]]),
            json!([host, "qwen3:4b"])
        );
        received.reply(401, "application/json", r#"{"error": "Unauthorized"}"#);
        let response = finish(request).await;
        assert_error(&response, 502, "engine_refused_key");
        assert_eq!(response.header("x-llmgw-delivery") == "relay", delivery == "Relay");
    }
}

#[tokio::test]
async fn a_retry_on_a_backup_endpoint_uses_that_endpoints_model_name() {
    let first = Mock::start().await;
    let second = Mock::start().await;
    let endpoints = json!([
        {"url": format!("http://{}", first.address), "model": "one", "pool": "a", "priority": 200},
        {"url": format!("http://{}", second.address), "model": "two"},
    ]);
    let gateway = Gateway::up(&managed("sim", json!({"endpoints": endpoints})), "").await;
    let request = open(&gateway.client, CHAT, &[], chat(1, false));
    first.receive().await.reply(503, "application/json", "{}");
    let received = second.receive().await;
    assert_eq!(received.json()["model"], "two");
    received.reply_ok();
    assert_eq!(finish(request).await.status, 200);
}

#[test]
fn a_model_cannot_send_credentials_or_prompts_to_urls_that_the_settings_do_not_allow() {
    let settings =
        "credentials: {lab: {urls: ['https://gpu.example/llm']}}\nproviders: {acme: {url: 'https://acme.example/v1'}}";
    let check = |url: &str, credential: Option<&str>| {
        let resources = managed("m", json!({"endpoints": [{"url": url, "credential": credential}]}));
        llmgw("check -f m.yaml --config s.yaml", &[("m.yaml", &resources), ("s.yaml", settings)])
    };
    check("https://gpu.example/llm/large/v1", Some("lab")).unwrap();
    for (url, credential, expected) in [
        ("https://elsewhere.example/llm", Some("lab"), "is not among the `urls`"),
        ("https://gpu.example/other", Some("lab"), "is not among the `urls`"),
        ("https://gpu.example/llm", Some("acme"), "has no `acme`"),
        ("https://acme.example/v1", None, "outside the organisation"),
        ("https://api.openai.com/v1", None, "outside the organisation"),
        ("https://203.0.113.9", None, "public address"),
    ] {
        let error = check(url, credential).unwrap_err();
        assert!(error.contains(expected), "{url}: {error}");
    }
}

#[tokio::test]
async fn a_models_default_and_maximum_parameters_apply_on_every_api() {
    let parameters = json!({
        "defaults": {"temperature": 0.6, "max_tokens": 100, "chat_template_kwargs": {"enable_thinking": false}},
        "maximums": {"temperature": 1, "max_tokens": 200, "n": 2},
    });
    for delivery in ["Direct", "Relay"] {
        let mock = Mock::start().await;
        let resources = model("sim", &[mock.address], json!({"parameters": parameters, "delivery": delivery}));
        let gateway = Gateway::up(&resources, "").await;
        for (path, mut sent, expected, cap) in [
            (CHAT, json!({"temperature": null}), json!({"temperature": 0.6, "max_tokens": 100}), "100"),
            (CHAT, json!({"temperature": 0, "max_tokens": 150}), json!({"temperature": 0, "max_tokens": 150}), ""),
            (
                CHAT,
                json!({"temperature": "2", "n": 8, "max_completion_tokens": 999}),
                json!({"temperature": 1, "n": 2, "max_completion_tokens": 200}),
                "200",
            ),
            ("/v1/responses", json!({}), json!({"max_output_tokens": 100}), "100"),
            ("/v1/messages", json!({"max_tokens": 32_000}), json!({"max_tokens": 200}), "200"),
        ] {
            sent["model"] = "sim".into();
            let request = open(&gateway.client, path, &[], sent);
            let received = mock.receive().await;
            let body = received.json();
            assert!(expected.as_object().unwrap().iter().all(|(name, value)| body[name] == *value), "{body}");
            assert_eq!(body["chat_template_kwargs"]["enable_thinking"], false);
            received.reply_ok();
            assert_eq!(finish(request).await.header("x-llmgw-max-tokens"), cap);
        }
    }
}

#[tokio::test]
async fn a_weighted_alias_keeps_each_conversation_on_one_model() {
    let sim = Sim::start(FAST).await;
    let weighted_model = |name, weight| {
        model(
            name,
            &[sim.address],
            json!({"weightedAliases": [{"name": "chat", "weight": weight}], "each": {"model": "sim"}}),
        )
    };
    let resources = weighted_model("stable", 1) + &weighted_model("canary", 1);
    let clash = resources.clone() + &model("other", &[sim.address], json!({"aliases": ["chat"]}));
    assert!(
        llmgw("check -f m.yaml", &[("m.yaml", &clash)]).unwrap_err().contains("`chat` already names Model `other`")
    );
    let gateway = Gateway::up(&resources, "").await;
    let mut served_models = std::collections::BTreeSet::new();
    for conversation in 0..16 {
        let opening = format!("question {conversation}");
        let mut turns =
            vec![json!({"role": "system", "content": "Be brief."}), json!({"role": "user", "content": opening})];
        let first = gateway.post(CHAT, &json!({"model": "chat", "max_tokens": 1, "messages": turns})).await;
        turns[1]["content"] = json!([{"type": "text", "text": opening}]);
        turns.extend([json!({"role": "assistant", "content": "So."}), json!({"role": "user", "content": "And?"})]);
        let second = gateway.post(CHAT, &json!({"model": "chat", "max_tokens": 1, "messages": turns})).await;
        assert_eq!((second.status, second.header("x-llmgw-served-model")), (200, first.header("x-llmgw-served-model")));
        served_models.insert(first.header("x-llmgw-served-model").to_owned());
    }
    assert_eq!(Vec::from_iter(served_models), ["canary", "stable"]);
}
