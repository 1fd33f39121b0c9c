//! The controller's view of the fleet, and the reconciliation that makes the fleet match the catalog.
//!
//! Callers pass in reports, call [`Fleet::reconcile`], save [`Fleet::checkpoint`], and only then act on the result.
//! [`Fleet`] only ties its parts together. Begin with `model` for what is held for each Model, `rollout` for what is
//! decided next, and `reconcile` for how that is carried out.

mod agents;
mod benchmark_run;
mod benchmarks;
mod checkpoint;
mod drain_preview;
mod error;
mod event;
mod fabrics;
mod failures;
mod health;
mod history;
mod live_replicas;
mod model;
mod models;
mod nodes;
mod observations;
mod pickers;
mod pins;
mod plan;
mod preemption;
mod progress;
mod reconcile;
mod replica;
mod replicas;
mod rollout;
mod routes;
mod scaling;
mod snapshot;
mod unplaced;
pub mod views;

use std::collections::BTreeMap;

pub use agents::ConnectError;
pub use benchmark_run::{BenchEngine, BenchTarget, Readiness};
pub use checkpoint::{Checkpoint, CheckpointPart};
pub use drain_preview::{DrainOutcome, DrainPreview, ReplicaDrainPreview};
pub use error::AdminError;
pub use event::{Event, Subject};
pub use health::Health;
use llmgw_config::settings::Controller;
use llmgw_fleet::{Command, NodeReport, Time};
pub use observations::{OBSERVATION_LIFETIME, Observation, Outcomes};
pub use pickers::PickerReport;
pub use routes::Route;
pub use unplaced::Unplaced;

use self::{
    agents::AgentHandler,
    benchmark_run::{BenchmarkRun, Choice},
    event::Outbox,
    failures::FailureHandler,
    health::HealthProblem,
    models::Models,
    nodes::Nodes,
    pickers::Pickers,
    reconcile::Pass,
    replicas::Replicas,
    routes::Routes,
    snapshot::Snapshot,
    views::{BenchmarkView, ModelView, NodeView, PlacementView, PlanView, PoolView, ReplicaView},
};
use crate::{Catalog, ClusterNode, Cordon, capacity::Measurement, entropy::Entropy};

/// The controller's state machine. It takes reports and the time, and produces routes, commands and events.
#[derive(Debug)]
pub struct Fleet {
    settings: Controller,
    epoch: u64,
    started: Time,
    /// `None` once the controller has stopped waiting for agents.
    settling: Option<Settling>,
    models: Models,
    nodes: Nodes,
    replicas: Replicas,
    pickers: Pickers,
    routes: Routes,
    outbox: Outbox,
    entropy: Entropy,
}

/// The wait for agents after a start, during which nothing is placed or stopped.
#[derive(Debug, Clone, Copy)]
struct Settling {
    until: Time,
    /// The controller started without a checkpoint, so it cannot tell when all agents have reported.
    lacks_checkpoint: bool,
}

impl Fleet {
    /// Replicas' secrets are derived from `seed`, so it must be secret too.
    pub fn new(
        settings: Controller,
        catalog: Catalog,
        checkpoint: Option<Checkpoint>,
        seed: [u8; 32],
        now: Time,
    ) -> Self {
        let settling = Some(Settling { until: now + settings.startup_grace, lacks_checkpoint: checkpoint.is_none() });
        let next_epoch = checkpoint.as_ref().map_or(0, Checkpoint::next_epoch);
        let (mut nodes, replicas, histories) = checkpoint.unwrap_or_default().restore(now);
        nodes.set_pools(catalog.pools, catalog.rejected_pools);
        let mut outbox = Outbox::default();
        let mut models = Models::default();
        models.replace(catalog.models, histories, &mut outbox);
        Self {
            settings,
            epoch: next_epoch.max(now.as_millis() as u64),
            started: now,
            settling,
            models,
            nodes,
            replicas,
            pickers: Pickers::new(now),
            routes: Routes::default(),
            outbox,
            entropy: Entropy::new(seed),
        }
    }

