//! Reading usage and the audit log.

use std::collections::BTreeMap;

use llmgw_controller_core::{
    api::{AuditEntry, Interval, Timestamp},
    tenancy::AuditEvent,
};
use llmgw_tenancy::{Level, Millis, Path, Period};

use super::{
    Store, StoreError,
    rows::{Cell, HOURLY, RowReader, SUMS, cells, insert, query},
    usage::HOUR,
};

const MAX_ROWS: usize = 200_000;
/// The aliases that [`OWNERS`] gives to the org, team, project and key, indexed by `Level`.
const ALIASES: [&str; 4] = ["o", "t", "p", "k"];
/// Joins a usage row `u` to its key, project, team and org. These are left joins, since after a restore a picker may
/// report usage for a key that the store does not have.
pub(super) const OWNERS: &str = "LEFT JOIN scopes k ON k.id = u.key_id LEFT JOIN scopes p ON p.id = k.parent_id \
                      LEFT JOIN scopes t ON t.id = p.parent_id LEFT JOIN scopes o ON o.id = t.parent_id";

pub(crate) struct Filter {
    pub(crate) from: Millis,
    pub(crate) to: Millis,
    pub(crate) under: Option<Path>,
    pub(crate) model: Option<String>,
}

pub(crate) struct Grouping {
    pub(crate) interval: Option<Interval>,
    pub(crate) level: Option<Level>,
    pub(crate) by_model: bool,
}

/// The key of a report row: the interval's start, a path and a model. A part that is not grouped by is zero or empty.
pub(crate) type Group = (Millis, String, String);
/// The counts of all, failed and estimated requests, then of prompt, cached and completion tokens, and then the cost.
pub(crate) type Sums = [i64; 7];

pub(crate) fn add_to(totals: &mut Sums, more: Sums) {
    for (total, more) in totals.iter_mut().zip(more) {
        *total = total.saturating_add(more);
    }
}

impl Filter {
    pub(crate) fn is_in_whole_hours(&self) -> bool {
        self.from % HOUR == 0 && (self.to % HOUR == 0 || self.to == Millis::MAX)
    }

    pub(crate) fn is_in_whole_days(&self) -> bool {
        [self.from, self.to].into_iter().all(|at| at == Millis::MAX || at == Period::Day.start(at))
    }

    pub(super) fn clause(&self) -> (String, Vec<Cell>) {
        let mut clause = "WHERE u.at >= $1 AND u.at < $2".to_owned();
        let mut values = vec![self.from.into(), self.to.into()];
        let under =
            self.under.as_ref().map(|path| (format!("{}.path", ALIASES[path.level() as usize]), &**path.text()));
        let model = self.model.as_deref().map(|model| ("u.served_model".to_owned(), model));
        for (column, value) in under.into_iter().chain(model) {
            values.push(value.into());
            clause += &format!(" AND {column} = ${}", values.len());
        }
        (clause, values)
    }
}

impl Store {
    pub(crate) async fn sums(&self, filter: &Filter, by: &Grouping) -> Result<BTreeMap<Group, Sums>, StoreError> {
        let mut groups = BTreeMap::new();
        for (group, _, sums) in self.grouped_sums(HOURLY.name, filter, by, [None; 2]).await? {
            add_to(groups.entry(group).or_default(), sums);
        }
        Ok(groups)
    }

    /// Sums `table` by group, and by up to two label columns. A month has a row for each of its days.
    pub(super) async fn grouped_sums(
        &self,
        table: &str,
        filter: &Filter,
        by: &Grouping,
        label_columns: [Option<&str>; 2],
    ) -> Result<Vec<(Group, [String; 2], Sums)>, StoreError> {
        let start = match by.interval {
            None => "u.at * 0",
            Some(Interval::Hour) => "u.at",
            Some(Interval::Day | Interval::Month) => "u.at - u.at % 86400000",
        };
        let nothing = "CAST('' AS TEXT)";
        let owner =
            by.level.map_or(nothing.into(), |level| format!("COALESCE({}.path, '(unknown)')", ALIASES[level as usize]));
        let model = if by.by_model { "u.served_model" } else { nothing };
        let sums = Vec::from_iter(SUMS.iter().map(|sum| format!("CAST(SUM(u.{sum}) AS BIGINT)"))).join(", ");
        let (clause, values) = filter.clause();
        let label_columns = label_columns.map(|column| column.unwrap_or(nothing)).join(", ");
        let sql = format!(
            "SELECT {start}, {owner}, {model}, {label_columns}, {sums} FROM {table} u {OWNERS} {clause} \
             GROUP BY 1, 2, 3, 4, 5 LIMIT {}",
            MAX_ROWS + 1
        );
        let read = |mut row: RowReader| {
            let at = row.number()?;
            // Days are merged into months here, since SQLite and PostgreSQL share no date functions.
            let at = if by.interval == Some(Interval::Month) { Period::Month.start(at) } else { at };
            let owner = row.text()?;
            let model = row.text()?;
            let labels = [row.text()?, row.text()?];
            let sums: Sums = std::array::from_fn(|_| row.number().unwrap_or(0));
            Some(((at, owner, model), labels, sums))
        };
        Ok(self.rows(sql, values).await?.into_iter().map(RowReader::new).filter_map(read).collect())
    }

