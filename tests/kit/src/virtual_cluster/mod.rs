//! The real controller core and the real agent cores, with simulated engines and one picker, on a virtual clock.
//!
//! Messages and actions take a random time. It panics as soon as a GPU has two engines, or a replica spans fabrics or cards.

mod node;

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use fastrand::Rng;
pub use llmgw_agent_core::supervisor::Observation;
use llmgw_agent_core::supervisor::TICK;
use llmgw_config::Settings;
use llmgw_controller_core::{
    Catalog, Checkpoint, ClusterNode, Event, Fleet, PickerReport, ResourceFile, Route,
    views::{ModelStatus, ModelView, ReplicaView},
};
use llmgw_fleet::{Hardware, Load, ReplicaSpec, Time};
pub use node::{BAD_FLAG, Engine, VirtualNode, hardware, report_of};

/// A controller, its nodes and a picker, which advance together one tick at a time.
pub struct VirtualCluster {
    pub now: Time,
    pub nodes: BTreeMap<String, VirtualNode>,
    pub controller: Option<Fleet>,
    /// The controller's state file.
    pub checkpoint: Option<Checkpoint>,
    pub picker: VirtualPicker,
    /// Every replica of which an engine was started, in order.
    pub started: Vec<String>,
    /// Replicas whose leader was stopped while it worked and the picker used it.
    pub cut: Vec<String>,
    pub events: Vec<Event>,
    pub rng: Rng,
    /// The nodes as Kubernetes reports them. It is `None` outside Kubernetes.
    cluster_nodes: Option<BTreeMap<String, ClusterNode>>,
    settings: Settings,
    catalog: Catalog,
}

/// A stand-in for a picker, which receives routes and reports the load that the test sets.
#[derive(Default)]
pub struct VirtualPicker {
    pub routes: Vec<Route>,
    /// For how long its requests stay on a replica after that has left its routes.
    pub request_time: Duration,
    /// Whether it fails to notice replicas that do not answer.
    pub is_blind: bool,
    /// Open sequences, by served name.
    pub loads: BTreeMap<String, f64>,
    /// The share of each model's responses that miss its SLO.
    pub miss_share: f64,
    generation: u64,
    last_routed: BTreeMap<String, Time>,
}

pub fn catalog(resources: &str) -> Catalog {
    let file = ResourceFile { name: "models.yaml".into(), bytes: resources.into() };
    Catalog::from_files(&[file], &Settings::default()).unwrap_or_else(|problems| panic!("{problems}"))
}

impl VirtualCluster {
    pub fn new(nodes: impl IntoIterator<Item = (impl Into<String>, Hardware)>, resources: &str, seed: u64) -> Self {
        let node = |(name, hardware): (_, _)| {
            let name: String = Into::into(name);
            (name.clone(), VirtualNode::new(&name, hardware))
        };
        let mut cluster = Self {
            now: Duration::from_secs(1_000_000),
            nodes: nodes.into_iter().map(node).collect(),
            controller: None,
            checkpoint: None,
            picker: VirtualPicker { request_time: Duration::from_secs(20), ..VirtualPicker::default() },
            started: Vec::new(),
            cut: Vec::new(),
            events: Vec::new(),
            rng: Rng::with_seed(seed),
            cluster_nodes: None,
            settings: Settings::default(),
            catalog: catalog(resources),
        };
        cluster.start_controller();
        cluster
    }

    /// Each node is ready, and offers all its GPUs. Must be called before the first step.
    pub fn on_kubernetes(mut self) -> Self {
        let cluster_node = |node: &VirtualNode| ClusterNode {
            exists: true,
            is_ready: true,
            allocatable_gpus: node.hardware.gpus.len() as u32,
            ..ClusterNode::default()
        };
        self.cluster_nodes = Some(self.nodes.iter().map(|(name, node)| (name.clone(), cluster_node(node))).collect());
        self.checkpoint = Some(Checkpoint::default());
        self.start_controller();
        self
    }

    pub fn change_cluster_node(&mut self, node: &str, change: impl FnOnce(&mut ClusterNode)) {
        let cluster_nodes = self.cluster_nodes.as_mut().unwrap();
        change(cluster_nodes.get_mut(node).unwrap());
        if let Some(fleet) = &mut self.controller {
            fleet.set_cluster_nodes(cluster_nodes.clone());
        }
    }

