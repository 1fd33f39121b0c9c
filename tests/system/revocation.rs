//! Revoked keys stay revoked through restores, store failures and restarts.

use std::{fs, io, process::Command};

use llmgw_testkit::{Process, Sim, Site, model, tools, until};
use rustix::process::Signal;

use super::*;

async fn site(settings: &str, gateways: usize) -> (Sim, Site) {
    let sim = Sim::start(FAST).await;
    let site = Site::start(&model("sim", &[sim.address], json!({})), settings, gateways).await;
    (sim, site)
}

/// Keys of which a backup is taken, before one is revoked and one is rotated.
struct Keys {
    kept: String,
    revoked: String,
    before_rotation: String,
    after_rotation: String,
}

impl Keys {
    async fn create(site: &Site, back_up: impl AsyncFnOnce()) -> Self {
        let kept = site.key("acme/t/p/kept").await;
        let revoked = site.key("acme/t/p/revoked").await;
        let before_rotation = site.key("acme/t/p/rotated").await;
        back_up().await;
        site.ctl("keys revoke acme/t/p/revoked").await;
        let after_rotation = site.ctl("keys rotate acme/t/p/rotated --overlap 0s").await.trim().into();
        Self { kept, revoked, before_rotation, after_rotation }
    }

    async fn backed_up(site: &Site) -> Self {
        Self::create(site, async || {
            site.ctl("backup saved.jsonl").await;
        })
        .await
    }

    async fn assert_current(&self, site: &Site) {
        for gateway in &site.gateways {
            let mut statuses = Vec::new();
            for key in [&self.kept, &self.revoked, &self.before_rotation, &self.after_rotation] {
                statuses.push(gateway.get(key, "/me").await.status);
            }
            assert_eq!(statuses, [200, 401, 401, 200]);
        }
    }
}

/// Runs a `ctl` command that must succeed, and returns its standard error.
async fn ctl_stderr(site: &Site, line: &str) -> String {
    let output = site.run_ctl(line).await;
    let stderr = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.success(), "{stderr}");
    stderr
}

async fn until_keys_are_current(site: &Site) {
    for gateway in &site.gateways {
        gateway.admin.until_metric("llmgw_keys_current", &[], 1.0).await;
    }
}

async fn replace_store(site: &mut Site, replace: impl FnOnce(&std::path::Path)) {
    site.controller = None;
    for gateway in &site.gateways {
        gateway.admin.until_metric("llmgw_keys_current", &[], 0.0).await;
    }
    replace(&site.files.path("controller-state"));
    site.restart_controller().await;
}

#[tokio::test]
async fn a_restore_keeps_revocations_and_rotations_unless_a_key_is_named() {
    let (_sim, site) = site("", 1).await;
    let keys = Keys::backed_up(&site).await;
    let stderr = ctl_stderr(&site, "restore saved.jsonl --replace").await;
    assert!(
        stderr.contains("p/revoked was revoked")
            && stderr.contains("p/rotated was rotated")
            && !stderr.contains("warning"),
        "{stderr}"
    );
    keys.assert_current(&site).await;

    assert!(site.ctl_error("restore saved.jsonl --replace --revive acme/t/p/typo").await.contains("backup has no key"));
    ctl_stderr(&site, "restore saved.jsonl --replace --revive acme/t/p/revoked").await;
    assert_eq!(site.gateways[0].get(&keys.revoked, "/me").await.status, 200);
    assert_eq!(site.gateways[0].get(&keys.before_rotation, "/me").await.status, 401);
}

