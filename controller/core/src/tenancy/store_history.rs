//! Detects a lost, replaced or rolled-back store, by comparing its version with that of a gateway's keys.

use llmgw_tenancy::{Millis, StoreVersion};

/// The facts from the store that are needed to compare it with one gateway's version of the keys.
#[derive(Debug, Clone, Copy, Default)]
pub struct StoreHistory {
    pub version: StoreVersion,
    pub has_scopes: bool,
    /// Whether the store's audit log has the change that produced the gateway's version.
    pub has_gateways_change: bool,
    /// When an operator last restored the store, or chose to continue with it as it is.
    pub replaced_at: Option<Millis>,
    /// Revocations up to this time have been carried over into the store.
    pub known_until: Millis,
}

/// How the version of a gateway's keys relates to the store.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum StoreRelation {
    /// The store's keys may replace the gateway's.
    Known,
    /// The store has been deleted or emptied.
    StoreLost,
    /// The gateway has the keys of another store.
    Foreign,
    /// The store has been rolled back, and must first take over the gateway's newer state.
    GatewayAhead,
}

impl StoreHistory {
    /// Compares a gateway that holds keys with the store. The gateway's version is blank if its keys come from a
    /// release that kept none.
    pub fn store_relation(&self, gateway: StoreVersion) -> StoreRelation {
        let was_replaced = self.replaced_at.is_some_and(|at| at > gateway.changed_at);
        if !self.has_scopes && !was_replaced {
            StoreRelation::StoreLost
        } else if gateway.is_blank() {
            StoreRelation::Known
        } else if gateway.store_id != self.version.store_id {
            if was_replaced { StoreRelation::Known } else { StoreRelation::Foreign }
        } else if self.has_gateways_change || gateway.changed_at <= self.known_until {
            StoreRelation::Known
        } else {
            StoreRelation::GatewayAhead
        }
    }
}
