//! Tests of queueing and of tracking replica capacity.

use proptest::prelude::*;

use super::*;

const NO_ENGINE_QUEUE: &str = "admission: {targetWaitingPerReplica: 0, queueCapacityPerBand: 3}";

#[test]
fn requests_wait_in_order_for_a_slot() {
    let mut rig = Fixture::new(NO_ENGINE_QUEUE, vec![model("m", &["a"], Some(1))]);
    let sent = rig.send_many(3);
    rig.wait(2.0);
    rig.finish(sent[0], Outcome::Completed);
    assert_eq!((rig.route(sent[1]).len(), rig.traces[&sent[1]].waited), (1, Duration::from_secs(2)));
    assert!(rig.decision(sent[2]).is_none());
}

#[test]
fn a_full_queue_refuses_at_once_and_an_old_request_expires() {
    let mut rig = Fixture::new(NO_ENGINE_QUEUE, vec![model("m", &["a"], Some(1))]);
    let sent = rig.send_many(5);
    assert_eq!((rig.error(sent[3]), rig.error(sent[4])), (None, Some(Error::QueueFull)));
    rig.wait(29.9);
    assert_eq!(rig.queued(), 3);
    rig.wait(0.2);
    assert_eq!((rig.queued(), rig.error(sent[3])), (0, Some(Error::QueueTimeout(Duration::from_secs(30)))));
}

#[test]
fn draining_refuses_queued_requests_and_keeps_those_in_flight() {
    let mut rig = Fixture::new(NO_ENGINE_QUEUE, vec![model("m", &["a"], Some(1))]);
    let sent = rig.send_many(2);
    rig.dispatcher.drain(rig.now);
    assert_eq!((rig.error(sent[1]), rig.inflight("a")), (Some(Error::ShuttingDown), 1));
    assert_eq!(rig.dispatcher.submit("m".into(), stream(1), 0, 9, rig.now), Err(Error::ShuttingDown));
}

#[test]
fn a_request_with_four_choices_loads_a_replica_four_times() {
    let mut rig = Fixture::new("", vec![model("m", &["a", "b"], None)]);
    let wide = rig.submit("m", Demand { sequences: 4, ..stream(10) });
    let taken = rig.route(wide)[0].clone();
    rig.token(wide);
    for _ in 0..4 {
        let request = rig.send();
        rig.token(request);
        assert_ne!(rig.route(request)[0], taken);
    }
}

#[test]
fn the_in_flight_count_moves_to_the_replica_that_served() {
    let mut rig = Fixture::new("", vec![model("m", &["a", "b", "c", "d", "e"], None)]);
    let request = rig.send();
    let route = rig.route(request);
    assert_eq!(route.len(), 4);
    rig.dispatcher.served_by(rig.tickets[request], 3, rig.now);
    assert_eq!(route.iter().map(|name| rig.inflight(name)).collect::<Vec<_>>(), [0, 0, 1, 0]);
}

#[test]
fn an_unknown_slot_count_is_found_by_doubling_until_the_engine_is_full() {
    let mut rig = Fixture::new("", vec![model("m", &["a"], None)]);
    let sent = rig.send_many(300);
    for (running, waiting, allowed) in [(32, 0, 64), (64, 0, 128), (100, 28, 128), (100, 28, 128)] {
        rig.scrape("a", stats(running, waiting, 1));
        assert_eq!(rig.inflight("a"), allowed);
    }
    assert_eq!(rig.status("a").slots, None, "a long prefill would look the same");
    rig.token(sent[0]);
    rig.finish(sent[0], Outcome::Completed);
    rig.scrape("a", stats(100, 27, 2));
    assert_eq!(rig.status("a").slots, Some(100));
    for request in &sent[1..50] {
        rig.finish(*request, Outcome::Completed);
    }
    assert_eq!(rig.inflight("a"), 104);
}

