//! Disaggregated serving: one replica prefills, and another decodes.

use futures_util::future::join_all;
use llmgw_controller_core::views::ReplicaState;
use llmgw_testkit::{
    Cluster, Sim,
    hostile::{CAUSES_CLOSE, FragileEngine},
    managed, until,
    virtual_cluster::VirtualCluster,
};

use super::*;
use crate::placement::h100;

const PREFILL: &str = "x-llmgw-prefill-replica";

fn prompt(number: u32, words: usize, stream: bool) -> Value {
    let mut body = chat(6, stream);
    body["messages"][0]["content"] = format!("word{number} ").repeat(words).into();
    body
}

fn completion_text(response: &HttpResponse) -> String {
    assert_eq!(response.status, 200, "{}", response.text());
    let whole = response.text();
    String::from_iter(whole.split(r#""content":""#).skip(1).filter_map(|rest| rest.split('"').next()))
}

/// A gateway over prefill and decode engines. An engine's name is its role's letter and its fabric, or `whole`.
struct Fixture {
    gateway: Gateway,
    sims: Vec<Sim>,
    /// An engine outside the gateway that both prefills and decodes, and so gives the expected text.
    reference: Sim,
}

impl Fixture {
    async fn start(engine: &str, names: &[&str], extra: Value) -> Self {
        let handshake = if engine == "sglang" { "concurrent" } else { "sequential" };
        let mut sims = Vec::new();
        let mut prefills = Vec::new();
        let mut decodes = Vec::new();
        for name in names {
            let role = match &name[..1] {
                "p" => Some("Prefill"),
                "d" => Some("Decode"),
                _ => None,
            };
            let fabric = &name[1..2];
            let flags =
                role.map(|role| format!("--role {} --handshake {handshake} --fabric {fabric}", role.to_lowercase()));
            let model = if role == Some("Prefill") { "reader" } else { "sim" };
            let sim = Sim::start(&format!("{FAST} --model {model} {}", flags.unwrap_or_default())).await;
            let endpoint = json!({"url": format!("http://{}", sim.address), "name": name, "engine": engine, "role": role,
                "fabric": fabric, "bootstrapPort": sim.address.port()});
            if role == Some("Prefill") {
                prefills.push(endpoint)
            } else {
                decodes.push(endpoint)
            }
            sims.push(sim);
        }
        let mut spec = extra;
        spec["endpoints"] = decodes.into();
        spec["prefill"] = json!({"model": "reader", "minTokens": 200});
        let resources = managed("sim", spec) + &managed("reader", json!({"endpoints": prefills}));
        Self { gateway: Gateway::up(&resources, "").await, sims, reference: Sim::start(FAST).await }
    }

    /// Sends the request, checks its text, and returns the names of the replicas that prefilled and decoded.
    async fn replicas_used(&self, body: Value) -> [String; 2] {
        let response = self.gateway.post(CHAT, &body).await;
        let expected = Client::new(self.reference.address).post(CHAT, &[], body.to_string()).await.unwrap();
        assert_eq!(completion_text(&response), completion_text(&expected));
        assert!(!completion_text(&response).is_empty());
        [PREFILL, "x-llmgw-replica"].map(|name| response.header(name).rsplit('/').next().unwrap().to_owned())
    }
}

#[tokio::test]
async fn long_prompts_are_prefilled_on_the_decode_replicas_fabric_in_both_protocols() {
    for (engine, delivery) in [("vllm", "Direct"), ("vllm", "Relay"), ("sglang", "Direct")] {
        let fixture = Fixture::start(engine, &["pa", "pb", "da", "db", "dc"], json!({"delivery": delivery})).await;
        let used = join_all((0..24).map(|number| fixture.replicas_used(prompt(number, 400, number % 2 == 0)))).await;
        assert!(used.iter().all(|pair| *pair == ["pa", "da"] || *pair == ["pb", "db"]), "{used:?}");
        assert!(used.iter().any(|pair| *pair != used[0]), "one fabric did all the work");
        fixture.gateway.admin.settled().await;
        let waits = fixture.gateway.admin.metric("llmgw_admission_wait_seconds_count", &[]).await;
        assert_eq!(waits, 24.0, "each request is admitted once");
        let mut direct = chat(1, false);
        direct["model"] = "reader".into();
        assert_error(&fixture.gateway.post(CHAT, &direct).await, 404, "model_not_found");
    }
}

#[tokio::test]
async fn with_vllm_short_and_cached_prompts_and_failed_prefills_go_straight_to_decode() {
    let mut fixture = Fixture::start("vllm", &["pa", "da"], json!({})).await;
    assert_eq!(fixture.replicas_used(prompt(0, 20, true)).await, ["", "da"]);
    let response = fixture.gateway.post(CHAT, &prompt(1, 400, false)).await;
    assert_eq!(
        (response.header(PREFILL), &response.json()["usage"]["prompt_tokens_details"]["cached_tokens"]),
        ("reader/pa", &json!(402))
    );
    assert_eq!(
        fixture.gateway.record_of(&response).await["cached_tokens"],
        0,
        "a prompt that was read is charged in full"
    );
    assert_eq!(fixture.replicas_used(prompt(1, 400, true)).await, ["", "da"]);

    fixture.sims[0].set_faults(json!({"errorStatus": 500})).await;
    assert_eq!(fixture.replicas_used(prompt(2, 400, true)).await, ["", "da"]);
    assert_eq!(fixture.gateway.admin.metric("llmgw_prefills_total", &[r#"outcome="failed""#]).await, 1.0);
    let _port = fixture.sims.remove(0).kill().await;
    assert_eq!(fixture.replicas_used(prompt(3, 400, false)).await, ["", "da"]);
    fixture.gateway.admin.settled().await;
}

#[tokio::test]
async fn a_dropped_prefill_connection_counts_towards_the_limit_of_two_replicas() {
    for delivery in ["Direct", "Relay"] {
        let sim = Sim::start(FAST).await;
        let mut engines = Vec::new();
        for _ in 0..4 {
            engines.push(FragileEngine::before(sim.address).await);
        }
        let endpoint =
            |engine: &FragileEngine, role| json!({"url": format!("http://{}", engine.address), "role": role});
        let decodes = Vec::from_iter(engines[1..].iter().map(|engine| endpoint(engine, "Decode")));
        let spec = json!({"endpoints": decodes, "delivery": delivery, "prefill": {"model": "reader", "minTokens": 1}});
        let resources =
            managed("sim", spec) + &managed("reader", json!({"endpoints": [endpoint(&engines[0], "Prefill")]}));
        let gateway = Gateway::up(&resources, "").await;
        let body = json!({"model": "sim", "messages": [{"role": "user", "content": CAUSES_CLOSE}]});
        assert_error(&gateway.post(CHAT, &body).await, 503, "engine_unreachable");
        let broken = Vec::from_iter(engines.iter().map(FragileEngine::broken));
        assert_eq!((broken[0], broken.iter().sum::<usize>()), (1, 2), "{delivery}");
    }
}

#[tokio::test]
async fn a_client_that_disconnects_during_the_prefill_cancels_it_and_is_charged_for_its_prompt() {
    let fixture = Fixture::start("vllm", &["pa", "da"], json!({})).await;
    fixture.sims[0].set_faults(json!({"hang": true})).await;
    let request = open(&fixture.gateway.client, CHAT, &[], prompt(0, 400, true));
    fixture.sims[0].until_holding(1).await;
    request.abort();
    fixture.sims[0].until_holding(0).await;
    let record = fixture.gateway.process.logged("client_gone").await;
    assert!(record["prompt_tokens"].as_u64() > Some(400) && record["estimated"] == true, "{record}");
    fixture.gateway.admin.settled().await;
}

#[tokio::test]
async fn with_sglang_a_failed_prefill_falls_back_to_another_and_then_to_an_aggregated_replica() {
    let fixture = Fixture::start("sglang", &["pa1", "pa2", "da", "whole"], json!({})).await;
    assert_eq!(fixture.replicas_used(prompt(0, 20, true)).await, ["", "whole"]);
    // Of two idle prefill replicas, the first is chosen.
    fixture.sims[0].set_faults(json!({"errorStatus": 500})).await;
    assert_eq!(fixture.replicas_used(prompt(1, 400, true)).await, ["pa2", "da"]);
    assert_eq!(fixture.gateway.admin.metric("llmgw_prefills_total", &[r#"outcome="failed""#]).await, 1.0);
    fixture.sims[1].set_faults(json!({"errorStatus": 500})).await;
    assert_eq!(fixture.replicas_used(prompt(2, 400, false)).await, ["", "whole"]);
    fixture.gateway.admin.settled().await;

    let alone = Fixture::start("sglang", &["pa", "da"], json!({})).await;
    assert_eq!(alone.replicas_used(prompt(0, 20, true)).await, ["pa", "da"]);
    alone.sims[0].set_faults(json!({"errorStatus": 500})).await;
    assert_error(&alone.gateway.post(CHAT, &prompt(1, 400, true)).await, 503, "engine_unreachable");
    alone.gateway.admin.settled().await;
}

#[tokio::test]
async fn simulated_engines_refuse_a_wrong_handshake() {
    let start = async |flags: &str| Sim::start(&format!("{FAST} {flags}")).await;
    let post = async |sim: &Sim, id: &str, mut body: Value, fields: &Value| {
        body.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
        Client::new(sim.address).post(CHAT, &[("x-request-id", id)], body.to_string()).await.unwrap()
    };
    let prefill = start("--role prefill").await;
    let decode = start("--role decode").await;
    let other_fabric = start("--role decode --fabric b").await;
    let remote_decode = json!({"kv_transfer_params": {"do_remote_decode": true, "do_remote_prefill": false}});
    for (sim, body) in [(&prefill, chat(2, false)), (&prefill, chat(1, true)), (&decode, chat(1, false))] {
        assert_eq!(post(sim, "a", body, &remote_decode).await.status, 400);
    }
    for (sim, id, body, status) in [
        (&decode, "b", chat(2, false), 400),
        (&decode, "a", prompt(1, 9, false), 400),
        (&other_fabric, "a", chat(2, false), 400),
        (&decode, "a", chat(2, false), 200),
    ] {
        let transfer_params = json!({"kv_transfer_params": post(&prefill, "a", chat(1, false), &remote_decode).await.json()["kv_transfer_params"]});
        assert_eq!(post(sim, id, body, &transfer_params).await.status, status);
    }

    let prefill = start("--role prefill --handshake concurrent").await;
    let decode = start("--role decode --handshake concurrent").await;
    for (sim, fields) in [(&decode, &json!({})), (&prefill, &remote_decode)] {
        assert_eq!(post(sim, "a", chat(2, false), fields).await.status, 400);
    }
    let room = json!({"bootstrap_host": "127.0.0.1", "bootstrap_port": prefill.address.port(), "bootstrap_room": 7});
    let (prefill_response, decode_response) =
        tokio::join!(post(&prefill, "a", chat(2, false), &room), post(&decode, "a", prompt(1, 9, false), &room));
    assert_eq!((prefill_response.status, decode_response.status), (400, 400));
}

fn pair(decodes: u32, prefills: u32) -> String {
    let profile = |role| json!([{"engine": "sim", "gpuClass": "h100-80g", "role": role, "args": Vec::from_iter(FAST.split(' '))}]);
    managed("a-reader", json!({"replicas": prefills, "profiles": profile("Prefill")}))
        + &managed(
            "sim",
            json!({"replicas": decodes, "profiles": profile("Decode"), "prefill": {"model": "a-reader", "minTokens": 200}}),
        )
}

fn fabrics(cluster: &VirtualCluster, model: &str) -> Vec<String> {
    let replicas =
        cluster.replicas().into_iter().filter(|replica| replica.model == model && replica.state == ReplicaState::Ready);
    let mut fabrics = Vec::from_iter(replicas.map(|replica| replica.fabric.unwrap()));
    fabrics.sort();
    fabrics
}

#[test]
fn prefill_is_placed_beside_decode_and_follows_it_to_another_fabric() {
    let nodes = vec![h100("bare", 8, &[]), h100("x1", 2, &["x"]), h100("x2", 1, &["x"]), h100("y1", 3, &["y"])];
    let mut cluster = VirtualCluster::new(nodes.clone(), &pair(4, 1), 1);
    cluster.run(60);
    let decodes = fabrics(&cluster, "sim");
    let prefills = fabrics(&cluster, "a-reader");
    assert!(decodes.len() == 4 && prefills.len() == 1, "{decodes:?} {prefills:?}");
    assert_eq!(decodes.iter().filter(|fabric| **fabric == prefills[0]).count(), 2);

    let mut cluster =
        VirtualCluster::new(vec![h100("x1", 1, &["x"]), h100("x2", 1, &["x"]), h100("y1", 2, &["y"])], &pair(1, 1), 1);
    cluster.run(60);
    assert_eq!([fabrics(&cluster, "sim"), fabrics(&cluster, "a-reader")], [["x"], ["x"]]);
    let node = cluster.replicas().into_iter().find(|replica| replica.model == "sim").unwrap().shards.remove(0).node;
    cluster.fleet().cordon(&node, llmgw_controller_core::Cordon::Draining).unwrap();
    cluster.run(120);
    assert_eq!([fabrics(&cluster, "sim"), fabrics(&cluster, "a-reader")], [["y"], ["y"]]);
}

#[tokio::test]
async fn managed_prefill_and_decode_engines_are_paired() {
    let cluster = Cluster::start(
        &pair(1, 1),
        &[("a", json!({"simulate": {"gpus": 2, "hcas": 1}, "fabrics": [{"name": "x", "hcas": ["mlx5_0"]}]}))],
    )
    .await;
    cluster.settled("sim", 1).await;
    let prefill_replica = cluster.settled("a-reader", 1).await.remove(0);
    let mut number = 0;
    until("a prompt is handed over", async || {
        number += 1;
        let response = cluster.client.post(CHAT, &[], prompt(number, 400, true).to_string()).await.unwrap();
        !completion_text(&response).is_empty() && response.header(PREFILL) == prefill_replica["name"]
    })
    .await;
}
