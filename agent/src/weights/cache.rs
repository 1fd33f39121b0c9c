//! The weights cache. Shards that need the same entry share one download, which stops when none waits and can resume.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::{Duration, Instant},
};

use futures_util::{StreamExt, stream};
use llmgw_agent_core::{
    supervisor::DownloadRequest,
    weights::{self, plan_eviction},
};
use llmgw_config::settings::WeightCache;
use llmgw_fleet::remote::Progress;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;
use tracing::info;

use super::{
    Secrets,
    cache_dir::{self, CacheDir},
    error::FetchError,
    origin::Origin,
    transfer::Transfer,
};
use crate::driver::blocking;

const FILES_AT_ONCE: usize = 4;
/// How long a failure is remembered. Every waiting shard has polled by then, and a later shard gets a new attempt.
const FAILURE_LIFETIME: Duration = Duration::from_secs(3);
/// A shard cannot be stopped while it resolves its revision.
const RESOLVE_TIMEOUT: Duration = Duration::from_secs(60);

pub(crate) struct Cache {
    settings: WeightCache,
    secrets: Secrets,
    state: Mutex<State>,
    /// Opened when it is first needed.
    cache_dir: Mutex<Option<Arc<CacheDir>>>,
    /// Held during eviction, so that two downloads do not count on the same free space.
    eviction_lock: Mutex<()>,
}

#[derive(Default)]
struct State {
    complete: BTreeSet<String>,
    in_use: BTreeSet<String>,
    jobs: BTreeMap<String, Job>,
}

struct Job {
    /// The Secret whose credentials the job uses. A Model with another Secret does not share its failure.
    secret: Option<String>,
    /// Set once its disk space is reserved.
    total_bytes: u64,
    done_bytes: Arc<AtomicU64>,
    cancellation: CancellationToken,
    failure: Option<(String, Instant)>,
}

impl Cache {
    pub(crate) async fn new(settings: WeightCache, secrets: Secrets) -> Arc<Self> {
        let directory = settings.directory().to_owned();
        let complete = blocking(move || cache_dir::names_in(&directory)).await.into_iter().collect();
        Arc::new(Self {
            settings,
            secrets,
            state: Mutex::new(State { complete, ..State::default() }),
            cache_dir: Mutex::default(),
            eviction_lock: Mutex::default(),
        })
    }

    /// The entries that are complete or being downloaded.
    pub(crate) fn entries(&self) -> Vec<String> {
        let state = self.state.lock();
        let coming = state.jobs.iter().filter(|(_, job)| job.failure.is_none()).map(|(entry, _)| entry);
        state.complete.iter().chain(coming).cloned().collect()
    }

    /// An entry must be marked as in use before it is fetched.
    pub(crate) fn set_in_use(&self, entries: BTreeSet<String>) {
        let mut state = self.state.lock();
        for released in state.in_use.difference(&entries) {
            let path = self.settings.directory().join(released);
            tokio::task::spawn_blocking(move || cache_dir::touch(&path));
            if let Some(job) = state.jobs.get(released) {
                job.cancellation.cancel();
            }
        }
        state.jobs.retain(|entry, job| job.failure.is_none() || entries.contains(entry));
        state.in_use = entries;
    }

    pub(crate) async fn resolve(&self, wanted: &DownloadRequest) -> Result<String, String> {
        let resolve = async { Origin::open(wanted, &self.secrets, &self.settings).await?.resolve().await };
        let too_slow = |_| Err(FetchError::Connection("no answer within a minute".into()));
        tokio::time::timeout(RESOLVE_TIMEOUT, resolve)
            .await
            .unwrap_or_else(too_slow)
            .map_err(|error| describe(wanted, &error))
    }

    /// Starts the download if necessary, and returns its progress, or `None` once the entry is complete.
    pub(crate) async fn fetch(
        self: &Arc<Self>,
        wanted: DownloadRequest,
        revision: String,
    ) -> Result<Option<Progress>, String> {
        let entry = wanted.remote.entry(&revision);
        let was_complete = self.state.lock().complete.contains(&entry);
        let path = self.settings.directory().join(&entry);
        // Someone may have deleted it, or copied it here.
        let cache = self.clone();
        let entry_name = entry.clone();
        let layout = wanted.layout;
        let is_there = blocking(move || {
            cache.cache_dir().map(|cache_dir| cache_dir::touch(&path) && !cache_dir.lacks(&entry_name, layout))
        })
        .await
        .map_err(|error| describe(&wanted, &error))?;
        let mut state = self.state.lock();
        match state.jobs.get(&entry) {
            Some(Job { failure: None, total_bytes, done_bytes, .. }) => {
                return Ok(Some(Progress {
                    done_bytes: done_bytes.load(Ordering::Relaxed),
                    total_bytes: *total_bytes,
                }));
            }
            Some(Job { failure: Some((failure, at)), secret, .. })
                if *secret == wanted.secret && at.elapsed() < FAILURE_LIFETIME =>
            {
                return Err(failure.clone());
            }
            // A download has ended since the disk was checked, and may have been of the other layout.
            _ if !is_there && !was_complete && state.complete.contains(&entry) => return Ok(Some(Progress::default())),
            _ if is_there => {
                state.complete.insert(entry);
                return Ok(None);
            }
            _ => state.complete.remove(&entry),
        };
        let done_bytes = Arc::<AtomicU64>::default();
        let cancellation = CancellationToken::new();
        let job = Job {
            secret: wanted.secret.clone(),
            total_bytes: 0,
            done_bytes: done_bytes.clone(),
            cancellation: cancellation.clone(),
            failure: None,
        };
        state.jobs.insert(entry.clone(), job);
        let cache = self.clone();
        tokio::spawn(async move {
            let ended = cache.download(&wanted, &revision, done_bytes, cancellation).await;
            let mut state = cache.state.lock();
            match ended {
                Ok(()) => {
                    state.jobs.remove(&entry);
                    state.complete.insert(entry);
                }
                Err(FetchError::Cancelled) => {
                    state.jobs.remove(&entry);
                }
                Err(error) => {
                    if let Some(job) = state.jobs.get_mut(&entry) {
                        job.failure = Some((describe(&wanted, &error), Instant::now()));
                    }
                }
            }
        });
        Ok(Some(Progress::default()))
    }

