//! Tests of scoring and choosing replicas.

use super::*;

/// A prompt of `shared` tokens that all prompts have in common, followed by `own` tokens that depend on `text`.
fn prompt(shared: usize, text: u32, unique: usize) -> Demand {
    let content = [b"same".repeat(shared), text.to_le_bytes().repeat(unique)].concat();
    Demand { prefix: Prefix::of([&content[..]]), ..stream((shared + unique) as u64) }
}

pub(super) fn with(demand: Demand, change: impl FnOnce(&mut Caller)) -> Demand {
    let mut demand = demand;
    change(&mut demand.caller);
    demand
}

fn fleet(settings: &str, replicas: Vec<ReplicaSpec>) -> Fixture {
    Fixture::new(settings, vec![ModelRoute { replicas, ..model("m", &[], None) }])
}

/// Sends a request and reports its first token. Returns its replica and the cache decision.
fn start(fixture: &mut Fixture, demand: Demand) -> (String, CacheDecision) {
    let request = fixture.submit("m", demand);
    fixture.token(request);
    (fixture.route(request)[0].clone(), fixture.decision(request).unwrap().as_ref().unwrap().cache)
}

fn complete(fixture: &mut Fixture, demand: Demand) -> (String, CacheDecision) {
    let result = start(fixture, demand);
    fixture.finish(fixture.tickets.len() - 1, Outcome::Completed);
    result
}

#[test]
fn a_conversation_returns_to_the_replica_that_has_it() {
    for profile in ["chat", "batch", "long-context"] {
        let mut fixture = Fixture::new(
            &format!("routing: {{defaultProfile: {profile}}}"),
            vec![model("m", &["a", "b", "c", "d"], None)],
        );
        for text in 0..10 {
            let (first, decision) = complete(&mut fixture, prompt(0, text, 2000));
            assert_eq!(decision, CacheDecision::MissMinLoad);
            assert_eq!(complete(&mut fixture, prompt(0, text, 2100)), (first, CacheDecision::Hit), "{profile}");
        }
    }
}

#[test]
fn a_prompt_goes_where_it_waits_for_the_least_prefill() {
    let mut fixture = Fixture::new("", vec![model("m", &["a", "b"], None)]);
    let long = fixture.submit("m", prompt(0, 0, 50_000));
    let taken = fixture.route(long)[0].clone();
    for text in 1..6 {
        assert_ne!(start(&mut fixture, prompt(0, text, 1000)).0, taken);
    }
}

#[test]
fn load_overrides_a_prefix_that_everyone_shares() {
    let mut fixture = Fixture::new("", vec![model("m", &["a", "b", "c"], Some(200))]);
    let decisions: Vec<_> = (0..150).map(|text| start(&mut fixture, prompt(4096, text, 10)).1).collect();
    assert_eq!(decisions.iter().filter(|decision| **decision == CacheDecision::BalanceOverride).count(), 2);
    assert!(["a", "b", "c"].iter().all(|name| (45..=55).contains(&fixture.inflight(name))));

    fixture.apply(vec![model("m", &["a", "b", "c", "d"], Some(200))], 1);
    assert_eq!(start(&mut fixture, prompt(4096, 999, 10)), ("d".into(), CacheDecision::BalanceOverride));
}

#[test]
fn an_engine_restart_empties_the_prefix_index() {
    let before = EngineStats { start_time: Some(1), ..stats(0, 0, 500) };
    for sign in [
        Probe::Down,
        Probe::Scraped(EngineStats { start_time: Some(2), ..before }),
        Probe::Scraped(EngineStats { work_done: Some(0), ..before }),
    ] {
        let mut fixture = Fixture::new("", vec![model("m", &["a"], None)]);
        fixture.scrape("a", before);
        complete(&mut fixture, prompt(4096, 0, 0));
        fixture.scrape("a", before);
        assert_eq!(complete(&mut fixture, prompt(4096, 0, 0)).1, CacheDecision::Hit);
        fixture.probe("a", sign);
        assert_ne!(complete(&mut fixture, prompt(4096, 0, 0)).1, CacheDecision::Hit);
    }
}

