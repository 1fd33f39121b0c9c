//! Engines under the scheduler, on nodes whose GPUs no agent can see.

use llmgw_testkit::{Fault, Origin, resource};
use serde_json::{Value, json};

use crate::kubectl::*;

const PLACEHOLDERS: &str = "pods -n llmgw-models -l llmgw.dev/placeholder";
const DISCOVERED: &str =
    "nvidia.com/gpu.product=NVIDIA-H100-80GB-HBM3 nvidia.com/gpu.memory=81559 nvidia.com/gpu.count=8";

#[tokio::test]
async fn with_labels_alone_engines_preempt_bind_volumes_claim_devices_and_ask_for_nodes() {
    let hub = hub().await;
    let weights = json!({"hubEndpoint": hub.url(), "keepFreeShare": 0, "stallTimeout": "2s"});
    clear().await;
    run("kubectl create namespace llmgw --dry-run=client -o yaml | kubectl apply -f -
         kubectl label namespace llmgw pod-security.kubernetes.io/enforce=restricted")
    .await;
    helm(&format!(
        "--set agent.namespace=llmgw-agents,config.agent.simulate=null --set-json 'config.agent.weights={weights}'"
    ))
    .await;
    let client = llmgw_testkit::Client::new(service_address().await).with_key(&new_key("").await.1);
    let [first, second, third] = nodes().await;
    run(&format!("kubectl label nodes --all --overwrite {DISCOVERED}")).await;
    apply(&resource("Pool", "p", json!({"gpuClass": "h100-80g", "nodeSelector": {"example.com/hall": "a"}}))).await;
    until_described("pool/p", "no node has the labels of spec.nodeSelector").await;
    until_described(&format!("gpunode/{first}"), "GPU health and topology are unknown").await;

    a_placeholder_waits_until_a_node_joins(&first).await;
    until_answers(&client, "waiting").await;
    a_batch_pod_is_preempted_and_stays_out_during_the_download(&second, &hub).await;
    until_answers(&client, "urgent").await;
    a_claim_is_allocated_without_a_device_plugin(&third).await;

    run("kubectl -n llmgw-models delete models --all
         kubectl label nodes --all nvidia.com/gpu.product- nvidia.com/gpu.memory- nvidia.com/gpu.count-")
    .await;
    until("the engines are gone", async || list(ENGINES).await.is_empty()).await;
    run("kubectl -n llmgw-models delete pods,pvc,pv,resourceslices,resourceclaimtemplates,deviceclasses,storageclasses,priorityclasses -l test=scheduling").await;
}

async fn create(api_version: &str, kind: &str, name: &str, mut object: Value) {
    object["apiVersion"] = api_version.into();
    object["kind"] = kind.into();
    object["metadata"] = json!({"name": name, "labels": {"test": "scheduling"}});
    apply(&object.to_string()).await;
}

async fn join_pool(node: &str) {
    run(&format!("kubectl label node {node} example.com/hall=a")).await;
}

fn is_unschedulable(pod: &Value) -> bool {
    let condition = &pod["status"]["conditions"][0];
    condition["type"] == "PodScheduled" && condition["status"] == "False" && condition["reason"] == "Unschedulable"
}

async fn a_placeholder_waits_until_a_node_joins(node: &str) {
    let class = json!({"provisioner": "kubernetes.io/no-provisioner", "volumeBindingMode": "WaitForFirstConsumer"});
    create("storage.k8s.io/v1", "StorageClass", "late", class).await;
    let modes = json!(["ReadWriteOnce"]);
    let size = json!({"storage": "1Mi"});
    let volume =
        json!({"storageClassName": "late", "accessModes": modes, "capacity": size, "hostPath": {"path": "/var/log"}});
    create("v1", "PersistentVolume", "late", json!({"spec": volume})).await;
    let claim = json!({"storageClassName": "late", "accessModes": modes, "resources": {"requests": size}});
    create("v1", "PersistentVolumeClaim", "late", json!({"spec": claim})).await;
    let profile = json!({
        "gpuClass": "h100-80g", "tp": 8,
        "volumes": [{"name": "v", "persistentVolumeClaim": {"claimName": "late"}}],
        "volumeMounts": [{"name": "v", "mountPath": "/v", "readOnly": true}],
    });
    apply(&model("waiting", 1, profile)).await;

    until("a placeholder is unschedulable", async || list(PLACEHOLDERS).await.iter().any(is_unschedulable)).await;
    let [placeholder] = &list(PLACEHOLDERS).await[..] else { panic!("one shard has one placeholder") };
    let spec = &placeholder["spec"];
    assert_eq!(
        json!([
            spec["nodeName"],
            spec["affinity"],
            spec["schedulingGates"],
            spec["priority"],
            spec["preemptionPolicy"]
        ]),
        json!([null, null, null, -10, "Never"])
    );
    assert_eq!(spec["nodeSelector"], json!({"example.com/hall": "a"}));
    assert_eq!(spec["containers"][0]["resources"]["requests"], json!({"nvidia.com/gpu": "8"}));
    assert_eq!(get("-n llmgw-models pvc/late").await["status"]["phase"], "Pending");

    join_pool(node).await;
    assert_eq!(settled("waiting").await, [node]);
    assert_eq!(list(PLACEHOLDERS).await, Vec::<Value>::new());
    assert_eq!(get("-n llmgw-models pvc/late").await["status"]["phase"], "Bound");
}

async fn a_batch_pod_is_preempted_and_stays_out_during_the_download(node: &str, hub: &Origin) {
    create("scheduling.k8s.io/v1", "PriorityClass", "batch", json!({"value": -10})).await;
    let image = llmgw_image().await;
    let container =
        json!({"name": "c", "image": image, "args": ["sim-engine"], "resources": {"limits": {"nvidia.com/gpu": 8}}});
    let spec = json!({"priorityClassName": "batch", "nodeSelector": {"kubernetes.io/hostname": node}, "containers": [container]});
    create("v1", "Pod", "batch", json!({"spec": spec})).await;
    run("kubectl -n llmgw-models wait --for=condition=Ready pod/batch").await;
    join_pool(node).await;

    hub.contents.lock().faults = vec![Fault::StallAt(5 << 20)];
    apply(&model("urgent", 1, json!({"gpuClass": "h100-80g", "tp": 8, "source": "hf://org/repo"}))).await;
    let downloaded = async || get("-n llmgw-models model/urgent").await["status"]["downloads"][0]["doneBytes"].clone();
    until("the download has stalled", async || downloaded().await == 5 << 20).await;
    assert_eq!(list("pods -n llmgw-models -l test=scheduling").await, Vec::<Value>::new());
    create("v1", "Pod", "batch", json!({"spec": spec})).await;
    until("the next batch pod is kept out", async || is_unschedulable(&get("-n llmgw-models pod/batch").await)).await;
    assert_eq!(downloaded().await, 5 << 20);
    hub.contents.lock().faults.clear();
    assert_eq!(settled("urgent").await, [node]);
}

/// No driver prepares the devices, so the pod is bound and never starts.
async fn a_claim_is_allocated_without_a_device_plugin(node: &str) {
    let none = json!({"nvidia.com/gpu": "0"});
    let status = json!({"status": {"capacity": none, "allocatable": none}});
    run(&format!("kubectl patch node {node} --subresource status --type merge -p '{status}'")).await;
    let version = "resource.k8s.io/v1";
    let driver = "gpu.example.com";
    create(version, "DeviceClass", driver, json!({"spec": {}})).await;
    let pool = json!({"name": node, "generation": 1, "resourceSliceCount": 1});
    let slice =
        json!({"driver": driver, "nodeName": node, "pool": pool, "devices": [{"name": "gpu-0"}, {"name": "gpu-1"}]});
    create(version, "ResourceSlice", "gpus", json!({"spec": slice})).await;
    let request = json!({"name": "gpus", "exactly": {"deviceClassName": driver, "count": 2}});
    create(version, "ResourceClaimTemplate", "two", json!({"spec": {"spec": {"devices": {"requests": [request]}}}}))
        .await;
    join_pool(node).await;

    apply(&model("claiming", 1, json!({"gpuClass": "h100-80g", "tp": 2, "resourceClaimTemplateName": "two"}))).await;
    let pods = "pods -n llmgw-models -l llmgw.dev/model=claiming";
    until("its pod is bound", async || each(pods, "/spec/nodeName").await == [node]).await;
    let claim = list("resourceclaims -n llmgw-models").await.remove(0);
    assert_eq!(claim["status"]["allocation"]["devices"]["results"].as_array().unwrap().len(), 2);
    assert_eq!(claim["status"]["reservedFor"][0]["name"], list(pods).await[0]["metadata"]["name"]);
}
