//! A picker that has started from Redis may never have reached the controller. The others tell the controller of it.

use super::{HandoverError, Store};
use crate::gate::{self, Gate};

/// The list goes when no picker has added its name for this long.
const LIFETIME_MS: u64 = 5000;
const NAMES_AT_ONCE: usize = 64;

pub(super) async fn exchange(store: &mut Store, gate: &Gate) -> Result<(), HandoverError> {
    let key = store.key("cut-off");
    if gate.is_following() {
        for name in store.ask::<Vec<String>>(redis::cmd("SPOP").arg(key).arg(NAMES_AT_ONCE)).await? {
            gate::introduce(gate, name).await;
        }
    } else if gate.keys().is_some() {
        store.ask::<()>(redis::cmd("SADD").arg(&key).arg(&gate.name)).await?;
        store.ask::<()>(redis::cmd("PEXPIRE").arg(key).arg(LIFETIME_MS)).await?;
    }
    Ok(())
}
