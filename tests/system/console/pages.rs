//! The operators' pages: escaping, large fleets and request lookup.

use std::collections::BTreeSet;

use futures_util::{StreamExt, stream};
use llmgw_testkit::{
    IdleAgents,
    virtual_cluster::{hardware, report_of},
};

use super::*;

/// The targets of the links that start with `prefix`.
fn links(page: &str, prefix: &str) -> BTreeSet<String> {
    let targets = page.split("href=\"").skip(1).filter_map(|rest| Some(rest.split_once('"')?.0.replace("&#38;", "&")));
    targets.filter(|target| target.starts_with(prefix)).collect()
}

fn chart(page: &str, title: &str) -> Value {
    let texts = page.split("data-chart=\"").skip(1).map(|rest| rest.split_once('"').unwrap().0.replace("&#34;", "\""));
    texts.map(|text| serde_json::from_str::<Value>(&text).unwrap()).find(|chart| chart["title"] == title).unwrap()
}

#[tokio::test]
async fn markup_in_names_and_logs_is_escaped_on_every_page() {
    let engine = |script| json!({"command": ["sh", "-c", script, MARKUP]});
    let engines = json!({"llamacpp": engine("echo \"$0\"; exec sleep 600"), "vllm": engine("echo \"$0\"; exit 1")});
    let weights = tempfile::Builder::new().suffix(".gguf").tempfile().unwrap();
    std::fs::write(&weights, "GGUF").unwrap();
    let spec_for = |engine| json!({"source": weights.path(), "profiles": [{"engine": engine}]});
    let sim = Sim::start(&format!("{FAST} --model <img>'\"")).await;
    let resources = managed("loads", spec_for("llamacpp"))
        + &managed("fails", spec_for("vllm"))
        + &model("sim", &[sim.address], json!({"servedName": "<img>'\""}));
    let gateway = gateway(&resources, engines).await;
    let team = format!("acme/{}", MARKUP.replace(' ', "+"));
    gateway.ctl(&format!("teams create {team}")).await.unwrap();
    let operator = new_user(&gateway, "operator", &format!("--role operator --team {team}")).await;
    operator.new_key(MARKUP).await;
    sign_up(&gateway.client, "new@example.com", &team).await;
    assert_eq!(
        operator.chat(&json!({"model": "<img>'\"", "messages": [{"role": "user", "content": "a"}]})).await.status,
        200
    );
    let escaped = "&#60;img";
    let mut log = String::new();
    until("the logs and the usage show", async || {
        log = links(&operator.page("/console/model?name=loads").await, "/console/replica")
            .pop_first()
            .unwrap_or_default();
        let pages = [&log, "/console/model?name=fails", "/console/requests", "/console/traffic"];
        stream::iter(pages)
            .all(async |page| !page.is_empty() && operator.get(page).await.text().contains(escaped))
            .await
    })
    .await;

    let searches = [
        "fleet?find=",
        "accounts?find=",
        "requests?id=",
        "requests?key=",
        "traffic?team=",
        "traffic?model=",
        "audit?subject=",
        "node?name=",
        "login?next=",
        "usage?under=",
    ];
    let mut waiting = Vec::from_iter(searches.map(|search| format!("/console/{search}%22%3E%3Cimg%20src=x%3E")));
    waiting.push("/".into());
    let mut seen = BTreeSet::new();
    let mut with_markup = BTreeSet::new();
    while let Some(target) = waiting.pop() {
        let page = operator.get(&target).await.text();
        // The logo is the one image.
        assert_eq!(page.matches("<img").count(), 1, "{target}: {page}");
        assert!(!page.contains("src=\"http") && !page.contains("href=\"http") && !page.contains(" style="), "{target}");
        if page.contains(escaped) {
            with_markup.insert(target.split('?').next().unwrap().to_owned());
        }
        for link in links(&page, "/") {
            if !link.contains("/assets/") && seen.insert(link.clone()) {
                waiting.push(link);
            }
        }
    }
    for page in ["keys", "usage", "accounts", "account", "audit", "requests", "traffic", "model", "replica"] {
        assert!(with_markup.contains(&format!("/console/{page}")), "{page} is not among {with_markup:?}");
    }
}

