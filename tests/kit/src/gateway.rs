//! Runs `llmgw up`, and queries a role's admin port.

use std::{fs, net::SocketAddr};

use http::Method;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{ADMIN_TOKEN, Client, HttpResponse, Process, managed, metric, tools, until};

/// A Model document. Each endpoint is `name/e0`, `name/e1` and so on. `extra` adds to the spec, or under `each` to every endpoint.
pub fn model(name: &str, engines: &[SocketAddr], mut extra: Value) -> String {
    let each = extra.as_object_mut().unwrap().remove("each").unwrap_or(json!({}));
    let endpoints = engines.iter().enumerate().map(|(index, address)| {
        let mut endpoint = each.clone();
        endpoint["url"] = format!("http://{address}").into();
        endpoint["name"] = format!("e{index}").into();
        endpoint
    });
    extra["endpoints"] = endpoints.collect();
    managed(name, extra)
}

/// A role's admin port.
pub struct Admin(pub Client);

impl Admin {
    pub async fn of(process: &Process) -> Self {
        Self(Client::new(process.address("admin").await))
    }

    pub async fn metric(&self, name: &str, labels: &[&str]) -> f64 {
        metric(&self.0.get("/metrics").await.unwrap().text(), name, labels)
    }

    pub async fn until_metric(&self, name: &str, labels: &[&str], expected: f64) {
        until(&format!("{name} {labels:?} is {expected}"), async || self.metric(name, labels).await == expected).await;
    }

    pub async fn is_ready(&self) -> bool {
        self.0.get("/readyz").await.unwrap().status == 200
    }

    /// `path` is below `/admin/v1/`.
    pub async fn api(&self, path: &str) -> HttpResponse {
        let path = format!("/admin/v1/{path}");
        let token = format!("Bearer {ADMIN_TOKEN}");
        self.0.open(Method::GET, &path, &[("authorization", &token)], "").await.unwrap().finish().await.unwrap()
    }

    /// `nodes`, `pools`, `models` or `replicas`.
    pub async fn list(&self, kind: &str) -> Vec<Value> {
        self.api(kind).await.json()["items"].as_array().unwrap().clone()
    }

    /// Waits until a model's generation has exactly its replicas, and `picker` has them too.
    pub(crate) async fn rolled_out(&self, name: &str, generation: u64, picker: &Self) -> Vec<Value> {
        let mut replicas = Vec::new();
        until(&format!("generation {generation} of {name} is ready"), async || {
            let Some(model) = self.list("models").await.into_iter().find(|model| model["name"] == name) else {
                return false;
            };
            replicas = self.list("replicas").await.into_iter().filter(|replica| replica["model"] == name).collect();
            let are_ready = replicas.iter().all(|replica| replica["state"] == "Ready");
            model["observedGeneration"] == generation
                && model["status"] == "Ready"
                && model["replicas"] == replicas.len()
                && are_ready
        })
        .await;
        for replica in &replicas {
            picker.until_routed(replica["name"].as_str().unwrap()).await;
        }
        replicas
    }

    async fn until_routed(&self, replica: &str) {
        let series = format!("llmgw_endpoint_inflight{{replica=\"{replica}\"}}");
        until("the picker has the replica", async || self.0.get("/metrics").await.unwrap().text().contains(&series))
            .await;
    }

    /// Waits until the picker holds nothing for any request.
    pub async fn settled(&self) {
        for name in [
            "llmgw_requests_open",
            "llmgw_endpoint_inflight",
            "llmgw_admission_queue_depth",
            "llmgw_admission_queued_bytes",
        ] {
            self.until_zero(name).await;
        }
    }

    /// A metric that does not exist would also add up to zero.
    pub(crate) async fn until_zero(&self, name: &str) {
        let page = self.0.get("/metrics").await.unwrap().text();
        let family = name.trim_end_matches("_total");
        assert!([name, family].iter().any(|name| page.contains(&format!("# TYPE {name} "))), "there is no {name}");
        self.until_metric(name, &[], 0.0).await;
    }
}

/// `llmgw up` with the real Envoy.
pub struct Gateway {
    pub process: Process,
    pub address: SocketAddr,
    pub client: Client,
    pub admin: Admin,
    directory: TempDir,
}

impl Gateway {
    pub async fn up(resources: &str, settings: &str) -> Self {
        let directory = tempfile::tempdir().unwrap();
        fs::write(directory.path().join("models.yaml"), resources).unwrap();
        fs::write(directory.path().join("settings.yaml"), settings).unwrap();
        let mut command = tools::llmgw_command();
        command.args([
            "up",
            "-f",
            "models.yaml",
            "--config",
            "settings.yaml",
            "--listen",
            "127.0.0.1:0",
            "--admin-listen",
            "127.0.0.1:0",
        ]);
        let process = Process::spawn(
            command
                .env("LLMGW_ENVOY", tools::envoy())
                .env("TMPDIR", directory.path())
                .env("XDG_STATE_HOME", directory.path())
                .current_dir(&directory),
        );
        let address = process.address("listen").await;
        Self { admin: Admin::of(&process).await, client: Client::new(address), address, process, directory }
    }

    /// A gateway with one model, `sim`.
    pub async fn over(engines: &[SocketAddr], settings: &str) -> Self {
        Self::up(&model("sim", engines, json!({})), settings).await
    }

    pub fn write_resources(&self, resources: &str) {
        fs::write(self.directory.path().join("models.yaml"), resources).unwrap();
    }

    /// Waits until a model's generation is served by exactly its replicas, and returns them.
    pub async fn settled(&self, model: &str, generation: u64) -> Vec<Value> {
        self.admin.rolled_out(model, generation, &self.admin).await
    }

    pub async fn ctl(&self, args: &str) -> Result<String, String> {
        crate::cluster::ctl(&self.process, args).await
    }

    pub async fn post(&self, path: &str, body: &Value) -> HttpResponse {
        self.client.post(path, &[], body.to_string()).await.unwrap()
    }

    /// The log line of the request that got this response.
    pub async fn record_of(&self, response: &HttpResponse) -> Value {
        self.process.logged(&format!(r#""request_id":"{}""#, response.header("x-request-id"))).await
    }
}
