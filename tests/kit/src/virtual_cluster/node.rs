//! A simulated node, which carries out the actions of a real agent core.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    sync::Arc,
    time::Duration,
};

use fastrand::Rng;
use llmgw_agent_core::{
    discovery::simulated,
    engines::Launch,
    supervisor::{Action, Observation, Outcome, PrepareError, ProbeKind, Record, Supervisor},
};
use llmgw_config::{
    ByteSize, FabricLabel,
    settings::{Agent, SimulatedNode},
};
use llmgw_controller_core::Fleet;
use llmgw_fleet::{Command, Hardware, NodeInfo, NodeReport, Ping, PingTarget, ReplicaSpec, Time};

/// An engine that is given this exits soon after it starts.
pub const BAD_FLAG: &str = "--no-such-flag";
const TIME_TO_CRASH: Duration = Duration::from_secs(3);

/// `model` is as in `H100`, and gives the class `h100-80g`. Each of `fabrics` gets two HCAs.
pub fn hardware(node: &str, model: &str, gpus: u32, fabrics: &[&str]) -> Hardware {
    let label = |(index, name): (usize, &&str)| {
        let hcas = [2 * index, 2 * index + 1].map(|number| format!("mlx5_{number}")).into();
        FabricLabel { name: (*name).into(), hcas, gid_prefix: None }
    };
    let settings = Agent { fabrics: fabrics.iter().enumerate().map(label).collect(), ..Agent::default() };
    let hcas = 2 * fabrics.len() as u32;
    simulated(
        node,
        &SimulatedNode { gpus, gpu_name: model.into(), gpu_memory: ByteSize::mib(80 << 10), nvlink: 8, hcas },
        &settings,
    )
}

/// The report of a node without shards.
pub fn report_of(name: &str, hardware: Hardware) -> NodeReport {
    let node = NodeInfo {
        name: name.into(),
        instance: name.into(),
        address: [127, 0, 0, 1].into(),
        version: String::new(),
        labels: [("name".into(), name.into())].into(),
        cpu_replicas: 8,
    };
    NodeReport {
        node,
        hardware,
        probe_error: None,
        shards: Vec::new(),
        cached_weights: Vec::new(),
        pings: None,
        commands_handled: 0,
    }
}

/// A simulated engine process.
pub struct Engine {
    pub launch: Launch,
    loaded_at: Time,
    exits_at: Option<Time>,
}

impl Engine {
    pub fn kill(&mut self) {
        self.exits_at = Some(Time::ZERO);
    }

    pub(super) fn is_loaded(&self, now: Time) -> bool {
        self.exits_at.is_none() && now >= self.loaded_at
    }

    fn gpus(&self) -> &[String] {
        &self.launch.replica.shards[self.launch.rank].gpus
    }
}

/// A node with a real agent core. Tests inject faults through its public fields.
pub struct VirtualNode {
    pub hardware: Hardware,
    /// By replica.
    pub engines: BTreeMap<String, Engine>,
    /// Its agent is down, or it is off.
    pub is_agent_down: bool,
    pub is_cut_off: bool,
    pub lacks_weights: bool,
    /// Its agent sees none of its GPUs.
    pub lacks_driver: bool,
    /// Its engines vanish as soon as they start.
    pub loses_engines: bool,
    pub cannot_stop: bool,
    /// The replicas that have a pod here.
    pub pods: BTreeSet<String>,
    /// What is seen of a pod whose engine has not been started.
    pub waiting_pod: Observation,
    pub load_time: Duration,
    /// Engines crash on these.
    pub bad_gpus: Vec<String>,
    pub engine_version: String,
    /// The commit that the hub shows this node for any branch.
    pub branch: String,
    pub cached_weights: BTreeSet<String>,
    pub pings: Option<Vec<Ping>>,
    pub ping_targets: Vec<PingTarget>,
    name: String,
    disk: BTreeMap<String, Record>,
    agent: Option<Supervisor>,
    outcomes: Vec<(String, Outcome)>,
    link: Option<Link>,
}

