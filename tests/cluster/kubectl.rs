//! Helpers that drive the cluster with `kubectl`, `helm` and `llmgw ctl`.

use std::{
    net::{IpAddr, SocketAddr},
    process::Stdio,
    time::{Duration, Instant, SystemTime},
};

use llmgw_testkit::{Client, ConsoleClient, Origin, resource, tools};
use serde_json::{Value, json};
use tokio::{io::AsyncWriteExt, process::Command};

/// Kubernetes takes most of a minute to notice a dead node, or to collect garbage of a new kind.
const WAIT_TIMEOUT: Duration = Duration::from_secs(240);
pub(crate) const ENGINES: &str = "pods -n llmgw-models -l llmgw.dev/replica";

/// Runs a Bash script. Returns its standard output on success, and both of its outputs on failure.
pub(crate) async fn try_run(script: &str, input: &str) -> Result<String, String> {
    let mut command = Command::new("bash");
    command.args(["-euo", "pipefail", "-c", script]).current_dir(tools::repository());
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let _ = child.stdin.take().unwrap().write_all(input.as_bytes()).await;
    let output = child.wait_with_output().await.unwrap();
    let [out, error] = [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    if output.status.success() { Ok(out) } else { Err(out + &error) }
}

pub(crate) async fn run(script: &str) -> String {
    try_run(script, "").await.unwrap_or_else(|error| panic!("`{script}` failed: {error}"))
}

pub(crate) async fn try_apply(resources: &str) -> Result<String, String> {
    try_run("kubectl apply -n llmgw-models -f -", resources).await
}

pub(crate) async fn apply(resources: &str) {
    try_apply(resources).await.unwrap();
}

pub(crate) async fn get(what: &str) -> Value {
    serde_json::from_str(&run(&format!("kubectl get {what} -o json")).await).unwrap()
}

pub(crate) async fn list(what: &str) -> Vec<Value> {
    serde_json::from_value(get(what).await["items"].take()).unwrap()
}

/// The sorted values at the JSON `pointer` in each of the listed objects.
pub(crate) async fn each(what: &str, pointer: &str) -> Vec<String> {
    let text = |item: &Value| item.pointer(pointer).map(|found| found.as_str().map_or(found.to_string(), Into::into));
    let mut found = Vec::from_iter(list(what).await.iter().filter_map(text));
    found.sort();
    found
}

pub(crate) async fn until(what: &str, mut condition: impl AsyncFnMut() -> bool) {
    let started = Instant::now();
    while !condition().await {
        if started.elapsed() > WAIT_TIMEOUT {
            let state = try_run(
                "kubectl get llmgw,pods -A -o wide; kubectl -n llmgw logs deploy/llmgw-controller --tail 30",
                "",
            );
            panic!("gave up waiting until {what}:\n{}", state.await.unwrap_or_else(|error| error));
        }
        tokio::time::sleep(Duration::from_millis(500)).await;
    }
}

pub(crate) async fn until_described(what: &str, words: &str) {
    let script = format!("kubectl describe -n llmgw-models {what}");
    until(&format!("{what} says `{words}`"), async || run(&script).await.contains(words)).await;
}

/// Waits until the Model has exactly its replicas, and returns the nodes of their pods.
pub(crate) async fn settled(name: &str) -> Vec<String> {
    let pods = format!("pods -n llmgw-models -l llmgw.dev/model={name}");
    until(&format!("{name} has settled"), async || {
        let model = get(&format!("-n llmgw-models model/{name}")).await;
        let replicas = list(&format!("replicas -n llmgw-models -l llmgw.dev/model={name}")).await;
        let shards = replicas.iter().map(|replica| replica["spec"]["nodes"].as_array().unwrap().len()).sum::<usize>();
        model["status"]["observedGeneration"] == model["metadata"]["generation"]
            && model["status"]["conditions"][2]["status"] == "True"
            && model["status"]["desiredReplicas"] == replicas.len()
            && list(&pods).await.len() == shards
    })
    .await;
    each(&pods, "/spec/nodeName").await
}

/// A Model with one simulated profile, to which `profile` adds.
pub(crate) fn model(name: &str, replicas: u32, mut profile: Value) -> String {
    profile["engine"] = profile.get("engine").cloned().unwrap_or("sim".into());
    resource("Model", name, json!({"replicas": replicas, "profiles": [profile], "rollout": {"minReady": "1s"}}))
}

pub(crate) fn cpu_pool() -> String {
    resource("Pool", "cpu", json!({}))
}

/// The names of the three worker nodes. The first of them is never disturbed.
pub(crate) async fn nodes() -> [String; 3] {
    let names = each("nodes -l '!node-role.kubernetes.io/control-plane'", "/metadata/name").await;
    names.try_into().expect("the cluster must have three nodes beside its control plane")
}

pub(crate) async fn uninstall() {
    run("helm uninstall llmgw --namespace llmgw --ignore-not-found --wait").await;
}

/// Undoes what any test does, but leaves the release.
pub(crate) async fn clear() {
    let _ = try_run(
        "kubectl delete models,pools,teams --all -A; kubectl -n llmgw-models delete replicas,pods,secrets --all",
        "",
    )
    .await;
    let _ = try_run("kubectl label namespace llmgw pod-security.kubernetes.io/enforce-", "").await;
    for node in nodes().await {
        let gpus = json!({"nvidia.com/gpu": "8"});
        let status = json!({"status": {"capacity": gpus, "allocatable": gpus}});
        run(&format!(
            "kubectl uncordon {node}; kubectl label node {node} example.com/hall-; kubectl taint node {node} example.com/llmgw- || true
             kubectl patch node {node} --subresource status --type merge -p '{status}'"
        ))
        .await;
    }
}

/// Runs Helm with the tests' values. `command` has its arguments up to and including the chart.
pub(crate) async fn try_helm(command: &str, flags: &str) -> Result<String, String> {
    let values = json!({
        "config": {"agent": {"simulate": {"gpus": 8, "hcas": 2}}},
        "gateway": {"service": {"type": "NodePort"}},
        "models": {"allowedHostPaths": ["/models", "/var/log"]},
    });
    let script = format!("helm {command} --namespace llmgw --set image.repository=$REGISTRY/llmgw --values - {flags}");
    try_run(&script, &values.to_string()).await
}

/// Installs or upgrades. `flags` are Helm's.
pub(crate) async fn helm(flags: &str) {
    try_helm("upgrade --install --create-namespace --wait llmgw charts/llmgw", flags).await.unwrap();
    until_rolled_out().await;
}

pub(crate) async fn until_rolled_out() {
    run("kubectl -n llmgw rollout status deployments,daemonsets --timeout 4m").await;
    until("the old pods have ended", async || each("pods -n llmgw", "/metadata/deletionTimestamp").await.is_empty())
        .await;
    until("the agents are connected", async || {
        each("gpunodes", "/status/state").await.iter().filter(|state| *state == "Ready").count() >= 3
    })
    .await;
}

/// An installation without Models or Pools, and a client of its Service whose key has limits.
pub(crate) async fn fresh(flags: &str) -> Client {
    clear().await;
    helm(flags).await;
    Client::new(service_address().await).with_key(&new_key("--rpm 1000000").await.1)
}

pub(crate) async fn ctl(line: &str) -> String {
    run(&format!("kubectl -n llmgw exec deploy/llmgw-controller -- llmgw ctl {line}")).await
}

/// Creates a key, and returns its path and secret. The path is unique, since the store outlives each test.
pub(crate) async fn new_key(limits: &str) -> (String, String) {
    let path = format!("tests/a/p/{:x}", SystemTime::UNIX_EPOCH.elapsed().unwrap().as_nanos());
    let secret = ctl(&format!("keys create --parents {path} {limits}")).await;
    (path, secret.trim().into())
}

/// An operator in the team of [`new_key`], who is logged in through the gateway's Service.
pub(crate) async fn new_operator() -> ConsoleClient {
    let email = format!("{:x}@example.com", SystemTime::UNIX_EPOCH.elapsed().unwrap().as_nanos());
    let password = ctl(&format!("accounts create {email} --role operator --team tests/a")).await;
    let client = Client::new(service_address().await);
    until("the console answers", async || client.get("/").await.is_ok_and(|response| response.status == 200)).await;
    ConsoleClient::logged_in(&client, &email, &password).await
}

/// The image of the installed release.
pub(crate) async fn llmgw_image() -> Value {
    get("-n llmgw deploy/llmgw-controller").await["spec"]["template"]["spec"]["containers"][0]["image"].take()
}

pub(crate) async fn node_address() -> IpAddr {
    let node = get(&format!("node/{}", nodes().await[0])).await;
    let addresses = node["status"]["addresses"].as_array().unwrap();
    let address =
        addresses.iter().find(|address| address["type"] == "InternalIP").unwrap()["address"].as_str().unwrap();
    address.parse().unwrap()
}

pub(crate) async fn service_address() -> SocketAddr {
    let port = get("-n llmgw service/llmgw-gateway").await["spec"]["ports"][0]["nodePort"].as_u64().unwrap();
    SocketAddr::new(node_address().await, port as u16)
}

pub(crate) async fn until_answers(client: &Client, model: &str) {
    let body = json!({"model": model, "prompt": "a", "max_tokens": 1}).to_string();
    let answers =
        async || client.post("/v1/completions", &[], body.clone()).await.is_ok_and(|response| response.status == 200);
    until(&format!("{model} answers"), answers).await;
}

/// A model hub with one repository, whose commit no earlier run has left in a node's cache.
pub(crate) async fn hub() -> Origin {
    // Connecting sends nothing, and tells by which of its addresses the nodes know this machine.
    let here = std::net::UdpSocket::bind("0.0.0.0:0").unwrap();
    here.connect((node_address().await, 1)).unwrap();
    let files = [("model.safetensors", vec![7; 6 << 20])];
    let hub = Origin::start(&here.local_addr().unwrap().ip().to_string(), files).await;
    hub.contents.lock().commit = format!("{:040x}", SystemTime::UNIX_EPOCH.elapsed().unwrap().as_nanos());
    hub
}

/// What each of llmgw's Secrets holds.
pub(crate) async fn secrets() -> Vec<String> {
    each("secrets -n llmgw -l app.kubernetes.io/name=llmgw", "/data").await
}
