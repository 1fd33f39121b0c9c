//! The store's table definitions, and helpers for bulk inserts and for reading rows.

use sqlx::{AnyConnection, AssertSqlSafe};

use super::StoreError;

/// Bulk inserts use only these row counts, so that all their statements fit in the prepared statement cache.
const ROWS_PER_STATEMENT: [usize; 3] = [64, 8, 1];

#[derive(Clone, Copy)]
pub(super) struct Table {
    pub(super) name: &'static str,
    pub(super) columns: &'static [&'static str],
}

pub(super) const SCOPES: Table = Table {
    name: "scopes",
    columns: &[
        "id",
        "parent_id",
        "path",
        "limits",
        "credentials",
        "created_at",
        "expires_at",
        "deleted_at",
        "attributes",
    ],
};
pub(super) const ACCOUNTS: Table = Table {
    name: "accounts",
    columns: &["id", "email", "role", "standing", "asked_team", "project_id", "credentials", "created_at", "sign_on"],
};
pub(super) const KEY_USE: Table = Table { name: "key_use", columns: &["key_id", "last_used_at"] };
pub(super) const AUDIT: Table =
    Table { name: "audit", columns: &["revision", "step", "at", "actor", "action", "subject", "detail"] };
#[rustfmt::skip]
pub(super) const REQUESTS: Table = Table {
    name: "usage_requests",
    columns: &[
        "at", "request_id", "key_id", "model", "served_model", "pool", "status", "estimated",
        "prompt_tokens", "cached_tokens", "completion_tokens", "cost", "queue_ms", "ttft_ms", "duration_ms",
        "end_user", "tags",
    ],
};
#[rustfmt::skip]
pub(super) const HOURLY: Table = Table {
    name: "usage_hourly",
    columns: &[
        "at", "key_id", "served_model",
        "requests", "failed", "estimated", "prompt_tokens", "cached_tokens", "completion_tokens", "cost",
    ],
};
/// The columns of [`HOURLY`] that are sums.
pub(super) const SUMS: &[&str] = HOURLY.columns.split_at(3).1;
#[rustfmt::skip]
pub(super) const LABELS: Table = Table {
    name: "usage_labels",
    columns: &[
        "at", "team_id", "key_id", "served_model", "end_user", "tags",
        "requests", "failed", "estimated", "prompt_tokens", "cached_tokens", "completion_tokens", "cost",
    ],
};
pub(super) const WARNINGS: Table = Table { name: "budget_warnings", columns: &["id", "at", "expires_at", "body"] };
const WRITERS: Table = Table { name: "usage_writers", columns: &["id", "sequence", "seen_at"] };
pub(super) const TABLES: [&Table; 9] =
    [&SCOPES, &ACCOUNTS, &KEY_USE, &AUDIT, &REQUESTS, &HOURLY, &WRITERS, &LABELS, &WARNINGS];

/// One value in a row. Only numeric columns can be null.
#[derive(Debug, Clone, serde::Serialize, serde::Deserialize)]
#[serde(untagged)]
pub(super) enum Cell {
    Number(Option<i64>),
    Text(String),
}

impl Cell {
    pub(super) fn number(&self) -> Option<i64> {
        if let Self::Number(number) = self { *number } else { None }
    }

    pub(super) fn into_text(self) -> Option<String> {
        if let Self::Text(text) = self { Some(text) } else { None }
    }
}

/// Takes a row's cells in the order of its columns. A cell that is null or missing is `None`.
pub(super) struct RowReader(std::vec::IntoIter<Cell>);

impl RowReader {
    pub(super) fn new(row: Vec<Cell>) -> Self {
        Self(row.into_iter())
    }

    pub(super) fn number(&mut self) -> Option<i64> {
        self.0.next()?.number()
    }

    pub(super) fn text(&mut self) -> Option<String> {
        self.0.next()?.into_text()
    }
}

impl From<i64> for Cell {
    fn from(number: i64) -> Self {
        Self::Number(Some(number))
    }
}

impl From<Option<i64>> for Cell {
    fn from(number: Option<i64>) -> Self {
        Self::Number(number)
    }
}

/// Removes NUL characters, which PostgreSQL rejects in text.
impl From<&str> for Cell {
    fn from(text: &str) -> Self {
        Self::Text(text.replace('\0', ""))
    }
}

pub(super) type Query = sqlx::query::Query<'static, sqlx::Any, sqlx::any::AnyArguments>;

/// Binds `cells` as the parameters of `sql`. `sql` is not escaped, so it must contain no untrusted input.
pub(super) fn query(sql: String, cells: impl IntoIterator<Item = Cell>) -> Query {
    cells.into_iter().fold(sqlx::query(AssertSqlSafe(sql)), |query, cell| match cell {
        Cell::Number(number) => query.bind(number),
        Cell::Text(text) => query.bind(text),
    })
}

pub(super) fn cells(row: &sqlx::any::AnyRow) -> Result<Vec<Cell>, StoreError> {
    use sqlx::Row;
    let cell = |index| row.try_get(index).map(Cell::Number).or_else(|_| row.try_get(index).map(Cell::Text));
    Ok((0..row.len()).map(cell).collect::<Result<_, _>>()?)
}

impl Table {
    /// Finds the table for a heading in a backup. An older backup may lack the last columns, which have defaults.
    pub(super) fn in_backup(name: &str, columns: &[String]) -> Option<Self> {
        let table = TABLES.into_iter().find(|table| table.name == name)?;
        let known = table.columns.get(..columns.len()).filter(|known| !known.is_empty() && *known == columns)?;
        Some(Self { columns: known, ..*table })
    }

    pub(super) fn select(&self) -> String {
        format!("SELECT {} FROM {}", self.columns.join(", "), self.name)
    }

    /// Inserts rows. `cells` holds the values of all rows, one row after another.
    pub(super) async fn insert(
        &self,
        connection: &mut AnyConnection,
        cells: Vec<Cell>,
        on_conflict: &str,
    ) -> Result<(), StoreError> {
        insert(connection, self.name, self.columns, cells, on_conflict).await
    }
}

/// As [`Table::insert`].
pub(super) async fn insert(
    connection: &mut AnyConnection,
    table: &str,
    columns: &[&str],
    cells: Vec<Cell>,
    on_conflict: &str,
) -> Result<(), StoreError> {
    let width = columns.len();
    let mut cells = cells.into_iter();
    // SQLite gets plain `?` parameters, since it scans its list of numbered parameters for each one that is bound.
    let is_numbered = connection.backend_name() != "SQLite";
    let parameter = |number: usize| if is_numbered { format!("${number}") } else { "?".into() };
    let statement = |rows: usize| {
        let row = |row| Vec::from_iter((1..=width).map(|column| parameter(row * width + column))).join(",");
        let values = Vec::from_iter((0..rows).map(row)).join("),(");
        format!("INSERT INTO {table} ({}) VALUES ({values}) {on_conflict}", columns.join(","))
    };
    for rows in ROWS_PER_STATEMENT {
        let mut sql = None;
        while cells.len() >= rows * width {
            let sql = sql.get_or_insert_with(|| statement(rows)).clone();
            query(sql, cells.by_ref().take(rows * width)).execute(&mut *connection).await?;
        }
    }
    Ok(())
}
