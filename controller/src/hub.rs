//! The state that the controller's tasks share, and the fleet's reconcile loop.

use std::{
    collections::BTreeMap,
    io,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, AtomicU64, Ordering},
    },
    time::{Duration, Instant, SystemTime},
};

use llmgw_config::Settings;
use llmgw_controller_core::{Checkpoint, Event, Fleet};
use llmgw_fleet::Time;
use parking_lot::Mutex;
use prometheus_client::metrics::gauge::Gauge;
use tokio::{
    sync::{Notify, broadcast, mpsc, oneshot, watch},
    task::spawn_blocking,
    time::timeout,
};
use tracing::{error, info, warn};

use crate::{
    oidc::Provider,
    passwords::Passwords,
    seed::random_seed,
    state::{
        agent_streams::AgentStreams, budgets::Budgets, console::Console, insight::Insight, publisher::Publisher,
        task_failures::TaskFailures, tenants::TenantRegistry,
    },
    state_file::StateFile,
    store::Store,
};

/// The longest wait between reconcile passes, so that deadlines are noticed.
const TICK: Duration = Duration::from_millis(500);
/// The shortest wait between passes, so that one pass handles a burst of changes.
const MIN_PAUSE: Duration = Duration::from_millis(20);

const EVENTS_BUFFERED: usize = 4096;

/// Where the fleet's checkpoint is saved for the next controller.
pub(crate) enum StateBackend {
    /// A file, which is written before the commands of each pass are sent.
    File(Arc<StateFile>),
    /// The Kubernetes API server, which another task writes to. The channel asks that task for a flush.
    Mirror(mpsc::Sender<oneshot::Sender<io::Result<()>>>),
}

/// The controller's shared state: the fleet, the tenant registry, and the state of each feature.
pub(crate) struct Hub {
    pub(crate) settings: Arc<Settings>,
    pub(crate) epoch: u64,
    pub(crate) tenants: TenantRegistry,
    pub(crate) publisher: Publisher,
    pub(crate) insight: Insight,
    pub(crate) console: Console,
    pub(crate) passwords: Passwords,
    /// Set if people sign in through OpenID Connect.
    pub(crate) provider: Option<Provider>,
    pub(crate) budgets: Budgets,
    pub(crate) task_failures: TaskFailures,
    /// By issuer. Notifying one fetches that issuer's keys before the refresh is due.
    pub(crate) issuer_refresh: BTreeMap<String, Notify>,
    /// Lock order: `fleet` first, then this.
    pub(crate) agent_streams: Mutex<AgentStreams>,
    pub(crate) cannot_save: AtomicBool,
    /// The gauge from [`crate::Source::validity`], if the source has one.
    pub(crate) resources_valid: OnceLock<Gauge>,
    /// Signalled after each pass that saw a change or produced events.
    pub(crate) passes: watch::Sender<()>,
    pub(crate) events: broadcast::Sender<Event>,
    fleet: Mutex<Fleet>,
    backend: StateBackend,
    /// The checkpoint that is in the state file. The lock is held while the file is written.
    saved: tokio::sync::Mutex<Option<Arc<Checkpoint>>>,
    reconcile_needed: Notify,
    reroute_needed: Notify,
    next_id: AtomicU64,
    /// The wall clock is read only at the start, so that [`Self::now`] never steps back.
    start_time: Time,
    started_at: Instant,
}

impl Hub {
    pub(crate) fn new(
        settings: Arc<Settings>,
        store: Store,
        backend: StateBackend,
        fleet: impl FnOnce([u8; 32], Time) -> Fleet,
    ) -> io::Result<Arc<Self>> {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let fleet = fleet(random_seed()?, now);
        Ok(Arc::new(Self {
            tenants: TenantRegistry::new(store, settings.clone()),
            provider: Provider::new(&settings.console, random_seed()?),
            issuer_refresh: settings.auth.issuers.keys().map(|name| (name.clone(), Notify::new())).collect(),
            budgets: Budgets::default(),
            task_failures: TaskFailures::default(),
            settings,
            epoch: fleet.epoch(),
            publisher: Publisher::new(fleet.epoch()),
            insight: Insight::new(now),
            console: Console::new(xxhash_rust::xxh3::xxh3_64(&random_seed()?)),
            passwords: Passwords::default(),
            agent_streams: Mutex::default(),
            cannot_save: AtomicBool::new(false),
            resources_valid: OnceLock::new(),
            fleet: Mutex::new(fleet),
            passes: watch::Sender::new(()),
            events: broadcast::Sender::new(EVENTS_BUFFERED),
            backend,
            saved: tokio::sync::Mutex::default(),
            reconcile_needed: Notify::new(),
            reroute_needed: Notify::new(),
            next_id: AtomicU64::new(0),
            start_time: now,
            started_at: Instant::now(),
        }))
    }

