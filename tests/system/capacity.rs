//! `ctl bench` and `ctl plan`.

use std::collections::BTreeMap;

use fastrand::Rng;
use llmgw_controller_core::{
    Checkpoint, Fleet,
    capacity::{Measurement, Ramp, Shape, Step},
};
use llmgw_fleet::Time;
use llmgw_testkit::{
    Sim, managed, model, own_address, resource, until,
    virtual_cluster::{VirtualCluster, catalog, hardware, report_of},
};

use super::*;
use crate::placement::{h100, on_h100};

fn measurement(resources: &str, profile: &str, concurrency: u32, requests_per_second: f64) -> Measurement {
    let profiles = catalog(resources).models.into_iter().find(|model| model.name == "m").unwrap().profiles;
    let within = Step { concurrency, requests: 1, requests_per_second, ..Step::default() };
    let steps = vec![within.clone(), Step { concurrency: concurrency + 1, ttft_p99_ms: 1e6, ..within }];
    Measurement {
        revision: profiles.iter().find(|candidate| candidate.workload.profile == profile).unwrap().workload.revision(),
        engine_version: Some("1".into()),
        measured_at: 1,
        shape: Shape { prompt_tokens: 512, output_tokens: 128 },
        had_traffic: false,
        ramps: vec![Ramp { prefix_percent: 0, steps }],
    }
}

/// Records a result for a profile of the model `m`.
pub(crate) fn measure(cluster: &mut VirtualCluster, resources: &str, profile: &str, concurrency: u32, rate: f64) {
    cluster.fleet().record_measurement("m", profile, measurement(resources, profile, concurrency, rate)).unwrap();
}

/// The hardware that a replica of one profile needs, with its throughput and cost.
struct ReplicaKind {
    class: usize,
    gpus_per_node: u32,
    nodes: usize,
    rate: f64,
    cost: f64,
}

/// The nodes, sorted, after placing a replica on those in the bit mask `set`. Returns `None` if it does not fit.
fn allocate(kind: &ReplicaKind, nodes: &[(usize, u32)], set: u32) -> Option<Vec<(usize, u32)>> {
    let mut rest = nodes.to_vec();
    for (index, (class, free)) in rest.iter_mut().enumerate() {
        if (set >> index) & 1 == 0 {
            continue;
        }
        if *class != kind.class {
            return None;
        }
        *free = free.checked_sub(kind.gpus_per_node)?;
    }
    rest.sort_unstable();
    Some(rest)
}

/// The least cost of serving `rate`, found by trying every replica on every set of nodes. Each node is its class and its free GPUs.
fn brute_force(
    kinds: &[ReplicaKind],
    nodes: Vec<(usize, u32)>,
    rate: f64,
    max_replicas: u32,
    known: &mut BTreeMap<String, f64>,
) -> f64 {
    if rate <= 0.0 {
        return 0.0;
    }
    if max_replicas == 0 {
        return f64::INFINITY;
    }
    let key = format!("{nodes:?} {rate} {max_replicas}");
    if let Some(cost) = known.get(&key) {
        return *cost;
    }
    let mut best = f64::INFINITY;
    for kind in kinds {
        // Each bit of `set` selects one node.
        for set in 1_u32..1 << nodes.len() {
            if set.count_ones() as usize == kind.nodes
                && let Some(rest) = allocate(kind, &nodes, set)
            {
                best = best.min(kind.cost + brute_force(kinds, rest, rate - kind.rate, max_replicas - 1, known));
            }
        }
    }
    known.insert(key, best);
    best
}

