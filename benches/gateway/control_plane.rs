//! What a controller costs in a large fleet. The API server is real; the nodes, their agents and the engines are simulated.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::Path,
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use futures_util::{StreamExt, stream};
use kube::{
    Api,
    api::{ApiResource, DynamicObject, GroupVersionKind, Patch, PatchParams},
};
use llmgw_config::settings::Tls;
use llmgw_fleet::{Command, ShardState, ShardStatus};
use llmgw_proto::{
    MAX_SNAPSHOT_BYTES,
    authority::{Authority, Issued},
    tls::{Peer, Role},
    transport::Address,
    v1::{
        self, agent_message::Kind as AgentKind, agents_client::AgentsClient, control_message::Kind as ControlKind,
        routes_client::RoutesClient,
    },
};
use llmgw_testkit::{
    Deployment, Process, tools, until,
    virtual_cluster::{hardware, report_of},
};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::{sync::mpsc, task::JoinSet, time::sleep};
use tokio_stream::wrappers::ReceiverStream;

use crate::measure::{cpu_seconds, peak_mebibytes, print_header, quantile};

const NODES: usize = 1000;
const MODELS: usize = 200;
const REPLICAS: usize = 5;
const PHASE: Duration = Duration::from_secs(60);
const LOAD_TIME: Duration = Duration::from_secs(2);
const HEARTBEAT: Duration = Duration::from_secs(5);
const NAMESPACE: &str = "llmgw-models";

#[derive(Default)]
struct RouteDelays {
    /// When each replica's agent said that it was ready.
    ready: BTreeMap<String, Instant>,
    routed: usize,
    /// From then until the routes that have it arrived, in milliseconds.
    delays: Vec<f64>,
}

/// Measures the controller's process in one phase after another.
struct PhaseMeter {
    pid: u32,
    route_delays: Arc<Mutex<RouteDelays>>,
    began: Instant,
    cpu_before: f64,
}

impl PhaseMeter {
    fn start(pid: u32, route_delays: Arc<Mutex<RouteDelays>>) -> Self {
        Self { pid, route_delays, began: Instant::now(), cpu_before: cpu_seconds(&[pid]) }
    }

    /// Prints the row of the phase that has just ended, and begins the next.
    fn report(&mut self, phase: &str) {
        let began = std::mem::replace(&mut self.began, Instant::now());
        let cpu_now = cpu_seconds(&[self.pid]);
        let cpu_used = cpu_now - self.cpu_before;
        self.cpu_before = cpu_now;
        let seconds = began.elapsed().as_secs_f64();
        let delays = std::mem::take(&mut self.route_delays.lock().delays);
        let [median, p99, slowest] = [0.5, 0.99, 1.0].map(|share| {
            if delays.is_empty() { String::new() } else { format!("{:.0}", quantile(delays.clone(), share)) }
        });
        let load = cpu_used / seconds * 100.0;
        let peak = peak_mebibytes(&[self.pid]);
        println!(
            "| {phase} | {seconds:.0} | {load:.1} | {peak:.0} | {} | {median} | {p99} | {slowest} |",
            delays.len()
        );
    }
}

pub(crate) async fn run() {
    let Some(kubeconfig) = tools::variable("LLMGW_BENCH_KUBECONFIG") else { return };
    let client = connect(Path::new(&kubeconfig)).await;
    let mut tasks = JoinSet::new();
    set_up(&client, &mut tasks).await;

    let files = Deployment::new("", "tls: {ca: ca.pem, cert: server.pem, key: server-key.pem}");
    let ca = Authority::create(PHASE * 60).unwrap();
    let save = |name: &str, issued: &Issued| {
        let [cert, key] = [".pem", "-key.pem"].map(|suffix| files.path(&format!("{name}{suffix}")));
        fs::write(&cert, &issued.certificate).and_then(|()| fs::write(&key, &issued.key)).unwrap();
        Tls { ca: files.path("ca.pem"), cert: Some(cert), key: Some(key), token: None }
    };
    let authority = Authority::open(&ca).unwrap();
    save("ca", &ca);
    save("server", &authority.issue_server(vec!["127.0.0.1".into()], PHASE * 60).unwrap());
    let credentials =
        |role, name: &str| save(name, &authority.issue_client(&Peer { role, name: name.into() }, PHASE * 60).unwrap());
    let ports = ["--listen", "127.0.0.1:0", "--admin-listen", "127.0.0.1:0", "--webhook-listen", "127.0.0.1:0"];
    let controller = Process::spawn(
        files.llmgw(&["controller", "--kubernetes", "--state-dir", "state"]).args(ports).env("KUBECONFIG", kubeconfig),
    );
    let address = Address::from(controller.address("listen").await);
    let route_delays = Arc::<Mutex<RouteDelays>>::default();
    let admin = llmgw_testkit::Admin::of(&controller).await;
    until("it leads", async || admin.is_ready().await).await;

    let columns =
        ["Phase", "Seconds", "% of a core", "Peak MiB", "Replicas routed", "Delay p50, ms", "p99, ms", "Slowest, ms"];
    print_header(&format!("A controller with {NODES} agents and {MODELS} Models of {REPLICAS} replicas"), &columns);
    let mut phases = PhaseMeter::start(controller.id(), route_delays.clone());

    tasks.spawn(picker(address.clone(), credentials(Role::Picker, "picker"), route_delays.clone()));
    for name in (0..NODES).map(node_name) {
        tasks.spawn(agent(address.clone(), credentials(Role::Agent, &name), name, route_delays.clone()));
        sleep(HEARTBEAT / NODES as u32).await;
    }
    apply_all(&client, (0..MODELS).map(|number| model(number, "first"))).await;
    until("every replica is routed", async || route_delays.lock().routed == MODELS * REPLICAS).await;
    phases.report("all agents and Models come at once");
    sleep(PHASE / 2).await;
    phases.report("the controller writes its objects");
    sleep(PHASE).await;
    phases.report("settled");
    for number in 0..12 {
        apply_all(&client, [model(number, "second")]).await;
        sleep(PHASE / 12).await;
    }
    phases.report("a rollout begins every 5 s");
    assert!(tasks.try_join_next().is_none(), "an agent or the picker has lost its stream");
}

