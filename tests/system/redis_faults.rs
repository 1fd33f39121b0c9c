//! Requests are served and budgets are enforced while Redis or the controller fails.

use llmgw_testkit::{Mock, Redis, Sim, Site, model, tools, until};
use rustix::process::Signal;
use serde_json::json;

use crate::{CHAT, FAST, assert_error, chat, finish, open, redis_settings};

struct Keys {
    spent: String,
    large_budget: String,
}

async fn start(settings: &str) -> (Sim, Site, Keys) {
    let sim = Sim::start(FAST).await;
    let site = Site::start(&model("sim", &[sim.address], json!({})), settings, 3).await;
    let keys = Keys {
        spent: site.key("a/a/a/spent --monthly-budget 0.0015").await,
        large_budget: site.key("a/b/a/k --monthly-budget 9").await,
    };
    until_degraded(&site, 0.0).await;
    (sim, site, keys)
}

async fn exhaust_budget(site: &Site, keys: &Keys) {
    assert_eq!(site.gateways[0].chat(&keys.spent, &chat(1000, false)).await.status, 200);
    site.gateways[0].admin.until_metric("llmgw_reservations_open", &[], 0.0).await;
}

/// Waits until every picker has the key's spend from the store, including pickers that have never seen the key.
async fn until_spend_is_known(site: &Site, keys: &Keys) {
    for gateway in &site.gateways {
        until("the picker knows the spend", async || {
            gateway.get(&keys.spent, "/me").await.json()["levels"]["key"]["month"]["spent"] != "0"
        })
        .await;
    }
}

async fn until_degraded(site: &Site, value: f64) {
    for gateway in &site.gateways {
        gateway.admin.until_metric("llmgw_limiter_degraded", &[], value).await;
    }
}

async fn assert_budgets_enforced(site: &Site, keys: &Keys) {
    for gateway in site.gateways.iter().rev() {
        assert_eq!(gateway.chat(&keys.large_budget, &chat(1, false)).await.status, 200);
        assert_error(&gateway.chat(&keys.spent, &chat(1000, false)).await, 402, "budget_exceeded");
    }
}

#[tokio::test]
async fn with_redis_frozen_each_picker_admits_its_share_of_a_limit_and_logs_the_outage_once() {
    if !tools::are_installed(&["redis"]) {
        return;
    }
    let redis = Redis::start().await;
    let (_sim, site, keys) = start(&format!("redis: {{urls: [{}], timeout: 2s}}", redis.url())).await;
    let rate_limited = site.key("a/c/a/k --rpm 12").await;
    exhaust_budget(&site, &keys).await;
    until_spend_is_known(&site, &keys).await;

    redis.signal(Signal::STOP);
    assert_budgets_enforced(&site, &keys).await;
    until_degraded(&site, 1.0).await;
    for gateway in &site.gateways {
        let mut admitted = 0;
        for _ in 0..12 {
            admitted += usize::from(gateway.chat(&rate_limited, &chat(1, false)).await.status == 200);
        }
        assert_eq!((admitted, gateway.picker.log().matches("Redis is down").count()), (4, 1));
    }
    redis.signal(Signal::CONT);
    until_degraded(&site, 0.0).await;
    assert_budgets_enforced(&site, &keys).await;
    site.settled().await;
    until("no lease is left", async || redis.leases() == 0).await;
}

/// Redis runs a settlement whose reply nobody waits for any more, and is then sent it again.
#[tokio::test]
async fn a_lost_reply_does_not_charge_twice() {
    if !tools::are_installed(&["redis"]) {
        return;
    }
    let redis = Redis::start().await;
    let mock = Mock::start().await;
    let site = Site::start(
        &model("sim", &[mock.address], json!({})),
        &format!("redis: {{urls: [{}], timeout: 2s}}", redis.url()),
        1,
    )
    .await;
    let key = site.key("a/a/a/k --daily-budget 1").await;
    for freeze in [true, false] {
        let request = open(&site.gateways[0].client, CHAT, &[("x-api-key", &key)], chat(9, false));
        let received = mock.receive().await;
        if freeze {
            redis.signal(Signal::STOP);
        }
        received.reply_ok();
        finish(request).await;
        until_degraded(&site, freeze.into()).await;
        site.settled().await;
        redis.signal(Signal::CONT);
        until_degraded(&site, 0.0).await;
        until("no lease is left", async || redis.leases() == 0).await;
    }
    let counts: Vec<String> = redis.ask("KEYS *:counts");
    let spent: i64 = counts.iter().filter_map(|key| redis.ask::<Option<i64>>(&format!("HGET {key} day"))).sum();
    assert_eq!(spent, 4);
}

