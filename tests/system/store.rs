//! The store in both dialects: reports, backups, versions and outages.

use std::fs;

use llmgw_testkit::{Admin, Deployment, Postgres, Process, Sim, Site, model, tools, until};
use rustix::process::Signal;
use serde_json::json;
use sqlx::{AnyConnection, AssertSqlSafe, Connection};

use crate::{FAST, assert_error, chat};

/// Keeps the fixtures' usage from expiring, whatever today's date is.
const LONG_RETENTION: &str = "usage: {retention: 200years, hourlyRetention: 200years}\n";
/// The secret of the key `acme/=search/web/k` in the fixtures.
const FIXTURE_KEY: &str = include_str!("../fixtures/store/key.txt");

fn fixture(name: &str) -> std::path::PathBuf {
    tools::repository().join("tests/fixtures/store").join(name)
}

async fn execute(url: &str, sql: &str) {
    sqlx::any::install_default_drivers();
    let mut connection = AnyConnection::connect(url).await.unwrap();
    sqlx::raw_sql(AssertSqlSafe(sql)).execute(&mut connection).await.unwrap();
    connection.close().await.unwrap();
}

fn postgres_settings(postgres: &Postgres) -> String {
    format!("store: {{postgresUrl: '{}'}}\n", postgres.url)
}

/// Checks that the store has all the fixtures' keys, scopes, usage and audit entries.
async fn assert_matches_fixture(site: &Site) {
    site.until_status(FIXTURE_KEY.trim(), 200).await;
    let mut found = String::new();
    for command in [
        "usage --from 2026-01 --by hour,key,model",
        "usage --from 2026-01 --by month,org",
        "usage --from 2026-01 --by day,project acme/=search --model sim",
        "usage --requests",
        "audit acme",
    ] {
        found += &site.ctl(&format!("{command} -o csv")).await;
    }
    for scope in list_scopes(site, ["orgs", "teams", "projects", "keys"]).await {
        found += &format!(
            "{}\n",
            json!([scope["path"], scope["limits"], scope["deletedAt"], scope["expiresAt"], scope["lastUsedAt"]])
        );
    }
    let normalize = |text: &str| text.replace(['\r', '\u{feff}'], "");
    assert_eq!(normalize(&found), fs::read_to_string(fixture("contents.txt")).unwrap());
}

async fn list_scopes(site: &Site, kinds: [&str; 4]) -> Vec<serde_json::Value> {
    futures_util::future::join_all(kinds.map(async |kind| site.items(&format!("{kind} list --all")).await))
        .await
        .concat()
}

#[tokio::test]
async fn a_sqlite_store_can_have_any_file_name() {
    let files = tempfile::tempdir().unwrap();
    let path = files.path().join("the store?.db");
    let site = Site::start("", &format!("{LONG_RETENTION}store: {{sqlitePath: '{}'}}", path.display()), 1).await;
    site.ctl(&format!("restore {}", fixture("backup.jsonl").display())).await;
    assert_matches_fixture(&site).await;
    assert!(fs::metadata(path).unwrap().len() > 0);
}

#[tokio::test]
async fn a_postgres_store_of_version_2_is_migrated() {
    if !tools::are_installed(&["postgres"]) {
        return;
    }
    let postgres = Postgres::start().await;
    execute(&postgres.url, &fs::read_to_string(fixture("postgres.sql")).unwrap()).await;
    assert_matches_fixture(&Site::start("", &(postgres_settings(&postgres) + LONG_RETENTION), 1).await).await;
}

