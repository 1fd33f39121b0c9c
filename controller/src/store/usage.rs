//! Stores each usage record exactly once, and prunes old ones.

use std::{
    collections::{BTreeMap, HashMap},
    ops::Range,
};

use llmgw_controller_core::tenancy::{Charge, HourlyCount, RequestKey};
use llmgw_proto::{
    UNFINISHED_STATUS,
    v1::{UsageBatch, UsageRecord},
};
use llmgw_tenancy::{Amount, Millis, Period, ScopeId, labels::TAG_SEPARATOR};
use sqlx::AnyConnection;

use super::{
    Store, StoreError, add_to,
    labels::LabelledUsage,
    rows::{Cell, HOURLY, KEY_USE, LABELS, REQUESTS, SUMS, query},
};

pub(super) const HOUR: Millis = 3_600_000;
/// About this many rows are deleted at a time, so that other writes get their turn.
const PRUNE_ROWS: i64 = 5000;

/// What storing a report has changed.
#[derive(Default)]
pub struct Stored {
    /// The number of final records that were new.
    pub records: usize,
    /// Some batches had been stored before.
    pub(crate) had_repeats: bool,
    pub(crate) charges: Vec<Charge>,
    /// Each request that has reported progress, with its cost so far, or with `None` if it has now finished.
    pub(crate) progress: Vec<(RequestKey, Option<Amount>)>,
}

/// Usage sums in the order of [`SUMS`], by hour, key and served model.
type Hours = BTreeMap<(Millis, ScopeId, String), [i64; 7]>;

impl Store {
    /// Stores the batches that are new, in one transaction. `max_label_sets` is the setting `usage.maxLabelSets`.
    pub async fn add_usage(
        &self,
        batches: &[UsageBatch],
        max_label_sets: u32,
        now: Millis,
    ) -> Result<Stored, StoreError> {
        let mut transaction = self.begin().await?;
        let fresh = fresh_batches(&mut transaction, batches, now).await?;
        let mut stored = Stored { had_repeats: fresh.len() < batches.len(), ..Stored::default() };
        let mut hours = Hours::new();

        let SortedRecords { mut records, latest_progress } = sort_records(&fresh, now);
        for (request, record) in latest_progress {
            if record.replaces_progress {
                remove_progress(&mut transaction, &request, &mut hours).await?;
            }
            let unfinished = Some(record).filter(|record| record.status == UNFINISHED_STATUS);
            stored.progress.push((request, unfinished.map(cost_of)));
            records.extend(unfinished);
        }

        let mut requests = Vec::new();
        let mut last_used = BTreeMap::new();
        let mut labelled = LabelledUsage::default();
        for record in records {
            // Clamp the time, so that a picker whose clock is ahead cannot start the next budget period early.
            let at = record.at.clamp(0, now);
            let sums = sums_of(record);
            requests.extend(request_row(record, at, &sums));
            add_to_hour(&mut hours, at, record.key_id, record.served_model.clone(), sums);
            labelled.add(record, at, sums);
            last_used.entry(record.key_id).and_modify(|last: &mut Millis| *last = at.max(*last)).or_insert(at);
            stored.records += usize::from(record.status != UNFINISHED_STATUS);
        }
        REQUESTS.insert(&mut transaction, requests, "").await?;
        add_hourly_sums(&mut transaction, &hours).await?;
        update_last_used(&mut transaction, last_used).await?;
        labelled.write(&mut transaction, max_label_sets).await?;
        transaction.commit().await?;
        stored.charges = hours.into_iter().map(|((at, key, _), [.., cost])| (key, at, Amount(cost))).collect();
        Ok(stored)
    }

    /// Returns the unfinished requests that began after `since`, with their cost so far.
    pub(crate) async fn unfinished(&self, since: Millis) -> Result<Vec<(RequestKey, Amount)>, StoreError> {
        let sql = "SELECT key_id, at, request_id, cost FROM usage_requests WHERE at > $1 AND status = $2";
        let select = sqlx::query_as(sql).bind(since).bind(i64::from(UNFINISHED_STATUS));
        let rows: Vec<(ScopeId, Millis, String, i64)> = select.fetch_all(&self.pools.writers()).await?;
        Ok(rows
            .into_iter()
            .map(|(key, at, request_id, cost)| (RequestKey { key, at, request_id }, Amount(cost)))
            .collect())
    }

    /// Returns this month's charges, summed for each key into one before today and one for today.
    pub(crate) async fn charges(&self, now: Millis) -> Result<Vec<Charge>, StoreError> {
        let [today, month] = Period::BOTH.map(|period| period.start(now));
        // A picker whose clock was ahead may have stored usage for later days, each of which is summed apart.
        let sql = "SELECT key_id, MIN(at), CAST(SUM(cost) AS BIGINT) FROM usage_hourly WHERE at >= $1 \
                   GROUP BY key_id, CASE WHEN at >= $2 THEN at / 86400000 ELSE 0 END";
        let rows: Vec<(ScopeId, Millis, i64)> =
            sqlx::query_as(sql).bind(month).bind(today).fetch_all(&self.pools.writers()).await?;
        Ok(rows.into_iter().map(|(key, at, cost)| (key, at, Amount(cost))).collect())
    }

