//! Tests of holding requests for models that scale to zero, and of the load that is reported for autoscaling.

use super::*;

fn on_demand(name: &str, replicas: &[&str]) -> ModelRoute {
    ModelRoute { hold: Some(Duration::from_secs(100)), ..model(name, replicas, Some(1)) }
}

fn loads(fixture: &mut Fixture) -> Vec<(String, f64)> {
    fixture
        .dispatcher
        .take_loads(fixture.now)
        .into_iter()
        .map(|(model, load)| (model.to_string(), load.sequences))
        .collect()
}

#[test]
fn a_request_for_a_model_without_replicas_is_held_past_the_queue_ttl_until_the_hold_ends() {
    let mut fixture = Fixture::new("", vec![on_demand("m", &[])]);
    let early = fixture.send();
    fixture.wait(50.0);
    let late = fixture.send();
    fixture.wait(49.0);
    assert_eq!((fixture.error(early), loads(&mut fixture)), (None, vec![("m".into(), 2.0)]));
    fixture.wait(2.0);
    assert_eq!(fixture.error(early), Some(Error::StillStarting("m".into(), Duration::from_secs(100))));
    fixture.apply(vec![on_demand("m", &["a"])], 1);
    assert_eq!(fixture.route(late), ["a"]);
}

#[test]
fn a_request_that_is_queued_when_the_last_replica_goes_is_held_too() {
    let mut fixture =
        Fixture::new("admission: {targetWaitingPerReplica: 0, holdTimeout: 60s}", vec![on_demand("m", &["a"])]);
    let queued = fixture.send_many(2)[1];
    fixture.apply(vec![on_demand("m", &[])], 1);
    fixture.wait(61.0);
    assert_eq!(fixture.error(queued), Some(Error::StillStarting("m".into(), Duration::from_secs(60))));
}

#[test]
fn a_fallback_responds_at_once_and_the_model_is_still_woken() {
    let mut fixture = Fixture::new(
        "",
        vec![ModelRoute { fallbacks: vec!["f".into()], ..on_demand("m", &[]) }, model("f", &["a"], None)],
    );
    assert_eq!(fixture.try_route(), ["a"]);
    assert_eq!(loads(&mut fixture), [("m".into(), 0.0), ("f".into(), 0.0)]);
    assert_eq!(loads(&mut fixture), []);
}

#[test]
fn load_is_the_mean_of_queued_and_in_flight_requests() {
    let tight = ReplicaSpec { target_waiting: Some(0), ..replica("a", Some(1)) };
    let mut fixture = Fixture::new("", vec![ModelRoute { replicas: vec![tight], ..model("m", &[], None) }]);
    let requests = fixture.send_many(3);
    fixture.wait(1.0);
    assert_eq!(fixture.queued(), 2);
    fixture.finish(requests[0], Outcome::Completed);
    fixture.finish(requests[2], Outcome::NoVerdict);
    fixture.wait(3.0);
    assert_eq!(loads(&mut fixture), [("m".into(), 1.5)]);
    fixture.finish(requests[1], Outcome::Completed);
    fixture.wait(1.0);
    assert_eq!(loads(&mut fixture), []);
}

#[test]
fn load_reports_the_rate_of_responses_and_of_those_that_miss_the_ttft_or_tpot_target() {
    let slo =
        Some(llmgw_fleet::LatencyLimits { ttft: Some(Duration::from_secs(2)), tpot: Some(Duration::from_secs(1)) });
    let mut fixture = Fixture::new("", vec![ModelRoute { slo, ..model("m", &["a"], None) }]);
    for (first, second) in [(2.0, 1.0), (2.5, 0.5), (1.0, 1.5), (1.0, 0.5)] {
        let request = fixture.send();
        for gap in [first, second] {
            fixture.wait(gap);
            fixture.token(request);
        }
        fixture.dispatcher.finish(
            fixture.tickets[request],
            Outcome::Completed,
            Usage { completion: 2, ..Usage::default() },
            fixture.now,
        );
    }
    let (_, load) = fixture.dispatcher.take_loads(fixture.now).remove(0);
    assert_eq!((load.answers, load.misses), (0.4, 0.2));
}
