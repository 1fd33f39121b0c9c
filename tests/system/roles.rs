//! The controller, the picker and Envoy as separate processes.

use std::fs;

use llmgw_testkit::{Admin, Deployment, Process, Sim, model, tools, until};
use rustix::process::Signal;
use tonic_health::pb::{HealthCheckRequest, health_check_response::ServingStatus, health_client::HealthClient};

use super::*;

async fn grpc_health(picker: &str, service: &str) -> ServingStatus {
    let channel = tonic::transport::Endpoint::from_shared(picker.to_owned()).unwrap().connect().await.unwrap();
    HealthClient::new(channel)
        .check(HealthCheckRequest { service: service.into() })
        .await
        .unwrap()
        .into_inner()
        .status()
}

#[tokio::test]
async fn a_picker_waits_for_routes_and_then_outlives_the_controller() {
    let sim = Sim::start("").await;
    let deployment = Deployment::new(&model("sim", &[sim.address], json!({})), "");
    let mut picker = deployment.picker("a").await;
    let (_envoy, client) = deployment.envoy("a").await;
    let admin = Admin::of(&picker).await;
    let socket = deployment.socket("a");
    let send_chat = async || client.post(CHAT, &[], chat(1, false).to_string()).await.unwrap();

    assert_error(&send_chat().await, 503, "not_ready");
    assert!(!admin.is_ready().await);
    assert_eq!(grpc_health(&socket, "liveness").await, ServingStatus::Serving);
    assert_eq!(grpc_health(&socket, "readiness").await, ServingStatus::NotServing);

    let mut controller = deployment.controller().await;
    for service in ["", "readiness", "envoy.service.ext_proc.v3.ExternalProcessor"] {
        until("the picker is ready", async || grpc_health(&socket, service).await == ServingStatus::Serving).await;
    }
    assert_eq!(send_chat().await.status, 200);
    until("the routes are saved", async || deployment.path("a-state/routes.bin").exists()).await;

    controller.signal(Signal::TERM);
    assert!(controller.exit().await.success());
    admin.until_metric("llmgw_controller_connected", &[], 0.0).await;
    assert_eq!(send_chat().await.status, 200);

    picker.signal(Signal::KILL);
    picker.exit().await;
    assert_error(&send_chat().await, 503, "gateway_unavailable");
    assert_eq!(client.post("/v1/messages", &[], "{}").await.unwrap().json()["type"], "error");

    let picker = deployment.picker("a").await;
    let admin = Admin::of(&picker).await;
    until("it is ready from the saved routes", async || admin.is_ready().await).await;
    assert_eq!(send_chat().await.status, 200);

    fs::write(deployment.path("models.yaml"), model("renamed", &[], json!({}))).unwrap();
    let _controller = deployment.controller().await;
    until("the new routes apply", async || send_chat().await.status == 404).await;
}

#[tokio::test]
async fn requests_far_over_the_concurrency_limit_get_gateway_overloaded_errors() {
    let sim = Sim::start("").await;
    let deployment = Deployment::new(&model("sim", &[sim.address], json!({})), "limits: {maxConcurrentRequests: 1}");
    let _controller = deployment.controller().await;
    let picker = deployment.picker("a").await;
    let (_envoy, address) = deployment.envoy_with("a", &deployment.envoy_config("a")).await;
    let envoy_admin = Client::new(fs::read_to_string(deployment.path("a.admin")).unwrap().parse().unwrap());
    let admin = Admin::of(&picker).await;
    until("the picker is ready", async || admin.is_ready().await).await;

    // The picker is paused so that all the requests are open at once.
    picker.signal(Signal::STOP);
    let clients = [Client::http2(address), Client::http2(address)];
    let sent = Vec::from_iter((0..1200).map(|number| open(&clients[number % 2], CHAT, &[], chat(1, false))));
    let stats = async || envoy_admin.get("/stats?filter=http.llmgw.downstream_rq_total").await.unwrap().text();
    until("Envoy has them all", async || stats().await.contains(": 1200")).await;
    picker.signal(Signal::CONT);

    let mut responses = futures_util::future::join_all(sent.into_iter().map(finish)).await;
    responses.retain(|response| response.status != 200);
    assert!(!responses.is_empty());
    for response in &responses {
        assert_error(response, 503, "gateway_overloaded");
    }
}

#[tokio::test]
async fn a_picker_finishes_its_streams_before_it_exits() {
    let mock = Mock::start().await;
    let deployment = Deployment::new(&model("sim", &[mock.address], json!({})), "");
    let _controller = deployment.controller().await;
    let mut picker = deployment.picker("a").await;
    let admin = Admin::of(&picker).await;
    let (_envoy, client) = deployment.envoy("a").await;
    until("the picker is ready", async || admin.is_ready().await).await;
    let running = open(&client, CHAT, &[], chat(9, true));
    let stream = mock.receive().await.begin(EVENTS);
    picker.signal(Signal::TERM);
    until("it is unready", async || grpc_health(&deployment.socket("a"), "").await == ServingStatus::NotServing).await;
    stream.send([TOKEN, DONE].concat());
    drop(stream);
    assert_eq!(finish(running).await.text(), [TOKEN, DONE].concat());
    assert!(picker.exit().await.success());
}

#[tokio::test]
async fn the_simulated_engine_runs_as_a_command() {
    let sim = Process::llmgw(&["sim-engine", "--listen", "127.0.0.1:0", "--model", "m"]);
    let client = Client::new(sim.address("listen").await);
    let body = json!({"model": "m", "prompt": "word ".repeat(100), "max_tokens": 3}).to_string();
    for cached in [0, 96] {
        let usage = client.post("/v1/completions", &[], body.clone()).await.unwrap().json()["usage"].take();
        assert_eq!([&usage["prompt_tokens"], &usage["prompt_tokens_details"]["cached_tokens"]], [100, cached]);
    }
}

