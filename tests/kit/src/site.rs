//! A controller and several gateways, with auth on.

use std::{net::SocketAddr, process::Output};

use http::Method;
use rustix::process::Signal;
use serde_json::Value;

use crate::{Admin, Client, Deployment, HttpResponse, Process, until};

/// A controller and its gateways, each a process of its own.
pub struct Site {
    pub files: Deployment,
    pub controller: Option<Process>,
    pub gateways: Vec<SiteGateway>,
}

/// One gateway of a [`Site`]: an Envoy and its picker.
pub struct SiteGateway {
    pub picker: Process,
    pub admin: Admin,
    pub address: SocketAddr,
    pub client: Client,
    pub envoy: Process,
}

impl Site {
    /// Turns auth on, unless `settings` begin with their own `auth` section.
    pub async fn start(resources: &str, settings: &str, gateway_count: usize) -> Self {
        let auth = if settings.starts_with("auth:") { "" } else { "auth: {enabled: true}\n" };
        let files = Deployment::new(resources, &format!("{auth}{settings}"));
        let mut site = Self { controller: Some(files.controller().await), files, gateways: Vec::new() };
        for name in (0..gateway_count).map(picker_name) {
            let picker = site.files.picker(&name).await;
            let (envoy, address) = site.files.envoy_with(&name, &site.files.envoy_config(&name)).await;
            site.gateways.push(SiteGateway {
                admin: Admin::of(&picker).await,
                picker,
                address,
                client: Client::new(address),
                envoy,
            });
        }
        for gateway in &site.gateways {
            gateway.admin.until_metric("llmgw_live_pickers", &[], gateway_count as f64).await;
            gateway.until_serving().await;
        }
        site
    }

    pub async fn restart_controller(&mut self) {
        self.controller = None;
        self.controller = Some(self.files.controller().await);
    }

    pub async fn restart_picker(&mut self, index: usize, signal: Signal) {
        let gateway = &mut self.gateways[index];
        gateway.picker.signal(signal);
        gateway.picker.exit().await;
        gateway.picker = self.files.picker(&picker_name(index)).await;
        gateway.admin = Admin::of(&gateway.picker).await;
        gateway.until_serving().await;
    }

    /// Words are split at spaces, and a `~` in one stands for a space.
    pub async fn run_ctl(&self, line: &str) -> Output {
        let server = self.controller.as_ref().unwrap().address("admin").await.to_string();
        let mut command = crate::tools::llmgw_command();
        command.args(["ctl", "--server", &server]).args(line.split_whitespace().map(|word| word.replace('~', " ")));
        command.current_dir(self.files.path(""));
        tokio::task::spawn_blocking(move || command.output().unwrap()).await.unwrap()
    }

    pub async fn ctl(&self, line: &str) -> String {
        let output = self.run_ctl(line).await;
        assert!(output.status.success(), "ctl {line}: {}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    }

    pub async fn ctl_error(&self, line: &str) -> String {
        let output = self.run_ctl(line).await;
        assert!(!output.status.success(), "ctl {line} succeeded");
        String::from_utf8(output.stderr).unwrap()
    }

    pub async fn items(&self, line: &str) -> Vec<Value> {
        let output = self.ctl(&format!("{line} -o json")).await;
        let page: Value = serde_json::from_str(&output).unwrap();
        page["items"].as_array().unwrap().clone()
    }

    /// Creates a key, and waits until every picker has it, and with it every earlier change.
    pub async fn key(&self, path_and_flags: &str) -> String {
        let key = self.ctl(&format!("keys create -p {path_and_flags}")).await.trim().to_owned();
        self.until_status(&key, 200).await;
        key
    }

    pub async fn until_status(&self, key: &str, status: u16) {
        for gateway in &self.gateways {
            until(&format!("the key gets {status}"), async || gateway.get(key, "/me").await.status == status).await;
        }
    }

    /// Waits until no picker holds anything for a request, and all usage is stored.
    pub async fn settled(&self) {
        for gateway in &self.gateways {
            gateway.admin.settled().await;
            gateway.admin.until_metric("llmgw_reservations_open", &[], 0.0).await;
            gateway.admin.until_metric("llmgw_usage_pending", &[], 0.0).await;
        }
    }
}

fn picker_name(index: usize) -> String {
    format!("picker{index}")
}

impl SiteGateway {
    async fn until_serving(&self) {
        until("the gateway asks for a key", async || {
            self.client.get("/me").await.is_ok_and(|response| response.status == 401)
        })
        .await;
        until("the picker is ready", async || self.admin.is_ready().await).await;
    }

    pub async fn get(&self, key: &str, path: &str) -> HttpResponse {
        self.client.open(Method::GET, path, &[("x-api-key", key)], "").await.unwrap().finish().await.unwrap()
    }

    pub async fn chat(&self, key: &str, body: &Value) -> HttpResponse {
        let authorization = format!("Bearer {key}");
        self.client.post("/v1/chat/completions", &[("authorization", &authorization)], body.to_string()).await.unwrap()
    }
}
