//! Scaling, rollouts, upgrades, drains and leader changes, under traffic.

use std::net::UdpSocket;

use llmgw_testkit::{Client, Postgres, Traffic};
use serde_json::json;

use crate::kubectl::*;

#[tokio::test]
async fn no_everyday_change_fails_a_request() {
    let client = fresh("").await;
    let revision = |replicas, step: &str| model("m", replicas, json!({"args": ["--step-time", step]}));
    apply(&(cpu_pool() + &revision(2, "50ms"))).await;
    settled("m").await;
    until_answers(&client, "m").await;
    // The long streams outlast a gateway's lingering, and an engine's time to stop.
    let traffic = [Traffic::start(&client, "m", 3, 2), Traffic::start(&client, "m", 4, 240)];

    for replicas in [4, 3] {
        run(&format!("kubectl -n llmgw-models scale model/m --replicas {replicas}")).await;
        assert_eq!(settled("m").await.len(), replicas);
    }
    let before = each(ENGINES, "/metadata/uid").await;
    apply(&revision(3, "51ms")).await;
    run("kubectl -n llmgw-models wait --for=condition=Ready model/m --timeout 4m").await;
    assert_eq!(get("-n llmgw-models model/m").await["status"]["updatedReplicas"], 3);
    settled("m").await;
    let engines = each(ENGINES, "/metadata/uid").await;
    assert!(engines.iter().all(|uid| !before.contains(uid)));

    let ours = async || each("pods -n llmgw -l app.kubernetes.io/component!=redis", "/metadata/uid").await;
    let pods = ours().await;
    let secrets_before = secrets().await;
    assert_eq!(secrets_before.len(), 4);
    mistyped_settings_are_refused().await;
    apply_the_rendered_chart_twice().await;
    assert_eq!(ours().await, pods);
    helm("--set config.routing.retries=2").await;
    assert!(ours().await.iter().all(|uid| !pods.contains(uid)), "each of llmgw's pods is new");
    assert_eq!(secrets().await, secrets_before);
    run("kubectl -n llmgw rollout restart daemonset/llmgw-agent").await;
    until_rolled_out().await;
    run("kubectl -n llmgw delete pod -l 'app.kubernetes.io/component in (controller, redis)'").await;
    until_rolled_out().await;

    let [first, ..] = nodes().await;
    let gateways = each("pods -n llmgw -l app.kubernetes.io/component=gateway", "/spec/nodeName").await;
    let node = settled("m").await.into_iter().rfind(|node| *node != first && gateways.contains(node)).unwrap();
    run(&format!("kubectl cordon {node}")).await;
    until_described(&format!("gpunode/{node}"), "Cordoned").await;
    assert_eq!((settled("m").await.len(), each(ENGINES, "/metadata/uid").await), (3, engines));
    run(&format!("kubectl drain {node} --ignore-daemonsets --delete-emptydir-data --timeout 4m")).await;
    assert!(!settled("m").await.contains(&node));

    // A stock alert fires when a budget wants more pods than it has, or all that it expects.
    let budget = get("-n llmgw-models pdb/llmgw-engine").await["status"].take();
    assert_eq!(
        json!([budget["desiredHealthy"], budget["expectedPods"], budget["disruptionsAllowed"]]),
        json!([0, 0, 0])
    );
    let replica = each("replicas -n llmgw-models", "/metadata/name").await.remove(0);
    let before = each(ENGINES, "/metadata/uid").await;
    run(&format!("kubectl -n llmgw-models delete replica {replica} --cascade=foreground")).await;
    ctl("restart m").await;
    until("every engine is new", async || each(ENGINES, "/metadata/uid").await.iter().all(|uid| !before.contains(uid)))
        .await;
    for traffic in traffic {
        let failures = traffic.failures().await;
        assert!(failures.is_empty(), "{failures:#?}");
    }
}

async fn mistyped_settings_are_refused() {
    let upgrade =
        async |setting| try_helm("upgrade llmgw charts/llmgw", &format!("--set config.{setting}")).await.unwrap_err();
    for (setting, expected_error) in [
        ("agent.weights.keepFreShare=1", "keepFreShare"),
        ("admission.queueTtl=30", "queueTtl"),
        ("agent.gpus.probe=nvm", "probe"),
        ("routing.defaultProfile=absent", "pre-upgrade hooks failed"),
    ] {
        let error = upgrade(setting).await;
        assert!(error.contains(expected_error), "{error}");
    }
    let log = run("kubectl -n llmgw logs -l app.kubernetes.io/component=prepare").await;
    assert!(log.contains("routing.defaultProfile"), "{log}");
    run("kubectl -n llmgw delete jobs --all --cascade=foreground").await;
}

