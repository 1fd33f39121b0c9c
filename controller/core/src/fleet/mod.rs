//! The fleet as the controller sees it, and the steps that bring it to what the catalog asks.
//!
//! Callers pass on what they hear, call [`Fleet::reconcile`], save [`Fleet::memory`], and only then act on the result.

mod admin;
mod agents;
mod cluster;
mod failures;
mod history;
mod memory;
mod pickers;
mod reconcile;
mod replica;
mod rollout;
mod roster;
mod routes;
pub mod views;

use std::collections::BTreeMap;

pub use admin::AdminError;
pub use agents::Refusal;
use llmgw_config::settings::Controller;
use llmgw_fleet::{Command, ReplicaSpec, Time};
pub use memory::{Memory, Part};
pub use pickers::PickerReport;
pub use routes::Route;

use self::{history::History, pickers::Pickers, replica::Replicas, rollout::Shortfall};
use crate::{ByName, Catalog, ClusterNode, Model, Pool, entropy::Entropy, node::Node, placement::Reason};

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
        }
        self.rejected_pools = catalog.rejected_pools;
        let mut before = std::mem::take(&mut self.models);
        for model in catalog.models {
            self.histories.entry(model.name.clone()).or_default().follow(&model);
            let mut managed = before.remove(&model.name).unwrap_or_else(|| Managed {
                model: model.clone(),
                generation: 1,
                observed_generation: 0,
                shortfall: None,
                planned_at: Time::ZERO,
                schedule_failures: BTreeMap::new(),
                replica_failures: 0,
            });
            managed.generation = model.generation.unwrap_or(managed.generation + u64::from(managed.model != model));
            managed.model = model;
            self.models.insert(managed.model.name.clone(), managed);
        }
        self.histories.retain(|name, _| self.models.contains_key(name));
    }

    /// Each with the node that it is for, in the order in which they must be sent.
    pub fn take_commands(&mut self) -> Vec<(String, Command)> {
        std::mem::take(&mut self.commands)
    }

    pub fn take_events(&mut self) -> Vec<Event> {
        std::mem::take(&mut self.events)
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
