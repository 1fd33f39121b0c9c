//! A day of traffic on the virtual clock: the real controller core sizes a fleet of simulated engines behind real dispatchers.

use std::{collections::BTreeMap, f64::consts::TAU, time::Duration};

use fastrand::Rng;
use llmgw_config::Settings;
use llmgw_controller_core::{
    Checkpoint, Endpoint, Fleet, PickerReport, Slo,
    capacity::{Measurement, Ramp, Sample, Shape, Step},
};
use llmgw_epp_core::dispatch::ReplicaSpec;
use llmgw_fleet::{Command, NodeReport, ShardState, ShardStatus, Time};
use llmgw_sim::engine::{EngineConfig, Preset};
use serde_json::{Value, json};

use crate::{
    managed,
    virtual_cluster::{catalog, hardware, report_of},
    virtual_fleet::{EPOCH, Router, VirtualFleet},
    workload::{Call, Served, preset},
};

pub const GPUS: u32 = 48;
const PICKERS: usize = 3;
const ENGINE_START: Duration = Duration::from_secs(120);
const REPORT_INTERVAL: Duration = Duration::from_secs(2);
/// Traffic runs at its lowest rate for this long before the measured day begins.
const WARM_UP: Duration = Duration::from_secs(1200);

/// A day of traffic whose rate follows a sine wave.
pub struct Day {
    /// Prompt and output tokens, drawn at random.
    pub sizes: Vec<(u32, u32)>,
    pub length: Duration,
    /// The peak request rate, which is five times the lowest.
    pub peak_rps: f64,
    pub engine: EngineConfig,
    pub slo: Slo,
    pub seed: u64,
}

/// How well a fleet served a [`Day`], and at what cost.
#[derive(Debug, Default)]
pub struct Outcome {
    pub requests: u64,
    /// The share that met both limits. One that was refused met neither.
    pub in_slo: f64,
    /// From placement until the engine has stopped.
    pub gpu_hours: f64,
    pub most_replicas: u32,
    pub starts: u32,
    /// For each time that scaling changed direction, the time since the previous change.
    pub reversals: Vec<Duration>,
}

impl Day {
    /// `trace` is a CSV of time, prompt tokens and output tokens.
    pub fn new(trace: &str, length: Duration) -> Self {
        let sizes = trace.lines().skip(1).map(|line| {
            let mut fields = line.trim().split(',').skip(1).map(|field| field.parse::<u32>().unwrap());
            (fields.next().unwrap(), fields.next().unwrap().max(1))
        });
        let engine = EngineConfig { slots: 16, ..preset(Preset::Qwen32bH100) };
        Self { sizes: sizes.collect(), length, peak_rps: 70.0, engine, slo: Slo::default(), seed: 1 }
    }

    /// An engine with room for more than the SLO allows: long prompts hold up the other requests' decode steps.
    pub fn bound_by_tpot(self) -> Self {
        Self { engine: preset(Preset::Qwen32bH100), peak_rps: 80.0, ..self }
    }

    /// What `ctl bench` would find with the trace's mean sizes.
    pub fn measure(&self) -> Measurement {
        let mean = |of: fn(&(u32, u32)) -> u32| self.sizes.iter().map(of).sum::<u32>() / self.sizes.len() as u32;
        let shape = Shape { prompt_tokens: mean(|size| size.0), output_tokens: mean(|size| size.1) };
        let call = |output_tokens| Call { prompt_tokens: shape.prompt_tokens, output_tokens, ..Call::default() };
        let mut ramp = Ramp::default();
        while let Some(concurrency) = ramp.next_concurrency(&self.slo, 512) {
            let mut fleet = VirtualFleet::new(Router::RoundRobin, 1, &self.engine);
            for place in 1..=concurrency {
                fleet.send(Duration::ZERO, call((shape.output_tokens * place).div_ceil(concurrency)), None);
            }
            let mut left = 0..concurrency * 6;
            let served = fleet.run(|_| left.next().map(|_| call(shape.output_tokens)));
            let steady = &served[concurrency as usize * 2..concurrency as usize * 5];
            let sample = |one: &Served| Sample {
                ttft: one.ttft,
                total: one.total,
                output_tokens: shape.output_tokens,
                cached_share: None,
            };
            ramp.add(Step::of(concurrency, &Vec::from_iter(steady.iter().map(sample)), None));
        }
        Measurement {
            revision: String::new(),
            engine_version: None,
            measured_at: 0,
            shape,
            had_traffic: false,
            ramps: vec![ramp],
        }
    }

