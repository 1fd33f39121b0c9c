//! Exporting prompts and completions as OpenTelemetry events.

use llmgw_testkit::{ConsoleClient, Mock, Sim, Site, model};
use opentelemetry_proto::tonic::{
    collector::{logs::v1::ExportLogsServiceRequest, trace::v1::ExportTraceServiceRequest},
    common::v1::{KeyValue, any_value},
};
use prost::Message;
use serde_json::{Value, json};

use crate::{FAST, chat};

const EVENT: &str = "gen_ai.client.inference.operation.details";

fn text_of<'a>(attributes: &'a [KeyValue], name: &str) -> &'a str {
    let found = attributes.iter().find(|attribute| attribute.key == name);
    match found.and_then(|attribute| attribute.value.as_ref()?.value.as_ref()) {
        Some(any_value::Value::StringValue(text)) => text,
        other => panic!("{name} is {other:?}"),
    }
}

#[tokio::test]
async fn only_teams_that_opt_in_are_exported_and_a_hung_collector_blocks_no_request() {
    let sim = Sim::start(FAST).await;
    let collector = Mock::start().await;
    let authorization = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&authorization, "Basic cGs6c2s=\n").unwrap();
    let url = |signal| format!("http://{}/v1/{signal}", collector.address);
    let exports = json!({
        "spans": {"url": url("traces"), "authorizationFile": authorization.path(), "maxHeldBytes": "64KiB"},
        "logs": {"url": url("logs")},
    });
    let settings = format!("console: {{enabled: true}}\ncontentExports: {exports}");
    let site = Site::start(&model("sim", &[sim.address], json!({})), &settings, 1).await;
    let gateway = &site.gateways[0];
    assert!(site.ctl_error("teams create -p acme/a --export-to absent").await.contains("not one of logs, spans"));
    site.ctl("teams create -p acme/a --export-to spans").await;
    site.ctl("teams create -p acme/b --export-to logs").await;
    let as_spans = site.key("acme/a/p/k").await;
    let as_logs = site.key("acme/b/p/k").await;
    let private = site.key("acme/c/p/k").await;
    let password = site.ctl("accounts create member@example.com --team acme/a").await;
    let member = ConsoleClient::logged_in(&gateway.client, "member@example.com", &password).await;
    for page in ["/console/keys", "/chat"] {
        assert!(member.page(page).await.contains("answers of the team acme/a are exported"), "{page}");
    }

    assert_eq!(gateway.chat(&private, &chat(2, false)).await.header("x-llmgw-exported-to"), "");
    let response = gateway.chat(&as_spans, &chat(5, true)).await;
    assert_eq!(response.header("x-llmgw-exported-to"), "spans");
    let pending_export = collector.receive().await;
    assert_eq!(pending_export.headers["authorization"], "Basic cGs6c2s=");
    let traces = ExportTraceServiceRequest::decode(pending_export.body.clone()).unwrap();
    let [span] = &traces.resource_spans[0].scope_spans[0].spans[..] else { panic!("{traces:?}") };
    assert_eq!((text_of(&span.attributes, "llmgw.team"), &*span.events[0].name), ("acme/a", EVENT));
    let [prompt, output] = ["gen_ai.input.messages", "gen_ai.output.messages"]
        .map(|name| serde_json::from_str::<Value>(text_of(&span.events[0].attributes, name)).unwrap());
    assert_eq!(prompt, json!([{"role": "user", "parts": [{"type": "text", "content": "hello there"}]}]));
    let events = response.events();
    let sent = String::from_iter(events.iter().filter_map(|event| event["choices"][0]["delta"]["content"].as_str()));
    assert!(!sent.is_empty() && output[0]["parts"][0]["content"] == sent, "{output}");

    for _ in 0..20 {
        assert_eq!(gateway.chat(&as_spans, &chat(1, false)).await.status, 200);
    }
    assert!(gateway.admin.metric("llmgw_content_exports_total", &["spans", "queue_full"]).await > 0.0);
    gateway.chat(&as_logs, &chat(1, false)).await;
    let logs = ExportLogsServiceRequest::decode(collector.receive().await.body).unwrap();
    let record = &logs.resource_logs[0].scope_logs[0].log_records[0];
    assert_eq!((text_of(&record.attributes, "llmgw.key"), &*record.event_name), ("acme/b/p/k", EVENT));
    assert!(format!("{record:?}").contains("hello there"));
    pending_export.reply_ok();
    gateway.admin.until_metric("llmgw_content_exports_total", &["spans", "exported"], 1.0).await;
}