#[test]
fn a_plan_costs_what_brute_force_finds() {
    const CLASSES: [&str; 2] = ["H100", "A100"];
    let class = |index: usize| format!("{}-80g", CLASSES[index].to_lowercase());
    let mut feasible = 0;
    let mut mixed = 0;
    for seed in 0..600 {
        let mut rng = Rng::with_seed(seed);
        let costs = CLASSES.map(|_| f64::from(rng.u32(1..=12)) / 4.0);
        let kinds = Vec::from_iter((0..rng.usize(2..=4)).map(|_| {
            let class = rng.usize(..2);
            let (gpus_per_node, nodes) = [(1, 1), (2, 1), (4, 1), (4, 2)][rng.usize(..4)];
            let gpus = gpus_per_node * nodes as u32;
            ReplicaKind {
                class,
                gpus_per_node,
                nodes,
                rate: rng.u32(2 * gpus..=5 * gpus).into(),
                cost: costs[class] * f64::from(gpus),
            }
        }));
        let profiles = kinds.iter().enumerate().map(|(index, kind)| {
            let name = format!("p{index}");
            let tp = kind.gpus_per_node * kind.nodes as u32;
            json!({"name": name, "engine": "sim", "gpuClass": class(kind.class), "tp": tp, "nodes": kind.nodes})
        });
        let max_replicas = rng.u32(2..=9);
        let rate = f64::from(rng.u32(1..=36));
        let pool = |index: usize| {
            resource(
                "Pool",
                &class(index),
                json!({"gpuClass": class(index), "fabric": {"name": "ib"}, "relativeCost": costs[index]}),
            )
        };
        let spec = json!({"scaling": {"min": 0, "max": max_replicas}, "profiles": Vec::from_iter(profiles)});
        let resources = pool(0) + &pool(1) + &managed("m", spec);
        let mut fleet =
            Fleet::new(Default::default(), catalog(&resources), Some(Checkpoint::default()), [0; 32], Time::ZERO);
        let nodes = Vec::from_iter((0..rng.usize(2..=5)).map(|_| (rng.usize(..2), rng.u32(1..=6).min(4))));
        for (index, (class, free)) in nodes.iter().enumerate() {
            let name = format!("n{index}");
            let mut hardware = hardware(&name, CLASSES[*class], 4, &["ib"]);
            for gpu in hardware.gpus.iter_mut().skip(*free as usize) {
                gpu.busy = true;
            }
            fleet.agent_connected(report_of(&name, hardware), Time::ZERO).unwrap();
        }
        for (index, kind) in kinds.iter().enumerate() {
            let profile = format!("p{index}");
            fleet.record_measurement("m", &profile, measurement(&resources, &profile, 8, kind.rate)).unwrap();
        }

        let plan = fleet.plan("m", rate).unwrap();
        let least = brute_force(&kinds, nodes, rate, max_replicas, &mut BTreeMap::new());
        assert_eq!(plan.feasible.then_some(plan.cost), least.is_finite().then_some(least), "seed {seed}: {plan:?}");
        assert_eq!(plan.feasible, plan.requests_per_second >= rate, "seed {seed}");
        feasible += u32::from(plan.feasible);
        mixed += u32::from(plan.feasible && plan.mix.len() > 1);
    }
    assert!((200..560).contains(&feasible) && mixed > 40, "{feasible} feasible, {mixed} mixed");
}

#[test]
fn an_applied_result_steers_routing_until_it_is_stale() {
    let resources = |arg: &str| {
        let profile = |name: &str, class: &str, arg: &str| json!({"name": name, "engine": "sim", "gpuClass": class, "maxConcurrency": 64, "args": [arg]});
        managed(
            "m",
            json!({"replicas": 2, "profiles": [profile("big", "h100-80g", "-a"), profile("small", "a100-80g", arg)]}),
        )
    };
    let mut cluster =
        VirtualCluster::new([h100("h", 1, &[]), ("a", hardware("a", "A100", 1, &[]))], &resources("-a"), 1);
    let routing = |cluster: &mut VirtualCluster| {
        cluster.run(200);
        let mut endpoints = cluster.picker.routes[0].endpoints.clone();
        endpoints.sort_by(|a, b| b.pool.cmp(&a.pool));
        Vec::from_iter(
            endpoints
                .iter()
                .map(|endpoint| (endpoint.weight, endpoint.max_concurrency.unwrap(), endpoint.target_waiting)),
        )
    };
    let stale = |cluster: &mut VirtualCluster| {
        Vec::from_iter(cluster.fleet().benchmark_views().into_iter().map(|view| view.stale))
    };
    let unmeasured = (100, 64, None);
    cluster.settle();
    for (profile, concurrency, rate) in [("big", 40, 10.0), ("small", 12, 2.5)] {
        measure(&mut cluster, &resources("-a"), profile, concurrency, rate);
    }
    assert_eq!(routing(&mut cluster), [unmeasured, unmeasured]);
    for profile in ["big", "small"] {
        cluster.fleet().apply_measurement("m", Some(profile)).unwrap();
    }
    measure(&mut cluster, &resources("-a"), "big", 1, 1.0);
    cluster.run(1);
    cluster.start_controller();
    assert_eq!(routing(&mut cluster), [(100, 40, Some(0)), (25, 12, Some(0))]);

    cluster.apply(&resources("-b"));
    assert_eq!(routing(&mut cluster), [(100, 40, Some(0)), unmeasured]);
    cluster.node("h").engine_version = "2".into();
    for engine in cluster.node("h").engines.values_mut() {
        engine.kill();
    }
    assert_eq!(routing(&mut cluster), [unmeasured, unmeasured]);
    let reasons = ["the engine was version 1, and is now 2", "the profile has changed since"];
    assert_eq!(stale(&mut cluster), reasons.map(|why| Some(why.into())));
    assert_eq!(cluster.events.iter().filter(|event| event.what == "benchmark stale").count(), 2);
    let plan = cluster.fleet().plan("m", 1.0).unwrap();
    assert!(
        !plan.feasible
            && plan.notes[0].contains("stale")
            && cluster.fleet().apply_measurement("m", Some("big")).is_err()
    );
}

