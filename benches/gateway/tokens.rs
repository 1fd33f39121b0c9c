//! What a JWT costs beside a key, and what a flood of bad tokens does to other callers.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::{Duration, Instant},
};

use llmgw_testkit::{Client, SigningKey, Site, TokenIssuer};
use serde_json::{Value, json};
use tokio::task::JoinSet;

use crate::measure::{cpu_seconds, median, print_header, quantile};

const RULES: usize = 1000;
const ROUNDS: usize = 5;
const FLOOD_CLIENTS: usize = 64;
/// Requests a second from all clients. The rate is fixed, so that each kind of flood gives Envoy the same work.
const FLOOD_RATE: u32 = 2000;

/// The claims of a pod's projected token. `padding` makes up for the RSA signature that such a token has.
fn claims(account: usize, serial: usize) -> Value {
    let uid = format!("{serial:036}");
    json!({
        "sub": format!("system:serviceaccount:apps:a{account}"),
        "jti": uid,
        "kubernetes.io": {
            "namespace": "apps",
            "node": {"name": "node-1", "uid": uid},
            "pod": {"name": "frontend-5d8f7c9b6-abcde", "uid": uid},
            "serviceaccount": {"name": format!("a{account}"), "uid": uid},
        },
        "padding": "x".repeat(220),
    })
}

/// A gateway that accepts one key, and the tokens of one issuer.
struct Fixture {
    site: Site,
    issuer: TokenIssuer,
    signer: SigningKey,
    key: String,
    serial: AtomicUsize,
}

impl Fixture {
    async fn start() -> Self {
        let signer = SigningKey::new("a");
        let issuer = TokenIssuer::start(&signer).await;
        let account = |number| json!({"namespace": "apps", "name": format!("a{number}")});
        let project = json!({"name": "p", "serviceAccounts": Value::from_iter((0..RULES).map(account))});
        let team = llmgw_testkit::resource("Team", "t", json!({"org": "o", "projects": [project]}));
        let auth = json!({"enabled": true, "issuers": {"kubernetes": {"url": issuer.url}}});
        let site = Site::start(&team, &format!("auth: {auth}"), 1).await;
        site.until_status(&signer.sign(&issuer.url, claims(0, 0)), 200).await;
        let key = site.key("o/t/p/k").await;
        Self { site, issuer, signer, key, serial: AtomicUsize::new(1) }
    }

    fn new_token(&self, signer: &SigningKey, account: usize) -> String {
        signer.sign(&self.issuer.url, claims(account, self.serial.fetch_add(1, Ordering::Relaxed)))
    }
}

/// Times one request in microseconds. The picker serves this route itself, so no engine's time hides the difference.
async fn time(client: &Client, credential: &str, status: u16) -> f64 {
    let client = client.clone().with_key(credential);
    let began = Instant::now();
    assert_eq!(client.get("/v1/models").await.unwrap().status, status);
    began.elapsed().as_secs_f64() * 1e6
}

pub(crate) async fn run() {
    let fixture = Fixture::start().await;
    known_token(&fixture).await;
    floods(&fixture).await;
}

/// Compares a key with tokens. The key and the known token alternate, request by request.
async fn known_token(fixture: &Fixture) {
    let client = &fixture.site.gateways[0].client;
    let token = fixture.new_token(&fixture.signer, 0);
    let mut with_key = Vec::new();
    let mut with_token = Vec::new();
    let mut with_new = Vec::new();
    for _ in 0..50_000 {
        with_key.push(time(client, &fixture.key, 200).await);
        with_token.push(time(client, &token, 200).await);
    }
    for _ in 0..2000 {
        with_new.push(time(client, &fixture.new_token(&fixture.signer, 0), 200).await);
    }
    let title = format!("One request through Envoy, with {RULES} rules and a token of {} bytes", token.len());
    print_header(&title, &["Credential", "Median, µs", "More than a key"]);
    let base = median(with_key.clone());
    for (name, times) in [("a key", with_key), ("a known token", with_token), ("a new token", with_new)] {
        let median_us = median(times);
        println!("| {name} | {median_us:.1} | {:.1} |", median_us - base);
    }
}

async fn floods(fixture: &Fixture) {
    let forger = SigningKey::new("a");
    let forged = Vec::from_iter((0..5000).map(|_| fixture.new_token(&forger, 1)));
    let unknown_keys = Vec::from_iter(forged.iter().map(|token| format!("sk-llmgw-{}", token.replace('.', "_"))));
    let floods = [("none", Vec::new()), ("wrong keys", unknown_keys), ("forged tokens", forged)];
    let floods = floods.map(|(name, credentials)| (name, Arc::new(credentials)));
    let mut results = floods.each_ref().map(|_| FloodResult::default());
    for _ in 0..ROUNDS {
        for ((_, credentials), result) in floods.iter().zip(&mut results) {
            measure_beside(fixture, credentials, result).await;
        }
    }
    print_header(
        &format!("Other callers beside {FLOOD_RATE} bad requests a second, as the median and the p99 in µs"),
        &["Flood", "Refused a second", "Picker's cores", "A key", "A known token", "A new token"],
    );
    for ((name, _), result) in floods.iter().zip(results) {
        let times = result.times.map(|times| format!("{:.0}, {:.0}", median(times.clone()), quantile(times, 0.99)));
        let [rate, cores] = [result.refused as f64, result.picker_cpu].map(|sum| sum / result.seconds);
        println!("| {name} | {rate:.0} | {cores:.2} | {} |", times.join(" | "));
    }
}

#[derive(Default)]
struct FloodResult {
    /// The latencies with a key, a known token and a new token.
    times: [Vec<f64>; 3],
    refused: usize,
    picker_cpu: f64,
    seconds: f64,
}

async fn measure_beside(fixture: &Fixture, bad: &Arc<Vec<String>>, result: &mut FloodResult) {
    let gateway = &fixture.site.gateways[0];
    let known = fixture.new_token(&fixture.signer, 0);
    let new_tokens = Vec::from_iter((0..500).map(|_| fixture.new_token(&fixture.signer, 0)));
    let refused = Arc::new(AtomicUsize::new(0));
    let mut flood = JoinSet::new();
    for number in (0..FLOOD_CLIENTS).filter(|_| !bad.is_empty()) {
        flood.spawn(keep_sending(Client::new(gateway.address), number, bad.clone(), refused.clone()));
    }
    let cpu_before = cpu_seconds(&[gateway.picker.id()]);
    let began = Instant::now();
    for new in &new_tokens {
        for (credential, times) in [&fixture.key, &known, new].into_iter().zip(&mut result.times) {
            tokio::time::sleep(Duration::from_millis(2)).await;
            times.push(time(&gateway.client, credential, 200).await);
        }
    }
    result.seconds += began.elapsed().as_secs_f64();
    result.picker_cpu += cpu_seconds(&[gateway.picker.id()]) - cpu_before;
    result.refused += refused.load(Ordering::Relaxed);
}

async fn keep_sending(client: Client, number: usize, bad: Arc<Vec<String>>, refused: Arc<AtomicUsize>) {
    let gap = Duration::from_secs(1) / FLOOD_RATE;
    let mut turns =
        tokio::time::interval_at(tokio::time::Instant::now() + gap * number as u32, gap * FLOOD_CLIENTS as u32);
    for _ in 0..10_000 {
        turns.tick().await;
        time(&client, &bad[refused.fetch_add(1, Ordering::Relaxed) % bad.len()], 401).await;
    }
}