    pub fn apply(&mut self, resources: &str) {
        self.catalog = catalog(resources);
        if let Some(fleet) = &mut self.controller {
            fleet.set_catalog(self.catalog.clone());
        }
    }

    pub fn crash_controller(&mut self) {
        self.controller = None;
        self.picker.generation = 0;
        for node in self.nodes.values_mut() {
            node.drop_link();
        }
    }

    /// Starts a controller in place of any that is running.
    pub fn start_controller(&mut self) {
        self.crash_controller();
        let checkpoint =
            self.checkpoint.as_ref().map(|checkpoint| serde_json::from_value(serde_json::json!(checkpoint)).unwrap());
        let random_bytes = [(); 32].map(|()| self.rng.u8(..));
        let mut fleet =
            Fleet::new(self.settings.controller.clone(), self.catalog.clone(), checkpoint, random_bytes, self.now);
        if let Some(cluster_nodes) = self.cluster_nodes.clone() {
            fleet = fleet.in_cluster(cluster_nodes, 0);
        }
        self.controller = Some(fleet);
    }

    pub fn fleet(&mut self) -> &mut Fleet {
        self.controller.as_mut().unwrap()
    }

    pub fn node(&mut self, name: &str) -> &mut VirtualNode {
        self.nodes.get_mut(name).unwrap()
    }

    pub fn model(&self, name: &str) -> ModelView {
        self.controller.as_ref().unwrap().model_views(self.now).into_iter().find(|model| model.name == name).unwrap()
    }

    pub fn replicas(&self) -> Vec<ReplicaView> {
        self.controller.as_ref().unwrap().replica_views()
    }

    pub fn engines(&self) -> impl Iterator<Item = &Engine> {
        self.nodes.values().flat_map(|node| node.engines.values())
    }

    /// Whether all its engines are alive and loaded.
    pub fn answers(&self, replica: &ReplicaSpec) -> bool {
        let engine = |node: &str| self.nodes[node].engines.get(&replica.id);
        replica.shards.iter().all(|shard| engine(&shard.node).is_some_and(|engine| engine.is_loaded(self.now)))
    }

    fn answering(&self) -> BTreeSet<String> {
        let replicas = self.engines().map(|engine| &engine.launch.replica);
        replicas.filter(|replica| self.answers(replica)).map(|replica| replica.id.clone()).collect()
    }

    /// The replicas behind a name to which the picker sends requests, and that answer them.
    pub fn serving(&self, name: &str) -> usize {
        let is_it = |route: &&Route| route.served_name == name || route.aliases.iter().any(|alias| alias == name);
        let answering = self.answering();
        let endpoints = self.picker.routes.iter().filter(is_it).flat_map(|route| &route.endpoints);
        endpoints.filter(|endpoint| answering.contains(&endpoint.name)).count()
    }

    pub fn run(&mut self, seconds: u64) {
        self.watch(seconds, |_| {});
    }

    /// Calls `look` after every step.
    pub fn watch(&mut self, seconds: u64, mut look: impl FnMut(&Self)) {
        let end = self.now + Duration::from_secs(seconds);
        while self.now < end {
            self.step();
            look(self);
        }
    }

    #[track_caller]
    pub fn until(&mut self, what: &str, mut condition: impl FnMut(&Self) -> bool) {
        let end = self.now + Duration::from_secs(3 * 3600);
        while !condition(self) {
            assert!(
                self.now < end,
                "gave up waiting until {what}: {:#?}",
                self.controller.as_ref().map(|fleet| fleet.model_views(self.now))
            );
            self.step();
        }
    }

    /// Every model has exactly its replicas, they are routed, and no other engine runs.
    pub fn is_settled(&self) -> bool {
        let Some(fleet) = &self.controller else { return false };
        let models = fleet.model_views(self.now);
        let is_whole = |model: &ModelView| {
            matches!(model.status, ModelStatus::Ready | ModelStatus::Idle)
                && self.serving(&model.served_name) == model.replicas as usize
        };
        if !models.iter().all(is_whole) {
            return false;
        }
        let replicas = fleet.replica_views();
        let wanted_replicas: usize = models.iter().map(|model| model.replicas as usize).sum();
        let shard_count: usize = replicas.iter().map(|replica| replica.shards.len()).sum();
        replicas.len() == wanted_replicas && self.engines().count() == shard_count
    }

