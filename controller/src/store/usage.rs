//! Storing each usage record exactly once, and letting old ones go.

use std::collections::BTreeMap;

use llmgw_proto::v1::{UsageBatch, UsageRecord};
use llmgw_tenancy::{Amount, Millis, Period, ScopeId};

use super::{
    Store, StoreError,
    rows::{Cell, HOURLY, KEY_USE, REQUESTS, SUMS, query},
};

pub(super) const HOUR: Millis = 3_600_000;
/// About this many rows are deleted at a time, so that other writes get their turn.
const PRUNE_ROWS: i64 = 5000;

/// A key, a time and a cost.
pub(crate) type Charge = (ScopeId, Millis, Amount);

impl Store {
    /// Returns how many records were new, and what they cost.
    pub async fn add_usage(&self, batches: &[UsageBatch], now: Millis) -> Result<(usize, Vec<Charge>), StoreError> {
        let (mut transaction, mut fresh) = (self.pools.writers().begin().await?, Vec::new());
        for run in batches.chunk_by(|a, b| a.writer == b.writer) {
            // This also locks the row against another controller.
            let touch = "INSERT INTO usage_writers VALUES ($1, 0, $2) ON CONFLICT (id) DO UPDATE SET seen_at = $2 RETURNING sequence";
            let touch = sqlx::query_scalar(touch).bind(run[0].writer).bind(now);
            let mut last: i64 = touch.fetch_all(&mut *transaction).await?.pop().unwrap_or(0);
            for batch in run {
                if batch.sequence > last {
                    last = batch.sequence;
                    fresh.extend(&batch.records);
                }
            }
            let advance =
                sqlx::query("UPDATE usage_writers SET sequence = $2 WHERE id = $1").bind(run[0].writer).bind(last);
            advance.execute(&mut *transaction).await?;
        }

        let (mut requests, mut hours, mut uses) = (Vec::new(), BTreeMap::new(), BTreeMap::new());
        for record in &fresh {
            // A picker whose clock is ahead must not begin the next period for everyone.
            let (at, sums) = (record.at.clamp(0, now), sums_of(record));
            requests.extend(request_row(record, at, &sums));
            let hour = hours.entry((at - at % HOUR, record.key_id, record.served_model.as_str())).or_insert([0_i64; 7]);
            hour.iter_mut().zip(sums).for_each(|(sum, more)| *sum = sum.saturating_add(more));
            uses.entry(record.key_id).and_modify(|last: &mut Millis| *last = at.max(*last)).or_insert(at);
        }
        REQUESTS.insert(&mut transaction, requests, "").await?;
        let rows = hours.iter().flat_map(|(&(at, key, model), sums)| {
            [at.into(), key.into(), model.into()].into_iter().chain(sums.map(Cell::from))
        });
        let add =
            Vec::from_iter(SUMS.iter().map(|sum| format!("{sum} = usage_hourly.{sum} + excluded.{sum}"))).join(", ");
        HOURLY
            .insert(
                &mut transaction,
                rows.collect(),
                &format!("ON CONFLICT (at, key_id, served_model) DO UPDATE SET {add}"),
            )
            .await?;
        let each_minute = "ON CONFLICT (key_id) DO UPDATE SET last_used_at = excluded.last_used_at \
                           WHERE excluded.last_used_at > key_use.last_used_at + 60000";
        KEY_USE
            .insert(
                &mut transaction,
                uses.into_iter().flat_map(|(key, at)| [key.into(), at.into()]).collect(),
                each_minute,
            )
            .await?;
        transaction.commit().await?;
        Ok((fresh.len(), hours.into_iter().map(|((at, key, _), [.., cost])| (key, at, Amount(cost))).collect()))
    }

    /// This month's, for each key as one charge before today and one today.
    pub(crate) async fn charges(&self, now: Millis) -> Result<Vec<Charge>, StoreError> {
        let [today, month] = Period::BOTH.map(|period| period.start(now));
        // A picker whose clock was ahead may have stored usage for later days, each of which is summed apart.
        let sql = "SELECT key_id, MIN(at), CAST(SUM(cost) AS BIGINT) FROM usage_hourly WHERE at >= $1 \
                   GROUP BY key_id, CASE WHEN at >= $2 THEN at / 86400000 ELSE 0 END";
        let rows: Vec<(ScopeId, Millis, i64)> =
            sqlx::query_as(sql).bind(month).bind(today).fetch_all(&self.pools.writers()).await?;
        Ok(rows.into_iter().map(|(key, at, cost)| (key, at, Amount(cost))).collect())
    }

    /// From when on there are at most `count` requests, not looking before `since`. The latest hour always fits.
    pub(crate) async fn start_of_latest(&self, count: u64, since: Millis) -> Result<Millis, StoreError> {
        let sql =
            "SELECT at, CAST(SUM(requests) AS BIGINT) FROM usage_hourly WHERE at > $1 GROUP BY at ORDER BY at DESC";
        let hours: Vec<(Millis, i64)> =
            sqlx::query_as(sql).bind(since.saturating_sub(HOUR)).fetch_all(&self.pools.readers()).await?;
        let mut total = hours.first().map_or(0, |(_, requests)| *requests as u64);
        let first_too_many = hours.iter().skip(1).find(|(_, requests)| {
            total += *requests as u64;
            total > count
        });
        Ok(first_too_many.map_or(since, |(at, _)| at + HOUR))
    }

    /// Deletes some of what is older than these times. Returns whether there may be more.
    pub(crate) async fn prune(&self, requests_before: Millis, hours_before: Millis) -> Result<bool, StoreError> {
        let mut deleted = 0;
        for (table, column, before) in [
            (REQUESTS.name, "at", requests_before),
            (HOURLY.name, "at", hours_before),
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
        record.cost.clamp(0, Amount::MAX.0),
    ]
}

fn request_row(record: &UsageRecord, at: Millis, sums: &[i64; 7]) -> impl Iterator<Item = Cell> {
    let [model, served_model, pool] =
        [&record.model, &record.served_model, &record.pool].map(|text| text.as_str().into());
    let head = [at.into(), record.request_id.as_str().into(), record.key_id.into(), model, served_model, pool];
    let counts = [record.status.into()].into_iter().chain(sums[2..].iter().copied()).map(Cell::from);
    let times =
        [record.queue_ms, record.ttft_ms, Some(record.duration_ms)].map(|time| Cell::Number(time.map(Into::into)));
    head.into_iter().chain(counts).chain(times)
}
