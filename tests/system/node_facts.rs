//! How the controller's core uses node state from Kubernetes, on a virtual clock.

use llmgw_controller_core::{
    GpuLabels,
    views::{ModelStatus, ReplicaState},
};
use llmgw_fleet::{
    Gpu, Hardware, UNKNOWN_CLASS,
    pod::{Taint, UNSCHEDULABLE},
};
use llmgw_testkit::{
    resource,
    virtual_cluster::{Observation, VirtualCluster},
};

use super::*;
use crate::placement::{h100, on_h100, places};

fn pool() -> String {
    resource("Pool", "p", json!({"gpuClass": "h100-80g"}))
}

fn cluster(nodes: Vec<(&'static str, Hardware)>, resources: &str) -> VirtualCluster {
    let mut cluster = VirtualCluster::new(nodes, resources, 1).on_kubernetes();
    cluster.run(60);
    cluster
}

#[test]
fn only_gpus_that_are_in_a_pool_and_free_in_the_kubelet_are_used() {
    let model = on_h100("m", 8, json!({}));
    let mut cluster = cluster(vec![h100("a", 8, &[])], &model);
    assert_eq!(cluster.model("m").status, ModelStatus::Unschedulable);
    // The other pod's cards are busy, and must not be counted twice.
    for gpu in &mut cluster.node("a").hardware.gpus[..2] {
        gpu.busy = true;
    }
    cluster.change_cluster_node("a", |facts| {
        facts.allocatable_gpus = 7;
        facts.foreign_gpus = 2;
    });
    cluster.apply(&(pool() + &model));
    cluster.run(60);
    assert_eq!(cluster.serving("m"), 5);
    cluster.change_cluster_node("a", |facts| {
        facts.allocatable_gpus = 8;
        facts.foreign_gpus = 0;
    });
    cluster.settle();
}

#[test]
fn an_unreadable_gpu_leaves_the_nodes_other_gpus_usable() {
    let mut node = h100("a", 4, &[]);
    node.1.gpus[0] = Gpu { uuid: "unknown-0".into(), class: UNKNOWN_CLASS.into(), ..Gpu::default() };
    let mut cluster = cluster(vec![node], &(pool() + &on_h100("m", 3, json!({}))));
    cluster.change_cluster_node("a", |facts| facts.allocatable_gpus = 3);
    cluster.settle();
    assert_eq!(cluster.serving("m"), 3);
}

#[test]
fn a_node_whose_device_plugin_may_hand_out_the_wrong_card_is_not_used() {
    let mut nodes = vec![h100("mixed", 2, &[]), h100("sick", 2, &[])];
    nodes[0].1.gpus[1].name = "H100 PCIe".into();
    nodes[1].1.gpus[1].schedulable = false;
    let mut cluster = cluster(nodes, &(pool() + &on_h100("m", 1, json!({}))));
    let message = cluster.model("m").message.unwrap();
    assert!(
        message.contains("mixed: the cards differ") && message.contains("sick: the device plugin still offers"),
        "{message}"
    );
    cluster.change_cluster_node("sick", |facts| facts.allocatable_gpus = 1);
    cluster.settle();
}

#[test]
fn a_node_that_keeps_failing_is_quarantined_whole() {
    let mut cluster = cluster(vec![h100("a", 4, &[]), h100("b", 1, &[])], &(pool() + &on_h100("m", 0, json!({}))));
    cluster.node("a").bad_gpus = (0..4).map(|index| format!("SIM-a-{index}")).collect();
    cluster.apply(&(pool() + &on_h100("m", 2, json!({}))));
    cluster.run(900);
    assert!(cluster.fleet().node_views()[0].gpus.iter().all(|gpu| gpu.quarantined_until.is_some()));
    assert!(cluster.started.len() < 10, "{} starts", cluster.started.len());
}

#[test]
fn a_cordon_moves_nothing_and_an_eviction_does() {
    let mut cluster = cluster(vec![h100("a", 1, &[]), h100("b", 1, &[])], &(pool() + &on_h100("m", 1, json!({}))));
    let replica = cluster.replicas().remove(0).name;
    cluster.fleet().eviction_asked(&replica, 0);
    cluster.change_cluster_node("a", |facts| facts.is_cordoned = true);
    cluster.run(120);
    assert_eq!(places(&cluster, "m"), ["a:"]);
    cluster.fleet().eviction_asked(&replica, 0);
    cluster.watch(120, |cluster| assert!(cluster.serving("m") > 0));
    assert_eq!((places(&cluster, "m"), cluster.cut.len()), (vec!["b:".to_owned()], 0));
}

#[test]
fn an_eviction_from_a_node_that_is_only_tainted_moves_the_replica_too() {
    let mut cluster = cluster(vec![h100("a", 1, &[]), h100("b", 1, &[])], &(pool() + &on_h100("m", 1, json!({}))));
    let replica = cluster.replicas().remove(0).name;
    cluster.change_cluster_node("a", |facts| {
        facts.taints.push(Taint { key: "going".into(), value: String::new(), evicts: false })
    });
    cluster.fleet().eviction_asked(&replica, 0);
    cluster.run(120);
    assert_eq!(places(&cluster, "m"), ["b:"]);
}

#[test]
fn a_pod_stuck_on_a_dead_kubelet_does_not_block_a_rollout() {
    let revision = |arg: &str| pool() + &on_h100("m", 1, json!({"args": [arg]}));
    let mut cluster = cluster(["a", "b", "c"].map(|name| h100(name, 1, &[])).into(), &revision("-a"));
    cluster.node("a").cannot_stop = true;
    cluster.change_cluster_node("a", |facts| facts.is_ready = false);
    cluster.run(120);
    cluster.apply(&revision("-b"));
    cluster.run(120);
    assert_eq!(
        (cluster.model("m").status, places(&cluster, "m")),
        (ModelStatus::Ready, vec!["a:".to_owned(), "c:".into()])
    );
}

#[test]
fn an_engine_on_a_lost_node_is_stopped_when_the_node_returns_and_its_replacement_stays() {
    let mut cluster =
        cluster(["a", "b", "c"].map(|name| h100(name, 1, &[])).into(), &(pool() + &on_h100("m", 1, json!({}))));
    cluster.node("a").is_cut_off = true;
    cluster.run(40);
    assert_eq!(cluster.started.len(), 1);
    cluster.change_cluster_node("a", |facts| facts.is_ready = false);
    cluster.run(5);
    assert_eq!(cluster.started.len(), 2);
    cluster.node("a").is_cut_off = false;
    cluster.change_cluster_node("a", |facts| facts.is_ready = true);
    cluster.settle();
    assert_eq!((places(&cluster, "m"), cluster.started.len()), (vec!["b:".to_owned()], 2));
}

#[test]
fn pods_of_a_lower_priority_are_preempted_only_when_no_gpu_is_free() {
    let mut cluster = cluster(["a", "b", "c"].map(|name| h100(name, 1, &[])).into(), &pool());
    cluster.change_cluster_node("a", |facts| {
        facts.foreign_gpus = 1;
        facts.preemptible_gpus = [(None, 1)].into();
    });
    cluster.change_cluster_node("b", |facts| facts.foreign_gpus = 1);
    for (replicas, expected) in [(1, &["c:"][..]), (3, &["a:", "c:"])] {
        cluster.apply(&(pool() + &on_h100("m", replicas, json!({}))));
        cluster.run(60);
        assert_eq!(places(&cluster, "m"), expected);
    }
}

#[test]
fn a_pod_holds_its_gpus_before_the_download_and_may_wait_for_the_scheduler_for_any_time() {
    let mut cluster = cluster(vec![h100("a", 1, &[])], &pool());
    cluster.node("a").waiting_pod = Observation::Unscheduled;
    cluster.apply(&(pool() + &on_h100("m", 1, json!({"source": "hf://org/repo", "startupTimeout": "1m"}))));
    cluster.run(300);
    cluster.node("a").crash_agent();
    cluster.run(300);
    assert_eq!((cluster.node("a").pods.len(), cluster.node("a").cached_weights.len()), (1, 0));
    assert!(cluster.model("m").last_failure.is_none());
    cluster.node("a").waiting_pod = Observation::Starting;
    cluster.settle();
    assert_eq!((cluster.started.len(), cluster.node("a").cached_weights.len()), (1, 1));
}

fn unplaced(cluster: &mut VirtualCluster) -> Vec<String> {
    let now = cluster.now;
    cluster
        .fleet()
        .unplaced(now)
        .iter()
        .map(|unplaced| format!("{} x {} in {}", unplaced.replicas, unplaced.model, unplaced.pool.name))
        .collect()
}

#[test]
fn unplaced_replicas_are_reported_for_a_node_autoscaler_even_in_an_empty_pool() {
    let empty = resource("Pool", "empty", json!({"gpuClass": "b200-179g"}));
    let large = resource(
        "Model",
        "large",
        json!({"scaling": {"min": 2, "max": 4}, "profiles": [{"engine": "sim", "gpuClass": "b200-179g"}]}),
    );
    let classless = resource("Model", "classless", json!({"profiles": [{"engine": "sim", "gpuClass": "none"}]}));
    let mut cluster =
        cluster(vec![h100("a", 2, &[])], &(pool() + &empty + &on_h100("m", 5, json!({})) + &large + &classless));
    assert_eq!(unplaced(&mut cluster), ["2 x large in empty", "3 x m in p"]);
    cluster.apply(&(pool() + &on_h100("m", 2, json!({}))));
    cluster.run(5);
    assert_eq!(unplaced(&mut cluster), [""; 0]);
}

#[test]
fn an_unschedulable_pod_is_placed_elsewhere_or_reported_for_a_node_autoscaler() {
    let mut cluster = cluster(vec![h100("a", 1, &[]), h100("b", 1, &[])], &pool());
    for node in ["a", "b"] {
        cluster.node(node).waiting_pod = Observation::Refused(format!("{UNSCHEDULABLE}: Insufficient cpu"));
    }
    cluster.apply(&(pool() + &on_h100("m", 1, json!({}))));
    cluster.run(60);
    for _ in 0..120 {
        cluster.run(1);
        assert_eq!(unplaced(&mut cluster), ["1 x m in p"]);
    }
    cluster.node("b").waiting_pod = Observation::Starting;
    cluster.settle();
    assert_eq!((places(&cluster, "m"), unplaced(&mut cluster)), (vec!["b:".to_owned()], Vec::new()));
    assert!(cluster.node("a").pods.is_empty());
}

/// One node, whose agent finds no driver.
fn without_driver(labels: &[(&str, &str)], allocatable: u32, resources: &str) -> VirtualCluster {
    let mut cluster = cluster(vec![h100("a", 8, &[])], "");
    cluster.node("a").lacks_driver = true;
    cluster.run(20);
    cluster.change_cluster_node("a", |facts| {
        facts.labels = labels.iter().map(|(name, value)| (name.to_string(), value.to_string())).collect();
        facts.gpu_labels = GpuLabels::read(&facts.labels, &Default::default());
        facts.allocatable_gpus = allocatable;
    });
    cluster.apply(resources);
    cluster.run(60);
    cluster
}

const FEATURE_DISCOVERY_LABELS: [(&str, &str); 3] = [
    ("nvidia.com/gpu.product", "NVIDIA-H100-80GB-HBM3"),
    ("nvidia.com/gpu.memory", "81559"),
    ("nvidia.com/gpu.count", "2"),
];

#[test]
fn without_a_driver_gpus_come_from_labels_or_the_pool_reports_the_problem() {
    let model = on_h100("m", 4, json!({}));
    let a100 = [("nvidia.com/gpu.product", "NVIDIA-A100-SXM4-40GB"), ("nvidia.com/gpu.memory", "40960")];
    let mig = [("nvidia.com/gpu.product", "NVIDIA-H100-80GB-HBM3-MIG-1g.10gb")];
    let on_gke = |card| [("cloud.google.com/gke-accelerator", card)];
    for (labels, allocatable, serving, problem) in [
        (&FEATURE_DISCOVERY_LABELS[..], 2, 2, ""),
        // Each card is shared four ways.
        (&FEATURE_DISCOVERY_LABELS, 8, 2, ""),
        (&[], 3, 3, ""),
        (&on_gke("nvidia-h100-80gb"), 1, 1, ""),
        (&on_gke("nvidia-l4"), 1, 0, "set spec.nodeSelector"),
        (&a100, 1, 0, "its GPUs are a100-40g; set spec.gpuClass"),
        (&mig, 7, 0, "MIG is enabled"),
        (&FEATURE_DISCOVERY_LABELS, 0, 0, "run the device plugin"),
        (&[], 0, 0, "set the chart's agent.privileged"),
    ] {
        let mut cluster = without_driver(labels, allocatable, &(pool() + &model));
        let reported = cluster.fleet().pool_views().remove(0).problem.unwrap_or_default();
        assert_eq!(
            (cluster.serving("m"), reported.is_empty()),
            (serving, problem.is_empty()),
            "{labels:?}: {reported}"
        );
        assert!(reported.contains(problem), "{reported}");
    }
}

#[test]
fn a_restart_of_the_device_plugin_and_of_feature_discovery_moves_nothing() {
    let mut cluster = without_driver(&FEATURE_DISCOVERY_LABELS, 2, &(pool() + &on_h100("m", 2, json!({}))));
    cluster.change_cluster_node("a", |facts| {
        facts.gpu_labels = GpuLabels::default();
        facts.allocatable_gpus = 0;
    });
    cluster.watch(120, |cluster| assert_eq!(cluster.serving("m"), 2));
    assert_eq!(cluster.started.len(), 2);
}

#[test]
fn a_profile_with_a_claim_needs_no_device_plugin_and_pinning_needs_a_driver() {
    let claiming = on_h100("m", 3, json!({"resourceClaimTemplateName": "one"}));
    let mut cluster = without_driver(&FEATURE_DISCOVERY_LABELS, 0, &(pool() + &claiming));
    assert_eq!((cluster.serving("m"), cluster.fleet().pool_views().remove(0).problem), (2, None));

    let pinned = resource("Pool", "p", json!({"gpuClass": "h100-80g", "gpuAllocation": "Pinned"}));
    let cluster = without_driver(&FEATURE_DISCOVERY_LABELS, 2, &(pinned + &on_h100("m", 1, json!({}))));
    assert!(cluster.model("m").message.unwrap().contains("`Pinned` needs NVML"));
}

#[test]
fn a_deleted_replica_is_drained_and_replaced() {
    let mut cluster = cluster(vec![h100("a", 2, &[])], &(pool() + &on_h100("m", 1, json!({}))));
    let replica = cluster.replicas().remove(0).name;
    let now = cluster.now;
    cluster.fleet().replica_deleted(&replica, now);
    assert_eq!(cluster.replicas()[0].state, ReplicaState::Draining);
    cluster.run(60);
    assert_eq!((cluster.serving("m"), cluster.started.len(), cluster.cut.len()), (1, 2, 0));
}

#[test]
fn replicas_spread_over_nodes_unless_a_larger_model_needs_the_room() {
    let model = |name, mut spec: Value, tp| {
        spec["profiles"] = json!([{"engine": "sim", "gpuClass": "h100-80g", "tp": tp}]);
        resource("Model", name, spec)
    };
    let nodes_used = |spread: &str, larger: Value| {
        let mut cluster = cluster(["a", "b", "c", "d"].map(|name| h100(name, 8, &[])).into(), "");
        for (node, zone) in [("a", "x"), ("b", "x"), ("c", "x"), ("d", "y")] {
            cluster.change_cluster_node(node, |facts| {
                facts.labels = [("topology.kubernetes.io/zone".into(), zone.into())].into()
            });
        }
        let small = model("small", json!({"replicas": 4, "spread": spread}), 1);
        cluster.apply(&(pool() + &small + &model("whole", larger, 8)));
        cluster.run(60);
        (places(&cluster, "small").concat().replace(':', ""), cluster.serving("whole"))
    };
    assert_eq!(nodes_used("Auto", json!({"replicas": 0})), ("abcd".into(), 0));
    assert_eq!(nodes_used("Auto", json!({"replicas": 3})), ("aaaa".into(), 3));
    // Spreading over two nodes matters more than keeping room for replicas that may never be needed.
    assert_eq!(nodes_used("Auto", json!({"scaling": {"min": 0, "max": 4}})), ("aabb".into(), 0));
    assert_eq!(nodes_used("Nodes", json!({"scaling": {"min": 0, "max": 4}})), ("abcd".into(), 0));
    assert_eq!(nodes_used("Zones", json!({"replicas": 0})), ("abdd".into(), 0));
}
