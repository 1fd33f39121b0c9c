//! One shard's state machine. It has at most one runtime action in flight, so its actions cannot overtake each other.

use std::{
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use llmgw_config::settings::Agent;
use llmgw_fleet::{Cause, Failure, Port, ReplicaSpec, ShardState, ShardStatus, Time, pod};

use super::{
    Action, Node, Observation, Outcome, PrepareError, Probe, Record, TICK, diagnosis, download::Download,
    health::HealthCheck,
};
use crate::engines::Launch;

/// The driver takes a while to get back a dead process's memory. After this the GPU is released, and shows as busy.
const MEMORY_RELEASE_TIMEOUT: Duration = Duration::from_secs(60);
const SAVE_RETRY: Duration = Duration::from_secs(10);
const MEMORY_POLL: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub(super) struct Shard {
    record: Record,
    saved: Option<Record>,
    /// When to retry a save that has failed.
    save_again_at: Option<Time>,
    rank: usize,
    /// When it entered its state. Starting and Loading count as one.
    since: Time,
    processes: Processes,
    /// The download of the shard's weights, if their source is remote.
    download: Option<Download>,
    /// A failure that is reported once the log's tail has been read, and whether the log will show its cause.
    undiagnosed: Option<(Failure, bool)>,
    /// Why the latest readiness probe failed.
    not_ready_reason: Option<String>,
    ports_tried: u16,
    next_poll: Time,
    health: HealthCheck,
    is_busy: bool,
    is_forgotten: bool,
}

/// What is known of the shard's processes or pod.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Processes {
    NotStarted,
    /// It has a pod, which waits for the scheduler.
    Unscheduled,
    /// Its pod holds its GPUs, and waits for the engine to be started.
    Reserved,
    /// Started, by this agent or an earlier one.
    Possible,
    EndedAt(Time),
}

impl Processes {
    fn have_yet_to_start(self) -> bool {
        matches!(self, Self::NotStarted | Self::Unscheduled | Self::Reserved)
    }

    /// Whether there may be a process or a pod to observe and to stop.
    fn may_exist(self) -> bool {
        matches!(self, Self::Unscheduled | Self::Reserved | Self::Possible)
    }
}

impl Shard {
    pub(super) fn new(replica: Arc<ReplicaSpec>, rank: usize, now: Time) -> Self {
        let port = has_own_network(&replica).then_some(pod::HTTP_PORT);
        let status = ShardStatus::new(replica, ShardState::Pending, port);
        let record = Record { status, leader_port: None, leader_address: None };
        Self { saved: None, processes: Processes::NotStarted, ..Self::adopted(record, rank, now) }
    }

    pub(super) fn adopted(record: Record, rank: usize, now: Time) -> Self {
        let ShardStatus { replica, state, revision, .. } = &record.status;
        Self {
            download: Download::of(replica, revision.clone(), *state > ShardState::Pending, now),
            processes: if record.status.state >= ShardState::Starting {
                Processes::Possible
            } else if replica.pod.is_some() {
                // Its record was on its pod.
                Processes::Unscheduled
            } else {
                Processes::NotStarted
            },
            saved: Some(record.clone()),
            save_again_at: None,
            record,
            rank,
            since: now,
            undiagnosed: None,
            not_ready_reason: None,
            ports_tried: 0,
            next_poll: now,
            health: HealthCheck::new(now),
            is_busy: false,
            is_forgotten: false,
        }
    }

    pub(super) fn id(&self) -> &str {
        &self.record.status.replica.id
    }

    pub(super) fn state(&self) -> ShardState {
        self.record.status.state
    }

    /// The shard's GPUs. Empty if the kubelet chooses them.
    pub(super) fn gpus(&self) -> &[String] {
        let replica = &self.record.status.replica;
        if replica.counts_gpus() { &[] } else { &replica.shards[self.rank].gpus }
    }

    pub(super) fn status(&self) -> ShardStatus {
        let download = self.download.as_ref();
        ShardStatus {
            revision: download.and_then(Download::revision).map(Into::into),
            download: download.and_then(Download::progress).filter(|_| self.state() == ShardState::Pending),
            ..self.record.status.clone()
        }
    }

    pub(super) fn entry_in_use(&self) -> Option<String> {
        self.download.as_ref().filter(|_| !self.state().is_over())?.entry()
    }

    pub(super) fn pin(&mut self, revision: String, now: Time) {
        let Some(download) = &mut self.download else { return };
        download.pin(revision, now);
        self.record.status.revision = download.pinned().map(Into::into);
    }

