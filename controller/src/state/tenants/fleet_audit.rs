//! Queues changes to the fleet for the audit log, so that the fleet never waits for the store.

use std::{collections::VecDeque, convert::Infallible, time::Duration};

use llmgw_controller_core::tenancy::AuditEvent;
use llmgw_tenancy::{Millis, instant};
use tokio::{
    sync::watch,
    time::{sleep, timeout},
};
use tracing::{info, warn};

use super::{RegistryError, TICK, TenantRegistry, WRITE_TIMEOUT, now};

const MAX_WAITING: usize = 10_000;
/// An entry that is stored later than this gets a `madeAt` detail with the time of the change.
const MAX_DELAY: Duration = Duration::from_secs(3);

struct Entry {
    actor: String,
    event: AuditEvent,
    at: Millis,
}

#[derive(Default)]
pub(crate) struct FleetAudit(watch::Sender<VecDeque<Entry>>);

impl FleetAudit {
    pub(crate) fn add(&self, actor: &str, event: AuditEvent) {
        info!(actor, action = event.action, subject = event.subject, "fleet changed");
        self.0.send_modify(|waiting| match waiting.len() {
            ..MAX_WAITING => waiting.push_back(Entry { actor: actor.into(), event, at: now() }),
            _ => warn!("too many changes wait for the audit log, so this one is only in this log"),
        });
    }

    /// Returns when all entries are stored, or after `MAX_DELAY` if the store is unavailable.
    pub(crate) async fn flush(&self) {
        let _ = timeout(MAX_DELAY, self.0.subscribe().wait_for(VecDeque::is_empty)).await;
    }

    /// Returns the oldest run of entries that have the same actor.
    fn next_batch(&self) -> Option<(String, Vec<AuditEvent>)> {
        let waiting = self.0.borrow();
        let actor = &waiting.front()?.actor;
        let dated = |entry: &Entry| {
            let mut event = entry.event.clone();
            if now() - entry.at > llmgw_tenancy::millis(MAX_DELAY) {
                event.detail["madeAt"] = instant(entry.at).into();
            }
            event
        };
        Some((actor.clone(), waiting.iter().take_while(|entry| entry.actor == *actor).map(dated).collect()))
    }
}

pub(super) async fn keep_storing(tenants: &TenantRegistry) -> Infallible {
    let queue = &tenants.fleet_audit;
    tenants.until_loaded().await;
    loop {
        let _ = queue.0.subscribe().wait_for(|waiting| !waiting.is_empty()).await;
        let Some((actor, audit_events)) = queue.next_batch() else { continue };
        match store(tenants, &actor, &audit_events).await {
            Ok(()) => queue.0.send_modify(|waiting| drop(waiting.drain(..audit_events.len()))),
            Err(_) => sleep(TICK * 4).await,
        }
    }
}

async fn store(tenants: &TenantRegistry, actor: &str, audit_events: &[AuditEvent]) -> Result<(), RegistryError> {
    if tenants.read(|tree, _| tree.entries().next().is_none()) {
        let _writer = tenants.lock_writer().await?;
        return Ok(tenants
            .store
            .with_timeout(WRITE_TIMEOUT, tenants.store.add_audit_without_teams(actor, audit_events, now()))
            .await?);
    }
    let edit = tenants.edit(actor, |editor| {
        for event in audit_events {
            editor.audit(event.clone());
        }
        Ok(())
    });
    edit.await.map(drop)
}
