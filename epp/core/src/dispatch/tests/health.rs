//! Tests of ejecting replicas, canary requests and recovery.

use super::*;

fn pair() -> Fixture {
    Fixture::new("", vec![model("m", &["a", "b"], None)])
}

/// Sends requests until one goes to `name`, and withdraws the others.
fn send_to(rig: &mut Fixture, name: &str, demand: Demand) -> usize {
    for _ in 0..100 {
        let request = rig.submit("m", demand.clone());
        if rig.route(request)[0] == name {
            return request;
        }
        rig.finish(request, Outcome::NoVerdict);
    }
    panic!("{name} gets no requests");
}

/// Ends `times` requests on the replica `name` with `outcome`. Any canary that follows gets the same outcome.
fn fail(rig: &mut Fixture, name: &str, outcome: Outcome, times: usize) {
    for _ in 0..times {
        let request = send_to(rig, name, stream(10));
        rig.finish(request, outcome);
        rig.respond_to_canaries(|_| outcome);
    }
}

fn scrape_for(rig: &mut Fixture, seconds: u64, stats: impl Fn(u64) -> EngineStats) {
    for second in (0..seconds).step_by(2) {
        rig.wait(2.0);
        rig.scrape("a", stats(second));
    }
}

#[test]
fn consecutive_failures_eject_for_a_cooldown_that_doubles() {
    let mut rig = pair();
    fail(&mut rig, "a", Outcome::Fault, 2);
    fail(&mut rig, "a", Outcome::Completed, 1);
    fail(&mut rig, "a", Outcome::Fault, 3);
    rig.wait(14.9);
    assert_eq!(rig.try_route(), ["b"]);
    rig.wait(0.2);
    let trial = send_to(&mut rig, "a", stream(10));
    assert_eq!(rig.try_route(), ["b"], "one trial at a time");
    rig.finish(trial, Outcome::Fault);
    rig.respond_to_canaries(|_| Outcome::Fault);
    rig.wait(29.9);
    assert_eq!(rig.status("a").health_status, HealthStatus::Ejected);
    rig.wait(0.2);
    let trial = send_to(&mut rig, "a", stream(10));
    rig.token(trial);
    assert_eq!(rig.status("a").health_status, HealthStatus::Healthy);
}

#[test]
fn failed_requests_never_eject_a_replica_whose_canaries_succeed() {
    let main = ModelRoute { fallbacks: vec!["f".into()], ..model("m", &["a"], None) };
    let mut rig = Fixture::new("", vec![main, model("f", &["z"], None)]);
    // The engine serves only embeddings, and answers 500 on every other route.
    let engine = |api| if api == Api::Embeddings { Outcome::Completed } else { Outcome::InternalError };
    let mut canaries = 0;
    for outcome in [Outcome::InternalError, Outcome::Fault].repeat(15) {
        let request = rig.send();
        rig.dispatcher.attempt_failed(replica("a", None).address, FailedAttempt::ConnectionLost, rig.now);
        rig.finish(request, outcome);
        assert_eq!(rig.try_route(), ["a"], "also while its canary is under way");
        canaries += rig.respond_to_canaries(engine);
    }
    assert_eq!(canaries, 15);
}

#[test]
fn a_canary_timeout_does_not_eject_a_replica_that_has_a_request_in_flight() {
    for (is_busy, health_status) in [(true, HealthStatus::Healthy), (false, HealthStatus::Ejected)] {
        let mut rig = Fixture::new("", vec![model("m", &["a"], Some(8))]);
        rig.wait(1.0);
        for outcome in [Outcome::Completed, Outcome::Fault, Outcome::Fault, Outcome::Fault] {
            let request = rig.send();
            rig.finish(request, outcome);
        }
        if is_busy {
            rig.send();
        }
        rig.wait(5.0);
        assert_eq!(rig.respond_to_canaries(|_| Outcome::TimedOut), 1);
        assert_eq!(rig.status("a").health_status, health_status);
    }
}

#[test]
fn a_replica_recovers_if_its_trial_request_fails_but_the_canary_succeeds() {
    let mut rig = pair();
    fail(&mut rig, "a", Outcome::Fault, 3);
    rig.wait(15.1);
    let trial = send_to(&mut rig, "a", stream(10));
    rig.finish(trial, Outcome::InternalError);
    rig.respond_to_canaries(|_| Outcome::Completed);
    assert_eq!(rig.status("a").health_status, HealthStatus::Healthy);
}

