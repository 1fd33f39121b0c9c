//! Copies of the usage that pickers cannot deliver. Any picker that reaches the controller delivers them.
//!
//! Each copy is a list: the position in its picker's journal at which it ends, and then reports, oldest first. The controller
//! skips what is older than a writer's latest batch, so a copy must never have a gap.

use llmgw_proto::v1::UsageReport;
use prost::Message;
use redis::cmd;

use super::{HandoverError, Store};
use crate::gate::{Gate, Position};

/// The set of the writers that have a copy.
const WRITERS: &str = "usage-writers";
/// A picker that is running copies no more. One that stops copies the rest.
const MAX_COPIED_BYTES: u64 = 32 << 20;
const LIFETIME_SECONDS: u32 = 30 * 86_400;
/// A copy that has been delivered is kept for this long, in case its picker adds to it.
const EMPTY_LIFETIME_SECONDS: u32 = 60;
/// From each copy, in one round.
const REPORTS_AT_A_TIME: usize = 16;

/// Takes where the copy should end, where it will end, a report and a lifetime. Returns 0 if it does not end there.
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

/// Takes a report that has been delivered, and the lifetime of a copy that has no other.
const REMOVE: &str = "
if redis.call('LINDEX', KEYS[1], 1) == ARGV[1] then redis.call('LREM', KEYS[1], 1, ARGV[1]) end
if redis.call('LLEN', KEYS[1]) == 1 then redis.call('EXPIRE', KEYS[1], ARGV[2]) end
return 1";

/// This picker's own.
#[derive(Default)]
pub(super) struct UsageCopy {
    /// `None` while there is no copy, or none that can be added to.
    end: Option<Position>,
    bytes: u64,
}

impl UsageCopy {
    pub(super) async fn keep_up(&mut self, store: &mut Store, gate: &Gate) -> Result<(), HandoverError> {
        if gate.usage.is_held_up() {
            return self.extend(store, gate, MAX_COPIED_BYTES).await;
        }
        if self.end.is_some() && gate.usage.waiting_bytes() == 0 {
            store.ask::<()>(cmd("DEL").arg(key_of(store, gate.usage.writer()))).await?;
            *self = Self::default();
        }
        Ok(())
    }

    /// Until it has all that waits in the journal, or `max_bytes`.
    pub(super) async fn extend(&mut self, store: &mut Store, gate: &Gate, max_bytes: u64) -> Result<(), HandoverError> {
        let writer = gate.usage.writer();
        let key = key_of(store, writer);
        // Redis may have restarted.
        let stored_end: Option<Position> = store.ask(cmd("LINDEX").arg(&key).arg(0)).await?;
        if stored_end != self.end {
            *self = Self::default();
        }
        while self.bytes < max_bytes {
            let (report, span) = gate.usage.copy_from(self.end.unwrap_or(0)).await?;
            if span.is_empty() {
                break;
            }
            let expected_end = self.end.map(|end| end.to_string()).unwrap_or_default();
            let mut append = cmd("EVAL");
            append.arg(APPEND).arg(1).arg(&key).arg(expected_end).arg(span.end).arg(report.encode_to_vec());
            if store.ask(append.arg(LIFETIME_SECONDS)).await? {
                self.end = Some(span.end);
                self.bytes += span.end - span.start;
            } else {
                *self = Self::default();
            }
        }
        store.ask(cmd("SADD").arg(store.key(WRITERS)).arg(writer)).await
    }
}

pub(super) async fn deliver_others(store: &mut Store, gate: &Gate) -> Result<(), HandoverError> {
    if !gate.is_following() {
        return Ok(());
    }
    let writers: Vec<i64> = store.ask(cmd("SMEMBERS").arg(store.key(WRITERS))).await?;
    for writer in writers {
        let key = key_of(store, writer);
        for _ in 0..REPORTS_AT_A_TIME {
            let Some(bytes) = store.ask::<Option<Vec<u8>>>(cmd("LINDEX").arg(&key).arg(1)).await? else { break };
            // The picker's own deliveries log why the controller takes none.
            if gate.report(UsageReport::decode(&bytes[..]).unwrap_or_default()).await.is_err() {
                return Ok(());
            }
            store.ask::<()>(cmd("EVAL").arg(REMOVE).arg(1).arg(&key).arg(bytes).arg(EMPTY_LIFETIME_SECONDS)).await?;
        }
        if !store.ask::<bool>(cmd("EXISTS").arg(&key)).await? {
            store.ask::<()>(cmd("SREM").arg(store.key(WRITERS)).arg(writer)).await?;
        }
    }
    Ok(())
}

fn key_of(store: &Store, writer: i64) -> String {
    store.key(&format!("usage:{writer}"))
}
