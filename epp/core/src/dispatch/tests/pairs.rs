//! Tests of disaggregated prefill and decode.

use super::*;

fn paired(engine: EngineKind, change: impl FnOnce(&mut ModelRoute)) -> Fixture {
    let half = |name, replica, role| {
        let mut route = model(name, &[replica], Some(8));
        route.replicas[0].engine = engine;
        route.replicas[0].role = Some(role);
        route
    };
    let mut decode = ModelRoute { prefill: Some(("reader".into(), 100)), ..half("m", "d", Role::Decode) };
    change(&mut decode);
    let prefill = ModelRoute { only_prefills: true, ..half("reader", "p", Role::Prefill) };
    Fixture::new("", vec![decode, prefill, model("other", &["o"], None)])
}

fn splittable(tokens: u64) -> Demand {
    Demand { can_be_split: true, ..stream(tokens) }
}

#[test]
fn a_withdrawn_prefill_replica_counts_as_in_use_until_the_first_token() {
    let mut fixture = paired(EngineKind::Vllm, |_| {});
    let request = fixture.submit("m", splittable(100));
    assert_eq!([fixture.inflight("p"), fixture.inflight("d")], [1, 1]);
    fixture.dispatcher.prefill_ended(fixture.tickets[request], Outcome::Completed, fixture.now);
    assert_eq!([fixture.inflight("p"), fixture.inflight("d")], [0, 1]);
    fixture.apply(vec![model("m", &["d"], Some(8))], 1);
    assert_eq!(fixture.dispatcher.lingering(), ["p".into()]);
    fixture.token(request);
    assert!(fixture.dispatcher.lingering().is_empty());
}

#[test]
fn a_canary_for_disaggregated_sglang_goes_to_a_prefill_and_a_decode() {
    let mut fixture = paired(EngineKind::Sglang, |_| {});
    for _ in 0..3 {
        let request = fixture.submit("m", splittable(100));
        fixture.dispatcher.prefill_ended(fixture.tickets[request], Outcome::Completed, fixture.now);
        fixture.finish(request, Outcome::InternalError);
    }
    fixture.take_events();
    let request = fixture.canaries[0].next_request(14).unwrap();
    let sent = [request.to_suspect, request.to_partner.unwrap()].map(|(replica, body)| {
        let body: serde_json::Value = serde_json::from_slice(&body).unwrap();
        format!("{} {} {}", replica.name, body["model"], body["bootstrap_room"])
    });
    assert_eq!(sent, [r#"d "m" 7"#, r#"p "reader" 7"#]);
}

#[test]
fn a_decode_replica_does_not_count_as_stalled_while_the_prefill_runs() {
    let mut fixture = paired(EngineKind::Vllm, |_| {});
    let request = fixture.submit("m", splittable(100));
    let is_ejected_a_minute_later = |fixture: &mut Fixture| {
        for _ in 0..30 {
            fixture.wait(2.0);
            fixture.scrape("d", stats(0, 0, 0));
        }
        fixture.status("d").health_status == HealthStatus::Ejected
    };
    assert!(!is_ejected_a_minute_later(&mut fixture));
    fixture.dispatcher.prefill_ended(fixture.tickets[request], Outcome::Completed, fixture.now);
    assert!(is_ejected_a_minute_later(&mut fixture));
}

#[test]
fn sglang_decode_is_preferred_to_a_provider_for_short_prompts_and_falls_back_when_prefill_is_down() {
    let provider = ReplicaSpec::external("outside", Provider::new("p", "x", None), 9, 10);
    let mut fixture = paired(EngineKind::Sglang, |route| {
        route.fallbacks.push("other".into());
        route.replicas.push(provider);
    });
    let mut short = splittable(10);
    short.caller.allows_external = true;
    let request = fixture.submit("m", short);
    assert_eq!(fixture.route(request), ["d"]);
    fixture.probe("p", Probe::Down);
    let request = fixture.submit("m", splittable(10));
    assert_eq!(fixture.route(request), ["o"]);
}
