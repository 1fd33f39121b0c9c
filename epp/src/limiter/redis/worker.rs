//! Sends reservations and settlements to Redis in order, and decides locally while Redis is down.

use std::{
    collections::{HashMap, VecDeque},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};

use futures_util::{FutureExt, StreamExt, future::BoxFuture, stream::FuturesUnordered};
use llmgw_config::settings::{Redis, WhenDown};
use llmgw_epp_core::{
    Error,
    tenancy::{ActualUsage, QuotaRequest, Verdict},
};
use llmgw_tenancy::{Amount, Millis, ScopeId, millis};
use tokio::{
    sync::{mpsc, oneshot},
    time::{MissedTickBehavior, timeout},
};
use tracing::{info, warn};

use super::script::{Call, CallBuilder, ScriptReply};
use crate::{
    limiter::{Clock, Decision, Reservation, SharedLedger},
    redis_connection::{Connector, RedisConnection},
};

const TICK: Duration = Duration::from_millis(100);
const PROBE_INTERVAL: Millis = 500;
/// The stored offset of Redis's clock is updated only if the measured offset differs from it by more than this.
const MAX_SKEW: Millis = 200;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
/// The most renewals, and the most deferred settlements, that are sent in one tick, so that they do not delay
/// reservations.
const UPKEEP_PER_TICK: usize = 500;
/// The most settlements that may wait for Redis. Further settlements are dropped: their leases expire, and their cost
/// still reaches the controller's store as usage records.
const MAX_DEFERRED: usize = 20_000;

pub(super) enum Job {
    Reserve(Arc<QuotaRequest>, Requester),
    Settle { id: u64, used: Option<ActualUsage>, ended: Millis },
    Flush(oneshot::Sender<()>),
}

pub(super) struct Requester {
    pub(super) decision_sender: oneshot::Sender<Result<Decision, Error>>,
    pub(super) settlement: mpsc::OwnedPermit<Job>,
}

struct OpenReservation {
    quota: Arc<QuotaRequest>,
    reserved: Amount,
    /// When the lease was last written to Redis, or `None` if Redis may not have it.
    leased_at: Option<Millis>,
}

struct Settlement {
    id: u64,
    quota: Arc<QuotaRequest>,
    /// `None` if Redis's reply to the reservation was lost.
    reserved: Option<Amount>,
    used: Option<ActualUsage>,
    ended: Millis,
    is_in_ledger: bool,
}

enum Operation {
    Reserve(u64, Arc<QuotaRequest>, Requester),
    Settle(Settlement),
    Upkeep,
}

enum Completion {
    Call { step: Operation, org: ScopeId, connection_id: usize, reply: Result<ScriptReply, String> },
    Connect(Result<(Option<Millis>, RedisConnection), String>),
    Skew(Option<Millis>),
}

/// The state of the thread that makes all of the limiter's Redis calls.
pub(super) struct Worker {
    settings: Arc<Redis>,
    ledger: SharedLedger,
    clock: Clock,
    calls: CallBuilder,
    connection: Option<RedisConnection>,
    /// Counts connection attempts, so that a late failure on an old connection does not close the new connection.
    connection_id: usize,
    is_connecting: bool,
    is_down: Arc<AtomicBool>,
    has_logged_outage: bool,
    probed_at: Millis,
    /// The org whose call failed last. Probes go to its shard.
    last_failed_org: ScopeId,
    next_id: u64,
    reservations: HashMap<u64, OpenReservation>,
    deferred: VecDeque<Settlement>,
    running: FuturesUnordered<BoxFuture<'static, Completion>>,
}

impl Worker {
    pub(super) fn new(
        settings: Redis,
        ledger: SharedLedger,
        clock: Clock,
        run_id: i64,
        is_down: Arc<AtomicBool>,
    ) -> Self {
        Self {
            calls: CallBuilder::new(&settings, run_id),
            settings: Arc::new(settings),
            ledger,
            clock,
            connection: None,
            connection_id: 0,
            is_connecting: false,
            is_down,
            has_logged_outage: false,
            probed_at: 0,
            last_failed_org: 0,
            next_id: 0,
            reservations: HashMap::new(),
            deferred: VecDeque::new(),
            running: FuturesUnordered::new(),
        }
    }

    pub(super) async fn run(mut self, mut jobs: mpsc::Receiver<Job>, has_tried: oneshot::Sender<()>) {
        let mut ticks = tokio::time::interval(TICK);
        // Dropping these senders tells their receivers that no call is in flight.
        let mut idle_waiters = vec![has_tried];
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        self.connect();
        loop {
            tokio::select! {
                biased;
                Some(done) = self.running.next() => self.finish(done),
                _ = ticks.tick() => self.on_tick(),
                job = jobs.recv() => match job {
                    Some(Job::Reserve(quota, requester)) => self.reserve(quota, requester),
                    Some(Job::Settle { id, used, ended }) => self.settle(id, used, ended),
                    Some(Job::Flush(done)) => idle_waiters.push(done),
                    None => return,
                },
            }
            if self.running.is_empty() {
                idle_waiters.clear();
            }
        }
    }

