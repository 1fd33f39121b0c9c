//! Tests of routing requests for LoRA adapters.

use serde_json::json;

use super::*;
use crate::adapter::ModelList;

fn tuned(engines: [EngineKind; 2]) -> Fixture {
    let mut route = model("m", &["a", "b"], Some(100));
    for (replica, engine) in route.replicas.iter_mut().zip(engines) {
        replica.engine = engine;
        replica.takes_adapters = engine != EngineKind::Llamacpp;
    }
    route.adapters = vec![Adapter::new("tuned", "/v1")];
    route.fallbacks = vec!["other".into()];
    Fixture::new("", vec![route, model("other", &["o"], None)])
}

fn list(fixture: &mut Fixture, replica: &str, source: &str) {
    let listing = json!({"data": [{"id": "m", "root": null}, {"id": "tuned", "root": source}]}).to_string();
    fixture.dispatcher.listed(
        fixture.status(replica).id,
        Probe::Scraped(stats(0, 0, 0)),
        &ModelList::read(listing.as_bytes()).unwrap(),
        fixture.now,
    );
}

fn grant(fixture: &mut Fixture) -> Grant {
    let request = fixture.submit("tuned", stream(10));
    fixture.decision(request).cloned().unwrap().unwrap()
}

#[test]
fn an_adapter_stays_on_one_replica_until_that_replica_is_much_busier_than_another() {
    let mut fixture = tuned([EngineKind::Vllm; 2]);
    let first = grant(&mut fixture);
    assert!(first.missing_adapter.is_some() && first.replicas.len() == 1, "a backup must have it loaded");
    // The first replica is preferred even while it is still loading the adapter.
    assert_eq!(grant(&mut fixture).replicas, first.replicas);
    fixture.dispatcher.adapter_loaded(fixture.tickets[0]);
    for _ in 2..17 {
        assert_eq!(grant(&mut fixture), Grant { missing_adapter: None, ..first.clone() });
    }
    let spilled = grant(&mut fixture);
    assert!(spilled.missing_adapter.is_some() && spilled.replicas[1] == first.replicas[0]);
}

#[test]
fn an_adapter_is_loaded_again_if_its_source_differs_or_the_engine_has_restarted() {
    let mut fixture = tuned([EngineKind::Vllm, EngineKind::Llamacpp]);
    list(&mut fixture, "a", "/v0");
    assert!(grant(&mut fixture).missing_adapter.is_some());
    list(&mut fixture, "a", "/v1");
    assert!(grant(&mut fixture).missing_adapter.is_none());
    fixture.scrape("a", stats(0, 0, 100));
    fixture.scrape("a", stats(0, 0, 0));
    assert!(grant(&mut fixture).missing_adapter.is_some());
    assert_eq!(fixture.inflight("b"), 0);
}

#[test]
fn an_idle_replica_that_cannot_serve_the_adapter_neither_causes_refusals_nor_delays_a_retry() {
    let mut fixture = tuned([EngineKind::Vllm, EngineKind::Llamacpp]);
    let mut retry = stream(10);
    retry.caller.avoided.push(replica("a", None).address);
    let retry = fixture.submit("tuned", retry);
    assert_eq!(fixture.route(retry), ["a"]);
    let all = Vec::from_iter((0..200).map(|_| fixture.submit("tuned", stream(10))));
    assert!(all.into_iter().all(|request| fixture.error(request).is_none()) && fixture.queued() > 90);
}

#[test]
fn an_adapter_request_to_sglang_is_refused_without_fallback_until_the_engine_lists_the_adapter() {
    let mut fixture = tuned([EngineKind::Sglang, EngineKind::Llamacpp]);
    let refusal = fixture.dispatcher.submit("tuned".into(), stream(10), 0, 0, fixture.now);
    assert_eq!(refusal, Err(Error::NoReplica("tuned".into())));
    list(&mut fixture, "a", "/v1");
    let grant = grant(&mut fixture);
    assert_eq!((&*grant.served_model, &*grant.engine_model), ("tuned", "m:tuned"));
}

#[test]
fn sglang_is_not_sent_an_adapter_on_the_routes_where_it_would_use_the_base_model() {
    for api in [Api::Responses, Api::Rerank] {
        let demand = Demand { api: Some(api), ..stream(10) };
        let mut fixture = tuned([EngineKind::Sglang, EngineKind::Vllm]);
        list(&mut fixture, "a", "/v1");
        let request = fixture.submit("tuned", demand.clone());
        assert_eq!(fixture.route(request), ["b"]);

        let mut fixture = tuned([EngineKind::Sglang; 2]);
        list(&mut fixture, "a", "/v1");
        let refusal = fixture.dispatcher.submit("tuned".into(), demand, 0, 0, fixture.now);
        assert_eq!(refusal, Err(Error::AdapterRoute("tuned".into())));
        assert_eq!(&*grant(&mut fixture).engine_model, "m:tuned");
    }
}