#[test]
fn an_underestimated_slot_count_grows_again_even_with_only_low_band_traffic() {
    let mut rig = Fixture::new("admission: {queueTtl: 1h}", vec![model("m", &["a"], None)]);
    for _ in 0..200 {
        rig.submit("m", Demand { stream: false, ..from(BRONZE, "t", 10) });
    }
    rig.scrape("a", stats(5, 27, 1));
    rig.finish(0, Outcome::Completed);
    rig.scrape("a", stats(5, 26, 2));
    for request in 1..32 {
        rig.finish(request, Outcome::Completed);
    }
    assert_eq!((rig.status("a").slots, rig.inflight("a")), (Some(5), 4));
    for work in 3..45 {
        rig.wait(2.0);
        rig.scrape("a", stats(rig.inflight("a"), 0, work));
    }
    assert!(rig.inflight("a") > 100, "{}", rig.inflight("a"));
}

#[test]
fn load_from_other_senders_reduces_free_capacity() {
    let mut rig = Fixture::new("", vec![model("m", &["a"], Some(10))]);
    rig.scrape("a", stats(9, 0, 1));
    rig.send_many(20);
    assert_eq!(rig.inflight("a"), 10 + 4 - 9);
}

#[test]
fn prompts_sent_since_the_last_scrape_count_against_the_kv_ceiling() {
    let mut rig = Fixture::new("", vec![model("m", &["a"], Some(100))]);
    rig.scrape("a", EngineStats { kv_usage: Some(0.45), kv_capacity_tokens: Some(100_000), ..stats(0, 0, 1) });
    for _ in 0..10 {
        let request = rig.submit("m", stream(10_000));
        rig.token(request);
    }
    assert_eq!(rig.inflight("a"), 4);
}

#[test]
fn prompts_in_an_engines_queue_count_against_the_kv_ceiling_although_its_gauge_lacks_them() {
    let mut rig = Fixture::new("", vec![model("m", &["a"], Some(100))]);
    let scrape = |rig: &mut Fixture, waiting| {
        rig.scrape(
            "a",
            EngineStats { kv_usage: Some(0.5), kv_capacity_tokens: Some(10_000), ..stats(0, waiting, waiting.into()) },
        );
    };
    scrape(&mut rig, 0);
    for _ in 0..10 {
        rig.submit("m", Demand { output_cap: Some(1), ..stream(950) });
    }
    scrape(&mut rig, 4);
    assert_eq!(rig.inflight("a"), 4);
}

#[test]
fn scrapes_steer_requests_away_from_a_queue_or_a_full_cache() {
    for loaded in [stats(1, 4, 1), EngineStats { kv_usage: Some(0.8), ..stats(1, 0, 1) }] {
        let mut rig = Fixture::new("routing: {defaultProfile: batch}", vec![model("m", &["a", "b"], None)]);
        rig.scrape("a", loaded);
        rig.scrape("b", stats(1, 0, 1));
        for _ in 0..10 {
            assert_eq!(rig.try_route(), ["b", "a"]);
        }
    }
}

#[test]
fn a_frozen_gauge_does_not_block_an_idle_replica() {
    let mut rig = Fixture::new("", vec![model("m", &["a"], Some(40))]);
    let frozen = EngineStats { kv_usage: Some(0.95), ..stats(40, 4, 7) };
    rig.scrape("a", frozen);
    rig.scrape("a", frozen);
    rig.send_many(30);
    assert_eq!(rig.inflight("a"), 30);
}

#[test]
fn a_stale_replica_neither_attracts_nor_repels_all_traffic() {
    let mut rig = Fixture::new("", vec![model("m", &["a", "b"], None)]);
    rig.scrape("a", stats(0, 0, 1));
    rig.probe("a", Probe::NoMetrics);
    rig.scrape("b", EngineStats { kv_usage: Some(0.7), ..stats(0, 0, 1) });
    rig.send_many(40);
    assert!((15..=20).contains(&rig.inflight("a")), "{}", rig.inflight("a"));
}

