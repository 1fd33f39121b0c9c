//! Tells the controller about pickers that have keys but cannot reach it, such as a picker that started from Redis.
//!
//! A disconnected picker adds its name to a set in Redis, and a connected picker reports the names in that set.

use super::{HandoverError, Store};
use crate::tenancy::{self, Tenancy};

/// The set expires when no picker has added its name for this long.
const LIFETIME_MS: u64 = 5000;
const NAMES_AT_ONCE: usize = 64;

pub(super) async fn exchange(store: &mut Store, tenancy: &Tenancy) -> Result<(), HandoverError> {
    let key = store.key("cut-off");
    if tenancy.is_connected() {
        for name in store.query::<Vec<String>>(redis::cmd("SPOP").arg(key).arg(NAMES_AT_ONCE)).await? {
            tenancy::report_disconnected_picker(tenancy, name).await;
        }
    } else if tenancy.keys().is_some() {
        store.query::<()>(redis::cmd("SADD").arg(&key).arg(&tenancy.name)).await?;
        store.query::<()>(redis::cmd("PEXPIRE").arg(key).arg(LIFETIME_MS)).await?;
    }
    Ok(())
}
