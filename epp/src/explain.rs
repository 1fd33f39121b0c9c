//! The records of recent requests, for `llmgw ctl explain`.

use std::{collections::VecDeque, time::Duration};

use llmgw_epp_core::{
    Api,
    dispatch::{Consideration, Verdict},
};
use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::pipeline::RequestLog;

pub(crate) struct History {
    records: Mutex<VecDeque<RequestLog>>,
    capacity: usize,
}

impl History {
    pub(crate) fn new(capacity: usize) -> Self {
        Self { records: Mutex::default(), capacity }
    }

    pub(crate) fn add(&self, record: RequestLog) {
        let mut records = self.records.lock();
        records.push_back(record);
        let _oldest = (records.len() > self.capacity).then(|| records.pop_front());
        drop(records);
    }

    /// A stream is added when it begins and again when it ends, so the latest record counts.
    pub(crate) fn explain(&self, request_id: &str) -> Option<Value> {
        let record = self.records.lock().iter().rev().find(|record| record.request_id == request_id)?.clone();
        Some(explanation(&record))
    }
}

fn explanation(record: &RequestLog) -> Value {
    let millis = |duration: Duration| duration.as_millis() as u64;
    let (grant, trace) = (record.grant.as_ref(), record.trace.as_ref());
    let order = |name: &str| grant.and_then(|grant| grant.replicas.iter().position(|replica| &*replica.name == name));
    let candidates =
        trace.iter().flat_map(|trace| &trace.considered).map(|entry| candidate(entry, order(&entry.replica.name)));
    json!({
        "requestId": record.request_id,
        "route": record.api.map(Api::path),
        "model": record.model.as_deref(),
        "band": &*record.band,
        "tenant": &*record.tenant,
        "key": record.key.as_deref(),
        "finished": record.is_finished,
        "status": record.is_finished.then_some(record.status),
        "code": record.code.filter(|_| record.is_finished),
        "reason": record.refusal.as_ref().map(ToString::to_string),
        "queue": trace.map(|trace| json!({
            "model": &*trace.queue, "waitedMs": millis(trace.waited), "foundWaiting": trace.found_waiting,
        })),
        "profile": trace.map(|trace| &*trace.profile),
        "replica": record.replica().map(|replica| &*replica.name),
        "attempts": record.attempts,
        "cacheDecision": grant.map(|grant| grant.cache.name()),
        "ttftMs": record.ttft.map(millis),
        "durationMs": record.is_finished.then(|| millis(record.duration)),
        "candidates": Value::from_iter(candidates),
        "candidatesOmitted": trace.map_or(0, |trace| trace.scored + trace.filtered - trace.considered.len()),
    })
}

fn candidate(entry: &Consideration, order: Option<usize>) -> Value {
    let rounded = |value: f64| (value * 1000.0).round() / 1000.0;
    let mut candidate = json!({
        "replica": &*entry.replica.name,
        "pool": &*entry.replica.pool,
        "state": entry.verdict.name(),
        "attempt": order.map(|index| index + 1),
        "sequences": entry.sequences,
    });
    if let Verdict::Scored { scores, match_ratio, wait_tokens } = entry.verdict {
        candidate["matchRatio"] = rounded(match_ratio.into()).into();
        candidate["waitTokens"] = wait_tokens.into();
        candidate["score"] = rounded(scores.total).into();
        candidate["scorers"] = scores.by_scorer().map(|(name, value)| (name, rounded(value.into()))).collect();
    }
    candidate
}
