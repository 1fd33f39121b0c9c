//! The cost of the picker's own logic, without I/O.

use std::{collections::VecDeque, hint::black_box, sync::Arc, time::Instant};

use llmgw_config::{EngineKind, Settings};
use llmgw_epp_core::{
    Api, SCORER_NAMES, Time,
    dispatch::{Demand, Dispatcher, Event, ModelRoute, Outcome, Probe, ReplicaSpec, RouteTable},
    request::{Caller, Request},
    response::Usage,
    scrape::EngineStats,
};
use llmgw_testkit::workload::Call;

use crate::measure::{median, peak_mebibytes, print_header, quantile};

const NOW: Time = Time::from_secs(1000);
const KV_TOKENS: u64 = 1_200_000;

fn fleet(replicas: u16, kv_tokens: u64) -> Dispatcher<()> {
    fleet_with("", replicas, kv_tokens)
}

fn fleet_with<W>(settings: &str, replicas: u16, kv_tokens: u64) -> Dispatcher<W> {
    let mut dispatcher = Dispatcher::new(Arc::new(Settings::parse("", settings.as_bytes(), SCORER_NAMES).unwrap()), 1);
    let replicas = (0..replicas).map(|port| ReplicaSpec {
        name: format!("m/e{port}").into(),
        address: ([127, 0, 0, 1], port).into(),
        engine: EngineKind::Vllm,
        pool: "p".into(),
        max_concurrency: Some(256),
        target_waiting: None,
        priority: 100,
        weight: 100,
        ..ReplicaSpec::default()
    });
    let models = vec![ModelRoute { served_name: "m".into(), replicas: replicas.collect(), ..ModelRoute::default() }];
    dispatcher.apply(RouteTable { models, pickers: 1 }, NOW);
    let stats = EngineStats { kv_usage: Some(0.0), kv_capacity_tokens: Some(kv_tokens), ..EngineStats::default() };
    for replica in dispatcher.replicas(NOW) {
        dispatcher.probed(replica.id, Probe::Scraped(stats), NOW);
    }
    dispatcher
}

/// 4 KB, of which the first 2.5 KB are one of 20 system prompts.
fn small_prompt(number: u64) -> Demand {
    let mut call = Call::unique(number, 820, 1);
    call.blocks[0] = number % 20;
    Request::read(Api::Chat, call.body().into(), &[]).unwrap().demand(Caller { band: 1, ..Caller::default() })
}

/// Microseconds for each submit, with 20 requests open on each replica and 60 earlier prompts in its index.
///
/// `contested` takes the longest path: bronze requests with a session, while platinum is active.
pub(crate) fn pick_times(replicas: u16, contested: bool) -> Vec<f64> {
    let mut dispatcher = fleet(replicas, KV_TOKENS);
    let mut open = VecDeque::new();
    let mut times = Vec::new();
    let warm_up = u64::from(replicas) * 60;
    let mut now = NOW;
    for number in 0..warm_up + 10_000 {
        let model = Arc::from("m");
        let mut demand = small_prompt(number);
        if contested {
            demand.caller.band = if number % 100 == 0 { 0 } else { 3 };
            demand.caller.session = Some(number);
        }
        let started = Instant::now();
        let ticket = dispatcher.submit(model, demand, 0, (), now).unwrap();
        black_box(dispatcher.take_events());
        times.push(started.elapsed().as_secs_f64() * 1e6);
        now += Time::from_millis(30);
        dispatcher.progress(ticket, 1, now);
        open.push_back(ticket);
        if open.len() > usize::from(replicas) * 20 {
            let usage = Usage { prompt: 820, cached: None, completion: 100, ..Usage::default() };
            dispatcher.finish(open.pop_front().unwrap(), Outcome::Completed, usage, now);
        }
    }
    assert!(dispatcher.queues().iter().all(|queue| queue.depth == 0));
    times.split_off(warm_up as usize)
}

