//! Importing a LiteLLM configuration and its users' keys.

use std::fs;

use llmgw_testkit::{Sim, tools, until};

use super::*;

#[tokio::test]
async fn a_configuration_and_its_keys_are_imported_and_the_keys_work_with_their_limits() {
    let sim = Sim::start(FAST).await;
    let fixtures = tools::repository().join("tests/fixtures/litellm");
    let out = tempfile::tempdir().unwrap();
    let mut import = tools::llmgw_command();
    import.args(["import", "litellm"]).arg(fixtures.join("config.yaml")).arg("--out").arg(out.path());
    import
        .env("ENGINE_URL", format!("http://{}/v1", sim.address))
        .env("OPENAI_API_KEY", "a")
        .env("ANTHROPIC_API_KEY", "b");
    let output = import.output().unwrap();
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() && stderr.contains("(titan) is left out"), "{stderr}");
    assert!(String::from_utf8_lossy(&import.output().unwrap().stderr).contains("models.yaml exists"));

    // The other Models name hosts that a test must not look up.
    let read = |name| fs::read_to_string(out.path().join(name)).unwrap();
    let is_local = |model: &&str| ["name: chat\n", "name: gpt-4o\n"].iter().any(|name| model.contains(name));
    let models = Vec::from_iter(read("models.yaml").split("---\n").filter(is_local).map(String::from)).join("---\n");
    let gateway = Gateway::up(&models, &read("settings.yaml")).await;
    let files = ["keys.json", "teams.json"].map(|name| fixtures.join(name).display().to_string()).join(" ");
    let command = format!("keys import {files} --litellm-config {}", fixtures.join("config.yaml").display());
    assert!(
        gateway.ctl(&format!("{command} --dry-run")).await.unwrap().contains("key litellm/search/ana/indexer imported")
    );
    assert!(!gateway.ctl("keys list").await.unwrap().contains("indexer"));
    gateway.ctl(&command).await.unwrap();
    assert_eq!(gateway.ctl(&command).await.unwrap(), "nothing to change\n");
    until("the picker has the keys", async || gateway.admin.metric("llmgw_keys", &[]).await == 2.0).await;

    let send_chat = async |key: &str, model: &str| {
        let body = json!({"model": model, "messages": [{"role": "user", "content": "hello"}], "max_tokens": 2});
        gateway.client.clone().with_key(key).post(CHAT, &[], body.to_string()).await.unwrap()
    };
    assert_error(&send_chat("sk-indexer-0123456789", "gpt-4o").await, 403, "model_not_allowed");
    for name in ["chat", "default"] {
        assert_eq!(send_chat("sk-indexer-0123456789", name).await.status, 200);
    }
    assert_error(&send_chat("sk-indexer-0123456789", "chat").await, 429, "request_rate_exceeded");
    assert_eq!(send_chat("sk-notebook-0123456789", "chat").await.header("x-ratelimit-limit-tokens"), "50000");
    assert_error(&send_chat("sk-blocked-0123456789", "chat").await, 401, "invalid_api_key");
    assert!(
        gateway.ctl("limits get litellm/search/ana/indexer").await.unwrap().contains("dailyBudget=5 monthlyBudget=100")
    );
}
