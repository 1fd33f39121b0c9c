//! Routing by the KV cache events that engines publish.

use std::process::Stdio;

use llmgw_testkit::{Sim, Site, managed, model, own_address, tools, until};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    process::{Child, Command},
};

use super::*;

const SETTINGS: &str = "routing: {scrapeInterval: 200ms, prefix: {precise: {tokenizeTimeout: 30s}}}";
const USED: &str = "llmgw_precise_index_used";
const BLOCKS: &str = "llmgw_precise_index_blocks";

/// A chat request with the first `words` words of the prefix `number`, and a last word that depends on `ending`.
fn chat_with_prefix(number: u32, words: u32, ending: u32) -> Value {
    let mut body = chat(1, false);
    let text: String = (0..words).map(|word| format!("s{number}w{word} ")).collect();
    body["messages"][0]["content"] = format!("{text}end{ending}").into();
    body
}

#[tokio::test]
async fn requests_go_to_the_engine_that_has_cached_the_prompt_even_if_it_bypassed_the_gateway() {
    let flags = format!("{FAST} --kv-events 127.0.0.1:0 --kv-tokens 2048");
    let sims = [Sim::start(&flags).await, Sim::start(&flags).await];
    let send_directly =
        async |sim: &Sim, body: Value| Client::new(sim.address).post(CHAT, &[], body.to_string()).await.unwrap();
    // These prompts are cached before the gateway starts, so it can learn of them only through event replay.
    send_directly(&sims[0], chat_with_prefix(0, 400, 0)).await;
    send_directly(&sims[1], chat_with_prefix(1, 400, 0)).await;
    let resources = model("sim", &sims.each_ref().map(|sim| sim.address), json!({"prefixIndex": "Precise"}));
    let gateway = Gateway::up(&resources, SETTINGS).await;
    gateway.admin.until_metric(BLOCKS, &[], 50.0).await;
    for number in [0, 1] {
        let response = gateway.post(CHAT, &chat_with_prefix(number, 400, 1)).await;
        assert_eq!(response.header("x-llmgw-replica"), format!("sim/e{number}"));
        let record = gateway.record_of(&response).await;
        assert_eq!([&record["predicted_cached_tokens"], &record["cached_tokens"]], [400, 400]);
    }

    // After this reset, the approximate index would still place the prefix on the first engine.
    Client::new(sims[0].address).post("/reset_prefix_cache", &[], "").await.unwrap();
    send_directly(&sims[0], chat_with_prefix(2, 20, 0)).await;
    send_directly(&sims[1], chat_with_prefix(0, 200, 0)).await;
    gateway.admin.until_metric(BLOCKS, &[], 1.0 + 25.0 + 12.0).await;
    let response = gateway.post(CHAT, &chat_with_prefix(0, 400, 2)).await;
    let record = gateway.record_of(&response).await;
    assert_eq!(response.header("x-llmgw-replica"), "sim/e1");
    assert_eq!([&record["predicted_cached_tokens"], &record["cached_tokens"]], [192, 192]);
}

#[tokio::test]
async fn engines_that_llmgw_runs_publish_kv_events_without_configuration() {
    let profile = json!({"engine": "sim", "args": Vec::from_iter(FAST.split(' '))});
    let settings = format!("{SETTINGS}\nagent: {{address: {}}}", own_address());
    let gateway =
        Gateway::up(&managed("sim", json!({"prefixIndex": "Precise", "profiles": [profile]})), &settings).await;
    gateway.settled("sim", 1).await;
    let mut number = 0;
    // An event that is published while the picker subscribes is found missing only when the next one arrives.
    until("the index is used", async || {
        number += 1;
        gateway.post(CHAT, &chat_with_prefix(number, 100, 0)).await;
        gateway.admin.metric(USED, &[]).await == 1.0
    })
    .await;
}

#[tokio::test]
async fn limits_reserve_exact_prompt_tokens_and_isolated_teams_match_only_their_own_blocks() {
    let sim = Sim::start(&format!("{FAST} --kv-events 127.0.0.1:0")).await;
    let site = Site::start(&model("sim", &[sim.address], json!({"prefixIndex": "Precise"})), SETTINGS, 1).await;
    let gateway = &site.gateways[0];
    let tight = site.key("a/a/a/tight --tpm 100").await;
    // A prompt that is larger than the whole limit is refused only if the minute is not empty.
    assert_eq!(gateway.chat(&tight, &chat(1, false)).await.status, 200);
    let refusal = gateway.chat(&tight, &chat_with_prefix(0, 400, 0)).await;
    assert!(refusal.text().contains("no room now for 405 more"), "{}", refusal.text());

    let keys = [site.key("a/b/a/k --isolate-cache").await, site.key("a/c/a/k --isolate-cache").await];
    let mut number = 100;
    until("the index is used", async || {
        number += 1;
        gateway.chat(&keys[0], &chat_with_prefix(number, 20, 0)).await;
        gateway.admin.metric(USED, &[]).await == 1.0
    })
    .await;
    gateway.chat(&keys[0], &chat_with_prefix(0, 400, 0)).await;
    gateway.admin.until_metric(BLOCKS, &[], f64::from(number - 100 + 25)).await;
    for (key, decision) in keys.iter().zip(["hit", "miss_min_load"]) {
        assert_eq!(gateway.chat(key, &chat_with_prefix(0, 400, 1)).await.header("x-llmgw-cache-decision"), decision);
    }
}

