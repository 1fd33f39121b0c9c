//! Finds broken replicas, stops them and records their failures. One broken shard breaks its whole replica.

use llmgw_config::settings::Controller;
use llmgw_fleet::{Cause, Failure, ReplicaSpec, ShardSpec, ShardState, Time};

use super::{
    event::{Outbox, Subject},
    models::Models,
    nodes::Nodes,
    pickers::Pickers,
    replica::{Phase, Presence, Replica},
    replicas::Replicas,
    views::FailureView,
};
use crate::node::{GpuFailure, Node};

/// Why a replica must change its phase.
enum ReplicaProblem {
    Failed {
        rank: usize,
        failure: Failure,
    },
    /// An earlier controller began to remove the replica, or never finished placing it.
    Abandoned,
    /// An agent reports a shard as draining, although this controller has the replica as live.
    FoundDraining,
}

/// The parts of the fleet that failure handling reads and changes.
pub(super) struct FailureHandler<'a> {
    pub(super) settings: &'a Controller,
    /// When this controller started.
    pub(super) started: Time,
    pub(super) models: &'a mut Models,
    pub(super) nodes: &'a mut Nodes,
    pub(super) replicas: &'a mut Replicas,
    pub(super) pickers: &'a Pickers,
    pub(super) outbox: &'a mut Outbox,
    pub(super) now: Time,
}

impl FailureHandler<'_> {
    pub(super) fn stop_broken_replicas(&mut self) {
        let may_give_up = !self.nodes.are_in_outage(self.settings);
        let running = self.replicas.iter().filter(|replica| replica.phase != Phase::Stopping);
        let problems: Vec<_> = running
            .filter_map(|replica| Some((replica.spec.id.clone(), self.find_problem(replica, may_give_up)?)))
            .collect();
        for (id, problem) in problems {
            let phase = match problem {
                ReplicaProblem::FoundDraining => Phase::Draining { since: self.now, withdrawn: None },
                ReplicaProblem::Abandoned => Phase::Stopping,
                // Draining would not help: only stopping the replica ends the requests that hang on it.
                ReplicaProblem::Failed { rank, failure } => {
                    self.record_failure(&id, rank, failure);
                    Phase::Stopping
                }
            };
            if let Some(replica) = self.replicas.get_mut(&id) {
                replica.phase = phase;
            }
        }
    }

    fn find_problem(&self, replica: &Replica, may_give_up: bool) -> Option<ReplicaProblem> {
        let members = || replica.members.iter().enumerate();
        let disruption =
            |rank, message| ReplicaProblem::Failed { rank, failure: Failure::new(Cause::Disruption, message) };
        if let Some((rank, failure)) = members().find_map(|(rank, member)| Some((rank, member.failure()?.clone()))) {
            return Some(ReplicaProblem::Failed { rank, failure });
        }
        if let Some((rank, _)) = members().find(|(_, member)| member.presence == Presence::Absent) {
            let is_ours = replica.ready_since.is_some() || replica.spec.created >= self.started;
            let has_failed = replica.is_live() && is_ours;
            return Some(if has_failed {
                disruption(rank, "its agent does not have the shard")
            } else {
                ReplicaProblem::Abandoned
            });
        }
        let furthest = replica.members.iter().filter_map(|member| member.state()).max();
        if furthest >= Some(ShardState::Stopping) {
            return Some(ReplicaProblem::Abandoned);
        } else if furthest == Some(ShardState::Draining) && replica.is_live() {
            return Some(ReplicaProblem::FoundDraining);
        }
        let lost = replica.spec.shards.iter().position(|shard| self.nodes.is_lost(&shard.node))?;
        let is_unready = self.nodes.get(&replica.spec.shards[lost].node).is_some_and(Node::is_unready);
        let is_useless = is_unready || !replica.is_ready() || self.pickers.have_all_ejected(&replica.spec.id);
        (may_give_up && replica.is_live() && is_useless).then(|| disruption(lost, "the node is lost"))
    }

    fn record_failure(&mut self, id: &str, rank: usize, failure: Failure) {
        let Some(replica) = self.replicas.get(id) else { return };
        let spec = replica.spec.clone();
        let node = spec.shards[rank].node.clone();
        let detail = format!("on {node}: {}", failure.message);
        self.outbox.warn("replica failed", Subject::replica(&spec), &detail);
        if let Some(state) = self.models.get_mut(&spec.model)
            && let Some(benchmark_run) = &mut state.benchmark_run
            && benchmark_run.replica == id
        {
            benchmark_run.failure = Some(detail);
        }
        if !replica.is_live() || spec.is_for_bench {
            return;
        }
        let Failure { cause, message, log_tail } = failure;
        if let Some(state) = self.models.get_mut(&spec.model) {
            let revision = spec.workload.revision();
            let at = self.now.as_secs();
            let view = FailureView { replica: id.into(), node, rank, revision, at, cause, message, log_tail };
            state.replica_failures += 1;
            state.history.record(replica, view, self.settings, self.now);
        }
        if cause == Cause::Engine {
            self.blame_gpus(&spec, &spec.shards[rank]);
        }
    }

    /// Counts an engine's failure against the shard's GPUs, which are quarantined after too many.
    fn blame_gpus(&mut self, spec: &ReplicaSpec, shard: &ShardSpec) {
        let Some(node) = self.nodes.get_mut(&shard.node) else { return };
        // The failure points to the GPUs if another replica of the same workload has been ready since before this one
        // was created. A replica that is waiting for a restart does not count, because it may have loaded older files.
        let has_same_files =
            |other| self.models.get(&spec.model).is_some_and(|state| !state.history.restarting.contains(other));
        let is_witnessed = self.replicas.of_model(&spec.model).any(|other| {
            let has_outlasted_it = other.is_ready() && other.ready_since.is_some_and(|since| since <= spec.created);
            other.spec.id != spec.id
                && other.spec.workload == spec.workload
                && has_outlasted_it
                && has_same_files(&other.spec.id)
        });
        // The controller cannot tell which GPUs the kubelet gave the pod, so all of them are suspects.
        let all = || node.hardware.gpus.iter().map(|gpu| gpu.uuid.clone()).collect();
        let suspects = if spec.counts_gpus() && !shard.gpus.is_empty() { all() } else { shard.gpus.clone() };
        let strike = GpuFailure { at: self.now, revision: spec.workload.revision(), is_witnessed };
        for gpu in &suspects {
            if node.record.record_gpu_failure(gpu, strike.clone(), self.settings) {
                let why = format!("{gpu} keeps failing what runs well elsewhere");
                self.outbox.warn("GPU quarantined", Subject::node(&shard.node), why);
            }
        }
    }
}
