//! What auth, limits and accounting cost with 100,000 keys.

use std::{
    hint::black_box,
    sync::Arc,
    time::{Instant, SystemTime},
};

use llmgw_config::Settings;
use llmgw_controller::Store;
use llmgw_epp::limiter::{Clock, Limiter, MemoryLimiter, RedisLimiter, SharedLedger};
use llmgw_epp_core::{
    Api,
    dispatch::{ModelRoute, RouteTable},
    request::{Caller, Credentials, Request},
    tenancy::{ActualUsage, Directory, ModelCatalog, QuotaRequest},
};
use llmgw_proto::v1::{UsageBatch, UsageRecord};
use llmgw_tenancy::{Amount, Limits, Scope, Secret, millis, secret};
use llmgw_testkit::{Postgres, Redis, Sim, Site, model, until};
use serde_json::json;

use crate::measure::{median, peak_mebibytes, print_header, quantile};

const KEYS: i64 = 100_000;
const TEAMS: i64 = 30;

pub(crate) fn now() -> i64 {
    millis(SystemTime::UNIX_EPOCH.elapsed().unwrap())
}

pub(crate) fn key(number: i64) -> String {
    format!("sk-llmgw-{number:08}{:035}", 0)
}

/// One org with 30 teams, and every kind of limit at all four levels.
fn tree(keys: i64) -> impl Iterator<Item = Scope> {
    let count = Some(1_000_000_000);
    let budget = Some(Amount::MAX);
    let limits = Limits {
        rpm: count,
        tpm: count,
        concurrency: count,
        daily_budget: budget,
        monthly_budget: budget,
        models: Some(vec!["sim".into()]),
        ..Limits::default()
    };
    let org = [(1, None, "o".to_owned(), None)];
    let groups = (0..TEAMS).flat_map(|team| {
        [(100 + team, Some(1), format!("o/{team}"), None), (200 + team, Some(100 + team), format!("o/{team}/p"), None)]
    });
    let keys = (0..keys).map(|number| {
        (1000 + number, Some(200 + number % TEAMS), format!("o/{}/p/{number}", number % TEAMS), Some(key(number)))
    });
    org.into_iter().chain(groups).chain(keys).map(move |(id, parent, path, key)| {
        let secrets = key.iter().map(|key| Secret {
            hash: secret::hash(key),
            prefix: secret::prefix(key).into(),
            expires_at: None,
        });
        Scope { secrets: secrets.collect(), ..Scope::new(id, parent, path.parse().unwrap(), limits.clone()) }
    })
}

pub(crate) async fn run() {
    let redis = Redis::start().await;
    decisions(&redis).await;
    stores().await;
    whole_system(&redis).await;
}

