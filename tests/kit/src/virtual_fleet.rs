//! The real dispatcher and the simulated engines, joined on a virtual clock.

use std::{
    collections::BTreeMap,
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    sync::Arc,
    time::Duration,
};

use llmgw_config::{EngineKind, Settings};
use llmgw_epp_core::{
    Api, SCORER_NAMES, Time,
    dispatch::{
        Demand, Dispatcher, Event, LatencyLimits, ModelRoute, Outcome, PeerUpdate, Probe, ReplicaId, ReplicaSpec,
        RouteTable, Ticket,
    },
    request::{Caller, Request},
    response::Usage,
    scrape::EngineStats,
};
use llmgw_sim::engine::{Engine, EngineConfig, Token};

use crate::workload::{Call, Served};

/// The delay from a pick to the engine's queue. By then the engine has begun another step.
const TRANSIT: Duration = Duration::from_millis(1);
pub const SHARING: &str = "redis: {urls: ['redis://unused']}";
pub(crate) const EPOCH: Time = Time::from_secs(1_000_000);

/// How requests are routed: by real dispatchers, or by a baseline policy.
#[derive(Debug, Clone)]
pub enum Router {
    /// `declared`: the Model states `maxConcurrency`, so it need not be learned.
    Gateway {
        pickers: usize,
        settings: String,
        declared: bool,
    },
    RoundRobin,
    LeastLoaded,
}

impl Router {
    pub fn gateway(pickers: usize, settings: &str) -> Self {
        Self::Gateway { pickers, settings: settings.to_owned(), declared: true }
    }

    /// With default settings, and a Model that does not state its slots.
    pub fn learning(pickers: usize) -> Self {
        Self::Gateway { pickers, settings: String::new(), declared: false }
    }

    /// Pickers that share. No Redis is called: peer updates pass through in-memory inboxes.
    pub fn sharing(pickers: usize, settings: &str) -> Self {
        Self::gateway(pickers, &format!("{SHARING}\n{settings}"))
    }
}

/// An event of the simulation. The numbers are indexes of calls, engines or pickers.
#[derive(Debug, Clone, Copy)]
enum SimEvent {
    Arrival(usize),
    Delivery(usize),
    StepEnd(usize),
    Scrape { picker: usize, engine: usize, round: u64 },
    Wakeup(usize),
    Report,
    Share(usize),
}

struct Node {
    engine: Engine,
    is_stepping: bool,
    inflight: usize,
}

struct Picker {
    dispatcher: Dispatcher<usize>,
    /// For each engine: its id, when it was last scraped, and how often.
    replicas: Vec<(ReplicaId, Time, u64)>,
    wakeup: Option<Time>,
    /// The peer updates that wait for this picker, each with its arrival time and sender.
    inbox: Vec<(Time, u64, PeerUpdate)>,
}

/// The state of one call.
#[derive(Default)]
struct CallState {
    served: Served,
    picker: usize,
    ticket: Ticket,
    priority: i64,
}

/// A discrete-event simulation of pickers and engines.
pub struct VirtualFleet {
    router: Router,
    settings: Arc<Settings>,
    config: EngineConfig,
    nodes: Vec<Node>,
    pickers: Vec<Picker>,
    /// An engine's number is its port.
    routed: Vec<ReplicaSpec>,
    pub(crate) slo: Option<LatencyLimits>,
    calls: Vec<CallState>,
    /// Places in `calls` that [`Self::advance`] has emptied.
    vacant: Vec<usize>,
    ended: Vec<usize>,
    unfinished: usize,
    event_queue: BTreeMap<(Time, u64), SimEvent>,
    scheduled: u64,
    now: Time,
    rng: fastrand::Rng,
}