    /// Returns each team's request count for each hour that ends after `since`.
    pub(crate) async fn hourly_counts(&self, since: Millis) -> Result<Vec<HourlyCount>, StoreError> {
        let sql = "SELECT projects.parent_id, at, CAST(SUM(requests) AS BIGINT) FROM usage_hourly \
                   JOIN scopes AS own ON own.id = key_id JOIN scopes AS projects ON projects.id = own.parent_id \
                   WHERE at > $1 GROUP BY projects.parent_id, at";
        let select = sqlx::query_as(sql).bind(since.saturating_sub(HOUR));
        let rows: Vec<(ScopeId, Millis, i64)> = select.fetch_all(&self.pools.readers()).await?;
        Ok(rows.into_iter().map(|(team, hour, requests)| (team, hour, requests as u64)).collect())
    }

    /// Deletes a team's requests from the first part of `span`. Returns the time at which to go on.
    pub(crate) async fn prune_team(&self, team: ScopeId, span: Range<Millis>) -> Result<Millis, StoreError> {
        let writers = self.pools.writers();
        let sql = "SELECT at FROM usage_requests WHERE at > $1 AND at < $2 ORDER BY at LIMIT 1 OFFSET $3";
        let select = sqlx::query_scalar(sql).bind(span.start).bind(span.end).bind(PRUNE_ROWS);
        let end = select.fetch_optional(&writers).await?.unwrap_or(span.end);
        let sql = "DELETE FROM usage_requests WHERE at >= $1 AND at < $2 AND key_id IN (SELECT own.id FROM scopes AS own \
                   JOIN scopes AS projects ON projects.id = own.parent_id WHERE projects.parent_id = $3)";
        sqlx::query(sql).bind(span.start).bind(end).bind(team).execute(&writers).await?;
        Ok(end)
    }

    /// Deletes one batch of request records and of hourly data older than these times. Returns whether there may be
    /// more.
    pub(crate) async fn prune(&self, requests_before: Millis, hours_before: Millis) -> Result<bool, StoreError> {
        let mut deleted = 0;
        for (table, column, before) in [
            (REQUESTS.name, "at", requests_before),
            (HOURLY.name, "at", hours_before),
            (LABELS.name, "at", hours_before),
            ("usage_writers", "seen_at", hours_before),
        ] {
            let oldest =
                format!("SELECT {column} FROM {table} WHERE {column} < $1 ORDER BY {column} LIMIT {PRUNE_ROWS}");
            let delete =
                format!("DELETE FROM {table} WHERE {column} <= (SELECT MAX({column}) FROM ({oldest}) AS oldest)");
            deleted += query(delete, [before.into()]).execute(&self.pools.writers()).await?.rows_affected();
        }
        Ok(deleted > 0)
    }
}

/// The records of some batches, sorted by how they are stored.
struct SortedRecords<'a> {
    /// The final records, all of which are stored.
    records: Vec<&'a UsageRecord>,
    /// The latest record of each request that has reported progress.
    latest_progress: HashMap<RequestKey, &'a UsageRecord>,
}

fn sort_records<'a>(batches: &[&'a UsageBatch], now: Millis) -> SortedRecords<'a> {
    // Progress records dated in the future are skipped. They would be stored with a clamped time, so the record that
    // replaces them would not find them.
    let all = batches
        .iter()
        .copied()
        .flat_map(|batch| batch.progress.iter().filter(move |record| record.at <= now).chain(&batch.records));
    let (with_progress, mut records): (Vec<&UsageRecord>, Vec<&UsageRecord>) =
        all.partition(|record| record.replaces_progress || record.status == UNFINISHED_STATUS);
    // Every final record is kept, since behind a third-party gateway two requests can share an id, and both are
    // charged.
    records.extend(with_progress.iter().copied().filter(|record| record.status != UNFINISHED_STATUS));
    let latest_progress = with_progress.into_iter().map(|record| (key_of(record), record)).collect();
    SortedRecords { records, latest_progress }
}

async fn add_hourly_sums(connection: &mut AnyConnection, hours: &Hours) -> Result<(), StoreError> {
    let rows = hours.iter().flat_map(|((at, key, model), sums)| {
        [(*at).into(), (*key).into(), model.as_str().into()].into_iter().chain(sums.map(Cell::from))
    });
    let add = Vec::from_iter(SUMS.iter().map(|sum| format!("{sum} = usage_hourly.{sum} + excluded.{sum}"))).join(", ");
    let on_conflict = format!("ON CONFLICT (at, key_id, served_model) DO UPDATE SET {add}");
    HOURLY.insert(connection, rows.collect(), &on_conflict).await?;
    Ok(())
}