/// This runs every hook at once, that for an uninstall included.
async fn apply_the_rendered_chart_twice() {
    let render = async || try_helm("template llmgw charts/llmgw", "").await.unwrap();
    let rendered = render().await;
    assert_eq!(render().await, rendered);
    for _ in 0..2 {
        try_run("kubectl apply -f -", &rendered).await.unwrap();
        run("kubectl -n llmgw wait --for=condition=Complete jobs --all --timeout 2m").await;
    }
    run("kubectl -n llmgw delete jobs --all --cascade=foreground; kubectl -n llmgw delete pods -l app.kubernetes.io/instance=llmgw").await;
}

#[tokio::test]
async fn a_settled_cluster_gets_no_writes_even_from_a_new_leader() {
    let refusal = try_run("helm template charts/llmgw --set controller.replicas=2", "").await.unwrap_err();
    assert!(refusal.contains("need store.postgresSecret"), "{refusal}");
    fresh("").await;
    // Connecting sends nothing, and tells by which of its addresses the nodes know this machine.
    let towards_nodes = UdpSocket::bind("0.0.0.0:0").unwrap();
    towards_nodes.connect(service_address().await).unwrap();
    let postgres = Postgres::start_at(towards_nodes.local_addr().unwrap().ip()).await;
    run(&format!(
        "kubectl -n llmgw delete secret postgres --ignore-not-found
         kubectl -n llmgw create secret generic postgres --from-literal url={}",
        postgres.url
    ))
    .await;
    helm("--set controller.replicas=2,store.postgresSecret=postgres").await;
    // Gateways keep the previous store's keys until the new store is initialised.
    ctl("init-store").await;
    let client = Client::new(service_address().await).with_key(&new_key("--rpm 1000000").await.1);
    let unplaced = model("unplaced", 1, json!({"gpuClass": "none"}));
    apply(&(cpu_pool() + &model("m", 2, json!({})) + &unplaced)).await;
    settled("m").await;
    until_described("model/unplaced", "no pool has class none").await;
    until("the Pool has counted them", async || get("pool/cpu").await["status"]["replicas"] == 2).await;
    // The API server counts a write that changes nothing, too.
    let writes = async || {
        let page = run("kubectl get --raw /metrics").await;
        let is_write = |line: &&str| {
            line.starts_with("apiserver_request_total")
                && ["llmgw.dev", "\"configmaps\"", "\"pods\""].iter().any(|kind| line.contains(kind))
                && ["APPLY", "PATCH", "POST", "PUT", "DELETE"].iter().any(|verb| line.contains(verb))
        };
        Vec::from_iter(page.lines().filter(is_write).map(String::from))
    };
    let lease = async || get("-n llmgw lease/llmgw-controller").await["spec"].take();
    let renewals = async |count: usize| {
        let mut seen = std::collections::BTreeSet::new();
        until("the Lease is renewed", async || {
            seen.insert(lease().await["renewTime"].to_string());
            seen.len() > count
        })
        .await;
    };
    renewals(2).await;
    let before = writes().await;
    let events = each("events -n llmgw-models", "/metadata/resourceVersion").await;
    assert!(before.iter().any(|line| line.contains("replicas")));
    // Longer than the controller's and the agents' longest timers.
    renewals(9).await;
    assert_eq!(writes().await, before);
    assert_eq!(each("events -n llmgw-models", "/metadata/resourceVersion").await, events);

    let operator = new_operator().await;
    let objects = async || each("llmgw,configmaps -n llmgw-models", "/metadata/resourceVersion").await;
    let before = objects().await;
    let leader = lease().await["holderIdentity"].take();
    run(&format!("kubectl -n llmgw delete pod {}", leader.as_str().unwrap().split('_').next().unwrap())).await;
    until_rolled_out().await;
    renewals(4).await;
    assert_ne!(lease().await["holderIdentity"], leader);
    assert_eq!(objects().await, before);
    for pod in each("pods -n llmgw -l app.kubernetes.io/component=controller", "/metadata/name").await {
        assert!(
            run(&format!("kubectl -n llmgw exec {pod} -- llmgw ctl explain-placement m")).await.contains("m is Ready")
        );
    }
    // At once, so that Envoy opens connections to both controllers.
    let pages = futures_util::future::join_all([(); 16].map(|()| operator.page("/console/models"))).await;
    assert!(pages.iter().all(|page| page.contains("No pool has class none")));
    until_answers(&client, "m").await;
    until("the new leader has stored the usage", async || ctl("usage -o csv").await.contains("\ntests/a,")).await;
    helm("").await;
    ctl("init-store").await;
}
