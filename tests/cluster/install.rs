//! Installing, upgrading and removing.

use std::fs;

use llmgw_testkit::{Client, tools};
use serde_json::{Value, json};

use crate::kubectl::*;

#[tokio::test]
async fn the_tutorial_leads_to_a_coding_agents_answer_and_uninstalling_stops_the_engines() {
    clear().await;
    uninstall().await;
    run("kubectl delete --ignore-not-found -f manifests/crds.yaml; kubectl delete --ignore-not-found namespace llmgw-models").await;
    assert!(tools::are_installed(&["codex"]));
    let tutorial = fs::read_to_string(tools::repository().join("docs/tutorial.md")).unwrap();
    let blocks = tutorial.split("```").filter_map(|block| block.strip_prefix("sh\n"));
    let commands = Vec::from_iter(blocks.flat_map(str::lines).filter(|line| !line.starts_with("docker "))).join("\n");
    let home = tempfile::tempdir().unwrap();
    // Codex gets a home of its own, while kubectl and Helm keep the real one.
    let codex = tools::path("codex/node_modules/.bin");
    let commands = commands.replace("$HOME", &home.path().display().to_string());
    let response = run(&format!("trap 'kill $(jobs -p)' EXIT\nPATH={}:$PATH\n{commands}", codex.display())).await;
    assert!(response.matches("chat.completion.chunk").count() > 2 && response.contains("data: [DONE]"), "{response}");
    until("the agent's request is among the team's", async || {
        let records = ctl("usage acme/tools --requests -o json").await;
        let records: Value = serde_json::from_str(&records).unwrap();
        // Only an agent sends thousands of tokens of instructions.
        let is_the_agents = |record: &Value| record["status"] == 200 && record["promptTokens"].as_u64() > Some(1000);
        records["items"].as_array().unwrap().iter().any(is_the_agents)
    })
    .await;

    run("helm test llmgw --namespace llmgw").await;
    run("kubectl apply --dry-run=server -f manifests/examples/kubernetes").await;
    let log = ctl("logs demo").await;
    assert!(log.contains("listening"), "{log}");
    assert_eq!(list(ENGINES).await.len(), 2);
    uninstall().await;
    assert_eq!(list("pods,replicas,gpunodes -n llmgw-models").await, Vec::<Value>::new());
    assert_eq!(get("-n llmgw-models model/demo").await["status"], json!(null));
    helm("").await;
    assert_eq!(settled("demo").await.len(), 2);

    // The key and its usage have outlived the release.
    assert!(ctl("usage acme --by key -o csv").await.contains("\nacme/tools/coding/laptop,"));
    until("the old release's gateways are forgotten", async || !ctl("gateways list -o json").await.contains("away"))
        .await;
    ctl("keys revoke acme/tools/coding/laptop").await;
    let (_, key) = new_key("--rpm 5").await;
    let gateways = each("pods -n llmgw -l app.kubernetes.io/component=gateway", "/metadata/name").await;
    for pod in &gateways {
        let metrics = format!("kubectl get --raw /api/v1/namespaces/llmgw/pods/{pod}:9091/proxy/metrics");
        until("the gateway uses Redis", async || run(&metrics).await.contains("\nllmgw_limiter_degraded 0")).await;
    }
    // A new connection for each, so that both gateways get some.
    let address = service_address().await;
    let mut left = Vec::new();
    for _ in 0..12 {
        let body = json!({"model": "demo", "prompt": "a", "max_tokens": 1}).to_string();
        let response = Client::new(address).with_key(&key).post("/v1/completions", &[], body).await.unwrap();
        if response.status == 200 {
            left.push(response.header("x-ratelimit-remaining-requests").to_owned());
        }
    }
    assert_eq!((gateways.len(), left.concat()), (2, "43210".into()));

    let operator = new_operator().await;
    assert_eq!(operator.page("/console/fleet").await.matches("<article").count(), list("gpunodes").await.len());
    let response =
        operator.chat(&json!({"model": "demo", "stream": true, "messages": [{"role": "user", "content": "a"}]})).await;
    assert!(response.text().ends_with("data: [DONE]\n\n"), "{}", response.text());
    assert!(ctl(&format!("explain {}", response.header("x-request-id"))).await.contains("tenant tests/a"));
    let doctor = "kubectl -n llmgw exec deploy/llmgw-controller -- llmgw ctl doctor --gateway llmgw-gateway.llmgw.svc";
    until("doctor finds nothing", async || try_run(doctor, "").await.is_ok_and(|text| !text.contains("WARNING"))).await;
}

#[tokio::test]
async fn clients_get_tls_and_another_gateway_gets_pickers() {
    let files = tempfile::tempdir().unwrap();
    let llmgw = tools::llmgw().display().to_string();
    let dir = files.path().display();
    fresh("").await;
    run(&format!(
        "{llmgw} ctl cert init-ca --dir {dir}; {llmgw} ctl cert issue-server llm.example.com --dir {dir}
         kubectl -n llmgw delete secret clients --ignore-not-found
         kubectl -n llmgw create secret tls clients --cert {dir}/server.pem --key {dir}/server-key.pem"
    ))
    .await;
    let extension =
        r#"--set-json 'inferenceExtension={"enabled": true, "replicas": 1, "gateways": [{"podSelector": {}}]}'"#;
    // A picker is ready only once the controller has taken its token and sent it routes.
    helm(&format!("--set gateway.tls.secretName=clients {extension} --set inferenceExtension.createPool=false")).await;
    assert_eq!(get("-n llmgw-models deploy/llmgw-picker").await["status"]["readyReplicas"], 1);
    let picker = each("pods -n llmgw-models -l app.kubernetes.io/component=picker", "/metadata/name").await.remove(0);
    let metrics = format!("kubectl get --raw /api/v1/namespaces/llmgw-models/pods/{picker}:9090/proxy/metrics");
    until("the picker uses Redis", async || run(&metrics).await.contains("\nllmgw_limiter_degraded 0")).await;
    assert!(!run(&metrics).await.contains("llmgw_team_"), "teams' series need the token");
    assert!(!run("kubectl -n llmgw-models get secrets").await.contains("llmgw-"));
    let pool =
        run(&format!("helm template llmgw charts/llmgw {extension} --show-only templates/inference-extension.yaml"))
            .await;
    assert!(pool.contains("kind: InferencePool") && pool.contains("failureMode: FailClose"));

    let address = service_address().await;
    let (_, key) = new_key("").await;
    let curl = format!(
        "curl -sS -H 'x-api-key: {key}' --retry 5 --retry-connrefused --cacert {dir}/ca.pem --connect-to ::{address} https://llm.example.com/v1/models"
    );
    assert!(run(&curl).await.contains(r#""object":"list""#));
    run("helm test llmgw --namespace llmgw").await;
    helm("").await;
}