    /// Switches to Kubernetes mode. The checkpoint must then list every replica that may be running, and `epoch` comes
    /// from the Lease.
    pub fn in_cluster(mut self, nodes: BTreeMap<String, ClusterNode>, epoch: u64) -> Self {
        self.epoch = epoch;
        self.nodes.set_cluster(nodes);
        self
    }

    /// A number that is greater than the previous controller's epoch.
    pub fn epoch(&self) -> u64 {
        self.epoch
    }

    /// Whether the controller has heard from all expected agents, or has stopped waiting for them.
    pub fn has_settled(&self) -> bool {
        self.settling.is_none()
    }

    /// Whether the controller has just started, so that agents or pickers may not have connected yet.
    pub fn is_catching_up(&self, now: Time) -> bool {
        !self.has_settled() || (!self.pickers.are_watching() && now < self.started + pickers::RECONNECT_GRACE)
    }

    // Inputs from the catalog, Kubernetes, agents and pickers.

    pub fn set_catalog(&mut self, catalog: Catalog) {
        self.nodes.set_pools(catalog.pools, catalog.rejected_pools);
        self.models.replace(catalog.models, BTreeMap::new(), &mut self.outbox);
    }

    pub fn set_cluster_nodes(&mut self, nodes: BTreeMap<String, ClusterNode>) {
        self.nodes.set_cluster(nodes);
    }

    /// Records an eviction request. This distinguishes a Kubernetes drain from a cordon, which moves no replica.
    pub fn eviction_asked(&mut self, replica: &str, rank: usize) {
        if let Some(node) = self.replicas.node_of(replica, rank).ok().and_then(|name| self.nodes.get_mut(name)) {
            node.evictions.insert(replica.into());
            node.forget_past_evictions();
        }
    }

    /// Retires a replica whose resource has been deleted.
    pub fn replica_deleted(&mut self, id: &str, now: Time) {
        if let Some(replica) = self.replicas.get_mut(id).filter(|replica| replica.is_live()) {
            replica.retire(now);
            self.outbox.note("replica retiring", Subject::replica(&replica.spec), "it is deleted");
        }
    }

    /// Handles the first report on an agent's stream. The stream replaces any earlier one from the same agent.
    pub fn agent_connected(&mut self, report: NodeReport, now: Time) -> Result<(), ConnectError> {
        self.agents().connected(report, now)
    }

    /// Returns whether the report changes anything besides the GPUs' readings.
    pub fn agent_reported(&mut self, report: NodeReport, now: Time) -> bool {
        self.agents().reported(report, now)
    }

    /// Handles an agent whose stream has ended, or that has missed its heartbeats.
    pub fn agent_disconnected(&mut self, name: &str, now: Time) {
        self.agents().disconnected(name, now);
    }

    /// Records a report from the picker whose watch stream has the id `stream`. Returns whether anything has changed
    /// besides the load figures.
    pub fn picker_reported(&mut self, stream: u64, report: PickerReport) -> bool {
        self.pickers.record_report(stream, report)
    }

    pub fn picker_disconnected(&mut self, stream: u64, now: Time) {
        self.pickers.record_disconnect(stream, now);
    }

    /// Records a picker's ejections and request outcomes. `stream` is the id of the stream that they arrived on.
    pub fn picker_observed(&mut self, stream: u64, observation: Observation, now: Time) {
        self.pickers.observations.add(stream, observation, now);
    }

    /// Records that an earlier controller had pickers, so that the Models' health is unknown until a picker reports.
    pub fn expect_pickers(&mut self) {
        self.pickers.observations.has_had_any = true;
    }

    pub fn observations_ended(&mut self, stream: u64) {
        self.pickers.observations.remove(stream);
    }

    /// Stops waiting for a picker that is known to be gone.
    pub fn forget_picker(&mut self, name: &str) {
        self.pickers.forget(name);
    }

    // Reconciliation and its outputs.

