//! The pickers' statistics and request explanations, for the console, `ctl top`, `ctl explain` and `ctl doctor`.

mod activity;
pub(crate) mod checkup;
mod service;
mod stats;

use std::{collections::HashMap, sync::Arc, time::Duration};

pub(crate) use activity::current_activity;
use axum::Router;
use llmgw_controller_core::api::endpoints;
use llmgw_fleet::explanation::Explanation;
use llmgw_proto::v1::{LimitUse, PickerQuery, PickerQueryResponse};
use llmgw_tenancy::ScopeId;
pub(crate) use service::Service;
use tokio::{sync::mpsc, time::timeout};

use crate::{
    api_router::{ApiCall, ApiRouter},
    error::ApiError,
    hub::Hub,
};

const QUERY_TIMEOUT: Duration = Duration::from_secs(3);
const MAX_ID_BYTES: usize = 1024;

/// Lists a connection's client certificate for `ctl doctor`, until this is dropped.
pub(crate) struct CertificateRegistration {
    hub: Arc<Hub>,
    id: u64,
}

impl CertificateRegistration {
    pub(crate) fn new(hub: &Arc<Hub>, holder: String, expiry: i64) -> Self {
        let id = hub.new_id();
        hub.insight.certificates.lock().insert(id, (holder, expiry));
        Self { hub: hub.clone(), id }
    }
}

impl Drop for CertificateRegistration {
    fn drop(&mut self) {
        self.hub.insight.certificates.lock().remove(&self.id);
    }
}

/// Sends a query to every live picker. Returns the number of pickers, and the channel on which they respond.
fn ask_pickers(hub: &Hub, request_id: &str, scope_ids: &[ScopeId]) -> (usize, mpsc::Receiver<PickerQueryResponse>) {
    let query = PickerQuery { id: hub.new_id(), request_id: request_id.into(), scope_ids: scope_ids.into() };
    let pickers = hub.insight.pickers.lock();
    let live = Vec::from_iter(pickers.values().filter(|picker| picker.is_live()));
    let (reply_to, answers) = mpsc::channel(live.len().max(1));
    for picker in &live {
        let _ = picker.queries.try_send((query.clone(), reply_to.clone()));
    }
    (live.len(), answers)
}

/// Asks all pickers for a request's explanation, since only the picker that handled the request has it.
pub(crate) async fn explain(hub: &Hub, request_id: &str) -> Option<Explanation> {
    if request_id.len() > MAX_ID_BYTES {
        return None;
    }
    let (_, mut answers) = ask_pickers(hub, request_id, &[]);
    let first_explanation = async {
        loop {
            if let Some(json) = answers.recv().await?.json {
                return serde_json::from_str(&json).ok();
            }
        }
    };
    timeout(QUERY_TIMEOUT, first_explanation).await.ok()?
}

/// Sums the scopes' use of their limits over all pickers. Returns `None` unless every picker has responded.
pub(crate) async fn limit_uses(hub: &Hub, scope_ids: &[ScopeId]) -> Option<HashMap<ScopeId, LimitUse>> {
    let (pickers, mut answers) = ask_pickers(hub, "", scope_ids);
    let add_up = async {
        let mut sums = HashMap::<_, LimitUse>::new();
        for _ in 0..pickers {
            let answer = answers.recv().await.filter(|answer| !answer.limit_uses.is_empty())?;
            for used in answer.limit_uses {
                let sum = sums.entry(used.scope_id).or_default();
                sum.requests = sum.requests.saturating_add(used.requests);
                sum.tokens = sum.tokens.saturating_add(used.tokens);
                sum.open_requests = sum.open_requests.saturating_add(used.open_requests);
            }
        }
        (pickers > 0).then_some(sums)
    };
    timeout(QUERY_TIMEOUT, add_up).await.ok()?
}

pub(crate) fn router() -> Router<Arc<Hub>> {
    ApiRouter::default()
        .serve(endpoints::SHOW_ACTIVITY, |call| async move { Ok(current_activity(&call.hub)) })
        .serve(endpoints::RUN_CHECKUP, checkup::run)
        .serve(endpoints::EXPLAIN_REQUEST, explain_request)
        .finish()
}

async fn explain_request(ApiCall { hub, name, .. }: ApiCall) -> Result<Explanation, ApiError> {
    explain(&hub, &name).await.ok_or(ApiError::UnknownRequest)
}