#[tokio::test]
async fn a_lost_store_is_detected_and_a_restore_recovers_later_changes_from_the_gateways() {
    let (_sim, mut site) = site("", 1).await;
    let keys = Keys::backed_up(&site).await;
    let newer = site.key("acme/new/p/k").await;
    let losses: [fn(&std::path::Path); 2] =
        [|state| fs::write(state.join("store.db"), "").unwrap(), |state| fs::remove_dir_all(state).unwrap()];
    for lose in losses {
        replace_store(&mut site, lose).await;
        site.controller.as_ref().unwrap().logged("has been deleted or emptied").await;
        assert!(site.ctl_error("keys create fresh").await.contains("llmgw ctl restore"));
        assert!(String::from_utf8(site.run_ctl("doctor").await.stdout).unwrap().contains("deleted or emptied"));
        keys.assert_current(&site).await;
        assert_eq!(site.gateways[0].chat(&newer, &chat(1, false)).await.status, 200);

        ctl_stderr(&site, "restore saved.jsonl").await;
        until_keys_are_current(&site).await;
        keys.assert_current(&site).await;
        site.settled().await;
        assert_eq!(site.items("usage acme/new").await[0]["requests"], 1);
    }

    replace_store(&mut site, losses[1]).await;
    site.controller.as_ref().unwrap().logged("has been deleted or emptied").await;
    site.ctl("init-store").await;
    site.until_status(&keys.kept, 401).await;
    site.key("fresh").await;
}

#[tokio::test]
async fn a_restore_warns_when_no_gateway_has_later_changes() {
    let (_sim, mut site) = site("", 0).await;
    Keys::backed_up(&site).await;
    replace_store(&mut site, |state| fs::write(state.join("store.db"), "").unwrap()).await;
    assert!(site.ctl_error("keys list").await.contains("deleted or emptied"));
    assert!(
        ctl_stderr(&site, "restore saved.jsonl").await.contains("are as of the backup, whose last change is of 20")
    );
}

#[tokio::test]
async fn a_rolled_back_store_recovers_later_changes_from_a_gateway() {
    let (_sim, mut site) = site("", 1).await;
    let files = ["store.db", "store.db-wal"];
    let state = site.files.path("controller-state");
    let copies = site.files.path("");
    let copy = |from: &std::path::Path, to: &std::path::Path| {
        for name in files {
            fs::copy(from.join(name), to.join(name)).unwrap();
        }
    };
    let snapshot = async || {
        site.controller.as_ref().unwrap().signal(Signal::STOP);
        copy(&state, &copies);
        site.controller.as_ref().unwrap().signal(Signal::CONT);
    };
    let keys = Keys::create(&site, snapshot).await;
    replace_store(&mut site, |state| copy(&copies, state)).await;
    until_keys_are_current(&site).await;
    keys.assert_current(&site).await;
    assert_eq!(site.items("keys list").await.len(), 2);
}

#[tokio::test]
async fn a_revocation_names_the_gateways_that_have_not_confirmed_it() {
    let (_sim, mut site) = site("", 2).await;
    let first = site.key("first").await;
    let second = site.key("second").await;
    site.ctl("keys revoke first").await;
    assert_eq!(site.gateways[1].get(&first, "/me").await.status, 401);

    site.gateways[1].picker.signal(Signal::STOP);
    site.restart_controller().await;
    site.gateways[0].admin.until_metric("llmgw_live_pickers", &[], 1.0).await;
    let output = site.run_ctl("keys revoke second").await;
    let stderr = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.code() == Some(3) && stderr.contains("picker1") && !stderr.contains("picker0"), "{stderr}");
    assert_eq!(site.gateways[0].get(&second, "/me").await.status, 401);

    site.gateways[1].picker.signal(Signal::CONT);
    until("both have confirmed", async || {
        site.items("gateways list").await.iter().all(|gateway| gateway["hasConfirmed"] == true)
    })
    .await;
    site.gateways[1].picker.signal(Signal::KILL);
    let name = site.items("gateways list").await[1]["name"].as_str().unwrap().to_owned();
    until("it can be forgotten", async || site.run_ctl(&format!("gateways forget {name}")).await.status.success())
        .await;
    site.gateways[0].picker.signal(Signal::TERM);
    site.gateways[0].picker.exit().await;
    site.ctl("keys create third").await;
    assert!(ctl_stderr(&site, "keys revoke third").await.contains("picker0 is stopped"));
}