/// Stores when each key was last used, to within a minute.
async fn update_last_used(
    connection: &mut AnyConnection,
    last_used: BTreeMap<ScopeId, Millis>,
) -> Result<(), StoreError> {
    let each_minute = "ON CONFLICT (key_id) DO UPDATE SET last_used_at = excluded.last_used_at \
                           WHERE excluded.last_used_at > key_use.last_used_at + 60000";
    let use_cells: Vec<Cell> = last_used.into_iter().flat_map(|(key, at)| [key.into(), at.into()]).collect();
    KEY_USE.insert(connection, use_cells, each_minute).await?;
    Ok(())
}

/// Returns the batches that are new, and advances each writer's sequence number past them.
async fn fresh_batches<'a>(
    connection: &mut AnyConnection,
    batches: &'a [UsageBatch],
    now: Millis,
) -> Result<Vec<&'a UsageBatch>, StoreError> {
    let mut fresh = Vec::new();
    for run in batches.chunk_by(|a, b| a.writer == b.writer) {
        // This also locks the row against another controller.
        let touch = "INSERT INTO usage_writers VALUES ($1, 0, $2) ON CONFLICT (id) DO UPDATE SET seen_at = $2 RETURNING sequence";
        let touch = sqlx::query_scalar(touch).bind(run[0].writer).bind(now);
        let mut last: i64 = touch.fetch_all(&mut *connection).await?.pop().unwrap_or(0);
        for batch in run {
            if batch.sequence > last {
                last = batch.sequence;
                fresh.push(batch);
            }
        }
        let advance =
            sqlx::query("UPDATE usage_writers SET sequence = $2 WHERE id = $1").bind(run[0].writer).bind(last);
        advance.execute(&mut *connection).await?;
    }
    Ok(fresh)
}

/// Deletes a request's earlier record, if that was stored, and takes it out of the sums.
async fn remove_progress(
    connection: &mut AnyConnection,
    request: &RequestKey,
    hours: &mut Hours,
) -> Result<(), StoreError> {
    let sql = "DELETE FROM usage_requests WHERE at = $1 AND key_id = $2 AND request_id = $3 AND status = $4 \
               RETURNING served_model, estimated, prompt_tokens, cached_tokens, completion_tokens, cost";
    let delete = sqlx::query_as(sql).bind(request.at).bind(request.key).bind(request.request_id.replace('\0', ""));
    let rows: Vec<(String, i64, i64, i64, i64, i64)> =
        delete.bind(i64::from(UNFINISHED_STATUS)).fetch_all(connection).await?;
    for (model, estimated, prompt, cached, completion, cost) in rows {
        add_to_hour(hours, request.at, request.key, model, [-1, 0, -estimated, -prompt, -cached, -completion, -cost]);
    }
    Ok(())
}

fn add_to_hour(hours: &mut Hours, at: Millis, key: ScopeId, model: String, sums: [i64; 7]) {
    add_to(hours.entry((at - at % HOUR, key, model)).or_default(), sums);
}

fn key_of(record: &UsageRecord) -> RequestKey {
    RequestKey { key: record.key_id, at: record.at, request_id: record.request_id.clone() }
}

/// In the order of [`SUMS`].
fn sums_of(record: &UsageRecord) -> [i64; 7] {
    let tokens = |count: u64| count.min(1 << 40) as i64;
    [
        1,
        (record.status >= 400).into(),
        record.estimated.into(),
        tokens(record.prompt_tokens),
        tokens(record.cached_tokens),
        tokens(record.completion_tokens),
        cost_of(record).0,
    ]
}

/// Returns the record's cost, clamped to the valid range.
fn cost_of(record: &UsageRecord) -> Amount {
    Amount(record.cost.clamp(0, Amount::MAX.0))
}

fn request_row(record: &UsageRecord, at: Millis, sums: &[i64; 7]) -> impl Iterator<Item = Cell> {
    let [model, served_model, pool] =
        [&record.model, &record.served_model, &record.pool].map(|text| text.as_str().into());
    let head = [at.into(), record.request_id.as_str().into(), record.key_id.into(), model, served_model, pool];
    let counts = [record.status.into()].into_iter().chain(sums[2..].iter().copied()).map(Cell::from);
    let times =
        [record.queue_ms, record.ttft_ms, Some(record.duration_ms)].map(|time| Cell::Number(time.map(Into::into)));
    let labels = [&record.end_user, &record.tags.join(TAG_SEPARATOR)].map(|text| text.as_str().into());
    head.into_iter().chain(counts).chain(times).chain(labels)
}
