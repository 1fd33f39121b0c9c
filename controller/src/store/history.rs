//! Derives the store's identity and its history of restores from the audit log.

use std::collections::{BTreeMap, HashSet};

use llmgw_controller_core::tenancy::{AuditEvent, StoreHistory};
use llmgw_tenancy::{Millis, StoreVersion};
use serde_json::{Value, json};
use sqlx::AnyConnection;

use super::{Store, StoreError};

/// The audit log's actions that affect the whole store.
pub(crate) const RESTORE: &str = "store.restore";
pub(crate) const INIT: &str = "store.init";
pub(crate) const RECOVER: &str = "store.recover";
const KNOWN_UNTIL: &str = "knownUntil";

/// Builds the audit entry for such an action. It records that all withdrawals of access up to `known_until` have been
/// carried over.
pub(crate) fn store_event(action: &str, known_until: Millis, mut detail: Value) -> AuditEvent {
    detail[KNOWN_UNTIL] = json!(known_until);
    AuditEvent::new(action, "", detail)
}

impl Store {
    /// Returns the facts needed to compare this store with a gateway whose tree has the version `gateways`.
    pub(crate) async fn lineage(&self, gateways: StoreVersion) -> Result<StoreHistory, StoreError> {
        let mut snapshot = self.snapshot(&self.pools.writers()).await?;
        let change = sqlx::query("SELECT 1 FROM audit WHERE revision = $1 AND at = $2 LIMIT 1");
        let change = change.bind(gateways.revision).bind(gateways.changed_at).fetch_optional(&mut *snapshot).await?;
        let scope = sqlx::query("SELECT 1 FROM scopes LIMIT 1").fetch_optional(&mut *snapshot).await?;
        let mut lineage = StoreHistory {
            version: version(&mut snapshot).await?,
            has_scopes: scope.is_some(),
            has_gateways_change: change.is_some(),
            ..StoreHistory::default()
        };
        if lineage.has_scopes && lineage.has_gateways_change {
            return Ok(lineage);
        }
        let audit_events = sqlx::query_as("SELECT action, at, detail FROM audit WHERE action IN ($1, $2, $3)");
        let audit_events: Vec<(String, Millis, String)> =
            audit_events.bind(RESTORE).bind(INIT).bind(RECOVER).fetch_all(&mut *snapshot).await?;
        for (action, at, detail) in audit_events {
            let detail: Value = serde_json::from_str(&detail).unwrap_or_default();
            lineage.known_until = lineage.known_until.max(detail[KNOWN_UNTIL].as_i64().unwrap_or(0));
            lineage.replaced_at = lineage.replaced_at.max((action != RECOVER).then_some(at));
        }
        Ok(lineage)
    }

    /// Returns the paths and email addresses that were changed after `time`, except by a restore or a recovery.
    pub(crate) async fn subjects_since(&self, time: Millis) -> Result<HashSet<String>, StoreError> {
        let sql = "SELECT DISTINCT subject FROM audit WHERE at > $1 \
                   AND revision NOT IN (SELECT revision FROM audit WHERE action IN ($2, $3))";
        let subjects = sqlx::query_scalar(sql).bind(time).bind(RESTORE).bind(RECOVER);
        Ok(subjects.fetch_all(&self.pools.writers()).await?.into_iter().collect())
    }

    /// Returns the time of the latest account deletion for each email address.
    pub(crate) async fn deleted_accounts(&self) -> Result<BTreeMap<String, Millis>, StoreError> {
        let sql = "SELECT subject, MAX(at) FROM audit WHERE action = 'account.delete' GROUP BY subject";
        Ok(sqlx::query_as(sql).fetch_all(&self.pools.writers()).await?.into_iter().collect())
    }
}

pub(super) async fn version(connection: &mut AnyConnection) -> Result<StoreVersion, StoreError> {
    let first = sqlx::query_scalar("SELECT at FROM audit ORDER BY revision, step LIMIT 1");
    let last = sqlx::query_scalar("SELECT at FROM audit ORDER BY revision DESC LIMIT 1");
    Ok(StoreVersion {
        store_id: first.fetch_optional(&mut *connection).await?.unwrap_or(0),
        changed_at: last.fetch_optional(&mut *connection).await?.unwrap_or(0),
        revision: super::scopes::revision(connection).await?,
    })
}
