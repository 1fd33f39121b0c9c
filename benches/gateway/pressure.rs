//! Crowds of clients at and beyond each limit, against a gateway under a memory cap. A bystander's stream must survive.

use std::{
    collections::BTreeMap,
    net::SocketAddr,
    time::{Duration, Instant},
};

use bytes::Bytes;
use futures_util::{FutureExt, future::join_all};
use http::Method;
use llmgw_testkit::{Client, Mock, Site, WAIT_TIMEOUT, mebibytes, model, until};
use serde_json::json;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use crate::{
    loads::{self, CHAT},
    measure::print_header,
    memory_cap::MemoryCap,
    pressure_scenarios::{self, ClientBehaviour, Scenario},
};

/// For Envoy and the picker together.
const CAP_MIB: u64 = 1536;
/// Sized for that cap, as the manual advises. The others have their defaults.
const LIMITS: &str = "maxEnvoyBytes: 768MiB, maxQueuedBytes: 256MiB";
const SETTINGS: &str = "relay: {maxTotalBytes: 256MiB}\nadmission: {queueTtl: 5s}";
/// How much of the start and the end of a response is kept, to look for an error.
const KEPT_BYTES: usize = 4096;
const OPEN: &str = "llmgw_requests_open";

struct ClientResult {
    outcome: String,
    took: Duration,
}

pub(crate) async fn run() {
    let Some(cap) = MemoryCap::new(CAP_MIB) else {
        return eprintln!("\n*** SKIPPED pressure: it needs the right to make a memory cgroup ***\n");
    };
    let columns = ["Clients", "What they send", "Outcome", "Slowest, s", "Envoy, peak MiB", "Picker, peak MiB"];
    print_header(&format!("Under a cap of {CAP_MIB} MiB"), &columns);
    let only = std::env::var("CROWD").unwrap_or_default();
    for scenario in pressure_scenarios::all().into_iter().filter(|scenario| scenario.name.contains(&only)) {
        let mock = Mock::start().await;
        let steady = loads::engine("100ms").await;
        let site = start_site(&scenario, mock.address, steady.address).await;
        let gateway = &site.gateways[0];
        let bystander_key = site.key("bystanders/t/p/k").await;
        let pids = [gateway.envoy.id(), gateway.picker.id()];
        let key = site.key(&format!("crowd/t/p/k {}", scenario.key_limits)).await;
        for id in pids {
            cap.add(id);
        }
        let headers = [("x-api-key", &*bystander_key)];
        let mut bystander =
            gateway.client.open(Method::POST, CHAT, &headers, loads::body(1, 100_000, true)).await.unwrap();

        let request = raw_request(&scenario, &key);
        let http2_client = Client::http2(gateway.address);
        let body = Bytes::from(scenario.body.clone());
        // Clients that never read wait until the picker has ended every request but the bystander's.
        let may_read = async {
            if let ClientBehaviour::NeverReads = scenario.behaviour {
                until("the crowd has come", async || gateway.admin.metric(OPEN, &[]).await > 1.0).await;
                gateway.admin.until_metric(OPEN, &[], 1.0).await;
            }
        }
        .shared();
        let client = async |number: usize| {
            tokio::time::sleep(scenario.gap * number as u32).await;
            let exchange = async {
                if let ClientBehaviour::Multiplexed = scenario.behaviour {
                    let response = http2_client.post(CHAT, &[("x-api-key", &key)], body.clone()).await;
                    return response.map_or("closed".into(), |response| {
                        error_code_in(&response.text()).map_or(response.status.to_string(), Into::into)
                    });
                }
                let stream = TcpStream::connect(gateway.address).await.unwrap();
                exchange_over_tcp(stream, request.as_bytes(), scenario.behaviour, may_read.clone()).await
            };
            let began = Instant::now();
            let outcome = tokio::time::timeout(WAIT_TIMEOUT, exchange).await.unwrap_or("hung".into());
            ClientResult { outcome, took: began.elapsed() }
        };
        let results = tokio::select! {
            results = join_all((0..scenario.clients).map(client)) => results,
            () = run_mock_engine(&mock) => panic!("the engine had more requests than were sent"),
            () = async { while bystander.read_more().await.unwrap() {} } => panic!("the bystander's stream ended"),
        };

        report_and_check(&scenario, &results, pids);
        gateway.admin.until_metric(OPEN, &[], 1.0).await;
        assert!(bystander.read_more().await.unwrap() && !bystander.text().contains("error"));
        until("the gateway serves", async || gateway.get(&bystander_key, "/me").await.status == 200).await;
    }
}

/// Starts a gateway with the crowd's models on `mock`, and the bystander's model on `steady`.
async fn start_site(scenario: &Scenario, mock: SocketAddr, steady: SocketAddr) -> Site {
    let mock_model = |name, slots: u32, delivery| {
        model(name, &[mock], json!({"delivery": delivery, "each": {"maxConcurrency": slots}}))
    };
    let models = [("quick", 8192), ("slow", 8192), ("narrow", 1), ("loud", 8192), ("endless", 8192)]
        .map(|(name, slots)| mock_model(name, slots, "Direct"));
    let models = models.concat() + &mock_model("relayed", 8192, "Relay") + &model("sim", &[steady], json!({}));
    let timeouts = match scenario.behaviour {
        ClientBehaviour::Plain | ClientBehaviour::Chunked | ClientBehaviour::Multiplexed => "",
        ClientBehaviour::Trickles(_) => "timeouts: {upload: 5s}",
        ClientBehaviour::NeverReads => "timeouts: {idle: 5s}",
    };
    Site::start(&models, &format!("limits: {{{LIMITS}, {}}}\n{SETTINGS}\n{timeouts}", scenario.limits), 1).await
}