    /// Returns the latest `limit` entries of the audit log, oldest first.
    pub(crate) async fn audit(&self, filter: &Filter, limit: u32) -> Result<Vec<AuditEntry>, StoreError> {
        let prefix = filter.under.as_ref().map_or(String::new(), |path| format!("{path}/"));
        let clause = "WHERE at >= $1 AND at < $2 AND SUBSTR(subject || '/', 1, LENGTH($3)) = $3";
        let values = || vec![filter.from.into(), filter.to.into(), prefix.as_str().into()];
        let select = |table: &str, order: &str| {
            format!("SELECT at, actor, action, subject, detail FROM {table} {clause} ORDER BY {order}")
        };
        let entries =
            self.latest(&select("audit", "revision DESC, step DESC"), values(), limit, read_audit_entry).await?;
        let without_teams = self.latest(&select("early_audit", "at DESC"), values(), limit, read_audit_entry).await?;
        Ok(merged(without_teams, entries, limit, |entry| entry.at))
    }

    /// Adds audit entries to a store without teams. An entry in the `audit` table would make the store seem in use.
    pub(crate) async fn add_audit_without_teams(
        &self,
        actor: &str,
        audit_events: &[AuditEvent],
        now: Millis,
    ) -> Result<(), StoreError> {
        let row = |event: &AuditEvent| {
            [
                now.into(),
                actor.into(),
                (&*event.action).into(),
                (&*event.subject).into(),
                Cell::from(&*event.detail.to_string()),
            ]
        };
        let columns = ["at", "actor", "action", "subject", "detail"];
        let mut transaction = self.begin().await?;
        insert(&mut transaction, "early_audit", &columns, audit_events.iter().flat_map(row).collect(), "").await?;
        Ok(transaction.commit().await?)
    }

    /// Runs a query that sorts its rows newest first, and returns the first `limit` of them oldest first.
    pub(super) async fn latest<T>(
        &self,
        select: &str,
        values: Vec<Cell>,
        limit: u32,
        read: fn(RowReader) -> T,
    ) -> Result<Vec<T>, StoreError> {
        let rows = self.rows(format!("{select} LIMIT {}", (limit as usize).min(MAX_ROWS + 1)), values).await?;
        Ok(rows.into_iter().rev().map(RowReader::new).map(read).collect())
    }

    pub(super) async fn rows(&self, sql: String, values: Vec<Cell>) -> Result<Vec<Vec<Cell>>, StoreError> {
        let rows = query(sql, values).fetch_all(&self.pools.readers()).await?;
        if rows.len() > MAX_ROWS { Err(StoreError::TooManyRows(MAX_ROWS)) } else { rows.iter().map(cells).collect() }
    }
}

fn read_audit_entry(mut row: RowReader) -> AuditEntry {
    AuditEntry {
        at: Timestamp(row.number().unwrap_or_default()),
        actor: row.text().unwrap_or_default(),
        action: row.text().unwrap_or_default(),
        subject: row.text().unwrap_or_default(),
        detail: serde_json::from_str(&row.text().unwrap_or_default()).unwrap_or_default(),
    }
}

/// Merges two lists that are sorted oldest first, and keeps the latest `limit` rows.
pub(super) fn merged<T>(mut rows: Vec<T>, mut more: Vec<T>, limit: u32, time_of: fn(&T) -> Timestamp) -> Vec<T> {
    let are_interleaved = !rows.is_empty() && !more.is_empty();
    rows.append(&mut more);
    if are_interleaved {
        rows.sort_by_key(time_of);
    }
    rows.split_off(rows.len().saturating_sub(limit as usize))
}