#[tokio::test]
async fn a_backup_moves_between_dialects_whole_or_not_at_all() {
    if !tools::are_installed(&["postgres"]) {
        return;
    }
    let postgres = Postgres::start().await;
    let first = Site::start("", &(postgres_settings(&postgres) + LONG_RETENTION), 1).await;
    let second = Site::start("", LONG_RETENTION, 1).await;
    first.ctl(&format!("restore {}", fixture("backup.jsonl").display())).await;
    assert_matches_fixture(&first).await;
    let path = second.files.path("backup");
    first.ctl(&format!("backup {}", path.display())).await;
    let backup = fs::read_to_string(&path).unwrap();

    let key = second.key("other").await;
    assert!(second.ctl_error("restore backup").await.contains("is not empty"));
    let lines = Vec::from_iter(backup.lines());
    for (text, expected) in [
        (lines[..lines.len() - 1].join("\n"), "ends early"),
        ([&lines[..2], &lines[3..]].concat().join("\n"), "it should have"),
        (backup.replacen("\"llmgwBackup\":3", "\"llmgwBackup\":99", 1), "from a newer llmgw"),
        (backup.replacen("secrets", "?", 1), "a stored scope cannot be read"),
        ("orgs: {}\n".repeat(500_000), "not made by `llmgw ctl backup`"),
    ] {
        fs::write(second.files.path("bad"), text).unwrap();
        let error = second.ctl_error("restore bad --replace").await;
        assert!(error.contains(expected), "{error}");
    }
    assert_eq!(second.items("keys list").await.len(), 1);
    fs::write(&path, format!("\u{feff}{}", backup.replace('\n', "\r\n"))).unwrap();
    second.ctl("restore backup --replace").await;
    assert_matches_fixture(&second).await;
    second.until_status(&key, 401).await;
    second.ctl("keys revoke acme/=search/web/k").await;
    let again = second.run_ctl("restore backup --replace").await;
    assert!(String::from_utf8_lossy(&again.stderr).contains("the key acme/=search/web/k was revoked after the backup"));
}

#[tokio::test]
async fn a_store_from_a_newer_version_is_refused_untouched() {
    if !tools::are_installed(&["postgres"]) {
        return;
    }
    let postgres = Postgres::start().await;
    let files = tempfile::tempdir().unwrap();
    let path = files.path().join("store.db");
    fs::copy(tools::repository().join("tests/fixtures/9ce5d6a/controller-state/store.db"), &path).unwrap();
    execute(&format!("sqlite:{}", path.display()), "UPDATE llmgw_store SET version = 99").await;
    execute(&postgres.url, "CREATE TABLE llmgw_store (version BIGINT); INSERT INTO llmgw_store VALUES (99)").await;
    let before = fs::read(&path).unwrap();
    for settings in [format!("store: {{sqlitePath: {}}}", path.display()), postgres_settings(&postgres)] {
        let deployment = Deployment::new("", &settings);
        let mut command =
            deployment.llmgw(&["controller", "-f", "models.yaml", "--listen", "127.0.0.1:0", "--state-dir", "state"]);
        let mut controller = Process::spawn(command.args(["--admin-listen", "127.0.0.1:0"]));
        assert!(!controller.exit().await.success());
        controller.logged("version 99, from a newer llmgw").await;
    }
    assert!(fs::read(&path).unwrap() == before);
    execute(&postgres.url, "CREATE TABLE scopes ()").await;
}

#[tokio::test]
async fn traffic_survives_a_postgres_outage_and_two_controllers_see_each_others_changes() {
    if !tools::are_installed(&["postgres"]) {
        return;
    }
    let mut postgres = Postgres::start().await;
    let sim = Sim::start(FAST).await;
    let mut site = Site::start(&model("sim", &[sim.address], json!({})), &postgres_settings(&postgres), 1).await;
    let key = site.key("a/a/a/k").await;
    postgres.stop().await;
    site.restart_controller().await;
    Admin::of(site.controller.as_ref().unwrap()).await.until_metric("llmgw_store_up", &[], 0.0).await;
    assert_eq!(site.gateways[0].chat(&key, &chat(3, false)).await.status, 200);
    assert!(site.ctl_error("keys revoke a/a/a/k").await.contains("the store cannot be reached"));
    postgres.resume().await;
    site.settled().await;

    let second = Site::start("", &postgres_settings(&postgres), 0).await;
    assert_eq!(second.items("keys list").await[0]["spentToday"], site.items("keys list").await[0]["spentToday"]);
    assert_eq!(second.items("usage").await[0]["completionTokens"], 3);
    second.ctl("keys revoke a/a/a/k").await;
    site.until_status(&key, 401).await;
    assert_error(&site.gateways[0].chat(&key, &chat(3, false)).await, 401, "invalid_api_key");
}

