//! Tests of detecting that the engine at a replica's address serves another model.

use super::{scheduling::with, *};
use crate::adapter::ModelList;

fn managed(replicas: &[&str]) -> ModelRoute {
    let replicas = replicas.iter().map(|name| ReplicaSpec { listed_as: Some("m".into()), ..replica(name, Some(1)) });
    ModelRoute { replicas: replicas.collect(), ..model("m", &[], None) }
}

fn started_at(time: u64) -> Probe {
    Probe::Scraped(EngineStats { start_time: Some(time), ..stats(0, 0, 0) })
}

/// Probes `a` as a prober does, and returns whether the engine there was asked for its models.
fn probe_and_list(fixture: &mut Fixture, probe: Probe, serves: &str) -> bool {
    let id = fixture.status("a").id;
    let is_asked = fixture.dispatcher.wants_listing(id, probe, fixture.now);
    if is_asked {
        let listing = ModelList::read(format!(r#"{{"data":[{{"id":"{serves}"}}]}}"#).as_bytes()).unwrap();
        fixture.dispatcher.listed(id, probe, &listing, fixture.now);
    } else {
        fixture.probe("a", probe);
    }
    is_asked
}

#[test]
fn an_engine_is_asked_for_its_models_only_when_it_may_be_a_new_one() {
    let mut fixture = Fixture::new("", vec![managed(&["a"])]);
    let probes = [started_at(1), started_at(1), Probe::TimedOut, Probe::Down, started_at(2), started_at(2)];
    assert_eq!(probes.map(|probe| probe_and_list(&mut fixture, probe, "m")), [true, false, false, false, true, false]);
    assert_eq!(
        [Probe::Scraped(stats(0, 0, 0)); 2].map(|without_start_time| probe_and_list(
            &mut fixture,
            without_start_time,
            "m"
        )),
        [true, true]
    );
    assert_eq!(fixture.status("a").health_status, HealthStatus::Healthy);
}

#[test]
fn an_endpoint_may_list_any_model_name_but_is_unhealthy_if_it_changes() {
    let mut fixture = Fixture::new("", vec![model("m", &["a"], None)]);
    // The endpoint is healthy while it lists the name that it listed first, or the model's own name.
    let is_healthy = ["one.gguf", "one.gguf", "two.gguf", "one.gguf", "two.gguf", "m", "one.gguf"].map(|name| {
        probe_and_list(&mut fixture, Probe::NoMetrics, name);
        fixture.status("a").health_status == HealthStatus::Healthy
    });
    assert_eq!(is_healthy, [true, true, false, true, false, true, false]);
}

#[test]
fn an_endpoint_that_lists_another_declared_model_is_ejected_unless_both_models_name_its_address() {
    for (others_replica, expected) in [("z", HealthStatus::Ejected), ("a2", HealthStatus::Healthy)] {
        let replicas = vec![ReplicaSpec { engine: EngineKind::Llamacpp, ..replica("a", None) }];
        let route = ModelRoute { replicas, ..model("m", &[], None) };
        let mut fixture = Fixture::new("", vec![route, model("other", &[others_replica], None)]);
        probe_and_list(&mut fixture, Probe::NoMetrics, "other");
        assert_eq!(fixture.status("a").health_status, expected, "unless both Models name its address");
    }
}

#[test]
fn an_engine_serving_another_model_is_never_selected_even_as_a_backup() {
    let mut fixture = Fixture::new("", vec![managed(&["a", "b"])]);
    probe_and_list(&mut fixture, started_at(1), "m");
    probe_and_list(&mut fixture, started_at(2), "other");
    assert_eq!((fixture.status("a").health_status, fixture.try_route()), (HealthStatus::Ejected, vec!["b".to_owned()]));
    fixture.probe("b", Probe::Down);
    assert_eq!(fixture.try_route(), ["b"], "not even when all are ejected");
}

#[test]
fn a_queue_is_not_handed_to_another_models_engine() {
    let mut fixture = Fixture::new("admission: {targetWaitingPerReplica: 0}", vec![managed(&["a", "b"])]);
    probe_and_list(&mut fixture, Probe::Down, "m");
    let sent = fixture.send_many(2);
    probe_and_list(&mut fixture, Probe::NoMetrics, "other");
    assert_eq!((fixture.route(sent[1]).len(), fixture.queued()), (0, 1));
}

#[test]
fn a_model_whose_only_address_serves_another_model_has_no_replica_until_its_own_engine_is_back() {
    let mut fixture = Fixture::new("", vec![managed(&["a"])]);
    probe_and_list(&mut fixture, started_at(1), "other");
    for probe in [Probe::Down, started_at(2)] {
        fixture.probe("a", probe);
        let refusal = fixture.dispatcher.submit("m".into(), stream(10), 0, 0, fixture.now);
        assert_eq!(refusal, Err(Error::NoReplica("m".into())));
    }
    probe_and_list(&mut fixture, started_at(2), "m");
    assert_eq!(fixture.try_route(), ["a"]);
}

#[test]
fn a_queued_request_is_refused_when_its_only_allowed_address_begins_to_serve_another_model() {
    let pinned = with(stream(10), |caller| caller.pin = Some("a".into()));
    let kept = with(stream(10), |caller| caller.subset = Some(vec![(replica("a", None).address.ip(), None)]));
    for (demand, sibling) in [(pinned, Probe::NoMetrics), (kept, Probe::Down)] {
        let mut fixture = Fixture::new("admission: {targetWaitingPerReplica: 0}", vec![managed(&["a", "b"])]);
        fixture.probe("b", sibling);
        let [_, queued] = [0; 2].map(|_| fixture.submit("m", demand.clone()));
        assert_eq!(fixture.queued(), 1);
        probe_and_list(&mut fixture, started_at(1), "other");
        assert_eq!(fixture.error(queued), Some(Error::NoReplica("m".into())));
    }
}

#[test]
fn a_dead_llama_cpp_gets_no_requests_until_its_address_lists_the_model_again() {
    let replicas = vec![ReplicaSpec { engine: EngineKind::Llamacpp, ..replica("a", None) }];
    let mut fixture = Fixture::new("", vec![ModelRoute { replicas, ..model("m", &[], None) }]);
    probe_and_list(&mut fixture, Probe::Down, "m");
    assert_eq!(fixture.dispatcher.submit("m".into(), stream(10), 0, 0, fixture.now), Err(Error::NoReplica("m".into())));
    probe_and_list(&mut fixture, Probe::NoMetrics, "m");
    assert_eq!(fixture.try_route(), ["a"]);
}
