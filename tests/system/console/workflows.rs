//! Common tasks in the console: finding requests, submitting forms, auditing changes and copying snippets.

use llmgw_testkit::{Postgres, tools};

use super::*;

/// The text of the cell under `heading`, in the first row that has `name`.
fn cell(page: &str, name: &str, heading: &str) -> Option<String> {
    let row = page.split("<tr>").skip(1).find(|row| row.split("</tr>").next().unwrap().contains(name))?;
    let markup = row.split_once(&format!("data-label=\"{heading}\""))?.1.split_once("</td>")?.0;
    Some(markup.split('<').filter_map(|part| Some(part.split_once('>')?.1)).collect::<String>().trim().into())
}

async fn log_in(site: &Site, name: &str, flags: &str) -> ConsoleClient {
    let password = site.ctl(&format!("accounts create {name}@example.com {flags}")).await;
    ConsoleClient::logged_in(&site.gateways[0].client, &format!("{name}@example.com"), &password).await
}

async fn assert_refusals_are_searchable_and_survive_a_controller_restart(store: &str) {
    let sim = Sim::start(FAST).await;
    let resources = model("sim", &[sim.address], json!({"price": {"input": 1000, "output": 1000}}));
    let mut site = Site::start(&resources, &format!("{ENABLED}{store}"), 1).await;
    site.ctl("teams create -p acme/=a --rpm 2 --band bronze").await;
    site.ctl("teams create acme/b").await;
    let operator = log_in(&site, "operator", "--role operator").await;
    let member = log_in(&site, "member", "--team acme/=a").await;
    let other = log_in(&site, "other", "--team acme/b").await;
    let key = member.new_key("laptop").await;
    let others_key = other.new_key("k").await;
    site.until_status(&others_key, 200).await;

    let mut responses = Vec::new();
    for key in [&key, &key, &key, &others_key] {
        responses.push(site.gateways[0].chat(key, &chat(3, true)).await);
    }
    assert_eq!(Vec::from_iter(responses.iter().map(|response| response.status)), [200, 200, 429, 200]);
    assert_eq!(cell(&member.page("/console/keys").await, "Requests a minute", "Used").unwrap(), "2 of 2");
    let over_limit_cell = async |query: &str, name: &str| {
        cell(&operator.page(&format!("/console/traffic?{query}")).await, name, "Over a limit")
    };
    until("the refusal is stored", async || over_limit_cell("by=team", "acme/=a").await.as_deref() == Some("1")).await;
    until("the refusal can be found", async || site.items("requests --status 429").await.len() == 1).await;

    // A refusal during a controller outage is reported once the controller is back.
    site.controller = None;
    site.gateways[0].admin.until_metric("llmgw_controller_connected", &[], 0.0).await;
    assert_eq!(site.gateways[0].chat(&key, &chat(3, true)).await.status, 429);
    site.restart_controller().await;
    site.gateways[0].admin.until_metric("llmgw_controller_connected", &[], 1.0).await;
    until("both refusals are counted", async || over_limit_cell("by=team", "acme/=a").await.as_deref() == Some("2"))
        .await;
    until("both can be found", async || site.items("requests acme/=a --status limit").await.len() == 2).await;
    site.settled().await;
    for (query, name, expected) in [
        ("by=team&minutes=10080", "acme/=a", Some("2")),
        ("by=team", "acme/b", Some("0")),
        ("by=band", ">bronze<", Some("2")),
        ("by=model&team=acme/b", ">sim<", Some("0")),
        ("by=team&band=bronze", "acme/b", None),
        ("by=team&until=2001-01-01T14:05", "acme/=a", None),
    ] {
        assert_eq!(over_limit_cell(query, name).await.as_deref(), expected, "{query}");
    }

    assert_page_contains(&operator.get("/console/traffic?team=acme/c").await, 404, "There is no team");

    let refused = responses[2].header("x-request-id");
    let count_rows = async |visitor: &ConsoleClient, query: &str| {
        visitor.page(&format!("/console/requests?{query}")).await.matches("data-label=\"Status\"").count()
    };
    for (query, members_rows, operators_rows) in [
        ("", 4, 5),
        ("status=limit", 2, 2),
        ("status=failed", 0, 0),
        ("status=no-room", 0, 0),
        ("status=invalid", 0, 0),
        ("status=2xx&model=sim", 2, 3),
        ("key=laptop", 4, 4),
        ("key=top", 0, 0),
        ("model=absent", 0, 0),
        ("to=2001-01-01T14:05", 0, 0),
    ] {
        assert_eq!(
            (count_rows(&member, query).await, count_rows(&operator, query).await),
            (members_rows, operators_rows),
            "{query}"
        );
    }
    assert_page_contains(
        &member.get("/console/requests?status=429").await,
        200,
        "has reached its limit of 2 requests a minute",
    );
    assert_page_contains(&member.get("/console/requests?from=yesterday").await, 400, "2026-03-31T14:05");
    assert_page_contains(&member.get(&format!("/console/requests?id={refused}")).await, 200, "request_rate_exceeded");
    assert_eq!(other.get(&format!("/console/requests?id={refused}")).await.status, 404);

    let download = member.get("/console/usage.csv?level=key&interval=none&models=apart&first=2001-01-01").await;
    assert!(download.header("content-disposition").starts_with("attachment; filename=\"llmgw-usage-2001-01-01-to-"));
    let lines = Vec::from_iter(download.text().lines().map(String::from));
    assert_eq!(lines[0], "key,model,requests,failed,estimated,promptTokens,cachedTokens,completionTokens,cost");
    assert!(lines.len() == 2 && lines[1].starts_with("acme/=a/member@example.com/laptop,sim,2,0,0,"), "{lines:?}");
    let by_team = operator.page("/console/usage.csv?level=team&first=2001-01-01").await;
    assert_eq!(by_team, site.ctl("usage --from 2001-01 -o csv").await);
}