    pub(super) fn port_in_use(&self) -> Option<u16> {
        self.record.status.port.filter(|_| !self.state().is_over() && !has_own_network(&self.record.status.replica))
    }

    pub(super) fn needs_port(&self) -> bool {
        self.state() == ShardState::Pending && self.record.status.port.is_none()
    }

    pub(super) fn offer_port(&mut self, port: Option<u16>, blocks: u16, now: Time) {
        self.ports_tried += 1;
        self.record.status.port = port.filter(|_| self.ports_tried <= blocks);
        if self.record.status.port.is_none() {
            self.fail(Failure::new(Cause::Prerequisite, "every port in agent.portRange is in use"), now);
        }
    }

    pub(super) fn start(&mut self, leader_port: u16, leader_address: Option<IpAddr>, now: Time) {
        if self.state() == ShardState::Prepared {
            self.record.leader_port = Some(leader_port);
            self.record.leader_address = leader_address;
            self.enter(ShardState::Starting, now);
        }
    }

    pub(super) fn suspect(&mut self, now: Time) {
        self.health.suspect(now);
    }

    pub(super) fn drain(&mut self, now: Time) {
        if self.state() == ShardState::Ready {
            self.enter(ShardState::Draining, now);
        }
    }

    pub(super) fn stop(&mut self, now: Time) {
        if self.state() < ShardState::Stopping {
            self.enter(ShardState::Stopping, now);
        }
    }

    pub(super) fn forget(&mut self) {
        self.is_forgotten |= self.state().is_over();
    }

    pub(super) fn fail(&mut self, failure: Failure, now: Time) {
        self.fail_with(failure, false, now);
    }

    fn fail_with(&mut self, failure: Failure, log_has_cause: bool, now: Time) {
        if self.state() >= ShardState::Stopping || self.undiagnosed.is_some() {
            return;
        }
        if self.processes.have_yet_to_start() {
            self.record.status.failure = Some(failure);
            self.stop(now);
        } else {
            self.undiagnosed = Some((failure, log_has_cause));
        }
    }

    fn enter(&mut self, state: ShardState, now: Time) {
        self.record.status.state = state;
        self.since = now;
    }

    /// The shard can continue only after a hardware discovery that begins at this time or later.
    pub(super) fn discovery_needed_at(&self, node: &Node) -> Option<Time> {
        let is_fresh = |since: Time| node.discovered_at >= Some(since);
        match (self.state(), self.processes) {
            _ if self.gpus().is_empty() => None,
            (ShardState::Pending | ShardState::Ready, _) => (!is_fresh(self.since)).then_some(self.since),
            (ShardState::Starting, processes) if processes.have_yet_to_start() => {
                node.discovered_at.is_none().then_some(self.since)
            }
            (ShardState::Stopping, Processes::EndedAt(ended)) if !is_fresh(ended) => Some(ended),
            (ShardState::Stopping, Processes::EndedAt(_)) => {
                let is_in_use = node.hardware.gpus.iter().any(|gpu| gpu.busy && self.gpus().contains(&gpu.uuid));
                node.discovered_at.filter(|_| is_in_use).map(|last| last + MEMORY_POLL)
            }
            _ => None,
        }
    }

    pub(super) fn next_action(&mut self, node: &Node, now: Time) -> Option<Action> {
        if self.is_busy {
            return None;
        }
        self.apply_deadlines(node, now);
        let action = match (self.state(), self.processes) {
            _ if self.is_forgotten => Some(Action::Remove),
            _ if self.undiagnosed.is_some() => Some(Action::ReadTail),
            // The record is saved before anything starts, so that no process can exist without one.
            _ if self.saved.as_ref() != Some(&self.record) || self.save_again_at.is_some_and(|at| now >= at) => {
                self.saved = Some(self.record.clone());
                self.save_again_at = None;
                Some(Action::Save(self.record.clone()))
            }
            (ShardState::Pending, _) => self.next_preparation(node, now).or_else(|| self.next_observation(now)),
            (ShardState::Starting, processes) if processes.have_yet_to_start() => {
                let launch = if self.discovery_needed_at(node).is_none() { self.launch(node, now) } else { None };
                if launch.is_some() {
                    self.processes = Processes::Possible;
                }
                launch.map(Action::Start)
            }
            (ShardState::Stopping, processes) if processes.may_exist() => Some(Action::Stop),
            _ => self.next_observation(now),
        };
        self.is_busy = action.is_some();
        action
    }

