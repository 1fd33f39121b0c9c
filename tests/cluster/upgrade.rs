//! An installation of the last release is upgraded under traffic. `make test-upgrade` runs it, and CI does not.

#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic, reason = "helpers fail as tests do")]

#[allow(dead_code, reason = "the other cluster tests use the rest")]
mod kubectl;

use llmgw_testkit::{Client, Traffic};
use serde_json::{Value, json};

use crate::kubectl::*;

/// The number of requests that the store has recorded for a key.
async fn requests_of(key: &str) -> u64 {
    let report = ctl(&format!("usage {key} --by key -o csv")).await;
    let mut rows = report.lines().map(|line| Vec::from_iter(line.split(',')));
    let column = rows.next().unwrap().iter().position(|name| *name == "requests").unwrap();
    rows.map(|row| row[column].parse::<u64>().unwrap()).sum()
}

/// All keys, without the fields that change when a key is used.
async fn keys() -> Vec<Value> {
    let list: Value = serde_json::from_str(&ctl("keys list -o json").await).unwrap();
    let lasting = |key: &Value| json!([key["path"], key["state"], key["limits"], key["secrets"], key["createdAt"]]);
    list["items"].as_array().unwrap().iter().map(lasting).collect()
}

#[tokio::test]
async fn an_upgrade_fails_no_request_restarts_no_engine_and_keeps_keys_usage_and_secrets() {
    clear().await;
    uninstall().await;
    let released = tempfile::tempdir().unwrap();
    let directory = released.path().display();
    run(&format!(
        "kubectl delete --ignore-not-found -f manifests/crds.yaml; kubectl delete --ignore-not-found namespace llmgw llmgw-models
         git archive $RELEASE charts | tar -x -C {directory}"
    ))
    .await;
    let install = format!("install --create-namespace --wait llmgw {directory}/charts/llmgw");
    try_helm(&install, "--set image.tag=$RELEASE").await.unwrap();
    until_rolled_out().await;
    let pool = llmgw_testkit::resource("Pool", "gpu", json!({"gpuClass": "h100-80g"}));
    apply(&(pool + &model("m", 2, json!({"gpuClass": "h100-80g", "args": ["--step-time", "50ms"]})))).await;
    settled("m").await;
    let (key, secret) = new_key("--rpm 1000000").await;
    let client = Client::new(service_address().await).with_key(&secret);
    until_answers(&client, "m").await;
    until("its usage is stored", async || requests_of(&key).await == 1).await;
    let engines = each(ENGINES, "/metadata/uid").await;
    let secrets_before = secrets().await;
    let keys_before = keys().await;

    let traffic = [Traffic::start(&client, "m", 3, 2), Traffic::start(&client, "m", 4, 240)];
    helm("").await;
    let images = each("pods -n llmgw -l app.kubernetes.io/component!=redis", "/spec/containers/0/image").await;
    assert!(images.iter().all(|image| image.ends_with(env!("CARGO_PKG_VERSION"))), "{images:?}");
    assert_eq!((settled("m").await.len(), each(ENGINES, "/metadata/uid").await), (2, engines.clone()));
    let secrets_after = secrets().await;
    assert!(secrets_before.len() == 3 && secrets_before.iter().all(|secret| secrets_after.contains(secret)));
    assert_eq!(keys().await, keys_before);

    // The new agents can also replace the pods that the old ones have made.
    run("kubectl -n llmgw-models annotate model/m llmgw.dev/restartedAt=now").await;
    until("every engine is new", async || {
        each(ENGINES, "/metadata/uid").await.iter().all(|uid| !engines.contains(uid))
    })
    .await;
    let mut requests = 1;
    for traffic in traffic {
        let sent = traffic.finish().await;
        assert!(
            sent.iter().all(|sent| sent.failure.is_none()),
            "{:#?}",
            sent.iter().find(|sent| sent.failure.is_some())
        );
        requests += sent.len() as u64;
    }
    until(&format!("all {requests} requests are in the usage"), async || requests_of(&key).await == requests).await;
    println!("{requests} requests, none failed, all in the usage");
}
