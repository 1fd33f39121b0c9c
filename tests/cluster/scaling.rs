//! Scaling a Model up from zero, with a download of its weights, and back to zero.

use llmgw_testkit::{Fault, resource};
use serde_json::json;

use crate::kubectl::*;

#[tokio::test]
async fn a_held_request_has_its_model_downloaded_and_started_and_then_it_scales_to_zero() {
    let hub = hub().await;
    let commit = hub.contents.lock().commit.clone();
    hub.contents.lock().token = Some("secret".into());
    hub.contents.lock().faults = vec![Fault::StallAt(5 << 20)];
    let weights = json!({"hubEndpoint": hub.url(), "keepFreeShare": 0, "stallTimeout": "1s"});
    let client = fresh(&format!("--set-json 'config.agent.weights={weights}'")).await;
    run("kubectl -n llmgw-models create secret generic hub --from-literal HF_TOKEN=secret").await;
    let scaling = json!({"min": 0, "max": 2, "idleTimeout": "15s"});
    let spec =
        json!({"source": "hf://org/repo", "sourceSecret": "hub", "scaling": scaling, "profiles": [{"engine": "sim"}]});
    apply(&(cpu_pool() + &resource("Model", "m", spec))).await;
    until_described("model/m", "it has scaled to zero").await;
    assert_eq!(settled("m").await.len(), 0);
    let refusal = try_run("kubectl -n llmgw-models scale model/m --replicas 2", "").await.unwrap_err();
    assert!(refusal.contains("cannot stand beside `scaling`"), "{refusal}");
    until("the gateway knows it", async || {
        client.get("/v1/models/m").await.is_ok_and(|response| response.status == 200)
    })
    .await;

    let body = json!({"model": "m", "prompt": "a", "max_tokens": 2}).to_string();
    let held = tokio::spawn(async move { client.post("/v1/completions", &[], body).await.unwrap() });
    let status = async || get("-n llmgw-models model/m").await["status"].take();
    until("its status shows the download", async || status().await["downloads"][0]["doneBytes"] == 5 << 20).await;
    assert!(!held.is_finished());
    hub.contents.lock().faults.clear();
    let response = held.await.unwrap();
    assert_eq!(response.status, 200, "{}", response.text());
    assert_eq!(status().await["revisions"], json!({"hf://org/repo": commit}));

    let pod = list(ENGINES).await.remove(0);
    let name = &pod["metadata"]["name"];
    let weights = &pod["spec"]["containers"][0]["volumeMounts"][0]["mountPath"];
    let inside = format!(
        "kubectl -n llmgw-models exec {name} -c engine -- sh -c 'cd {weights}; wc -c <model.safetensors; ls ..; touch x 2>&1 || true'"
    );
    let seen = run(&inside).await;
    assert!(seen.starts_with("6291456\nhf-org-repo-") && seen.contains("Read-only"), "{seen}");
    let measured = ctl("bench m --max-concurrency 2 --output-tokens 4 --step-duration 200ms").await;
    assert!(measured.contains("Capacity: 2 requests at once"), "{measured}");

    until("it has scaled to zero", async || list("pods,replicas -n llmgw-models -l llmgw.dev/model").await.is_empty())
        .await;
    until_described("model/m", "ScaledDown").await;
}
