//! Models with `delivery: Relay`, whose engines die, stall and refuse.

use std::{cell::Cell, net::SocketAddr, process::Command};

use futures_util::future::{join_all, select_all};
use llmgw_testkit::{Process, Received, Sim, Site, model, own_address, tools, until};
use rustix::process::Signal;

use super::*;

const PACED: &str = "--step-time 5ms --prefill-token-time 0us";

fn relayed(engines: &[SocketAddr]) -> String {
    model("sim", engines, json!({"delivery": "Relay", "each": {"maxConcurrency": 64}}))
}

async fn mocks_behind_relay(settings: &str) -> ([Mock; 2], Gateway) {
    let mocks = [Mock::start().await, Mock::start().await];
    let gateway = Gateway::up(&relayed(&mocks.each_ref().map(|mock| mock.address)), settings).await;
    (mocks, gateway)
}

/// Returns the next request that any of the mocks receives, and that mock's index.
async fn next_request(mocks: &[Mock]) -> (Received, usize) {
    let (request, index, _) = select_all(mocks.iter().map(|mock| Box::pin(mock.receive()))).await;
    (request, index)
}

/// Returns a stream's text and token counts, and checks that it looks like the output of a single engine.
#[track_caller]
fn content_of(response: &HttpResponse) -> (String, [Value; 2]) {
    let events = response.events();
    assert!(
        response.text().ends_with(DONE) && events.iter().all(|event| event["id"] == events[0]["id"]),
        "{}",
        response.text()
    );
    assert_eq!(events.iter().filter(|event| event["choices"][0]["finish_reason"].is_string()).count(), 1);
    let pieces = events.iter().map(|event| &event["choices"][0]);
    let text = pieces.filter_map(|choice| choice["delta"]["content"].as_str().or(choice["text"].as_str())).collect();
    (text, ["prompt_tokens", "completion_tokens"].map(|name| events.last().unwrap()["usage"][name].clone()))
}

async fn until_idle(gateway: &Gateway) {
    gateway.admin.settled().await;
    gateway.admin.until_metric("llmgw_relay_bytes", &[], 0.0).await;
}

#[tokio::test]
async fn streams_match_an_uninterrupted_engine_exactly_while_replicas_are_killed() {
    let stream_content = async |client: &Client, number: usize| {
        let question = format!("question {number}");
        let mut body =
            json!({"model": "sim", "stream": true, "max_tokens": 150, "stream_options": {"include_usage": true}});
        let (path, field, value) = match number % 2 {
            0 => (CHAT, "messages", json!([{"role": "user", "content": question}])),
            _ => ("/v1/completions", "prompt", json!(question)),
        };
        body[field] = value;
        content_of(&client.post(path, &[], body.to_string()).await.unwrap())
    };
    let unbroken = Sim::start(FAST).await;
    let direct = Client::new(unbroken.address);
    let expected = join_all((0..24).map(|number| stream_content(&direct, number))).await;

    let mut sims = std::collections::VecDeque::from(join_all((0..3).map(|_| Sim::start(PACED))).await);
    let resources = relayed(&Vec::from_iter(sims.iter().map(|sim| sim.address)));
    let settings = "{routing: {scrapeInterval: 50ms, cooldown: 100ms, maxCooldown: 100ms}, relay: {maxResumes: 100}}";
    let gateway = Gateway::up(&resources, settings).await;
    let is_done = Cell::new(false);
    let clients = join_all(expected.iter().enumerate().map(async |(number, expected)| {
        for _ in (0..1000).take_while(|_| !is_done.get()) {
            assert_eq!(&stream_content(&gateway.client, number).await, expected);
        }
    }));
    let killer = async {
        for _ in 0..9 {
            let victim = sims.pop_front().unwrap();
            until("the victim is at work", async || victim.metric("num_requests_running").await > 0.0).await;
            let address = victim.address;
            let _held = victim.kill().await;
            let successor = Sim::start_at(address, PACED).await;
            until("its successor serves", async || successor.metric("generation_tokens_total").await > 50.0).await;
            sims.push_back(successor);
        }
        is_done.set(true);
    };
    tokio::join!(clients, killer);
    until_idle(&gateway).await;
    assert!(gateway.admin.metric("llmgw_resumes_total", &[]).await >= 5.0);
}

