//! The records of recent requests, for `llmgw ctl explain`.

use std::{
    collections::{BTreeMap, HashMap, VecDeque},
    time::Duration,
};

use llmgw_epp_core::{
    Api, Time,
    dispatch::{ConsideredReplica, ReplicaVerdict, Ticket, WaitReason},
};
use llmgw_fleet::explanation::{Candidate, Explanation, QueueVisit};
use llmgw_proto::v1::WaitingRequest;
use parking_lot::Mutex;

use crate::{hub::Hub, pipeline::RequestLog};

/// The logs of recent requests, and of those that are queued now.
pub(crate) struct History {
    records: Mutex<VecDeque<RequestLog>>,
    capacity: usize,
    queued: Mutex<HashMap<Ticket, RequestLog>>,
}

/// A guard that keeps a request listed as queued until the guard is dropped.
pub(crate) struct Queued<'a>(&'a History, Ticket);

impl Drop for Queued<'_> {
    fn drop(&mut self) {
        self.0.queued.lock().remove(&self.1);
    }
}

impl History {
    pub(crate) fn new(capacity: usize) -> Self {
        Self { records: Mutex::default(), capacity, queued: Mutex::default() }
    }

    pub(crate) fn add(&self, record: RequestLog) {
        let mut records = self.records.lock();
        records.push_back(record);
        // The evicted record is freed only after the lock has been released.
        let _oldest = if records.len() > self.capacity { records.pop_front() } else { None };
        drop(records);
    }

    pub(crate) fn note_queued(&self, ticket: Ticket, record: RequestLog) -> Queued<'_> {
        self.queued.lock().insert(ticket, record);
        Queued(self, ticket)
    }

    /// Returns the request that has been queued longest for each model.
    pub(crate) fn longest_waits(&self, now: Time) -> BTreeMap<String, WaitingRequest> {
        let queued = self.queued.lock();
        let mut oldest = BTreeMap::<&str, &RequestLog>::new();
        for record in queued.values() {
            let known = oldest.entry(record.served_model()).or_insert(record);
            if record.arrived < known.arrived {
                *known = record;
            }
        }
        let describe = |record: &RequestLog| WaitingRequest {
            request_id: record.request_id.clone(),
            waited_ms: now.saturating_sub(record.arrived).as_millis() as u64,
        };
        oldest.into_iter().map(|(model, record)| (model.into(), describe(record))).collect()
    }
}

/// Explains a queued or recent request. A stream is added to the history when it begins and again when it ends, so the
/// latest record is used.
pub(crate) fn explain(hub: &Hub, request_id: &str) -> Option<Explanation> {
    let has_id = |record: &RequestLog| record.request_id == request_id;
    let queued = hub
        .history
        .queued
        .lock()
        .iter()
        .find(|(_, record)| has_id(record))
        .map(|(ticket, record)| (*ticket, record.clone()));
    if let Some((ticket, mut record)) = queued {
        record.dispatch_trace = hub.dispatch(|dispatcher, now| dispatcher.trace(ticket, now));
        return Some(explanation(&record));
    }
    let record = hub.history.records.lock().iter().rev().find(|record| has_id(record))?.clone();
    Some(explanation(&record))
}

fn explanation(record: &RequestLog) -> Explanation {
    let millis = |duration: Duration| duration.as_millis() as u64;
    let grant = record.grant.as_ref();
    let trace = record.dispatch_trace.as_ref();
    let order = |entry: &ConsideredReplica| grant?.replicas.iter().position(|replica| *replica == entry.replica);
    let candidates = trace.iter().flat_map(|trace| &trace.considered).map(|entry| candidate(entry, order(entry)));
    Explanation {
        request_id: record.request_id.clone(),
        route: record.api.map(Api::path).map(Into::into),
        model: record.model.as_deref().map(Into::into),
        band: record.band.to_string(),
        tenant: record.tenant.to_string(),
        key: record.key.as_deref().map(Into::into),
        finished: record.is_finished,
        status: record.is_finished.then_some(record.status),
        code: record.code.filter(|_| record.is_finished).map(Into::into),
        reason: record.refusal.as_ref().map(ToString::to_string),
        queue: trace.map(|trace| QueueVisit {
            model: trace.queue.to_string(),
            waited_ms: millis(trace.waited),
            found_waiting: trace.found_waiting,
            waited_before_ms: millis(trace.waited_before),
        }),
        wait_reason: trace.and_then(|trace| trace.wait_reason).map(WaitReason::describe).map(Into::into),
        profile: trace.map(|trace| trace.profile.to_string()).filter(|profile| !profile.is_empty()),
        replica: record.replica().map(|replica| replica.name.to_string()),
        attempts: record.attempts,
        cache_decision: grant.map(|grant| grant.cache.name().into()),
        ttft_ms: record.ttft.map(millis),
        duration_ms: record.is_finished.then(|| millis(record.duration)),
        candidates: candidates.collect(),
        candidates_omitted: trace.map_or(0, |trace| trace.scored + trace.filtered - trace.considered.len()),
    }
}

/// `order` is the replica's index among those that the request may try.
fn candidate(entry: &ConsideredReplica, order: Option<usize>) -> Candidate {
    let rounded = |value: f64| (value * 1000.0).round() / 1000.0;
    let mut candidate = Candidate {
        replica: entry.replica.name.to_string(),
        rank: entry.replica.rank.map(|rank| rank.index),
        pool: entry.replica.pool.to_string(),
        state: entry.verdict.name().into(),
        attempt: order.map(|index| index + 1),
        sequences: entry.sequences,
        ..Candidate::default()
    };
    if let ReplicaVerdict::Scored { scores, match_ratio, wait_tokens } = entry.verdict {
        candidate.match_ratio = Some(rounded(match_ratio.into()));
        candidate.wait_tokens = Some(wait_tokens);
        candidate.score = Some(rounded(scores.total));
        for (name, value) in scores.by_scorer() {
            candidate.scorers.insert(name.into(), rounded(value.into()).into());
        }
    }
    candidate
}
