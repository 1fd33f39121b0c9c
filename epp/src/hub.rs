//! The state that the picker's tasks share. All access to the dispatcher goes through [`Hub::dispatch`].

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, SystemTime},
};

use llmgw_config::Settings;
use llmgw_epp_core::{
    Error, Time,
    dispatch::{self, DispatchTrace, Event, Grant, OpenRequestId, Outcome, ReplicaId, Ticket},
    request::Caller,
    response::Usage,
};
use parking_lot::Mutex;
use tokio::{
    sync::{Notify, oneshot, watch},
    time::Instant,
};
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use tracing::{info, warn};

use crate::{
    access_log::AccessLog,
    adapter_load::AdapterLocks,
    canary::Canaries,
    engine_call::Upstreams,
    engine_client::EngineClient,
    explain::History,
    exports::Exports,
    insight::Insight,
    metrics::Metrics,
    pipeline::{Mode, Takeovers, TokenizeLimiter},
    relay_memory::RelayMemory,
    routes::LatestRoutes,
    tenancy::Tenancy,
    traces::Tracer,
};

/// The longest that a request waits for a probe which it has asked for.
const PROBE_WAIT_TIMEOUT: Duration = Duration::from_secs(1);

pub(crate) type Decision = (Result<Grant, Error>, DispatchTrace);
pub(crate) type Waker = oneshot::Sender<Decision>;
pub(crate) type Dispatcher = dispatch::Dispatcher<Waker>;

/// The state that all of a picker's requests and background tasks share.
pub(crate) struct Hub {
    pub(crate) settings: Arc<Settings>,
    pub(crate) mode: Mode,
    /// Set when auth is on.
    pub(crate) tenancy: Option<Arc<Tenancy>>,
    pub(crate) clock: Clock,
    pub(crate) metrics: Metrics,
    /// Set when tracing is on.
    pub(crate) tracer: Option<Tracer>,
    pub(crate) exports: Exports,
    /// The client for the picker's own calls, such as probes, tokenization and adapter loads.
    pub(crate) engines: EngineClient,
    pub(crate) upstreams: Box<dyn Upstreams>,
    pub(crate) access_log: AccessLog,
    pub(crate) takeovers: Takeovers,
    pub(crate) ready: watch::Sender<bool>,
    /// Closed when the drain begins.
    pub(crate) open_requests: TaskTracker,
    /// Requests that have ended, but whose bill is waiting for Envoy's access log or a scrape of the engine's metrics.
    pub(crate) unsettled: TaskTracker,
    /// Cancelled to end the open requests when the drain runs out of time.
    pub(crate) interrupt: Mutex<CancellationToken>,
    /// The gateway's name for its reports. It is cleared once the picker has drained.
    pub(crate) serving_as: Mutex<String>,
    /// Wakes a replica's prober before its next scheduled probe.
    pub(crate) probers: Mutex<HashMap<ReplicaId, Arc<Notify>>>,
    /// Notified when any probe has ended.
    pub(crate) probe_ended: Notify,
    pub(crate) canaries: Canaries,
    /// Wakes the task that tells the controller which teams use which caches.
    pub(crate) cache_used: Notify,
    pub(crate) routes: watch::Sender<LatestRoutes>,
    /// Set once an attempt to watch the controller has failed.
    pub(crate) has_missed_controller: watch::Sender<bool>,
    pub(crate) history: History,
    pub(crate) insight: Insight,
    pub(crate) relay_memory: Arc<RelayMemory>,
    pub(crate) adapter_locks: AdapterLocks,
    pub(crate) tokenizing: TokenizeLimiter,
    /// Wakes the task that reports load and replica health to the controller.
    pub(crate) report_due: Notify,
    /// The epoch and the generation of the routes in use.
    pub(crate) applied: Mutex<(u64, u64)>,
    /// The band names from the settings, shared by request logs.
    pub(crate) bands: Vec<Arc<str>>,
    core: Mutex<DispatcherState>,
    wakeup_changed: Notify,
}