impl VirtualFleet {
    pub fn new(router: Router, engines: usize, config: &EngineConfig) -> Self {
        let (count, text) = match &router {
            Router::Gateway { pickers, settings, .. } => (*pickers, settings.as_str()),
            _ => (0, ""),
        };
        let settings = Arc::new(Settings::parse("settings", text.as_bytes(), SCORER_NAMES).unwrap());
        let picker = |seed| Picker {
            dispatcher: Dispatcher::new(settings.clone(), seed),
            replicas: vec![(ReplicaId::default(), EPOCH, 0); engines],
            wakeup: None,
            inbox: Vec::new(),
        };
        let is_declared = matches!(router, Router::Gateway { declared: true, .. });
        let replicas = (0..engines as u16).map(|number| ReplicaSpec {
            name: format!("sim/e{number}").into(),
            address: ([127, 0, 0, 1], number).into(),
            engine: EngineKind::Sim,
            pool: "external".into(),
            max_concurrency: is_declared.then_some(config.slots),
            target_waiting: None,
            priority: 100,
            weight: 100,
            ..ReplicaSpec::default()
        });
        let mut fleet = Self {
            pickers: (0..count as u64).map(picker).collect(),
            nodes: (0..engines)
                .map(|_| Node { engine: Engine::new(config.clone()), is_stepping: false, inflight: 0 })
                .collect(),
            config: config.clone(),
            router,
            settings,
            routed: Vec::new(),
            slo: None,
            calls: Vec::new(),
            vacant: Vec::new(),
            ended: Vec::new(),
            unfinished: 0,
            event_queue: BTreeMap::new(),
            scheduled: 0,
            now: EPOCH,
            rng: fastrand::Rng::with_seed(1),
        };
        fleet.route_to(replicas.collect());
        if fleet.settings.pickers_share() {
            for picker in 0..count {
                let first = EPOCH + fleet.settings.sharing.interval.mul_f64(fleet.rng.f64());
                fleet.schedule(first, SimEvent::Share(picker));
            }
        }
        fleet
    }

    pub(crate) fn route_to(&mut self, replicas: Vec<ReplicaSpec>) {
        self.routed = replicas;
        self.publish_routes();
        for picker in 0..self.pickers.len() {
            let statuses = self.pickers[picker].dispatcher.replicas(self.now);
            for engine in 0..self.nodes.len() {
                let status = statuses.iter().find(|status| usize::from(status.spec.address.port()) == engine);
                let (id, _, round) = &mut self.pickers[picker].replicas[engine];
                let new_id = status.map(|status| status.id).unwrap_or_default();
                if new_id != *id {
                    *id = new_id;
                    // A new round ends the scrapes of a replica that has gone.
                    *round += 1;
                    let round = *round;
                    if status.is_some() {
                        self.scrape(picker, engine, round);
                    }
                }
            }
        }
    }

    pub(crate) fn dispatchers(&mut self) -> impl Iterator<Item = &mut Dispatcher<usize>> {
        self.pickers.iter_mut().map(|picker| &mut picker.dispatcher)
    }

    /// Runs until `end`, and returns the calls that have ended.
    pub(crate) fn advance(&mut self, end: Duration) -> Vec<Served> {
        while let Some(next) = self.event_queue.first_entry().filter(|next| next.key().0 <= EPOCH + end) {
            let ((now, _), event) = next.remove_entry();
            self.now = now;
            self.handle(event);
        }
        self.now = EPOCH + end;
        self.unfinished -= self.ended.len();
        self.vacant.extend(&self.ended);
        self.ended.drain(..).map(|index| std::mem::take(&mut self.calls[index]).served).collect()
    }

    /// The calls that have been sent, and have not ended.
    pub(crate) fn open_calls(&self) -> impl Iterator<Item = &Served> {
        self.calls.iter().map(|open| &open.served).filter(|served| served.call.prompt_tokens > 0)
    }

    /// Each call goes to a picker chosen at random, unless `picker` names one.
    pub fn send(&mut self, at: Duration, call: Call, picker: Option<usize>) {
        let picker = picker.unwrap_or_else(|| self.rng.usize(..self.pickers.len().max(1)));
        let index = self.vacant.pop().unwrap_or(self.calls.len());
        self.schedule(EPOCH + at, SimEvent::Arrival(index));
        self.calls.resize_with(self.calls.len().max(index + 1), CallState::default);
        self.calls[index] =
            CallState { served: Served { call, sent: at, ..Served::default() }, picker, ..CallState::default() };
        self.unfinished += 1;
    }

    /// Runs until every call has ended. `then` may follow each finished call with a new one, which goes to the same picker.
    pub fn run(mut self, mut then: impl FnMut(&Served) -> Option<Call>) -> Vec<Served> {
        while self.unfinished > 0 {
            let ((now, _), event) = self.event_queue.pop_first().unwrap();
            self.now = now;
            self.handle(event);
            for index in std::mem::take(&mut self.ended) {
                self.unfinished -= 1;
                if let Some(call) = then(&self.calls[index].served) {
                    // A client that was refused obeys Retry-After.
                    let pause =
                        if self.calls[index].served.engine.is_some() { TRANSIT } else { Duration::from_secs(1) };
                    self.send(now - EPOCH + pause, call, Some(self.calls[index].picker));
                }
            }
        }
        self.calls.into_iter().map(|open| open.served).collect()
    }

