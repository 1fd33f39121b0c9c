//! `llmgw up` over time: reloads, shutdown and the exit of either of its processes.

use llmgw_testkit::{Sim, model, until};
use rustix::process::{Pid, Signal, kill_process};

use super::*;

fn is_running(id: u32) -> bool {
    std::fs::read_to_string(format!("/proc/{id}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
}

#[tokio::test]
async fn resource_edits_apply_during_a_stream_and_an_invalid_edit_changes_nothing() {
    let (mock, gateway) = mock_behind_gateway("").await;
    let running = open(&gateway.client, CHAT, &[], chat(9, true));
    let stream = mock.receive().await.begin(EVENTS);
    stream.send(TOKEN);

    let sim = Sim::start("").await;
    let by_name = model("sim", &[sim.address], json!({"aliases": ["new"]})).replace("127.0.0.1", "localhost");
    gateway.write_resources(&format!("\u{feff}---\n{by_name}---\n").replace('\n', "\r\n"));
    until("the alias appears", async || gateway.client.get("/v1/models/new").await.unwrap().status == 200).await;
    assert_eq!(gateway.post(CHAT, &chat(3, false)).await.json()["usage"]["completion_tokens"], 3);

    gateway.write_resources(&by_name.replace("aliases", "nicknames"));
    let rejection = gateway.process.logged("resources rejected").await;
    assert!(rejection["problems"].as_str().unwrap().starts_with("models.yaml:2: spec.nicknames: "), "{rejection}");
    assert_eq!(gateway.admin.metric("llmgw_resources_valid", &[]).await, 0.0);
    assert_eq!(gateway.post(CHAT, &chat(3, false)).await.status, 200);

    gateway.write_resources("");
    gateway.process.logged("models.yaml: has become empty").await;

    stream.send(DONE);
    drop(stream);
    assert_eq!(finish(running).await.text(), [TOKEN, DONE].concat());
    gateway.admin.settled().await;

    gateway.write_resources(&model("other", &[], json!({})));
    gateway.admin.until_metric("llmgw_requests_total", &[r#"model="sim""#], 0.0).await;
    assert_eq!(gateway.admin.metric("llmgw_resources_valid", &[]).await, 1.0);
    assert_error(&gateway.post(CHAT, &chat(3, false)).await, 404, "model_not_found");
}

#[tokio::test]
async fn a_signal_drains_and_then_stops_everything() {
    let mock = Mock::start().await;
    let resources = model("sim", &[mock.address], json!({"each": {"maxConcurrency": 1}}));
    let mut gateway = Gateway::up(&resources, "admission: {targetWaitingPerReplica: 0}").await;
    let envoy = gateway.process.children()[0];
    let running = open(&gateway.client, CHAT, &[], chat(9, true));
    let stream = mock.receive().await.begin(EVENTS);
    stream.send(TOKEN);
    let queued = open(&gateway.client, CHAT, &[], chat(9, true));
    gateway.admin.until_metric("llmgw_admission_queue_depth", &[], 1.0).await;
    assert!(gateway.admin.is_ready().await);

    gateway.process.signal(Signal::TERM);
    assert_error(&finish(queued).await, 503, "shutting_down");
    assert!(!gateway.admin.is_ready().await);
    until("the port closes", async || tokio::net::TcpStream::connect(gateway.address).await.is_err()).await;
    stream.send([TOKEN, DONE].concat());
    drop(stream);
    assert_eq!(finish(running).await.text(), [TOKEN, TOKEN, DONE].concat());
    assert!(gateway.process.exit().await.success());
    assert!(!is_running(envoy));
}

#[tokio::test]
async fn a_stream_that_outlasts_the_drain_ends_with_a_shutting_down_error() {
    let (mock, mut gateway) = mock_behind_gateway("timeouts: {drain: 200ms}").await;
    let running = open(&gateway.client, CHAT, &[], chat(9, true));
    let stream = mock.receive().await.begin(EVENTS);
    stream.send(TOKEN);
    let response = running.await.unwrap();
    gateway.process.signal(Signal::INT);
    assert_eq!(response.finish().await.unwrap().events()[1]["error"]["code"], "shutting_down");
    assert!(gateway.process.exit().await.success());
}

#[tokio::test]
async fn neither_llmgw_nor_its_envoy_outlives_the_other() {
    let gateway = Gateway::over(&[], "").await;
    let envoy = gateway.process.children()[0];
    gateway.process.signal(Signal::KILL);
    until("Envoy is gone", async || !is_running(envoy)).await;

    let mut gateway = Gateway::over(&[], "").await;
    kill_process(Pid::from_raw(gateway.process.children()[0].cast_signed()).unwrap(), Signal::KILL).unwrap();
    assert!(!gateway.process.exit().await.success());
    gateway.process.logged("error: Envoy stopped").await;
}
