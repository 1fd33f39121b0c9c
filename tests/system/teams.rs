//! Teams that do not trust each other, with default settings.

use std::{net::SocketAddr, process::Command};

use llmgw_testkit::{
    Process, Sim, Site, SiteGateway,
    hostile::{CAUSES_500, CAUSES_CLOSE, FragileEngine, send_and_stall},
    model, own_address, tools, until,
};

use super::*;

const DELIVERIES: [&str; 2] = ["Direct", "Relay"];

async fn two_teams(site: &Site) -> [String; 2] {
    [site.key("acme/one/p/k").await, site.key("acme/two/p/k").await]
}

/// A Model for each delivery, named after it.
fn both_deliveries(engines: &[SocketAddr], mut spec: Value) -> String {
    let one = |delivery: &str| {
        spec["delivery"] = delivery.into();
        model(&delivery.to_lowercase(), engines, spec.clone())
    };
    DELIVERIES.map(one).concat()
}

fn chat_with_text(model: &str, text: &str) -> Value {
    json!({"model": model, "messages": [{"role": "user", "content": text}], "max_tokens": 1})
}

async fn cached_tokens(gateway: &SiteGateway, key: &str, path: &str, body: &Value) -> u64 {
    let response = gateway.client.post(path, &[("x-api-key", key)], body.to_string()).await.unwrap();
    let usage = &response.json()["usage"];
    let counts = [
        &usage["prompt_tokens_details"]["cached_tokens"],
        &usage["input_tokens_details"]["cached_tokens"],
        &usage["cache_read_input_tokens"],
    ];
    counts.into_iter().find_map(Value::as_u64).unwrap_or_else(|| panic!("{}", response.text()))
}

#[tokio::test]
async fn a_team_gets_cache_hits_on_its_own_prompts_and_on_no_others() {
    let sim = Sim::start(FAST).await;
    let site = Site::start(&model("sim", &[sim.address], json!({})), "", 1).await;
    let [one, two] = two_teams(&site).await;
    let teammate = site.key("acme/one/q/k").await;
    let body = chat_with_text("sim", &"a secret ".repeat(200));
    let mut hits = Vec::new();
    for key in [&one, &two, &teammate, &two] {
        hits.push(cached_tokens(&site.gateways[0], key, CHAT, &body).await > 0);
    }
    assert_eq!(hits, [false, false, true, true]);
}

#[tokio::test]
async fn llama_cpp_caches_for_one_team_and_never_shares_the_cache_with_another_at_any_gateway() {
    if !tools::are_installed(&["llama", "model"]) {
        return;
    }
    let address = format!("{}:18004", own_address()).parse::<SocketAddr>().unwrap();
    let flags = format!("--host {} --port 18004 --ctx-size 2048 --threads 1 --metrics -m", address.ip());
    let mut command = Command::new(tools::path("llama/bin/llama-server"));
    let _engine = Process::spawn(command.args(flags.split(' ')).arg(tools::path("smol.gguf")));
    until("it has loaded", async || {
        Client::new(address).get("/health").await.is_ok_and(|response| response.status == 200)
    })
    .await;
    let mut site = Site::start(&model("smol", &[address], json!({"each": {"engine": "llamacpp"}})), "", 2).await;
    let [one, two] = two_teams(&site).await;

    let secret = "The word that opens the vault is heliotrope.";
    let mut chat = chat_with_text("smol", secret);
    chat["cache_prompt"] = true.into();
    let responses = json!({"model": "smol", "input": secret, "max_output_tokens": 1});
    cached_tokens(&site.gateways[0], &one, CHAT, &chat).await;
    for (path, body) in [(CHAT, &chat), ("/v1/responses", &responses), ("/v1/messages", &chat)] {
        assert!(cached_tokens(&site.gateways[1], &one, path, body).await > 30, "one team loses nothing on {path}");
    }

    for (path, body) in [(CHAT, &chat), ("/v1/responses", &responses)] {
        assert_eq!(cached_tokens(&site.gateways[1], &two, path, body).await, 0, "{path}");
    }
    assert_eq!(cached_tokens(&site.gateways[0], &one, CHAT, &chat).await, 0, "the first team cannot read either");
    // Only the template's own start, and that of the line with the salt, can match.
    for key in [&one, &two] {
        assert!(cached_tokens(&site.gateways[0], key, "/v1/messages", &chat).await < 10);
    }

    site.restart_controller().await;
    site.restart_picker(0, rustix::process::Signal::TERM).await;
    site.gateways[0].admin.until_metric("llmgw_keys_current", &[], 1.0).await;
    assert_eq!(cached_tokens(&site.gateways[0], &two, CHAT, &chat).await, 0, "restarts forget no team");
}

