//! Tests of priority bands, fair share between tenants, quiet turns and the division of slots between pickers.

use super::*;

const TIGHT: &str = "admission: {targetWaitingPerReplica: 0, quietTurn: 0s, queueCapacityPerBand: 4}\n\
                     limits: {maxRequestBytes: 1KiB, maxQueuedBytes: 3000B}";

/// A model with a single slot, which request 0 has taken.
fn occupied(settings: &str) -> Fixture {
    let mut fixture = Fixture::new(settings, vec![model("m", &["a"], Some(1))]);
    fixture.send();
    fixture
}

/// Finishes the request `running`, and then each request that gets the slot. Returns the order of those later requests.
fn serve_all(fixture: &mut Fixture, mut running: usize, output_tokens: impl Fn(usize) -> u64) -> Vec<usize> {
    let mut order = vec![running];
    loop {
        fixture.dispatcher.progress(fixture.tickets[running], output_tokens(running), fixture.now);
        fixture.finish(running, Outcome::Completed);
        let Some(next) = (running.min(order[0])..fixture.tickets.len())
            .find(|next| !order.contains(next) && !fixture.route(*next).is_empty())
        else {
            return order.split_off(1);
        };
        order.push(next);
        running = next;
    }
}

#[test]
fn a_higher_band_goes_first() {
    let mut fixture = occupied(TIGHT);
    let sent = [BRONZE, GOLD, BRONZE, PLATINUM].map(|band| fixture.submit("m", from(band, "t", 10)));
    assert_eq!(serve_all(&mut fixture, 0, |_| 1), [sent[3], sent[1], sent[0], sent[2]]);
    assert_eq!((fixture.traces[&sent[2]].found_waiting, fixture.traces[&sent[3]].found_waiting), (2, 0));
}

#[test]
fn a_low_band_leaves_a_reserve_of_slots_and_of_kv() {
    for (prompt_tokens, bronze, all) in [(10, 90, 104), (1000, 81, 90)] {
        let mut fixture =
            Fixture::new(TIGHT.replace("PerReplica: 0", "PerReplica: 4").as_str(), vec![model("m", &["a"], Some(100))]);
        fixture.scrape("a", EngineStats { kv_capacity_tokens: Some(100_001), ..stats(0, 0, 1) });
        for (band, expected) in [(BRONZE, bronze), (PLATINUM, all)] {
            for _ in 0..200 {
                let request = fixture.submit("m", Demand { output_cap: Some(1), ..from(band, "t", prompt_tokens) });
                fixture.dispatcher.progress(fixture.tickets[request], 0, fixture.now);
            }
            assert_eq!(fixture.inflight("a"), expected);
        }
        assert!(fixture.dispatcher.pools(fixture.now)[0].saturation > 0.99);
    }
}

#[test]
fn fair_share_counts_input_and_output_tokens() {
    let settings = "admission: {targetWaitingPerReplica: 0, tenantWeights: {heavy: 2}}";
    for (tenant, prompt, output, expected) in
        [("long", 1000, 1, 1), ("wordy", 10, 991, 1), ("equal", 100, 1, 10), ("heavy", 100, 1, 20)]
    {
        let mut fixture = occupied(settings);
        let first: Vec<usize> = (0..50).map(|_| fixture.submit("m", from(GOLD, tenant, prompt))).collect();
        let second: Vec<usize> = (0..10).map(|_| fixture.submit("m", from(GOLD, "short", 100))).collect();
        let order = serve_all(&mut fixture, 0, |request| if first.contains(&request) { output } else { 1 });
        let before_the_last =
            order.iter().take_while(|request| **request != second[9]).filter(|request| first.contains(request));
        assert!(before_the_last.count().abs_diff(expected) <= 1, "{tenant}: {order:?}");
    }
}

#[test]
fn an_idle_tenant_earns_no_credit() {
    let mut fixture = occupied("admission: {targetWaitingPerReplica: 0}");
    for tenant in ["idle"].into_iter().chain(["busy"; 100]) {
        fixture.submit("m", from(GOLD, tenant, 100));
    }
    serve_all(&mut fixture, 0, |_| 1);
    let running = fixture.submit("m", from(GOLD, "busy", 100));
    let tenants = [["idle"; 10], ["busy"; 10]].concat();
    for tenant in &tenants {
        fixture.submit("m", from(GOLD, tenant, 100));
    }
    let order = serve_all(&mut fixture, running, |_| 1);
    assert!(order[..10].iter().filter(|request| tenants[**request - running - 1] == "idle").count() <= 6, "{order:?}");
}

