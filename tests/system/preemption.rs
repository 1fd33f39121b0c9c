//! Models of higher priority taking GPUs from lower ones, on a virtual clock.

use fastrand::Rng;
use llmgw_controller_core::views::ModelStatus;
use llmgw_testkit::{
    managed,
    virtual_cluster::{BAD_FLAG, VirtualCluster},
};

use super::*;
use crate::{
    autoscaling::{scaled, set_load},
    placement::{h100, on_h100},
};

fn urgent(replicas: u32, priority: u32, mut profile: Value) -> String {
    profile["engine"] = "sim".into();
    profile["gpuClass"] = "h100-80g".into();
    managed("urgent", json!({"replicas": replicas, "priority": priority, "profiles": [profile]}))
}

/// Nodes of four GPUs on one fabric, which `resources` fill under a heavy load.
fn full_cluster(nodes: &[&'static str], resources: &str, seed: u64) -> VirtualCluster {
    let mut cluster = VirtualCluster::new(nodes.iter().map(|name| h100(name, 4, &["ib"])), resources, seed);
    for model in ["low", "mid"] {
        set_load(&mut cluster, model, Some(1000.0));
    }
    cluster.run(300);
    cluster
}

fn preemption_count(cluster: &VirtualCluster) -> usize {
    cluster.events.iter().filter(|event| event.what == "replica preempted").count()
}

#[test]
fn the_lowest_priority_is_preempted_first_and_gets_its_gpus_back() {
    let others = scaled("low", json!({"min": 1, "max": 4}), 10, 1) + &scaled("mid", json!({"min": 1, "max": 4}), 50, 1);
    let mut cluster = full_cluster(&["a", "b"], &others, 1);
    let serving = |cluster: &VirtualCluster| ["low", "mid", "urgent"].map(|model| cluster.serving(model));
    for (wanted, priority, expected) in
        [(2, 10, [4, 4, 0]), (2, 100, [2, 4, 2]), (5, 100, [1, 2, 5]), (8, 100, [1, 1, 6]), (0, 100, [4, 4, 0])]
    {
        cluster.apply(&(others.clone() + &urgent(wanted, priority, json!({}))));
        cluster.run(300);
        assert_eq!(serving(&cluster), expected);
    }
    assert_eq!((preemption_count(&cluster), cluster.cut.len()), (6, 0));
}

#[test]
fn nothing_is_stopped_unless_that_makes_room() {
    // No node can be cleared: each would keep a replica that is at its minimum.
    let others = on_h100("fixed", 2, json!({})) + &scaled("low", json!({"min": 0, "max": 6}), 10, 1);
    let mut cluster = full_cluster(&["a", "b"], &others, 1);
    cluster.apply(&(others.clone() + &urgent(1, 200, json!({"tp": 4}))));
    cluster.run(120);
    assert_eq!((cluster.model("urgent").status, preemption_count(&cluster)), (ModelStatus::Unschedulable, 0));

    cluster.apply(&(others.clone() + &urgent(1, 200, json!({"tp": 4, "nodes": 2}))));
    cluster.run(120);
    assert_eq!((cluster.serving("urgent"), cluster.serving("low"), preemption_count(&cluster)), (1, 2, 4));
}

#[test]
fn a_model_that_keeps_failing_gives_the_gpus_back() {
    let others = scaled("low", json!({"min": 0, "max": 4}), 10, 1);
    let mut cluster = full_cluster(&["a"], &others, 1);
    cluster.apply(&(others.clone() + &urgent(1, 200, json!({"args": [BAD_FLAG]}))));
    cluster.run(1200);
    assert_eq!((cluster.serving("low"), preemption_count(&cluster)), (4, 1));
}

#[test]
fn gpus_that_a_crash_has_freed_are_taken_back() {
    let resources = scaled("low", json!({"min": 0, "max": 4}), 10, 1) + &urgent(1, 200, json!({}));
    let mut cluster = full_cluster(&["a"], &resources, 1);
    let engines = cluster.node("a").engines.values_mut();
    for engine in engines.filter(|engine| engine.launch.replica.model == "urgent") {
        engine.kill();
    }
    cluster.run(200);
    assert_eq!(["low", "urgent"].map(|model| cluster.serving(model)), [3, 1]);
}

#[test]
fn random_preemptions_keep_every_minimum_and_stop_no_replica_needlessly() {
    let mut preemptions = 0;
    for seed in 0..30 {
        let mut rng = Rng::with_seed(seed);
        let [low, mid] = [(); 2].map(|()| rng.usize(..3));
        let [low_tp, mid_tp] = [(); 2].map(|()| rng.u32(1..=2));
        let others = scaled("low", json!({"min": low, "max": 6}), 10, low_tp)
            + &scaled("mid", json!({"min": mid, "max": 6}), 50, mid_tp);
        let mut cluster = full_cluster(&["a", "b", "c"], &others, seed);
        let before = preemption_count(&cluster);
        let nodes = rng.u32(1..=2);
        let per_node = rng.u32(1..=4);
        cluster.apply(&(others + &urgent(1, 100, json!({"tp": nodes * per_node, "nodes": nodes}))));
        cluster.watch(200, |cluster| {
            assert!(cluster.serving("low") >= low && cluster.serving("mid") >= mid, "seed {seed}")
        });
        let by_urgent = cluster.events.iter().filter(|event| event.detail.starts_with("model urgent has")).count();
        assert!(cluster.serving("urgent") == 1 || by_urgent == 0, "seed {seed}");
        assert!(by_urgent as u32 <= nodes * per_node && cluster.cut.is_empty(), "seed {seed}");
        preemptions += preemption_count(&cluster) - before;
    }
    assert!(preemptions > 30, "{preemptions}");
}