#[tokio::test]
async fn one_keys_stalled_uploads_do_not_block_another_team() {
    let sim = Sim::start(FAST).await;
    let settings = "limits: {maxRequestBytes: 64KiB, maxQueuedBytes: 256KiB}";
    let site = Site::start(&model("sim", &[sim.address], json!({})), settings, 1).await;
    let gateway = &site.gateways[0];
    let hog = site.key("acme/hog/p/k --concurrency 1").await;
    let other = site.key("acme/t/p/k").await;
    let mut uploads = Vec::new();
    for _ in 0..4 {
        uploads.push(send_and_stall(gateway.address, &hog, &[b' '; (64 << 10) - 1], 64 << 10).await);
    }
    gateway.admin.until_metric("llmgw_admission_queued_bytes", &[], f64::from((256 << 10) - 4)).await;
    assert_eq!(gateway.chat(&other, &chat(1, false)).await.status, 200);
    gateway.picker.logged(r#""code":"displaced""#).await;
}

#[tokio::test]
async fn idle_connections_are_closed_at_the_connection_limit() {
    llmgw_testkit::raise_open_file_limit();
    let sim = Sim::start(FAST).await;
    // Envoy then takes 1,028 connections.
    let settings = "limits: {maxConcurrentRequests: 2}\ntimeouts: {upload: 10m}";
    let site = Site::start(&model("sim", &[sim.address], json!({})), settings, 1).await;
    let gateway = &site.gateways[0];
    let key = site.key("acme/t/p/k").await;
    let mut idle = Vec::new();
    for _ in 0..1100 {
        idle.push(tokio::net::TcpStream::connect(gateway.address).await.unwrap());
    }
    let is_closed = async || idle[0].try_read(&mut [0]).is_ok_and(|bytes| bytes == 0);
    until("the oldest is closed", is_closed).await;
    let client = Client::new(gateway.address);
    let headers = [("x-api-key", &*key)];
    let is_served = async || {
        client.post(CHAT, &headers, chat(1, false).to_string()).await.is_ok_and(|response| response.status == 200)
    };
    until("a new connection is served", is_served).await;
}

#[tokio::test]
async fn a_stream_that_is_not_read_gives_up_its_slot_when_the_engine_has_finished() {
    let sim = Sim::start("--step-time 0us --sequence-time 0us --context-token-time 0us --max-model-len 100000 --model direct --model relay").await;
    let resources = both_deliveries(&[sim.address], json!({"each": {"maxConcurrency": 1}}));
    let site = Site::start(&resources, "admission: {targetWaitingPerReplica: 0}", 1).await;
    let gateway = &site.gateways[0];
    let [hog, other] = two_teams(&site).await;
    for name in ["direct", "relay"] {
        let body = json!({"model": name, "messages": [{"role": "user", "content": "go"}], "max_tokens": 30_000, "stream": true}).to_string();
        let before = sim.metric("generation_tokens_total").await;
        let _unread = send_and_stall(gateway.address, &hog, body.as_bytes(), body.len()).await;
        until("the engine has finished", async || sim.metric("generation_tokens_total").await >= before + 30_000.0)
            .await;
        assert_eq!(gateway.chat(&other, &chat_with_text(name, "hello")).await.status, 200);
        // A relayed response ends in the picker, however much of it Envoy still holds.
        let has_ended = |line: &str| line.contains(r#""tenant":"acme/one""#) && line.contains(r#""model":"direct""#);
        assert!(name == "relay" || !gateway.picker.log().lines().any(has_ended), "the stream should still be open");
    }
}

#[tokio::test]
async fn requests_that_break_engines_reach_two_of_them_and_eject_none() {
    let sim = Sim::start(&format!("{FAST} --model direct --model relay")).await;
    let spare = Sim::start("--model spare").await;
    let mut engines = Vec::new();
    for _ in 0..4 {
        engines.push(FragileEngine::before(sim.address).await);
    }
    let addresses = Vec::from_iter(engines.iter().map(|engine| engine.address));
    let resources =
        both_deliveries(&addresses, json!({"fallbacks": ["spare"]})) + &model("spare", &[spare.address], json!({}));
    let site = Site::start(&resources, "", 1).await;
    let gateway = &site.gateways[0];
    let [hog, other] = two_teams(&site).await;
    let broken = || engines.iter().map(FragileEngine::broken).sum::<usize>();
    for name in ["direct", "relay"] {
        for (poison, reached, status) in [(CAUSES_CLOSE, 2, 503), (CAUSES_500, 1, 500)].repeat(8) {
            let before = broken();
            let response = gateway.chat(&hog, &chat_with_text(name, poison)).await;
            assert_eq!((response.status, broken() - before), (status, reached), "{name}: {}", response.text());
            let response = gateway.chat(&other, &chat_with_text(name, "hello")).await;
            assert_eq!((response.status, response.header("x-llmgw-served-model")), (200, name));
        }
    }
    assert!(!gateway.picker.log().contains("replica ejected"));
}

#[tokio::test]
async fn an_endpoint_whose_address_has_gone_to_another_model_gets_no_requests() {
    let mock = Mock::start().await;
    let list = |name: &str| *mock.models.lock() = json!({"data": [{"id": name}]});
    list("first.gguf");
    let resources = model("sim", &[mock.address], json!({"each": {"engine": "llamacpp"}}));
    let gateway = Gateway::up(&resources, "routing: {scrapeInterval: 50ms}").await;
    gateway.admin.until_metric("llmgw_endpoint_metrics_stale", &[], 1.0).await;
    list("second.gguf");
    gateway.admin.until_metric("llmgw_endpoint_ejected", &[], 1.0).await;
    assert_error(&gateway.post(CHAT, &chat(1, false)).await, 503, "no_replica");
    list("sim");
    gateway.admin.until_metric("llmgw_endpoint_ejected", &[], 0.0).await;

    let mut greedy = chat(1, false);
    greedy["n"] = 16_384.into();
    assert_error(&gateway.post(CHAT, &greedy).await, 400, "request_exceeds_limit");
    assert!(!mock.has_received().await);
}
