//! Engines that fail, hang or have unreadable metrics.

use std::sync::atomic::Ordering;

use llmgw_testkit::{Sim, model, until};

use super::*;

const FAST: &str = "--step-time 1ms";
const FREQUENT_SCRAPES: &str = "routing: {scrapeInterval: 50ms}";

async fn served_by(gateway: &Gateway) -> String {
    let response = gateway.post(CHAT, &chat(2, true)).await;
    assert!(response.status == 200 && response.text().ends_with(DONE), "{}", response.text());
    response.header("x-llmgw-replica").to_owned()
}

#[tokio::test]
async fn requests_are_retried_when_engines_refuse_connections_or_are_busy() {
    let dying = Sim::start(FAST).await;
    let good = Sim::start(FAST).await;
    let busy = Sim::start("--error-status 503").await;
    let limited = Sim::start("--error-status 429").await;
    // No probe follows the first, so it is requests that find the faults.
    let gateway =
        Gateway::over(&[dying.address, busy.address, limited.address, good.address], "routing: {scrapeInterval: 1h}")
            .await;
    let _refusing = dying.kill().await;
    until("the dead engine is ejected", async || {
        assert_eq!(served_by(&gateway).await, "sim/e3");
        gateway.admin.metric("llmgw_endpoint_ejected", &["e0"]).await == 1.0
    })
    .await;
    gateway.admin.settled().await;
    assert!(gateway.admin.metric("llmgw_retries_total", &[]).await >= 1.0);
    assert_eq!(gateway.admin.metric("llmgw_endpoint_ejected", &[]).await, 1.0, "busy is not broken");
}

#[tokio::test]
async fn a_busy_engine_fails_no_request_even_when_the_others_are_full() {
    let busy = Sim::start("--error-status 503").await;
    let good = Sim::start("--slots 4 --step-time 20ms").await;
    let resources = model("sim", &[busy.address, good.address], json!({"each": {"maxConcurrency": 4}}));
    let gateway = Gateway::up(&resources, "admission: {queueTtl: 5m}").await;
    for replica in futures_util::future::join_all((0..100).map(|_| served_by(&gateway))).await {
        assert_eq!(replica, "sim/e1");
    }
    gateway.admin.settled().await;
}

#[tokio::test]
async fn a_large_request_is_retried_and_counted_where_it_is_served() {
    let mocks = [Mock::start().await, Mock::start().await, Mock::start().await];
    let gateway = Gateway::over(&mocks.each_ref().map(|mock| mock.address), "").await;
    let next = async || futures_util::future::select_all(mocks.iter().map(|mock| Box::pin(mock.receive()))).await;
    let body = json!({"model": "sim", "stream": true, "prompt": "x".repeat(10 << 20)});
    let sent = open(&gateway.client, CHAT, &[], body);
    let (first, refused, _) = next().await;
    let expected = first.body.clone();
    first.reply(503, "text/plain", "busy");
    let (second, dropped, _) = next().await;
    drop(second);
    let (third, served, _) = next().await;
    assert!(third.body == expected && refused != dropped && refused + dropped + served == 3);
    let stream = third.begin(EVENTS);
    stream.send(TOKEN);
    let response = sent.await.unwrap();
    assert_eq!(response.header("x-llmgw-replica"), format!("sim/e{served}"));
    assert_eq!(gateway.admin.metric("llmgw_endpoint_inflight", &[&format!("e{served}")]).await, 1.0);
    assert_eq!(gateway.admin.metric("llmgw_endpoint_inflight", &[]).await, 1.0);
}

#[tokio::test]
async fn the_only_engine_is_used_again_as_soon_as_it_is_back() {
    let sim = Sim::start(FAST).await;
    let address = sim.address;
    let gateway = Gateway::over(&[sim.address], FREQUENT_SCRAPES).await;
    let _refusing = sim.kill().await;
    for _ in 0..5 {
        assert_error(&gateway.post(CHAT, &chat(1, true)).await, 503, "engine_unreachable");
    }
    let _sim = Sim::start_at(address, &format!("{FAST} --startup-delay 200ms")).await;
    served_by(&gateway).await;
    gateway.admin.until_metric("llmgw_endpoint_ejected", &[], 0.0).await;
    gateway.admin.settled().await;
}

#[tokio::test]
async fn an_engine_that_keeps_failing_is_ejected_and_then_tried_again() {
    let bad = Sim::start("--error-status 500").await;
    let good = Sim::start(FAST).await;
    let gateway = Gateway::over(&[bad.address, good.address], "routing: {cooldown: 2s}").await;
    let mut failures = 0;
    until("three requests fail", async || {
        failures += u32::from(gateway.post(CHAT, &chat(1, false)).await.status == 500);
        failures == 3
    })
    .await;
    assert_eq!(gateway.process.logged("replica ejected").await["replica"], "sim/e0");
    bad.set_faults(json!({})).await;
    until("it serves again", async || served_by(&gateway).await == "sim/e0").await;
    gateway.process.logged("replica is back").await;
}

