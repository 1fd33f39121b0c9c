//! A real model on llama.cpp, started by the agent and called through the official Python clients.

use llmgw_testkit::{Origin, Sim, TlsProxy, managed, model, own_address, tools, until};

use super::*;

pub(crate) async fn run_clients(script: &str, gateway: &Gateway) {
    let mut python = tokio::process::Command::new(tools::path("venv/bin/python"));
    python.arg(tools::repository().join("tests/clients").join(script)).arg(format!("http://{}", gateway.address));
    let output = python.env("NO_PROXY", "127.0.0.1").output().await.unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    gateway.admin.settled().await;
}

#[tokio::test]
async fn llama_cpp_serves_the_openai_and_anthropic_clients() {
    if !tools::are_installed(&["llama", "model", "clients"]) {
        return;
    }
    let settings = json!({"agent": {"address": own_address(), "engines": {"llamacpp": {"command": [tools::path("llama/bin/llama-server")]}}}});
    let checked =
        crate::commands::llmgw("ctl engine-check llamacpp --config s.yaml", &[("s.yaml", &settings.to_string())]);
    assert!(checked.unwrap().contains("its help has all"));

    let smol = |args: Value| {
        let profile = json!({"engine": "llamacpp", "maxConcurrency": 2, "args": args});
        managed("smol", json!({"aliases": ["default"], "source": tools::path("smol.gguf"), "profiles": [profile]}))
    };
    let gateway = Gateway::up(&smol(json!(["--ctx-sise", "1024"])), &settings.to_string()).await;
    let expected_error = "llama-server exited with status 1: error: invalid argument: --ctx-sise";
    until("the error shows", async || gateway.ctl("get models").await.unwrap().contains(expected_error)).await;
    gateway.write_resources(&smol(json!(["--ctx-size", "1024", "--threads", "1"])));
    let replicas = gateway.settled("smol", 2).await;
    run_clients("real_model.py", &gateway).await;
    assert_eq!(gateway.admin.metric("llmgw_requests_total", &[r#"model="smol""#, r#"status="200""#]).await, 8.0);

    let tokens =
        gateway.post("/tokenize", &json!({"model": "default", "content": "Hello there"})).await.json()["tokens"].take();
    let text = gateway.post("/detokenize", &json!({"model": "default", "tokens": tokens})).await;
    assert_eq!(text.json()["content"], "Hello there");
    let messages = json!({"model": "smol", "messages": [{"role": "user", "content": "Hello there"}]});
    let count = gateway.post("/v1/messages/count_tokens", &messages).await.json();
    assert!(count["input_tokens"].as_u64() > Some(2), "{count}");
    // The engine's two slots share the context.
    let card = gateway.client.get("/models/default").await.unwrap().json();
    assert_eq!(json!([card["max_model_len"], card["context_length"], card["meta"]["n_ctx"]]), json!([512, 512, 512]));
    assert_eq!(gateway.admin.metric("llmgw_usage_estimated_total", &[]).await, 0.0);
    assert_eq!(gateway.admin.metric("llmgw_endpoint_metrics_stale", &[]).await, 0.0);

    serves_from_behind_a_proxy(replicas[0]["endpoint"].as_str().unwrap()).await;
}

async fn serves_from_behind_a_proxy(engine: &str) {
    let proxy = TlsProxy::before(engine.parse().unwrap()).await;
    let endpoint = json!({"url": proxy.url, "engine": "llamacpp", "credential": "lab", "model": "smol"});
    let resources = ["Direct", "Relay"]
        .map(|delivery| managed(&delivery.to_lowercase(), json!({"endpoints": [endpoint], "delivery": delivery})));
    let gateway =
        Gateway::up(&resources.concat(), &json!({"credentials": {"lab": proxy.credential()}}).to_string()).await;
    for (name, stream) in [("direct", false), ("direct", true), ("relay", false), ("relay", true)] {
        let body = json!({"model": name, "prompt": "The capital of France is", "max_tokens": 2, "temperature": 0, "stream": stream});
        let response = gateway.post("/v1/completions", &body).await;
        assert!(response.text().contains("Paris"), "{}", response.text());
    }
    assert_eq!(gateway.client.get("/v1/models/direct").await.unwrap().json()["max_model_len"], 512);
    assert_eq!(gateway.admin.metric("llmgw_endpoint_metrics_stale", &[]).await, 0.0);
}

#[tokio::test]
async fn a_real_model_is_downloaded_served_and_measured() {
    if !tools::are_installed(&["llama", "model"]) {
        return;
    }
    let hub = Origin::start("127.0.0.1", [("q8/smol.gguf", std::fs::read(tools::path("smol.gguf")).unwrap())]).await;
    let engines = json!({"llamacpp": {"command": [tools::path("llama/bin/llama-server")]}});
    let agent =
        json!({"address": own_address(), "engines": engines, "weights": {"hubEndpoint": hub.url(), "keepFree": "0B"}});
    let profile = json!({"engine": "llamacpp", "maxConcurrency": 2, "args": ["--ctx-size", "1024", "--threads", "1"]});
    let spec = json!({"source": "hf://org/repo/q8/smol.gguf", "slo": {"ttftP99": "5m"}, "profiles": [profile]});
    let gateway = Gateway::up(&managed("sim", spec), &json!({"agent": agent}).to_string()).await;
    gateway.settled("sim", 1).await;
    assert_eq!(gateway.post(CHAT, &chat(2, false)).await.json()["usage"]["completion_tokens"], 2);

    let run = "bench sim --prompt-tokens 16 --output-tokens 3 --max-concurrency 2 --step-duration 100ms --plot /dev/null -o json";
    let result: Value = serde_json::from_str(&gateway.ctl(run).await.unwrap()).unwrap();
    let capacity = &result["capacities"][0];
    let tokens = capacity["lastStep"]["tokensPerSecond"].as_f64().unwrap()
        / capacity["lastStep"]["requestsPerSecond"].as_f64().unwrap();
    assert_eq!((&capacity["maxConcurrencyAtSlo"], tokens.round()), (&json!(2), 3.0), "{result}");
    assert!(result["engineVersion"].as_str().unwrap().starts_with('b'), "{result}");
}

#[tokio::test]
async fn the_official_clients_parse_simulator_responses_and_raise_on_stream_errors() {
    if !tools::are_installed(&["clients"]) {
        return;
    }
    let sim = Sim::start("--step-time 1ms").await;
    let slow = Sim::start("--model slow --step-time 100ms").await;
    let resources = model("sim", &[sim.address], json!({})) + &model("slow", &[slow.address], json!({}));
    run_clients("simulated_model.py", &Gateway::up(&resources, "timeouts: {total: 2s}").await).await;
}
