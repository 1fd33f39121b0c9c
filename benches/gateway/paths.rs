//! The ways from a client to one engine that the benchmarks compare.

use std::{any::Any, net::SocketAddr, process::Command};

use llmgw_testkit::{Client, Deployment, Process, Site, model, until};
use serde_json::{Value, json};

use crate::{do_nothing, loads, peer_programs};

/// Sets every rate limit and a budget, all too high for a benchmark to reach.
const LIMITS: &str = "--rpm 1000000000 --tpm 1000000000 --concurrency 1000000 --monthly-budget 1000000";
/// A placeholder of the same length as a real key.
const ANY_KEY: &str = "sk-llmgw-0000000000000000000000000000000000000000000";

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Delivery {
    Direct,
    Relay,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Path {
    EngineAlone,
    PlainEnvoy,
    DoNothing(Delivery),
    Llmgw(Delivery),
    Router(&'static str),
    LiteLlm,
}

/// A path whose processes are running. They stop when this is dropped.
pub(crate) struct RunningPath {
    pub(crate) client: Client,
    pub(crate) authorization: String,
    /// The processes whose cost counts. For llmgw: Envoy, the picker and the controller.
    pub(crate) pids: Vec<u32>,
    /// Whether the gateway may split and join a response's events.
    pub(crate) rewrites_events: bool,
    _guards: Box<dyn Any>,
}

impl RunningPath {
    fn new(client: Client, key: &str, pids: Vec<u32>, guards: impl Any) -> Self {
        Self { client, authorization: format!("Bearer {key}"), pids, rewrites_events: false, _guards: Box::new(guards) }
    }

    pub(crate) fn client_with_key(&self) -> Client {
        self.client.clone().with_key(self.authorization.trim_start_matches("Bearer "))
    }
}

impl Path {
    pub(crate) fn name(self) -> String {
        match self {
            Self::EngineAlone => "engine alone".into(),
            Self::PlainEnvoy => "plain Envoy".into(),
            Self::DoNothing(delivery) => format!("do-nothing server, {delivery:?}"),
            Self::Llmgw(delivery) => format!("llmgw, {delivery:?}"),
            Self::Router(program) => program.into(),
            Self::LiteLlm => "LiteLLM".into(),
        }
    }

    pub(crate) async fn start(self, engine: SocketAddr) -> RunningPath {
        let of_peer = |(address, peer): (SocketAddr, Process), files| {
            RunningPath::new(Client::new(address), ANY_KEY, vec![peer.id()], (peer, files))
        };
        let files = Deployment::new("", "");
        let running = match self {
            Self::EngineAlone => RunningPath::new(Client::new(engine), ANY_KEY, Vec::new(), ()),
            Self::PlainEnvoy => {
                let config = without_ext_proc(files.envoy_config("none"), engine);
                let (envoy, address) = files.envoy_with("plain", &config).await;
                RunningPath::new(Client::new(address), ANY_KEY, vec![envoy.id()], (envoy, files))
            }
            Self::DoNothing(delivery) => do_nothing(delivery, engine).await,
            Self::Llmgw(delivery) => llmgw(delivery, engine).await,
            Self::Router(program) => of_peer(peer_programs::router(program, "--policy round_robin", &[engine]), files),
            Self::LiteLlm => of_peer(peer_programs::litellm(engine, ANY_KEY, &files.path("litellm.yaml")), files),
        };
        until("it serves", async || loads::is_served(&running).await).await;
        RunningPath { rewrites_events: self == Self::LiteLlm, ..running }
    }
}

async fn do_nothing(delivery: Delivery, engine: SocketAddr) -> RunningPath {
    let files = Deployment::new("", "");
    let args = [do_nothing::COMMAND, &format!("{delivery:?}"), &files.socket("picker"), &engine.to_string()];
    let picker = Process::spawn(Command::new(std::env::current_exe().unwrap()).args(args));
    picker.logged("listening").await;
    let config = files.envoy_config("picker");
    let (envoy, address) = files.envoy_with("picker", &config).await;
    RunningPath::new(Client::new(address), ANY_KEY, vec![envoy.id(), picker.id()], (envoy, picker, files))
}

async fn llmgw(delivery: Delivery, engine: SocketAddr) -> RunningPath {
    let spec = json!({"delivery": format!("{delivery:?}"), "each": {"maxConcurrency": loads::SLOTS}});
    llmgw_serving(&[engine], spec, "runtime: {workers: 1}").await
}

/// With auth, limits and accounting on.
pub(crate) async fn llmgw_serving(engines: &[SocketAddr], mut spec: Value, settings: &str) -> RunningPath {
    spec["price"] = json!({"input": 2, "cachedInput": 1, "output": 5});
    let site = Site::start(&model("sim", engines, spec), settings, 1).await;
    site.ctl(&format!("teams create -p bench/team {LIMITS}")).await;
    let key = site.key(&format!("bench/team/project/key {LIMITS}")).await;
    let gateway = &site.gateways[0];
    let pids = vec![gateway.envoy.id(), gateway.picker.id(), site.controller.as_ref().unwrap().id()];
    RunningPath::new(gateway.client.clone(), &key, pids, site)
}

fn without_ext_proc(mut config: Value, engine: SocketAddr) -> Value {
    let http = &mut config["static_resources"]["listeners"][0]["filter_chains"][0]["filters"][0]["typed_config"];
    http["http_filters"].as_array_mut().unwrap().retain(|filter| filter["name"] == "envoy.filters.http.router");
    http["route_config"]["virtual_hosts"][0]["routes"][0] =
        json!({"match": {"prefix": "/"}, "route": {"cluster": "engines", "timeout": "0s"}});
    let address = json!({"socket_address": {"address": engine.ip().to_string(), "port_value": engine.port()}});
    let cluster = &mut config["static_resources"]["clusters"][0];
    *cluster = json!({
        "name": "engines",
        "circuit_breakers": cluster["circuit_breakers"],
        "load_assignment": {"cluster_name": "engines", "endpoints": [{"lb_endpoints": [{"endpoint": {"address": address}}]}]},
    });
    config
}
