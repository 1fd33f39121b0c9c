//! Verifies JWTs on blocking threads, so that requests are not delayed, and caches the valid tokens.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use llmgw_config::Settings;
use llmgw_epp_core::{
    Error,
    jwt::{Issuers, TokenCache, TokenError, UnverifiedToken, VerifiedToken},
};
use llmgw_proto::v1::IssuerKeys;
use llmgw_tenancy::{Millis, ScopeId, secret::Hash};
use parking_lot::{Mutex, RwLock};
use tokio::{sync::Mutex as AsyncMutex, task::spawn_blocking};

use crate::wall_clock;

/// The most unverified tokens that may wait for one claimed key.
const MAX_WAITING: usize = 2048;

pub(crate) struct Tokens {
    issuers: RwLock<Issuers>,
    /// The key sets as the controller sent them, to be saved and shared along with the API keys.
    key_sets: Mutex<BTreeMap<String, IssuerKeys>>,
    verified: Mutex<TokenCache>,
    /// One signature is verified at a time, so forged tokens can take at most one core.
    verifier: Arc<AsyncMutex<()>>,
    /// Tokens are queued by the key that they claim, and the queues take turns, so a flood delays only its own queue.
    queues: Mutex<HashMap<Option<ScopeId>, Arc<AsyncMutex<()>>>>,
}

/// A token's entry in a queue. Dropping the last entry removes the queue.
struct QueueEntry<'a> {
    tokens: &'a Tokens,
    key: Option<ScopeId>,
    queue: Arc<AsyncMutex<()>>,
}

impl Tokens {
    pub(super) fn new(settings: &Settings) -> Self {
        Self {
            issuers: RwLock::new(Issuers::new(&settings.auth.issuers)),
            key_sets: Mutex::default(),
            verified: Mutex::default(),
            verifier: Arc::default(),
            queues: Mutex::default(),
        }
    }

    pub(super) fn set_keys(&self, keys: IssuerKeys) {
        if self.issuers.write().set_keys(&keys.name, &keys.url, &keys.jwks) {
            self.key_sets.lock().insert(keys.name.clone(), keys);
        }
    }

    pub(super) fn key_sets(&self) -> Vec<IssuerKeys> {
        self.key_sets.lock().values().cloned().collect()
    }

    /// When any issuer's keys last changed.
    pub(crate) fn keys_changed_at(&self) -> Millis {
        self.key_sets.lock().values().map(|keys| keys.changed_at).max().unwrap_or(0)
    }

    pub(super) fn known(&self, hash: &Hash) -> Option<Arc<VerifiedToken>> {
        let token = self.verified.lock().get(hash)?;
        self.issuers.read().still_accepts(&token, wall_clock()).then_some(token)
    }

    pub(super) fn read(&self, text: String) -> Result<UnverifiedToken, TokenError> {
        self.issuers.read().read(text, wall_clock())
    }

    /// Verifies the token's signature. `claimed_key` is the key that its claims map to, if they are genuine.
    pub(super) async fn verify(
        &self,
        token: UnverifiedToken,
        hash: Hash,
        claimed_key: Option<ScopeId>,
    ) -> Result<Arc<VerifiedToken>, Error> {
        let entry = self.join_queue(claimed_key)?;
        let _first_in_queue = entry.queue.lock().await;
        if let Some(verified) = self.known(&hash) {
            return Ok(verified);
        }
        let guard = self.verifier.clone().lock_owned().await;
        // The lock moves into the blocking task, which keeps running if the client disconnects.
        let verify = move || {
            let _guard = guard;
            token.verify()
        };
        let verified = Arc::new(spawn_blocking(verify).await.map_err(|_| Error::ShuttingDown)??);
        self.verified.lock().insert(hash, verified.clone());
        Ok(verified)
    }

    fn join_queue(&self, key: Option<ScopeId>) -> Result<QueueEntry<'_>, Error> {
        let mut queues = self.queues.lock();
        let queue = queues.entry(key).or_default();
        if Arc::strong_count(queue) > MAX_WAITING {
            return Err(Error::Overloaded);
        }
        Ok(QueueEntry { tokens: self, key, queue: queue.clone() })
    }
}

impl Drop for QueueEntry<'_> {
    fn drop(&mut self) {
        let mut queues = self.tokens.queues.lock();
        // The two references are this entry's and the map's.
        if Arc::strong_count(&self.queue) == 2 {
            queues.remove(&self.key);
        }
    }
}
