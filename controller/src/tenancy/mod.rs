//! The tenancy tree and its spend: kept in the store, held in memory, and pushed to pickers.

mod accounts;
mod api;
mod feed;
mod reports;
mod service;
mod views;

use std::{
    convert::Infallible,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering},
    },
    time::{Duration, SystemTime},
};

pub(crate) use api::router;
use llmgw_config::Settings;
use llmgw_controller_core::tenancy::{Change, Editor, Note, Spending, TenancyError, Tree};
use llmgw_proto::v1::UsageBatch;
use llmgw_tenancy::{Millis, millis};
use parking_lot::Mutex;
pub(crate) use service::Service;
use tokio::{
    sync::{MutexGuard, broadcast, watch},
    time::{sleep, timeout},
};
use tracing::{error, info};

use self::feed::News;
pub(crate) use self::views::scope_state;
use crate::{
    hub::random_seed,
    store::{OpenError, Store, StoreError},
};

/// Spend is pushed, and the store is asked for changes from elsewhere, this often.
const TICK: Duration = Duration::from_millis(250);
const PRUNE_INTERVAL: Duration = Duration::from_secs(600);
const LOAD_PATIENCE: Duration = Duration::from_secs(5);
const WRITE_TIMEOUT: Duration = Duration::from_secs(25);
const READ_ALL_TIMEOUT: Duration = Duration::from_secs(300);
/// A picker that falls further behind is sent the whole tree.
const NEWS_BUFFERED: usize = 256;

#[derive(Debug, thiserror::Error)]
pub(crate) enum BooksError {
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
}

#[derive(Default)]
struct State {
    tree: Tree,
    revision: i64,
    spending: Spending,
}

/// Whoever holds this may write.
#[derive(Default)]
struct Pen {
    /// Usage may have reached the store and not the spending in memory. For the tree, the revision tells.
    must_recount: bool,
}

pub(crate) struct Books {
    pub(crate) store: Store,
    pub(crate) records_stored: AtomicU64,
    cannot_read: AtomicBool,
    cannot_write: AtomicBool,
    settings: Arc<Settings>,
    /// News is sent only while this is locked, so that a watch can begin at an exact point.
    state: Mutex<State>,
    news: broadcast::Sender<News>,
    is_loaded: watch::Sender<bool>,
    pen: tokio::sync::Mutex<Pen>,
}

pub(crate) fn now() -> Millis {
    millis(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default())
}

impl Books {
    pub(crate) fn new(store: Store, settings: Arc<Settings>) -> Self {
        Self {
            store,
            records_stored: AtomicU64::new(0),
            cannot_read: AtomicBool::new(false),
            cannot_write: AtomicBool::new(false),
            settings,
            state: Mutex::default(),
            news: broadcast::Sender::new(NEWS_BUFFERED),
            is_loaded: watch::Sender::new(false),
            pen: tokio::sync::Mutex::default(),
        }
    }

    pub(crate) fn is_up(&self) -> bool {
        !self.cannot_read.load(Ordering::Relaxed) && !self.cannot_write.load(Ordering::Relaxed)
    }

    /// Returns only if a newer llmgw has taken the store over.
    pub(crate) async fn run(&self) -> OpenError {
        let follow = async {
            loop {
                let refreshed = self.refresh(&mut *self.pen.lock().await).await;
                if let Err(error @ StoreError::Newer(_)) = watched(refreshed, &self.cannot_read, "read") {
                    return self.store.unusable(error);
                }
                self.push_spend();
                sleep(TICK).await;
            }
        };
        tokio::select! {
            error = follow => error,
            never = self.keep_pruning() => match never {},
        }
    }

    /// Makes `state` what the store has.
    async fn refresh(&self, pen: &mut Pen) -> Result<(), StoreError> {
        let known = self.state.lock().revision;
        if *self.is_loaded.borrow() && self.store.within(WRITE_TIMEOUT, self.store.revision()).await? == known {
            return Ok(());
        }
        self.store.within(READ_ALL_TIMEOUT, self.store.migrate()).await?;
        let (tree, revision) = self.store.within(READ_ALL_TIMEOUT, self.store.tree()).await?;
        let mut spending =
            Spending::of_all(&tree, self.store.within(READ_ALL_TIMEOUT, self.store.charges(now())).await?, now());
        spending.take_changed();
        let mut state = self.state.lock();
        (*state, pen.must_recount) = (State { tree, revision, spending }, false);
        let _ = self.news.send(News::Reloaded);
        self.is_loaded.send_replace(true);
        Ok(())
    }