    /// `size` is the Model's `replicas` or `scaling`.
    pub fn run(&self, mut size: Value, is_measured: bool) -> Outcome {
        let ms = |limit: Option<Duration>| format!("{}ms", limit.unwrap().as_millis());
        size["slo"] = json!({"ttftP99": ms(self.slo.ttft_p99), "tpotP99": ms(self.slo.tpot_p99)});
        size["profiles"] = json!([{"engine": "sim", "gpuClass": "h100-80g", "maxConcurrency": self.engine.slots}]);
        let catalog = catalog(&managed("sim", size));
        let revision = catalog.models[0].profiles[0].workload.revision();
        let mut controller =
            Fleet::new(Settings::default().controller, catalog, Some(Checkpoint::default()), [7; 32], EPOCH);
        if is_measured {
            controller.record_measurement("sim", "default", Measurement { revision, ..self.measure() }).unwrap();
            controller.apply_measurement("sim", None).unwrap();
        }
        let mut node =
            Node { report: report_of("node", hardware("node", "H100", GPUS, &[])), ready_at: BTreeMap::new() };
        controller.agent_connected(node.report.clone(), EPOCH).unwrap();
        let mut fleet = VirtualFleet::new(Router::gateway(PICKERS, ""), GPUS as usize, &self.engine);
        fleet.route_to(Vec::new());

        let mut rng = Rng::with_seed(self.seed);
        let mut outcome = Outcome::default();
        let mut tracker = ScalingTracker::default();
        let mut time = Duration::ZERO;
        let mut arrival = ENGINE_START * 2;
        let mut generation = 0;
        while time < WARM_UP + self.length + ENGINE_START {
            time += REPORT_INTERVAL;
            while arrival < time.min(WARM_UP + self.length) {
                let (prompt_tokens, output_tokens) = self.sizes[rng.usize(..self.sizes.len())];
                fleet.send(arrival, Call { prompt_tokens, output_tokens, ..Call::default() }, None);
                arrival += Duration::from_secs_f64(-(1.0 - rng.f64()).ln() / self.rate_at(arrival));
            }
            for served in fleet.advance(time).iter().filter(|served| served.sent >= WARM_UP) {
                outcome.requests += 1;
                if self.is_in_slo(served) {
                    outcome.in_slo += 1.0;
                }
            }
            let now = EPOCH + time;
            for (picker, dispatcher) in fleet.dispatchers().enumerate() {
                let loads =
                    dispatcher.take_loads(now).into_iter().map(|(model, load)| (model.to_string(), load)).collect();
                let lingering = dispatcher.lingering().iter().map(ToString::to_string).collect();
                controller.picker_reported(
                    picker as u64,
                    PickerReport { generation, lingering, loads, ..PickerReport::default() },
                );
            }
            let started = node.step(&mut controller, now);
            if let Some((new, routes)) = controller.routes().filter(|(new, _)| *new != generation) {
                generation = new;
                fleet.slo = Some(routes[0].slo);
                fleet.route_to(routes[0].endpoints.iter().map(replica_of).collect());
            }
            if (WARM_UP..WARM_UP + self.length).contains(&time) {
                let holding = node.report.shards.iter().filter(|shard| !shard.state.is_over()).count();
                outcome.gpu_hours += holding as f64 * REPORT_INTERVAL.as_secs_f64() / 3600.0;
                outcome.starts += started;
                tracker.note(controller.model_views(now)[0].replicas, time, &mut outcome);
            }
        }
        Outcome { in_slo: outcome.in_slo / outcome.requests as f64, ..outcome }
    }

