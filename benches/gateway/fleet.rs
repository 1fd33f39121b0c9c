//! What placement and an idle agent cost.

use std::time::{Duration, Instant};

use llmgw_config::settings::Controller;
use llmgw_controller_core::{Checkpoint, Fleet};
use llmgw_testkit::{
    Cluster, managed,
    virtual_cluster::{catalog, hardware, report_of},
};
use serde_json::json;

use crate::measure::{cpu_seconds, median, peak_mebibytes, print_header, quantile};

const PLACEMENTS: u32 = 30;
const IDLE_TIME: Duration = Duration::from_secs(60);

fn model(name: &str, replicas: u32, gpus: u32, nodes: u32) -> String {
    let profile = json!({"engine": "sim", "gpuClass": "h100-80g", "tp": gpus * nodes, "nodes": nodes});
    managed(name, json!({"replicas": replicas, "profiles": [profile]}))
}

/// Milliseconds for each whole pass of the controller that places one replica.
fn passes(node_count: u32, is_half_full: bool, gpus: u32, nodes: u32) -> Vec<f64> {
    let now = Duration::from_secs(1);
    let others: String =
        (0..50).map(|n| model(&format!("other-{n}"), u32::from(is_half_full) * node_count / 25, 2, 1)).collect();
    let mut fleet = Fleet::new(Controller::default(), catalog(&others), Some(Checkpoint::default()), [1; 32], now);
    for number in 0..node_count {
        let name = format!("node-{number}");
        fleet
            .agent_connected(report_of(&name, hardware(&name, "H100", 8, &[&format!("ib-{}", number % 4)])), now)
            .unwrap();
    }
    while !fleet.take_events().is_empty() {
        fleet.reconcile(now);
    }
    let before = fleet.replica_views().len();
    let pass = |replicas| {
        fleet.set_catalog(catalog(&(model("new", replicas, gpus, nodes) + &others)));
        let began = Instant::now();
        fleet.reconcile(now);
        began.elapsed().as_secs_f64() * 1000.0
    };
    let count = PLACEMENTS.min(node_count / 8);
    let times = (1..=count).map(pass).collect();
    assert_eq!(fleet.replica_views().len(), before + count as usize);
    times
}

pub(crate) fn placement() {
    let columns = [
        "Fleet",
        "Replica",
        "100 nodes, median ms",
        "1,000 nodes, median ms",
        "1,000 nodes, slowest of 30, ms",
        "Ratio",
    ];
    print_header("One pass that places one replica, among nodes of 8 GPUs", &columns);
    for (fleet, is_half_full) in [("empty", false), ("half full", true)] {
        for (replica, gpus, nodes) in [("1 GPU", 1, 1), ("4 GPUs", 4, 1), ("2 nodes of 8", 8, 2)] {
            let [small, large] = [100, 1000].map(|count| passes(count, is_half_full, gpus, nodes));
            let slowest = quantile(large.clone(), 1.0);
            let small = median(small);
            let large = median(large);
            println!("| {fleet} | {replica} | {small:.2} | {large:.2} | {slowest:.2} | {:.1} |", large / small);
        }
    }
}

pub(crate) async fn idle_agent() {
    let columns = ["Engines", "Agent, peak MiB", "Agent, % of a core", "One shim, peak MiB", "All shims, % of a core"];
    print_header("An agent with 8 simulated GPUs, for a minute without requests", &columns);
    for engines in [0, 8] {
        let cluster = Cluster::start(&model("m", engines, 1, 1), &[("a", json!({"simulate": {"hcas": 8}}))]).await;
        cluster.settled("m", 1).await;
        let agent = vec![cluster.agents["a"].id()];
        let shims: Vec<u32> = cluster.agents["a"].children();
        let agent_before = cpu_seconds(&agent);
        let shims_before = cpu_seconds(&shims);
        tokio::time::sleep(IDLE_TIME).await;
        let percent = |pids: &[u32], before: f64| (cpu_seconds(pids) - before) / IDLE_TIME.as_secs_f64() * 100.0;
        let shim = peak_mebibytes(&shims[..shims.len().min(1)]).abs();
        println!(
            "| {engines} | {:.1} | {:.2} | {shim:.1} | {:.2} |",
            peak_mebibytes(&agent),
            percent(&agent, agent_before),
            percent(&shims, shims_before)
        );
    }
}