    #[track_caller]
    pub fn settle(&mut self) {
        self.until("the fleet has settled", Self::is_settled);
        // Wait for `minReady` to pass.
        self.run(10);
    }

    fn step(&mut self) {
        self.now += TICK;
        let answering = self.answering();
        let now = self.now;
        let mut started = Vec::new();
        let mut stopped = Vec::new();
        for node in self.nodes.values_mut() {
            node.step(&answering, &mut started, &mut stopped, &mut self.rng, now);
            if let Some(fleet) = &mut self.controller {
                node.exchange(fleet, &mut self.rng, now);
            }
        }
        for replica in started {
            self.check_shape(&replica);
            if !self.started.contains(&replica.id) {
                self.started.push(replica.id.clone());
            }
        }
        self.cut.extend(
            stopped.into_iter().filter(|id| answering.contains(id) && self.picker.last_routed.contains_key(id)),
        );
        self.picker.update_last_routed(now);

        let Some(fleet) = &mut self.controller else { return };
        fleet.reconcile(now);
        self.events.extend(fleet.take_events());
        if let Some(checkpoint) = fleet.checkpoint() {
            self.checkpoint = Some(checkpoint);
        }
        for (to, command) in fleet.take_commands() {
            self.nodes.get_mut(&to).unwrap().send(command);
        }
        // New routes reach the picker after a random delay.
        if let Some((generation, routes)) = fleet.routes()
            && generation != self.picker.generation
            && self.rng.bool()
        {
            self.picker.generation = generation;
            self.picker.routes = routes.to_vec();
            self.picker.update_last_routed(now);
        }
        fleet.picker_reported(0, self.picker.report(&answering));
    }

    fn check_shape(&self, replica: &ReplicaSpec) {
        let mut cards = BTreeSet::new();
        let mut rails = BTreeSet::new();
        for shard in &replica.shards {
            let VirtualNode { hardware, lacks_driver, .. } = &self.nodes[&shard.node];
            // Without a driver the controller knows no card by name, and the kubelet hands out any.
            let gpus = hardware.gpus.iter().filter(|gpu| *lacks_driver || shard.gpus.contains(&gpu.uuid));
            let gpus = gpus.take(shard.gpus.len());
            cards.extend(gpus.clone().map(|gpu| (gpu.name.clone(), Some(gpu.class.clone()))));
            assert_eq!(gpus.count() as u32, replica.workload.gpus_per_node, "{replica:?}");
            let ports = hardware.ports.iter().filter(|port| shard.hcas.contains(&port.name()));
            rails.insert(Vec::from_iter(ports.map(|port| (port.fabric.clone(), port.link_layer))));
        }
        assert!(cards.len() <= 1 && cards.iter().all(|(_, class)| *class == replica.workload.gpu_class), "{replica:?}");
        assert_eq!((replica.shards.len() as u32, rails.len()), (replica.workload.nodes, 1), "{replica:?}");
        let ports: BTreeSet<_> = rails.into_iter().flatten().collect();
        assert_eq!(
            ports.len(),
            usize::from(replica.shards.len() > 1 || replica.workload.role.is_some()),
            "{replica:?}"
        );
    }
}

impl VirtualPicker {
    fn routed(&self) -> impl Iterator<Item = &String> {
        self.routes.iter().flat_map(|route| &route.endpoints).map(|endpoint| &endpoint.name)
    }

    /// Records the replicas that are routed now, and forgets those whose last requests have ended.
    fn update_last_routed(&mut self, now: Time) {
        let routed: Vec<String> = self.routed().cloned().collect();
        self.last_routed.extend(routed.into_iter().map(|name| (name, now)));
        self.last_routed.retain(|_, at| now <= *at + self.request_time);
    }

    fn report(&self, answering: &BTreeSet<String>) -> PickerReport {
        let routed: BTreeSet<String> = self.routed().cloned().collect();
        PickerReport {
            serving_as: Some("picker".into()),
            generation: self.generation,
            lingering: self.last_routed.keys().filter(|name| !routed.contains(*name)).cloned().collect(),
            ejected: routed.difference(answering).filter(|_| !self.is_blind).cloned().collect(),
            loads: self
                .loads
                .iter()
                .map(|(model, &sequences)| {
                    (
                        model.clone(),
                        Load { sequences, answers: 10.0, misses: self.miss_share * 10.0, ..Load::default() },
                    )
                })
                .collect(),
        }
    }
}