    async fn keep_pruning(&self) -> Infallible {
        let usage = &self.settings.usage;
        let _ = self.is_loaded.subscribe().wait_for(|is_loaded| *is_loaded).await;
        loop {
            let [requests, hours] =
                [usage.retention, usage.hourly_retention].map(|age| now().saturating_sub(millis(age)));
            let latest = self.store.within(READ_ALL_TIMEOUT, self.store.start_of_latest(usage.max_requests, requests));
            let requests = latest.await.unwrap_or(requests);
            while let Ok(pen) = self.turn().await
                && let Ok(true) = self.store.within(WRITE_TIMEOUT, self.store.prune(requests, hours)).await
            {
                drop(pen);
                sleep(TICK / 5).await;
            }
            sleep(PRUNE_INTERVAL).await;
        }
    }

    /// As this controller last saw the store.
    pub(crate) fn read<T>(&self, look: impl FnOnce(&Tree, &Spending) -> T) -> T {
        let state = self.state.lock();
        look(&state.tree, &state.spending)
    }

    pub(crate) async fn loaded(&self) -> Result<(), BooksError> {
        let mut is_loaded = self.is_loaded.subscribe();
        timeout(LOAD_PATIENCE, is_loaded.wait_for(|is_loaded| *is_loaded))
            .await
            .map(drop)
            .map_err(|_| BooksError::Unavailable)
    }

    /// The right to write, with `state` as the store has it.
    async fn turn(&self) -> Result<MutexGuard<'_, Pen>, BooksError> {
        self.loaded().await?;
        let mut pen = timeout(WRITE_TIMEOUT, self.pen.lock()).await.map_err(|_| BooksError::Busy)?;
        self.refresh(&mut pen).await?;
        Ok(pen)
    }

    async fn write<T>(&self, work: impl Future<Output = Result<T, StoreError>>) -> Result<T, StoreError> {
        watched(self.store.within(WRITE_TIMEOUT, work).await, &self.cannot_write, "written to")
    }

    /// What `edit` would do, without doing it.
    fn rehearse<T>(
        &self,
        edit: impl FnOnce(&mut Editor<'_>) -> Result<T, TenancyError>,
    ) -> Result<(T, Change), BooksError> {
        let seed = random_seed().map_err(StoreError::Io)?;
        let state = self.state.lock();
        let mut editor = Editor::new(&state.tree, &self.settings, seed, now());
        Ok((edit(&mut editor)?, editor.finish()))
    }

    /// Returns when the change is stored and on its way to the pickers.
    pub(crate) async fn edit<T>(
        &self,
        actor: &str,
        edit: impl FnOnce(&mut Editor<'_>) -> Result<T, TenancyError>,
    ) -> Result<(T, Vec<Note>), BooksError> {
        let _pen = self.turn().await?;
        let (result, mut change) = self.rehearse(edit)?;
        if change.notes.is_empty() {
            return Ok((result, Vec::new()));
        }
        let base = self.state.lock().revision;
        self.write(self.store.commit(&change, base, actor, now())).await?;
        let mut state = self.state.lock();
        self.push_entries(&change.entries);
        let notes = std::mem::take(&mut change.notes);
        state.tree.apply(change);
        state.revision = base + 1;
        Ok((result, notes))
    }

    async fn add_usage(&self, batches: &[UsageBatch]) -> Result<(), BooksError> {
        let mut pen = self.turn().await?;
        // It is of a store that was lost, and a restore would wipe it out.
        if self.state.lock().revision == 0 {
            return Err(BooksError::Blank);
        }
        let was_in_doubt = std::mem::replace(&mut pen.must_recount, true);
        let (records, charges) = self.write(self.store.add_usage(batches, now())).await?;
        self.records_stored.fetch_add(records as u64, Ordering::Relaxed);
        // What was stored before may have been stored by another controller.
        if was_in_doubt || records < batches.iter().map(|batch| batch.records.len()).sum() {
            let charges = self.store.within(READ_ALL_TIMEOUT, self.store.charges(now())).await?;
            let mut state = self.state.lock();
            state.spending = Spending::of_all(&state.tree, charges, now());
        } else {
            let State { tree, spending, .. } = &mut *self.state.lock();
            for (key, at, cost) in charges {
                spending.add(tree, key, at, cost, now());
            }
        }
        pen.must_recount = false;
        Ok(())
    }
}

/// Logs when `is_failing` changes.
fn watched<T>(result: Result<T, StoreError>, is_failing: &AtomicBool, verb: &str) -> Result<T, StoreError> {
    match (is_failing.swap(result.is_err(), Ordering::Relaxed), &result) {
        (false, Err(error)) => {
            error!(%error, "the store cannot be {verb}; keys stay as they are, and pickers keep their usage")
        }
        (true, Ok(_)) => info!("the store can be {verb} again"),
        _ => {}
    }
    result
}