#[tokio::test]
async fn client_errors_eject_no_replica() {
    let sims = [Sim::start("--max-model-len 64").await, Sim::start("--max-model-len 64").await];
    let gateway = Gateway::over(&sims.each_ref().map(|sim| sim.address), "").await;
    let too_long = json!({"model": "sim", "prompt": "word ".repeat(100)});
    for _ in 0..50 {
        assert_error(&gateway.post("/v1/completions", &too_long).await, 400, "context_length_exceeded");
    }
    served_by(&gateway).await;
    gateway.admin.settled().await;
    assert!(!gateway.process.log().contains("replica ejected"));
}

#[tokio::test]
async fn a_fallback_serves_while_a_model_is_unhealthy() {
    let main = Mock::start().await;
    let spare = Sim::start("--model spare").await;
    let resources =
        model("sim", &[main.address], json!({"fallbacks": ["spare"]})) + &model("spare", &[spare.address], json!({}));
    let gateway = Gateway::up(&resources, FREQUENT_SCRAPES).await;
    main.health_status.store(503, Ordering::Relaxed);
    gateway.admin.until_metric("llmgw_endpoint_ejected", &[], 1.0).await;
    let response = gateway.post(CHAT, &chat(1, false)).await;
    assert_eq!((response.header("x-llmgw-served-model"), &response.json()["model"]), ("spare", &json!("spare")));
    gateway.admin.until_metric("llmgw_fallbacks_total", &[r#"{model="sim",fallback="spare"}"#], 1.0).await;

    main.health_status.store(200, Ordering::Relaxed);
    gateway.admin.until_metric("llmgw_endpoint_ejected", &[], 0.0).await;
    let _sent = open(&gateway.client, CHAT, &[], chat(1, false));
    assert_eq!(main.receive().await.json()["model"], "sim");
}

#[tokio::test]
async fn a_hung_engine_is_ejected_although_its_health_check_passes() {
    let hung = Sim::start("--hang").await;
    let good = Sim::start(FAST).await;
    let gateway =
        Gateway::over(&[hung.address, good.address], "routing: {scrapeInterval: 50ms, stallTimeout: 2s}").await;
    let mut sent = Vec::new();
    until("the hung engine has a request", async || {
        sent.push(open(&gateway.client, CHAT, &[], chat(2, true)));
        hung.metric("num_requests_waiting").await > 0.0
    })
    .await;
    gateway.admin.until_metric("llmgw_endpoint_ejected", &["e0"], 1.0).await;
    for _ in 0..10 {
        assert_eq!(served_by(&gateway).await, "sim/e1");
    }
    hung.set_faults(json!({})).await;
    gateway.admin.until_metric("llmgw_endpoint_ejected", &[], 0.0).await;
    gateway.admin.settled().await;
}

#[tokio::test]
async fn traffic_flows_under_a_cap_when_metrics_break_on_one_replica_and_then_all() {
    let sims = [Sim::start(FAST).await, Sim::start(FAST).await];
    let settings = format!("{FREQUENT_SCRAPES}\nadmission: {{staleMaxInflight: 3}}");
    let gateway = Gateway::over(&sims.each_ref().map(|sim| sim.address), &settings).await;
    for (broken, sim) in [1.0, 2.0].into_iter().zip(&sims) {
        sim.set_faults(json!({"breakMetrics": true, "hang": broken == 2.0})).await;
        gateway.admin.until_metric("llmgw_endpoint_metrics_stale", &[], broken).await;
        if broken == 1.0 {
            served_by(&gateway).await;
        }
    }
    sims[0].set_faults(json!({"breakMetrics": true, "hang": true})).await;
    let sent: Vec<_> = (0..10).map(|_| open(&gateway.client, CHAT, &[], chat(2, true))).collect();
    gateway.admin.until_metric("llmgw_admission_queue_depth", &[], 4.0).await;
    assert_eq!(gateway.admin.metric("llmgw_endpoint_inflight", &["e0"]).await, 3.0);
    for sim in &sims {
        sim.set_faults(json!({"breakMetrics": true})).await;
    }
    for request in sent {
        assert_eq!(finish(request).await.status, 200);
    }
    assert_eq!(gateway.process.log().matches("metrics cannot be read").count(), 2, "once for each replica");
    gateway.admin.settled().await;
}

#[tokio::test]
async fn renamed_data_parallel_metrics_steer_traffic() {
    let loaded = Mock::start().await;
    let idle = Mock::start().await;
    *loaded.metrics.lock() =
        "busy{engine=\"0\"} 1\nbusy{engine=\"1\"} 1\nqueue{engine=\"0\"} 8\nqueue{engine=\"1\"} 40\n".into();
    *idle.metrics.lock() = "busy 0\nqueue 0\n".into();
    let settings = "routing: {scrapeInterval: 1h, defaultProfile: p, profiles: {p: {scorers: {queue: 1}}}}\n\
                    engines: {vllm: {metrics: {running: busy, waiting: queue, kvUsage: ''}}}";
    let gateway = Gateway::over(&[loaded.address, idle.address], settings).await;
    for _ in 0..10 {
        let sent = open(&gateway.client, CHAT, &[], chat(1, false));
        idle.receive().await.reply_ok();
        finish(sent).await;
    }
    assert_eq!(gateway.admin.metric("llmgw_endpoint_metrics_stale", &[]).await, 0.0);
    assert_eq!(gateway.admin.metric("llmgw_scorer_value", &[r#"scorer="queue""#]).await, 1.0);
}
