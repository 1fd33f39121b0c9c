//! Limits and budgets as clients see them.

use futures_util::future::join_all;
use llmgw_testkit::{Mock, Redis, Sim, Site, model, tools, until};
use rustix::process::Signal;
use serde_json::{Value, json};
use tokio::task::JoinHandle;

use crate::{CHAT, DONE, EVENTS, FAST, TOKEN, assert_error, chat, finish, open, redis_settings};

fn send(site: &Site, gateway: usize, key: &str, body: Value) -> JoinHandle<llmgw_testkit::HttpResponse> {
    open(&site.gateways[gateway].client, CHAT, &[("x-api-key", key)], body)
}

#[tokio::test]
async fn three_pickers_together_enforce_an_rpm_limit_and_a_budget_exactly() {
    if !tools::are_installed(&["redis"]) {
        return;
    }
    let redis = Redis::start().await;
    let sim = Sim::start(FAST).await;
    let mock = Mock::start().await;
    let resources = model("sim", &[sim.address], json!({})) + &model("held", &[mock.address], json!({}));
    let site = Site::start(&resources, &redis_settings(&redis, ""), 3).await;

    let key = site.key("acme/a/p/rate --rpm 40").await;
    let responses = join_all((0..150).map(|index| finish(send(&site, index % 3, &key, chat(2, false))))).await;
    let (admitted, refused): (Vec<_>, Vec<_>) = responses.iter().partition(|response| response.status == 200);
    let mut remaining = Vec::from_iter(
        admitted.iter().map(|response| response.header("x-ratelimit-remaining-requests").parse::<u32>().unwrap()),
    );
    remaining.sort_unstable();
    assert_eq!(remaining, Vec::from_iter(0..40));
    for response in refused {
        assert_error(response, 429, "request_rate_exceeded");
        assert_eq!(
            ["limit", "remaining"].map(|name| response.header(&format!("x-ratelimit-{name}-requests"))),
            ["40", "0"]
        );
        assert!((2..=60).contains(&response.header("retry-after").parse().unwrap()));
    }

    let key = site.key("acme/a/p/budget --monthly-budget 0.00015").await;
    let body = json!({"model": "held", "prompt": "four", "max_tokens": 99});
    let requests = Vec::from_iter((0..50).map(|index| send(&site, index % 3, &key, body.clone())));
    let winner = mock.receive().await;
    until("the others are refused", async || requests.iter().filter(|request| request.is_finished()).count() == 49)
        .await;
    winner.reply(200, "application/json", r#"{"usage":{"prompt_tokens":1,"completion_tokens":99}}"#);
    let responses = join_all(requests.into_iter().map(finish)).await;
    for response in responses.iter().filter(|response| response.status != 200) {
        assert_error(response, 429, "budget_reserved");
    }
    site.settled().await;
    for gateway in &site.gateways {
        let response = gateway.chat(&key, &body).await;
        assert_error(&response, 402, "budget_exceeded");
        assert_eq!(response.header("x-should-retry"), "false");
    }
    assert_eq!((redis.leases(), mock.has_received().await), (0, false));
}

#[tokio::test]
async fn the_reservation_is_estimated_from_the_request_body() {
    let mock = Mock::start().await;
    let resources =
        model("sim", &[mock.address], json!({})) + &model("eyes", &[mock.address], json!({"tokensPerMediaPart": 85}));
    let site = Site::start(&resources, "", 1).await;
    let small = site.key("a/a/a/small --tpm 100").await;
    let large = site.key("a/a/a/large --tpm 50000").await;
    let gateway = &site.gateways[0];
    let low_budget = site.key("a/a/a/poor --daily-budget 0.0001").await;
    for caps in [
        r#""max_tokens": 1, "max_completion_tokens": 2000"#,
        r#""max_completion_tokens": null, "max_tokens": "2000""#,
        r#""max_tokens": 30, "n": 4"#,
        r#""max_tokens": 1, "n_predict": 500"#,
        r#""max_tokens": 18446744073709551615, "n": 18446744073709551615"#,
    ] {
        let body = serde_json::from_str(&format!(r#"{{"model": "sim", "prompt": "hi", {caps}}}"#)).unwrap();
        assert_error(&gateway.chat(&low_budget, &body).await, 400, "request_exceeds_limit");
    }

    let uncapped = [(); 2].map(|()| send(&site, 0, &small, json!({"model": "sim", "prompt": "hi"})));
    for request in [mock.receive().await, mock.receive().await] {
        request.reply_ok();
    }
    assert!(join_all(uncapped.map(finish)).await.iter().all(|response| response.status == 200));

    let large_outside_messages =
        json!({"model": "sim", "tools": [{"cache_control": "word ".repeat(50)}], "documents": ["word ".repeat(50)]});
    assert_error(&gateway.chat(&low_budget, &large_outside_messages).await, 400, "request_exceeds_limit");
    // Neither body reliably caps the output, so the default of 1024 tokens is reserved.
    for body in
        [json!({"model": "sim", "max_output_tokens": 0}), json!({"model": "sim", "max_tokens": 1, "n_predict": -1})]
    {
        let key = site.key(&format!("a/a/a/{} --tpm 9999", body.to_string().len())).await;
        let request = send(&site, 0, &key, body);
        mock.receive().await.reply_ok();
        assert_eq!(finish(request).await.header("x-ratelimit-remaining-tokens"), (9999 - 1024).to_string());
    }

    let image =
        json!({"type": "image_url", "image_url": {"url": format!("data:image/png;base64,{}", "A".repeat(2 << 20))}});
    for (name, remaining) in [("sim", 50_000 - 1011), ("eyes", 50_000 - 2 - 96)] {
        let request = send(
            &site,
            0,
            &large,
            json!({"model": name, "max_tokens": 10, "messages": [{"role": "user", "content": [image]}]}),
        );
        mock.receive().await.reply_ok();
        assert_eq!(finish(request).await.header("x-ratelimit-remaining-tokens"), remaining.to_string());
        site.settled().await;
    }
}

#[tokio::test]
async fn cached_input_has_its_own_price_and_a_spent_budget_falls_back_on_a_free_model() {
    let mock = Mock::start().await;
    let resources = model("sim", &[mock.address], json!({"price": {"input": 2, "cachedInput": 0.25, "output": 10}}))
        + &model("free", &[mock.address], json!({"price": {"input": 0, "output": 0}}))
        + &model("cheap", &[], json!({"fallbacks": ["sim"]}));
    let site = Site::start(&resources, "", 1).await;
    let low_budget = site.key("a/a/a/poor --daily-budget 0.0001").await;
    let priced_as_fallback = site.gateways[0].chat(&low_budget, &json!({"model": "cheap", "max_tokens": 20})).await;
    assert_error(&priced_as_fallback, 400, "request_exceeds_limit");
    let key = site.key("a/a/a/k --daily-budget 0.0007 --budget-fallback free").await;
    for (served, is_fallback) in [("sim", ""), ("free", "true")] {
        let request = send(&site, 0, &key, chat(20, false));
        let received = mock.receive().await;
        assert_eq!(received.json()["model"], served);
        let usage = json!({"usage": {"prompt_tokens": 1000, "completion_tokens": 20, "prompt_tokens_details": {"cached_tokens": 900}}});
        received.reply(200, "application/json", usage.to_string());
        let response = finish(request).await;
        assert_eq!(
            [response.header("x-llmgw-served-model"), response.header("x-llmgw-budget-fallback")],
            [served, is_fallback]
        );
    }
    site.settled().await;
    assert!(
        site.ctl("usage --by model -o csv")
            .await
            .ends_with("\r\nfree,1,0,0,1000,900,20,0\r\nsim,1,0,0,1000,900,20,0.000625\r\n")
    );
}

#[tokio::test]
async fn a_request_releases_its_limits_however_it_ends() {
    if !tools::are_installed(&["redis"]) {
        return;
    }
    let redis = Redis::start().await;
    let mock = Mock::start().await;
    let resources =
        model("sim", &[mock.address], json!({"each": {"maxConcurrency": 1}})) + &model("down", &[], json!({}));
    let settings = redis_settings(&redis, "leaseTtl: 3s") + "admission: {targetWaitingPerReplica: 0}";
    let mut site = Site::start(&resources, &settings, 2).await;
    let key = site.key("a/a/a/k --concurrency 1 --rpm 100").await;
    let other = site.key("a/b/a/k").await;
    let until_lease_released = async || until("the lease is gone", async || redis.leases() == 0).await;

    assert_error(&site.gateways[0].chat(&key, &json!({"model": "down"})).await, 503, "no_replica");
    let blocker = send(&site, 0, &other, chat(1, false));
    let held = mock.receive().await;
    let queued = send(&site, 0, &key, chat(1, false));
    site.gateways[0].admin.until_metric("llmgw_admission_queue_depth", &[], 1.0).await;
    assert_error(&site.gateways[1].chat(&key, &chat(1, false)).await, 429, "concurrency_exceeded");
    queued.abort();
    until_lease_released().await;
    held.reply_ok();
    finish(blocker).await;

    let awaiting_headers = send(&site, 0, &key, chat(1, true));
    let held = mock.receive().await;
    awaiting_headers.abort();
    held.until_cancelled().await;
    until_lease_released().await;

    let request = send(&site, 0, &key, chat(50, true));
    let stream = mock.receive().await.begin(EVENTS);
    stream.send(TOKEN.repeat(3));
    let response = request.await.unwrap();
    // The requests that never reached an engine have been refunded.
    assert_eq!(response.header("x-ratelimit-remaining-requests"), "98");
    drop(response);
    stream.until_cancelled().await;
    until_lease_released().await;

    // The next request may come as soon as the closing event has been read.
    let request = send(&site, 0, &key, chat(50, true));
    let stream = mock.receive().await.begin(EVENTS);
    stream.send([TOKEN, DONE].concat());
    let response = request.await.unwrap();
    until_lease_released().await;
    drop((response, stream));
    site.settled().await;
    let cancelled = &site.items("usage a/a --requests").await[3];
    assert_eq!(
        [&cancelled["status"], &cancelled["estimated"], &cancelled["completionTokens"]],
        [&json!(499), &json!(true), &json!(3)]
    );

    let request = send(&site, 0, &key, chat(50, true));
    let stream = mock.receive().await.begin(EVENTS);
    stream.send(TOKEN);
    let _response = request.await.unwrap();
    site.restart_picker(0, Signal::KILL).await;
    until("the dead picker's lease has expired", async || {
        site.gateways[1].chat(&key, &json!({"model": "down"})).await.status == 503
    })
    .await;
    site.settled().await;
    until_lease_released().await;
}
