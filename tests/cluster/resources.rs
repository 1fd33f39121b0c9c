//! What users are told about their Models, and what the chart gives Prometheus and Grafana.

use http::Method;
use llmgw_config::yaml;
use llmgw_testkit::{resource, tools};
use serde_json::{Value, json};

use crate::kubectl::*;

#[tokio::test]
async fn an_invalid_resource_is_refused_at_apply_even_without_a_controller() {
    let client = fresh("").await;
    apply(&(cpu_pool() + &model("m", 1, json!({})))).await;
    settled("m").await;
    let engine = each(ENGINES, "/metadata/uid").await;
    let chosen_port = model("m", 1, json!({"args": ["--port", "1"]}));
    let host_path = json!({"volumes": [{"name": "v", "hostPath": {"path": "/models/link"}}]});
    for (resource, expected_error) in [
        (chosen_port.clone(), "spec.profiles[0].args[0]: `--port` is chosen by the agent"),
        (model("x", 1, host_path), "/models/link is none of the chart's models.allowedHostPaths"),
        (resource("Pool", "x", json!({"hostNetwork": true})), "needs the chart's models.allowHostNetwork"),
    ] {
        let error = try_apply(&resource).await.unwrap_err();
        assert!(error.contains(expected_error), "{error}");
    }

    run("kubectl -n llmgw scale deploy/llmgw-controller --replicas 0").await;
    until("no controller runs", async || {
        list("pods -n llmgw -l app.kubernetes.io/component=controller").await.is_empty()
    })
    .await;
    let pod = each(ENGINES, "/metadata/name").await.remove(0);
    let eviction = json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}}).to_string();
    let evict = format!("kubectl create --raw /api/v1/namespaces/llmgw-models/pods/{pod}/eviction -f -");
    assert!(try_run(&evict, &eviction).await.unwrap_err().contains("disruption budget"));
    let sim = json!({"engine": "sim"});
    for (resource, expected_error) in [
        (resource("Model", "x", json!({})), "needs `profiles`, or `endpoints`"),
        (resource("Model", "x", json!({"profiles": [sim, sim]})), "must each have a `name` of their own"),
        (model("x", 1, json!({"engine": "vllm"})), "spec.profiles[0].image: Invalid value"),
        (model("x", 1, json!({"engine": "vllm", "image": "i"})), "is required: the path of the weights"),
        (model("x", 1, json!({"engine": "none"})), "supported values: \"vllm\""),
        (model("x", 1, json!({"tp": 3, "nodes": 2})), "must divide tp x pp"),
        (model("x", 1, json!({"gpuclass": "a"})), "unknown field \"spec.profiles[0].gpuclass\""),
        (resource("Pool", "x", json!({"gpuAllocation": "Pinned"})), "only with a `gpuClass`"),
    ] {
        let error = try_apply(&resource).await.unwrap_err();
        assert!(error.contains(expected_error), "{error}");
    }
    apply(&chosen_port).await;
    run("kubectl -n llmgw scale deploy/llmgw-controller --replicas 1").await;
    until_described("model/m", "generation 1 stays in force").await;
    until_answers(&client, "m").await;
    assert_eq!(each(ENGINES, "/metadata/uid").await, engine);
}