    fn reserve(&mut self, quota: Arc<QuotaRequest>, requester: Requester) {
        self.next_id += 1;
        if self.connection.is_none() {
            return self.decide_locally(self.next_id, quota, requester);
        }
        let call = self.calls.reserve(self.next_id, &quota, &self.ledger.lock());
        self.send(call, quota.org, Operation::Reserve(self.next_id, quota, requester));
    }

    fn decide_locally(&mut self, id: u64, quota: Arc<QuotaRequest>, requester: Requester) {
        if self.settings.when_down == WhenDown::Refuse {
            let _ = requester.decision_sender.send(Err(Error::LimiterDown));
            return;
        }
        let verdict = self.ledger.lock().reserve(&quota);
        self.send_decision(
            id,
            OpenReservation { quota, reserved: verdict.reserved, leased_at: None },
            verdict,
            requester,
        );
    }

    /// Sends the decision to the request. If the client has disconnected, the reservation is dropped, which refunds it.
    fn send_decision(
        &mut self,
        id: u64,
        open_reservation: OpenReservation,
        verdict: Verdict,
        Requester { decision_sender, settlement }: Requester,
    ) {
        let reservation = if verdict.refusal.is_none() {
            self.reservations.insert(id, open_reservation);
            let clock = self.clock.clone();
            Some(Reservation::new(move |used| drop(settlement.send(Job::Settle { id, used, ended: clock() }))))
        } else {
            // This frees the place in the job queue before the caller learns of the refusal.
            drop(settlement);
            None
        };
        drop(decision_sender.send(Ok((verdict, reservation))));
    }

    fn settle(&mut self, id: u64, used: Option<ActualUsage>, ended: Millis) {
        let Some(OpenReservation { quota, reserved, leased_at }) = self.reservations.remove(&id) else { return };
        self.ledger.lock().release(&quota, reserved, used, ended);
        let mut settlement = Settlement { id, quota, reserved: Some(reserved), used, ended, is_in_ledger: false };
        if self.connection.is_some() {
            return self.send_settlement(settlement);
        }
        self.charge_locally(&mut settlement);
        if leased_at.is_some() {
            self.defer_settlement(settlement);
        }
    }

    /// Charges the local ledger, at most once for each settlement. The cost reaches Redis with the next reservation,
    /// which sends the ledger's spend as a lower bound.
    fn charge_locally(&self, settlement: &mut Settlement) {
        if settlement.is_in_ledger {
            return;
        }
        settlement.is_in_ledger = true;
        if let Some(used) = settlement.used {
            self.ledger.lock().charge(&settlement.quota, used.cost, settlement.ended);
        }
    }

    fn defer_settlement(&mut self, settlement: Settlement) {
        if self.deferred.len() < MAX_DEFERRED {
            self.deferred.push_back(settlement);
        }
    }

    fn send_settlement(&mut self, settlement: Settlement) {
        let call =
            self.calls.settle(settlement.id, &settlement.quota, settlement.reserved, settlement.used, settlement.ended);
        self.send(call, settlement.quota.org, Operation::Settle(settlement));
    }

    fn send(&self, call: Call, org: ScopeId, step: Operation) {
        let Some(mut connection) = self.connection.clone() else { return };
        let time_limit = self.settings.timeout;
        let connection_id = self.connection_id;
        let made = async move {
            Completion::Call {
                reply: with_timeout(time_limit, call.make(&mut connection)).await,
                step,
                org,
                connection_id,
            }
        };
        self.running.push(made.boxed());
    }

    fn finish(&mut self, done: Completion) {
        let (step, reply) = match done {
            Completion::Connect(result) => return self.connected(result),
            Completion::Skew(skew) => return self.correct_clock(skew),
            Completion::Call { step, org, connection_id, reply } => {
                if let Err(error) = &reply
                    && connection_id == self.connection_id
                    && self.connection.is_some()
                {
                    self.last_failed_org = org;
                    self.mark_down(error);
                }
                (step, reply.ok())
            }
        };
        let now = (self.clock)();
        match (step, reply) {
            (Operation::Reserve(id, quota, requester), Some(reply)) => {
                let verdict = reply.verdict();
                reply.update_ledger(&quota, &mut self.ledger.lock(), now);
                if verdict.refusal.is_none() {
                    self.ledger.lock().hold(&quota, verdict.reserved);
                }
                self.send_decision(
                    id,
                    OpenReservation { quota, reserved: verdict.reserved, leased_at: Some(now) },
                    verdict,
                    requester,
                );
            }
            (Operation::Reserve(id, quota, requester), None) => {
                // Redis may have created the lease anyway, or may still do so. The local decision therefore gets a new
                // id.
                self.defer_settlement(Settlement {
                    id,
                    quota: quota.clone(),
                    reserved: None,
                    used: None,
                    ended: now,
                    is_in_ledger: true,
                });
                self.next_id += 1;
                self.decide_locally(self.next_id, quota, requester);
            }
            (Operation::Settle(mut settlement), Some(reply)) => {
                if !reply.is_waived_or_charged {
                    self.charge_locally(&mut settlement);
                }
                reply.update_ledger(&settlement.quota, &mut self.ledger.lock(), now);
            }
            (Operation::Settle(mut settlement), None) => {
                self.charge_locally(&mut settlement);
                self.defer_settlement(settlement);
            }
            (Operation::Upkeep, _) => {}
        }
    }

