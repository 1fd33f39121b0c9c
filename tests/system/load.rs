//! More concurrent requests than Envoy's default limits allow.

use llmgw_testkit::{Sim, model};

use super::*;

/// The engines hang until the test lets them go, so that all requests are certainly open at once.
async fn three_hung_engines(slots: u32, settings: &str) -> ([Sim; 3], Gateway) {
    llmgw_testkit::raise_open_file_limit();
    let flags = format!("--slots {slots} --hang");
    let sims = [Sim::start(&flags).await, Sim::start(&flags).await, Sim::start(&flags).await];
    let resources = model("sim", &sims.each_ref().map(|sim| sim.address), json!({"each": {"maxConcurrency": slots}}));
    let gateway = Gateway::up(&resources, &format!("routing: {{stallTimeout: 5m}}\n{settings}")).await;
    (sims, gateway)
}

async fn release_and_expect_all(
    sims: &[Sim],
    gateway: &Gateway,
    sent: Vec<JoinHandle<HttpResponse>>,
    tokens_each: usize,
) {
    for sim in sims {
        sim.set_faults(json!({})).await;
    }
    let count = sent.len();
    for response in futures_util::future::join_all(sent.into_iter().map(finish)).await {
        assert!(response.status == 200 && response.text().ends_with(DONE), "{}", response.text());
        assert_eq!(response.text().matches("\"content\":\" ").count(), tokens_each);
    }
    gateway.admin.settled().await;
    assert_eq!(gateway.admin.metric("llmgw_tokens_total", &["completion"]).await, (count * tokens_each) as f64);
    for sim in sims {
        sim.until_holding(0).await;
        assert!(sim.metric("generation_tokens_total").await > (count * tokens_each / 10) as f64);
    }
}

#[tokio::test]
async fn a_thousand_concurrent_streams_all_finish() {
    let (sims, gateway) = three_hung_engines(400, "").await;
    let sent = (0..1000).map(|_| open(&gateway.client, CHAT, &[], chat(20, true))).collect();
    gateway.admin.until_metric("llmgw_endpoint_inflight", &[], 1000.0).await;
    release_and_expect_all(&sims, &gateway, sent, 20).await;
}

#[tokio::test]
async fn three_thousand_queued_requests_of_every_band_all_end_correctly() {
    let (sims, gateway) = three_hung_engines(100, "admission: {queueTtl: 5m}").await;
    let bands = ["platinum", "gold", "silver", "bronze"];
    let send = |number: usize| {
        let headers = [("x-llmgw-band", bands[number % 4]), ("x-llmgw-tenant", &(number % 7).to_string())];
        open(&gateway.client, CHAT, &headers, chat(2, true))
    };
    let sent = (0..3312).map(send).collect();
    gateway.admin.until_metric("llmgw_admission_queue_depth", &[], 3000.0).await;
    release_and_expect_all(&sims, &gateway, sent, 2).await;
}

#[tokio::test]
async fn cancelling_half_of_three_thousand_queued_requests_does_not_affect_the_rest() {
    let settings = "admission: {queueCapacityPerBand: 4000, queueTtl: 5m, targetWaitingPerReplica: 0}";
    let (sims, gateway) = three_hung_engines(100, settings).await;
    let send = |count| (0..count).map(|_| open(&gateway.client, CHAT, &[], chat(2, true))).collect::<Vec<_>>();
    let kept = send(1800);
    gateway.admin.until_metric("llmgw_admission_queue_depth", &[], 1500.0).await;
    let cancelled = send(1500);
    gateway.admin.until_metric("llmgw_admission_queue_depth", &[], 3000.0).await;
    for request in &cancelled {
        request.abort();
    }
    gateway.admin.until_metric("llmgw_admission_queue_depth", &[], 1500.0).await;
    release_and_expect_all(&sims, &gateway, kept, 2).await;
    assert_eq!(gateway.admin.metric("llmgw_admission_rejected_total", &["client_gone"]).await, 1500.0);
}

#[tokio::test]
async fn an_http2_client_can_cancel_all_its_queued_requests_and_keep_its_running_stream() {
    let mock = Mock::start().await;
    let resources = model("sim", &[mock.address], json!({"each": {"maxConcurrency": 1}}));
    let gateway = Gateway::up(&resources, "admission: {targetWaitingPerReplica: 0, queueTtl: 5m}").await;
    let client = Client::http2(gateway.address);
    let bystander = open(&client, CHAT, &[], chat(5, true));
    let stream = mock.receive().await.begin(EVENTS);
    stream.send(TOKEN);
    for _ in 0..3 {
        let waiting = Vec::from_iter((0..500).map(|_| open(&client, CHAT, &[], chat(1, true))));
        gateway.admin.until_metric("llmgw_admission_queue_depth", &[], 500.0).await;
        for request in &waiting {
            request.abort();
        }
        gateway.admin.until_metric("llmgw_admission_queue_depth", &[], 0.0).await;
    }
    stream.send(DONE);
    drop(stream);
    assert_eq!(finish(bystander).await.text(), [TOKEN, DONE].concat());
}
