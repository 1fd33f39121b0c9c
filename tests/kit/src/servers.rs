//! A real Redis and a real PostgreSQL, for one test each.

use std::{
    collections::BTreeSet,
    fs,
    net::{IpAddr, TcpListener},
    path::PathBuf,
    process::Command,
    sync::atomic::{AtomicU32, Ordering},
    time::Duration,
};

use redis::FromRedisValue;
use rustix::process::Signal;
use tempfile::TempDir;

use crate::{Process, tools, until};

/// A free port below the ephemeral range, so that it is still free when its server restarts.
fn spare_port() -> u16 {
    static TAKEN: AtomicU32 = AtomicU32::new(0);
    let next = || (12_000 + (std::process::id() * 101 + TAKEN.fetch_add(1, Ordering::Relaxed)) % 4000) as u16;
    std::iter::repeat_with(next).take(4000).find(|port| TcpListener::bind(("127.0.0.1", *port)).is_ok()).unwrap()
}

/// A Redis server, which is killed on drop.
pub struct Redis {
    pub port: u16,
    process: Option<Process>,
    flags: &'static [&'static str],
    directory: TempDir,
}

impl Redis {
    pub async fn start() -> Self {
        Self::configured("").await
    }

    /// In `config`, `PORT` stands for its port.
    pub async fn configured(config: &str) -> Self {
        Self::launch(config, &[]).await
    }

    /// Starts a sentinel that monitors `primary` as `mymaster`.
    pub async fn sentinel(primary: &Self, extra: &str) -> Self {
        let config = format!(
            "sentinel monitor mymaster 127.0.0.1 {} 1\nsentinel down-after-milliseconds mymaster 1000\n",
            primary.port
        );
        Self::launch(&format!("{config}sentinel failover-timeout mymaster 5000\n{extra}"), &["--sentinel"]).await
    }

    /// Starts a Redis Cluster of primaries that share the slots evenly.
    pub async fn cluster(shards: usize) -> Vec<Self> {
        let mut nodes: Vec<Self> = Vec::new();
        for shard in 0..shards {
            let bus = spare_port();
            let node = Self::configured(&format!("cluster-enabled yes\ncluster-port {bus}")).await;
            node.ask::<()>(&format!("CLUSTER SET-CONFIG-EPOCH {}", shard + 1));
            node.ask::<()>(&format!(
                "CLUSTER ADDSLOTSRANGE {} {}",
                16384 * shard / shards,
                16384 * (shard + 1) / shards - 1
            ));
            for other in &nodes {
                other.ask::<()>(&format!("CLUSTER MEET 127.0.0.1 {} {bus}", node.port));
            }
            nodes.push(node);
        }
        let is_whole = |node: &Self| node.ask::<String>("CLUSTER INFO").contains("cluster_state:ok");
        until("the cluster is whole", async || nodes.iter().all(is_whole)).await;
        nodes
    }

    async fn launch(config: &str, flags: &'static [&'static str]) -> Self {
        let directory = tempfile::tempdir().unwrap();
        let port = spare_port();
        let config =
            format!("bind 127.0.0.1\nport PORT\nlogfile /dev/stderr\n{config}\n").replace("PORT", &port.to_string());
        fs::write(directory.path().join("redis.conf"), config).unwrap();
        let mut redis = Self { port, process: None, flags, directory };
        redis.restart().await;
        redis
    }

    /// Restarts the server with its last snapshot. It has none unless it was told to save one.
    pub async fn restart(&mut self) {
        self.kill();
        let mut command = Command::new(tools::path("redis/bin/redis-server"));
        let process = Process::spawn(command.arg("redis.conf").args(self.flags).current_dir(&self.directory));
        process.logged(if self.flags.is_empty() { "Ready to accept" } else { "+monitor" }).await;
        self.process = Some(process);
    }

    pub fn kill(&mut self) {
        self.process = None;
    }

    pub fn signal(&self, signal: Signal) {
        self.process.as_ref().unwrap().signal(signal);
    }

    pub fn log(&self) -> String {
        self.process.as_ref().unwrap().log()
    }

    pub fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port)
    }

    pub fn ask<T: FromRedisValue>(&self, line: &str) -> T {
        let mut connection =
            redis::Client::open(self.url()).unwrap().get_connection_with_timeout(Duration::from_secs(30)).unwrap();
        let (name, args) = line.split_once(' ').unwrap_or((line, ""));
        redis::cmd(name).arg(Vec::from_iter(args.split_whitespace())).query(&mut connection).unwrap()
    }

    pub fn leases(&self) -> usize {
        self.lease_sets().len()
    }

    /// The name of each lease at any level, including those that have expired but are not yet removed.
    pub fn lease_names(&self) -> BTreeSet<String> {
        self.lease_sets().iter().flat_map(|set| self.ask::<Vec<String>>(&format!("ZRANGE {set} 0 -1"))).collect()
    }

    fn lease_sets(&self) -> Vec<String> {
        self.ask("KEYS *:leases")
    }
}

/// A PostgreSQL server, which is stopped on drop.
pub struct Postgres {
    pub url: String,
    process: Option<Process>,
    address: (IpAddr, u16),
    directory: TempDir,
}

impl Postgres {
    pub async fn start() -> Self {
        Self::start_at([127, 0, 0, 1].into()).await
    }

    pub async fn start_at(ip: IpAddr) -> Self {
        let directory = tempfile::tempdir().unwrap();
        let port = spare_port();
        let password = directory.path().file_name().unwrap().to_str().unwrap().trim_start_matches('.').to_owned();
        fs::write(directory.path().join("password"), &password).unwrap();
        let mut initdb = unprivileged("initdb");
        initdb.args([
            "-D",
            "data",
            "-U",
            "llmgw",
            "-E",
            "UTF8",
            "--no-locale",
            "--no-sync",
            "-A",
            "scram-sha-256",
            "--pwfile=password",
        ]);
        let made = initdb.current_dir(&directory).output().unwrap();
        assert!(made.status.success(), "{}", String::from_utf8_lossy(&made.stderr));
        fs::write(directory.path().join("data/pg_hba.conf"), "host all all all scram-sha-256\n").unwrap();
        let url = format!("postgres://llmgw:{password}@{ip}:{port}/postgres");
        let mut postgres = Self { url, process: None, address: (ip, port), directory };
        postgres.resume().await;
        postgres
    }

    pub async fn resume(&mut self) {
        let mut command = unprivileged("postgres");
        command.args(["-D", "data", "-k", "", "-h", &self.address.0.to_string(), "-p", &self.address.1.to_string()]);
        let process = self.process.insert(Process::spawn(command.current_dir(&self.directory)));
        process.logged("ready to accept connections").await;
    }

    pub async fn stop(&mut self) {
        let mut process = self.process.take().unwrap();
        process.signal(Signal::INT);
        process.exit().await;
    }
}

/// Killing it would leave its children and its shared memory behind.
impl Drop for Postgres {
    fn drop(&mut self) {
        if self.process.is_some() {
            let _ = unprivileged("pg_ctl")
                .args(["stop", "-D", "data", "-m", "immediate"])
                .current_dir(&self.directory)
                .output();
        }
    }
}

/// PostgreSQL refuses to run as root, so root gives it a user namespace in which it is someone else.
fn unprivileged(program: &str) -> Command {
    let path: PathBuf = tools::path("postgres/bin").join(program);
    if !rustix::process::geteuid().is_root() {
        return Command::new(path);
    }
    let mut command = Command::new("unshare");
    command.args(["--user", "--map-user=65534"]).arg(path);
    command
}
