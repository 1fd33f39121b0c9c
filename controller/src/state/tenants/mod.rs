//! The tenant registry: the tenant tree and its spend, kept in the store, cached in memory, and pushed to pickers.

pub(crate) mod feed;
mod fleet_audit;
mod gateways;
pub(crate) mod recovery;
mod traffic_log;
mod upkeep;

use std::{
    collections::{BTreeMap, VecDeque},
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering},
    },
    time::{Duration, SystemTime},
};

use llmgw_config::Settings;
use llmgw_controller_core::tenancy::{
    AuditEvent, Change, Editor, GatewayView, Spending, TenancyError, Tree, Unfinished,
};
use llmgw_proto::v1::UsageBatch;
use llmgw_tenancy::{CacheUsers, Millis, StoreVersion, millis};
use parking_lot::Mutex;
use tokio::{
    sync::{MutexGuard, broadcast, watch},
    time::{Instant, sleep, timeout},
};
use tracing::{error, info};

use self::{
    feed::{KeySet, TenantEvent},
    fleet_audit::FleetAudit,
    gateways::GatewayTracker,
    recovery::Offer,
    traffic_log::TrafficLog,
};
use crate::{
    seed::random_seed,
    store::{OpenError, Store, StoreError},
};

/// How often spend is pushed to pickers, and the store is polled for changes made by others.
const TICK: Duration = Duration::from_millis(250);
const LOAD_TIMEOUT: Duration = Duration::from_secs(5);
const WRITE_TIMEOUT: Duration = Duration::from_secs(25);
const READ_ALL_TIMEOUT: Duration = Duration::from_secs(300);
/// A picker that falls further behind is sent the whole tree.
const EVENTS_BUFFERED: usize = 256;
const MAX_UNSTORED: usize = 1000;

#[derive(Debug, thiserror::Error)]
pub(crate) enum RegistryError {
    #[error(transparent)]
    Tenancy(#[from] TenancyError),
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error("the store cannot be reached; the controller's log says why")]
    Unavailable,
    #[error("the store is busy, perhaps with a restore; try again")]
    Busy,
    #[error("the store has never had a key, so usage waits for a backup to be restored or a key to be made")]
    Blank,
    #[error(
        "the store has been deleted or emptied, and gateways keep the keys that they have; \
         run `llmgw ctl restore BACKUP`, or `llmgw ctl init-store` to start afresh without those keys"
    )]
    Lost,
    #[error(
        "a gateway has the keys of another store, and keeps them; run `llmgw ctl restore --replace` with a backup \
         of that store, or `llmgw ctl init-store` to have the gateway take the keys of this one"
    )]
    Foreign,
    #[error("the store lacks changes that this gateway has, and takes them over first")]
    Behind,
}

/// The registry's in-memory copy of the store.
#[derive(Default)]
pub(crate) struct State {
    pub(crate) tree: Tree,
    pub(crate) version: StoreVersion,
    /// The revision of the latest change that took access away, or of the latest load.
    pub(crate) last_withdrawal: i64,
    /// The store has been deleted or emptied. Any change to it is a restore or a fresh start, and ends that.
    is_lost: bool,
    /// The versions that were sent to gateways while the store was unavailable, and that are not stored yet.
    unstored_versions: Vec<StoreVersion>,
    pub(crate) spending: Spending,
    unfinished: Unfinished,
    /// The users of each model's prefix cache, by served name.
    cache_users: BTreeMap<String, CacheUsers>,
    /// Each issuer's public keys, by the issuer's name in the settings.
    key_sets: BTreeMap<String, KeySet>,
}

impl State {
    fn has_been_at(&self, version: StoreVersion) -> bool {
        self.tree.entries().next().is_some() && (self.version == version || self.unstored_versions.contains(&version))
    }
}

/// The state under the write lock. Only the lock's holder may write to the store.
#[derive(Default)]
struct WriterState {
    /// Usage may have reached the store without reaching the in-memory spend, which must then be recounted.
    must_recount: bool,
    /// Changes that remove access and are already in force, but could not be stored yet. The oldest is first.
    unstored: VecDeque<PendingChange>,
}

struct PendingChange {
    change: Change,
    version: StoreVersion,
    actor: String,
}

/// The outcome of an edit.
#[derive(Default)]
pub(crate) struct EditOutcome {
    pub(crate) audit_events: Vec<AuditEvent>,
    /// The change is in force, but has not been written to the store yet.
    pub(crate) is_unstored: bool,
    /// If the change removes access, the gateways that have not confirmed it.
    pub(crate) unconfirmed: Vec<GatewayView>,
    pub(crate) revision_to_confirm: Option<i64>,
}