#[tokio::test]
async fn failing_closed_refuses_only_keys_that_have_limits() {
    if !tools::are_installed(&["redis"]) {
        return;
    }
    let mut redis = Redis::start().await;
    let (_sim, site, keys) = start(&redis_settings(&redis, "whenDown: refuse")).await;
    let unlimited = site.key("b/a/a/k").await;
    redis.ask::<()>("CONFIG SET maxmemory 1");
    until_degraded(&site, 1.0).await;
    assert!(site.gateways[0].picker.logged("Redis is down").await["error"].as_str().unwrap().contains("maxmemory"));
    redis.kill();
    assert_error(&site.gateways[0].chat(&keys.large_budget, &chat(1, false)).await, 503, "limiter_unavailable");
    assert_eq!(site.gateways[0].chat(&unlimited, &chat(1, false)).await.status, 200);
    redis.restart().await;
    until_degraded(&site, 0.0).await;
    assert_eq!(site.gateways[0].chat(&keys.large_budget, &chat(1, false)).await.status, 200);
}

#[tokio::test]
async fn spend_is_recovered_after_an_old_snapshot_a_flush_and_the_loss_of_all_but_the_store() {
    if !tools::are_installed(&["redis"]) {
        return;
    }
    let mut redis = Redis::start().await;
    let (_sim, mut site, keys) = start(&redis_settings(&redis, "")).await;
    assert_eq!(site.gateways[0].chat(&keys.spent, &chat(1, false)).await.status, 200);
    until_spend_is_known(&site, &keys).await;
    redis.ask::<()>("SAVE");
    exhaust_budget(&site, &keys).await;
    for gateway in &site.gateways {
        let spent = async || {
            gateway.get(&keys.spent, "/me").await.json()["levels"]["key"]["month"]["spent"]
                .as_str()
                .unwrap()
                .parse::<f64>()
                .unwrap()
        };
        until("the picker knows the spend", async || spent().await > 0.001).await;
    }
    redis.kill();
    until_degraded(&site, 1.0).await;
    assert_budgets_enforced(&site, &keys).await;
    redis.restart().await;
    until_degraded(&site, 0.0).await;
    assert_budgets_enforced(&site, &keys).await;

    redis.ask::<()>("SCRIPT FLUSH");
    redis.ask::<()>("FLUSHALL");
    assert_budgets_enforced(&site, &keys).await;
    assert!(site.gateways.iter().all(|gateway| gateway.picker.log().matches("Redis is down").count() == 1));

    site.settled().await;
    site.restart_controller().await;
    for index in 0..3 {
        site.gateways[index].picker.signal(Signal::STOP);
        std::fs::remove_dir_all(site.files.path(&format!("picker{index}-state"))).unwrap();
        site.restart_picker(index, Signal::KILL).await;
    }
    redis.ask::<()>("FLUSHALL");
    assert_budgets_enforced(&site, &keys).await;
}

#[tokio::test]
async fn without_the_controller_budgets_hold_and_a_picker_restarts_with_its_keys() {
    if !tools::are_installed(&["redis"]) {
        return;
    }
    let redis = Redis::start().await;
    let (_sim, mut site, keys) = start(&redis_settings(&redis, "")).await;
    site.controller = None;
    exhaust_budget(&site, &keys).await;
    until("Redis has the settlement", async || redis.leases() == 0).await;
    assert_budgets_enforced(&site, &keys).await;
    site.restart_picker(0, Signal::TERM).await;
    redis.ask::<()>("FLUSHALL");
    assert_error(&site.gateways[0].chat(&keys.spent, &chat(1000, false)).await, 402, "budget_exceeded");
    assert_budgets_enforced(&site, &keys).await;
    site.restart_controller().await;
    site.settled().await;
    assert_eq!(site.items("usage a/a").await[0]["completionTokens"], 1000);
}

#[tokio::test]
async fn pickers_follow_a_failover_and_leave_a_demoted_primary() {
    if !tools::are_installed(&["redis"]) {
        return;
    }
    let mut primary = Redis::configured("repl-diskless-sync-delay 0").await;
    let replica = Redis::configured(&format!("replicaof 127.0.0.1 {}", primary.port)).await;
    until("the replica follows", async || replica.ask::<String>("INFO replication").contains("master_link_status:up"))
        .await;
    let sentinel = Redis::sentinel(&primary, "").await;
    until("the sentinel knows the replica", async || sentinel.log().contains("+slave")).await;
    let (_sim, site, keys) = start(&redis_settings(&sentinel, "mode: sentinel")).await;
    exhaust_budget(&site, &keys).await;
    until_spend_is_known(&site, &keys).await;

    primary.ask::<()>("REPLICAOF 127.0.0.1 1");
    until_degraded(&site, 1.0).await;
    site.gateways[0].picker.logged("read only replica").await;
    assert_budgets_enforced(&site, &keys).await;
    primary.kill();
    until("the replica is promoted", async || sentinel.log().contains("+switch-master")).await;
    until_degraded(&site, 0.0).await;
    assert_budgets_enforced(&site, &keys).await;
    let key = site.key("a/c/a/k --rpm 1").await;
    assert_eq!(site.gateways[0].chat(&key, &chat(1, false)).await.status, 200);
    assert_error(&site.gateways[1].chat(&key, &chat(1, false)).await, 429, "request_rate_exceeded");
}
