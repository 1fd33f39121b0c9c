//! One test suite for the in-memory and Redis limiters, on a virtual clock.

use std::{
    fs,
    sync::{
        Arc,
        atomic::{AtomicI64, Ordering},
    },
};

use futures_util::future::join_all;
use llmgw_config::Settings;
use llmgw_epp::limiter::{Clock, Limiter, MemoryLimiter, RedisLimiter, Reservation, SharedLedger};
use llmgw_epp_core::tenancy::{ActualUsage, LimitKind, QuotaRequest, Verdict};
use llmgw_tenancy::{Amount, Period, Scope, Spend};
use llmgw_testkit::{Redis, tools, until};
use serde_json::{Value, json};

const DAY: i64 = 86_400_000;
const LONG_TIMEOUTS: &str = "timeout: 20s, leaseTtl: 1h";

/// A limiter with its ledger and a clock that the test advances.
struct Fixture {
    limiter: Box<dyn Limiter>,
    ledger: SharedLedger,
    time: Arc<AtomicI64>,
    next_id: AtomicI64,
}

type ScopeChain = Vec<Arc<Scope>>;

impl Fixture {
    /// `redis` holds the `redis` section of the settings. If it is empty, the in-memory limiter is used.
    async fn new(redis: &str) -> Self {
        let time = Arc::new(AtomicI64::new("2031-01-10T12:00Z".parse::<jiff::Timestamp>().unwrap().as_millisecond()));
        let ledger = SharedLedger::default();
        let shared_time = time.clone();
        let clock: Clock = Arc::new(move || shared_time.load(Ordering::Relaxed));
        let limiter: Box<dyn Limiter> = if redis.is_empty() {
            Box::new(MemoryLimiter::new(ledger.clone(), clock))
        } else {
            let settings = Settings::parse("test", format!("redis: {{{redis}}}").as_bytes(), &[]).unwrap();
            Box::new(RedisLimiter::start(&settings, ledger.clone(), clock).await.unwrap())
        };
        Self { limiter, ledger, time, next_id: AtomicI64::new(1) }
    }

    fn now(&self) -> i64 {
        self.time.load(Ordering::Relaxed)
    }

    async fn advance(&self, millis: i64) {
        self.limiter.flush().await;
        self.time.fetch_add(millis, Ordering::Relaxed);
    }

    fn chain<const N: usize>(&self, limits: [Value; N]) -> ScopeChain {
        let scope = |limits| {
            let id = self.next_id.fetch_add(1, Ordering::Relaxed);
            Scope::new(id, None, "o".parse().unwrap(), serde_json::from_value(limits).unwrap())
        };
        limits.map(scope).map(Arc::new).into()
    }

    async fn decide(
        &self,
        chain: &[Arc<Scope>],
        tokens: u64,
        cost: i64,
        may_waive: bool,
    ) -> (Verdict, Option<Reservation>) {
        let quota = QuotaRequest {
            org: chain[0].id,
            scopes: chain.into(),
            at: self.now(),
            tokens,
            cost: Amount(cost),
            extra_cost: Amount(0),
            may_waive,
        };
        self.limiter.reserve(Arc::new(quota)).await.unwrap()
    }

    /// Decides on a request that needs `cost` and could use up to `extra` more.
    async fn decide_with_extra_cost(
        &self,
        chain: &[Arc<Scope>],
        cost: i64,
        extra: i64,
    ) -> (Verdict, Option<Reservation>) {
        let cost = Amount(cost);
        let extra_cost = Amount(extra);
        let quota = QuotaRequest {
            org: chain[0].id,
            scopes: chain.into(),
            at: self.now(),
            tokens: 1,
            cost,
            extra_cost,
            may_waive: false,
        };
        self.limiter.reserve(Arc::new(quota)).await.unwrap()
    }

    async fn reserve(&self, chain: &[Arc<Scope>], tokens: u64, cost: i64) -> Reservation {
        let (verdict, reservation) = self.decide(chain, tokens, cost, false).await;
        reservation.unwrap_or_else(|| panic!("{verdict:?}"))
    }

