//! Conversions between protobuf messages and the types that the core crates use.

mod hardware;
mod replica;
mod tenancy;

use std::net::IpAddr;

use llmgw_config::is_object_name;
use llmgw_fleet::{Command, NodeInfo, NodeReport, Ping, PingTarget, remote::is_revision};

use crate::v1::{self, command::Kind, ping_targets};

/// A message with a field that is missing or cannot be right.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("the message has no valid {0}")]
pub struct Malformed(&'static str);

/// `From` both ways for an enumeration whose variants have the same names on both sides.
macro_rules! mirror {
    ($ours:ty, $wire:ty, $($variant:ident),+) => {
        impl From<$ours> for $wire {
            fn from(value: $ours) -> Self {
                match value { $(<$ours>::$variant => Self::$variant),+ }
            }
        }
        impl From<$wire> for $ours {
            fn from(value: $wire) -> Self {
                match value { $(<$wire>::$variant => Self::$variant),+ }
            }
        }
    };
}
use mirror;

/// These names become paths, metric labels and headers.
fn object_name(name: String, what: &'static str) -> Result<String, Malformed> {
    if is_object_name(&name) { Ok(name) } else { Err(Malformed(what)) }
}

fn port(number: u32) -> Result<u16, Malformed> {
    number.try_into().map_err(|_| Malformed("port"))
}

fn revision(text: String) -> Result<String, Malformed> {
    if is_revision(&text) { Ok(text) } else { Err(Malformed("revision")) }
}

fn address(text: String) -> Result<IpAddr, Malformed> {
    text.parse().map_err(|_| Malformed("address"))
}

impl From<Command> for v1::Command {
    fn from(command: Command) -> Self {
        let kind = match command {
            Command::Prepare(spec) => Kind::Prepare((*spec).clone().into()),
            Command::Start { replica, leader_port, leader_address } => {
                let leader_address = leader_address.map(|address| address.to_string());
                Kind::Start(v1::StartShard { replica, leader_port: leader_port.into(), leader_address })
            }
            Command::Pin { replica, revision } => Kind::Pin(v1::PinWeights { replica, revision }),
            Command::Ping(targets) => {
                let target = |PingTarget { fabric, node, rails }| {
                    let rails = rails.into_iter().map(|(port, guid)| ping_targets::Rail { port, guid }).collect();
                    ping_targets::Target { fabric, node, rails }
                };
                Kind::Ping(v1::PingTargets { targets: targets.into_iter().map(target).collect() })
            }
            Command::Suspect(replica) => Kind::Suspect(replica),
            Command::Drain(replica) => Kind::Drain(replica),
            Command::Stop(replica) => Kind::Stop(replica),
            Command::Forget(replica) => Kind::Forget(replica),
        };
        Self { kind: Some(kind) }
    }
}

impl TryFrom<v1::Command> for Command {
    type Error = Malformed;

    fn try_from(command: v1::Command) -> Result<Self, Malformed> {
        Ok(match command.kind.ok_or(Malformed("command"))? {
            Kind::Prepare(spec) => Self::Prepare(std::sync::Arc::new(spec.try_into()?)),
            Kind::Start(start) => Self::Start {
                replica: start.replica,
                leader_port: port(start.leader_port)?,
                leader_address: start.leader_address.map(address).transpose()?,
            },
            Kind::Pin(pin) => Self::Pin { replica: pin.replica, revision: revision(pin.revision)? },
            Kind::Ping(ping) => {
                let target = |ping_targets::Target { fabric, node, rails }| PingTarget {
                    fabric,
                    node,
                    rails: rails.into_iter().map(|rail| (rail.port, rail.guid)).collect(),
                };
                Self::Ping(ping.targets.into_iter().map(target).collect())
            }
            Kind::Suspect(replica) => Self::Suspect(replica),
            Kind::Drain(replica) => Self::Drain(replica),
            Kind::Stop(replica) => Self::Stop(replica),
            Kind::Forget(replica) => Self::Forget(replica),
        })
    }
}

impl From<NodeReport> for v1::NodeReport {
    fn from(report: NodeReport) -> Self {
        let NodeInfo { name, instance, address, version, labels, cpu_replicas } = report.node;
        let ping = |Ping { fabric, node, is_reached }| v1::pings::Ping { fabric, node, reached: is_reached };
        Self {
            name,
            instance,
            address: address.to_string(),
            version,
            labels,
            cpu_replicas,
            hardware: Some(report.hardware.into()),
            probe_error: report.probe_error,
            shards: report.shards.into_iter().map(Into::into).collect(),
            cached_weights: report.cached_weights,
            pings: report.pings.map(|pings| v1::Pings { pings: pings.into_iter().map(ping).collect() }),
            commands_handled: report.commands_handled,
        }
    }
}

impl TryFrom<v1::NodeReport> for NodeReport {
    type Error = Malformed;

    fn try_from(report: v1::NodeReport) -> Result<Self, Malformed> {
        let ping = |v1::pings::Ping { fabric, node, reached }| Ping { fabric, node, is_reached: reached };
        Ok(Self {
            node: NodeInfo {
                name: object_name(report.name, "node name")?,
                instance: report.instance,
                address: report.address.parse().map_err(|_| Malformed("node address"))?,
                version: report.version,
                labels: report.labels,
                cpu_replicas: report.cpu_replicas,
            },
            hardware: report.hardware.unwrap_or_default().try_into()?,
            probe_error: report.probe_error,
            shards: report.shards.into_iter().map(TryInto::try_into).collect::<Result<_, _>>()?,
            cached_weights: report.cached_weights,
            pings: report.pings.map(|all| all.pings.into_iter().map(ping).collect()),
            commands_handled: report.commands_handled,
        })
    }
}

#[cfg(test)]
mod tests {
    use std::{sync::Arc, time::Duration};

    use llmgw_fleet::*;

    use super::*;

    fn spec(id: &str) -> Arc<ReplicaSpec> {
        let address = [10, 0, 0, 1].into();
        Arc::new(ReplicaSpec {
            id: id.into(),
            model: "m".into(),
            pod: Some(pod::PodOptions { host_network: true, ..Default::default() }),
            workload: Workload {
                container: pod::Container { shared_memory: Some(pod::Quantity("1Gi".into())), ..Default::default() },
                launch_mode: LaunchMode::Ray,
                tp: 2,
                pp: 3,
                nodes: 1,
                ..Workload::default()
            },
            pool: "p".into(),
            fabric: Some("f".into()),
            startup_timeout: Duration::from_secs(60),
            created: Duration::from_millis(1234),
            secret: "s".into(),
            download: Some(remote::Download { revision: Some("a".repeat(40)), secret: Some("hub".into()) }),
            is_for_bench: true,
            shards: vec![ShardSpec { node: "n".into(), address, gpus: vec!["g".into()], hcas: vec!["h:1".into()] }],
        })
    }

    #[test]
    fn a_report_round_trips_through_protobuf() {
        let gpu = Gpu {
            class: "h100-80g".into(),
            compute_capability: Some(Capability(9, 0)),
            interconnect: Interconnect::Nvswitch,
            numa_node: Some(0),
            processes: vec![GpuProcess { pid: 7, foreign: true, ..GpuProcess::default() }],
            ..Gpu::default()
        };
        let port = Port { link_layer: LinkLayer::Ethernet, rate_gbps: Some(2.5), lid: Some(0), ..Port::default() };
        let failure = Some(Failure::new(Cause::Prerequisite, "no weights"));
        let report = NodeReport {
            node: NodeInfo {
                name: "n".into(),
                instance: "i".into(),
                address: [10, 0, 0, 1].into(),
                version: "1".into(),
                labels: [("a".into(), "b".into())].into(),
                cpu_replicas: 3,
            },
            hardware: Hardware { gpus: vec![gpu], ports: vec![port], ..Hardware::default() },
            probe_error: None,
            shards: vec![ShardStatus {
                replica: spec("m-1"),
                state: ShardState::Stopping,
                port: Some(1),
                address: Some([10, 1, 0, 1].into()),
                failure,
                revision: Some("b".repeat(40)),
                download: Some(remote::Progress { done_bytes: 1, total_bytes: 2 }),
                engine_version: Some("0.1".into()),
                lacks_tool_parser: true,
            }],
            cached_weights: vec!["entry".into()],
            pings: Some(vec![Ping { fabric: "f".into(), node: "o".into(), is_reached: true }]),
            commands_handled: 9,
        };
        assert_eq!(v1::NodeReport::from(report.clone()).try_into(), Ok(report));
    }

    #[test]
    fn a_replica_id_cannot_name_another_directory() {
        let wire = v1::Command::from(Command::Prepare(spec("../x")));
        assert_eq!(Command::try_from(wire), Err(Malformed("replica id")));
    }
}