#[tokio::test]
async fn expired_requests_are_deleted_and_their_totals_are_kept() {
    if !tools::are_installed(&["postgres"]) {
        return;
    }
    let postgres = Postgres::start().await;
    for store in [String::new(), postgres_settings(&postgres)] {
        let mut site = Site::start("", &(store.clone() + LONG_RETENTION), 0).await;
        site.ctl(&format!("restore {}", fixture("backup.jsonl").display())).await;
        let totals = site.items("usage --from 2026-01").await;
        assert!(!totals.is_empty() && !site.items("usage --requests").await.is_empty());
        fs::write(site.files.path("settings.yaml"), store + &LONG_RETENTION.replacen("200years", "1s", 1)).unwrap();
        site.controller.as_ref().unwrap().signal(Signal::TERM);
        site.restart_controller().await;
        until("the requests are gone", async || site.items("usage --requests").await.is_empty()).await;
        assert_eq!(site.items("usage --from 2026-01").await, totals);
    }
}

#[tokio::test]
async fn names_are_escaped_in_sql_queries_and_csv() {
    let sim = Sim::start(FAST).await;
    let site = Site::start(&model("sim", &[sim.address], json!({})), "", 1).await;
    let key = site.key("=SUM(1,2);@x/é~\"R&D\"~'--%/p/k").await;
    site.gateways[0].chat(&key, &chat(1, false)).await;
    site.settled().await;
    let csv = site.ctl("usage =SUM(1,2);@x/é~\"R&D\"~'--% -o csv").await;
    assert!(csv.starts_with('\u{feff}') && csv.contains("\r\n\"'=SUM(1,2);'@x/é \"\"R&D\"\" '--%\",1,"), "{csv}");
    assert!(site.ctl_error("usage %").await.contains("there is no org `%`"));
    site.ctl("orgs create %").await;
    assert_eq!((site.items("usage %").await.len(), site.items("audit %").await.len()), (0, 1));
    assert!(site.ctl_error("usage --from 2026-03-01T10:30").await.contains("whole hours"));
}

#[tokio::test]
async fn usage_is_buffered_while_the_store_refuses_writes_or_is_lost() {
    let sim = Sim::start(FAST).await;
    let mut site = Site::start(&model("sim", &[sim.address], json!({})), "", 1).await;
    let key = site.key("a/a/a/k").await;
    let file = site.files.path("controller-state/store.db");
    site.ctl("backup backup").await;
    let refuse = "CREATE TRIGGER full BEFORE INSERT ON usage_hourly BEGIN SELECT RAISE(ABORT, 'no room'); END";
    execute(&format!("sqlite:{}", file.display()), refuse).await;
    assert_eq!(site.gateways[0].chat(&key, &chat(3, false)).await.status, 200);
    Admin::of(site.controller.as_ref().unwrap()).await.until_metric("llmgw_store_up", &[], 0.0).await;

    site.controller = None;
    fs::remove_dir_all(site.files.path("controller-state")).unwrap();
    site.restart_controller().await;
    site.controller.as_ref().unwrap().logged("has been deleted or emptied").await;
    site.restart_picker(0, Signal::TERM).await;
    site.until_status(&key, 200).await;
    site.ctl("restore backup").await;
    site.settled().await;
    assert_eq!(site.items("usage").await[0]["completionTokens"], 3);
}

#[tokio::test]
async fn the_largest_teams_oldest_requests_are_deleted_first_when_there_are_too_many() {
    let mut site = Site::start("", &LONG_RETENTION.replace('}', ", maxRequests: 10}"), 0).await;
    site.ctl(&format!("restore {}", fixture("backup.jsonl").display())).await;
    let requests = site.items("usage --requests").await;
    let columns =
        "key_id, served_model, requests, failed, estimated, prompt_tokens, cached_tokens, completion_tokens, cost";
    let older = format!(
        "INSERT INTO usage_hourly SELECT at - 3600000, {columns} FROM usage_hourly;
         INSERT INTO usage_requests SELECT * FROM usage_requests;
         UPDATE usage_requests SET at = at - 3600000 WHERE rowid > {}",
        requests.len()
    );
    execute(&format!("sqlite:{}", site.files.path("controller-state/store.db").display()), &older).await;
    assert_eq!(site.items("usage --requests").await.len(), 14);
    site.restart_controller().await;
    until("the older hour is gone", async || site.items("usage --requests").await.len() < 14).await;
    let remaining = site.items("usage --requests").await;
    let (older, latest) = remaining.split_at(remaining.len() - requests.len());
    let is_of_small_team = |request: &serde_json::Value| request.to_string().contains("Équipe B");
    assert_eq!(latest, requests);
    assert!(!older.is_empty() && older.iter().all(is_of_small_team), "{older:?}");
}
