//! `ctl top` and `ctl doctor`.

use std::{
    fs::File,
    io::{Read, Write},
    process::Command,
    sync::Arc,
};

use llmgw_testkit::{Deployment, Site, model, tools, until};
use parking_lot::Mutex;
use rustix::{
    fs::{Mode, OFlags},
    process::Signal,
};

use super::*;

/// Runs `ctl doctor`. Returns the checks that are not ok, with message and advice, and whether it succeeded.
async fn failed_checks(site: &Site, flags: &str) -> (Vec<String>, bool) {
    let output = site.run_ctl(&format!("doctor -o json {flags}")).await;
    let found: Value = serde_json::from_slice(&output.stdout).unwrap();
    let failed_checks = found["items"].as_array().unwrap().iter().filter(|finding| finding["verdict"] != "ok");
    let line =
        |finding: &Value| ["check", "message", "advice"].map(|field| finding[field].as_str().unwrap()).join(" | ");
    (failed_checks.map(line).collect(), output.status.success())
}

async fn until_check_fails(site: &Site, check: &str, words: &str) {
    until(&format!("doctor's {check} says `{words}`"), async || {
        let (failed_checks, is_success) = failed_checks(site, "").await;
        !is_success && failed_checks.iter().any(|fault| fault.starts_with(check) && fault.contains(words))
    })
    .await;
}

#[tokio::test]
async fn doctor_reports_each_component_that_fails() {
    if !tools::are_installed(&["redis"]) {
        return;
    }
    let mock = Mock::start().await;
    let mut redis = Redis::start().await;
    let settings = redis_settings(&redis, "") + "routing: {scrapeInterval: 100ms}";
    let mut site = Site::start(&model("sim", &[mock.address], json!({})), &settings, 1).await;
    until("all is well", async || failed_checks(&site, "").await == (vec![], true)).await;
    assert!(site.ctl("doctor").await.contains("envoy          connected: 1."));
    let (wrong, is_success) =
        failed_checks(&site, &format!("--gateway {}", site.gateways[0].picker.address("admin").await)).await;
    assert!(!is_success && wrong[0].contains("Something else than the gateway"), "{wrong:?}");

    *mock.metrics.lock() = "vllm:num_requests_running 0\n".into();
    until_check_fails(&site, "metrics", "vllm:num_requests_waiting").await;
    std::fs::write(site.files.path("models.yaml"), "kind: [").unwrap();
    until_check_fails(&site, "models", "have a mistake").await;
    mock.health_status.store(503, std::sync::atomic::Ordering::Relaxed);
    until_check_fails(&site, "models", "sim (no engine can be used: sim/e0 (its health check fails))").await;
    assert_eq!(site.gateways[0].admin.metric("llmgw_model_usable", &[]).await, 0.0);
    redis.kill();
    until_check_fails(&site, "redis", "Check `redis.urls`").await;
    let mut agent =
        site.files.role(&["agent", "--state-dir", "agent", "--controller", &site.files.socket("controller")]).await;
    until("the agent is in", async || site.items("get nodes").await.len() == 1).await;
    agent.signal(Signal::KILL);
    agent.exit().await;
    until_check_fails(&site, "agents", "delete-node").await;
    site.gateways[0].envoy.signal(Signal::KILL);
    until_check_fails(&site, "envoy", "no Envoy is connected").await;
    site.gateways.clear();
    until_check_fails(&site, "gateways", "no picker is connected").await;
    site.controller.as_ref().unwrap().signal(Signal::KILL);
    until_check_fails(&site, "controller", "Check --server").await;
}