/// Owns the tenant tree and its spend. Each edit is written to the store, applied in memory, and sent to pickers.
pub(crate) struct TenantRegistry {
    pub(crate) store: Store,
    pub(crate) gateways: GatewayTracker,
    pub(crate) fleet_audit: FleetAudit,
    pub(crate) traffic_log: TrafficLog,
    pub(crate) records_stored: AtomicU64,
    /// The newest tree that a gateway has offered from a lost or different store. It is kept for a later restore.
    offer: Mutex<Option<Offer>>,
    cannot_read: AtomicBool,
    cannot_write: AtomicBool,
    settings: Arc<Settings>,
    started: Instant,
    /// Events are sent only while this is locked, so that a new subscriber misses no event after its snapshot.
    pub(crate) state: Mutex<State>,
    events: broadcast::Sender<TenantEvent>,
    is_loaded: watch::Sender<bool>,
    writer: tokio::sync::Mutex<WriterState>,
}

pub(crate) fn now() -> Millis {
    millis(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default())
}

impl TenantRegistry {
    pub(crate) fn new(store: Store, settings: Arc<Settings>) -> Self {
        Self {
            store,
            gateways: GatewayTracker::default(),
            fleet_audit: FleetAudit::default(),
            traffic_log: TrafficLog::default(),
            records_stored: AtomicU64::new(0),
            offer: Mutex::default(),
            cannot_read: AtomicBool::new(false),
            cannot_write: AtomicBool::new(false),
            settings,
            started: Instant::now(),
            state: Mutex::default(),
            events: broadcast::Sender::new(EVENTS_BUFFERED),
            is_loaded: watch::Sender::new(false),
            writer: tokio::sync::Mutex::default(),
        }
    }

    pub(crate) fn is_up(&self) -> bool {
        !self.cannot_read.load(Ordering::Relaxed) && !self.cannot_write.load(Ordering::Relaxed) && !self.is_lost()
    }

    pub(crate) fn is_lost(&self) -> bool {
        self.state.lock().is_lost
    }

    /// Marks the store as lost, unless it has changed since it was found empty at `version`.
    fn set_lost(&self, version: StoreVersion) {
        let mut state = self.state.lock();
        if state.version == version && !state.is_lost {
            state.is_lost = true;
            error!("{}", RegistryError::Lost);
            // This ends the open watches.
            let _ = self.events.send(TenantEvent::Reloaded);
        }
    }

    fn refuse_if_lost(&self) -> Result<(), RegistryError> {
        if self.is_lost() { Err(RegistryError::Lost) } else { Ok(()) }
    }

    /// Runs the registry's background tasks. Returns only if a newer llmgw has migrated the store.
    pub(crate) async fn run(&self) -> OpenError {
        let follow = async {
            loop {
                if let Err(error @ StoreError::Newer(_)) = self.catch_up(&mut *self.writer.lock().await).await {
                    return self.store.unusable(error);
                }
                self.push_spend();
                sleep(TICK).await;
            }
        };
        tokio::select! {
            error = follow => error,
            never = upkeep::keep_pruning(self) => match never {},
            never = upkeep::keep_saving_runtime_state(self) => match never {},
            never = fleet_audit::keep_storing(self) => match never {},
            never = traffic_log::keep_storing(self) => match never {},
        }
    }

    /// Writes the pending changes, and then reloads `state` if the store has another revision.
    async fn catch_up(&self, writer: &mut WriterState) -> Result<(), StoreError> {
        while let Some(PendingChange { change, version, actor }) = writer.unstored.front() {
            let commit = async {
                let base = self.store.revision().await?;
                let next = StoreVersion { revision: version.revision.max(base + 1), ..*version };
                self.store.commit(change, base, next, actor).await
            };
            self.write(commit).await?;
            writer.unstored.pop_front();
        }
        self.state.lock().unstored_versions.clear();
        track_health(self.refresh(writer).await, &self.cannot_read, "read")
    }