#[tokio::test]
async fn describe_tells_what_is_wrong_and_deleting_leaves_nothing() {
    let client = fresh("").await;
    apply(&(cpu_pool() + &model("good", 1, json!({"args": ["--step-time", "50ms"]})))).await;
    settled("good").await;
    let missing = json!({"volumes": [{"name": "v", "secret": {"secretName": "absent"}}], "volumeMounts": [{"name": "v", "mountPath": "/v"}]});
    let cases = [
        (
            model("flag", 1, json!({"args": ["--nope"]})),
            "the engine exited with status 2: error: unexpected argument '--nope'",
        ),
        (model("image", 1, json!({"image": "localhost/absent", "imagePullPolicy": "Never"})), "ErrImageNeverPull"),
        (model("weights", 1, json!({"source": "/var/log/absent"})), "the weights at /var/log/absent cannot be read"),
        (model("large", 1, json!({"resources": {"requests": {"cpu": 999}}})), "Insufficient cpu"),
        (model("mount", 1, missing), "secret \"absent\" not found"),
        (model("class", 1, json!({"gpuClass": "b200"})), "no pool has class b200; there are: cpu"),
        (resource("Model", "twin", json!({"aliases": ["good"], "endpoints": []})), "already names Model `good`"),
    ];
    apply(&cases.iter().map(|(model, _)| model.as_str()).collect::<String>()).await;
    for (name, (_, words)) in ["flag", "image", "weights", "large", "mount", "class", "twin"].iter().zip(&cases) {
        until_described(&format!("model/{name}"), words).await;
    }
    until_described("model/flag", "Warning  ReplicaFailed").await;
    let warning = try_run("kubectl apply -n default -f - 2>&1", &model("astray", 1, json!({}))).await.unwrap();
    assert!(warning.contains("Warning: llmgw runs only the Models in the namespace llmgw-models"), "{warning}");
    run("kubectl -n default wait --for='jsonpath={.status.conditions[0].reason}=WrongNamespace' model/astray").await;

    let before = each("pods -n llmgw-models -l llmgw.dev/model=good", "/metadata/name").await;
    run(&format!("kubectl -n llmgw-models delete pod {}", before[0])).await;
    until_described("model/good", "its processes are gone").await;
    settled("good").await;
    apply(&model("slow", 1, json!({"args": ["--startup-delay", "1h"]}))).await;
    until("it has a pod", async || !list("pods -n llmgw-models -l llmgw.dev/model=slow").await.is_empty()).await;
    until_answers(&client, "good").await;
    // It outlasts an engine's time to stop.
    let body = json!({"model": "good", "prompt": "a", "max_tokens": 260, "stream": true}).to_string();
    let stream = client.open(Method::POST, "/v1/completions", &[], body).await.unwrap();
    run("kubectl delete models --all -A --timeout 10s").await;
    let response = stream.finish().await.unwrap().text();
    assert!(response.contains(r#""finish_reason":"length""#) && response.ends_with("data: [DONE]\n\n"), "{response}");
    until("nothing is left", async || {
        list("pods,replicas,configmaps -n llmgw-models -l llmgw.dev/model").await.is_empty()
            && list("pods -n llmgw-models").await.is_empty()
    })
    .await;
}

async fn render(values: Value) -> Result<Vec<Value>, String> {
    let text = try_run("helm template llmgw charts/llmgw --namespace llmgw --values -", &values.to_string()).await?;
    Ok(yaml::documents("chart", text.as_bytes()).unwrap().iter().map(|object| object.parse().unwrap()).collect())
}

/// It needs Helm alone.
#[tokio::test]
async fn the_chart_renders_a_monitor_for_each_role_and_the_alerts_and_the_dashboard() {
    let mut values = json!({
        "config": {"tracing": {"endpoint": "http://collector:4317"}, "metrics": {"maxTeams": 5}},
        "inferenceExtension": {"enabled": true, "gateways": [{"podSelector": {}}]},
    });
    let plain = render(values.clone()).await.unwrap();
    values["monitoring"] = json!({
        "serviceMonitors": {"enabled": true, "labels": {"release": "prometheus"}},
        "alerts": {"enabled": true, "disabled": ["LlmgwNoGateway"], "alertLabels": {"team": "ml"}, "runbookUrl": "/r"},
        "dashboard": {"enabled": true},
    });
    let objects = render(values.clone()).await.unwrap();
    let of_kind = |kind: &'static str| objects.iter().filter(move |object| object["kind"] == kind);
    assert_eq!(objects.len(), plain.len() + 10);
    let mut old_services = plain.iter().filter(|object| object["kind"] == "Service");
    assert!(old_services.all(|service| objects.contains(service)), "no Service that clients use gains a port");

    assert_eq!(of_kind("ServiceMonitor").count(), 4);
    for monitor in of_kind("ServiceMonitor") {
        let spec = &monitor["spec"];
        let label = "llmgw.dev/metrics";
        let is_chosen =
            |service: &&Value| service["metadata"]["labels"][label] == spec["selector"]["matchLabels"][label];
        let service = of_kind("Service").find(is_chosen).unwrap();
        assert_eq!(monitor["metadata"]["labels"]["release"], "prometheus");
        assert_eq!(service["metadata"]["namespace"], spec["namespaceSelector"]["matchNames"][0]);
        assert_eq!(service["spec"]["ports"][0]["name"], spec["endpoints"][0]["port"]);
        let mut pods = objects.iter().map(|workload| &workload["spec"]["template"]);
        let pod = pods.find(|pod| pod["metadata"]["labels"] == service["spec"]["selector"]).unwrap();
        let flag = format!("--admin-listen=0.0.0.0:{}", service["spec"]["ports"][0]["targetPort"]);
        assert!(pod.to_string().contains(&flag), "{flag}");
    }

    let rule = &of_kind("PrometheusRule").next().unwrap()["spec"]["groups"][0]["rules"][0];
    assert_eq!(rule["alert"], "LlmgwTargetDown");
    assert_eq!(rule["labels"], json!({"severity": "warning", "team": "ml"}));
    assert_eq!(rule["annotations"]["runbook_url"], "/r#llmgwtargetdown");
    assert!(rule["annotations"]["summary"].as_str().unwrap().starts_with("{{ $labels.job }}"));
    let dashboard = of_kind("ConfigMap").find(|map| map["metadata"]["labels"]["grafana_dashboard"] == "1").unwrap();
    let file = std::fs::read_to_string(tools::repository().join("charts/llmgw/files/dashboard.json")).unwrap();
    assert_eq!(dashboard["data"]["llmgw.json"], file);

    values["monitoring"]["alerts"]["disabled"] = json!(["LlmgwMisspelt"]);
    assert!(render(values).await.unwrap_err().contains("there is no alert named LlmgwMisspelt"));
}
