//! Tests of the checks behind `llmgw ctl doctor`.

use super::*;

fn healthy() -> CheckupInputs {
    let picker = PickerStatus {
        version: "1".into(),
        envoy_versions: Some(vec!["1.40.2".into()]),
        has_auth: true,
        reaches_redis: Some(true),
        ..PickerStatus::default()
    };
    CheckupInputs {
        version: "1".into(),
        has_auth: true,
        is_store_up: true,
        is_state_saved: true,
        certificates: vec![("tls.ca".into(), Some(200 * DAY_SECONDS))],
        pickers: vec![picker; 2],
        ..CheckupInputs::default()
    }
}

#[test]
fn each_fault_is_found_by_its_own_check_alone_and_has_advice() {
    use CheckStatus::{Failure, Warning};
    let faults = |facts: &CheckupInputs| {
        let mut findings = facts.run_checks(Time::from_secs(100 * DAY_SECONDS as u64));
        findings.retain(|finding| finding.verdict != CheckStatus::Ok);
        assert!(findings.iter().all(|finding| finding.advice.is_some()));
        Vec::from_iter(findings.iter().map(|finding| (finding.check.clone(), finding.verdict)))
    };
    assert_eq!(faults(&healthy()), []);
    type Fault = fn(&mut CheckupInputs);
    let cases: [(Fault, &str, CheckStatus); 21] = [
        (|facts| facts.pickers[1].version = "0".into(), "versions", Warning),
        (|facts| facts.pickers.clear(), "gateways", Failure),
        (|facts| facts.pickers[0].has_auth = false, "gateways", Failure),
        (|facts| facts.pickers[0].envoy_versions = Some(vec![]), "envoy", Failure),
        (|facts| facts.pickers[0].envoy_versions = Some(vec!["1.9.0".into()]), "envoy", Failure),
        (|facts| facts.pickers[0].reaches_redis = Some(false), "redis", Failure),
        (|facts| facts.pickers[0].reaches_redis = None, "redis", Warning),
        (|facts| facts.is_store_up = false, "store", Failure),
        (|facts| facts.is_store_lost = true, "store", Failure),
        (|facts| facts.pickers[0].is_journal_failing = true, "store", Failure),
        (|facts| facts.pickers[0].usage_damaged_bytes = 1, "store", Warning),
        (|facts| facts.gateways_away = vec!["a".into()], "store", Warning),
        (|facts| facts.is_state_saved = false, "store", Failure),
        (|facts| facts.pickers[0].usage_dropped = 1, "store", Warning),
        (|facts| facts.pickers[0].usage_waiting_bytes = 1 << 30, "store", Warning),
        (|facts| facts.certificates[0].1 = None, "certificates", Failure),
        (|facts| facts.certificates[0].1 = Some(100 * DAY_SECONDS - 1), "certificates", Failure),
        (|facts| facts.certificates[0].1 = Some(129 * DAY_SECONDS), "certificates", Warning),
        (|facts| facts.has_bad_files = true, "models", Failure),
        (|facts| facts.is_catching_up = true, "gateways", Warning),
        (|facts| _ = facts.pickers[0].metrics_errors.insert("e".into(), "why".into()), "metrics", Failure),
    ];
    for (inject, check, verdict) in cases {
        let mut facts = healthy();
        inject(&mut facts);
        assert_eq!(faults(&facts), [(check.to_owned(), verdict)]);
    }
}
