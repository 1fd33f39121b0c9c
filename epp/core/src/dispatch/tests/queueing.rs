//! Tests of queueing and of tracking replica capacity.

use proptest::prelude::*;

use super::*;

const NO_ENGINE_QUEUE: &str = "admission: {targetWaitingPerReplica: 0, queueCapacityPerBand: 3}";

#[test]
fn requests_wait_in_order_for_a_slot() {
    let mut fixture = Fixture::new(NO_ENGINE_QUEUE, vec![model("m", &["a"], Some(1))]);
    let sent = fixture.send_many(3);
    fixture.wait(2.0);
    fixture.finish(sent[0], Outcome::Completed);
    assert_eq!((fixture.route(sent[1]).len(), fixture.traces[&sent[1]].waited), (1, Duration::from_secs(2)));
    assert!(fixture.decision(sent[2]).is_none());
}

#[test]
fn a_full_queue_refuses_at_once_and_an_old_request_expires() {
    let mut fixture = Fixture::new(NO_ENGINE_QUEUE, vec![model("m", &["a"], Some(1))]);
    let sent = fixture.send_many(5);
    assert_eq!((fixture.error(sent[3]), fixture.error(sent[4])), (None, Some(Error::QueueFull)));
    fixture.wait(29.9);
    assert_eq!(fixture.queued(), 3);
    fixture.wait(0.2);
    assert_eq!((fixture.queued(), fixture.error(sent[3])), (0, Some(Error::QueueTimeout(Duration::from_secs(30)))));
}

#[test]
fn draining_refuses_queued_requests_and_keeps_those_in_flight() {
    let mut fixture = Fixture::new(NO_ENGINE_QUEUE, vec![model("m", &["a"], Some(1))]);
    let sent = fixture.send_many(2);
    fixture.dispatcher.drain(fixture.now);
    assert_eq!((fixture.error(sent[1]), fixture.inflight("a")), (Some(Error::ShuttingDown), 1));
    assert_eq!(fixture.dispatcher.submit("m".into(), stream(1), 0, 9, fixture.now), Err(Error::ShuttingDown));
}

#[test]
fn a_request_with_four_choices_loads_a_replica_four_times() {
    let mut fixture = Fixture::new("", vec![model("m", &["a", "b"], None)]);
    let wide = fixture.submit("m", Demand { sequences: 4, ..stream(10) });
    let taken = fixture.route(wide)[0].clone();
    fixture.token(wide);
    for _ in 0..4 {
        let request = fixture.send();
        fixture.token(request);
        assert_ne!(fixture.route(request)[0], taken);
    }
}

#[test]
fn the_in_flight_count_moves_to_the_replica_that_served() {
    let mut fixture = Fixture::new("", vec![model("m", &["a", "b", "c", "d", "e"], None)]);
    let request = fixture.send();
    let route = fixture.route(request);
    assert_eq!(route.len(), 4);
    fixture.dispatcher.served_by(fixture.tickets[request], 3, fixture.now);
    assert_eq!(route.iter().map(|name| fixture.inflight(name)).collect::<Vec<_>>(), [0, 0, 1, 0]);
}

#[test]
fn an_unknown_slot_count_is_found_by_doubling_until_the_engine_is_full() {
    let mut fixture = Fixture::new("", vec![model("m", &["a"], None)]);
    let sent = fixture.send_many(300);
    for (running, waiting, allowed) in [(32, 0, 64), (64, 0, 128), (100, 28, 128), (100, 28, 128)] {
        fixture.scrape("a", stats(running, waiting, 1));
        assert_eq!(fixture.inflight("a"), allowed);
    }
    assert_eq!(fixture.status("a").slots, None, "a long prefill would look the same");
    fixture.token(sent[0]);
    fixture.finish(sent[0], Outcome::Completed);
    fixture.scrape("a", stats(100, 27, 2));
    assert_eq!(fixture.status("a").slots, Some(100));
    for request in &sent[1..50] {
        fixture.finish(*request, Outcome::Completed);
    }
    assert_eq!(fixture.inflight("a"), 104);
}

