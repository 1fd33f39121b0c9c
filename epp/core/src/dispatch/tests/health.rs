//! Tests of ejecting replicas, canary requests and recovery.

use super::*;

fn pair() -> Fixture {
    Fixture::new("", vec![model("m", &["a", "b"], None)])
}

/// Sends requests until one goes to `name`, and withdraws the others.
fn send_to(fixture: &mut Fixture, name: &str, demand: Demand) -> usize {
    for _ in 0..100 {
        let request = fixture.submit("m", demand.clone());
        if fixture.route(request)[0] == name {
            return request;
        }
        fixture.finish(request, Outcome::NoVerdict);
    }
    panic!("{name} gets no requests");
}

/// Ends `times` requests on the replica `name` with `outcome`. Any canary that follows gets the same outcome.
fn fail(fixture: &mut Fixture, name: &str, outcome: Outcome, times: usize) {
    for _ in 0..times {
        let request = send_to(fixture, name, stream(10));
        fixture.finish(request, outcome);
        fixture.respond_to_canaries(|_| outcome);
    }
}

fn scrape_for(fixture: &mut Fixture, seconds: u64, stats: impl Fn(u64) -> EngineStats) {
    for second in (0..seconds).step_by(2) {
        fixture.wait(2.0);
        fixture.scrape("a", stats(second));
    }
}

#[test]
fn consecutive_failures_eject_for_a_cooldown_that_doubles() {
    let mut fixture = pair();
    fail(&mut fixture, "a", Outcome::Fault, 2);
    fail(&mut fixture, "a", Outcome::Completed, 1);
    fail(&mut fixture, "a", Outcome::Fault, 3);
    fixture.wait(14.9);
    assert_eq!(fixture.try_route(), ["b"]);
    fixture.wait(0.2);
    let trial = send_to(&mut fixture, "a", stream(10));
    assert_eq!(fixture.try_route(), ["b"], "one trial at a time");
    fixture.finish(trial, Outcome::Fault);
    fixture.respond_to_canaries(|_| Outcome::Fault);
    fixture.wait(29.9);
    assert_eq!(fixture.status("a").health_status, HealthStatus::Ejected);
    fixture.wait(0.2);
    let trial = send_to(&mut fixture, "a", stream(10));
    fixture.token(trial);
    assert_eq!(fixture.status("a").health_status, HealthStatus::Healthy);
}

#[test]
fn failed_requests_never_eject_a_replica_whose_canaries_succeed() {
    let main = ModelRoute { fallbacks: vec!["f".into()], ..model("m", &["a"], None) };
    let mut fixture = Fixture::new("", vec![main, model("f", &["z"], None)]);
    // The engine serves only embeddings, and answers 500 on every other route.
    let engine = |api| if api == Api::Embeddings { Outcome::Completed } else { Outcome::InternalError };
    let mut canaries = 0;
    for outcome in [Outcome::InternalError, Outcome::Fault].repeat(15) {
        let request = fixture.send();
        fixture.dispatcher.attempt_failed(replica("a", None).address, FailedAttempt::ConnectionLost, fixture.now);
        fixture.finish(request, outcome);
        assert_eq!(fixture.try_route(), ["a"], "also while its canary is under way");
        canaries += fixture.respond_to_canaries(engine);
    }
    assert_eq!(canaries, 15);
}

#[test]
fn a_canary_timeout_does_not_eject_a_replica_that_has_a_request_in_flight() {
    for (is_busy, health_status) in [(true, HealthStatus::Healthy), (false, HealthStatus::Ejected)] {
        let mut fixture = Fixture::new("", vec![model("m", &["a"], Some(8))]);
        fixture.wait(1.0);
        for outcome in [Outcome::Completed, Outcome::Fault, Outcome::Fault, Outcome::Fault] {
            let request = fixture.send();
            fixture.finish(request, outcome);
        }
        if is_busy {
            fixture.send();
        }
        fixture.wait(5.0);
        assert_eq!(fixture.respond_to_canaries(|_| Outcome::TimedOut), 1);
        assert_eq!(fixture.status("a").health_status, health_status);
    }
}

