//! Long or silent responses through Envoy. The pipeline's own tests check the timing rules on a virtual clock.

use llmgw_testkit::{Sim, model, tools, until};

use super::*;

/// A keep-alive takes real time to arrive, so all the checks that need one share this test.
#[tokio::test]
async fn keep_alives_pass_through_envoy_and_the_official_clients_accept_them() {
    if !tools::are_installed(&["clients"]) {
        return;
    }
    let sim = Sim::start(&format!("{FAST} --hang --model direct --model relay --slots 16")).await;
    let spec = |delivery| json!({"delivery": delivery, "each": {"maxConcurrency": 16}});
    let resources = model("direct", &[sim.address], spec("Direct")) + &model("relay", &[sim.address], spec("Relay"));
    let gateway = Gateway::up(&resources, "").await;
    let clients = crate::real_engine::run_clients("silent_model.py", &gateway);
    let engine = async {
        sim.until_holding(6).await;
        let body = json!({"model": "direct", "messages": [], "stream": true});
        let mut response = open(&gateway.client, CHAT, &[], body).await.unwrap();
        response.read_more().await.unwrap();
        assert_eq!((response.status, response.text().as_str()), (200, ": keep-alive\n\n"));
        assert_eq!(
            [response.header("x-accel-buffering"), response.header("cache-control")],
            ["no", "no-cache, no-transform"]
        );
        sim.set_faults(json!({})).await;
        assert!(response.finish().await.unwrap().text().ends_with(DONE));
    };
    tokio::join!(clients, engine);
}

#[tokio::test]
async fn an_unread_http2_stream_is_distinguished_from_a_silent_one() {
    let (mock, gateway) = mock_behind_gateway("").await;
    let client = Client::http2(gateway.address);
    let event = bytes::Bytes::from(TOKEN.replace('é', &"e".repeat(60_000)));
    let mut streams = Vec::new();
    for events in [10, 2000] {
        let request = open(&client, CHAT, &[], chat(1, true));
        let stream = mock.receive().await.begin(EVENTS);
        for _ in 0..events {
            stream.send(event.clone());
        }
        let mut response = request.await.unwrap();
        while events == 10 && response.text().len() < events * event.len() {
            assert!(response.read_more().await.unwrap());
        }
        streams.push((stream, response));
    }
    let mut generated = 0;
    until("the unread stream has lost its slot", async || {
        generated += 1;
        let gauges = "vllm:num_requests_running 2\nvllm:num_requests_waiting 0\nvllm:kv_cache_usage_perc 0";
        *mock.metrics.lock() = format!("{gauges}\nvllm:generation_tokens_total {generated}\n");
        gateway.admin.metric("llmgw_endpoint_inflight", &[]).await < 2.0
    })
    .await;
    let (silent, response) = streams.remove(0);
    silent.send(DONE);
    drop(silent);
    assert!(response.finish().await.unwrap().text().ends_with(DONE));
}

#[tokio::test]
async fn the_client_port_has_a_health_route_that_needs_no_key() {
    let mock = Mock::start().await;
    let gateway = Gateway::over(&[mock.address], "auth: {enabled: true}").await;
    for (method, path) in [(Method::GET, "/health"), (Method::HEAD, "/health"), (Method::GET, "/readyz")] {
        assert_eq!(gateway.client.open(method, path, &[], "").await.unwrap().status, 200);
    }
    assert_eq!(gateway.admin.metric("llmgw_requests_total", &[]).await, 0.0);
}
