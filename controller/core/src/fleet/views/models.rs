//! Builds the views of Models, replicas and placements.

use llmgw_config::ByteSize;
use llmgw_fleet::{ShardSpec, ShardState, Time, remote::Progress};

use super::{
    DownloadView, ModelStatus, ModelView, PlacementView, PoolVerdict, ReplicaState, ReplicaView, ScalingView,
    ShardView, VerdictView,
};
use crate::{
    fleet::{
        health::{Assessment, HealthProblem},
        model::ModelState,
        replica::{Phase, Replica},
        snapshot::{NONE_LEAVING, Snapshot},
    },
    placement::{Placement, PoolResult},
};

const NO_TOOL_PARSER: &str = "no parser is known for its tool calls; name one with --tool-call-parser in `args`";

/// How many of a Model's replicas are in each condition.
struct ReplicaCounts {
    /// Replicas that are starting or serving.
    live: u32,
    /// Serving replicas of the current revision.
    up_to_date: u32,
    /// Replicas that their agents report as ready, but that the pickers have ejected.
    ejected: u32,
}

impl ModelView {
    pub(in crate::fleet) fn of(fleet: Snapshot<'_>, state: &ModelState, now: Time) -> Self {
        let ModelState { model, history, .. } = state;
        let live_replicas = fleet.live_replicas(state, now);
        let ready = live_replicas.count(|entry| fleet.is_serving(entry.replica));
        let counts = ReplicaCounts {
            live: live_replicas.count(|_| true),
            up_to_date: live_replicas.count(|entry| entry.is_current && fleet.is_serving(entry.replica)),
            ejected: live_replicas.count(|entry| entry.replica.is_ready()) - ready,
        };
        let downloads = downloads_of(live_replicas.0.iter().map(|entry| entry.replica));

        let (status, mut message) = replica_status(fleet, state, &counts, &downloads);
        if status == ModelStatus::Ready && live_replicas.count(|entry| entry.replica.lacks_tool_parser()) > 0 {
            message = Some(NO_TOOL_PARSER.into());
        }
        let endpoints = model.endpoints.len() + model.providers.len();
        let has_engine = ready > 0 || endpoints > 0;
        let Assessment { health, status, message } =
            Assessment::new(status, message, has_engine, HealthProblem::of(fleet, state, now));
        Self {
            name: model.name.clone(),
            served_name: model.served_name.clone(),
            generation: state.generation,
            observed_generation: state.observed_generation,
            health,
            status,
            message,
            priority: model.priority,
            replicas: model.replicas,
            scaling: model.scaling.map(|scaling| ScalingView { min: scaling.min, max: scaling.max }),
            load: fleet.load_of(model).map_or(0.0, |load| (load.sequences * 10.0).round() / 10.0),
            revisions: history
                .pins
                .iter()
                .filter(|(source, _)| model.profiles.iter().any(|profile| profile.workload.source == **source))
                .map(|(source, revision)| (source.clone(), revision.clone()))
                .collect(),
            downloads,
            ready,
            up_to_date: counts.up_to_date,
            endpoints,
            live: counts.live,
            rejections: state
                .shortfall
                .iter()
                .flat_map(|shortfall| &shortfall.rejections)
                .map(ToString::to_string)
                .collect(),
            last_failure: history.last_failure.clone(),
            retry_at: Some(history.backoff.ends()).filter(|ends| now < *ends).map(|ends| ends.as_secs()),
            schedule_failures: state.schedule_failures.clone(),
            replica_failures: state.replica_failures,
            preemptions: state.preemptions,
        }
    }
}

/// Lists the downloads of weights that these replicas are waiting for, by node.
fn downloads_of<'a>(replicas: impl Iterator<Item = &'a Replica>) -> Vec<DownloadView> {
    let mut downloads: Vec<DownloadView> = Vec::new();
    for replica in replicas {
        for (shard, member) in replica.spec.shards.iter().zip(&replica.members) {
            if let Some(progress) = member.download {
                downloads.push(DownloadView { node: shard.node.clone(), progress });
            }
        }
    }
    downloads.sort_by(|a, b| a.node.cmp(&b.node));
    downloads.dedup_by(|a, b| a.node == b.node && a.progress == b.progress);
    downloads
}

/// Whether a rollout is under way. An outdated replica that is stuck stopping on an unready node does not count.
fn is_rolling_out(fleet: Snapshot<'_>, state: &ModelState) -> bool {
    let ModelState { model, history, .. } = state;
    let is_stranded = |shard: &ShardSpec| fleet.nodes.get(&shard.node).is_some_and(|node| node.is_unready());
    let is_outdated = |replica: &Replica| {
        !history.is_up_to_date(&replica.spec) && (replica.is_live() || !replica.spec.shards.iter().any(is_stranded))
    };
    fleet.replicas.of_model(&model.name).any(is_outdated) || history.is_rolling()
}

