//! The autoscaler: on a virtual clock, and from zero through Envoy.

use std::time::Duration;

use llmgw_controller_core::views::ModelStatus;
use llmgw_testkit::{
    Cluster, managed, resource, tools, until,
    virtual_cluster::{BAD_FLAG, VirtualCluster, hardware},
    virtual_day::{Day, GPUS},
};

use super::*;
use crate::{capacity::measure, placement::h100};

/// An autoscaled Model whose replicas are full at ten sequences.
pub(crate) fn scaled(name: &str, mut scaling: Value, priority: u32, tp: u32) -> String {
    scaling["targetUtilization"] = 1.into();
    let profile = json!({"engine": "sim", "gpuClass": "h100-80g", "maxConcurrency": 10, "tp": tp});
    managed(name, json!({"scaling": scaling, "priority": priority, "profiles": [profile]}))
}

pub(crate) fn set_load(cluster: &mut VirtualCluster, model: &str, load: Option<f64>) {
    cluster.picker.loads.remove(model);
    cluster.picker.loads.extend(load.map(|load| (model.into(), load)));
}

#[test]
fn autoscaling_meets_the_slo_on_a_sine_wave_with_three_quarters_of_a_fixed_fleets_gpu_hours() {
    let Some(traces) = tools::data("traces") else { return };
    // A quarter of a day, which makes the slopes steeper. The benchmark runs all of it.
    let day =
        Day::new(&std::fs::read_to_string(traces.join("azure2023_conv.csv")).unwrap(), Duration::from_secs(6 * 3600));
    let scaled = day.run(json!({"scaling": {"min": 1, "max": GPUS}}), true);
    assert!(scaled.in_slo >= 0.95 && (20..=25).contains(&scaled.most_replicas), "{scaled:?}");
    assert!(scaled.reversals.len() <= 4, "{scaled:?}");
    // This is the largest fixed fleet against which autoscaling would save less than a quarter of the GPU hours.
    let too_small = (scaled.gpu_hours / 0.75 / 6.0).ceil() as u32 - 1;
    let fixed = day.run(json!({"replicas": too_small}), true);
    assert!(fixed.in_slo < 0.95, "{too_small} replicas are enough: {fixed:?} against {scaled:?}");
}

#[test]
fn a_model_scales_up_within_its_limits_and_down_only_after_the_cooldown() {
    let mut cluster = VirtualCluster::new([h100("a", 16, &[])], &scaled("m", json!({"min": 2, "max": 12}), 100, 1), 1);
    cluster.settle();
    set_load(&mut cluster, "m", Some(75.0));
    cluster.run(600);
    assert_eq!(cluster.serving("m"), 8);
    // A restarted controller keeps the replicas, and does not mistake missing load history for idleness.
    set_load(&mut cluster, "m", Some(31.0));
    cluster.start_controller();
    cluster.watch(590, |cluster| assert_eq!(cluster.serving("m"), 8));
    cluster.run(200);
    assert_eq!(cluster.serving("m"), 4);
    set_load(&mut cluster, "m", Some(5000.0));
    cluster.run(10);
    assert_eq!(cluster.model("m").replicas, 8, "a queue is no reason to more than double");
    cluster.run(300);
    assert_eq!(cluster.serving("m"), 12);
    cluster.apply(&scaled("m", json!({"min": 2, "max": 3}), 100, 1));
    cluster.run(60);
    assert_eq!(cluster.serving("m"), 3);
    set_load(&mut cluster, "m", None);
    cluster.run(700);
    assert_eq!((cluster.serving("m"), cluster.cut.len()), (2, 0));

    let fixed = json!({"replicas": 5, "profiles": [{"engine": "sim", "gpuClass": "h100-80g", "maxConcurrency": 10}]});
    cluster.apply(&managed("m", fixed));
    set_load(&mut cluster, "m", Some(5000.0));
    cluster.run(700);
    assert_eq!(cluster.serving("m"), 5);
    cluster.apply(&scaled("m", json!({"max": 5}), 100, 1));
    cluster.watch(60, |cluster| assert_eq!(cluster.serving("m"), 5));
}

