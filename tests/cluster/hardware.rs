//! Fabrics, GPUs and lost nodes.

use llmgw_testkit::{resource, tools};
use serde_json::{Value, json};

use crate::kubectl::*;

/// A Pool of the nodes in one data hall, which has its own InfiniBand fabric.
pub(crate) fn hall(name: &str) -> String {
    let fabric = json!({"name": format!("ib-{name}"), "hcas": ["mlx5_0", "mlx5_1"]});
    resource(
        "Pool",
        name,
        json!({"gpuClass": "h100-80g", "fabric": fabric, "hostRdmaNames": true, "nodeSelector": {"example.com/hall": name}}),
    )
}

async fn environment(pod: &Value) -> String {
    run(&format!("kubectl -n llmgw-models exec {} -c engine -- env", pod["metadata"]["name"])).await
}

#[tokio::test]
async fn a_replica_stays_on_one_fabric_and_comes_back_when_its_node_is_cut_off() {
    let Some(link) = tools::variable("LLMGW_TEST_LINK") else { return };
    let [first, second, third] = nodes().await;
    let on_first = |role| format!(r"--set {role}.nodeSelector.kubernetes\\.io/hostname={first} ");
    let client = fresh(&(on_first("gateway") + &on_first("controller") + &on_first("redis"))).await;
    run(&format!(
        "kubectl label node {first} example.com/hall=b; kubectl label node {second} {third} example.com/hall=a"
    ))
    .await;
    apply(&(hall("a") + &hall("b") + &model("wide", 1, json!({"gpuClass": "h100-80g", "tp": 8, "nodes": 2})))).await;
    assert_eq!(settled("wide").await, [&*second, &*third]);
    until_answers(&client, "wide").await;
    assert!(environment(&list(ENGINES).await[1]).await.contains("NCCL_IB_HCA==mlx5_0:1,mlx5_1:1"));
    run(&format!("kubectl cordon {first} {second}")).await;
    until_described(&format!("gpunode/{second}"), "Cordoned").await;
    apply(&model("narrow", 1, json!({"gpuClass": "h100-80g"}))).await;
    assert_eq!(settled("narrow").await, [&*third]);
    run(&format!("kubectl uncordon {first} {second}; kubectl label --overwrite node {first} example.com/hall=a")).await;

    let set_link = async |state| run(&format!("NODE={third} STATE={state}; {link}")).await;
    set_link("down").await;
    let replicas = async || list("replicas -n llmgw-models").await;
    let has_moved = |replica: &Value| {
        replica["status"]["state"] == "Ready" && !replica["spec"]["nodes"].to_string().contains(&third)
    };
    until("both are elsewhere", async || replicas().await.iter().filter(|replica| has_moved(replica)).count() == 2)
        .await;
    for model in ["wide", "narrow"] {
        until_answers(&client, model).await;
    }
    let elsewhere = format!("{ENGINES} --field-selector spec.nodeName!={third}");
    until("the old leader is gone", async || list(&elsewhere).await.len() == 3).await;
    let replacements = each(&elsewhere, "/metadata/uid").await;
    assert_eq!(list(ENGINES).await.len(), 5);
    let ending = async || each(ENGINES, "/metadata/deletionTimestamp").await.len();
    until("the controller has deleted the pods that have no agent", async || ending().await == 2).await;

    set_link("up").await;
    until("the stale engines are gone", async || list(ENGINES).await.len() == 3).await;
    until_rolled_out().await;
    assert_eq!(settled("wide").await, [first, second]);
    assert_eq!(each(ENGINES, "/metadata/uid").await, replacements);
}

#[tokio::test]
async fn gpus_are_requested_beside_other_pods_or_pinned_on_tainted_nodes() {
    fresh("").await;
    let [first, second, _] = nodes().await;
    let pool = |name, node: &str, mut spec: Value| {
        spec["gpuClass"] = "h100-80g".into();
        spec["nodeSelector"] = json!({"kubernetes.io/hostname": node});
        resource("Pool", name, spec)
    };
    let image = llmgw_image().await;
    let container =
        json!({"name": "c", "image": image, "args": ["sim-engine"], "resources": {"limits": {"nvidia.com/gpu": 6}}});
    // An engine would preempt a pod of a lower class than its own.
    let spec = json!({"nodeName": first, "priorityClassName": "llmgw-engine", "containers": [container]});
    let other = json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "other"}, "spec": spec});
    apply(&format!("---\n{other}\n{}", pool("shared", &first, json!({})))).await;
    until("its GPUs are counted", async || get("pool/shared").await["status"]["freeGpus"] == 2).await;
    let profile = json!({
        "gpuClass": "h100-80g", "tp": 4, "source": "/var/log", "sharedMemory": "128Mi",
        "env": {"PLAIN": "$(HOME) $$"}, "secretEnv": {"HIDDEN": {"name": "s", "key": "k"}},
        "resources": {"requests": {"cpu": "10m"}},
        "volumes": [{"name": "s", "secret": {"secretName": "s"}}], "volumeMounts": [{"name": "s", "mountPath": "/s"}],
    });
    run("kubectl -n llmgw-models create secret generic s --from-literal k=v").await;
    apply(&model("m", 1, profile)).await;
    until_described("model/m", &format!("{first}: too few free GPUs")).await;
    run("kubectl -n llmgw-models delete pod other").await;
    assert_eq!(settled("m").await, [first]);
    let pod = list(ENGINES).await.remove(0);
    assert_eq!(pod["spec"]["containers"][0]["resources"]["requests"], json!({"cpu": "10m", "nvidia.com/gpu": "4"}));
    let variables = environment(&pod).await;
    assert!(
        variables.contains("PLAIN=$(HOME) $$\n")
            && variables.contains("HIDDEN=v\n")
            && !variables.contains("VISIBLE_DEVICES")
    );
    let inside = "cat /s/k; test ! -e /var/run/secrets; grep -c size=131072k /proc/mounts; grep -c ' /var/log .* ro,' /proc/mounts";
    assert_eq!(
        try_run(&format!("kubectl -n llmgw-models exec -i {} -c engine -- sh -e", pod["metadata"]["name"]), inside)
            .await
            .unwrap(),
        "v1\n1\n"
    );

    let tolerations = json!([{"key": "example.com/llmgw", "operator": "Exists"}]);
    apply(
        &(pool("own", &second, json!({"gpuAllocation": "Pinned"}))
            + &model("pinned", 1, json!({"gpuClass": "h100-80g", "tp": 6}))),
    )
    .await;
    until_described("model/pinned", "`Pinned` needs a taint").await;
    run(&format!("kubectl taint node {second} example.com/llmgw:NoSchedule")).await;
    until_described("model/pinned", "does not tolerate the taint example.com/llmgw").await;
    apply(&pool("own", &second, json!({"gpuAllocation": "Pinned", "tolerations": tolerations}))).await;
    assert_eq!(settled("pinned").await, [&*second]);
    let pod = list("pods -n llmgw-models -l llmgw.dev/model=pinned").await.remove(0);
    assert_eq!(pod["spec"]["containers"][0]["resources"], json!({}));
    assert_eq!(environment(&pod).await.matches(&format!("SIM-{second}-")).count(), 6);
}