    /// Expects a refusal, and returns the index of its scope, the kind of limit and the seconds to wait.
    async fn refusal(&self, chain: &[Arc<Scope>], tokens: u64, cost: i64) -> (usize, LimitKind, i64) {
        let refusal = self.decide(chain, tokens, cost, false).await.0.refusal.unwrap();
        (refusal.scope, refusal.bound, refusal.wait_seconds)
    }
}

fn used(tokens: u64, cost: i64) -> ActualUsage {
    ActualUsage { tokens, cost: Amount(cost) }
}

async fn run_suite(fixture: &Fixture) {
    the_window_slides(fixture).await;
    tokens_are_reserved_and_then_corrected(fixture).await;
    all_levels_are_charged_or_none(fixture).await;
    a_budget_is_reserved_and_settled(fixture).await;
    spend_belongs_to_the_period_in_which_it_began(fixture).await;
    spend_from_the_store_counts_once(fixture).await;
    a_request_larger_than_the_tpm_is_admitted_in_an_empty_minute_and_paid_off(fixture).await;
    a_long_response_reserves_only_what_the_budget_can_spare(fixture).await;
    a_clock_that_jumps_forward_and_back_disables_no_limit(fixture).await;
    fixture.limiter.flush().await;
    assert_eq!((fixture.ledger.lock().open(), fixture.limiter.is_degraded()), (0, false));
}

async fn the_window_slides(fixture: &Fixture) {
    let chain = fixture.chain([json!({"rpm": 3})]);
    fixture.reserve(&chain, 1, 0).await.settle(used(1, 0));
    fixture.advance(40_000).await;
    let burst = join_all((0..10).map(|_| fixture.decide(&chain, 1, 0, false))).await;
    let admitted: Vec<_> = burst.into_iter().filter_map(|(_, reservation)| reservation).collect();
    assert_eq!(admitted.len(), 2);
    for reservation in admitted {
        reservation.settle(used(1, 0));
    }
    fixture.advance(20_000).await;
    assert_eq!(fixture.refusal(&chain, 1, 0).await, (0, LimitKind::Requests, 1));
    fixture.advance(1000).await;
    fixture.reserve(&chain, 1, 0).await.settle(used(1, 0));
    assert_eq!(fixture.refusal(&chain, 1, 0).await, (0, LimitKind::Requests, 40));
}

async fn tokens_are_reserved_and_then_corrected(fixture: &Fixture) {
    let chain = fixture.chain([json!({"tpm": 100})]);
    let first = fixture.reserve(&chain, 80, 0).await;
    assert_eq!(fixture.refusal(&chain, 21, 0).await, (0, LimitKind::Tokens, 61));
    first.settle(used(30, 0));
    let second = fixture.reserve(&chain, 70, 0).await;
    fixture.advance(61_000).await;
    second.settle(used(160, 0));
    assert_eq!(fixture.refusal(&chain, 11, 0).await, (0, LimitKind::Tokens, 61));
    fixture.reserve(&chain, 10, 0).await;
}

async fn all_levels_are_charged_or_none(fixture: &Fixture) {
    let chain =
        fixture.chain([json!({"tpm": 1000}), json!({"concurrency": 1}), json!({"dailyBudget": 1}), json!({"rpm": 2})]);
    let open = fixture.reserve(&chain, 400, 5).await;
    for _ in 0..3 {
        assert_eq!(fixture.refusal(&chain, 400, 5).await, (1, LimitKind::Concurrency, 0));
    }
    drop(open);
    let (verdict, _reservation) = fixture.decide(&chain, 1000, 1_000_000, false).await;
    assert_eq!((verdict.refusal, verdict.readings[3].requests, verdict.readings[0].tokens), (None, 1, 1000));
}