#[tokio::test]
async fn refusals_are_searchable_and_survive_a_controller_restart_in_sqlite() {
    assert_refusals_are_searchable_and_survive_a_controller_restart("").await;
}

#[tokio::test]
async fn refusals_are_searchable_and_survive_a_controller_restart_in_postgres() {
    if tools::are_installed(&["postgres"]) {
        let postgres = Postgres::start().await;
        assert_refusals_are_searchable_and_survive_a_controller_restart(&format!(
            "store: {{postgresUrl: '{}'}}",
            postgres.url
        ))
        .await;
    }
}

#[tokio::test]
async fn a_form_submitted_twice_creates_one_key_and_both_responses_show_it() {
    let gateway = gateway("", json!({})).await;
    let member = new_user(&gateway, "member", "--team acme/a").await;
    let other = new_user(&gateway, "other", "--team acme/a").await;
    let secret = |response: &HttpResponse| {
        response.text().split_once("id=\"secret\">").unwrap().1.split_once('<').unwrap().0.to_owned()
    };
    let form = [("name", "k"), ("days", "0"), ("once", "1")];
    let (first, second) = tokio::join!(member.post("/console/keys", &form), member.post("/console/keys", &form));
    assert_eq!(secret(&first), secret(&second));
    assert_ne!(secret(&other.post("/console/keys", &form).await), secret(&first));
    assert_eq!(member.post("/console/keys", &[("name", "k"), ("days", "0"), ("once", "2")]).await.status, 409);

    let link = gateway.ctl("keys create -p acme/a/app/k --link").await.unwrap();
    let path = &link.trim()[link.find("/claim/").unwrap()..];
    let claim = async |form_id: &str| gateway.client.post(&format!("{path}?form={form_id}"), &[], "").await.unwrap();
    let (first, second) = tokio::join!(claim("1"), claim("1"));
    assert_eq!(secret(&first), secret(&second));
    assert_page_contains(&claim("2").await, 404, "This link has been used");
}