#[test]
fn client_errors_and_501_never_eject() {
    let mut rig = pair();
    for status in [400, 404, 422, 501] {
        fail(&mut rig, "a", Outcome::of_error_status(status), 50);
    }
    assert_eq!(rig.status("a").health_status, HealthStatus::Healthy);
}

#[test]
fn a_500_counts_against_vllm_but_not_against_llama_cpp() {
    for (engine, expected) in [(EngineKind::Vllm, HealthStatus::Ejected), (EngineKind::Llamacpp, HealthStatus::Healthy)]
    {
        let replicas = vec![ReplicaSpec { engine, ..replica("a", None) }];
        let mut rig = Fixture::new("", vec![ModelRoute { replicas, ..model("m", &[], None) }]);
        fail(&mut rig, "a", Outcome::of_error_status(500), 3);
        assert_eq!(rig.status("a").health_status, expected);
    }
}

#[test]
fn streams_that_time_out_eject_the_replica_only_if_its_engine_has_not_finished() {
    for (running, health_status) in [(0, HealthStatus::Healthy), (3, HealthStatus::Ejected)] {
        let mut rig = Fixture::new("", vec![model("m", &["a"], None)]);
        let sent = rig.send_many(3);
        for request in &sent {
            rig.token(*request);
        }
        rig.scrape("a", stats(running, 0, 5));
        for request in &sent {
            rig.finish(*request, Outcome::TimedOut);
        }
        rig.wait(5.0);
        rig.respond_to_canaries(|_| Outcome::TimedOut);
        assert_eq!(rig.status("a").health_status, health_status);
    }
}

#[test]
fn a_queue_does_not_drain_into_a_replica_that_rejects_requests() {
    let mut rig = Fixture::new("admission: {targetWaitingPerReplica: 0}", vec![model("m", &["a", "b"], Some(4))]);
    fail(&mut rig, "a", Outcome::TurnedAway, 1);
    let sent = rig.send_many(10);
    rig.wait(0.3);
    assert_eq!((rig.route(sent[4]), rig.queued()), (vec!["a".to_owned(), "b".to_owned()], 5));
}

#[test]
fn a_busy_engine_is_avoided_but_not_ejected() {
    let mut rig = pair();
    for _ in 0..10 {
        fail(&mut rig, "a", Outcome::of_error_status(503), 1);
        assert_eq!(rig.try_route(), ["b", "a"]);
        rig.wait(4.0);
    }
    assert_eq!(rig.status("a").health_status, HealthStatus::Healthy);
}

#[test]
fn a_timeout_counts_only_if_the_replica_made_no_progress_on_any_request() {
    for (others_advance, expected) in [(true, HealthStatus::Healthy), (false, HealthStatus::Ejected)] {
        let mut rig = Fixture::new("", vec![model("m", &["a"], None)]);
        let sent = rig.send_many(4);
        rig.wait(1.0);
        if others_advance {
            rig.token(sent[3]);
        }
        for request in &sent[..3] {
            rig.finish(*request, Outcome::TimedOut);
        }
        rig.respond_to_canaries(|_| Outcome::TimedOut);
        assert_eq!(rig.status("a").health_status, expected);
    }
}

#[test]
fn ejected_replicas_are_still_tried_when_all_are_down() {
    let mut rig = pair();
    for name in ["a", "b"] {
        rig.probe(name, Probe::Down);
    }
    assert_eq!(rig.try_route().len(), 2);
}

#[test]
fn a_replica_that_comes_back_is_used_at_once() {
    let mut rig = pair();
    for _ in 0..3 {
        rig.dispatcher.attempt_failed(replica("a", None).address, FailedAttempt::Unreachable, rig.now);
    }
    assert_eq!(rig.try_route(), ["b"]);
    rig.probe("a", Probe::Down);
    rig.scrape("a", stats(0, 0, 0));
    assert_eq!(rig.status("a").health_status, HealthStatus::Healthy);
}