async fn a_budget_is_reserved_and_settled(fixture: &Fixture) {
    let chain = fixture.chain([json!({"monthlyBudget": "0.0001"})]);
    let open = fixture.reserve(&chain, 1, 60).await;
    assert_eq!(fixture.refusal(&chain, 1, 60).await.1, LimitKind::Reserved(Period::Month));
    open.settle(used(1, 40));
    fixture.reserve(&chain, 1, 60).await.settle(used(1, 60));
    assert_eq!(fixture.refusal(&chain, 1, 1).await.1, LimitKind::Spent(Period::Month));
    fixture.reserve(&chain, 1, 0).await;
    let (verdict, reservation) = fixture.decide(&chain, 1, 1, true).await;
    assert!(verdict.waived && reservation.is_some());
}

async fn spend_belongs_to_the_period_in_which_it_began(fixture: &Fixture) {
    let chain = fixture.chain([json!({"dailyBudget": "0.0001", "monthlyBudget": "0.00025"})]);
    fixture.advance(Period::Day.end(fixture.now()) - fixture.now() - 1000).await;
    fixture.reserve(&chain, 1, 50).await.settle(used(1, 50));
    let late = fixture.reserve(&chain, 1, 50).await;
    fixture.advance(2000).await;
    fixture.reserve(&chain, 1, 10).await.settle(used(1, 10));
    late.settle(used(1, 50));
    fixture.reserve(&chain, 1, 90).await.settle(used(1, 90));
    assert_eq!(fixture.refusal(&chain, 1, 1).await.1, LimitKind::Spent(Period::Day));
    fixture.advance(DAY).await;
    assert_eq!(fixture.refusal(&chain, 1, 51).await.1, LimitKind::Spent(Period::Month));
    fixture.advance(31 * DAY).await;
    fixture.reserve(&chain, 1, 100).await;
}

async fn spend_from_the_store_counts_once(fixture: &Fixture) {
    let chain = fixture.chain([json!({"dailyBudget": "0.0001"})]);
    let report_stored_spend = |amount| {
        let spend = Period::BOTH.map(|period| Spend { start: period.start(fixture.now()), amount: Amount(amount) });
        fixture.ledger.lock().learn(chain[0].id, spend, fixture.now());
    };
    report_stored_spend(50);
    fixture.reserve(&chain, 1, 30).await.settle(used(1, 30));
    fixture.advance(1000).await;
    report_stored_spend(80);
    assert_eq!(fixture.refusal(&chain, 1, 21).await.1, LimitKind::Spent(Period::Day));
    fixture.reserve(&chain, 1, 20).await;
}

async fn a_request_larger_than_the_tpm_is_admitted_in_an_empty_minute_and_paid_off(fixture: &Fixture) {
    let chain = fixture.chain([json!({"tpm": 100})]);
    fixture.reserve(&chain, 1, 0).await.settle(used(1, 0));
    assert_eq!(fixture.refusal(&chain, 250, 0).await, (0, LimitKind::Tokens, 61));
    fixture.advance(61_000).await;
    fixture.reserve(&chain, 250, 0).await.settle(used(250, 0));
    fixture.advance(100_000).await;
    assert_eq!(fixture.refusal(&chain, 1, 0).await, (0, LimitKind::Tokens, 50));
    fixture.advance(50_000).await;
    // This prompt turns out to be cached, so it uses far fewer tokens than it reserved.
    fixture.reserve(&chain, 250, 0).await.settle(used(10, 0));
    fixture.reserve(&chain, 90, 0).await;
}

async fn a_long_response_reserves_only_what_the_budget_can_spare(fixture: &Fixture) {
    let chain = fixture.chain([json!({"monthlyBudget": 1}), json!({"dailyBudget": "0.001"})]);
    let mut open = Vec::new();
    for expected in [10 + 400, 10 + 400, 10 + 170 / 6, 10 + 132 / 7] {
        let (verdict, reservation) = fixture.decide_with_extra_cost(&chain, 10, 400).await;
        assert_eq!(verdict.reserved, Amount(expected));
        open.push(reservation);
    }
    drop(open);
    fixture.reserve(&chain, 1, 1000).await;
}

