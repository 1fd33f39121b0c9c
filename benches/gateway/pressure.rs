//! Crowds of clients at and beyond each limit, against a gateway under a memory cap. A bystander's stream must survive.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use bytes::Bytes;
use futures_util::{FutureExt, future::join_all};
use http::Method;
use llmgw_testkit::{Mock, PATIENCE, Site, mebibytes, model, until};
use serde_json::json;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use crate::{
    loads::{self, CHAT},
    measure::print_header,
    memory_cap::MemoryCap,
};

/// For Envoy and the picker together.
const CAP_MIB: u64 = 1536;
/// Sized for that cap, as the manual advises. The others have their defaults.
const SETTINGS: &str = "limits: {maxEnvoyBytes: 768MiB, maxQueuedBytes: 256MiB}\nrelay: {maxTotalBytes: 256MiB}\n\
                        admission: {queueTtl: 5s}\n";
const OPEN: &str = "llmgw_requests_open";
const MIB: usize = 1 << 20;

#[derive(Clone, Copy)]
enum Habit {
    /// Sends its request, and reads the answer.
    Plain,
    /// Sends a byte of its request each second, after so many at once.
    Trickles(usize),
    /// Reads nothing until the picker has let go of every request.
    Deaf,
}

struct Crowd {
    name: &'static str,
    clients: usize,
    habit: Habit,
    /// Further header lines.
    headers: String,
    body: String,
    key_limits: &'static str,
    /// One at least must end so, and none in a way that is not listed.
    endings: &'static [&'static str],
}