#[test]
fn an_underestimated_slot_count_grows_again_even_with_only_low_band_traffic() {
    let mut fixture = Fixture::new("admission: {queueTtl: 1h}", vec![model("m", &["a"], None)]);
    for _ in 0..200 {
        fixture.submit("m", Demand { stream: false, ..from(BRONZE, "t", 10) });
    }
    fixture.scrape("a", stats(5, 27, 1));
    fixture.finish(0, Outcome::Completed);
    fixture.scrape("a", stats(5, 26, 2));
    for request in 1..32 {
        fixture.finish(request, Outcome::Completed);
    }
    assert_eq!((fixture.status("a").slots, fixture.inflight("a")), (Some(5), 4));
    for work in 3..45 {
        fixture.wait(2.0);
        fixture.scrape("a", stats(fixture.inflight("a"), 0, work));
    }
    assert!(fixture.inflight("a") > 100, "{}", fixture.inflight("a"));
}

#[test]
fn load_from_other_senders_reduces_free_capacity() {
    let mut fixture = Fixture::new("", vec![model("m", &["a"], Some(10))]);
    fixture.scrape("a", stats(9, 0, 1));
    fixture.send_many(20);
    assert_eq!(fixture.inflight("a"), 10 + 4 - 9);
}

#[test]
fn prompts_sent_since_the_last_scrape_count_against_the_kv_ceiling() {
    let mut fixture = Fixture::new("", vec![model("m", &["a"], Some(100))]);
    fixture.scrape("a", EngineStats { kv_usage: Some(0.45), kv_capacity_tokens: Some(100_000), ..stats(0, 0, 1) });
    for _ in 0..10 {
        let request = fixture.submit("m", stream(10_000));
        fixture.token(request);
    }
    assert_eq!(fixture.inflight("a"), 4);
}

#[test]
fn prompts_in_an_engines_queue_count_against_the_kv_ceiling_although_its_gauge_lacks_them() {
    let mut fixture = Fixture::new("", vec![model("m", &["a"], Some(100))]);
    let scrape = |fixture: &mut Fixture, waiting| {
        fixture.scrape(
            "a",
            EngineStats { kv_usage: Some(0.5), kv_capacity_tokens: Some(10_000), ..stats(0, waiting, waiting.into()) },
        );
    };
    scrape(&mut fixture, 0);
    for _ in 0..10 {
        fixture.submit("m", Demand { output_cap: Some(1), ..stream(950) });
    }
    scrape(&mut fixture, 4);
    assert_eq!(fixture.inflight("a"), 4);
}

#[test]
fn scrapes_steer_requests_away_from_a_queue_or_a_full_cache() {
    for loaded in [stats(1, 4, 1), EngineStats { kv_usage: Some(0.8), ..stats(1, 0, 1) }] {
        let mut fixture = Fixture::new("routing: {defaultProfile: batch}", vec![model("m", &["a", "b"], None)]);
        fixture.scrape("a", loaded);
        fixture.scrape("b", stats(1, 0, 1));
        for _ in 0..10 {
            assert_eq!(fixture.try_route(), ["b", "a"]);
        }
    }
}

#[test]
fn a_frozen_gauge_does_not_block_an_idle_replica() {
    let mut fixture = Fixture::new("", vec![model("m", &["a"], Some(40))]);
    let frozen = EngineStats { kv_usage: Some(0.95), ..stats(40, 4, 7) };
    fixture.scrape("a", frozen);
    fixture.scrape("a", frozen);
    fixture.send_many(30);
    assert_eq!(fixture.inflight("a"), 30);
}

#[test]
fn a_stale_replica_neither_attracts_nor_repels_all_traffic() {
    let mut fixture = Fixture::new("", vec![model("m", &["a", "b"], None)]);
    fixture.scrape("a", stats(0, 0, 1));
    fixture.probe("a", Probe::NoMetrics);
    fixture.scrape("b", EngineStats { kv_usage: Some(0.7), ..stats(0, 0, 1) });
    fixture.send_many(40);
    assert!((15..=20).contains(&fixture.inflight("a")), "{}", fixture.inflight("a"));
}

