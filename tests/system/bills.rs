//! A team is billed for the work that an engine did for it, checked through Envoy and against a real engine.

use std::{io::Write, process::Command, time::Duration};

use flate2::{Compression, write::GzEncoder};
use futures_util::future::join_all;
use llmgw_testkit::{Process, Sim, Site, metric, model, own_address, tools, until};

use super::*;

const DELIVERIES: [&str; 2] = ["Direct", "Relay"];

fn gzip(text: &str) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::default());
    encoder.write_all(text.as_bytes()).unwrap();
    encoder.finish().unwrap()
}

fn billed(record: &Value) -> Value {
    ["status", "prompt_tokens", "completion_tokens"].iter().map(|field| record[field].clone()).collect()
}

/// One Model for each delivery mode, named after that mode.
fn both_deliveries(engine: std::net::SocketAddr, each: &Value) -> String {
    DELIVERIES
        .map(|delivery| model(&delivery.to_lowercase(), &[engine], json!({"delivery": delivery, "each": each})))
        .concat()
}

#[tokio::test]
async fn compressed_responses_are_billed_and_an_error_inside_a_200_is_not() {
    let mock = Mock::start().await;
    let gateway = Gateway::up(&both_deliveries(mock.address, &json!({})), "routing: {breakerFaults: 99}").await;
    let usage = r#"{"choices":[],"usage":{"prompt_tokens":7,"completion_tokens":2}}"#;
    let failure = r#"{"error": {"message": "upstream failed", "code": 502}}"#;
    let stream = format!("{TOKEN}data: {usage}\n\n{DONE}");
    for name in ["direct", "relay"] {
        let exchange = async |is_stream: bool, status, content_type, encoding, body: Vec<u8>| {
            let sent =
                open(&gateway.client, CHAT, &[], json!({"model": name, "stream": is_stream, "messages": "hello"}));
            mock.receive().await.reply_with(
                status,
                &[("content-type", content_type), ("content-encoding", encoding)],
                body,
            );
            let response = finish(sent).await;
            let record = billed(&gateway.record_of(&response).await);
            (response, record)
        };
        let (response, record) = exchange(false, 200, "application/json", "gzip", gzip(usage)).await;
        assert_eq!(
            (response.text().as_str(), response.header("content-encoding"), record),
            (usage, "", json!([200, 7, 2]))
        );

        let (response, record) = exchange(true, 200, EVENTS, "gzip", gzip(&stream)).await;
        assert_eq!(
            (response.text(), response.header("content-encoding"), record),
            ([TOKEN, DONE].concat(), "", json!([200, 7, 2]))
        );

        let (response, record) = exchange(true, 200, "text/plain", "identity", stream.clone().into()).await;
        assert!(response.header("content-type").starts_with(EVENTS) && record == json!([200, 7, 2]));

        for (status, encoding, body) in
            [(200, "identity", failure.into()), (200, "gzip", gzip(failure)), (502, "gzip", gzip(failure))]
        {
            let (response, record) = exchange(false, status, "application/json", encoding, body).await;
            assert_error(&response, 502, "engine_error");
            assert_eq!((&response.json()["error"]["message"], record), (&json!("upstream failed"), json!([502, 0, 0])));
        }
    }
}

#[tokio::test]
async fn a_request_without_a_response_is_billed_only_if_the_client_disconnected() {
    let dying = Sim::start("--model dying --die-after-tokens 0").await;
    let hung = Sim::start("--hang").await;
    let resources = model("dying", &[dying.address], json!({})) + &model("sim", &[hung.address], json!({}));
    let site = Site::start(&resources, "", 1).await;
    let key = site.key("a/a/a/k --daily-budget 1").await;
    let mut body = chat(5, true);
    body["model"] = "dying".into();
    assert_error(&site.gateways[0].chat(&key, &body).await, 503, "engine_unreachable");
    let leaving = open(&site.gateways[0].client, CHAT, &[("x-api-key", &key)], chat(5, true));
    hung.until_holding(1).await;
    leaving.abort();
    site.settled().await;
    let sums = site.items("usage --by model").await;
    assert_eq!([&sums[0]["cost"], &sums[1]["cost"]], ["0", "0.000004"]);
}

#[tokio::test]
async fn uncapped_responses_are_complete_under_a_large_budget_and_capped_under_a_small_one() {
    let sim = Sim::start(&format!("{FAST} --output-tokens 5000 --slots 32")).await;
    let site = Site::start(&model("sim", &[sim.address], json!({"each": {"maxConcurrency": 32}})), "", 1).await;
    let body = json!({"model": "sim", "messages": [{"role": "user", "content": "hello"}]});
    let send_twenty = async |key: String| join_all((0..20).map(|_| site.gateways[0].chat(&key, &body))).await;

    for response in send_twenty(site.key("a/ample/p/k --daily-budget 100").await).await {
        assert_eq!(
            (&response.json()["usage"]["completion_tokens"], response.header("x-llmgw-max-tokens")),
            (&json!(5000), "")
        );
    }
    for response in send_twenty(site.key("a/tight/p/k --daily-budget 0.008").await).await {
        assert_eq!(
            response.json()["usage"]["completion_tokens"].to_string(),
            response.header("x-llmgw-max-tokens"),
            "{}",
            response.text()
        );
    }
    site.settled().await;
    let spent: f64 = site.items("usage a/tight").await[0]["cost"].as_str().unwrap().parse().unwrap();
    assert!((0.004..=0.008).contains(&spent), "{spent}");
}

