//! Peer updates, KV events and prefill/decode transfers between pods.

use llmgw_testkit::{metric, resource};
use serde_json::json;

use crate::{hardware::hall, kubectl::*};

#[tokio::test]
async fn gateways_share_follow_kv_events_and_pair_engine_pods() {
    fresh("").await;
    run("kubectl -n llmgw delete secret providers --ignore-not-found
         kubectl -n llmgw create secret generic providers --from-literal acme=secret")
    .await;
    // A picker does not start without the key's file. No Model names the provider, so it is never called.
    let provider =
        json!({"url": "https://acme.invalid/v1", "caFile": "/etc/llmgw/ca.crt", "keyFile": "/etc/providers/acme"});
    let client = fresh(&format!("--set providerSecret=providers --set-json 'config.providers.acme={provider}'")).await;
    run("kubectl label nodes --all example.com/hall=a").await;
    let profiles = |role| json!([{"engine": "sim", "gpuClass": "h100-80g", "role": role}]);
    let decode = json!({"prefixIndex": "Precise", "prefill": {"model": "reader", "minTokens": 100}, "profiles": profiles("Decode")});
    apply(
        &(hall("a")
            + &resource("Model", "m", decode)
            + &resource("Model", "reader", json!({"profiles": profiles("Prefill")}))),
    )
    .await;
    settled("m").await;
    settled("reader").await;

    let gateways = each("pods -n llmgw -l app.kubernetes.io/component=gateway", "/metadata/name").await;
    let mut number = 0;
    until("a prompt is handed over, and both gateways hear each other and the engine", async || {
        number += 1;
        let body = json!({"model": "m", "prompt": format!("w{number} ").repeat(200), "max_tokens": 2}).to_string();
        let response = client.post("/v1/completions", &[], body).await;
        let mut hearing = 0;
        for pod in &gateways {
            let page =
                try_run(&format!("kubectl get --raw /api/v1/namespaces/llmgw/pods/{pod}:9091/proxy/metrics"), "").await;
            let is_set = |name| page.as_ref().is_ok_and(|page| metric(page, name, &[]) == 1.0);
            hearing += u32::from(is_set("llmgw_peers_heard") && is_set("llmgw_precise_index_used"));
        }
        hearing == 2
            && response.is_ok_and(|response| {
                response.status == 200 && response.header("x-llmgw-prefill-replica").starts_with("reader-")
            })
    })
    .await;
}
