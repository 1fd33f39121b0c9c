//! Stores each person's groups as the OpenID provider last confirmed them, and the refresh token for rechecking them.

use std::collections::HashMap;

use llmgw_controller_core::tenancy::GroupConfirmation;
use llmgw_tenancy::Millis;
use serde_json::json;

use super::{Store, StoreError, rows::query};

/// An issuer and a subject.
pub(crate) type Subject = (String, String);

impl Store {
    /// Records a sign-in. `groups` is `None` if they are unknown. If `refresh_token` is `None`, the stored token is
    /// kept.
    pub(crate) async fn confirm_sign_on(
        &self,
        (issuer, subject): &Subject,
        groups: Option<&[String]>,
        refresh_token: Option<&str>,
        now: Millis,
    ) -> Result<(), StoreError> {
        let sql = "INSERT INTO sign_ons VALUES ($1, $2, $3, $4, $5, $5) ON CONFLICT (issuer, subject) DO UPDATE SET \
                   refresh_token = COALESCE(NULLIF(excluded.refresh_token, ''), sign_ons.refresh_token), \
                   group_names = excluded.group_names, confirmed_at = excluded.confirmed_at, asked_at = excluded.asked_at";
        let groups = json!(groups).to_string();
        let texts = [issuer, subject, refresh_token.unwrap_or_default(), &groups].map(Into::into);
        query(sql.into(), texts.into_iter().chain([now.into()])).execute(&self.pools.writers()).await?;
        Ok(())
    }

    /// Returns the group confirmations of all subjects, or of the subject `only`. `asked_at` is set only for those that
    /// have a refresh token from `current_issuer`.
    pub(crate) async fn sign_ons(
        &self,
        current_issuer: &str,
        only: Option<&str>,
    ) -> Result<HashMap<Subject, GroupConfirmation>, StoreError> {
        let sql = "SELECT issuer, subject, group_names, confirmed_at, \
                   CASE WHEN refresh_token <> '' AND issuer = $1 THEN asked_at END FROM sign_ons WHERE $2 IN ('', subject)";
        let select = sqlx::query_as(sql).bind(current_issuer).bind(only.unwrap_or_default());
        let rows: Vec<(String, String, String, Millis, Option<Millis>)> =
            select.fetch_all(&self.pools.writers()).await?;
        let entry = |(issuer, subject, groups, at, asked_at): (_, _, String, _, _)| {
            let groups = serde_json::from_str(&groups).unwrap_or_default();
            ((issuer, subject), GroupConfirmation { groups, at, asked_at })
        };
        Ok(rows.into_iter().map(entry).collect())
    }

    /// Returns up to 64 subjects whose groups were last checked before `before`, each with its refresh token.
    pub(crate) async fn sign_ons_due(&self, issuer: &str, before: Millis) -> Result<Vec<(String, String)>, StoreError> {
        let sql = "SELECT subject, refresh_token FROM sign_ons WHERE issuer = $1 AND refresh_token <> '' AND asked_at < $2 \
                   ORDER BY asked_at LIMIT 64";
        Ok(sqlx::query_as(sql).bind(issuer).bind(before).fetch_all(&self.pools.writers()).await?)
    }

    /// Records a refresh attempt that was made with the token `used`, unless a sign-in has since replaced that token.
    ///
    /// `groups` is `None` if the provider did not return them. An empty `refresh_token` stops further attempts.
    pub(crate) async fn note_recheck(
        &self,
        (issuer, subject): &Subject,
        used: &str,
        refresh_token: &str,
        groups: Option<&[String]>,
        now: Millis,
    ) -> Result<(), StoreError> {
        let mut sql = "UPDATE sign_ons SET refresh_token = $4, asked_at = $5".to_owned();
        let mut cells = Vec::from([issuer, subject, used, refresh_token].map(Into::into));
        cells.push(now.into());
        if let Some(groups) = groups {
            sql += ", confirmed_at = $5, group_names = $6";
            cells.push(json!(groups).to_string().as_str().into());
        }
        sql += " WHERE issuer = $1 AND subject = $2 AND refresh_token = $3";
        query(sql, cells).execute(&self.pools.writers()).await?;
        Ok(())
    }

    pub(crate) async fn forget_sign_on(&self, (issuer, subject): &Subject) -> Result<(), StoreError> {
        let delete = sqlx::query("DELETE FROM sign_ons WHERE issuer = $1 AND subject = $2");
        delete.bind(issuer).bind(subject).execute(&self.pools.writers()).await?;
        Ok(())
    }
}
