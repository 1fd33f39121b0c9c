//! Tests of holding requests for models that scale to zero, and of the load that is reported for autoscaling.

use super::*;

fn on_demand(name: &str, replicas: &[&str]) -> ModelRoute {
    ModelRoute { hold: Some(Duration::from_secs(100)), ..model(name, replicas, Some(1)) }
}

fn loads(rig: &mut Fixture) -> Vec<(String, f64)> {
    rig.dispatcher.take_loads(rig.now).into_iter().map(|(model, load)| (model.to_string(), load.sequences)).collect()
}

#[test]
fn a_request_for_a_model_without_replicas_is_held_past_the_queue_ttl_until_the_hold_ends() {
    let mut rig = Fixture::new("", vec![on_demand("m", &[])]);
    let early = rig.send();
    rig.wait(50.0);
    let late = rig.send();
    rig.wait(49.0);
    assert_eq!((rig.error(early), loads(&mut rig)), (None, vec![("m".into(), 2.0)]));
    rig.wait(2.0);
    assert_eq!(rig.error(early), Some(Error::StillStarting("m".into(), Duration::from_secs(100))));
    rig.apply(vec![on_demand("m", &["a"])], 1);
    assert_eq!(rig.route(late), ["a"]);
}

#[test]
fn a_request_that_is_queued_when_the_last_replica_goes_is_held_too() {
    let mut rig =
        Fixture::new("admission: {targetWaitingPerReplica: 0, holdTimeout: 60s}", vec![on_demand("m", &["a"])]);
    let queued = rig.send_many(2)[1];
    rig.apply(vec![on_demand("m", &[])], 1);
    rig.wait(61.0);
    assert_eq!(rig.error(queued), Some(Error::StillStarting("m".into(), Duration::from_secs(60))));
}

#[test]
fn a_fallback_responds_at_once_and_the_model_is_still_woken() {
    let mut rig = Fixture::new(
        "",
        vec![ModelRoute { fallbacks: vec!["f".into()], ..on_demand("m", &[]) }, model("f", &["a"], None)],
    );
    assert_eq!(rig.try_route(), ["a"]);
    assert_eq!(loads(&mut rig), [("m".into(), 0.0), ("f".into(), 0.0)]);
    assert_eq!(loads(&mut rig), []);
}

#[test]
fn load_is_the_mean_of_queued_and_in_flight_requests() {
    let tight = ReplicaSpec { target_waiting: Some(0), ..replica("a", Some(1)) };
    let mut rig = Fixture::new("", vec![ModelRoute { replicas: vec![tight], ..model("m", &[], None) }]);
    let requests = rig.send_many(3);
    rig.wait(1.0);
    assert_eq!(rig.queued(), 2);
    rig.finish(requests[0], Outcome::Completed);
    rig.finish(requests[2], Outcome::NoVerdict);
    rig.wait(3.0);
    assert_eq!(loads(&mut rig), [("m".into(), 1.5)]);
    rig.finish(requests[1], Outcome::Completed);
    rig.wait(1.0);
    assert_eq!(loads(&mut rig), []);
}

#[test]
fn load_reports_the_rate_of_responses_and_of_those_that_miss_the_ttft_or_tpot_target() {
    let slo =
        Some(llmgw_fleet::LatencyLimits { ttft: Some(Duration::from_secs(2)), tpot: Some(Duration::from_secs(1)) });
    let mut rig = Fixture::new("", vec![ModelRoute { slo, ..model("m", &["a"], None) }]);
    for (first, second) in [(2.0, 1.0), (2.5, 0.5), (1.0, 1.5), (1.0, 0.5)] {
        let request = rig.send();
        for gap in [first, second] {
            rig.wait(gap);
            rig.token(request);
        }
        rig.dispatcher.finish(
            rig.tickets[request],
            Outcome::Completed,
            Usage { completion: 2, ..Usage::default() },
            rig.now,
        );
    }
    let (_, load) = rig.dispatcher.take_loads(rig.now).remove(0);
    assert_eq!((load.answers, load.misses), (0.4, 0.2));
}
