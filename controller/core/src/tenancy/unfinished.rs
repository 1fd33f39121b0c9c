//! Tracks the requests that are still open at a picker, and whose usage so far is already in the store.
//!
//! An open request's reservation already counts against its budgets, so its partial usage must not count as spend too.
//! If a request is no longer reported, its picker is assumed to be gone, and its usage counts from then on.

use std::collections::HashMap;

use llmgw_tenancy::{Amount, Millis, ScopeId};

use super::Charge;

/// Pickers repeat an open request's record several times within this period.
const SILENT_FOR: Millis = 30_000;

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct RequestKey {
    pub key: ScopeId,
    pub at: Millis,
    pub request_id: String,
}

/// The open requests, each with its cost so far and the time of its last report.
#[derive(Debug, Default)]
pub struct Unfinished(HashMap<RequestKey, (Amount, Millis)>);

impl Unfinished {
    /// Records a request's cost so far, or its end if `cost` is `None`. Returns the correction to add to spend, on top
    /// of the change in the stored usage.
    pub fn update(&mut self, request: RequestKey, cost: Option<Amount>, now: Millis) -> Charge {
        let key = request.key;
        let at = request.at;
        let before = match cost {
            Some(cost) => self.0.insert(request, (cost, now)),
            None => self.0.remove(&request),
        };
        (key, at, Amount(before.map_or(0, |(cost, _)| cost.0) - cost.map_or(0, |cost| cost.0)))
    }

    /// Forgets the requests that are no longer reported, and returns what they add to spend.
    pub fn expire(&mut self, now: Millis) -> Vec<Charge> {
        let silent = self.0.extract_if(|_, (_, heard_at)| now.abs_diff(*heard_at) >= SILENT_FOR.unsigned_abs());
        silent.map(|(request, (cost, _))| (request.key, request.at, cost)).collect()
    }

    /// Returns what must be added to the store's sums to leave the open requests out.
    pub fn deductions(&self) -> impl Iterator<Item = Charge> {
        self.0.iter().map(|(request, (cost, _))| (request.key, request.at, Amount(-cost.0)))
    }
}