/// The connection between an agent and the controller, with the messages in transit.
#[derive(Default)]
struct Link {
    is_broken: bool,
    commands: VecDeque<Command>,
    handled: u64,
    reports: VecDeque<NodeReport>,
    last: Option<NodeReport>,
}

impl VirtualNode {
    pub(super) fn new(name: &str, hardware: Hardware) -> Self {
        Self {
            hardware,
            engines: BTreeMap::new(),
            is_agent_down: false,
            is_cut_off: false,
            lacks_weights: false,
            lacks_driver: false,
            loses_engines: false,
            cannot_stop: false,
            pods: BTreeSet::new(),
            waiting_pod: Observation::Starting,
            load_time: Duration::from_secs(15),
            bad_gpus: Vec::new(),
            engine_version: "1".into(),
            branch: "a".repeat(40),
            cached_weights: BTreeSet::new(),
            pings: None,
            ping_targets: Vec::new(),
            name: name.into(),
            disk: BTreeMap::new(),
            agent: None,
            outcomes: Vec::new(),
            link: None,
        }
    }

    /// The agent restarts at once, unless `is_agent_down`. Its pending actions take effect, but their results are lost.
    pub fn crash_agent(&mut self) {
        self.agent = None;
        self.outcomes = Vec::new();
        if let Some(link) = &mut self.link {
            link.is_broken = true;
        }
    }

    pub fn power_off(&mut self) {
        self.is_agent_down = true;
        self.engines.clear();
        self.pods.clear();
        self.crash_agent();
    }

    pub(super) fn drop_link(&mut self) {
        self.link = None;
    }

    pub(super) fn send(&mut self, command: Command) {
        self.link.as_mut().unwrap().commands.push_back(command);
    }

    pub(super) fn step(
        &mut self,
        answering: &BTreeSet<String>,
        started: &mut Vec<Arc<ReplicaSpec>>,
        stopped: &mut Vec<String>,
        rng: &mut Rng,
        now: Time,
    ) {
        if self.is_agent_down {
            return self.crash_agent();
        }
        let adopt = || Supervisor::new(&self.name, Agent::default(), self.disk.values().cloned().collect(), 0, now);
        let mut agent = self.agent.take().unwrap_or_else(adopt);
        for (id, outcome) in self.outcomes.extract_if(.., |_| rng.u8(..4) > 0) {
            agent.completed(&id, outcome, now);
        }
        if agent.begin_discovery(now) {
            let mut hardware = self.hardware.clone();
            for gpu in &mut hardware.gpus {
                gpu.busy |= self.engines.values().any(|engine| engine.gpus().contains(&gpu.uuid));
            }
            if self.lacks_driver {
                hardware = Hardware { source: llmgw_fleet::NO_SOURCE.into(), gpus: Vec::new(), ..hardware };
            }
            agent.discovery_completed(Ok(hardware), &BTreeMap::new(), now);
        }
        for (id, action) in agent.poll(now) {
            match &action {
                Action::Start(launch) => started.push(launch.replica.clone()),
                Action::Stop if self.cannot_stop => continue,
                Action::Stop => stopped.push(id.clone()),
                _ => {}
            }
            let outcome = self.act(&id, action, answering, now);
            self.outcomes.push((id, outcome));
        }
        self.agent = Some(agent);
    }

