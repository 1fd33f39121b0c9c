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
    let mut rig = Fixture::new("admission: {targetWaitingPerReplica: 0}", vec![with_provider("m", &["a"])]);
    let first = rig.submit("m", allowed("free"));
    assert_eq!(rig.route(first), ["a"]);
    let kept = rig.submit("m", from(GOLD, "free", 10));
    let later = [(); 3].map(|()| rig.submit("m", allowed("free")));
    assert_eq!(
        [kept, later[0], later[1], later[2]].map(|request| rig.route(request).join("")),
        ["", "outside", "outside", ""]
    );
    let grant = rig.decision(later[0]).cloned().unwrap().unwrap();
    assert_eq!((&*grant.engine_model, grant.salt), ("theirs", None));

    rig.finish(later[0], Outcome::Completed);
    assert_eq!((rig.route(kept).len(), rig.route(later[2])), (0, vec!["outside".into()]));
    rig.finish(first, Outcome::Completed);
    assert_eq!(rig.route(kept), ["a"]);
}

#[test]
fn an_external_fallback_serves_only_callers_that_allow_external() {
    let local = ModelRoute { fallbacks: vec!["cloud".into()], ..model("m", &["a"], None) };
    let mut rig = Fixture::new("", vec![local, with_provider("cloud", &[])]);
    rig.probe("a", Probe::Down);
    let free = rig.submit("m", allowed("free"));
    let kept = rig.send();
    assert_eq!([rig.route(free), rig.route(kept)], [["outside"], ["a"]]);
    let refusal = rig.dispatcher.submit("cloud".into(), stream(10), 0, 9, rig.now);
    assert_eq!(refusal, Err(Error::ExternalForbidden("cloud".into())));
}
