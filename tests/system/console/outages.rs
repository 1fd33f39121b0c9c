//! The console's pages in a real Chromium, compared with what clients get during outages.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use llmgw_testkit::{Admin, Cluster, tools};
use parking_lot::Mutex;
use rustix::process::Signal;
use tokio_util::task::AbortOnDropHandle;

use super::{json_lines::JsonLineProcess, *};

const SETTINGS: &str = "auth: {enabled: true}\nconsole: {enabled: true}\n";
const OVERVIEW: &str = "/console/overview";
const MODELS: &str = "/console/models";
const FLEET: &str = "/console/fleet";
const TRAFFIC: &str = "/console/traffic?by=team&minutes=5";

struct Browser(JsonLineProcess);

impl Browser {
    fn start(cluster: &Cluster) -> Self {
        Self(JsonLineProcess::browser(cluster.address))
    }

    async fn ask(&mut self, command: &[&str]) -> String {
        self.0.ask(json!(command)).await
    }

    async fn until_page_contains(&mut self, person: &str, path: &str, words: &str) -> String {
        let mut text = String::new();
        until(&format!("{path} says `{words}`"), async || {
            tokio::time::sleep(Duration::from_millis(100)).await;
            text = self.ask(&["text", person, path]).await;
            text.contains(words)
        })
        .await;
        text
    }

    async fn take_screenshots(&mut self, name: &str, more: &[&str]) {
        let operator_pages = [
            OVERVIEW,
            "/console/gateways",
            FLEET,
            MODELS,
            TRAFFIC,
            "/console/requests",
            "/console/usage",
            "/console/accounts",
            "/console/audit",
        ];
        self.ask(&[&["photograph", "operator", name], &operator_pages[..], more].concat()).await;
        self.ask(&["photograph", "member", name, "/", "/chat", "/console/keys", "/console/requests", "/console/usage"])
            .await;
    }
}

/// Keeps sending requests to each model, and records the status of the latest.
struct Clients {
    statuses: Arc<Mutex<BTreeMap<&'static str, u16>>>,
    _task: AbortOnDropHandle<()>,
}