/// Times all that a picker does for a key, from hashing it to settling.
async fn decisions(redis: &Redis) {
    let settings =
        Settings::parse("", format!("redis: {{urls: [{}], timeout: 5s}}", redis.url()).as_bytes(), &[]).unwrap();
    let catalog = ModelCatalog::new(&RouteTable {
        models: vec![ModelRoute { served_name: "sim".into(), ..ModelRoute::default() }],
        pickers: 1,
    });
    let request =
        Request::read(Api::Chat, br#"{"model": "sim", "prompt": "hello", "max_tokens": 9}"#.into(), &[]).unwrap();
    let script_calls = || {
        let stats: String = redis.ask("INFO commandstats");
        stats
            .split_once("cmdstat_evalsha:calls=")
            .map_or(0.0, |(_, rest)| rest.split(',').next().unwrap().parse().unwrap())
    };
    print_header(
        "Auth and limits for one request",
        &["Limiter", "Keys", "Before dispatch, median µs", "p99", "Settling, µs each", "Redis calls before dispatch"],
    );
    for (name, keys, requests) in [("memory", 100, 500_000), ("memory", KEYS, 500_000), ("Redis", KEYS, 20_000)] {
        let mut directory: Directory = Directory::default();
        let ledger = SharedLedger::default();
        let clock: Clock = Arc::new(now);
        for scope in tree(keys) {
            directory.insert(scope);
        }
        let limiter: Box<dyn Limiter> = match name {
            "memory" => Box::new(MemoryLimiter::new(ledger, clock)),
            _ => Box::new(RedisLimiter::start(&settings, ledger, clock).await.unwrap()),
        };
        let mut rng = fastrand::Rng::with_seed(1);
        let mut before_dispatch_us = Vec::new();
        let mut settling_us = Vec::new();
        let mut calls = 0.0;
        for _ in 0..requests / 1000 {
            let mut open = Vec::new();
            let calls_before = script_calls();
            for key in (0..1000).map(|_| key(rng.i64(0..keys))) {
                let began = Instant::now();
                let mut credentials = Credentials::default();
                credentials.add("authorization", &key);
                directory.identify(&credentials, now()).unwrap().apply_to(&mut Caller::default(), &settings).unwrap();
                let identity = directory.identify(&credentials, now()).unwrap();
                let claim = Arc::new(
                    QuotaRequest::of(
                        &request,
                        &catalog.selection(&identity, Api::Chat, "sim", || 0).unwrap(),
                        &identity,
                        Default::default(),
                        1024,
                        now(),
                    )
                    .unwrap(),
                );
                let (verdict, reservation) = limiter.reserve(claim.clone()).await.unwrap();
                black_box((verdict.headers(&claim), directory.identify(&credentials, now()).unwrap()));
                before_dispatch_us.push(began.elapsed().as_secs_f64() * 1e6);
                open.push(reservation.unwrap());
            }
            calls += script_calls() - calls_before;
            let began = Instant::now();
            for reservation in open {
                reservation.settle(ActualUsage { tokens: 5, cost: catalog.price("sim").cost(2, 0, 3) });
            }
            limiter.flush().await;
            settling_us.push(began.elapsed().as_secs_f64() * 1e3);
        }
        assert!(!limiter.is_degraded());
        let p99 = quantile(before_dispatch_us.clone(), 0.99);
        let calls = calls / f64::from(requests);
        println!(
            "| {name} | {keys} | {:.1} | {p99:.1} | {:.1} | {calls:.3} |",
            median(before_dispatch_us),
            median(settling_us)
        );
    }
    let mut connection = redis::Client::open(redis.url()).unwrap().get_connection().unwrap();
    let ping = |_| {
        let began = Instant::now();
        redis::cmd("PING").exec(&mut connection).unwrap();
        began.elapsed().as_secs_f64() * 1e6
    };
    println!("\nA bare PING takes {:.1} µs.", median((0..5000).map(ping)));
}

/// Each transaction is synced to disk, as in use.
async fn stores() {
    const BATCHES: i64 = 1000;
    const RECORDS: usize = 500;
    let postgres = Postgres::start().await;
    print_header("500,000 usage records of random keys, 500 to a transaction", &["Store", "Keys", "Records a second"]);
    for (writer, (name, keys)) in (1..).zip([("SQLite", 100), ("SQLite", KEYS), ("PostgreSQL", KEYS)]) {
        let directory = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        let settings = llmgw_config::settings::Store {
            postgres_url: (name != "SQLite").then(|| postgres.url.clone()),
            ..Default::default()
        };
        let store = Store::open(&settings, directory.path()).await.unwrap();
        store.migrate().await.unwrap();
        let mut rng = fastrand::Rng::with_seed(2);
        let began = Instant::now();
        for sequence in 1..=BATCHES {
            let record = |_| UsageRecord {
                request_id: format!("{:036x}", rng.u128(..)),
                at: now(),
                key_id: rng.i64(0..keys) << 40,
                model: "meta-llama/Llama-3.3-70B-Instruct".into(),
                served_model: "meta-llama/Llama-3.3-70B-Instruct".into(),
                pool: "h100-ib-a".into(),
                status: 200,
                prompt_tokens: 2000,
                completion_tokens: 300,
                cost: 2300,
                duration_ms: 4000,
                ..UsageRecord::default()
            };
            let batch =
                UsageBatch { writer, sequence, records: (0..RECORDS).map(record).collect(), progress: Vec::new() };
            assert_eq!(store.add_usage(&[batch], 10_000, now()).await.unwrap().records, RECORDS);
        }
        println!("| {name} | {keys} | {:.0} |", (BATCHES * RECORDS as i64) as f64 / began.elapsed().as_secs_f64());
        store.close().await;
    }
}

/// Writes a tenant tree with this many keys to the file `backup`, for `ctl restore`.
pub(crate) async fn write_backup(site: &Site, keys: i64) {
    // The empty store's backup has the headings.
    let empty = site.ctl("backup -").await;
    let mut lines = Vec::from_iter(empty.lines().take(2).map(String::from));
    for Scope { id, parent, path, limits, secrets, .. } in tree(keys) {
        let describe = |secret: &Secret| json!({"sha256": hex::encode(secret.hash), "prefix": secret.prefix});
        let secrets = Vec::from_iter(secrets.iter().map(describe));
        lines.push(
            json!([
                id,
                parent,
                path,
                json!(limits).to_string(),
                json!({"secrets": secrets}).to_string(),
                0,
                null,
                null,
                "{}"
            ])
            .to_string(),
        );
    }
    lines.push(json!({"rows": lines.len() - 2}).to_string());
    std::fs::write(site.files.path("backup"), lines.join("\n")).unwrap();
}

async fn whole_system(redis: &Redis) {
    let sim = Sim::start("").await;
    let site =
        Site::start(&model("sim", &[sim.address], json!({})), &format!("redis: {{urls: [{}]}}", redis.url()), 3).await;
    write_backup(&site, KEYS).await;
    let began = Instant::now();
    site.ctl("restore backup").await;
    site.until_status(&key(0), 200).await;
    let loaded = began.elapsed().as_secs_f64();
    let mut delays = Vec::new();
    for number in 0..20 {
        let began = Instant::now();
        site.ctl(&format!("keys revoke o/{number}/p/{number}")).await;
        for gateway in &site.gateways {
            until("the key is refused", async || gateway.get(&key(number), "/me").await.status == 401).await;
        }
        delays.push(began.elapsed().as_secs_f64() * 1e3);
    }
    let peak = |process: &llmgw_testkit::Process| peak_mebibytes(&[process.id()]);
    print_header(
        "Three gateways with 100,000 keys",
        &[
            "Restore until all serve, s",
            "`ctl keys revoke` until all refuse, ms",
            "Slowest",
            "Picker, MiB",
            "Controller, MiB",
        ],
    );
    let median_ms = median(delays.clone());
    let slowest = quantile(delays, 1.0);
    println!(
        "| {loaded:.1} | {median_ms:.0} | {slowest:.0} | {:.0} | {:.0} |",
        peak(&site.gateways[0].picker),
        peak(site.controller.as_ref().unwrap())
    );
}
