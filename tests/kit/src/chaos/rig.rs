//! The site that is harmed: a controller, three nodes, two gateways and Redis, with auth, limits and sharing on.

use std::{
    collections::HashMap,
    fs,
    net::SocketAddr,
    time::{Duration, Instant},
};

use rustix::process::Signal;
use serde_json::{Value, json};
use tokio::sync::watch;

use super::{
    clients::Targets,
    clock::Clocks,
    link::{Far, Link},
    schedule::{Fault, Harm, Part},
};
use crate::{
    Admin, Client, Deployment, Process, Redis, Sim,
    cluster::{ctl, kill_marked, signal},
    managed, marked_processes, model, own_address, until,
};

pub(super) const NODES: usize = 3;
pub(super) const GATEWAYS: usize = 2;
pub(super) const MODELS: [&str; 4] = ["direct", "relayed", "wide", "outside"];
/// In millionths, for a token of the prompt and for one of the answer.
pub(super) const PRICE: [u64; 2] = [2, 5];
/// The last one's limits are often reached.
pub(super) const KEYS: [(&str, &str); 3] = [
    ("acme/search/p/k", "--concurrency 1000 --tpm 100000000"),
    ("acme/ads/p/k", "--daily-budget 100000"),
    ("acme/ads/p/narrow", "--concurrency 4 --rpm 1200"),
];

const CLOCK_STEP_SECONDS: i64 = 3 * 86_400;

pub(super) struct Rig {
    pub(super) files: Deployment,
    /// The controller, the agents and the pickers, unless they are dead.
    pub(super) roles: HashMap<Part, Process>,
    pub(super) redis: Redis,
    pub(super) keys: Vec<String>,
    pub(super) doors: Vec<(Process, Client)>,
    /// Each gateway's number, and when its picker was killed.
    pub(super) picker_deaths: Vec<(usize, Instant)>,
    /// Each may have cost one record.
    pub(super) flipped_bits: usize,
    /// Of the latest controller.
    pub(super) admin_address: watch::Sender<SocketAddr>,
    clocks: Clocks,
    /// Engines that no agent runs, so that a link can stand before each.
    pub(super) outside: Vec<Sim>,
    /// With the parts at their ends.
    links: Vec<([Part; 2], Link)>,
    frozen_engines: HashMap<u8, u32>,
}

impl Rig {
    pub(super) async fn start() -> Self {
        let files = Deployment::new("", "");
        let mut rig = Self {
            clocks: Clocks::build(&files),
            files,
            flipped_bits: 0,
            admin_address: watch::Sender::new(([127, 0, 0, 1], 0).into()),
            roles: HashMap::new(),
            redis: Redis::start().await,
            keys: Vec::new(),
            doors: Vec::new(),
            picker_deaths: Vec::new(),
            outside: vec![Sim::start("--model outside").await, Sim::start("--model outside").await],
            links: Vec::new(),
            frozen_engines: HashMap::new(),
        };
        rig.lay_links().await;
        rig.write_files();
        for part in [Part::Controller].into_iter().chain(dialling_parts()) {
            rig.start_role(part).await;
        }
        for gateway in 0..GATEWAYS {
            rig.doors.push(rig.files.envoy(&name_of(Part::Picker(gateway))).await);
        }
        rig.ctl("orgs create acme --monthly-budget 1000000").await;
        for (path, limits) in KEYS {
            rig.keys.push(rig.ctl(&format!("keys create -p {path} {limits}")).await.trim().into());
        }
        rig
    }

    async fn lay_links(&mut self) {
        for part in dialling_parts() {
            self.links.push(([part, Part::Controller], Link::to(Far::Unix(self.files.path("controller"))).await));
        }
        let redis = Far::Tcp(([127, 0, 0, 1], self.redis.port).into());
        for picker in (0..GATEWAYS).map(Part::Picker) {
            self.links.push(([picker, Part::Redis], Link::to(redis.clone()).await));
        }
        for (engine, sim) in (0..).zip(&self.outside) {
            self.links.push(([Part::Engine(engine); 2], Link::to(Far::Tcp(sim.address)).await));
        }
    }

    fn link(&self, ends: [Part; 2]) -> &Link {
        self.links.iter().find_map(|(own, link)| (*own == ends).then_some(link)).unwrap()
    }