#[tokio::test]
async fn doctor_calls_the_gateway_and_warns_of_expiring_certificates() {
    let (_mock, gateway) = mock_behind_gateway("").await;
    let command = format!("doctor --gateway http://{}/v1/", gateway.address);
    until("all is well", async || gateway.ctl(&command).await.is_ok_and(|text| text.contains("answers 200 OK"))).await;

    let files = Deployment::new("", "tls: {ca: ca.pem, cert: server.pem, key: server-key.pem}");
    for words in ["init-ca", "issue-server 127.0.0.1 --days 20", "issue-client --picker p --days 3"] {
        let mut command = tools::llmgw_command();
        command.args(["ctl", "cert"]).args(words.split(' ')).current_dir(files.path(""));
        assert!(command.output().unwrap().status.success());
    }
    std::fs::write(files.path("p.yaml"), "tls: {ca: ca.pem, cert: picker-p.pem, key: picker-p-key.pem}").unwrap();
    let controller =
        files.role(&["controller", "-f", "models.yaml", "--state-dir", "c", "--listen", "127.0.0.1:0"]).await;
    let address = controller.address("listen").await.to_string();
    let picker = files.role(&["epp", "--controller", &address, "--listen", "127.0.0.1:0", "--config", "p.yaml"]).await;
    picker.logged("watching routes").await;
    let site = Site { files, controller: Some(controller), gateways: Vec::new() };
    let found = failed_checks(&site, "").await.0.join("\n");
    assert!(
        found.contains("ending soon: picker p (days left: ") && found.contains("; the controller's tls.cert (days"),
        "{found}"
    );
    std::fs::remove_file(site.files.path("ca.pem")).unwrap();
    until_check_fails(&site, "certificates", "unreadable: the controller's tls.ca").await;
}

/// Opens a pseudo-terminal. Returns the user's end and the program's end.
fn terminal() -> [File; 2] {
    use rustix::{pty, termios};
    let user_end = pty::openpt(pty::OpenptFlags::RDWR | pty::OpenptFlags::NOCTTY | pty::OpenptFlags::CLOEXEC).unwrap();
    pty::unlockpt(&user_end).unwrap();
    termios::tcsetwinsize(&user_end, termios::Winsize { ws_row: 30, ws_col: 120, ws_xpixel: 0, ws_ypixel: 0 }).unwrap();
    let flags = OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC;
    let program_end = rustix::fs::open(pty::ptsname(&user_end, Vec::new()).unwrap(), flags, Mode::empty()).unwrap();
    [user_end.into(), program_end.into()]
}

#[tokio::test]
async fn top_shows_queues_by_band_and_follows_the_fleet_in_a_terminal() {
    let mock = Mock::start().await;
    let resources = |name| model(name, &[mock.address], json!({"each": {"maxConcurrency": 1}}));
    let gateway = Gateway::up(&resources("sim"), "admission: {targetWaitingPerReplica: 0}").await;
    let _running = open(&gateway.client, CHAT, &[("x-llmgw-band", "platinum")], chat(1, false));
    let _held = mock.receive().await;
    let _queued = [(); 2].map(|()| open(&gateway.client, CHAT, &[("x-llmgw-band", "silver")], chat(1, false)));
    until("top shows the queue and the replica", async || {
        let words = Vec::from_iter(gateway.ctl("top").await.unwrap().split_whitespace().map(String::from)).join(" ");
        ["PLATINUM GOLD SILVER BRONZE", "sim 0 0 2 0", "sim/e0 Ready 1/1", "sim 100%"]
            .iter()
            .all(|row| words.contains(row))
    })
    .await;

    let [mut user_end, program_end] = terminal();
    let server = gateway.process.address("admin").await.to_string();
    // In a session of its own, so that it does not take the terminal of whoever runs the tests.
    let mut command = Command::new("setsid");
    command.arg("--ctty").arg(tools::llmgw()).args(["ctl", "--server", &server, "top", "--interval", "100ms"]);
    command
        .env("LLMGW_ADMIN_TOKEN", llmgw_testkit::ADMIN_TOKEN)
        .stdin(program_end.try_clone().unwrap())
        .stdout(program_end);
    let mut top = tokio::process::Command::from(command).kill_on_drop(true).spawn().unwrap();
    let drawn = Arc::new(Mutex::new(String::new()));
    let mut output = user_end.try_clone().unwrap();
    let screen = drawn.clone();
    std::thread::spawn(move || {
        let mut buffer = [0; 4096];
        while let Ok(length @ 1..) = output.read(&mut buffer) {
            screen.lock().push_str(&String::from_utf8_lossy(&buffer[..length]));
        }
    });
    until("it is drawn", async || drawn.lock().contains("sim/e0")).await;
    gateway.write_resources(&(resources("sim") + &resources("zzzzz")));
    until("the new model is drawn", async || drawn.lock().contains("zzzzz/e0")).await;
    user_end.write_all(b"\tjjq").unwrap();
    assert!(top.wait().await.unwrap().success());
    until("it has left the alternate screen", async || drawn.lock().contains("\x1b[?1049l")).await;
}
