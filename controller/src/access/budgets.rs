//! Finds the budgets that have reached a warning threshold, and sends each warning to the webhook once.

use std::{collections::HashSet, path::Path, time::Duration};

use http::header;
use llmgw_controller_core::{checkup::TaskFailureKind, tenancy::budget_warnings};
use tokio::time::{Instant, sleep, timeout};
use tracing::info;

use crate::{
    http_client::{HttpClient, HttpError, read_secret},
    hub::Hub,
    state::tenants::{RegistryError, now},
};

const TICK: Duration = Duration::from_millis(500);
const MIN_BACKOFF: Duration = Duration::from_secs(1);
const MAX_BACKOFF: Duration = Duration::from_secs(60);

#[derive(Debug, thiserror::Error)]
enum SendError {
    #[error(transparent)]
    HttpClient(#[from] HttpError),
    #[error(transparent)]
    Store(#[from] RegistryError),
}

pub(super) async fn keep_warning(hub: &Hub) {
    hub.tenants.until_loaded().await;
    let watch = async {
        let mut recorded = HashSet::new();
        loop {
            let began = Instant::now();
            record_warnings(hub, &mut recorded).await;
            sleep(TICK.max((began.elapsed() * 20).min(MAX_BACKOFF))).await;
        }
    };
    tokio::join!(watch, keep_sending(hub));
}

/// Stores the warnings that are new. `recorded` holds the ids of the current warnings that are already stored.
async fn record_warnings(hub: &Hub, recorded: &mut HashSet<String>) {
    let tenants = &hub.tenants;
    let settings = &hub.settings.budgets;
    let now = now();
    let warnings = tenants.read(|tree, spending| {
        let mut exhausted = hub.budgets.exhausted.lock();
        exhausted.retain(|budget, _| now < budget.period.end(budget.start));
        budget_warnings(tree, spending, &exhausted, &settings.warn_at, now)
    });
    let by_budget = warnings.chunk_by(|a, b| (a.budget, a.is_enforced) == (b.budget, b.is_enforced));
    *hub.budgets.warnings.lock() = by_budget.filter_map(|rising| rising.last().cloned()).collect();

    let new = Vec::from_iter(warnings.iter().filter(|warning| !recorded.contains(&warning.id())));
    let has_webhook = settings.webhook_url_file.is_some();
    if new.is_empty() || tenants.use_store(tenants.store.add_warnings(&new, has_webhook, now)).await.is_err() {
        return;
    }
    for warning in new {
        info!(path = %warning.path, threshold = warning.percent, period = warning.budget.period.name(), "budget warning");
    }
    *recorded = warnings.iter().map(|warning| warning.id()).collect();
    hub.budgets.warned.notify_one();
}

async fn keep_sending(hub: &Hub) {
    let Some(url_file) = &hub.settings.budgets.webhook_url_file else { return };
    let mut backoff = MIN_BACKOFF;
    loop {
        let sent = send_unsent(hub, url_file).await;
        hub.task_failures.set(
            TaskFailureKind::Webhook,
            "the last attempt",
            sent.as_ref().err().map(ToString::to_string),
        );
        match sent {
            Ok(0) => drop(timeout(MAX_BACKOFF, hub.budgets.warned.notified()).await),
            Ok(_) => backoff = MIN_BACKOFF,
            Err(_) => {
                sleep(backoff).await;
                backoff = MAX_BACKOFF.min(backoff * 2);
            }
        }
    }
}

/// Sends the pending warnings in order, until one fails. Returns how many were sent.
async fn send_unsent(hub: &Hub, url_file: &Path) -> Result<usize, SendError> {
    let tenants = &hub.tenants;
    let url = read_secret(url_file).await?;
    let unsent = tenants.use_store(tenants.store.unsent_warnings(now())).await?;
    if unsent.is_empty() {
        return Ok(0);
    }
    let http_client = HttpClient::new(&url, None).await?;
    for (id, body) in &unsent {
        let request = http_client.post(&url).header(header::CONTENT_TYPE, "application/json").body(body.clone());
        http_client.fetch(request).await?;
        tenants.use_store(tenants.store.mark_warning_sent(id)).await?;
    }
    Ok(unsent.len())
}
