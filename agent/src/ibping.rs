//! Asks, with `ibping`, whether other nodes that claim a fabric can be reached over it. It also answers them.

use std::{collections::BTreeMap, process::Stdio, time::Duration};

use llmgw_fleet::{LinkLayer, Ping, PingTarget, Port};
use tokio::{
    process::{Child, Command},
    sync::watch,
    time::{sleep, timeout},
};
use tracing::info;

/// Wraps the `ibping` server so that it exits when its stdin closes, which happens however the agent exits.
const SERVER_WRAPPER: &str =
    r#"exec 3<&0; "$@" & server=$!; (read -r _ <&3; kill $server) & guard=$!; wait $server; kill $guard"#;
/// A server that cannot open its port has said so by then.
const STARTUP_GRACE: Duration = Duration::from_millis(500);
const PING_TIMEOUT: Duration = Duration::from_secs(20);
const HEALTHY_INTERVAL: Duration = Duration::from_secs(300);
const RETRY_INTERVAL: Duration = Duration::from_secs(15);

pub(crate) struct Pinger {
    command: Vec<String>,
    /// The GUIDs of the node's usable ports, by port name.
    ports: watch::Sender<BTreeMap<String, String>>,
    pub(crate) targets: watch::Sender<Vec<PingTarget>>,
    /// `None` unless every port has its server.
    pub(crate) results: watch::Sender<Option<Vec<Ping>>>,
}

impl Pinger {
    pub(crate) fn new(command: Vec<String>) -> Self {
        Self {
            command,
            ports: watch::Sender::default(),
            targets: watch::Sender::default(),
            results: watch::Sender::default(),
        }
    }

    pub(crate) fn set_ports(&self, ports: &[Port]) {
        let is_usable =
            |port: &&Port| port.active && port.link_layer == LinkLayer::InfiniBand && port.excluded.is_none();
        let names = ports.iter().filter(is_usable).filter_map(|port| Some((port.name(), port.guid.clone()?))).collect();
        self.ports.send_if_modified(|current| {
            let previous = std::mem::replace(current, names);
            previous != *current
        });
    }

    pub(crate) async fn run(&self) {
        let mut ports = self.ports.subscribe();
        let mut targets = self.targets.subscribe();
        let mut servers = BTreeMap::new();
        let mut was_serving = None;
        while !self.command.is_empty() {
            let wanted = Vec::from_iter(ports.borrow_and_update().keys().cloned());
            let is_serving = self.serve(&wanted, &mut servers).await;
            if !wanted.is_empty() && was_serving.replace(is_serving) != Some(is_serving) {
                info!(
                    is_serving,
                    "{}",
                    if is_serving {
                        "answering ibping"
                    } else {
                        "ibping cannot run here, so fabrics are checked by subnet data alone"
                    }
                );
            }
            self.results.send_modify(|results| *results = is_serving.then(|| results.take().unwrap_or_default()));
            let round = targets.borrow_and_update().clone();
            let mut pings = Vec::new();
            for target in round.into_iter().filter(|_| is_serving) {
                if let Some(is_reached) = self.reach(&target).await {
                    pings.push(Ping { fabric: target.fabric, node: target.node, is_reached });
                }
            }
            let rest = if pings.iter().all(|ping| ping.is_reached) { HEALTHY_INTERVAL } else { RETRY_INTERVAL };
            self.results.send_replace(is_serving.then_some(pings));
            // A server's exit must be noticed quickly, or other nodes would conclude that this one is on another fabric.
            let server_ended = async {
                while servers.values_mut().all(is_running) {
                    sleep(if servers.is_empty() { rest } else { STARTUP_GRACE * 2 }).await;
                }
            };
            tokio::select! {
                _ = ports.changed() => {}
                _ = targets.changed() => {}
                _ = timeout(rest, server_ended) => {}
            }
        }
    }

    /// Returns whether there are ports, and each has its server.
    async fn serve(&self, ports: &[String], servers: &mut BTreeMap<String, Child>) -> bool {
        servers.retain(|port, server| ports.contains(port) && is_running(server));
        let missing = Vec::from_iter(ports.iter().filter(|port| !servers.contains_key(*port)));
        for port in &missing {
            let mut server = Command::new("sh");
            server.args(["-c", SERVER_WRAPPER, "sh"]).args(&self.command).args(flags_of(port)).arg("-S");
            let started = server.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn();
            if let Ok(server) = started {
                servers.insert((*port).clone(), server);
            }
        }
        if !missing.is_empty() {
            sleep(STARTUP_GRACE).await;
        }
        servers.retain(|_, server| is_running(server));
        !ports.is_empty() && servers.len() == ports.len()
    }

    /// Whether the target answers on every rail. `None` if that cannot be determined.
    async fn reach(&self, target: &PingTarget) -> Option<bool> {
        for (port, guid) in &target.rails {
            let own = self.ports.borrow().get(port)?.clone();
            if !self.ping(port, guid).await? {
                // While the subnet manager is away, a port cannot even find itself.
                return self.ping(port, &own).await?.then_some(false);
            }
        }
        Some(true)
    }

    /// By GUID, since a LID could be that of another node on this one's own subnet.
    async fn ping(&self, port: &str, guid: &str) -> Option<bool> {
        let (program, args) = self.command.split_first()?;
        u64::from_str_radix(guid.strip_prefix("0x")?, 16).ok()?;
        let mut ping = Command::new(program);
        ping.args(args)
            .args(flags_of(port))
            .args(["-c", "3", "-f", "-G", guid])
            .stdin(Stdio::null())
            .kill_on_drop(true);
        let Ok(output) = timeout(PING_TIMEOUT, ping.output()).await else { return Some(false) };
        let output = output.ok()?;
        was_answered(&String::from_utf8_lossy(&[output.stdout, output.stderr].concat()))
    }
}

fn is_running(server: &mut Child) -> bool {
    matches!(server.try_wait(), Ok(None))
}

fn flags_of(port: &str) -> [&str; 4] {
    let (hca, number) = port.rsplit_once(':').unwrap_or((port, "1"));
    ["-C", hca, "-P", number]
}

/// Parses the output of `ibping`, which exits with 0 even if nothing answers. `None` if it could not try.
fn was_answered(output: &str) -> Option<bool> {
    let received =
        output.split_once(" packets transmitted, ").and_then(|(_, rest)| rest.split(' ').next()?.parse::<u32>().ok());
    received.map(|count| count > 0).or(output.contains("can't resolve destination").then_some(false))
}