#[tokio::test]
async fn a_stream_from_a_killed_llama_cpp_is_resumed_on_another() {
    if !tools::are_installed(&["llama", "model"]) {
        return;
    }
    let host = own_address();
    // Batched prefill rounds differently from decode, so `--ubatch-size 1` keeps the resumed output identical.
    let engines = [18001, 18002].map(|port| {
        let flags =
            format!("--host {host} --port {port} --alias sim --ctx-size 512 --parallel 1 --threads 1 --ubatch-size 1 --metrics -m");
        let mut command = Command::new(tools::path("llama/bin/llama-server"));
command.args(flags.split(' ')).arg(tools::path("smol.gguf"));
let address: SocketAddr = format!("{host}:{port}").parse().unwrap();
(address, Process::spawn(&mut command))
    });
    let addresses = engines.each_ref().map(|(address, _)| *address);
    for client in addresses.map(Client::new) {
        until("it has loaded", async || client.get("/health").await.is_ok_and(|response| response.status == 200)).await;
    }
    let spec = json!({"delivery": "Relay", "each": {"engine": "llamacpp", "maxConcurrency": 1}});
    let gateway = Gateway::up(&model("sim", &addresses, spec), "").await;
    let mut body = chat(48, true);
    body["messages"][0]["content"] = "Tell me a long story about a river.".into();
    body["temperature"] = 0.into();
    body["stream_options"] = json!({"include_usage": true});
    let expected = content_of(&gateway.post(CHAT, &body).await);

    let mut response = open(&gateway.client, CHAT, &[], &body).await.unwrap();
    while response.text().matches("\n\n").count() < 6 && response.read_more().await.unwrap() {}
    let serving = usize::from(response.header("x-llmgw-replica") == "sim/e1");
    let (_, engine) = &engines[serving];
    engine.signal(Signal::KILL);
    let response = response.finish().await.unwrap();
    assert_eq!(content_of(&response), expected);
    assert_eq!(gateway.record_of(&response).await["resumes"], 1);
}

#[tokio::test]
async fn an_engine_that_is_silent_busy_or_gone_before_the_first_token_is_replaced() {
    let (mocks, gateway) = mocks_behind_relay("{timeouts: {firstToken: 1s}, routing: {breakerFaults: 100}}").await;
    for fault in ["silent", "busy", "gone"] {
        let sent = open(&gateway.client, CHAT, &[], chat(5, true));
        let (first, failed) = next_request(&mocks).await;
        let body = first.body.clone();
        match fault {
            "silent" => first.begin(EVENTS).until_cancelled().await,
            "busy" => first.reply(503, "text/plain", "busy"),
            _ => drop(first),
        }
        let (second, served) = next_request(&mocks).await;
        assert!(served != failed && second.body == body, "{fault}");
        second.reply(200, EVENTS, [TOKEN, DONE].concat());
        let response = finish(sent).await;
        assert_eq!(
            (response.text(), response.header("x-llmgw-replica")),
            ([TOKEN, DONE].concat(), &*format!("sim/e{served}"))
        );
        assert_eq!(gateway.record_of(&response).await["attempts"], 2);
    }
    until_idle(&gateway).await;
}

#[tokio::test]
async fn a_stalled_stream_is_resumed_elsewhere_and_a_client_disconnect_cancels_it() {
    let (mocks, gateway) = mocks_behind_relay("timeouts: {idle: 1s}").await;
    let sent = open(&gateway.client, CHAT, &[], chat(5, true));
    let stalled = next_request(&mocks).await.0.begin(EVENTS);
    stalled.send(TOKEN);
    let mut response = sent.await.unwrap();
    let (second, _) = next_request(&mocks).await;
    stalled.until_cancelled().await;
    assert_eq!(second.json()["messages"][1], json!({"role": "assistant", "content": "é"}));
    assert_eq!(second.json()["max_tokens"], 4);
    let stream = second.begin(EVENTS);
    stream.send(TOKEN);
    while response.text() != TOKEN.repeat(2) {
        assert!(response.read_more().await.unwrap(), "{}", response.text());
    }
    drop(response);
    stream.until_cancelled().await;
    until_idle(&gateway).await;
}

#[tokio::test]
async fn a_stream_that_cannot_be_resumed_ends_with_an_error_event() {
    let dying = format!("{FAST} --die-after-tokens 3");
    let sims = [Sim::start(&dying).await, Sim::start(&dying).await];
    let gateway = Gateway::up(&relayed(&sims.each_ref().map(|sim| sim.address)), "routing: {breakerFaults: 100}").await;
    for (path, field, value) in [
        (CHAT, "n", json!(2)),
        (CHAT, "response_format", json!({"type": "json_object"})),
        ("/v1/messages", "top_k", json!(1)),
    ] {
        let mut body = chat(9, true);
        body[field] = value;
        let response = gateway.post(path, &body).await;
        assert_eq!(response.events().last().unwrap()["error"]["code"], "stream_truncated", "{}", response.text());
        assert_eq!(gateway.record_of(&response).await["attempts"], 1);
    }
    let whole = gateway.post(CHAT, &chat(9, false)).await;
    assert!(matches!(whole.status, 502 | 503) && whole.json()["error"]["code"].is_string(), "{}", whole.text());
    until_idle(&gateway).await;
}