    fn write_files(&self) {
        let write = |name: &str, text: String| fs::write(self.files.path(name), text).unwrap();
        write("settings.yaml", common_settings().to_string());
        for part in dialling_parts() {
            let mut settings = common_settings();
            if let Part::Picker(_) = part {
                let url = format!("redis://{}", self.link([part, Part::Redis]).address);
                (settings["redis"], settings["sharing"]) =
                    (json!({"urls": [url], "leaseTtl": "5s"}), json!({"enabled": true}));
            } else {
                settings["agent"] = json!({
                    "nodeName": name_of(part), "address": own_address(), "stopTimeout": "1s", "stallTimeout": "30s",
                    "simulate": {"gpus": 6, "hcas": 1}, "fabrics": [{"name": "ib", "hcas": ["mlx5_0"]}],
                });
            }
            write(&format!("{}.yaml", name_of(part)), settings.to_string());
        }
        let price = json!({"input": PRICE[0], "cachedInput": PRICE[0], "output": PRICE[1]});
        let placed = |name, delivery, replicas, tp, nodes| {
            let profile = json!({"engine": "sim", "gpuClass": "h100-80g", "tp": tp, "nodes": nodes});
            managed(name, json!({"replicas": replicas, "delivery": delivery, "price": price, "profiles": [profile]}))
        };
        let outside = [0, 1].map(|engine| self.link([Part::Engine(engine); 2]).address);
        let models = [
            placed(MODELS[0], "Direct", 2, 2, 1),
            placed(MODELS[1], "Relay", 3, 1, 1),
            placed(MODELS[2], "Direct", 2, 2, 2),
            model(MODELS[3], &outside, json!({"price": price})),
        ];
        write("models.yaml", models.concat());
    }

    async fn start_role(&mut self, part: Part) {
        let name = name_of(part);
        let line = if part == Part::Controller {
            format!("controller -f models.yaml --listen {}", self.files.socket(&name))
        } else {
            let role = match part {
                Part::Picker(_) => format!("epp --listen {}", self.files.socket(&name)),
                _ => "agent".into(),
            };
            format!("{role} --config {name}.yaml --controller {}", self.link([part, Part::Controller]).address)
        };
        let line = format!("{line} --state-dir {name}-state --admin-listen 127.0.0.1:0");
        let mut command = self.files.llmgw(&Vec::from_iter(line.split(' ')));
        if !matches!(part, Part::Agent(_)) {
            self.clocks.attach(&name, &mut command);
        }
        let process = Process::spawn(&mut command);
        let admin = process.address("admin").await;
        if part == Part::Controller {
            self.admin_address.send_replace(admin);
        }
        self.roles.insert(part, process);
    }

    fn kill(&mut self, part: Part) {
        self.roles.remove(&part);
        if let Part::Picker(gateway) = part {
            self.picker_deaths.push((gateway, Instant::now()));
        }
    }

    /// In the middle of its records, or in its header if it has none.
    fn flip_a_bit(&mut self, picker: Part) {
        let path = self.files.path(&format!("{}-state/usage.journal", name_of(picker)));
        let mut journal = fs::read(&path).unwrap();
        let middle = journal.len() / 2;
        journal[middle] ^= 4;
        fs::write(path, journal).unwrap();
        self.flipped_bits += 1;
    }

    async fn lose_and_restore_store(&mut self) {
        self.kill(Part::Controller);
        fs::write(self.files.path("controller-state/store.db"), "").unwrap();
        self.start_role(Part::Controller).await;
        self.roles[&Part::Controller].logged("has been deleted or emptied").await;
        let restore = format!("restore {}", self.files.path("backup").display());
        if let Err(error) = ctl(&self.roles[&Part::Controller], &restore).await {
            assert!(error.contains("have not confirmed"), "{error}");
        }
    }

    pub(super) async fn harm(&mut self, (harm, part): Fault) {
        match (harm, part) {
            (Harm::FillDisk, _) => self.roles[&part].set_disk_full(true),
            (Harm::StepClock, _) => self.clocks.step(&name_of(part), CLOCK_STEP_SECONDS),
            (Harm::DamageJournal, _) => {
                // So that its journal has records.
                self.links_of(part).for_each(Link::cut);
                tokio::time::sleep(Duration::from_secs(1)).await;
                self.kill(part);
                self.links_of(part).for_each(|link| link.mend(true));
                self.flip_a_bit(part);
            }
            (Harm::LoseStore, _) => {
                // No usage is stored after the backup, so the loss of the store may cost none.
                self.roles[&part].set_disk_full(true);
                self.ctl(&format!("backup {}", self.files.path("backup").display())).await;
            }
            (Harm::CutOff { .. }, _) => self.links_of(part).for_each(Link::cut),
            (_, Part::Engine(choice)) => {
                let running =
                    Vec::from_iter(self.instances().iter().flat_map(|node| marked_processes(node).into_keys()));
                let Some(&id) = running.get(usize::from(choice) % running.len().max(1)) else { return };
                signal(id, if harm == Harm::Kill { Signal::KILL } else { Signal::STOP });
                self.frozen_engines.extend((harm == Harm::Freeze).then_some((choice, id)));
            }
            (Harm::Kill, Part::Redis) => self.redis.kill(),
            (Harm::Kill, Part::Node(node)) => {
                self.roles.remove(&Part::Agent(node));
                kill_marked(&self.instances()[node]);
            }
            (Harm::Kill, _) => self.kill(part),
            (Harm::Freeze, _) => self.signal(part, Signal::STOP),
        }
    }