    /// Handles failures, scales and places replicas, updates the routes, and queues commands for the agents.
    pub fn reconcile(&mut self, now: Time) {
        let has_heard_all = self.nodes.have_all_reported();
        if let Some(settling) = self.settling
            && (now >= settling.until || (has_heard_all && !settling.lacks_checkpoint))
        {
            self.settling = None;
        }
        self.replicas.note_ready(&mut self.outbox, now);
        self.pickers.note_requests(now);
        if !self.has_settled() {
            self.nodes.refresh_allocations(&self.replicas);
            self.refresh_routes(now);
            return;
        }

        self.nodes.age(&self.settings, &mut self.outbox, now);
        self.failures(now).stop_broken_replicas();
        self.replicas.remove_finished(|node| self.nodes.is_lost(node), &mut self.outbox);
        self.nodes.refresh_allocations(&self.replicas);
        if self.settings.verify_fabrics {
            fabrics::verify(&mut self.nodes, &mut self.outbox);
        }
        pins::pin_weights(&mut self.models, &mut self.replicas, &mut self.outbox);
        for state in self.models.iter_mut() {
            state.note_engine_versions(&self.replicas, &mut self.outbox);
            state.follow_restarts(&self.replicas, &mut self.outbox);
        }
        self.pass(now).run();
        self.refresh_routes(now);

        let timeout = self.settings.drain_timeout;
        self.pickers.forget_cut_off(timeout, now);
        self.replicas.finish_drains(&self.pickers, self.routes.generation, timeout, &mut self.outbox, now);
        self.agents().issue_commands();
    }

    /// Re-evaluates each Model's health from the pickers' current observations. Returns whether any has changed.
    pub fn review_health(&mut self, now: Time) -> bool {
        self.pickers.observations.expire(now);
        let problems = Vec::from_iter(self.models.iter().map(|state| HealthProblem::of(self.snapshot(), state, now)));
        let mut has_changed = false;
        for (state, problem) in self.models.iter_mut().zip(problems) {
            has_changed |= state.note_problem(problem, &mut self.outbox);
        }
        has_changed
    }

    /// Only brings the routes up to date, which costs far less than a pass.
    pub fn reroute(&mut self, now: Time) {
        self.replicas.note_ready(&mut self.outbox, now);
        self.refresh_routes(now);
    }

    /// The routes and their generation. `None` while they might lack replicas that are serving.
    pub fn routes(&self) -> Option<(u64, &[Route])> {
        let is_unsure = self.lacks_checkpoint() && self.models.iter().any(|state| !state.model.profiles.is_empty());
        (self.routes.generation > 0 && !is_unsure).then_some((self.routes.generation, &self.routes.list))
    }

    /// Takes the pending commands, each with the name of its node, in the order in which they must be sent.
    pub fn take_commands(&mut self) -> Vec<(String, Command)> {
        std::mem::take(&mut self.outbox.commands)
    }

    pub fn take_events(&mut self) -> Vec<Event> {
        std::mem::take(&mut self.outbox.events)
    }

    /// The state to save. `None` while the next controller would mistake a partial list of nodes for the whole fleet.
    pub fn checkpoint(&self) -> Option<Checkpoint> {
        (!self.lacks_checkpoint()).then(|| Checkpoint::of(self.snapshot(), self.epoch))
    }

    // Admin commands.

    /// Cordons or drains a node. A weaker cordon does not replace a stronger one.
    pub fn cordon(&mut self, name: &str, cordon: Cordon) -> Result<(), AdminError> {
        self.check_can_save()?;
        self.nodes.cordon(name, cordon, &mut self.outbox)
    }

    /// Ends a node's cordon or drain, and releases its GPUs from quarantine.
    pub fn uncordon(&mut self, name: &str) -> Result<(), AdminError> {
        self.check_can_save()?;
        self.nodes.uncordon(name, &mut self.outbox)
    }

    /// Forgets a disconnected node, and stops its replicas without a drain.
    pub fn delete_node(&mut self, name: &str) -> Result<(), AdminError> {
        self.check_can_save()?;
        self.nodes.delete(name, &mut self.replicas, &mut self.outbox)
    }

