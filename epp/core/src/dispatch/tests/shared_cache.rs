//! Tests of isolating teams on engines whose prefix cache takes no salt.

use llmgw_tenancy::{CacheUse, millis};

use super::*;

fn llama_cpp() -> Fixture {
    let replicas = vec![ReplicaSpec { engine: EngineKind::Llamacpp, ..replica("a", Some(100)) }];
    let mut fixture = Fixture::new("auth: {enabled: true}", vec![ModelRoute { replicas, ..model("m", &[], None) }]);
    fixture.dispatcher.shared_caches.connected(fixture.now);
    fixture.scrape("a", stats(0, 0, 0));
    fixture
}

fn may_use_cache(fixture: &mut Fixture, salt: Option<u64>) -> bool {
    let mut demand = stream(10);
    demand.caller.salt = salt;
    let request = fixture.submit("m", demand);
    let grant = fixture.decision(request).cloned().unwrap().unwrap();
    fixture.finish(request, Outcome::Completed);
    grant.prompt_cache == PromptCache::Usable
}

#[test]
fn a_second_team_disables_the_cache_until_the_engine_restarts() {
    let mut fixture = llama_cpp();
    let allowed = [Some(1), Some(1), Some(2), Some(1), Some(2), None].map(|salt| may_use_cache(&mut fixture, salt));
    assert_eq!(allowed, [true, true, false, false, false, false]);
    fixture.wait(3600.0);
    fixture.scrape("a", stats(0, 0, 500));
    assert!(!may_use_cache(&mut fixture, Some(1)), "an idle slot keeps its prompt");
    fixture.scrape("a", stats(0, 0, 7));
    assert!(may_use_cache(&mut fixture, Some(1)));
}

#[test]
fn the_teams_that_used_an_endpoints_cache_are_remembered_when_it_moves_to_another_model() {
    let mut fixture = llama_cpp();
    assert!(may_use_cache(&mut fixture, Some(1)));
    fixture.apply(Vec::new(), 1);
    let replicas = vec![ReplicaSpec { engine: EngineKind::Llamacpp, ..replica("a", Some(100)) }];
    fixture.apply(vec![ModelRoute { replicas, ..model("renamed", &[], None) }], 1);
    let mut demand = stream(10);
    demand.caller.salt = Some(2);
    let request = fixture.submit("renamed", demand);
    assert_eq!(fixture.decision(request).cloned().unwrap().unwrap().prompt_cache, PromptCache::Shared);
}

#[test]
fn with_auth_on_a_grant_has_a_media_salt_even_for_a_team_that_shares_its_cache() {
    for (settings, expected) in [("auth: {enabled: true}", Some(0)), ("", None)] {
        let mut fixture = Fixture::new(settings, vec![model("m", &["a"], None)]);
        let request = fixture.send();
        assert_eq!(fixture.decision(request).cloned().unwrap().unwrap().media_salt, expected);
    }
}

#[test]
fn teams_that_opt_in_share_the_cache() {
    let mut fixture = llama_cpp();
    assert_eq!([None, None, Some(1), None].map(|salt| may_use_cache(&mut fixture, salt)), [true, true, false, false]);
}

#[test]
fn a_team_at_another_picker_or_a_lost_controller_connection_disables_the_cache() {
    let mut fixture = llama_cpp();
    fixture.dispatcher.shared_caches.disconnected();
    assert!(!may_use_cache(&mut fixture, Some(1)));
    fixture.dispatcher.shared_caches.connected(fixture.now);
    assert!(!may_use_cache(&mut fixture, Some(1)), "the other pickers have yet to tell");
    fixture.wait(3.0);
    assert!(may_use_cache(&mut fixture, Some(1)));
    fixture.dispatcher.shared_caches.learn("m", CacheUse { salt: 2, until: millis(fixture.now) });
    assert!(!may_use_cache(&mut fixture, Some(1)));
}

#[test]
fn an_engine_that_takes_a_salt_always_uses_its_cache() {
    let mut fixture = Fixture::new("auth: {enabled: true}", vec![model("m", &["a"], None)]);
    assert_eq!([Some(1), Some(2), None].map(|salt| may_use_cache(&mut fixture, salt)), [true; 3]);
}

#[test]
fn a_llama_cpp_that_is_declared_as_another_engine_is_known_by_its_list_of_models() {
    let mut fixture = Fixture::new("auth: {enabled: true}", vec![model("m", &["a"], Some(100))]);
    fixture.dispatcher.shared_caches.connected(fixture.now);
    let listing = crate::adapter::ModelList::read(br#"{"data": [{"id": "m", "owned_by": "llamacpp"}]}"#).unwrap();
    fixture.dispatcher.listed(fixture.status("a").id, Probe::NoMetrics, &listing, fixture.now);
    assert_eq!([Some(1), Some(2)].map(|salt| may_use_cache(&mut fixture, salt)), [true, false]);
}