    fn rate_at(&self, time: Duration) -> f64 {
        let phase = time.saturating_sub(WARM_UP).div_duration_f64(self.length);
        self.peak_rps * (0.6 - 0.4 * (TAU * phase).cos())
    }

    fn is_in_slo(&self, served: &Served) -> bool {
        let tpot = served.total.saturating_sub(served.ttft) / served.call.output_tokens.saturating_sub(1).max(1);
        served.engine.is_some() && Some(served.ttft) <= self.slo.ttft_p99 && Some(tpot) <= self.slo.tpot_p99
    }
}

/// Tracks the changes of the desired number of replicas.
#[derive(Default)]
struct ScalingTracker {
    wanted: Option<u32>,
    /// Whether the last change was up, and when it was.
    change: Option<(bool, Duration)>,
}

impl ScalingTracker {
    fn note(&mut self, wanted: u32, time: Duration, outcome: &mut Outcome) {
        outcome.most_replicas = outcome.most_replicas.max(wanted);
        let Some(before) = self.wanted.replace(wanted).filter(|before| *before != wanted) else { return };
        let last = self.change.replace((wanted > before, time));
        if let Some((was_up, at)) = last
            && was_up != (wanted > before)
        {
            outcome.reversals.push(time - at);
        }
    }
}

/// An agent that obeys at once. Each shard's port is the number of its GPU, and so of its simulated engine.
struct Node {
    report: NodeReport,
    ready_at: BTreeMap<String, Time>,
}

impl Node {
    /// Returns how many engines it has started.
    fn step(&mut self, controller: &mut Fleet, now: Time) -> u32 {
        let before = self.report.commands_handled;
        let mut started = 0;
        let loaded = Vec::from_iter(self.ready_at.extract_if(.., |_, at| *at <= now));
        for (id, _) in &loaded {
            self.set_state(id, ShardState::Ready);
        }
        controller.reconcile(now);
        controller.take_events();
        for (_, command) in controller.take_commands() {
            self.report.commands_handled += 1;
            match command {
                Command::Prepare(replica) => {
                    let gpu = self.report.hardware.gpus.iter().position(|gpu| gpu.uuid == replica.shards[0].gpus[0]);
                    self.report.shards.push(ShardStatus::new(replica, ShardState::Prepared, gpu.map(|gpu| gpu as u16)));
                }
                Command::Start { replica, .. } => {
                    self.set_state(&replica, ShardState::Loading);
                    self.ready_at.insert(replica, now + ENGINE_START);
                    started += 1;
                }
                Command::Drain(id) => self.set_state(&id, ShardState::Draining),
                Command::Stop(id) => self.set_state(&id, ShardState::Stopped),
                Command::Forget(id) => self.report.shards.retain(|shard| shard.replica.id != id),
                Command::Suspect(_) | Command::Pin { .. } | Command::Ping(_) => {}
            }
        }
        if !loaded.is_empty() || self.report.commands_handled > before {
            controller.agent_reported(self.report.clone(), now);
        }
        started
    }

    fn set_state(&mut self, id: &str, state: ShardState) {
        let own = self.report.shards.iter_mut().filter(|shard| shard.replica.id == id);
        for shard in own {
            shard.state = shard.state.max(state);
        }
    }
}

fn replica_of(endpoint: &Endpoint) -> ReplicaSpec {
    ReplicaSpec {
        name: endpoint.name.as_str().into(),
        address: ([127, 0, 0, 1], endpoint.url.port).into(),
        engine: endpoint.engine,
        pool: endpoint.pool.as_str().into(),
        max_concurrency: endpoint.max_concurrency,
        target_waiting: endpoint.target_waiting,
        priority: endpoint.priority,
        weight: endpoint.weight,
        ..ReplicaSpec::default()
    }
}
