//! A fleet of real processes under traffic. The GPUs, the fabrics and the engines are simulated.

use std::{collections::BTreeSet, time::Instant};

use llmgw_testkit::{Admin, Cluster, Sim, Traffic, managed, until};
use rustix::process::Signal;

use super::*;

pub(crate) fn node(gpus: u32, fabric: &str) -> Value {
    json!({"simulate": {"gpus": gpus, "hcas": 1}, "fabrics": [{"name": fabric, "hcas": ["mlx5_0"]}], "stallTimeout": "30s"})
}

pub(crate) fn sim(replicas: u32, nodes: u32, args: &[&str]) -> String {
    let profile = json!({"engine": "sim", "gpuClass": "h100-80g", "tp": nodes, "nodes": nodes, "args": args});
    managed("sim", json!({"replicas": replicas, "profiles": [profile], "rollout": {"minReady": "200ms"}}))
}

pub(crate) fn name(item: &Value) -> &str {
    item["name"].as_str().unwrap()
}

fn nodes_of(replica: &Value) -> Vec<&str> {
    replica["shards"].as_array().unwrap().iter().map(|shard| shard["node"].as_str().unwrap()).collect()
}

#[tokio::test]
async fn a_two_node_replica_that_loses_a_node_is_rebuilt_within_one_fabric() {
    let names = ["a1", "a2", "b1", "b2", "b3", "b4"];
    let mut cluster = Cluster::start("# none", &names.map(|name| (name, node(1, &name[..1])))).await;
    cluster.apply(&sim(2, 2, &[]));
    let before = cluster.settled("sim", 1).await;
    let lost_replica = before.iter().find(|replica| replica["fabric"] == "a").unwrap();
    assert_eq!(nodes_of(lost_replica), ["a1", "a2"]);
    let traffic = Traffic::start(&cluster.client, "sim", 6, 20);
    traffic.reaches(name(lost_replica)).await;

    cluster.kill_node("a2");
    cluster.controller.logged("agent unreachable").await;
    let other = before.iter().find(|replica| replica["fabric"] == "b").unwrap();
    // Engines reject this request at once. A valid one could hang in the lost replica until that replica is removed.
    let refused = json!({"model": "sim", "messages": [{"role": "user", "content": "a"}], "stream_options": {}});
    // Anything that is sent later finds the new routes.
    until("the picker avoids it", async || {
        let response = cluster.client.post(CHAT, &[], refused.to_string()).await.unwrap();
        assert_error(&response, 400, "engine_rejected");
        let path = format!("requests/{}", response.header("x-request-id"));
        cluster.picker().await.api(&path).await.text().contains("lower_pool")
    })
    .await;
    let noticed = Instant::now();
    traffic.reaches(name(other)).await;
    until("it is gone", async || {
        cluster.get("replicas").await.iter().all(|replica| replica["name"] != lost_replica["name"])
    })
    .await;
    let after = cluster.settled("sim", 1).await;
    assert_eq!(BTreeSet::from_iter(after.iter().map(nodes_of)), [vec!["b1", "b2"], vec!["b3", "b4"]].into());
    traffic.reaches(name(after.iter().find(|replica| replica["name"] != other["name"]).unwrap())).await;

    for sent in traffic.failures().await {
        let picker = cluster.picker().await;
        let path = format!("requests/{}", sent.request_id);
        until("its record is closed", async || picker.api(&path).await.json()["finished"] == true).await;
        assert!(picker.api(&path).await.json()["replica"] == lost_replica["name"] && sent.at < noticed, "{sent:?}");
    }
    assert!(cluster.processes("a1").is_empty());
    assert!(
        cluster.ctl("get nodes").await.unwrap().lines().any(|line| line.starts_with("a2") && line.contains("Lost"))
    );
}

#[tokio::test]
async fn restarting_the_controller_or_an_agent_restarts_no_engine_and_fails_no_request() {
    let mut cluster = Cluster::start(&sim(1, 2, &[]), &[("a", node(1, "x")), ("b", node(1, "x"))]).await;
    let replica = cluster.settled("sim", 1).await.remove(0);
    let processes = |cluster: &Cluster| [cluster.processes("a"), cluster.processes("b")];
    let before = processes(&cluster);
    let traffic = Traffic::start(&cluster.client, "sim", 4, 20);
    assert!(before.iter().all(|node| node.len() == 2), "{before:?}");
    cluster.ctl("cordon b").await.unwrap();

    cluster.restart_controller().await;
    traffic.reaches(name(&replica)).await;
    cluster.start_agent("a").await;
    traffic.reaches(name(&replica)).await;
    let agent = cluster.agents.get_mut("b").unwrap();
    agent.signal(Signal::TERM);
    assert!(agent.exit().await.success());
    cluster.restart_controller().await;
    cluster.controller.logged("node lost").await;
    traffic.reaches(name(&replica)).await;
    cluster.start_agent("b").await;
    assert_eq!(cluster.get("nodes").await[1]["cordon"], "Cordoned");

    cluster.controller.signal(Signal::KILL);
    cluster.controller.exit().await;
    std::fs::remove_dir_all(cluster.files.path("controller-state")).unwrap();
    cluster.controller = cluster.files.controller().await;
    assert_eq!(cluster.settled("sim", 1).await[0]["name"], replica["name"]);
    traffic.reaches(name(&replica)).await;
    assert_eq!((traffic.failures().await.len(), processes(&cluster)), (0, before));
}

