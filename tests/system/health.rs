//! A Model's health and the preview of a drain, on a virtual clock.

use std::time::Duration;

use llmgw_controller_core::{
    Cordon, DrainOutcome, Health, Observation, Outcomes,
    traffic::ErrorClass,
    views::{ModelStatus, NodeState, ReplicaState},
};
use llmgw_testkit::{model, virtual_cluster::VirtualCluster};

use super::*;
use crate::placement::{h100, on_h100};

fn settled_cluster(gpus: [u32; 2], resources: &str) -> VirtualCluster {
    let mut cluster = VirtualCluster::new([h100("a", gpus[0], &[]), h100("b", gpus[1], &[])], resources, 1);
    cluster.settle();
    cluster
}

/// Has one picker report the same observation every second.
fn observe(cluster: &mut VirtualCluster, seconds: u64, observation: &Observation) {
    for _ in 0..seconds {
        cluster.run(1);
        let now = cluster.now;
        cluster.fleet().picker_observed(0, observation.clone(), now);
        cluster.fleet().review_health(now);
    }
}

fn requests(answered: u64, failed: u64) -> Observation {
    let errors = Vec::from_iter((failed > 0).then(|| (ErrorClass::Failed, "engine_error".into(), failed)));
    Observation { outcomes: vec![Outcomes { model: "m".into(), answered, errors }], ..Observation::default() }
}

#[test]
fn health_follows_what_the_pickers_see_within_fifteen_seconds() {
    let endpoints = ["127.0.0.1:1", "127.0.0.1:2"].map(|address| address.parse().unwrap());
    let mut cluster = settled_cluster([1, 1], &model("m", &endpoints, json!({})));
    let ejected = |names: &[&str]| Observation {
        ejected: names.iter().map(|name| ((*name).into(), "it is down".into())).collect(),
        unusable: (names.len() == 2).then(|| "m".into()).into_iter().collect(),
        ..Observation::default()
    };
    for (observation, health, status, cause) in [
        (requests(10, 0), Health::Ready, ModelStatus::Ready, None),
        (requests(8, 2), Health::Degraded, ModelStatus::Degraded, Some("some requests fail with engine_error")),
        (requests(0, 10), Health::Failing, ModelStatus::Failing, Some("most requests fail with engine_error")),
        (requests(10, 0), Health::Ready, ModelStatus::Ready, None),
        (ejected(&["m/e0"]), Health::Degraded, ModelStatus::Degraded, Some("out of rotation: m/e0 (it is down)")),
        (
            ejected(&["m/e0", "m/e1"]),
            Health::Failing,
            ModelStatus::Failing,
            Some("no engine can be used: m/e0 (it is down), m/e1 (it is down)"),
        ),
        (ejected(&["mm/e0"]), Health::Ready, ModelStatus::Ready, None),
    ] {
        observe(&mut cluster, 12, &observation);
        let view = cluster.model("m");
        assert_eq!((view.health, view.status, view.message.as_deref()), (health, status, cause));
    }
    let later = cluster.now + Duration::from_secs(10);
    assert!(cluster.fleet().review_health(later));
    assert_eq!(cluster.model("m").health, Health::Unknown);
}

#[test]
fn a_new_controller_shows_unreported_state_as_unknown() {
    let mut cluster = settled_cluster([1, 1], &on_h100("m", 2, json!({})));
    cluster.start_controller();
    let now = cluster.now;
    assert!(cluster.fleet().node_views().iter().all(|node| node.state == NodeState::Unknown));
    assert!(
        cluster
            .replicas()
            .iter()
            .all(|replica| replica.state == ReplicaState::Unknown && replica.shards[0].state.is_none())
    );
    assert!(cluster.fleet().is_catching_up(now));
    assert_eq!(cluster.model("m").health, Health::Unknown);
    cluster.settle();
    assert_eq!(cluster.model("m").health, Health::Ready);
}

#[test]
fn a_drain_does_what_its_preview_says() {
    use DrainOutcome::*;
    for (gpus, replicas, cordon, fates, stops_answering) in [
        ([2, 2], 2, Cordon::Draining, vec![Moves], false),
        ([1, 0], 1, Cordon::Closed, vec![Stays], false),
        ([1, 0], 1, Cordon::Draining, vec![Stops], true),
        ([3, 0], 3, Cordon::Draining, vec![Stops, Stays, Stays], false),
        ([3, 2], 4, Cordon::Draining, vec![Stops, Stays], false),
        ([2, 0], 2, Cordon::Forced, vec![Stops, Stops], true),
    ] {
        let mut cluster = settled_cluster(gpus, &on_h100("m", replicas, json!({})));
        let now = cluster.now;
        let preview = cluster.fleet().preview_drain("a", cordon, now).unwrap();
        let case = format!("{gpus:?} {replicas} {cordon:?}");
        assert_eq!(Vec::from_iter(preview.replicas.iter().map(|replica| replica.fate)), fates, "{case}");
        assert_eq!(preview.models_stopped == ["m"], stops_answering, "{case}");

        cluster.fleet().cordon("a", cordon).unwrap();
        let mut fewest = usize::MAX;
        cluster.watch(300, |cluster| fewest = fewest.min(cluster.serving("m")));
        let count = |fate| fates.iter().filter(|other| **other == fate).count();
        let left = cluster.fleet().node_view("a").unwrap().replicas.len();
        assert_eq!((fewest, left), (replicas as usize - count(Stops), count(Stays)), "{case}");
    }
}
