//! The console in a real Chromium.

use std::process::Stdio;

use llmgw_testkit::tools;
use tokio::io::{AsyncBufReadExt, BufReader};

use super::*;

const REST: &str = " and the rest\n\n```html\n<b>code</b>\n```\n\n| head |\n|--:|\n| cell |\n\n\
                    ![picture](https://example.com/p.png) [link](javascript:alert(1))";

fn event(content: &str) -> String {
    format!("data: {}\n\n", json!({"choices": [{"index": 0, "delta": {"content": content}, "finish_reason": null}]}))
}

#[tokio::test]
async fn a_user_signs_up_is_approved_creates_a_key_chats_sees_the_spend_and_revokes_the_key() {
    if !tools::are_installed(&["browser"]) {
        return;
    }
    let mock = Mock::start().await;
    let gateway =
        gateway(&model("sim", &[mock.address], json!({"price": {"input": 1000, "output": 10000}})), json!({})).await;
    let password = gateway.ctl("accounts create operator@example.com --role operator").await.unwrap();
    let mut python = tokio::process::Command::new(tools::path("venv/bin/python"));
    python.arg(tools::repository().join("tests/clients/console.py"));
    python.args([&format!("http://{}", gateway.address), password.trim(), MARKUP]);
    let mut script = python.env("NO_PROXY", "127.0.0.1").stdout(Stdio::piped()).kill_on_drop(true).spawn().unwrap();
    let mut output_lines = BufReader::new(script.stdout.take().unwrap()).lines();
    let mut expect_line =
        async |words: &str| assert_eq!(output_lines.next_line().await.unwrap().as_deref(), Some(words));

    expect_line("asked").await;
    let stream = mock.receive().await.begin(EVENTS);
    stream.send(format!("data: {}\n\n", json!({"choices": [{"index": 0, "delta": {"reasoning": "Think **hard**."}}]})));
    stream.send(event(MARKUP));
    // The stream continues only after the browser has shown its beginning.
    expect_line("begun").await;
    let usage = json!({"choices": [], "usage": {"prompt_tokens": 50, "completion_tokens": 120}});
    stream.send(format!("{}data: {usage}\n\n{DONE}", event(REST)));
    drop(stream);

    expect_line("asked again").await;
    let second = mock.receive().await;
    assert_eq!(second.json()["messages"][1], json!({"role": "assistant", "content": format!("{MARKUP}{REST}")}));
    let stream = second.begin(EVENTS);
    stream.send(event("endless"));
    stream.until_cancelled().await;

    expect_line("done").await;
    assert!(script.wait().await.unwrap().success());
    assert_eq!(gateway.admin.list("nodes").await[0]["cordon"], "Drained");
}
