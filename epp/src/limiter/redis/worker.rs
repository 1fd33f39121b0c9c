//! Sends every step to Redis in the order in which it was asked for, and decides alone while Redis is down.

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
    tenancy::{Claim, Used, Verdict},
};
use llmgw_tenancy::{Amount, Millis, ScopeId, millis};
use tokio::{
    sync::{mpsc, oneshot},
    time::{MissedTickBehavior, timeout},
};
use tracing::{info, warn};

use super::script::{Call, Calls, Reply};
use crate::{
    limiter::{Clock, Decision, Reservation, SharedLedger},
    redis_link::{Connector, Link},
};

const TICK: Duration = Duration::from_millis(100);
const PROBE_INTERVAL: Millis = 500;
/// Clocks that differ by less are left alone.
const MAX_SKEW: Millis = 200;
const CONNECT_PATIENCE: Duration = Duration::from_secs(3);
/// Renewals and late settlements go out no faster than this in a tick, so that they do not hold up reservations.
const UPKEEP_PER_TICK: usize = 500;
/// Further ones are forgotten. Their leases expire, and the store has their cost.
const MAX_OWED: usize = 20_000;

pub(super) enum Job {
    Reserve(Arc<Claim>, Asker),
    Settle { id: u64, used: Option<Used>, ended: Millis },
    Flush(oneshot::Sender<()>),
}

pub(super) struct Asker {
    pub(super) answer: oneshot::Sender<Result<Decision, Error>>,
    pub(super) settlement: mpsc::OwnedPermit<Job>,
}

struct Hold {
    claim: Arc<Claim>,
    reserved: Amount,
    /// `None` if Redis may not have it.
    leased_at: Option<Millis>,
}

struct Settlement {
    id: u64,
    claim: Arc<Claim>,
    /// `None` if Redis's answer to the reservation was lost.
    reserved: Option<Amount>,
    used: Option<Used>,
    ended: Millis,
    is_in_ledger: bool,
}

enum Step {
    Reserve(u64, Arc<Claim>, Asker),
    Settle(Settlement),
    Upkeep,
}

enum Done {
    Call { step: Step, org: ScopeId, connection: usize, reply: Result<Reply, String> },
    Connect(Result<(Option<Millis>, Link), String>),
    Skew(Option<Millis>),
}

pub(super) struct Worker {
    settings: Arc<Redis>,
    ledger: SharedLedger,
    clock: Clock,
    calls: Calls,
    link: Option<Link>,
    /// Counts attempts, so that a late failure on an old connection does not end a new one.
    connection: usize,
    is_connecting: bool,
    is_down: Arc<AtomicBool>,
    has_complained: bool,
    probed_at: Millis,
    /// Whose call failed last.
    suspect: ScopeId,
    next_id: u64,
    holds: HashMap<u64, Hold>,
    owed: VecDeque<Settlement>,
    running: FuturesUnordered<BoxFuture<'static, Done>>,
}

impl Worker {
    pub(super) fn new(
        settings: Redis,
        ledger: SharedLedger,
        clock: Clock,
        writer: i64,
        is_down: Arc<AtomicBool>,
    ) -> Self {
        Self {
            calls: Calls::new(&settings, writer),
            settings: Arc::new(settings),
            ledger,
            clock,
            link: None,
            connection: 0,
            is_connecting: false,
            is_down,
            has_complained: false,
            probed_at: 0,
            suspect: 0,
            next_id: 0,
            holds: HashMap::new(),
            owed: VecDeque::new(),
            running: FuturesUnordered::new(),
        }
    }

    pub(super) async fn run(mut self, mut jobs: mpsc::Receiver<Job>, has_tried: oneshot::Sender<()>) {
        let (mut ticks, mut awaiting_quiet) = (tokio::time::interval(TICK), vec![has_tried]);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        self.connect();
        loop {
            tokio::select! {
                biased;
                Some(done) = self.running.next() => self.finish(done),
                _ = ticks.tick() => self.keep_up(),
                job = jobs.recv() => match job {
                    Some(Job::Reserve(claim, asker)) => self.reserve(claim, asker),
                    Some(Job::Settle { id, used, ended }) => self.settle(id, used, ended),
                    Some(Job::Flush(done)) => awaiting_quiet.push(done),
                    None => return,
                },
            }
            if self.running.is_empty() {
                awaiting_quiet.clear();
            }
        }
    }

