//! Metrics, alerts and the dashboard, checked with `promtool`.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::Path,
    process::{Command, Stdio},
};

use llmgw_config::yaml;
use llmgw_testkit::{Admin, Process, Received, Sim, Site, metric, model, tools, until};
use tempfile::TempDir;
use tokio::net::TcpSocket;

use super::*;
use crate::commands::llmgw;

const ALERTS: &str = "charts/llmgw/files/alerts.yaml";
const ALERT_CASES: &str = "tests/fixtures/alert-cases.yaml";
const DASHBOARD: &str = "charts/llmgw/files/dashboard.json";
const ODD_MODEL: &str = r#"a"b\n{c}"#;
const ODD_TEAM: &str = r#"acme/<b>"Équipe"\n,x="1"#;

fn read(path: impl AsRef<Path>) -> String {
    fs::read_to_string(tools::repository().join(path)).unwrap()
}

fn read_yaml(path: &str) -> Value {
    yaml::documents(path, read(path).as_bytes()).unwrap()[0].parse().unwrap()
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn alert_names() -> BTreeSet<String> {
    let file = read_yaml(ALERTS);
    let rules = items(&file["groups"]).flat_map(|group| items(&group["rules"]));
    rules.map(|rule| rule["alert"].as_str().unwrap().to_owned()).collect()
}

/// Passes `input` to promtool both on standard input and as a file named `input`.
#[track_caller]
fn assert_promtool_accepts(args: &[&str], input: &str) {
    let directory = tempfile::tempdir().unwrap();
    fs::write(directory.path().join("input"), input).unwrap();
    let stdin = Stdio::from(fs::File::open(directory.path().join("input")).unwrap());
    let mut command = Command::new(tools::path("prometheus/bin/promtool"));
    let output = command.args(args).current_dir(&directory).stdin(stdin).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&[output.stdout, output.stderr].concat()));
}

async fn scrape(admin: &Admin) -> String {
    admin.0.get("/metrics").await.unwrap().text()
}

/// A picker, a controller and an agent, with every feature enabled that adds a metric.
pub(crate) struct Roles {
    site: Site,
    agent: Process,
    key: String,
    engine: Mock,
    /// Fills the only slot of the model `full`.
    _blocked_slot: (Mock, Received, JoinHandle<HttpResponse>),
    _absent_collector: TcpSocket,
    certificates: TempDir,
}

impl Roles {
    pub(crate) async fn start() -> Self {
        let engine = Mock::start().await;
        let mock = Mock::start().await;
        let certificates = tempfile::tempdir().unwrap();
        let collector = TcpSocket::new_v4().unwrap();
        collector.bind(([127, 0, 0, 1], 0).into()).unwrap();
        for command in ["init-ca --days 100", "issue-server localhost --days 10"] {
            llmgw(&format!("ctl cert {command} --dir {}", certificates.path().display()), &[]).unwrap();
        }
        let [ca, cert, key] = ["ca.pem", "server.pem", "server-key.pem"].map(|name| certificates.path().join(name));
        let settings = format!(
            "tls: {}\ntracing: {{endpoint: 'http://{}'}}\nadmission: {{targetWaitingPerReplica: 0, queueTtl: 50ms}}",
            json!({"ca": ca, "cert": cert, "key": key}),
            collector.local_addr().unwrap(),
        );
        let resources = model("odd", &[engine.address], json!({"servedName": ODD_MODEL}))
            + &model("full", &[mock.address], json!({"each": {"maxConcurrency": 1}}));
        let site = Site::start(&resources, &settings, 1).await;

        let mut node = crate::fleet::node(2, "ib");
        node["nodeName"] = "a".into();
        fs::write(site.files.path("agent.yaml"), json!({"agent": node}).to_string()).unwrap();
        let controller = site.files.socket("controller");
        let agent = site
            .files
            .role(&["agent", "--config", "agent.yaml", "--state-dir", "a", "--controller", &controller])
            .await;
        Admin::of(site.controller.as_ref().unwrap()).await.until_metric("llmgw_gpus", &[], 2.0).await;

        let key = site.key(&format!("{ODD_TEAM}/p/k")).await;
        let blocking_request = open(&site.gateways[0].client, CHAT, &[("x-api-key", &key)], json!({"model": "full"}));
        let received = mock.receive().await;
        let held = (mock, received, blocking_request);
        Self { site, agent, key, engine, _blocked_slot: held, _absent_collector: collector, certificates }
    }