#[tokio::test]
async fn a_revocation_works_when_the_disk_is_full_and_outlasts_a_restart() {
    let (_sim, mut site) = site("", 1).await;
    let first = site.key("first").await;
    let second = site.key("second").await;
    for (name, key, restarts) in [("first", &first, false), ("second", &second, true)] {
        site.controller.as_ref().unwrap().set_disk_full(true);
        site.ctl_error("keys create other").await;
        assert!(ctl_stderr(&site, &format!("keys revoke {name}")).await.contains("the store cannot be written to"));
        assert_eq!(site.gateways[0].get(key, "/me").await.status, 401);
        if !restarts {
            site.controller.as_ref().unwrap().set_disk_full(false);
            site.controller.as_ref().unwrap().logged("the store can be written to again").await;
        }
        replace_store(&mut site, |_| {}).await;
        until_keys_are_current(&site).await;
        assert_eq!(site.gateways[0].get(key, "/me").await.status, 401);
    }
    assert!(site.items("keys list").await.is_empty());
}

#[tokio::test]
async fn revocations_are_stored_on_a_file_system_that_is_full() {
    if !tools::can_mount() {
        return;
    }
    let (_sim, mut site) = site("", 0).await;
    let script = r#"mount -t tmpfs -o size=8m disk controller-state && exec "$@""#;
    let mut command = Command::new("unshare");
    command.args(["--map-root-user", "--mount", "sh", "-c", script, "sh"]).arg(tools::llmgw());
    command.args("controller -f models.yaml --config settings.yaml --state-dir controller-state".split(' '));
    command.args(["--listen", &site.files.socket("controller"), "--console-listen", &site.files.socket("console")]);
    command.args(["--admin-listen", "127.0.0.1:0"]).env("LLMGW_ADMIN_TOKEN", llmgw_testkit::ADMIN_TOKEN);
    site.controller = None;
    let controller = site.controller.insert(Process::spawn(command.current_dir(site.files.path(""))));
    let disk = std::path::PathBuf::from(format!("/proc/{}/cwd/controller-state", controller.id()));
    for name in ["first", "second", "third"] {
        site.key(name).await;
    }
    until("room is set aside", async || disk.join("store.db.reserve").exists()).await;

    let mut filler = fs::File::create(disk.join("filler")).unwrap();
    for name in ["first", "second", "third"] {
        assert_eq!(io::copy(&mut io::repeat(1), &mut filler).unwrap_err().kind(), io::ErrorKind::StorageFull);
        site.ctl_error("keys create other").await;
        assert!(!ctl_stderr(&site, &format!("keys revoke {name}")).await.contains("warning"));
    }
    assert_eq!(site.items("audit").await.iter().filter(|entry| entry["action"] == "key.revoke").count(), 3);
}

#[tokio::test]
async fn a_revocation_names_a_gateway_that_has_only_ever_reached_redis() {
    if !tools::are_installed(&["redis"]) {
        return;
    }
    let redis = Redis::start().await;
    let (_sim, site) = site(&redis_settings(&redis, ""), 1).await;
    site.key("first").await;
    // The first gateway keeps its connections.
    fs::remove_file(site.files.path("controller")).unwrap();
    let _cut_off = site.files.picker("latecomer").await;
    until("the controller knows of it", async || site.items("gateways list").await.len() == 2).await;
    let output = site.run_ctl("keys revoke first").await;
    let stderr = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.code() == Some(3) && stderr.contains("latecomer"), "{stderr}");
}

#[tokio::test]
async fn recovery_from_a_stale_gateway_does_not_hide_a_revocation_known_to_another() {
    let (_sim, mut site) = site("", 2).await;
    site.key("k").await;
    site.ctl("backup saved.jsonl").await;
    let rotated = site.ctl("keys rotate k --overlap 0s").await.trim().to_owned();
    site.gateways[0].picker.signal(Signal::STOP);
    site.restart_controller().await;
    site.gateways[1].admin.until_metric("llmgw_live_pickers", &[], 1.0).await;
    assert_eq!(site.run_ctl("keys revoke k").await.status.code(), Some(3));

    site.gateways[1].picker.signal(Signal::STOP);
    site.controller = None;
    fs::remove_dir_all(site.files.path("controller-state")).unwrap();
    site.gateways[0].picker.signal(Signal::CONT);
    site.restart_controller().await;
    site.controller.as_ref().unwrap().logged("has been deleted or emptied").await;
    assert!(ctl_stderr(&site, "restore saved.jsonl").await.contains("All sessions have ended"));
    site.gateways[1].picker.signal(Signal::CONT);
    site.until_status(&rotated, 401).await;
}
