//! `llmgw ctl login`, and what each role may do with it.

use std::process::Stdio;

use llmgw_testkit::tools;
use tempfile::TempDir;
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    process::Command,
};

use super::*;

/// Someone's own machine, which has no admin token.
struct Terminal(TempDir);

impl Terminal {
    async fn log_in(gateway: &Gateway, visitor: &ConsoleClient) -> Self {
        let terminal = Self(tempfile::tempdir().unwrap());
        let mut login = terminal.command(&format!("login http://{}/", gateway.address));
        let mut login = login.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
        let mut stderr = BufReader::new(login.stderr.take().unwrap()).lines();
        let mut code = String::new();
        while !code.starts_with("    ") {
            code = stderr.next_line().await.unwrap().unwrap();
        }
        assert_eq!(visitor.post("/console/ctl", &[("code", &code.to_lowercase())]).await.status, 303);
        assert!(login.wait().await.unwrap().success());
        terminal
    }

    fn command(&self, line: &str) -> Command {
        let mut command = Command::from(tools::llmgw_command());
        command.arg("ctl").args(line.split(' ')).env_remove("LLMGW_ADMIN_TOKEN").env("XDG_STATE_HOME", self.0.path());
        command.kill_on_drop(true);
        command
    }

    async fn ctl(&self, line: &str) -> Result<String, String> {
        let output = self.command(line).output().await.unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        if output.status.success() { Ok(text(output.stdout)) } else { Err(text(output.stderr)) }
    }
}

#[tokio::test]
async fn ctl_gives_each_role_its_console_permissions_and_the_audit_log_names_the_user() {
    const ROLES: [&str; 4] = ["member", "team-admin", "viewer", "operator"];
    let gateway = gateway("", json!({})).await;
    gateway.ctl("keys create -p acme/b/p/theirs").await.unwrap();
    let mut terminals = Vec::new();
    for role in ROLES {
        let visitor = new_user(&gateway, role, &format!("--team acme/a --role {role}")).await;
        terminals.push(Terminal::log_in(&gateway, &visitor).await);
    }
    for (line, allowed) in [
        ("keys create mine", &ROLES[..]),
        ("keys revoke mine", &ROLES),
        ("usage", &ROLES),
        ("limits get acme/a", &ROLES[1..]),
        ("accounts list", &ROLES[1..]),
        ("accounts suspend member@example.com", &["team-admin", "operator"]),
        ("usage acme/b", &ROLES[2..]),
        ("get nodes", &ROLES[2..]),
        ("audit", &ROLES[2..]),
        ("keys create acme/b/p/sneaked", &ROLES[3..]),
        ("keys create larger --band platinum", &ROLES[3..]),
        ("keys revoke acme/b/p/theirs", &ROLES[3..]),
        ("limits set acme/a --rpm 5", &ROLES[3..]),
        ("cordon n1", &ROLES[3..]),
        ("backup -", &[]),
    ] {
        for (role, terminal) in ROLES.iter().zip(&terminals) {
            let outcome = terminal.ctl(line).await;
            assert_eq!(outcome.is_ok(), allowed.contains(role), "{role}: {line}: {outcome:?}");
            if outcome.is_ok() && line.contains("suspend") {
                gateway.ctl("accounts reinstate member@example.com").await.unwrap();
            }
        }
    }
    let member = &terminals[0];
    let team_admin = &terminals[1];
    let operator = &terminals[3];
    assert!(member.ctl("usage").await.unwrap_err().contains("your session"), "a suspension ends it");
    assert!(!team_admin.ctl("teams list").await.unwrap().contains("acme/b"));
    let audit = gateway.admin.list("audit?limit=1000").await;
    for action in ["node.cordon", "team.limits"] {
        assert_eq!(audit.iter().find(|entry| entry["action"] == action).unwrap()["actor"], "operator@example.com");
    }

    assert!(operator.ctl("whoami").await.unwrap().starts_with("operator@example.com, operator in acme/a, until "));
    let file = operator.0.path().join("llmgw/login.json");
    let saved = std::fs::read(&file).unwrap();
    operator.ctl("logout").await.unwrap();
    std::fs::write(&file, saved).unwrap();
    assert!(operator.ctl("whoami").await.unwrap_err().contains("has ended"));
    let with_admin_token = gateway.client.clone().with_key(llmgw_testkit::ADMIN_TOKEN);
    assert_error(&with_admin_token.get("/console/admin/v1/nodes").await.unwrap(), 401, "session_ended");
}