#[tokio::test]
async fn a_truncated_json_response_is_retried_and_errors_match_direct_delivery() {
    let (mocks, gateway) = mocks_behind_relay("").await;
    let sent = open(&gateway.client, CHAT, &[("authorization", "Bearer secret")], chat(5, false));
    let (first, _) = next_request(&mocks).await;
    assert!(first.headers.contains_key("x-request-id") && !first.headers.contains_key("authorization"));
    let cut = first.begin("application/json");
    cut.send("{\"half");
    cut.die();
    next_request(&mocks).await.0.reply_ok();
    let response = finish(sent).await;
    assert_eq!((&response.json()["usage"]["prompt_tokens"], response.header("x-llmgw-delivery")), (&json!(1), "relay"));
    assert_eq!(response.header("content-type"), "application/json");

    let sent = open(&gateway.client, CHAT, &[], chat(5, true));
    next_request(&mocks).await.0.reply(400, "text/plain", "no");
    assert_error(&finish(sent).await, 400, "engine_rejected");
    let sent = open(&gateway.client, CHAT, &[], chat(5, true));
    for _ in &mocks {
        next_request(&mocks).await.0.reply(503, "text/plain", "busy");
    }
    assert_error(&finish(sent).await, 503, "engine_busy");
    until_idle(&gateway).await;
}

#[tokio::test]
async fn buffered_bytes_are_limited_per_response_and_in_total() {
    let (mocks, gateway) = mocks_behind_relay("relay: {maxResponseBytes: 64KiB, maxTotalBytes: 100KiB}").await;
    let begin = async |bytes: usize| {
        let sent = open(&gateway.client, CHAT, &[], chat(9999, true));
        let stream = next_request(&mocks).await.0.begin(EVENTS);
        stream.send(TOKEN);
        let response = sent.await.unwrap();
        stream.send(TOKEN.repeat(bytes / TOKEN.len()));
        (response, stream)
    };
    let error_code = async |response: HttpResponse| {
        response.finish().await.unwrap().events().pop().unwrap()["error"]["code"].clone()
    };
    let (response, stream) = begin(70_000).await;
    assert_eq!(error_code(response).await, "response_too_large");
    stream.until_cancelled().await;
    until_idle(&gateway).await;

    let (response, stream) = begin(0).await;
    let (large, large_stream) = begin(60_000).await;
    until("over half is taken", async || gateway.admin.metric("llmgw_relay_bytes", &[]).await > 55_000.0).await;
    let (direct, _stream) = begin(0).await;
    assert_eq!((direct.status, direct.header("x-llmgw-delivery")), (200, ""));
    stream.send(TOKEN.repeat(50_000 / TOKEN.len()));
    let buffered_bytes = async || gateway.admin.metric("llmgw_relay_bytes", &[]).await;
    until("all is taken", async || buffered_bytes().await > 105_000.0).await;
    large_stream.send(TOKEN);
    assert_eq!(error_code(large).await, "gateway_overloaded");
    stream.send(DONE);
    drop(stream);
    assert!(response.finish().await.unwrap().text().ends_with(DONE), "one within its equal part goes on");
    until("only the unread answer counts", async || (55_000.0..65_000.0).contains(&buffered_bytes().await)).await;
}

#[tokio::test]
async fn a_resumed_stream_is_limited_and_charged_as_one_request() {
    let dying = format!("{FAST} --die-after-tokens 4");
    let sims = [Sim::start(&dying).await, Sim::start(&dying).await];
    let site = Site::start(&relayed(&sims.each_ref().map(|sim| sim.address)), "relay: {maxResumes: 2}", 1).await;
    let key = site.key("acme/a/p/k --rpm 2 --concurrency 1").await;
    let whole = site.gateways[0].chat(&key, &chat(3, false)).await;
    let response = site.gateways[0].chat(&key, &chat(10, true)).await;
    assert!(response.text().ends_with(DONE) && !response.text().contains("prompt_tokens"), "{}", response.text());
    assert_eq!(response.header("x-ratelimit-limit-requests"), "2");
    let record = site.gateways[0].picker.logged(response.header("x-request-id")).await;
    assert_eq!(record["prompt_tokens"], whole.json()["usage"]["prompt_tokens"]);
    assert_eq!(
        (&record["completion_tokens"], &record["resumes"], &record["estimated"]),
        (&json!(10), &json!(2), &json!(false))
    );
    site.settled().await;
    assert_error(&site.gateways[0].chat(&key, &chat(1, true)).await, 429, "request_rate_exceeded");
}