async fn a_clock_that_jumps_forward_and_back_disables_no_limit(fixture: &Fixture) {
    for (budget, period) in [("dailyBudget", Period::Day), ("monthlyBudget", Period::Month)] {
        let chain = fixture.chain([json!({budget: "0.0001", "rpm": 3})]);
        fixture.reserve(&chain, 1, 60).await.settle(used(1, 60));
        for days in [40, 80, 400] {
            fixture.advance(days * DAY).await;
            fixture.reserve(&chain, 1, 10).await.settle(used(1, 10));
            fixture.limiter.flush().await;
            // The store also reports spend for the future period.
            let stored_spend =
                Period::BOTH.map(|period| Spend { start: period.start(fixture.now()), amount: Amount(11) });
            fixture.ledger.lock().learn(chain[0].id, stored_spend, fixture.now());
        }
        fixture.advance(-520 * DAY).await;
        assert_eq!(fixture.refusal(&chain, 1, 41).await.1, LimitKind::Spent(period));
        fixture.reserve(&chain, 1, 40).await.settle(used(1, 40));
        assert_eq!(fixture.refusal(&chain, 1, 1).await.1, LimitKind::Spent(period));
    }
}

#[tokio::test]
async fn the_suite_passes_in_memory() {
    run_suite(&Fixture::new("").await).await;
}

#[tokio::test]
async fn the_suite_passes_on_redis_and_every_key_expires() {
    if !tools::are_installed(&["redis"]) {
        return;
    }
    let redis = Redis::start().await;
    run_suite(&Fixture::new(&format!("urls: [{}], {LONG_TIMEOUTS}", redis.url())).await).await;
    let keys: Vec<String> = redis.ask("KEYS *");
    assert!(keys.len() > 6 && keys.iter().all(|key| redis.ask::<i64>(&format!("TTL {key}")) > 0));
    assert_eq!(redis.leases(), 0);
}

#[tokio::test]
async fn the_suite_passes_on_a_cluster_of_three_shards() {
    if !tools::are_installed(&["redis"]) {
        return;
    }
    let nodes = Redis::cluster(3).await;
    run_suite(&Fixture::new(&format!("urls: [{}], mode: cluster, {LONG_TIMEOUTS}", nodes[0].url())).await).await;
    assert!(nodes.iter().filter(|node| node.ask::<usize>("DBSIZE") > 1).count() > 1);
}

#[tokio::test]
async fn the_suite_passes_over_tls_with_passwords_and_a_sentinel() {
    if !tools::are_installed(&["redis"]) {
        return;
    }
    let files = tempfile::tempdir().unwrap();
    let dir = files.path().display();
    for command in ["init-ca", "issue-server 127.0.0.1", "issue-client --picker a"] {
        let mut ctl = tools::llmgw_command();
        ctl.args(["ctl", "cert"]).args(command.split(' ')).current_dir(&files);
        assert!(ctl.output().unwrap().status.success());
    }
    fs::write(files.path().join("password"), "open sesame\r\n").unwrap();
    fs::write(files.path().join("other"), "other").unwrap();
    let tls = format!(
        "port 0\ntls-port PORT\ntls-replication yes\ntls-auth-clients no\n\
         tls-cert-file {dir}/server.pem\ntls-key-file {dir}/server-key.pem\ntls-ca-cert-file {dir}/ca.pem\n"
    );
    let redis = Redis::configured(&format!("{tls}requirepass 'open sesame'")).await;
    let sentinel =
        Redis::sentinel(&redis, &format!("{tls}requirepass other\nsentinel auth-pass mymaster 'open sesame'")).await;
    let strict = Redis::configured(&format!("{tls}tls-auth-clients yes")).await;
    let url = |server: &Redis| format!("{LONG_TIMEOUTS}, urls: ['rediss://127.0.0.1:{}']", server.port);
    let trust = format!("caFile: {dir}/ca.pem");
    let login = format!("passwordFile: {dir}/password");
    for valid in [
        format!("{}, {trust}, {login}", url(&redis)),
        format!(
            "{}, {trust}, {login}, mode: sentinel, sentinelPasswordFile: {dir}/other, keyPrefix: two",
            url(&sentinel)
        ),
        format!("{}, {trust}, certFile: {dir}/picker-a.pem, keyFile: {dir}/picker-a-key.pem", url(&strict)),
    ] {
        run_suite(&Fixture::new(&valid).await).await;
    }
    for invalid in
        [format!("{}, {trust}", url(&redis)), format!("{}, {login}", url(&redis)), format!("{}, {trust}", url(&strict))]
    {
        assert!(Fixture::new(&invalid).await.limiter.is_degraded(), "{invalid}");
    }
}

