//! Services outside the organisation. Here they are mocks and simulators on loopback, behind TLS.

use std::{fs, net::SocketAddr, sync::Arc};

use llmgw_testkit::{Sim, Site, managed, model, until};
use tempfile::TempDir;
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::{
    TlsAcceptor,
    rustls::{ServerConfig, crypto::aws_lc_rs, pki_types::PrivateKeyDer},
};
use tokio_util::task::AbortOnDropHandle;

use super::*;

/// Terminates TLS in front of an engine, with a certificate for one name.
struct TlsTerminator {
    /// Its entry in the setting `providers`.
    settings: Value,
    files: TempDir,
    _task: AbortOnDropHandle<()>,
}

impl TlsTerminator {
    async fn start(engine: SocketAddr, name: &str) -> Self {
        let certified = rcgen::generate_simple_self_signed([name.to_owned()]).unwrap();
        let files = tempfile::tempdir().unwrap();
        let [ca_file, key_file] = ["ca.pem", "key"].map(|name| files.path().join(name));
        fs::write(&ca_file, certified.cert.pem()).unwrap();
        fs::write(&key_file, "\u{feff}our-secret\r\n").unwrap();
        let key = PrivateKeyDer::try_from(certified.signing_key.serialize_der()).unwrap();
        let builder = ServerConfig::builder_with_provider(aws_lc_rs::default_provider().into());
        let config = builder
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_no_client_auth()
            .with_single_cert(vec![certified.cert.der().clone()], key);
        let acceptor = TlsAcceptor::from(Arc::new(config.unwrap()));
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("https://{}/v1/", listener.local_addr().unwrap());
        let task = tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                let handshake = acceptor.accept(stream);
                tokio::spawn(async move {
                    tokio::io::copy_bidirectional(&mut handshake.await?, &mut TcpStream::connect(engine).await?).await
                });
            }
        });
        let settings = json!({"url": url, "caFile": ca_file, "keyFile": key_file});
        Self { settings, files, _task: AbortOnDropHandle::new(task) }
    }
}

fn external_model(name: &str, provider: &str) -> String {
    managed(name, json!({"providers": [{"name": provider, "model": "theirs"}], "price": {"input": 3, "output": 15}}))
}

fn chat_for(name: &str, stream: bool) -> Value {
    let mut body = chat(4, stream);
    body["model"] = name.into();
    body
}

