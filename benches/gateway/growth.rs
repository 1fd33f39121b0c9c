//! What ten times the streams, endpoints, keys or queue depth costs.

use std::{fs, net::SocketAddr, time::Duration};

use futures_util::future::join_all;
use http::Method;
use llmgw_testkit::{Mock, Site, mebibytes, model, tools};
use serde_json::json;

use crate::{
    loads::{self, CHAT},
    measure::{self, cpu_seconds, median, print_header},
    paths::{Delivery, Path},
    picks, tenancy,
};

const IDLE_FOR: Duration = Duration::from_secs(6);

/// The picker's growth for each delivery, with small (1 KB) and large (400 KB) prompts.
struct OpenStreamsMib {
    direct_small: f64,
    relay_small: f64,
    direct_large: f64,
    relay_large: f64,
}

struct PickerCost {
    /// For one request.
    cpu_us: f64,
    peak_mib: f64,
}

pub(crate) async fn run() {
    let instant = loads::engine("0s").await;
    let paced = loads::engine("50ms").await;
    let mut rows: Vec<String> = Vec::new();

    let sizes = [100, 1000];
    let samples = measure::interleaved("streams", &sizes, async |&streams| {
        let shares = loads::chunk_cpu(&Path::Llmgw(Delivery::Direct).start(paced.address).await, streams).await;
        shares.iter().sum::<f64>() * streams as f64 / 1000.0
    })
    .await;
    rows.push(row("Streams: CPU for one chunk of every stream, ms", sizes, &samples, |cost| *cost));

    let sizes = [200, 2000];
    let samples = measure::interleaved("open streams", &sizes, async |&streams| OpenStreamsMib {
        direct_small: stream_memory(Delivery::Direct, streams, 1000).await,
        relay_small: stream_memory(Delivery::Relay, streams, 1000).await,
        direct_large: stream_memory(Delivery::Direct, streams, 400_000).await,
        relay_large: stream_memory(Delivery::Relay, streams, 400_000).await,
    })
    .await;
    let name = |kind: &str| format!("Open streams, {kind} prompts: picker's growth, MiB");
    rows.push(row(&name("Direct, 1 KB"), sizes, &samples, |mib| mib.direct_small));
    rows.push(row(&name("Relay, 1 KB"), sizes, &samples, |mib| mib.relay_small));
    rows.push(row(&name("Direct, 400 KB"), sizes, &samples, |mib| mib.direct_large));
    rows.push(row(&name("Relay, 400 KB"), sizes, &samples, |mib| mib.relay_large));

    if let Some(recordings) = tools::data("engines") {
        let page = fs::read_to_string(recordings.join("vllm-0.32.0/metrics-load.txt")).unwrap();
        let sizes = [10, 100];
        let samples =
            measure::interleaved("scrapes", &sizes, async |&engines| idle_cpu_percent(&page, engines).await).await;
        rows.push(row("Endpoints: an idle picker, % of a core", sizes, &samples, |cost| *cost));
    }

    let sizes = [100, 1000];
    let samples =
        measure::interleaved("picks", &sizes, async |&replicas| median(picks::pick_times(replicas as u16, false)))
            .await;
    rows.push(row("Endpoints: a pick, µs", sizes, &samples, |cost| *cost));

    let sizes = [10_000, 100_000];
    let samples =
        measure::interleaved("keys", &sizes, async |&keys| with_keys(instant.address, keys as i64).await).await;
    rows.push(row("Keys: picker's CPU a request, µs", sizes, &samples, |cost| cost.cpu_us));
    rows.push(row("Keys: picker, MiB", sizes, &samples, |cost| cost.peak_mib));

    let sizes = [2000, 20_000];
    let samples = measure::interleaved("queues", &sizes, async |&depth| picks::queue_time(depth as u64) / 1000.0).await;
    rows.push(row("Queue depth: time to fill and empty the queue, ms", sizes, &samples, |cost| *cost));

    print_header("Growth (target: 10x)", &["Measure", "Smaller size", "Cost", "Larger size", "Cost", "Ratio"]);
    for row in &rows {
        println!("{row}");
    }
}