#[test]
fn slow_probes_eject_only_a_replica_that_also_does_no_work() {
    for (works, expected) in [(true, HealthStatus::Healthy), (false, HealthStatus::Ejected)] {
        let mut rig = Fixture::new("", vec![model("m", &["a"], None)]);
        let request = rig.send();
        for _ in 0..3 {
            rig.wait(4.0);
            if works {
                rig.token(request);
            }
            rig.probe("a", Probe::TimedOut);
        }
        assert_eq!(rig.status("a").health_status, expected);
    }
}

#[test]
fn a_fallback_serves_the_queue_until_the_model_recovers() {
    let main = ModelRoute { fallbacks: vec!["gone".into(), "f".into()], ..model("m", &["a"], Some(1)) };
    let mut rig = Fixture::new("admission: {targetWaitingPerReplica: 0}", vec![main, model("f", &["z"], None)]);
    let sent = rig.send_many(2);
    assert!(rig.route(sent[1]).is_empty(), "a full model is waited for");
    rig.probe("a", Probe::Down);
    assert_eq!(&*rig.decision(sent[1]).unwrap().as_ref().unwrap().served_model, "f");
    rig.probe("z", Probe::Down);
    rig.finish(sent[0], Outcome::NoVerdict);
    assert_eq!(rig.try_route(), ["a"], "an ejected fallback is no better");
    rig.probe("z", Probe::NoMetrics);
    rig.probe("a", Probe::NoMetrics);
    assert_eq!(rig.try_route(), ["a"]);
}

#[test]
fn a_queue_wakes_when_a_cooldown_ends() {
    let mut rig = Fixture::new("admission: {targetWaitingPerReplica: 0}", vec![model("m", &["a", "b"], Some(1))]);
    fail(&mut rig, "a", Outcome::Fault, 3);
    let sent = rig.send_many(2);
    assert!(rig.route(sent[1]).is_empty());
    rig.wait(15.0);
    assert_eq!(rig.route(sent[1])[0], "a");
}

#[test]
fn a_stalled_engine_is_ejected_until_it_makes_progress() {
    for demand in [stream(10), Demand { stream: false, ..stream(10) }] {
        let mut rig = pair();
        rig.scrape("a", EngineStats { kv_usage: Some(0.0), ..stats(0, 0, 5) });
        let request = send_to(&mut rig, "a", demand);
        scrape_for(&mut rig, 28, |_| stats(1, 0, 5));
        assert_eq!(rig.status("a").health_status, HealthStatus::Healthy);
        scrape_for(&mut rig, 4, |_| stats(1, 0, 5));
        rig.finish(request, Outcome::NoVerdict);
        scrape_for(&mut rig, 600, |_| stats(1, 0, 5));
        assert_eq!(rig.try_route(), ["b"]);
        rig.scrape("a", stats(1, 0, 6));
        assert_eq!(rig.status("a").health_status, HealthStatus::Healthy);
    }
}

#[test]
fn a_hang_is_detected_even_if_each_client_disconnects_early() {
    let mut rig = Fixture::new("", vec![model("m", &["a"], None)]);
    let mut standings = Vec::new();
    for _ in 0..10 {
        let request = rig.send();
        scrape_for(&mut rig, 4, |_| stats(0, 0, 5));
        rig.finish(request, Outcome::NoVerdict);
        standings.push(rig.status("a").health_status);
    }
    assert_eq!((standings[0], standings[9]), (HealthStatus::Healthy, HealthStatus::Ejected));
}

#[test]
fn long_prefill_and_long_unstreamed_responses_are_not_hangs() {
    let mut rig = pair();
    let request = send_to(&mut rig, "a", stream(100_000));
    scrape_for(&mut rig, 300, |_| stats(1, 0, 5));
    assert_eq!(rig.status("a").health_status, HealthStatus::Healthy);
    rig.finish(request, Outcome::Completed);

    send_to(&mut rig, "a", Demand { stream: false, ..stream(10) });
    scrape_for(&mut rig, 600, |second| stats(1, 0, 6 + second));
    scrape_for(&mut rig, 600, |_| EngineStats { counts_live: false, ..stats(1, 0, 9999) });
    assert_eq!(rig.status("a").health_status, HealthStatus::Healthy);
}