#[tokio::test]
async fn a_provider_gets_its_own_key_and_no_client_headers_and_its_usage_is_charged() {
    let mock = Mock::start().await;
    let terminator = TlsTerminator::start(mock.address, "127.0.0.1").await;
    let site =
        Site::start(&external_model("sim", "acme"), &format!("providers: {{acme: {}}}\n", terminator.settings), 1)
            .await;
    let gateway = &site.gateways[0];
    let key = site.key("a/a/a/k --allow-external --isolate-cache --band platinum").await;
    let bearer = format!("Bearer {key}");
    let headers =
        [("authorization", &*bearer), ("x-api-key", &key), ("cookie", "c"), ("traceparent", "t"), ("user-agent", "u")];

    let request = open(&gateway.client, CHAT, &headers, chat(4, true));
    let received = mock.receive().await;
    let mut names = Vec::from_iter(received.headers.keys().map(|name| name.as_str()));
    names.sort_unstable();
    assert_eq!(
        names,
        ["accept", "accept-encoding", "authorization", "content-length", "content-type", "host", "user-agent"]
    );
    assert_eq!((&*received.target, received.headers["authorization"].to_str().unwrap()), (CHAT, "Bearer our-secret"));
    assert!(received.headers["user-agent"].as_bytes().starts_with(b"llmgw/"));
    let mut expected = chat_for("theirs", true);
    expected["stream_options"] = json!({"include_usage": true});
    assert_eq!(received.json(), expected);
    let stream = received.begin(EVENTS);
    for event in [TOKEN, "data: {\"choices\":[],\"usage\":{\"prompt_tokens\":10,\"completion_tokens\":2}}\n\n", DONE] {
        stream.send(event);
    }
    drop(stream);
    let response = finish(request).await;
    assert_eq!((response.text(), response.header("x-llmgw-replica")), (format!("{TOKEN}{DONE}"), "sim/acme"));
    assert_eq!(gateway.picker.logged(response.header("x-request-id")).await["cost_micros"], 10 * 3 + 2 * 15);

    let request = open(&gateway.client, "/v1/messages", &headers, chat(4, false));
    let usage = json!({"input_tokens": 10, "cache_creation_input_tokens": 500, "output_tokens": 2,
        "cache_creation": {"ephemeral_5m_input_tokens": 400, "ephemeral_1h_input_tokens": 100}});
    mock.receive().await.reply(
        200,
        "application/json",
        json!({"content": [{"text": "a"}], "usage": usage}).to_string(),
    );
    let line = gateway.picker.logged(finish(request).await.header("x-request-id")).await;
    assert_eq!(line["cost_micros"], (10 + 400 * 5 / 4 + 100 * 2) * 3 + 2 * 15);

    fs::write(terminator.files.path().join("key"), "renewed").unwrap();
    let request = open(&gateway.client, CHAT, &headers, chat(4, false));
    let received = mock.receive().await;
    assert_eq!(received.headers["authorization"], "Bearer renewed");
    received.reply(401, "application/json", r#"{"error": {"message": "`renewed` is no key"}}"#);
    let response = finish(request).await;
    assert_error(&response, 503, "engine_unreachable");
    gateway.picker.logged("it answers 401").await;
    assert!(!response.text().contains("renewed") && !gateway.picker.log().contains("renewed"));
    site.settled().await;
}

#[tokio::test]
async fn only_a_team_that_is_allowed_reaches_a_provider_by_name_or_as_a_fallback() {
    let local = Sim::start(FAST).await;
    let remote = Sim::start(&format!("{FAST} --model theirs")).await;
    let terminator = TlsTerminator::start(remote.address, "127.0.0.1").await;
    let resources = model("sim", &[local.address], json!({"fallbacks": ["cloud"]})) + &external_model("cloud", "acme");
    let settings = format!("providers: {{acme: {}}}\nrouting: {{scrapeInterval: 100ms}}\n", terminator.settings);
    let site = Site::start(&resources, &settings, 1).await;
    site.ctl("teams create -p a/open --allow-external").await;
    site.ctl("teams create a/closed --allow-external=false").await;
    let gateway = &site.gateways[0];
    let allowed = site.key("a/open/p/k").await;
    let others = [site.key("a/closed/p/k --allow-external").await, site.key("a/unset/p/k").await];

    assert_eq!(gateway.chat(&allowed, &chat_for("cloud", true)).await.status, 200);
    assert_eq!(gateway.chat(&allowed, &chat(4, false)).await.header("x-llmgw-served-model"), "sim");
    let _port = local.kill().await;
    gateway.admin.until_metric("llmgw_endpoint_ejected", &[], 1.0).await;
    assert_eq!(gateway.chat(&allowed, &chat(4, false)).await.header("x-llmgw-served-model"), "cloud");
    for key in &others {
        assert_error(&gateway.chat(key, &chat_for("cloud", false)).await, 403, "external_not_allowed");
        assert_error(&gateway.chat(key, &chat(4, false)).await, 503, "engine_unreachable");
        assert!(!gateway.get(key, "/v1/models").await.text().contains("cloud"));
    }
    assert_eq!(remote.metric("generation_tokens_total").await, 8.0);
}

#[tokio::test]
async fn a_certificate_of_another_authority_or_name_gets_no_request() {
    let mock = Mock::start().await;
    let mut untrusted = TlsTerminator::start(mock.address, "127.0.0.1").await;
    let misnamed = TlsTerminator::start(mock.address, "other.example").await;
    untrusted.settings["caFile"] = misnamed.settings["caFile"].clone();
    let providers = json!({"stranger": untrusted.settings, "misnamed": misnamed.settings});
    let resources = external_model("stranger", "stranger") + &external_model("misnamed", "misnamed");
    let gateway =
        Gateway::up(&resources, &json!({"providers": providers, "auth": {"allowExternal": true}}).to_string()).await;
    for name in ["stranger", "misnamed"] {
        assert_error(&gateway.post(CHAT, &chat_for(name, false)).await, 503, "engine_unreachable");
        let line = gateway.process.logged(&format!(r#""provider":"{name}""#)).await;
        assert!(line["error"].as_str().unwrap().contains("certificate"), "{line}");
    }
    assert!(!mock.has_received().await);

    let closed = Gateway::up(&resources, &json!({"providers": providers}).to_string()).await;
    assert_error(&closed.post(CHAT, &chat_for("stranger", false)).await, 403, "external_not_allowed");
}

#[tokio::test]
async fn overflow_goes_to_a_provider_and_its_broken_stream_is_not_resumed_on_an_engine() {
    let local = Mock::start().await;
    let remote = Mock::start().await;
    let spec = json!({"each": {"maxConcurrency": 1}, "providers": [{"name": "near", "model": "theirs"}]});
    let settings = json!({"providers": {"near": {"url": format!("http://{}/v1", remote.address)}},
        "auth": {"allowExternal": true}, "admission": {"targetWaitingPerReplica": 0}});
    let gateway = Gateway::up(&model("sim", &[local.address], spec), &settings.to_string()).await;
    let first = open(&gateway.client, CHAT, &[], chat(4, false));
    let held = local.receive().await;
    let second = open(&gateway.client, CHAT, &[], chat(4, true));
    let stream = remote.receive().await.begin(EVENTS);
    stream.send(TOKEN);
    until("the stream has begun", async || second.is_finished()).await;
    held.reply_ok();
    assert_eq!(finish(first).await.status, 200);
    stream.die();
    assert!(finish(second).await.text().contains("stream_truncated"));
    assert!(!local.has_received().await);
    gateway.admin.settled().await;
}

async fn gateway_with_provider(mock: &Mock, mut provider: Value, spec: Value) -> Gateway {
    provider["url"] = format!("http://{}/v1", mock.address).into();
    let settings = json!({"providers": {"acme": provider}, "auth": {"allowExternal": true}});
    let mut model = json!({"providers": [{"name": "acme", "model": "theirs"}]});
    model.as_object_mut().unwrap().extend(spec.as_object().unwrap().clone());
    Gateway::up(&managed("sim", model), &settings.to_string()).await
}

#[tokio::test]
async fn a_provider_gets_its_headers_and_query_and_only_the_apis_that_it_serves() {
    let mock = Mock::start().await;
    let provider = json!({"headers": {"OpenAI-Project": "p"}, "query": {"api-version": "1&2"}, "apis": ["messages"]});
    let gateway = gateway_with_provider(&mock, provider, json!({})).await;
    assert_error(&gateway.post(CHAT, &chat(1, false)).await, 400, "unsupported_api");
    let request = open(&gateway.client, "/v1/messages", &[("anthropic-beta", "a, context-1m-2025,b")], chat(1, false));
    let received = mock.receive().await;
    assert_eq!(received.target, "/v1/messages?api-version=1%262");
    let headers = ["openai-project", "anthropic-version", "anthropic-beta"].map(|name| received.headers[name].clone());
    assert_eq!(headers, ["p", "2023-06-01", "a,b"]);
    received.reply_ok();
    assert_eq!(finish(request).await.status, 200);
}

#[tokio::test]
async fn fields_that_the_gateway_added_are_removed_when_a_provider_rejects_them() {
    let mock = Mock::start().await;
    let parameters = json!({"defaults": {"top_k": 5}, "maximums": {"max_tokens": 64}});
    let gateway = gateway_with_provider(&mock, json!({}), json!({"parameters": parameters})).await;
    for expected_calls in [4, 2] {
        let request = open(&gateway.client, CHAT, &[], json!({"model": "sim", "messages": [], "stream": true}));
        let mut calls = 1;
        loop {
            let received = mock.receive().await;
            let body = received.json();
            let unknown =
                ["stream_options", "max_completion_tokens", "top_k"].into_iter().find(|name| !body[name].is_null());
            let Some(unknown) = unknown else {
                assert_eq!(body["max_tokens"], 64);
                break received.reply(200, EVENTS, format!("{TOKEN}{DONE}"));
            };
            received.reply(422, "application/json", json!({"detail": [{"loc": ["body", unknown]}]}).to_string());
            calls += 1;
        }
        assert_eq!((finish(request).await.status, calls), (200, expected_calls));
    }
}

#[tokio::test]
async fn unpriced_options_are_refused_and_store_is_off_unless_an_operator_allows_them() {
    let mock = Mock::start().await;
    let responses = |extra: &Value| {
        let mut body = extra.clone();
        body["model"] = "sim".into();
        body
    };
    let unpriced =
        json!({"service_tier": "priority", "tools": [{"type": "function"}, {"type": "web_search"}], "store": true});
    let strict = gateway_with_provider(&mock, json!({"allowUnpriced": ["service_tier"]}), json!({})).await;
    let refused = strict.post("/v1/responses", &responses(&unpriced)).await;
    assert_error(&refused, 400, "unsupported_parameter");
    assert!(refused.text().contains("`web_search`"));
    let lenient = json!({"allowUnpriced": ["service_tier", "web_search"], "allowStore": true});
    let lenient = gateway_with_provider(&mock, lenient, json!({})).await;
    for (gateway, path, extra, store) in [
        (&strict, "/v1/responses", json!({"service_tier": "auto"}), json!(false)),
        (&strict, "/v1/responses", json!({"store": true}), json!(false)),
        (&strict, CHAT, json!({"store": true}), json!(false)),
        (&strict, CHAT, json!({}), Value::Null),
        (&lenient, "/v1/responses", unpriced, json!(true)),
    ] {
        let request = open(&gateway.client, path, &[], responses(&extra));
        let received = mock.receive().await;
        assert_eq!(received.json()["store"], store);
        received.reply_ok();
        assert_eq!(finish(request).await.status, 200);
    }
}

#[tokio::test]
async fn a_retry_without_a_rejected_default_keeps_the_usage_option_and_the_token_cap() {
    let mock = Mock::start().await;
    let parameters = json!({"defaults": {"temperature": 0.2}, "maximums": {"max_tokens": 64}});
    let gateway = gateway_with_provider(&mock, json!({}), json!({"parameters": parameters})).await;
    let request = open(&gateway.client, CHAT, &[], json!({"model": "sim", "messages": [], "stream": true}));
    mock.receive().await.reply(
        400,
        "application/json",
        r#"{"error": {"message": "Unsupported value: 'temperature'"}}"#,
    );
    let retry = mock.receive().await;
    let kept = ["temperature", "max_completion_tokens", "stream_options"].map(|name| retry.json()[name].clone());
    assert_eq!(json!(kept), json!([null, 64, {"include_usage": true}]));
    retry.reply(200, EVENTS, format!("{TOKEN}{DONE}"));
    assert_eq!(finish(request).await.status, 200);
}