struct DispatcherState {
    dispatcher: Dispatcher,
    wakeup_at: Option<Time>,
}

impl Hub {
    pub(crate) fn new(
        settings: Arc<Settings>,
        mode: Mode,
        tenancy: Option<Arc<Tenancy>>,
        tracer: Option<Tracer>,
        exports: Exports,
        engines: EngineClient,
        upstreams: Box<dyn Upstreams>,
    ) -> Self {
        let clock = Clock::start();
        let seed = clock.started.subsec_nanos().into();
        Self {
            core: Mutex::new(DispatcherState { dispatcher: Dispatcher::new(settings.clone(), seed), wakeup_at: None }),
            history: History::new(settings.routing.explain_history),
            bands: settings.admission.bands.iter().map(|band| band.name.as_str().into()).collect(),
            metrics: Metrics::new(&settings),
            relay_memory: RelayMemory::new(settings.relay.max_total_bytes.0),
            tokenizing: TokenizeLimiter::new(settings.routing.prefix.precise.max_tokenizing),
            settings,
            mode,
            tenancy,
            clock,
            tracer,
            exports,
            engines,
            upstreams,
            access_log: AccessLog::default(),
            takeovers: Takeovers::default(),
            insight: Insight::default(),
            adapter_locks: AdapterLocks::default(),
            ready: watch::Sender::new(false),
            open_requests: TaskTracker::new(),
            unsettled: TaskTracker::new(),
            interrupt: Mutex::default(),
            serving_as: Mutex::default(),
            probers: Mutex::default(),
            probe_ended: Notify::new(),
            canaries: Canaries::default(),
            cache_used: Notify::new(),
            routes: watch::Sender::default(),
            has_missed_controller: watch::Sender::new(false),
            report_due: Notify::new(),
            applied: Mutex::default(),
            wakeup_changed: Notify::new(),
        }
    }

    pub(crate) fn mark_controller_unreachable(&self) {
        self.has_missed_controller.send_if_modified(|has_missed| !std::mem::replace(has_missed, true));
    }

    pub(crate) fn refresh_readiness(&self) {
        let has_keys = self.tenancy.as_ref().is_none_or(|tenancy| tenancy.keys().is_some());
        let has_routes = self.core.lock().dispatcher.has_routes();
        self.ready.send_modify(|ready| *ready = has_keys && has_routes && !self.open_requests.is_closed());
    }

    /// Runs `action` under the lock, and then acts on the events that it caused.
    pub(crate) fn dispatch<T>(&self, action: impl FnOnce(&mut Dispatcher, Time) -> T) -> T {
        let mut core = self.core.lock();
        let result = action(&mut core.dispatcher, self.clock.now());
        if let Some(wakeup) =
            core.dispatcher.next_wakeup().filter(|at| core.wakeup_at.is_none_or(|wakeup_at| *at < wakeup_at))
        {
            core.wakeup_at = Some(wakeup);
            self.wakeup_changed.notify_one();
        }
        let events = core.dispatcher.take_events();
        drop(core);
        for event in events {
            self.handle_event(event);
        }
        result
    }

    /// Waits up to [`PROBE_WAIT_TIMEOUT`] while `is_awaited` says that a probe is still to come.
    pub(crate) async fn await_probes(&self, is_awaited: impl Fn(&mut Dispatcher, Time) -> bool) {
        let deadline = Instant::now() + PROBE_WAIT_TIMEOUT;
        loop {
            let probe_ended = self.probe_ended.notified();
            if !self.dispatch(&is_awaited) || tokio::time::timeout_at(deadline, probe_ended).await.is_err() {
                return;
            }
        }
    }

