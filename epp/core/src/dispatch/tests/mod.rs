//! Tests of the dispatcher, and the fixture that the submodules share.

mod adapters;
mod bands;
mod conversations;
mod health;
mod pairs;
mod providers;
mod queueing;
mod scale_to_zero;
mod scheduling;
mod shared_cache;
mod tenants;
mod wrong_model;

use std::{collections::HashMap, time::Duration};

use llmgw_config::EngineKind;

use super::*;
use crate::{SCORER_NAMES, response::Usage, scrape::EngineStats};

/// A dispatcher on a virtual clock. Requests are numbered in the order in which they were sent.
struct Fixture {
    dispatcher: Dispatcher<usize>,
    now: Time,
    tickets: Vec<Ticket>,
    decisions: HashMap<usize, Result<Grant, Error>>,
    traces: HashMap<usize, DispatchTrace>,
    canaries: Vec<Canary>,
}

/// The replica's address comes from the first byte of `name`, so "a" and "a2" share an address.
fn replica(name: &str, max_concurrency: Option<u32>) -> ReplicaSpec {
    let address = ([10, 0, 0, name.as_bytes()[0]], 8000).into();
    ReplicaSpec {
        name: name.into(),
        address,
        engine: EngineKind::Vllm,
        pool: "p".into(),
        max_concurrency,
        target_waiting: None,
        priority: 100,
        weight: 100,
        ..ReplicaSpec::default()
    }
}

fn model(name: &str, replicas: &[&str], slots: Option<u32>) -> ModelRoute {
    let replicas = replicas.iter().map(|name| replica(name, slots)).collect();
    ModelRoute { served_name: name.into(), replicas, ..ModelRoute::default() }
}

fn stats(running: u32, waiting: u32, work_done: u64) -> EngineStats {
    EngineStats {
        running,
        waiting,
        kv_usage: Some(0.0),
        work_done: Some(work_done),
        counts_live: true,
        ..EngineStats::default()
    }
}

fn stream(prompt_tokens: u64) -> Demand {
    from(GOLD, "default", prompt_tokens)
}

const PLATINUM: usize = 0;
const GOLD: usize = 1;
const BRONZE: usize = 3;

fn from(band: usize, tenant: &str, prompt_tokens: u64) -> Demand {
    let caller = Caller { band, tenant: tenant.into(), ..Caller::default() };
    Demand { caller, prompt_tokens, sequences: 1, stream: true, ..Demand::default() }
}

impl Fixture {
    fn new(settings: &str, models: Vec<ModelRoute>) -> Self {
        let settings = Settings::parse("settings", settings.as_bytes(), SCORER_NAMES).unwrap();
        let dispatcher = Dispatcher::new(Arc::new(settings), 1);
        let mut fixture = Self {
            dispatcher,
            now: Time::from_secs(1000),
            tickets: Vec::new(),
            decisions: HashMap::new(),
            traces: HashMap::new(),
            canaries: Vec::new(),
        };
        fixture.apply(models, 1);
        fixture
    }

    fn apply(&mut self, models: Vec<ModelRoute>, pickers: u32) {
        self.dispatcher.apply(RouteTable { models, pickers }, self.now);
    }

    fn submit(&mut self, model: &str, demand: Demand) -> usize {
        let number = self.tickets.len();
        self.tickets.push(self.dispatcher.submit(model.into(), demand, 0, number, self.now).unwrap());
        number
    }

    fn send(&mut self) -> usize {
        self.submit("m", stream(10))
    }

    fn send_many(&mut self, count: usize) -> Vec<usize> {
        (0..count).map(|_| self.send()).collect()
    }

    fn take_events(&mut self) {
        for event in self.dispatcher.take_events() {
            match event {
                Event::Decided(number, decision, trace) => {
                    self.traces.insert(number, trace);
                    assert!(self.decisions.insert(number, decision).is_none(), "request {number} was decided twice");
                }
                Event::CanaryWanted(canary) => self.canaries.push(canary),
                _ => {}
            }
        }
    }