#[test]
fn a_replica_recovers_if_its_trial_request_fails_but_the_canary_succeeds() {
    let mut fixture = pair();
    fail(&mut fixture, "a", Outcome::Fault, 3);
    fixture.wait(15.1);
    let trial = send_to(&mut fixture, "a", stream(10));
    fixture.finish(trial, Outcome::InternalError);
    fixture.respond_to_canaries(|_| Outcome::Completed);
    assert_eq!(fixture.status("a").health_status, HealthStatus::Healthy);
}

#[test]
fn client_errors_and_501_never_eject() {
    let mut fixture = pair();
    for status in [400, 404, 422, 501] {
        fail(&mut fixture, "a", Outcome::of_error_status(status), 50);
    }
    assert_eq!(fixture.status("a").health_status, HealthStatus::Healthy);
}

#[test]
fn a_500_counts_against_vllm_but_not_against_llama_cpp() {
    for (engine, expected) in [(EngineKind::Vllm, HealthStatus::Ejected), (EngineKind::Llamacpp, HealthStatus::Healthy)]
    {
        let replicas = vec![ReplicaSpec { engine, ..replica("a", None) }];
        let mut fixture = Fixture::new("", vec![ModelRoute { replicas, ..model("m", &[], None) }]);
        fail(&mut fixture, "a", Outcome::of_error_status(500), 3);
        assert_eq!(fixture.status("a").health_status, expected);
    }
}

#[test]
fn streams_that_time_out_eject_the_replica_only_if_its_engine_has_not_finished() {
    for (running, health_status) in [(0, HealthStatus::Healthy), (3, HealthStatus::Ejected)] {
        let mut fixture = Fixture::new("", vec![model("m", &["a"], None)]);
        let sent = fixture.send_many(3);
        for request in &sent {
            fixture.token(*request);
        }
        fixture.scrape("a", stats(running, 0, 5));
        for request in &sent {
            fixture.finish(*request, Outcome::TimedOut);
        }
        fixture.wait(5.0);
        fixture.respond_to_canaries(|_| Outcome::TimedOut);
        assert_eq!(fixture.status("a").health_status, health_status);
    }
}

#[test]
fn a_queue_does_not_drain_into_a_replica_that_rejects_requests() {
    let mut fixture = Fixture::new("admission: {targetWaitingPerReplica: 0}", vec![model("m", &["a", "b"], Some(4))]);
    fail(&mut fixture, "a", Outcome::TurnedAway, 1);
    let sent = fixture.send_many(10);
    fixture.wait(0.3);
    assert_eq!((fixture.route(sent[4]), fixture.queued()), (vec!["a".to_owned(), "b".to_owned()], 5));
}

#[test]
fn a_busy_engine_is_avoided_but_not_ejected() {
    let mut fixture = pair();
    for _ in 0..10 {
        fail(&mut fixture, "a", Outcome::of_error_status(503), 1);
        assert_eq!(fixture.try_route(), ["b", "a"]);
        fixture.wait(4.0);
    }
    assert_eq!(fixture.status("a").health_status, HealthStatus::Healthy);
}

#[test]
fn a_timeout_counts_only_if_the_replica_made_no_progress_on_any_request() {
    for (others_advance, expected) in [(true, HealthStatus::Healthy), (false, HealthStatus::Ejected)] {
        let mut fixture = Fixture::new("", vec![model("m", &["a"], None)]);
        let sent = fixture.send_many(4);
        fixture.wait(1.0);
        if others_advance {
            fixture.token(sent[3]);
        }
        for request in &sent[..3] {
            fixture.finish(*request, Outcome::TimedOut);
        }
        fixture.respond_to_canaries(|_| Outcome::TimedOut);
        assert_eq!(fixture.status("a").health_status, expected);
    }
}

#[test]
fn ejected_replicas_are_still_tried_when_all_are_down() {
    let mut fixture = pair();
    for name in ["a", "b"] {
        fixture.probe(name, Probe::Down);
    }
    assert_eq!(fixture.try_route().len(), 2);
}

#[test]
fn a_replica_that_comes_back_is_used_at_once() {
    let mut fixture = pair();
    for _ in 0..3 {
        fixture.dispatcher.attempt_failed(replica("a", None).address, FailedAttempt::Unreachable, fixture.now);
    }
    assert_eq!(fixture.try_route(), ["b"]);
    fixture.probe("a", Probe::Down);
    fixture.scrape("a", stats(0, 0, 0));
    assert_eq!(fixture.status("a").health_status, HealthStatus::Healthy);
}

