//! Tests of isolating teams on engines whose prefix cache takes no salt.

use llmgw_tenancy::{CacheUse, millis};

use super::*;

fn llama_cpp() -> Fixture {
    let replicas = vec![ReplicaSpec { engine: EngineKind::Llamacpp, ..replica("a", Some(100)) }];
    let mut rig = Fixture::new("auth: {enabled: true}", vec![ModelRoute { replicas, ..model("m", &[], None) }]);
    rig.dispatcher.shared_caches.connected(rig.now);
    rig.scrape("a", stats(0, 0, 0));
    rig
}

fn may_use_cache(rig: &mut Fixture, salt: Option<u64>) -> bool {
    let mut demand = stream(10);
    demand.caller.salt = salt;
    let request = rig.submit("m", demand);
    let grant = rig.decision(request).cloned().unwrap().unwrap();
    rig.finish(request, Outcome::Completed);
    grant.prompt_cache == PromptCache::Usable
}

#[test]
fn a_second_team_disables_the_cache_until_the_engine_restarts() {
    let mut rig = llama_cpp();
    let allowed = [Some(1), Some(1), Some(2), Some(1), Some(2), None].map(|salt| may_use_cache(&mut rig, salt));
    assert_eq!(allowed, [true, true, false, false, false, false]);
    rig.wait(3600.0);
    rig.scrape("a", stats(0, 0, 500));
    assert!(!may_use_cache(&mut rig, Some(1)), "an idle slot keeps its prompt");
    rig.scrape("a", stats(0, 0, 7));
    assert!(may_use_cache(&mut rig, Some(1)));
}

#[test]
fn the_teams_that_used_an_endpoints_cache_are_remembered_when_it_moves_to_another_model() {
    let mut rig = llama_cpp();
    assert!(may_use_cache(&mut rig, Some(1)));
    rig.apply(Vec::new(), 1);
    let replicas = vec![ReplicaSpec { engine: EngineKind::Llamacpp, ..replica("a", Some(100)) }];
    rig.apply(vec![ModelRoute { replicas, ..model("renamed", &[], None) }], 1);
    let mut demand = stream(10);
    demand.caller.salt = Some(2);
    let request = rig.submit("renamed", demand);
    assert_eq!(rig.decision(request).cloned().unwrap().unwrap().prompt_cache, PromptCache::Shared);
}

#[test]
fn with_auth_on_a_grant_has_a_media_salt_even_for_a_team_that_shares_its_cache() {
    for (settings, expected) in [("auth: {enabled: true}", Some(0)), ("", None)] {
        let mut rig = Fixture::new(settings, vec![model("m", &["a"], None)]);
        let request = rig.send();
        assert_eq!(rig.decision(request).cloned().unwrap().unwrap().media_salt, expected);
    }
}

#[test]
fn teams_that_opt_in_share_the_cache() {
    let mut rig = llama_cpp();
    assert_eq!([None, None, Some(1), None].map(|salt| may_use_cache(&mut rig, salt)), [true, true, false, false]);
}

#[test]
fn a_team_at_another_picker_or_a_lost_controller_connection_disables_the_cache() {
    let mut rig = llama_cpp();
    rig.dispatcher.shared_caches.disconnected();
    assert!(!may_use_cache(&mut rig, Some(1)));
    rig.dispatcher.shared_caches.connected(rig.now);
    assert!(!may_use_cache(&mut rig, Some(1)), "the other pickers have yet to tell");
    rig.wait(3.0);
    assert!(may_use_cache(&mut rig, Some(1)));
    rig.dispatcher.shared_caches.learn("m", CacheUse { salt: 2, until: millis(rig.now) });
    assert!(!may_use_cache(&mut rig, Some(1)));
}

#[test]
fn an_engine_that_takes_a_salt_always_uses_its_cache() {
    let mut rig = Fixture::new("auth: {enabled: true}", vec![model("m", &["a"], None)]);
    assert_eq!([Some(1), Some(2), None].map(|salt| may_use_cache(&mut rig, salt)), [true; 3]);
}

#[test]
fn a_llama_cpp_that_is_declared_as_another_engine_is_known_by_its_list_of_models() {
    let mut rig = Fixture::new("auth: {enabled: true}", vec![model("m", &["a"], Some(100))]);
    rig.dispatcher.shared_caches.connected(rig.now);
    let listing = crate::adapter::ModelList::read(br#"{"data": [{"id": "m", "owned_by": "llamacpp"}]}"#).unwrap();
    rig.dispatcher.listed(rig.status("a").id, Probe::NoMetrics, &listing, rig.now);
    assert_eq!([Some(1), Some(2)].map(|salt| may_use_cache(&mut rig, salt)), [true, false]);
}
