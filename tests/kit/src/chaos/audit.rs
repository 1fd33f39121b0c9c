//! The invariants that are checked once the faults have ended.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    time::Duration,
};

use http::Method;
use serde_json::Value;

use super::{
    clients::{self, RequestOutcome, RequestSpec, Sent},
    rig::{GATEWAYS, KEYS, MODELS, NODES, PRICE, Rig, name_of},
    schedule::Component,
};
use crate::{Client, cluster::variable_of, marked_processes, metric, until};

const UNFINISHED_STATUS: u64 = 102;
/// A record is in the journal 200 ms after its request, but a loaded machine's disk may take far longer.
const MAX_JOURNAL_DELAY: Duration = Duration::from_secs(3);

pub(super) fn every_request_ended_properly(sent: &[Sent]) {
    let improper = Vec::from_iter(
        sent.iter().filter(|sent| matches!(sent.ending, RequestOutcome::Hung | RequestOutcome::Wrong(_))),
    );
    assert!(improper.is_empty(), "{} requests, such as {:#?}", improper.len(), &improper[..improper.len().min(5)]);
    for model in MODELS {
        let own = || sent.iter().filter(|sent| sent.request.model == model && sent.ending != RequestOutcome::Left);
        let whole = own().filter(|sent| matches!(sent.ending, RequestOutcome::Whole(_))).count();
        let all = own().count();
        assert!(whole * 3 > all, "only {whole} of {all} answers of {model} were whole");
    }
    assert!(sent.iter().any(|sent| sent.ending.name() == "gateway_unavailable"), "the faults did no harm");
}

/// Every Model has its replicas, and each node runs their shards and no others.
pub(super) async fn fleet_recovers(rig: &Rig) {
    let controller = rig.admin(Component::Controller).await;
    until("the fleet has recovered, with no process left over", async || {
        let models = controller.list("models").await;
        let replicas = controller.list("replicas").await;
        let runs_its_own = |(node, instance): (usize, &String)| {
            let is_here = |replica: &&Value| {
                replica["shards"]
                    .as_array()
                    .unwrap()
                    .iter()
                    .any(|shard| shard["node"] == name_of(Component::Agent(node)))
            };
            let wanted = replicas
                .iter()
                .filter(is_here)
                .map(|replica| format!("{instance}/{}", replica["name"].as_str().unwrap()));
            let running = marked_processes(instance).into_keys().filter_map(|id| variable_of(id, "LLMGW_SHARD"));
            // A shard is a shim and its engine.
            sorted(running) == sorted(wanted.flat_map(|marker| [marker.clone(), marker]))
        };
        models.iter().filter(|model| model["status"] == "Ready").count() == MODELS.len()
            && replicas.iter().all(|replica| replica["state"] == "Ready")
            && rig.instances().iter().enumerate().all(runs_its_own)
    })
    .await;
}

/// The leases of killed pickers go away. The clients must still be sending, because Redis removes an expired lease only
/// when another request counts against the same limit.
pub(super) async fn orphaned_leases_expire(rig: &Rig) {
    let earlier = rig.redis.lease_names();
    until("no lease from before the recovery is left", async || rig.redis.lease_names().is_disjoint(&earlier)).await;
}

fn sorted(texts: impl Iterator<Item = String>) -> Vec<String> {
    let mut texts = Vec::from_iter(texts);
    texts.sort();
    texts
}

pub(super) async fn serves_every_model(rig: &Rig) {
    for (gateway, model) in (0..GATEWAYS).flat_map(|gateway| MODELS.map(|model| (gateway, model))) {
        let request = RequestSpec { gateway, key: 0, model, words: 1, tokens: 2, stream: true, leaves: false };
        let is_served =
            async || matches!(clients::send(&rig.targets(), request, 0).await.ending, RequestOutcome::Whole(_));
        until(&format!("gateway {gateway} serves {model}"), is_served).await;
    }
}

pub(super) async fn nothing_is_held(rig: &Rig) {
    for gateway in 0..GATEWAYS {
        let picker = rig.admin(Component::Picker(gateway)).await;
        picker.settled().await;
        for name in ["reservations_open", "usage_pending", "relay_bytes", "limiter_degraded", "usage_dropped_total"] {
            picker.until_zero(&format!("llmgw_{name}")).await;
        }
        picker.until_metric("llmgw_live_pickers", &[], GATEWAYS as f64).await;
    }
    until("no lease is left in Redis", async || rig.redis.leases() == 0).await;
    let replicas = rig.admin(Component::Controller).await.list("replicas").await;
    let placed = replicas.iter().map(|replica| replica["endpoint"].as_str().unwrap().parse().unwrap());
    for engine in placed.chain(rig.outside.iter().map(|sim| sim.address)).map(Client::new) {
        let running = async || metric(&engine.get("/metrics").await.unwrap().text(), "vllm:num_requests_running", &[]);
        until("the engine is idle", async || running().await == 0.0).await;
    }
}

