//! Stored usage matches the work that engines did, through restarts and cancellations.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeSet,
};

use futures_util::future::join_all;
use http::Method;
use llmgw_testkit::{Mock, Postgres, Redis, Sim, Site, model, tools, until};
use rustix::process::Signal;
use serde_json::json;

use crate::{CHAT, EVENTS, FAST, TOKEN, chat, finish, open, redis_settings};

const REQUESTS: usize = 10_000;

#[tokio::test]
async fn stored_usage_equals_the_engines_counts_after_a_killed_controller_and_a_restarted_picker() {
    if !tools::are_installed(&["redis", "postgres"]) {
        return;
    }
    let redis = Redis::start().await;
    let postgres = Postgres::start().await;
    // An engine also counts tokens generated after a client disconnects, so cancelled requests get a separate engine.
    let main_engine = Sim::start(FAST).await;
    let cancelled_engine = Sim::start("--model cut --step-time 5ms").await;
    let resources = model("sim", &[main_engine.address], json!({"price": {"input": 2, "cachedInput": 1, "output": 5}}))
        + &model("cut", &[cancelled_engine.address], json!({}));
    let settings = format!("{}store: {{postgresUrl: '{}'}}", redis_settings(&redis, ""), postgres.url);
    let mut site = Site::start(&resources, &settings, 2).await;
    site.ctl("orgs create acme --tpm 100000000 --monthly-budget 1000").await;
    let keys =
        [site.key("acme/a/p/k --concurrency 500").await, site.key("acme/b/p/k").await, site.key("solo/c/p/k").await];

    let clients = Vec::from_iter(site.gateways.iter().map(|gateway| gateway.client.clone()));
    let sent = Cell::new(0);
    let completed = RefCell::new(BTreeSet::new());
    let cancelled = Cell::new(0);
    let embeddings = Cell::new(0.0);
    let client = async |seed| {
        let mut rng = fastrand::Rng::with_seed(seed);
        while completed.borrow().len() + cancelled.get() < REQUESTS && sent.get() < 20 * REQUESTS {
            sent.set(sent.get() + 1);
            let text = "word ".repeat(rng.usize(1..60));
            let stream = rng.bool();
            let max_tokens = rng.u32(1..5);
            let messages = json!([{"role": "user", "content": text}]);
            let (path, body) = match rng.u8(..20) {
                0 => (CHAT, json!({"model": "cut", "messages": messages, "max_tokens": 5000, "stream": true})),
                1..4 => ("/v1/embeddings", json!({"model": "sim", "input": text})),
                4..8 => (
                    "/v1/messages",
                    json!({"model": "sim", "messages": messages, "max_tokens": max_tokens, "stream": stream}),
                ),
                8..11 => (
                    "/v1/responses",
                    json!({"model": "sim", "input": text, "max_output_tokens": max_tokens, "stream": stream}),
                ),
                11..14 => (
                    "/v1/completions",
                    json!({"model": "sim", "prompt": text, "max_tokens": max_tokens, "stream": stream}),
                ),
                _ => (CHAT, json!({"model": "sim", "messages": messages, "max_tokens": max_tokens, "stream": stream})),
            };
            let headers = [("x-api-key", &*keys[rng.usize(..3)])];
            let response = clients[rng.usize(..2)].open(Method::POST, path, &headers, body.to_string()).await.unwrap();
            match response.status {
                200 if body["model"] == "cut" => cancelled.set(cancelled.get() + 1),
                200 => {
                    let response = response.finish().await.unwrap();
                    if path == "/v1/embeddings" {
                        embeddings.set(embeddings.get() + 1.0);
                    }
                    completed.borrow_mut().insert(response.header("x-request-id").to_owned());
                }
                status => assert_eq!(status, 503),
            }
        }
    };
    let faults = async {
        let until_completed = async |count| until("traffic flows", async || completed.borrow().len() >= count).await;
        until_completed(1500).await;
        site.restart_controller().await;
        until_completed(3000).await;
        site.controller = None;
        until_completed(4000).await;
        site.restart_picker(0, Signal::TERM).await;
        site.restart_controller().await;
    };
    tokio::join!(join_all((0..12).map(client)), faults);
    site.settled().await;

    let totals = site.items("usage --by model").await;
    let completed = completed.take();
    let count = |field: &str| totals[1][field].as_f64().unwrap();
    assert_eq!(count("promptTokens"), main_engine.metric("prompt_tokens_total").await);
    assert_eq!((count("estimated"), count("requests") - count("failed")), (0.0, completed.len() as f64));
    let records = site.items("usage --requests --model sim --limit 200000").await;
    let stored = Vec::from_iter(
        records.iter().filter(|record| record["status"] == 200).map(|record| record["requestId"].as_str().unwrap()),
    );
    assert!(stored.len() == completed.len() && BTreeSet::from_iter(stored).into_iter().eq(&completed));
    // The engine counts the step that ends an embedding as a token, and reports none.
    assert_eq!(count("completionTokens") + embeddings.get(), main_engine.metric("generation_tokens_total").await);
    let micros = 2.0 * count("promptTokens") - count("cachedTokens") + 5.0 * count("completionTokens");
    assert_eq!((totals[1]["cost"].as_str().unwrap().parse::<f64>().unwrap() * 1e6).round(), micros);
    assert!(
        cancelled.get() > 300 && totals[0]["estimated"] == cancelled.get() && count("cachedTokens") > 0.0,
        "{totals:?}"
    );
    until("no lease is left", async || redis.leases() == 0).await;
}

