//! The tenancy tree and its audit log.

use std::collections::HashMap;

use llmgw_controller_core::tenancy::{AuditEvent, Change, Entry, Groups, Link, SecretName, Tree};
use llmgw_tenancy::{Millis, Owner, Scope, ScopeId, Secret, StoreVersion, TokenRule, TopUp, secret::Hash};
use serde::{Deserialize, Serialize};
use serde_json::json;
use sqlx::{AnyConnection, AssertSqlSafe};

use super::{
    Store, StoreError, accounts, history,
    rows::{AUDIT, Cell, SCOPES},
};

type Row = (ScopeId, Option<ScopeId>, String, String, String, Millis, Option<Millis>, Option<Millis>, String);

/// The JSON in a scope's `attributes` column. Most scopes have none of these fields.
#[derive(Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Attributes {
    #[serde(skip_serializing_if = "Option::is_none")]
    owner: Option<Owner>,
    #[serde(skip_serializing_if = "Option::is_none")]
    groups: Option<Groups>,
    #[serde(skip_serializing_if = "Option::is_none")]
    delivered_in: Option<SecretName>,
    #[serde(skip_serializing_if = "Option::is_none")]
    token_rule: Option<Box<TokenRule>>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    top_ups: Vec<TopUp>,
}

#[derive(Serialize, Deserialize)]
struct Credentials {
    secrets: Vec<StoredSecret>,
    link: Option<StoredLink>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    suspended: bool,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct StoredSecret {
    #[serde(with = "hex")]
    sha256: Hash,
    prefix: String,
    expires_at: Option<Millis>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct StoredLink {
    #[serde(with = "hex")]
    sha256: Hash,
    expires_at: Millis,
    overlap_ms: Millis,
}

impl Store {
    pub(crate) async fn revision(&self) -> Result<i64, StoreError> {
        revision(&mut *self.pools.writers().acquire().await?).await
    }

    pub(crate) async fn tree(&self) -> Result<(Tree, StoreVersion), StoreError> {
        let mut snapshot = self.snapshot(&self.pools.writers()).await?;
        Ok((tree(&mut snapshot).await?, history::version(&mut snapshot).await?))
    }

    /// Writes `change` and advances the revision from `base` to `next`. Fails with `Conflict` if the store is no longer
    /// at `base`.
    pub(crate) async fn commit(
        &self,
        change: &Change,
        base: i64,
        next: StoreVersion,
        actor: &str,
    ) -> Result<(), StoreError> {
        let mut transaction = self.begin().await?;
        let advance =
            sqlx::query("UPDATE llmgw_store SET revision = $1 WHERE revision = $2").bind(next.revision).bind(base);
        if advance.execute(&mut *transaction).await?.rows_affected() == 0 {
            return Err(StoreError::Conflict);
        }
        write(&mut transaction, change, next, actor).await?;
        Ok(transaction.commit().await?)
    }

    /// Returns when each key was last used, for all keys or for those of one project.
    pub(crate) async fn last_uses(&self, project: Option<ScopeId>) -> Result<HashMap<ScopeId, Millis>, StoreError> {
        let of_project = "SELECT key_id, last_used_at FROM key_use JOIN scopes ON id = key_id WHERE parent_id = $1";
        let query = match project {
            Some(project) => sqlx::query_as(of_project).bind(project),
            None => sqlx::query_as("SELECT key_id, last_used_at FROM key_use"),
        };
        Ok(query.fetch_all(&self.pools.readers()).await?.into_iter().collect())
    }
}

pub(super) async fn write(
    connection: &mut AnyConnection,
    change: &Change,
    version: StoreVersion,
    actor: &str,
) -> Result<(), StoreError> {
    let replace = "ON CONFLICT (id) DO UPDATE SET limits = excluded.limits, credentials = excluded.credentials, \
                   deleted_at = excluded.deleted_at, attributes = excluded.attributes";
    SCOPES.insert(connection, change.entries.iter().flat_map(cells_of).collect(), replace).await?;
    for account in &change.accounts {
        accounts::write(connection, account).await?;
    }
    audit(connection, &change.audit_events, version.revision, actor, version.changed_at).await
}

pub(super) async fn revision(connection: &mut AnyConnection) -> Result<i64, StoreError> {
    Ok(sqlx::query_scalar("SELECT revision FROM llmgw_store").fetch_one(connection).await?)
}

pub(super) async fn tree(connection: &mut AnyConnection) -> Result<Tree, StoreError> {
    let rows: Vec<Row> = sqlx::query_as(AssertSqlSafe(SCOPES.select())).fetch_all(&mut *connection).await?;
    let read = move || -> Result<Tree, _> {
        rows.into_iter()
            .map(|row| entry_of(row).map_err(|error| StoreError::Damaged("scope", error.to_string())))
            .collect()
    };
    let mut tree = tokio::task::spawn_blocking(read).await.map_err(std::io::Error::from)??;
    tree.accounts = accounts::read(connection).await?;
    Ok(tree)
}

async fn audit(
    connection: &mut AnyConnection,
    audit_events: &[AuditEvent],
    revision: i64,
    actor: &str,
    now: Millis,
) -> Result<(), StoreError> {
    let row = |(step, event): (i64, &AuditEvent)| {
        let texts = [actor, &event.action, &event.subject, &event.detail.to_string()].map(Cell::from);
        [revision, step, now].map(Cell::from).into_iter().chain(texts)
    };
    AUDIT.insert(connection, (0..).zip(audit_events).flat_map(row).collect(), "").await
}

fn cells_of(Entry { scope, created_at, deleted_at, link, groups, delivered_in }: &Entry) -> [Cell; 9] {
    let secret = |secret: &Secret| StoredSecret {
        sha256: secret.hash,
        prefix: secret.prefix.clone(),
        expires_at: secret.expires_at,
    };
    let link = link.as_ref().map(|link| StoredLink {
        sha256: link.token_hash,
        expires_at: link.expires_at,
        overlap_ms: link.overlap,
    });
    let credentials =
        Credentials { secrets: scope.secrets.iter().map(secret).collect(), link, suspended: scope.is_suspended };
    let attributes = Attributes {
        owner: scope.owner.clone(),
        groups: (*groups != Groups::default()).then(|| groups.clone()),
        delivered_in: delivered_in.clone(),
        token_rule: scope.token_rule.clone(),
        top_ups: scope.top_ups.clone(),
    };
    [
        scope.id.into(),
        scope.parent.into(),
        Cell::Text(scope.path.to_string()),
        Cell::Text(json!(scope.limits).to_string()),
        Cell::Text(json!(credentials).to_string()),
        (*created_at).into(),
        scope.expires_at.into(),
        (*deleted_at).into(),
        Cell::Text(json!(attributes).to_string()),
    ]
}

fn entry_of(row: Row) -> Result<Entry, Box<dyn std::error::Error>> {
    let (id, parent, path, limits, credentials, created_at, expires_at, deleted_at, attributes) = row;
    let Attributes { owner, groups, delivered_in, token_rule, top_ups } = serde_json::from_str(&attributes)?;
    let Credentials { secrets, link, suspended } = serde_json::from_str(&credentials)?;
    let secret = |StoredSecret { sha256, prefix, expires_at }| Secret { hash: sha256, prefix, expires_at };
    let link = link.map(|link| Link { token_hash: link.sha256, expires_at: link.expires_at, overlap: link.overlap_ms });
    let path = path.parse()?;
    let limits = serde_json::from_str(&limits)?;
    let secrets = secrets.into_iter().map(secret).collect();
    Ok(Entry {
        scope: Scope {
            id,
            parent,
            path,
            limits,
            expires_at,
            secrets,
            token_rule,
            top_ups,
            owner,
            is_suspended: suspended,
        },
        created_at,
        deleted_at,
        link,
        groups: groups.unwrap_or_default(),
        delivered_in,
    })
}