    fn act(&mut self, id: &str, action: Action, answering: &BTreeSet<String>, now: Time) -> Outcome {
        match action {
            Action::Save(record) => {
                self.disk.insert(id.into(), record);
                Outcome::Saved(Ok(()))
            }
            Action::Resolve(_) => Outcome::Resolved(Ok(self.branch.clone())),
            Action::Fetch(wanted, revision) => {
                Outcome::Fetched(Ok(self.cached_weights.insert(wanted.remote.entry(&revision)).then(Default::default)))
            }
            Action::Reserve(_) => {
                self.pods.insert(id.into());
                Outcome::Reserved(Ok(()))
            }
            Action::Check(_) if self.lacks_weights => Outcome::Checked(Err(PrepareError::Other("no weights".into()))),
            Action::Check(_) => Outcome::Checked(Ok(())),
            Action::Start(_) if self.loses_engines => Outcome::Started(Ok(())),
            Action::Start(launch) => {
                let mut engine = Engine { launch, loaded_at: now + self.load_time, exits_at: None };
                let is_shared = |gpu| self.engines.values().any(|other| other.gpus().contains(gpu));
                assert!(!engine.gpus().iter().any(is_shared), "{id} was given a GPU that is in use on {}", self.name);
                let will_crash = engine.launch.replica.workload.args.iter().any(|arg| arg == BAD_FLAG)
                    || engine.gpus().iter().any(|gpu| self.bad_gpus.contains(gpu));
                engine.exits_at = will_crash.then_some(now + TIME_TO_CRASH);
                assert!(self.engines.insert(id.into(), engine).is_none(), "{id} was started twice");
                Outcome::Started(Ok(()))
            }
            Action::Observe => Outcome::Observed {
                observation: match self.engines.get(id) {
                    None if self.pods.contains(id) => self.waiting_pod.clone(),
                    None => Observation::Gone,
                    Some(engine) if engine.exits_at.is_none_or(|at| now < at) => Observation::Running,
                    Some(_) => Observation::Exited { how: "it exited".into(), has_said_why: true },
                },
                address: self
                    .engines
                    .get(id)
                    .and_then(|engine| engine.launch.replica.pod.as_ref())
                    .map(|_| [127, 0, 0, 2].into()),
                lacks_tool_parser: false,
            },
            Action::Stop => {
                self.engines.remove(id);
                self.pods.remove(id);
                Outcome::Stopped
            }
            Action::ReadTail => Outcome::Tail(vec!["starting".into(), format!("error: {id} cannot go on")]),
            Action::Remove => {
                assert!(
                    self.disk.remove(id).is_none() || !self.engines.contains_key(id),
                    "{id} was forgotten while it ran"
                );
                Outcome::Removed
            }
            Action::Probe(probe) => Outcome::Probed {
                has_answered: probe.kind != ProbeKind::Progress && answering.contains(id),
                stats: None,
                not_ready_reason: None,
                version: Some(self.engine_version.clone()),
            },
        }
    }

    pub(super) fn exchange(&mut self, fleet: &mut Fleet, rng: &mut Rng, now: Time) {
        if self.link.take_if(|link| link.is_broken || self.is_cut_off).is_some() {
            return fleet.agent_disconnected(&self.name, now);
        }
        let Some(agent) = self.agent.as_mut().filter(|_| !self.is_cut_off) else { return };
        let report = |agent: &Supervisor, commands_handled| {
            Some(NodeReport {
                shards: agent.statuses(),
                cached_weights: self.cached_weights.iter().cloned().collect(),
                pings: self.pings.clone(),
                commands_handled,
                ..report_of(&self.name, agent.hardware()?.0.clone())
            })
        };
        let Some(link) = &mut self.link else {
            if let Some(first) = report(agent, 0).filter(|_| rng.u8(..4) == 0) {
                fleet.agent_connected(first.clone(), now).unwrap();
                self.link = Some(Link { last: Some(first), ..Link::default() });
            }
            return;
        };
        while let Some(command) = link.commands.pop_front_if(|_| rng.u8(..4) > 0) {
            match command {
                Command::Ping(targets) => self.ping_targets = targets,
                command => agent.command(command, now),
            }
            link.handled += 1;
        }
        let latest = report(agent, link.handled);
        if latest != link.last {
            link.reports.extend(latest.clone());
            link.last = latest;
        }
        while let Some(report) = link.reports.pop_front_if(|_| rng.u8(..4) > 0) {
            fleet.agent_reported(report, now);
        }
    }
}