#[test]
fn a_pool_without_metrics_serves_up_to_a_cap() {
    let mut rig = Fixture::new("admission: {staleMaxInflight: 5}", vec![model("m", &["a", "b"], None)]);
    for name in ["a", "b"] {
        rig.probe(name, Probe::NoMetrics);
    }
    rig.send_many(30);
    assert_eq!((rig.inflight("a"), rig.inflight("b"), rig.status("a").stale), (5, 5, true));
}

#[test]
fn new_routes_keep_in_flight_counts_and_dispatch_or_refuse_queued_requests() {
    let mut rig = Fixture::new(NO_ENGINE_QUEUE, vec![model("m", &["a"], Some(1))]);
    let sent = rig.send_many(3);
    rig.apply(vec![model("m", &["a", "b"], Some(1))], 1);
    assert_eq!((rig.inflight("a"), rig.inflight("b"), rig.queued()), (1, 1, 1));
    rig.apply(vec![], 1);
    assert_eq!(rig.error(sent[2]), Some(Error::UnknownModel("m".into())));
    for request in sent {
        rig.finish(request, Outcome::Completed);
    }
    assert!(rig.dispatcher.requests.is_empty());
}

proptest! {
    #![proptest_config(crate::seeded(200))]

    #[test]
    fn every_count_returns_to_zero_whatever_happens(steps in prop::collection::vec((0..12u8, 0..64usize), 0..300)) {
        let routes = |replicas| vec![ModelRoute { fallbacks: vec!["f".into()], ..model("m", replicas, Some(2)) }, model("f", &["z"], None)];
        let mut rig = Fixture::new("admission: {queueCapacityPerBand: 10}", routes(&["a", "b", "c"]));
        let outcomes = [Outcome::Completed, Outcome::TurnedAway, Outcome::Fault, Outcome::TimedOut, Outcome::NoVerdict];
        for (action, number) in steps {
            let request = rig.tickets.len().saturating_sub(1 + number % 16);
            match action {
                0..=3 => drop(rig.submit("m", Demand { sequences: 1 + number as u32 % 3, stream: number % 2 == 0, ..from(number % 4, ["x", "y", "z"][number % 3], 10) })),
                4 => rig.wait(number as f64 / 4.0),
                5 => rig.probe("a", [Probe::Down, Probe::NoMetrics, Probe::TimedOut, Probe::Scraped(stats(2, 1, number as u64))][number % 4]),
                6 => rig.apply(routes(&["a", "b", "c"][..1 + number % 3]), 1 + number as u32 % 2),
                7 => rig.dispatcher.attempt_failed(replica("a", None).address, FailedAttempt::Unreachable, rig.now),
                _ if rig.tickets.is_empty() => {}
                8 => rig.dispatcher.served_by(rig.tickets[request], number % 6, rig.now),
                9 => rig.token(request),
                _ => rig.finish(request, outcomes[number % 5]),
            }
        }
        for request in 0..rig.tickets.len() { rig.finish(request, Outcome::NoVerdict); }
        rig.decision(0);
        prop_assert!(rig.dispatcher.requests.is_empty() && rig.dispatcher.arrivals.is_empty() && rig.queued() == 0);
        prop_assert!(rig.dispatcher.fleet.models.values().flat_map(|model| &model.queues).all(|queue| queue.tenants_known_and_open().1 == 0));
        prop_assert!(rig.dispatcher.fleet.replicas.values().all(|replica| replica.load == Default::default()));
    }
}

#[test]
fn queued_requests_follow_their_model_to_its_new_name() {
    let old = ModelRoute { aliases: vec!["new".into()], ..model("m", &["a"], Some(1)) };
    let mut rig = Fixture::new("admission: {targetWaitingPerReplica: 0}", vec![old]);
    let queued = rig.send_many(2)[1];
    assert_eq!(rig.queued(), 1);
    rig.apply(vec![model("new", &["b"], Some(1))], 1);
    assert_eq!(rig.route(queued), ["b"]);
}
