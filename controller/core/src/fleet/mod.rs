//! The fleet as the controller sees it, and the steps that bring it to what the catalog asks.
//!
//! Callers pass on what they hear, call [`Fleet::reconcile`], save [`Fleet::memory`], and only then act on the result.

mod admin;
mod agents;
mod benchmarks;
mod cluster;
mod fabrics;
mod failures;
mod history;
mod memory;
mod pairs;
mod pickers;
mod pins;
mod plan;
mod preemption;
mod progress;
mod reconcile;
mod replica;
mod rollout;
mod roster;
mod routes;
mod scaling;
mod steps;
mod trial;
pub mod views;

use std::collections::{BTreeMap, BTreeSet};

pub use admin::AdminError;
pub use agents::Refusal;
use llmgw_config::settings::Controller;
use llmgw_fleet::{Command, ReplicaSpec, Time};
pub use memory::{Memory, Part};
pub use pickers::PickerReport;
pub use routes::Route;
pub use trial::{BenchTarget, Readiness, Runner};

use self::{history::History, pickers::Pickers, replica::Replicas, rollout::Shortfall, trial::Trial};
use crate::{
    ByName, Catalog, ClusterNode, Model, Pool, Profile,
    capacity::{Capacity, demand::Demand},
    entropy::Entropy,
    node::Node,
    placement::{Reason, Request},
};

/// For a placement that waits for no replica to leave.
const NONE_LEAVING: &BTreeSet<&str> = &BTreeSet::new();

/// Something that an operator would want to find in the log.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Event {
    pub what: &'static str,
    pub is_warning: bool,
    pub subject: Subject,
    pub detail: String,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Subject {
    Node(String),
    Model(String),
    Replica { id: String, model: String },
}

impl Subject {
    fn replica(spec: &ReplicaSpec) -> Self {
        Self::Replica { id: spec.id.clone(), model: spec.model.clone() }
    }

    fn node(name: &str) -> Self {
        Self::Node(name.into())
    }

    pub fn name(&self) -> &str {
        let (Self::Node(name) | Self::Model(name) | Self::Replica { id: name, .. }) = self;
        name
    }
}

#[derive(Debug)]
pub struct Fleet {
    settings: Controller,
    epoch: u64,
    started: Time,
    /// `None` once it acts.
    settling: Option<Settling>,
    pools: Vec<Pool>,
    rejected_pools: Vec<String>,
    models: BTreeMap<String, Managed>,
    /// By model. Read from memory before the catalog is known.
    histories: BTreeMap<String, History>,
    nodes: ByName<Node>,
    /// `None` outside Kubernetes.
    cluster: Option<BTreeMap<String, ClusterNode>>,
    replicas: Replicas,
    /// By model.
    trials: BTreeMap<String, Trial>,
    fabrics_have_changed: bool,
    pickers: Pickers,
    routes: Vec<Route>,
    /// Counts the changes to `routes`.
    generation: u64,
    commands: Vec<(String, Command)>,
    events: Vec<Event>,
    entropy: Entropy,
}

/// The wait for agents after a start, during which nothing is placed or stopped.
#[derive(Debug, Clone, Copy)]
struct Settling {
    until: Time,
    /// It has no memory, so it cannot tell when all have reported.
    is_blind: bool,
}

#[derive(Debug)]
struct Managed {
    model: Model,
    generation: u64,
    observed_generation: u64,
    shortfall: Option<Shortfall>,
    /// When its next step was last worked out.
    planned_at: Time,
    /// The times it has come to lack room, by reason.
    schedule_failures: BTreeMap<Reason, u64>,
    replica_failures: u64,
    preemptions: u64,
    /// What its applied benchmarks say, by profile.
    tuning: BTreeMap<String, Capacity>,
    /// Set while it scales.
    demand: Option<Demand>,
    next_search: Time,
    next_preemption: Time,
    /// Other models' replicas are draining for it.
    awaits_room: bool,
    /// The Model that reads its prompts, or those whose prompts it reads.
    partners: Vec<String>,
}