#[test]
fn a_model_in_use_gets_a_replica_for_the_benchmark_that_clients_never_see() {
    let mut cluster = VirtualCluster::new([h100("a", 2, &[])], &on_h100("m", 1, json!({})), 1);
    cluster.settle();
    let serving = cluster.replicas().remove(0).name;
    let begin = |cluster: &mut VirtualCluster| {
        let now = cluster.now;
        cluster
            .fleet()
            .begin_bench("m", None, None, now)
            .map(|target| target.replica)
            .map_err(|error| error.to_string())
    };
    assert_eq!(begin(&mut cluster), Ok(serving.clone()));
    assert!(begin(&mut cluster).unwrap_err().contains("already"));
    cluster.picker.loads.insert("m".into(), 1.0);
    cluster.run(1);
    assert!(cluster.fleet().bench_readiness("m").unwrap_err().to_string().starts_with("clients have begun"));
    cluster.fleet().end_bench("m");

    cluster.picker.loads.clear();
    cluster.run(60);
    assert_ne!(begin(&mut cluster).unwrap(), serving);
    cluster.watch(60, |cluster| assert_eq!(cluster.serving("m"), 1));
    assert_eq!(cluster.engines().count(), 2);
    cluster.start_controller();
    cluster.settle();
    assert_eq!(cluster.replicas().remove(0).name, serving);

    cluster.picker.loads.insert("m".into(), 1.0);
    cluster.apply(&on_h100("m", 2, json!({})));
    cluster.settle();
    assert!(begin(&mut cluster).unwrap_err().contains("too few free GPUs; --replica m-"));
}

#[tokio::test]
async fn the_benchmark_finds_a_simulated_engines_capacity() {
    // A step takes 20 ms plus 10 ms per sequence. With 8 sequences that is 100 ms, so 6 tokens take 0.6 s.
    let args =
        ["--step-time", "20ms", "--sequence-time", "10ms", "--prefill-token-time", "0s", "--context-token-time", "0s"];
    let resources =
        managed("m", json!({"slo": {"tpotP99": "108ms"}, "profiles": [{"name": "p", "engine": "sim", "args": args}]}));
    let gateway = Gateway::up(&resources, &format!("agent: {{address: {}}}", own_address())).await;
    gateway.settled("m", 1).await;
    let folder = tempfile::tempdir().unwrap();
    let plot = folder.path().join("plot.svg");
    assert!(gateway.ctl("plan m --target-rps 30").await.unwrap_err().contains("no mix serves 30"));
    assert!(gateway.ctl("bench m --profile q").await.unwrap_err().contains("no profile `q`; there are: p"));

    let short = gateway
        .ctl("bench m --output-tokens 2 --max-concurrency 1 --step-duration 100ms --apply --plot /dev/null")
        .await;
    assert!(short.unwrap_err().contains("raise --max-concurrency"));

    let run =
        format!("bench m --profile p --output-tokens 6 --step-duration 1s --apply --plot {} -o json", plot.display());
    let result: Value = serde_json::from_str(&gateway.ctl(&run).await.unwrap()).unwrap();
    for (field, known) in [("maxConcurrencyAtSlo", 8.0), ("requestsPerSecond", 8.0 / 0.6)] {
        assert!((result["capacities"][0][field].as_f64().unwrap() / known - 1.0).abs() <= 0.15, "{result}");
    }
    assert_eq!(result["engineVersion"], "0.32.0");
    assert_eq!(
        std::fs::read_to_string(&plot).unwrap().matches("<circle").count(),
        2 * result["ramps"][0]["steps"].as_array().unwrap().len()
    );
    gateway
        .admin
        .until_metric("llmgw_endpoint_slots", &[], result["applied"]["maxConcurrency"].as_f64().unwrap())
        .await;
    let plan: Value = serde_json::from_str(&gateway.ctl("plan m --target-rps 32 -o json").await.unwrap()).unwrap();
    assert_eq!(plan["mix"][0]["replicas"], 3, "{plan}");
    assert!(gateway.ctl("get benchmarks m/p").await.unwrap().contains("Status: applied"));

    gateway.write_resources(&resources.replace("20ms", "21ms"));
    gateway.admin.until_metric("llmgw_capacity_profile_stale", &[r#"model="m""#, r#"profile="p""#], 1.0).await;
    gateway.ctl("bench m --forget").await.unwrap();
    until("it is forgotten", async || gateway.admin.list("benchmarks").await.is_empty()).await;
}

#[tokio::test]
async fn a_prefix_sweep_reports_cache_hits_and_engine_errors() {
    let sim = Sim::start("--step-time 1ms --max-model-len 1000").await;
    let gateway = Gateway::up(&model("sim", &[sim.address], json!({"slo": {"ttftP99": "1m"}})), "").await;
    let run =
        "bench sim --sweep-prefix --output-tokens 4 --max-concurrency 2 --step-duration 100ms --plot /dev/null -o json";
    let result: Value =
        serde_json::from_str(&gateway.ctl(&format!("{run} --prompt-tokens 320")).await.unwrap()).unwrap();
    let cached = Vec::from_iter(
        result["ramps"].as_array().unwrap().iter().map(|ramp| ramp["steps"][1]["cachedPercent"].as_f64().unwrap()),
    );
    assert_eq!(cached, [0.0, 50.0, 90.0], "{result}");
    let error = gateway.ctl(&format!("{run} --prompt-tokens 2000")).await.unwrap_err();
    assert!(error.contains("fails a single request: the engine answers 400"), "{error}");
}
