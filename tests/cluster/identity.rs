//! Checks that an agent's credentials allow only what it needs on its own node.

use serde_json::{Value, json};

use crate::kubectl::*;

type Change = fn(&mut Value);

fn token_volume(audience: &str) -> Value {
    json!({"name": "llmgw-shm", "projected": {"sources": [{"serviceAccountToken": {"audience": audience, "path": "token"}}]}})
}

#[tokio::test]
async fn an_agent_is_confined_to_its_own_node_and_to_engine_pods() {
    fresh("").await;
    apply(&(cpu_pool() + &model("m", 3, json!({})))).await;
    settled("m").await;
    let [own, other, _] = nodes().await;
    let on =
        async |node: &str, what: &str| list(&format!("{what} --field-selector spec.nodeName={node}")).await.remove(0);
    let agent = on(&own, "pods -n llmgw -l app.kubernetes.io/component=agent").await["metadata"]["name"].take();
    let token =
        run(&format!("kubectl -n llmgw create token llmgw-agent --bound-object-kind Pod --bound-object-name {agent}"))
            .await;
    let files = tempfile::tempdir().unwrap();
    let kubectl = format!("kubectl --kubeconfig {}/config --namespace llmgw-models", files.path().display());
    run(&format!(
        "kubectl config view --minify --flatten >{}/config
         {kubectl} config set-credentials agent --token {token}
         {kubectl} config set-context --current --user agent",
        files.path().display()
    ))
    .await;

    let engine = on(&own, ENGINES).await;
    let create = async |change: fn(&mut Value)| {
        let mut pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "x", "labels": engine["metadata"]["labels"]}, "spec": engine["spec"]});
        change(&mut pod);
        try_run(&format!("{kubectl} create --dry-run=server -f -"), &pod.to_string()).await
    };
    create(|_| {}).await.unwrap();
    create(|pod| pod["spec"]["nodeName"] = Value::Null).await.unwrap();
    create(|pod| pod["spec"]["volumes"][0] = token_volume("sts.amazonaws.com")).await.unwrap();
    let refused: [(Change, &str); 12] = [
        (|pod| pod["spec"]["nodeName"] = "elsewhere".into(), "the node that its token names"),
        (
            |pod| {
                pod["spec"]["nodeName"] = Value::Null;
                pod["spec"]["affinity"] = Value::Null;
            },
            "the node that its token names",
        ),
        (
            |pod| {
                pod["spec"]["nodeName"] = Value::Null;
                let required =
                    &mut pod["spec"]["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"];
                required["nodeSelectorTerms"][0]["matchFields"][0]["operator"] = "NotIn".into();
            },
            "the node that its token names",
        ),
        (|pod| pod["spec"]["volumes"][0] = token_volume(""), "tokenAudiences"),
        (|pod| pod["metadata"]["labels"]["app.kubernetes.io/component"] = "picker".into(), "only engine pods"),
        (|pod| pod["spec"]["serviceAccountName"] = "default".into(), "no token"),
        (|pod| pod["spec"]["hostPID"] = true.into(), "no privileges"),
        (
            |pod| pod["spec"]["containers"][0]["securityContext"]["capabilities"] = json!({"add": ["SYS_ADMIN"]}),
            "no privileges",
        ),
        (|pod| pod["spec"]["hostNetwork"] = true.into(), "allowHostNetwork"),
        (
            |pod| pod["spec"]["volumes"][0] = json!({"name": "llmgw-shm", "hostPath": {"path": "/models/link"}}),
            "allowedHostPaths",
        ),
        (
            |pod| {
                pod["spec"]["volumes"][0] = json!({"name": "llmgw-shm", "hostPath": {"path": "/var/lib/llmgw/weights"}})
            },
            "to read, the cache",
        ),
        (
            |pod| pod["spec"]["volumes"][0] = json!({"name": "llmgw-shm", "csi": {"driver": "example.com"}}),
            "kinds of volume",
        ),
    ];
    for (change, expected_error) in refused {
        let error = create(change).await.unwrap_err();
        assert!(error.contains(expected_error), "{error}");
    }
    let as_controller = "kubectl -n llmgw-models --as system:serviceaccount:llmgw:llmgw-controller";
    let new_rules = json!([{"op": "replace", "path": "/webhooks/0/rules/0/resources", "value": ["secrets"]}]);
    for (command, expected_error) in [
        ("run x --image x".into(), "only placeholder pods"),
        (
            format!("patch validatingwebhookconfiguration llmgw-controller --type json -p '{new_rules}'"),
            "what its webhooks see",
        ),
    ] {
        let refusal = try_run(&format!("{as_controller} {command} --dry-run=server"), "").await.unwrap_err();
        assert!(refusal.contains(expected_error), "{refusal}");
    }
    let mine = &engine["metadata"]["name"];
    let theirs = on(&other, ENGINES).await["metadata"]["name"].take();
    for (command, expected_error) in [
        (format!("delete pod {theirs}"), "the node that its token names"),
        (format!("annotate pod {theirs} a=b"), "the node that its token names"),
        (format!("set image pod/{mine} engine=other"), "only the annotations"),
        ("get secrets".into(), "forbidden"),
    ] {
        let error = try_run(&format!("{kubectl} {command}"), "").await.unwrap_err();
        assert!(error.contains(expected_error), "{error}");
    }

    // Each role runs until it logs its first connection error.
    let first_error_of = async |role: &str, token: &str| {
        let script = format!(
            "cd /dev/shm; printf %s '{token}' >token; [ -s token ] || cp /etc/llmgw/token .
             echo 'tls: {{ca: /etc/llmgw/ca.crt, token: token}}' >settings.yaml; rm -f log; mkfifo log
             llmgw {role} --config settings.yaml --state-dir state --admin-listen 127.0.0.1:0 \
               --controller llmgw-controller.llmgw.svc:7443 2>log &
             timeout 60 grep -m 1 'no controller' log; kill $!; wait; rm -r state"
        );
        try_run(&format!("kubectl -n llmgw exec -i {agent} -- sh"), &script).await.unwrap()
    };
    let stranger = run("kubectl -n llmgw-models create token llmgw-engine --audience llmgw").await;
    let unbound = run("kubectl -n llmgw create token llmgw-agent --audience llmgw").await;
    let as_own = format!("agent --node-name {own}");
    for (role, token, expected_error) in [
        (&*format!("agent --node-name {other}"), "", &*format!("the token is for node `{own}`, and the agent claims")),
        ("epp --listen 127.0.0.1:0", "", "no picker can use it"),
        (&as_own, &token, "not for the audience"),
        (&as_own, &stranger, "which is no agent and no picker"),
        (&as_own, &unbound, "bound to no pod"),
    ] {
        let log = first_error_of(role, token).await;
        assert!(log.contains(expected_error), "{log}");
    }
}
