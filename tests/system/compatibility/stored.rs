//! Data that was stored by a release opens intact in every later version.

use std::{
    fs::{self, File},
    path::Path,
    time::SystemTime,
};

use llmgw_testkit::{Admin, Client, ConsoleClient, Deployment, Postgres, Process, Sim, Site, model, tools, until};
use serde_json::{Value, json};

use super::{RELEASES, Release};
use crate::{CHAT, FAST};

/// The retention is long enough that the recorded usage never expires.
const SETTINGS: &str = "console: {enabled: true}\nusage: {retention: 200years, hourlyRetention: 200years}\n";

/// Each copy is dated now, since a picker ignores saved routes and keys that look old.
fn copy(from: &Path, to: &Path) {
    if from.is_dir() {
        for entry in fs::read_dir(from).unwrap() {
            let name = entry.unwrap().file_name();
            copy(&from.join(&name), &to.join(&name));
        }
    } else {
        fs::create_dir_all(to.parent().unwrap()).unwrap();
        fs::copy(from, to).unwrap();
        File::open(to).unwrap().set_modified(SystemTime::now()).unwrap();
    }
}

/// Whether `found` matches `recorded`. A later version may report more fields, but must report the same rows.
fn covers(found: &Value, recorded: &Value) -> bool {
    match (found, recorded) {
        (Value::Object(found), Value::Object(recorded)) => {
            recorded.iter().all(|(name, value)| found.get(name).is_some_and(|found| covers(found, value)))
        }
        (Value::Array(found), Value::Array(recorded)) => {
            found.len() == recorded.len() && found.iter().zip(recorded).all(|(found, value)| covers(found, value))
        }
        _ => found == recorded,
    }
}

/// `reports` maps each command to the output of the release's `ctl`.
async fn assert_reports(site: &Site, reports: &Value) {
    for (command, recorded) in reports.as_object().unwrap() {
        let mut rows = site.items(command).await;
        rows.retain(|row| row["action"] != "store.restore");
        let found = Value::from(rows);
        assert!(covers(&found, recorded), "`ctl {command}` gives\n{found}\nbut the release gave\n{recorded}");
    }
}

/// Keys that worked still do, under the same limits, and the others are refused for the same reasons.
async fn assert_keys_get_recorded_responses(release: &Release, gateway: &Client) {
    let messages = json!([{"role": "user", "content": "word ".repeat(40)}]);
    let request = json!({"model": "default", "messages": messages, "max_tokens": 3}).to_string();
    for (name, key) in release.json("clients.json")["keys"].as_object().unwrap() {
        let headers = [("x-api-key", key["secret"].as_str().unwrap())];
        let response = gateway.post(CHAT, &headers, request.clone()).await.unwrap();
        let recorded = &key["answer"];
        assert_eq!(response.status, recorded["status"], "the key {name}: {}", response.text());
        assert_eq!(response.json()["error"]["code"], recorded["code"], "the key {name}");
        for (header, value) in recorded["headers"].as_object().into_iter().flatten() {
            assert_eq!(response.header(header), value, "{header} of the key {name}");
        }
    }
}

async fn assert_store_is_intact(release: &Release, site: &Site) {
    assert_reports(site, &release.json("reports.json")).await;

    let clients = release.json("clients.json");
    let gateway = &site.gateways[0].client;
    site.until_status(clients["keys"]["limited"]["secret"].as_str().unwrap(), 200).await;
    assert_keys_get_recorded_responses(release, gateway).await;
    for (email, password) in clients["passwords"].as_object().unwrap() {
        ConsoleClient::logged_in(gateway, email, password.as_str().unwrap()).await;
    }
}

/// The recorded Model's names and prices, over an engine of the test's own.
fn model_over(engine: &Sim) -> String {
    let spec = json!({"aliases": ["default"], "price": {"input": 2, "cachedInput": 1, "output": 5}});
    model("sim", &[engine.address], spec)
}

/// Returns settings that name a copy of the release's store in `directory`.
fn copy_store(release: &Release, directory: &Path) -> String {
    copy(&release.path("controller-state"), directory);
    format!("{SETTINGS}store: {{sqlitePath: '{}'}}", directory.join("store.db").display())
}

async fn assert_backup_is_restored(release: &Release, store_settings: &str) {
    let engine = Sim::start(FAST).await;
    let site = Site::start(&model_over(&engine), &format!("{SETTINGS}{store_settings}"), 1).await;
    copy(&release.path("backup.jsonl"), &site.files.path("backup.jsonl"));
    site.ctl("restore backup.jsonl").await;
    assert_store_is_intact(release, &site).await;
}

