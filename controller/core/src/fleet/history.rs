//! The saved state of one model: its failures, backoff, last good revision and benchmarks. It outlives the model's
//! replicas.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use llmgw_config::settings::Controller;
use llmgw_fleet::{Cause, ReplicaSpec, Time, Workload};
use serde::{Deserialize, Serialize};

use super::{benchmarks::Benchmarks, replica::Replica, views::FailureView};
use crate::{
    Model, Profile,
    placement::{AVOID_AFTER_FAILURES, PlacementHistory},
};

/// After this many consecutive failures, a rollout is abandoned or a model counts as crash-looping.
const MAX_ATTEMPTS: u32 = 3;
const FAILURE_LIFETIME: Duration = Duration::from_secs(1800);

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct History {
    /// The workloads of the model's current spec.
    workloads: Vec<Workload>,
    pub(super) backoff: Backoff,
    /// The number of failures of the current workloads since a replica of one last became available.
    pub(super) failures_in_a_row: u32,
    pub(super) last_failure: Option<FailureView>,
    /// The last profiles that were proven to work. A failing rollout falls back to them.
    pub(super) last_good: Vec<Profile>,
    pub(super) last_good_backoff: Backoff,
    /// The GPUs that are reserved for this model, because its old replicas were stopped to make room for their
    /// replacements, or because other models were preempted for it.
    pub(super) vacated: BTreeSet<String>,
    /// The number of replicas that the autoscaler wants of each profile. `None` until its first decision.
    pub(super) mix: Option<BTreeMap<String, u32>>,
    /// The revision that each remote source of weights is pinned to.
    pub(super) pins: BTreeMap<String, String>,
    pub(super) benchmarks: Benchmarks,
    setbacks: Vec<NodeFailures>,
    /// The replicas that a restart has yet to replace.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub(super) restarting: BTreeSet<String>,
    /// The value that the Model's restart annotation last had.
    #[serde(skip_serializing_if = "Option::is_none")]
    restart_annotation: Option<String>,
}

/// An exponential backoff between attempts to start a replica.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Backoff {
    pub(super) failed_at: Time,
    delay: Duration,
}

/// The recent failures of one profile on one node.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct NodeFailures {
    profile: String,
    node: String,
    count: u32,
    at: Time,
}

impl Backoff {
    pub(super) fn ends(&self) -> Time {
        self.failed_at + self.delay
    }

    /// Doubles the delay, and returns whether it did. Replicas that were started together and fail together count once.
    fn extend(&mut self, replica: &ReplicaSpec, settings: &Controller, now: Time) -> bool {
        let was_quiet = now > self.ends() + settings.max_restart_backoff + replica.startup_timeout;
        if !was_quiet && replica.created < self.failed_at && now < self.ends() {
            return false;
        }
        let doubled = if was_quiet { Duration::ZERO } else { self.delay * 2 };
        *self = Self { failed_at: now, delay: doubled.max(settings.restart_backoff).min(settings.max_restart_backoff) };
        true
    }
}

impl History {
    /// Returns whether the Model's restart annotation has a new value.
    pub(super) fn note_restart_annotation(&mut self, model: &Model) -> bool {
        let is_new = model.restart_annotation.is_some() && model.restart_annotation != self.restart_annotation;
        if is_new {
            self.restart_annotation.clone_from(&model.restart_annotation);
        }
        is_new
    }

    /// Resets the failure history if the model's workloads have changed.
    pub(super) fn reset_if_workloads_changed(&mut self, model: &Model) {
        // A Model that is seen for the first time may carry an old restart annotation, which must not trigger a
        // restart.
        if self.workloads.is_empty() {
            self.note_restart_annotation(model);
        }
        let workloads: Vec<Workload> = model.profiles.iter().map(|profile| profile.workload.clone()).collect();
        if workloads != self.workloads {
            let Self { last_good, vacated, mix, mut pins, mut benchmarks, restarting, restart_annotation, .. } =
                std::mem::take(self);
            let in_use = || workloads.iter().chain(last_good.iter().map(|profile| &profile.workload));
            pins.retain(|source, _| in_use().any(|workload| workload.source == *source));
            benchmarks.0.retain(|profile, _| model.profile(profile).is_some());
            *self = Self {
                workloads,
                last_good,
                vacated,
                mix,
                pins,
                benchmarks,
                restarting,
                restart_annotation,
                ..Self::default()
            };
        }
        if model.scaling.is_none() {
            self.mix = None;
        }
    }