impl Fleet {
    /// Replicas' secrets follow from `seed`, so it must be secret too.
    pub fn new(settings: Controller, catalog: Catalog, memory: Option<Memory>, seed: [u8; 32], now: Time) -> Self {
        let mut fleet = Self {
            settling: Some(Settling { until: now + settings.startup_grace, is_blind: memory.is_none() }),
            settings,
            epoch: now.as_millis() as u64,
            started: now,
            pools: Vec::new(),
            rejected_pools: Vec::new(),
            models: BTreeMap::new(),
            histories: BTreeMap::new(),
            nodes: ByName::default(),
            cluster: None,
            replicas: Replicas::default(),
            trials: BTreeMap::new(),
            fabrics_have_changed: false,
            pickers: Pickers::new(now),
            routes: Vec::new(),
            generation: 0,
            commands: Vec::new(),
            events: Vec::new(),
            entropy: Entropy::new(seed),
        };
        memory.into_iter().for_each(|memory| fleet.recall(memory, now));
        fleet.set_catalog(catalog);
        fleet
    }

    /// Greater than that of the controller before.
    pub fn epoch(&self) -> u64 {
        self.epoch
    }

    pub fn set_catalog(&mut self, catalog: Catalog) {
        if self.pools != catalog.pools {
            self.pools = catalog.pools;
            self.nodes.values_mut().for_each(|node| node.join_pools(&self.pools));
            self.fabrics_have_changed = true;
        }
        self.rejected_pools = catalog.rejected_pools;
        let mut before = std::mem::take(&mut self.models);
        for mut model in catalog.models {
            let history = self.histories.entry(model.name.clone()).or_default();
            history.follow(&model);
            if let Some(scaling) = model.scaling {
                let last = before.get(&model.name).map(|managed| managed.model.replicas);
                let count = history.mix.as_ref().map(|mix| mix.values().sum()).or(last);
                model.replicas = count.unwrap_or(0).clamp(scaling.min, scaling.max);
            }
            let mut managed = before.remove(&model.name).unwrap_or_else(|| Managed {
                model: model.clone(),
                generation: 1,
                observed_generation: 0,
                shortfall: None,
                planned_at: Time::ZERO,
                schedule_failures: BTreeMap::new(),
                replica_failures: 0,
                preemptions: 0,
                tuning: BTreeMap::new(),
                demand: None,
                next_search: Time::ZERO,
                next_preemption: Time::ZERO,
                awaits_room: false,
                partners: Vec::new(),
            });
            managed.generation = model.generation.unwrap_or(managed.generation + u64::from(managed.model != model));
            managed.demand.take_if(|_| model.scaling.is_none());
            let name = model.name.clone();
            self.models.insert(name.clone(), Managed { model, ..managed });
            self.review_benchmarks(&name);
        }
        self.histories.retain(|name, _| self.models.contains_key(name));
        self.note_partners();
    }

    /// Each with the node that it is for, in the order in which they must be sent.
    pub fn take_commands(&mut self) -> Vec<(String, Command)> {
        std::mem::take(&mut self.commands)
    }

    pub fn take_events(&mut self) -> Vec<Event> {
        std::mem::take(&mut self.events)
    }

    fn managed(&self, name: &str) -> Result<(&Managed, &History), AdminError> {
        self.models.get(name).zip(self.histories.get(name)).ok_or_else(|| AdminError::UnknownModel(name.into()))
    }

    fn request<'a>(
        &'a self,
        model: &'a str,
        profiles: &'a [Profile],
        past: &'a History,
        leaving: &'a BTreeSet<&'a str>,
        withheld: &'a BTreeSet<&'a str>,
    ) -> Request<'a> {
        Request { nodes: &self.nodes, model, partners: self.partners_of(model), profiles, past, leaving, withheld }
    }
}

impl Event {
    fn note(what: &'static str, subject: Subject, detail: impl Into<String>) -> Self {
        Self { what, is_warning: false, subject, detail: detail.into() }
    }

    fn warning(what: &'static str, subject: Subject, detail: impl Into<String>) -> Self {
        Self { is_warning: true, ..Self::note(what, subject, detail) }
    }
}
