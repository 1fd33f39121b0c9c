//! What the handlers of the admin API and the console have in common.

use std::{sync::Arc, time::Duration};

use axum::extract::{Query, State, rejection::QueryRejection};
use llmgw_controller_core::{
    AdminError, Fleet,
    api::{Empty, LogPage, LogQuery},
    tenancy::AuditEvent,
};
use llmgw_proto::v1::ReadLogs;
use tokio::time::timeout;

use crate::{error::ApiError, hub::Hub};

const LOG_TIMEOUT: Duration = Duration::from_secs(8);
const DEFAULT_TAIL: u32 = 200;

pub(crate) type Params<T> = Result<Query<T>, QueryRejection>;
pub(crate) type Shared = State<Arc<Hub>>;

/// Changes the fleet, and returns only once the change would survive a restart. `event` is its entry in the audit log.
pub(crate) async fn change(
    hub: &Hub,
    actor: &str,
    event: AuditEvent,
    act: impl FnOnce(&mut Fleet) -> Result<(), AdminError>,
) -> Result<Empty, ApiError> {
    hub.change(|fleet, _| act(fleet))?;
    hub.tenants.fleet_audit.add(actor, event);
    hub.save().await?;
    hub.tenants.fleet_audit.flush().await;
    Ok(Empty {})
}

/// Asks the agent that runs a replica's shard for its log.
pub(crate) async fn read_log(hub: &Hub, replica: String, query: LogQuery) -> Result<LogPage, ApiError> {
    let LogQuery { rank, tail, cursor } = query;
    let node = hub.read(|fleet, _| fleet.node_of(&replica, rank).map(String::from))?;
    let request = ReadLogs { request: hub.new_id(), replica, cursor, tail: tail.unwrap_or(DEFAULT_TAIL) };
    let response = hub.agent_streams.lock().read_logs(&node, request).ok_or_else(|| ApiError::NoAgent(node.clone()))?;
    let Ok(Ok(page)) = timeout(LOG_TIMEOUT, response).await else { return Err(ApiError::NoAgent(node)) };
    match page.error {
        Some(error) => Err(ApiError::NoLog(error)),
        None => Ok(LogPage { lines: page.lines, cursor: page.cursor }),
    }
}