#[tokio::test]
async fn both_limiters_give_the_same_verdicts_to_random_traffic() {
    if !tools::are_installed(&["redis"]) {
        return;
    }
    let redis = Redis::start().await;
    let mut histories = Vec::new();
    for fixture in [Fixture::new("").await, Fixture::new(&format!("urls: [{}], {LONG_TIMEOUTS}", redis.url())).await] {
        let scopes = fixture.chain([
            json!({"tpm": 1500, "monthlyBudget": "0.021"}),
            json!({"rpm": 9, "concurrency": 3}),
            json!({"tpm": 700, "dailyBudget": "0.004"}),
        ]);
        let mut rng = fastrand::Rng::with_seed(6);
        let mut open = Vec::<Reservation>::new();
        let mut verdicts = Vec::new();
        for step in 1..=3600 {
            match rng.u8(..10) {
                _ if step % 400 == 0 => {
                    open.clear();
                    fixture.advance(if step == 2400 { 31 * DAY } else { DAY }).await;
                }
                0..4 => {
                    let chain = [scopes[0].clone(), scopes[rng.usize(1..3)].clone()];
                    let (verdict, reservation) = match (step > 2400).then(|| rng.u8(..20)) {
                        Some(0) => fixture.decide(&chain, rng.u64(700..2000), rng.i64(0..400), false).await,
                        Some(1..10) => fixture.decide_with_extra_cost(&chain, rng.i64(1..100), rng.i64(0..3000)).await,
                        _ => fixture.decide(&chain, rng.u64(1..300), rng.i64(0..400), rng.u8(..4) == 0).await,
                    };
                    verdicts.push(verdict);
                    open.extend(reservation);
                }
                4..7 if !open.is_empty() => {
                    open.swap_remove(rng.usize(..open.len())).settle(used(rng.u64(..350), rng.i64(0..300)))
                }
                7 if !open.is_empty() => drop(open.swap_remove(rng.usize(..open.len()))),
                _ => fixture.advance(rng.i64(0..9000)).await,
            }
        }
        histories.push(verdicts);
    }
    for (index, (memory, redis)) in histories[0].iter().zip(&histories[1]).enumerate() {
        assert_eq!(memory, redis, "verdict {index}");
    }
    let limit_kinds = std::collections::BTreeSet::from_iter(
        histories[0].iter().map(|verdict| format!("{:?}", verdict.refusal.map(|refusal| refusal.bound))),
    );
    assert_eq!(limit_kinds.len(), 8, "{limit_kinds:?}");
}

#[tokio::test]
async fn a_lease_lasts_as_long_as_its_request_and_no_longer_than_its_picker() {
    if !tools::are_installed(&["redis"]) {
        return;
    }
    let redis = Redis::start().await;
    let settings = format!("urls: [{}], timeout: 20s, leaseTtl: 30s", redis.url());
    let stalled = Fixture::new(&settings).await;
    let other = Fixture::new(&settings).await;
    let chain = stalled.chain([json!({"concurrency": 1, "dailyBudget": "0.0001"})]);
    let _stream = stalled.reserve(&chain, 1, 100).await;
    let leases = &redis.ask::<Vec<String>>("KEYS *:leases")[0];
    let expiry = || redis.ask::<Vec<String>>(&format!("ZRANGE {leases} 0 0 WITHSCORES"));
    for _ in 0..4 {
        let before = expiry();
        stalled.advance(20_000).await;
        until("the lease is renewed", async || expiry() != before).await;
        other.advance(20_000).await;
        assert_eq!(other.refusal(&chain, 1, 0).await.1, LimitKind::Concurrency);
    }
    other.advance(31_000).await;
    other.reserve(&chain, 1, 100).await;
}
