//! The process runtime, with engines that misbehave.

use std::{fs, process::Stdio};

use llmgw_testkit::{Cluster, Process, kill, managed, marked_processes, own_address, tools, until};
use rustix::process::Signal;
use tokio::io::{AsyncBufReadExt, BufReader};

use super::*;
use crate::fleet::{name, node, sim};

/// Settings under which the simulator is started by a script, which runs `prelude` first.
fn settings_with_wrapper(prelude: &str) -> Value {
    let command = json!(["/bin/sh", "-c", format!("{prelude}\nexec \"$0\" sim-engine \"$@\""), tools::llmgw()]);
    json!({"simulate": {"gpus": 1}, "engines": {"sim": {"command": command}}})
}

fn pid_of(cluster: &Cluster, word: &str) -> u32 {
    cluster.processes("a").into_iter().find(|(_, command)| command.contains(word)).unwrap().0
}

fn is_running(pid: u32) -> bool {
    fs::read(format!("/proc/{pid}/cmdline")).is_ok_and(|command| !command.is_empty())
}

async fn last_failure(cluster: &Cluster) -> String {
    until("a replica has failed", async || !cluster.get("models").await[0]["lastFailure"].is_null()).await;
    cluster.get("models").await[0]["lastFailure"]["message"].as_str().unwrap().into()
}

#[tokio::test]
async fn a_detached_worker_that_ignores_sigterm_is_killed_with_its_engine_and_bystanders_survive() {
    let worker = "env -i /usr/bin/setsid /bin/sh -c 'trap \"\" TERM; echo $$ >> workers; exec /bin/sleep 300' &";
    let cluster = Cluster::start(&sim(1, 1, &[]), &[("a", settings_with_wrapper(worker))]).await;
    let first = cluster.settled("sim", 1).await.remove(0);
    let marker = format!("another-agent/{}", name(&first));
    let bystander = Process::spawn(std::process::Command::new("/bin/sleep").arg("300").env("LLMGW_SHARD", marker));
    let worker: u32 = fs::read_to_string(cluster.files.path("workers")).unwrap().trim().parse().unwrap();

    kill(pid_of(&cluster, "--listen"));
    assert_eq!(last_failure(&cluster).await, "sh was killed by signal 9");
    assert_ne!(cluster.settled("sim", 1).await[0]["name"], first["name"]);
    assert!(!is_running(worker) && is_running(bystander.id()));
    cluster.apply("# none");
    until("no replica is left", async || cluster.get("replicas").await.is_empty()).await;
    let workers = fs::read_to_string(cluster.files.path("workers")).unwrap();
    assert!(!workers.lines().any(|pid| is_running(pid.parse().unwrap())));
}

#[tokio::test]
async fn a_shard_that_an_agent_cannot_adopt_is_stopped_and_replaced() {
    let mut cluster = Cluster::start(&sim(1, 1, &[]), &[("a", node(1, "x"))]).await;
    for damage in ["shim", "record", "engine"] {
        let before = cluster.settled("sim", 1).await.remove(0);
        let engine = pid_of(&cluster, "--listen");
        cluster.agents.clear();
        match damage {
            "shim" => kill(pid_of(&cluster, "shard-shim")),
            "record" => fs::write(cluster.files.path(&format!("a/shards/{}/record.json", name(&before))), "{").unwrap(),
            _ => kill(engine),
        }
        cluster.start_agent("a").await;
        until("it is gone", async || {
            cluster.get("replicas").await.iter().all(|replica| replica["name"] != before["name"])
        })
        .await;
        assert!(!is_running(engine), "{damage}");
    }
    assert_eq!(last_failure(&cluster).await, "llmgw was killed by signal 9");
    cluster.settled("sim", 1).await;

    let stop_engines = ["agent", "stop-engines", "--config", "a.yaml", "--state-dir", "a"];
    let refusal = cluster.files.llmgw(&stop_engines).output().unwrap();
    assert!(String::from_utf8_lossy(&refusal.stderr).contains("another agent is using a"));
    cluster.agents.clear();
    assert!(cluster.files.llmgw(&stop_engines).status().unwrap().success() && cluster.processes("a").is_empty());
}

