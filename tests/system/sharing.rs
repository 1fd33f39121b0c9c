//! Pickers that share their load and prefix placements through Redis.

use std::time::Duration;

use llmgw_testkit::{
    Mock, Redis, Sim, Site, model, tools, until,
    virtual_fleet::{Router, VirtualFleet},
    workload::{Served, conversations, engine_config, quantile},
};
use rustix::process::Signal;
use serde_json::json;

use crate::{CHAT, FAST, chat, finish, open, redis_settings};

/// Returns the share of prompt tokens that were cached, and the p90 TTFT. Requests arrive in bursts, at multiples
/// of `interval_ms`.
fn hit_rate_and_ttft(router: Router, interval_ms: u64) -> (f64, f64) {
    let mut fleet = VirtualFleet::new(router, 8, &engine_config());
    for (at, call) in conversations(500, Duration::from_secs(200)) {
        let arrival_ms = (at.as_millis() as u64).next_multiple_of(interval_ms);
        fleet.send(Duration::from_millis(arrival_ms), call, None);
    }
    let all = fleet.run(|_| None);
    let sum = |field: fn(&Served) -> u32| all.iter().map(|served| f64::from(field(served))).sum::<f64>();
    let hits = sum(|served| served.cached_tokens) / sum(|served| served.call.prompt_tokens);
    (hits, quantile(all.iter().map(Served::ttft_seconds), 0.9))
}

#[test]
fn three_sharing_pickers_match_the_cache_hits_and_ttft_of_a_single_picker() {
    for interval_ms in [1, 1000] {
        let routers = [Router::gateway(1, ""), Router::gateway(3, ""), Router::sharing(3, "")];
        let [one, independent, sharing] = routers.map(|router| hit_rate_and_ttft(router, interval_ms));
        assert!(independent.0 < 0.8 * one.0, "the workload is too easy: {independent:?} against {one:?}");
        assert!(sharing.0 >= 0.9 * one.0 && sharing.1 <= 1.1 * one.1, "{interval_ms}: {sharing:?} against {one:?}");
    }
}

async fn until_peer_count(site: &Site, peers: f64) {
    for gateway in &site.gateways {
        gateway.admin.until_metric("llmgw_peers_heard", &[], peers).await;
    }
}

/// A prompt that was sent through one picker is a hit at the others.
async fn assert_placements_are_shared(site: &Site, key: &str, word: &str) {
    let mut body = chat(1, false);
    body["messages"][0]["content"] = format!("{word} ").repeat(2000).into();
    let blocks = async |gateway: usize| site.gateways[gateway].admin.metric("llmgw_prefix_index_blocks", &[]).await;
    let before = [blocks(1).await, blocks(2).await];
    let first = site.gateways[0].chat(key, &body).await;
    assert_eq!(first.header("x-llmgw-cache-decision"), "miss_min_load");
    for gateway in [1, 2] {
        until("the placement is heard", async || blocks(gateway).await > before[gateway - 1]).await;
        site.gateways[gateway].admin.until_metric("llmgw_pool_saturation", &[], 0.0).await;
        let again = site.gateways[gateway].chat(key, &body).await;
        assert_eq!(again.header("x-llmgw-cache-decision"), "hit");
        assert_eq!(again.header("x-llmgw-replica"), first.header("x-llmgw-replica"));
    }
}

#[tokio::test]
async fn pickers_share_through_redis_and_carry_on_alone_without_it() {
    if !tools::are_installed(&["redis"]) {
        return;
    }
    let mut redis = Redis::start().await;
    let sims = [Sim::start(FAST).await, Sim::start(FAST).await, Sim::start(FAST).await];
    let settings = format!("redis: {{urls: [{}], timeout: 2s}}", redis.url());
    let site = Site::start(&model("sim", &sims.each_ref().map(|sim| sim.address), json!({})), &settings, 3).await;
    let key = site.key("a/a/a/k").await;
    until_peer_count(&site, 2.0).await;
    for fields in ["7 nonsense", "not ours at all"] {
        redis.ask::<String>(&format!("XADD llmgw:bulletins * {fields}"));
    }
    assert_placements_are_shared(&site, &key, "apple").await;

    redis.signal(Signal::STOP);
    until_peer_count(&site, 0.0).await;
    for gateway in &site.gateways {
        assert_eq!(gateway.chat(&key, &chat(1, false)).await.status, 200);
    }
    redis.restart().await;
    until_peer_count(&site, 2.0).await;
    assert_placements_are_shared(&site, &key, "pear").await;
    assert!(redis.ask::<usize>("XLEN llmgw:bulletins") <= 256);
}

#[tokio::test]
async fn a_slot_filled_by_one_picker_is_seen_as_full_by_another_through_a_redis_cluster() {
    if !tools::are_installed(&["redis"]) {
        return;
    }
    let nodes = Redis::cluster(2).await;
    let mock = Mock::start().await;
    // The mock's metrics always show it idle, so only a peer update can say otherwise.
    let settings = redis_settings(&nodes[0], "mode: cluster")
        + "sharing: {enabled: true, interval: 100ms}\nadmission: {targetWaitingPerReplica: 0}";
    let site = Site::start(&model("sim", &[mock.address], json!({"each": {"maxConcurrency": 1}})), &settings, 2).await;
    let key = format!("Bearer {}", site.key("a/a/a/k").await);
    until_peer_count(&site, 1.0).await;
    let mut long = chat(1, false);
    long["messages"][0]["content"] = "word ".repeat(200).into();
    let first = open(&site.gateways[0].client, CHAT, &[("authorization", &key)], long);
    let held = mock.receive().await;
    let other = &site.gateways[1];
    until("the request is heard of", async || other.admin.metric("llmgw_prefix_index_blocks", &[]).await > 0.0).await;
    let second = open(&other.client, CHAT, &[("authorization", &key)], chat(1, false));
    other.admin.until_metric("llmgw_admission_queue_depth", &[], 1.0).await;
    assert!(!mock.has_received().await);
    held.reply_ok();
    mock.receive().await.reply_ok();
    assert_eq!((finish(first).await.status, finish(second).await.status), (200, 200));
}
