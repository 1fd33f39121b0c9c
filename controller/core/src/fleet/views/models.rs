use llmgw_config::ByteSize;
use llmgw_fleet::{ShardSpec, ShardState, Time, remote::Progress};

use super::{DownloadView, ModelStatus, ModelView, ReplicaView, ScalingView, ShardView};
use crate::fleet::{
    Fleet, Managed,
    history::History,
    replica::{Phase, Replica},
};

impl Fleet {
    pub fn model_views(&self, now: Time) -> Vec<ModelView> {
        let both = self.models.iter().filter_map(|(name, managed)| Some((managed, self.histories.get(name)?)));
        both.map(|(managed, history)| self.model_view(managed, history, now)).collect()
    }

    pub fn replica_views(&self) -> Vec<ReplicaView> {
        self.replicas.iter().map(|replica| self.replica_view(replica)).collect()
    }

    pub(in crate::fleet) fn model_view(&self, managed: &Managed, history: &History, now: Time) -> ModelView {
        let model = &managed.model;
        let roster = self.roster(model, history, now);
        let is_serving = |replica: &Replica| replica.is_ready() && !self.pickers.have_all_ejected(&replica.spec.id);
        let ready = roster.count(|entry| is_serving(entry.replica));
        let up_to_date = roster.count(|entry| entry.is_current && is_serving(entry.replica));
        let is_stranded = |shard: &ShardSpec| self.nodes.get(&shard.node).is_some_and(|node| node.is_unready());
        let is_outdated = |replica: &Replica| {
            !history.is_current(&replica.spec.workload)
                && (replica.is_live() || !replica.spec.shards.iter().any(is_stranded))
        };
        let is_rolling = self.replicas.of_model(&model.name).any(is_outdated) || history.is_rolling();
        let failure = history.last_failure.as_ref().filter(|_| history.failures_in_a_row > 0);
        let failure = failure.map(|failure| format!("on {}: {}", failure.node, failure.message));
        let shortfall = managed.shortfall.as_ref().map(ToString::to_string);
        let ejected = roster.count(|entry| entry.replica.is_ready()) - ready;
        let shards = roster.0.iter().flat_map(|entry| entry.replica.spec.shards.iter().zip(&entry.replica.members));
        let mut downloads =
            Vec::from_iter(shards.filter_map(|(shard, member)| {
                Some(DownloadView { node: shard.node.clone(), progress: member.download? })
            }));
        downloads.sort_by(|a, b| a.node.cmp(&b.node));
        downloads.dedup_by(|a, b| a.node == b.node && a.progress == b.progress);
        let slowest = downloads.iter().min_by_key(|download| download.progress.done_bytes);
        let download = slowest.map(|slowest| format!("on {}: {}", slowest.node, progress_words(slowest.progress)));

        let is_at_zero = model.scaling.is_some() && model.replicas == 0 && model.endpoints.is_empty();
        let (status, message) = match (failure, shortfall) {
            (Some(failure), _) if is_at_zero => {
                (ModelStatus::Failing, Some(format!("it has scaled to zero, and last failed {failure}")))
            }
            _ if is_at_zero => {
                (ModelStatus::Idle, Some("it has scaled to zero, and a request starts a replica".into()))
            }
            (Some(failure), _) if is_rolling => (ModelStatus::Halted, Some(failure)),
            (None, None) | (Some(_), _) if up_to_date >= model.replicas && !is_rolling => (ModelStatus::Ready, None),
            (Some(failure), None) => {
                let retry = download.map(|download| format!("; trying again {download}"));
                (ModelStatus::Failing, Some(failure + &retry.unwrap_or_default()))
            }
            (Some(failure), Some(why)) => (ModelStatus::Unschedulable, Some(format!("{why}; last failed {failure}"))),
            (None, Some(why)) => (ModelStatus::Unschedulable, Some(why)),
            _ if self.settling.is_some() => {
                (ModelStatus::Starting, Some("the controller is waiting for agents".into()))
            }
            _ if is_rolling => (ModelStatus::RollingOut, download),
            _ if download.is_some() => (ModelStatus::Downloading, download),
            _ if ejected > 0 => (ModelStatus::Failing, Some(format!("pickers cannot use {ejected} of its replicas"))),
            _ => (
                ModelStatus::Starting,
                managed
                    .awaits_room
                    .then(|| "replicas of other models are draining to make room".into())
                    .filter(|_| roster.count(|_| true) < model.replicas),
            ),
        };
        ModelView {
            name: model.name.clone(),
            served_name: model.served_name.clone(),
            generation: managed.generation,
            observed_generation: managed.observed_generation,
            status,
            message,
            priority: model.priority,
            replicas: model.replicas,
            scaling: model.scaling.map(|scaling| ScalingView { min: scaling.min, max: scaling.max }),
            load: self.load_of(model).map_or(0.0, |load| (load.sequences * 10.0).round() / 10.0),
            revisions: history
                .pins
                .iter()
                .filter(|(source, _)| model.profiles.iter().any(|own| own.workload.source == **source))
                .map(|(source, revision)| (source.clone(), revision.clone()))
                .collect(),
            downloads,
            ready,
            up_to_date,
            endpoints: model.endpoints.len() + model.providers.len(),
            live: roster.count(|_| true),
            rejections: managed
                .shortfall
                .iter()
                .flat_map(|shortfall| &shortfall.rejections)
                .map(ToString::to_string)
                .collect(),
            last_failure: history.last_failure.clone(),
            retry_at: Some(history.backoff.ends()).filter(|ends| now < *ends).map(|ends| ends.as_secs()),
            schedule_failures: managed.schedule_failures.clone(),
            replica_failures: managed.replica_failures,
            preemptions: managed.preemptions,
        }
    }