#[tokio::test]
async fn envoy_as_a_role_follows_a_renewed_certificate_and_finishes_its_streams() {
    let mock = Mock::start().await;
    let files = Deployment::new(&model("sim", &[mock.address], json!({})), "");
    let _controller = files.controller().await;
    let picker = files.picker("a").await;
    let admin = Admin::of(&picker).await;
    until("the picker is ready", async || admin.is_ready().await).await;
    let renew = || {
        for command in ["init-ca", "issue-server 127.0.0.1"] {
            crate::commands::llmgw(&format!("ctl cert {command} --force --dir {}", files.path("tls").display()), &[])
                .unwrap();
        }
    };
    renew();
    let mut command = files.llmgw(&["envoy", "--listen", "127.0.0.1:0", "--picker", &files.socket("a")]);
    command.args(["--tls-cert", "tls/server.pem", "--tls-key", "tls/server-key.pem", "--envoy"]).arg(tools::envoy());
    let mut envoy = Process::spawn(&mut command);
    let address = envoy.address("listen").await;
    let curl = |path: &str| {
        let mut curl = tokio::process::Command::new("curl");
        curl.args(["-sf", &format!("https://{address}{path}"), "--cacert"]).arg(files.path("tls/ca.pem"));
        curl
    };
    let is_serving = async || curl("/v1/models").output().await.unwrap().status.success();
    assert!(is_serving().await);
    renew();
    until("the new certificate is served", is_serving).await;

    let running = tokio::spawn(curl(CHAT).args(["-d", &chat(9, true).to_string()]).output());
    let stream = mock.receive().await.begin(EVENTS);
    envoy.signal(Signal::TERM);
    until("the port is closed", async || !is_serving().await).await;
    stream.send([TOKEN, DONE].concat());
    drop(stream);
    assert_eq!(running.await.unwrap().unwrap().stdout, [TOKEN, DONE].concat().as_bytes());
    assert!(envoy.exit().await.success());
}

#[tokio::test]
async fn a_stream_that_outlasts_envoys_drain_gets_an_error_and_the_picker_keeps_serving() {
    let mock = Mock::start().await;
    let files = Deployment::new(&model("sim", &[mock.address], json!({})), "timeouts: {drain: 200ms}");
    let _controller = files.controller().await;
    let picker = files.picker("a").await;
    let admin = Admin::of(&picker).await;
    until("the picker is ready", async || admin.is_ready().await).await;
    for _ in 0..2 {
        let mut command = files.llmgw(&["envoy", "--listen", "127.0.0.1:0", "--picker", &files.socket("a")]);
        let mut envoy = Process::spawn(command.arg("--envoy").arg(tools::envoy()));
        let running = open(&Client::new(envoy.address("listen").await), CHAT, &[], chat(9, true));
        let stream = mock.receive().await.begin(EVENTS);
        stream.send(TOKEN);
        let response = running.await.unwrap();
        envoy.signal(Signal::TERM);
        assert_eq!(response.finish().await.unwrap().events()[1]["error"]["code"], "shutting_down");
        assert!(envoy.exit().await.success());
    }
}

#[tokio::test]
async fn team_metrics_need_a_token_on_a_non_loopback_address() {
    let files = Deployment::new("", "auth: {enabled: true}");
    fs::write(files.path("metrics-token"), "for-prometheus\r\n").unwrap();
    let mut command =
        files.llmgw(&["epp", "--controller", &files.socket("controller"), "--listen", &files.socket("a")]);
    command.args(["--admin-listen", "0.0.0.0:0"]).env("LLMGW_METRICS_TOKEN_FILE", "metrics-token");
    let picker = Process::spawn(&mut command);
    let client = Client::new(([127, 0, 0, 1], picker.address("admin").await.port()).into());
    let get = async |path, token: &str| {
        let headers = [("authorization", &*format!("Bearer {token}"))];
        client.open(http::Method::GET, path, &headers, "").await.unwrap().finish().await.unwrap()
    };
    for (token, shows_teams) in
        [("", false), ("wrong", false), ("for-prometheus", true), (llmgw_testkit::ADMIN_TOKEN, true)]
    {
        let page = get("/metrics", token).await.text();
        assert!(page.contains("llmgw_requests_open"));
        assert_eq!(page.contains("llmgw_team_"), shows_teams, "{token}");
    }
    assert_eq!(get("/admin/v1/requests/a", "for-prometheus").await.status, 401);
}

#[tokio::test]
async fn up_keeps_a_cordon_without_a_state_directory() {
    let files = Deployment::new("# No models.\n", "agent: {nodeName: here}");
    let up = async || {
        let mut command = files.llmgw(&["up", "-f", "models.yaml", "--listen", "127.0.0.1:0"]);
        let up = Process::spawn(command.args(["--admin-listen", "127.0.0.1:0", "--envoy"]).arg(tools::envoy()));
        let admin = Admin::of(&up).await;
        until("the node is in", async || admin.list("nodes").await.len() == 1).await;
        (up, admin)
    };
    let (mut first, admin) = up().await;
    let token = format!("Bearer {}", llmgw_testkit::ADMIN_TOKEN);
    let cordon = admin.0.post("/admin/v1/nodes/here/cordon", &[("authorization", &token)], "").await.unwrap();
    assert_eq!(cordon.status, 200, "{}", cordon.text());
    first.signal(Signal::TERM);
    assert!(first.exit().await.success());
    let (_second, admin) = up().await;
    assert_eq!(admin.list("nodes").await[0]["cordon"], "Cordoned");
}