    /// The revision is settled, the GPUs are reserved, the weights are downloaded and the node is checked, in that order.
    fn next_preparation(&mut self, node: &Node, now: Time) -> Option<Action> {
        let download = self.download.as_ref().filter(|download| !download.is_done());
        let needs_pod = self.record.status.replica.pod.is_some() && self.processes == Processes::NotStarted;
        match download {
            Some(download) if download.pinned().is_none() => download.next_action(now),
            _ if self.processes == Processes::Unscheduled => None,
            Some(download) if !needs_pod => download.next_action(now),
            _ if self.discovery_needed_at(node).is_some() => None,
            _ if needs_pod => {
                let launch = self.launch(node, now)?;
                // From here on there may be a pod, because a call that fails may still have created it.
                self.processes = Processes::Unscheduled;
                Some(Action::Reserve(launch))
            }
            _ => self.launch(node, now).map(Action::Check),
        }
    }

    fn next_observation(&self, now: Time) -> Option<Action> {
        (self.processes.may_exist() && !self.state().is_over() && now >= self.next_poll).then_some(Action::Observe)
    }

    fn apply_deadlines(&mut self, node: &Node, now: Time) {
        let timeout = self.record.status.replica.startup_timeout;
        match (self.state(), self.processes) {
            (ShardState::Starting | ShardState::Loading, _) if now >= self.since + timeout => {
                let why = self.not_ready_reason.as_ref().map(|why| format!(": {why}")).unwrap_or_default();
                let message =
                    format!("the engine was not ready within its startupTimeout of {}s{why}", timeout.as_secs());
                self.fail(Failure::new(Cause::Engine, message), now);
            }
            (ShardState::Stopping, processes) if processes.may_exist() => {}
            (ShardState::Stopping, Processes::EndedAt(ended))
                if self.discovery_needed_at(node).is_some() && now < ended + MEMORY_RELEASE_TIMEOUT => {}
            (ShardState::Stopping, _) if self.undiagnosed.is_none() => {
                let has_failed = self.record.status.failure.is_some();
                self.enter(if has_failed { ShardState::Failed } else { ShardState::Stopped }, now);
            }
            _ => {}
        }
    }

    /// Fails the shard if one of its GPUs or RDMA ports has become unusable.
    fn launch(&mut self, node: &Node, now: Time) -> Option<Launch> {
        match self.resolve(node) {
            Ok(launch) => launch,
            Err(message) => {
                self.fail(Failure::new(Cause::Disruption, message), now);
                None
            }
        }
    }

    fn resolve(&self, node: &Node) -> Result<Option<Launch>, String> {
        let ShardStatus { replica, port: Some(port), .. } = &self.record.status else { return Ok(None) };
        if let Some(error) = node.probe_error.as_ref().filter(|_| !self.gpus().is_empty()) {
            return Err(format!("the hardware probe fails: {error}"));
        }
        let index_of = |uuid: &String| match node.hardware.gpus.iter().find(|gpu| gpu.uuid == *uuid) {
            None => Err(format!("GPU {uuid} is gone")),
            Some(gpu) if gpu.busy => Err(format!("GPU {} is in use by something else", gpu.index)),
            Some(gpu) => match &gpu.reason {
                Some(reason) => Err(format!("GPU {}: {reason}", gpu.index)),
                None => Ok(gpu.index),
            },
        };
        let port_of = |name: &String| {
            let found = node.hardware.ports.iter().find(|port| port.active && port.name() == *name);
            found.ok_or_else(|| format!("port {name} is down"))
        };
        let ports: Vec<&Port> = replica.shards[self.rank].hcas.iter().map(port_of).collect::<Result<_, _>>()?;
        let gid_index = ports.first().and_then(|port| port.gid_index);
        Ok(Some(Launch {
            replica: replica.clone(),
            rank: self.rank,
            port: *port,
            leader_port: self.record.leader_port.unwrap_or(*port),
            leader_address: self.record.leader_address.unwrap_or(replica.shards[0].address),
            gpu_indices: self.gpus().iter().map(index_of).collect::<Result<_, _>>()?,
            gid_index: gid_index.filter(|_| ports.iter().all(|port| port.gid_index == gid_index)),
            entry: self.entry_in_use(),
        }))
    }