#[tokio::test]
async fn every_fleet_change_is_audited_even_before_a_team_exists() {
    let sim = |replicas: u32| managed("sim", json!({"replicas": replicas, "profiles": [{"engine": "sim"}]}));
    let agent = json!({"nodeName": "n1", "address": own_address(), "simulate": {"gpus": 1}});
    let gateway = Gateway::up(&sim(0), &json!({"auth": {"enabled": true}, "agent": agent}).to_string()).await;
    gateway.settled("sim", 1).await;
    for command in
        ["cordon n1", "drain n1 --dry-run", "teams create -p acme/a", "drain n1 --force", "uncordon n1", "restart sim"]
    {
        gateway.ctl(command).await.unwrap();
    }
    gateway.ctl("retry absent").await.unwrap_err();
    gateway.write_resources(&(sim(1) + &managed("new", json!({"replicas": 0, "profiles": [{"engine": "sim"}]}))));
    let entries = async || {
        let line = |entry: &Value| ["actor", "action", "subject"].map(|name| entry[name].as_str().unwrap()).join(" ");
        Vec::from_iter(gateway.admin.list("audit").await.iter().map(line).filter(|line| !line.contains("acme")))
    };
    until("the resources' changes are logged", async || entries().await.len() >= 6).await;
    let mut entries = entries().await;
    entries[4..].sort();
    let expected = [
        "admin node.cordon n1",
        "admin node.drain n1",
        "admin node.uncordon n1",
        "admin model.restart sim",
        "resources model.create new",
        "resources model.update sim",
    ];
    assert_eq!(entries, expected);
    assert_eq!(gateway.ctl("audit n1").await.unwrap().lines().count(), 4);
}

#[tokio::test]
async fn the_code_snippets_run_and_those_for_coding_agents_match_the_manual() {
    if !tools::are_installed(&["clients"]) {
        return;
    }
    let sim = Sim::start(&format!("{FAST} --model my-model --kv-tokens 200000")).await;
    let gateway = gateway(&model("my-model", &[sim.address], json!({})), json!({})).await;
    let member = new_user(&gateway, "member", "--team acme/a").await;
    let key = member.new_key("k").await;
    let client = gateway.client.clone().with_key(&key);
    until("the key works", async || client.get("/v1/models").await.unwrap().status == 200).await;
    // Envoy tells the console the scheme and the host that the browser has used.
    let base = format!("http://{}", gateway.address);
    let mut page = String::new();
    until("the context length is known", async || {
        page = member.page("/").await;
        page.contains("131,072")
    })
    .await;
    assert!(page.contains(&format!("The base URL is <code>{base}/v1</code>")), "{page}");
    let snippet = |title: &str| {
        let card = page.split_once(&format!("<h3>{title}</h3>")).unwrap().1;
        let text = card.split_once("<pre tabindex=\"0\">").unwrap().1.split_once("</pre>").unwrap().0;
        text.replace("&#34;", "\"").replace("&#39;", "'")
    };

    let python = tools::path("venv/bin/python");
    for (title, program) in [("curl", "sh".into()), ("Python, OpenAI", python.clone()), ("Python, Anthropic", python)] {
        let mut command = tokio::process::Command::new(program);
        command.arg("-c").arg(snippet(title)).env("LLMGW_KEY", &key).env("NO_PROXY", "127.0.0.1");
        let output = command.output().await.unwrap();
        let stdout = String::from_utf8_lossy(&output.stdout);
        assert!(output.status.success() && stdout.len() > 1 && !stdout.contains("\"error\""), "{title}: {output:?}");
    }
    let manual = std::fs::read_to_string(tools::repository().join("docs/agents.md")).unwrap();
    let manual = manual.replace("https://llm.example.com", &base).replace("sk-llmgw-...", "\"$LLMGW_KEY\"");
    for title in ["Claude Code", "Codex", "OpenCode"] {
        assert!(manual.contains(&format!("\n{}\n```", snippet(title))), "{}", snippet(title));
    }
}