#[tokio::test]
async fn a_retry_stays_on_the_free_model_of_a_spent_budget() {
    let mocks = [Mock::start().await, Mock::start().await, Mock::start().await];
    let free = json!({"delivery": "Relay", "price": {"input": 0, "output": 0}});
    let resources = relayed(&[mocks[0].address]) + &model("free", &[mocks[1].address, mocks[2].address], free);
    let site = Site::start(&resources, "", 1).await;
    let key = site.key("a/a/a/k --daily-budget 0.0007 --budget-fallback free").await;
    let send = || open(&site.gateways[0].client, CHAT, &[("x-api-key", &key)], chat(20, false));
    let costly = send();
    mocks[0].receive().await.reply(200, "application/json", r#"{"usage":{"prompt_tokens":900,"completion_tokens":1}}"#);
    finish(costly).await;
    site.settled().await;

    let sent = send();
    next_request(&mocks).await.0.reply(503, "text/plain", "busy");
    next_request(&mocks).await.0.reply_ok();
    assert_eq!(finish(sent).await.header("x-llmgw-served-model"), "free");
}

#[tokio::test]
async fn a_silent_engine_that_is_the_only_one_is_replaced_by_a_fallback() {
    let own = Mock::start().await;
    let other = Mock::start().await;
    let resources = model("sim", &[own.address], json!({"delivery": "Relay", "fallbacks": ["other"]}))
        + &model("other", &[other.address], json!({}));
    let gateway = Gateway::up(&resources, "timeouts: {firstToken: 1s}").await;
    let sent = open(&gateway.client, CHAT, &[], chat(5, true));
    own.receive().await.until_cancelled().await;
    other.receive().await.reply(200, EVENTS, [TOKEN, DONE].concat());
    assert_eq!(finish(sent).await.header("x-llmgw-served-model"), "other");
}

#[tokio::test]
async fn a_replica_that_refuses_to_resume_is_not_ejected_but_the_one_that_died_is() {
    let (mocks, gateway) = mocks_behind_relay("routing: {breakerFaults: 1, cooldown: 5m}").await;
    let sent = open(&gateway.client, CHAT, &[], chat(5, true));
    let (first, failed_index) = next_request(&mocks).await;
    let stream = first.begin(EVENTS);
    stream.send(TOKEN);
    let response = sent.await.unwrap();
    stream.die();
    mocks[1 - failed_index].receive().await.reply(400, "text/plain", "too long");
    assert_eq!(response.finish().await.unwrap().events()[1]["error"]["code"], "stream_truncated");
    until_idle(&gateway).await;
    for _canary in 0..5 {
        drop(mocks[failed_index].receive().await);
    }
    gateway.process.logged("replica ejected").await;
    assert!(!mocks[1 - failed_index].has_received().await);
    for index in 0..2 {
        let ejected = gateway.admin.metric("llmgw_endpoint_ejected", &[&format!("e{index}")]).await;
        assert_eq!(ejected, f64::from(index == failed_index));
    }
}

#[tokio::test]
async fn a_retry_that_waits_for_another_replica_blocks_no_other_request() {
    let mocks = [Mock::start().await, Mock::start().await];
    let spec = json!({"delivery": "Relay", "each": {"maxConcurrency": 1}});
    let settings = "{timeouts: {firstToken: 1s}, admission: {targetWaitingPerReplica: 0, queueTtl: 5m}}";
    let gateway = Gateway::up(&model("sim", &mocks.each_ref().map(|mock| mock.address), spec), settings).await;
    let send = |stream| open(&gateway.client, CHAT, &[], chat(5, stream));
    let _filling = send(false);
    let (filler, full) = next_request(&mocks).await;
    let retried = send(true);
    mocks[1 - full].receive().await.until_cancelled().await;
    gateway.admin.until_metric("llmgw_admission_queue_depth", &[], 1.0).await;
    let passing = send(false);
    mocks[1 - full].receive().await.reply_ok();
    assert_eq!(finish(passing).await.status, 200);
    filler.reply_ok();
    mocks[full].receive().await.reply(200, EVENTS, [TOKEN, DONE].concat());
    assert_eq!(finish(retried).await.status, 200);
}