/// A Model's status and message as its replicas show them, before the pickers' reports are considered.
fn replica_status(
    fleet: Snapshot<'_>,
    state: &ModelState,
    counts: &ReplicaCounts,
    downloads: &[DownloadView],
) -> (ModelStatus, Option<String>) {
    let ModelState { model, history, .. } = state;
    let failure = history.last_failure.as_ref().filter(|_| history.failures_in_a_row > 0);
    let failure = failure.map(|failure| format!("on {}: {}", failure.node, failure.message));

    let is_scaled_to_zero = model.scaling.is_some() && model.replicas == 0 && model.endpoints.is_empty();
    if is_scaled_to_zero {
        return match failure {
            Some(failure) => (ModelStatus::Failing, Some(format!("it has scaled to zero, and last failed {failure}"))),
            None => (ModelStatus::Idle, Some("it has scaled to zero, and a request starts a replica".into())),
        };
    }

    let is_rolling = is_rolling_out(fleet, state);
    let has_all_replicas = counts.up_to_date >= model.replicas && !is_rolling;
    let shortfall = state.shortfall.as_ref().map(ToString::to_string);
    let slowest = downloads.iter().min_by_key(|download| download.progress.done_bytes);
    let download = slowest.map(|slowest| format!("on {}: {}", slowest.node, describe_download(slowest.progress)));
    match (failure, shortfall) {
        (Some(failure), _) if is_rolling => (ModelStatus::Halted, Some(failure)),
        (None, None) | (Some(_), _) if has_all_replicas => (ModelStatus::Ready, None),
        (Some(failure), None) => {
            let retry = download.map(|download| format!("; trying again {download}"));
            (ModelStatus::Failing, Some(failure + &retry.unwrap_or_default()))
        }
        (Some(failure), Some(why)) => (ModelStatus::Unschedulable, Some(format!("{why}; last failed {failure}"))),
        (None, Some(why)) => (ModelStatus::Unschedulable, Some(why)),
        _ if fleet.is_settling => (ModelStatus::Unknown, Some("the controller is waiting for agents".into())),
        _ if is_rolling => (ModelStatus::RollingOut, download),
        _ if download.is_some() => (ModelStatus::Downloading, download),
        // `Assessment::new` adds the message, from the pickers' reports.
        _ if counts.ejected > 0 => (ModelStatus::Failing, None),
        _ if state.awaits_room && counts.live < model.replicas => {
            (ModelStatus::Starting, Some("replicas of other models are draining to make room".into()))
        }
        _ => (ModelStatus::Starting, None),
    }
}

impl ReplicaView {
    pub(in crate::fleet) fn of(fleet: Snapshot<'_>, replica: &Replica) -> Self {
        let spec = &replica.spec;
        let is_reported = spec.shards.iter().all(|shard| fleet.nodes.is_connected(&shard.node));
        let is_probed = replica.is_ready() && fleet.pickers.are_watching();
        let state = match replica.phase {
            _ if replica.members.iter().any(|member| member.failure().is_some()) => ReplicaState::Failed,
            Phase::Stopping => ReplicaState::Stopping,
            Phase::Draining { .. } => ReplicaState::Draining,
            Phase::Live if !is_reported && !is_probed => ReplicaState::Unknown,
            Phase::Live if replica.is_ready() && fleet.pickers.have_all_ejected(&spec.id) => ReplicaState::Unreachable,
            Phase::Live if replica.is_ready() => ReplicaState::Ready,
            Phase::Live if replica.members.iter().any(|member| member.state() >= Some(ShardState::Starting)) => {
                ReplicaState::Starting
            }
            Phase::Live => ReplicaState::Pending,
        };
        Self {
            name: spec.id.clone(),
            model: spec.model.clone(),
            profile: spec.workload.profile.clone(),
            revision: spec.workload.revision(),
            up_to_date: fleet.models.get(&spec.model).is_some_and(|state| state.history.is_up_to_date(spec)),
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
                .map(|(shard, member)| ShardView::of(fleet, shard, member.state()))
                .collect(),
        }
    }
}

impl ShardView {
    fn of(fleet: Snapshot<'_>, shard: &ShardSpec, state: Option<ShardState>) -> Self {
        let node = fleet.nodes.get(&shard.node).filter(|node| !node.counts_gpus());
        let gpus = node.into_iter().flat_map(|node| &node.hardware.gpus);
        Self {
            node: shard.node.clone(),
            state: state.filter(|_| fleet.nodes.is_connected(&shard.node)),
            gpu_count: shard.gpus.len(),
            gpus: node.map(|_| shard.gpus.clone()).unwrap_or_default(),
            gpu_indices: gpus.filter(|gpu| shard.gpus.contains(&gpu.uuid)).map(|gpu| gpu.index).collect(),
            hcas: shard.hcas.clone(),
        }
    }
}

impl PlacementView {
    pub(in crate::fleet) fn of(fleet: Snapshot<'_>, state: &ModelState, now: Time) -> Self {
        let withheld = fleet.withheld_from(&state.model);
        let request = fleet.request(state, &state.model.profiles, NONE_LEAVING, &withheld);
        let chosen = request.place().ok();
        let view = |verdict: PoolResult| match verdict {
            Ok(placement) => {
                let is_same_placement =
                    |chosen: &&Placement| (&chosen.profile, &chosen.pool) == (&placement.profile, &placement.pool);
                let chosen = chosen.as_ref().filter(is_same_placement);
                let placement = chosen.unwrap_or(&placement);
                VerdictView {
                    profile: placement.profile.workload.profile.clone(),
                    pool: Some(placement.pool.clone()),
                    verdict: if chosen.is_some() { PoolVerdict::Chosen } else { PoolVerdict::Fits },
                    reason: None,
                    message: placement.warning.clone(),
                    shards: placement.shards.iter().map(|shard| ShardView::of(fleet, shard, None)).collect(),
                }
            }
            Err(rejection) => VerdictView {
                profile: rejection.profile,
                pool: rejection.pool,
                verdict: PoolVerdict::Rejected,
                reason: Some(rejection.reason.into()),
                message: Some(rejection.message),
                shards: Vec::new(),
            },
        };
        Self { model: ModelView::of(fleet, state, now), pools: request.explain().into_iter().map(view).collect() }
    }
}

pub(in crate::fleet) fn describe_download(Progress { done_bytes, total_bytes }: Progress) -> String {
    match (done_bytes.saturating_mul(100)).checked_div(total_bytes) {
        Some(percent) => format!("downloading the weights: {percent}% of {}", ByteSize::rounded(total_bytes)),
        None => "listing the weights' files".into(),
    }
}