    fn replica_view(&self, replica: &Replica) -> ReplicaView {
        let spec = &replica.spec;
        let state = match replica.phase {
            _ if replica.members.iter().any(|member| member.failure().is_some()) => "Failed",
            Phase::Stopping => "Stopping",
            Phase::Draining { .. } => "Draining",
            Phase::Live if replica.is_ready() && self.pickers.have_all_ejected(&spec.id) => "Unreachable",
            Phase::Live if replica.is_ready() => "Ready",
            Phase::Live if replica.members.iter().any(|member| member.state() >= Some(ShardState::Starting)) => {
                "Starting"
            }
            Phase::Live => "Pending",
        };
        ReplicaView {
            name: spec.id.clone(),
            model: spec.model.clone(),
            profile: spec.workload.profile.clone(),
            revision: spec.workload.revision(),
            up_to_date: self.histories.get(&spec.model).is_some_and(|history| history.is_current(&spec.workload)),
            for_bench: spec.is_for_bench,
            engine_version: replica.engine_version().map(Into::into),
            state,
            engine: spec.workload.engine,
            pool: spec.pool.clone(),
            fabric: spec.fabric.clone(),
            endpoint: replica.address(),
            created: spec.created.as_secs(),
            shards: spec
                .shards
                .iter()
                .zip(&replica.members)
                .map(|(shard, member)| self.shard_view(shard, member.state()))
                .collect(),
        }
    }

    pub(in crate::fleet) fn shard_view(&self, shard: &ShardSpec, state: Option<ShardState>) -> ShardView {
        let node = self.nodes.get(&shard.node).filter(|node| !node.counts_gpus());
        let gpus = node.into_iter().flat_map(|node| &node.hardware.gpus);
        ShardView {
            node: shard.node.clone(),
            state,
            gpu_count: shard.gpus.len(),
            gpus: node.map(|_| shard.gpus.clone()).unwrap_or_default(),
            gpu_indices: gpus.filter(|gpu| shard.gpus.contains(&gpu.uuid)).map(|gpu| gpu.index).collect(),
            hcas: shard.hcas.clone(),
        }
    }
}

pub(in crate::fleet) fn progress_words(Progress { done_bytes, total_bytes }: Progress) -> String {
    match (done_bytes.saturating_mul(100)).checked_div(total_bytes) {
        Some(percent) => format!("downloading the weights: {percent}% of {}", ByteSize::rounded(total_bytes)),
        None => "listing the weights' files".into(),
    }
}