    async fn refresh(&self, writer: &mut WriterState) -> Result<(), StoreError> {
        let known = self.state.lock().version;
        let is_loaded = *self.is_loaded.borrow();
        // This query fails on a store that has been emptied. That is not an error here, and leads to a reload.
        let revision = async { Ok(self.store.revision().await.ok()) };
        if is_loaded && self.store.with_timeout(WRITE_TIMEOUT, revision).await? == Some(known.revision) {
            return Ok(());
        }
        self.store.with_timeout(READ_ALL_TIMEOUT, self.store.migrate()).await?;
        let (tree, version) = self.store.with_timeout(READ_ALL_TIMEOUT, self.store.tree()).await?;
        let charges = self.store.with_timeout(READ_ALL_TIMEOUT, self.store.charges(now())).await?;
        if !is_loaded || version.is_blank() {
            self.store.with_timeout(READ_ALL_TIMEOUT, upkeep::load_saved_state(self)).await?;
        }
        let has_had_store = !known.is_blank() || self.store.marker.exists().await;
        if !version.is_blank() && version.store_id != known.store_id {
            self.store.marker.write(version).await;
        }

        let is_lost = version.is_blank() && has_had_store;
        if is_lost {
            error!("{}", RegistryError::Lost);
        }
        let mut state = self.state.lock();
        state.spending = Spending::of_all(&tree, charges.into_iter().chain(state.unfinished.deductions()), now());
        state.spending.take_changed();
        state.tree = tree;
        state.version = version;
        state.last_withdrawal = version.revision;
        state.is_lost = is_lost;
        writer.must_recount = false;
        let _ = self.events.send(TenantEvent::Reloaded);
        self.is_loaded.send_replace(true);
        Ok(())
    }

    /// Reads the in-memory copy of the tree and its spend.
    pub(crate) fn read<T>(&self, look: impl FnOnce(&Tree, &Spending) -> T) -> T {
        let state = self.state.lock();
        look(&state.tree, &state.spending)
    }

    /// Waits for the first load. Fails if that times out, or if the store has been lost.
    pub(crate) async fn loaded(&self) -> Result<(), RegistryError> {
        self.await_load().await?;
        self.refuse_if_lost()
    }

    pub(crate) async fn await_load(&self) -> Result<(), RegistryError> {
        timeout(LOAD_TIMEOUT, self.until_loaded()).await.map_err(|_| RegistryError::Unavailable)
    }

    pub(crate) async fn until_loaded(&self) {
        let _ = self.is_loaded.subscribe().wait_for(|is_loaded| *is_loaded).await;
    }

