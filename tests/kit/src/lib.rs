//! Starts gateways and engines for the system tests and the benchmarks. Everything stays on loopback.
//!
//! Begin with [`Gateway`], which runs `llmgw up` in front of a [`Sim`] or [`Mock`] engine. [`Site`] runs several
//! gateways with auth on, and [`Cluster`] runs agents too. The `virtual_*` modules drive the real cores on a virtual
//! clock, without processes. [`chaos`] injects faults under traffic.

#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic, reason = "a panic is how a test fails")]

pub mod chaos;
mod cluster;
mod console_client;
mod deployment;
mod engines;
pub mod flood;
mod gateway;
pub mod hostile;
mod idle_agents;
mod issuer;
mod origin;
mod process;
mod servers;
mod site;
mod tls_proxy;
pub mod tools;
mod traffic;
pub mod virtual_agents;
pub mod virtual_cluster;
pub mod virtual_day;
pub mod virtual_fleet;
pub mod workload;

use std::time::{Duration, Instant};

pub use cluster::{Cluster, kill, marked_processes, own_address};
pub use console_client::ConsoleClient;
pub use deployment::Deployment;
pub use engines::{Mock, Received, ScriptedStream, Sim};
pub use gateway::{Admin, Gateway, model};
pub use idle_agents::IdleAgents;
pub use issuer::{SigningKey, TokenIssuer};
pub use llmgw_load::client::{Client, HttpResponse};
pub use origin::{Fault, Origin};
pub use process::{Process, mebibytes};
pub use servers::{Postgres, Redis};
pub use site::{Site, SiteGateway};
pub use tls_proxy::TlsProxy;
pub use traffic::{Sent, Traffic};

/// The limit of every wait. It is long enough for a loaded machine, and no passing test reaches it.
pub const WAIT_TIMEOUT: Duration = Duration::from_secs(90);

/// The admin token of every process that the kit starts.
pub const ADMIN_TOKEN: &str = "token-of-the-tests";

/// A Model document.
pub fn managed(name: &str, spec: serde_json::Value) -> String {
    resource("Model", name, spec)
}

pub fn resource(kind: &str, name: &str, spec: serde_json::Value) -> String {
    let document =
        serde_json::json!({"apiVersion": "llmgw.dev/v1alpha1", "kind": kind, "metadata": {"name": name}, "spec": spec});
    format!("---\n{document}\n")
}

/// Polls until `condition` holds.
pub async fn until(what: &str, mut condition: impl AsyncFnMut() -> bool) {
    let started = Instant::now();
    while !condition().await {
        assert!(started.elapsed() < WAIT_TIMEOUT, "gave up waiting until {what}");
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}

/// The sum of the series in `page` that have this name and contain every one of `labels`.
pub fn metric(page: &str, name: &str, labels: &[&str]) -> f64 {
    let series = page.lines().filter(|line| line.strip_prefix(name).is_some_and(|rest| rest.starts_with(['{', ' '])));
    let chosen = series.filter(|line| labels.iter().all(|label| line.contains(label)));
    chosen.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap()).sum()
}

/// Thousands of connections need more descriptors than the usual soft limit.
pub fn raise_open_file_limit() {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).unwrap();
}
