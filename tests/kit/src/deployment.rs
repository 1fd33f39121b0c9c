//! Starts llmgw's roles and Envoy as separate processes in a temporary directory.

use std::{fs, net::SocketAddr, path::PathBuf, process::Command};

use serde_json::Value;
use tempfile::TempDir;

use crate::{Client, Process, tools, until};

/// Files and sockets for roles that run as separate processes.
pub struct Deployment {
    directory: TempDir,
}

impl Deployment {
    pub fn new(resources: &str, settings: &str) -> Self {
        let deployment = Self { directory: tempfile::tempdir().unwrap() };
        fs::write(deployment.path("models.yaml"), resources).unwrap();
        fs::write(deployment.path("settings.yaml"), settings).unwrap();
        deployment
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    pub fn socket(&self, name: &str) -> String {
        format!("unix:{}", self.path(name).display())
    }

    pub async fn controller(&self) -> Process {
        self.role(&[
            "controller",
            "-f",
            "models.yaml",
            "--listen",
            &self.socket("controller"),
            "--state-dir",
            "controller-state",
            "--console-listen",
            &self.socket("console"),
        ])
        .await
    }

    pub async fn picker(&self, name: &str) -> Process {
        let state = format!("{name}-state");
        self.role(&[
            "epp",
            "--controller",
            &self.socket("controller"),
            "--listen",
            &self.socket(name),
            "--state-dir",
            &state,
        ])
        .await
    }

    /// What `llmgw envoy-config` prints for the picker of this name.
    pub fn envoy_config(&self, picker: &str) -> Value {
        let mut command = self.llmgw(&["envoy-config", "--listen", "127.0.0.1:0", "--envoy-admin", "127.0.0.1:0"]);
        command.args(["--picker", &self.socket(picker), "--console", &self.socket("console")]);
        serde_json::from_slice(&command.output().unwrap().stdout).unwrap()
    }

    pub async fn envoy(&self, picker: &str) -> (Process, Client) {
        let (envoy, address) = self.envoy_with(picker, &self.envoy_config(picker)).await;
        (envoy, Client::new(address))
    }

    /// Starts Envoy with one worker, as `llmgw up` has on a small machine.
    pub async fn envoy_with(&self, name: &str, config: &Value) -> (Process, SocketAddr) {
        let [config_path, admin_path] = ["json", "admin"].map(|extension| self.path(name).with_extension(extension));
        fs::write(&config_path, config.to_string()).unwrap();
        let _ = fs::remove_file(&admin_path);
        let mut command = Command::new(tools::envoy());
        command.args(["--concurrency", "1", "--disable-hot-restart", "--log-level", "error", "-c"]).arg(config_path);
        let envoy = Process::spawn(command.arg("--admin-address-path").arg(&admin_path));
        let admin_address = || fs::read_to_string(&admin_path).ok()?.parse::<SocketAddr>().ok();
        until("Envoy has an admin port", async || admin_address().is_some()).await;
        let admin = Client::new(admin_address().unwrap());
        until("Envoy is ready", async || admin.get("/ready").await.is_ok_and(|response| response.status == 200)).await;
        let listeners = admin.get("/listeners").await.unwrap().text();
        (envoy, listeners.trim().split_once("::").unwrap().1.parse().unwrap())
    }

    pub async fn role(&self, args: &[&str]) -> Process {
        let process = Process::spawn(self.llmgw(args).args(["--admin-listen", "127.0.0.1:0"]));
        process.address("admin").await;
        process
    }

    pub fn llmgw(&self, args: &[&str]) -> Command {
        let mut command = tools::llmgw_command();
        command.args(args).current_dir(&self.directory).env("XDG_STATE_HOME", self.directory.path());
        if !args.contains(&"--config") {
            command.args(["--config", "settings.yaml"]);
        }
        command
    }
}
