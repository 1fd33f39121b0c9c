//! Usage, keys and Models survive damaged files, full disks and killed processes.

use std::fs;

use llmgw_testkit::{Admin, Process, Sim, Site, model, tools, until};
use rustix::process::Signal;

use super::*;

async fn site_with_key(engine: std::net::SocketAddr, settings: &str, gateways: usize) -> (Site, String) {
    let site = Site::start(&model("sim", &[engine], json!({})), settings, gateways).await;
    let key = site.key("acme/t/p/k --monthly-budget 1000").await;
    (site, key)
}

async fn serve_without_controller(site: &mut Site, key: &str, requests: usize) {
    site.controller = None;
    for _ in 0..requests {
        assert_eq!(site.gateways[0].chat(key, &chat(1, false)).await.status, 200);
    }
}

async fn stop_picker(site: &mut Site, signal: Signal) {
    site.gateways[0].picker.signal(signal);
    site.gateways[0].picker.exit().await;
}

async fn start_picker(site: &mut Site) {
    site.gateways[0].picker = site.files.picker("picker0").await;
    site.gateways[0].admin = Admin::of(&site.gateways[0].picker).await;
}

async fn stored_total(site: &Site, count: &str) -> u64 {
    site.items("usage").await.first().and_then(|sums| sums[count].as_u64()).unwrap_or(0)
}

#[tokio::test]
async fn a_flipped_bit_in_the_journal_loses_only_one_record() {
    let sim = Sim::start(FAST).await;
    let (mut site, key) = site_with_key(sim.address, "usage: {flushTimeout: 1s}", 1).await;
    serve_without_controller(&mut site, &key, 30).await;
    stop_picker(&mut site, Signal::TERM).await;
    let path = site.files.path("picker0-state/usage.journal");
    let mut journal = fs::read(&path).unwrap();
    journal[40] ^= 1;
    fs::write(&path, journal).unwrap();

    site.restart_controller().await;
    start_picker(&mut site).await;
    site.settled().await;
    assert_eq!(stored_total(&site, "requests").await, 29);
    let set_aside = fs::metadata(path.with_extension("journal.damaged")).unwrap().len();
    assert_eq!(site.gateways[0].admin.metric("llmgw_usage_damaged_bytes_total", &[]).await, set_aside as f64);
}

#[tokio::test]
async fn a_gateways_full_disk_is_visible_and_loses_no_usage() {
    let sim = Sim::start(FAST).await;
    let (mut site, key) = site_with_key(sim.address, "", 1).await;
    site.gateways[0].picker.set_disk_full(true);
    serve_without_controller(&mut site, &key, 30).await;
    site.gateways[0].admin.until_metric("llmgw_usage_journal_failing", &[], 1.0).await;
    site.restart_controller().await;
    site.settled().await;
    assert_eq!(stored_total(&site, "requests").await, 30);
    let doctor = async || String::from_utf8(site.run_ctl("doctor").await.stdout).unwrap();
    until("the doctor sees it", async || doctor().await.contains("usage journal cannot be written")).await;
}

#[tokio::test]
async fn usage_in_memory_is_written_when_the_disk_has_room_again() {
    let sim = Sim::start(FAST).await;
    let (mut site, key) = site_with_key(sim.address, "", 1).await;
    site.gateways[0].picker.set_disk_full(true);
    serve_without_controller(&mut site, &key, 1).await;
    site.gateways[0].admin.until_metric("llmgw_usage_journal_failing", &[], 1.0).await;
    site.gateways[0].picker.set_disk_full(false);
    site.gateways[0].admin.until_metric("llmgw_usage_journal_failing", &[], 0.0).await;
    stop_picker(&mut site, Signal::KILL).await;
    site.restart_controller().await;
    start_picker(&mut site).await;
    until("it is stored", async || stored_total(&site, "requests").await == 1).await;
}

