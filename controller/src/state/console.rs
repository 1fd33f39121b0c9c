//! What the console keeps between requests.

use std::{collections::HashMap, sync::Arc};

use axum::body::Bytes;
use llmgw_controller_core::{
    Health,
    tenancy::{AccountId, Person},
    throttle::Throttle,
};
use llmgw_tenancy::secret::Hash;
use parking_lot::Mutex;
use tokio::{sync::Semaphore, time::Instant};

use super::{expiring_cache::ExpiringCache, idempotency::IdempotencyCache};

const MAX_CONNECTIONS: usize = 2048;
/// Half of the store's read connections.
const MAX_MEMBER_REPORTS: usize = 2;

/// The health of each model, by served name.
pub(crate) type Healths = Arc<HashMap<String, Health>>;

pub(crate) struct Console {
    pub(crate) throttle: Mutex<Throttle>,
    pub(crate) playground: PlaygroundKeys,
    pub(crate) connections: Semaphore,
    /// Limits the concurrent reports of members and team admins, so that an operator's report never waits for theirs.
    pub(crate) member_reports: Semaphore,
    pub(crate) forms: IdempotencyCache<http::Response<Bytes>>,
    /// The keys that claim links have recently revealed, so that a repeated submission gets the same key.
    pub(crate) claims: IdempotencyCache<String>,
    /// Sign-ins that are waiting to be linked to an existing account with the same email address. Each holds the person
    /// and their refresh token, by the hash of the browser's cookie.
    pub(crate) unlinked: ExpiringCache<Hash, (Person, Option<String>)>,
    /// The sessions that have approved a `llmgw ctl login`, by its code.
    pub(crate) ctl_logins: ExpiringCache<String, String>,
    /// The models' health for the public landing page, with the time at which it was computed.
    pub(crate) healths: Mutex<Option<(Instant, Healths)>>,
}

impl Console {
    pub(crate) fn new(seed: u64) -> Self {
        Self {
            throttle: Mutex::new(Throttle::new(seed)),
            playground: PlaygroundKeys::default(),
            connections: Semaphore::new(MAX_CONNECTIONS),
            member_reports: Semaphore::new(MAX_MEMBER_REPORTS),
            forms: IdempotencyCache::default(),
            claims: IdempotencyCache::default(),
            unlinked: ExpiringCache::default(),
            ctl_logins: ExpiringCache::default(),
            healths: Mutex::default(),
        }
    }
}

#[derive(Default)]
pub(crate) struct PlaygroundKeys {
    /// Each account's playground secret, and the time by which pickers should have it. The store has only the hashes.
    pub(crate) held: Mutex<HashMap<AccountId, (String, Instant)>>,
    /// Serialises renewals, since two concurrent renewals would each invalidate the other's secret.
    pub(crate) renewal: tokio::sync::Mutex<()>,
}