    async fn download(
        self: &Arc<Self>,
        wanted: &DownloadRequest,
        revision: &str,
        done_bytes: Arc<AtomicU64>,
        cancellation: CancellationToken,
    ) -> Result<(), FetchError> {
        let entry = wanted.remote.entry(revision);
        let origin = Origin::open(wanted, &self.secrets, &self.settings).await?;
        let transfer =
            Transfer { origin: &origin, revision, retry_for: self.settings.retry_for, done_bytes, cancellation };
        let mut files = weights::select(&wanted.remote, transfer.unless_cancelled(origin.list(revision)).await?)?;
        let cache = self.clone();
        let entry_name = entry.clone();
        let layout = wanted.layout;
        let is_addition =
            blocking(move || cache.cache_dir().map(|cache_dir| cache_dir.lacks(&entry_name, layout))).await?;
        let left_out = weights::keep_one_layout(&mut files, layout);
        if is_addition {
            weights::keep_only(&mut files, layout);
        }
        let bytes = files.iter().map(|(_, file)| file.size).fold(0, u64::saturating_add);
        let cache = self.clone();
        let entry_name = entry.clone();
        let cache_dir = blocking(move || cache.reserve(&entry_name, bytes)).await?;
        info!(source = %wanted.remote, revision, bytes, "downloading weights");

        let partial_path = cache_dir.partial_path(&entry);
        let transfer = &transfer;
        let mut failure = None;
        let get = |(name, file): (String, weights::File)| {
            let path = partial_path.join(&name);
            async move { transfer.get(file, path).await.map_err(|error| (name, error)) }
        };
        let mut results = stream::iter(files).map(get).buffer_unordered(FILES_AT_ONCE);
        while let Some(result) = results.next().await {
            let Err((name, error)) = result else { continue };
            transfer.cancellation.cancel();
            let is_cause = !matches!(error, FetchError::Cancelled);
            failure.get_or_insert(if is_cause { FetchError::InFile { name, error: error.into() } } else { error });
        }
        if let Some(error) = failure {
            return Err(error);
        }
        blocking(
            move || if is_addition { cache_dir.complete(&entry, layout) } else { cache_dir.publish(&entry, left_out) },
        )
        .await?;
        info!(source = %wanted.remote, revision, "weights downloaded");
        Ok(())
    }

    fn cache_dir(&self) -> Result<Arc<CacheDir>, FetchError> {
        let mut opened = self.cache_dir.lock();
        match &*opened {
            Some(cache_dir) => Ok(cache_dir.clone()),
            None => Ok(opened.insert(Arc::new(CacheDir::open(self.settings.directory())?)).clone()),
        }
    }

    fn reserve(&self, entry: &str, bytes: u64) -> Result<Arc<CacheDir>, FetchError> {
        let cache_dir = self.cache_dir()?;
        let _eviction_guard = self.eviction_lock.lock();
        std::fs::create_dir_all(cache_dir.partial_path(entry))
            .map_err(FetchError::at(cache_dir.partial_path(entry)))?;
        let mut others = cache_dir.list();
        let space = cache_dir.space()?;
        let present = others.extract_if(.., |cached| cached.name == entry).map(|cached| cached.bytes).sum();

        let published = cache_dir.bytes_of(entry);
        // The lock keeps a shard from starting to use an entry between its selection and its eviction.
        let mut state = self.state.lock();
        for cached in &mut others {
            let job = state.jobs.get(&cached.name).filter(|job| job.failure.is_none());
            cached.is_in_use = job.is_some() || state.in_use.contains(&cached.name);
            cached.pending_bytes = job.map_or(0, |job| job.total_bytes.saturating_sub(cached.bytes));
        }
        for victim in plan_eviction(&others, (bytes + published, present), space, &self.settings)? {
            state.complete.remove(victim);
            cache_dir.discard(victim)?;
        }
        if let Some(job) = state.jobs.get_mut(entry) {
            job.total_bytes = bytes;
        }
        drop(state);
        cache_dir.empty_trash();
        Ok(cache_dir)
    }
}

fn describe(wanted: &DownloadRequest, error: &FetchError) -> String {
    format!("cannot download {}: {error}", wanted.remote)
}