/// Returns the scenario's request as HTTP/1.1 text.
fn raw_request(scenario: &Scenario, key: &str) -> String {
    let Scenario { headers, body, .. } = scenario;
    let head = format!("POST {CHAT} HTTP/1.1\r\nhost: a\r\nconnection: close\r\nx-api-key: {key}\r\n{headers}");
    match scenario.behaviour {
        ClientBehaviour::Chunked => {
            format!("{head}transfer-encoding: chunked\r\n\r\n{:x}\r\n{body}\r\n0\r\n\r\n", body.len())
        }
        _ => format!("{head}content-length: {}\r\n\r\n{body}", body.len()),
    }
}

/// Prints the scenario's row, and asserts that its outcomes are allowed. `pids` are Envoy's and the picker's.
fn report_and_check(scenario: &Scenario, results: &[ClientResult], pids: [u32; 2]) {
    let mut outcomes = BTreeMap::<&str, usize>::new();
    for result in results {
        *outcomes.entry(&result.outcome).or_default() += 1;
    }
    let summary = Vec::from_iter(outcomes.iter().map(|(outcome, count)| format!("{count} {outcome}"))).join(", ");
    let slowest = results.iter().map(|result| result.took).max().unwrap();
    let [envoy, picker] = pids.map(|id| mebibytes(id, "VmHWM"));
    println!(
        "| {} | {} | {summary} | {:.1} | {envoy:.0} | {picker:.0} |",
        scenario.clients,
        scenario.name,
        slowest.as_secs_f64()
    );
    assert!(outcomes.contains_key(scenario.outcomes[0]));
    assert!(outcomes.keys().all(|outcome| scenario.outcomes.contains(outcome)));
}

/// Plays the engine. The model's name in each request chooses how it responds.
async fn run_mock_engine(mock: &Mock) {
    let event =
        Bytes::from(format!("data: {{\"choices\":[{{\"delta\":{{\"content\":\"{}\"}}}}]}}\n\n", "x".repeat(50_000)));
    for _ in 0..100_000 {
        let mut received = mock.receive().await;
        let event = event.clone();
        let start = String::from_utf8_lossy(&std::mem::take(&mut received.body)[..20]).into_owned();
        tokio::spawn(async move {
            if start.contains("endless") {
                let stream = received.begin("text/event-stream");
                for _ in 0..400 {
                    stream.send(event.slice(..event.len() - 2));
                }
                return;
            }
            if start.contains("loud") || start.contains("relayed") {
                let stream = received.begin("text/event-stream");
                for _ in 0..2000 {
                    stream.send(event.clone());
                }
                return;
            }
            tokio::time::sleep(Duration::from_secs(if start.contains("quick") { 0 } else { 8 })).await;
            received.reply_ok();
        });
    }
}

/// Sends one request and returns its outcome: the error's code, `200`, `cut` for a stream that was not finished, or
/// `closed` if no response came.
async fn exchange_over_tcp(
    mut stream: TcpStream,
    request: &[u8],
    behaviour: ClientBehaviour,
    may_read: impl Future,
) -> String {
    let (mut reader, mut writer) = stream.split();
    let write = async {
        let at_once = if let ClientBehaviour::Trickles(bytes) = behaviour { bytes } else { request.len() };
        let _ = writer.write_all(&request[..at_once]).await;
        for byte in &request[at_once..] {
            tokio::time::sleep(Duration::from_secs(1)).await;
            let _ = writer.write_u8(*byte).await;
        }
        std::future::pending().await
    };
    let mut start = Vec::new();
    let mut end = Vec::new();
    let read = async {
        may_read.await;
        let _ = (&mut reader).take(KEPT_BYTES as u64).read_to_end(&mut start).await;
        let mut rest = 0;
        while let Ok(count @ 1..) = (&mut reader).take(64 << 10).read_to_end(&mut end).await {
            end.drain(..end.len().saturating_sub(KEPT_BYTES));
            rest += count;
        }
        rest
    };
    let rest = tokio::select! {
        rest = read => rest,
        never = write => never,
    };
    let start = String::from_utf8_lossy(&start);
    let end = String::from_utf8_lossy(&end);
    match (error_code_in(&start), behaviour) {
        (Some(code), _) => code,
        (None, ClientBehaviour::NeverReads) if start.starts_with("HTTP/1.1 200") && rest < 99_000_000 => "cut",
        (None, _) => error_code_in(&end).or(start.get(9..12)).unwrap_or("closed"),
    }
    .into()
}

fn error_code_in(text: &str) -> Option<&str> {
    text.split_once(r#""code":""#)?.1.split('"').next()
}