    pub(crate) fn read<T>(&self, look: impl FnOnce(&Fleet, Time) -> T) -> T {
        look(&self.fleet.lock(), self.now())
    }

    /// Changes the fleet, and schedules a reconcile pass.
    pub(crate) fn change<T>(&self, change: impl FnOnce(&mut Fleet, Time) -> T) -> T {
        self.reconcile_needed.notify_one();
        change(&mut self.fleet.lock(), self.now())
    }

    /// Applies a report from an agent or a picker. If `change` returns true, schedules new routes and a pass.
    pub(crate) fn apply_report(&self, change: impl FnOnce(&mut Fleet, Time) -> bool) {
        if change(&mut self.fleet.lock(), self.now()) {
            self.reconcile_needed.notify_one();
            self.reroute_needed.notify_one();
        }
    }

    /// Returns a unique id for a stream or a request.
    pub(crate) fn new_id(&self) -> u64 {
        self.next_id.fetch_add(1, Ordering::Relaxed)
    }

    pub(crate) fn now(&self) -> Time {
        self.start_time + self.started_at.elapsed()
    }

    pub(crate) async fn keep_reconciling(&self) {
        tokio::join!(self.reconcile_loop(), self.reroute_loop());
    }

    /// Publishes new routes between reconcile passes, so that pickers learn at once of a ready or failed replica.
    async fn reroute_loop(&self) {
        loop {
            self.reroute_needed.notified().await;
            let began = Instant::now();
            self.fleet.lock().reroute(self.now());
            self.publish();
            tokio::time::sleep(began.elapsed() * 10).await;
        }
    }

    async fn reconcile_loop(&self) {
        let mut has_changed = true;
        let mut was_catching_up = true;
        loop {
            let began = Instant::now();
            let misses_gateways = !self.tenants.gateways.disconnected().is_empty();
            let events = {
                let mut fleet = self.fleet.lock();
                if misses_gateways {
                    fleet.expect_pickers();
                }
                fleet.reconcile(self.now());
                has_changed |= fleet.review_health(self.now());
                has_changed |= was_catching_up;
                was_catching_up = fleet.is_catching_up(self.now());
                fleet.take_events()
            };
            // In a large fleet a pass is slow, so the pause grows with it to leave the lock free for the gRPC streams.
            let pause = MIN_PAUSE.max(began.elapsed() * 2);
            // A pass that has produced events may have left work for the next one.
            if !events.is_empty() {
                self.reconcile_needed.notify_one();
            }
            if has_changed || !events.is_empty() {
                self.passes.send_replace(());
            }
            for event in events {
                log(&event);
                let _ = self.events.send(event);
            }
            // A failed write does not stop the fleet, since agents would report nearly all of the checkpoint to the
            // next controller.
            if let StateBackend::File(state_file) = &self.backend {
                let _ = self.write(state_file).await;
            }
            self.publish_and_send_commands();
            tokio::time::sleep(pause).await;
            has_changed = timeout(TICK, self.reconcile_needed.notified()).await.is_ok();
        }
    }

    fn publish(&self) {
        if let Some((generation, routes)) = self.fleet.lock().routes() {
            self.publisher.publish(generation, routes);
        }
    }

    fn publish_and_send_commands(&self) {
        self.publish();
        let mut fleet = self.fleet.lock();
        let mut agent_streams = self.agent_streams.lock();
        for (node, command) in fleet.take_commands() {
            agent_streams.command(&node, command);
        }
    }

    /// Returns once the current checkpoint is durable.
    pub(crate) async fn save(&self) -> io::Result<()> {
        let flushes = match &self.backend {
            StateBackend::File(state_file) => return self.write(state_file).await,
            StateBackend::Mirror(flushes) => flushes,
        };
        let (done, result) = oneshot::channel();
        flushes.try_send(done).map_err(|_| io::Error::other("too many changes are waiting"))?;
        result.await.map_err(io::Error::other)?
    }

    async fn write(&self, state_file: &Arc<StateFile>) -> io::Result<()> {
        let mut saved = self.saved.lock().await;
        let Some(checkpoint) =
            self.read(|fleet, _| fleet.checkpoint()).filter(|checkpoint| saved.as_deref() != Some(checkpoint))
        else {
            return Ok(());
        };
        let state_file = state_file.clone();
        let checkpoint = Arc::new(checkpoint);
        let result = spawn_blocking(move || state_file.save(&checkpoint).map(|()| checkpoint)).await?;
        let was_failing = self.cannot_save.swap(result.is_err(), Ordering::Relaxed);
        if !was_failing && let Err(error) = &result {
            error!(%error, "the controller's state cannot be saved");
        }
        *saved = Some(result?);
        Ok(())
    }
}

fn log(Event { what, is_warning, subject, detail }: &Event) {
    let subject = subject.name();
    let detail = Some(detail).filter(|detail| !detail.is_empty());
    if *is_warning { warn!(subject, detail, "{what}") } else { info!(subject, detail, "{what}") }
}
