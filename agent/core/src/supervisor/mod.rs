//! The shards of one node. The caller carries out each [`Action`], and hands back its [`Outcome`].

mod diagnosis;
mod download;
mod health;
mod shard;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use llmgw_config::settings::{Agent, PORTS_PER_SHARD};
use llmgw_fleet::{
    Cause, Command, Failure, Hardware, ReplicaSpec, ShardState, ShardStatus, Time, remote::Progress,
    scrape::EngineStats,
};
use serde::{Deserialize, Serialize};

pub use self::download::DownloadRequest;
use self::shard::Shard;
use crate::engines::Launch;

/// While there are shards, [`Supervisor::poll`] must be called this often.
pub const TICK: Duration = Duration::from_millis(250);
/// Far more than fit on a node. Those that have ended count until they are forgotten.
const MAX_SHARDS: usize = 1024;

/// A shard's saved state, from which a restarted agent adopts it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Record {
    pub status: ShardStatus,
    pub leader_port: Option<u16>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub leader_address: Option<IpAddr>,
}

/// I/O that the supervisor asks its caller to perform for one shard.
#[derive(Debug, Clone, PartialEq)]
pub enum Action {
    Save(Record),
    /// Look up the revision that a remote source stands for now.
    Resolve(DownloadRequest),
    /// Start downloading this revision unless that is under way, and return the progress at once.
    Fetch(DownloadRequest, String),
    /// Create its pod, which holds its GPUs and waits for the engine to be started.
    Reserve(Launch),
    /// Check that the node has what the shard needs, including free ports.
    Check(Launch),
    Start(Launch),
    Observe,
    /// End every process of the shard, and return only when there are none.
    Stop,
    ReadTail,
    /// Delete the shard's saved state and logs.
    Remove,
    Probe(Probe),
}

/// A health check of an engine.
#[derive(Debug, Clone, PartialEq)]
pub struct Probe {
    pub replica: Arc<ReplicaSpec>,
    pub address: SocketAddr,
    pub kind: ProbeKind,
    /// How long the engine may take to produce a token.
    pub timeout: Duration,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ProbeKind {
    /// Is it healthy, does it list the model, and does it produce a token?
    Readiness,
    /// Only read its metrics.
    Progress,
    /// Ask for a token, and then read its metrics.
    Token,
}

/// The result of an [`Action`].
#[derive(Debug, Clone, PartialEq)]
pub enum Outcome {
    Saved(Result<(), String>),
    Resolved(Result<String, String>),
    /// `None` when the weights are all there.
    Fetched(Result<Option<Progress>, String>),
    Reserved(Result<(), PrepareError>),
    Checked(Result<(), PrepareError>),
    Started(Result<(), String>),
    /// With its pod's address, once it has one.
    Observed {
        observation: Observation,
        address: Option<IpAddr>,
        lacks_tool_parser: bool,
    },
    Stopped,
    Tail(Vec<String>),
    Removed,
    Probed {
        has_answered: bool,
        stats: Option<EngineStats>,
        /// Why the engine is not ready.
        not_ready_reason: Option<String>,
        /// Asked for when it becomes ready.
        version: Option<String>,
    },
}

/// Why a shard could not be reserved or checked.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum PrepareError {
    PortInUse,
    /// A temporary error that is the fault of neither the model nor the node.
    Transient(String),
    Other(String),
}

/// The state of a shard's processes or pod, as the runtime sees it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Observation {
    /// Its pod is not known to be bound to the node.
    Unscheduled,
    /// Some of its processes have yet to start.
    Starting,
    Running,
    /// `how` is as in "`vllm` exited with status 1".
    Exited {
        how: String,
        has_said_why: bool,
    },
    /// The node would not start it, for this reason.
    Refused(String),
    /// It was stopped from outside, or nothing is left that could tell how it ended.
    Gone,
}

/// The state machine of all shards on one node.
#[derive(Debug)]
pub struct Supervisor {
    node: Node,
    shards: BTreeMap<String, Shard>,
    /// Port blocks are assigned in rotation, so that a port is reused as late as possible.
    next_block: u16,
    /// When the hardware discovery that is under way began.
    discovering_since: Option<Time>,
    is_closing: bool,
}

/// The node's settings and hardware, which all shards consult.
#[derive(Debug)]
struct Node {
    name: String,
    settings: Agent,
    hardware: Hardware,
    probe_error: Option<String>,
    /// When the latest completed hardware discovery began.
    discovered_at: Option<Time>,
}

impl Supervisor {
    /// `records` are those that an earlier agent left.
    pub fn new(name: &str, settings: Agent, records: Vec<Record>, seed: u16, now: Time) -> Self {
        let adopt = |record: Record| {
            let rank = record.status.replica.rank_of(name)?;
            Some((record.status.replica.id.clone(), Shard::adopted(record, rank, now)))
        };
        Self {
            shards: records.into_iter().filter_map(adopt).collect(),
            node: Node {
                name: name.into(),
                settings,
                hardware: Hardware::default(),
                probe_error: None,
                discovered_at: None,
            },
            next_block: seed,
            discovering_since: None,
            is_closing: false,
        }
    }

    pub fn command(&mut self, command: Command, now: Time) {
        let (id, apply): (String, &dyn Fn(&mut Shard)) = match command {
            Command::Prepare(replica) => return self.prepare(replica, now),
            Command::Ping(_) => return,
            Command::Pin { replica, revision } => (replica, &move |shard| shard.pin(revision.clone(), now)),
            Command::Start { replica, leader_port, leader_address } => {
                (replica, &move |shard| shard.start(leader_port, leader_address, now))
            }
            Command::Suspect(replica) => (replica, &|shard| shard.suspect(now)),
            Command::Drain(replica) => (replica, &|shard| shard.drain(now)),
            Command::Stop(replica) => (replica, &|shard| shard.stop(now)),
            Command::Forget(replica) => (replica, &Shard::forget),
        };
        if let Some(shard) = self.shards.get_mut(&id) {
            apply(shard);
        }
    }