    /// Only the leader serves HTTP. A worker counts as healthy while its process runs.
    pub(super) fn next_probe(&mut self, settings: &Agent, now: Time) -> Option<Action> {
        let ShardStatus { replica, state, port, address, .. } = &self.record.status;
        if self.rank > 0 || !(ShardState::Loading..ShardState::Stopping).contains(state) {
            return None;
        }
        let address = SocketAddr::new(replica.address_of(0, *address)?, (*port)?);
        let (kind, timeout) = self.health.next_probe(*state == ShardState::Loading, settings.stall_timeout, now)?;
        Some(Action::Probe(Probe { replica: replica.clone(), address, kind, timeout }))
    }

    pub(super) fn completed(&mut self, outcome: Outcome, settings: &Agent, now: Time) {
        self.is_busy &= matches!(outcome, Outcome::Probed { .. });
        let prerequisite_failure = |message| Failure::new(Cause::Prerequisite, message);
        match outcome {
            // A full disk is no reason to stop an engine that is running.
            Outcome::Saved(Err(error)) if self.processes == Processes::NotStarted => {
                self.fail(prerequisite_failure(error), now)
            }
            Outcome::Saved(Err(_)) => self.save_again_at = Some(now + SAVE_RETRY),
            Outcome::Reserved(Err(PrepareError::Transient(message)))
            | Outcome::Checked(Err(PrepareError::Transient(message))) => {
                self.fail(Failure::new(Cause::Disruption, message), now)
            }
            Outcome::Checked(Ok(())) if self.state() == ShardState::Pending => self.enter(ShardState::Prepared, now),
            Outcome::Checked(Err(PrepareError::PortInUse)) => self.record.status.port = None,
            Outcome::Reserved(Err(PrepareError::Other(message)))
            | Outcome::Checked(Err(PrepareError::Other(message)))
            | Outcome::Started(Err(message))
            | Outcome::Resolved(Err(message))
            | Outcome::Fetched(Err(message)) => self.fail(prerequisite_failure(message), now),
            Outcome::Resolved(Ok(revision)) => {
                if let Some(download) = &mut self.download {
                    download.resolved(revision);
                }
            }
            Outcome::Fetched(Ok(progress)) => {
                if let Some(download) = &mut self.download {
                    download.fetched(progress, now);
                }
                // The GPUs are checked again after a long download.
                if progress.is_none() {
                    self.since = now;
                }
            }
            Outcome::Observed { observation, address, lacks_tool_parser } => {
                self.record.status.lacks_tool_parser |= lacks_tool_parser;
                self.record.status.address = address.or(self.record.status.address);
                self.observed(observation, now);
            }
            Outcome::Stopped => self.processes = Processes::EndedAt(now),
            Outcome::Tail(lines) => {
                let explained = self
                    .undiagnosed
                    .take()
                    .map(|(failure, log_has_cause)| diagnosis::explain(failure, lines, log_has_cause));
                self.record.status.failure = explained;
                self.stop(now);
            }
            Outcome::Probed { has_answered, stats, not_ready_reason, version } => {
                self.not_ready_reason = not_ready_reason;
                let stalled_for = self.health.record_result(has_answered, stats, settings.stall_timeout, now);
                if self.state() == ShardState::Loading && has_answered {
                    self.record.status.engine_version = version;
                    self.enter(ShardState::Ready, now);
                } else if let Some(stalled_for) = stalled_for {
                    let message = format!("the engine has produced no token for {}s", stalled_for.as_secs());
                    self.fail(Failure::new(Cause::Engine, message), now);
                }
            }
            Outcome::Saved(Ok(()))
            | Outcome::Reserved(_)
            | Outcome::Checked(Ok(()))
            | Outcome::Started(Ok(()))
            | Outcome::Removed => {}
        }
    }

    fn observed(&mut self, observation: Observation, now: Time) {
        self.next_poll = now + TICK / 2;
        match observation {
            Observation::Running if self.state() == ShardState::Starting && self.rank == 0 => {
                self.record.status.state = ShardState::Loading;
            }
            Observation::Running if self.state() == ShardState::Starting => self.enter(ShardState::Ready, now),
            Observation::Starting if self.processes == Processes::Unscheduled => self.processes = Processes::Reserved,
            Observation::Unscheduled | Observation::Starting | Observation::Running => {}
            Observation::Exited { how, has_said_why } => {
                self.fail_with(Failure::new(Cause::Engine, how), has_said_why, now)
            }
            Observation::Refused(why) => self.fail(Failure::new(Cause::Prerequisite, why), now),
            Observation::Gone => self.fail(Failure::new(Cause::Disruption, "its processes are gone"), now),
        }
    }
}

fn has_own_network(replica: &ReplicaSpec) -> bool {
    replica.pod.as_ref().is_some_and(|pod_options| !pod_options.host_network)
}
