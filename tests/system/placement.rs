//! Placement, through the controller's core on a virtual clock.

use std::collections::BTreeSet;

use fastrand::Rng;
use llmgw_controller_core::{Cordon, views::ModelStatus};
use llmgw_fleet::{Capability, Hardware, LinkLayer};
use llmgw_testkit::{
    managed, resource,
    virtual_cluster::{VirtualCluster, hardware},
};

use super::*;

pub(crate) fn h100(node: &'static str, gpus: u32, fabrics: &[&str]) -> (&'static str, Hardware) {
    (node, hardware(node, "H100", gpus, fabrics))
}

/// A Model with one simulated profile on H100s, with the extra fields in `profile`.
pub(crate) fn on_h100(name: &str, replicas: u32, mut profile: Value) -> String {
    profile["engine"] = "sim".into();
    profile["gpuClass"] = "h100-80g".into();
    managed(name, json!({"replicas": replicas, "profiles": [profile]}))
}

/// Returns the nodes and GPU indices of each replica of the model, as in `a:0,1 b:0,1`, sorted.
pub(crate) fn places(cluster: &VirtualCluster, model: &str) -> Vec<String> {
    let replicas = cluster.replicas().into_iter().filter(|replica| replica.model == model);
    let mut places = Vec::new();
    for replica in replicas {
        let mut shards = Vec::new();
        for shard in &replica.shards {
            let gpus: Vec<String> = shard.gpu_indices.iter().map(u32::to_string).collect();
            shards.push(format!("{}:{}", shard.node, gpus.join(",")));
        }
        places.push(shards.join(" "));
    }
    places.sort();
    places
}