    fn prepare(&mut self, replica: Arc<ReplicaSpec>, now: Time) {
        let is_new = !self.shards.contains_key(&replica.id) && self.shards.len() < MAX_SHARDS && !self.is_closing;
        let Some(rank) = replica.rank_of(&self.node.name).filter(|_| is_new) else { return };
        let mut shard = Shard::new(replica, rank, now);
        // The agent never gives a GPU to two shards, even if a controller asks it to.
        let mut holders = self.shards.iter().filter(|(_, other)| !other.state().is_over());
        if let Some((holder, _)) = holders.find(|(_, other)| other.gpus().iter().any(|gpu| shard.gpus().contains(gpu)))
        {
            shard.fail(Failure::new(Cause::Disruption, format!("its GPUs are held by {holder}")), now);
        }
        self.shards.insert(shard.id().into(), shard);
    }

    /// Stops and forgets every shard, and takes no more.
    pub fn close(&mut self, now: Time) {
        self.is_closing = true;
        for shard in self.shards.values_mut() {
            shard.stop(now);
        }
    }

    pub fn is_empty(&self) -> bool {
        self.shards.is_empty()
    }

    /// Returns the actions to perform now, each with its replica's id.
    pub fn poll(&mut self, now: Time) -> Vec<(String, Action)> {
        let portless: Vec<String> =
            self.shards.values().filter(|shard| shard.needs_port()).map(|shard| shard.id().into()).collect();
        for id in portless {
            let port = self.free_port();
            let blocks = self.blocks();
            if let Some(shard) = self.shards.get_mut(&id) {
                shard.offer_port(port, blocks, now);
            }
        }
        let mut actions = Vec::new();
        for (id, shard) in &mut self.shards {
            if self.is_closing {
                shard.forget();
            }
            let own = [shard.next_action(&self.node, now), shard.next_probe(&self.node.settings, now)];
            actions.extend(own.into_iter().flatten().map(|action| (id.clone(), action)));
        }
        actions
    }

    pub fn completed(&mut self, replica: &str, outcome: Outcome, now: Time) {
        if outcome == Outcome::Removed {
            self.shards.remove(replica);
        } else if let Some(shard) = self.shards.get_mut(replica) {
            shard.completed(outcome, &self.node.settings, now);
        }
    }

    /// Whether to probe the hardware now. If so, [`Self::discovery_completed`] must follow.
    pub fn begin_discovery(&mut self, now: Time) -> bool {
        let is_due = self.discovering_since.is_none() && self.next_discovery().is_none_or(|due| now >= due);
        if is_due {
            self.discovering_since = Some(now);
        }
        is_due
    }

    fn next_discovery(&self) -> Option<Time> {
        let last = self.node.discovered_at?;
        let wanted = self.shards.values().filter_map(|shard| shard.discovery_needed_at(&self.node)).min();
        wanted.into_iter().chain([last + self.node.settings.gpus.probe_interval]).min()
    }

    /// `owners` names the replica of each process on a GPU that belongs to one.
    pub fn discovery_completed(&mut self, result: Result<Hardware, String>, owners: &BTreeMap<u32, String>, now: Time) {
        self.node.discovered_at = self.discovering_since.take();
        let mut hardware = match result {
            Ok(hardware) => hardware,
            Err(error) => {
                self.node.probe_error = Some(error);
                return;
            }
        };
        for gpu in &mut hardware.gpus {
            for process in &mut gpu.processes {
                let owner = owners.get(&process.pid).and_then(|id| self.shards.get_mut(id));
                process.foreign = owner.is_none();
                if let Some(shard) = owner.filter(|shard| !shard.gpus().contains(&gpu.uuid)) {
                    let message =
                        format!("the engine is using GPU {} ({}), which it was not given", gpu.index, gpu.uuid);
                    shard.fail(Failure::new(Cause::Prerequisite, message), now);
                }
            }
        }
        self.node.hardware = hardware;
        self.node.probe_error = None;
    }

    /// The hardware and the latest probe's error. `None` until the first discovery has completed.
    pub fn hardware(&self) -> Option<(&Hardware, Option<&str>)> {
        self.node.discovered_at.map(|_| (&self.node.hardware, self.node.probe_error.as_deref()))
    }

    pub fn statuses(&self) -> Vec<ShardStatus> {
        self.shards.values().map(Shard::status).collect()
    }

    /// The entries of the weights cache that shards use or wait for.
    pub fn entries_in_use(&self) -> BTreeSet<String> {
        self.shards.values().filter_map(Shard::entry_in_use).collect()
    }

    pub fn count(&self, state: ShardState) -> usize {
        self.shards.values().filter(|shard| shard.state() == state).count()
    }

    fn blocks(&self) -> u16 {
        let (first, last) = self.node.settings.port_range;
        (last - first + 1) / PORTS_PER_SHARD
    }

    fn free_port(&mut self) -> Option<u16> {
        let first = self.node.settings.port_range.0;
        let blocks = self.blocks();
        (0..blocks).find_map(|_| {
            self.next_block = (self.next_block % blocks + 1) % blocks;
            let port = first + self.next_block * PORTS_PER_SHARD;
            let mut taken = self.shards.values().filter_map(Shard::port_in_use);
            taken.all(|other| other.abs_diff(port) >= PORTS_PER_SHARD).then_some(port)
        })
    }
}