#[test]
fn slo_misses_add_up_to_50_percent_more_replicas() {
    let mut cluster = VirtualCluster::new([h100("a", 16, &[])], &scaled("m", json!({"max": 16}), 100, 1), 1);
    set_load(&mut cluster, "m", Some(55.0));
    for (miss_share, seconds, expected) in [(0.02, 3000, 6), (1.0, 3000, 9), (0.0, 12_000, 6)] {
        cluster.picker.miss_share = miss_share;
        cluster.run(seconds);
        assert_eq!(cluster.serving("m"), expected);
    }
}

#[test]
fn a_startup_longer_than_the_idle_timeout_is_not_cancelled() {
    let mut cluster = VirtualCluster::new(
        [h100("a", 2, &[])],
        &scaled("m", json!({"min": 0, "max": 2, "idleTimeout": "1m"}), 100, 1),
        1,
    );
    cluster.node("a").load_time = Duration::from_secs(300);
    cluster.run(60);
    assert_eq!((cluster.model("m").status, cluster.started.len()), (ModelStatus::Idle, 0));
    set_load(&mut cluster, "m", Some(0.0));
    cluster.run(2);
    set_load(&mut cluster, "m", None);
    cluster.until("it serves", |cluster| cluster.serving("m") == 1);
    cluster.run(100);
    assert_eq!(
        (cluster.model("m").status, cluster.started.len(), cluster.engines().count()),
        (ModelStatus::Idle, 1, 0)
    );
}

#[test]
fn a_model_scaled_to_zero_remembers_which_revisions_worked_and_failed() {
    let model = |arg: &str| {
        managed(
            "m",
            json!({"scaling": {"min": 0, "max": 1, "idleTimeout": "1m"}, "profiles": [{"engine": "sim", "args": [arg]}]}),
        )
    };
    let mut cluster = VirtualCluster::new([h100("a", 0, &[])], &model(BAD_FLAG), 1);
    let send_load_then_idle = |cluster: &mut VirtualCluster| {
        set_load(cluster, "m", Some(1.0));
        cluster.run(200);
        let seen = (cluster.serving("m"), cluster.picker.routes[0].hold.is_some());
        set_load(cluster, "m", None);
        cluster.run(200);
        (seen, cluster.model("m").status)
    };
    assert_eq!(send_load_then_idle(&mut cluster), ((0, false), ModelStatus::Failing));
    cluster.apply(&model("-a"));
    assert_eq!(send_load_then_idle(&mut cluster), ((1, true), ModelStatus::Idle));
    cluster.apply(&model(BAD_FLAG));
    assert_eq!(send_load_then_idle(&mut cluster).0, (1, true));
}

#[test]
fn an_expensive_replica_is_replaced_only_if_the_cheap_one_fits_beside_it() {
    let model = |names: &[(&str, u32)]| {
        let profiles =
            names.iter().map(|(name, tp)| json!({"name": name, "engine": "sim", "gpuClass": "h100-80g", "tp": tp}));
        managed("m", json!({"scaling": {"max": 2}, "profiles": Vec::from_iter(profiles)}))
    };
    for (gpus, expected, changes) in [(4, "big", 0), (5, "small", 2)] {
        let mut cluster = VirtualCluster::new([h100("a", gpus, &[])], &model(&[("big", 4)]), 1);
        set_load(&mut cluster, "m", Some(1.0));
        cluster.settle();
        cluster.apply(&model(&[("big", 4), ("small", 1)]));
        cluster.watch(3000, |cluster| assert!(cluster.serving("m") > 0));
        let scalings = cluster.events.iter().filter(|event| event.what.starts_with("scaled")).count();
        assert_eq!(
            (String::from_iter(cluster.replicas().into_iter().map(|replica| replica.profile)), scalings),
            (expected.into(), changes)
        );
    }
}

