//! Tests of admission by KV cache space and prefill load, which keeps active conversations cached. One test covers
//! data-parallel ranks.

use super::*;

const CACHE_TOKENS: u64 = 300_000;

/// A turn of the conversation `number`. Each shorter prompt of that conversation is a prefix of this one.
fn turn(number: u32, tokens: u64) -> Demand {
    let text = number.to_le_bytes().repeat(tokens as usize);
    Demand { prefix: Prefix::of([&text[..]]), ..stream(tokens) }
}

fn scrape(rig: &mut Fixture) {
    rig.scrape("a", EngineStats { kv_capacity_tokens: Some(CACHE_TOKENS), ..stats(0, 0, rig.now.as_millis() as u64) });
}

fn serve(rig: &mut Fixture, demand: Demand) {
    let request = rig.submit("m", demand);
    assert_eq!(rig.route(request), ["a"]);
    rig.token(request);
    rig.finish(request, Outcome::Completed);
    scrape(rig);
}

/// Conversations 1 and 2 hold two thirds of the cache, and each sends a turn every two seconds.
fn two_conversations() -> Fixture {
    let mut rig = Fixture::new("", vec![model("m", &["a"], Some(100))]);
    scrape(&mut rig);
    keep_talking(&mut rig, 3);
    rig
}

fn keep_talking(rig: &mut Fixture, rounds: u32) {
    for number in (0..rounds).flat_map(|_| [1, 2]) {
        serve(rig, turn(number, 100_000));
        rig.wait(1.0);
    }
}

fn reason(rig: &Fixture, request: usize) -> Option<WaitReason> {
    rig.dispatcher.trace(rig.tickets[request], rig.now)?.wait_reason
}

#[test]
fn an_uncached_prompt_waits_while_conversations_fill_the_cache_but_their_turns_and_short_prompts_pass() {
    let mut rig = two_conversations();
    let cold = rig.submit("m", turn(3, 100_000));
    assert_eq!(reason(&rig, cold), Some(WaitReason::CacheFull));
    let cache = &rig.dispatcher.caches(rig.now)[0];
    assert_eq!(
        (cache.working_set_tokens(), cache.capacity_tokens, cache.held_conversations),
        (200_000, CACHE_TOKENS, 1)
    );
    keep_talking(&mut rig, 1);
    serve(&mut rig, stream(1000));
    assert!(rig.decision(cold).is_none());

    // Neither conversation sends another turn.
    rig.wait(25.0);
    scrape(&mut rig);
    assert_eq!(rig.route(cold), ["a"]);
}

#[test]
fn quick_prefills_are_not_held_until_they_take_much_of_a_replicas_time() {
    let mut rig = two_conversations();
    keep_talking(&mut rig, 30);
    // This prompt does not fit in the cache beside the two conversations, but is admitted.
    serve(&mut rig, turn(3, 75_000));
    let held = (4..20).find(|number| {
        let quick = rig.submit("m", turn(*number, 75_000));
        let is_held = rig.route(quick).is_empty();
        if !is_held {
            rig.token(quick);
            rig.finish(quick, Outcome::Completed);
            keep_talking(&mut rig, 1);
        }
        is_held
    });
    assert!(held.is_some());
}

#[test]
fn a_refused_turn_keeps_its_place_on_retry_and_is_eventually_admitted() {
    let mut rig = two_conversations();
    let first_came = rig.now;
    let mut early = rig.submit("m", turn(3, 100_000));
    let mut refusals = 0;
    while rig.route(early).is_empty() {
        assert!(rig.now < first_came + Duration::from_secs(240));
        if rig.error(early).is_some() {
            refusals += 1;
            let later = rig.submit("m", turn(10 + refusals, 100_000));
            rig.wait(0.1);
            early = rig.submit("m", turn(3, 100_000));
            assert!(rig.route(later).is_empty());
        }
        keep_talking(&mut rig, 1);
    }
    assert!(refusals > 0 && rig.traces[&early].waited_before >= Duration::from_secs(30));
}

#[test]
fn conversations_in_a_lower_band_do_not_delay_a_higher_band() {
    let mut rig = two_conversations();
    let mut demand = turn(3, 100_000);
    demand.caller.band = PLATINUM;
    serve(&mut rig, demand);
}

#[test]
fn single_turn_prompts_do_not_delay_other_requests() {
    let mut rig = Fixture::new("", vec![model("m", &["a"], Some(100))]);
    scrape(&mut rig);
    for number in 0..20 {
        serve(&mut rig, turn(number, 100_000));
    }
}

#[test]
fn a_conversation_id_frees_the_context_that_a_compaction_has_replaced() {
    let mut rig = two_conversations();
    let named = |demand| Demand { conversation_id: Some(7), ..demand };
    serve(&mut rig, named(turn(1, 100_000)));
    serve(&mut rig, named(turn(4, 3000)));
    assert_eq!(rig.dispatcher.caches(rig.now)[0].working_set_tokens() / 10_000, 20, "a request on the side");
    serve(&mut rig, named(turn(1, 100_000)));
    serve(&mut rig, named(turn(5, 12_000)));
    assert_eq!(rig.dispatcher.caches(rig.now)[0].working_set_tokens() / 10_000, 11);
}

