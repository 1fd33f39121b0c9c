//! Copies undelivered usage to Redis, from where any picker that reaches the controller delivers it.
//!
//! Each copy is a Redis list. Its first element is the journal position at which the copy ends, and the others are
//! usage reports, oldest first. A copy must never have a gap, because the controller skips batches that are older than
//! the latest batch that it has from the same run of a picker.

use llmgw_proto::v1::UsageReport;
use prost::Message;
use redis::cmd;

use super::{HandoverError, Store};
use crate::tenancy::{Position, Tenancy};

/// The name of the Redis set that lists the writers that have a copy.
const RUN_IDS: &str = "usage-writers";
/// The most journal bytes that a running picker copies. A stopping picker copies everything.
const MAX_COPIED_BYTES: u64 = 32 << 20;
const LIFETIME_SECONDS: u32 = 30 * 86_400;
/// A copy that has been delivered is kept for this long, in case its picker adds to it.
const EMPTY_LIFETIME_SECONDS: u32 = 60;
/// The most reports that are delivered from each copy in one round.
const REPORTS_AT_A_TIME: usize = 16;

/// A Lua script that appends a report to a copy. Its arguments are the copy's expected end position, the new end
/// position, the report and a lifetime. It returns 0 if the copy does not end at the expected position.
const APPEND: &str = "
if ARGV[1] == '' then
  redis.call('DEL', KEYS[1])
  redis.call('RPUSH', KEYS[1], '')
end
if redis.call('LINDEX', KEYS[1], 0) ~= ARGV[1] then return 0 end
redis.call('LSET', KEYS[1], 0, ARGV[2])
redis.call('RPUSH', KEYS[1], ARGV[3])
redis.call('EXPIRE', KEYS[1], ARGV[4])
return 1";

/// A Lua script that removes a delivered report. Its arguments are the report and the lifetime of an emptied copy.
const REMOVE: &str = "
if redis.call('LINDEX', KEYS[1], 1) == ARGV[1] then redis.call('LREM', KEYS[1], 1, ARGV[1]) end
if redis.call('LLEN', KEYS[1]) == 1 then redis.call('EXPIRE', KEYS[1], ARGV[2]) end
return 1";

/// The state of this picker's own copy in Redis.
#[derive(Default)]
pub(super) struct UsageCopy {
    /// The journal position at which the copy ends. `None` if there is no copy that can be appended to.
    end: Option<Position>,
    bytes: u64,
}

impl UsageCopy {
    pub(super) async fn sync(&mut self, store: &mut Store, tenancy: &Tenancy) -> Result<(), HandoverError> {
        if tenancy.usage.is_delivery_failing() {
            return self.extend(store, tenancy, MAX_COPIED_BYTES).await;
        }
        if self.end.is_some() && tenancy.usage.waiting_bytes() == 0 {
            store.query::<()>(cmd("DEL").arg(key_of(store, tenancy.usage.run_id()))).await?;
            *self = Self::default();
        }
        Ok(())
    }

    /// Appends to the copy until it holds all undelivered usage or has reached `max_bytes`.
    pub(super) async fn extend(
        &mut self,
        store: &mut Store,
        tenancy: &Tenancy,
        max_bytes: u64,
    ) -> Result<(), HandoverError> {
        let run_id = tenancy.usage.run_id();
        let key = key_of(store, run_id);
        // Start over if the copy does not end where expected, for example because Redis has restarted.
        let stored_end: Option<Position> = store.query(cmd("LINDEX").arg(&key).arg(0)).await?;
        if stored_end != self.end {
            *self = Self::default();
        }
        while self.bytes < max_bytes {
            let (report, span) = tenancy.usage.copy_from(self.end.unwrap_or(0)).await?;
            if span.is_empty() {
                break;
            }
            let expected_end = self.end.map(|end| end.to_string()).unwrap_or_default();
            let mut append = cmd("EVAL");
            append.arg(APPEND).arg(1).arg(&key).arg(expected_end).arg(span.end).arg(report.encode_to_vec());
            if store.query(append.arg(LIFETIME_SECONDS)).await? {
                self.end = Some(span.end);
                self.bytes += span.end - span.start;
            } else {
                *self = Self::default();
            }
        }
        store.query(cmd("SADD").arg(store.key(RUN_IDS)).arg(run_id)).await
    }
}

pub(super) async fn deliver_others(store: &mut Store, tenancy: &Tenancy) -> Result<(), HandoverError> {
    if !tenancy.is_connected() {
        return Ok(());
    }
    let run_ids: Vec<i64> = store.query(cmd("SMEMBERS").arg(store.key(RUN_IDS))).await?;
    for run_id in run_ids {
        let key = key_of(store, run_id);
        for _ in 0..REPORTS_AT_A_TIME {
            let Some(bytes) = store.query::<Option<Vec<u8>>>(cmd("LINDEX").arg(&key).arg(1)).await? else { break };
            // The error is not logged here, because the delivery of this picker's own usage already logs it.
            if tenancy.report(UsageReport::decode(&bytes[..]).unwrap_or_default()).await.is_err() {
                return Ok(());
            }
            store.query::<()>(cmd("EVAL").arg(REMOVE).arg(1).arg(&key).arg(bytes).arg(EMPTY_LIFETIME_SECONDS)).await?;
        }
        if !store.query::<bool>(cmd("EXISTS").arg(&key)).await? {
            store.query::<()>(cmd("SREM").arg(store.key(RUN_IDS)).arg(run_id)).await?;
        }
    }
    Ok(())
}

fn key_of(store: &Store, run_id: i64) -> String {
    store.key(&format!("usage:{run_id}"))
}