async fn connect(kubeconfig: &Path) -> kube::Client {
    let kubeconfig = kube::config::Kubeconfig::read_from(kubeconfig).unwrap();
    let config = kube::Config::from_custom_kubeconfig(kubeconfig, &Default::default()).await.unwrap();
    kube::Client::try_from(config).unwrap()
}

fn node_name(number: usize) -> String {
    format!("node-{number}")
}

fn model(number: usize, revision: &str) -> Value {
    let profile = json!({"engine": "sim", "gpuClass": "h100-80g", "tp": 4, "args": [revision]});
    object(
        "llmgw.dev/v1alpha1",
        "Model",
        &format!("model-{number}"),
        Some(NAMESPACE),
        json!({"replicas": REPLICAS, "profiles": [profile]}),
    )
}

fn object(version: &str, kind: &str, name: &str, namespace: Option<&str>, spec: Value) -> Value {
    json!({"apiVersion": version, "kind": kind, "metadata": {"name": name, "namespace": namespace}, "spec": spec})
}

async fn set_up(client: &kube::Client, tasks: &mut JoinSet<()>) {
    let definitions = llmgw_controller::kubernetes::definitions();
    let definitions = llmgw_config::yaml::documents("crds", definitions.as_bytes()).unwrap();
    apply_all(client, definitions.iter().map(|document| document.parse().unwrap())).await;
    apply_all(client, ["llmgw", NAMESPACE].map(|name| object("v1", "Namespace", name, None, json!({})))).await;
    let node = |number| {
        let mut node = object("v1", "Node", &node_name(number), None, json!({}));
        node["metadata"]["labels"] = json!({"hall": (number % 4).to_string()});
        node["status"] =
            json!({"allocatable": {"nvidia.com/gpu": "8"}, "conditions": [{"type": "Ready", "status": "True"}]});
        node
    };
    apply_all(client, (0..NODES).map(node)).await;
    let pool = |hall: usize| {
        let spec = json!({"gpuClass": "h100-80g", "nodeSelector": {"hall": hall.to_string()}});
        object("llmgw.dev/v1alpha1", "Pool", &format!("hall-{hall}"), None, spec)
    };
    apply_all(client, (0..4).map(pool)).await;
    // Kubernetes takes a node for dead after 50 s without these.
    let client = client.clone();
    tasks.spawn(async move {
        for number in (0..NODES).cycle() {
            let spec = json!({"renewTime": humantime::format_rfc3339_micros(SystemTime::now()).to_string()});
            let lease = object("coordination.k8s.io/v1", "Lease", &node_name(number), Some("kube-node-lease"), spec);
            tokio::spawn(apply(client.clone(), lease));
            sleep(Duration::from_secs(25) / NODES as u32).await;
        }
    });
}

async fn apply_all(client: &kube::Client, objects: impl IntoIterator<Item = Value>) {
    stream::iter(objects).for_each_concurrent(8, |object| apply(client.clone(), object)).await;
}

