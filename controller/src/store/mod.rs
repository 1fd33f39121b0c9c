//! The SQL store of keys, accounts, usage and the audit log. It runs on SQLite or PostgreSQL, and the SQL outside
//! `migrations/` is the same for both.

mod accounts;
mod backup;
mod budget_warnings;
pub(crate) mod history;
mod labels;
mod marker;
mod pools;
mod reports;
mod requests;
mod reserve;
mod rows;
mod runtime_state;
mod scopes;
mod side_tables;
mod sign_ons;
mod traffic;
mod usage;

use std::{io, path::Path, sync::Arc, time::Duration};

pub(crate) use labels::LabelSplit;
use llmgw_config::settings;
use percent_encoding::{NON_ALPHANUMERIC, percent_encode};
pub(crate) use reports::{Filter, Grouping, Sums, add_to};
pub(crate) use requests::RequestSearch;
pub(crate) use sign_ons::Subject;
use sqlx::{AnyConnection, AnyPool};
use tracing::warn;
pub(crate) use traffic::{Split, TrafficFilter};

use self::{marker::Marker, pools::Pools, reserve::Reserve};

struct Migration {
    /// The version that a store has afterwards.
    version: i64,
    sqlite: &'static str,
    postgres: &'static str,
}

/// The first migration creates the store.
const MIGRATIONS: [Migration; 2] = [
    Migration {
        version: 2,
        sqlite: include_str!("../../migrations/sqlite/2.sql"),
        postgres: include_str!("../../migrations/postgres/2.sql"),
    },
    Migration {
        version: 3,
        sqlite: include_str!("../../migrations/sqlite/3.sql"),
        postgres: include_str!("../../migrations/postgres/3.sql"),
    },
];
const VERSION: i64 = MIGRATIONS[MIGRATIONS.len() - 1].version;

