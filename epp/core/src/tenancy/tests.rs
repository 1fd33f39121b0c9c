//! Tests of key validity, rate limits, budgets and warnings that the limiters' common test suite does not cover.

use std::sync::Arc;

use llmgw_tenancy::{Amount, Limits, Period, Quota, Scope, Secret, Spend, TopUp, secret};
use proptest::prelude::*;

use super::*;
use crate::{Error, request::Credentials};

const NOON: i64 = 1_900_000_000_000;

fn scope(id: i64, path: &str, limits: Limits) -> Scope {
    Scope::new(id, (id > 1).then_some(id - 1), path.parse().unwrap(), limits)
}

fn quota(limits: Limits, at: i64, tokens: u64, cost: i64) -> QuotaRequest {
    QuotaRequest {
        org: 1,
        scopes: vec![Arc::new(scope(1, "o", limits))],
        at,
        tokens,
        cost: Amount(cost),
        extra_cost: Amount(0),
        may_waive: false,
    }
}

/// Reserves `quota` and, if it is admitted, charges its full cost. Returns whether it was admitted.
fn spend(ledger: &mut Ledger, quota: &QuotaRequest) -> bool {
    let is_admitted = ledger.reserve(quota).refusal.is_none();
    if is_admitted {
        ledger.release(quota, quota.cost, Some(ActualUsage { tokens: quota.tokens, cost: quota.cost }), quota.at);
        ledger.charge(quota, quota.cost, quota.at);
    }
    is_admitted
}

proptest! {
    #![proptest_config(crate::seeded(64))]

    #[test]
    fn no_minute_holds_more_than_its_limits(arrivals in prop::collection::vec((0..4000_i64, 1..90_u64), 300)) {
        let mut ledger = Ledger::default();
        let mut at = NOON;
        let mut admitted = Vec::new();
        for (gap, tokens) in arrivals {
            at += gap;
            let within = |span| admitted.iter().filter(move |(then, _)| at - then <= span).fold((1, tokens), |sum, (_, tokens)| (sum.0 + 1, sum.1 + tokens));
            let fits = |(requests, tokens): (u64, u64)| requests <= 12 && tokens <= 500;
            if spend(&mut ledger, &quota(Limits { rpm: Some(12), tpm: Some(500), ..Limits::default() }, at, tokens, 0)) {
                prop_assert!(fits(within(60_000)));
                admitted.push((at, tokens));
            } else {
                prop_assert!(!fits(within(61_000)));
            }
        }
    }

    #[test]
    fn isolated_pickers_overshoot_a_budget_by_less_than_a_request_each(
        pickers in 1..6_u32,
        costs in prop::collection::vec(1..50_i64, 400),
    ) {
        let limits = Limits { daily_budget: Some(Amount(1000)), ..Limits::default() };
        let mut total = 400;
        for _ in 0..pickers {
            let mut ledger = Ledger::default();
            ledger.set_pickers(pickers);
            ledger.learn(1, Period::BOTH.map(|period| Spend { start: period.start(NOON), amount: Amount(400) }), NOON);
            total += costs.iter().filter(|cost| spend(&mut ledger, &quota(limits.clone(), NOON, 1, **cost))).sum::<i64>();
        }
        prop_assert!((950..1000 + 50 * i64::from(pickers - 1) + 1).contains(&total), "{total}");
    }
}

#[test]
fn a_key_is_valid_only_with_all_its_ancestors_and_until_it_expires() {
    let mut directory = Directory::default();
    let hash = secret::hash("k");
    for (id, path) in (1..).zip(["o", "o/t", "o/t/p"]) {
        directory.insert(scope(id, path, Limits::default()));
    }
    let secrets = vec![Secret { hash, prefix: String::new(), expires_at: None }];
    directory.insert(Scope { expires_at: Some(NOON), secrets, ..scope(4, "o/t/p/k", Limits::default()) });
    let credentials = Credentials { hashes: [None, Some(hash)], ..Credentials::default() };
    let error = |directory: &Directory, now| directory.identify(&credentials, now).err();
    assert_eq!([NOON - 1, NOON].map(|now| error(&directory, now)), [None, Some(Error::ExpiredKey)]);
    directory.remove(2);
    assert_eq!(error(&directory, 0), Some(Error::InvalidKey));
}

/// Like `spend`, but also returns the values of the warning headers.
fn warned(ledger: &mut Ledger, quota: &QuotaRequest) -> (bool, String) {
    let verdict = ledger.reserve(quota);
    let headers = Warnings::of(quota, &verdict, ledger, &[80, 100]).headers();
    if verdict.refusal.is_none() {
        ledger.release(quota, verdict.reserved, Some(ActualUsage { tokens: quota.tokens, cost: quota.cost }), quota.at);
        ledger.charge(quota, quota.cost, quota.at);
    }
    (verdict.refusal.is_none(), headers.map(|(_, value)| value).collect())
}

#[test]
fn a_budget_warns_before_it_refuses_and_a_top_up_expires() {
    let mut ledger = Ledger::default();
    let limits = Limits { daily_budget: Some(Amount(100)), ..Limits::default() };
    assert_eq!(warned(&mut ledger, &quota(limits.clone(), NOON, 1, 40)), (true, String::new()));
    // This request costs more than is left. Only 40% of the budget is spent, so there is no warning.
    assert_eq!(warned(&mut ledger, &quota(limits.clone(), NOON, 1, 70)), (false, String::new()));
    let mut request = quota(limits, NOON, 1, 40);
    assert_eq!(warned(&mut ledger, &request), (true, String::new()));
    request.cost = Amount(15);
    assert_eq!(warned(&mut ledger, &request), (true, "org daily 80%".into()));
    assert_eq!(warned(&mut ledger, &request), (false, "org daily 100%".into()));
    let top_up = TopUp { period: Period::Day, amount: Amount(100), until: NOON + 10 };
    Arc::make_mut(&mut request.scopes[0]).top_ups.push(top_up);
    assert_eq!(warned(&mut ledger, &request), (true, String::new()));
    request.at = top_up.until;
    assert_eq!(warned(&mut ledger, &request), (false, "org daily 100%".into()));
}

#[test]
fn an_observe_only_limit_is_reported_and_refuses_nothing() {
    let mut ledger = Ledger::default();
    let observe = Quota { rpm: Some(1), tpm: Some(25), monthly_budget: Some(Amount(35)), ..Quota::default() };
    let request = quota(Limits { observe, ..Limits::default() }, NOON, 10, 10);
    for expected in ["", "org rpm", "org rpm, org tpm", "org rpm, org tpm, org monthlyBudget"] {
        assert_eq!(warned(&mut ledger, &request), (true, expected.into()));
    }
}
