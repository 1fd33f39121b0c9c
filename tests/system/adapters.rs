//! LoRA adapters.

use futures_util::future::join_all;
use llmgw_testkit::{Sim, Site, managed, model, own_address, until};

use super::*;

fn request_for(name: &str) -> Value {
    let mut body = chat(8, false);
    body["model"] = name.into();
    body["messages"][0]["content"] = "word ".repeat(100).into();
    body
}

fn completion_text(response: &HttpResponse) -> Value {
    assert_eq!(response.status, 200, "{}", response.text());
    response.json()["choices"][0]["message"]["content"].take()
}

async fn has_adapter(sim: &Sim, adapter: &str) -> bool {
    Client::new(sim.address).get("/v1/models").await.unwrap().text().contains(&format!(r#""id":"{adapter}""#))
}

#[tokio::test]
async fn an_adapter_is_loaded_on_one_lora_replica_and_reloaded_when_its_source_changes() {
    let lora = format!("{FAST} --enable-lora");
    let sims = [Sim::start(FAST).await, Sim::start(&lora).await, Sim::start(&lora).await];
    let resources_with = |source: &str| {
        let adapters = json!([{"name": "org/tuned", "source": source}, {"name": "broken", "source": "/no/such/path"}]);
        model("sim", &sims.each_ref().map(|sim| sim.address), json!({"adapters": adapters}))
    };
    let gateway = Gateway::up(&resources_with("/"), "").await;
    assert!(gateway.client.get("/v1/models").await.unwrap().text().contains("org/tuned"));
    let base = gateway.post(CHAT, &request_for("sim")).await;
    let tuned = request_for("org/tuned");
    let first = gateway.post(CHAT, &tuned).await;
    assert_ne!(completion_text(&first), completion_text(&base));
    assert_eq!((&first.json()["model"], first.header("x-llmgw-served-model")), (&json!("org/tuned"), "org/tuned"));
    for response in join_all((0..8).map(|_| gateway.post(CHAT, &tuned))).await {
        assert_eq!(
            (completion_text(&response), response.header("x-llmgw-replica")),
            (completion_text(&first), first.header("x-llmgw-replica"))
        );
    }
    assert_ne!(has_adapter(&sims[1], "org/tuned").await, has_adapter(&sims[2], "org/tuned").await);

    assert_error(&gateway.post(CHAT, &request_for("broken")).await, 503, "adapter_unavailable");
    gateway.process.logged("No adapter is at /no/such/path").await;

    gateway.write_resources(&resources_with("/."));
    until("the new weights answer", async || {
        let response = gateway.post(CHAT, &tuned).await;
        let is_new = completion_text(&response) != completion_text(&first);
        let cached = &response.json()["usage"]["prompt_tokens_details"]["cached_tokens"];
        assert!(!is_new || cached == 0, "the old weights' blocks were used");
        is_new
    })
    .await;
    gateway.admin.settled().await;
}

#[tokio::test]
async fn managed_engines_load_a_new_adapter_without_a_restart() {
    let resources_with = |name: &str| {
        let profile = json!({"engine": "sim", "args": Vec::from_iter(FAST.split(' '))});
        managed("sim", json!({"delivery": "Relay", "adapters": [{"name": name, "source": "/"}], "profiles": [profile]}))
    };
    let gateway = Gateway::up(&resources_with("one"), &format!("agent: {{address: {}}}", own_address())).await;
    let before = gateway.settled("sim", 1).await;
    for response in join_all((0..8).map(async |_| gateway.post(CHAT, &request_for("one")).await)).await {
        completion_text(&response);
    }
    gateway.write_resources(&resources_with("two"));
    until("the new one is served", async || gateway.post(CHAT, &request_for("two")).await.status == 200).await;
    assert_error(&gateway.post(CHAT, &request_for("one")).await, 404, "model_not_found");
    assert_eq!(gateway.settled("sim", 2).await[0]["name"], before[0]["name"]);
}

#[tokio::test]
async fn access_and_billing_use_the_adapters_own_name() {
    let sim = Sim::start(&format!("{FAST} --enable-lora")).await;
    let spec = json!({"adapters": [{"name": "tuned", "source": "/"}], "price": {"input": 2, "output": 2}});
    let site = Site::start(&model("sim", &[sim.address], spec), "", 1).await;
    let base = site.key("a/a/a/base --models sim").await;
    let tuned = site.key("a/a/a/tuned --models tuned").await;
    let gateway = &site.gateways[0];
    assert_error(&gateway.chat(&base, &request_for("tuned")).await, 403, "model_not_allowed");
    assert_error(&gateway.chat(&tuned, &request_for("sim")).await, 403, "model_not_allowed");
    completion_text(&gateway.chat(&tuned, &request_for("tuned")).await);
    let record = gateway.picker.logged(r#""served_model":"tuned""#).await;
    assert_eq!((&record["model"], &record["cost_micros"]), (&json!("tuned"), &json!(2 * (103 + 8))));
}