#[tokio::test]
async fn an_engine_that_hangs_behind_a_good_health_check_is_replaced() {
    let cluster =
        Cluster::start(&sim(1, 1, &[]), &[("a", json!({"simulate": {"gpus": 1}, "stallTimeout": "6s"}))]).await;
    let first = cluster.settled("sim", 1).await.remove(0);
    let engine = Client::new(first["endpoint"].as_str().unwrap().parse().unwrap());
    engine.open(Method::PUT, "/sim/faults", &[], r#"{"hang": true}"#).await.unwrap();
    assert_eq!(last_failure(&cluster).await, "the engine has produced no token for 6s");
    assert_ne!(cluster.settled("sim", 1).await[0]["name"], first["name"]);
}

#[tokio::test]
async fn an_engine_that_refuses_every_request_is_never_ready_and_the_failure_says_so() {
    let profile = json!({"engine": "sim", "startupTimeout": "5s", "args": ["--error-status", "400"]});
    let cluster = Cluster::start(&managed("m", json!({"profiles": [profile]})), &[("a", json!({}))]).await;
    assert!(last_failure(&cluster).await.ends_with("/v1/completions answers 400 Bad Request"));
}

#[tokio::test]
async fn a_copied_state_directory_owns_no_engine_and_a_deleted_one_leaves_none() {
    let mut cluster = Cluster::start(&sim(1, 1, &[]), &[("a", node(1, "x"))]).await;
    cluster.settled("sim", 1).await;
    cluster.agents.clear();
    let [original, copy] = ["a", "copy"].map(|name| cluster.files.path(name));
    assert!(std::process::Command::new("cp").arg("-a").args([&original, &copy]).status().unwrap().success());
    let stop = |directory| {
        cluster
            .files
            .llmgw(&["agent", "stop-engines", "--config", "a.yaml", "--state-dir", directory])
            .output()
            .unwrap()
    };
    assert_eq!([stop("copy").status.success(), stop("absent").status.success()], [true, false]);
    assert!(is_running(pid_of(&cluster, "--listen")));
    fs::remove_dir_all(original).unwrap();
    until("the engine has ended", async || cluster.processes("a").is_empty()).await;
}

#[tokio::test]
async fn a_missing_engine_or_missing_weights_are_reported() {
    let cluster =
        Cluster::start("# none", &[("a", json!({"engines": {"sglang": {"command": ["no-sglang"]}}, "simulate": {}}))])
            .await;
    for (engine, expected) in
        [("sglang", "cannot find a program `no-sglang`"), ("sim", "the weights at /absent cannot be read")]
    {
        cluster.apply(&managed(
            "m",
            json!({"source": "/absent", "profiles": [{"engine": engine, "gpuClass": "h100-80g"}]}),
        ));
        until(expected, async || cluster.ctl("get models").await.unwrap().contains(expected)).await;
    }
}

#[tokio::test]
async fn logs_follow_an_engine_across_a_restart_of_its_agent_and_it_sees_no_secret() {
    let prelude = "env; (for n in $(seq 900); do [ -e speak ] && echo heard you && break; sleep 0.1; done) &";
    let mut cluster = Cluster::start(&sim(1, 1, &[]), &[("a", settings_with_wrapper(prelude))]).await;
    cluster.settled("sim", 1).await;
    let log = cluster.ctl("logs sim --tail 1000").await.unwrap();
    assert!(
        log.contains("CUDA_VISIBLE_DEVICES=0\n")
            && log.contains("GLOO_SOCKET_IFNAME=lo\n")
            && !log.contains("LLMGW_ADMIN_TOKEN")
    );

    let mut command = tokio::process::Command::from(tools::llmgw_command());
    let server = cluster.controller.address("admin").await.to_string();
    command.args(["ctl", "logs", "-f", "--tail", "1", "sim", "--server", &server]);
    let mut follower = command.stdout(Stdio::piped()).stderr(Stdio::null()).kill_on_drop(true).spawn().unwrap();
    let mut lines = BufReader::new(follower.stdout.take().unwrap()).lines();
    assert!(lines.next_line().await.unwrap().unwrap().contains("listening"));
    cluster.agents.clear();
    fs::write(cluster.files.path("speak"), "").unwrap();
    cluster.start_agent("a").await;
    assert_eq!(lines.next_line().await.unwrap().unwrap(), "heard you");
    cluster.apply("# none");
    assert!(follower.wait().await.unwrap().success());
}

#[tokio::test]
async fn up_leaves_nothing_running_however_it_ends() {
    for signal in [Signal::TERM, Signal::KILL] {
        let resources = managed("sim", json!({"replicas": 2, "profiles": [{"engine": "sim"}]}));
        let mut gateway = Gateway::up(&resources, &format!("agent: {{address: {}}}", own_address())).await;
        gateway.settled("sim", 1).await;
        assert_eq!(gateway.post(CHAT, &chat(2, false)).await.status, 200);
        let environment =
            |pid| String::from_utf8_lossy(&fs::read(format!("/proc/{pid}/environ")).unwrap()).into_owned();
        let marker = gateway
            .process
            .children()
            .into_iter()
            .find_map(|pid| Some(environment(pid).split_once("LLMGW_SHARD=")?.1.to_owned()));
        let instance = marker.unwrap().split('/').next().unwrap().to_owned();
        assert_eq!(marked_processes(&instance).len(), 4);

        gateway.process.signal(signal);
        if gateway.process.exit().await.success() {
            assert_eq!(marked_processes(&instance).len(), 0);
        }
        until("the engines have ended", async || marked_processes(&instance).is_empty()).await;
    }
}
