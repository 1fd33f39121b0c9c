//! Tests of routing to external providers.

use super::*;

fn with_provider(name: &str, replicas: &[&str]) -> ModelRoute {
    let mut route = model(name, replicas, Some(1));
    route.replicas.push(ReplicaSpec::external("outside", Provider::new("p", "theirs", None), 2, 10));
    ModelRoute { is_external: replicas.is_empty(), ..route }
}

fn allowed(tenant: &str) -> Demand {
    let mut demand = from(GOLD, tenant, 10);
    demand.caller.allows_external = true;
    demand.caller.salt = Some(7);
    demand
}

#[test]
fn a_provider_takes_overflow_that_allows_external_and_is_never_a_backup() {
    let mut fixture = Fixture::new("admission: {targetWaitingPerReplica: 0}", vec![with_provider("m", &["a"])]);
    let first = fixture.submit("m", allowed("free"));
    assert_eq!(fixture.route(first), ["a"]);
    let kept = fixture.submit("m", from(GOLD, "free", 10));
    let later = [(); 3].map(|()| fixture.submit("m", allowed("free")));
    assert_eq!(
        [kept, later[0], later[1], later[2]].map(|request| fixture.route(request).join("")),
        ["", "outside", "outside", ""]
    );
    let grant = fixture.decision(later[0]).cloned().unwrap().unwrap();
    assert_eq!((&*grant.engine_model, grant.salt), ("theirs", None));

    fixture.finish(later[0], Outcome::Completed);
    assert_eq!((fixture.route(kept).len(), fixture.route(later[2])), (0, vec!["outside".into()]));
    fixture.finish(first, Outcome::Completed);
    assert_eq!(fixture.route(kept), ["a"]);
}

#[test]
fn an_external_fallback_serves_only_callers_that_allow_external() {
    let local = ModelRoute { fallbacks: vec!["cloud".into()], ..model("m", &["a"], None) };
    let mut fixture = Fixture::new("", vec![local, with_provider("cloud", &[])]);
    fixture.probe("a", Probe::Down);
    let free = fixture.submit("m", allowed("free"));
    let kept = fixture.send();
    assert_eq!([fixture.route(free), fixture.route(kept)], [["outside"], ["a"]]);
    let refusal = fixture.dispatcher.submit("cloud".into(), stream(10), 0, 9, fixture.now);
    assert_eq!(refusal, Err(Error::ExternalForbidden("cloud".into())));
}