#[test]
fn the_prefix_index_is_as_large_as_the_engines_cache_up_to_max_tree_size() {
    for (settings, kv_tokens, expected) in
        [("", 64_000, 1000), ("routing: {prefix: {approxTree: {maxTreeSize: 300}}}", 64_000, 300)]
    {
        let mut fixture = Fixture::new(settings, vec![model("m", &["a"], None)]);
        fixture.scrape("a", EngineStats { kv_capacity_tokens: Some(kv_tokens), ..stats(0, 0, 1) });
        for text in 0..1000 {
            complete(&mut fixture, prompt(0, text, 640));
        }
        assert_eq!(fixture.status("a").indexed_blocks, expected);
    }
}

#[test]
fn a_prompt_is_indexed_only_where_it_was_prefilled() {
    let mut fixture = Fixture::new("", vec![model("m", &["a", "b"], None)]);
    let request = fixture.submit("m", prompt(0, 0, 640));
    let route = fixture.route(request);
    fixture.dispatcher.served_by(fixture.tickets[request], 2, fixture.now);
    assert_eq!([fixture.status(&route[0]).indexed_blocks, fixture.status(&route[1]).indexed_blocks], [0, 10]);
    fixture.finish(request, Outcome::of_error_status(400));
    assert_eq!(fixture.status(&route[1]).indexed_blocks, 0);
}

#[test]
fn the_cache_decision_says_when_there_is_no_prefix_index_or_no_metrics() {
    let mut fixture = Fixture::new("routing: {prefix: {approxTree: {enabled: false}}}", vec![model("m", &["a"], None)]);
    assert_eq!([0; 2].map(|_| complete(&mut fixture, prompt(4096, 0, 0)).1), [CacheDecision::NotIndexed; 2]);
    let mut fixture = Fixture::new("", vec![model("m", &["a"], None)]);
    fixture.probe("a", Probe::NoMetrics);
    assert_eq!(complete(&mut fixture, prompt(4096, 0, 0)).1, CacheDecision::Stale);
}

#[test]
fn a_session_keeps_its_replica_until_that_replica_is_overloaded() {
    let session = |id| with(stream(10), |caller| caller.session = Some(id));
    let homes = |fixture: &mut Fixture| (0..200).map(|id| complete(fixture, session(id)).0).collect::<Vec<_>>();
    let mut fixture = Fixture::new("", vec![model("m", &["a", "b", "c", "d"], Some(100))]);
    let before = homes(&mut fixture);
    assert!((30..70).contains(&before.iter().filter(|home| *home == "a").count()));
    fixture.apply(vec![model("m", &["d", "c", "b"], Some(100))], 1);
    assert!(before.iter().zip(homes(&mut fixture)).all(|(old, new)| old == "a" || *old == new));

    for _ in 0..90 {
        start(&mut fixture, session(7));
    }
    assert!(["b", "c", "d"].iter().all(|name| fixture.inflight(name) <= 38));
}

#[test]
fn the_highest_priority_pool_fills_before_the_next_is_used_unless_pool_first_is_off() {
    let pools = || {
        vec![
            ReplicaSpec { priority: 50, pool: "slow".into(), ..replica("z", Some(4)) },
            replica("a", Some(2)),
            replica("b", Some(2)),
        ]
    };
    let mut fixture = fleet("admission: {targetWaitingPerReplica: 0}", pools());
    let sent = fixture.send_many(4);
    assert_eq!((fixture.inflight("z"), fixture.route(sent[0])[2].as_str()), (0, "z"));
    assert_eq!(
        fixture.dispatcher.pools(fixture.now).iter().map(|pool| pool.saturation).collect::<Vec<_>>(),
        [1.0, 0.0]
    );
    fixture.send();
    assert_eq!(fixture.inflight("z"), 1);

    let mut fixture =
        fleet("routing: {profiles: {chat: {poolFirst: false, scorers: {pool-priority: 1, inflight: 1}}}}", pools());
    let firsts: Vec<String> = (0..3).map(|_| start(&mut fixture, stream(10)).0).collect();
    assert_eq!(firsts.iter().position(|name| name == "z"), Some(2));
}

