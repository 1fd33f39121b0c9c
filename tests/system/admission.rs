//! Bands, tenants and scheduling through Envoy.

use std::process::Command;

use llmgw_testkit::{Admin, Deployment, Sim, model, tools, until, workload::Call};

use super::*;

async fn gateway_with_one_slot(settings: &str) -> (Mock, Gateway) {
    let mock = Mock::start().await;
    let gateway = Gateway::up(&model("sim", &[mock.address], json!({"each": {"maxConcurrency": 1}})), settings).await;
    (mock, gateway)
}

async fn enqueue(gateway: &Gateway, band: &str, tenant: &str, body: Value) -> JoinHandle<HttpResponse> {
    let depth = gateway.admin.metric("llmgw_admission_queue_depth", &[]).await;
    let sent = open(&gateway.client, CHAT, &[("x-llmgw-band", band), ("x-llmgw-tenant", tenant)], body);
    gateway.admin.until_metric("llmgw_admission_queue_depth", &[], depth + 1.0).await;
    sent
}

async fn explain(gateway: &Gateway, flags: &[&str], request_id: &str) -> Result<String, String> {
    gateway.ctl(&[&["explain", request_id], flags].concat().join(" ")).await
}

#[tokio::test]
async fn requests_are_dispatched_by_band_then_by_tenant_and_carry_their_engine_priority() {
    let (mock, gateway) = gateway_with_one_slot("admission: {targetWaitingPerReplica: 0, queueTtl: 5m}").await;
    let mut sent = vec![open(&gateway.client, CHAT, &[], chat(1, false))];
    let mut running = mock.receive().await;
    let callers = [("bronze", "a"), ("bronze", "a"), ("bronze", "a"), ("bronze", "b"), ("", ""), ("platinum", "c")];
    for (number, (band, tenant)) in callers.into_iter().enumerate() {
        sent.push(enqueue(&gateway, band, tenant, json!({"model": "sim", "seed": number, "priority": -999})).await);
    }
    assert_eq!(gateway.admin.metric("llmgw_admission_queue_depth", &["bronze"]).await, 4.0);
    assert_eq!(gateway.admin.metric("llmgw_pool_saturation", &[r#"{model="sim",pool="external"}"#]).await, 1.0);
    let mut order = Vec::new();
    for _ in callers {
        running.reply_ok();
        running = mock.receive().await;
        assert!(!running.headers.contains_key("x-llmgw-tenant"));
        order.push(json!([running.json()["seed"], running.json()["priority"]]));
    }
    running.reply_ok();
    assert_eq!(Value::from(order), json!([[5, -100], [4, null], [0, 200], [3, 200], [1, 200], [2, 200]]));
    for request in sent {
        assert_eq!(finish(request).await.status, 200);
    }
    gateway.admin.settled().await;
}

#[tokio::test]
async fn a_higher_band_displaces_the_newest_low_one_and_explain_says_so() {
    let settings =
        "admission: {targetWaitingPerReplica: 0, queueTtl: 5m}\nlimits: {maxRequestBytes: 1MiB, maxQueuedBytes: 1MiB}";
    let (mock, gateway) = gateway_with_one_slot(settings).await;
    let _running = open(&gateway.client, CHAT, &[], chat(1, false));
    let _received = mock.receive().await;
    let large = json!({"model": "sim", "prompt": "x".repeat(400_000)});
    let older = enqueue(&gateway, "bronze", "a", large.clone()).await;
    let newer = enqueue(&gateway, "bronze", "a", large.clone()).await;
    let _platinum = open(&gateway.client, CHAT, &[("x-llmgw-band", "platinum")], large);
    let response = finish(newer).await;
    assert_error(&response, 503, "displaced");
    assert!(!older.is_finished());
    gateway.admin.until_metric("llmgw_admission_rejected_total", &[r#"{band="bronze",reason="displaced"}"#], 1.0).await;

    let text = explain(&gateway, &[], response.header("x-request-id")).await.unwrap();
    for expected in [
        "tenant a, band bronze",
        "503 displaced",
        "put out of a full queue",
        "in the bronze queue of sim, which held 1",
        "sim/e0   external  full",
    ] {
        assert!(text.contains(expected), "{text}");
    }
    assert!(explain(&gateway, &[], "no?such/id").await.unwrap_err().contains("no record of request `no?such/id`"));
}

#[tokio::test]
async fn a_prompt_is_routed_to_its_cached_prefix_until_the_engine_restarts() {
    let mut sims = vec![Sim::start("").await, Sim::start("").await, Sim::start("").await];
    let addresses: Vec<_> = sims.iter().map(|sim| sim.address).collect();
    let gateway = Gateway::over(&addresses, "routing: {scrapeInterval: 50ms}").await;
    let send = async |tokens| gateway.client.post(CHAT, &[], Call::unique(1, tokens, 2).body()).await.unwrap();
    let first = send(2000).await;
    assert_eq!(first.header("x-llmgw-cache-decision"), "miss_min_load");
    let cached_replica = first.header("x-llmgw-replica");
    for tokens in [2100, 2200, 2300] {
        let response = send(tokens).await;
        assert_eq!(
            (response.header("x-llmgw-replica"), response.header("x-llmgw-cache-decision")),
            (cached_replica, "hit")
        );
        assert!(gateway.record_of(&response).await["cached_tokens"].as_u64() > Some(1900));
        gateway.admin.settled().await;
        let explanation: Value =
            serde_json::from_str(&explain(&gateway, &["-o", "json"], response.header("x-request-id")).await.unwrap())
                .unwrap();
        let best = &explanation["candidates"][0];
        let second = &explanation["candidates"][1];
        assert_eq!(
            [&best["replica"], &best["scorers"]["token-cost"], &second["matchRatio"]],
            [&json!(cached_replica), &json!(1.0), &json!(0.0)]
        );
    }
    assert_eq!(gateway.admin.metric("llmgw_cache_decision_total", &["hit"]).await, 3.0);
    assert_eq!(gateway.admin.metric("llmgw_prefix_match_ratio_count", &[]).await, 4.0);

    let number: usize = cached_replica.trim_start_matches("sim/e").parse().unwrap();
    let _refusing = sims.remove(number).kill().await;
    let _restarted = Sim::start_at(addresses[number], "").await;
    gateway.admin.until_metric("llmgw_prefix_index_blocks", &[], 0.0).await;
    assert_eq!(send(2300).await.header("x-llmgw-cache-decision"), "miss_min_load");
}

#[tokio::test]
async fn headers_choose_the_session_the_profile_and_the_replica() {
    let sims = [Sim::start("").await, Sim::start("").await, Sim::start("").await];
    let gateway = Gateway::over(&sims.each_ref().map(|sim| sim.address), "routing: {scrapeInterval: 1h}").await;
    let replicas_used = async |header| {
        let mut used = std::collections::BTreeSet::new();
        for _ in 0..9 {
            let response = gateway.client.post(CHAT, &[header], chat(1, false).to_string()).await.unwrap();
            used.insert(response.header("x-llmgw-replica").to_owned());
        }
        Vec::from_iter(used)
    };
    assert_eq!(replicas_used(("x-session-id", "s1")).await.len(), 1);
    assert_eq!(replicas_used(("x-llmgw-profile", "debug")).await, ["sim/e0", "sim/e1", "sim/e2"]);
    assert_eq!(replicas_used(("x-llmgw-replica", "sim/e2")).await, ["sim/e2"]);
    for name in ["x-llmgw-band", "x-llmgw-profile", "x-llmgw-replica"] {
        assert_error(
            &gateway.client.post(CHAT, &[(name, "absent")], chat(1, false).to_string()).await.unwrap(),
            400,
            "invalid_header",
        );
    }
    gateway.admin.settled().await;
}

#[tokio::test]
async fn two_pickers_split_the_slots_and_keep_the_reserve_for_each_other() {
    let sim = Sim::start("--slots 20 --step-time 20ms").await;
    let resources = model("sim", &[sim.address], json!({"each": {"maxConcurrency": 20}}));
    // With one scrape only, each picker stays at its first share.
    let deployment = Deployment::new(&resources, "routing: {scrapeInterval: 1h}\nadmission: {queueTtl: 5m}");
    let controller = deployment.controller().await;
    let pickers = [deployment.picker("a").await, deployment.picker("b").await];
    let envoys = [deployment.envoy("a").await, deployment.envoy("b").await];
    let admins = [Admin::of(&pickers[0]).await, Admin::of(&pickers[1]).await];
    Admin::of(&controller).await.until_metric("llmgw_pickers_connected", &[], 2.0).await;
    let mut flood = Vec::new();
    for ((_, client), admin) in envoys.iter().zip(&admins) {
        admin.until_metric("llmgw_live_pickers", &[], 2.0).await;
        flood.extend((0..30).map(|_| open(client, CHAT, &[("x-llmgw-band", "bronze")], chat(100_000, false))));
        admin.until_metric("llmgw_admission_queue_depth", &[], 21.0).await;
    }
    sim.until_holding(18).await;
    for (_, client) in &envoys {
        assert_eq!(
            client.post(CHAT, &[("x-llmgw-band", "platinum")], chat(2, true).to_string()).await.unwrap().status,
            200
        );
    }
    for request in &flood {
        request.abort();
    }
    for admin in &admins {
        admin.settled().await;
    }
}

#[tokio::test]
async fn a_picker_takes_quiet_turns_for_a_band_that_only_another_picker_serves() {
    let sims = [Sim::start("").await, Sim::start("").await];
    let deployment = Deployment::new(&model("sim", &sims.each_ref().map(|sim| sim.address), json!({})), "");
    let _controller = deployment.controller().await;
    let pickers = [deployment.picker("a").await, deployment.picker("b").await];
    let envoys = [deployment.envoy("a").await, deployment.envoy("b").await];
    let admin = Admin::of(&pickers[1]).await;
    let send = async |picker: usize, band| {
        envoys[picker].1.post(CHAT, &[("x-llmgw-band", band)], chat(1, true).to_string()).await.unwrap()
    };
    until("platinum is served", async || send(0, "platinum").await.status == 200).await;
    until("a replica is quiet", async || {
        let path = format!("requests/{}", send(1, "bronze").await.header("x-request-id"));
        admin.api(&path).await.text().contains(r#""state":"quiet""#)
    })
    .await;
}

#[tokio::test]
async fn explain_needs_the_admin_token() {
    let mut command = Command::new(tools::llmgw());
    let deployment = Deployment::new("", "");
    command.args([
        "epp",
        "--admin-listen",
        "127.0.0.1:0",
        "--listen",
        &deployment.socket("a"),
        "--controller",
        &deployment.socket("none"),
    ]);
    let picker = llmgw_testkit::Process::spawn(command.env("LLMGW_ADMIN_TOKEN", "right"));
    let server = format!("http://{}", picker.address("admin").await);
    for (token, expected) in [("wrong", "wants its admin token"), ("right", "no record of request")] {
        let output = Command::new(tools::llmgw())
            .args(["ctl", "--server", &server, "explain", "x"])
            .env("LLMGW_ADMIN_TOKEN", token)
            .output()
            .unwrap();
        assert!(String::from_utf8_lossy(&output.stderr).contains(expected) && !output.status.success());
    }
}

#[tokio::test]
async fn a_messages_request_carries_its_band_in_a_header() {
    let mock = Mock::start().await;
    for (engine, delivery, name, bronze) in
        [("vllm", "Direct", "x-vllm-priority", "200"), ("sglang", "Relay", "x-override-priority", "100")]
    {
        let spec = json!({"delivery": delivery, "each": {"engine": engine}});
        let gateway = Gateway::up(&model("sim", &[mock.address], spec), "").await;
        let _request =
            open(&gateway.client, "/v1/messages", &[("x-llmgw-band", "bronze"), (name, "999")], chat(1, false));
        let received = mock.receive().await;
        assert_eq!(Vec::from_iter(received.headers.get_all(name)), [bronze]);
        received.reply_ok();
        gateway.admin.settled().await;
    }
}