/// A real llama.cpp server behind a gateway.
struct LlamaCpp {
    client: Client,
    gateway: Gateway,
    _process: Process,
}

impl LlamaCpp {
    async fn start() -> Self {
        let host = own_address();
        let flags = format!("--host {host} --port 18003 --ctx-size 4096 --parallel 4 --threads 1 --metrics -m");
        let mut command = Command::new(tools::path("llama/bin/llama-server"));
        let process = Process::spawn(command.args(flags.split(' ')).arg(tools::path("smol.gguf")));
        let address = format!("{host}:18003").parse().unwrap();
        let client = Client::new(address);
        until("it has loaded", async || client.get("/health").await.is_ok_and(|response| response.status == 200)).await;
        let resources = both_deliveries(address, &json!({"engine": "llamacpp", "maxConcurrency": 4}));
        Self { client, gateway: Gateway::up(&resources, "").await, _process: process }
    }

    async fn counter(&self, name: &str) -> u64 {
        metric(&self.client.get("/metrics").await.unwrap().text(), &format!("llamacpp:{name}"), &[]) as u64
    }

    /// Waits until the engine is idle, and returns its counts of uncached prompt tokens and of output tokens.
    async fn counters(&self) -> [u64; 2] {
        until("it is idle", async || self.counter("requests_processing").await == 0).await;
        [self.counter("prompt_tokens_total").await, self.counter("tokens_predicted_total").await]
    }

    async fn assert_finished_requests_match_the_counters(&self, name: &str) {
        let turns = json!([{"role": "user", "content": "Count."}]);
        let prompts = json!(["One two", "The river runs past the mill and", "A"]);
        for (path, mut body) in [
            (CHAT, json!({"messages": turns})),
            (CHAT, json!({"messages": turns, "n": 3})),
            ("/v1/completions", json!({"prompt": prompts})),
            ("/v1/messages", json!({"messages": turns})),
            ("/v1/responses", json!({"input": "Count.", "max_output_tokens": 3})),
        ] {
            for is_stream in [false, true] {
                body["model"] = name.into();
                body["stream"] = is_stream.into();
                body["max_tokens"] = 3.into();
                let before = self.counters().await;
                let response = self.gateway.post(path, &body).await;
                let record = self.gateway.record_of(&response).await;
                let after = self.counters().await;
                let count = |field: &str| record[field].as_u64().unwrap_or(0);
                let charged = [count("prompt_tokens") - count("cached_tokens"), count("completion_tokens")];
                assert_eq!(charged, [after[0] - before[0], after[1] - before[1]], "{body}: {}", response.text());
                assert_eq!(record["estimated"], false);
                if !is_stream && (body["n"] == 3 || body["prompt"].is_array()) {
                    assert_eq!(response.json()["choices"].as_array().unwrap().len(), 3);
                }
            }
        }
    }

    async fn assert_cancelled_stream_is_billed_for_tokens_sent(&self) {
        let body = json!({"model": "direct", "prompt": "Once upon a time", "stream": true, "ignore_eos": true, "temperature": 0});
        let mut response = open(&self.gateway.client, "/v1/completions", &[], body).await.unwrap();
        while response.text().matches("\n\n").count() < 60 {
            assert!(response.read_more().await.unwrap());
        }
        let id = response.header("x-request-id").to_owned();
        let received = response.text();
        drop(response);
        assert!(!received.contains("timings"), "{received}");
        let record = self.gateway.process.logged(&id).await;
        let sent = received.matches("\n\n").count() as u64;
        let charged = record["completion_tokens"].as_u64().unwrap();
        assert!((sent..=sent + sent / 50).contains(&charged) && record["prompt_tokens"] == 4, "{sent}: {record}");
    }

    async fn assert_cancelled_non_streaming_request_is_estimated(&self) {
        self.counters().await;
        let before = self.counter("n_decode_total").await;
        let body = json!({"model": "relay", "prompt": "Once upon a time", "ignore_eos": true});
        let request = open(&self.gateway.client, "/v1/completions", &[], body);
        until("it has generated enough", async || {
            tokio::time::sleep(Duration::from_millis(100)).await;
            self.counter("n_decode_total").await >= before + 80
        })
        .await;
        let generated = self.counter("n_decode_total").await - before;
        request.abort();
        let record = self.gateway.process.logged(r#""code":"client_gone","model":"relay""#).await;
        let error = record["completion_tokens"].as_f64().unwrap() / generated as f64 - 1.0;
        assert!(error.abs() <= 0.25 && record["estimated"] == true, "{generated}: {record}");

        // llama.cpp notices that a non-streaming client has disconnected only after a second without other responses.
        until("it has noticed that its caller left", async || {
            tokio::time::sleep(Duration::from_millis(1500)).await;
            self.counter("requests_processing").await == 0
        })
        .await;
    }
}

#[tokio::test]
async fn bills_match_the_counters_of_llama_cpp() {
    if !tools::are_installed(&["llama", "model"]) {
        return;
    }
    let engine = LlamaCpp::start().await;
    engine.assert_cancelled_non_streaming_request_is_estimated().await;
    for name in ["direct", "relay"] {
        engine.assert_finished_requests_match_the_counters(name).await;
    }
    engine.assert_cancelled_stream_is_billed_for_tokens_sent().await;
}