    pub(super) async fn heal(&mut self, (harm, part): Fault) {
        match (harm, part) {
            (Harm::FillDisk, _) => self.roles[&part].set_disk_full(false),
            (Harm::StepClock, _) => self.clocks.step(&name_of(part), 0),
            (Harm::DamageJournal, _) => self.start_role(part).await,
            (Harm::LoseStore, _) => self.lose_and_restore_store().await,
            (Harm::CutOff { resets }, _) => self.links_of(part).for_each(|link| link.mend(resets)),
            // One that was killed is for the controller to replace.
            (_, Part::Engine(choice)) => {
                self.frozen_engines.remove(&choice).into_iter().for_each(|id| signal(id, Signal::CONT))
            }
            (Harm::Kill, Part::Redis) => self.redis.restart().await,
            (Harm::Kill, Part::Node(node)) => self.start_role(Part::Agent(node)).await,
            (Harm::Kill, _) => self.start_role(part).await,
            (Harm::Freeze, _) => self.signal(part, Signal::CONT),
        }
    }

    fn signal(&self, part: Part, signal: Signal) {
        if part == Part::Redis { self.redis.signal(signal) } else { self.roles[&part].signal(signal) }
    }

    fn links_of(&self, part: Part) -> impl Iterator<Item = &Link> {
        let part = if let Part::Engine(choice) = part { Part::Engine(choice % 2) } else { part };
        self.links.iter().filter(move |(ends, _)| ends.contains(&part)).map(|(_, link)| link)
    }

    /// What marks each node's processes.
    pub(super) fn instances(&self) -> Vec<String> {
        let path = |node| self.files.path(&format!("{}-state/instance", name_of(Part::Agent(node))));
        (0..NODES).filter_map(|node| fs::read_to_string(path(node)).ok()).collect()
    }

    pub(super) fn spared(&self) -> Vec<(&'static str, u32)> {
        let roles = [("controller", Part::Controller), ("picker", Part::Picker(0)), ("agent", Part::Agent(0))];
        roles
            .map(|(name, part)| (name, self.roles[&part].id()))
            .into_iter()
            .chain([("Envoy", self.doors[0].0.id())])
            .collect()
    }

    pub(super) fn targets(&self) -> Targets {
        Targets { doors: self.doors.iter().map(|(_, client)| client.clone()).collect(), keys: self.keys.clone() }
    }

    pub(super) async fn admin(&self, part: Part) -> Admin {
        let admin = Admin::of(&self.roles[&part]).await;
        until(&format!("{part:?} is ready"), async || admin.is_ready().await).await;
        admin
    }

    pub(super) async fn ctl(&self, line: &str) -> String {
        ctl(&self.roles[&Part::Controller], line).await.unwrap()
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        self.roles.clear();
        self.instances().iter().for_each(|instance| kill_marked(instance));
    }
}

fn dialling_parts() -> impl Iterator<Item = Part> {
    (0..NODES).map(Part::Agent).chain((0..GATEWAYS).map(Part::Picker))
}

pub(super) fn name_of(part: Part) -> String {
    format!("{part:?}").to_lowercase().replace(['(', ')'], "")
}

/// Short times, so that faults of a few seconds outlast them.
fn common_settings() -> Value {
    json!({
        "auth": {"enabled": true},
        "admission": {"queueTtl": "5s"},
        "timeouts": {"firstToken": "4s", "idle": "4s", "total": "15s"},
        "routing": {
            "scrapeInterval": "500ms", "cooldown": "1s", "maxCooldown": "4s",
            // It fills in minutes. The default takes longer than a soak, and would look like a leak.
            "prefix": {"approxTree": {"maxTreeSize": 20_000}},
        },
        "controller": {
            "heartbeatInterval": "500ms", "startupGrace": "2s", "lostAfter": "3s", "drainTimeout": "20s", "removalDelay": "1s",
            "restartBackoff": "200ms", "maxRestartBackoff": "2s", "quarantineFor": "20s",
        },
    })
}