#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    #[error("it has version {0}, from a newer llmgw; this one knows up to {VERSION}")]
    Newer(i64),
    #[error("the database failed: {0}")]
    Sql(String),
    #[error("a stored {0} cannot be read: {1}")]
    Damaged(&'static str, String),
    #[error("the store was changed from elsewhere meanwhile; try again")]
    Conflict,
    #[error("the backup cannot be restored: {0}")]
    BadBackup(String),
    #[error("the store is not empty; --replace gives up all that is in it")]
    NotEmpty,
    #[error("the answer would have more than {0} rows; choose a shorter time, or fewer groups")]
    TooManyRows(usize),
    #[error("{0}")]
    Io(#[from] io::Error),
}

/// Keeps only the message. sqlx's error repeats the text of its source, which an error chain would print twice.
impl From<sqlx::Error> for StoreError {
    fn from(error: sqlx::Error) -> Self {
        Self::Sql(error.to_string())
    }
}

#[derive(Debug, thiserror::Error)]
#[error("the store {place} cannot be used: {cause}")]
pub struct OpenError {
    place: String,
    cause: StoreError,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Dialect {
    Sqlite,
    Postgres,
}

/// A handle to the SQL database. Clones share its connection pools.
#[derive(Clone)]
pub struct Store {
    pub(crate) marker: Marker,
    /// `None` with PostgreSQL.
    pub(crate) reserve: Option<Reserve>,
    pools: Arc<Pools>,
    dialect: Dialect,
    /// The store's location, for error messages. It contains no password.
    place: String,
}

impl Store {
    /// Opens the store without migrating it. An unreachable PostgreSQL is not an error, so that the fleet does not
    /// depend on it.
    pub async fn open(settings: &settings::Store, state_dir: &Path) -> Result<Self, OpenError> {
        let file = settings.sqlite_path.clone().unwrap_or_else(|| state_dir.join("store.db"));
        let (dialect, place, url) = match (&settings.postgres_url, &settings.postgres_url_file) {
            (Some(url), _) => (Dialect::Postgres, "at store.postgresUrl".into(), Ok(url.clone())),
            (_, Some(path)) => (Dialect::Postgres, format!("whose URL is in {}", path.display()), read_url(path).await),
            _ => (Dialect::Sqlite, file.display().to_string(), sqlite_url(&file).await),
        };
        let pools = url.map_err(StoreError::from).and_then(|url| Pools::new(&url, dialect));
        let pools = Arc::new(pools.map_err(|cause| OpenError { place: place.clone(), cause })?);
        let reserve = (dialect == Dialect::Sqlite).then(|| Reserve::beside(&file));
        let store = Self { marker: Marker::in_directory(state_dir), reserve, pools, dialect, place };
        match async { store.version(&mut *store.pools.writers().acquire().await?).await }.await {
            Err(StoreError::Sql(error)) if dialect == Dialect::Postgres => {
                warn!(error, "PostgreSQL cannot be reached yet")
            }
            Err(cause) => {
                store.close().await;
                return Err(store.unusable(cause));
            }
            Ok(_) => {}
        }
        Ok(store)
    }

    pub(crate) fn unusable(&self, cause: StoreError) -> OpenError {
        OpenError { place: self.place.clone(), cause }
    }

    /// Migrates the schema to the current version in one transaction.
    pub async fn migrate(&self) -> Result<(), StoreError> {
        if self.version(&mut *self.pools.writers().acquire().await?).await? == VERSION {
            return Ok(());
        }
        let mut transaction = match self.dialect {
            Dialect::Sqlite => {
                sqlx::raw_sql("PRAGMA journal_mode = WAL").execute(&self.pools.writers()).await?;
                self.pools.writers().begin_with("BEGIN IMMEDIATE").await?
            }
            Dialect::Postgres => {
                let mut transaction = self.begin().await?;
                sqlx::raw_sql("DO $$BEGIN PERFORM pg_advisory_xact_lock(7443); END$$")
                    .execute(&mut *transaction)
                    .await?;
                transaction
            }
        };
        let version = self.version(&mut transaction).await?;
        for migration in MIGRATIONS.iter().filter(|migration| migration.version > version) {
            let script = match self.dialect {
                Dialect::Sqlite => migration.sqlite,
                Dialect::Postgres => migration.postgres,
            };
            sqlx::raw_sql(script).execute(&mut *transaction).await?;
        }
        sqlx::query("UPDATE llmgw_store SET version = $1").bind(VERSION).execute(&mut *transaction).await?;
        Ok(transaction.commit().await?)
    }

    /// Runs `work` with a timeout, so that a database that hangs does not block every later write.
    pub(crate) async fn with_timeout<T>(
        &self,
        time_limit: Duration,
        work: impl Future<Output = Result<T, StoreError>>,
    ) -> Result<T, StoreError> {
        tokio::time::timeout(time_limit, work).await.unwrap_or_else(|_| {
            self.pools.abandon();
            Err(StoreError::Sql(format!("no answer within {time_limit:?}")))
        })
    }

    /// Closes the connections, which merges SQLite's write-ahead log into the main file.
    pub async fn close(&self) {
        let _ = tokio::time::timeout(Duration::from_secs(2), self.pools.close()).await;
    }

    /// Returns the schema version, or 0 for an empty database.
    async fn version(&self, connection: &mut AnyConnection) -> Result<i64, StoreError> {
        let exists = match self.dialect {
            Dialect::Sqlite => "SELECT COUNT(*) FROM sqlite_master WHERE name = 'llmgw_store'",
            Dialect::Postgres => {
                "SELECT COUNT(*) FROM pg_class WHERE relname = 'llmgw_store' AND pg_table_is_visible(oid)"
            }
        };
        if sqlx::query_scalar::<_, i64>(exists).fetch_one(&mut *connection).await? == 0 {
            return Ok(0);
        }
        let version = sqlx::query_scalar("SELECT version FROM llmgw_store").fetch_one(connection).await?;
        if version > VERSION { Err(StoreError::Newer(version)) } else { Ok(version) }
    }

    /// Begins a write transaction.
    async fn begin(&self) -> Result<sqlx::Transaction<'static, sqlx::Any>, StoreError> {
        let mut transaction = self.pools.writers().begin().await?;
        if self.dialect == Dialect::Postgres {
            sqlx::raw_sql(pools::POSTGRES_TIMEOUTS).execute(&mut *transaction).await?;
        }
        Ok(transaction)
    }

    /// A transaction that sees the store as it was at one moment.
    async fn snapshot(&self, pool: &AnyPool) -> Result<sqlx::Transaction<'static, sqlx::Any>, StoreError> {
        let begin = if self.dialect == Dialect::Postgres { "BEGIN ISOLATION LEVEL REPEATABLE READ" } else { "BEGIN" };
        Ok(pool.begin_with(begin).await?)
    }
}

async fn read_url(path: &Path) -> io::Result<String> {
    let url = llmgw_config::trim_secret(&tokio::fs::read_to_string(path).await?).to_owned();
    let is_postgres = url.starts_with("postgres://") || url.starts_with("postgresql://");
    if is_postgres { Ok(url) } else { Err(io::Error::other("the URL must start with postgres://")) }
}

/// Creates the SQLite file if it is missing, with access for its owner only, and returns its URL.
async fn sqlite_url(path: &Path) -> io::Result<String> {
    tokio::fs::File::options().append(true).create(true).mode(0o600).open(path).await?;
    let path = std::path::absolute(path)?;
    Ok(format!("sqlite:{}", percent_encode(path.as_os_str().as_encoded_bytes(), NON_ALPHANUMERIC)))
}