#[test]
fn reported_usage_counts_towards_fair_share_when_no_output_was_streamed() {
    let mut fixture = Fixture::new("admission: {targetWaitingPerReplica: 0}", vec![model("m", &["a"], Some(1))]);
    let sent = ["unstreamed", "unstreamed", "other", "other"].map(|tenant| fixture.submit("m", from(GOLD, tenant, 10)));
    fixture.dispatcher.finish(
        fixture.tickets[sent[0]],
        Outcome::Completed,
        Usage { prompt: 10, completion: 500, ..Usage::default() },
        fixture.now,
    );
    assert_eq!(serve_all(&mut fixture, sent[2], |_| 1)[0], sent[3]);
}

#[test]
fn a_request_that_the_engine_refused_costs_its_tenant_nothing() {
    let mut fixture = Fixture::new(TIGHT, vec![model("m", &["a"], Some(1))]);
    let sent = [("refused", 50_000), ("refused", 10), ("other", 10), ("other", 10)]
        .map(|(tenant, tokens)| fixture.submit("m", from(GOLD, tenant, tokens)));
    fixture.dispatcher.finish(fixture.tickets[sent[0]], Outcome::of_error_status(400), Usage::default(), fixture.now);
    assert_eq!(fixture.route(sent[1]), ["a"]);
}

#[test]
fn a_tenant_with_one_small_request_at_a_time_does_not_alternate_with_huge_ones() {
    let mut fixture = Fixture::new(TIGHT, vec![model("m", &["a"], Some(1))]);
    let huge = [0; 2].map(|_| fixture.submit("m", from(GOLD, "huge", 20_000)));
    let mut running = huge[0];
    for _ in 0..50 {
        let small = fixture.submit("m", from(GOLD, "small", 200));
        fixture.finish(std::mem::replace(&mut running, small), Outcome::Completed);
        assert_eq!(fixture.route(small), ["a"]);
    }
}

#[test]
fn requests_with_many_sequences_leave_the_slot_reserve_and_huge_prompts_do_not_block_the_pool() {
    for (sequences, expected) in [(16, 48), (500, 57)] {
        let mut fixture = Fixture::new(TIGHT, vec![model("m", &["a"], Some(64))]);
        for _ in 0..5 {
            fixture.submit("m", Demand { sequences, ..from(BRONZE, "t", 10) });
        }
        assert_eq!((fixture.inflight("a"), fixture.try_route().len()), (expected, 1));
    }
    let mut fixture = Fixture::new(TIGHT, vec![model("m", &["a", "b"], Some(16))]);
    for name in ["a", "b"] {
        fixture.scrape(name, EngineStats { kv_capacity_tokens: Some(100_000), ..stats(0, 0, 1) });
    }
    for tokens in [10, 10, 200_000, 10] {
        fixture.submit("m", stream(tokens));
    }
    assert_eq!(fixture.queued(), 0);
    let [huge, small] = [99_990, 10].map(|tokens| fixture.submit("m", stream(tokens)));
    assert_eq!([huge, small].map(|request| fixture.route(request).is_empty()), [true, false]);
}

#[test]
fn a_low_bands_slots_are_divided_between_pickers_so_that_the_reserve_stays_free() {
    let mut fixture = Fixture::new(TIGHT, vec![]);
    fixture.apply(vec![model("m", &["a"], Some(8))], 2);
    for _ in 0..7 {
        fixture.submit("m", from(BRONZE, "t", 10));
    }
    fixture.scrape("a", stats(7, 0, 1));
    assert_eq!(fixture.inflight("a"), 3);
}

#[test]
fn one_tenant_cannot_keep_others_out_of_a_full_queue() {
    let mut fixture = occupied(TIGHT);
    let flood = [0; 5].map(|_| fixture.submit("m", from(GOLD, "flood", 10)));
    let others = [0; 3].map(|_| fixture.submit("m", from(GOLD, "other", 10)));
    let displaced = Some(Error::Displaced);
    assert_eq!(
        flood.map(|request| fixture.error(request)),
        [None, None, displaced.clone(), displaced, Some(Error::QueueFull)]
    );
    assert_eq!(others.map(|request| fixture.error(request)), [None, None, Some(Error::QueueFull)]);
}

#[test]
fn buffer_memory_goes_to_higher_bands_and_then_to_lighter_tenants() {
    let mut fixture = occupied(&TIGHT.replace("limits: {", "limits: {maxConcurrentRequests: 5, "));
    let bronze = [0; 3].map(|_| fixture.upload_and_submit(from(BRONZE, "flood", 10), 1000).unwrap());
    assert_eq!(fixture.upload_and_submit(from(BRONZE, "flood", 10), 1000), Err(Error::Overloaded));
    fixture.upload_and_submit(from(BRONZE, "other", 10), 500).unwrap();
    fixture.upload_and_submit(from(GOLD, "t", 10), 1000).unwrap();
    assert_eq!(bronze.map(|request| fixture.error(request)), [None, Some(Error::Displaced), Some(Error::Displaced)]);
    assert_eq!(fixture.dispatcher.held_bytes(), 2500);
    // The limit on open requests counts the five that have been opened, since none has been closed.
    assert_eq!(fixture.upload(&from(BRONZE, "flood", 1), 0, true).err(), Some(Error::Overloaded));
    fixture.upload(&from(PLATINUM, "t", 1), 0, true).unwrap();
    serve_all(&mut fixture, 0, |_| 1);
    assert_eq!((fixture.error(bronze[0]), fixture.dispatcher.held_bytes()), (Some(Error::Displaced), 0));
}