fn crowds() -> Vec<Crowd> {
    let crowd = |name, clients, body: String, endings| Crowd {
        name,
        clients,
        habit: Habit::Plain,
        headers: String::new(),
        body,
        key_limits: "",
        endings,
    };
    let asking = |model: &str, rest: String| format!(r#"{{"model":"{model}",{rest}}}"#);
    let sized = |model, bytes| asking(model, format!(r#""prompt":"{}""#, "x".repeat(bytes)));
    let streamed = |model| asking(model, r#""stream":true"#.into());
    let fields = Vec::from_iter((0..300).map(|number| format!(r#""f{number}":0"#))).join(",");
    const OVERLOADED: &[&str] = &["gateway_overloaded", "200", "closed"];
    vec![
        crowd("33 MiB bodies", 100, sized("quick", 33 * MIB), &["request_too_large", "closed"]),
        crowd("31 MiB bodies at once", 100, sized("quick", 31 * MIB), OVERLOADED),
        crowd("4 MiB bodies, one every 10 ms, that the engine holds", 600, sized("slow", 4 * MIB), OVERLOADED),
        crowd(
            "4 MiB of nested lists",
            50,
            asking("quick", format!(r#""prompt":{}"#, "[".repeat(4 * MIB))),
            &["invalid_json"],
        ),
        crowd("300 fields", 1000, asking("quick", fields), &["invalid_request"]),
        crowd("30 MiB of token ids", 8, asking("quick", format!(r#""prompt":[{}1]"#, "1,".repeat(15 * MIB))), &["200"]),
        Crowd {
            headers: format!("x: {}\r\n", "x".repeat(62_000)),
            ..crowd("62 KB of headers", 2000, sized("quick", 1), &["headers_too_large"])
        },
        Crowd {
            headers: "x: y\r\n".repeat(300),
            ..crowd("300 headers", 2000, sized("quick", 1), &["headers_too_large"])
        },
        Crowd {
            key_limits: "--rpm 100",
            ..crowd("50 times a key's `rpm`", 5000, sized("quick", 1), &["request_rate_exceeded", "200"])
        },
        crowd(
            "more than the queue holds",
            5000,
            sized("narrow", 1000),
            &["queue_full", "queue_timeout", "displaced", "200"],
        ),
        Crowd {
            habit: Habit::Trickles(20),
            ..crowd("headers a byte at a time", 5000, sized("quick", 1), &["upload_timeout", "closed"])
        },
        Crowd {
            habit: Habit::Trickles(30_000),
            ..crowd("bodies a byte at a time", 5000, sized("quick", 40_000), &["upload_timeout", "closed"])
        },
        Crowd {
            habit: Habit::Deaf,
            ..crowd("never read a 100 MB stream, Direct", 400, streamed("loud"), &["cut", "gateway_overloaded"])
        },
        Crowd {
            habit: Habit::Deaf,
            ..crowd("never read a 100 MB stream, Relay", 400, streamed("relayed"), &["cut", "gateway_overloaded"])
        },
    ]
}

pub(crate) async fn run() {
    let Some(cap) = MemoryCap::new(CAP_MIB) else {
        return eprintln!("\n*** SKIPPED pressure: it needs the right to make a memory cgroup ***\n");
    };
    let columns = ["Clients", "Who send", "End", "Slowest, s", "Envoy, peak MiB", "Picker, peak MiB"];
    print_header(&format!("Under a cap of {CAP_MIB} MiB"), &columns);
    let only = std::env::var("CROWD").unwrap_or_default();
    for crowd in crowds().into_iter().filter(|crowd| crowd.name.contains(&only)) {
        let (mock, (steady, _engine)) = (Mock::start().await, loads::engine("100ms").await);
        let of = |name, slots: u32, delivery| {
            model(name, &[mock.address], json!({"delivery": delivery, "each": {"maxConcurrency": slots}}))
        };
        let models = [("quick", 8192), ("slow", 8192), ("narrow", 1), ("loud", 8192)]
            .map(|(name, slots)| of(name, slots, "Direct"));
        let models = models.concat() + &of("relayed", 8192, "Relay") + &model("sim", &[steady], json!({}));
        let timeouts = match crowd.habit {
            Habit::Plain => "",
            Habit::Trickles(_) => "timeouts: {upload: 5s}",
            Habit::Deaf => "timeouts: {idle: 5s}",
        };
        let site = Site::start(&models, &(SETTINGS.to_owned() + timeouts), 1).await;
        let (door, own_key) = (&site.doors[0], site.key("bystanders/t/p/k").await);
        let (ids, key) =
            ([door.envoy.id(), door.picker.id()], site.key(&format!("crowd/t/p/k {}", crowd.key_limits)).await);
        ids.into_iter().for_each(|id| cap.add(id));
        let headers = [("x-api-key", &*own_key)];
        let mut bystander =
            door.client.open(Method::POST, CHAT, &headers, loads::body(1, 100_000, true)).await.unwrap();

        let Crowd { headers, body, .. } = &crowd;
        let head = format!("POST {CHAT} HTTP/1.1\r\nhost: a\r\nconnection: close\r\nx-api-key: {key}\r\n{headers}");
        let request = format!("{head}content-length: {}\r\n\r\n{body}", body.len());
        let gap = Duration::from_millis(if crowd.name.contains("every 10 ms") { 10 } else { 0 });
        let let_go = async {
            if let Habit::Deaf = crowd.habit {
                until("the crowd has come", async || door.admin.metric(OPEN, &[]).await > 1.0).await;
                door.admin.until_metric(OPEN, &[], 1.0).await;
            }
        }
        .shared();
        let client = async |number: usize| {
            tokio::time::sleep(gap * number as u32).await;
            let (began, stream) = (Instant::now(), TcpStream::connect(door.address).await.unwrap());
            let ending =
                tokio::time::timeout(PATIENCE, behave(stream, request.as_bytes(), crowd.habit, let_go.clone())).await;
            (ending.unwrap_or("hung".into()), began.elapsed())
        };
        let ended = tokio::select! {
            ended = join_all((0..crowd.clients).map(client)) => ended,
            () = answer(&mock) => panic!("the engine had more requests than were sent"),
        };

        let mut endings = BTreeMap::<&str, usize>::new();
        ended.iter().for_each(|(ending, _)| *endings.entry(ending).or_default() += 1);
        let told = Vec::from_iter(endings.iter().map(|(ending, count)| format!("{count} {ending}"))).join(", ");
        let (slowest, [envoy, picker]) =
            (ended.iter().map(|(_, took)| *took).max().unwrap(), ids.map(|id| mebibytes(id, "VmHWM")));
        println!(
            "| {} | {} | {told} | {:.1} | {envoy:.0} | {picker:.0} |",
            crowd.clients,
            crowd.name,
            slowest.as_secs_f64()
        );
        assert!(endings.contains_key(crowd.endings[0]) && endings.keys().all(|ending| crowd.endings.contains(ending)));
        door.admin.until_metric(OPEN, &[], 1.0).await;
        assert!(bystander.read_more().await.unwrap() && !bystander.text().contains("error"));
        until("the gateway serves", async || door.get(&own_key, "/me").await.status == 200).await;
    }
}

/// As the model's name says.
async fn answer(mock: &Mock) {
    let event =
        Bytes::from(format!("data: {{\"choices\":[{{\"delta\":{{\"content\":\"{}\"}}}}]}}\n\n", "x".repeat(50_000)));
    for _ in 0..100_000 {
        let (mut received, event) = (mock.receive().await, event.clone());
        let start = String::from_utf8_lossy(&std::mem::take(&mut received.body)[..20]).into_owned();
        tokio::spawn(async move {
            if start.contains("loud") || start.contains("relayed") {
                let stream = received.begin("text/event-stream");
                return (0..2000).for_each(|_| stream.send(event.clone()));
            }
            tokio::time::sleep(Duration::from_secs(if start.contains("quick") { 0 } else { 8 })).await;
            received.reply_ok();
        });
    }
}

/// The error's code, `200`, `cut` for a stream that was not finished, or `closed` if no answer came.
async fn behave(mut stream: TcpStream, request: &[u8], habit: Habit, may_read: impl Future) -> String {
    let (mut reader, mut writer) = stream.split();
    let write = async {
        let at_once = if let Habit::Trickles(bytes) = habit { bytes } else { request.len() };
        let _ = writer.write_all(&request[..at_once]).await;
        for byte in &request[at_once..] {
            tokio::time::sleep(Duration::from_secs(1)).await;
            let _ = writer.write_u8(*byte).await;
        }
        std::future::pending().await
    };
    let mut start = Vec::new();
    let read = async {
        may_read.await;
        let _ = (&mut reader).take(4096).read_to_end(&mut start).await;
        tokio::io::copy(&mut reader, &mut tokio::io::sink()).await.unwrap_or(0)
    };
    let rest = tokio::select! {
        rest = read => rest,
        never = write => never,
    };
    let start = String::from_utf8_lossy(&start);
    match (start.split_once(r#""code":""#).and_then(|(_, code)| code.split('"').next()), habit) {
        (Some(code), _) => code,
        (None, Habit::Deaf) if start.starts_with("HTTP/1.1 200") && rest < 99_000_000 => "cut",
        (None, _) => start.get(9..12).unwrap_or("closed"),
    }
    .into()
}