    /// Sends a streaming request and one that times out in the queue. Returns the metrics pages of the picker, the
    /// controller and the agent.
    pub(crate) async fn pages_after_traffic(&self) -> Vec<String> {
        let gateway = &self.site.gateways[0];
        let counted = gateway.admin.metric("llmgw_team_requests_total", &[]).await;
        let request =
            open(&gateway.client, CHAT, &[("x-api-key", &self.key)], json!({"model": ODD_MODEL, "stream": true}));
        stream_two_tokens(&self.engine, request).await;
        assert_error(&gateway.chat(&self.key, &json!({"model": "full"})).await, 504, "queue_timeout");
        gateway.admin.until_metric("llmgw_team_requests_total", &[], counted + 2.0).await;
        let mut pages = Vec::new();
        for process in [&gateway.picker, self.site.controller.as_ref().unwrap(), &self.agent] {
            pages.push(scrape(&Admin::of(process).await).await);
        }
        pages
    }
}

/// Sends the second token only when the client has the first, so that there is an inter-token latency.
async fn stream_two_tokens(engine: &Mock, request: JoinHandle<HttpResponse>) {
    let usage = json!({"prompt_tokens": 30, "completion_tokens": 2, "prompt_tokens_details": {"cached_tokens": 10}});
    let stream = engine.receive().await.begin(EVENTS);
    stream.send(TOKEN);
    let mut response = request.await.unwrap();
    response.read_more().await.unwrap();
    stream.send(format!("{TOKEN}data: {}\n\n{DONE}", json!({"choices": [], "usage": usage})));
    drop(stream);
    response.finish().await.unwrap();
}

/// Returns the words that begin with `llmgw_`, except Rust paths.
fn metric_names(text: &str) -> BTreeSet<&str> {
    let words = text.split(|c: char| !c.is_ascii_alphanumeric() && !"_:".contains(c));
    let names = words.filter(|word| word.starts_with("llmgw_") && !word.contains("::"));
    names.map(|name| name.trim_end_matches(':')).collect()
}

#[tokio::test]
async fn the_manual_lists_every_metric_and_no_file_names_an_unknown_one() {
    let pages = Roles::start().await.pages_after_traffic().await.concat();
    let families = pages.lines().filter_map(|line| line.strip_prefix("# TYPE ")?.split(' ').next());
    let manual = read("docs/monitoring.md");
    let missing = Vec::from_iter(families.filter(|family| !metric_names(&manual).contains(family)));
    assert!(missing.is_empty(), "docs/monitoring.md lacks {missing:?}");

    let docs = fs::read_dir(tools::repository().join("docs")).unwrap().map(|entry| entry.unwrap().path());
    let docs = docs.filter(|path| path.extension().is_some_and(|extension| extension == "md"));
    for file in docs.chain(["README.md", ALERTS, ALERT_CASES, DASHBOARD].map(Into::into)) {
        let text = read(&file);
        let unknown = &metric_names(&text) - &metric_names(&pages);
        assert!(unknown.is_empty(), "{} names {unknown:?}", file.display());
    }

    // The alerts' tests prove nothing unless their series have the real labels.
    let labels = |series: &str| -> BTreeSet<String> {
        let before_values = series.split("=\"").filter_map(|part| Some(part.rsplit_once(['{', ','])?.1.to_owned()));
        before_values.filter(|label| label != "instance").collect()
    };
    let mut unseen = Vec::new();
    for series in read_yaml(ALERT_CASES)["healthy"].as_object().unwrap().keys() {
        let name = series.split('{').next().unwrap();
        match pages.lines().find(|line| line.split(['{', ' ']).next() == Some(name)) {
            Some(real) => assert_eq!(labels(series), labels(real), "{name}"),
            None => unseen.push(name.to_owned()),
        }
    }
    assert_eq!(unseen, ["up", "up", "llmgw_capacity_profile_stale"]);
}

#[tokio::test]
async fn promtool_accepts_the_metrics_of_each_role() {
    if !tools::are_installed(&["prometheus"]) {
        return;
    }
    let roles = Roles::start().await;
    let pages = roles.pages_after_traffic().await;
    for page in &pages {
        assert_promtool_accepts(&["check", "metrics"], page);
        assert_eq!(metric(page, "llmgw_build_info", &[env!("CARGO_PKG_VERSION")]), 1.0);
    }
    let days_left = |page: &str, setting| {
        let end = metric(page, "llmgw_certificate_expiry_timestamp_seconds", &[setting]);
        ((end - std::time::UNIX_EPOCH.elapsed().unwrap().as_secs_f64()) / 86_400.0).round()
    };
    assert_eq!([days_left(&pages[1], "tls.ca"), days_left(&pages[1], "tls.cert")], [100.0, 10.0]);
    let directory = roles.certificates.path().display();
    llmgw(&format!("ctl cert issue-server localhost --days 50 --force --dir {directory}"), &[]).unwrap();
    let controller = Admin::of(roles.site.controller.as_ref().unwrap()).await;
    assert_eq!(days_left(&scrape(&controller).await, "tls.cert"), 50.0);

    let accept = [("accept", "application/openmetrics-text;version=1.0.0,text/plain;version=0.0.4;q=0.5")];
    let response = controller.0.open(Method::GET, "/metrics", &accept, "").await.unwrap().finish().await.unwrap();
    assert!(response.header("content-type").starts_with("application/openmetrics-text"));
    assert!(response.text().ends_with("# EOF\n"));
}

