//! The site under test: a controller, three nodes, two gateways and Redis, with auth, limits and sharing on.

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
    link::{Link, Upstream},
    schedule::{Component, Fault, FaultKind},
};
use crate::{
    Admin, Client, Deployment, Process, Redis, Sim,
    cluster::{ctl, kill_marked, signal},
    managed, marked_processes, model, own_address, until,
};

pub(super) const NODES: usize = 3;
pub(super) const GATEWAYS: usize = 2;
pub(super) const MODELS: [&str; 4] = ["direct", "relayed", "wide", "outside"];
/// The price of a prompt token and of a completion token, in millionths.
pub(super) const PRICE: [u64; 2] = [2, 5];
/// The path and limits of each key. The last key often reaches its limits.
pub(super) const KEYS: [(&str, &str); 3] = [
    ("acme/search/p/k", "--concurrency 1000 --tpm 100000000"),
    ("acme/ads/p/k", "--daily-budget 100000"),
    ("acme/ads/p/narrow", "--concurrency 4 --rpm 1200"),
];

const CLOCK_STEP_SECONDS: i64 = 3 * 86_400;

/// The processes and links of a chaos run.
pub(super) struct Rig {
    pub(super) files: Deployment,
    /// The controller, the agents and the pickers, unless they are dead.
    pub(super) roles: HashMap<Component, Process>,
    pub(super) redis: Redis,
    pub(super) keys: Vec<String>,
    pub(super) gateways: Vec<(Process, Client)>,
    /// Each gateway's number, and when its picker was killed.
    pub(super) picker_deaths: Vec<(usize, Instant)>,
    /// How many journal bits were flipped. Each may have cost one usage record.
    pub(super) flipped_bits: usize,
    /// The admin address of the latest controller.
    pub(super) admin_address: watch::Sender<SocketAddr>,
    clocks: Clocks,
    /// Engines that no agent runs, so that each can be put behind a link.
    pub(super) outside: Vec<Sim>,
    /// Each link, with the components at its ends.
    links: Vec<([Component; 2], Link)>,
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
            gateways: Vec::new(),
            picker_deaths: Vec::new(),
            outside: vec![Sim::start("--model outside").await, Sim::start("--model outside").await],
            links: Vec::new(),
            frozen_engines: HashMap::new(),
        };
        rig.create_links().await;
        rig.write_files();
        for component in [Component::Controller].into_iter().chain(controller_clients()) {
            rig.start_role(component).await;
        }
        for gateway in 0..GATEWAYS {
            rig.gateways.push(rig.files.envoy(&name_of(Component::Picker(gateway))).await);
        }
        rig.ctl("orgs create acme --monthly-budget 1000000").await;
        for (path, limits) in KEYS {
            rig.keys.push(rig.ctl(&format!("keys create -p {path} {limits}")).await.trim().into());
        }
        rig
    }

    async fn create_links(&mut self) {
        for component in controller_clients() {
            self.links.push((
                [component, Component::Controller],
                Link::to(Upstream::Unix(self.files.path("controller"))).await,
            ));
        }
        let redis = Upstream::Tcp(([127, 0, 0, 1], self.redis.port).into());
        for picker in (0..GATEWAYS).map(Component::Picker) {
            self.links.push(([picker, Component::Redis], Link::to(redis.clone()).await));
        }
        for (engine, sim) in (0..).zip(&self.outside) {
            self.links.push(([Component::Engine(engine); 2], Link::to(Upstream::Tcp(sim.address)).await));
        }
    }

    fn link(&self, ends: [Component; 2]) -> &Link {
        self.links.iter().find_map(|(own, link)| (*own == ends).then_some(link)).unwrap()
    }

    fn write_files(&self) {
        let write = |name: &str, text: String| fs::write(self.files.path(name), text).unwrap();
        write("settings.yaml", common_settings().to_string());
        for component in controller_clients() {
            let mut settings = common_settings();
            if let Component::Picker(_) = component {
                let url = format!("redis://{}", self.link([component, Component::Redis]).address);
                settings["redis"] = json!({"urls": [url], "leaseTtl": "5s"});
                settings["sharing"] = json!({"enabled": true});
            } else {
                settings["agent"] = json!({
                    "nodeName": name_of(component), "address": own_address(), "stopTimeout": "1s", "stallTimeout": "30s",
                    "simulate": {"gpus": 6, "hcas": 1}, "fabrics": [{"name": "ib", "hcas": ["mlx5_0"]}],
                });
            }
            write(&format!("{}.yaml", name_of(component)), settings.to_string());
        }
        let price = json!({"input": PRICE[0], "cachedInput": PRICE[0], "output": PRICE[1]});
        let placed = |name, delivery, replicas, tp, nodes| {
            let profile = json!({"engine": "sim", "gpuClass": "h100-80g", "tp": tp, "nodes": nodes});
            managed(name, json!({"replicas": replicas, "delivery": delivery, "price": price, "profiles": [profile]}))
        };
        let outside = [0, 1].map(|engine| self.link([Component::Engine(engine); 2]).address);
        let models = [
            placed(MODELS[0], "Direct", 2, 2, 1),
            placed(MODELS[1], "Relay", 3, 1, 1),
            placed(MODELS[2], "Direct", 2, 2, 2),
            model(MODELS[3], &outside, json!({"price": price})),
        ];
        write("models.yaml", models.concat());
    }

    async fn start_role(&mut self, component: Component) {
        let name = name_of(component);
        let line = if component == Component::Controller {
            format!("controller -f models.yaml --listen {}", self.files.socket(&name))
        } else {
            let role = match component {
                Component::Picker(_) => format!("epp --listen {}", self.files.socket(&name)),
                _ => "agent".into(),
            };
            format!(
                "{role} --config {name}.yaml --controller {}",
                self.link([component, Component::Controller]).address
            )
        };
        let line = format!("{line} --state-dir {name}-state --admin-listen 127.0.0.1:0");
        let mut command = self.files.llmgw(&Vec::from_iter(line.split(' ')));
        if !matches!(component, Component::Agent(_)) {
            self.clocks.attach(&name, &mut command);
        }
        let process = Process::spawn(&mut command);
        let admin = process.address("admin").await;
        if component == Component::Controller {
            self.admin_address.send_replace(admin);
        }
        self.roles.insert(component, process);
    }

    fn kill(&mut self, component: Component) {
        self.roles.remove(&component);
        if let Component::Picker(gateway) = component {
            self.picker_deaths.push((gateway, Instant::now()));
        }
    }

    /// Flips a bit in the middle of the picker's journal, which is in the header if there are no records.
    fn flip_a_bit(&mut self, picker: Component) {
        let path = self.files.path(&format!("{}-state/usage.journal", name_of(picker)));
        let mut journal = fs::read(&path).unwrap();
        let middle = journal.len() / 2;
        journal[middle] ^= 4;
        fs::write(path, journal).unwrap();
        self.flipped_bits += 1;
    }

    async fn lose_and_restore_store(&mut self) {
        self.kill(Component::Controller);
        fs::write(self.files.path("controller-state/store.db"), "").unwrap();
        self.start_role(Component::Controller).await;
        self.roles[&Component::Controller].logged("has been deleted or emptied").await;
        let restore = format!("restore {}", self.files.path("backup").display());
        if let Err(error) = ctl(&self.roles[&Component::Controller], &restore).await {
            assert!(error.contains("have not confirmed"), "{error}");
        }
    }

    pub(super) async fn inject(&mut self, (kind, component): Fault) {
        match (kind, component) {
            (FaultKind::FillDisk, _) => self.roles[&component].set_disk_full(true),
            (FaultKind::StepClock, _) => self.clocks.step(&name_of(component), CLOCK_STEP_SECONDS),
            (FaultKind::DamageJournal, _) => {
                // The picker is cut off first, so that its journal holds unsent records.
                for link in self.links_of(component) {
                    link.cut();
                }
                tokio::time::sleep(Duration::from_secs(1)).await;
                self.kill(component);
                for link in self.links_of(component) {
                    link.restore(true);
                }
                self.flip_a_bit(component);
            }
            (FaultKind::LoseStore, _) => {
                // No usage is stored after the backup, so the loss of the store may cost none.
                self.roles[&component].set_disk_full(true);
                self.ctl(&format!("backup {}", self.files.path("backup").display())).await;
            }
            (FaultKind::CutOff { .. }, _) => {
                for link in self.links_of(component) {
                    link.cut();
                }
            }
            (_, Component::Engine(choice)) => {
                let running =
                    Vec::from_iter(self.instances().iter().flat_map(|node| marked_processes(node).into_keys()));
                let Some(&id) = running.get(usize::from(choice) % running.len().max(1)) else { return };
                signal(id, if kind == FaultKind::Kill { Signal::KILL } else { Signal::STOP });
                if kind == FaultKind::Freeze {
                    self.frozen_engines.insert(choice, id);
                }
            }
            (FaultKind::Kill, Component::Redis) => self.redis.kill(),
            (FaultKind::Kill, Component::Node(node)) => {
                self.roles.remove(&Component::Agent(node));
                kill_marked(&self.instances()[node]);
            }
            (FaultKind::Kill, _) => self.kill(component),
            (FaultKind::Freeze, _) => self.signal(component, Signal::STOP),
        }
    }

    pub(super) async fn heal(&mut self, (kind, component): Fault) {
        match (kind, component) {
            (FaultKind::FillDisk, _) => self.roles[&component].set_disk_full(false),
            (FaultKind::StepClock, _) => self.clocks.step(&name_of(component), 0),
            (FaultKind::DamageJournal, _) => self.start_role(component).await,
            (FaultKind::LoseStore, _) => self.lose_and_restore_store().await,
            (FaultKind::CutOff { resets }, _) => {
                for link in self.links_of(component) {
                    link.restore(resets);
                }
            }
            // The controller must replace a killed engine itself.
            (_, Component::Engine(choice)) => {
                if let Some(id) = self.frozen_engines.remove(&choice) {
                    signal(id, Signal::CONT);
                }
            }
            (FaultKind::Kill, Component::Redis) => self.redis.restart().await,
            (FaultKind::Kill, Component::Node(node)) => self.start_role(Component::Agent(node)).await,
            (FaultKind::Kill, _) => self.start_role(component).await,
            (FaultKind::Freeze, _) => self.signal(component, Signal::CONT),
        }
    }

    fn signal(&self, component: Component, signal: Signal) {
        if component == Component::Redis { self.redis.signal(signal) } else { self.roles[&component].signal(signal) }
    }

    fn links_of(&self, component: Component) -> impl Iterator<Item = &Link> {
        let component =
            if let Component::Engine(choice) = component { Component::Engine(choice % 2) } else { component };
        self.links.iter().filter(move |(ends, _)| ends.contains(&component)).map(|(_, link)| link)
    }

    /// The instance id of each node's agent, which marks the processes that it starts.
    pub(super) fn instances(&self) -> Vec<String> {
        let path = |node| self.files.path(&format!("{}-state/instance", name_of(Component::Agent(node))));
        (0..NODES).filter_map(|node| fs::read_to_string(path(node)).ok()).collect()
    }

    /// The names and ids of the processes that a soak never kills.
    pub(super) fn spared(&self) -> Vec<(&'static str, u32)> {
        let roles =
            [("controller", Component::Controller), ("picker", Component::Picker(0)), ("agent", Component::Agent(0))];
        let mut spared = Vec::from(roles.map(|(name, component)| (name, self.roles[&component].id())));
        spared.push(("Envoy", self.gateways[0].0.id()));
        spared
    }

    pub(super) fn targets(&self) -> Targets {
        Targets { gateways: self.gateways.iter().map(|(_, client)| client.clone()).collect(), keys: self.keys.clone() }
    }

    pub(super) async fn admin(&self, component: Component) -> Admin {
        let admin = Admin::of(&self.roles[&component]).await;
        until(&format!("{component:?} is ready"), async || admin.is_ready().await).await;
        admin
    }

    pub(super) async fn ctl(&self, line: &str) -> String {
        ctl(&self.roles[&Component::Controller], line).await.unwrap()
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        self.roles.clear();
        for instance in &self.instances() {
            kill_marked(instance);
        }
    }
}

fn controller_clients() -> impl Iterator<Item = Component> {
    (0..NODES).map(Component::Agent).chain((0..GATEWAYS).map(Component::Picker))
}

pub(super) fn name_of(component: Component) -> String {
    format!("{component:?}").to_lowercase().replace(['(', ')'], "")
}

/// The timeouts are short, so that faults of a few seconds outlast them.
fn common_settings() -> Value {
    json!({
        "auth": {"enabled": true},
        "admission": {"queueTtl": "5s"},
        "timeouts": {"firstToken": "4s", "idle": "4s", "total": "15s"},
        "routing": {
            "scrapeInterval": "500ms", "cooldown": "1s", "maxCooldown": "4s",
            // This tree fills in minutes. The default takes longer than a soak, and would look like a leak.
            "prefix": {"approxTree": {"maxTreeSize": 20_000}},
        },
        "controller": {
            "heartbeatInterval": "500ms", "startupGrace": "2s", "lostAfter": "3s", "drainTimeout": "20s", "removalDelay": "1s",
            "restartBackoff": "200ms", "maxRestartBackoff": "2s", "quarantineFor": "20s",
        },
    })
}