fn parse_times(escape_every: usize) -> Vec<f64> {
    let plain = Call::unique(0, 80_000, 1).body();
    let words = plain.split_inclusive(' ').enumerate();
    let body: String =
        words.flat_map(|(index, word)| [word, if (index + 1) % escape_every == 0 { "\\n" } else { "" }]).collect();
    assert!(body.len() >= 399_000);
    let time = |_| {
        let bytes = body.clone().into_bytes();
        let started = Instant::now();
        black_box(Request::read(Api::Chat, bytes, &[]).unwrap());
        started.elapsed().as_secs_f64() * 1e6
    };
    (0..1000).map(time).collect()
}

/// Microseconds to queue this many requests of 100 tenants behind a busy replica, and to serve them all.
pub(crate) fn queue_time(depth: u64) -> f64 {
    let mut dispatcher = fleet_with(&format!("admission: {{queueCapacityPerBand: {depth}}}"), 1, KV_TOKENS);
    let demand = |number: u64| {
        let mut demand = small_prompt(number);
        demand.caller.tenant = (number % 100).to_string().into();
        demand
    };
    let demands = Vec::from_iter((0..depth).map(demand));
    let mut tickets = Vec::new();
    let started = Instant::now();
    for demand in demands {
        tickets.push(dispatcher.submit("m".into(), demand, 0, tickets.len(), NOW).unwrap());
    }
    assert!(dispatcher.queues().iter().any(|queue| queue.depth as u64 > depth * 9 / 10));
    let usage = Usage { prompt: 820, cached: None, completion: 100, ..Usage::default() };
    let mut served = 0;
    let mut events = VecDeque::from(dispatcher.take_events());
    while let Some(event) = events.pop_front() {
        if let Event::Decided(index, Ok(_), _) = event {
            dispatcher.finish(tickets[index], Outcome::Completed, usage, NOW);
            events.extend(dispatcher.take_events());
            served += 1;
        }
    }
    assert_eq!(served, tickets.len());
    started.elapsed().as_secs_f64() * 1e6
}

pub(crate) fn run() {
    print_header(
        "Index memory: 100 replicas, each with a cache of 1.2M tokens",
        &["Distinct prompts", "Blocks", "Peak growth, MiB"],
    );
    let mut dispatcher = fleet(100, KV_TOKENS);
    let before = peak_mebibytes(&[std::process::id()]);
    let prompts_to_fill = 100 * KV_TOKENS / 1024;
    for number in 1..=prompts_to_fill * 10 {
        let body = format!(r#"{{"model":"m","prompt":"{}"}}"#, format!("{number:08}").repeat(512));
        let demand = Request::read(Api::Completions, body.into(), &[]).unwrap().demand(Caller::default());
        let ticket = dispatcher.submit("m".into(), demand, 0, (), NOW).unwrap();
        dispatcher.finish(ticket, Outcome::Completed, Usage { estimated: true, ..Usage::default() }, NOW);
        dispatcher.take_events();
        if [1, 3, 10].map(|times| times * prompts_to_fill).contains(&number) {
            let blocks: usize = dispatcher.replicas(NOW).iter().map(|replica| replica.indexed_blocks).sum();
            let growth = peak_mebibytes(&[std::process::id()]) - before;
            println!("| {}x what the caches hold | {blocks} | {growth:.0} |", number / prompts_to_fill);
        }
    }

    print_header("Picks", &["Work", "Median, µs", "p99, µs", "Target, µs"]);
    for (work, times, target) in [
        ("pick among 100 replicas, 4 KB prompt", pick_times(100, false), 20),
        ("the same, with a session and competing bands", pick_times(100, true), 20),
        ("pick among 1,000 replicas, 4 KB prompt", pick_times(1000, false), 200),
        ("the same, with a session and competing bands", pick_times(1000, true), 200),
        ("parse and hash a 400 KB prompt", parse_times(usize::MAX), 500),
        ("the same, with a line break every 8 words", parse_times(8), 500),
    ] {
        println!("| {work} | {:.1} | {:.1} | {target} |", median(times.clone()), quantile(times, 0.99));
    }
}