#[test]
fn tenants_without_open_requests_are_forgotten() {
    let mut fixture = Fixture::new("", vec![model("m", &["a"], None)]);
    for number in 0..20_000 {
        let request = fixture.submit("m", from(GOLD, &number.to_string(), 10));
        fixture.finish(request, Outcome::Completed);
    }
    let (known, _) = fixture.dispatcher.fleet.models.values().next().unwrap().queues[GOLD].tenants_known_and_open();
    assert!(known <= 2048, "{known}");
}

#[test]
fn the_band_becomes_an_engine_priority_only_if_the_chosen_replica_and_its_backups_use_the_same_scale() {
    use EngineKind::{Llamacpp, Sglang, Vllm};
    for (engines, expected) in [
        ([Vllm, Vllm], [Some(-100), None, Some(200)]),
        ([Sglang, Sglang], [Some(400), Some(300), Some(100)]),
        ([Llamacpp, Llamacpp], [None; 3]),
        ([Vllm, Sglang], [None; 3]),
    ] {
        let replicas =
            ["a", "b"].into_iter().zip(engines).map(|(name, engine)| ReplicaSpec { engine, ..replica(name, None) });
        let mut fixture =
            Fixture::new(TIGHT, vec![ModelRoute { replicas: replicas.collect(), ..model("m", &[], None) }]);
        let sent = [PLATINUM, GOLD, BRONZE].map(|band| fixture.submit("m", from(band, "t", 10)));
        assert_eq!(sent.map(|request| fixture.decision(request).unwrap().as_ref().unwrap().engine_priority), expected);
    }
}

fn replicas_open_to_bronze(fixture: &mut Fixture) -> Vec<String> {
    let request = fixture.submit("m", from(BRONZE, "t", 10));
    fixture.decision(request);
    fixture.finish(request, Outcome::NoVerdict);
    let scored = fixture.traces[&request].considered.iter().filter(|entry| entry.verdict.name() == "scored");
    let mut names: Vec<String> = scored.map(|entry| entry.replica.name.to_string()).collect();
    names.sort();
    names
}

#[test]
fn replicas_take_quiet_turns_only_while_a_higher_band_is_active() {
    let routes = |active_bands| vec![ModelRoute { active_bands, ..model("m", &["a", "b", "c"], Some(10)) }];
    let mut fixture = Fixture::new("", routes(vec![]));
    fixture.wait(0.6);
    assert_eq!(replicas_open_to_bronze(&mut fixture), ["a", "b", "c"]);
    fixture.try_route();
    for expected in [["b", "c"], ["a", "c"], ["a", "b"]] {
        assert_eq!(replicas_open_to_bronze(&mut fixture), expected);
        fixture.wait(0.5);
    }
    fixture.wait(120.0);
    assert_eq!(replicas_open_to_bronze(&mut fixture), ["a", "b", "c"]);
    fixture.apply(routes(vec![PLATINUM]), 2);
    assert_eq!(replicas_open_to_bronze(&mut fixture), ["b", "c"], "another picker's traffic counts");
}

#[test]
fn a_queue_wakes_when_a_quiet_turn_ends() {
    let mut fixture =
        Fixture::new("", vec![ModelRoute { active_bands: vec![GOLD], ..model("m", &["a", "b"], Some(1)) }]);
    fixture.wait(0.1);
    let sent = [0; 2].map(|_| fixture.submit("m", from(BRONZE, "t", 10)));
    assert_eq!((fixture.route(sent[0])[0].as_str(), fixture.queued()), ("b", 1));
    fixture.wait(0.5);
    assert_eq!(fixture.route(sent[1])[0], "a");
}

#[test]
fn a_picker_takes_slots_that_other_pickers_leave_unused_and_gives_them_back() {
    let mut fixture = Fixture::new(TIGHT.replace("Band: 4", "Band: 999").as_str(), vec![]);
    fixture.apply(vec![model("m", &["a"], Some(90))], 3);
    fixture.scrape("a", stats(0, 0, 1));
    let sent = fixture.send_many(200);
    assert_eq!(fixture.inflight("a"), 30);
    fixture.scrape("a", stats(30, 0, 2));
    assert_eq!(fixture.inflight("a"), 50, "the others have left theirs unused");
    fixture.scrape("a", stats(90, 10, 3));
    for request in &sent[..20] {
        fixture.finish(*request, Outcome::Completed);
    }
    assert_eq!(fixture.inflight("a"), 40, "it gives way to the others");
}