impl Clients {
    fn start(client: Client) -> Self {
        let statuses = Arc::<Mutex<BTreeMap<_, _>>>::default();
        let task_statuses = statuses.clone();
        let task = tokio::spawn(async move {
            for model in ["outside", "own"].into_iter().cycle().take(10_000) {
                let body = json!({"model": model, "messages": [{"role": "user", "content": "hello"}], "max_tokens": 2, "stream": true});
                let response = client.post(CHAT, &[], body.to_string()).await;
                task_statuses.lock().insert(model, response.map_or(0, |response| response.status));
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
        });
        Self { statuses, _task: AbortOnDropHandle::new(task) }
    }

    async fn until_status(&self, model: &str, status: u16) {
        until(&format!("{model} answers {status}"), async || self.statuses.lock().get(model) == Some(&status)).await;
    }
}

/// Checks the model's health on the pages, in `ctl`, and in the metric that the alerts use.
async fn assert_health_everywhere(browser: &mut Browser, cluster: &Cluster, model: &str, health: &str) {
    browser.until_page_contains("operator", MODELS, &format!("{model} {health}")).await;
    browser.until_page_contains("member", "/", &format!("{model} {health}")).await;
    let view: Value = serde_json::from_str(&cluster.ctl(&format!("get model {model} -o json")).await.unwrap()).unwrap();
    assert_eq!(view["health"], health);
    let labels = [format!("model=\"{model}\""), format!("health=\"{health}\"")];
    assert_eq!(Admin::of(&cluster.controller).await.metric("llmgw_model_health", &[&labels[0], &labels[1]]).await, 1.0);
}

#[tokio::test]
async fn the_pages_match_what_clients_experience_during_outages() {
    if !tools::are_installed(&["browser"]) {
        return;
    }
    let settings = format!("{SETTINGS}controller: {{startupGrace: 1s}}");
    let mut cluster =
        Cluster::start_with("# Nothing yet.\n", &[("n1", json!({"simulate": {"gpus": 1}}))], &settings).await;
    let mut browser = Browser::start(&cluster);
    cluster.ctl("teams create -p acme/a --monthly-budget 500").await.unwrap();
    for (person, flags, first_page) in
        [("operator", "--role operator", OVERVIEW), ("member", "--team acme/a", "/console/keys")]
    {
        let password = cluster.ctl(&format!("accounts create {person}@example.com {flags}")).await.unwrap();
        assert_eq!(browser.ask(&["log_in", person, password.trim()]).await, first_page);
    }
    browser.take_screenshots("empty", &["/console/login", "/console/signup", "/console/password"]).await;

    let flags = format!("{FAST} --model outside");
    let first = Sim::start(&flags).await;
    let second = Sim::start(&flags).await;
    let own = managed("own", json!({"profiles": [{"engine": "sim", "gpuClass": "h100-80g"}]}));
    cluster.apply(
        &(own + &model("outside", &[first.address, second.address], json!({"price": {"input": 50, "output": 150}}))),
    );
    let key = cluster.ctl("keys create acme/a/member@example.com/laptop").await.unwrap();
    let clients = Clients::start(cluster.client.clone().with_key(key.trim()));
    for model in ["outside", "own"] {
        clients.until_status(model, 200).await;
        assert_health_everywhere(&mut browser, &cluster, model, "Ready").await;
    }
    browser.until_page_contains("operator", OVERVIEW, "Nothing is wrong").await;
    browser.until_page_contains("operator", FLEET, "n1 Ready").await;
    let replica = format!("/console/replica?name={}", cluster.get("replicas").await[0]["name"].as_str().unwrap());
    let link = cluster.ctl("keys create -p acme/a/app/k --link").await.unwrap();
    let claim = &link.trim()[link.find("/claim/").unwrap()..];
    let details =
        ["/console/model?name=outside", "/console/node?name=n1", "/console/drain?name=n1&act=drain", &replica, claim];
    browser.take_screenshots("healthy", &[&details[..], &["/console/account?name=member@example.com"]].concat()).await;
    browser
        .until_page_contains("operator", details[2], "will have no replica left, and will stop answering: own")
        .await;
    browser.ask(&["close", "operator", details[2]]).await;

    let _port = first.kill().await;
    assert_health_everywhere(&mut browser, &cluster, "outside", "Degraded").await;
    clients.until_status("outside", 200).await;
    let _other_port = second.kill().await;
    clients.until_status("outside", 503).await;
    assert_health_everywhere(&mut browser, &cluster, "outside", "Failing").await;

    // The engine keeps serving while its node is cut off from the controller.
    cluster.agents.remove("n1");
    browser.until_page_contains("operator", FLEET, "n1 Unreachable").await;
    let overview = browser.until_page_contains("operator", OVERVIEW, "Node n1").await;
    assert!(
        overview.find("outside/e0 (its health check fails)").unwrap() < overview.find("Node n1").unwrap(),
        "{overview}"
    );
    clients.until_status("own", 200).await;
    assert_health_everywhere(&mut browser, &cluster, "own", "Ready").await;

    cluster.controller.signal(Signal::KILL);
    browser.until_page_contains("operator", OVERVIEW, " s old: the console answers 503").await;
    std::fs::write(cluster.files.path("settings.yaml"), format!("{SETTINGS}controller: {{startupGrace: 10m}}"))
        .unwrap();
    cluster.restart_controller().await;
    let fleet = browser.until_page_contains("operator", FLEET, "n1 Unknown").await;
    assert!(fleet.contains("GPUs free Unknown") && !fleet.contains("No GPUs") && !fleet.contains(" old: "), "{fleet}");
    browser.take_screenshots("restarted", &details[..4]).await;
    cluster.start_agent("n1").await;
    clients.until_status("own", 200).await;

    cluster.ctl("limits set acme/a --rpm 1").await.unwrap();
    clients.until_status("own", 429).await;
    until("the team is listed with its refusals", async || {
        let overview = browser.ask(&["text", "operator", OVERVIEW]).await;
        overview.split_once("acme/a ").is_some_and(|(_, row)| row.split(' ').nth(3) != Some("0"))
    })
    .await;
    browser.until_page_contains("member", "/console/keys", "Requests a minute All your keys Your team").await;
    browser
        .until_page_contains("member", "/console/requests?status=limit", "has reached its limit of 1 requests a minute")
        .await;
    assert_health_everywhere(&mut browser, &cluster, "own", "Ready").await;
    browser.take_screenshots("failing", &details[..4]).await;

    // The pointer is over a time before the test, so the legend must show no data instead of the latest figures.
    let day = "/console/traffic?minutes=1440";
    let legend = browser.ask(&["legend_under_pointer", "operator", day]).await;
    assert!(legend.contains("All–Failed–"), "{legend}");
}