    fn handle_event(&self, event: Event<Waker>) {
        match event {
            // If the client has disconnected meanwhile, dropping the request's `Lease` undoes the decision.
            Event::Decided(waker, decision, trace) => drop(waker.send((decision, trace))),
            Event::ReportDue => self.report_due.notify_one(),
            Event::ProbeWanted(id) => {
                if let Some(prober) = self.probers.lock().get(&id) {
                    prober.notify_one();
                }
            }
            Event::CanaryWanted(canary) => self.canaries.add(canary),
            Event::CacheUsed => self.cache_used.notify_one(),
            Event::HealthChanged(replica, ejection_reason) => {
                match ejection_reason {
                    Some(reason) => warn!(replica = &*replica.name, reason, "replica ejected"),
                    None => info!(replica = &*replica.name, "replica is back"),
                }
                self.report_due.notify_one();
            }
        }
    }

    /// Calls the dispatcher at the times that it asks for.
    pub(crate) async fn run_timer(self: Arc<Self>) {
        loop {
            let wakeup_at = self.core.lock().wakeup_at;
            let Some(wakeup_at) = wakeup_at else {
                self.wakeup_changed.notified().await;
                continue;
            };
            if tokio::time::timeout_at(self.clock.instant(wakeup_at), self.wakeup_changed.notified()).await.is_err() {
                self.core.lock().wakeup_at = None;
                self.dispatch(Dispatcher::tick);
            }
        }
    }
}

/// Wall-clock time at start, advanced by the monotonic clock.
#[derive(Clone, Copy)]
pub(crate) struct Clock {
    pub(crate) started: Time,
    origin: Instant,
}

impl Clock {
    fn start() -> Self {
        Self { started: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default(), origin: Instant::now() }
    }

    pub(crate) fn now(&self) -> Time {
        self.started + self.origin.elapsed()
    }

    pub(crate) fn instant(&self, time: Time) -> Instant {
        self.origin + time.saturating_sub(self.started)
    }
}

/// A request's place in a queue or on a replica. Dropping it tells the dispatcher that the request has finished.
pub(crate) struct Lease {
    hub: Arc<Hub>,
    pub(crate) ticket: Ticket,
    pub(crate) outcome: Outcome,
    pub(crate) usage: Usage,
    pub(crate) is_queued: bool,
}

impl Lease {
    pub(crate) fn new(hub: Arc<Hub>, ticket: Ticket) -> Self {
        Self { hub, ticket, outcome: Outcome::NoVerdict, usage: Usage::default(), is_queued: true }
    }

    /// Returns the dispatcher's trace of the request, if the request is still queued.
    pub(crate) fn place_in_queue(&self) -> Option<DispatchTrace> {
        if !self.is_queued {
            return None;
        }
        self.hub.dispatch(|dispatcher, now| dispatcher.trace(self.ticket, now))
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.hub.dispatch(|dispatcher, now| dispatcher.finish(self.ticket, self.outcome, self.usage, now));
    }
}

/// Counts a request against `limits.maxConcurrentRequests`, and its body against `limits.maxQueuedBytes`, until it is
/// dropped.
pub(crate) struct OpenRequest {
    hub: Arc<Hub>,
    pub(crate) open_request_id: OpenRequestId,
}

impl OpenRequest {
    /// Also returns a receiver that completes if another request displaces this one during its upload.
    pub(crate) fn begin(hub: Arc<Hub>, caller: &Caller) -> Result<(Self, oneshot::Receiver<Decision>), Error> {
        let (waker, displaced) = oneshot::channel();
        let open_request_id = hub.dispatch(|dispatcher, now| dispatcher.open(caller, waker, now))?;
        Ok((Self { hub, open_request_id }, displaced))
    }

    pub(crate) fn hold_bytes(&self, count: usize, is_last: bool) -> Result<(), Error> {
        self.hub.dispatch(|dispatcher, now| dispatcher.hold_bytes(self.open_request_id, count, is_last, now))
    }
}

impl Drop for OpenRequest {
    fn drop(&mut self) {
        self.hub.dispatch(|dispatcher, _| dispatcher.close(self.open_request_id));
    }
}