/// Compares the stored usage with what the clients saw, and returns how many complete responses have no record.
/// A record may be lost only just before its picker is killed, or once for each flipped bit.
pub(super) async fn usage_adds_up(rig: &Rig, sent: &[Sent]) -> usize {
    let items = async |line: String| -> Vec<Value> {
        serde_json::from_value(serde_json::from_str::<Value>(&rig.ctl(&line).await).unwrap()["items"].take()).unwrap()
    };
    let mut lost = 0;
    let mut damaged = 0;
    for (key, (path, _)) in KEYS.into_iter().enumerate() {
        let records = items(format!("usage {path} --requests --limit 200000 -o json")).await;
        let by_id = BTreeMap::from_iter(records.iter().map(|record| (record["requestId"].as_str().unwrap(), record)));
        assert_eq!(by_id.len(), records.len(), "a request was stored twice");
        for record in &records {
            assert_eq!(micros(&record["cost"]), cost(tokens_of(record)), "{record}");
        }
        let sums = items(format!("usage {path} -o json")).await;
        let stored = records.iter().map(|record| micros(&record["cost"])).sum();
        assert_eq!((sums[0]["requests"].as_u64(), micros(&sums[0]["cost"])), (Some(records.len() as u64), stored));

        let mut unrecorded = 0;
        for sent in sent.iter().filter(|sent| sent.request.key == key) {
            let killed_its_picker = |(gateway, at): &(usize, _)| {
                *gateway == sent.request.gateway && (sent.began..sent.ended + MAX_JOURNAL_DELAY).contains(at)
            };
            let may_be_lost = rig.picker_deaths.iter().any(killed_its_picker);
            let max_cost = cost([sent.request.words * 2 + 20, sent.request.tokens]);
            match (by_id.get(&*sent.id), &sent.ending) {
                (Some(record), _) if record["status"] == UNFINISHED_STATUS => {
                    damaged += usize::from(!may_be_lost);
                    unrecorded += max_cost;
                }
                (Some(record), RequestOutcome::Whole(reported)) => {
                    assert_eq!((&record["status"], tokens_of(record)), (&200.into(), *reported))
                }
                (Some(record), _) => assert!(tokens_of(record)[1] <= sent.request.tokens, "{record} for {sent:?}"),
                (None, ending) if may_be_lost => {
                    lost += usize::from(matches!(ending, RequestOutcome::Whole(_)));
                    unrecorded += max_cost;
                }
                (None, RequestOutcome::Whole(_) | RequestOutcome::Left) => {
                    damaged += 1;
                    unrecorded += max_cost;
                }
                (None, _) => {}
            }
            assert!(damaged <= rig.flipped_bits, "no final record of {sent:?}");
        }
        for (_, gateway) in &rig.gateways {
            let spent = async || {
                let response = gateway.open(Method::GET, "/me", &[("x-api-key", &rig.keys[key])], "").await.unwrap();
                micros(&response.finish().await.unwrap().json()["levels"]["key"]["month"]["spent"])
            };
            until("the gateway knows what the store has", async || spent().await >= stored).await;
            assert!(spent().await <= stored + unrecorded, "{path} is held to have spent more than it can have");
        }
    }
    lost + damaged
}

fn tokens_of(record: &Value) -> [u64; 2] {
    ["promptTokens", "completionTokens"].map(|name| record[name].as_u64().unwrap())
}

fn cost([prompt, completion]: [u64; 2]) -> u64 {
    prompt * PRICE[0] + completion * PRICE[1]
}

/// A decimal amount of money, in millionths.
fn micros(amount: &Value) -> u64 {
    (amount.as_str().unwrap().parse::<f64>().unwrap() * 1e6).round() as u64
}

pub(super) async fn no_process_is_left(rig: &Rig) {
    fs::write(rig.files.path("models.yaml"), "# none").unwrap();
    let left =
        || BTreeSet::from_iter(rig.instances().iter().flat_map(|instance| marked_processes(instance).into_keys()));
    assert_eq!(rig.instances().len(), NODES);
    until("every engine has ended with its Model", async || left().is_empty()).await;
}