#[tokio::test]
async fn a_finished_stream_is_charged_once_and_one_on_a_killed_gateway_is_charged_its_partial_usage() {
    let mock = Mock::start().await;
    let (mut site, key) = site_with_key(mock.address, "", 1).await;
    let mut streams = Vec::new();
    for _ in 0..2 {
        let opened = open(&site.gateways[0].client, CHAT, &[("x-api-key", &key)], chat(100, true));
        let stream = mock.receive().await.begin(EVENTS);
        stream.send(TOKEN.repeat(10));
        streams.push((stream, opened.await.unwrap()));
    }
    until("both are in the store", async || stored_total(&site, "completionTokens").await == 20).await;

    let (ending, response) = streams.remove(0);
    ending.send(format!(
        "data: {}\n\n{DONE}",
        json!({"choices": [], "usage": {"prompt_tokens": 5, "completion_tokens": 15}})
    ));
    drop(ending);
    response.finish().await.unwrap();
    until("its record is replaced", async || stored_total(&site, "completionTokens").await == 25).await;
    let spent = site.gateways[0].get(&key, "/me").await.json()["levels"]["key"]["month"]["spent"].clone();
    assert_eq!(spent, "0.00002", "the open stream has its reservation, and is no spend yet");

    stop_picker(&mut site, Signal::KILL).await;
    let mut statuses =
        Vec::from_iter(site.items("usage --requests").await.iter().map(|record| record["status"].as_u64().unwrap()));
    statuses.sort_unstable();
    assert_eq!((statuses, stored_total(&site, "requests").await), (vec![102, 200], 2));
}

#[tokio::test]
async fn a_gateway_and_its_disk_can_be_replaced_while_the_controller_is_down() {
    if !tools::are_installed(&["redis"]) {
        return;
    }
    let sim = Sim::start(FAST).await;
    let redis = Redis::start().await;
    let settings = redis_settings(&redis, "") + "usage: {flushTimeout: 2s}";
    let (mut site, key) = site_with_key(sim.address, &settings, 1).await;
    let revoked = site.key("revoked").await;
    site.ctl("keys revoke revoked").await;
    let version_at = |key: String| redis.ask::<String>(&format!("HGET {key} version"));
    let version = || redis.ask::<Vec<String>>("KEYS llmgw:*:keys").pop().map(version_at);
    let is_third = |version: String| version.starts_with(&format!("{:020}.", 3));
    until("Redis has the third change", async || version().is_some_and(is_third)).await;

    for _ in 0..2 {
        serve_without_controller(&mut site, &key, 20).await;
        stop_picker(&mut site, Signal::TERM).await;
        fs::remove_dir_all(site.files.path("picker0-state")).unwrap();
        start_picker(&mut site).await;
        site.until_status(&key, 200).await;
        site.until_status(&revoked, 401).await;
    }
    site.restart_controller().await;
    until("all usage is stored", async || stored_total(&site, "requests").await == 40).await;
}

#[tokio::test]
async fn a_half_written_models_file_removes_no_model() {
    let sim = Sim::start(FAST).await;
    let other = Sim::start("--model other").await;
    let first = model("other", &[other.address], json!({}));
    let whole = first.clone() + &model("sim", &[sim.address], json!({}));
    let gateway = Gateway::up(&whole, "").await;
    gateway.write_resources(&first);
    gateway.process.logged("waiting in case they are half written").await;
    assert_eq!(gateway.post(CHAT, &chat(1, false)).await.status, 200);
    gateway.write_resources(&(whole + &model("third", &[other.address], json!({}))));
    assert_eq!(gateway.process.logged("resources reloaded").await["models"], 3);
}

#[tokio::test]
async fn check_refuses_an_empty_file_however_it_was_saved() {
    let file = tempfile::NamedTempFile::new().unwrap();
    for (content, is_valid) in [(&b""[..], false), (b"\r\n", false), (b"\xff\xfe", false), (b"# none\n", true)] {
        fs::write(&file, content).unwrap();
        let mut check = Process::llmgw(&["check", "-f", file.path().to_str().unwrap()]);
        assert_eq!(check.exit().await.success(), is_valid, "{content:?}");
    }
}

#[tokio::test]
async fn routes_are_applied_while_the_disk_that_saves_them_hangs() {
    let sim = Sim::start(FAST).await;
    let (site, key) = site_with_key(sim.address, "", 1).await;
    // Opening a pipe that nobody reads never returns.
    let temporary_file = site.files.path("picker0-state/routes.tmp");
    let make_pipe = async || std::process::Command::new("mkfifo").arg(&temporary_file).status().unwrap().success();
    until("the draft's name is free", make_pipe).await;
    let mut resources = model("sim", &[sim.address], json!({}));
    for name in ["second", "third"] {
        resources += &model(name, &[sim.address], json!({}));
        fs::write(site.files.path("models.yaml"), &resources).unwrap();
        until("it is routed", async || site.gateways[0].get(&key, "/v1/models").await.text().contains(name)).await;
    }
}
