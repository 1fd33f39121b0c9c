//! Helper programs that read a line of JSON and reply with one.

use std::{net::SocketAddr, process::Stdio};

use llmgw_testkit::tools;
use serde_json::Value;
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines},
    process::{Child, ChildStdout, Command},
};

pub(super) struct JsonLineProcess {
    program: Child,
    replies: Lines<BufReader<ChildStdout>>,
}

impl JsonLineProcess {
    pub(super) fn browser(gateway: SocketAddr) -> Self {
        let mut python = Command::new(tools::path("venv/bin/python"));
        Self::start(python.arg(tools::repository().join("tests/clients/tabs.py")).arg(format!("http://{gateway}")))
    }

    /// Starts an OpenID provider, and returns it with its issuer URL.
    pub(super) async fn provider() -> (Self, String) {
        let mut node = Command::new("node");
        node.arg(tools::repository().join("tests/provider/provider.mjs")).arg(tools::path("oidc"));
        let mut provider = Self::start(&mut node);
        let issuer = provider.read_reply().await;
        (provider, issuer)
    }

    fn start(command: &mut Command) -> Self {
        let mut program = command.stdin(Stdio::piped()).stdout(Stdio::piped()).kill_on_drop(true).spawn().unwrap();
        Self { replies: BufReader::new(program.stdout.take().unwrap()).lines(), program }
    }

    pub(super) async fn ask(&mut self, line: Value) -> String {
        self.program.stdin.as_mut().unwrap().write_all(format!("{line}\n").as_bytes()).await.unwrap();
        self.read_reply().await
    }

    async fn read_reply(&mut self) -> String {
        serde_json::from_str(&self.replies.next_line().await.unwrap().unwrap()).unwrap()
    }
}