    fn on_tick(&mut self) {
        let now = (self.clock)();
        if (now - self.probed_at).abs() >= PROBE_INTERVAL && !self.is_connecting {
            self.probed_at = now;
            match self.connection.clone() {
                Some(connection) => {
                    self.send(self.calls.probe(self.last_failed_org), self.last_failed_org, Operation::Upkeep);
                    self.running.push(skew_of(connection, self.settings.timeout).map(Completion::Skew).boxed());
                }
                None => self.connect(),
            }
        }
        if self.connection.is_none() {
            return;
        }
        for settlement in Vec::from_iter(self.deferred.drain(..self.deferred.len().min(UPKEEP_PER_TICK))) {
            self.send_settlement(settlement);
        }
        // The difference is absolute because the clock may have stepped back.
        let is_due = |leased_at: Millis| (now - leased_at).abs() >= millis(self.settings.lease_ttl) / 3;
        let renewals =
            self.reservations.iter_mut().filter(|(_, open_reservation)| open_reservation.leased_at.is_none_or(is_due));
        let renewals = renewals.take(UPKEEP_PER_TICK).map(|(id, open_reservation)| {
            open_reservation.leased_at = Some(now);
            (self.calls.renew(*id, &open_reservation.quota, open_reservation.reserved, now), open_reservation.quota.org)
        });
        for (call, org) in Vec::from_iter(renewals) {
            self.send(call, org, Operation::Upkeep);
        }
    }

    fn connect(&mut self) {
        self.is_connecting = true;
        self.connection_id += 1;
        let settings = self.settings.clone();
        let attempt = self.connection_id;
        let probe = self.calls.probe(self.last_failed_org);
        let connect = async move {
            let connector = Connector::read(&settings).await.map_err(|error| error.to_string())?;
            let mut connection = with_timeout(CONNECT_TIMEOUT, connector.connect(attempt)).await?;
            // The first call loads the script, and the second shows whether Redis is fast enough to be used.
            with_timeout(CONNECT_TIMEOUT, probe.make(&mut connection)).await?;
            with_timeout(settings.timeout, probe.make(&mut connection)).await?;
            Ok((skew_of(connection.clone(), settings.timeout).await, connection))
        };
        self.running.push(connect.map(Completion::Connect).boxed());
    }

    fn connected(&mut self, result: Result<(Option<Millis>, RedisConnection), String>) {
        self.is_connecting = false;
        self.probed_at = (self.clock)();
        match result {
            Ok((skew, connection)) => {
                self.correct_clock(skew);
                info!("limits are shared through Redis");
                self.connection = Some(connection);
                self.has_logged_outage = false;
                // Redis may have lost the leases, so all of them are due for renewal.
                for open_reservation in self.reservations.values_mut() {
                    if open_reservation.leased_at.is_some() {
                        open_reservation.leased_at = Some(0);
                    }
                }
                self.on_tick();
                self.is_down.store(false, Ordering::Relaxed);
            }
            Err(error) => self.mark_down(&error),
        }
    }

    fn correct_clock(&mut self, skew: Option<Millis>) {
        if let Some(skew) = skew
            && (skew - self.calls.skew).abs() > MAX_SKEW
        {
            self.calls.skew = skew;
        }
    }

    fn mark_down(&mut self, error: &str) {
        self.connection = None;
        self.is_down.store(true, Ordering::Relaxed);
        if self.has_logged_outage {
            return;
        }
        self.has_logged_outage = true;
        match self.settings.when_down {
            WhenDown::Share => warn!(error, "Redis is down; enforcing this picker's share of each limit"),
            WhenDown::Refuse => warn!(error, "Redis is down; refusing requests that have limits"),
        }
    }
}

async fn with_timeout<T>(time_limit: Duration, call: impl Future<Output = redis::RedisResult<T>>) -> Result<T, String> {
    let result = timeout(time_limit, call).await.map_err(|_| format!("no answer within {time_limit:?}"))?;
    result.map_err(|error| error.to_string())
}

/// Returns Redis's clock minus this machine's.
async fn skew_of(mut connection: RedisConnection, time_limit: Duration) -> Option<Millis> {
    let asked = Instant::now();
    let time = redis::cmd("TIME");
    let [seconds, micros]: [Millis; 2] = with_timeout(time_limit, connection.query(&time)).await.ok()?;
    (asked.elapsed() < TICK).then(|| seconds * 1000 + micros / 1000 - crate::wall_clock())
}
