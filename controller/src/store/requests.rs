//! Single requests: those that have a usage record, and the errors that pickers have reported.

use std::{ops::RangeInclusive, str::FromStr};

use llmgw_controller_core::{
    api::{RequestRecord, Timestamp},
    traffic::{NO_REPLICA_CODES, OVERLOAD_CODES},
};
use llmgw_proto::v1::RequestError;
use llmgw_tenancy::{Amount, Millis};

use super::{
    Filter, Store, StoreError,
    reports::{OWNERS, merged},
    rows::{Cell, RowReader, Table},
};

const ERRORS_KEPT_FOR: Millis = 8 * 86_400_000;
/// The target number of stored errors. Each key gets an equal share, clamped to [`ERRORS_PER_KEY`].
const MAX_ERRORS: i64 = 500_000;
const ERRORS_PER_KEY: RangeInclusive<i64> = 10..=20_000;

#[rustfmt::skip]
const ERRORS: Table = Table {
    name: "request_errors",
    columns: &[
        "at", "request_id", "key_path", "model", "status", "code", "reason", "queue_ms", "duration_ms", "has_usage_record",
    ],
};

pub(crate) struct RequestSearch {
    pub(crate) filter: Filter,
    pub(crate) id: Option<String>,
    /// A key's name or its path.
    pub(crate) key: Option<String>,
    pub(crate) status: Option<Statuses>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Statuses {
    Between(u16, u16),
    /// This variant and the next three match the error columns of the traffic history.
    Failed,
    NoRoom,
    Limited,
    Invalid,
}

impl FromStr for Statuses {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let class = text.strip_suffix("xx").and_then(|digit| digit.parse::<u16>().ok()).filter(|digit| *digit <= 5);
        match (text, class, text.parse()) {
            ("error", ..) => Ok(Self::Between(400, 599)),
            ("failed", ..) => Ok(Self::Failed),
            ("no-room", ..) => Ok(Self::NoRoom),
            ("limit", ..) => Ok(Self::Limited),
            ("invalid", ..) => Ok(Self::Invalid),
            (_, Some(digit), _) => Ok(Self::Between(digit * 100, digit * 100 + 99)),
            (.., Ok(status @ 100..600)) => Ok(Self::Between(status, status)),
            _ => Err("a status is a number such as 429, a class such as 5xx, `error`, `failed`, `no-room`, `limit` or `invalid`".into()),
        }
    }
}

impl Statuses {
    /// Returns an SQL condition on the table `u` that matches [`llmgw_controller_core::traffic::ErrorClass::of`].
    /// `code` is the SQL expression for the error code.
    fn condition(self, code: &str) -> String {
        let no_room = [&OVERLOAD_CODES[..], &NO_REPLICA_CODES].concat().join("', '");
        let lacks_room = format!("COALESCE({code}, '') IN ('{no_room}')");
        let is_unpaid = format!("u.status = 402 AND COALESCE({code}, '') = 'engine_rejected'");
        match self {
            Self::Between(lowest, highest) => format!("u.status BETWEEN {lowest} AND {highest}"),
            Self::Failed => format!("(u.status >= 500 AND u.status <> 501 AND NOT {lacks_room} OR {is_unpaid})"),
            Self::NoRoom => format!("u.status >= 429 AND {lacks_room}"),
            Self::Limited => format!("u.status IN (402, 429) AND NOT {lacks_room} AND NOT ({is_unpaid})"),
            Self::Invalid => "(u.status BETWEEN 400 AND 498 AND u.status NOT IN (402, 429) OR u.status = 501)".into(),
        }
    }
}

impl RequestSearch {
    /// Returns the `WHERE` clause for the table `u`, and its parameters. The arguments are the SQL expressions for the
    /// key's path, the model and the error code.
    fn clause(&self, key: &str, model: &str, code: &str) -> (String, Vec<Cell>) {
        let mut values = vec![self.filter.from.into(), self.filter.to.into()];
        let mut clause = "WHERE u.at >= $1 AND u.at < $2".to_owned();
        let conditions = [
            (
                format!("SUBSTR({key} || '/', 1, LENGTH(?)) = ?"),
                self.filter.under.as_ref().map(|path| format!("{path}/")),
            ),
            (
                format!("SUBSTR('/' || {key}, LENGTH({key}) + 2 - LENGTH(?)) = ?"),
                self.key.as_ref().map(|key| format!("/{key}")),
            ),
            (format!("{model} = ?"), self.filter.model.clone()),
            ("u.request_id = ?".into(), self.id.clone()),
        ];
        for (condition, value) in conditions {
            let Some(value) = value else { continue };
            values.push(value.as_str().into());
            clause += &format!(" AND {}", condition.replace('?', &format!("${}", values.len())));
        }
        if let Some(statuses) = self.status {
            clause += &format!(" AND {}", statuses.condition(code));
        }
        (clause, values)
    }
}

/// The columns of `request_errors` for [`read_request`].
const REFUSAL_COLUMNS: &str = "at, request_id, key_path, model, model, status, queue_ms, duration_ms, code, reason";