/// Formats a row that compares the median `cost` at two sizes. `samples` has the rounds of each size.
fn row<S>(name: &str, sizes: [usize; 2], samples: &[Vec<S>], cost: impl Fn(&S) -> f64) -> String {
    let [small_size, large_size] = sizes;
    let [small_rounds, large_rounds] = samples else { unreachable!() };
    let small = median(small_rounds.iter().map(&cost));
    let large = median(large_rounds.iter().map(&cost));
    format!("| {name} | {small_size} | {small:.1} | {large_size} | {large:.1} | {:.1}x |", large / small)
}

/// Returns how many MiB the picker grows by, from having served one request to holding `streams` open streams that have
/// each had a chunk. The streams open one by one.
pub(crate) async fn stream_memory(delivery: Delivery, streams: usize, prompt_bytes: usize) -> f64 {
    const EVENT: &str = "data: {\"choices\":[{\"delta\":{\"content\":\"word\"}}]}\n\n";
    let mock = Mock::start().await;
    let (path, ()) = tokio::join!(Path::Llmgw(delivery).start(mock.address), async { mock.receive().await.reply_ok() });
    let before = mebibytes(path.pids[1], "VmRSS");
    let headers = [("authorization", &*path.authorization)];
    let body = loads::body(prompt_bytes, 1000, true);
    let mut open = Vec::new();
    for _ in 0..streams {
        let engine = async {
            let stream = mock.receive().await.begin("text/event-stream");
            stream.send(EVENT);
            stream
        };
        let (response, stream) = tokio::join!(path.client.open(Method::POST, CHAT, &headers, body.clone()), engine);
        let mut response = response.unwrap();
        assert!(response.status == 200 && response.read_more().await.unwrap());
        open.push((response, stream));
    }
    mebibytes(path.pids[1], "VmRSS") - before
}

async fn idle_cpu_percent(page: &str, engines: usize) -> f64 {
    let mocks = join_all((0..engines).map(|_| Mock::start())).await;
    for mock in &mocks {
        *mock.metrics.lock() = page.into();
    }
    let site =
        Site::start(&model("sim", &Vec::from_iter(mocks.iter().map(|mock| mock.address)), json!({})), "", 1).await;
    let gateway = &site.gateways[0];
    tokio::time::sleep(Duration::from_secs(1)).await;
    let before = cpu_seconds(&[gateway.picker.id()]);
    tokio::time::sleep(IDLE_FOR).await;
    let used = cpu_seconds(&[gateway.picker.id()]) - before;
    assert_eq!(gateway.admin.metric("llmgw_endpoint_metrics_stale", &[]).await, 0.0);
    used / IDLE_FOR.as_secs_f64() * 100.0
}

/// Measures a picker that holds this many keys. Each request has a random key.
async fn with_keys(engine: SocketAddr, keys: i64) -> PickerCost {
    const CLIENTS: u64 = 32;
    const PER_CLIENT: u64 = 150;
    let site = Site::start(&model("sim", &[engine], json!({"each": {"maxConcurrency": loads::SLOTS}})), "", 1).await;
    tenancy::write_backup(&site, keys).await;
    site.ctl("restore backup").await;
    site.until_status(&tenancy::key(keys - 1), 200).await;
    let gateway = &site.gateways[0];
    let body = loads::body(1000, 1, false);
    let client = async |seed| {
        let mut rng = fastrand::Rng::with_seed(seed);
        for key in (0..PER_CLIENT).map(|_| tenancy::key(rng.i64(0..keys))) {
            assert_eq!(gateway.client.post(CHAT, &[("x-api-key", &key)], body.clone()).await.unwrap().status, 200);
        }
    };
    let picker = gateway.picker.id();
    let work = join_all((0..CLIENTS).map(client));
    let cpu_us = loads::cpu_per_item(&[picker], (CLIENTS * PER_CLIENT) as usize, work).await;
    PickerCost { cpu_us: cpu_us[0], peak_mib: mebibytes(picker, "VmHWM") }
}