    async fn lock_writer(&self) -> Result<MutexGuard<'_, WriterState>, RegistryError> {
        self.await_load().await?;
        timeout(WRITE_TIMEOUT, self.writer.lock()).await.map_err(|_| RegistryError::Busy)
    }

    async fn write<T>(&self, work: impl Future<Output = Result<T, StoreError>>) -> Result<T, StoreError> {
        track_health(self.store.with_timeout(WRITE_TIMEOUT, work).await, &self.cannot_write, "written to")
    }

    /// Runs a short query on the tables other than the tree. It takes the write lock, so it waits for a restore.
    pub(crate) async fn use_store<T>(
        &self,
        work: impl Future<Output = Result<T, StoreError>>,
    ) -> Result<T, RegistryError> {
        let _writer = self.lock_writer().await?;
        self.refuse_if_lost()?;
        Ok(self.store.with_timeout(WRITE_TIMEOUT, work).await?)
    }

    /// Returns the change that `edit` would make, without applying it.
    pub(crate) fn dry_run_edit<T>(
        &self,
        edit: impl FnOnce(&mut Editor<'_>) -> Result<T, TenancyError>,
    ) -> Result<(T, Change), RegistryError> {
        let seed = random_seed().map_err(StoreError::Io)?;
        let state = self.state.lock();
        let mut editor = Editor::new(&state.tree, &self.settings, seed, now());
        let result = edit(&mut editor)?;
        Ok((result, editor.finish()))
    }

    /// Applies an edit, and returns once it is stored and broadcast to the pickers. An edit that removes access also
    /// waits for the gateways to confirm it.
    pub(crate) async fn edit<T>(
        &self,
        actor: &str,
        edit: impl FnOnce(&mut Editor<'_>) -> Result<T, TenancyError>,
    ) -> Result<(T, EditOutcome), RegistryError> {
        let (result, mut edited) = self.edit_without_waiting(actor, edit).await?;
        if let Some(revision) = edited.revision_to_confirm {
            edited.unconfirmed = self.gateways.unconfirmed(revision).await;
        }
        Ok((result, edited))
    }

    /// As [`Self::edit`], but a dry run changes nothing, and only returns the audit events of the change.
    pub(crate) async fn edit_or_dry_run<T>(
        &self,
        actor: &str,
        dry_run: bool,
        edit: impl FnOnce(&mut Editor<'_>) -> Result<T, TenancyError>,
    ) -> Result<(T, EditOutcome), RegistryError> {
        if !dry_run {
            return self.edit(actor, edit).await;
        }
        let (result, change) = self.dry_run_edit(edit)?;
        Ok((result, EditOutcome { audit_events: change.audit_events, ..EditOutcome::default() }))
    }

    /// As [`Self::edit`], but does not wait for gateways to confirm. Background tasks use it.
    pub(crate) async fn edit_without_waiting<T>(
        &self,
        actor: &str,
        edit: impl FnOnce(&mut Editor<'_>) -> Result<T, TenancyError>,
    ) -> Result<(T, EditOutcome), RegistryError> {
        let mut writer = self.lock_writer().await?;
        let is_caught_up = self.catch_up(&mut writer).await;
        self.refuse_if_lost()?;
        let (result, change) = self.dry_run_edit(edit)?;
        if change.audit_events.is_empty() {
            return Ok((result, EditOutcome::default()));
        }
        let needs_confirmation = change.needs_confirmation();
        let mut edited = self.commit_change(&mut writer, change, actor, StoreVersion::next, is_caught_up).await?;
        if edited.is_unstored
            && let Some(reserve) = &self.store.reserve
        {
            reserve.release().await;
            edited.is_unstored = self.catch_up(&mut writer).await.is_err();
            reserve.refill().await;
        }
        edited.revision_to_confirm = needs_confirmation.then(|| self.state.lock().version.revision);
        Ok((result, edited))
    }

    /// Stores, applies and broadcasts a change. A withdrawal of access takes effect even if the store is unavailable.
    async fn commit_change(
        &self,
        writer: &mut WriterState,
        mut change: Change,
        actor: &str,
        advance: fn(StoreVersion, Millis) -> StoreVersion,
        is_caught_up: Result<(), StoreError>,
    ) -> Result<EditOutcome, RegistryError> {
        let base = self.state.lock().version;
        let version = advance(base, now());
        let stored = match is_caught_up {
            Ok(()) => self.write(self.store.commit(&change, base.revision, version, actor)).await,
            Err(error) => Err(error),
        };
        let may_wait = change.withdraws() && writer.unstored.len() < MAX_UNSTORED;
        let is_unstored = match stored {
            Ok(()) => false,
            Err(StoreError::Sql(_) | StoreError::Io(_)) if may_wait => true,
            Err(error) => return Err(error.into()),
        };
        if base.is_blank() {
            self.store.marker.write(version).await;
        }

        let mut state = self.state.lock();
        if is_unstored {
            writer.unstored.push_back(PendingChange { change: change.clone(), version, actor: actor.into() });
            state.unstored_versions.push(version);
        }
        if change.needs_confirmation() {
            state.last_withdrawal = version.revision;
        }
        self.push_change(&change, version);
        let audit_events = std::mem::take(&mut change.audit_events);
        state.tree.apply(change);
        state.version = version;
        state.is_lost = false;
        Ok(EditOutcome { audit_events, is_unstored, ..EditOutcome::default() })
    }

    pub(crate) async fn add_usage(&self, batches: &[UsageBatch]) -> Result<(), RegistryError> {
        let mut writer = self.lock_writer().await?;
        self.catch_up(&mut writer).await?;
        self.refuse_if_lost()?;
        // The store has never had a key, so this usage belongs to a lost store. It is refused, since a restore would
        // erase it.
        if self.state.lock().version.revision == 0 {
            return Err(RegistryError::Blank);
        }
        let needed_recount = std::mem::replace(&mut writer.must_recount, true);
        let stored = self.write(self.store.add_usage(batches, self.settings.usage.max_label_sets, now())).await?;
        self.records_stored.fetch_add(stored.records as u64, Ordering::Relaxed);
        // A repeated batch may have been stored by another controller, so this one has not counted it.
        let recounted = if needed_recount || stored.had_repeats {
            Some(self.store.with_timeout(READ_ALL_TIMEOUT, self.store.charges(now())).await?)
        } else {
            None
        };
        let State { tree, spending, unfinished, .. } = &mut *self.state.lock();
        let updates = stored.progress.into_iter().map(|(request, cost)| unfinished.update(request, cost, now()));
        let corrections = Vec::from_iter(updates);
        if let Some(charges) = recounted {
            *spending = Spending::of_all(tree, charges.into_iter().chain(unfinished.deductions()), now());
        } else {
            for (key, at, cost) in stored.charges.into_iter().chain(corrections) {
                spending.add(tree, key, at, cost, now());
            }
        }
        writer.must_recount = false;
        Ok(())
    }
}

/// Records in `is_failing` whether `result` is an error, and logs each transition.
fn track_health<T>(result: Result<T, StoreError>, is_failing: &AtomicBool, verb: &str) -> Result<T, StoreError> {
    let was_failing = is_failing.swap(result.is_err(), Ordering::Relaxed);
    match (was_failing, &result) {
        (false, Err(error)) => {
            error!(%error, "the store cannot be {verb}; keys stay as they are, and pickers keep their usage")
        }
        (true, Ok(_)) => info!("the store can be {verb} again"),
        _ => {}
    }
    result
}
