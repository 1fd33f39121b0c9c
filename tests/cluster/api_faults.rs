//! Runs a controller and an agent outside the cluster, and delays or breaks their watches of the API server.

use std::{collections::BTreeSet, fs, time::Duration};

use llmgw_testkit::{Admin, Deployment, Process, own_address, resource};
use rustix::process::Signal;
use serde_json::json;

use crate::{
    kubectl::*,
    proxy::{Proxy, Watches},
};

/// Starts roles as local processes, which reach the API server through a proxy.
struct Outside {
    proxy: Proxy,
    files: Deployment,
}

impl Outside {
    /// Uninstalls the chart first, since its controller would compete with these.
    async fn start() -> Self {
        fresh("").await;
        let image = llmgw_image().await;
        uninstall().await;
        run(
            "kubectl -n llmgw-models create serviceaccount outside-engine --dry-run=client -o yaml | kubectl apply -f -
             kubectl create priorityclass outside-engine --value 1000 --dry-run=client -o yaml | kubectl apply -f -
             kubectl -n llmgw delete lease outside-controller --ignore-not-found",
        )
        .await;
        let files = Deployment::new("", "");
        let kubernetes = json!({"name": "outside", "image": image, "placeholders": false});
        let settings = json!({"kubernetes": kubernetes, "agent": {"gpus": {"probe": "none"}}});
        fs::write(files.path("settings.yaml"), settings.to_string()).unwrap();
        Self { proxy: Proxy::start().await, files }
    }

    async fn role(&self, args: &str) -> Process {
        let mut command = self.files.llmgw(&Vec::from_iter(args.split(' ')));
        let process = Process::spawn(command.arg("--kubernetes").env("KUBECONFIG", self.proxy.kubeconfig()));
        process.address("admin").await;
        process
    }

    async fn controller(&self, address: &str) -> Process {
        let ports = format!("--listen {address}:7443 --admin-listen {address}:9090 --webhook-listen {address}:0");
        self.role(&format!("controller --pod-address {address} {ports} --state-dir state-{address}")).await
    }

    async fn agent(&self, controller: &str) -> Process {
        self.role(&format!(
            "agent --node-name {} --controller {controller}:7443 --admin-listen 127.0.0.1:0",
            nodes().await[0]
        ))
        .await
    }
}

async fn models(admin: &Admin) -> Vec<String> {
    admin.list("models").await.iter().map(|model| model["name"].as_str().unwrap().into()).collect()
}

#[tokio::test]
async fn what_was_deleted_during_a_cut_is_noticed_and_a_slow_watch_makes_no_duplicate() {
    let outside = Outside::start().await;
    let address = own_address();
    let malformed = model("malformed", 1, json!({"priority": 1u64 << 40}));
    let external = |name| resource("Model", name, json!({"endpoints": []}));
    apply(&(cpu_pool() + &malformed + &external("gone") + &model("reborn", 1, json!({})))).await;
    let controller = outside.controller(&address).await;
    let agent = outside.agent(&address).await;
    let admin = Admin::of(&controller).await;
    until_described("model/malformed", "spec.profiles[0].priority").await;
    until("it has a pod", async || list(ENGINES).await.len() == 1).await;
    assert_eq!(models(&admin).await, ["gone", "reborn"]);

    let old = each(ENGINES, "/metadata/name").await;
    outside.proxy.watches.send_replace(Watches::Cut);
    run(&format!("kubectl -n llmgw-models delete model/gone model/reborn pod/{} --ignore-not-found", old[0])).await;
    apply(&model("reborn", 1, json!({}))).await;
    assert_eq!(models(&admin).await, ["gone", "reborn"]);
    outside.proxy.watches.send_replace(Watches::Delayed(Duration::ZERO));
    until("the deletion is seen", async || models(&admin).await == ["reborn"]).await;
    until("it has another pod", async || each(ENGINES, "/metadata/name").await.iter().any(|name| *name != old[0]))
        .await;
    let owner = get("-n llmgw-models model/reborn").await["metadata"]["uid"].take();
    until("the new Model owns all", async || {
        each("replicas -n llmgw-models", "/metadata/ownerReferences/0/uid").await == [owner.as_str().unwrap()]
    })
    .await;

    outside.proxy.watches.send_replace(Watches::Delayed(Duration::from_secs(5)));
    let mut pods = BTreeSet::new();
    let of_slow = "-n llmgw-models -l llmgw.dev/model=slow";
    for (revision, total) in [("1h", 3), ("2h", 6)] {
        apply(&model("slow", 3, json!({"args": ["--startup-delay", revision]}))).await;
        until("its pods have addresses that the controller knows", async || {
            pods.extend(each(&format!("pods {of_slow}"), "/metadata/uid").await);
            pods.len() >= total && each(&format!("replicas {of_slow}"), "/status/endpoint").await.len() == 3
        })
        .await;
    }
    let placed =
        controller.log().lines().filter(|line| line.contains("replica placed") && line.contains("slow-")).count();
    assert_eq!((pods.len(), placed), (6, 6), "{}", agent.log());
    run("kubectl -n llmgw-models delete models --all --timeout 10s").await;
    until("nothing is left", async || {
        list("pods,replicas,configmaps -n llmgw-models -l llmgw.dev/model").await.is_empty()
    })
    .await;
}

#[tokio::test]
async fn a_standby_passes_callers_on_and_a_frozen_leader_is_fenced_off() {
    let outside = Outside::start().await;
    let [first, second] = [own_address(), own_address()];
    let mut leader = outside.controller(&first).await;
    let old_epoch = leader.logged("leading").await["epoch"].as_u64();
    let standby = outside.controller(&second).await;
    let _agent = outside.agent(&second).await;
    let admin = Admin::of(&standby).await;
    leader.logged("agent connected").await;
    assert_eq!((admin.list("nodes").await.len(), admin.metric("llmgw_controller_leader", &[]).await), (1, 0.0));
    let [node, ..] = nodes().await;
    let ctl = format!(
        "LLMGW_ADMIN_TOKEN={} {} ctl --server {second}:9090",
        llmgw_testkit::ADMIN_TOKEN,
        llmgw_testkit::tools::llmgw().display()
    );
    run(&format!("{ctl} cordon {node}")).await;

    leader.signal(Signal::STOP);
    apply(&(cpu_pool() + &model("m", 1, json!({})))).await;
    assert!(standby.logged("leading").await["epoch"].as_u64() > old_epoch);
    until_described("model/m", &format!("{node}: cordoned")).await;
    run(&format!("{ctl} uncordon {node}")).await;
    until("it has a pod", async || list(ENGINES).await.len() == 1).await;
    leader.signal(Signal::CONT);
    assert!(!leader.exit().await.success());
    until("it has said why", async || leader.log().contains("has lost its Lease")).await;
    assert_eq!(list("replicas -n llmgw-models").await.len(), 1);
}
