//! Tests of admission by KV cache space and prefill load, which keeps active conversations cached. One test covers
//! data-parallel ranks.

use super::*;

const CACHE_TOKENS: u64 = 300_000;

/// A turn of the conversation `number`. Each shorter prompt of that conversation is a prefix of this one.
fn turn(number: u32, tokens: u64) -> Demand {
    let text = number.to_le_bytes().repeat(tokens as usize);
    Demand { prefix: Prefix::of([&text[..]]), ..stream(tokens) }
}

fn scrape(fixture: &mut Fixture) {
    fixture.scrape(
        "a",
        EngineStats { kv_capacity_tokens: Some(CACHE_TOKENS), ..stats(0, 0, fixture.now.as_millis() as u64) },
    );
}

fn serve(fixture: &mut Fixture, demand: Demand) {
    let request = fixture.submit("m", demand);
    assert_eq!(fixture.route(request), ["a"]);
    fixture.token(request);
    fixture.finish(request, Outcome::Completed);
    scrape(fixture);
}

/// Conversations 1 and 2 hold two thirds of the cache, and each sends a turn every two seconds.
fn two_conversations() -> Fixture {
    let mut fixture = Fixture::new("", vec![model("m", &["a"], Some(100))]);
    scrape(&mut fixture);
    keep_talking(&mut fixture, 3);
    fixture
}

fn keep_talking(fixture: &mut Fixture, rounds: u32) {
    for number in (0..rounds).flat_map(|_| [1, 2]) {
        serve(fixture, turn(number, 100_000));
        fixture.wait(1.0);
    }
}

fn reason(fixture: &Fixture, request: usize) -> Option<WaitReason> {
    fixture.dispatcher.trace(fixture.tickets[request], fixture.now)?.wait_reason
}

#[test]
fn an_uncached_prompt_waits_while_conversations_fill_the_cache_but_their_turns_and_short_prompts_pass() {
    let mut fixture = two_conversations();
    let cold = fixture.submit("m", turn(3, 100_000));
    assert_eq!(reason(&fixture, cold), Some(WaitReason::CacheFull));
    let cache = &fixture.dispatcher.caches(fixture.now)[0];
    assert_eq!(
        (cache.working_set_tokens(), cache.capacity_tokens, cache.held_conversations),
        (200_000, CACHE_TOKENS, 1)
    );
    keep_talking(&mut fixture, 1);
    serve(&mut fixture, stream(1000));
    assert!(fixture.decision(cold).is_none());

    // Neither conversation sends another turn.
    fixture.wait(25.0);
    scrape(&mut fixture);
    assert_eq!(fixture.route(cold), ["a"]);
}

#[test]
fn quick_prefills_are_not_held_until_they_take_much_of_a_replicas_time() {
    let mut fixture = two_conversations();
    keep_talking(&mut fixture, 30);
    // This prompt does not fit in the cache beside the two conversations, but is admitted.
    serve(&mut fixture, turn(3, 75_000));
    let held = (4..20).find(|number| {
        let quick = fixture.submit("m", turn(*number, 75_000));
        let is_held = fixture.route(quick).is_empty();
        if !is_held {
            fixture.token(quick);
            fixture.finish(quick, Outcome::Completed);
            keep_talking(&mut fixture, 1);
        }
        is_held
    });
    assert!(held.is_some());
}

#[test]
fn a_refused_turn_keeps_its_place_on_retry_and_is_eventually_admitted() {
    let mut fixture = two_conversations();
    let first_came = fixture.now;
    let mut early = fixture.submit("m", turn(3, 100_000));
    let mut refusals = 0;
    while fixture.route(early).is_empty() {
        assert!(fixture.now < first_came + Duration::from_secs(240));
        if fixture.error(early).is_some() {
            refusals += 1;
            let later = fixture.submit("m", turn(10 + refusals, 100_000));
            fixture.wait(0.1);
            early = fixture.submit("m", turn(3, 100_000));
            assert!(fixture.route(later).is_empty());
        }
        keep_talking(&mut fixture, 1);
    }
    assert!(refusals > 0 && fixture.traces[&early].waited_before >= Duration::from_secs(30));
}

#[test]
fn conversations_in_a_lower_band_do_not_delay_a_higher_band() {
    let mut fixture = two_conversations();
    let mut demand = turn(3, 100_000);
    demand.caller.band = PLATINUM;
    serve(&mut fixture, demand);
}

#[test]
fn single_turn_prompts_do_not_delay_other_requests() {
    let mut fixture = Fixture::new("", vec![model("m", &["a"], Some(100))]);
    scrape(&mut fixture);
    for number in 0..20 {
        serve(&mut fixture, turn(number, 100_000));
    }
}

#[test]
fn a_conversation_id_frees_the_context_that_a_compaction_has_replaced() {
    let mut fixture = two_conversations();
    let named = |demand| Demand { conversation_id: Some(7), ..demand };
    serve(&mut fixture, named(turn(1, 100_000)));
    serve(&mut fixture, named(turn(4, 3000)));
    assert_eq!(fixture.dispatcher.caches(fixture.now)[0].working_set_tokens() / 10_000, 20, "a request on the side");
    serve(&mut fixture, named(turn(1, 100_000)));
    serve(&mut fixture, named(turn(5, 12_000)));
    assert_eq!(fixture.dispatcher.caches(fixture.now)[0].working_set_tokens() / 10_000, 11);
}

