//! Backs up and restores the whole store as JSON lines, in a format that is the same for SQLite and PostgreSQL.
//!
//! The first line has the schema version, and the last the number of rows. Between them, each table has a heading line
//! followed by its rows.

use std::{io, pin::pin};

use futures_util::{Stream, StreamExt};
use llmgw_controller_core::tenancy::{Change, Tree};
use llmgw_tenancy::{Millis, StoreVersion};
use serde::{Deserialize, Serialize};
use sqlx::AnyConnection;

use super::{
    Store, StoreError, VERSION, history,
    rows::{Cell, TABLES, Table, cells, query},
    scopes,
};

const CHUNK_BYTES: usize = 64 << 10;
const CELLS_PER_WRITE: usize = 20_000;

#[derive(Serialize, Deserialize)]
#[serde(untagged, rename_all_fields = "camelCase")]
enum Line {
    Row(Vec<Cell>),
    Start { llmgw_backup: i64 },
    Heading { table: String, columns: Vec<String> },
    End { rows: u64 },
}

impl Store {
    pub(crate) fn backup(self) -> impl Stream<Item = Result<Vec<u8>, StoreError>> {
        async_stream::try_stream! {
            let mut snapshot = self.snapshot(&self.pools.readers()).await?;
            let mut chunk = Vec::new();
            let mut rows = 0;
            write(&mut chunk, &Line::Start { llmgw_backup: VERSION })?;
            for table in TABLES {
                let columns = table.columns.iter().map(|column| (*column).into()).collect();
                write(&mut chunk, &Line::Heading { table: table.name.into(), columns })?;
                let mut found = query(table.select(), []).fetch(&mut *snapshot);
                while let Some(row) = found.next().await {
                    write(&mut chunk, &Line::Row(cells(&row?)?))?;
                    rows += 1;
                    if chunk.len() >= CHUNK_BYTES {
                        yield std::mem::take(&mut chunk);
                    }
                }
            }
            write(&mut chunk, &Line::End { rows })?;
            yield chunk;
        }
    }

    /// Loads a backup. Nothing has changed until the result is committed.
    pub(crate) async fn restore(
        &self,
        lines: impl Stream<Item = io::Result<String>>,
        replace: bool,
    ) -> Result<Restored, StoreError> {
        let mut transaction = self.begin().await?;
        sqlx::query("UPDATE llmgw_store SET revision = revision + 1").execute(&mut *transaction).await?;
        for table in TABLES {
            let emptied = query(format!("DELETE FROM {}", table.name), []).execute(&mut *transaction).await?;
            if emptied.rows_affected() > 0 && !replace {
                return Err(StoreError::NotEmpty);
            }
        }
        let rows = copy(lines, &mut transaction).await?;
        let tree = scopes::tree(&mut transaction).await.map_err(|error| StoreError::BadBackup(error.to_string()))?;
        let version = history::version(&mut transaction).await?;
        let latest = sqlx::query_scalar("SELECT COALESCE(MAX(revision), 0) FROM audit");
        let revision = latest.fetch_one(&mut *transaction).await?;
        let replaced_revision = version.revision;
        Ok(Restored { transaction, tree, version: StoreVersion { revision, ..version }, replaced_revision, rows })
    }
}

/// A backup that has been loaded in a transaction of its own.
pub(crate) struct Restored {
    transaction: sqlx::Transaction<'static, sqlx::Any>,
    pub(crate) tree: Tree,
    /// The version of the backup.
    pub(crate) version: StoreVersion,
    replaced_revision: i64,
    pub(crate) rows: u64,
}

impl Restored {
    /// Commits the restored rows and `change` atomically.
    pub(crate) async fn commit(mut self, change: &Change, actor: &str, now: Millis) -> Result<(), StoreError> {
        let revision = self.version.revision.max(self.replaced_revision);
        let next = StoreVersion { revision, ..self.version }.next_after_replacement(now);
        let advance = sqlx::query("UPDATE llmgw_store SET revision = $1").bind(next.revision);
        advance.execute(&mut *self.transaction).await?;
        scopes::write(&mut self.transaction, change, next, actor).await?;
        Ok(self.transaction.commit().await?)
    }
}

fn write(chunk: &mut Vec<u8>, line: &Line) -> io::Result<()> {
    serde_json::to_writer(&mut *chunk, line)?;
    chunk.push(b'\n');
    Ok(())
}

async fn copy(
    lines: impl Stream<Item = io::Result<String>>,
    connection: &mut AnyConnection,
) -> Result<u64, StoreError> {
    let bad = |why: String| StoreError::BadBackup(why);
    let mut lines = pin!(lines);
    let mut number = 0;
    let mut table: Option<Table> = None;
    let mut waiting: Vec<Cell> = Vec::new();
    let mut count: u64 = 0;
    while let Some(text) = lines.next().await {
        number += 1;
        let text = text.map_err(|error| bad(format!("line {number} cannot be read: {error}")))?;
        let line = serde_json::from_str(text.trim_start_matches('\u{feff}')).ok();
        if let Some(table) = table.filter(|_| waiting.len() >= CELLS_PER_WRITE || !matches!(line, Some(Line::Row(_)))) {
            let written = table.insert(connection, std::mem::take(&mut waiting), "").await;
            written.map_err(|error| bad(format!("a row before line {number} was refused: {error}")))?;
        }
        match (number, line) {
            (1, Some(Line::Start { llmgw_backup })) if llmgw_backup > VERSION => {
                return Err(bad(StoreError::Newer(llmgw_backup).to_string()));
            }
            (1, Some(Line::Start { .. })) => {}
            (1, _) => return Err(bad("it was not made by `llmgw ctl backup`".into())),
            (_, Some(Line::Heading { table: name, columns })) => {
                let known = Table::in_backup(&name, &columns);
                table = Some(known.ok_or_else(|| bad(format!("line {number} names an unknown table or column")))?);
            }
            (_, Some(Line::Row(row))) if table.is_some_and(|table| table.columns.len() == row.len()) => {
                waiting.extend(row);
                count += 1;
            }
            (_, Some(Line::End { rows })) if rows == count => return Ok(count),
            (_, Some(Line::End { rows })) => return Err(bad(format!("it should have {rows} rows, and has {count}"))),
            _ => return Err(bad(format!("line {number} is damaged"))),
        }
    }
    Err(bad("it ends early".into()))
}