    fn schedule(&mut self, at: Time, event: SimEvent) {
        self.scheduled += 1;
        self.event_queue.insert((at, self.scheduled), event);
    }

    fn handle(&mut self, event: SimEvent) {
        match event {
            SimEvent::Arrival(index) => self.arrive(index),
            SimEvent::Delivery(index) => {
                let CallState { served, priority, .. } = &self.calls[index];
                let engine = served.engine.unwrap();
                self.nodes[engine].engine.submit(served.call.job(index as u64, *priority));
                self.begin_step(engine);
            }
            SimEvent::StepEnd(engine) => {
                let mut tokens = Vec::new();
                self.nodes[engine].engine.end_step(|token| tokens.push(token));
                self.nodes[engine].is_stepping = false;
                self.begin_step(engine);
                for token in tokens {
                    self.receive(engine, token);
                }
            }
            SimEvent::Scrape { picker, engine, round } => self.scrape(picker, engine, round),
            SimEvent::Wakeup(picker) => {
                self.pickers[picker].wakeup.take_if(|wakeup| *wakeup <= self.now);
                self.pickers[picker].dispatcher.tick(self.now);
                self.process_events(picker);
            }
            SimEvent::Report => self.publish_routes(),
            SimEvent::Share(picker) => self.share(picker),
        }
    }

    fn share(&mut self, picker: usize) {
        let Picker { dispatcher, inbox, .. } = &mut self.pickers[picker];
        let arrived = inbox.extract_if(.., |(at, ..)| *at <= self.now);
        dispatcher.apply_peer_updates(arrived.map(|(_, sender, peer_update)| (sender, peer_update)), self.now);
        if let Some(peer_update) = dispatcher.peer_update(self.now) {
            for (_, other) in self.pickers.iter_mut().enumerate().filter(|(number, _)| *number != picker) {
                other.inbox.push((self.now + TRANSIT, picker as u64, peer_update.clone()));
            }
        }
        let next = self.now + self.settings.sharing.interval.mul_f64(0.8 + 0.2 * self.rng.f64());
        self.schedule(next, SimEvent::Share(picker));
        self.process_events(picker);
    }

    fn arrive(&mut self, index: usize) {
        let count = self.nodes.len();
        match self.router {
            Router::RoundRobin => return self.forward(index, index % count),
            Router::LeastLoaded => {
                let start = self.rng.usize(..count);
                let engines = (start..count).chain(0..start);
                let least_loaded = engines.min_by_key(|engine| self.nodes[*engine].inflight).unwrap();
                return self.forward(index, least_loaded);
            }
            Router::Gateway { .. } => {}
        }
        let open = &mut self.calls[index];
        let call = &open.served.call;
        let anonymous = Caller::anonymous(&self.settings);
        let band = self.settings.admission.band_named(call.band).unwrap_or(anonymous.band);
        let session = call.session.as_ref().map(|id| BuildHasherDefault::<DefaultHasher>::new().hash_one(id));
        let caller = Caller { band, tenant: call.tenant.into(), session, ..anonymous };
        let mut demand = Demand::default();
        if call.blocks.is_empty() {
            demand.caller = caller;
            demand.prompt_tokens = call.prompt_tokens.into();
            demand.sequences = 1;
            demand.stream = true;
        } else {
            demand = Request::read(Api::Chat, call.body().into(), &[]).unwrap().demand(caller);
        }
        open.ticket = self.pickers[open.picker].dispatcher.submit("sim".into(), demand, 0, index, self.now).unwrap();
        self.process_events(self.calls[index].picker);
    }

    fn forward(&mut self, index: usize, engine: usize) {
        self.nodes[engine].inflight += 1;
        self.calls[index].served.engine = Some(engine);
        self.schedule(self.now + TRANSIT, SimEvent::Delivery(index));
    }

    fn begin_step(&mut self, engine: usize) {
        let node = &mut self.nodes[engine];
        if !node.is_stepping
            && let Some(step) = node.engine.begin_step()
        {
            node.is_stepping = true;
            self.schedule(self.now + step, SimEvent::StepEnd(engine));
        }
    }