#[test]
fn a_pool_without_metrics_serves_up_to_a_cap() {
    let mut fixture = Fixture::new("admission: {staleMaxInflight: 5}", vec![model("m", &["a", "b"], None)]);
    for name in ["a", "b"] {
        fixture.probe(name, Probe::NoMetrics);
    }
    fixture.send_many(30);
    assert_eq!((fixture.inflight("a"), fixture.inflight("b"), fixture.status("a").stale), (5, 5, true));
}

#[test]
fn new_routes_keep_in_flight_counts_and_dispatch_or_refuse_queued_requests() {
    let mut fixture = Fixture::new(NO_ENGINE_QUEUE, vec![model("m", &["a"], Some(1))]);
    let sent = fixture.send_many(3);
    fixture.apply(vec![model("m", &["a", "b"], Some(1))], 1);
    assert_eq!((fixture.inflight("a"), fixture.inflight("b"), fixture.queued()), (1, 1, 1));
    fixture.apply(vec![], 1);
    assert_eq!(fixture.error(sent[2]), Some(Error::UnknownModel("m".into())));
    for request in sent {
        fixture.finish(request, Outcome::Completed);
    }
    assert!(fixture.dispatcher.requests.is_empty());
}

proptest! {
    #![proptest_config(crate::seeded(200))]

    #[test]
    fn every_count_returns_to_zero_whatever_happens(steps in prop::collection::vec((0..12u8, 0..64usize), 0..300)) {
        let routes = |replicas| vec![ModelRoute { fallbacks: vec!["f".into()], ..model("m", replicas, Some(2)) }, model("f", &["z"], None)];
        let mut fixture = Fixture::new("admission: {queueCapacityPerBand: 10}", routes(&["a", "b", "c"]));
        let outcomes = [Outcome::Completed, Outcome::TurnedAway, Outcome::Fault, Outcome::TimedOut, Outcome::NoVerdict];
        for (action, number) in steps {
            let request = fixture.tickets.len().saturating_sub(1 + number % 16);
            match action {
                0..=3 => drop(fixture.submit("m", Demand { sequences: 1 + number as u32 % 3, stream: number % 2 == 0, ..from(number % 4, ["x", "y", "z"][number % 3], 10) })),
                4 => fixture.wait(number as f64 / 4.0),
                5 => fixture.probe("a", [Probe::Down, Probe::NoMetrics, Probe::TimedOut, Probe::Scraped(stats(2, 1, number as u64))][number % 4]),
                6 => fixture.apply(routes(&["a", "b", "c"][..1 + number % 3]), 1 + number as u32 % 2),
                7 => fixture.dispatcher.attempt_failed(replica("a", None).address, FailedAttempt::Unreachable, fixture.now),
                _ if fixture.tickets.is_empty() => {}
                8 => fixture.dispatcher.served_by(fixture.tickets[request], number % 6, fixture.now),
                9 => fixture.token(request),
                _ => fixture.finish(request, outcomes[number % 5]),
            }
        }
        for request in 0..fixture.tickets.len() { fixture.finish(request, Outcome::NoVerdict); }
        fixture.decision(0);
        prop_assert!(fixture.dispatcher.requests.is_empty() && fixture.dispatcher.arrivals.is_empty() && fixture.queued() == 0);
        prop_assert!(fixture.dispatcher.fleet.models.values().flat_map(|model| &model.queues).all(|queue| queue.tenants_known_and_open().1 == 0));
        prop_assert!(fixture.dispatcher.fleet.replicas.values().all(|replica| replica.load == Default::default()));
    }
}

#[test]
fn queued_requests_follow_their_model_to_its_new_name() {
    let old = ModelRoute { aliases: vec!["new".into()], ..model("m", &["a"], Some(1)) };
    let mut fixture = Fixture::new("admission: {targetWaitingPerReplica: 0}", vec![old]);
    let queued = fixture.send_many(2)[1];
    assert_eq!(fixture.queued(), 1);
    fixture.apply(vec![model("new", &["b"], Some(1))], 1);
    assert_eq!(fixture.route(queued), ["b"]);
}