    fn reserve(&mut self, claim: Arc<Claim>, asker: Asker) {
        self.next_id += 1;
        if self.link.is_none() {
            return self.decide_alone(self.next_id, claim, asker);
        }
        let call = self.calls.reserve(self.next_id, &claim, &self.ledger.lock());
        self.send(call, claim.org, Step::Reserve(self.next_id, claim, asker));
    }

    fn decide_alone(&mut self, id: u64, claim: Arc<Claim>, asker: Asker) {
        if self.settings.when_down == WhenDown::Refuse {
            return drop(asker.answer.send(Err(Error::LimiterDown)));
        }
        let verdict = self.ledger.lock().reserve(&claim);
        self.answer(id, Hold { claim, reserved: verdict.reserved, leased_at: None }, verdict, asker);
    }

    /// If the client has gone meanwhile, the reservation is dropped and so refunds itself.
    fn answer(&mut self, id: u64, hold: Hold, verdict: Verdict, Asker { answer, settlement }: Asker) {
        let reservation = verdict.refusal.is_none().then(|| {
            self.holds.insert(id, hold);
            let clock = self.clock.clone();
            Reservation::new(move |used| drop(settlement.send(Job::Settle { id, used, ended: clock() })))
        });
        drop(answer.send(Ok((verdict, reservation))));
    }

    fn settle(&mut self, id: u64, used: Option<Used>, ended: Millis) {
        let Some(Hold { claim, reserved, leased_at }) = self.holds.remove(&id) else { return };
        self.ledger.lock().release(&claim, reserved, used, ended);
        let mut settlement = Settlement { id, claim, reserved: Some(reserved), used, ended, is_in_ledger: false };
        if self.link.is_some() {
            return self.send_settlement(settlement);
        }
        self.charge_here(&mut settlement);
        if leased_at.is_some() {
            self.owe(settlement);
        }
    }

    /// From the ledger it reaches Redis as the floor of the next reservation.
    fn charge_here(&self, settlement: &mut Settlement) {
        if let (false, Some(used)) = (std::mem::replace(&mut settlement.is_in_ledger, true), settlement.used) {
            self.ledger.lock().charge(&settlement.claim, used.cost, settlement.ended);
        }
    }

    fn owe(&mut self, settlement: Settlement) {
        self.owed.extend((self.owed.len() < MAX_OWED).then_some(settlement));
    }

    fn send_settlement(&mut self, settlement: Settlement) {
        let call =
            self.calls.settle(settlement.id, &settlement.claim, settlement.reserved, settlement.used, settlement.ended);
        self.send(call, settlement.claim.org, Step::Settle(settlement));
    }

    fn send(&self, call: Call, org: ScopeId, step: Step) {
        let Some(mut link) = self.link.clone() else { return };
        let (patience, connection) = (self.settings.timeout, self.connection);
        let made =
            async move { Done::Call { reply: within(patience, call.make(&mut link)).await, step, org, connection } };
        self.running.push(made.boxed());
    }

    fn finish(&mut self, done: Done) {
        let (step, reply) = match done {
            Done::Connect(result) => return self.connected(result),
            Done::Skew(skew) => return self.correct_clock(skew),
            Done::Call { step, org, connection, reply } => {
                if let Some(error) =
                    reply.as_ref().err().filter(|_| connection == self.connection && self.link.is_some())
                {
                    self.suspect = org;
                    self.go_down(error);
                }
                (step, reply.ok())
            }
        };
        let now = (self.clock)();
        match (step, reply) {
            (Step::Reserve(id, claim, asker), Some(reply)) => {
                let verdict = reply.verdict();
                reply.teach(&claim, &mut self.ledger.lock(), now);
                if verdict.refusal.is_none() {
                    self.ledger.lock().hold(&claim, verdict.reserved);
                }
                self.answer(id, Hold { claim, reserved: verdict.reserved, leased_at: Some(now) }, verdict, asker);
            }
            (Step::Reserve(id, claim, asker), None) => {
                // Redis may have made the lease all the same, or may yet. What goes on here does so under a new id.
                self.owe(Settlement {
                    id,
                    claim: claim.clone(),
                    reserved: None,
                    used: None,
                    ended: now,
                    is_in_ledger: true,
                });
                self.next_id += 1;
                self.decide_alone(self.next_id, claim, asker);
            }
            (Step::Settle(mut settlement), Some(reply)) => {
                if !reply.flag {
                    self.charge_here(&mut settlement);
                }
                reply.teach(&settlement.claim, &mut self.ledger.lock(), now);
            }
            (Step::Settle(mut settlement), None) => {
                self.charge_here(&mut settlement);
                self.owe(settlement);
            }
            (Step::Upkeep, _) => {}
        }
    }