fn cluster_after_placement(nodes: Vec<(&'static str, Hardware)>, resources: &str) -> VirtualCluster {
    let mut cluster = VirtualCluster::new(nodes, resources, 1);
    cluster.run(60);
    cluster
}

fn verdicts(cluster: &mut VirtualCluster, model: &str) -> Vec<String> {
    let now = cluster.now;
    let pools = cluster.fleet().explain_placement(model, now).unwrap().pools.into_iter();
    pools
        .map(|pool| {
            format!("{} {}: {}", pool.pool.unwrap_or_default(), pool.verdict.name(), pool.message.unwrap_or_default())
        })
        .collect()
}

pub(crate) fn random_nodes(rng: &mut Rng, count: usize) -> Vec<(String, Hardware)> {
    let node = |number| {
        let name = format!("n{number}");
        let fabrics = [&[][..], &["a"], &["a"], &["b"], &["a", "b"]][rng.usize(..5)];
        let mut found = hardware(&name, ["H100", "H100", "A100"][rng.usize(..3)], [2, 4, 8][rng.usize(..3)], fabrics);
        for gpu in &mut found.gpus {
            match rng.u8(..24) {
                0 => gpu.name = "H100 PCIe".into(),
                1 => {
                    gpu.name = "L4".into();
                    gpu.class = "l4-22g".into();
                }
                2 => {
                    gpu.schedulable = false;
                    gpu.reason = Some("MIG".into());
                }
                3 => gpu.busy = true,
                _ => {}
            }
        }
        let link_layer = if rng.u8(..6) == 0 { LinkLayer::Ethernet } else { LinkLayer::InfiniBand };
        for port in &mut found.ports {
            port.active = rng.u8(..10) > 0;
            port.link_layer = link_layer;
        }
        (name, found)
    };
    (0..count).map(node).collect()
}

/// The cluster itself panics on a GPU with two engines, and on a replica that spans fabrics or kinds of card.
#[test]
fn no_replica_spans_fabrics_or_mixes_cards_and_no_gpu_is_given_twice() {
    let mut single_node = 0;
    let mut multi_node = 0;
    for seed in 0..60 {
        let mut rng = Rng::with_seed(seed);
        let nodes = random_nodes(&mut rng, 10);
        let mut profile = |name: &str| {
            let nodes = rng.u32(1..=3);
            let gpus = 1 << rng.u32(..3);
            let class = ["h100-80g", "a100-80g"][rng.usize(..2)];
            json!({"name": name, "engine": "sim", "gpuClass": class, "tp": nodes * gpus, "nodes": nodes})
        };
        let models: String = (0..4)
            .map(|n| managed(&format!("m{n}"), json!({"replicas": 4, "profiles": [profile("p"), profile("q")]})))
            .collect();
        let mut clusters = [1, 2].map(|seed| VirtualCluster::new(nodes.clone(), &models, seed));
        for cluster in &mut clusters {
            cluster.run(22);
        }

        let replicas = clusters[0].replicas();
        let assigned: Vec<&String> =
            replicas.iter().flat_map(|replica| &replica.shards).flat_map(|shard| &shard.gpus).collect();
        assert_eq!(assigned.len(), BTreeSet::from_iter(&assigned).len(), "seed {seed}");
        let mut unusable = nodes.iter().flat_map(|(_, node)| &node.gpus).filter(|gpu| gpu.busy || !gpu.schedulable);
        assert!(!unusable.any(|gpu| assigned.contains(&&gpu.uuid)), "seed {seed}");
        for model in ["m0", "m1", "m2", "m3"] {
            assert_eq!(places(&clusters[0], model), places(&clusters[1], model), "seed {seed} is not deterministic");
            assert!(clusters[0].model(model).last_failure.is_none(), "seed {seed}");
        }
        let started = || clusters[0].engines().filter(|engine| engine.launch.rank == 0);
        multi_node += started().filter(|engine| engine.launch.replica.shards.len() > 1).count();
        single_node += started().filter(|engine| engine.launch.replica.shards.len() == 1).count();
    }
    assert!(single_node > 150 && multi_node > 100, "{single_node} and {multi_node} replicas are too few to tell");
}

#[test]
fn the_preferred_profile_is_filled_first_starting_with_the_cheaper_pool() {
    let nodes = vec![h100("a", 2, &["x"]), h100("b", 2, &["y"]), ("c", hardware("c", "A100", 8, &[]))];
    let profiles = json!([
        {"name": "slow", "engine": "sim", "gpuClass": "a100-80g", "priority": 1},
        {"name": "fast", "engine": "sim", "gpuClass": "h100-80g", "tp": 2},
    ]);
    let expensive =
        resource("Pool", "dear", json!({"gpuClass": "h100-80g", "fabric": {"name": "x"}, "relativeCost": 2}));
    let with = |replicas: u32| {
        cluster_after_placement(
            nodes.clone(),
            &(managed("m", json!({"replicas": replicas, "profiles": profiles})) + &expensive),
        )
    };
    assert_eq!(places(&with(1), "m"), ["b:0,1"]);
    assert_eq!(places(&with(3), "m"), ["a:0,1", "b:0,1", "c:0"]);
}

#[test]
fn a_model_spreads_over_fabrics_and_nodes_while_a_larger_one_has_room() {
    let nodes = vec![h100("a1", 8, &["a"]), h100("a2", 8, &["a"]), h100("b1", 8, &["b"]), h100("b2", 8, &["b"])];
    let with_second_model = |tp| {
        cluster_after_placement(
            nodes.clone(),
            &(on_h100("m", 4, json!({"tp": 2})) + &on_h100("n", 1, json!({"tp": tp}))),
        )
    };
    assert_eq!(places(&with_second_model(4), "m"), ["a1:0,1", "a2:0,1", "b1:0,1", "b2:0,1"]);
    assert_eq!(places(&with_second_model(4), "n"), ["a1:4,5,6,7"]);
    // One node is kept for the larger model's replica, and one for a rollout.
    assert_eq!(places(&with_second_model(8), "m"), ["a1:0,1", "a1:2,3", "b1:0,1", "b1:2,3"]);
}

#[test]
fn a_shard_stays_in_one_nvlink_domain_and_near_its_fabrics_hcas() {
    let mut pairs = h100("a", 4, &[]);
    for gpu in &mut pairs.1.gpus {
        gpu.nvlink_domain = Some(gpu.index % 2);
        gpu.busy = gpu.index == 0;
    }
    assert_eq!(places(&cluster_after_placement(vec![pairs], &on_h100("m", 1, json!({"tp": 2}))), "m"), ["a:1,3"]);

    // Fabric y has the HCAs of the second NUMA node.
    let cluster = cluster_after_placement(
        vec![h100("a", 8, &["x", "y"]), h100("b", 8, &["z", "y"])],
        &on_h100("m", 1, json!({"tp": 4, "nodes": 2})),
    );
    let replica = cluster.replicas().remove(0);
    assert_eq!((places(&cluster, "m"), replica.fabric), (vec!["a:4,5 b:4,5".to_owned()], Some("y".into())));
    assert_eq!(replica.shards[0].hcas, ["mlx5_2:1", "mlx5_3:1"]);
}

#[test]
fn nodes_whose_rails_or_link_layers_differ_are_not_paired() {
    let mut down = h100("b", 8, &["x"]);
    let mut roce = h100("c", 8, &["x"]);
    down.1.ports[1].active = false;
    for port in &mut roce.1.ports {
        port.link_layer = LinkLayer::Ethernet;
    }
    let mut cluster = cluster_after_placement(
        vec![h100("a", 8, &["x"]), down, roce],
        &on_h100("m", 1, json!({"tp": 16, "nodes": 2})),
    );
    assert!(verdicts(&mut cluster, "m")[0].ends_with("cards or rails differ between b and a and c"));
    cluster.node("b").hardware.ports[1].active = true;
    cluster.settle();
    assert!(places(&cluster, "m")[0].starts_with("a:"));
}

#[test]
fn each_rejected_pool_has_a_reason() {
    let mut old = h100("old", 8, &["y"]);
    for gpu in &mut old.1.gpus {
        gpu.compute_capability = Some(Capability(7, 0));
    }
    let nodes = vec![h100("a1", 8, &["x"]), h100("a2", 8, &["x"]), h100("a3", 4, &["x"]), h100("plain", 8, &[]), old];
    let profiles = json!([
        {"name": "wide", "gpuClass": "h100-80g", "tp": 16, "nodes": 2, "args": ["--quantization", "fp8"]},
        {"name": "typo", "gpuClass": "h100"},
    ]);
    let mut cluster = cluster_after_placement(nodes, "");
    cluster.fleet().cordon("a2", Cordon::Closed).unwrap();
    cluster.apply(&managed("m", json!({"source": "/w", "profiles": profiles})));
    cluster.run(1);
    let needs = "rejected: needs 8 free GPUs on each of 2 nodes of one fabric";
    let expected = [
        format!("h100-80g {needs}; plain: on no known fabric"),
        format!("h100-80g.x {needs}; only a1 could take a shard; a2: cordoned; a3: too few free GPUs"),
        format!("h100-80g.y {needs}; old: FP8 on vllm needs compute capability 7.5, and the GPU has 7.0"),
        " rejected: no pool has class h100; there are: cpu, h100-80g".into(),
    ];
    assert_eq!(verdicts(&mut cluster, "m"), expected);
    assert_eq!(cluster.model("m").status, ModelStatus::Unschedulable);
}

#[test]
fn a_pool_names_a_fabric_by_its_hcas_or_by_its_subnet_prefix() {
    let unlabelled = |name, prefix: &str| {
        let mut node = h100(name, 1, &["-"]);
        for port in &mut node.1.ports {
            port.fabric = None;
            port.gid_prefix = Some(prefix.into());
        }
        node
    };
    let nodes = || {
        vec![
            unlabelled("a", "fec0:0000:0000:000a"),
            unlabelled("b", "fe80:0000:0000:0000"),
            unlabelled("c", "fec0:0000:0000:000a"),
        ]
    };
    let model = on_h100("m", 1, json!({"tp": 2, "nodes": 2}));
    let with = |fabric: Value| {
        let pool = resource("Pool", "p", json!({"gpuClass": "h100-80g", "fabric": fabric}));
        places(&cluster_after_placement(nodes(), &(pool + &model)), "m")
    };
    assert_eq!(with(json!({"name": "x"})), [""; 0]);
    assert_eq!(with(json!({"name": "x", "hcas": ["mlx5_0"]})), ["a:0 b:0"]);
    assert_eq!(with(json!({"name": "x", "gidPrefix": "fec0:0:0:a::"})), ["a:0 c:0"]);
}

#[test]
fn a_pools_selector_keeps_replicas_off_the_other_nodes_of_its_kind() {
    let only = |node: &str| {
        resource("Pool", "p", json!({"gpuClass": "h100-80g", "nodeSelector": {"name": node}}))
            + &on_h100("m", 1, json!({}))
    };
    let mut cluster = cluster_after_placement(vec![h100("a", 1, &[]), h100("b", 1, &[])], &only("b"));
    assert_eq!(places(&cluster, "m"), ["b:0"]);
    cluster.apply(&only("a"));
    cluster.watch(120, |cluster| assert!(cluster.serving("m") > 0));
    assert_eq!(places(&cluster, "m"), ["a:0"]);
}