/// A KV event publisher in Python. It uses libzmq, as real engines do.
struct Publisher {
    process: Child,
    source: Value,
}

impl Publisher {
    async fn start(endpoints: [&str; 2]) -> Self {
        let mut python = Command::new(tools::path("venv/bin/python"));
        python.arg(tools::repository().join("tests/clients/kv_publisher.py")).args(endpoints);
        let mut process = python.stdin(Stdio::piped()).stdout(Stdio::piped()).kill_on_drop(true).spawn().unwrap();
        let line = BufReader::new(process.stdout.take().unwrap()).lines().next_line().await.unwrap().unwrap();
        Self { process, source: serde_json::from_str(&line).unwrap() }
    }

    async fn serve_discovery(&self, engine: &Mock) {
        let received = engine.receive().await;
        assert_eq!(received.target, "/kv_event_sources");
        received.reply(200, "application/json", json!({"0": self.source}).to_string());
    }

    /// Creates the event for a prompt of one block. `action` tells the publisher to `send`, `drop` or `lose` it.
    async fn store(&mut self, action: &str, token: u64) {
        let event = json!({"type": "BlockStored", "block_hashes": [u64::MAX - token], "token_ids": [token, token], "block_size": 2});
        let line = format!("{action} {}\n", hex::encode(rmp_serde::to_vec(&json!([0.5, [event], 0])).unwrap()));
        self.process.stdin.as_mut().unwrap().write_all(line.as_bytes()).await.unwrap();
    }
}

#[tokio::test]
async fn dropped_events_are_replayed_and_a_loss_or_a_restart_resets_the_index() {
    if !tools::are_installed(&["clients"]) {
        return;
    }
    let mock = Mock::start().await;
    let host = "tcp://127.0.0.1:*";
    let mut publisher = Publisher::start([host, host]).await;
    let gateway = Gateway::up(&model("sim", &[mock.address], json!({"prefixIndex": "Precise"})), SETTINGS).await;
    let predicted = async |token: u64| {
        let request = open(&gateway.client, CHAT, &[], chat(1, false));
        let received = mock.receive().await;
        assert_eq!((&*received.target, &received.json()["messages"]), ("/tokenize", &chat(1, false)["messages"]));
        received.reply(200, "application/json", json!({"tokens": [token, token, 0]}).to_string());
        mock.receive().await.reply_ok();
        gateway.record_of(&finish(request).await).await["predicted_cached_tokens"].as_u64()
    };
    publisher.serve_discovery(&mock).await;
    for (action, token) in [("send", 1), ("drop", 2), ("drop", 3), ("drop", 13), ("send", 4)] {
        publisher.store(action, token).await;
    }
    gateway.admin.until_metric(BLOCKS, &[], 5.0).await;
    assert_eq!((predicted(2).await, predicted(9).await), (Some(2), Some(0)));

    publisher.store("lose", 5).await;
    publisher.store("send", 6).await;
    gateway.admin.until_metric(USED, &[], 0.0).await;
    assert_eq!(predicted(6).await, None);

    publisher.process.kill().await.unwrap();
    let mut publisher = Publisher::start([host, host]).await;
    publisher.serve_discovery(&mock).await;
    publisher.store("send", 7).await;
    gateway.admin.until_metric(BLOCKS, &[], 1.0).await;
    assert_eq!((predicted(6).await, predicted(7).await), (Some(0), Some(2)));
}

#[tokio::test]
async fn a_request_is_routed_without_token_ids_when_tokenization_times_out() {
    let mock = Mock::start().await;
    let settings = "routing: {scrapeInterval: 1h, prefix: {precise: {tokenizeTimeout: 1s}}}";
    let gateway = Gateway::up(&model("sim", &[mock.address], json!({"prefixIndex": "Precise"})), settings).await;
    mock.receive().await.reply(404, "application/json", "{}");
    gateway.process.logged("start it with --kv-events-config").await;
    let request = open(&gateway.client, CHAT, &[], chat(1, false));
    mock.receive().await.until_cancelled().await;
    mock.receive().await.reply_ok();
    assert_eq!(finish(request).await.status, 200);
    assert_eq!(gateway.admin.metric("llmgw_tokenize_total", &[r#"outcome="late""#]).await, 1.0);
}
