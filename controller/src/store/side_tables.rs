//! Auxiliary tables outside the versioned schema. Backups leave them out, and an earlier release can use a store that
//! has them.

use super::{Store, StoreError, rows::query, traffic};

const STATEMENTS: [&str; 6] = [
    "CREATE TABLE IF NOT EXISTS runtime_state (name TEXT PRIMARY KEY, json TEXT NOT NULL)",
    // Holds the audit entries that were made while the store had no teams.
    "CREATE TABLE IF NOT EXISTS early_audit (at BIGINT NOT NULL, actor TEXT NOT NULL, action TEXT NOT NULL, \
     subject TEXT NOT NULL, detail TEXT NOT NULL)",
    "CREATE TABLE IF NOT EXISTS request_errors (at BIGINT NOT NULL, request_id TEXT NOT NULL, key_path TEXT NOT NULL, \
     model TEXT NOT NULL, status BIGINT NOT NULL, code TEXT NOT NULL, reason TEXT NOT NULL, queue_ms BIGINT, \
     duration_ms BIGINT NOT NULL, has_usage_record BIGINT NOT NULL)",
    "CREATE INDEX IF NOT EXISTS request_errors_by_time ON request_errors (at)",
    "CREATE INDEX IF NOT EXISTS request_errors_by_key ON request_errors (key_path, at)",
    "CREATE INDEX IF NOT EXISTS traffic_by_time ON traffic (step, at)",
];

impl Store {
    pub(crate) async fn create_side_tables(&self) -> Result<(), StoreError> {
        for statement in [traffic::definition()].into_iter().chain(STATEMENTS.map(String::from)) {
            query(statement, []).execute(&self.pools.writers()).await?;
        }
        Ok(())
    }
}