#[tokio::test]
async fn a_picker_flushes_usage_on_shutdown_and_its_journal_survives_a_kill() {
    let mock = Mock::start().await;
    let mut site = Site::start(&model("sim", &[mock.address], json!({})), "", 1).await;
    let key = site.key("a/a/a/k").await;
    let client = site.gateways[0].client.clone();
    let send_one_request = async || {
        let request = open(&client, CHAT, &[("x-api-key", &key)], chat(1, false));
        mock.receive().await.reply_ok();
        finish(request).await;
    };
    let journal = site.files.path("picker0-state/usage.journal");
    site.controller = None;
    send_one_request().await;
    until("the record is on disk", async || {
        site.gateways[0].admin.metric("llmgw_usage_journal_bytes", &[]).await > 0.0
    })
    .await;
    until("the keys are on disk", async || {
        std::fs::metadata(journal.with_file_name("keys.bin")).is_ok_and(|file| file.len() > 100)
    })
    .await;
    let undelivered = std::fs::read(&journal).unwrap();
    site.restart_picker(0, Signal::KILL).await;
    site.restart_controller().await;
    site.settled().await;

    send_one_request().await;
    site.gateways[0].picker.signal(Signal::TERM);
    site.gateways[0].picker.exit().await;
    assert_eq!(site.items("usage").await[0]["requests"], 2);

    // Restoring the journal simulates a lost acknowledgement.
    std::fs::write(&journal, undelivered).unwrap();
    let restarted = site.files.picker("picker0").await;
    llmgw_testkit::Admin::of(&restarted).await.until_metric("llmgw_usage_pending", &[], 0.0).await;
    assert_eq!(site.items("usage").await[0]["requests"], 2);
}

#[tokio::test]
async fn a_stream_whose_client_has_stopped_reading_is_charged_at_shutdown() {
    let mock = Mock::start().await;
    let mut site = Site::start(&model("sim", &[mock.address], json!({})), "timeouts: {drain: 100ms}", 1).await;
    let key = site.key("a/a/a/k").await;
    let request = open(&site.gateways[0].client, CHAT, &[("x-api-key", &key)], chat(1, true));
    let stream = mock.receive().await.begin(EVENTS);
    let event = bytes::Bytes::from(TOKEN.replace('é', &"e".repeat(60_000)));
    for _ in 0..2000 {
        stream.send(event.clone());
    }
    let _unread = request.await.unwrap();
    site.gateways[0].picker.signal(Signal::TERM);
    site.gateways[0].picker.exit().await;
    let totals = &site.items("usage").await[0];
    let events_charged = totals["completionTokens"].as_u64().unwrap() / (60_000 / 4);
    assert!(totals["estimated"] == 1 && (1..2000).contains(&events_charged), "{totals}");
}