    /// Ends a model's backoff, and lets a halted rollout try again.
    pub fn retry(&mut self, model: &str) -> Result<(), AdminError> {
        self.models.find_mut(model)?.retry(&self.replicas);
        Ok(())
    }

    /// Replaces a model's replicas within the limits of its `rollout`.
    pub fn restart(&mut self, model: &str) -> Result<(), AdminError> {
        if !self.has_settled() {
            return Err(AdminError::Settling);
        }
        let state = self.models.find_mut(model)?;
        if state.model.profiles.is_empty() {
            return Err(AdminError::NothingToRestart(model.into()));
        }
        state.restart(&self.replicas, &mut self.outbox);
        Ok(())
    }

    /// Starts a benchmark on the named replica, on a replica of an idle model, or else on a new one.
    /// [`Self::end_bench`] must follow.
    pub fn begin_bench(
        &mut self,
        model: &str,
        profile: Option<&str>,
        replica: Option<&str>,
        now: Time,
    ) -> Result<BenchTarget, AdminError> {
        if !self.has_settled() {
            return Err(AdminError::Settling);
        }
        let (choice, runner) = benchmark_run::choose(self.snapshot(), self.models.find(model)?, profile, replica, now)?;
        let id = match choice {
            Choice::Existing(id) => id,
            Choice::New(placement) => self.pass(now).create(model, *placement, true),
        };
        let state = self.models.find_mut(model)?;
        state.benchmark_run = Some(BenchmarkRun::new(id.clone(), replica.is_some()));
        Ok(BenchTarget::new(state, id, runner))
    }

    /// Whether the benchmark's replica is ready. Applies only to a replica that llmgw runs.
    pub fn bench_readiness(&self, model: &str) -> Result<Readiness, AdminError> {
        let benchmark_run = self.models.find(model)?.benchmark_run.as_ref();
        benchmark_run.ok_or_else(|| AdminError::UnknownModel(model.into()))?.readiness(&self.replicas)
    }

    pub fn end_bench(&mut self, model: &str) {
        if let Some(state) = self.models.get_mut(model) {
            state.benchmark_run = None;
        }
    }

    pub fn record_measurement(&mut self, model: &str, profile: &str, latest: Measurement) -> Result<(), AdminError> {
        self.check_can_save()?;
        self.models.find_mut(model)?.record_measurement(profile, latest, &mut self.outbox)
    }

    /// Makes routing, admission and scaling follow the profile's latest measurement.
    pub fn apply_measurement(&mut self, model: &str, profile: Option<&str>) -> Result<(), AdminError> {
        self.check_can_save()?;
        self.models.find_mut(model)?.apply_measurement(profile, &mut self.outbox)
    }

    pub fn forget_measurement(&mut self, model: &str, profile: Option<&str>) -> Result<(), AdminError> {
        self.check_can_save()?;
        self.models.find_mut(model)?.forget_measurement(profile, &mut self.outbox)
    }

    // Admin queries.

    pub fn model_views(&self, now: Time) -> Vec<ModelView> {
        self.models.iter().map(|state| ModelView::of(self.snapshot(), state, now)).collect()
    }

    pub fn replica_views(&self) -> Vec<ReplicaView> {
        self.replicas.iter().map(|replica| ReplicaView::of(self.snapshot(), replica)).collect()
    }

    pub fn node_views(&self) -> Vec<NodeView> {
        self.nodes.by_name.iter().map(|(name, node)| NodeView::of(self.snapshot(), name, node)).collect()
    }

    pub fn node_view(&self, name: &str) -> Option<NodeView> {
        self.nodes.get(name).map(|node| NodeView::of(self.snapshot(), name, node))
    }

    pub fn pool_views(&self) -> Vec<PoolView> {
        PoolView::all(self.snapshot())
    }

    pub fn benchmark_views(&self) -> Vec<BenchmarkView> {
        self.models.iter().flat_map(BenchmarkView::all_of).collect()
    }