/// The columns of `usage_requests` for [`read_request`], with these expressions for the error's code and reason.
fn usage_record_columns(code: &str, reason: &str) -> String {
    format!(
        "u.at, u.request_id, COALESCE(k.path, '(unknown)'), u.model, u.served_model, u.status, u.queue_ms, \
         u.duration_ms, {code}, {reason}, u.pool, u.estimated, u.prompt_tokens, u.cached_tokens, u.completion_tokens, \
         u.cost, u.ttft_ms, u.end_user, u.tags"
    )
}

fn read_request(mut row: RowReader) -> RequestRecord {
    RequestRecord {
        at: Timestamp(row.number().unwrap_or_default()),
        request_id: row.text().unwrap_or_default(),
        key: row.text().unwrap_or_default(),
        model: row.text().unwrap_or_default(),
        served_model: row.text().unwrap_or_default(),
        status: row.number().unwrap_or_default(),
        queue_ms: row.number(),
        duration_ms: row.number(),
        code: row.text(),
        reason: row.text(),
        // The row of a refused request ends here, which leaves the other fields empty.
        pool: row.text(),
        estimated: row.number() == Some(1),
        prompt_tokens: row.number(),
        cached_tokens: row.number(),
        completion_tokens: row.number(),
        cost: row.number().map(Amount),
        ttft_ms: row.number(),
        user: row.text(),
        tags: row.text(),
    }
}

impl Store {
    /// The latest requests that have a usage record, oldest first.
    pub(crate) async fn requests(&self, filter: &Filter, limit: u32) -> Result<Vec<RequestRecord>, StoreError> {
        let (clause, values) = filter.clause();
        let null = "CAST(NULL AS TEXT)";
        let columns = usage_record_columns(null, null);
        let select = format!("SELECT {columns} FROM usage_requests u {OWNERS} {clause} ORDER BY u.at DESC");
        self.latest(&select, values, limit, read_request).await
    }

    /// The latest requests, oldest first, whether or not they were admitted.
    pub(crate) async fn search_requests(
        &self,
        search: &RequestSearch,
        limit: u32,
    ) -> Result<Vec<RequestRecord>, StoreError> {
        let of_error = |column| {
            format!(
                "(SELECT MAX(e.{column}) FROM request_errors e WHERE e.at = u.at AND e.request_id = u.request_id AND u.status >= 400)"
            )
        };
        let code = of_error("code");
        let reason = of_error("reason");
        let (clause, values) = search.clause("k.path", "u.served_model", &code);
        let columns = usage_record_columns(&code, &reason);
        let select = format!("SELECT {columns} FROM usage_requests u {OWNERS} {clause} ORDER BY u.at DESC");
        let admitted = self.latest(&select, values, limit, read_request).await?;

        let (clause, values) = search.clause("u.key_path", "u.model", "u.code");
        let select = format!(
            "SELECT {REFUSAL_COLUMNS} FROM request_errors u {clause} AND has_usage_record = 0 ORDER BY at DESC"
        );
        let refused = self.latest(&select, values, limit, read_request).await?;
        Ok(merged(admitted, refused, limit, |request| request.at))
    }

    pub(crate) async fn add_errors(&self, errors: &[RequestError], now: Millis) -> Result<(), StoreError> {
        let row = |error: &RequestError| {
            [
                error.at.clamp(0, now).into(),
                error.request_id.as_str().into(),
                error.key.as_str().into(),
                error.model.as_str().into(),
                i64::from(error.status).into(),
                error.code.as_str().into(),
                error.reason.as_str().into(),
                error.queue_ms.map(i64::from).into(),
                i64::from(error.duration_ms).into(),
                Cell::from(i64::from(error.has_usage_record)),
            ]
        };
        let mut transaction = self.begin().await?;
        ERRORS.insert(&mut transaction, errors.iter().flat_map(row).collect(), "").await?;
        Ok(transaction.commit().await?)
    }

    /// Deletes the expired errors, and the oldest errors of each key that has more than its share.
    pub(crate) async fn prune_errors(&self, now: Millis) -> Result<(), StoreError> {
        let writers = self.pools.writers();
        sqlx::query("DELETE FROM request_errors WHERE at < $1").bind(now - ERRORS_KEPT_FOR).execute(&writers).await?;
        let counts = sqlx::query_as("SELECT key_path, COUNT(*) FROM request_errors GROUP BY key_path");
        let counts: Vec<(String, i64)> = counts.fetch_all(&writers).await?;
        let share = (MAX_ERRORS / counts.len().max(1) as i64).clamp(*ERRORS_PER_KEY.start(), *ERRORS_PER_KEY.end());
        let delete = "DELETE FROM request_errors WHERE key_path = $1 \
                      AND at <= (SELECT at FROM request_errors WHERE key_path = $1 ORDER BY at DESC LIMIT 1 OFFSET $2)";
        for (key, _) in counts.into_iter().filter(|(_, count)| *count > share) {
            sqlx::query(delete).bind(key).bind(share).execute(&writers).await?;
        }
        Ok(())
    }
}
