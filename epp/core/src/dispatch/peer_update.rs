//! The update that a picker sends to its peers through Redis. Field names are part of the wire format: fields may be
//! added, and a receiver ignores those that it does not know.

use std::{sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};

use super::conversations::ConversationEvent;
use crate::{Time, prefix::Prefix, replica::InFlightLoad};

/// One picker's load, and what has changed there since its last update.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct PeerUpdate {
    /// The epoch of the sender's controller. It separates installations that use one Redis under one prefix.
    pub epoch: Option<u64>,
    /// The sender's whole in-flight load, by the hash of each replica's name.
    pub(super) loads: Vec<(u64, InFlightLoad)>,
    /// The prompts that the sender has placed since its last update.
    pub(super) placements: Vec<Placement>,
    pub(super) queues: Vec<QueueUpdate>,
    /// The conversation events since the sender's last update, in order, each with its model.
    pub(super) conversations: Vec<(Arc<str>, ConversationEvent)>,
    /// The costs of the long prefills begun since the last update, by the hash of each replica's name.
    pub(super) long_prefills: Vec<(u64, u64)>,
}

/// A prompt to add to a replica's prefix index, or to retract from it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Placement {
    pub(super) replica: u64,
    pub(super) prefix: Prefix,
    /// Set to retract a prompt that the engine did not prefill. It is the number of blocks that were cached before,
    /// which stay in the index.
    pub(super) kept: Option<usize>,
}

/// The fair-share state of one model's queue for one band.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct QueueUpdate {
    pub(super) model: Arc<str>,
    pub(super) band: String,
    pub(super) clock: f64,
    /// The tokens charged to each tenant since the last update.
    pub(super) charges: Vec<(Arc<str>, f64)>,
    pub(super) head: Option<QueueHead>,
    #[serde(default)]
    pub(super) long_head: Option<QueueHead>,
}

/// The request that is next in a queue, and that has found no room.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct QueueHead {
    pub(super) tenant: Arc<str>,
    /// The tokens served to the tenant, divided by its weight.
    pub(super) served: f64,
    pub(super) waited: Duration,
    /// Orders the request among those of its tenant.
    #[serde(default)]
    pub(super) due: Time,
}