#[test]
fn scaling_adds_the_cheapest_replicas_first_and_removes_the_most_expensive_first() {
    let pool = |name: &str, cost: f64| {
        resource("Pool", name, json!({"gpuClass": format!("{name}-80g"), "relativeCost": cost}))
    };
    let profile = |name: &str, priority: u32| json!({"name": name, "engine": "sim", "gpuClass": format!("{name}-80g"), "priority": priority});
    let scaling = json!({"min": 1, "max": 20, "targetUtilization": 1});
    let model = managed("m", json!({"scaling": scaling, "profiles": [profile("h100", 200), profile("a100", 100)]}));
    let resources = pool("h100", 3.0) + &pool("a100", 1.0) + &model;
    let mut cluster = VirtualCluster::new([h100("h", 8, &[]), ("a", hardware("a", "A100", 3, &[]))], &resources, 1);
    cluster.settle();
    for (profile, concurrency) in [("h100", 20), ("a100", 10)] {
        measure(&mut cluster, &resources, profile, concurrency, f64::from(concurrency));
        cluster.fleet().apply_measurement("m", Some(profile)).unwrap();
    }
    let mut mix_at = |load: f64| {
        set_load(&mut cluster, "m", Some(load));
        cluster.run(2400);
        let replicas = cluster.replicas();
        ["a100", "h100"].map(|profile| replicas.iter().filter(|replica| replica.profile == profile).count())
    };
    assert_eq!(mix_at(5.0), [1, 0]);
    assert_eq!(mix_at(25.0), [3, 0]);
    assert_eq!(mix_at(62.0), [3, 2]);
    assert_eq!(mix_at(22.0), [3, 0]);
    assert_eq!(mix_at(5.0), [1, 0]);
}

#[tokio::test]
async fn a_request_is_held_while_its_model_starts_from_zero() {
    let model = |name: &str, delay: &str, hold: &str| {
        let scaling = json!({"min": 0, "max": 2, "idleTimeout": "2s", "holdTimeout": hold});
        managed(name, json!({"scaling": scaling, "profiles": [{"engine": "sim", "args": ["--startup-delay", delay]}]}))
    };
    let resources = model("sim", "2s", "80s") + &model("slow", "1h", "2s");
    // The start takes longer than an ordinary request may queue.
    let gateway = Gateway::up(
        &resources,
        &format!("admission: {{queueTtl: 500ms}}\nagent: {{address: {}}}", llmgw_testkit::own_address()),
    )
    .await;
    let is_idle = async || {
        gateway.admin.list("models").await[0]["status"] == "Idle" && gateway.admin.list("replicas").await.is_empty()
    };
    for _ in 0..2 {
        until("the model has scaled to zero", is_idle).await;
        until("the picker has routes", async || gateway.admin.is_ready().await).await;
        let response = gateway.post(CHAT, &chat(3, true)).await;
        assert!(response.status == 200 && response.text().ends_with(DONE), "{}", response.text());
    }
    let response = gateway.post(CHAT, &json!({"model": "slow", "messages": [{"role": "user", "content": "hi"}]})).await;
    assert_error(&response, 503, "model_starting");
    assert!(response.text().contains("within 2s"), "{}", response.text());
    gateway.admin.settled().await;
}

#[tokio::test]
async fn queued_requests_at_every_picker_count_as_load() {
    let profile = json!({"engine": "sim", "maxConcurrency": 1, "args": ["--step-time", "50ms"]});
    let scaling =
        json!({"max": 8, "targetConcurrency": 10, "targetUtilization": 1, "window": "1s", "scaleUpCooldown": "1s"});
    let cluster =
        Cluster::start(&managed("sim", json!({"scaling": scaling, "profiles": [profile]})), &[("a", json!({}))]).await;
    cluster.settled("sim", 1).await;
    let picker = cluster.files.picker("second").await;
    let (_envoy, second) = cluster.files.envoy("second").await;
    llmgw_testkit::Admin::of(&picker).await.until_metric("llmgw_controller_connected", &[], 1.0).await;
    // Either picker's requests alone would fit on one replica, and most of them never reach an engine.
    let clients = [&cluster.client, &second].into_iter().cycle().take(14);
    let _open = Vec::from_iter(clients.map(|client| open(client, CHAT, &[], chat(100_000, true))));
    until("there is a second replica", async || cluster.get("models").await[0]["ready"] == 2).await;
    let model = &cluster.get("models").await[0];
    assert_eq!((&model["replicas"], model["load"].as_f64()), (&json!(2), Some(14.0)));
}
