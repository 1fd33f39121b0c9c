//! Budget warnings, top-ups, and limits that are observed but not enforced.

use llmgw_testkit::{Admin, ConsoleClient, Mock, Redis, Sim, Site, model, tools, until};
use serde_json::{Value, json};

use crate::{FAST, assert_error, chat, redis_settings};

const WARNING: &str = "x-llmgw-budget-warning";

async fn next_warning(webhook: &Mock) -> Value {
    let received = webhook.receive().await;
    let warning = received.json();
    received.reply_ok();
    json!([warning["path"], warning["threshold"], warning["budget"]])
}

#[tokio::test]
async fn a_budget_warns_once_at_each_threshold_and_a_top_up_expires() {
    let sim = Sim::start(FAST).await;
    let webhook = Mock::start().await;
    let url_file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&url_file, format!("http://{}/hook\n", webhook.address)).unwrap();
    // An output token costs 1.
    let resources = model("sim", &[sim.address], json!({"price": {"input": 0, "output": 1_000_000}}));
    let settings = format!("console: {{enabled: true}}\nbudgets: {}", json!({"webhookUrlFile": url_file.path()}));
    let mut site = Site::start(&resources, &settings, 1).await;
    site.ctl("teams create -p acme/a --monthly-budget 10").await;
    let key = site.key("acme/a/p/k").await;
    let spend = async |site: &Site, tokens| {
        let response = site.gateways[0].chat(&key, &chat(tokens, false)).await;
        site.settled().await;
        response
    };

    assert_eq!(spend(&site, 8).await.header(WARNING), "");
    webhook.receive().await.reply(500, "text/plain", "");
    assert_eq!(next_warning(&webhook).await, json!(["acme/a", 80, "10"]));
    assert_eq!(spend(&site, 1).await.header(WARNING), "team monthly 80%");
    assert_eq!(site.gateways[0].admin.metric("llmgw_team_budget_used_ratio", &["acme/a", "month"]).await, 0.8);
    let password = site.ctl("accounts create member@example.com --team acme/a").await;
    let member = ConsoleClient::logged_in(&site.gateways[0].client, "member@example.com", &password).await;
    assert!(member.page("/console/keys").await.contains("The team acme/a has spent 80% of its monthly budget."));

    site.restart_controller().await;
    let refused = spend(&site, 2).await;
    assert_error(&refused, 402, "budget_exceeded");
    assert_eq!(refused.header(WARNING), "team monthly 100%");
    assert_eq!(next_warning(&webhook).await, json!(["acme/a", 100, "10"]));
    let controller = Admin::of(site.controller.as_ref().unwrap()).await;
    controller.until_metric("llmgw_budgets_at_threshold", &["team", "100"], 1.0).await;

    let budget = async || site.gateways[0].get(&key, "/me").await.json()["levels"]["team"]["month"]["budget"].take();
    site.ctl("limits top-up acme/a 90").await;
    until("the top-up holds", async || budget().await == "100").await;
    let response = spend(&site, 2).await;
    assert_eq!((response.status, response.header(WARNING)), (200, ""));
    site.ctl("limits top-up acme/a --end").await;
    site.ctl("limits top-up acme/a 90 --until 2s").await;
    site.key("acme/a/p/marker").await;
    until("the top-up has ended", async || budget().await == "10").await;
    assert_error(&spend(&site, 2).await, 402, "budget_exceeded");
    assert!(!webhook.has_received().await, "a warning was sent twice");
}

#[tokio::test]
async fn an_observed_limit_is_counted_across_gateways_and_refuses_nothing() {
    if !tools::are_installed(&["redis"]) {
        return;
    }
    let redis = Redis::start().await;
    let sim = Sim::start(FAST).await;
    let site = Site::start(&model("sim", &[sim.address], json!({})), &redis_settings(&redis, ""), 2).await;
    site.ctl("teams create -p acme/a").await;
    site.ctl("limits set acme/a --observe --rpm 2 --concurrency 1").await;
    let key = site.key("acme/a/p/k").await;
    for (gateway, expected) in [(0, ""), (1, ""), (0, "team rpm"), (1, "team rpm")] {
        let response = site.gateways[gateway].chat(&key, &chat(1, false)).await;
        assert_eq!((response.status, response.header("x-llmgw-over-observed-limit")), (200, expected));
        assert_eq!(response.header("x-ratelimit-limit-requests"), "");
        site.settled().await;
    }
    site.gateways[1].admin.until_metric("llmgw_team_over_observed_limit_total", &["acme/a", "rpm"], 1.0).await;
    site.ctl("limits unset acme/a rpm --observe").await;
    assert_eq!(site.items("teams list").await[0]["limits"], json!({"observe": {"concurrency": 1}}));
}
