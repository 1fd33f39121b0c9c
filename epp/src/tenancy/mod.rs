//! Authentication, limits and usage reporting. A picker has these only when auth is on.

mod cache;
mod confirm;
mod follow;
mod frames;
mod journal;
mod notices;
mod tokens;
mod usage;

use std::{
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use llmgw_config::Settings;
use llmgw_epp_core::{
    Error,
    dispatch::RouteTable,
    jwt::{Claims, TokenError, VerifiedToken},
    request::Credentials,
    tenancy::{Directory, Identity, ModelCatalog},
};
use llmgw_proto::{
    tls,
    transport::{Address, root_cause},
    v1::{ClaimRequest, TenantUpdate, UsageReport, tenants_client::TenantsClient},
};
use llmgw_tenancy::{ScopeId, StoreVersion, secret::Hash};
use parking_lot::RwLock;
use tokio::{
    sync::{Mutex, Notify, Semaphore, watch},
    time::timeout,
};
use tonic::{Code, Request, Status, transport::Channel};

use self::{cache::KeyCache, notices::Notices, tokens::Tokens, usage::Outbox};
pub(crate) use self::{confirm::report_disconnected_picker, follow::adopt, journal::Position};
use crate::{
    StartError,
    hub::Hub,
    limiter::{Limiter, MemoryLimiter, RedisLimiter, SharedLedger},
    wall_clock,
};

/// The limit on concurrent key claims. Claim links need no authentication, and each one calls the controller.
const MAX_CLAIMS: usize = 8;
const CLAIM_TIMEOUT: Duration = Duration::from_secs(10);
const CALL_TIMEOUT: Duration = Duration::from_secs(30);
const NO_CONTROLLER: &str = "there is no controller";

/// The picker's copy of the keys and limits, and its queue of usage for the controller.
pub(crate) struct Tenancy {
    pub(crate) ledger: SharedLedger,
    pub(crate) limiter: Box<dyn Limiter>,
    pub(crate) usage: Outbox,
    pub(crate) notices: Notices,
    pub(crate) tokens: Tokens,
    settings: Arc<Settings>,
    /// The name that identifies this gateway to the controller across restarts.
    pub(crate) name: String,
    directory: RwLock<Option<Directory>>,
    /// The store version that `directory` reflects, if the controller has sent one.
    version: RwLock<Option<StoreVersion>>,
    catalog: RwLock<Option<Arc<ModelCatalog>>>,
    cache: Option<Mutex<KeyCache>>,
    /// Set when there are changes that the disk cache does not have yet.
    is_cache_dirty: AtomicBool,
    tree_changed: Notify,
    confirmation_due: Notify,
    /// Set while the controller is being watched.
    controller: watch::Sender<Option<TenantsClient<Channel>>>,
    claims: Semaphore,
}

impl Tenancy {
    pub(crate) async fn open(
        settings: Arc<Settings>,
        name: String,
        journal_dir: Option<&Path>,
        cache_dir: Option<&Path>,
    ) -> Result<Self, StartError> {
        let ledger = SharedLedger::default();
        let limiter: Box<dyn Limiter> = if settings.redis.urls.is_empty() {
            Box::new(MemoryLimiter::new(ledger.clone(), Arc::new(wall_clock)))
        } else {
            Box::new(RedisLimiter::start(&settings, ledger.clone(), Arc::new(wall_clock)).await?)
        };
        Ok(Self {
            usage: Outbox::open(journal_dir, settings.usage.max_journal_bytes)?,
            notices: Notices::default(),
            tokens: Tokens::new(&settings),
            ledger,
            limiter,
            settings,
            name,
            directory: RwLock::default(),
            version: RwLock::default(),
            confirmation_due: Notify::new(),
            catalog: RwLock::default(),
            cache: cache_dir.map(KeyCache::in_directory).map(Mutex::new),
            tree_changed: Notify::new(),
            is_cache_dirty: AtomicBool::new(false),
            controller: watch::Sender::new(None),
            claims: Semaphore::new(MAX_CLAIMS),
        })
    }

    pub(crate) async fn run(self: Arc<Self>, hub: Arc<Hub>, controller: Address) {
        tokio::join!(
            follow::run(&self, &hub, &controller),
            cache::keep_saving(&self),
            usage::keep_delivering(&self),
            notices::keep_sending(&self),
            confirm::keep_confirming(&self),
            confirm::keep_announcing(&self, &hub)
        );
    }

    pub(crate) fn apply(&self, table: &RouteTable) {
        *self.catalog.write() = Some(Arc::new(ModelCatalog::new(table)));
        self.ledger.lock().set_pickers(table.pickers);
    }

    #[cfg(test)]
    pub(crate) fn set_keys(&self, directory: Directory) {
        *self.directory.write() = Some(directory);
    }

    /// The number of known secrets, or `None` before the first snapshot.
    pub(crate) fn keys(&self) -> Option<usize> {
        self.directory.read().as_ref().map(Directory::secrets)
    }

    pub(crate) fn version(&self) -> Option<StoreVersion> {
        *self.version.read()
    }

    /// Returns keys, limits and spend as one full snapshot.
    pub(crate) fn snapshot(&self) -> TenantUpdate {
        let directory = self.directory.read();
        let version = self.version().map(Into::into);
        let scopes = Vec::from_iter(directory.iter().flat_map(|directory| directory.scopes().cloned()));
        drop(directory);
        let spend = scopes.iter().flat_map(|scope| {
            let history = self.ledger.lock().spend(scope.id);
            history.pairs().map(|pair| (scope.id, pair))
        });
        TenantUpdate {
            begins_tree: true,
            ends_tree: true,
            version,
            issuer_keys: self.tokens.key_sets(),
            spend: spend.map(Into::into).collect(),
            scopes: scopes.iter().map(|scope| (&**scope).into()).collect(),
            ..TenantUpdate::default()
        }
    }

    /// Sends a usage report, and returns when the controller has stored it.
    pub(crate) async fn report(&self, report: UsageReport) -> Result<(), String> {
        self.call(report, async |mut controller, call| controller.report(call).await).await
    }

    /// Calls the controller. The error is a message for the log.
    async fn call<M, A>(
        &self,
        message: M,
        method: impl AsyncFnOnce(TenantsClient<Channel>, Request<M>) -> Result<A, Status>,
    ) -> Result<(), String> {
        let controller = self.controller.borrow().clone().ok_or(NO_CONTROLLER)?;
        let call = tls::call(message, self.settings.tls.as_ref()).await.map_err(|error| error.to_string())?;
        match timeout(CALL_TIMEOUT, method(controller, call)).await.map_err(|_| "the controller does not answer")? {
            Ok(_) => Ok(()),
            Err(status) => Err(root_cause(&status)),
        }
    }

    pub(crate) fn is_connected(&self) -> bool {
        self.controller.borrow().is_some()
    }

    /// Authenticates a new request. A credential is tried as an API key first, and then as a JWT.
    pub(crate) async fn authenticate(&self, credentials: &mut Credentials) -> Result<Identity, Error> {
        let token = credentials.token.take().filter(|_| !self.settings.auth.issuers.is_empty());
        let by_secret = self.identify(credentials);
        let (Err(Error::InvalidKey), Some((text, hash))) = (&by_secret, token) else { return by_secret };
        let token = match self.tokens.known(&hash) {
            Some(known) => known,
            None => Box::pin(self.verify_token(text, hash)).await?,
        };
        credentials.token_key = Some(self.key_for(&token.issuer, &token.claims)?);
        self.identify(credentials)
    }

    async fn verify_token(&self, text: String, hash: Hash) -> Result<Arc<VerifiedToken>, Error> {
        let token = self.tokens.read(text).inspect_err(|error| {
            if let TokenError::UnknownKey(issuer) = error {
                self.notices.ask_for_keys(issuer);
            }
        })?;
        let claimed_key = self.key_for(&token.issuer, &token.claims).ok();
        self.tokens.verify(token, hash, claimed_key).await
    }

    fn key_for(&self, issuer: &str, claims: &Claims) -> Result<ScopeId, Error> {
        Ok(self.directory.read().as_ref().ok_or(Error::NotReady)?.key_for(issuer, claims)?)
    }

    /// Looks up the identity of credentials that were [authenticated](Self::authenticate) earlier. Fails if their key
    /// has been revoked since.
    pub(crate) fn identify(&self, credentials: &Credentials) -> Result<Identity, Error> {
        self.directory.read().as_ref().ok_or(Error::NotReady)?.identify(credentials, wall_clock())
    }

    pub(crate) fn key_path(&self, credentials: &Credentials) -> Option<Arc<str>> {
        Some(self.directory.read().as_ref()?.key(credentials)?.path.text().clone())
    }

    pub(crate) fn catalog(&self) -> Result<Arc<ModelCatalog>, Error> {
        self.catalog.read().clone().ok_or(Error::NotReady)
    }

    /// Redeems a one-time link and returns its key.
    pub(crate) async fn claim(&self, token: String, form_id: String) -> Result<String, Error> {
        let _permit = self.claims.try_acquire().map_err(|_| Error::ClaimsUnavailable)?;
        let mut controller = self.controller.borrow().clone().ok_or(Error::ClaimsUnavailable)?;
        let call = tls::call(ClaimRequest { token, form_id }, self.settings.tls.as_ref()).await;
        match timeout(CLAIM_TIMEOUT, controller.claim(call.map_err(|_| Error::ClaimsUnavailable)?)).await {
            Ok(Ok(claimed)) => Ok(claimed.into_inner().key),
            Ok(Err(status)) if status.code() == Code::NotFound => Err(Error::UnknownClaim),
            _ => Err(Error::ClaimsUnavailable),
        }
    }

    /// Moves the last records from memory into the journal.
    pub(crate) async fn flush_journal(&self, time_limit: Duration) {
        let _ = timeout(time_limit, self.usage.write()).await;
    }

    /// Flushes settlements and usage, saves the disk cache, and tells the controller that this picker has stopped.
    pub(crate) async fn close(self: &Arc<Self>, time_limit: Duration) {
        let settle_and_save = async {
            self.limiter.flush().await;
            if let Some(cache) = &self.cache {
                self.is_cache_dirty.store(true, Ordering::Relaxed);
                cache.lock().await.save(self).await;
            }
        };
        let _ = tokio::join!(
            timeout(time_limit, settle_and_save),
            timeout(time_limit, confirm::report_shutdown(self)),
            usage::deliver_last(self, time_limit),
        );
    }
}
