//! Failures and rollouts, through the cores of the controller and the agents on a virtual clock.

use std::{collections::BTreeSet, time::Duration};

use llmgw_controller_core::{
    Cordon,
    views::{CordonState, ModelStatus, ReplicaState},
};
use llmgw_testkit::{
    managed, resource,
    virtual_cluster::{BAD_FLAG, VirtualCluster, hardware},
};

use super::*;
use crate::placement::{h100, on_h100, places};

fn settled(nodes: Vec<(&'static str, llmgw_fleet::Hardware)>, resources: &str) -> VirtualCluster {
    let mut cluster = VirtualCluster::new(nodes, resources, 1);
    cluster.settle();
    cluster
}

fn revision(replicas: u32, arg: &str) -> String {
    on_h100("m", replicas, json!({"args": [arg]}))
}

fn two_node(replicas: u32, arg: &str) -> String {
    on_h100("m", replicas, json!({"tp": 2, "nodes": 2, "args": [arg]}))
}

fn replica_names(cluster: &VirtualCluster) -> BTreeSet<String> {
    cluster.replicas().into_iter().map(|replica| replica.name).collect()
}

/// Runs for `seconds`. Returns the fewest replicas of `m` that served at once, and the most engines that ran.
fn min_serving_and_max_engines(cluster: &mut VirtualCluster, seconds: u64) -> (usize, usize) {
    let mut fewest = usize::MAX;
    let mut most = 0;
    cluster.watch(seconds, |cluster| {
        fewest = fewest.min(cluster.serving("m"));
        most = most.max(cluster.engines().count());
    });
    (fewest, most)
}

#[test]
fn a_restart_replaces_every_replica_within_the_rollouts_limits_also_across_controllers() {
    for (gpus, fewest_serving) in [(4, 3), (3, 2)] {
        let mut cluster = settled(vec![h100("a", gpus, &[])], &revision(3, "--v1"));
        let before = replica_names(&cluster);
        cluster.fleet().restart("m").unwrap();
        let (fewest_at_first, _) = min_serving_and_max_engines(&mut cluster, 3);
        assert_eq!(cluster.model("m").status, ModelStatus::RollingOut);
        cluster.start_controller();
        assert_eq!(min_serving_and_max_engines(&mut cluster, 300).0.min(fewest_at_first), fewest_serving);
        assert_eq!((cluster.model("m").status, replica_names(&cluster).len()), (ModelStatus::Ready, 3));
        assert!(replica_names(&cluster).is_disjoint(&before));
    }
}

#[test]
fn a_failing_restart_quarantines_no_gpu_and_stops_no_working_replica() {
    let mut cluster = settled(vec![h100("a", 2, &[])], &revision(1, "--v1"));
    // As with broken weights, every engine that is started from now on crashes.
    let node = cluster.node("a");
    node.bad_gpus = node.hardware.gpus.iter().map(|gpu| gpu.uuid.clone()).collect();
    cluster.fleet().restart("m").unwrap();
    assert_eq!(min_serving_and_max_engines(&mut cluster, 900).0, 1);
    assert_eq!(cluster.model("m").status, ModelStatus::Halted);
    assert!(cluster.events.iter().all(|event| event.what != "GPU quarantined"));

    for gpu in &mut cluster.node("a").hardware.gpus {
        gpu.busy = true;
    }
    assert_eq!(min_serving_and_max_engines(&mut cluster, 900).0, 1);
}

#[test]
fn only_a_new_value_of_the_restart_annotation_restarts_a_model() {
    let resources = |value: &str| {
        let annotations = format!(r#""metadata":{{"annotations":{{"llmgw.dev/restartedAt":{value}}},"#);
        revision(2, "--v1").replace(r#""metadata":{"#, &annotations)
    };
    let mut cluster = settled(vec![h100("a", 4, &[])], &resources("1"));
    let mut restarts_after = |change: &dyn Fn(&mut VirtualCluster)| {
        let before = replica_names(&cluster);
        change(&mut cluster);
        cluster.run(300);
        replica_names(&cluster) != before
    };
    assert!(restarts_after(&|cluster| cluster.apply(&resources("2"))));
    assert!(!restarts_after(&|cluster| cluster.start_controller()));
    assert!(!restarts_after(&|cluster| cluster.apply(&revision(2, "--v1"))));
    assert!(!restarts_after(&|cluster| cluster.apply(&resources("2"))));
    assert!(!restarts_after(&|cluster| {
        cluster.checkpoint = None;
        cluster.start_controller();
    }));
}

#[test]
fn the_fleet_converges_after_random_crashes() {
    const NODES: [&str; 7] = ["a1", "a2", "a3", "b1", "b2", "b3", "c"];
    let resources = |version: u32| {
        let args = json!([format!("--version-{version}")]);
        on_h100("wide", 2, json!({"tp": 4, "nodes": 2, "args": args}))
            + &on_h100("narrow", 2 + version % 3, json!({"args": args}))
            + &managed("cpu", json!({"replicas": version % 2, "profiles": [{"engine": "sim"}]}))
    };
    for seed in 0..40 {
        let nodes = NODES.map(|name| h100(name, 4, &[&name[..1]][..usize::from(name != "c")]));
        let mut cluster = VirtualCluster::new(nodes, &resources(0), seed);
        for _ in 0..40 {
            let node = NODES[cluster.rng.usize(..NODES.len())];
            let choice = cluster.rng.u8(..13);
            let version = cluster.rng.u32(..4);
            match choice {
                0 | 1 => cluster.node(node).crash_agent(),
                2 => cluster.node(node).is_agent_down = true,
                3 => cluster.node(node).power_off(),
                4 => cluster.node(node).is_cut_off = true,
                5 => {
                    if let Some(engine) = cluster.node(node).engines.values_mut().next() {
                        engine.kill();
                    }
                }
                6 => cluster.crash_controller(),
                7 => cluster.start_controller(),
                8 => {
                    cluster.checkpoint = None;
                    cluster.start_controller();
                }
                9 => cluster.apply(&resources(version)),
                _ => {
                    for node in cluster.nodes.values_mut() {
                        node.is_agent_down = false;
                        node.is_cut_off = false;
                    }
                }
            }
            let pause = [0, 1, 2, 5, 20, 70][cluster.rng.usize(..6)];
            cluster.run(pause);
        }
        for node in cluster.nodes.values_mut() {
            node.is_agent_down = false;
            node.is_cut_off = false;
        }
        if cluster.controller.is_none() {
            cluster.start_controller();
        }
        cluster.run(5);
        cluster.until(&format!("seed {seed} has settled"), VirtualCluster::is_settled);
        cluster.run(30);
        let started = cluster.started.len();
        cluster.watch(30, |cluster| assert!(cluster.is_settled(), "seed {seed}"));
        assert_eq!(cluster.started.len(), started, "seed {seed}");
        assert!(started > 6, "seed {seed} has done too little to tell");
    }
}

#[test]
fn restarts_of_the_controller_and_the_agents_change_nothing() {
    let mut cluster = settled(vec![h100("a", 4, &["x"]), h100("b", 4, &["x"])], &two_node(2, "-a"));
    let before = replica_names(&cluster);
    for has_checkpoint in [true, false] {
        if !has_checkpoint {
            cluster.checkpoint = None;
        }
        cluster.node("b").is_agent_down = true;
        cluster.start_controller();
        assert_eq!(min_serving_and_max_engines(&mut cluster, 600), (2, 4));
        cluster.node("b").is_agent_down = false;
        cluster.node("a").crash_agent();
        assert_eq!(min_serving_and_max_engines(&mut cluster, 60), (2, 4));
    }
    assert_eq!((replica_names(&cluster), cluster.started.len()), (before, 2));
}

#[test]
fn a_dead_workers_replica_is_rebuilt_on_one_fabric_even_if_no_picker_notices() {
    let nodes = ["a1", "a2", "b1", "b2"].map(|name| h100(name, 1, &[&name[..1]]));
    let mut cluster = settled(nodes.into(), &two_node(1, "-a"));
    assert_eq!(places(&cluster, "m"), ["a1:0 a2:0"]);
    cluster.picker.is_blind = true;
    cluster.node("a2").power_off();
    cluster.run(5);
    assert_eq!(cluster.picker.routes[0].endpoints[0].priority, 0);
    cluster.run(70);
    assert_eq!((places(&cluster, "m"), cluster.serving("m")), (vec!["b1:0 b2:0".to_owned()], 1));
    assert!(cluster.node("a1").engines.is_empty());
}

#[test]
fn a_lost_nodes_replicas_move_unless_most_agents_are_missing_too() {
    let nodes = ["a", "b", "c", "d", "e"].map(|name| h100(name, 1, &[]));
    let mut cluster = settled(nodes.into(), &revision(1, "-a"));
    cluster.node("a").power_off();
    for node in ["b", "c"] {
        cluster.node(node).is_cut_off = true;
    }
    cluster.run(600);
    assert_eq!(places(&cluster, "m"), ["a:0"]);
    cluster.node("c").is_cut_off = false;
    cluster.settle();
    assert_eq!(places(&cluster, "m"), ["c:0"]);

    cluster.node("c").power_off();
    cluster.run(55);
    assert_eq!(cluster.started.len(), 2);
    cluster.run(30);
    assert_eq!((places(&cluster, "m"), cluster.serving("m")), (vec!["d:0".to_owned()], 1));
}

#[test]
fn engines_that_outlive_a_partition_are_stopped_and_their_gpus_not_given_away() {
    let mut cluster = settled(vec![h100("a", 1, &[]), h100("b", 1, &[]), h100("c", 0, &[])], &revision(1, "-a"));
    cluster.node("a").is_cut_off = true;
    cluster.run(1);
    cluster.fleet().delete_node("a").unwrap();
    cluster.apply(&(revision(1, "-a") + &on_h100("other", 1, json!({}))));
    cluster.run(120);
    assert_eq!((cluster.engines().count(), cluster.model("other").status), (2, ModelStatus::Unschedulable));
    cluster.node("a").is_cut_off = false;
    cluster.settle();
    assert!(cluster.cut.is_empty());
}

#[test]
fn a_rollout_surges_if_it_can_and_otherwise_stays_within_max_unavailable() {
    for (gpus, expected) in [(8, (4, 5)), (4, (3, 4))] {
        let mut cluster = settled(vec![h100("a", gpus, &[])], &revision(4, "-a"));
        let before = replica_names(&cluster);
        cluster.apply(&revision(4, "-b"));
        assert_eq!(min_serving_and_max_engines(&mut cluster, 400), expected);
        assert!(cluster.is_settled() && replica_names(&cluster).is_disjoint(&before) && cluster.cut.is_empty());
        assert_eq!(cluster.started.len(), 8);
    }
}

#[test]
fn only_changes_to_the_engines_configuration_restart_it() {
    let mut cluster = settled(vec![h100("a", 4, &[])], &revision(2, "-a"));
    let first = json!({"engine": "sim", "gpuClass": "h100-80g", "args": ["-a"], "weight": 7, "startupTimeout": "1h"});
    cluster.apply(&managed(
        "m",
        json!({"replicas": 2, "aliases": ["x"], "profiles": [first, {"name": "cpu", "engine": "sim"}]}),
    ));
    cluster.run(120);
    assert_eq!((cluster.started.len(), cluster.serving("x"), cluster.picker.routes[0].endpoints[0].weight), (2, 2, 7));
}

#[test]
fn a_renamed_model_is_served_under_its_new_name_throughout_the_rollout() {
    let mut cluster = settled(vec![h100("a", 4, &[])], &revision(2, "-a"));
    cluster.apply(&revision(2, "-a").replace("\"replicas\"", "\"servedName\":\"new\",\"replicas\""));
    cluster.run(3);
    cluster.watch(200, |cluster| {
        let route = &cluster.picker.routes[0];
        let mut routed = cluster
            .engines()
            .filter(|engine| route.endpoints.iter().any(|endpoint| endpoint.name == engine.launch.replica.id));
        assert!(cluster.serving("new") > 0);
        assert!(routed.all(|engine| engine.launch.replica.workload.served_name == route.served_name));
    });
    assert!(cluster.is_settled() && cluster.cut.is_empty() && cluster.serving("m") == 0);
}

#[test]
fn a_new_name_with_new_weights_is_never_served_by_the_old_weights() {
    let mut cluster = settled(vec![h100("a", 4, &[])], &revision(2, "-a"));
    cluster.apply(&revision(2, "-a").replace(r#""replicas""#, r#""servedName":"new","source":"/new","replicas""#));
    cluster.run(3);
    cluster.watch(200, |cluster| {
        let is_routed = |id: &str| cluster.picker.routes[0].endpoints.iter().any(|endpoint| endpoint.name == id);
        let mut routed =
            cluster.engines().map(|engine| &engine.launch.replica).filter(|replica| is_routed(&replica.id));
        assert!(routed.all(|replica| replica.workload.source == "/new"));
    });
    assert!(cluster.is_settled() && cluster.serving("new") == 2);
}

#[test]
fn a_rollout_to_larger_replicas_frees_gpus_only_within_max_unavailable() {
    let shaped = |replicas: u32, tp: u32, max_unavailable: u32| {
        let profile = json!({"engine": "sim", "gpuClass": "h100-80g", "tp": tp});
        managed(
            "m",
            json!({"replicas": replicas, "profiles": [profile], "rollout": {"maxUnavailable": max_unavailable}}),
        )
    };
    let mut cluster = settled(vec![h100("a", 3, &[]), h100("b", 3, &[])], &shaped(2, 2, 0));
    cluster.apply(&shaped(2, 3, 0));
    assert_eq!(min_serving_and_max_engines(&mut cluster, 200), (2, 2));
    assert!(cluster.model("m").message.unwrap().contains("maxUnavailable"));
    cluster.apply(&shaped(2, 4, 2));
    assert_eq!(
        min_serving_and_max_engines(&mut cluster, 200),
        (2, 2),
        "nothing stops for a replica that could not fit anyway"
    );
    cluster.apply(&shaped(2, 3, 1));
    assert_eq!(min_serving_and_max_engines(&mut cluster, 300).0, 1);
    assert!(cluster.is_settled());
}

#[test]
fn a_revision_that_fails_halts_and_gives_back_the_room_that_it_took() {
    for (gpus, fewest) in [(8, 4), (4, 3)] {
        let mut cluster = settled(vec![h100("a", gpus, &[])], &revision(4, "-a"));
        cluster.apply(&revision(4, BAD_FLAG));
        assert_eq!(min_serving_and_max_engines(&mut cluster, 1800).0, fewest);
        let model = cluster.model("m");
        assert_eq!((model.status, cluster.serving("m")), (ModelStatus::Halted, 4));
        assert!(model.message.unwrap().contains("it exited: error: m-"));
        assert!(cluster.started.len() < 20, "{} starts", cluster.started.len());

        for engine in cluster.nodes.values_mut().flat_map(|node| node.engines.values_mut()).take(2) {
            engine.kill();
        }
        cluster.start_controller();
        cluster.run(120);
        assert_eq!((cluster.model("m").status, cluster.serving("m")), (ModelStatus::Halted, 4));
        cluster.apply(&revision(4, "-c"));
        cluster.settle();
        assert!(cluster.cut.is_empty() && cluster.model("m").last_failure.is_none());
    }
}

#[test]
fn a_quick_revert_stops_nothing_that_serves_and_reports_no_early_success() {
    for wait in [1, 10, 30, 50, 80] {
        let mut cluster = settled(vec![h100("a", 3, &[])], &revision(3, "-a"));
        cluster.apply(&revision(3, "-b"));
        let model = cluster.model("m");
        assert_eq!((model.generation, model.observed_generation, model.status), (2, 1, ModelStatus::RollingOut));
        assert!(min_serving_and_max_engines(&mut cluster, wait).0 >= 2);
        cluster.apply(&revision(3, "-a"));
        cluster.watch(300, |cluster| {
            let has_other_revision = cluster.engines().any(|engine| engine.launch.replica.workload.args == ["-b"]);
            assert!(
                cluster.serving("m") >= 2 && !(has_other_revision && cluster.model("m").status == ModelStatus::Ready)
            );
        });
        assert!(cluster.is_settled() && cluster.cut.is_empty() && cluster.model("m").observed_generation == 3);
    }
}

#[test]
fn a_shard_that_dies_mid_rollout_is_not_replaced_by_one_of_another_revision() {
    let mut cluster = settled(vec![h100("a", 4, &["x"]), h100("b", 4, &["x"])], &two_node(3, "-a"));
    cluster.apply(&two_node(3, "-b"));
    cluster.until("one is new", |cluster| cluster.model("m").up_to_date == 1);
    let victim = cluster.replicas().into_iter().find(|replica| !replica.up_to_date).unwrap().name;
    cluster.node("b").engines.get_mut(&victim).unwrap().kill();
    cluster.checkpoint = None;
    cluster.start_controller();
    cluster.watch(400, |cluster| {
        let shards: BTreeSet<_> =
            cluster.engines().map(|engine| (&engine.launch.replica.id, &engine.launch.replica.workload.args)).collect();
        assert_eq!(shards.len(), BTreeSet::from_iter(shards.iter().map(|(id, _)| id)).len());
        assert!(cluster.serving("m") >= 2);
    });
    assert!(cluster.is_settled() && cluster.cut.is_empty() && cluster.started.len() == 6);
}

#[test]
fn a_slow_shard_restarts_nothing_and_a_failing_one_is_retried_with_backoff() {
    let mut cluster = VirtualCluster::new([h100("a", 1, &["x"]), h100("b", 1, &["x"])], &two_node(1, "-a"), 1);
    cluster.node("b").load_time = Duration::from_secs(600);
    cluster.settle();
    assert_eq!(cluster.started.len(), 1);

    cluster.node("b").bad_gpus = vec!["SIM-b-0".into()];
    for engine in cluster.node("b").engines.values_mut() {
        engine.kill();
    }
    cluster.run(1800);
    let tries = cluster.started.len();
    assert!((9..=14).contains(&tries), "{tries}");
    cluster.until("it is backing off", |cluster| cluster.model("m").retry_at > Some(cluster.now.as_secs() + 200));
    let before = cluster.model("m");
    cluster.start_controller();
    cluster.run(100);
    let after = cluster.model("m");
    assert_eq!(
        (after.status, after.retry_at, &after.last_failure),
        (ModelStatus::Failing, before.retry_at, &before.last_failure)
    );
    assert_eq!(after.last_failure.map(|failure| (failure.rank, failure.log_tail.len())), Some((1, 2)));

    cluster.node("b").bad_gpus.clear();
    cluster.fleet().retry("m").unwrap();
    cluster.run(10);
    assert_eq!(cluster.engines().count(), 2);
}

#[test]
fn no_engine_starts_until_every_node_has_the_weights() {
    let nodes = ["a", "b", "c"].map(|name| h100(name, 1, &["x"]));
    let mut cluster = VirtualCluster::new(nodes, &two_node(1, "-a"), 1);
    cluster.node("b").lacks_weights = true;
    cluster.settle();
    assert_eq!((places(&cluster, "m"), cluster.started.len()), (vec!["a:0 c:0".to_owned()], 1));
    assert_eq!(cluster.model("m").last_failure.unwrap().message, "no weights");
}

#[test]
fn a_gpu_is_quarantined_for_failing_what_runs_elsewhere_and_not_for_a_bad_flag() {
    let quarantined = |cluster: &mut VirtualCluster| {
        let gpus = cluster.fleet().node_views().remove(0).gpus.into_iter();
        gpus.filter(|gpu| gpu.quarantined_until.is_some()).map(|gpu| gpu.gpu.index).collect::<Vec<_>>()
    };
    let mut cluster = VirtualCluster::new([h100("a", 2, &[])], &revision(2, BAD_FLAG), 1);
    cluster.run(900);
    assert_eq!(quarantined(&mut cluster), [0; 0]);

    cluster.node("a").bad_gpus = vec!["SIM-a-0".into()];
    cluster.apply(&revision(2, "-a"));
    cluster.run(900);
    cluster.start_controller();
    cluster.run(10);
    assert_eq!((quarantined(&mut cluster), places(&cluster, "m")), (vec![0], vec!["a:1".to_owned()]));
    cluster.node("a").bad_gpus.clear();
    cluster.fleet().uncordon("a").unwrap();
    cluster.settle();
}

#[test]
fn a_replica_on_an_unhealthy_gpu_stops_only_when_its_replacement_is_ready() {
    let mut cluster = settled(vec![h100("a", 1, &[]), h100("b", 1, &[])], &revision(1, "-a"));
    cluster.fleet().cordon("b", Cordon::Closed).unwrap();
    cluster.node("a").hardware.gpus[0].schedulable = false;
    assert_eq!(min_serving_and_max_engines(&mut cluster, 300), (1, 1));
    cluster.fleet().uncordon("b").unwrap();
    assert_eq!(min_serving_and_max_engines(&mut cluster, 300), (1, 2));
    assert_eq!(places(&cluster, "m"), ["b:0"]);
}

#[test]
fn a_drain_replaces_first_and_without_room_stops_at_max_unavailable_unless_forced() {
    let mut cluster = settled(vec![h100("a", 3, &[]), h100("b", 2, &[])], &revision(4, "-a"));
    cluster.fleet().cordon("b", Cordon::Draining).unwrap();
    cluster.run(1);
    cluster.start_controller();
    assert_eq!(min_serving_and_max_engines(&mut cluster, 300).0, 3);
    assert_eq!(places(&cluster, "m"), ["a:0", "a:1", "a:2"]);
    cluster.fleet().cordon("a", Cordon::Draining).unwrap();
    assert_eq!(min_serving_and_max_engines(&mut cluster, 300), (3, 3));
    cluster.fleet().cordon("a", Cordon::Forced).unwrap();
    cluster.run(60);
    assert!(cluster.engines().count() == 0 && cluster.cut.is_empty());
    assert!(cluster.fleet().node_views().iter().all(|node| node.cordon == Some(CordonState::Drained)));
}

#[test]
fn a_deleted_models_engines_wait_for_their_requests_until_the_deadline() {
    let mut cluster = settled(vec![h100("a", 1, &[])], &revision(1, "-a"));
    cluster.picker.request_time = Duration::from_secs(3600);
    cluster.apply("");
    cluster.run(590);
    assert_eq!((cluster.engines().count(), cluster.replicas()[0].state), (1, ReplicaState::Draining));
    cluster.run(20);
    assert_eq!((cluster.engines().count(), cluster.replicas().len(), cluster.cut.len()), (0, 0, 1));
}

#[test]
fn a_failing_rollout_keeps_its_room_from_a_model_that_is_waiting() {
    let mut cluster = settled(vec![h100("a", 1, &[])], &revision(1, "-a"));
    cluster.apply(&(revision(1, BAD_FLAG) + &on_h100("another", 1, json!({}))));
    cluster.run(600);
    assert_eq!((cluster.serving("m"), cluster.serving("another")), (1, 0));
}

#[test]
fn a_healthy_unchanged_profile_does_not_hide_the_failure_of_a_changed_one() {
    let model = |arg: &str| {
        let changed = json!({"name": "h", "engine": "sim", "gpuClass": "h100-80g", "args": [arg]});
        managed(
            "m",
            json!({"replicas": 2, "profiles": [changed, {"name": "a", "engine": "sim", "gpuClass": "a100-80g"}]}),
        )
    };
    let mut cluster = settled(vec![h100("a", 1, &[]), ("b", hardware("b", "A100", 1, &[]))], &model("-a"));
    cluster.apply(&model(BAD_FLAG));
    cluster.run(600);
    assert_eq!((cluster.model("m").status, cluster.serving("m")), (ModelStatus::Halted, 2));
}

#[test]
fn a_model_that_is_changed_and_scaled_to_zero_at_once_is_ready() {
    let mut cluster = settled(vec![h100("a", 1, &[])], &revision(1, "-a"));
    cluster.apply(&revision(0, "-b"));
    cluster.settle();
}

#[test]
fn a_node_that_loses_every_engine_is_retried_with_backoff() {
    let mut cluster = VirtualCluster::new([h100("a", 1, &[])], &revision(1, "-a"), 1);
    cluster.node("a").loses_engines = true;
    cluster.run(600);
    assert!((5..12).contains(&cluster.started.len()), "{} starts", cluster.started.len());
}

#[test]
fn the_last_agents_to_return_from_an_outage_are_not_lost() {
    let mut cluster = settled(["a", "b", "c", "d"].map(|name| h100(name, 1, &[])).into(), &revision(0, "-a"));
    cluster.node("a").load_time = Duration::from_secs(900);
    cluster.apply(&revision(1, "-a"));
    cluster.run(10);
    for node in cluster.nodes.values_mut() {
        node.is_cut_off = true;
    }
    cluster.run(300);
    for node in ["d", "c", "b", "a"] {
        cluster.node(node).is_cut_off = false;
        cluster.run(10);
    }
    cluster.settle();
    assert_eq!(cluster.started.len(), 1);
}

#[test]
fn drained_nodes_that_are_powered_off_do_not_count_as_an_outage() {
    let mut cluster = settled(["a", "b", "c", "d", "e"].map(|name| h100(name, 1, &[])).into(), &revision(1, "-a"));
    for node in ["c", "d", "e"] {
        cluster.fleet().cordon(node, Cordon::Draining).unwrap();
        cluster.node(node).power_off();
    }
    cluster.node("a").power_off();
    cluster.run(120);
    assert_eq!((places(&cluster, "m"), cluster.serving("m")), (vec!["b:0".to_owned()], 1));
}

#[test]
fn a_replica_leaves_a_fabric_whose_pool_no_longer_has_its_nodes() {
    let mut cluster = settled(vec![h100("a", 2, &["x", "y"]), h100("b", 2, &["x", "y"])], &two_node(1, "-a"));
    let fabric = |cluster: &VirtualCluster| cluster.replicas()[0].fabric.clone().unwrap();
    assert_eq!(fabric(&cluster), "x");
    let pool = json!({"gpuClass": "h100-80g", "fabric": {"name": "x"}, "nodeSelector": {"name": "none"}});
    cluster.apply(&(two_node(1, "-a") + &resource("Pool", "x", pool)));
    cluster.run(120);
    assert_eq!((fabric(&cluster), cluster.serving("m")), ("y".into(), 1));
}
