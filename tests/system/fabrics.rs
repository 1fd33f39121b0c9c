//! Nodes that claim a fabric they are not on.

use std::{fs, os::unix::fs::PermissionsExt};

use llmgw_fleet::{Hardware, Ping};
use llmgw_testkit::{Admin, Cluster, until, virtual_cluster::VirtualCluster};

use super::*;
use crate::placement::{h100, on_h100, places};

fn node(name: &'static str, subnet_manager_lid: u32, lid: u32) -> (&'static str, Hardware) {
    let (_, mut hardware) = h100(name, 1, &["ib"]);
    for port in &mut hardware.ports {
        port.gid_prefix = Some("fe80:0000:0000:0000".into());
        port.sm_lid = Some(subnet_manager_lid);
        port.lid = Some(lid);
        port.guid = Some(format!("0x{:x}", name.as_bytes()[0]));
    }
    (name, hardware)
}

fn mismatched_nodes(cluster: &mut VirtualCluster) -> String {
    cluster.run(40);
    cluster
        .fleet()
        .node_views()
        .into_iter()
        .filter(|node| !node.fabric_mismatches.is_empty())
        .map(|node| node.name)
        .collect()
}

#[test]
fn a_node_on_another_subnet_gets_no_shard_of_a_multi_node_replica() {
    let resources = on_h100("wide", 2, json!({"tp": 2, "nodes": 2}));
    let mut cluster =
        VirtualCluster::new([node("a", 9, 2), node("b", 1, 3), node("c", 1, 4), node("d", 1, 5)], &resources, 1);
    assert_eq!((mismatched_nodes(&mut cluster), places(&cluster, "wide")), ("a".into(), vec!["b:0 c:0".into()]));
    assert!(cluster.model("wide").message.unwrap().contains("a: does not seem to be on the fabric"));
    assert_eq!(cluster.events.iter().filter(|event| event.what == "fabric mismatch" && event.is_warning).count(), 1);

    cluster.node("a").hardware = node("a", 1, 5).1;
    assert_eq!(mismatched_nodes(&mut cluster), "ad", "one subnet cannot have a LID twice");
    cluster.apply(&(resources.clone() + &on_h100("narrow", 2, json!({}))));
    assert_eq!((mismatched_nodes(&mut cluster), cluster.serving("narrow")), ("ad".into(), 2));
    cluster.apply(&resources);
    cluster.node("a").hardware = node("a", 1, 2).1;
    assert_eq!(mismatched_nodes(&mut cluster), "");
    cluster.settle();
}

#[test]
fn pings_identify_the_minority_partition_in_any_node_order() {
    const NAMES: [&str; 7] = ["a", "b", "c", "d", "e", "f", "g"];
    for minority in ["", "a", "c", "g", "ab", "ce", "dg", "bf"] {
        let mut cluster = VirtualCluster::new(NAMES.into_iter().zip(2..).map(|(name, lid)| node(name, 1, lid)), "", 1);
        for node in cluster.nodes.values_mut() {
            node.pings = Some(Vec::new());
        }
        assert_eq!(mismatched_nodes(&mut cluster), "");
        for (name, node) in &mut cluster.nodes {
            let pings = node.ping_targets.iter().map(|target| {
                let is_reached = minority.contains(name) == minority.contains(&target.node);
                Ping { fabric: target.fabric.clone(), node: target.node.clone(), is_reached }
            });
            node.pings = Some(pings.collect());
        }
        assert_eq!(mismatched_nodes(&mut cluster), minority);
    }
}

/// Stands in for `ibping`. Its first argument lists the GUIDs on its own subnet.
const IBPING: &str = r#"#!/bin/sh
for last; do :; done
[ "$last" = -S ] && echo $$ >"$0.$2" && exec sleep 600
case "$1" in
*"$last"*) printf '\n--- peer (Lid 3) ibping statistics ---\n3 packets transmitted, 3 received, 0%% packet loss, time 1 ms\n' ;;
*) echo "ibping: iberror: failed: can't resolve destination port $last"; exit 255 ;;
esac
"#;

#[tokio::test]
async fn agents_ping_each_other_and_a_node_on_another_subnet_raises_an_alert() {
    let folder = tempfile::tempdir().unwrap();
    let ibping = folder.path().join("ibping");
    fs::write(&ibping, IBPING).unwrap();
    fs::set_permissions(&ibping, fs::Permissions::from_mode(0o755)).unwrap();
    let settings = |name: &str, number: u32, subnet: &str| {
        let port = folder.path().join(name).join("class/infiniband/mlx5_0/ports/1");
        fs::create_dir_all(port.join("gids")).unwrap();
        let gid = format!("fe80::2:c903:0:{number}");
        let lid = format!("0x{number}");
        for (file, text) in [("state", "4: ACTIVE"), ("sm_lid", "0x1"), ("lid", &lid), ("gids/0", &gid)] {
            fs::write(port.join(file), text).unwrap();
        }
        json!({"sysfsRoot": folder.path().join(name), "fabrics": [{"name": "ib", "hcas": ["mlx5_0"]}], "ibping": [ibping, subnet, name]})
    };
    let main_subnet = "0x0002c90300000002,0x0002c90300000003";
    let mut without_ibping = settings("d", 5, "");
    without_ibping["ibping"] = json!(["/no/such/ibping"]);
    let nodes = [
        ("a", settings("a", 2, main_subnet)),
        ("b", settings("b", 3, main_subnet)),
        ("c", settings("c", 4, "0x0002c90300000004")),
        ("d", without_ibping),
    ];
    let mut cluster = Cluster::start("", &nodes).await;
    let controller = Admin::of(&cluster.controller).await;
    let only_c_is_flagged = async || {
        let alerts = async |labels| controller.metric("llmgw_fabric_mismatch", labels).await;
        (alerts(&[r#"node="c""#, r#"fabric="ib""#]).await, alerts(&[]).await) == (1.0, 1.0)
    };
    until("the stranger alone is marked", only_c_is_flagged).await;
    assert!(cluster.ctl("get nodes").await.unwrap().contains("not on ib: ibping fails between it and node"));

    let server = format!("/proc/{}/cwd", fs::read_to_string(folder.path().join("ibping.c")).unwrap().trim());
    cluster.kill_node("c");
    until("its server has gone with it", async || !fs::exists(&server).unwrap()).await;
}
