//! One manifest onboards a team.

use llmgw_testkit::{Client, SigningKey, resource};
use serde_json::{Value, json};

use crate::kubectl::*;

const EXAMPLE: &str = "manifests/examples/kubernetes/team.yaml";

/// Its only credential is its projected token, and it prints the gateway's answer.
fn caller(image: &str) -> String {
    let script = r#"wget -S -O - --header "Authorization: Bearer $(cat /llmgw/token)" \
        --post-data '{"model": "m", "prompt": "a", "max_tokens": 1}' http://llmgw-gateway.llmgw/v1/completions 2>&1"#;
    let token = json!({"serviceAccountToken": {"audience": "llmgw", "path": "token"}});
    let container = json!({
        "name": "caller", "image": image, "command": ["sh", "-c", script],
        "volumeMounts": [{"name": "llmgw", "mountPath": "/llmgw"}],
    });
    let spec = json!({
        "serviceAccountName": "search-frontend", "restartPolicy": "Never", "containers": [container],
        "volumes": [{"name": "llmgw", "projected": {"sources": [token]}}],
    });
    json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "caller"}, "spec": spec}).to_string()
}

async fn refusal_of(gateway: &Client, token: &str) -> String {
    let response = gateway.clone().with_key(token.trim()).get("/me").await.unwrap();
    response.json()["error"]["message"].as_str().unwrap_or_default().into()
}

async fn delivered_key() -> Result<String, String> {
    try_run("kubectl -n default get secret llmgw-key -o jsonpath='{.data.api-key}' | base64 -d", "").await
}

#[tokio::test]
async fn a_teams_pod_calls_a_model_with_its_own_token_and_a_key_goes_only_to_a_namespace_that_agrees() {
    let operator = fresh("").await;
    let gateway = Client::new(service_address().await);
    apply(&(cpu_pool() + &model("m", 1, json!({})))).await;
    run(&format!("kubectl -n default delete pod caller --ignore-not-found; kubectl apply -f {EXAMPLE}")).await;
    run("kubectl wait team/search --for condition=Ready --timeout 2m").await;
    until_answers(&operator, "m").await;

    // The image of the chart's Redis has a shell and `wget`.
    let image = &each("pods -n llmgw -l app.kubernetes.io/component=redis", "/spec/containers/0/image").await[0];
    try_run("kubectl -n default create -f -", &caller(image)).await.unwrap();
    run("kubectl -n default wait pod/caller --for jsonpath={.status.phase}=Succeeded --timeout 2m").await;
    let response = run("kubectl -n default logs caller").await;
    assert!(response.contains("HTTP/1.1 200") && response.contains("x-ratelimit-limit-requests: 6000"), "{response}");

    let token_of = async |account_and_flags| run(&format!("kubectl -n default create token {account_and_flags}")).await;
    let good = token_of("search-frontend --audience llmgw").await;
    assert_eq!(refusal_of(&gateway, &good).await, "");
    let discovery: Value =
        serde_json::from_str(&run("kubectl get --raw /.well-known/openid-configuration").await).unwrap();
    let issuer = discovery["issuer"].as_str().unwrap();
    let forger = SigningKey::new("forged");
    let payload = good.split('.').nth(1).unwrap();
    for (token, expected_error) in [
        (token_of("search-frontend").await, "audience"),
        (token_of("default --audience llmgw").await, "no team has a rule"),
        (forger.sign("https://other.example.com", json!({})), "issuer"),
        (forger.sign(issuer, json!({"exp": 1})), "expired"),
        (forger.sign(issuer, json!({"nbf": 9_000_000_000_u64})), "not valid yet"),
        (forger.sign(issuer, json!({})), "signing key"),
        // The header is `{"alg":"none"}`.
        (format!("eyJhbGciOiJub25lIn0.{payload}."), "algorithm"),
    ] {
        let refusal = refusal_of(&gateway, &token).await;
        assert!(refusal.contains(expected_error), "{expected_error}: {refusal}");
    }

    let first = delivered_key().await.unwrap();
    assert_eq!(refusal_of(&gateway, &first).await, "");
    assert!(ctl("keys rotate acme/search/web/indexer").await.contains("default/llmgw-key"));
    until("the Secret has a new key", async || delivered_key().await.unwrap() != first).await;
    let second = delivered_key().await.unwrap();
    until("the new key works", async || refusal_of(&gateway, &second).await.is_empty()).await;

    // The agreement is with one team.
    let keys = json!([{"name": "k", "secret": {"namespace": "default", "name": "planted"}}]);
    apply(&resource("Team", "rival", json!({"org": "acme", "projects": [{"name": "p", "keys": keys}]}))).await;
    until_described("team/rival", "the namespace has not agreed").await;
    assert!(try_run("kubectl -n default get secret planted", "").await.is_err());
    let mistake = try_apply(&resource("Team", "typo", json!({"org": "acme", "limits": {"band": "tin"}}))).await;
    assert!(mistake.unwrap_err().contains("spec.limits.band"));
    for change in [json!({"org": "other"}), json!({"name": "renamed"})] {
        let patch = format!("kubectl patch team search --type merge -p '{}'", json!({"spec": change}));
        assert!(try_run(&patch, "").await.unwrap_err().contains("cannot change"), "{change}");
    }

    run(&format!("kubectl -n default delete pod caller; kubectl delete -f {EXAMPLE}")).await;
    until("the team's keys are revoked", async || !refusal_of(&gateway, &second).await.is_empty()).await;
    assert!(ctl("usage --by key").await.contains("acme/search/web/default:search-frontend"));
    run("kubectl -n default delete secret llmgw-key --ignore-not-found").await;
}
