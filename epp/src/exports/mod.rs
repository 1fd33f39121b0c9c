//! Exports the prompts and responses of teams that have opted in, as OpenTelemetry GenAI events.
//!
//! The request path only copies bytes, within the team's memory limit. A background task parses and sends them.

mod events;
mod memory;
mod sender;

use std::{
    collections::HashMap,
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use llmgw_config::Settings;
use llmgw_epp_core::{Api, request::Request};
use llmgw_tenancy::ScopeId;
use tokio::{sync::mpsc, task::JoinSet};

use self::{
    memory::{MemoryBudget, MemoryReservation},
    sender::Sender,
};
use crate::{CredentialError, pipeline::RequestLog, traces::ExportStats};

/// A larger request is exported without its prompt, and a longer response without its end.
const MAX_BODY_BYTES: usize = 4 << 20;
/// The queue length for one destination. The memory budget limits the bytes.
const MAX_QUEUED: usize = 16_384;
/// The memory that is counted for a request's record while it is queued.
const RECORD_BYTES: usize = 4096;

/// The destinations for exported content, and the memory budget that they share.
#[derive(Default)]
pub(crate) struct Exports {
    destinations: HashMap<String, Arc<Destination>>,
    memory: Arc<MemoryBudget>,
}

struct Destination {
    queue: mpsc::Sender<FinishedRequest>,
    max_held_bytes: usize,
    stats: Arc<ExportStats>,
}

/// The prompt and the response of a running request, copied for export.
pub(crate) struct Capture {
    destination: Arc<Destination>,
    api: Api,
    request: Vec<u8>,
    response: Vec<u8>,
    lacks_prompt: bool,
    lacks_end: bool,
    reservation: MemoryReservation,
}

struct FinishedRequest {
    capture: Box<Capture>,
    record: RequestLog,
}

impl Exports {
    /// Fails with the name of a destination whose files cannot be used. The destinations need not be up.
    pub(crate) async fn start(settings: &Settings, tasks: &mut JoinSet<()>) -> Result<Self, (String, CredentialError)> {
        let mut exports = Self::default();
        for (name, export) in &settings.content_exports {
            let (queue, finished) = mpsc::channel(MAX_QUEUED);
            let stats = Arc::<ExportStats>::default();
            let sender = Sender::new(name, export, stats.clone()).await.map_err(|error| (name.clone(), error))?;
            tasks.spawn(sender.run(finished));
            let destination = Destination { queue, max_held_bytes: export.max_held_bytes.0, stats };
            exports.destinations.insert(name.clone(), destination.into());
        }
        Ok(exports)
    }

    /// Starts capturing a request. Returns `None` if the team is at its memory limit or the destination is unknown.
    pub(crate) fn capture(&self, destination: &str, team: ScopeId, request: &Request) -> Option<Box<Capture>> {
        let destination = self.destinations.get(destination)?.clone();
        let lacks_prompt = request.bytes().len() > MAX_BODY_BYTES;
        let prompt = if lacks_prompt { &[] } else { request.bytes() };
        let mut reservation = MemoryReservation::new(self.memory.clone(), team, destination.max_held_bytes);
        if !reservation.grow(RECORD_BYTES + prompt.len()) {
            destination.stats.overflowed.fetch_add(1, Ordering::Relaxed);
            return None;
        }
        Some(Box::new(Capture {
            destination,
            api: request.api,
            request: prompt.into(),
            response: Vec::new(),
            lacks_prompt,
            lacks_end: false,
            reservation,
        }))
    }

    pub(crate) fn stats_by_destination(&self) -> impl Iterator<Item = (&str, &ExportStats)> {
        self.destinations.iter().map(|(name, destination)| (&**name, &*destination.stats))
    }

    /// Waits up to `time_limit` for all captured content to be sent.
    pub(crate) async fn flush(&self, time_limit: Duration) {
        let _ = tokio::time::timeout(time_limit, self.memory.until_empty()).await;
    }
}

impl Capture {
    pub(crate) fn append_response(&mut self, bytes: &[u8]) {
        let needed = self.response.len() + bytes.len();
        if !self.lacks_end && needed > self.response.capacity() {
            let capacity = needed.next_power_of_two();
            self.lacks_end = capacity > MAX_BODY_BYTES || !self.reservation.grow(capacity - self.response.capacity());
            if !self.lacks_end {
                self.response.reserve_exact(capacity - self.response.len());
            }
        }
        if !self.lacks_end {
            self.response.extend_from_slice(bytes);
        }
    }

    /// Queues the request for export without blocking. A request that never reached an engine is not exported.
    pub(crate) fn export(self: Box<Self>, record: &RequestLog) {
        let destination = self.destination.clone();
        if record.grant.is_some()
            && destination.queue.try_send(FinishedRequest { capture: self, record: record.clone() }).is_err()
        {
            destination.stats.overflowed.fetch_add(1, Ordering::Relaxed);
        }
    }
}