#[tokio::test]
async fn the_store_opens() {
    for release in RELEASES {
        let directory = tempfile::tempdir().unwrap();
        let engine = Sim::start(FAST).await;
        let site = Site::start(&model_over(&engine), &copy_store(release, directory.path()), 1).await;
        assert_store_is_intact(release, &site).await;
    }
}

#[tokio::test]
async fn the_backup_is_restored_into_sqlite() {
    for release in RELEASES {
        assert_backup_is_restored(release, "").await;
    }
}

#[tokio::test]
async fn the_backup_is_restored_into_postgres() {
    if !tools::are_installed(&["postgres"]) {
        return;
    }
    for release in RELEASES {
        let postgres = Postgres::start().await;
        assert_backup_is_restored(release, &format!("store: {{postgresUrl: '{}'}}", postgres.url)).await;
    }
}

/// Runs a picker on a copy of the release's journal, until the controller has acknowledged all of it.
async fn deliver_journal(release: &Release, site: &Site) {
    let recorded = release.path("picker-state/usage.journal");
    let journal = site.files.path("old-state/usage.journal");
    let size = |path: &Path| fs::metadata(path).unwrap().len();
    copy(&recorded, &journal);
    let picker = site.files.picker("old").await;
    until("the journal is emptied", async || size(&journal) < size(&recorded)).await;
    Admin::of(&picker).await.until_metric("llmgw_usage_pending", &[], 0.0).await;
}

#[tokio::test]
async fn the_journals_records_are_stored_exactly_once() {
    for release in RELEASES {
        let delivered = release.json("delivered.json");
        assert!(!covers(&release.json("reports.json"), &delivered), "the journal adds nothing");
        let directory = tempfile::tempdir().unwrap();
        let site = Site::start("", &copy_store(release, directory.path()), 0).await;

        deliver_journal(release, &site).await;
        assert_reports(&site, &delivered).await;

        // A second delivery simulates a lost acknowledgement.
        deliver_journal(release, &site).await;
        assert_reports(&site, &delivered).await;
    }
}

/// Stands for the engine that the release's agent left running.
struct SurvivingEngine {
    _engine: Sim,
    /// An agent takes this lock as the sign that the shim is running.
    _shim_lock: File,
}

impl SurvivingEngine {
    async fn start(files: &Deployment, replica: &Value) -> Self {
        let shard = files.path("agent-state/shards").join(replica["name"].as_str().unwrap());
        let shim_lock = File::create(shard.join("shim.pid")).unwrap();
        shim_lock.lock().unwrap();
        let address = replica["endpoint"].as_str().unwrap().parse().unwrap();
        Self { _engine: Sim::start_at(address, FAST).await, _shim_lock: shim_lock }
    }
}

async fn assert_picker_serves_alone(release: &Release, files: &Deployment) {
    let picker = files.picker("picker").await;
    let (_envoy, gateway) = files.envoy("picker").await;
    let admin = Admin::of(&picker).await;
    until("the picker is ready from its saved routes and keys", async || admin.is_ready().await).await;
    assert_keys_get_recorded_responses(release, &gateway).await;
}

/// No agent has reported yet, so all this comes from `fleet.json`.
async fn assert_controller_restored_checkpoint(site: &Site, fleet: &Value) {
    assert_reports(site, &json!({"get nodes": fleet["get nodes"], "get benchmarks": fleet["get benchmarks"]})).await;
    let replicas = site.items("get replicas").await;
    assert_eq!(replicas.len(), 1);
    for field in ["name", "model", "profile", "pool", "endpoint"] {
        assert_eq!(replicas[0][field], fleet["get replicas"][0][field]);
    }
}

async fn start_agent(files: &Deployment) -> Process {
    let controller = files.socket("controller");
    files.role(&["agent", "--state-dir", "agent-state", "--controller", &controller]).await
}

/// One test for all three roles, since their files name one address for the engine.
#[tokio::test]
async fn each_role_starts_from_its_state_directory() {
    for release in RELEASES {
        let files = Deployment::new(&release.text("models.yaml"), &release.text("settings.yaml"));
        for directory in ["controller-state", "picker-state", "agent-state"] {
            copy(&release.path(directory), &files.path(directory));
        }
        let fleet = release.json("fleet-reports.json");
        let _engine = SurvivingEngine::start(&files, &fleet["get replicas"][0]).await;

        assert_picker_serves_alone(release, &files).await;

        let site = Site { controller: Some(files.controller().await), files, gateways: Vec::new() };
        assert_controller_restored_checkpoint(&site, &fleet).await;

        let agent = start_agent(&site.files).await;
        Admin::of(&agent).await.until_metric("llmgw_agent_shards", &[r#"state="Ready""#], 1.0).await;
        until("the controller has the adopted replica as it was", async || {
            covers(&site.items("get replicas").await.into(), &fleet["get replicas"])
        })
        .await;
        assert_reports(&site, &fleet).await;
    }
}
