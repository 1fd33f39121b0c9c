//! Canary requests, which show whether a failing replica is broken or was only sent bad requests.

use std::sync::Arc;

use llmgw_fleet::silence;
use serde_json::Value;

use super::{Dispatcher, HealthStatus, Outcome, ReplicaId, ReplicaSpec, Role, fleet::Fleet};
use crate::{Api, Time, request::Handoff};

/// The APIs that a canary tries, in order. A model serves only some APIs and may answer the others with any error, so
/// one success is enough.
const ROUTES: [Api; 5] = [Api::Completions, Api::Chat, Api::Embeddings, Api::Rerank, Api::Messages];

/// A series of test requests to a replica on which client requests have failed.
#[derive(Debug, Clone)]
pub struct Canary {
    id: ReplicaId,
    suspect: CanaryTarget,
    /// One half of an SGLang pair answers only if a replica of the other role gets the same request.
    partner: Option<CanaryTarget>,
    /// A route that is tried after [`ROUTES`], because clients use it on this replica.
    further_route: Option<Api>,
    started: Time,
    outcomes: Vec<Outcome>,
}

#[derive(Debug, Clone)]
struct CanaryTarget {
    replica: Arc<ReplicaSpec>,
    /// What the engine calls the model.
    model: Arc<str>,
}

/// One step of a canary.
pub struct CanaryRequest {
    pub api: Api,
    pub content_type: &'static str,
    pub to_suspect: (Arc<ReplicaSpec>, Vec<u8>),
    /// Sent at the same time. If it fails first, the step ends with [`Outcome::NoVerdict`].
    pub to_partner: Option<(Arc<ReplicaSpec>, Vec<u8>)>,
}

impl CanaryTarget {
    fn new(fleet: &Fleet, id: ReplicaId) -> Self {
        let replica = fleet.replicas[id].spec.clone();
        let own_name = &fleet.models[fleet.owners[id]].name;
        let model = replica.name_for(own_name).clone();
        Self { replica, model }
    }

    /// Builds the request body. Each JSON member in `members` must be preceded by a comma.
    fn address(&self, members: &str) -> (Arc<ReplicaSpec>, Vec<u8>) {
        (self.replica.clone(), format!(r#"{{"model":{}{members}}}"#, Value::from(&*self.model)).into_bytes())
    }
}

impl Canary {
    pub(super) fn new(fleet: &Fleet, id: ReplicaId, now: Time) -> Self {
        let partner = partner_of(fleet, id, now).map(|partner| CanaryTarget::new(fleet, partner));
        let further_route = match fleet.replicas[id].last_api {
            Some(Api::Transcription | Api::Translation) => Some(Api::Transcription),
            Some(Api::Responses) => Some(Api::Responses),
            _ => None,
        };
        Self { id, suspect: CanaryTarget::new(fleet, id), partner, further_route, started: now, outcomes: Vec::new() }
    }

    /// The next request to send, or `None` once the canary has a result. Call [`Self::ended`] after each request.
    pub fn next_request(&self, random: u64) -> Option<CanaryRequest> {
        if matches!(self.outcomes.last(), Some(Outcome::Completed | Outcome::TimedOut | Outcome::TurnedAway)) {
            return None;
        }
        let is_served = |api: &Api| self.suspect.replica.provider.as_ref().is_none_or(|provider| provider.serves(*api));
        let api = ROUTES.into_iter().chain(self.further_route).filter(is_served).nth(self.outcomes.len())?;
        if api.takes_audio() {
            let to_suspect = (self.suspect.replica.clone(), silence::form(&self.suspect.model));
            return Some(CanaryRequest { api, content_type: silence::CONTENT_TYPE, to_suspect, to_partner: None });
        }
        let mut members = String::from(match api {
            Api::Completions => r#","prompt":"ping","max_tokens":1"#,
            Api::Embeddings => r#","input":"ping""#,
            Api::Responses => r#","input":"ping","max_output_tokens":16,"store":false"#,
            Api::Rerank => r#","query":"ping","documents":["ping"]"#,
            _ => r#","messages":[{"role":"user","content":"ping"}],"max_tokens":1"#,
        });
        if let Some(partner) = &self.partner {
            let prefill = if partner.replica.role == Some(Role::Prefill) { partner } else { &self.suspect };
            members += &Handoff::new(prefill.replica.clone(), prefill.model.clone(), random).fields;
        }
        let to_partner = self.partner.as_ref().map(|partner| partner.address(&members));
        Some(CanaryRequest {
            api,
            content_type: "application/json",
            to_suspect: self.suspect.address(&members),
            to_partner,
        })
    }

    /// Records the result of one step. `Ok` holds the body of a successful response, which may still contain an error.
    pub fn ended(&mut self, response: Result<Vec<u8>, Outcome>) {
        let is_error = |body: &[u8]| serde_json::from_slice(body).is_ok_and(|json: Value| !json["error"].is_null());
        self.outcomes.push(match response {
            Ok(body) if is_error(&body) => Outcome::Fault,
            Ok(_) => Outcome::Completed,
            Err(outcome) => outcome,
        });
    }

    /// Whether the replica is broken. It is not if it is only busy, or if it rejects every canary as a client error.
    fn has_failed(&self, has_progressed: bool) -> bool {
        match self.outcomes.last() {
            Some(Outcome::Completed | Outcome::TurnedAway) => false,
            Some(Outcome::TimedOut) => !has_progressed,
            _ => self.outcomes.iter().any(|outcome| matches!(outcome, Outcome::InternalError | Outcome::Fault)),
        }
    }
}

/// A healthy replica that can be the other half of an SGLang pair.
fn partner_of(fleet: &Fleet, id: ReplicaId, now: Time) -> Option<ReplicaId> {
    let owner = fleet.owners[id];
    let spec = Some(&fleet.replicas[id].spec).filter(|spec| spec.needs_concurrent_partner())?;
    let other_halves = fleet.models.iter().filter_map(|(decode, model)| {
        let (prefill, _) = model.prefill?;
        if decode == owner { Some(prefill) } else { (prefill == owner).then_some(decode) }
    });
    let mut replicas = other_halves.flat_map(|model| fleet.replicas_of(model));
    let found =
        replicas.find(|(_, other)| spec.pairs_with(&other.spec) && other.health.status(now) == HealthStatus::Healthy);
    found.map(|(id, _)| id)
}

impl<W> Dispatcher<W> {
    /// Ejects the replica if the canary has failed, and otherwise resets its count of faults.
    pub fn canary_ended(&mut self, canary: &Canary, now: Time) {
        let Some(&model) = self.fleet.owners.get(canary.id) else { return };
        let longest_request = self.settings.timeouts.total;
        self.update_health(canary.id, now, |replica, routing| {
            // A canary that is queued behind this picker's other requests may see no progress for as long as they run.
            let since = if replica.load.requests > 0 { now.saturating_sub(longest_request) } else { canary.started };
            let has_failed = canary.has_failed(replica.has_progressed_since(since.min(canary.started)));
            replica.health.canary_ended(has_failed, routing, now);
        });
        self.retarget_and_dispatch(model, now);
    }
}