    fn receive(&mut self, engine: usize, token: Token) {
        let CallState { served, picker, ticket, .. } = &mut self.calls[token.job as usize];
        served.total = self.now - EPOCH - served.sent;
        if token.index == 0 {
            served.ttft = served.total;
            served.cached_tokens = token.cached_tokens;
        }
        if token.is_last {
            self.nodes[engine].inflight -= 1;
            self.ended.push(token.job as usize);
        }
        let picker = *picker;
        let Some(Picker { dispatcher, .. }) = self.pickers.get_mut(picker) else { return };
        dispatcher.progress(*ticket, 1, self.now);
        if token.is_last {
            let prompt = served.call.prompt_tokens.into();
            let completion = served.call.output_tokens.into();
            let usage = Usage { prompt, cached: Some(token.cached_tokens.into()), completion, ..Usage::default() };
            dispatcher.finish(*ticket, Outcome::Completed, usage, self.now);
        }
        self.process_events(picker);
    }

    fn scrape(&mut self, picker: usize, engine: usize, round: u64) {
        let Picker { dispatcher, replicas, .. } = &mut self.pickers[picker];
        let (id, _, current_round) = replicas[engine];
        if round != current_round {
            return;
        }
        replicas[engine] = (id, self.now, round + 1);
        let counters = self.nodes[engine].engine.counters();
        let stats = EngineStats {
            running: counters.running,
            waiting: counters.waiting,
            kv_usage: Some(counters.kv_usage),
            kv_capacity_tokens: Some(self.config.kv_tokens.into()),
            offload_capacity_tokens: Some(self.config.offload_tokens.into()).filter(|tokens| *tokens > 0),
            work_done: Some(counters.prompt_tokens + counters.generated_tokens),
            decoded: None,
            counts_live: true,
            start_time: None,
        };
        dispatcher.probe_started(id);
        dispatcher.probed(id, Probe::Scraped(stats), self.now);
        let next = self.now + self.settings.routing.scrape_interval.mul_f64(0.9 + 0.2 * self.rng.f64());
        self.schedule(next, SimEvent::Scrape { picker, engine, round: round + 1 });
        self.process_events(picker);
    }

    /// Does for a dispatcher what the picker's tasks do.
    fn process_events(&mut self, picker: usize) {
        for event in self.pickers[picker].dispatcher.take_events() {
            match event {
                Event::Decided(index, Ok(grant), _) => {
                    self.calls[index].priority = grant.engine_priority.unwrap_or(0).into();
                    self.forward(index, grant.replicas[0].address.port().into());
                }
                Event::Decided(index, Err(_), _) => {
                    let CallState { served, ticket, .. } = &mut self.calls[index];
                    served.total = self.now - EPOCH - served.sent;
                    self.pickers[picker].dispatcher.finish(*ticket, Outcome::NoVerdict, Usage::default(), self.now);
                    self.ended.push(index);
                }
                Event::ProbeWanted(id) => {
                    let replicas = &self.pickers[picker].replicas;
                    // A new replica is about to be scraped anyway.
                    let Some(engine) = replicas.iter().position(|replica| replica.0 == id) else { continue };
                    let (_, last, round) = replicas[engine];
                    let at = self.now.max(last + self.settings.routing.scrape_interval / 8);
                    self.schedule(at, SimEvent::Scrape { picker, engine, round });
                }
                Event::ReportDue => self.schedule(self.now + 10 * TRANSIT, SimEvent::Report),
                Event::CacheUsed => {}
                Event::CanaryWanted(canary) => panic!("requests have failed: {canary:?}"),
                Event::HealthChanged(replica, reason) => panic!("{} changed its health: {reason:?}", replica.name),
            }
        }
        let Picker { dispatcher, wakeup, .. } = &mut self.pickers[picker];
        if let Some(at) = dispatcher.next_wakeup().filter(|at| wakeup.is_none_or(|wakeup| *at < wakeup)) {
            *wakeup = Some(at);
            self.schedule(at.max(self.now), SimEvent::Wakeup(picker));
        }
    }

    /// Does what the controller does.
    fn publish_routes(&mut self) {
        let active_bands =
            self.pickers.iter().flat_map(|picker| picker.dispatcher.active_bands(self.now)).map(|(_, band)| band);
        let model = ModelRoute {
            served_name: "sim".into(),
            replicas: self.routed.clone(),
            slo: self.slo,
            active_bands: active_bands.collect(),
            ..ModelRoute::default()
        };
        let table = RouteTable { models: vec![model], pickers: self.pickers.len() as u32 };
        for picker in 0..self.pickers.len() {
            self.pickers[picker].dispatcher.apply(table.clone(), self.now);
            self.process_events(picker);
        }
    }
}