#[test]
fn load_follows_replica_weights_under_every_picker_type() {
    for picker in ["max-score", "p2c", "softmax, temperature: 0.01", "round-robin"] {
        let settings =
            format!("routing: {{profiles: {{chat: {{scorers: {{inflight: 1}}, picker: {{type: {picker}}}}}}}}}");
        let mut fixture =
            fleet(&settings, vec![ReplicaSpec { weight: 300, ..replica("a", Some(500)) }, replica("b", Some(500))]);
        fixture.send_many(200);
        assert!(fixture.inflight("a").abs_diff(150) <= 3, "{picker}: {}", fixture.inflight("a"));
    }
}

#[test]
fn each_picker_type_gives_the_best_scoring_replica_its_expected_share() {
    // One of four replicas scores 1 and the others 0.
    for (picker, expected) in [
        ("max-score", 1.0),
        ("p2c", 0.5),
        ("softmax, temperature: 1", 0.475),
        ("softmax, temperature: 0", 1.0),
        ("round-robin", 0.25),
    ] {
        let settings = format!("routing: {{profiles: {{p: {{scorers: {{session: 1}}, picker: {{type: {picker}}}}}}}}}");
        let mut fixture = Fixture::new(&settings, vec![model("m", &["a", "b", "c", "d"], None)]);
        let demand = with(stream(10), |caller| caller.session = Some(1));
        let home = complete(&mut fixture, demand.clone()).0;
        let demand = with(demand, |caller| caller.profile = Some("p".into()));
        let share = (0..2000).filter(|_| complete(&mut fixture, demand.clone()).0 == home).count() as f64 / 2000.0;
        assert!((share - expected).abs() < 0.04, "{picker}: {share}");
    }
}

#[test]
fn the_load_scorer_sends_less_to_a_slow_replica() {
    let mut fixture =
        Fixture::new("routing: {profiles: {chat: {scorers: {load: 1}}}}", vec![model("m", &["a", "b"], Some(500))]);
    for (name, seconds) in [("a", 1.0), ("b", 4.0)] {
        let request = fixture.submit("m", with(stream(10), |caller| caller.pin = Some(name.into())));
        fixture.wait(seconds);
        fixture.dispatcher.finish(fixture.tickets[request], Outcome::Completed, Usage::default(), fixture.now);
    }
    fixture.send_many(100);
    assert!((75..=82).contains(&fixture.inflight("a")), "{}", fixture.inflight("a"));
}

#[test]
fn a_pinned_request_waits_for_its_replica_without_holding_up_others() {
    let mut fixture = Fixture::new("admission: {targetWaitingPerReplica: 0}", vec![model("m", &["a", "b"], Some(1))]);
    let pinned = [0; 2].map(|_| fixture.submit("m", with(stream(10), |caller| caller.pin = Some("a".into()))));
    let free = fixture.send();
    assert_eq!(
        (fixture.route(pinned[0]), fixture.route(free)[0].as_str(), fixture.queued()),
        (vec!["a".to_owned()], "b", 1)
    );
    fixture.finish(free, Outcome::Completed);
    assert_eq!(fixture.queued(), 1);
    let urgent = fixture.submit("m", with(from(PLATINUM, "t", 10), |caller| caller.pin = Some("a".into())));
    fixture.finish(pinned[0], Outcome::Completed);
    assert_eq!(fixture.route(urgent), ["a"]);
    fixture.finish(urgent, Outcome::Completed);
    assert_eq!(fixture.route(pinned[1]), ["a"]);
}

#[test]
fn an_unknown_profile_or_replica_is_refused() {
    let mut fixture = Fixture::new("", vec![model("m", &["a"], None)]);
    for demand in [
        with(stream(1), |caller| caller.pin = Some("x".into())),
        with(stream(1), |caller| caller.profile = Some("x".into())),
    ] {
        assert_eq!(
            fixture.dispatcher.submit("m".into(), demand, 0, 0, fixture.now).unwrap_err().code(),
            "invalid_header"
        );
    }
}