    fn decision(&mut self, request: usize) -> Option<&Result<Grant, Error>> {
        self.take_events();
        self.decisions.get(&request)
    }

    /// Answers all pending canaries with the outcome that `engine` gives for each API. Returns the number of canaries.
    fn respond_to_canaries(&mut self, engine: impl Fn(Api) -> Outcome) -> usize {
        self.take_events();
        let canaries = std::mem::take(&mut self.canaries);
        let count = canaries.len();
        for mut canary in canaries {
            while let Some(CanaryRequest { api, .. }) = canary.next_request(0) {
                let outcome = engine(api);
                canary.ended(if outcome == Outcome::Completed { Ok(b"{}".into()) } else { Err(outcome) });
            }
            self.dispatcher.canary_ended(&canary, self.now);
        }
        count
    }

    /// Opens a request and uploads `bytes` of its body. Returns the request's number and its `OpenRequestId`.
    fn upload(&mut self, demand: &Demand, bytes: usize, is_last: bool) -> Result<(usize, OpenRequestId), Error> {
        let number = self.tickets.len();
        self.tickets.push(Ticket::default());
        let open_request = self.dispatcher.open(&demand.caller, number, self.now)?;
        let held = self.dispatcher.hold_bytes(open_request, bytes, is_last, self.now);
        held.map(|()| (number, open_request)).inspect_err(|_| self.dispatcher.close(open_request))
    }

    /// Uploads a whole body of `bytes`, and submits the request to the model `m`.
    fn upload_and_submit(&mut self, demand: Demand, bytes: usize) -> Result<usize, Error> {
        let (number, open_request) = self.upload(&demand, bytes, true)?;
        let bytes = self.dispatcher.take_bytes(open_request);
        self.tickets[number] = self.dispatcher.submit("m".into(), demand, bytes, number, self.now).unwrap();
        Ok(number)
    }

    fn error(&mut self, request: usize) -> Option<Error> {
        self.decision(request).and_then(|decision| decision.clone().err())
    }

    /// The replicas that a request was granted, in order. Empty if the request is waiting or was refused.
    fn route(&mut self, request: usize) -> Vec<String> {
        let replicas = self.decision(request).into_iter().flatten().flat_map(|grant| &grant.replicas);
        replicas.map(|spec| spec.name.to_string()).collect()
    }

    /// Sends a request, withdraws it at once, and returns the replicas that it was granted.
    fn try_route(&mut self) -> Vec<String> {
        let request = self.send();
        let route = self.route(request);
        self.finish(request, Outcome::NoVerdict);
        route
    }

    fn token(&mut self, request: usize) {
        self.dispatcher.progress(self.tickets[request], 1, self.now);
    }

    fn finish(&mut self, request: usize, outcome: Outcome) {
        self.dispatcher.finish(self.tickets[request], outcome, Usage { estimated: true, ..Usage::default() }, self.now);
    }

    fn status(&self, name: &str) -> ReplicaStatus {
        self.dispatcher.replicas(self.now).into_iter().find(|status| &*status.spec.name == name).unwrap()
    }

    fn inflight(&self, name: &str) -> u32 {
        self.status(name).inflight
    }

    fn probe(&mut self, name: &str, probe: Probe) {
        let id = self.status(name).id;
        self.dispatcher.probe_started(id);
        self.dispatcher.probed(id, probe, self.now);
    }

    fn scrape(&mut self, name: &str, stats: EngineStats) {
        self.probe(name, Probe::Scraped(stats));
    }

    /// Advances the clock, and calls `tick` only at the times that the dispatcher asks for.
    fn wait(&mut self, seconds: f64) {
        let end = self.now + Duration::from_secs_f64(seconds);
        while let Some(at) = self.dispatcher.next_wakeup().filter(|at| *at <= end) {
            self.now = at.max(self.now);
            self.dispatcher.tick(self.now);
        }
        self.now = end;
    }

    fn queued(&self) -> usize {
        self.dispatcher.queues().iter().map(|queue| queue.depth).sum()
    }
}