#[tokio::test]
async fn a_picker_with_old_routes_stops_calling_an_address_that_another_model_has_taken() {
    let mut cluster = Cluster::start(&sim(1, 1, &[]), &[("a", node(1, "x"))]).await;
    let address = cluster.settled("sim", 1).await[0]["endpoint"].as_str().unwrap().parse().unwrap();
    cluster.controller.signal(Signal::KILL);
    cluster.controller.exit().await;
    cluster.kill_node("a");
    until("the port is free", async || std::net::TcpListener::bind(address).is_ok()).await;

    let _other_model = Sim::start_at(address, "--model other").await;
    until("the replica is given up", async || {
        let response = cluster.client.post(CHAT, &[], chat(1, false).to_string()).await.unwrap();
        assert!(matches!(response.status, 502 | 503), "{}: {}", response.status, response.text());
        response.json()["error"]["code"] == "no_replica"
    })
    .await;
}

#[tokio::test]
async fn a_rollout_fails_no_request_with_or_without_a_spare_gpu() {
    for gpus in [2, 3] {
        let cluster = Cluster::start(&sim(2, 1, &[]), &[("a", node(gpus, "x"))]).await;
        let before = cluster.settled("sim", 1).await;
        // Streams that outlast the start of a new engine.
        let traffic = Traffic::start(&cluster.client, "sim", 6, 200);
        traffic.reaches(name(&before[0])).await;
        cluster.apply(&sim(2, 1, &["--output-tokens", "9"]));
        for replica in cluster.settled("sim", 2).await {
            assert_ne!(replica["revision"], before[0]["revision"]);
            traffic.reaches(name(&replica)).await;
        }
        let failures = traffic.failures().await;
        assert!(failures.is_empty(), "{failures:?}");
        assert_eq!(cluster.processes("a").values().filter(|command| command.contains("sim-engine")).count(), 2);
    }
}

#[tokio::test]
async fn a_bad_flag_halts_the_rollout_after_one_replica_and_its_error_is_shown() {
    let cluster = Cluster::start(&sim(3, 1, &[]), &[("a", node(3, "x"))]).await;
    let before = cluster.settled("sim", 1).await;
    let traffic = Traffic::start(&cluster.client, "sim", 4, 20);
    cluster.apply(&sim(3, 1, &["--no-such-flag"]));
    until("the old revision is back", async || {
        let model = cluster.get("models").await.remove(0);
        assert!(model["ready"].as_u64() >= Some(2), "{model}");
        model["status"] == "Halted" && model["ready"] == 3
    })
    .await;
    let table = cluster.ctl("get models").await.unwrap();
    assert!(
        table.contains("Halted  on a: llmgw exited with status 2: error: unexpected argument '--no-such-flag' found"),
        "{table}"
    );
    assert!(cluster.ctl("logs sim --previous").await.unwrap().contains("Usage: llmgw sim-engine"));
    let after = cluster.get("replicas").await;
    assert_eq!(before.iter().filter(|old| after.iter().any(|replica| replica["name"] == old["name"])).count(), 2);
    assert_eq!(Admin::of(&cluster.controller).await.metric("llmgw_replica_failures_total", &[]).await, 3.0);
    assert!(traffic.failures().await.is_empty());
}

#[tokio::test]
async fn a_drain_moves_replicas_without_failing_a_request() {
    let cluster = Cluster::start(&sim(1, 1, &[]), &[("a", node(1, "x")), ("b", node(1, "y"))]).await;
    let before = cluster.settled("sim", 1).await.remove(0);
    let from = nodes_of(&before)[0];
    let traffic = Traffic::start(&cluster.client, "sim", 4, 100);
    assert_eq!(cluster.ctl(&format!("drain {from} --timeout 90s")).await.unwrap(), format!("node {from} drained\n"));
    assert!(cluster.processes(from).is_empty());
    traffic.reaches(name(&cluster.settled("sim", 1).await[0])).await;
    assert!(traffic.failures().await.is_empty());

    let explanation = cluster.ctl("explain-placement sim").await.unwrap();
    assert!(
        explanation.contains(&format!("{from}: cordoned")) && explanation.contains("too few free GPUs"),
        "{explanation}"
    );
    let admin = Admin::of(&cluster.controller).await;
    assert_eq!(admin.metric("llmgw_gpu_free", &[]).await, 0.0);
    cluster.ctl(&format!("uncordon {from}")).await.unwrap();
    assert_eq!(admin.metric("llmgw_gpu_free", &[r#"gpu_class="h100-80g""#]).await, 1.0);
    assert_eq!(cluster.ctl("get pools").await.unwrap().lines().count(), 3);
    for (command, error) in [
        ("cordon c", "no node is named `c`"),
        ("delete-node a", "is connected"),
        ("logs sim --rank 1", "has no rank 1"),
    ] {
        assert!(cluster.ctl(command).await.unwrap_err().contains(error), "{command}");
    }
}