    /// The replicas that cannot be placed until more nodes are added.
    pub fn unplaced(&self, now: Time) -> Vec<Unplaced> {
        self.models.iter().filter_map(|state| Unplaced::of(self.snapshot(), state, now)).collect()
    }

    /// The replica id and the rank of each shard that was placed before `time`, and whose pod may still be unscheduled.
    /// Shards on disconnected nodes are left out.
    pub fn shards_pending_since(&self, time: Time) -> Vec<(String, usize)> {
        let mut pending = Vec::new();
        for replica in self.replicas.iter().filter(|replica| replica.is_live() && replica.spec.created < time) {
            for (rank, (shard, member)) in replica.spec.shards.iter().zip(&replica.members).enumerate() {
                if member.may_lack_pod() && self.nodes.is_connected(&shard.node) {
                    pending.push((replica.spec.id.clone(), rank));
                }
            }
        }
        pending
    }

    /// Whether a shard is orphaned: its replica is no longer tracked, and its node is lost, so no agent will stop it.
    pub fn is_stray(&self, replica: &str, node: &str) -> bool {
        self.has_settled() && self.replicas.get(replica).is_none() && self.nodes.is_lost(node)
    }

    /// Where one more replica would go, and why not anywhere else.
    pub fn explain_placement(&self, model: &str, now: Time) -> Result<PlacementView, AdminError> {
        Ok(PlacementView::of(self.snapshot(), self.models.find(model)?, now))
    }

    /// What would become of a node's replicas under this cordon.
    pub fn preview_drain(&self, node: &str, cordon: Cordon, now: Time) -> Result<DrainPreview, AdminError> {
        if !self.has_settled() {
            return Err(AdminError::Settling);
        }
        DrainPreview::of(self.snapshot(), node, cordon, now)
    }

    /// Finds the cheapest mix of replicas that serves `target_rps` requests a second.
    pub fn plan(&self, model: &str, target_rps: f64) -> Result<PlanView, AdminError> {
        Ok(plan::plan(self.snapshot(), self.models.find(model)?, target_rps))
    }

    /// The node that has a replica's shard.
    pub fn node_of(&self, replica: &str, rank: usize) -> Result<&str, AdminError> {
        self.replicas.node_of(replica, rank)
    }

    /// The names of the disconnected pickers that drains still wait for.
    pub fn cut_off_pickers(&self) -> Vec<String> {
        self.pickers.cut_off()
    }

    fn lacks_checkpoint(&self) -> bool {
        self.settling.is_some_and(|settling| settling.lacks_checkpoint)
    }

    /// Fails while there is no checkpoint yet in which a change could be saved.
    fn check_can_save(&self) -> Result<(), AdminError> {
        if self.lacks_checkpoint() { Err(AdminError::Settling) } else { Ok(()) }
    }

    fn refresh_routes(&mut self, now: Time) {
        let is_in_outage = self.nodes.are_in_outage(&self.settings);
        self.routes.replace(routes::of(self.snapshot(), is_in_outage, now));
    }

    fn snapshot(&self) -> Snapshot<'_> {
        let Self { models, nodes, replicas, pickers, .. } = self;
        Snapshot { models, nodes, replicas, pickers, is_settling: !self.has_settled() }
    }

    fn agents(&mut self) -> AgentHandler<'_> {
        AgentHandler { nodes: &mut self.nodes, replicas: &mut self.replicas, outbox: &mut self.outbox }
    }

    fn failures(&mut self, now: Time) -> FailureHandler<'_> {
        let Self { settings, started, models, nodes, replicas, pickers, outbox, .. } = self;
        FailureHandler { settings, started: *started, models, nodes, replicas, pickers, outbox, now }
    }

    fn pass(&mut self, now: Time) -> Pass<'_> {
        let Self { models, nodes, replicas, pickers, outbox, entropy, .. } = self;
        Pass { models, nodes, replicas, pickers, outbox, entropy, now }
    }
}