#[tokio::test]
async fn the_fleet_page_maps_a_thousand_nodes_and_draws_them_a_page_at_a_time() {
    let profile = json!({"engine": "sim", "gpuClass": "h100-80g", "tp": 4});
    let spec = |number: u32| json!({"replicas": 4 + number % 2, "profiles": [profile]});
    let resources = String::from_iter((0..200).map(|number| managed(&format!("m{number}"), spec(number))));
    let site = Site::start(&resources, &format!("{ENABLED}controller: {{startupGrace: 1s}}"), 1).await;
    let password = site.ctl("accounts create operator@example.com --role operator").await;
    let operator = ConsoleClient::logged_in(&site.gateways[0].client, "operator@example.com", &password).await;
    let reports = (0..1000).map(|number| {
        let name = format!("node-{number:04}");
        let fabric = format!("ib-{}", number % 4);
        let mut report = report_of(&name, hardware(&name, "H100", 8, &[&fabric]));
        report.hardware.gpus[0].schedulable = number != 777;
        report
    });
    let _agents = IdleAgents::connect(&site, reports).await;
    let mut first = String::new();
    until("the replicas are placed", async || {
        first = operator.page("/console/fleet").await;
        first.contains(" of 900<")
    })
    .await;
    assert_eq!((first.matches("<a class=\"dot ").count(), first.matches("<article").count()), (1000, 60));
    assert!(first.len() < 250_000, "{} bytes", first.len());

    let node_cards = |page: &str| {
        let cards = page.split("<article").skip(1);
        Vec::from_iter(cards.filter_map(|card| links(card, "/console/node").pop_first()))
    };
    let mut all = BTreeSet::new();
    for number in 1..=17 {
        all.extend(node_cards(&operator.page(&format!("/console/fleet?page={number}")).await));
    }
    assert_eq!(all.len(), 1000);
    assert_eq!(
        node_cards(&operator.page("/console/fleet?find=NODE-0777&view=trouble").await),
        ["/console/node?name=node-0777"]
    );
    assert_eq!(operator.page("/console/fleet?find=ib-2").await.matches("<a class=\"dot ").count(), 250);
    let overview = operator.page("/console/overview").await;
    assert!(overview.contains("; and 195 more") && overview.contains("Node node-0777") && overview.len() < 10_000);
}

#[tokio::test]
async fn a_request_is_found_whichever_gateway_handled_it_and_shows_in_the_charts() {
    let sim = Sim::start(FAST).await;
    let mut site = Site::start(&model("sim", &[sim.address], json!({})), ENABLED, 2).await;
    let password = site.ctl("accounts create operator@example.com --role operator").await;
    let operator = ConsoleClient::logged_in(&site.gateways[0].client, "operator@example.com", &password).await;
    let key = site.key("acme/a/app/k").await;
    let served = site.gateways[1].chat(&key, &chat(7, true)).await;
    let refused = site.gateways[1].chat("wrong", &chat(1, true)).await;
    site.settled().await;
    let lookup = async |response: &HttpResponse| {
        operator.page(&format!("/console/requests?id={}", response.header("x-request-id"))).await
    };
    let found = lookup(&served).await;
    assert!(found.contains("<dt>Output tokens</dt><dd>7</dd>") && found.contains("<dd>sim/e0</dd>"), "{found}");
    assert!(lookup(&refused).await.contains("<dd>invalid_api_key</dd>"));
    assert!(site.ctl(&format!("explain {}", served.header("x-request-id"))).await.contains("sim/e0, on attempt 1"));
    assert!(operator.page("/console/usage").await.contains(r#"data-label="Output tokens">7<"#));
    until("the first token is charted", async || {
        let page = operator.page("/console/traffic?model=sim").await;
        chart(&page, "Time to first token")["lines"][0]["values"].as_array().unwrap().iter().any(Value::is_number)
    })
    .await;

    site.restart_picker(1, rustix::process::Signal::KILL).await;
    let stored = lookup(&served).await;
    assert!(stored.contains("<dd>acme/a/app/k</dd>") && stored.contains("no longer remembers"), "{stored}");
}
