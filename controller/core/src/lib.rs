//! The controller's logic, without I/O: what users' resources mean, and how to make the fleet match them.
//!
//! Begin with [`Fleet`], the state machine that turns a [`Catalog`] of resources and agents' reports into routes and
//! commands. It uses `placement` to choose nodes and GPUs, and [`capacity`] to choose the number of replicas.
//! [`tenancy`] holds orgs, teams, keys and accounts. The `llmgw-controller` crate does the I/O around all of this.

pub mod api;
pub mod capacity;
pub mod checkup;
pub mod csv;
mod entropy;
mod fleet;
pub mod litellm;
mod node;
mod placement;
mod resources;
pub mod tenancy;
pub mod throttle;
pub mod traffic;

pub use fleet::{
    AdminError, BenchEngine, BenchTarget, Checkpoint, CheckpointPart, ConnectError, DrainOutcome, DrainPreview, Event,
    Fleet, Health, OBSERVATION_LIFETIME, Observation, Outcomes, PickerReport, Readiness, ReplicaDrainPreview, Route,
    Subject, Unplaced, views,
};
pub use node::{ClusterNode, Cordon, GpuLabels};
pub use resources::{
    Catalog, Declared, Endpoint, Model, Object, Pool, Prefill, Profile, Provider, RESTART_ANNOTATION, Rejected,
    ResourceFile, Rollout, Scaling, Slo, Spread, Team, ValidationResult,
};

/// A hash map that is kept sorted by name. A pass looks up every replica and node several times, which would be slow in
/// a `BTreeMap` of strings.
type ByName<T> = indexmap::IndexMap<String, T, rustc_hash::FxBuildHasher>;