#[test]
fn long_prompts_wait_in_the_picker_and_the_least_uncached_goes_first_until_another_has_aged() {
    let mut rig = Fixture::new("", vec![model("m", &["a"], Some(100))]);
    scrape(&mut rig);
    let running = rig.submit("m", turn(1, 50_000));
    let large = rig.submit("m", turn(2, 90_000));
    rig.wait(1.0);
    let small = rig.submit("m", turn(3, 20_000));
    rig.wait(9.0);
    let late = rig.submit("m", turn(4, 20_000));
    assert_eq!(reason(&rig, small), Some(WaitReason::Prefilling));
    let mut last = running;
    for next in [small, large, late] {
        assert!(rig.decision(next).is_none());
        rig.token(last);
        assert_eq!(rig.route(next), ["a"]);
        last = next;
    }
}

#[test]
fn room_is_kept_for_expected_output_until_a_request_is_about_to_be_refused() {
    let mut rig = Fixture::new("", vec![model("m", &["a"], Some(100))]);
    rig.scrape("a", EngineStats { kv_capacity_tokens: Some(2000), ..stats(0, 0, 0) });
    let requests = rig.send_many(5);
    assert_eq!(rig.inflight("a"), 3);
    rig.wait(20.0);
    rig.scrape("a", EngineStats { kv_capacity_tokens: Some(2000), kv_usage: Some(0.1), ..stats(3, 0, 1) });
    assert_eq!(rig.route(requests[4]), ["a"]);
}

#[test]
fn an_unreported_cache_size_is_inferred_from_the_kv_usage_gauge() {
    let mut rig = Fixture::new("", vec![model("m", &["a"], Some(100))]);
    let request = rig.submit("m", stream(9999));
    rig.token(request);
    rig.scrape("a", EngineStats { kv_usage: Some(0.125), ..stats(1, 0, 1) });
    assert_eq!(rig.dispatcher.caches(rig.now)[0].capacity_tokens, 80_000);
}

#[test]
fn conversation_state_is_bounded() {
    let mut rig = Fixture::new("", vec![model("m", &["a"], Some(100))]);
    scrape(&mut rig);
    for number in 0..40_000 {
        let request =
            rig.submit("m", Demand { prompt_tokens: 3000, conversation_id: Some(number.into()), ..turn(number, 200) });
        rig.finish(request, Outcome::Completed);
    }
    let model = rig.dispatcher.fleet.models.values().next().unwrap();
    let idle_tokens = rig.dispatcher.fleet.replicas.values().next().unwrap().working_set.idle_tokens(usize::MAX);
    assert_eq!((model.conversations.len(), idle_tokens), (32_768, CACHE_TOKENS));
}

#[test]
fn a_backup_is_the_same_data_parallel_rank_on_another_replica() {
    let mut rig = Fixture::new("", vec![model("m", &["a", "b"], Some(8))]);
    for name in ["a", "b"] {
        rig.dispatcher.count_ranks(rig.status(name).id, 2, rig.now);
    }
    let mut choices = BTreeSet::new();
    for request in rig.send_many(8) {
        let grant = rig.decision(request).cloned().unwrap().unwrap();
        let [choice, backup] = &grant.replicas[..] else { panic!("{grant:?}") };
        assert!(choice.name != backup.name && choice.rank == backup.rank);
        let header = grant.engine_headers(Api::Chat, true).find(|(name, _)| *name == "x-data-parallel-rank");
        choices.insert((choice.name.clone(), header.unwrap().1));
    }
    assert_eq!((choices.len(), rig.inflight("a"), rig.status("a").slots), (4, 4, Some(8)));
}

#[test]
fn a_flood_of_uncached_prompts_is_held_while_conversations_continue() {
    let mut rig = two_conversations();
    let flood = Vec::from_iter((10..250).map(|number| rig.submit("m", turn(number, 100_000))));
    keep_talking(&mut rig, 1);
    assert!(flood.into_iter().all(|request| rig.decision(request).is_none()));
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
    let mut rig = Fixture::new("", vec![model("m", &["a", "b"], Some(100))]);
    scrape(&mut rig);
    let mut pinned = stream(4000);
    pinned.caller.pin = Some("a".into());
    for request in Vec::from_iter((0..30).map(|_| rig.submit("m", pinned.clone()))) {
        assert_eq!(rig.route(request), ["a"]);
        rig.token(request);
    }
}

#[test]
fn a_long_prompt_waits_before_it_overflows_to_a_lower_priority_pool() {
    let lower = ReplicaSpec { priority: 1, ..replica("b", Some(100)) };
    let mut rig =
        Fixture::new("", vec![ModelRoute { replicas: vec![replica("a", Some(100)), lower], ..model("m", &[], None) }]);
    scrape(&mut rig);
    let [first, second] = [1, 2].map(|number| rig.submit("m", turn(number, 100_000)));
    assert_eq!((rig.route(first)[0].as_str(), rig.queued()), ("a", 1));
    rig.wait(3.0);
    rig.scrape("b", stats(0, 0, 0));
    assert_eq!(rig.route(second)[0], "b");
}
