//! Stores the budget warnings that have been raised, so that each is sent only once.

use llmgw_controller_core::tenancy::BudgetWarning;
use llmgw_tenancy::Millis;

use super::{
    Store, StoreError,
    rows::{Cell, WARNINGS},
};

/// After its period, a warning is kept for this long in case a clock steps back.
const KEPT_AFTER: Millis = 86_400_000;

impl Store {
    /// Inserts the warnings that are not stored yet. Without a webhook, they are stored as already sent.
    pub(crate) async fn add_warnings(
        &self,
        warnings: &[&BudgetWarning],
        has_webhook: bool,
        now: Millis,
    ) -> Result<(), StoreError> {
        let row = |warning: &&BudgetWarning| {
            let expires_at = warning.budget.period.end(warning.budget.start) + KEPT_AFTER;
            let body = if has_webhook { warning.for_webhook().to_string() } else { String::new() };
            // The offset makes simultaneous warnings go out in rising order of threshold.
            let at = now + Millis::from(warning.percent);
            [Cell::Text(warning.id()), at.into(), expires_at.into(), Cell::Text(body)]
        };
        let mut transaction = self.begin().await?;
        sqlx::query("DELETE FROM budget_warnings WHERE expires_at < $1").bind(now).execute(&mut *transaction).await?;
        WARNINGS
            .insert(&mut transaction, warnings.iter().flat_map(row).collect(), "ON CONFLICT (id) DO NOTHING")
            .await?;
        Ok(transaction.commit().await?)
    }

    /// Returns the ids and bodies of the oldest warnings that have not been delivered to the webhook.
    pub(crate) async fn unsent_warnings(&self, now: Millis) -> Result<Vec<(String, String)>, StoreError> {
        let sql = "SELECT id, body FROM budget_warnings WHERE body <> '' AND expires_at > $1 ORDER BY at LIMIT 100";
        Ok(sqlx::query_as(sql).bind(now).fetch_all(&self.pools.writers()).await?)
    }

    pub(crate) async fn mark_warning_sent(&self, id: &str) -> Result<(), StoreError> {
        sqlx::query("UPDATE budget_warnings SET body = '' WHERE id = $1")
            .bind(id)
            .execute(&self.pools.writers())
            .await?;
        Ok(())
    }
}