    fn keep_up(&mut self) {
        let now = (self.clock)();
        if (now - self.probed_at).abs() >= PROBE_INTERVAL && !self.is_connecting {
            self.probed_at = now;
            match self.link.clone() {
                Some(link) => {
                    self.send(self.calls.probe(self.suspect), self.suspect, Step::Upkeep);
                    self.running.push(skew_of(link, self.settings.timeout).map(Done::Skew).boxed());
                }
                None => self.connect(),
            }
        }
        if self.link.is_none() {
            return;
        }
        for settlement in Vec::from_iter(self.owed.drain(..self.owed.len().min(UPKEEP_PER_TICK))) {
            self.send_settlement(settlement);
        }
        // A clock may also have stepped back.
        let is_due = |leased_at: Millis| (now - leased_at).abs() >= millis(self.settings.lease_ttl) / 3;
        let renewals = self.holds.iter_mut().filter(|(_, hold)| hold.leased_at.is_none_or(is_due));
        let renewals = renewals.take(UPKEEP_PER_TICK).map(|(id, hold)| {
            hold.leased_at = Some(now);
            (self.calls.renew(*id, &hold.claim, hold.reserved, now), hold.claim.org)
        });
        for (call, org) in Vec::from_iter(renewals) {
            self.send(call, org, Step::Upkeep);
        }
    }

    fn connect(&mut self) {
        (self.is_connecting, self.connection) = (true, self.connection + 1);
        let (settings, attempt) = (self.settings.clone(), self.connection);
        let probe = self.calls.probe(self.suspect);
        let connect = async move {
            let connector = Connector::read(&settings).await.map_err(|error| error.to_string())?;
            let mut link = within(CONNECT_PATIENCE, connector.connect(attempt)).await?;
            // The first call loads the script, and the second shows whether Redis is fast enough to be used.
            within(CONNECT_PATIENCE, probe.make(&mut link)).await?;
            within(settings.timeout, probe.make(&mut link)).await?;
            Ok((skew_of(link.clone(), settings.timeout).await, link))
        };
        self.running.push(connect.map(Done::Connect).boxed());
    }

    fn connected(&mut self, result: Result<(Option<Millis>, Link), String>) {
        (self.is_connecting, self.probed_at) = (false, (self.clock)());
        match result {
            Ok((skew, link)) => {
                self.correct_clock(skew);
                info!("limits are shared through Redis");
                (self.link, self.has_complained) = (Some(link), false);
                // Redis may have lost them.
                self.holds.values_mut().for_each(|hold| hold.leased_at = hold.leased_at.map(|_| 0));
                self.keep_up();
                self.is_down.store(false, Ordering::Relaxed);
            }
            Err(error) => self.go_down(&error),
        }
    }

    fn correct_clock(&mut self, skew: Option<Millis>) {
        self.calls.skew = skew.filter(|skew| (skew - self.calls.skew).abs() > MAX_SKEW).unwrap_or(self.calls.skew);
    }

    fn go_down(&mut self, error: &str) {
        self.link = None;
        self.is_down.store(true, Ordering::Relaxed);
        match (std::mem::replace(&mut self.has_complained, true), self.settings.when_down) {
            (true, _) => {}
            (_, WhenDown::Share) => warn!(error, "Redis is down; enforcing this picker's share of each limit"),
            (_, WhenDown::Refuse) => warn!(error, "Redis is down; refusing requests that have limits"),
        }
    }
}

async fn within<T>(patience: Duration, call: impl Future<Output = redis::RedisResult<T>>) -> Result<T, String> {
    let answer = timeout(patience, call).await.map_err(|_| format!("no answer within {patience:?}"))?;
    answer.map_err(|error| error.to_string())
}

/// Redis's clock less this machine's.
async fn skew_of(mut link: Link, patience: Duration) -> Option<Millis> {
    let (asked, time) = (Instant::now(), redis::cmd("TIME"));
    let [seconds, micros]: [Millis; 2] = within(patience, link.ask(&time)).await.ok()?;
    (asked.elapsed() < TICK).then(|| seconds * 1000 + micros / 1000 - crate::wall_clock())
}
