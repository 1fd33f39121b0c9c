//! The console's accounts.

use llmgw_controller_core::tenancy::{Account, AccountChange, AccountId, Accounts, Session};
use llmgw_tenancy::{Millis, ScopeId, secret::Hash};
use serde::{Deserialize, Serialize};
use serde_json::{from_value, json};
use sqlx::{AnyConnection, AssertSqlSafe};

use super::{
    StoreError,
    rows::{ACCOUNTS, Cell},
};

type Row = (AccountId, String, String, String, Option<ScopeId>, Option<ScopeId>, String, Millis, String);

#[derive(Serialize, Deserialize)]
struct Credentials {
    password: String,
    sessions: Vec<StoredSession>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct StoredSession {
    #[serde(with = "hex")]
    sha256: Hash,
    expires_at: Millis,
}

pub(super) async fn read(connection: &mut AnyConnection) -> Result<Accounts, StoreError> {
    let rows: Vec<Row> = sqlx::query_as(AssertSqlSafe(ACCOUNTS.select())).fetch_all(connection).await?;
    let mut accounts = Accounts::default();
    for row in rows {
        accounts.put(account_of(row).map_err(|error| StoreError::Damaged("account", error.to_string()))?);
    }
    Ok(accounts)
}

pub(super) async fn write(connection: &mut AnyConnection, change: &AccountChange) -> Result<(), StoreError> {
    let (id, cells) = match change {
        AccountChange::Put(account) => (account.id, cells_of(account).into()),
        AccountChange::Remove(id) => (*id, Vec::new()),
    };
    sqlx::query("DELETE FROM accounts WHERE id = $1").bind(id).execute(&mut *connection).await?;
    ACCOUNTS.insert(connection, cells, "").await
}

fn cells_of(account: &Account) -> [Cell; 9] {
    let session = |session: &Session| StoredSession { sha256: session.token_hash, expires_at: session.expires_at };
    let credentials = Credentials {
        password: account.password_hash.clone(),
        sessions: account.sessions.iter().map(session).collect(),
    };
    [
        account.id.into(),
        account.email.text().into(),
        account.role.name().into(),
        json!(account.status).as_str().unwrap_or_default().into(),
        account.asked_team.into(),
        account.project.into(),
        Cell::Text(json!(credentials).to_string()),
        account.created_at.into(),
        Cell::Text(json!(account.identity).to_string()),
    ]
}

fn account_of(row: Row) -> Result<Account, serde_json::Error> {
    let (id, email, role, status, asked_team, project, credentials, created_at, sign_on) = row;
    let Credentials { password, sessions } = serde_json::from_str(&credentials)?;
    let session = |StoredSession { sha256, expires_at }| Session { token_hash: sha256, expires_at };
    Ok(Account {
        id,
        email: from_value(email.into())?,
        role: from_value(role.into())?,
        status: from_value(status.into())?,
        asked_team,
        project,
        password_hash: password,
        identity: serde_json::from_str(&sign_on)?,
        sessions: sessions.into_iter().map(session).collect(),
        created_at,
    })
}