#[test]
fn slow_probes_eject_only_a_replica_that_also_does_no_work() {
    for (works, expected) in [(true, HealthStatus::Healthy), (false, HealthStatus::Ejected)] {
        let mut fixture = Fixture::new("", vec![model("m", &["a"], None)]);
        let request = fixture.send();
        for _ in 0..3 {
            fixture.wait(4.0);
            if works {
                fixture.token(request);
            }
            fixture.probe("a", Probe::TimedOut);
        }
        assert_eq!(fixture.status("a").health_status, expected);
    }
}

#[test]
fn a_fallback_serves_the_queue_until_the_model_recovers() {
    let main = ModelRoute { fallbacks: vec!["gone".into(), "f".into()], ..model("m", &["a"], Some(1)) };
    let mut fixture = Fixture::new("admission: {targetWaitingPerReplica: 0}", vec![main, model("f", &["z"], None)]);
    let sent = fixture.send_many(2);
    assert!(fixture.route(sent[1]).is_empty(), "a full model is waited for");
    fixture.probe("a", Probe::Down);
    assert_eq!(&*fixture.decision(sent[1]).unwrap().as_ref().unwrap().served_model, "f");
    fixture.probe("z", Probe::Down);
    fixture.finish(sent[0], Outcome::NoVerdict);
    assert_eq!(fixture.try_route(), ["a"], "an ejected fallback is no better");
    fixture.probe("z", Probe::NoMetrics);
    fixture.probe("a", Probe::NoMetrics);
    assert_eq!(fixture.try_route(), ["a"]);
}

#[test]
fn a_queue_wakes_when_a_cooldown_ends() {
    let mut fixture = Fixture::new("admission: {targetWaitingPerReplica: 0}", vec![model("m", &["a", "b"], Some(1))]);
    fail(&mut fixture, "a", Outcome::Fault, 3);
    let sent = fixture.send_many(2);
    assert!(fixture.route(sent[1]).is_empty());
    fixture.wait(15.0);
    assert_eq!(fixture.route(sent[1])[0], "a");
}

#[test]
fn a_stalled_engine_is_ejected_until_it_makes_progress() {
    for demand in [stream(10), Demand { stream: false, ..stream(10) }] {
        let mut fixture = pair();
        fixture.scrape("a", EngineStats { kv_usage: Some(0.0), ..stats(0, 0, 5) });
        let request = send_to(&mut fixture, "a", demand);
        scrape_for(&mut fixture, 28, |_| stats(1, 0, 5));
        assert_eq!(fixture.status("a").health_status, HealthStatus::Healthy);
        scrape_for(&mut fixture, 4, |_| stats(1, 0, 5));
        fixture.finish(request, Outcome::NoVerdict);
        scrape_for(&mut fixture, 600, |_| stats(1, 0, 5));
        assert_eq!(fixture.try_route(), ["b"]);
        fixture.scrape("a", stats(1, 0, 6));
        assert_eq!(fixture.status("a").health_status, HealthStatus::Healthy);
    }
}

#[test]
fn a_hang_is_detected_even_if_each_client_disconnects_early() {
    let mut fixture = Fixture::new("", vec![model("m", &["a"], None)]);
    let mut statuses = Vec::new();
    for _ in 0..10 {
        let request = fixture.send();
        scrape_for(&mut fixture, 4, |_| stats(0, 0, 5));
        fixture.finish(request, Outcome::NoVerdict);
        statuses.push(fixture.status("a").health_status);
    }
    assert_eq!((statuses[0], statuses[9]), (HealthStatus::Healthy, HealthStatus::Ejected));
}

#[test]
fn long_prefill_and_long_unstreamed_responses_are_not_hangs() {
    let mut fixture = pair();
    let request = send_to(&mut fixture, "a", stream(100_000));
    scrape_for(&mut fixture, 300, |_| stats(1, 0, 5));
    assert_eq!(fixture.status("a").health_status, HealthStatus::Healthy);
    fixture.finish(request, Outcome::Completed);

    send_to(&mut fixture, "a", Demand { stream: false, ..stream(10) });
    scrape_for(&mut fixture, 600, |second| stats(1, 0, 6 + second));
    scrape_for(&mut fixture, 600, |_| EngineStats { counts_live: false, ..stats(1, 0, 9999) });
    assert_eq!(fixture.status("a").health_status, HealthStatus::Healthy);
}