async fn apply(client: kube::Client, object: Value) {
    let text = |pointer| object.pointer(pointer).and_then(Value::as_str);
    let version = text("/apiVersion").unwrap();
    let kind = text("/kind").unwrap();
    let (group, version) = version.split_once('/').unwrap_or(("", version));
    let resource = ApiResource::from_gvk(&GroupVersionKind::gvk(group, version, kind));
    let api: Api<DynamicObject> = match text("/metadata/namespace") {
        Some(namespace) => Api::namespaced_with(client, namespace, &resource),
        None => Api::all_with(client, &resource),
    };
    let name = text("/metadata/name").unwrap();
    let params = PatchParams::apply("bench").force();
    let patch = Patch::Apply(&object);
    let began = Instant::now();
    // A new definition is not served at once.
    while let Err(error) = api.patch(name, &params, &patch).await {
        assert!(began.elapsed() < PHASE, "{kind} {name}: {error}");
        sleep(Duration::from_millis(100)).await;
    }
}

/// A simulated agent. Like a real one, it reports whenever a probe finds new temperatures, which is every third heartbeat.
async fn agent(controller: Address, tls: Tls, name: String, route_delays: Arc<Mutex<RouteDelays>>) {
    let mut report = report_of(&name, hardware(&name, "H100", 8, &["ib"]));
    let (sender, outbox) = mpsc::channel(4);
    let send = async |kind| sender.send(v1::AgentMessage { kind: Some(kind) }).await.unwrap();
    send(AgentKind::Report(report.clone().into())).await;
    let mut client = AgentsClient::new(controller.connect(Some(&tls)).await.unwrap());
    let mut inbox = client.attend(ReceiverStream::new(outbox)).await.unwrap().into_inner();
    let mut heartbeats = tokio::time::interval(HEARTBEAT);
    let mut count = fastrand::Rng::with_seed(name.bytes().map(u64::from).sum()).u32(..3);
    let mut loading = JoinSet::new();
    loop {
        let mut set_state = |id: &str, state| {
            for shard in report.shards.iter_mut().filter(|shard| shard.replica.id == id) {
                shard.state = state;
                shard.address = Some([127, 0, 0, 1].into());
            }
        };
        tokio::select! {
            message = inbox.message() => {
                let Some(ControlKind::Command(command)) = message.unwrap().unwrap().kind else { continue };
                match Command::try_from(command).unwrap() {
                    Command::Prepare(replica) => {
                        report.shards.push(ShardStatus::new(replica, ShardState::Prepared, Some(8000)));
                    }
                    Command::Start { replica, .. } => {
                        set_state(&replica, ShardState::Loading);
                        loading.spawn(async { sleep(LOAD_TIME).await; replica });
                    }
                    Command::Drain(replica) => set_state(&replica, ShardState::Draining),
                    Command::Stop(replica) => set_state(&replica, ShardState::Stopped),
                    Command::Forget(replica) => report.shards.retain(|shard| shard.replica.id != replica),
                    Command::Suspect(_) | Command::Pin { .. } | Command::Ping(_) => {}
                }
                report.commands_handled += 1;
            }
            Some(Ok(replica)) = loading.join_next() => {
                set_state(&replica, ShardState::Ready);
                route_delays.lock().ready.insert(replica, Instant::now());
            }
            _ = heartbeats.tick() => {
                count += 1;
                if !count.is_multiple_of(3) {
                    send(AgentKind::Heartbeat(v1::Heartbeat {})).await;
                    continue;
                }
                for gpu in &mut report.hardware.gpus {
                    gpu.temperature_c = Some(40 + count % 20);
                }
            }
        }
        send(AgentKind::Report(report.clone().into())).await;
    }
}

async fn picker(controller: Address, tls: Tls, route_delays: Arc<Mutex<RouteDelays>>) {
    let (sender, reports) = mpsc::channel(4);
    sender.send(v1::PickerReport::default()).await.unwrap();
    let mut client =
        RoutesClient::new(controller.connect(Some(&tls)).await.unwrap()).max_decoding_message_size(MAX_SNAPSHOT_BYTES);
    let mut snapshots = client.watch(ReceiverStream::new(reports)).await.unwrap().into_inner();
    while let Some(v1::RouteSnapshot { epoch, generation, models, .. }) = snapshots.message().await.unwrap() {
        let routed =
            BTreeSet::from_iter(models.into_iter().flat_map(|model| model.endpoints).map(|endpoint| endpoint.name));
        {
            let RouteDelays { ready, routed: count, delays } = &mut *route_delays.lock();
            for (_, ready_at) in ready.extract_if(.., |id, _| routed.contains(id)) {
                delays.push(ready_at.elapsed().as_secs_f64() * 1000.0);
            }
            *count = routed.len();
        }
        sender.send(v1::PickerReport { epoch, generation, ..Default::default() }).await.unwrap();
    }
}
