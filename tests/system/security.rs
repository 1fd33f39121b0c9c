//! Authentication of the controller's clients: mutual TLS and the admin token.

use std::{fs, os::unix::fs::PermissionsExt};

use llmgw_testkit::{Admin, Deployment, Process, tools, until};

use super::*;
use crate::{commands::llmgw, fleet::name};

fn cert(files: &Deployment, args: &str) -> Result<String, String> {
    llmgw(&format!("ctl cert {args}").replace("--dir ", &format!("--dir {}/", files.path("").display())), &[])
}

/// Writes a settings file, and returns its name.
fn write_tls_settings(files: &Deployment, ca: &str, identity: &str, node: Option<&str>) -> String {
    let tls =
        json!({"ca": format!("{ca}/ca.pem"), "cert": format!("{identity}.pem"), "key": format!("{identity}-key.pem")});
    let file = format!("{ca}-{}-{}.yaml", identity.replace('/', "-"), node.unwrap_or_default());
    fs::write(
        files.path(&file),
        json!({"tls": tls, "agent": {"nodeName": node, "gpus": {"probe": "none"}}}).to_string(),
    )
    .unwrap();
    file
}

#[tokio::test]
async fn only_a_certificate_with_the_right_authority_role_and_name_is_accepted() {
    let files = Deployment::new("", "");
    for authority in ["ours", "theirs"] {
        for command in ["init-ca", "issue-server 127.0.0.1", "issue-client --node a", "issue-client --picker p"] {
            cert(&files, &format!("{command} --dir {authority}")).unwrap();
        }
    }
    assert!(cert(&files, "init-ca --dir ours").unwrap_err().contains("ca.pem exists"));
    cert(&files, "init-ca --dir mixed").unwrap();
    fs::copy(files.path("ours/ca.pem"), files.path("mixed/ca.pem")).unwrap();
    assert!(
        cert(&files, "issue-client --node a --dir mixed").unwrap_err().contains("the key is not the certificate's")
    );
    assert_eq!(files.path("ours/ca-key.pem").metadata().unwrap().permissions().mode() & 0o777, 0o600);
    let config = write_tls_settings(&files, "ours", "ours/server", None);
    let controller = files
        .role(&["controller", "-f", "models.yaml", "--state-dir", "c", "--listen", "127.0.0.1:0", "--config", &config])
        .await;
    let admin = Admin::of(&controller).await;
    let address = controller.address("listen").await.to_string();
    let agent = async |config: &str| {
        files
            .role(&["agent", "--controller", &address, "--state-dir", &format!("{config}.d"), "--config", config])
            .await
    };
    let picker = async |config: &str| {
        files.role(&["epp", "--controller", &address, "--listen", "127.0.0.1:0", "--config", config]).await
    };

    for (config, expected_error) in [
        (
            write_tls_settings(&files, "ours", "ours/agent-a", Some("b")),
            "the certificate is for node `a`, and the agent claims to be `b`",
        ),
        (write_tls_settings(&files, "ours", "ours/picker-p", Some("p")), "the certificate is for the picker `p`"),
        (write_tls_settings(&files, "ours", "ours/server", Some("a")), "no controller"),
        (write_tls_settings(&files, "ours", "theirs/agent-a", None), "no controller"),
        (write_tls_settings(&files, "theirs", "ours/agent-a", None), "invalid peer certificate"),
        ("settings.yaml".into(), "no controller"),
    ] {
        agent(&config).await.logged(expected_error).await;
    }
    picker(&write_tls_settings(&files, "ours", "ours/agent-a", None))
        .await
        .logged("the certificate is for the agent `a`")
        .await;
    picker(&write_tls_settings(&files, "ours", "theirs/picker-p", None)).await.logged("no controller").await;
    controller.logged("the TLS handshake with 127.0.0.1").await;
    assert!(admin.list("nodes").await.is_empty() && !controller.log().contains("picker connected"));

    let _agent = agent(&write_tls_settings(&files, "ours", "ours/agent-a", None)).await;
    let picker = picker(&write_tls_settings(&files, "ours", "ours/picker-p", None)).await;
    until("the agent is in", async || admin.list("nodes").await.iter().map(name).eq(["a"])).await;
    picker.logged("watching routes").await;
    agent(&write_tls_settings(&files, "ours", "ours/agent-a", Some("a")))
        .await
        .logged("another agent is connected as `a`")
        .await;

    fs::copy(files.path("theirs/server-key.pem"), files.path("ours/server-key.pem")).unwrap();
    let mismatch = files
        .llmgw(&["controller", "-f", "models.yaml", "--listen", "127.0.0.1:0", "--config", &config])
        .output()
        .unwrap();
    assert!(String::from_utf8_lossy(&mismatch.stderr).contains("cannot be used together"));
}

#[test]
fn plaintext_on_a_non_loopback_address_needs_a_flag() {
    // The refusal comes before any connection. If it did not, the missing files and directories would end each command.
    for command in [
        "controller -f absent --listen",
        "agent --state-dir /dev/null/x --controller",
        "epp --state-dir /dev/null/x --controller",
    ] {
        let refusal = llmgw(&format!("{command} 0.0.0.0:1"), &[]).unwrap_err();
        assert!(refusal.contains("--allow-plaintext"), "{refusal}");
        assert!(!llmgw(&format!("{command} 0.0.0.0:1 --allow-plaintext"), &[]).unwrap_err().contains("plaintext"));
    }
}

#[tokio::test]
async fn the_admin_api_needs_a_token_and_generates_one_if_none_is_set() {
    let files = Deployment::new("", "");
    let as_user = |home: &str, args: &[&str]| {
        let mut command = tools::llmgw_command();
        command
            .args(args)
            .env_remove("LLMGW_ADMIN_TOKEN")
            .env("XDG_STATE_HOME", files.path(home))
            .current_dir(files.path(""));
        command
    };
    let controller = Process::spawn(&mut as_user(
        "owner",
        &["controller", "-f", "models.yaml", "--listen", "127.0.0.1:0", "--admin-listen", "127.0.0.1:0"],
    ));
    let address = controller.address("admin").await;
    for (method, path) in [
        (Method::GET, "nodes"),
        (Method::GET, "replicas/a/logs"),
        (Method::POST, "nodes/a/drain"),
        (Method::DELETE, "nodes/a"),
    ] {
        for headers in [&[][..], &[("authorization", "Bearer ")], &[("authorization", "Bearer wrong")]] {
            let response =
                Client::new(address).open(method.clone(), &format!("/admin/v1/{path}"), headers, "").await.unwrap();
            assert_eq!(response.status, 401, "{path}");
        }
    }
    let works_for = |user| {
        as_user(user, &["ctl", "get", "nodes", "--server", &address.to_string()]).output().unwrap().status.success()
    };
    assert!(works_for("owner") && !works_for("stranger"));
    assert_eq!(files.path("owner/llmgw/admin-token").metadata().unwrap().permissions().mode() & 0o777, 0o600);
}
