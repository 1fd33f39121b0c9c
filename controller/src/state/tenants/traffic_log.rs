//! Buffers traffic history and request errors, and writes them to the store.

use std::{collections::VecDeque, convert::Infallible, time::Duration};

use llmgw_controller_core::traffic::history::Recorder;
use llmgw_proto::v1::RequestError;
use parking_lot::Mutex;
use tokio::time::sleep;

use super::{TICK, TenantRegistry, WRITE_TIMEOUT, now};

const INTERVAL: Duration = Duration::from_secs(2);
/// The oldest errors are dropped beyond this number, which is reached only while the store is unavailable.
const MAX_UNSTORED_ERRORS: usize = 50_000;

#[derive(Default)]
pub(crate) struct TrafficLog {
    pub(crate) history: Mutex<Recorder>,
    errors: Mutex<VecDeque<RequestError>>,
}

impl TrafficLog {
    pub(crate) fn add_errors(&self, errors: Vec<RequestError>) {
        let mut unstored = self.errors.lock();
        unstored.extend(errors);
        let excess = unstored.len().saturating_sub(MAX_UNSTORED_ERRORS);
        unstored.drain(..excess);
    }
}

pub(super) async fn keep_storing(tenants: &TenantRegistry) -> Infallible {
    tenants.until_loaded().await;
    loop {
        sleep(INTERVAL).await;
        store(tenants).await;
    }
}

/// Rows that fail to be written are kept for the next attempt. Other writes log the store's errors.
async fn store(tenants: &TenantRegistry) {
    let log = &tenants.traffic_log;
    let store = &tenants.store;
    let Ok(_writer) = tenants.lock_writer().await else { return };
    let rows = log.history.lock().take();
    if !rows.is_empty() && store.with_timeout(WRITE_TIMEOUT, store.add_traffic(&rows)).await.is_err() {
        let mut history = log.history.lock();
        for (key, sums) in rows {
            history.add_row(key, sums);
        }
    }
    let errors = Vec::from(std::mem::take(&mut *log.errors.lock()));
    if !errors.is_empty() && store.with_timeout(WRITE_TIMEOUT, store.add_errors(&errors, now())).await.is_err() {
        log.add_errors(errors);
    }
}

pub(super) async fn prune(tenants: &TenantRegistry) {
    let store = &tenants.store;
    while let Ok(writer) = tenants.lock_writer().await
        && let Ok(true) = store.with_timeout(WRITE_TIMEOUT, store.prune_traffic(now())).await
    {
        drop(writer);
        sleep(TICK / 5).await;
    }
    if let Ok(_writer) = tenants.lock_writer().await {
        let _ = store.with_timeout(WRITE_TIMEOUT, store.prune_errors(now())).await;
    }
}