#[test]
fn long_prompts_wait_in_the_picker_and_the_least_uncached_goes_first_until_another_has_aged() {
    let mut fixture = Fixture::new("", vec![model("m", &["a"], Some(100))]);
    scrape(&mut fixture);
    let running = fixture.submit("m", turn(1, 50_000));
    let large = fixture.submit("m", turn(2, 90_000));
    fixture.wait(1.0);
    let small = fixture.submit("m", turn(3, 20_000));
    fixture.wait(9.0);
    let late = fixture.submit("m", turn(4, 20_000));
    assert_eq!(reason(&fixture, small), Some(WaitReason::Prefilling));
    let mut last = running;
    for next in [small, large, late] {
        assert!(fixture.decision(next).is_none());
        fixture.token(last);
        assert_eq!(fixture.route(next), ["a"]);
        last = next;
    }
}

#[test]
fn room_is_kept_for_expected_output_until_a_request_is_about_to_be_refused() {
    let mut fixture = Fixture::new("", vec![model("m", &["a"], Some(100))]);
    fixture.scrape("a", EngineStats { kv_capacity_tokens: Some(2000), ..stats(0, 0, 0) });
    let requests = fixture.send_many(5);
    assert_eq!(fixture.inflight("a"), 3);
    fixture.wait(20.0);
    fixture.scrape("a", EngineStats { kv_capacity_tokens: Some(2000), kv_usage: Some(0.1), ..stats(3, 0, 1) });
    assert_eq!(fixture.route(requests[4]), ["a"]);
}

#[test]
fn an_unreported_cache_size_is_inferred_from_the_kv_usage_gauge() {
    let mut fixture = Fixture::new("", vec![model("m", &["a"], Some(100))]);
    let request = fixture.submit("m", stream(9999));
    fixture.token(request);
    fixture.scrape("a", EngineStats { kv_usage: Some(0.125), ..stats(1, 0, 1) });
    assert_eq!(fixture.dispatcher.caches(fixture.now)[0].capacity_tokens, 80_000);
}

#[test]
fn conversation_state_is_bounded() {
    let mut fixture = Fixture::new("", vec![model("m", &["a"], Some(100))]);
    scrape(&mut fixture);
    for number in 0..40_000 {
        let request = fixture
            .submit("m", Demand { prompt_tokens: 3000, conversation_id: Some(number.into()), ..turn(number, 200) });
        fixture.finish(request, Outcome::Completed);
    }
    let model = fixture.dispatcher.fleet.models.values().next().unwrap();
    let idle_tokens = fixture.dispatcher.fleet.replicas.values().next().unwrap().working_set.idle_tokens(usize::MAX);
    assert_eq!((model.conversations.len(), idle_tokens), (32_768, CACHE_TOKENS));
}

#[test]
fn a_backup_is_the_same_data_parallel_rank_on_another_replica() {
    let mut fixture = Fixture::new("", vec![model("m", &["a", "b"], Some(8))]);
    for name in ["a", "b"] {
        fixture.dispatcher.count_ranks(fixture.status(name).id, 2, fixture.now);
    }
    let mut choices = BTreeSet::new();
    for request in fixture.send_many(8) {
        let grant = fixture.decision(request).cloned().unwrap().unwrap();
        let [choice, backup] = &grant.replicas[..] else { panic!("{grant:?}") };
        assert!(choice.name != backup.name && choice.rank == backup.rank);
        let header = grant.engine_headers(Api::Chat, true).find(|(name, _)| *name == "x-data-parallel-rank");
        choices.insert((choice.name.clone(), header.unwrap().1));
    }
    assert_eq!((choices.len(), fixture.inflight("a"), fixture.status("a").slots), (4, 4, Some(8)));
}

#[test]
fn a_flood_of_uncached_prompts_is_held_while_conversations_continue() {
    let mut fixture = two_conversations();
    let flood = Vec::from_iter((10..250).map(|number| fixture.submit("m", turn(number, 100_000))));
    keep_talking(&mut fixture, 1);
    assert!(flood.into_iter().all(|request| fixture.decision(request).is_none()));
}

#[test]
fn a_resumed_stream_and_a_prompt_that_no_cache_could_hold_are_not_held() {
    let mut resumed = turn(3, 100_000);
    resumed.caller.avoided = vec![replica("z", None).address];
    for demand in [resumed, turn(3, CACHE_TOKENS + 1)] {
        serve(&mut two_conversations(), demand);
    }
}

#[test]
fn pinned_prompts_wait_for_their_prefill_without_being_refused() {
    let mut fixture = Fixture::new("", vec![model("m", &["a", "b"], Some(100))]);
    scrape(&mut fixture);
    let mut pinned = stream(4000);
    pinned.caller.pin = Some("a".into());
    for request in Vec::from_iter((0..30).map(|_| fixture.submit("m", pinned.clone()))) {
        assert_eq!(fixture.route(request), ["a"]);
        fixture.token(request);
    }
}

#[test]
fn a_long_prompt_waits_before_it_overflows_to_a_lower_priority_pool() {
    let lower = ReplicaSpec { priority: 1, ..replica("b", Some(100)) };
    let mut fixture =
        Fixture::new("", vec![ModelRoute { replicas: vec![replica("a", Some(100)), lower], ..model("m", &[], None) }]);
    scrape(&mut fixture);
    let [first, second] = [1, 2].map(|number| fixture.submit("m", turn(number, 100_000)));
    assert_eq!((fixture.route(first)[0].as_str(), fixture.queued()), ("a", 1));
    fixture.wait(3.0);
    fixture.scrape("b", stats(0, 0, 0));
    assert_eq!(fixture.route(second)[0], "b");
}