    /// Whether the replica matches the model's current spec, and was started after the last restart.
    pub(super) fn is_up_to_date(&self, replica: &ReplicaSpec) -> bool {
        self.is_current(&replica.workload) && !self.restarting.contains(&replica.id)
    }

    pub(super) fn is_current(&self, workload: &Workload) -> bool {
        self.workloads.contains(workload)
    }

    pub(super) fn is_last_good(&self, workload: &Workload) -> bool {
        self.last_good.iter().any(|profile| profile.workload == *workload)
    }

    pub(super) fn is_stable(&self) -> bool {
        self.failures_in_a_row == 0 && self.setbacks.is_empty() && self.vacated.is_empty()
    }

    pub(super) fn is_rolling(&self) -> bool {
        self.last_good.iter().any(|profile| !self.is_current(&profile.workload))
    }

    /// Whether the model has failed so often and so recently that no request should wait for it, and no replica be
    /// preempted for it.
    pub(super) fn is_crash_looping(&self, now: Time) -> bool {
        self.failures_in_a_row >= MAX_ATTEMPTS && !self.is_rolling() && now < self.backoff.failed_at + FAILURE_LIFETIME
    }

    /// Whether the new revision, or a restart, has failed so often that it may only use spare capacity.
    pub(super) fn is_abandoned(&self) -> bool {
        (self.is_rolling() || !self.restarting.is_empty()) && self.failures_in_a_row >= MAX_ATTEMPTS
    }

    pub(super) fn record(&mut self, replica: &Replica, failure: FailureView, settings: &Controller, now: Time) {
        let is_current = self.is_current(&replica.spec.workload);
        let is_models_fault = failure.cause != Cause::Disruption;
        // If a replica was disrupted before it ever became ready, the same may happen at every start, so back off then
        // too.
        let may_recur = is_models_fault || replica.ready_since.is_none();
        let replica = &replica.spec;
        if may_recur {
            let backoff = if is_current { &mut self.backoff } else { &mut self.last_good_backoff };
            let is_new_failure = backoff.extend(replica, settings, now);
            if is_new_failure && is_current && is_models_fault {
                self.failures_in_a_row += 1;
            }
        }
        if may_recur && is_current {
            let profile = replica.workload.profile.clone();
            let node = failure.node.clone();
            // A missing prerequisite, such as the weights, will still be missing next time, so avoid the node at once.
            // A crash may not happen again.
            let weight = if failure.cause == Cause::Prerequisite { AVOID_AFTER_FAILURES } else { 1 };
            let count = self.recent_failures(&profile, &node) + weight;
            self.setbacks.retain(|other| (&other.profile, &other.node) != (&profile, &node));
            self.setbacks.push(NodeFailures { profile, node, count, at: now });
        }
        // The failure that halts a rollout must not be overwritten by an unrelated one.
        if (is_current && is_models_fault) || self.failures_in_a_row == 0 {
            self.last_failure = Some(failure);
        }
    }

    pub(super) fn expire(&mut self, now: Time) {
        if self.is_crash_looping(now) {
            self.vacated.clear();
        }
        self.setbacks.retain(|setback| now < setback.at + FAILURE_LIFETIME);
    }

    pub(super) fn reset_failures(&mut self) {
        self.backoff = Backoff::default();
        self.last_good_backoff = Backoff::default();
        self.failures_in_a_row = 0;
        self.setbacks.clear();
    }
}

impl PlacementHistory for History {
    fn revision(&self, workload: &Workload) -> Option<String> {
        self.pins.get(&workload.source).cloned().or_else(|| workload.remote()?.commit().map(Into::into))
    }

    fn recent_failures(&self, profile: &str, node: &str) -> u32 {
        let own = self.setbacks.iter().find(|setback| setback.node == node && setback.profile == profile);
        own.map_or(0, |setback| setback.count)
    }
}
