//! Finding the replicas that are broken, and learning from them. One broken shard breaks its whole replica.

use llmgw_fleet::{Cause, Failure, ShardState, Time};

use super::{
    Event, Fleet, Subject,
    replica::{Phase, Presence, Replica},
    views::FailureView,
};
use crate::node::{Node, Strike};

enum Finding {
    Failed {
        rank: usize,
        failure: Failure,
    },
    /// An earlier controller began to remove it, or never finished placing it.
    Abandoned,
    FoundDraining,
}

impl Fleet {
    pub(super) fn remove_broken(&mut self, now: Time) {
        let may_give_up = !self.is_in_outage();
        let running = self.replicas.iter().filter(|replica| replica.phase != Phase::Stopping);
        let findings: Vec<_> = running
            .filter_map(|replica| Some((replica.spec.id.clone(), self.examine(replica, may_give_up)?)))
            .collect();
        for (id, finding) in findings {
            let phase = match finding {
                Finding::FoundDraining => Phase::Draining { since: now, withdrawn: None },
                Finding::Abandoned => Phase::Stopping,
                // Draining would be no use: stopping it is what frees the requests that hang there.
                Finding::Failed { rank, failure } => {
                    self.learn(&id, rank, failure, now);
                    Phase::Stopping
                }
            };
            self.replicas.get_mut(&id).into_iter().for_each(|replica| replica.phase = phase);
        }
    }

    fn examine(&self, replica: &Replica, may_give_up: bool) -> Option<Finding> {
        let members = || replica.members.iter().enumerate();
        let disruption = |rank, message| Finding::Failed { rank, failure: Failure::new(Cause::Disruption, message) };
        if let Some((rank, failure)) = members().find_map(|(rank, member)| Some((rank, member.failure()?.clone()))) {
            return Some(Finding::Failed { rank, failure });
        }
        if let Some((rank, _)) = members().find(|(_, member)| member.presence == Presence::Absent) {
            let is_ours = replica.ready_since.is_some() || replica.spec.created >= self.started;
            let has_failed = replica.is_live() && is_ours;
            return Some(if has_failed {
                disruption(rank, "its agent does not have the shard")
            } else {
                Finding::Abandoned
            });
        }
        let furthest = replica.members.iter().filter_map(|member| member.state()).max();
        if furthest >= Some(ShardState::Stopping) {
            return Some(Finding::Abandoned);
        } else if furthest == Some(ShardState::Draining) && replica.is_live() {
            return Some(Finding::FoundDraining);
        }
        let lost = replica.spec.shards.iter().position(|shard| self.is_lost(&shard.node))?;
        let is_unready = self.nodes.get(&replica.spec.shards[lost].node).is_some_and(Node::is_unready);
        let is_useless = is_unready || !replica.is_ready() || self.pickers.have_all_ejected(&replica.spec.id);
        (may_give_up && replica.is_live() && is_useless).then(|| disruption(lost, "the node is lost"))
    }

    pub(super) fn is_lost(&self, node: &str) -> bool {
        self.nodes.get(node).is_none_or(|node| node.record.is_lost)
    }

    fn learn(&mut self, id: &str, rank: usize, failure: Failure, now: Time) {
        let Some(replica) = self.replicas.get(id) else { return };
        let (spec, shard) = (&replica.spec, &replica.spec.shards[rank]);
        self.events.push(Event::warning(
            "replica failed",
            Subject::replica(spec),
            format!("on {}: {}", shard.node, failure.message),
        ));
        if let Some(trial) = self.trials.get_mut(&spec.model).filter(|trial| trial.replica == id) {
            trial.failure = Some(format!("on {}: {}", shard.node, failure.message));
        }
        if !replica.is_live() || spec.is_for_bench {
            return;
        }
        let revision = spec.workload.revision();
        if let Some(node) = self.nodes.get_mut(&shard.node).filter(|_| failure.cause == Cause::Engine) {
            let is_witnessed = self.replicas.of_model(&spec.model).any(|other| {
                let has_outlasted_it = other.is_ready() && other.ready_since.is_some_and(|since| since <= spec.created);
                other.spec.id != id && other.spec.workload == spec.workload && has_outlasted_it
            });
            // There is no telling which cards the kubelet gave it.
            let all = || node.hardware.gpus.iter().map(|gpu| gpu.uuid.clone()).collect();
            let suspects = if spec.counts_gpus() && !shard.gpus.is_empty() { all() } else { shard.gpus.clone() };
            for gpu in &suspects {
                if node.record.strike(gpu, Strike { at: now, revision: revision.clone(), is_witnessed }, &self.settings)
                {
                    let why = format!("{gpu} keeps failing what runs well elsewhere");
                    self.events.push(Event::warning("GPU quarantined", Subject::node(&shard.node), why));
                }
            }
        }
        if let Some((managed, history)) = self.models.get_mut(&spec.model).zip(self.histories.get_mut(&spec.model)) {
            let Failure { cause, message, log_tail } = failure;
            let node = shard.node.clone();
            let view =
                FailureView { replica: id.into(), node, rank, revision, at: now.as_secs(), cause, message, log_tail };
            managed.replica_failures += 1;
            history.record(replica, view, &self.settings, now);
        }
    }
}