/// Each role's samples as Prometheus would store them, with a `job` and an `instance`.
fn samples(pages: &[String]) -> BTreeMap<String, String> {
    let mut samples = BTreeMap::new();
    for (page, job) in pages.iter().zip(["llmgw-gateway", "llmgw-controller", "llmgw-agent"]) {
        for (series, value) in
            page.lines().filter(|line| !line.starts_with('#')).filter_map(|line| line.rsplit_once(' '))
        {
            let (name, labels) = series.split_once('{').unwrap_or((series, "}"));
            samples.insert(format!(r#"{name}{{job="{job}",instance="{job}:1",{labels}"#), value.to_owned());
        }
    }
    samples
}

#[tokio::test]
async fn every_dashboard_query_returns_data_from_two_real_scrapes() {
    if !tools::are_installed(&["prometheus"]) {
        return;
    }
    let roles = Roles::start().await;
    let before = samples(&roles.pages_after_traffic().await);
    let after = samples(&roles.pages_after_traffic().await);
    let input = after.iter().map(|(series, value)| {
        json!({"series": series, "values": format!("{} {value}", before.get(series).map_or("_", String::as_str))})
    });

    let dashboard: Value = serde_json::from_str(&read(DASHBOARD)).unwrap();
    let targets = items(&dashboard["panels"]).flat_map(|panel| items(&panel["targets"]));
    let mut queries = Vec::from_iter(targets.map(|target| {
        let variables = [("$__rate_interval", "5m"), ("$model", ".*"), ("$team", ".*")];
        let mut query = target["expr"].as_str().unwrap().to_owned();
        for (name, value) in variables {
            query = query.replace(name, value);
        }
        // A series is drawn if it is a number, and has each label of its legend.
        query = format!("({query}) >= 0");
        let labels = target["legendFormat"].as_str().unwrap().split("{{").filter_map(|part| part.split_once("}}"));
        for (label, _) in labels {
            query = format!("{query} unless on ({label}) vector(1)");
        }
        query
    }));
    assert!(queries.len() > 40);
    queries.push(format!("llmgw_team_cost_total{{team={}}}", json!(ODD_TEAM)));
    queries.push(format!("llmgw_tpot_seconds_count{{model={}}}", json!(ODD_MODEL)));
    let checks = queries.iter().map(|query| {
        json!({"expr": format!("group({query})"), "eval_time": "1m", "exp_samples": [{"labels": "{}", "value": 1}]})
    });
    let test = json!({"interval": "1m", "input_series": Value::from_iter(input), "promql_expr_test": Value::from_iter(checks)});
    assert_promtool_accepts(&["test", "rules", "input"], &json!({"tests": [test]}).to_string());
}

#[test]
fn every_alert_fires_on_its_own_fault_alone_and_none_in_a_healthy_fleet() {
    if !tools::are_installed(&["prometheus"]) {
        return;
    }
    assert_promtool_accepts(&["check", "rules", "input"], &read(ALERTS));
    let cases = read_yaml(ALERT_CASES);
    let test = |changes: &Value, expression: &str, expected: Value| {
        let mut series = cases["healthy"].as_object().unwrap().clone();
        for (name, values) in changes.as_object().unwrap() {
            assert!(series.insert(name.clone(), values.clone()).is_some(), "{name} is not among the healthy series");
        }
        let input = Value::from_iter(series.iter().map(|(name, values)| json!({"series": name, "values": values})));
        let check = json!({"expr": expression, "eval_time": "2h", "exp_samples": expected});
        json!({"interval": "1m", "input_series": input, "promql_expr_test": [check]})
    };
    let ever_fired = r#"group by (alertname) (count_over_time(ALERTS{alertstate="firing"}[2h]))"#;
    let mut tests = vec![test(&json!({}), ever_fired, json!([]))];
    let mut tested = BTreeSet::new();
    for fault in items(&cases["faults"]) {
        let expected = json!([{"labels": format!("{{alertname={}}}", fault["alert"]), "value": 1}]);
        tests.push(test(&fault["series"], ever_fired, expected));
        tested.insert(fault["alert"].as_str().unwrap().to_owned());
    }
    assert_eq!(tested, alert_names());
    let file = json!({"rule_files": [tools::repository().join(ALERTS)], "evaluation_interval": "1m", "tests": tests});
    assert_promtool_accepts(&["test", "rules", "input"], &file.to_string());
}

#[test]
fn the_runbook_has_an_entry_for_each_alert_and_no_other() {
    let runbook = read("docs/runbook.md");
    let entries = BTreeSet::from_iter(runbook.lines().filter_map(|line| line.strip_prefix("### ")).map(String::from));
    assert_eq!(entries, alert_names());
}

#[tokio::test]
async fn a_team_sees_its_outcomes_tokens_cost_and_latency() {
    let mock = Mock::start().await;
    let price = json!({"price": {"input": 1000, "cachedInput": 100, "output": 2000}});
    let site = Site::start(&model("sim", &[mock.address], price), "", 1).await;
    let gateway = &site.gateways[0];
    let key = site.key("acme/search/p/k --rpm 3").await;
    let send = || open(&gateway.client, CHAT, &[("x-api-key", &key), ("x-llmgw-tenant", "forged")], chat(9, true));

    stream_two_tokens(&mock, send()).await;
    for status in [400, 500] {
        let request = send();
        mock.receive().await.reply(status, "text/plain", "no");
        finish(request).await;
    }
    assert_eq!(finish(send()).await.status, 429);
    assert_eq!(gateway.chat("sk-llmgw-guess", &chat(1, false)).await.status, 401);
    site.settled().await;

    let page = scrape(&gateway.admin).await;
    let team = r#"team="acme/search""#;
    let outcomes = ["ok", "limited", "client_error", "server_error", "client_gone"]
        .map(|outcome| metric(&page, "llmgw_team_requests_total", &[team, &format!("\"{outcome}\"")]));
    assert_eq!((outcomes, metric(&page, "llmgw_team_requests_total", &[])), ([1.0, 1.0, 1.0, 1.0, 0.0], 4.0));
    for (name, label, expected) in [
        ("llmgw_team_tokens_total", "prompt", 30.0),
        ("llmgw_team_tokens_total", "completion", 2.0),
        ("llmgw_team_cached_tokens_total", team, 10.0),
        ("llmgw_team_cost_total", team, 0.025),
        ("llmgw_team_ttft_seconds_count", team, 1.0),
        ("llmgw_tpot_seconds_count", "sim", 1.0),
    ] {
        assert_eq!(metric(&page, name, &[label]), expected, "{name}");
    }
}

async fn send_as(gateway: &Gateway, tenant: &str) {
    let response = gateway.client.post(CHAT, &[("x-llmgw-tenant", tenant)], chat(1, false).to_string()).await.unwrap();
    assert_eq!(gateway.record_of(&response).await["status"], 200);
}

fn requests_by_team(page: &str) -> Vec<String> {
    let series = page.lines().filter_map(|line| line.strip_prefix("llmgw_team_requests_total{team=\""));
    series
        .filter_map(|rest| rest.split_once(r#"",outcome="ok"}"#))
        .map(|(team, count)| team.to_owned() + count)
        .collect()
}

#[tokio::test]
async fn tenants_beyond_the_cap_share_one_series() {
    let sim = Sim::start(FAST).await;
    let gateway = Gateway::over(&[sim.address], "metrics: {maxTeams: 2}").await;
    for tenant in ["a", "b", "c", "a", "d", "e"] {
        send_as(&gateway, tenant).await;
    }
    assert_eq!(requests_by_team(&scrape(&gateway.admin).await), ["a 2", "b 1", "other 3"]);
}

#[tokio::test]
async fn an_idle_teams_series_is_scraped_once_more_and_then_removed() {
    let sim = Sim::start(FAST).await;
    let gateway = Gateway::over(&[sim.address], "metrics: {maxTeams: 1, teamIdleTimeout: 10ms}").await;
    for tenant in ["gone", "next"] {
        send_as(&gateway, tenant).await;
        assert_eq!(requests_by_team(&scrape(&gateway.admin).await), [format!("{tenant} 1")]);
        until("the team has no series", async || requests_by_team(&scrape(&gateway.admin).await).is_empty()).await;
    }
}

#[tokio::test]
async fn a_pool_that_empties_keeps_the_counts_of_its_requests() {
    let (mock, gateway) = mock_behind_gateway("").await;
    let request = open(&gateway.client, CHAT, &[], chat(1, false));
    mock.receive().await.reply(500, "text/plain", "dying");
    finish(request).await;
    gateway.write_resources(&llmgw_testkit::model("sim", &[], json!({})));
    gateway.admin.until_metric("llmgw_model_usable", &[], 0.0).await;
    assert_eq!(gateway.admin.metric("llmgw_requests_total", &[r#"pool="external""#, r#"status="500""#]).await, 1.0);
}
