//! A real model on llama.cpp, through the stock Python clients.

use std::process::Command;

use llmgw_testkit::{Process, Sim, model, tools, until};

use super::*;

async fn run_clients(script: &str, gateway: &Gateway) {
    let mut python = tokio::process::Command::new(tools::path("venv/bin/python"));
    python.arg(tools::repository().join("tests/clients").join(script)).arg(format!("http://{}", gateway.address));
    let output = python.env("NO_PROXY", "127.0.0.1").output().await.unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    gateway.admin.settled().await;
}

#[tokio::test]
async fn llama_cpp_answers_the_openai_and_anthropic_clients() {
    if !tools::are_installed(&["llama", "model", "clients"]) {
        return;
    }
    let mut command = Command::new(tools::path("llama/bin/llama-server"));
    command.arg("--model").arg(tools::path("smol.gguf"));
    let flags =
        "--alias smol --host 127.0.0.1 --port 0 --metrics --parallel 2 --ctx-size 1024 --threads 1 --no-slots --no-ui";
    let llama = Process::spawn(command.args(flags.split(' ')));
    llama.logged("listening on http://").await;
    let address =
        llama.log().split_once("listening on http://").unwrap().1.split_whitespace().next().unwrap().parse().unwrap();
    until("the model is loaded", async || {
        Client::new(address).get("/health").await.is_ok_and(|answer| answer.status == 200)
    })
    .await;

    let gateway =
        Gateway::up(&model("smol", &[address], json!({"aliases": ["default"], "each": {"engine": "llamacpp"}})), "")
            .await;
    run_clients("real_model.py", &gateway).await;
    assert_eq!(gateway.admin.metric("llmgw_requests_total", &[r#"model="smol""#, r#"status="200""#]).await, 8.0);
    assert_eq!(gateway.admin.metric("llmgw_usage_estimated_total", &[]).await, 0.0);
    assert_eq!(gateway.admin.metric("llmgw_endpoint_metrics_stale", &[]).await, 0.0);
}

#[tokio::test]
async fn the_stock_clients_read_the_simulator_and_raise_on_our_stream_errors() {
    if !tools::are_installed(&["clients"]) {
        return;
    }
    let (sim, slow) = (Sim::start("--step-time 1ms").await, Sim::start("--model slow --step-time 100ms").await);
    let resources = model("sim", &[sim.address], json!({})) + &model("slow", &[slow.address], json!({}));
    run_clients("simulated_model.py", &Gateway::up(&resources, "timeouts: {total: 2s}").await).await;
}
